#pragma once

// Which of the ways to run loops with folds are worth timing.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/codegen/card.hpp"
#include "reprise/codegen/fold_source.hpp"

namespace reprise::detail {

/// About how many cycles the `products` take with `tiling`, beyond those that any takes. None if
/// the card cannot run that. The weights were fitted to times on an H100; they only choose what is
/// timed.
inline std::optional<double> cycles_of(const std::vector<std::pair<const Loop*, Matrix>>& products,
                                       const Tiling& tiling, const Card& card) {
  const auto real = [](std::int64_t n) { return static_cast<double>(n); };
  const std::int64_t tile = tiling.rows() * tiling.columns();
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
    std::int64_t shared = 0;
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
      block += (real(tiling.warps() * work.steps) * step) + (real(tile * tiling.deep) / 20);
      traffic +=
          real(count * (std::min(rows, tiling.rows()) + std::min(columns, tiling.columns())) *
               work.steps * tiling.deep * 4 * work.chunk * work.item);
      own_waits += ceil_div(work.steps, work.depth);
      registers =
          std::max(registers, kept + work.sum_registers + (work.depth * work.step_registers) + 32);
      kept += work.sum_registers;
      shared += (tiling.rows() + 4) * (tiling.columns() + 8) * (tiling.deep + 1) *
                std::max<std::int64_t>(4, work.item);
    }
    if (shared > card.shared_budget() ||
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

/// The likeliest few, best first. No two agree in tile, warps and cluster.
inline std::vector<Tiling> tilings_for(const std::vector<std::pair<const Loop*, Matrix>>& products,
                                       const Card& card, std::size_t most) {
  using Pair = std::pair<std::int64_t, std::int64_t>;
  std::vector<std::pair<double, Tiling>> ranked;
  for (const auto& [m, n] : {Pair{1, 1}, {1, 2}, {1, 4}, {2, 1}, {2, 2}, {2, 4}, {4, 2}, {4, 4}}) {
    for (const auto& [down, across] : {Pair{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {4, 2}}) {
      for (const std::int64_t warps : {4, 8, 16}) {
        for (std::int64_t cluster = 1; cluster <= 8 && warps >= down * across; cluster *= 2) {
          const Tiling tiling{m, n, down, across, warps / down / across, cluster};
          if (const auto cycles = cycles_of(products, tiling, card))
            ranked.emplace_back(*cycles, tiling);
        }
      }
    }
  }
  std::ranges::stable_sort(ranked, {}, &std::pair<double, Tiling>::first);
  std::vector<Tiling> chosen;
  for (const auto& entry : ranked) {
    const Tiling& next = entry.second;
    const auto alike = [&](const Tiling& other) {
      return other.rows() * other.columns() == next.rows() * next.columns() &&
             other.cluster == next.cluster && other.warps() == next.warps();
    };
    if (chosen.size() < most && std::ranges::none_of(chosen, alike)) chosen.push_back(next);
  }
  return chosen;
}

/// Best first, as far as an estimate can tell. Empty if the card has no way to run the loops.
inline std::vector<Tactic> tactics_for(const std::vector<Loop>& loops, const Card& card) {
  std::vector<std::pair<const Loop*, Matrix>> products;
  for (const Loop& loop : loops) {
    if (const auto matrix = as_matrix(loop)) products.emplace_back(&loop, *matrix);
  }
  const std::int64_t full = 512 * card.processors;
  std::vector<Tactic> tactics;
  const auto add_tiled = [&](std::size_t most) {
    for (const Tiling& tiling : tilings_for(products, card, most))
      tactics.push_back({32 * tiling.warps(), full, tiling});
  };
  if (const auto found = std::ranges::find_if(loops, has_attention); found != loops.end()) {
    const std::int64_t item = found->terms[folds_of(*found)[0]->operands[0]].view.item();
    if (card.has_tensor_cores(item, /*in_full=*/true))
      tactics = {{512, full}, {256, full}, {128, full}};
    return tactics;
  }
  if (std::ranges::any_of(loops, needs_tiles)) {
    add_tiled(4);
    return tactics;
  }
  tactics = {{256, full}, {128, full / 4}, {256, 4 * full}};
  const auto few_folds = [&](const Loop& loop) {
    return loop.has(Term::Kind::fold) &&
           count_of(loop.shape, outer_dimensions(loop)) < 8 * card.processors &&
           fold_cost(loop) > 4e5;
  };
  if (std::ranges::any_of(loops, few_folds)) tactics.push_back({1024, full});
  const auto several_rows = [](const auto& product) {
    return product.second.narrower_side(product.first->shape) > 1;
  };
  if (std::ranges::any_of(products, several_rows)) add_tiled(2);
  return tactics;
}

}  // namespace reprise::detail
