// The error of each rule of fast numerics against float64.

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "reprise/state/compare.hpp"
#include "support/folds.hpp"

#if REPRISE_HAS_CUDA
#include "support/fast.hpp"
#endif

#include "support/gpu.hpp"

#if REPRISE_HAS_CUDA
namespace accuracy_test {

using at::Tensor;
using reprise::or_throw;
using reprise::Report;
using reprise::detail::Means;
using test::captured;
using test::fast;
using test::Forced;
using test::fuses;
using test::gpu;
using Tensors = std::vector<Tensor>;
using Body = std::function<Tensors(const Tensors&)>;

/// Compares with a float64 run: NaNs are where eager's are, and the error is at most twice eager's.
/// `names` has one for each output.
Report check_accuracy(const Body& body, const Tensors& inputs,
                      const std::vector<std::string>& names = {}) {
  Tensors wide;
  Tensors example;
  for (const Tensor& input : inputs) {
    wide.push_back(input.to(at::kDouble));
    example.push_back(at::randn_like(input));
  }
  auto exec = captured(body, example, fast);
  INFO(c10::str(exec.report()));
  CHECK((exec.report().fast && exec.report().verified));
  const Tensors own = or_throw(exec(inputs));
  const Tensors again = or_throw(exec(inputs));
  const Tensors eager = body(inputs);
  const Tensors exact = body(wide);
  for (std::size_t i = 0; i < own.size(); ++i) {
    INFO("output ", i, " ", (i < names.size() ? names[i] : ""), " in ",
         c10::toString(own[i].scalar_type()));
    const auto error = [&](const Tensor& x) {
      return (x - exact[i]).nan_to_num(0, 0, 0).norm().item<double>();
    };
    // One number's error may be none by luck.
    const double rounding =
        error(exact[i].to(own[i].scalar_type()).nextafter(at::zeros_like(own[i])));
    CHECK_LE(error(own[i]), (2 * error(eager[i])) + (own[i].numel() < 64 ? 2 * rounding : 0));
    CHECK(own[i].isnan().equal(eager[i].isnan()));
    CHECK(own[i].isinf().equal(eager[i].isinf()));
    CHECK(reprise::detail::same_bits(own[i], again[i]));
  }
  return exec.report();
}

/// All in one graph, whose kernels are compiled side by side.
Report check_uses(const std::vector<test::FoldUse>& uses, at::ScalarType dtype) {
  at::manual_seed(5);
  Tensors inputs;
  std::vector<std::string> names;
  for (const test::FoldUse& use : uses) {
    for (const Tensor& tensor : use.tensors(gpu(dtype))) inputs.push_back(tensor);
    names.push_back(use.name);
  }
  const auto body = [&](const Tensors& all) {
    Tensors results;
    auto next = all.begin();
    for (const test::FoldUse& use : uses) {
      const auto first = std::exchange(next, next + std::ssize(use.shapes));
      results.push_back(use.body({first, next}));
    }
    return results;
  };
  return check_accuracy(body, inputs, names);
}

GPU_TEST("products are as accurate as eager's") {
  const Forced forced;
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const Report report = check_uses(test::product_uses(), dtype);
    for (const char* name : {"aten::mm", "aten::addmm", "aten::baddbmm"})
      CHECK(fuses(report, name));
  }
}

GPU_TEST("tall products of floats are as accurate as eager's") {
  const Forced forced;
  const Report report = check_uses(test::tall_uses(), at::kFloat);
  for (const char* name : {"aten::mm", "aten::addmm"}) CHECK(fuses(report, name));
}

GPU_TEST("products that differ only in the size of their batch can share a kernel") {
  const Forced forced;
  const Tensors inputs{at::randn({7, 24, 32}, gpu()), at::randn({7, 32, 16}, gpu())};
  const Report report = check_accuracy(
      [](const Tensors& t) {
        const auto batch = [&](std::int64_t count) {
          return t[0].narrow(0, 0, count).bmm(t[1].narrow(0, 0, count));
        };
        // The gradient of a sum has equal rows, which count as a batch too.
        const auto repeated = [&](std::int64_t rows) {
          return t[0][0][0].expand({rows, 32}).mm(t[1][0]);
        };
        return Tensors{batch(3), batch(7), batch(2), at::cat({repeated(40), repeated(120)})};
      },
      inputs);
  CHECK(fuses(report, "aten::bmm"));
}

