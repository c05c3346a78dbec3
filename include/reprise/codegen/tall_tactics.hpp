#pragma once

// The tilings that are worth timing for templates/tall.hpp.

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "reprise/codegen/card.hpp"
#include "reprise/codegen/kernel.hpp"

namespace reprise::detail {

/// This is empty unless all products among the `loops` are tall, and the card can multiply them.
inline std::vector<Tactic> tall_tactics(const std::vector<Loop>& loops, const Card& card) {
  if (!std::ranges::all_of(
          loops, [&](const Loop& loop) { return !needs_tiles(loop) || suits_tall(loop, card); }))
    return {};
  std::vector<Tactic> tactics;
  // On an H200, small tiles on many warps are the fastest. The last needs the least shared memory.
  for (const auto& [n, warps, resident] :
       {std::array<std::int64_t, 3>{4, 16, 1}, {8, 8, 2}, {4, 8, 3}, {4, 8, 1}}) {
    const Tactic tactic{.threads = 32 * warps,
                        .rows = {512 * card.processors},
                        .resident = resident,
                        .tall = TallTiling{n, warps, resident * card.processors}};
    if (std::cmp_less_equal(plan_launch(loops, tactic).shared_bytes, card.shared_share(resident)))
      tactics.push_back(tactic);
  }
  return tactics;
}

}  // namespace reprise::detail
