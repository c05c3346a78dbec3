// How a Graphed whose `recheck` is not 1 serves its calls, and when it follows the body after all.

#include <cstdint>
#include <string>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/devices.hpp"
#include "support/twins.hpp"

namespace snapshots_test {

using at::Tensor;
using reprise::graphed;
using reprise::or_throw;
using test::same;
using test::sample;

DEVICE_TEST("each kind of call gets a snapshot in its first call") {
  const auto body = [](const Tensor& x) { return x.sin() * 2; };
  const auto net = graphed<Tensor>(body, {.max_graphs = 2, .recheck = 0});
  for (const std::int64_t size : {4, 5, 4, 5, 6, 5}) {
    const Tensor x = sample({size}, size, device);
    CHECK(same(or_throw(net(x)), body(x)));
  }
  const reprise::GraphedStats stats = net.stats();
  CHECK_EQ(std::vector{stats.captures, stats.replays, stats.evictions, stats.graphs},
           std::vector<std::size_t>{3, 6, 1, 2});
}

DEVICE_TEST("a snapshot is padded, and its results are cut") {
  const auto body = [](const Tensor& x) { return x.cumsum(0) + 1; };
  const auto net = graphed<Tensor>(body, {.buckets = reprise::Buckets{.sizes = {8}}, .recheck = 0});
  for (const std::int64_t size : {3, 8, 5, 9}) {
    const Tensor x = sample({size, 2}, size, device).round();
    CHECK(same(or_throw(net(x)), body(x)));
  }
  const reprise::GraphedStats stats = net.stats();
  CHECK_EQ(std::vector{stats.captures, stats.replays, stats.eager.size},
           std::vector<std::size_t>{1, 3, 1});

  const auto mean = graphed<Tensor>([](const Tensor& x) { return x.mean(); },
                                    {.buckets = reprise::Buckets{.sizes = {8}}, .recheck = 0});
  CHECK_ERROR(mean(sample({3}, 1, device)), replay_mismatch, "padding");
  CHECK_EQ(mean.stats().captures, 0);
}

DEVICE_TEST("a first run that makes state counts as the call, with or without buckets") {
  for (const bool has_buckets : {false, true}) {
    Tensor total;
    const auto body = [&](const Tensor& x) {
      if (!total.defined()) total = at::zeros({}, x.options());
      return total.add_(x.sum()) * 2;
    };
    reprise::GraphedOptions options{.recheck = 0};
    if (has_buckets) options.buckets = reprise::Buckets{.sizes = {8}};
    const auto net = graphed<Tensor>(body, options);
    for (int call = 1; call <= 4; ++call)
      CHECK_EQ(or_throw(net(at::ones({3}, device))).item<float>(), 6 * call);
    CHECK_EQ(net.stats().eager.early, 1);
    CHECK_EQ(net.stats().replays, 3);
  }
}

DEVICE_TEST("a snapshot whose weight has been replaced is captured again") {
  Tensor weight = sample({4}, 0, device);
  const auto body = [&](const Tensor& x) { return x * weight; };
  const auto net = graphed<Tensor>(body, {.recheck = 0});
  const Tensor x = sample({4}, 1, device);
  for (int call = 0; call < 6; ++call) {
    if (call == 3) weight = weight + 1;
    CHECK(same(or_throw(net(x)), body(x)));
  }
  CHECK_EQ(net.stats().captures, 2);
  CHECK_EQ(net.stats().replays, 6);
}

DEVICE_TEST("only the kinds of call that have a break are followed") {
  const Tensor total = at::zeros({}, device);
  double factor = 2;
  const auto body = [&](const Tensor& x) {
    total.add_(1);
    return x.size(0) == 4 ? x.sin() * factor * x.sum().item<float>() : x.cos();
  };
  const auto net = graphed<Tensor>(body, {.recheck = 2});
  for (int call = 0; call < 8; ++call) {
    if (call == 4) factor = 3;
    const Tensor x = sample({4 + (call % 2)}, call, device);
    CHECK(same(or_throw(net(x)), body(x)));
  }
  CHECK_EQ(total.item<int>(), 16);
  CHECK_EQ(net.stats().rechecks, 2);
  CHECK_EQ(net.stats().replays + net.stats().eager_calls, 8);
}

DEVICE_TEST("a snapshot refuses a wait if breaks are refused, or falls back") {
  const auto body = [](const Tensor& x) { return x * x.sum().item<float>(); };
  reprise::GraphedOptions options{.capture = {.breaks = reprise::Breaks::refuse}, .recheck = 0};
  const Tensor x = sample({4}, 0, device);
  CHECK_ERROR(graphed<Tensor>(body, options)(x), host_sync, "aten::item", "Breaks::allow");

  std::vector<std::string> told;
  options.fallback = true;
  options.on_fallback = [&](const reprise::Error& error) { told.push_back(error.message()); };
  const auto net = graphed<Tensor>(body, options);
  for (int call = 0; call < 4; ++call) CHECK(same(or_throw(net(x)), body(x)));
  CHECK_EQ(net.stats().fallbacks, 4);
  CHECK_EQ(told.size(), 1);
}

}  // namespace snapshots_test
