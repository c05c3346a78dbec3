#pragma once

// Which of the ways to run loops with folds are worth timing.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/codegen/attention_tactics.hpp"
#include "reprise/codegen/card.hpp"
#include "reprise/codegen/kernel.hpp"
#include "reprise/codegen/pipeline_tactics.hpp"
#include "reprise/codegen/tall_tactics.hpp"
#include "reprise/codegen/tile_tactics.hpp"

namespace reprise::detail {

/// For long folds whose rows are neighbours in memory, as in a batch norm with its channels last.
/// This is empty for other loops. On an H200 the fastest tactics have a block for about every
/// other processor, eight rounds for each thread, and whole sectors of memory for each block.
inline std::vector<Tactic> column_tactics(const Loop& given, const Card& card, std::size_t most) {
  const RowTactic plain{512 * card.processors};
  const Loop loop = oriented(given);
  if (!loop.has(Term::Kind::fold) || has_dots(loop) || has_fold(loop, Fold::listed_sum) ||
      length_of(*folds_of(loop)[0]) < 128 || Teams{loop, 256, plain}.runs_along_folds)
    return {};
  Ranking ranking;
  for (const std::int64_t threads : {256, 128, 512}) {
    for (const std::int64_t teams : {8, 4, 2, 1}) {
      for (std::int64_t cluster = 1; cluster <= (card.clusters ? 8 : 1); cluster *= 2) {
        const Tactic tactic{threads, {plain.fill, 1, cluster, teams}};
        const Teams shares{loop, threads, tactic.rows};
        if (shares.in_block() != teams || shares.cluster != cluster) continue;
        const double rounds = real(length_of(*folds_of(loop)[0])) / real(shares.size());
        // Further blocks cost nothing without clusters, and gain nothing once the rounds are few.
        const double blocks = std::log2(real(shares.blocks()) / (0.6 * real(card.processors)));
        const double too_many = cluster > 1 ? blocks : 0;
        const double too_few = std::min(-blocks, std::log2(rounds / 2));
        ranking.add(std::max({0.0, too_many, too_few}) + (std::abs(std::log2(rounds / 8)) / 2) +
                        (1 / real(teams)) + (0.45 * std::log2(real(cluster))) +
                        (threads == 512 ? 0.5 : 0),
                    {threads, teams, cluster}, tactic);
      }
    }
  }
  return std::move(ranking).best(most);
}

/// For loops that are all run as rows.
inline std::vector<Tactic> row_tactics(const std::vector<Loop>& loops, const Card& card,
                                       std::size_t most) {
  const std::int64_t full = 512 * card.processors;
  std::int64_t threads = 1;
  std::int64_t longest = 1;
  std::int64_t longest_of_all = 1;
  bool has_few_rows = false;
  bool has_many_dots = false;
  const Term* group_norm = nullptr;
  for (const Loop& loop : loops) {
    const std::int64_t rows = count_of(loop.shape, outer_dimensions(loop));
    for (const Term* fold : folds_of(loop)) {
      threads = std::max<std::int64_t>(threads, fold->order);
      if (fold->fold == Fold::group_moments && fold->order > 32) group_norm = fold;
      const std::int64_t length = length_of(*fold);
      longest_of_all = std::max(longest_of_all, length);
      if (rows < 8 * card.processors && fold_cost(loop) > 4e5) {
        has_few_rows = true;
        longest = std::max(longest, length);
      }
      has_many_dots |= fold->is_dot() && rows * length > 16 * full;
    }
  }
  if (group_norm != nullptr && card.clusters) {
    std::vector<Tactic> tactics{
        {512, {full}}, {256, {full, 1, 8}}, {512, {full, 1, 8}}, {256, {full, 1, 2}}};
    if (count_of(group_norm->view.extents) >= 4096) std::swap(tactics[0], tactics[1]);
    return tactics;
  }
  if (threads > 1) return {{std::max<std::int64_t>(threads, 128), {full}}};

  if (has_many_dots) {
    return {{128, {4 * full, 4}},  {128, {full / 4, 4}}, {256, {4 * full}},
            {128, {64 * full, 2}}, {256, {full / 4, 2}}, {256, {full}}};
  }

  std::vector<Tactic> tactics{{256, {full}}, {128, {full / 4}}, {256, {4 * full}}};
  if (has_dots(loops)) tactics.push_back({256, {full / 4, 2}});
  if (has_few_rows) tactics.push_back({1024, {full}});
  if (has_few_rows && longest >= 4096 && card.clusters) {
    tactics.insert(tactics.begin(), {256, {full, 1, 8}});
    tactics.push_back({512, {full, 1, 4}});
  }
  if (!has_few_rows && longest_of_all >= 4096) tactics.insert(tactics.begin(), {256, {16 * full}});
  const Loop& largest = *std::ranges::max_element(
      loops, {}, [](const Loop& loop) { return loop.has(Term::Kind::fold) ? fold_cost(loop) : 0; });
  std::vector<Tactic> for_columns = column_tactics(largest, card, most);
  if (for_columns.empty()) return tactics;
  for_columns.push_back(tactics[0]);
  return for_columns;
}

/// Best first, as far as an estimate can tell. Empty if the card has no way to run the loops. The
/// kinds of kernel with many possible tiles give `most` of those.
inline std::vector<Tactic> tactics_for(const std::vector<Loop>& loops, const Card& card,
                                       std::size_t most = 4) {
  std::vector<Tactic> tactics;
  const auto add = [&](const std::vector<Tactic>& more) {
    tactics.insert(tactics.end(), more.begin(), more.end());
  };
  const auto any_fold = [&](auto holds) {
    return std::ranges::any_of(
        loops, [&](const Loop& loop) { return std::ranges::any_of(folds_of(loop), holds); });
  };
  const auto is_ordered_dot = [](const Term* fold) { return fold->is_dot() && fold->order != 0; };
  const auto has_several_rows = [](const Loop& loop) {
    const std::optional<Matrix> matrix = as_matrix(loop);
    return matrix && matrix->narrower_side(loop.shape) > 1;
  };

  if (has_fold(loops[0], Fold::sorting)) return {{sorting_threads}};
  if (std::ranges::any_of(loops, has_attention)) {
    add(attention_tactics(loops, card, most));
  } else if (any_fold([](const Term* fold) { return fold->needs_pipeline(); })) {
    add(pipeline_tactics(loops, card, most));
  } else if (std::ranges::any_of(loops, needs_tiles)) {
    const bool is_small = std::ranges::all_of(loops, suits_small_tiles);
    add(pipeline_tactics(loops, card, is_small ? most - 1 : most));
    if (tactics.empty()) add(tall_tactics(loops, card));
    if (tactics.empty() || is_small)
      add(tile_tactics(loops, card, tactics.empty() ? most : most / 2));
  } else {
    add(row_tactics(loops, card, most));
    if (std::ranges::any_of(loops, has_several_rows) && !any_fold(is_ordered_dot)) {
      add(pipeline_tactics(loops, card, most / 2));
      add(tile_tactics(loops, card, most / 2));
    }
  }
  // A sum in libtorch's order needs whole teams of its own size.
  std::erase_if(tactics, [&](const Tactic& tactic) {
    return any_fold([&](const Term* fold) {
      if (fold->order <= 1 || fold->is_dot()) return false;
      const std::int64_t blocks = blocks_in_team(*fold, tactic.rows.cluster);
      return tactic.threads % (fold->order / blocks) != 0;
    });
  });
  return tactics;
}

}  // namespace reprise::detail
