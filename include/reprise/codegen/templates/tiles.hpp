#pragma once

// The kernel for small products and convolutions, with operands of any layout.
//
// A block computes one tile. Small products are bound by latency, so the operands go straight into
// registers, and the warps share out the sum as well as the tile. The warps that work on the same
// stretch of the sum are a *layer*. The layers' results meet in shared memory, in a fixed order.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view tiles_template = R"kernel(
  namespace reprise {

  // A lane holds a chunk of neighbouring elements of a row, where the instruction expects others.
  // Both operands do so alike, which only changes the order of the sum.
  template <class T>
  constexpr int chunk_size = sizeof(T) == 2 ? 8 : 4;
  template <class T>
  using Chunk = Words<T, chunk_size<T>>;

  // The element or pair `e` of a chunk, as a tensor core takes it.
  template <class T, class Total>
  auto factor(const Chunk<T>& words, int e) {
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

  // One warp's work on the dot `D`: 16 `L::m` rows, 8 `L::n` columns, and `D::steps` steps of the
  // sum. If the block `KeepsWeights`, the right operand comes from its shared memory.
  template <class L, class D, bool KeepsWeights = false>
  class WarpProduct {
   public:
    using T = typename D::Left::Element;
    using Total = typename D::Total;
    using At = typename L::At;
    // What one lane gives to one instruction from the right operand.
    using Pair = Run<decltype(factor<T, Total>({}, 0)), 2>;
    static constexpr int kept_pairs = D::steps * 2 * L::n * 32;

    // Rows and columns beyond the matrix repeat its last one.
    WarpProduct(const uint64_t* word, const Tile<L>& tile, uint32_t top, uint32_t left,
                uint32_t part)
        : word_(word), part_(part) {
      const uint32_t own = threadIdx.x % 32 / 4;
#pragma unroll
      for (int u = 0; u < 2 * L::m; ++u)
        L::place_row(rows_[u] = tile.at, min(tile.top + top + own + 8 * u, L::rows - 1u));
#pragma unroll
      for (int u = 0; u < L::n; ++u)
        L::place_column(columns_[u] = tile.at, min(tile.left + left + own + 8 * u, L::columns - 1u));
    }

    void prefetch_weights() const {
#pragma unroll 2
      for (int step = 0; step < D::steps; ++step) {
        At taps{};
        const bool ok = place(taps, step);
#pragma unroll
        for (const At& column : columns_) prefetch(address<typename D::Right>(column, taps), ok);
      }
    }

    // Puts this warp's share of the right operand into `kept`, in the order in which lanes take it.
    void keep_weights(Pair* kept) const {
#pragma unroll 1
      for (int step = threadIdx.x / 32; step < D::steps; step += L::threads / 32) {
        At taps{};
        const bool ok = place(taps, step);
        Chunk<T> right[L::n];
#pragma unroll
        for (int n = 0; n < L::n; ++n) right[n] = chunk<typename D::Right>(columns_[n], taps, ok);
#pragma unroll
        for (int n = 0; n < L::n; ++n) {
          for (int e = 0; e < 4; e += 2) kept[kept_place(step, e, n)] = pair_of(right[n], e);
        }
      }
    }

    // The loads of `D::ahead` steps are under way at once.
    __forceinline__ void multiply(Total (&sums)[L::m][L::n][4], const Pair* kept = nullptr) const {
      constexpr int whole = (D::steps - D::ahead) / D::ahead * D::ahead;
      Operands operands[D::ahead];
#pragma unroll
      for (int d = 0; d < D::ahead; ++d) load(operands[d], d);
#pragma unroll 1
      for (int first = 0; first < whole; first += D::ahead) {
#pragma unroll
        for (int d = 0; d < D::ahead; ++d) {
          add(sums, operands[d], first + d, kept);
          load(operands[d], first + d + D::ahead);
        }
      }
#pragma unroll
      for (int step = whole; step < D::steps; ++step) {
        add(sums, operands[step % D::ahead], step, kept);
        if (step + D::ahead < D::steps) load(operands[step % D::ahead], step + D::ahead);
      }
    }

   private:
    struct Operands {
      Chunk<T> left[2 * L::m];
      Chunk<T> right[L::n];
    };

    // Finds this lane's chunk in a step, and tells whether there is one.
    bool place(At& taps, int step) const {
      const uint32_t chunk = (part_ * D::steps + step) * 4 + threadIdx.x % 4;
      D::place_chunk(taps, chunk * chunk_size<T>);
      return D::steps * 4 * L::layers * L::cluster == D::chunks || chunk < D::chunks;
    }

    template <class Side>
    const char* address(const At& at, const At& taps) const {
      return Side::base(word_) + (Side::offset(at) + Side::offset(taps));
    }

    template <class Side>
    Chunk<T> chunk(const At& at, const At& taps, bool ok) const {
      const int count = D::length % chunk_size<T> == 0 ? chunk_size<T> : D::length - taps.k[0];
      return words<T, chunk_size<T>, Side::step>(address<Side>(at, taps), ok, count);
    }

    void load(Operands& operands, int step) const {
      At taps{};
      const bool ok = place(taps, step);
#pragma unroll
      for (int u = 0; u < L::n && !KeepsWeights; ++u)
        operands.right[u] = chunk<typename D::Right>(columns_[u], taps, ok);
#pragma unroll
      for (int u = 0; u < 2 * L::m; ++u) {
        At both = rows_[u];
#pragma unroll
        for (int k = 0; k < 3; ++k) both.k[k] = taps.k[k];
        operands.left[u] = chunk<typename D::Left>(rows_[u], taps, ok && D::is_inside(both));
      }
    }

    static Pair pair_of(const Chunk<T>& words, int e) {
      return {factor<T, Total>(words, e), factor<T, Total>(words, e + 1)};
    }
    static uint32_t kept_place(int step, int e, int n) {
      return ((step * 2 + e / 2) * L::n + n) * 32 + threadIdx.x % 32;
    }

    static void add(Total (&sums)[L::m][L::n][4], const Operands& operands, int step,
                    const Pair* kept) {
#pragma unroll
      for (int e = 0; e < 4; e += 2) {
        // The second half of the last step may have nothing but zeros.
        if (KeepsWeights && D::length % 16 != 0 && step * 16 + e >= D::length) break;
#pragma unroll
        for (int m = 0; m < L::m; ++m) {
          const Pair upper = pair_of(operands.left[2 * m], e);
          const Pair lower = pair_of(operands.left[2 * m + 1], e);
          const decltype(upper[0]) a[4] = {upper[0], lower[0], upper[1], lower[1]};
#pragma unroll
          for (int n = 0; n < L::n; ++n) {
            const Pair b =
                KeepsWeights ? kept[kept_place(step, e, n)] : pair_of(operands.right[n], e);
            mma<T>(sums[m][n], a, b.at);
          }
        }
      }
    }

    const uint64_t* word_;
    uint32_t part_;
    At rows_[2 * L::m];
    At columns_[L::n];
  };

  // Tensor cores multiply the padding of an image like any other element. If the dot `D` has to
  // skip it, each sum that has come out as NaN is taken again, one term at a time.
  template <class L, class D, class Sums>
  void leave_out_padding(const uint64_t* word, typename L::At at, Sums& sums) {
    using T = typename D::Left::Element;
#pragma unroll
    for (int e = 0; e < L::width; ++e, ++at.i[0]) {
      if (sums.at[e] == sums.at[e]) continue;
      sums.at[e] = 0;
#pragma unroll 1
      for (uint32_t tap = 0; tap < D::count; ++tap) {
        D::place_term(at, tap);
        if (!D::is_inside(at)) continue;
        const T a = *reinterpret_cast<const T*>(D::Left::base(word) + D::Left::offset(at));
        const T b = *reinterpret_cast<const T*>(D::Right::base(word) + D::Right::offset(at));
        sums.at[e] += widen(a) * widen(b);
      }
    }
  }

  template <class L>
  __forceinline__ void tiles(const uint64_t* word, uint32_t block) {
    using Blocks = Cluster<L::cluster>;
    Blocks::announce();
    const uint32_t rank = block % L::cluster, warp = threadIdx.x / 32;
    const uint32_t layer = warp / (L::down * L::across), part = rank * L::layers + layer;
    const uint32_t top = warp / L::across % L::down * 16 * L::m, left = warp % L::across * 8 * L::n;
    const Tile<L> tile{block / L::cluster};
    const Staging<L> of_layers{reinterpret_cast<typename L::Sum*>(shared_bytes)};
    const Staging<L, L::cluster, true> of_blocks{
        of_layers.room + L::folds * L::layers * of_layers.area, rank};

    Epilogue<L> epilogue{word, tile, threadIdx.x, rank};
    if constexpr (L::loads_first) epilogue.load_constants();
    L::each_dot([&](auto dot) {
      if (tile.top + top == 0)
        WarpProduct<L, decltype(dot)>{word, tile, top, left, part}.prefetch_weights();
    });
    await_inputs();
    if constexpr (L::loads_first) epilogue.load_rest();

    L::each_dot([&](auto dot) {
      using D = decltype(dot);
      typename D::Total sums[L::m][L::n][4] = {};
      WarpProduct<L, D>{word, tile, top, left, part}.multiply(sums);
#pragma unroll
      for (int m = 0; m < L::m; ++m) {
#pragma unroll
        for (int n = 0; n < L::n; ++n)
          of_layers.write(D::number * L::layers + layer, top + 16 * m, left + 8 * n, sums[m][n]);
      }
    });
    if constexpr (!L::loads_first) {
      epilogue.load_constants();
      epilogue.load_rest();
    }
    __syncthreads();

    if constexpr (L::cluster > 1) {
      constexpr int width = L::lines * L::length >= 4 * L::threads ? 4 : 1, runs = L::length / width;
      Blocks::await_others();
#pragma unroll
      for (int first = 0; first < L::folds * L::lines * runs; first += L::threads) {
        const uint32_t flat = first + threadIdx.x, n = flat / (L::lines * runs);
        const uint32_t line = flat / runs % L::lines, position = flat % runs * width;
        if (n >= L::folds) break;
        put<0>(of_blocks.line_to_write(n, line) + of_blocks.offset(position),
               of_layers.template total<L::layers, width>(n * L::layers, line, position));
      }
      Blocks::template synchronize<L::threads / 32>();
    }

    epilogue.store([&](int n, const auto& at, uint32_t line, uint32_t position) {
      auto sums = L::cluster > 1
                      ? of_blocks.template total<L::cluster>(n * L::cluster, line, position)
                      : of_layers.template total<L::layers>(n * L::layers, line, position);
      L::each_dot([&](auto dot) {
        using D = decltype(dot);
        if constexpr (D::skips_padding) {
          if (n == D::number) leave_out_padding<L, D>(word, at, sums);
        }
      });
      return sums;
    });
  }

  }  // namespace reprise
)kernel";

}  // namespace reprise::detail
