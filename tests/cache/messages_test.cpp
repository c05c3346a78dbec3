// Provokes each message that docs/troubleshooting.md quotes, and checks that the page has it.

#include <algorithm>
#include <cctype>
#include <fstream>
#include <regex>
#include <sstream>
#include <string>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/devices.hpp"
#include "support/sources.hpp"
#include "support/twins.hpp"

namespace messages_test {

using at::Tensor;
using reprise::graphed;
using reprise::or_throw;
using test::on_device;

/// The text without line breaks, numbers, the device and the place in the source, which all vary.
std::string words_of(const std::string& text) {
  std::string words = std::regex_replace(text, std::regex{R"(\(at [^)]*\)|cpu|cuda)"}, "");
  std::erase_if(words, [](unsigned char c) { return std::isalpha(c) == 0; });
  return words;
}

void check_is_quoted(const std::string& message) {
  std::ostringstream page;
  page << std::ifstream{test::sources() / "docs/troubleshooting.md"}.rdbuf();
  const bool is_quoted = words_of(page.str()).find(words_of(message)) != std::string::npos;
  CHECK_MESSAGE(is_quoted, message);
}

/// Calls the body with `input_for(call)` many times. The first warning must contain `remedy`.
template <class Body, class InputFor>
void check_warning(Body body, const InputFor& input_for, const std::string& remedy) {
  std::vector<std::string> told;
  const auto net = graphed<decltype(input_for(0))>(std::move(body), test::following(&told));
  for (int call = 0; call < 200 && told.empty(); ++call) or_throw(net(input_for(call)));
  REQUIRE_FALSE(told.empty());
  CHECK_MESSAGE(told[0].find(remedy) != std::string::npos, told[0]);
  check_is_quoted(told[0]);
}

Tensor row(int /*call*/) { return at::ones({1, 8}, on_device()); }

Tensor attend(const Tensor& x, const Tensor& keys) { return x.mm(keys.t()).softmax(-1).mm(keys); }

DEVICE_TEST("a cache that grows among the inputs is told of a cache of fixed length") {
  struct Step {
    Tensor token, past;
  };
  const auto body = [](const Step& in) { return attend(in.token, at::cat({in.past, in.token})); };
  const auto step = [](int call) { return Step{row(call), at::ones({call + 1, 8}, on_device())}; };
  check_warning(body, step, "a cache of fixed length");
}

DEVICE_TEST("a cache that grows inside the body is told of a cache of fixed length") {
  Tensor past = row(0);
  const auto body = [&](const Tensor& x) {
    past = at::cat({past, x.sin()});
    return attend(x, past);
  };
  check_warning(body, row, "a cache of fixed length");

  const auto snapshot = graphed<Tensor>(body, {.recheck = 0});
  CHECK_ERROR(snapshot(row(0)), host_value_changes, "a cache of fixed length");
}

DEVICE_TEST("a number that keeps changing is told of Value") {
  std::int64_t position = 0;
  check_warning([&](const Tensor& x) { return x.roll(++position, 1); }, row, "Value");
}

DEVICE_TEST("a snapshot whose weights keep being replaced is told of copy_") {
  Tensor weight = row(0);
  std::vector<std::string> told;
  reprise::GraphedOptions options = test::following(&told);
  options.recheck = 0;
  const auto net = graphed<Tensor>([&](const Tensor& x) { return x * weight; }, options);
  for (int call = 0; call < 200 && told.empty(); ++call) {
    weight = weight + 1;
    or_throw(net(row(call)));
  }
  REQUIRE_FALSE(told.empty());
  CHECK_MESSAGE(told[0].find("copy_") != std::string::npos, told[0]);
  check_is_quoted(told[0]);
}

GPU_TEST("padding that changes the answer is told of a mask or the true size") {
  const auto net = graphed<Tensor>([](const Tensor& x) { return x.mean(0); },
                                   {.buckets = reprise::Buckets{.sizes = {8}}});
  const auto prepared = net.prepare({test::sample({5, 4}, 0, at::kCUDA)});
  CHECK_ERROR(prepared, replay_mismatch, "true_size");
  if (!prepared) check_is_quoted(prepared.error().message());
}

DEVICE_TEST("a wait that is refused is told of a substitute") {
  const auto body = [](const Tensor& x) { return x.index({x.sin() > 0}); };
  const auto net = graphed<Tensor>(body, {.capture = {.breaks = reprise::Breaks::refuse}});
  const auto result = net(row(0));
  CHECK_ERROR(result, host_sync, "nonzero_static");
  if (!result) check_is_quoted(result.error().message());
}

}  // namespace messages_test
