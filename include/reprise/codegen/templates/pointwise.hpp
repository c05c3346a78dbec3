#pragma once

// The kernel for a loop without folds. Its sizes and strides are parameters, so that all loops with
// the same formulas share it.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view pointwise_template = R"kernel(
  namespace reprise {

  // Finds the loop of this block, and the block's number in that loop. The first words say where
  // each loop but the first begins.
  template <int Loops>
  void find_loop(const uint64_t* word, uint32_t& loop, uint32_t& block) {
    const auto try_loop = [&](uint32_t next) {
      const uint32_t begin = word[min(next, Loops - 1u) - 1];
      if (next < Loops && blockIdx.x >= begin) loop = next, block = blockIdx.x - begin;
    };
    if constexpr (Loops <= 8) {
      for (uint32_t next = 1; next < Loops; ++next) try_loop(next);
    } else {
      for (uint32_t stride = 256; stride > 0; stride /= 2) {
        if (stride < Loops) try_loop(loop + stride);
      }
    }
  }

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
  uint64_t position(const uint64_t* operand, const Indices<Rank, Index>& at) {
    uint64_t place = operand[0];
    for (int d = 0; d < Rank; ++d) place += at.i[d] * operand[1 + d];
    return place;
  }
  template <int Rank, class Index>
  char* address(const uint64_t* operand, const Indices<Rank, Index>& at) {
    return static_cast<char*>(__cvta_global_to_generic(position(operand, at)));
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
    for (int u = 0; u < P::batch; ++u)
      loads[u].load_indexed(word, at[u], u == 0 || first + u * L::threads < end);
    for (int u = 0; u < P::batch; ++u) {
      if (first + u * L::threads >= end) return;
      P::store(word, at[u], Nothing{}, loads[u]);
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
