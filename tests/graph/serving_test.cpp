// A Graphed in a server: what it spends on captures, in time and memory, and who has to wait.

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <future>
#include <utility>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/bodies.hpp"
#include "support/devices.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
#include <ATen/cuda/CUDAContextLight.h>

namespace serving_test {

using namespace std::chrono_literals;
using at::Tensor;
using reprise::Buckets;
using reprise::graphed;
using reprise::InPlace;
using reprise::or_throw;
using reprise::Value;
using test::affine;
using test::close;
using test::on_device;
using test::same;

struct Request {
  Tensor x;
  reprise::Static<int> step = 0;
};

/// The warnings of 300 calls, of which all but a few have to run eagerly.
template <class F>
std::vector<reprise::Error> warnings_of(const F& request_for, const Tensor& weight) {
  std::vector<reprise::Error> told;
  const auto body = [&](const Request& in) { return (in.x * weight) + in.step.value(); };
  auto net = graphed<Request>(
      body, {.on_fallback = [&](const auto& why) { told.push_back(why); }, .recheck = 0});
  for (int call = 0; call < 300; ++call) {
    const Request in = request_for(call);
    REQUIRE(same(or_throw(net(in)), body(in)));
  }
  const reprise::GraphedStats stats = net.stats();
  CHECK_LE(stats.captures, 6);
  CHECK_EQ(stats.eager.cost, stats.eager_calls);
  CHECK_EQ(stats.replays + stats.eager_calls, 300);
  REQUIRE_EQ(told.size(), 1);
  return told;
}

DEVICE_TEST("captures stop where they do not pay and one warning names the cause") {
  Tensor weight = at::ones({1}, on_device());
  const Tensor x = at::ones({2, 3}, on_device());
  CHECK_ERROR(warnings_of([](int call) { return Request{at::ones({2, call + 1}, on_device())}; },
                          weight)[0],
              limit_exceeded, "dimension 1 of input `x`", "buckets");
  CHECK_ERROR(warnings_of([&](int call) { return Request{x, call / 6}; }, weight)[0],
              limit_exceeded, "`step`", "Value");
  const auto swapping = [&](int call) {
    if (call % 6 == 0) weight = weight + 1;
    return Request{x};
  };
  CHECK_ERROR(warnings_of(swapping, weight)[0], limit_exceeded, "stale", "copy_");
}

DEVICE_TEST("ragged sizes get few captures and eager calls are counted by cause") {
  using In = std::vector<Tensor>;
  auto net = graphed<In>([](const In& in) { return at::cat(in).sum(); },
                         {.on_fallback = [](const auto&) {}, .recheck = 0});
  for (std::int64_t call = 1; call <= 20; ++call) {
    In in;
    for (std::int64_t i = 1; i <= 8; ++i) in.push_back(at::ones({call * i}, on_device()));
    CHECK_EQ(or_throw(net(in)).item<float>(), 36 * call);
  }
  CHECK_LE(net.stats().captures, 4);

  auto other = graphed<In>([](const In& in) { in[0].add_(in[1]); },
                           {.buckets = Buckets{.sizes = {4}}, .eager_calls = 1});
  const Tensor x = at::ones({4}, on_device());
  const Tensor large = at::ones({5}, on_device());
  for (const In& in : {In{x, x + 1}, In{x, x + 1}, In{x, x}, In{large, large}}) or_throw(other(in));
  const reprise::EagerCauses causes = other.stats().eager;
  CHECK_EQ(std::vector{causes.early, causes.arguments, causes.size, other.stats().eager_calls},
           std::vector<std::size_t>{1, 1, 1, 3});
}

GPU_TEST("after prepare no request of any size on any stream is eager or checked") {
  struct Text {
    Tensor tokens;
    Tensor mask{};
  };
  const Tensor table = at::randn({50, 8}, on_device());
  std::atomic<int> runs = 0;
  const auto body = [&](const Text& in) {
    ++runs;
    const Tensor x = at::embedding(table, in.tokens) * in.mask.unsqueeze(1);
    return std::vector{x.sum(1) / in.mask.sum(), x.slice(1, 0, INT64_MAX, 2)};
  };
  const reprise::BucketList buckets{Buckets{.dim = 0, .sizes = {4}},
                                    Buckets{.dim = 1, .sizes = {4, 8}, .mask = "mask"}};
  const auto text = [](std::int64_t rows, std::int64_t length) {
    return Text{at::randint(50, {rows, length}, on_device(at::kLong))};
  };
  const auto pooled = [&](const Text& in) { return body(in)[0]; };
  auto net = graphed<Text>(pooled, {.buckets = buckets, .instances = 2});
  or_throw(net.prepare({{at::zeros({4, 4}, on_device(at::kLong))}, text(4, 8)}));
  auto strided = graphed<Text>(body, {.buckets = Buckets{.dim = 1, .sizes = {8}, .mask = "mask"}});
  or_throw(strided.prepare({text(2, 8)}));
  runs = 0;
  test::on_threads(2, [&](int /*thread*/) {
    for (std::int64_t length = 1; length <= 8; ++length) {
      for (std::int64_t rows = 1; rows <= 4; ++rows) {
        const Text in = text(rows, length);
        CHECK(close(or_throw(net(in)), at::embedding(table, in.tokens).mean(1)));
      }
      CHECK_EQ(or_throw(strided(text(2, length)))[1].size(1), (length + 1) / 2);
    }
  });
  CHECK_EQ(runs.load(), 2 * 8 * 5);
  CHECK_EQ(net.stats().eager_calls + strided.stats().eager_calls, 0);
  CHECK_EQ(net.stats().captures, 4);
}

/// Replays from another thread while a body that begins with `prelude` is being captured, and tells
/// whether that returned before the capture went on.
template <class F>
bool passes_a_capture(std::chrono::milliseconds patience, const F& prelude) {
  std::function<void()> interrupt;
  const auto body = [&](const Tensor& x) {
    if (x.size(0) == 2) prelude();
    if (test::capturing() && interrupt) std::exchange(interrupt, nullptr)();
    return affine(x);
  };
  auto net = graphed<Tensor>(body, test::snapshot());
  const Tensor old = at::randn({8}, on_device());
  or_throw(net(old));
  std::future<Tensor> other;
  bool passed = false;
  interrupt = [&] {
    other = std::async(std::launch::async, [&] { return or_throw(net(old)); });
    passed = other.wait_for(patience) == std::future_status::ready;
  };
  const Tensor x = at::randn({2}, on_device());
  CHECK(same(or_throw(net(x)), affine(x)));
  CHECK(same(other.get(), affine(old)));
  return passed;
}

GPU_TEST("a replay passes a capture unless that writes state") {
  const Tensor count = at::zeros({}, on_device(at::kLong));
  CHECK(passes_a_capture(20s, [] {}));
  CHECK_FALSE(passes_a_capture(200ms, [&] { count.add_(1); }));
  CHECK_EQ(count.item<int>(), 1);
}

GPU_TEST("replays stay right while other graphs of their pool are made and verified") {
  const test::Mlp model{test::device_type()};
  const Tensor gain = at::ones({}, on_device());
  const auto body = [&](const Tensor& x) {
    if (x.size(0) == 40) gain.mul_(2);  // Others must not see this before it is undone.
    return model(x) * gain;
  };
  auto net = graphed<Tensor>(body, {.instances = 2});
  const Tensor x = at::randn({64, 16}, on_device());
  or_throw(net.prepare({x}));
  const Tensor expected = or_throw(net(x));
  std::atomic<bool> done = false;
  test::on_threads(4, [&](int thread) {
    while (thread > 0 && !done) REQUIRE(same(or_throw(net(x)), expected));
    const auto end = reprise::detail::finally([&] { done = true; });
    for (std::int64_t rows = 33; thread == 0 && rows <= 40; ++rows)
      or_throw(net.prepare({x.slice(0, 0, rows)}));
  });
  CHECK_EQ(net.stats().captures, 18);
  CHECK_EQ(net.stats().eager_calls, 0);
}

struct Step {
  Tensor x;
  Value<std::int64_t> position;
  InPlace cache;
};

ISOLATED_GPU_TEST("a large cache is rolled back and verified without a copy of it on the device") {
  const auto body = [](const Step& in) {
    Tensor y = in.x;
    for (const Tensor& layer : in.cache.tensor().unbind()) {
      layer.index_copy_(1, in.position.tensor().view({1}), y.tanh() * 2);
      y = y + layer.sum(1, true);
    }
    return y;
  };
  const Tensor cache = at::zeros({4, 8, 1 << 16, 128}, on_device());
  cache.slice(2, 0, 1000).normal_();
  const Tensor start = cache.slice(2, 0, 1010).clone();
  const Tensor x = at::randn({8, 1, 128}, on_device());
  const auto decode = [&](const auto& call) {
    cache.slice(2, 0, 1010).copy_(start);
    std::vector<Tensor> results;
    for (std::int64_t position = 1000; position < 1004; ++position)
      results.push_back(call({x, position, cache}));
    return at::cat({at::cat(results).view(-1), cache.sum(2).view(-1)});
  };
  const Tensor expected = decode(std::function<Tensor(const Step&)>{body});
  const std::int64_t before = test::Memory::now().reserved;
  c10::cuda::CUDACachingAllocator::resetPeakStats(0);
  auto net = graphed<Step>(body, {.recheck = 3});
  CHECK(same(
      decode(std::function<Tensor(const Step&)>{[&](const Step& in) { return or_throw(net(in)); }}),
      expected));
  CHECK((net.report().value().verified && net.stats().rechecks == 1));
  const auto peak = c10::cuda::CUDACachingAllocator::getDeviceStats(0).reserved_bytes[0].peak;
  CHECK_LT(peak - before, cache.nbytes() / 2);
}

GPU_TEST("a raw write to a large InPlace is undone like any other") {
  const Tensor cache = at::ones({1 << 24}, on_device());
  const auto body = [](const Step& in) {
    const Tensor place = in.cache.tensor().slice(0, 5'000'000, 5'000'008);
    test::raw_copy(place, place + in.x);
  };
  auto net = graphed<Step>(body, test::snapshot());
  auto followed = graphed<Step>(body);
  for (int call = 0; call < 3; ++call) or_throw(net({at::ones({8}, on_device()), 0, cache}));
  for (int call = 0; call < 6; ++call) or_throw(followed({at::ones({8}, on_device()), 0, cache}));
  CHECK_EQ((cache - 1).sum().item<float>(), 72);
  CHECK_EQ(net.stats().replays, 3);
}

ISOLATED_GPU_TEST("state that there is no memory to save gives an error that names the option") {
  const Tensor state = at::zeros({1 << 28}, on_device());
  const auto total = static_cast<double>(at::cuda::getCurrentDeviceProperties()->totalGlobalMem);
  c10::cuda::CUDACachingAllocator::setMemoryFraction(
      1.5 * static_cast<double>(state.nbytes()) / total, 0);
  auto net = graphed<Tensor>([&](const Tensor& x) { state.add_(x); }, test::snapshot());
  CHECK_ERROR(net(at::ones({1}, on_device())), out_of_memory, "CaptureOptions::rollback");
  CHECK_EQ(state.max().item<float>(), 0);
}

}  // namespace serving_test
#endif
