#pragma once

// Uses of the operators that have a rule, at least one for each.

#include <ATen/ATen.h>

#include <functional>
#include <string>
#include <vector>

namespace test {

struct PointwiseUse {
  std::string text;
  /// `x` may be written. `z` has no zeros.
  std::function<at::Tensor(at::Tensor x, const at::Tensor& y, const at::Tensor& z)> run;
};

#define USE(...)                                                                       \
  PointwiseUse {                                                                       \
    #__VA_ARGS__,                                                                      \
        []([[maybe_unused]] at::Tensor x, [[maybe_unused]] const at::Tensor& y,        \
           [[maybe_unused]] const at::Tensor& z) -> at::Tensor { return __VA_ARGS__; } \
  }

/// libtorch refuses some of them for each kind of dtype.
inline std::vector<PointwiseUse> pointwise_uses(at::ScalarType dtype) {
  // clang-format off
  std::vector<PointwiseUse> uses{
      USE(x + y), USE(x + 3), USE(x + 0.1), USE(x.add(y, 3)), USE(x - y), USE(x.sub(y, 2)),
      USE(1.7 - x), USE(x * y), USE(x * 1.0038), USE(x * 5), USE(x / z), USE(x / 3), USE(x / 0.7),
      USE(x / 1.9), USE(x / 0.123), USE(x * y[3]), USE(x + y.to(at::kFloat)), USE(x * y.to(at::kInt)),
      USE(x.remainder(z)), USE(x.remainder(3)), USE(x.fmod(z)), USE(x.addcmul(y, z)),
      USE(x.addcmul(y, z, 3)), USE(x.pow(2)), USE(x.pow(3)), USE(x.pow(0.5)), USE(x.pow(-0.5)),
      USE(x.pow(5)), USE(x.pow(1.3)), USE(x.atan2(y)), USE(-x), USE(x.abs()), USE(x.sign()),
      USE(x.sgn()), USE(x.ceil()), USE(x.floor()), USE(x.trunc()), USE(x.round()),
      USE(x.reciprocal()), USE(x.sqrt()), USE(x.rsqrt()), USE(x.exp()), USE(x.exp2()),
      USE(x.expm1()), USE(x.log()), USE(x.log2()), USE(x.log10()), USE(x.log1p()), USE(x.sin()),
      USE(x.cos()), USE(x.tan()), USE(x.asin()), USE(x.acos()), USE(x.atan()), USE(x.sinh()),
      USE(x.cosh()), USE(x.tanh()), USE(x.asinh()), USE(x.acosh()), USE(x.atanh()), USE(x.erf()),
      USE(x.erfc()), USE(x.erfinv()), USE(x.lgamma()), USE(x.sigmoid()), USE(x == y), USE(x != y),
      USE(x < y), USE(x <= y), USE(x > y), USE(x >= y), USE(x == 1), USE(x < 0.1), USE(x >= 2),
      USE(x.logical_not()), USE(x.logical_and(y)), USE(x.logical_or(y)), USE(x.logical_xor(y)),
      USE(~x), USE(x & y), USE(x | y), USE(x ^ y), USE(at::where(x > y, x, z)),
      USE(at::where(x > 0, 0.3, y)), USE(x.masked_fill(y < x, 1)), USE(x.maximum(y)), USE(x.minimum(y)),
      USE(x.clamp(0, 6)), USE(x.clamp(-0.1, {})), USE(x.clamp({}, 0)), USE(x.clamp(y, z)),
      USE(x.clamp_min(y)), USE(x.clamp_max(2)), USE(x.relu()), USE(at::threshold(x, 1, 2)),
      USE(at::threshold_backward(y, x, 0)), USE(x.to(at::kBool)), USE(x.to(at::kByte)),
      USE(x.to(at::kShort)), USE(x.to(at::kLong)), USE(x.to(at::kHalf)), USE(x.to(at::kBFloat16)),
      USE(x.to(at::kFloat)), USE(x.to(at::kDouble)), USE(x.clone().zero_()), USE(x.clone().fill_(1)),
      USE(x.clone().mul_(y)), USE(at::add_out(x = x.to(at::kDouble, false, true), y, z)),
      USE(x.view({-1, 16}).roll(3, 1)), USE(at::stack({x, y}, 1)), USE(at::cat({y, x})),
      USE(at::constant_pad_nd(x.view({16, -1}), {1, 2, 3, 0}, 1)),
      USE(x.view({4, 8, -1}).permute({2, 0, 1}).contiguous()),
  };
  const std::vector<PointwiseUse> division{
      USE(x.div(z, "trunc")), USE(x.div(z, "floor")), USE(x.floor_divide(z)),
  };
  const std::vector<PointwiseUse> floating{
      USE(x.add(y, 0.3)), USE(x.add(0.7, 0.3)), USE(x.addcdiv(y, z)), USE(x.addcdiv(y, z, 0.3)),
      USE(x.lerp(y, 0.3)), USE(x.lerp(y, 0.8)), USE(x.lerp(y, z)), USE(x.pow(-1)), USE(x.pow(-2)),
      USE(x.pow(y)), USE(at::pow(1.7, x)), USE(x.hypot(y)), USE(x.frac()), USE(x.isnan()),
      USE(x.nan_to_num()), USE(x.nan_to_num(0.3)), USE(x.nan_to_num(1, 2, 3)),
      USE(at::sigmoid_backward(y, x)), USE(at::tanh_backward(y, x)), USE(at::hardtanh(x)),
      USE(at::hardtanh_backward(y, x, -1, 1)), USE(at::leaky_relu(x, 0.1)),
      USE(at::leaky_relu_backward(y, x, 0.1, false)), USE(at::prelu(x, y[0])), USE(at::elu(x)),
      USE(at::selu(x)), USE(at::celu(x, 0.7)), USE(at::elu_backward(y, 1.3, 0.9, 0.7, false, x)),
      USE(at::elu_backward(y, 1.3, 0.9, 0.7, true, x)), USE(at::gelu(x)), USE(at::gelu(x, "tanh")),
      USE(at::gelu_backward(y, x)), USE(at::gelu_backward(y, x, "tanh")), USE(at::silu(x)),
      USE(at::silu_backward(y, x)), USE(at::mish(x)), USE(at::mish_backward(y, x)),
      USE(at::softplus(x, 1.3, 4)), USE(at::softplus_backward(y, x, 1.3, 4)), USE(at::hardsigmoid(x)),
      USE(at::hardsigmoid_backward(y, x)), USE(at::hardswish(x)), USE(at::hardswish_backward(y, x)),
      USE(x.fmax(y)), USE(x.fmin(y)), USE(at::hardshrink(x, 0.3)), USE(at::softshrink(x, 0.3)),
      USE(at::hardshrink_backward(y, x, 0.3)), USE(at::softshrink_backward(y, x, 0.3)),
      USE(at::native_dropout_backward(x, x > y, 1.1)), USE(x.isposinf()), USE(x.isneginf()),
  };
  // clang-format on
  if (dtype != at::kHalf && dtype != at::kBFloat16)
    uses.insert(uses.end(), division.begin(), division.end());
  if (c10::isFloatingType(dtype)) uses.insert(uses.end(), floating.begin(), floating.end());
  return uses;
}

#undef USE

/// Those uses that libtorch takes for tensors like `x`.
inline std::vector<PointwiseUse> accepted_uses(const at::Tensor& x) {
  std::vector<PointwiseUse> uses = pointwise_uses(x.scalar_type());
  std::erase_if(uses, [&](const PointwiseUse& use) {
    try {
      return !use.run(x.clone(), x, x).defined();
    } catch (const c10::Error&) {
      return true;
    }
  });
  return uses;
}

}  // namespace test
