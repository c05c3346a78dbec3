#pragma once

// Turns `x, y => x * y` into the body of a C++ function. Every token keeps its line, so that the
// compiler's log points into the text that the user wrote.

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <limits>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "reprise/core/result.hpp"
#include "reprise/kernel/checks.hpp"
#include "reprise/kernel/snippet_tokens.hpp"

namespace reprise::detail {

inline constexpr std::size_t max_snippet_bytes = std::size_t{16} << 10;
inline constexpr std::size_t max_snippet_operands = 16;

struct Snippet {
  /// Stands for the file's name in the compiler's log.
  std::string label;
  std::vector<std::string> inputs;
  std::size_t outputs = 0;
  /// Statements that end in `return {first, second};`.
  std::string body;
  /// The same with `float` literals, so that `0.5 * x` does not compute in double.
  std::string float_body;
  /// It surely ends, and has no effect, whatever values it is given.
  bool harmless = false;
};

class SnippetParser {
 public:
  SnippetParser(std::string_view label, std::string_view text)
      : label_(label), text_(text), tokens_(Tokenizer{label, text}.run()) {
    for (const Token& token : tokens_) spellings_.emplace_back(token.text);
  }

  Snippet run() && {
    const std::size_t first = parse_inputs();
    const std::size_t end = tokens_.size() - 1;
    if (is(first, "{") && tokens_[first].last + 1 == end && contains(first, "return")) {
      parse_block(first);
    } else {
      const bool terminated = is(end - 1, ";");
      parse_results(first, terminated ? end - 1 : end);
      spellings_[first].insert(0, "return ");
      if (!terminated) spellings_[end - 1] += ';';
    }
    snippet_.label = label_;
    snippet_.body = spell(first);
    constexpr std::array risks{"for",    "while",  "goto", "[",     "struct",
                               "assert", "printf", "asm",  "__trap"};
    snippet_.harmless =
        std::ranges::none_of(risks, [&](auto risk) { return contains(first, risk); });
    if (!contains(first, "double")) {
      for (std::size_t i = first; i < end; ++i) {
        if (fits_float(tokens_[i])) {
          spellings_[i].insert(spellings_[i].find(tokens_[i].text) + tokens_[i].text.size(), "f");
        }
      }
    }
    snippet_.float_body = spell(first);
    return std::move(snippet_);
  }

 private:
  [[nodiscard]] bool is(std::size_t i, std::string_view text) const {
    return tokens_[i].text == text;
  }
  [[nodiscard]] bool contains(std::size_t i, std::string_view text) const {
    while (i < tokens_.size() && !is(i, text)) ++i;
    return i < tokens_.size();
  }
  /// The first of `text` from `i` on that is within the same brackets, or else `end`.
  [[nodiscard]] std::size_t find(std::size_t i, std::size_t end, std::string_view text) const {
    for (; i < end && !is(i, ")") && !is(i, "]") && !is(i, "}"); i = tokens_[i].last + 1) {
      if (is(i, text)) return i;
    }
    return end;
  }
  [[noreturn]] void refuse(std::size_t i, std::string_view problem) const {
    raise_syntax(label_, text_, tokens_[i].offset, problem);
  }

  /// Gives the index of the first token after `=>`.
  std::size_t parse_inputs() {
    const bool wrapped = is(0, "(");
    std::size_t i = wrapped ? 1 : 0;
    do {
      if (tokens_[i].kind != Token::Kind::name) {
        refuse(i, "expected the name of an input, as in `x, y => x * y`");
      }
      std::vector<std::string>& inputs = snippet_.inputs;
      if (std::find(inputs.begin(), inputs.end(), tokens_[i].text) != inputs.end()) {
        refuse(i, "an earlier input has this name");
      }
      inputs.emplace_back(tokens_[i].text);
      i += 2;
    } while (is(i - 1, ","));
    if (wrapped && is(i - 1, ")")) ++i;
    if (!is(i - 1, "=>") || (wrapped && tokens_[0].last != i - 2)) {
      refuse(i - 1, "expected `=>` after the inputs' names, as in `x, y => x * y`");
    }
    return i;
  }

