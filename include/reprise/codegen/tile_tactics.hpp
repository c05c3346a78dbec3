#pragma once

// The tilings that are worth timing for templates/tiles.hpp.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/codegen/card.hpp"
#include "reprise/codegen/ranking.hpp"

namespace reprise::detail {

/// Whether the loop is so small that loading straight into registers may beat a pipeline.
inline bool suits_small_tiles(const Loop& loop) { return multiplications_of(loop) < 4e8; }

/// About how many cycles the `products` take with `tiling`, beyond those that any takes. None if
/// the card cannot run that. The weights were fitted to times on an H100; they only choose what is
/// timed.
inline std::optional<double> cycles_of(const std::vector<std::pair<const Loop*, Matrix>>& products,
                                       const Tiling& tiling, const Card& card) {
  const std::int64_t tile = tiling.rows() * tiling.columns();
  // Where a card has more shared memory, a second block gets the rest.
  const std::int64_t most_shared = std::min<std::int64_t>(card.shared_bytes, 96 << 10);
  if (tiling.cluster > 1 && !card.clusters) return std::nullopt;
  std::int64_t blocks = 0;
  std::int64_t registers = 0;
  std::int64_t waits = 0;
  double busy = 0;
  double longest = 0;
  double traffic = 0;
  for (const auto& [loop, matrix] : products) {
    const std::int64_t rows = count_of(loop->shape, matrix.rows);
    const std::int64_t columns = count_of(loop->shape, matrix.columns);
    const std::int64_t count = ceil_div(rows, tiling.rows()) * ceil_div(columns, tiling.columns()) *
                               count_of(loop->shape, matrix.batch()) * tiling.cluster;
    double block = 0;
    std::int64_t own_waits = 0;
    std::int64_t kept = 0;
    for (const Term* dot : folds_of(*loop)) {
      const WarpWork work{*loop, *dot, tiling};
      if (!card.has_tensor_cores(work.item, work.wide)) return std::nullopt;
      const auto load = [&](std::size_t side) {
        const std::int64_t step =
            chunk_step(loop->terms[dot->operands[side]].view, *dot, work.chunk);
        return real(work.item * work.chunk) / 8 * (step == 0 ? 1 : work.item == 2 ? 4 : 2.5);
      };
      const double step = (real(2 * tiling.m) * load(0)) + (real(tiling.n) * load(1)) +
                          (real(tiling.m * tiling.n) * (work.wide ? 10.7 : 2.7));
      block += (real(tiling.warps() * work.steps) * step) + (real(tile * tiling.layers) / 20);
      traffic +=
          real(count * (std::min(rows, tiling.rows()) + std::min(columns, tiling.columns())) *
               work.steps * tiling.layers * 4 * work.chunk * work.item);
      own_waits += ceil_div(work.steps, work.ahead);
      registers =
          std::max(registers, kept + work.sum_registers + (work.ahead * work.step_registers) + 32);
      kept += work.sum_registers;
    }
    if (shared_bytes_of(*loop, layout_of(*loop, matrix, tiling), tiling) > most_shared ||
        registers > std::min<std::int64_t>(240, 2048 / tiling.warps()))
      return std::nullopt;
    blocks += count;
    busy += real(count) * block;
    longest = std::max(longest, block);
    waits = std::max(waits, own_waits);
  }
  const std::int64_t each = ceil_div(blocks, card.processors);
  const std::int64_t waves = ceil_div(each, 2048 / tiling.warps() / registers);
  const double wave = real(50 * waits) +
                      (1.4 * real(tile / tiling.cluster) / real(tiling.warps())) +
                      (tiling.cluster > 1 ? real(80 * tiling.cluster) : 0);
  return std::max(longest, real(each) * busy / real(blocks)) + (real(waves) * wave) +
         (traffic / real(200 * card.processors)) + (tiling.cluster > 1 ? 770 : 0);
}

inline std::vector<Tactic> tile_tactics(const std::vector<Loop>& loops, const Card& card,
                                        std::size_t most) {
  using Pair = std::pair<std::int64_t, std::int64_t>;
  std::vector<std::pair<const Loop*, Matrix>> products;
  for (const Loop& loop : loops) {
    if (const auto matrix = as_matrix(loop)) products.emplace_back(&loop, *matrix);
  }
  Ranking ranking;
  for (const auto& [m, n] : {Pair{1, 1}, {1, 2}, {1, 4}, {2, 1}, {2, 2}, {2, 4}, {4, 2}, {4, 4}}) {
    for (const auto& [down, across] : {Pair{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {4, 2}}) {
      for (const std::int64_t warps : {4, 8, 16}) {
        for (std::int64_t cluster = 1; cluster <= 8 && warps >= down * across; cluster *= 2) {
          const Tiling tiling{m, n, down, across, warps / down / across, cluster};
          if (const auto cycles = cycles_of(products, tiling, card)) {
            ranking.add(*cycles, {tiling.rows() * tiling.columns(), cluster, warps},
                        {32 * warps, {512 * card.processors}, tiling});
          }
        }
      }
    }
  }
  return std::move(ranking).best(most);
}

}  // namespace reprise::detail
