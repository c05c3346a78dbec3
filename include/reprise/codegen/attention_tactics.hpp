#pragma once

// The tilings that are worth timing for templates/attention.hpp.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/codegen/card.hpp"
#include "reprise/codegen/ranking.hpp"

namespace reprise::detail {

/// About how many registers a thread takes.
inline std::int64_t registers_of(const AttentionOperands& operands, const AttentionLayout& layout,
                                 const AttentionTiling& tiling) {
  const std::int64_t sums = (layout.tile.tile_columns + tiling.warp_keys) / 2 * (operands.item / 2);
  const bool has_bias = operands.loop->terms[operands.fold->operands[4]].kind == Term::Kind::load;
  return sums + (tiling.is_pipelined ? 0 : (layout.key_bytes / 8) + 8) +
         (has_bias ? tiling.warp_keys / 4 : 0) + 32;
}

/// Whether the tiling gives the right result, and has no warps or slots to spare.
inline bool suits(const AttentionOperands& operands, const AttentionLayout& layout,
                  const AttentionTiling& tiling) {
  const std::int64_t unit = tiling.is_pipelined ? 64 : 16;
  const std::int64_t parts = tiling.layers * tiling.cluster;
  // A warp reads all or none of its keys, so those must not straddle a block of a causal mask.
  const auto block = static_cast<std::int64_t>(operands.is_causal() ? operands.fold->bits : 0);
  return block % tiling.warp_keys == 0 && block % unit == 0 &&
         tiling.rows() - unit < layout.tile.rows && layout.ahead == tiling.ahead &&
         (parts == 1 || parts * tiling.warp_keys < 2 * operands.keys());
}

/// About how many cycles the attention takes with `tiling`, if `resident` blocks fit into a
/// processor. The weights for 16 bits were fitted to the times of 300 kernels on an H200.
inline double cycles_of(const AttentionOperands& operands, const AttentionLayout& layout,
                        const AttentionTiling& tiling, std::int64_t resident, const Card& card) {
  const std::int64_t blocks = layout.tile.tiles * tiling.cluster;
  const std::int64_t each = ceil_div(blocks, card.processors);
  const std::int64_t together = std::min(each, resident);
  const double bytes = real(layout.key_bytes + layout.value_bytes);
  const double each_key =
      tiling.is_pipelined ? 3.6 + (bytes / 300) : 4.9 + (bytes / (operands.item == 4 ? 24 : 58));
  // The warps in one quarter of a processor take turns.
  const double warps = real(ceil_div(together * tiling.warps(), 4));
  const double copies = real(together * tiling.step_keys()) * bytes / 136;
  const double turn = std::max({((real(tiling.warp_keys) * each_key) + 146) * (warps + 1.9), copies,
                                layout.turns > layout.ahead + 1 ? 1000 / real(layout.ahead) : 0});
  const double ending = (real(together * tiling.layers * layout.tile.area()) / 7) +
                        real(16 * tiling.layers * tiling.cluster) + (tiling.cluster > 1 ? 1900 : 0);
  const double block = (real(layout.turns) * turn) + copies + ending + 2270;
  return block * real(each) / real(together) * crowding(blocks, tiling.cluster, resident, card);
}

/// All the tilings for one of the two kernels.
inline std::vector<AttentionTiling> attention_tilings(bool is_pipelined, const Card& card) {
  using Sizes = std::vector<std::int64_t>;
  std::vector<AttentionTiling> all;
  for (const std::int64_t down : is_pipelined ? Sizes{4, 8, 12, 16} : Sizes{1, 2, 4, 6, 8}) {
    for (std::int64_t layers = 1; layers <= 8 && down * layers <= 16; layers *= 2) {
      for (const std::int64_t keys :
           is_pipelined ? Sizes{128, 112, 96, 80, 64} : Sizes{64, 32, 16}) {
        for (std::int64_t cluster = 1; cluster <= (card.clusters ? 8 : 1); cluster *= 2) {
          for (const std::int64_t ahead : {2, 1, 4})
            all.push_back({down, layers, keys, cluster, ahead, is_pipelined});
        }
      }
    }
  }
  return all;
}

inline std::vector<Tactic> attention_tactics(const std::vector<Loop>& loops, const Card& card,
                                             std::size_t most) {
  Ranking ranking;
  for (const bool is_pipelined : {false, true}) {
    std::vector<AttentionOperands> attentions;
    for (const Loop& loop : loops) {
      if (const auto matrix = as_attention(loop))
        attentions.emplace_back(loop, *matrix, is_pipelined);
    }
    const auto can_run = [&](const AttentionOperands& each) {
      return is_pipelined ? card.has_pipelines() && each.maps({})
                          : card.has_tensor_cores(each.item, /*in_full=*/true);
    };
    if (!std::ranges::all_of(attentions, can_run)) continue;
    for (const AttentionTiling& tiling : attention_tilings(is_pipelined, card)) {
      double cycles = 0;
      std::int64_t resident = 4;
      for (const AttentionOperands& each : attentions) {
        const AttentionLayout layout{each, tiling};
        const std::int64_t room = card.resident_blocks(
            tiling.threads() / 32, registers_of(each, layout, tiling), layout.shared_bytes);
        resident = suits(each, layout, tiling) ? std::min(resident, room) : 0;
        if (resident == 0) break;
        cycles += cycles_of(each, layout, tiling, resident, card);
      }
      if (resident == 0) continue;
      ranking.add(cycles, {is_pipelined ? 1 : 0, tiling.down, tiling.layers, tiling.cluster},
                  {.threads = tiling.threads(),
                   .rows = {512 * card.processors},
                   .attention = tiling,
                   .resident = is_pipelined ? resident : 1});
    }
  }
  return std::move(ranking).best(most);
}

}  // namespace reprise::detail
