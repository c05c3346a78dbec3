// The settings of libtorch that change results select the graph.

#include "reprise/torch/settings.hpp"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "support/gpu.hpp"
#include "support/test.hpp"

namespace settings_test {

using at::Tensor;

/// `set(true)` leaves libtorch's default, and `set(false)` goes back to it.
struct Switch {
  std::string name;
  std::function<void(bool)> set;
};

std::vector<Switch> switches() {
  at::Context* const torch = &at::globalContext();
  const auto precision = [=](at::Float32Op op, bool tf32) {
    torch->setFloat32Precision(at::Float32Backend::CUDA, op,
                               tf32 ? at::Float32Precision::TF32 : at::Float32Precision::IEEE);
  };
  return {
      {"TF32", [=](bool on) { torch->setAllowTF32CuBLAS(on); }},
      {"precision of products", [=](bool on) { precision(at::Float32Op::MATMUL, on); }},
      {"precision of convolutions", [=](bool on) { precision(at::Float32Op::CONV, !on); }},
      {"sums in float16", [=](bool on) { torch->setAllowFP16AccumulationCuBLAS(on); }},
      {"no cuDNN", [=](bool on) { torch->setUserEnabledCuDNN(!on); }},
      {"deterministic cuDNN", [=](bool on) { torch->setDeterministicCuDNN(on); }},
      {"plain attention",
       [=](bool on) {
         torch->setSDPUseFlash(!on);
         torch->setSDPUseMemEfficient(!on);
         torch->setSDPUseCuDNN(!on);
       }},
      {"deterministic algorithms", [=](bool on) { torch->setDeterministicAlgorithms(on, on); }},
      {"default dtype",
       [](bool on) {
         c10::set_default_dtype(c10::scalarTypeToTypeMeta(on ? at::kDouble : at::kFloat));
       }},
      {"grad mode", [](bool on) { at::GradMode::set_enabled(!on); }},
  };
}

TEST_CASE("each setting changes the digest, and changing it back restores that") {
  using reprise::detail::Settings;
  const Settings usual;
  for (const auto& [name, set] : switches()) {
    INFO(name);
    set(true);
    CHECK_NE(Settings{}.digest(), usual.digest());
    CHECK_EQ(Settings{}.numeric_difference(usual).has_value(), name != "grad mode");
    set(false);
    CHECK((Settings{} == usual));
  }
}

#if REPRISE_HAS_CUDA
using reprise::or_throw;
using test::gpu;

ISOLATED_GPU_TEST(
    "a setting that changes after the capture gives eager's bits in every kind of call") {
  const Tensor filters = at::randn({32, 32, 3, 3}, gpu());
  const auto body = [&](const Tensor& x) {
    const Tensor heads = x.view({1, 4, 256, 64}).to(at::kHalf);
    return std::vector{x.mm(x),
                       x.to(at::kHalf).mm(x.to(at::kHalf)),
                       at::conv2d(x.view({2, 32, 32, 32}), filters),
                       at::scaled_dot_product_attention(heads, heads, heads),
                       (x.to(at::kLong) * 0.1).to(at::kDouble),
                       x * (at::GradMode::is_enabled() ? 2 : 3)};
  };
  const Tensor x = at::randn({256, 256}, gpu());
  const auto net = reprise::graphed<Tensor>(body);
  auto exec = test::captured(body, x);
  const auto check = [&] {
    const std::vector<Tensor> expected = body(x);
    or_throw(net.prepare({x}));
    CHECK(std::ranges::equal(or_throw(net(x)), expected, test::same));
    CHECK(std::ranges::equal(or_throw(exec(x)), expected, test::same));
    exec.inputs().copy_(x);
    or_throw(exec.replay());
    CHECK(std::ranges::equal(exec.outputs(), expected, test::same));
  };
  check();
  for (const auto& [name, set] : switches()) {
    INFO(name);
    set(true);
    check();
    set(false);
    check();
  }
  CHECK_EQ(net.stats().eager_calls, 0);
  CHECK_EQ(net.stats().captures, switches().size());  // The first two switches set the same flag.
}

ISOLATED_GPU_TEST(
    "deterministic mode fills new tensors with NaN, and no graph takes that for data") {
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/true);
  const Tensor weight = at::randn({64, 64}, gpu()).requires_grad_();
  const std::vector<std::function<Tensor(const Tensor&)>> bodies{
      [](const Tensor& x) {
        return at::empty_like(x).copy_(x.sin() * 2) + at::ones_like(x) + x.cumsum(0);
      },
      [](const Tensor& x) { return at::dropout(x, 0.5, true).t().contiguous().softmax(1); },
      [](const Tensor& x) { return x.index({x > 0}).sum() * x; },
      [](const Tensor& x) { return at::fft_rfft(x).abs().cpu(); },
      [&](const Tensor& x) {
        return torch::autograd::grad({x.mm(weight).tanh().sum()}, {weight})[0];
      },
      [](const Tensor& x) {
        return reprise::while_loop([](const Tensor& y) { return y.abs().amax() > 0.1; },
                                   [](const Tensor& y) { return y / 2; }, x, 20);
      }};
  const Tensor x = at::randn({64, 64}, gpu());
  for (const auto& body : bodies) {
    INFO("body ", &body - bodies.data());
    const auto net = reprise::graphed<Tensor>(body);
    for (int call = 1; call < 7; ++call) {
      at::manual_seed(call);
      const reprise::Result<Tensor> actual = net(x * call);
      REQUIRE_MESSAGE(actual.has_value(), actual.error().message());
      at::manual_seed(call);
      CHECK(test::same(*actual, body(x * call)));
    }
    CHECK_GE(net.stats().replays, 3);
  }
}

ISOLATED_GPU_TEST("the first attention of the process does not cost another model its graph") {
  const Tensor x = at::randn({1, 2, 16, 64}, gpu(at::kHalf));
  const auto net = reprise::graphed<Tensor>(test::affine);
  or_throw(net.prepare({x}));
  or_throw(net(x));
  (void)at::scaled_dot_product_attention(x, x, x);
  or_throw(net(x));
  CHECK_EQ(net.stats().captures, 1);
  CHECK_EQ(net.stats().replays, 2);
}

ISOLATED_GPU_TEST("a graph without a body names the setting that has changed") {
  const Tensor x = at::randn({8, 8}, gpu());
  auto scope = or_throw(reprise::GraphCapture<Tensor>::begin(x));
  const Tensor out = scope.inputs() * 2;
  auto exec = or_throw(std::move(scope).finish(out));
  at::globalContext().setAllowTF32CuBLAS(true);
  CHECK_ERROR(exec(x), input_mismatch, "TF32");
  CHECK_ERROR(exec.replay(), input_mismatch, "TF32");
}
#endif

}  // namespace settings_test
