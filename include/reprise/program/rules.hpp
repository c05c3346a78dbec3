#pragma once

// What libtorch's pointwise kernels compute, to the bit: the order of the operations matters, and
// so does each rounding.

#include <span>
#include <string_view>

namespace reprise::detail {

/// A formula names the operator's arguments. They are promoted to `T`, and have the type `M` that
/// it computes in, `float` for the 16-bit dtypes. A number from the host is not rounded to `T`.
/// `x_` is `x` as a `T`, and `x_inverse` is one over the number `x`, taken in double.
struct Rule {
  /// Stands for the in-place and `out` forms too.
  std::string_view name;
  /// Each of these has to hold. `T=` takes `float`, `wide` (32 or 64 bits of it), `int` or `bool`,
  /// and `T=real` promotes integers to floats. An argument takes a value, `number`, `tensor`, or
  /// `*` for any. One that is neither here nor in the formula has to be none.
  std::string_view when;
  std::string_view formula;
};

/// What those formulas use, besides the functions of an `Elementwise`.
inline constexpr std::string_view rule_helpers = R"cuda(
namespace reprise::snippet {
template <class T, class A> T stored(A a) { return convert<T>(a); }
template <class T, class A> T stored(Number<A> a) { return convert<T>(a.value); }
inline void trap_unless(bool holds) {
  if (!holds) __trap();
}
template <class M> M mad(M a, M b, M c) {
  if constexpr (floating<M>) return ::fma(a, b, c); else return a * b + c;
}
// libtorch multiplies these on the host, so the product is not merged with a sum.
inline float product(float a, float b) { return __fmul_rn(a, b); }
inline double product(double a, double b) { return __dmul_rn(a, b); }
template <class T> T highest(T a, T b) {
  const auto x = widen(a), y = widen(b);
  if constexpr (floating<decltype(widen(a))>) return x != x ? a : y != y ? b : convert<T>(fmax(x, y));
  else return x < y ? b : a;
}
template <class T> T lowest(T a, T b) {
  const auto x = widen(a), y = widen(b);
  if constexpr (floating<decltype(widen(a))>) return x != x ? a : y != y ? b : convert<T>(fmin(x, y));
  else return y < x ? b : a;
}
// Newer cards have one instruction for each of those two, which gives one NaN for all. Sums do not
// keep the bits of a NaN either, so these serve in kernels with folds.
namespace any_nan {
template <class T> T highest(T a, T b) { return snippet::highest(a, b); }
template <class T> T lowest(T a, T b) { return snippet::lowest(a, b); }
#if __CUDA_ARCH__ >= 800
#define REPRISE_EXTREME(name, T, member, form, kind)          \
  inline T name(T a, T b) {                                   \
    asm(form " %0, %0, %1;" : "+" kind(a member) : kind(b member)); \
    return a;                                                 \
  }
REPRISE_EXTREME(highest, float, , "max.NaN.f32", "f")
REPRISE_EXTREME(highest, Half, .bits, "max.NaN.f16", "h")
REPRISE_EXTREME(highest, BFloat16, .bits, "max.NaN.bf16", "h")
REPRISE_EXTREME(lowest, float, , "min.NaN.f32", "f")
REPRISE_EXTREME(lowest, Half, .bits, "min.NaN.f16", "h")
REPRISE_EXTREME(lowest, BFloat16, .bits, "min.NaN.bf16", "h")
#endif
}
template <class M> M ramp(M x) {
  const M up = x + 3 < 0 ? M(0) : x + 3;
  return 6 < up ? M(6) : up;
}
// What the GPU gives for a division by zero depends on how the compiler has rewritten it. Each of
// these is compiled by itself, as libtorch's kernel is.
template <class M> __noinline__ M whole_quotient(M a, M b) { return a / b; }
template <class M> __noinline__ M whole_rest(M a, M b) { return a % b; }
template <class M> __noinline__ M whole_modulo(M a, M b) {
  const M rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? M(rest + b) : rest;
}
template <class M> __noinline__ M whole_floor_quotient(M a, M b) {
  return (a < 0) != (b < 0) && a % b != 0 ? a / b - 1 : a / b;
}
template <class M> M modulo(M a, M b) {
  if constexpr (floating<M>) {
    const M rest = ::fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? M(rest + b) : rest;
  } else {
    return whole_modulo(a, b);
  }
}
template <class M> M floor_quotient(M a, M b) {
  if constexpr (floating<M>) {
    if (b == 0) return a / b;
    const M rest = ::fmod(a, b);
    const M whole = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
    if (whole == 0) return ::copysign(M(0), a / b);
    return whole - ::floor(whole) > M(0.5) ? ::floor(whole) + 1 : ::floor(whole);
  } else {
    return whole_floor_quotient(a, b);
  }
}
template <class M> M gelu_angle(M x) {
  return M(0.7978845608028654) * (x + M(0.044715) * (x * x * x));
}
template <class M> M gelu(M x) { return x * M(0.5) * (1 + erf(x * M(0.7071067811865476))); }
template <class M> M gelu_tanh(M x) { return M(0.5) * x * (1 + tanh(gelu_angle(x))); }
template <class M> M silu(M x) { return x / (1 + exp(-x)); }
template <class M> M normalized(M x, M mean, M scale, M inverse, M bias) {
  return mad(scale * (x - mean), inverse, bias);
}
// These take half the instructions, and are right to about six digits. They stand in for the four
// above where the results have 16 bits, and need not have eager's.
namespace brief {
inline float normalized(float x, float mean, float scale, float inverse, float bias) {
  return fma(x, scale * inverse, bias - mean * (scale * inverse));
}
inline float two_to(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
inline float one_over(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
inline float silu(float x) { return x * one_over(1 + two_to(x * -1.44269504f)); }
inline float gelu_tanh(float x) {
  return x * one_over(1 + two_to(x * (-2.30220820f - 0.10294324f * x * x)));
}
// The tail of the normal distribution is formula 26.2.17 of Abramowitz and Stegun.
inline float gelu(float x) {
  const float t = one_over(1 + 0.2316419f * fabsf(x));
  const float density = two_to(x * x * -0.72134752f - 1.32574806f);
  const float series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const float tail = density * t * series;
  return x * (x > 0 ? 1 - tail : tail);
}
}
template <class M> M gelu_tanh_slope(M x) {
  const M t = ::tanh(gelu_angle(x));
  const M steepness = M(0.7978845608028654) * (1 + 3 * M(0.044715) * (x * x));
  return M(0.5) * (1 + t) + M(0.5) * x * (1 - t * t) * steepness;
}
template <class M> M gelu_slope(M x) {
  constexpr M peak = 1.1283791670955126 * 0.7071067811865476 * 0.5;
  const M below = M(0.5) * (1 + ::erf(x * M(0.7071067811865476)));
  return below + x * (::exp(M(-0.5) * x * x) * peak);
}
template <class M> M mish_slope(M x) {
  const M t = ::tanh(::log1p(::exp(x)));
  return t + x * sigmoid(x) * (1 - t * t);
}
// The 32 bits that libtorch's dropout draws for an element, if it has so many `Threads` and each
// takes a `Run` of elements in turn. The generator is Philox 4x32 with ten rounds.
template <int Run, int Threads>
uint32_t drawn(uint32_t element, uint64_t seed, uint64_t offset, uint64_t position) {
  const uint32_t four = element / 4, run = four / (Run / 4);
  const uint64_t count = (offset + position) / 4 + (run / Threads * (Run / 4) + four % (Run / 4));
  uint32_t a = count, b = count >> 32, c = run % Threads, d = 0, low = seed, high = seed >> 32;
  for (int round = 0; round < 10; ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
    const uint64_t first = uint64_t(a) * 0xD2511F53, second = uint64_t(c) * 0xCD9E8D57;
    a = uint32_t(second >> 32) ^ b ^ low, b = second;
    c = uint32_t(first >> 32) ^ d ^ high, d = first;
  }
  return element % 4 == 0 ? a : element % 4 == 1 ? b : element % 4 == 2 ? c : d;
}
template <class T> constexpr double largest =
    same<T, Half> ? 65504 : same<T, BFloat16> ? 0x1.fep127 : same<T, float> ? 0x1.fffffep127
                                                                           : 0x1.fffffffffffffp1023;
}
)cuda";

/// Where several rules fit a call, a later one is tried if the earlier differs from libtorch.
/// `r` rounds to `T`.
inline std::span<const Rule> pointwise_rules() {
  // clang-format off
  static constexpr Rule rules[] = {  // NOLINT(*-avoid-c-arrays)
      {"add", "", "mad(alpha, other, self)"},
      {"sub", "", "mad(M(-alpha), other, self)"},
      {"mul", "", "self * other"},
      {"div", "T=real other=number", "self * other_inverse"},
      {"div", "T=real other=number", "self * (1 / other)"},
      {"div", "T=real", "r(self) / other"},
      {"div", "T=int rounding_mode=trunc", "whole_quotient(self, other)"},
      {"div", "T=int rounding_mode=floor", "floor_quotient(self, other)"},
      {"div", "T=wide rounding_mode=trunc other=tensor", "trunc(self / other)"},
      {"div", "T=wide rounding_mode=floor other=tensor", "floor_quotient(self, other)"},
      {"floor_divide", "T=int", "floor_quotient(self, other)"},
      {"floor_divide", "T=wide other=tensor", "floor_quotient(self, other)"},
      {"remainder", "", "modulo(r(self), r(other))"},
      {"fmod", "T=int", "whole_rest(self, other)"},
      {"fmod", "T=float", "fmod(r(self), r(other))"},
      {"addcmul", "value=1", "mad(tensor1, tensor2, self)"},
      {"addcmul", "", "mad(value, M(tensor1 * tensor2), self)"},
      {"addcdiv", "T=float", "mad(value, tensor1 / tensor2, self)"},
      {"lerp", "T=float", "fabs(weight) < M(0.5) ? mad(weight, end - self, self) : mad(-(end - self), 1 - weight, end)"},
      {"pow", "T=real exponent=0.5", "sqrt(self)"},
      {"pow", "T=real exponent=-0.5", "rsqrt(self)"},
      {"pow", "T=float exponent=-1", "1 / self"},
      {"pow", "T=float exponent=-2", "1.0 / r(self * self)"},
      {"pow", "exponent=2", "self * self"},
      {"pow", "exponent=3", "r(self * self) * self"},
      {"pow", "", "pow(r(self), r(exponent))"},
      {"atan2", "T=real", "atan2(r(self), r(other))"},
      {"hypot", "T=float", "hypot(r(self), r(other))"},

      {"neg", "", "-self"},
      {"abs", "", "abs(self)"},
      {"sign", "", "(0 < self) - (self < 0)"},
      {"sgn", "", "(0 < self) - (self < 0)"},
      {"ceil", "", "ceil(self)"},
      {"floor", "", "floor(self)"},
      {"trunc", "", "trunc(self)"},
      {"round", "", "nearbyint(self)"},
      {"frac", "T=float", "self - trunc(self)"},
      {"reciprocal", "T=real", "1 / self"},
      {"sqrt", "T=real", "sqrt(self)"},
      {"rsqrt", "T=real", "rsqrt(self)"},
      {"exp", "T=real", "exp(self)"},
      {"exp2", "T=real", "exp2(self)"},
      {"expm1", "T=real", "expm1(self)"},
      {"log", "T=real", "log(self)"},
      {"log2", "T=real", "log2(self)"},
      {"log10", "T=real", "log10(self)"},
      {"log1p", "T=real", "log1p(self)"},
      {"sin", "T=real", "sin(self)"},
      {"cos", "T=real", "cos(self)"},
      {"tan", "T=real", "tan(self)"},
      {"asin", "T=real", "asin(self)"},
      {"acos", "T=real", "acos(self)"},
      {"atan", "T=real", "atan(self)"},
      {"sinh", "T=real", "sinh(self)"},
      {"cosh", "T=real", "cosh(self)"},
      {"tanh", "T=real", "tanh(self)"},
      {"asinh", "T=real", "asinh(self)"},
      {"acosh", "T=real", "acosh(self)"},
      {"atanh", "T=real", "atanh(self)"},
      {"erf", "T=real", "erf(self)"},
      {"erfc", "T=real", "erfc(self)"},
      {"erfinv", "T=real", "erfinv(self)"},
      {"lgamma", "T=real", "lgamma(self)"},

      {"eq", "", "r(self) == r(other)"},
      {"ne", "", "r(self) != r(other)"},
      {"lt", "", "r(self) < r(other)"},
      {"le", "", "r(self) <= r(other)"},
      {"gt", "", "r(self) > r(other)"},
      {"ge", "", "r(self) >= r(other)"},
      {"isposinf", "T=float", "self == INFINITY"},
      {"isneginf", "T=float", "self == -INFINITY"},
      {"logical_not", "", "self == 0"},
      {"logical_and", "", "r(self) != 0 && r(other) != 0"},
      {"logical_or", "", "r(self) != 0 || r(other) != 0"},
      {"logical_xor", "", "(r(self) != 0) != (r(other) != 0)"},
      {"bitwise_not", "T=bool", "!self"},
      {"bitwise_not", "T=int", "~self"},
      {"bitwise_and", "", "self & other"},
      {"bitwise_or", "", "self | other"},
      {"bitwise_xor", "", "self ^ other"},

      {"zero", "self=*", "0"},
      {"fill", "self=* value=number", "value_"},
      {"where", "", "condition != 0 ? self_ : other_"},
      {"masked_fill", "value=number", "mask != 0 ? value_ : self_"},
      {"maximum", "", "highest(self_, other_)"},
      {"minimum", "", "lowest(self_, other_)"},
      {"fmax", "T=float", "fmax(r(self), r(other))"},
      {"fmin", "T=float", "fmin(r(self), r(other))"},
      {"clamp", "", "lowest(highest(self_, min_), max_)"},
      {"clamp", "", "highest(self_, min_)"},
      {"clamp", "", "lowest(self_, max_)"},
      {"clamp_min", "", "highest(self_, min_)"},
      {"clamp_max", "", "lowest(self_, max_)"},
      {"nan_to_num", "T=float", "self != self ? 0 : !isinf(self) ? self : copysign(M(largest<T>), self)"},
      {"nan_to_num", "T=float", "self != self ? nan : !isinf(self) ? self : copysign(M(largest<T>), self)"},
      {"nan_to_num", "T=float", "self != self ? nan : !isinf(self) ? self : self > 0 ? posinf : neginf"},

      {"sigmoid", "T=real", "sigmoid(self)"},
      {"sigmoid_backward", "", "r(grad_output * r(1 - output)) * output"},
      {"tanh_backward", "", "grad_output * r(1 - r(output * output))"},
      {"threshold", "", "self <= r(threshold) ? value_ : self_"},
      {"threshold_backward", "", "self <= r(threshold) ? convert<T>(0) : grad_output_"},
      {"hardtanh_backward", "", "self <= min_val || self >= max_val ? 0 : grad_output"},
      {"leaky_relu", "", "self > 0 ? self : self * negative_slope"},
      {"leaky_relu_backward", "self_is_result=*", "self > 0 ? grad_output : grad_output * negative_slope"},
      {"_prelu_kernel", "", "self > 0 ? self : weight * self"},
      {"elu", "", "self > 0 ? self * scale : expm1(self * input_scale) * (alpha * scale)"},
      {"elu_backward", "is_result=0", "self_or_result <= 0 ? grad_output * input_scale * (alpha * scale) * exp(self_or_result * input_scale) : grad_output * scale"},
      {"elu_backward", "is_result=1", "self_or_result <= 0 ? grad_output * input_scale * (self_or_result + product(alpha, scale)) : grad_output * scale"},
      {"gelu", "approximate=none", "gelu(self)"},
      {"gelu", "approximate=tanh", "gelu_tanh(self)"},
      {"gelu_backward", "approximate=none", "grad_output * gelu_slope(self)"},
      {"gelu_backward", "approximate=tanh", "grad_output * gelu_tanh_slope(self)"},
      {"silu", "", "silu(self)"},
      {"silu_backward", "", "grad_output * sigmoid(self) * (1 + self * (1 - sigmoid(self)))"},
      {"mish", "", "self * tanh(log1p(exp(self)))"},
      {"mish_backward", "", "grad_output * mish_slope(self)"},
      {"softplus", "", "self * beta > threshold ? self : log1p(exp(self * beta)) / beta"},
      {"softplus_backward", "", "self * beta > threshold ? grad_output : grad_output * exp(self * beta) / (exp(self * beta) + 1)"},
      {"hardsigmoid", "", "ramp(self) * M(1.0f / 6)"},
      {"hardsigmoid_backward", "", "self > -3 && self < 3 ? grad_output * M(1.0f / 6) : 0"},
      {"hardswish", "", "self * ramp(self) * M(1.0f / 6)"},
      {"hardswish_backward", "", "self <= -3 ? 0 : self < 3 ? grad_output * (self / 3 + M(0.5)) : grad_output"},
      {"hardshrink", "", "fabs(self) <= r(lambd) ? convert<T>(0) : self_"},
      {"hardshrink_backward", "", "fabs(self) <= r(lambd) ? convert<T>(0) : grad_out_"},
      {"softshrink", "", "self != self ? self_ : convert<T>(self > r(lambd) ? self - r(lambd) : self < -r(lambd) ? self + r(lambd) : 0)"},
      {"softshrink_backward", "", "fabs(self) <= r(lambd) ? convert<T>(0) : grad_output_"},
      // These two are the last stages of batch_norm_stages.hpp.
      {"staged_batch_norm", "", "mad(x - mean, scale, bias)"},
      {"staged_batch_norm_backward", "", "mad(mean - x, slope, grad - level) * scale"},
      {"native_dropout_backward", "", "mask * grad_output * scale"},
  };
  // clang-format on
  return rules;
}

}  // namespace reprise::detail
