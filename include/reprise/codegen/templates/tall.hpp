#pragma once

// The kernel for a *tall* product of floats, which has very many rows and a short sum. The networks
// that run on each edge of a graph consist of those.
//
// A block keeps some columns of the weights in its shared memory, converted for the tensor cores.
// After that its warps never wait for each other. Each takes one tile of rows after another, so
// some multiply while others load or store.

#include <string_view>

namespace reprise::detail {

inline constexpr std::string_view tall_template = R"kernel(
  namespace reprise {

  template <class L>
  __forceinline__ void tall(const uint64_t* word, uint32_t block) {
    constexpr int across = Tile<L>::across, blocks_in_column = L::blocks / across;
    const uint32_t warp = threadIdx.x / 32;
    using Sum = typename L::Sum;
    Sum* const stagings = reinterpret_cast<Sum*>(shared_bytes);
    const Staging<L> staging{stagings + warp * L::folds * staging.area};

    // Calls `visit(dot, product, kept)` for each dot of a tile.
    const auto each_product = [&](const Tile<L>& tile, auto visit) {
      void* room = stagings + L::threads / 32 * L::folds * staging.area;
      L::each_dot([&](auto dot) {
        using Product = WarpProduct<L, decltype(dot), /*KeepsWeights=*/true>;
        auto* const kept = static_cast<typename Product::Pair*>(room);
        visit(dot, Product{word, tile, 0, 0, 0}, kept);
        room = kept + Product::kept_pairs;
      });
    };

    if constexpr (!L::has_constant_weights) await_inputs();
    each_product(Tile<L>{block % across},
                 [](auto, const auto& product, auto* kept) { product.keep_weights(kept); });
    __syncthreads();
    if constexpr (L::has_constant_weights) await_inputs();

#pragma unroll 1
    for (uint32_t down = warp * blocks_in_column + block / across; down < Tile<L>::down;
         down += L::threads / 32 * blocks_in_column) {
      const Tile<L> tile{down * across + block % across};
      Epilogue<L> epilogue{word, tile, threadIdx.x % 32, 0};
      epilogue.prefetch(0);
      each_product(tile, [&](auto dot, const auto& product, const auto* kept) {
        typename decltype(dot)::Total sums[L::m][L::n][4] = {};
        product.multiply(sums, kept);
#pragma unroll
        for (int m = 0; m < L::m; ++m) {
#pragma unroll
          for (int n = 0; n < L::n; ++n) staging.write(dot.number, 16 * m, 8 * n, sums[m][n]);
        }
      });
      epilogue.load_constants();
      epilogue.load_rest();
      __syncwarp();
      epilogue.store([&](int n, const auto&, uint32_t line, uint32_t position) {
        return staging.read(n, line, position);
      });
      __syncwarp();
    }
  }

  }  // namespace reprise
)kernel";

}  // namespace reprise::detail
