#pragma once

// Describes the tiles of a loop to templates/epilogue.hpp, which defines the word "line".

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <utility>
#include <vector>

#include "reprise/codegen/emitter.hpp"

namespace reprise::detail {

/// The dimensions of a loop as those of a batch of matrices. In each list the innermost comes
/// first.
struct Sides {
  Shape rows;
  Shape columns;
  Shape batch;
};

inline std::int64_t count_in(const Loop& loop, const Shape& dimensions) {
  std::int64_t count = 1;
  for (const std::int64_t d : dimensions) count *= loop.shape[d];
  return count;
}

struct TileLayout {
  /// `threads` run the epilogue in each of the `cluster` blocks that share a tile.
  TileLayout(const Loop& loop, Sides of, std::int64_t height, std::int64_t breadth,
             std::int64_t threads, std::int64_t blocks, bool may_turn = true)
      : sides(std::move(of)),
        rows(count_in(loop, sides.rows)),
        columns(count_in(loop, sides.columns)),
        tile_rows(height),
        tile_columns(breadth),
        cluster(blocks),
        by_rows(may_turn && !sides.rows.empty() && sides.rows[0] == 0),
        tiles(ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns) *
              count_in(loop, sides.batch)) {
    const Shape& along = by_rows ? sides.rows : sides.columns;
    const Shape& across = by_rows ? sides.columns : sides.rows;
    for (const std::uint32_t i : loads_for(loop, stored_terms(loop))) {
      const auto moves = [&](std::int64_t d) { return varies(loop, i, {2, d}); };
      (std::ranges::any_of(across, moves) ? of_each_line : of_every_line).push_back(i);
    }
    // A thread keeps what the lines share in its registers.
    const std::int64_t widest =
        loop.stores[0].view.item() <= 2 && of_every_line.size() <= 4 ? 8 : 4;
    if (!along.empty()) {
      const auto dim = static_cast<std::size_t>(along[0]);
      const std::int64_t each = own_lines() * length() / threads;
      axis = {width_for(loop.shape[dim] | length(), std::min(widest, each)), dim};
    }
    workers = runs() > threads ? threads : threads / runs() * runs();
    if (workers % runs() != 0)
      std::ranges::copy(std::exchange(of_every_line, {}), std::back_inserter(of_each_line));

    constexpr std::int64_t spare_registers = 16;
    const std::int64_t each = registers_for(loop, of_each_line, {axis});
    batch =
        std::min(rounds(), each == 0 ? 1 : std::clamp<std::int64_t>(spare_registers / each, 1, 4));
    load_registers = registers_for(loop, of_every_line, {axis}) + (batch * each);
  }

  /// The tiles that lie side by side.
  [[nodiscard]] std::int64_t across() const { return ceil_div(columns, tile_columns); }
  [[nodiscard]] std::int64_t lines() const { return by_rows ? tile_columns : tile_rows; }
  [[nodiscard]] std::int64_t own_lines() const { return ceil_div(lines(), cluster); }
  [[nodiscard]] std::int64_t length() const { return by_rows ? tile_rows : tile_columns; }
  [[nodiscard]] std::int64_t runs() const { return length() / axis.width; }
  [[nodiscard]] std::int64_t rounds() const { return ceil_div(own_lines() * runs(), workers); }
  /// The elements from one line to the next. With these, a warp writes to different banks.
  [[nodiscard]] std::int64_t pitch() const { return round_up(length(), 16) + (by_rows ? 4 : 8); }
  /// The elements of one part of the staging.
  [[nodiscard]] std::int64_t area() const { return own_lines() * cluster * pitch(); }

  Sides sides;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t tile_rows;
  std::int64_t tile_columns;
  std::int64_t cluster;
  bool by_rows;
  std::int64_t tiles;
  /// Of the runs that a thread stores.
  Axis axis;
  /// The threads that store.
  std::int64_t workers = 0;
  /// The loads that a thread makes once, such as those of a bias, and those for each of its runs.
  Terms of_every_line;
  Terms of_each_line;
  /// The rounds whose loads are under way at once, and the registers that all loads take.
  std::int64_t batch = 1;
  std::int64_t load_registers = 0;
};

/// `folds` are in the order in which the template numbers them. Its warps cover `computed_rows`.
inline void describe_epilogue(Emitter& emit, const TileLayout& tile, const Terms& folds,
                              std::int64_t computed_rows) {
  const Loop& loop = emit.loop;
  emit.type("Sum", device_type_name(loop.terms[folds[0]].dtype));
  emit.constants({{"rows", tile.rows},
                  {"columns", tile.columns},
                  {"tile_rows", tile.tile_rows},
                  {"tile_columns", tile.tile_columns},
                  {"tiles", tile.tiles},
                  {"cluster", tile.cluster},
                  {"folds", std::ssize(folds)},
                  {"lines", tile.lines()},
                  {"length", tile.length()},
                  {"pitch", tile.pitch()},
                  {"second_half", (round_up(tile.length(), 16) / 2) + 4},
                  {"width", tile.axis.width},
                  {"workers", tile.workers},
                  {"rounds", tile.rounds()},
                  {"batch", tile.batch}});
  emit.flags({{"by_rows", tile.by_rows}, {"has_spare_rows", computed_rows > tile.tile_rows}});
  emit.placement("place_row", tile.sides.rows);
  emit.placement("place_column", tile.sides.columns);
  emit.placement("place_batch", tile.sides.batch);
  for (std::size_t n = 0; n < folds.size(); ++n)
    emit.results[folds[n]] = c10::str("folds[", n, "]");
  // Smaller tensors are most likely in the cache.
  Terms far = tile.of_each_line;
  std::erase_if(far, [&](std::uint32_t i) {
    return loop.terms[i].kind != Term::Kind::load || loop.terms[i].is_indexed() ||
           range_of(loop.shape, loop.terms[i].view).size() < (std::size_t{8} << 20U);
  });
  emit.flags({{"prefetches", !far.empty()}});
  emit.prefetches(far, {tile.axis});
  const LoadSet every_line = emit.load_set("EveryLine", tile.of_every_line, {tile.axis});
  const LoadSet prepared = emit.prepared_set("Prepared", every_line, /*knows_folds=*/false);
  emit.stores({prepared, emit.load_set("Loads", tile.of_each_line, {tile.axis})});
}

/// The numbers of a loop's folds.
inline Terms fold_terms(const Loop& loop) {
  Terms folds;
  for (const Term* fold : folds_of(loop))
    folds.push_back(static_cast<std::uint32_t>(fold - loop.terms.data()));
  return folds;
}

}  // namespace reprise::detail