GPU_TEST("convolutions and pools are as accurate as eager's") {
  const Forced forced;
  for (const auto dtype : {at::kFloat, at::kHalf}) {
    const Report report = check_uses(test::window_uses(), dtype);
    for (const char* name :
         {"aten::cudnn_convolution", "aten::max_pool2d_with_indices", "aten::avg_pool2d"})
      CHECK(fuses(report, name));
  }
}

GPU_TEST("reductions are as accurate as eager's") {
  const Forced forced;
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const Report report = check_uses(test::reduction_uses(), dtype);
    for (const char* name :
         {"aten::sum", "aten::var_mean", "aten::_softmax", "aten::native_layer_norm",
          "aten::native_group_norm", "aten::_fused_rms_norm", "aten::all"}) {
      INFO(name, "\n", c10::str(report));
      CHECK(fuses(report, name));
    }
  }
}

GPU_TEST("a product with one term joins pointwise operators") {
  const Forced forced;
  const Tensors inputs{at::randn({4, 20, 1}, gpu()).relu(), at::randn({4, 1, 30}, gpu())};
  const Report report =
      check_accuracy([](const Tensors& t) { return Tensors{t[0].bmm(t[1]).sin()}; }, inputs);
  CHECK(fuses(report, "aten::bmm"));
}

/// Queries, keys and values for each, whose heads lie side by side as a projection gives them.
Tensors attention_inputs(at::ScalarType dtype) {
  Tensors inputs;
  for (const auto& [queries, keys, features] :
       {std::array{37, 37, 64}, {1, 300, 128}, {20, 1000, 24}, {70, 9, 8}}) {
    for (const int count : {queries, keys, keys})
      inputs.push_back(at::randn({2, count, 3, features}, gpu(dtype)).transpose(1, 2));
  }
  return inputs;
}

GPU_TEST(
    "attention is as accurate as each of eager's kernels with masks that hide whole rows too") {
  const Forced forced;
  const Body body = [](const Tensors& t) {
    Tensors results{at::scaled_dot_product_attention(t[0], t[1], t[2], {}, 0, true, 0.3)};
    for (std::size_t i = 0; i < t.size(); i += 3) {
      results.push_back(at::scaled_dot_product_attention(t[i], t[i + 1], t[i + 2]).contiguous() *
                        2);
      if (!at::globalContext().userEnabledMemEfficientSDP() &&
          !at::globalContext().userEnabledCuDNNSDP())
        continue;
      const Tensor by_query = t[i].select(1, 0).narrow(2, 0, 1).unsqueeze(1);
      const Tensor by_key = t[i + 1].select(1, 0).select(2, 0).unsqueeze(1).unsqueeze(1);
      results.push_back(at::scaled_dot_product_attention(t[i], t[i + 1], t[i + 2],
                                                         (by_query > -0.5) & (by_key > -0.5)));
    }
    return results;
  };
  const auto allow = [](bool efficient, bool flash, bool cudnn) {
    at::globalContext().setSDPUseMemEfficient(efficient);
    at::globalContext().setSDPUseFlash(flash);
    at::globalContext().setSDPUseCuDNN(cudnn);
  };
  const auto restore = reprise::detail::finally([&] { allow(true, true, true); });
  for (const auto& [kind, dtype] : {std::pair<std::string, at::ScalarType>{"efficient", at::kFloat},
                                    {"flash", at::kHalf},
                                    {"cudnn", at::kBFloat16}}) {
    allow(kind == "efficient", kind == "flash", kind == "cudnn");
    const std::string report = c10::str(check_accuracy(body, attention_inputs(dtype)));
    INFO(report);
    CHECK_NE(report.find(kind + "_attention"), std::string::npos);
    CHECK_EQ(report.find("not fused"), std::string::npos);
  }
}

GPU_TEST("the libraries' algorithms are as accurate as eager's") {
  // cuBLASLt's ReLU turns NaN into zero, so it is tried and rejected.
  const test::ExpectFailedChecks expected{"library's kernel for aten::mm, aten::clamp_min has NaN"};
  // cuDNN's algorithm for another layout may treat a NaN weight otherwise than eager's does.
  const test::ExpectFailedChecks other_algorithm{
      "library's kernel for aten::cudnn_convolution has NaN"};
  const Forced forced{Means::library};
  for (const auto dtype : {at::kFloat, at::kHalf}) {
    CHECK(fuses(check_uses(test::product_uses(), dtype), "aten::addmm", "cuBLASLt"));
    CHECK(fuses(check_uses(test::window_uses(), dtype), "aten::cudnn_convolution", "cuDNN"));
  }
}

