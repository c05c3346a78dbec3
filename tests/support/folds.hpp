#pragma once

// Uses of each operator that fast numerics have a rule for, with awkward sizes and layouts.

#include <ATen/ATen.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace test {

struct FoldUse {
  using Tensors = std::vector<at::Tensor>;

  std::string name;
  /// Of its tensors. All but the first are weights.
  std::vector<std::vector<std::int64_t>> shapes;
  std::function<at::Tensor(const Tensors&)> body;

  [[nodiscard]] Tensors tensors(const at::TensorOptions& options) const {
    Tensors all;
    for (const auto& shape : shapes) {
      const at::Tensor values = at::randn(shape, options.dtype(at::kFloat));
      const double terms = all.empty() ? 1 : static_cast<double>(values[0].numel());
      all.push_back((values / std::sqrt(terms)).to(options.dtype()));
    }
    return all;
  }
};

/// On the CPU it is the operator that a GPU would run, for which program/restated.hpp has a
/// stand-in.
inline at::Tensor conv(const at::Tensor& x, const at::Tensor& weight,
                       at::IntArrayRef stride = {1, 1}, at::IntArrayRef padding = {0, 0},
                       at::IntArrayRef dilation = {1, 1}) {
  const std::int64_t groups = x.size(1) / weight.size(1);
  if (x.is_cuda()) return at::conv2d(x, weight, {}, stride, padding, dilation, groups);
  return at::cudnn_convolution(x, weight, padding, stride, dilation, groups, false, false, true);
}

inline at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& gain) {
  const at::Tensor wide = x.to(at::promote_types(x.scalar_type(), at::kFloat));
  return (wide * (wide.pow(2).mean(-1, true) + 1e-5).rsqrt()).to(x.scalar_type()) * gain;
}

inline std::vector<FoldUse> product_uses() {
  using T = const FoldUse::Tensors&;
  return {
      {"linear",
       {{37, 200}, {75, 200}, {75}},
       [](T t) { return at::gelu(at::linear(t[0], t[1], t[2])); }},
      {"odd sizes", {{19, 67}, {67, 21}}, [](T t) { return t[0].mm(t[1]); }},
      {"transposed",
       {{96, 40}, {24, 96}},
       [](T t) { return t[0].t().mm(t[1].t()).t().contiguous(); }},
      {"scaled",
       {{16, 64}, {64, 32}, {16, 32}},
       [](T t) { return at::addmm(t[2], t[0], t[1], 0.5, -2); }},
      {"batched",
       {{3, 17, 48}, {3, 48, 10}, {3, 1, 10}},
       [](T t) { return at::baddbmm(t[2], t[0], t[1]).tanh(); }},
      {"outer", {{20, 1}, {1, 30}}, [](T t) { return t[0].mm(t[1]) + 1; }},
      {"short sums", {{40, 9, 5}, {40, 5, 3}}, [](T t) { return t[0].bmm(t[1]).sum(1); }},
      {"small results", {{40, 5, 32}, {40, 32, 5}}, [](T t) { return t[0].bmm(t[1]) * 2; }},
      {"vector", {{300}, {50, 300}}, [](T t) { return at::mv(t[1], t[0]); }},
      {"three rows", {{3, 256}, {256, 100}}, [](T t) { return t[0].mm(t[1]).relu(); }},
      {"gated row",
       {{1, 512}, {96, 512}, {96, 512}, {512}},
       [](T t) {
         const at::Tensor h = rms_norm(t[0], t[3]);
         const at::Tensor up = at::linear(h, t[2]);
         return at::silu(at::linear(h, t[1])) * up;
       }},
      {"gates",
       {{16, 128}, {128, 128}},
       [](T t) {
         const auto gates = at::linear(t[0], t[1]).chunk(4, 1);
         const at::Tensor kept = gates[2] * gates[3];
         const at::Tensor candidate = gates[1].tanh();
         return gates[0].sigmoid() * candidate + kept;
       }},
  };
}

/// Products with very many rows and a short sum.
inline std::vector<FoldUse> tall_uses() {
  using T = const FoldUse::Tensors&;
  return {
      {"filters",
       {{5003, 50}, {128, 50}, {128}},
       [](T t) { return at::softplus(at::linear(t[0], t[1], t[2])); }},
      {"few columns",
       {{4100, 128}, {128, 13}},
       [](T t) { return t[0].mm(t[1]) * t[0].narrow(1, 0, 13); }},
      {"two dots",
       {{4500, 36}, {200, 36}, {200, 36}},
       [](T t) { return at::linear(t[0], t[1]).tanh() * at::linear(t[0], t[2]); }},
      {"long sums",
       {{4096, 352}, {352, 64}},
       [](T t) { return t[0].mm(t[1].sin() * 2).t().contiguous(); }},
  };
}