  void parse_block(std::size_t open) {
    const std::size_t close = tokens_[open].last;
    for (std::size_t i = open + 1; i < close; ++i) {
      if (starts_inner_function(i)) {
        i = tokens_[find(i, close, "{")].last;  // Its returns are its own.
      } else if (is(i, "return")) {
        const std::size_t semicolon = find(i, close, ";");
        if (semicolon == close) refuse(i, "this `return` does not end in `;`");
        parse_results(i + 1, semicolon);
        i = semicolon;
      }
    }
    if (snippet_.outputs == 0) refuse(close, "the block has no `return`");
  }

  [[nodiscard]] bool starts_inner_function(std::size_t i) const {
    if (is(i, "struct")) return is(i + 1, "{") || is(i + 2, "{");
    const bool subscript = tokens_[i - 1].kind != Token::Kind::symbol || is(i - 1, ")") ||
                           is(i - 1, "]") || is(i + 1, "[");
    const std::size_t next = tokens_[i].last + 1;
    return is(i, "[") && !subscript && (is(next, "(") || is(next, "{"));
  }

  /// Counts the results in `[first, end)`, written `a, b`, `(a, b)` or `{a, b}`, and braces them.
  void parse_results(std::size_t first, std::size_t end) {
    const bool wrapped = (is(first, "(") || is(first, "{")) && tokens_[first].last + 1 == end;
    const std::size_t stop = wrapped ? end - 1 : end;
    if (const std::size_t stray = find(wrapped ? first + 1 : first, stop, ";"); stray != stop) {
      refuse(stray,
             "statements belong in a block with a `return`, as in `x => { ...; return x; }`");
    }
    std::size_t count = 0;
    for (std::size_t i = wrapped ? first + 1 : first; i <= stop; ++count) {
      const std::size_t comma = find(i, stop, ",");
      if (comma == i) refuse(i, "expected an expression");
      i = comma + 1;
    }
    if (snippet_.outputs != 0 && snippet_.outputs != count) {
      refuse(first, c10::str("this returns ", count, " results but an earlier `return` gives ",
                             snippet_.outputs));
    }
    snippet_.outputs = count;
    if (wrapped) {
      spellings_[first] = "{";
      spellings_[stop] = "}";
    } else {
      spellings_[first].insert(0, "{");
      spellings_[end - 1] += '}';
    }
  }

  /// Whether this is a `double` literal within the range of `float`.
  static bool fits_float(const Token& token) {
    if (token.kind != Token::Kind::number || token.text.find_first_of(".eE") == token.text.npos) {
      return false;
    }
    double value = 0;
    const char* const end = token.text.data() + token.text.size();
    const auto [stop, status] = std::from_chars(token.text.data(), end, value);
    using Limits = std::numeric_limits<float>;
    return status == std::errc{} && stop == end && value <= Limits::max() &&
           (value == 0 || value >= Limits::min());
  }

  /// The text from token `first` to the last, with what comes before it reduced to its line breaks.
  [[nodiscard]] std::string spell(std::size_t first) const {
    std::size_t at = tokens_[first].offset;
    const std::string_view head = text_.substr(0, at);
    std::string text(static_cast<std::size_t>(std::count(head.begin(), head.end(), '\n')), '\n');
    for (std::size_t i = first; i + 1 < tokens_.size(); ++i) {
      text.append(text_.substr(at, tokens_[i].offset - at)).append(spellings_[i]);
      at = tokens_[i].offset + tokens_[i].text.size();
    }
    return text;
  }

  std::string_view label_;
  std::string_view text_;
  std::vector<Token> tokens_;
  std::vector<std::string> spellings_;
  Snippet snippet_;
};

/// Throws `compile_failed` for malformed text and `limit_exceeded` for too much of anything.
inline Snippet parse_snippet(std::string_view label, std::string_view text,
                             std::size_t max_inputs = max_snippet_operands) {
  check_source_text(text, c10::str("the ", label), max_snippet_bytes);
  Snippet snippet = SnippetParser{label, text}.run();
  if (snippet.inputs.size() > max_inputs || snippet.outputs > max_snippet_operands) {
    raise(Errc::limit_exceeded, "the ", label, " has ", snippet.inputs.size(), " inputs and ",
          snippet.outputs, " outputs, and the limits are ", max_inputs, " and ",
          max_snippet_operands, "; split it");
  }
  return snippet;
}

}  // namespace reprise::detail
