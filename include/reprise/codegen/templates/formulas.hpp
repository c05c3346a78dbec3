#pragma once

// The CUDA source that every formula can use. Like all files in this folder it includes no header,
// so it compiles wherever NVRTC runs.

#include <string_view>

namespace reprise::detail {

/// Part of the compiler's log when a snippet gives a floating-point result for integers.
inline constexpr std::string_view floating_result_marker = "floating-point result for integers";

/// What a formula can use.
inline constexpr std::string_view formula_support = R"cuda(
#pragma nv_diag_error 940
#pragma nv_diag_suppress 177, 550
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)

namespace reprise {
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class A> constexpr bool floating = same<A, float> || same<A, double>;
template <class... A> using Real = decltype((0.0f + ... + A{}));

struct Half { uint16_t bits; };
struct BFloat16 { uint16_t bits; };

template <class A> A widen(A a) { return a; }
inline float widen(BFloat16 a) { return __uint_as_float(uint32_t{a.bits} << 16); }
inline float widen(Half a) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(a.bits));
  return wide;
}

template <class To, class From> To convert(From from) {
  if constexpr (same<To, From>) {
    return from;
  } else if constexpr (same<To, Half>) {
    Half to;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(float(widen(from))));
    return to;
  } else if constexpr (same<To, BFloat16>) {
    const float wide = float(widen(from));
    BFloat16 to;
#if __CUDA_ARCH__ >= 800
    uint32_t pair;  // The instruction for a single number runs on a slower unit.
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"(wide));
    to.bits = pair;
#else
    const uint32_t bits = __float_as_uint(wide);
    to.bits = wide != wide ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    return to;
  } else if constexpr (same<To, uint8_t>) {
    return To(int64_t(widen(from)));  // Negative values wrap, as in libtorch.
  } else {
    return To(widen(from));
  }
}

// A tensor's element is rounded to the common dtype, and a number from the host is not.
template <class A> struct Number { A value; };
template <class T, class A> auto operand(A a) { return widen(convert<T>(a)); }
template <class T, class A> A operand(Number<A> a) { return a.value; }

template <class Compute, int Count> struct Results {
  Compute values[Count];
  template <class... A> Results(A... a) : values{Compute(a)...} {
    static_assert(sizeof...(A) == Count, "put a result that has a comma in parentheses");
    static_assert(floating<Compute> || !(floating<A> || ...), "floating-point result for integers");
  }
};

// CUDA's overloads are ambiguous for integers and mixed types.
namespace snippet {
#define REPRISE_REAL(f) template <class... A> auto f(A... a) { return ::f(Real<A...>(a)...); }
REPRISE_REAL(sin) REPRISE_REAL(cos) REPRISE_REAL(tan) REPRISE_REAL(asin) REPRISE_REAL(acos)
REPRISE_REAL(atan) REPRISE_REAL(atan2) REPRISE_REAL(sinh) REPRISE_REAL(cosh) REPRISE_REAL(tanh)
REPRISE_REAL(asinh) REPRISE_REAL(acosh) REPRISE_REAL(atanh) REPRISE_REAL(exp) REPRISE_REAL(exp2)
REPRISE_REAL(exp10) REPRISE_REAL(expm1) REPRISE_REAL(log) REPRISE_REAL(log2) REPRISE_REAL(log10)
REPRISE_REAL(log1p) REPRISE_REAL(sqrt) REPRISE_REAL(rsqrt) REPRISE_REAL(cbrt) REPRISE_REAL(hypot)
REPRISE_REAL(erf) REPRISE_REAL(erfc) REPRISE_REAL(erfinv) REPRISE_REAL(normcdf)
REPRISE_REAL(lgamma) REPRISE_REAL(tgamma) REPRISE_REAL(fabs) REPRISE_REAL(fma) REPRISE_REAL(fmod)
REPRISE_REAL(fmin) REPRISE_REAL(fmax) REPRISE_REAL(copysign) REPRISE_REAL(isnan)
REPRISE_REAL(isinf) REPRISE_REAL(isfinite) REPRISE_REAL(signbit)
#define REPRISE_ROUND(f) \
  template <class A> A f(A a) { if constexpr (floating<A>) return ::f(a); else return a; }
REPRISE_ROUND(floor) REPRISE_ROUND(ceil) REPRISE_ROUND(trunc) REPRISE_ROUND(round)
REPRISE_ROUND(rint) REPRISE_ROUND(nearbyint)

template <class A> A abs(A a) {
  if constexpr (floating<A>) return ::fabs(a); else return a > 0 ? a : A(0 - a);
}
template <class A, class B> auto min(A a, B b) { return a < b || a != a ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b || a != a ? a : b; }
template <class A, class B, class C> auto clamp(A a, B low, C high) {
  return min(max(a, low), high);
}
template <class A> auto sigmoid(A a) { return 1 / (1 + exp(-Real<A>(a))); }
template <class A, class B> auto pow(A base, B exponent) {
  if constexpr (floating<A> || floating<B>) {
    return ::pow(Real<A, B>(base), Real<A, B>(exponent));
  } else {
    uint64_t power = int64_t(exponent) >= 0 || abs(base) == 1;
    uint64_t square = base;
    for (uint64_t rest = exponent; rest != 0; rest >>= 1, square *= square) {
      if (rest & 1) power *= square;
    }
    return decltype(base * exponent)(power);
  }
}
}
}
)cuda";

}  // namespace reprise::detail