inline std::vector<FoldUse> window_uses() {
  using T = const FoldUse::Tensors&;
  return {
      {"padded",
       {{2, 32, 9, 11}, {40, 32, 3, 3}},
       [](T t) { return conv(t[0], t[1], {1, 1}, {1, 1}).relu(); }},
      {"stem",
       {{1, 3, 33, 31}, {16, 3, 7, 5}},
       [](T t) { return conv(t[0], t[1], {2, 3}, {3, 1}); }},
      {"dilated",
       {{1, 1, 20, 20}, {8, 1, 3, 3}},
       [](T t) { return conv(t[0], t[1], {1, 1}, {0, 2}, {3, 2}); }},
      {"residual",
       {{2, 16, 10, 10}, {32, 16, 1, 1}, {32, 32, 3, 3}, {24, 32, 1, 3}},
       [](T t) {
         const at::Tensor y = conv(t[0], t[1]).relu();
         return conv((conv(y, t[2], {1, 1}, {1, 1}) + y).relu(), t[3], {2, 2});
       }},
      {"grouped",
       {{1, 16, 12, 12}, {32, 16, 1, 1}, {48, 8, 3, 3}},
       [](T t) { return conv(conv(t[0], t[1]), t[2], {1, 1}, {1, 1}); }},
      {"depthwise",
       {{2, 24, 14, 14}, {24, 1, 5, 5}, {48, 1, 3, 3}},
       [](T t) {
         return conv(at::hardswish(conv(t[0], t[1], {1, 1}, {2, 2})), t[2], {2, 2}, {1, 1});
       }},
      {"branches",
       {{1, 16, 13, 13}, {16, 16, 1, 1}, {8, 16, 3, 3}, {8, 24, 1, 1}},
       [](T t) {
         const at::Tensor y = conv(t[0], t[1]);
         return conv(at::cat({conv(y, t[2], {1, 1}, {1, 1}), at::avg_pool2d(y, 3, 1, 1)}, 1), t[3]);
       }},
      {"group norm of pixels",
       {{2, 16, 33, 35}, {32, 16, 1, 1}, {8, 32, 1, 1}},
       [](T t) { return conv(at::silu(at::group_norm(conv(t[0], t[1]), 8)), t[2]); }},
      {"max pool",
       {{2, 8, 15, 14}},
       [](T t) { return at::max_pool2d(t[0], 3, 2, {1, 0}, 1, true) + 1; }},
      {"average pools",
       {{6, 15, 14}},
       [](T t) {
         return at::avg_pool2d(t[0], 3, 2, 1, true, true) *
                    at::avg_pool2d(t[0], 3, 2, 1, true, false) +
                at::avg_pool2d(t[0], 3, 2, 1, true, true, 5);
       }},
  };
}

/// An image or a weight with its channels last, from a tensor whose sizes are in that order.
inline at::Tensor pixels(const at::Tensor& x) { return x.permute({0, 3, 1, 2}); }

/// The rotary embedding of the last dimension.
inline at::Tensor rotated(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  const auto halves = x.chunk(2, -1);
  return x * cos + at::cat({-halves[1], halves[0]}, -1) * sin;
}

