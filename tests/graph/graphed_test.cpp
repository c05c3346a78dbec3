// Graphed: what selects a graph, eviction, recovery, fallback and threads.

#include <torch/torch.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <random>
#include <sstream>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/bodies.hpp"
#include "support/devices.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

namespace graphed_test {

using at::Tensor;
using reprise::Buckets;
using reprise::graphed;
using reprise::or_throw;
using test::affine;
using test::close;
using test::on_device;
using test::same;

TEST_CASE("Graphed runs CPU tensors eagerly and unpadded and once for each call") {
  int runs = 0;
  const auto body = [&](const Tensor& x) { return ++runs, x - x.mean(); };
  auto net = graphed<Tensor>(body, {.buckets = Buckets{.dim = 0, .sizes = {4, 8}}});
  for (const std::int64_t size : {3, 8, 20}) {
    const Tensor x = at::randn({size});
    CHECK(same(or_throw(net(x)), x - x.mean()));
  }
  CHECK_EQ(runs, 3);
  CHECK_EQ(net.stats().eager_calls, 3);
  CHECK_EQ(net.stats().captures, 0);
  CHECK_EQ(net.stats().replays, 0);
}

TEST_CASE("Graphed on the CPU gives the body its Values and InPlace tensors and the true size") {
  struct In {
    Tensor x;
    reprise::Value<float> scale;
    reprise::Value<std::int64_t> rows;
    reprise::InPlace total;
  };
  const auto body = [](const In& in) {
    in.total.tensor().add_(in.x.sum() * in.scale.tensor() / in.rows.tensor());
  };
  auto net = graphed<In>(body, {.buckets = Buckets{.sizes = {8}, .true_size = "rows"}});
  const Tensor total = at::zeros({});
  or_throw(net({at::ones({5}), reprise::Value<float>{3}, reprise::Value<std::int64_t>{0},
                reprise::InPlace{total}}));
  CHECK_EQ(total.item<float>(), 3);
}

TEST_CASE("an eager call that throws is an Error and Graphed goes on") {
  auto net = graphed<Tensor>([](const Tensor& x) { return x.view({2, 2}); });
  CHECK_ERROR(net(at::ones({5})), body_threw, "[2, 2]");
  CHECK(same(or_throw(net(at::ones({4}))), at::ones({2, 2})));
}

TEST_CASE("a moved-from Graphed says so") {
  auto first = graphed<Tensor>(affine);
  auto second = std::move(first);
  // NOLINTNEXTLINE(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
  CHECK_ERROR(first(at::ones({4})), invalid_state);
  CHECK(same(or_throw(second(at::ones({4}))), at::full({4}, 3.0)));
}

#if REPRISE_HAS_CUDA
Tensor row(std::int64_t size = 8) { return at::randn({size}, on_device()); }

template <class Net>
void check_affine(Net& net, const Tensor& x) {
  CHECK(same(or_throw(net(x)), affine(x)));
}

GPU_TEST("Graphed captures once for each shape and dtype") {
  auto net = graphed<Tensor>(affine);
  for (int round = 0; round < 4; ++round) {
    for (const Tensor& x : {row(8), row(9), row(8).to(at::kHalf), row(8).view({2, 4})}) {
      check_affine(net, x);
    }
  }
  check_affine(net, at::ones({8}));
  CHECK_EQ(net.stats().captures, 4);
  CHECK_EQ(net.stats().graphs, 4);
  CHECK_GE(net.stats().replays, 8);
  CHECK_EQ(net.stats().replays + net.stats().eager.early, 16);
  CHECK_EQ(net.stats().eager.no_gpu, 1);
  CHECK_GT(net.stats().bytes, 0);
}

DEVICE_TEST("the structure of a bundle and the address of an InPlace select the graph") {
  using In = std::tuple<std::vector<Tensor>, reprise::InPlace>;
  const auto body = [](const In& in) {
    for (const Tensor& term : std::get<0>(in)) std::get<1>(in).tensor().add_(term);
  };
  auto net = graphed<In>(body);
  const Tensor one = at::ones({8}, on_device());
  const Tensor first = at::zeros({8}, on_device());
  const Tensor second = at::zeros({8}, on_device());
  for (int round = 0; round < 3; ++round) {
    or_throw(net({{one}, reprise::InPlace{first}}));
    or_throw(net({{one, one}, reprise::InPlace{first}}));
    or_throw(net({{one}, reprise::InPlace{second}}));
  }
  CHECK(same(first, one * 9));
  CHECK(same(second, one * 3));
  CHECK_EQ(net.stats().captures, 3);
}

GPU_TEST("grad mode and autocast select the graph") {
  const test::Mlp model{test::device_type()};
  const auto body = [&](const Tensor& x) {
    return model(x) + (at::GradMode::is_enabled() ? 1 : 0);
  };
  auto net = graphed<Tensor>(body);
  const Tensor x = at::randn({4, 16}, on_device());
  for (int round = 0; round < 3; ++round) {
    CHECK(close(or_throw(net(x)), body(x)));
    const torch::NoGradGuard no_grad;
    CHECK(close(or_throw(net(x)), body(x)));
    const test::Autocast autocast;
    CHECK(close(or_throw(net(x)), body(x), 2e-2));
  }
  CHECK_EQ(net.stats().captures, 3);
}

DEVICE_TEST("a key lets a host number such as a learning rate change") {
  int rate = 0;
  auto net =
      graphed<Tensor>([&](const Tensor& x) { return x * rate; }, {.key = [&] { return rate; }});
  const Tensor x = row();
  for (const int next : {2, 3, 2, 3, 2, 3}) {
    rate = next;
    CHECK(same(or_throw(net(x)), x * next));
  }
  CHECK_EQ(net.stats().captures, 2);
}

DEVICE_TEST("every call has the effect of one eager call whether it captures or not") {
  for (const std::size_t eager_calls : {0, 2}) {
    const Tensor calls = at::zeros({}, on_device());
    const auto body = [&](const Tensor& x) { return x.add_(1) * calls.add_(1) + at::rand_like(x); };
    const auto sequence = [&](const auto& call) {
      calls.zero_();
      const std::array inputs{at::zeros({8}, on_device()), at::zeros({5}, on_device())};
      std::size_t turn = 0;
      return test::draws(3, 8, [&] { return call(inputs.at(turn++ % 2)).narrow(0, 0, 5); });
    };
    auto net = graphed<Tensor>(body, {.eager_calls = eager_calls});
    const Tensor expected = sequence(body);
    CHECK(same(sequence([&](const Tensor& x) { return or_throw(net(x)); }), expected));
    CHECK_EQ(calls.item<int>(), 8);
    CHECK_GE(net.stats().eager_calls, 2 * std::max<std::size_t>(eager_calls, 1));
    CHECK_GE(net.stats().replays, 2);
  }
}

DEVICE_TEST("prepare captures ahead of time and reports progress and has no other effect") {
  const Tensor calls = at::zeros({}, on_device());
  auto net = graphed<Tensor>([&](const Tensor& x) { return calls.add_(1), affine(x); });
  std::vector<std::size_t> progress;
  or_throw(net.prepare({row(2), row(16), row(4)}, [&](std::size_t done, std::size_t total) {
    CHECK_EQ(total, 3);
    progress.push_back(done);
  }));
  CHECK_EQ(progress, std::vector<std::size_t>{1, 2, 3});
  CHECK_EQ(calls.item<int>(), 0);
  CHECK_EQ(net.stats().captures, 3);
  for (const std::int64_t size : {4, 2, 16}) check_affine(net, row(size));
  CHECK_EQ(net.stats().captures, 3);
  CHECK_EQ(net.stats().eager_calls, 0);
}

GPU_TEST("graphs that share a pool may be called in any order on any stream") {
  const auto body = [](const Tensor& x) { return affine(affine(x).flip(0)); };
  auto net = graphed<Tensor>(body);
  const Tensor table = at::randn({60, 1 << 16}, on_device());
  const std::array streams{c10::cuda::getStreamFromPool(), c10::cuda::getStreamFromPool()};
  c10::cuda::device_synchronize();
  std::mt19937 random{1};
  std::vector<std::pair<Tensor, Tensor>> calls;
  for (const Tensor& whole : table.unbind()) {
    const c10::cuda::CUDAStreamGuard on_stream{streams.at(random() % 2)};
    if (random() % 4 == 0) test::stall(1'000);
    const Tensor x = whole.narrow(0, 0, std::int64_t{1} << (13 + (random() % 4)));
    calls.emplace_back(x, or_throw(net(x)));
  }
  c10::cuda::device_synchronize();
  for (const auto& [x, y] : calls) REQUIRE(same(y, body(x)));
  CHECK_EQ(net.stats().captures, 4);
}

GPU_TEST("clear drops every graph and later calls capture again") {
  auto net = graphed<Tensor>(affine);
  for (std::size_t round = 1; round <= 3; ++round) {
    CHECK_FALSE(net.report().has_value());
    for (int call = 0; call < 3; ++call) check_affine(net, row());
    CHECK(net.report().value().verified);
    net.clear();
    CHECK_EQ(net.stats().captures, round);
    CHECK_EQ(net.stats().graphs, 0);
    CHECK_EQ(net.stats().bytes, 0);
  }
}

DEVICE_TEST("the limit on graphs evicts the least recently used") {
  auto net = graphed<Tensor>(affine, {.max_graphs = 2});
  or_throw(net.prepare({row(1), row(2)}));
  check_affine(net, row(1));
  for (int call = 0; call < 20; ++call) check_affine(net, row(3));
  CHECK_EQ(net.stats().evictions, 1);
  CHECK_EQ(net.stats().graphs, 2);
  const auto before = net.stats();
  check_affine(net, row(1));
  CHECK_EQ(net.stats().captures, before.captures);
  CHECK_EQ(net.stats().eager_calls, before.eager_calls);
}

// Not with expandable segments, where one pool grows to serve all of these sizes.
ISOLATED_GPU_TEST("the limit on bytes is kept") {
  constexpr std::size_t limit = 256 * test::mebibyte;
  auto net = graphed<Tensor>(affine, {.max_bytes = limit});
  for (const std::int64_t millions : {2, 4, 6, 8, 10, 12}) {
    const Tensor x = row(millions * 1'000'000);
    or_throw(net.prepare({x}));
    check_affine(net, x);
    CHECK_LE(net.stats().bytes, limit);
  }
  CHECK_GT(net.stats().evictions, 0);
  CHECK_ERROR(net.prepare({row(50'000'000)}), limit_exceeded, "max_bytes");
  check_affine(net, row());
}

DEVICE_TEST("shapes that never repeat settle into eager calls") {
  auto net = graphed<Tensor>(affine, {.max_graphs = 4});
  for (std::int64_t size = 1; size <= 200; ++size) check_affine(net, row(size));
  const auto settled = net.stats();
  for (std::int64_t size = 201; size <= 400; ++size) check_affine(net, row(size));
  CHECK_EQ(net.stats().captures, settled.captures);
  CHECK_EQ(net.stats().eager_calls, settled.eager_calls + 200);

  for (int call = 0; call < 100; ++call) check_affine(net, row(1000));
  CHECK_EQ(net.stats().captures, settled.captures + 1);
}

DEVICE_TEST("after a checkpoint is reloaded every graph gives the new answer") {
  const torch::NoGradGuard no_grad;
  torch::nn::Linear layer{16, 4};
  layer->to(test::device_type());
  auto net = graphed<Tensor>([&](const Tensor& x) { return layer(x); });
  for (std::size_t round = 1; round <= 3; ++round) {
    std::stringstream checkpoint;
    torch::save(torch::nn::Linear{16, 4}, checkpoint);
    torch::load(layer, checkpoint, at::Device{test::device_type()});
    for (const std::int64_t rows : {2, 3, 2, 3, 2, 3, 2, 3, 2, 3, 2, 3, 2, 3, 2, 3}) {
      const Tensor x = at::randn({rows, 16}, on_device());
      CHECK(close(or_throw(net(x)), layer(x)));
    }
    CHECK_EQ(net.stats().captures, 2 * round);
    CHECK_EQ(net.stats().graphs, 2);
  }
}

DEVICE_TEST("a body that cannot be captured gives its error or by option runs eagerly") {
  const Tensor calls = at::zeros({}, on_device());
  const auto body = [&](const Tensor& x) { return calls.add_(1), x.index({x > 0}); };
  const Tensor x = row();
  const reprise::CaptureOptions whole{.breaks = reprise::Breaks::refuse};
  auto strict = graphed<Tensor>(body, {.capture = whole});
  for (int call = 0; call < 2; ++call) CHECK_ERROR(strict(x), host_sync, "index");
  CHECK_EQ(calls.item<int>(), 0);

  std::vector<reprise::Error> reasons;
  const auto note = [&](const reprise::Error& reason) { reasons.push_back(reason); };
  auto lenient = graphed<Tensor>(body, {.capture = whole, .fallback = true, .on_fallback = note});
  for (int call = 0; call < 3; ++call) CHECK(same(or_throw(lenient(x)), x.index({x > 0})));
  CHECK_EQ(calls.item<int>(), 3);
  CHECK_EQ(lenient.stats().eager_calls, 3);
  CHECK_EQ(lenient.stats().fallbacks, 3);
  REQUIRE_EQ(reasons.size(), 1);
  CHECK_ERROR(reasons[0], host_sync, "index");
}

DEVICE_TEST("without a callback the reason for a fallback is one libtorch warning") {
  struct Warnings : c10::WarningHandler {
    void process(const c10::Warning& warning) override { texts.push_back(warning.msg()); }
    std::vector<std::string> texts;
  } warnings;
  const c10::WarningUtils::WarningHandlerGuard listening{&warnings};
  auto net = graphed<Tensor>([](const Tensor& x) { return x * x.sum().item<float>(); },
                             {.capture = {.breaks = reprise::Breaks::refuse}, .fallback = true});
  for (int call = 0; call < 3; ++call) (void)or_throw(net(row()));
  REQUIRE_EQ(warnings.texts.size(), 1);
  CHECK_NE(warnings.texts[0].find("item"), std::string::npos);
}

void check_runs_eagerly(reprise::GraphedOptions options) {
  using In = std::tuple<Tensor, reprise::Value<float>>;
  const auto body = [](const In& in) {
    return at::stack({std::get<0>(in).max(), std::get<1>(in).tensor()});
  };
  auto net = graphed<In>(body, std::move(options));
  const Tensor y = or_throw(net({at::ones({8}, on_device()), reprise::Value<float>{2}}));
  CHECK(same(y, at::arange(1, 3, on_device())));
  CHECK_EQ(net.stats().eager_calls, 1);
  CHECK_EQ(net.stats().captures, 0);
}

GPU_TEST("a disabled Graphed runs eagerly") { check_runs_eagerly({.enabled = false}); }

GPU_TEST_WITH_ENV("REPRISE_DISABLE makes Graphed run eagerly", "REPRISE_DISABLE=1") {
  check_runs_eagerly({});
}

GPU_TEST("with several instances a caller does not wait behind another stream") {
  auto net = graphed<Tensor>(affine, {.instances = 2});
  const Tensor x = row();
  const auto busy = c10::cuda::getStreamFromPool();
  const auto idle = c10::cuda::getStreamFromPool();
  const auto call_on = [&](c10::cuda::CUDAStream stream, std::int64_t delay) {
    const c10::cuda::CUDAStreamGuard on_stream{stream};
    test::stall(delay);
    return or_throw(net(x));
  };
  c10::cuda::device_synchronize();
  for (int round = 0; round < 3; ++round) {
    (void)call_on(busy, 20'000);
    (void)call_on(idle, 0);
    c10::cuda::device_synchronize();
  }
  const Tensor late = call_on(busy, 500'000);
  const Tensor early = call_on(idle, 0);
  idle.synchronize();
  CHECK_FALSE(busy.query());
  busy.synchronize();
  CHECK(same(early, affine(x)));
  CHECK(same(late, affine(x)));
}

ISOLATED_GPU_TEST("8 threads make 100000 calls of random sizes while weights are reloaded") {
  constexpr int rounds = 10;
  constexpr int calls_per_round = 1250;
  constexpr std::int64_t most_rows = 18;
  // Small integers make every sum exact. The product avoids cuBLAS, whose eager calls would leave
  // a workspace for each pair of thread and stream.
  const auto integers = [](std::int64_t rows) {
    return at::randint(-4, 5, {rows, 16}, on_device());
  };
  const Tensor requests = integers(calls_per_round * most_rows);
  Tensor weight = integers(16);
  const auto body = [&](const Tensor& x) { return (x.unsqueeze(2) * weight).sum(1).relu(); };
  auto net = graphed<Tensor>(
      body, {.buckets = Buckets{.dim = 0, .sizes = {1, 2, 4, 8, 16}}, .instances = 2});

  std::vector<c10::cuda::CUDAStream> streams;
  while (streams.size() < 8) streams.push_back(c10::cuda::getStreamFromPool());
  std::atomic<int> wrong = 0;
  test::Memory settled;
  for (int round = 0; round < rounds; ++round) {
    weight.set_data(integers(16));
    Tensor expected = body(requests);
    test::on_threads(8, [&](int thread) {
      // libtorch keeps cached blocks for each stream, so every round uses the same ones.
      const c10::cuda::CUDAStreamGuard on_stream{streams.at(thread)};
      std::mt19937 random(thread);
      std::vector<Tensor> answers;
      std::int64_t served = 0;
      while (answers.size() < calls_per_round) {
        const auto rows = static_cast<std::int64_t>(1 + (random() % most_rows));
        answers.push_back(or_throw(net(requests.narrow(0, served, rows))));
        served += rows;
      }
      if (!same(at::cat(answers), expected.narrow(0, 0, served))) ++wrong;
    });
    expected.reset();
    // Calls do not wait for another thread's capture, so some graphs may still be missing.
    for (const std::int64_t rows : {1, 2, 4, 8, 16}) or_throw(net.prepare({integers(rows)}));
    if (round == 2) settled = test::Memory::now();
  }
  CHECK_EQ(wrong.load(), 0);
  CHECK_EQ(net.stats().replays + net.stats().eager_calls, 100'000);
  CHECK_GT(net.stats().replays, 20'000);
  test::check_flat_since(settled);
}
#endif

}  // namespace graphed_test
