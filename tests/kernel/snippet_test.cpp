// The parser of an Elementwise's snippet.

#include "reprise/kernel/snippet.hpp"

#include <array>
#include <random>
#include <string>

#include "reprise/kernel.hpp"
#include "support/test.hpp"

namespace snippet_test {

using namespace reprise;
namespace d = reprise::detail;

Result<d::Snippet> parse(std::string_view text) {
  return d::attempt(Errc::body_threw, "parse", [&] { return d::parse_snippet("snippet", text); });
}

std::string repeat(std::string_view part, int times) {
  std::string text;
  for (int i = 0; i < times; ++i) text += part;
  return text;
}

TEST_CASE("a snippet's results may be written bare or in either kind of bracket") {
  const std::vector<std::array<const char*, 2>> bodies{
      {"x => x", "return {x};"},
      {"(x, y) => max(x, y); // why", "return {max(x, y)};"},
      {"x, y => x + y, x - y", "return {x + y, x - y};"},
      {"x, y => (x + y, x - y)", "return {x + y, x - y};"},
      {"x, y => {y, x}", "return {y, x};"},
      {"x, y => (x + y) * (x - y)", "return {(x + y) * (x - y)};"},
      {"x => x == ',' /* ) */ + 1'000", "return {x == ',' /* ) */ + 1'000};"},
      {"x,\ny =>\n{ if (x) return (x, y); return y, x; }",
       "\n\n{ if (x) return {x, y}; return {y, x}; }"},
      {"x => { auto f = [&](T a) { return a; }; return f(x), x; }",
       "{ auto f = [&](T a) { return a; }; return {f(x), x}; }"}};
  for (const auto& [text, body] : bodies) CHECK_EQ(or_throw(parse(text)).body, body);
  const d::Snippet snippet = or_throw(parse("gate, up => (up, gate, max(up, gate))"));
  CHECK(snippet.inputs == std::vector<std::string>{"gate", "up"});
  CHECK_EQ(snippet.outputs, 3);
}

TEST_CASE("literals become float unless they do not fit or the snippet asks for double") {
  CHECK_EQ(or_throw(parse("x => 0.5 * x + 1e-3 + 2 + 0xe + 1.f + 1e300 + .5")).float_body,
           "return {0.5f * x + 1e-3f + 2 + 0xe + 1.f + 1e300 + .5f};");
  CHECK_EQ(or_throw(parse("x => double(x) * 0.1")).float_body, "return {double(x) * 0.1};");
}

TEST_CASE("a malformed snippet is refused with its line and its fault") {
  const std::vector<std::array<const char*, 2>> faults{
      {"", "expected the name"},
      {"=> 1", "expected the name"},
      {"x, => x", "expected the name"},
      {"x", "expected `=>`"},
      {"float x => x", "expected `=>`"},
      {"(x => x)", "expected `=>`"},
      {"x, x => x", "an earlier input"},
      {"x =>", "expected an expression"},
      {"x => x,", "expected an expression"},
      {"x => { return; }", "expected an expression"},
      {"x =>\n sin(x", "snippet(2): error: this bracket is never closed\n   sin(x\n      ^"},
      {"x => x }", "closes nothing"},
      {"x => x /*", "comment is never closed"},
      {"x => 'x", "quote is never closed"},
      {"x => x; x", "belong in a block"},
      {"x => { x += 1; }", "belong in a block"},
      {"x => { return x }", "does not end in `;`"},
      {"x => { if (x) return x; return x, x; }", "an earlier `return` gives 1"},
      {"x => x\n#include <x>", "no directive"},
      {"x => x @ x", "not C++"}};
  for (const auto& [text, fault] : faults) {
    CHECK_ERROR(Elementwise::compile(text), compile_failed, fault);
  }
  CHECK_ERROR(parse(std::string{"x => x\0 + 1", 11}), compile_failed, "NUL");
  CHECK_ERROR(parse("x => " + repeat("(", 65) + "x" + repeat(")", 65)), compile_failed, "deeper");
}

TEST_CASE("source past its limits is refused") {
  CHECK(parse("x => x" + repeat(", x", 15)));
  CHECK_ERROR(parse("x => x" + repeat(", x", 16)), limit_exceeded, "17 outputs");
  CHECK_ERROR(parse("a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p,q => a"), limit_exceeded, "17 inputs");
  CHECK_ERROR(parse("x => x" + repeat(" ", 16 << 10)), limit_exceeded, "16384");
  CHECK_ERROR(Kernel<>::compile(repeat(" ", (1 << 20) + 1), "k"), limit_exceeded, "1048576");
}

TEST_CASE("mutated snippets parse soundly or give an error") {
  const std::array<std::string, 3> seeds{
      "x, y => sin(cos(x)) * y + 1.5e-3", "(a, b) => (a + b, /* c */ a - 'b') // d",
      "x => { auto f = [&](T a) { return a; }; if (x) return {x, 0.5}; return f(x), x; }"};
  const std::array<std::string_view, 26> pieces{
      "(",  ")",  "{",    "}",      "[", "]",  ",",  ";",    "=>", "return ",        "struct ",
      "/*", "*/", "//",   "\n",     "'", "\"", "\\", "1.e+", "#",  "#pragma unroll", "x",
      " ",  ".",  "\xff", {"\0", 1}};
  std::mt19937 random{7};
  int accepted = 0;
  constexpr int rounds = 20000;
  for (int round = 0; round < rounds; ++round) {
    std::string text = seeds.at(random() % seeds.size());
    for (auto edits = 1 + (random() % 4); edits > 0; --edits) {
      const std::size_t at = random() % (text.size() + 1);
      text.erase(at, random() % 8 == 0 ? std::string::npos : random() % 4);
      if (random() % 4 != 0) text.insert(at, pieces.at(random() % pieces.size()));
    }
    INFO(text);
    const Result<d::Snippet> snippet = parse(text);
    if (!snippet) {
      REQUIRE_EQ(snippet.error().code(), Errc::compile_failed);
      continue;
    }
    ++accepted;
    REQUIRE_FALSE(snippet->inputs.empty());
    REQUIRE_GE(snippet->outputs, 1);
    // Balanced brackets keep the body inside the function that it is put in.
    REQUIRE_NOTHROW(d::Tokenizer("body", snippet->float_body).run());
  }
  CHECK_GT(accepted, rounds / 50);
  CHECK_LT(accepted, rounds / 2);
}

}  // namespace snippet_test
