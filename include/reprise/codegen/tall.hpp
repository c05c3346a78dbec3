#pragma once

// Describes a loop of products to templates/tall.hpp.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "reprise/codegen/card.hpp"
#include "reprise/codegen/tiles.hpp"

namespace reprise::detail {

struct TallTiling {
  /// The tile of one warp has 16 rows, and up to this many steps of 8 columns.
  std::int64_t n = 4;
  std::int64_t warps = 16;
  /// The most blocks that a loop gets. They all run at once.
  std::int64_t blocks = 1;
};

/// Whether the loop is a tall product.
inline bool is_tall(const Loop& loop) {
  constexpr std::int64_t fewest_rows = 4096;
  constexpr std::int64_t longest_sum = 384;
  const std::optional<Matrix> matrix = needs_tiles(loop) ? as_matrix(loop) : std::nullopt;
  const auto suits = [&](const Term* dot) {
    const Along& extents = dot->view.extents;
    return dot->operands.size() == 2 && loop.terms[dot->operands[0]].view.item() >= 4 &&
           count_of(extents) == extents[0] && extents[0] <= longest_sum;
  };
  return matrix && count_of(loop.shape, matrix->batch()) == 1 &&
         count_of(loop.shape, matrix->rows) >=
             std::max(fewest_rows, 4 * count_of(loop.shape, matrix->columns)) &&
         std::ranges::all_of(folds_of(loop), suits);
}

/// Whether it is, and the card has tensor cores for it.
inline bool suits_tall(const Loop& loop, const Card& card) {
  return is_tall(loop) && std::ranges::all_of(folds_of(loop), [&](const Term* dot) {
           const WarpWork work{loop, *dot, {}};
           return card.has_tensor_cores(work.item, work.wide);
         });
}

/// The shared memory of a tall product has room for the sums and weights of this many dots.
inline constexpr std::size_t max_tall_dots = 2;

inline PlannedLoop plan_tall(const Loop& loop, Formulas& formulas, const Matrix& matrix,
                             const TallTiling& tiling) {
  // A narrower matrix gets a narrower tile, and the tiles of a wider one are about equally full.
  const std::int64_t steps_across = ceil_div(count_of(loop.shape, matrix.columns), 8);
  const Tiling of_warp{1, ceil_div(steps_across, ceil_div(steps_across, tiling.n))};
  const TileLayout tile = layout_of(loop, matrix, of_warp);
  const std::int64_t blocks =
      std::max<std::int64_t>(1, tiling.blocks / tile.across()) * tile.across();
  const Terms dots = fold_terms(loop);
  const auto has_constant_weights = [&](std::uint32_t dot) {
    return loop.terms[loop.terms[dot].operands[1]].view.is_constant;
  };

  Emitter emit{loop, formulas};
  emit.constants({{"threads", 32 * tiling.warps},
                  {"blocks", blocks},
                  {"m", of_warp.m},
                  {"n", of_warp.n},
                  {"layers", 1}});
  emit.flags({{"has_constant_weights", std::ranges::all_of(dots, has_constant_weights)}});
  describe_epilogue(emit, tile, dots, of_warp.rows());
  std::int64_t shared_bytes = tiling.warps * shared_bytes_of(loop, tile, of_warp);
  for (std::size_t n = 0; n < dots.size(); ++n) {
    WarpWork work{loop, loop.terms[dots[n]], of_warp};
    work.ahead = std::min(16 / work.item, work.steps);  // Those loads take 32 registers.
    describe_dot(emit, n, loop.terms[dots[n]], work);
    shared_bytes += work.steps * 16 * of_warp.columns() * (work.wide ? 8 : 4);
  }
  emit.visitor("each_dot", "Dot", dots.size());
  return std::move(emit).finish("tall", blocks, shared_bytes);
}

}  // namespace reprise::detail
