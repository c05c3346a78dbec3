#pragma once

// Describes a loop of products to templates/tiles.hpp.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "reprise/codegen/epilogue.hpp"

namespace reprise::detail {

struct Tiling {
  /// A warp's part of the tile, in steps of 16 rows and 8 columns.
  std::int64_t m = 1;
  std::int64_t n = 1;
  /// The warps of a block along the rows, the columns and the sum.
  std::int64_t down = 1;
  std::int64_t across = 1;
  std::int64_t layers = 1;
  /// The blocks that share out the sum further.
  std::int64_t cluster = 1;

  [[nodiscard]] std::int64_t warps() const { return down * across * layers; }
  [[nodiscard]] std::int64_t rows() const { return 16 * m * down; }
  [[nodiscard]] std::int64_t columns() const { return 8 * n * across; }
};

/// What a dot asks of each warp.
struct WarpWork {
  WarpWork(const Loop& loop, const Term& dot, const Tiling& tiling)
      : item(loop.terms[dot.operands[0]].view.item()),
        chunk(item == 2 ? 8 : 4),
        wide(item == 8 || (item == 4 && dot.fold == Fold::dot)),
        chunks{ceil_div(dot.view.extents[0], chunk), dot.view.extents[1], dot.view.extents[2]},
        steps(ceil_div(count_of(chunks), 4 * tiling.layers * tiling.cluster)),
        sum_registers(tiling.m * tiling.n * (wide ? 8 : 4)),
        step_registers(((2 * tiling.m) + tiling.n) * (item == 8 ? 8 : 4)) {
    const std::int64_t registers = tiling.warps() > 8 ? 80 : sum_registers > 32 ? 168 : 96;
    ahead = std::clamp<std::int64_t>((registers - sum_registers) / step_registers, 1,
                                     std::min<std::int64_t>(steps, 6));
  }

  std::int64_t item;
  /// The elements that a lane loads at once. Four lanes share a row.
  std::int64_t chunk;
  /// It adds in double, which is the tensor cores' only way to multiply floats in full.
  bool wide;
  Along chunks;
  std::int64_t steps;
  std::int64_t sum_registers;
  std::int64_t step_registers;
  /// The steps whose loads are under way at once.
  std::int64_t ahead = 1;
};

/// As `Axis::step_of`, for the chunks of a dot's operand.
inline std::int64_t chunk_step(const View& view, const Term& dot, std::int64_t chunk) {
  const std::int64_t step = Axis{chunk}.step_of(view);
  return step == 0 && dot.view.extents[0] % chunk != 0 ? view.item() : step;
}

inline TileLayout layout_of(const Loop& loop, const Matrix& matrix, const Tiling& tiling) {
  return {
      loop,
      {ordered(matrix.rows, loop), ordered(matrix.columns, loop), ordered(matrix.batch(), loop)},
      tiling.rows(),
      tiling.columns(),
      32 * tiling.warps(),
      tiling.cluster};
}

inline std::int64_t shared_bytes_of(const Loop& loop, const TileLayout& tile,
                                    const Tiling& tiling) {
  const std::vector<const Term*> dots = folds_of(loop);
  return std::ssize(dots) * (tiling.layers + (tiling.cluster > 1 ? 1 : 0)) * tile.area() *
         static_cast<std::int64_t>(c10::elementSize(dots[0]->dtype));
}

/// Describes a dot to `WarpProduct`.
inline void describe_dot(Emitter& emit, std::size_t number, const Term& dot, const WarpWork& work) {
  const auto coordinates = c10::ArrayRef<std::uint32_t>{dot.operands}.slice(2);
  emit.structure(c10::str("Dot", number), [&] {
    emit.type("Total", work.wide ? "double" : "float");
    emit.constants({{"number", number},
                    {"count", count_of(dot.view.extents)},
                    {"length", dot.view.extents[0]},
                    {"chunks", count_of(work.chunks)},
                    {"steps", work.steps},
                    {"ahead", work.ahead}});
    emit.flags({{"skips_padding", !dot.multiplies_padding() && !coordinates.empty()}});
    emit.placement("place_term", dot.view.extents);
    emit.placement("place_chunk",
                   Along{work.chunks[0] * work.chunk, work.chunks[1], work.chunks[2]});
    emit.range_test("is_inside", coordinates);
    for (const std::size_t side : {0, 1}) {
      emit.operand(side == 0 ? "Left" : "Right", dot.operands[side],
                   chunk_step(emit.loop.terms[dot.operands[side]].view, dot, work.chunk));
    }
  });
}

inline PlannedLoop plan_tiles(const Loop& loop, Formulas& formulas, const Matrix& matrix,
                              const Tiling& tiling) {
  constexpr std::int64_t spare_registers = 32;
  const TileLayout tile = layout_of(loop, matrix, tiling);
  const Terms dots = fold_terms(loop);
  Emitter emit{loop, formulas};
  emit.constants({{"threads", 32 * tiling.warps()},
                  {"m", tiling.m},
                  {"n", tiling.n},
                  {"down", tiling.down},
                  {"across", tiling.across},
                  {"layers", tiling.layers}});
  describe_epilogue(emit, tile, dots, tiling.rows());
  emit.flags({{"loads_first", tile.load_registers <= spare_registers}});
  for (std::size_t n = 0; n < dots.size(); ++n)
    describe_dot(emit, n, loop.terms[dots[n]], {loop, loop.terms[dots[n]], tiling});
  emit.visitor("each_dot", "Dot", dots.size());
  return std::move(emit).finish("tiles", tile.tiles * tiling.cluster,
                                shared_bytes_of(loop, tile, tiling));
}

}  // namespace reprise::detail
