// The generated kernels that a training step needs beyond those of inference.

#include <torch/csrc/autograd/autograd.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "reprise/state/compare.hpp"

#if REPRISE_HAS_CUDA
#include "support/fast.hpp"
#endif

#include "support/gpu.hpp"

#if REPRISE_HAS_CUDA
namespace training_kernels_test {

using at::Tensor;
using reprise::or_throw;
using reprise::Report;
using reprise::detail::Means;
using reprise::detail::same_bits;
using test::captured;
using test::Forced;
using test::fuses;
using test::gpu;
using test::share_a_kernel;
using Tensors = std::vector<Tensor>;
using Body = std::function<Tensors(const Tensors&)>;

/// The results of `forward`, and the gradients of the first one by the first `count` inputs. The
/// last input is the gradient of that result.
Body with_gradients(const Body& forward, std::ptrdiff_t count) {
  return [=](Tensors inputs) {
    const at::AutoGradMode on{true};
    for (std::ptrdiff_t i = 0; i < count; ++i) inputs[i] = inputs[i].detach().requires_grad_();
    Tensors results = forward(inputs);
    const Tensors gradients = torch::autograd::grad(
        {results[0]}, {inputs.begin(), inputs.begin() + count}, {inputs.back()});
    results[0] = results[0].detach();
    results.insert(results.end(), gradients.begin(), gradients.end());
    return results;
  };
}

/// With fast numerics each result is about as close to a run in float64 as eager's.
Report check_accuracy(const Body& body, const Tensors& inputs) {
  Tensors wide;
  for (const Tensor& input : inputs)
    wide.push_back(input.is_floating_point() ? input.to(at::kDouble) : input);
  auto exec = captured(body, inputs, test::fast);
  INFO(c10::str(exec.report()));
  CHECK(exec.report().fast);
  const Tensors own = or_throw(exec(inputs));
  const Tensors eager = body(inputs);
  const Tensors exact = body(wide);
  for (std::size_t i = 0; i < own.size(); ++i) {
    INFO("result ", i, " in ", c10::toString(own[i].scalar_type()));
    const auto error = [&](const Tensor& x) { return (x - exact[i]).norm().item<double>(); };
    const double rounding =
        error(exact[i].to(own[i].scalar_type()).nextafter(at::zeros_like(own[i])));
    CHECK_LE(error(own[i]), (2 * error(eager[i])) + rounding);
  }
  return exec.report();
}

GPU_TEST("batch norm in training mode joins its activation and its residual in both directions") {
  const Forced forced;
  const Body block = with_gradients(
      [](const Tensors& t) {
        const Tensor mean = t[4].clone();
        const Tensor variance = t[4].abs();
        const Tensor y = at::batch_norm(t[0], t[1], t[2], mean, variance, true, 0.1, 1e-5, true);
        return Tensors{(y + t[3]).tanh(), mean, variance};
      },
      4);
  struct Case {
    at::ScalarType dtype;
    std::vector<std::int64_t> sizes;
    at::MemoryFormat format = at::MemoryFormat::Contiguous;
  };
  for (const Case& each : {Case{at::kBFloat16, {8, 64, 23, 20}, at::MemoryFormat::ChannelsLast},
                           Case{at::kFloat, {6, 70, 9, 9}, at::MemoryFormat::ChannelsLast},
                           Case{at::kHalf, {5, 72, 12, 12}}, Case{at::kFloat, {300, 96}},
                           // These two take three stages.
                           Case{at::kBFloat16, {14, 64, 45, 45}, at::MemoryFormat::ChannelsLast},
                           Case{at::kFloat, {12000, 70}}}) {
    const auto image = [&] {
      return at::randn(each.sizes, gpu(each.dtype)).contiguous(each.format);
    };
    const auto channels = [&] { return at::randn({each.sizes[1]}, gpu()); };
    const Report report =
        check_accuracy(block, {image() + 3, channels(), channels(), image(), channels(), image()});
    INFO(c10::str(report));
    CHECK(share_a_kernel(report, "batch_norm", "aten::tanh"));
    const bool is_large = c10::multiply_integers(each.sizes) > 800'000;
    CHECK_EQ(fuses(report, "reprise::staged_batch_norm_backward"), is_large);
    CHECK_NE(share_a_kernel(report, "batch_norm_backward", "aten::tanh_backward"), is_large);
  }
}

GPU_TEST("batch norm needs neither weights nor running statistics") {
  const Forced forced;
  const Body plain = with_gradients(
      [](const Tensors& t) {
        return Tensors{at::batch_norm(t[0], {}, {}, {}, {}, true, 0.1, 1e-5, true)};
      },
      1);
  const Tensors inputs{at::randn({9, 66, 31}, gpu()), at::randn({9, 66, 31}, gpu())};
  CHECK(fuses(check_accuracy(plain, inputs), "aten::native_batch_norm_backward"));

  // An exported program has this form.
  const Body exported = [](const Tensors& t) {
    return Tensors{std::get<0>(at::_native_batch_norm_legit(t[0], {}, {}, true, 0.1, 1e-5))};
  };
  CHECK(fuses(check_accuracy(exported, inputs), "aten::_native_batch_norm_legit"));
}

/// The inputs are logits, targets, weights for the classes, and the gradient of the loss.
Body cross_entropy(std::int64_t reduction, bool has_weights) {
  return with_gradients(
      [=](const Tensors& t) {
        const std::optional<Tensor> weights = has_weights ? std::optional{t[2]} : std::nullopt;
        return Tensors{at::cross_entropy_loss(t[0], t[1], weights, reduction, -100)};
      },
      1);
}

Tensors classified(std::int64_t rows, std::int64_t classes, std::int64_t reduction,
                   at::ScalarType dtype) {
  const Tensor targets = at::randint(classes, {rows}, gpu(at::kLong));
  targets.slice(0, 3, rows, 7).fill_(-100);
  const Tensor grad = at::randn({rows}, gpu(dtype));
  return {at::randn({rows, classes}, gpu(dtype)), targets, at::rand({classes}, gpu(dtype)),
          reduction == at::Reduction::None ? grad : grad[0]};
}

GPU_TEST("the backward form of a cross entropy is one kernel") {
  const Forced forced;
  for (const auto& [reduction, has_weights, dtype] :
       {std::tuple{at::Reduction::Mean, false, at::kBFloat16},
        {at::Reduction::Sum, true, at::kFloat},
        {at::Reduction::Mean, true, at::kFloat},
        {at::Reduction::None, true, at::kHalf}}) {
    const Report report = check_accuracy(cross_entropy(reduction, has_weights),
                                         classified(300, 1000, reduction, dtype));
    CHECK(fuses(report, "aten::nll_loss_forward"));
    CHECK(share_a_kernel(report, "log_softmax_backward_data", "aten::nll_loss_backward"));
  }
}

GPU_TEST("by default a cross entropy has eager's bits") {
  const Forced forced;
  for (const auto& [reduction, rows] : {std::pair{at::Reduction::Mean, 10},
                                        {at::Reduction::Mean, 3000},
                                        {at::Reduction::Sum, 20000},
                                        {at::Reduction::None, 70}}) {
    const Body body = cross_entropy(reduction, false);
    auto exec = captured(body, classified(rows, 33, reduction, at::kFloat));
    for (const char* name : {"aten::nll_loss_forward", "aten::nll_loss_backward"})
      CHECK(fuses(exec.report(), name));
    const Tensors inputs = classified(rows, 33, reduction, at::kFloat);
    CHECK(std::ranges::equal(or_throw(exec(inputs)), body(inputs), same_bits));
  }
}

ISOLATED_GPU_TEST("a target beyond the classes stops a fused cross entropy") {
  const Forced forced;
  const Tensors inputs = classified(50, 10, at::Reduction::Mean, at::kFloat);
  auto exec = captured(cross_entropy(at::Reduction::Mean, false), inputs);
  REQUIRE(fuses(exec.report(), "aten::nll_loss_forward"));
  inputs[1][5].fill_(10);
  or_throw(exec(inputs));
  CHECK_EQ(cudaDeviceSynchronize(), cudaErrorAssert);
}

GPU_TEST("a fused dropout has eager's mask and moves the generator as far") {
  const Forced forced;
  const Body body = with_gradients(
      [](const Tensors& t) {
        const Tensor first = at::dropout(t[0] * 2, 0.3, true) + t[0];
        return Tensors{at::dropout(first.t().sin(), 0.1, true).t() + at::rand_like(t[0]),
                       at::layer_norm(first, first.size(1)).detach()};
      },
      1);
  for (const auto& [dtype, rows, columns] : {std::tuple{at::kFloat, 30, 64},
                                             {at::kFloat, 4100, 384},
                                             {at::kBFloat16, 8200, 384},
                                             {at::kHalf, 5, 12}}) {
    const Tensors inputs{at::randn({rows, columns}, gpu(dtype)),
                         at::randn({rows, columns}, gpu(dtype))};
    auto exec = captured(body, inputs);
    INFO(c10::str(exec.report()));
    CHECK(share_a_kernel(exec.report(), "native_dropout", "aten::sin"));
    const auto two_calls = [&](const Body& call) {
      at::manual_seed(rows);
      (void)call(inputs);
      return call(inputs);
    };
    CHECK(std::ranges::equal(two_calls([&](const Tensors& in) { return or_throw(exec(in)); }),
                             two_calls(body), same_bits));
  }
}

GPU_TEST("with fast numerics a dropout joins a product and keeps its mask") {
  const Forced forced;
  const Tensor weight = at::randn({256, 256}, gpu(at::kHalf)) / 16;
  const auto body = [&](const Tensor& x) { return at::dropout(x.mm(weight).exp(), 0.5, true); };
  const Tensor x = at::randn({200, 256}, gpu(at::kHalf));
  auto exec = captured(body, x, test::fast);
  CHECK(share_a_kernel(exec.report(), "native_dropout", "aten::mm"));
  at::manual_seed(3);
  const Tensor own = or_throw(exec(x));
  at::manual_seed(3);
  CHECK(test::close(own, body(x), 1e-2));
}

GPU_TEST("cuDNN's algorithms for the gradients of a convolution are as accurate as eager's") {
  const Forced forced{Means::library};
  // Where libtorch's choice of algorithm splits a sum, all that cuDNN offers may be less accurate.
  const test::ExpectFailedChecks less_accurate{"times eager's error"};
  const Body layers = with_gradients(
      [](const Tensors& t) {
        const Tensor first = at::conv2d(t[0], t[1], t[2], 1, at::IntArrayRef{1}).tanh();
        return Tensors{at::conv2d(first, t[3], {}, {2, 1}, at::IntArrayRef{0, 1}, {1, 1}, 2)};
      },
      4);
  for (const auto& [dtype, format] : {std::pair{at::kFloat, at::MemoryFormat::Contiguous},
                                      {at::kBFloat16, at::MemoryFormat::ChannelsLast}}) {
    const auto values = [&, options = gpu(dtype), layout = format](at::IntArrayRef sizes) {
      return (at::randn(sizes, options) / 8).contiguous(layout);
    };
    const Tensors inputs{values({4, 16, 13, 12}), values({32, 16, 3, 3}),
                         at::randn({32}, gpu(dtype)), values({16, 16, 1, 3}),
                         values({4, 16, 7, 12})};
    CHECK(fuses(check_accuracy(layers, inputs), "aten::convolution_backward", "cuDNN"));
  }
}

GPU_TEST("a cat of many tensors is one kernel that takes in a cast") {
  Tensors parts;
  for (std::int64_t i = 0; i < 150; ++i)
    parts.push_back(at::randn({1 + (i * i * i % 3001)}, gpu(at::kHalf)));
  const Tensor x = at::randn({70000}, gpu());
  const auto joined = [&](const Tensor& first) {
    Tensors all{first.to(at::kHalf)};
    all.insert(all.end(), parts.begin(), parts.end());
    return at::cat(all);
  };
  auto exec = captured(joined, x);
  CHECK(share_a_kernel(exec.report(), "cat", "aten::copy_"));
  CHECK(same_bits(or_throw(exec(x * 2)), joined(x * 2)));
}

}  // namespace training_kernels_test
#endif
