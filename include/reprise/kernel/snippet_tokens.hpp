#pragma once

// Just enough of C++'s lexical rules to find the parameters and results of a snippet.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/core/result.hpp"

namespace reprise::detail {

/// Brackets nest no deeper than this, which bounds the compiler's recursion.
inline constexpr std::size_t max_snippet_depth = 64;

struct Token {
  enum class Kind : std::uint8_t { name, number, quoted, symbol, end };

  Kind kind;
  std::string_view text;
  std::size_t offset;
  /// For an opening bracket, the index of the token that closes it; otherwise this token's own.
  std::size_t last;
};

/// Throws `compile_failed`, quoting the line of `text` at `offset` as the compiler's log would.
[[noreturn]] inline void raise_syntax(std::string_view label, std::string_view text,
                                      std::size_t offset, std::string_view problem) {
  const std::string_view before = text.substr(0, offset);
  const std::size_t start = before.rfind('\n') + 1;
  raise(Errc::compile_failed, label, "(", 1 + std::count(before.begin(), before.end(), '\n'),
        "): error: ", problem, "\n  ", text.substr(start, text.find('\n', start) - start), "\n  ",
        std::string(offset - start, ' '), "^");
}

class Tokenizer {
 public:
  Tokenizer(std::string_view label, std::string_view text) : label_(label), text_(text) {}

  /// The tokens, with balanced brackets and an `end` token last.
  std::vector<Token> run() && {
    while (skip_blanks()) {
      const std::size_t start = at_;
      const Token::Kind kind = scan();
      tokens_.push_back({kind, text_.substr(start, at_ - start), start, tokens_.size()});
      if (kind == Token::Kind::symbol) match_bracket(text_[start]);
    }
    if (!open_.empty()) refuse(tokens_[open_.back()].offset, "this bracket is never closed");
    tokens_.push_back({Token::Kind::end, {}, text_.size(), tokens_.size()});
    return std::move(tokens_);
  }

 private:
  static bool is_digit(char c) { return c >= '0' && c <= '9'; }
  static bool is_word(char c) {
    return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
  }
  static bool among(char c, std::string_view set) { return set.find(c) != std::string_view::npos; }

  [[nodiscard]] char peek(std::size_t ahead = 0) const {
    return at_ + ahead < text_.size() ? text_[at_ + ahead] : '\0';
  }
  [[noreturn]] void refuse(std::size_t offset, std::string_view problem) const {
    raise_syntax(label_, text_, offset, problem);
  }

  /// Passes white space, comments and `#pragma unroll`, and says whether a token follows.
  bool skip_blanks() {
    while (at_ < text_.size()) {
      const std::string_view rest = text_.substr(at_);
      if (among(peek(), " \t\r\n\f\v")) {
        ++at_;
      } else if (rest.starts_with("//") || rest.starts_with("#pragma unroll")) {
        at_ += std::min(rest.find('\n'), rest.size());
      } else if (rest.starts_with("/*")) {
        const std::size_t close = rest.find("*/", 2);
        if (close == std::string_view::npos) refuse(at_, "this comment is never closed");
        at_ += close + 2;
      } else {
        return true;
      }
    }
    return false;
  }

  Token::Kind scan() {
    const char first = peek();
    if (is_digit(first) || (first == '.' && is_digit(peek(1)))) {
      while (is_word(peek()) || peek() == '.' || (peek() == '\'' && is_word(peek(1))) ||
             (among(peek(), "+-") && among(text_[at_ - 1], "eEpP"))) {
        ++at_;
      }
      return Token::Kind::number;
    }
    if (is_word(first)) {
      while (is_word(peek())) ++at_;
      return Token::Kind::name;
    }
    if (among(first, "\"'")) {
      const std::size_t start = at_++;
      while (peek() != first) {
        if (at_ >= text_.size() || peek() == '\n') refuse(start, "this quote is never closed");
        at_ += peek() == '\\' ? 2U : 1U;
      }
      ++at_;
      return Token::Kind::quoted;
    }
    if (first == '#') refuse(at_, "a snippet takes no directive but `#pragma unroll`");
    if (!among(first, "()[]{}<>=+-*/%^&|~!?:;,.")) refuse(at_, "this character is not C++");
    at_ += first == '=' && peek(1) == '>' ? 2U : 1U;
    return Token::Kind::symbol;
  }

  void match_bracket(char symbol) {
    constexpr std::string_view openers = "([{";
    constexpr std::string_view closers = ")]}";
    const Token& token = tokens_.back();
    if (among(symbol, openers)) {
      if (open_.size() == max_snippet_depth) {
        refuse(token.offset, c10::str("brackets nest deeper than ", max_snippet_depth));
      }
      open_.push_back(token.last);
    } else if (among(symbol, closers)) {
      if (open_.empty() || tokens_[open_.back()].text[0] != openers[closers.find(symbol)]) {
        refuse(token.offset, "this bracket closes nothing");
      }
      tokens_[open_.back()].last = token.last;
      open_.pop_back();
    }
  }

  std::string_view label_;
  std::string_view text_;
  std::size_t at_ = 0;
  std::vector<Token> tokens_;
  std::vector<std::size_t> open_;
};

}  // namespace reprise::detail
