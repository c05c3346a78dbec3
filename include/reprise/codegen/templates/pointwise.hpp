#pragma once

// The kernel for a loop without folds. Its sizes and strides are parameters, so that all loops with
// the same formulas share it.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view pointwise_template = R"kernel(
  namespace reprise {

  // A pack is the run of elements that a thread handles at once. word[0] counts the packs, and
  // word[1] the elements. Each dimension but the last then has its size and a reciprocal of that.
  template <int Width, int Rank, class Index>
  void locate(Indices<Rank, Index>& at, const uint64_t* word, Index pack) {
#pragma unroll
    for (int d = 0; d < Rank - 1; ++d) {
      const Index size = word[2 + 2 * d];
      const Index outer = sizeof(Index) == 4 ? __umul64hi(pack * 2, word[3 + 2 * d]) : pack / size;
      at.i[d] = pack - outer * size;
      pack = outer;
    }
    at.i[Rank - 1] = pack;
    at.i[0] *= Width;
  }

  // The words of an `operand` are its address, and then a stride in bytes for each dimension.
  template <int Rank, class Index>
  char* address(const uint64_t* operand, const Indices<Rank, Index>& at) {
    uint64_t place = operand[0];
#pragma unroll
    for (int d = 0; d < Rank; ++d) place += at.i[d] * operand[1 + d];
    return static_cast<char*>(__cvta_global_to_generic(place));
  }

  // Computes up to `P::batch` packs below `end`. Every load is issued before any is awaited.
  template <class L, class P>
  __forceinline__ void compute_packs(const uint64_t* word, typename L::Index first,
                                     typename L::Index end) {
    if (first >= end) return;
    typename L::At at[P::batch];
    typename P::Loads loads[P::batch];
#pragma unroll
    for (int u = 0; u < P::batch; ++u) locate<P::width>(at[u], word, first + u * L::threads);
    if constexpr (L::starts_early) await_inputs();
#pragma unroll
    for (int u = 0; u < P::batch; ++u)
      load_all(loads[u], word, at[u], u == 0 || first + u * L::threads < end);
#pragma unroll
    for (int u = 0; u < P::batch; ++u) {
      if (first + u * L::threads >= end) return;
      P::store(word, at[u], Nothing{}, Nothing{}, loads[u]);
    }
  }

  template <class L>
  __forceinline__ void pointwise(const uint64_t* word, typename L::Index block) {
    using Packs = typename L::Packs;
    compute_packs<L, Packs>(word, block * (L::threads * Packs::batch) + threadIdx.x, word[0]);
    if constexpr (L::has_remainder) {
      if (block == 0)
        compute_packs<L, typename L::Remainder>(word, word[0] * Packs::width + threadIdx.x, word[1]);
    }
  }

  }  // namespace reprise
)kernel";

}  // namespace reprise::detail
