#pragma once

// The CUDA source that loops with folds use, after that of device_code.hpp.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view fold_support = R"cuda(
extern __shared__ __align__(16) char shared_bytes[];
namespace reprise {
template <class T, int W> struct alignas(sizeof(T) * W < 16 ? sizeof(T) * W : 16) Run {
  T at[W];
  T operator[](int e) const { return at[e % W]; }
};
template <class T, int W> Run<T, W> filled(T value) {
  Run<T, W> run;
#pragma unroll
  for (int e = 0; e < W; ++e) run.at[e] = value;
  return run;
}

// If it is told the address space here, NVRTC 13.0 does not always terminate.
inline char* global(uint64_t word) { return reinterpret_cast<char*>(word); }
inline void prefetch(const char* at, bool wanted) {
  if (wanted) asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

// Zeros unless it is wanted. A branch would keep the next load from being issued early.
#define REPRISE_LOAD(form, place, ...)                                                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" place ", 0; @p ld.global." form "; }"      \
               : __VA_ARGS__ : "l"(at), "r"(int(wanted)))
template <int Bytes> void load_words(uint32_t* to, const char* at, bool wanted) {
#pragma unroll
  for (int i = 0; i < (Bytes + 3) / 4 && i < 4; ++i) to[i] = 0;
  if constexpr (Bytes == 1) REPRISE_LOAD("u8 %0, [%1]", "2", "+r"(to[0]));
  if constexpr (Bytes == 2) REPRISE_LOAD("u16 %0, [%1]", "2", "+r"(to[0]));
  if constexpr (Bytes == 4) REPRISE_LOAD("u32 %0, [%1]", "2", "+r"(to[0]));
  if constexpr (Bytes == 8) REPRISE_LOAD("v2.u32 {%0, %1}, [%2]", "3", "+r"(to[0]), "+r"(to[1]));
  if constexpr (Bytes >= 16) {
    REPRISE_LOAD("v4.u32 {%0, %1, %2, %3}, [%4]", "5", "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3]));
  }
  if constexpr (Bytes > 16) load_words<Bytes - 16>(to + 4, at + 16, wanted);
}

// Elements that are `Step` bytes apart, of which `count` exist. A `Step` of 0 is an aligned run.
template <class T, int W> using Words = Run<uint32_t, (sizeof(T) * W + 3) / 4>;
template <class T, int W, int Step> Words<T, W> words(const char* at, bool wanted, int count = W) {
  Words<T, W> all{};
  if constexpr (Step == 0) {
    load_words<sizeof(T) * W>(all.at, at, wanted);
  } else {
#pragma unroll
    for (int e = 0; e < W; ++e) {
      uint32_t part;
      uint32_t* to = sizeof(T) < 4 ? &part : all.at + e * sizeof(T) / 4;
      load_words<sizeof(T)>(to, at + e * Step, wanted && e < count);
      if constexpr (sizeof(T) < 4) all.at[e * sizeof(T) / 4] |= part << (e * sizeof(T) % 4 * 8);
    }
  }
  return all;
}
template <class T, int W> T element(const Run<uint32_t, W>& all, int e) {
  const uint32_t bits = all.at[e * sizeof(T) / 4] >> (e * sizeof(T) % 4 * 8);
  if constexpr (same<T, float>) return __uint_as_float(bits);
  else if constexpr (same<T, double>) return __hiloint2double(all.at[2 * e + 1], bits);
  else if constexpr (same<T, Half> || same<T, BFloat16>) return T{uint16_t(bits)};
  else if constexpr (sizeof(T) == 8) return T(uint64_t(all.at[2 * e + 1]) << 32 | bits);
  else if constexpr (same<T, bool>) return uint8_t(bits) != 0;
  else return T(bits);
}
template <int Step, class T, int W> void put(char* at, const Run<T, W>& run) {
  if constexpr (Step == 0) {
    *reinterpret_cast<Run<T, W>*>(at) = run;
  } else {
#pragma unroll
    for (int e = 0; e < W; ++e) *reinterpret_cast<T*>(at + e * Step) = run.at[e];
  }
}

template <class To, class A> To as(A a) { return To(widen(a)); }
template <class To, class A> To as(Number<A> a) { return To(a.value); }
struct Sum {
  template <class T> static T none() { return 0; }
  template <class T> static T of(T a, T b) { return a + b; }
};
struct Max {
  template <class T> static T none() { return -INFINITY; }
  template <class T> static T of(T a, T b) { return snippet::max(a, b); }
};
struct Min {
  template <class T> static T none() { return INFINITY; }
  template <class T> static T of(T a, T b) { return snippet::min(a, b); }
};

// Gives each of `Group` threads that are `Stride` apart the result for all, in a fixed order.
template <class Op, int Stride, int Group, class T, int W> void across(Run<T, W>& run, int room) {
  constexpr int span = Stride * Group, step = Stride < 32 ? 32 : Stride;
#pragma unroll
  for (int lanes = Stride; lanes < 32 && lanes < span; lanes *= 2) {
#pragma unroll
    for (int e = 0; e < W; ++e) run.at[e] = Op::of(run.at[e], __shfl_xor_sync(~0u, run.at[e], lanes));
  }
  if constexpr (span > step) {
    auto* all = reinterpret_cast<Run<T, W>*>(shared_bytes + room);
    all[threadIdx.x] = run;
    __syncthreads();
    all += threadIdx.x / span * span + threadIdx.x % Stride;
    run = all[0];
#pragma unroll
    for (int other = step; other < span; other += step) {
      const Run<T, W> next = all[other];
#pragma unroll
      for (int e = 0; e < W; ++e) run.at[e] = Op::of(run.at[e], next.at[e]);
    }
  }
}

// A lane holds a chunk of neighbouring elements of a row, where the instruction expects others.
// Both operands do so alike, which only changes the order of the sum.
template <class T> using Chunk = Words<T, sizeof(T) == 2 ? 8 : 4>;

template <class T> Chunk<T> chunk_of(const float* first) {
  const auto run = *reinterpret_cast<const Run<float, sizeof(T) == 2 ? 8 : 4>*>(first);
  Chunk<T> all;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(T) == 4) all.at[i] = __float_as_uint(run.at[i]);
    else all.at[i] = convert<T>(run.at[2 * i]).bits | uint32_t(convert<T>(run.at[2 * i + 1]).bits) << 16;
  }
  return all;
}