GPU_TEST("an activation joins a product of cuBLASLt's without losing a NaN") {
  // cuBLASLt's GELU uses a rough tanh, which is not good enough for float32.
  const test::ExpectFailedChecks expected{"library's kernel for aten::mm, aten::gelu had"};
  const Forced forced{Means::library};
  const Tensors inputs{at::randn({2, 96, 256}, gpu()), at::randn({128, 256}, gpu()) / 16,
                       at::randn({128}, gpu())};
  inputs[0][1][5][7].fill_(NAN);
  const Report report = check_accuracy(
      [](const Tensors& t) {
        return Tensors{at::linear(t[0], t[1], t[2]).relu(),
                       at::gelu(at::linear(t[0], t[1]), "tanh")};
      },
      inputs);
  INFO(c10::str(report));
  CHECK((fuses(report, "aten::clamp_min", "cuBLASLt") || fuses(report, "aten::gelu", "cuBLASLt")));
}

GPU_TEST("badly conditioned rows are as accurate as eager's") {
  const Forced forced;
  const Body body = [](const Tensors& t) {
    const auto [variance, mean] = at::var_mean(t[0], at::IntArrayRef{1});
    return Tensors{at::layer_norm(t[0], 512),
                   variance,
                   mean,
                   t[0].softmax(1),
                   t[0].log_softmax(1),
                   (t[0] * 0.37).softmax(1),
                   test::rms_norm(t[0], t[1]),
                   t[0].amax(1)};
  };
  const Tensor gain = at::rand({512}, gpu());
  const Tensor noise = at::randn({128, 512}, gpu());
  const Tensor hidden = at::rand_like(noise) < 0.5;
  hidden.narrow(0, 0, 32).fill_(true);
  for (const Tensor& x : {noise + 1e4, noise * 1e-6 + 1, at::full_like(noise, 0.1), noise * 1e10,
                          noise * 1e-20, noise.masked_fill(hidden, -1e9)}) {
    check_accuracy(body, {x, gain});
  }
  for (const double value : {-reprise::detail::infinity, std::nan("")}) {
    check_accuracy(
        [](const Tensors& t) {
          return Tensors{t[0].softmax(1) * 2, t[0].amax(1), t[0].sum(1), t[0].amin(1)};
        },
        {noise.masked_fill(hidden & (noise.select(1, 0) > -1).unsqueeze(1), value)});
  }
}

GPU_TEST("TF32 is used only where libtorch's flags allow it") {
  const Forced forced;
  const Tensors inputs{at::randn({2, 64, 14, 14}, gpu()), at::randn({64, 64, 3, 3}, gpu())};
  const Body body = [](const Tensors& t) {
    return Tensors{test::conv(t[0], t[1]).relu(),
                   t[0].flatten(0, 1).flatten(1).t().mm(t[1].view({128, -1}))};
  };
  const auto restore = reprise::detail::finally([] {
    at::globalContext().setAllowTF32CuDNN(true);
    at::globalContext().setAllowTF32CuBLAS(false);
  });
  for (const bool allowed : {true, false}) {
    at::globalContext().setAllowTF32CuDNN(allowed);
    at::globalContext().setAllowTF32CuBLAS(allowed);
    const Report report = check_accuracy(body, inputs);
    CHECK((fuses(report, "aten::cudnn_convolution") && fuses(report, "aten::mm")));
  }
}

GPU_TEST("a convolution uses TF32 only if eager's kernel does") {
  const Forced forced;
  Tensors inputs;
  for (const std::int64_t channels : {3, 16, 32, 48, 128}) {
    inputs.push_back(at::randn({1, channels, 28, 28}, gpu()));
    inputs.push_back(at::randn({96, channels, 3, 3}, gpu()));
  }
  const Report report = check_accuracy(
      [](const Tensors& t) {
        Tensors results;
        for (std::size_t i = 0; i < t.size(); i += 2)
          results.push_back(test::conv(t[i], t[i + 1], {1, 1}, {1, 1}));
        return results;
      },
      inputs);
  CHECK_EQ(c10::str(report).find("eager's error"), std::string::npos);
}

}  // namespace accuracy_test
#endif