/// Their operands are aligned, as the tensor memory accelerator needs them, but no size fits a
/// tile.
inline std::vector<FoldUse> pipeline_uses() {
  using T = const FoldUse::Tensors&;
  return {
      {"wide linear",
       {{331, 584}, {203, 584}, {203}, {331, 203}},
       [](T t) { return at::gelu(at::linear(t[0], t[1], t[2])) + t[3]; }},
      {"both transposed",
       {{264, 200}, {264, 136}},
       [](T t) { return t[0].t().mm(t[1]).t().contiguous(); }},
      {"batch", {{5, 70, 136}, {5, 88, 136}}, [](T t) { return t[0].bmm(t[1].mT()).relu(); }},
      {"gate and up",
       {{150, 264}, {184, 264}, {184, 264}},
       [](T t) { return at::silu(at::linear(t[0], t[1])) * at::linear(t[0], t[2]); }},
      {"rotary",
       {{9, 256}, {288, 256}, {48}, {48}},
       [](T t) { return rotated(at::linear(t[0], t[1]).view({9, 6, 48}), t[2], t[3]); }},
      {"strided pixels",
       {{3, 17, 19, 72}, {40, 3, 3, 72}},
       [](T t) { return conv(pixels(t[0]), pixels(t[1]), {2, 3}, {2, 1}, {2, 1}).relu(); }},
      {"shortcut",
       {{2, 14, 14, 32}, {48, 3, 3, 32}, {2, 27, 27, 136}, {48, 1, 1, 136}},
       [](T t) {
         return conv(pixels(t[0]), pixels(t[1]), {1, 1}, {1, 1}) +
                conv(pixels(t[2]), pixels(t[3]), {2, 2});
       }},
      {"patches",
       {{3, 112, 112, 3}, {72, 16, 16, 3}},
       [](T t) { return conv(pixels(t[0]), pixels(t[1]), {16, 16}); }},
  };
}

inline std::vector<FoldUse> reduction_uses() {
  using T = const FoldUse::Tensors&;
  return {
      {"row sums", {{70, 333}}, [](T t) { return t[0].sin().sum(1) * 2; }},
      {"column means", {{333, 72}}, [](T t) { return t[0] - t[0].mean(0); }},
      {"apart axes", {{6, 70, 5, 8}}, [](T t) { return t[0].mean({0, 2, 3}) + 1; }},
      {"total", {{50, 41}}, [](T t) { return t[0].square().sum().sqrt(); }},
      {"extremes",
       {{66, 100}},
       [](T t) { return (t[0].amax(1) - std::get<0>(t[0].min(1))) * t[0].max(); }},
      {"truth",
       {{66, 20}},
       [](T t) { return t[0] * (t[0] > -1.5).all(1, true) + (t[0] > 1.5).any(1, true); }},
      {"variance",
       {{66, 130}},
       [](T t) {
         const auto [variance, mean] = at::var_mean(t[0], {1}, at::Scalar{0}, true);
         return (t[0] - mean) * (variance + 1e-5).rsqrt();
       }},
      {"deviation", {{40, 68}}, [](T t) { return t[0].std(at::IntArrayRef{0}) + 1; }},
      {"length", {{66, 48}}, [](T t) { return t[0] / at::linalg_vector_norm(t[0], 2, {1}, true); }},
      {"softmax", {{4, 17, 50}, {4, 1, 50}}, [](T t) { return (t[0] * 0.125 + t[1]).softmax(-1); }},
      {"log softmax", {{1000, 12}}, [](T t) { return -t[0].log_softmax(0); }},
      {"softmax backward",
       {{66, 36}, {66, 36}},
       [](T t) {
         const at::ScalarType dtype = t[0].scalar_type();
         return at::_softmax_backward_data(t[0], t[1], 1, dtype) +
                at::_log_softmax_backward_data(t[0], t[1], 1, dtype);
       }},
      {"layer norm",
       {{2, 35, 768}, {768}, {768}},
       [](T t) { return at::layer_norm(t[0], 768, t[1], t[2]).relu(); }},
      {"group norm",
       {{3, 12, 7, 8}, {12}, {12}},
       [](T t) { return at::silu(at::group_norm(t[0], 4, t[1], t[2])); }},
      {"RMS norm",
       {{66, 96}, {96}},
       [](T t) { return std::get<0>(at::_fused_rms_norm(t[0], 96, t[1], 1e-6)) + 1; }},
      {"plain RMS norm", {{66, 96}, {96}}, [](T t) { return rms_norm(t[0], t[1]); }},
      {"layer norm backward",
       {{70, 64}, {70, 64}, {64}},
       [](T t) {
         const auto [out, mean, inverse] = at::native_layer_norm(t[0], 64, t[2], t[2], 1e-5);
         const auto [input, weight, bias] = at::native_layer_norm_backward(
             t[1], t[0], 64, mean, inverse, t[2], t[2], {true, true, true});
         return at::cat({input.flatten(), weight, bias});
       }},
  };
}

inline std::vector<FoldUse> fold_uses() {
  std::vector<FoldUse> all = product_uses();
  for (const auto& more : {tall_uses(), window_uses(), reduction_uses()})
    all.insert(all.end(), more.begin(), more.end());
  return all;
}

}  // namespace test
