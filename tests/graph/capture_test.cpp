// capture, GraphCapture and the three ways to run a GraphExec.

#include <ATen/record_function.h>
#include <torch/torch.h>

#include <array>
#include <memory>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "reprise/reprise.hpp"

#if REPRISE_HAS_CUDA
#include <ATen/cuda/CUDAGraph.h>
#endif

#include "support/bodies.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

namespace capture_test {

using at::Tensor;
using reprise::or_throw;
using test::affine;
using test::gpu;
using test::same;

using Exec = reprise::GraphExec<Tensor, Tensor>;
using Scope = reprise::GraphCapture<Tensor>;

static_assert(!std::is_copy_constructible_v<Exec> && !std::is_copy_assignable_v<Exec>);
static_assert(std::is_nothrow_move_constructible_v<Exec> && std::is_move_assignable_v<Exec>);
static_assert(std::is_nothrow_destructible_v<Exec>);
static_assert(!std::is_copy_constructible_v<Scope> && std::is_move_constructible_v<Scope>);

TEST_CASE("capture refuses a body that stays on the CPU, and runs it only where it might upload") {
  int runs = 0;
  const auto body = [&](const Tensor& x) { return x * ++runs; };
  CHECK_ERROR(reprise::capture(body, at::ones({4})), no_cuda);
  CHECK_ERROR(Scope::begin(at::ones({4})), no_cuda);
  CHECK_EQ(runs, REPRISE_HAS_CUDA && at::hasCUDA() ? 1 : 0);
}

#if REPRISE_HAS_CUDA
using test::captured;

struct Pair {
  Tensor left, right;
};
struct Layer {
  Tensor key, value;
};
struct Step {
  Tensor tokens;
  std::vector<Layer> past;
  std::optional<Tensor> mask;
  reprise::InPlace cache;
};

Pair sum_and_product(const Pair& in) { return {in.left + in.right, in.left * in.right}; }
Tensor random_row(std::int64_t size = 8) { return at::randn({size}, gpu()); }
Pair random_pair() { return {random_row(), random_row()}; }

GPU_TEST("a torch::nn model equals eager over 100 different inputs") {
  namespace nn = torch::nn;
  nn::Sequential model{nn::Conv2d{3, 8, 3}, nn::BatchNorm2d{8},        nn::ReLU{},
                       nn::Flatten{},       nn::Linear{8 * 6 * 6, 16}, nn::GELU{}};
  model->to(at::kCUDA);
  model->eval();
  const torch::NoGradGuard no_grad;
  const auto body = [&](const Tensor& x) { return model->forward(x); };
  auto exec = captured(body, at::randn({2, 3, 8, 8}, gpu()));
  for (int i = 0; i < 100; ++i) {
    const Tensor x = at::randn({2, 3, 8, 8}, gpu());
    REQUIRE(test::close(or_throw(exec(x)), body(x)));
  }
}

GPU_TEST("every kind of bundle goes in and comes out") {
  using Row = reprise::TensorOf<float, reprise::dynamic>;
  struct In {
    Row row;
    reprise::Value<float> scale;
    reprise::Value<std::int64_t> shift;
    std::tuple<Tensor, std::array<Tensor, 2>> nested;
    std::vector<Pair> pairs;
    std::optional<Tensor> present, absent;
  };
  struct Out {
    std::vector<Tensor> sums;
    std::tuple<Tensor, std::optional<Tensor>, std::optional<Tensor>> rest;
  };
  const auto body = [](const In& in) {
    Out out;
    for (const Pair& pair : in.pairs) out.sums.push_back(pair.left + pair.right);
    const auto& [single, both] = in.nested;
    const Tensor row = in.row;
    out.rest = {row * in.scale.tensor() + in.shift.tensor(),
                single + both[0] * both[1] - *in.present, in.absent};
    return out;
  };
  const auto make = [](float scale, std::int64_t shift) {
    return In{or_throw(Row::from(random_row())),
              reprise::Value<float>{scale},
              reprise::Value<std::int64_t>{shift},
              {random_row(), {random_row(), random_row()}},
              {random_pair(), random_pair()},
              random_row(),
              std::nullopt};
  };
  auto exec = captured(body, make(1, 0));
  for (int i = 2; i < 5; ++i) {
    const In in = make(static_cast<float>(i), -i);
    const Out out = or_throw(exec(in));
    const auto& [single, both] = in.nested;
    const Tensor row = in.row;
    REQUIRE_EQ(out.sums.size(), 2);
    CHECK(same(out.sums[1], in.pairs[1].left + in.pairs[1].right));
    CHECK(same(std::get<0>(out.rest), row * i - i));
    CHECK(same(std::get<1>(out.rest).value(), single + both[0] * both[1] - *in.present));
    CHECK_FALSE(std::get<2>(out.rest).has_value());
  }
}

GPU_TEST("calls queued behind a busy stream keep their own inputs and Values and results") {
  using In = std::tuple<Tensor, reprise::Value<float>>;
  auto exec = captured([](const In& in) { return std::get<0>(in) * std::get<1>(in).tensor(); },
                       In{random_row(), reprise::Value<float>{1}});
  const Tensor rows = at::randn({50, 8}, gpu());
  std::vector<Tensor> results;
  test::stall(20'000);
  for (int i = 0; i < 50; ++i) {
    results.push_back(or_throw(exec({rows[i], reprise::Value<float>{static_cast<float>(i)}})));
  }
  CHECK(same(at::stack(results), rows * at::arange(50, gpu()).unsqueeze(1)));
}

GPU_TEST("a call is enqueued on the current stream and the host does not wait") {
  const Tensor x = at::zeros({8}, gpu());
  auto exec = captured(affine, x);
  for (const auto stream : {c10::cuda::getDefaultCUDAStream(), c10::cuda::getStreamFromPool()}) {
    c10::cuda::device_synchronize();
    const c10::cuda::CUDAStreamGuard on_stream{stream};
    // The first use of a stream may allocate, and the first use of a kernel loads it.
    (void)or_throw(exec(x.fill_(0)));
    test::stall(200'000);
    const Tensor y = or_throw(exec(x.fill_(3)));
    CHECK_FALSE(stream.query());
    CHECK(same(y, at::full({8}, 7, gpu())));
  }
}

GPU_TEST("into writes the caller's tensors and checks them first") {
  auto exec = captured(sum_and_product, random_pair());
  const Pair in = random_pair();
  const Pair out{random_row(), random_row(16).slice(0, 0, 16, 2)};
  or_throw(exec.into(in, out));
  CHECK(same(out.left, in.left + in.right));
  CHECK(same(out.right, in.left * in.right));

  CHECK_ERROR(exec.into(random_pair(), {out.left, random_row(9)}), input_mismatch, "right", "[9]");
  CHECK_ERROR(exec.into(random_pair(), {out.left, out.left}), invalid_argument);
  CHECK(same(out.left, in.left + in.right));
}

GPU_TEST("replay reads inputs() and writes outputs() and leaves an earlier caller alone") {
  auto exec = captured([](const Tensor& x) { return affine(x.add_(1)); }, random_row());
  const Tensor earlier_in = at::zeros({8}, gpu());
  const Tensor earlier_out = or_throw(exec(earlier_in));
  for (int i = 5; i < 8; ++i) {
    exec.inputs().fill_(i);
    or_throw(exec.replay());
    CHECK(same(exec.outputs(), at::full({8}, (2 * i) + 3, gpu())));
  }
  CHECK(same(earlier_in, at::ones({8}, gpu())));
  CHECK(same(earlier_out, at::full({8}, 3, gpu())));
  CHECK(same(or_throw(exec(earlier_in)), at::full({8}, 5, gpu())));
}

GPU_TEST("a write to an input reaches the caller's tensor but not the example") {
  const Pair example = random_pair();
  const Tensor example_left = example.left.clone();
  auto exec = captured([](const Pair& in) { in.left.narrow(0, 2, 4).add_(in.right[0]); }, example);
  CHECK(same(example.left, example_left));

  const Pair in = random_pair();
  const Tensor expected = in.left.clone();
  expected.narrow(0, 2, 4).add_(in.right[0]);
  or_throw(exec(in));
  CHECK(same(in.left, expected));
  CHECK(same(example.left, example_left));
  CHECK_ERROR(exec({in.left, in.left}), invalid_argument, "left", "right");
}

GPU_TEST("arguments may alias each other and the graph's own buffers") {
  auto exec = captured(sum_and_product, random_pair());
  const Tensor x = random_row();
  CHECK(same(or_throw(exec({x, x})).right, x * x));

  const Pair state = random_pair();
  const Pair next = sum_and_product(state);
  or_throw(exec.into(state, state));
  CHECK(same(state.left, next.left));
  CHECK(same(state.right, next.right));

  exec.inputs().left.copy_(x);
  exec.inputs().right.fill_(2);
  CHECK(same(or_throw(exec(exec.inputs())).right, x * 2));
  or_throw(exec.replay());
  CHECK(same(or_throw(exec(exec.outputs())).right, (x + 2) * (x * 2)));
}

GPU_TEST("an example whose fields are one tensor does not tie them together") {
  const Tensor x = random_row();
  auto exec = captured(sum_and_product, Pair{x, x});
  const Pair in = random_pair();
  CHECK(same(or_throw(exec(in)).left, in.left + in.right));
}

GPU_TEST("an output may be an input or a view or an outside tensor or a repeat or empty") {
  const Tensor weight = random_row();
  const auto body = [&](const Tensor& x) {
    const Tensor y = affine(x);
    return std::vector{x, y, y, y.view({2, 4}).t(), weight, y.sum(), y.narrow(0, 0, 0)};
  };
  auto exec = captured(body, random_row());
  const Tensor x = random_row();
  const std::vector<Tensor> out = or_throw(exec(x));
  (void)or_throw(exec(random_row()));
  const std::vector<Tensor> expected = body(x);
  REQUIRE_EQ(out.size(), expected.size());
  for (std::size_t i = 0; i < out.size(); ++i) CHECK_MESSAGE(same(out[i], expected[i]), i);
}

GPU_TEST("an input that differs from the example is named and nothing is launched") {
  const Tensor cache = at::zeros({8}, gpu());
  const Step good{random_row(),
                  {{random_row(), random_row()}, {random_row(), random_row()}},
                  random_row(),
                  reprise::InPlace{cache}};
  const auto body = [](const Step& in) {
    return in.cache.tensor().add_(1) + in.tokens + in.past[1].key + *in.mask;
  };
  auto exec = captured(body, good);
  const auto call_with = [&](const auto& change) {
    Step in = good;
    change(in);
    return exec(in);
  };
  CHECK_ERROR(call_with([](Step& in) { in.past[1].key = random_row(9); }), input_mismatch,
              "past[1].key", "[9]", "[8]");
  CHECK_ERROR(call_with([](Step& in) { in.tokens = random_row(1); }), input_mismatch, "tokens",
              "[1]", "[8]");
  CHECK_ERROR(call_with([](Step& in) { in.tokens = in.tokens.unsqueeze(0); }), input_mismatch,
              "tokens", "[1, 8]");
  CHECK_ERROR(call_with([](Step& in) { in.tokens = in.tokens.to(at::kDouble); }), input_mismatch,
              "tokens", "Double", "Float");
  CHECK_ERROR(call_with([](Step& in) { in.tokens = in.tokens.cpu(); }), input_mismatch, "tokens",
              "cpu", "cuda");
  CHECK_ERROR(call_with([](Step& in) { in.tokens = Tensor{}; }), input_mismatch, "tokens");
  CHECK_ERROR(call_with([](Step& in) { in.past.pop_back(); }), input_mismatch, "past", "1", "2");
  CHECK_ERROR(call_with([](Step& in) { in.mask.reset(); }), input_mismatch, "mask");
  CHECK_ERROR(call_with([&](Step& in) { in.cache = reprise::InPlace{cache.clone()}; }),
              input_mismatch, "cache", "0x");
  CHECK(same(cache, at::zeros({8}, gpu())));

  CHECK(same(or_throw(exec(good)), 1 + good.tokens + good.past[1].key + *good.mask));
  CHECK(same(cache, at::ones({8}, gpu())));
}

GPU_TEST("an undefined tensor in the example or the outputs is named") {
  CHECK_ERROR(reprise::capture(sum_and_product, Pair{random_row(), {}}), invalid_argument, "right");
  const auto half_made = [](const Tensor& x) { return Pair{{}, affine(x)}; };
  CHECK_ERROR(reprise::capture(half_made, random_row()), invalid_argument, "left");
}

GPU_TEST("a GraphExec keeps a move-only body and a moved-from one says so") {
  const Tensor x = random_row();
  auto weight = std::make_unique<Tensor>(at::full({8}, 3, gpu()));
  Exec first = captured([owned = std::move(weight)](const Tensor& in) { return in * *owned; }, x);
  Exec second = std::move(first);
  CHECK(same(or_throw(second(x)), x * 3));
  // NOLINTBEGIN(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
  CHECK_ERROR(first(x), invalid_state);
  CHECK_ERROR(first.into(x, random_row()), invalid_state);
  CHECK_ERROR(first.replay(), invalid_state);
  // NOLINTEND(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
  second = captured(affine, x);
  CHECK(same(or_throw(second(x)), affine(x)));
}

GPU_TEST("a replay does not run the body") {
  int runs = 0;
  auto exec = captured([&](const Tensor& x) { return ++runs, affine(x); }, random_row());
  runs = 0;
  (void)or_throw(exec(random_row()));
  or_throw(exec.replay());
  CHECK_EQ(runs, 0);
}

GPU_TEST("a GraphExec or Graphed runs inline in another capture but capture does not nest") {
  const Tensor x = random_row();
  auto inner = captured(affine, x);
  auto on_demand = reprise::graphed<Tensor>(affine);
  auto outer = captured([&](const Tensor& in) { return or_throw(on_demand(or_throw(inner(in)))); },
                        random_row());
  CHECK(same(or_throw(outer(x)), affine(affine(x))));
  CHECK_EQ(on_demand.stats().captures, 0);

  const auto nested = [](const Tensor& in) { return or_throw(captured(affine, in)(in)); };
  CHECK_ERROR(reprise::capture(nested, x), invalid_state);
}

GPU_TEST("a GraphExec runs inline in a capture that the caller began with CUDA itself") {
  const Tensor total = at::zeros({8}, gpu());
  const Tensor x = at::ones({8}, gpu());
  auto exec = captured([&](const Tensor& in) { total.add_(in); }, x);
  c10::cuda::device_synchronize();
  const c10::cuda::CUDAStreamGuard on_stream{c10::cuda::getStreamFromPool()};
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const reprise::Result<void> called = exec(x);
  graph.capture_end();
  or_throw(called);
  graph.replay();
  graph.replay();
  CHECK(same(total, x * 2));
}

GPU_TEST("GraphCapture records what runs in its scope and may be moved meanwhile") {
  (void)sum_and_product(random_pair());
  auto begun = or_throw(reprise::GraphCapture<Pair>::begin(random_pair()));
  auto scope = std::move(begun);
  const Pair out = sum_and_product(scope.inputs());
  auto exec = or_throw(std::move(scope).finish(out));
  // NOLINTNEXTLINE(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
  CHECK_ERROR(std::move(begun).finish(out), invalid_state);
  for (int i = 0; i < 3; ++i) {
    const Pair in = random_pair();
    CHECK(same(or_throw(exec(in)).right, in.left * in.right));
  }
  CHECK_ERROR(exec({random_row(), random_row(3)}), input_mismatch, "right");
  test::check_process_is_whole();
}

GPU_TEST("GraphCapture without outputs has no effect until it is called and watches its tensors") {
  Tensor total = at::zeros({8}, gpu());
  const Tensor x = random_row();
  total.add_(total);
  auto scope = or_throw(Scope::begin(x));
  total.add_(scope.inputs());
  auto exec = or_throw(std::move(scope).finish());
  CHECK(same(total, at::zeros({8}, gpu())));
  or_throw(exec(x));
  CHECK(same(total, x));
  total.reset();
  CHECK_ERROR(exec(x), stale_tensor, "add_");
}

GPU_TEST("an obstacle in a GraphCapture throws at the operator and fails finish") {
  const Tensor x = random_row();
  (void)x.sum();
  auto scope = or_throw(Scope::begin(x));
  const Tensor sum = scope.inputs().sum();
  CHECK_THROWS_AS((void)sum.item<float>(), reprise::Exception);
  CHECK_ERROR(std::move(scope).finish(sum), host_sync, "item");
  test::check_process_is_whole();
}

GPU_TEST("the report describes the graph") {
  const auto body = [](const Tensor& x) { return x.sin().cos().exp(); };
  auto exec = captured(body, random_row(1024));
  const reprise::Report& report = exec.report();
  CHECK_GE(report.nodes, 3);
  CHECK_GE(report.longest_path, 3);
  CHECK_LE(report.longest_path, report.nodes);
  CHECK_EQ(report.unattributed_nodes, 0);
  CHECK_GE(report.pool_bytes, 4096);
  CHECK_GE(report.staging_bytes, 4096);
  CHECK(report.staging_kernels);
  CHECK(report.verified);
  std::ostringstream text;
  text << report;
  CHECK_NE(text.str().find("nodes"), std::string::npos);
  CHECK_FALSE(captured(body, random_row(), {.verify = false}).report().verified);
}

GPU_TEST("captures and calls are named ranges in libtorch's profiler") {
  static std::multiset<std::string> ranges;
  const auto note = [](const at::RecordFunction& range) -> std::unique_ptr<at::ObserverContext> {
    ranges.emplace(range.name());
    return nullptr;
  };
  const Tensor x = random_row();
  const at::CallbackHandle handle = at::addThreadLocalCallback(at::RecordFunctionCallback{note});
  auto exec = reprise::capture(affine, x);
  const std::size_t captures = ranges.count("reprise::capture");
  ranges.clear();
  const bool ran = exec && (*exec)(x) && exec->replay();
  at::removeCallback(handle);
  CHECK(ran);
  CHECK_EQ(captures, 1);
  CHECK_EQ(ranges.count("reprise::replay"), 2);
}
#endif

}  // namespace capture_test
