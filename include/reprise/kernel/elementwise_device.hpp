#pragma once

// The CUDA source that surrounds a snippet. It includes no header, so it compiles wherever NVRTC
// runs. elementwise_source.hpp puts the pieces together.

#include <string_view>

namespace reprise::detail {

/// Part of the compiler's log when a snippet gives a floating-point result for integers.
inline constexpr std::string_view floating_result_marker = "floating-point result for integers";

/// What a snippet can use.
inline constexpr std::string_view elementwise_prelude = R"cuda(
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
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(wide));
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

/// The snippet's return type. Follows `Compute` and `outputs`.
inline constexpr std::string_view elementwise_results = R"cuda(
struct Results {
  Compute values[outputs];
  template <class... A> Results(A... a) : values{Compute(a)...} {
    static_assert(sizeof...(A) == outputs, "put a result that has a comma in parentheses");
    static_assert(floating<Compute> || !(floating<A> || ...), "floating-point result for integers");
  }
};
namespace snippet {
using T = Compute;
constexpr Real<T> M_PI = 3.141592653589793, M_E = 2.718281828459045, M_SQRT2 = 1.4142135623730951,
                  M_SQRT1_2 = 0.7071067811865476, M_LN2 = 0.6931471805599453;
}
)cuda";

/// The loop. Follows the snippet, `Common`, `Index`, `rank`, `threads` and `words`.
inline constexpr std::string_view elementwise_loop = R"cuda(
// word[0] counts the packs, word[1] the elements. Each dimension but the last then has its size
// and a reciprocal, and each operand its address or value and a stride in bytes per dimension.
struct Parameters { uint64_t word[words]; };
constexpr int operand_word(int operand) { return 2 * rank + operand * (rank + 1); }

enum Reach { packed, single, number, unused };
template <int I, class Stored, Reach How> struct Operand {};
template <class... Operands> struct List {};
template <class Stored, int Width> struct alignas(sizeof(Stored) * Width) Pack { Stored at[Width]; };
struct Position { Index along[rank]; };

template <int Width> Position locate(const Parameters& p, Index pack) {
  Position position;
#pragma unroll
  for (int d = 0; d < rank - 1; ++d) {
    const Index size = p.word[2 + 2 * d];
    const Index outer = sizeof(Index) == 4 ? __umul64hi(pack * 2, p.word[3 + 2 * d]) : pack / size;
    position.along[d] = pack - outer * size;
    pack = outer;
  }
  position.along[rank - 1] = pack;
  position.along[0] *= Width;
  return position;
}

template <int I> uint64_t address(const Parameters& p, const Position& position) {
  uint64_t at = p.word[operand_word(I)];
#pragma unroll
  for (int d = 0; d < rank; ++d) at += position.along[d] * p.word[operand_word(I) + 1 + d];
  return at;
}

template <class P> P& memory(uint64_t at) {
  return *static_cast<P*>(__cvta_global_to_generic(at));
}

template <int Width, int I, class Stored, Reach How>
void load(const Parameters& p, const Position& position, Compute (&to)[inputs][Width],
          Operand<I, Stored, How>) {
  if constexpr (How == number) {
    const uint64_t word = p.word[operand_word(I)];
    Compute value = Compute(word);
    if constexpr (same<Compute, float>) value = __uint_as_float(uint32_t(word));
    if constexpr (same<Compute, double>) value = __longlong_as_double(word);
#pragma unroll
    for (int e = 0; e < Width; ++e) to[I][e] = value;
  } else {
    constexpr int count = How == packed ? Width : 1;
    const auto pack = memory<const Pack<Stored, count>>(address<I>(p, position));
#pragma unroll
    for (int e = 0; e < Width; ++e) to[I][e] = widen(convert<Common>(pack.at[e % count]));
  }
}

template <int Width, int I, class Stored, Reach How>
void store(const Parameters& p, const Position& position, const Compute (&from)[outputs][Width],
           Operand<I, Stored, How>) {
  if constexpr (How != unused) {
    Pack<Stored, Width> pack;
#pragma unroll
    for (int e = 0; e < Width; ++e) pack.at[e] = convert<Stored>(from[I - inputs][e]);
    memory<Pack<Stored, Width>>(address<I>(p, position)) = pack;
  }
}

template <int Width, int Unroll, int... I, class... Stored, Reach... How, class... Outputs>
void run(const Parameters& p, Index first, Index end, List<Operand<I, Stored, How>...>,
         List<Outputs...>) {
  if (first >= end) return;
  // Every load is issued before any is awaited, so one past the end repeats the first.
  Position position[Unroll];
  Compute in[Unroll][inputs][Width];
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    position[u] = locate<Width>(p, first + u * threads < end ? first + u * threads : first);
    (load(p, position[u], in[u], Operand<I, Stored, How>{}), ...);
  }
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    if (first + u * threads >= end) return;
    Compute out[outputs][Width];
#pragma unroll
    for (int e = 0; e < Width; ++e) {
      const Results results = snippet::reprise_evaluate(in[u][I][e]...);
#pragma unroll
      for (int o = 0; o < outputs; ++o) out[o][e] = results.values[o];
    }
    (store(p, position[u], out, Outputs{}), ...);
  }
}

template <int Width, int Unroll, class Inputs, class Outputs> void run_block(const Parameters& p) {
  const Index packs = p.word[0];
  run<Width, Unroll>(p, Index(blockIdx.x) * (threads * Unroll) + threadIdx.x, packs, Inputs{},
                     Outputs{});
  if constexpr (rank == 1 && Width > 1) {
    if (blockIdx.x == 0) run<1, 1>(p, packs * Width + threadIdx.x, p.word[1], Inputs{}, Outputs{});
  }
}
)cuda";

}  // namespace reprise::detail