// Element or pair `e` as a tensor core takes it. Sums of floats in double need no TF32.
template <class T, class Total> auto factor(const Chunk<T>& words, int e) {
  if constexpr (same<Total, double>) {
    return double(element<T>(words, e));
  } else if constexpr (same<T, float>) {
    uint32_t rounded;
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(words.at[e])));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(words.at[e])));
#endif
    return rounded;
  } else {
    return words.at[e];
  }
}

#define REPRISE_MMA(form, sum, in)                                                            \
  asm("mma.sync.aligned." form " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"       \
      : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                                            \
      : in(a[0]), in(a[1]), in(a[2]), in(a[3]), in(b[0]), in(b[1]))
template <class T, class Total, class F> void mma(Total (&c)[4], const F (&a)[4], const F (&b)[2]) {
  if constexpr (same<Total, double>) REPRISE_MMA("m16n8k8.row.col.f64.f64.f64.f64", "+d", "d");
  else if constexpr (same<T, float>) REPRISE_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", "r");
  else if constexpr (same<T, Half>) REPRISE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f", "r");
  else REPRISE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", "r");
}

template <class T, class Total, int M, int N>
void add_products(Total (&c)[M][N][4], const Chunk<T> (&left)[2 * M], const Chunk<T> (&right)[N]) {
  using F = decltype(factor<T, Total>(left[0], 0));
#pragma unroll
  for (int e = 0; e < 4; e += 2) {
    F b[N][2];
#pragma unroll
    for (int n = 0; n < N; ++n) b[n][0] = factor<T, Total>(right[n], e), b[n][1] = factor<T, Total>(right[n], e + 1);
#pragma unroll
    for (int m = 0; m < M; ++m) {
      const F a[4] = {factor<T, Total>(left[2 * m], e), factor<T, Total>(left[2 * m + 1], e),
                      factor<T, Total>(left[2 * m], e + 1), factor<T, Total>(left[2 * m + 1], e + 1)};
#pragma unroll
      for (int n = 0; n < N; ++n) mma<T>(c[m][n], a, b[n]);
    }
  }
}

// A warp's 16 M x 8 N sums over `Steps` chunks for each lane, with `Depth` steps' loads under way.
template <class T, int Steps, int Depth, class Total, int M, int N, class Load>
__forceinline__ void multiply(Total (&c)[M][N][4], Load load) {
  Chunk<T> left[Depth][2 * M], right[Depth][N];
  constexpr int whole = (Steps - Depth) / Depth * Depth;
#pragma unroll
  for (int d = 0; d < Depth; ++d) load(d, left[d], right[d]);
#pragma unroll 1
  for (int first = 0; first < whole; first += Depth) {
#pragma unroll
    for (int d = 0; d < Depth; ++d) {
      add_products<T>(c, left[d], right[d]);
      load(first + d + Depth, left[d], right[d]);
    }
  }
#pragma unroll
  for (int step = whole; step < Steps; ++step) {
    add_products<T>(c, left[step % Depth], right[step % Depth]);
    if (step + Depth < Steps) load(step + Depth, left[step % Depth], right[step % Depth]);
  }
}

// Writes those sums to a tile whose rows are `Row` elements apart, and its columns `Column`.
template <int Row, int Column, class S, class Total, int M, int N>
void spill(S* corner, const Total (&c)[M][N][4]) {
  corner += threadIdx.x % 32 / 4 * Row + threadIdx.x % 4 * 2 * Column;
#pragma unroll
  for (int m = 0; m < 2 * M; ++m) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const Run<S, 2> pair{S(c[m / 2][n][m % 2 * 2]), S(c[m / 2][n][m % 2 * 2 + 1])};
      put<Column == 1 ? 0 : Column * sizeof(S)>(
          reinterpret_cast<char*>(corner + 8 * m * Row + 8 * n * Column), pair);
    }
  }
}

// The sum of `Count` runs that are `Apart` elements apart, as a tree.
template <int W, int Count, int Apart, class S> Run<S, W> total(const S* first) {
  if constexpr (Count == 1) {
    return *reinterpret_cast<const Run<S, W>*>(first);
  } else {
    Run<S, W> sum = total<W, Count / 2, Apart>(first);
    const Run<S, W> rest = total<W, Count - Count / 2, Apart>(first + Count / 2 * Apart);
#pragma unroll
    for (int e = 0; e < W; ++e) sum.at[e] += rest.at[e];
    return sum;
  }
}

// The same place in the shared memory of another block of the cluster.
template <class S> char* in_block(S* own, uint32_t rank) {
  char* other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(own), "r"(rank));
  return other;
}
}
)cuda";

}  // namespace reprise::detail
