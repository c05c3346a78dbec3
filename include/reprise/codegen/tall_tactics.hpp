#pragma once

// The tilings that are worth timing for templates/tall.hpp.

#include <algorithm>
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
  struct Shares {
    std::int64_t m, n, warps, resident;
  };
  for (const auto [m, n, warps, resident] : {Shares{1, 8, 16, 1},
                                             {1, 8, 8, 2},
                                             {1, 8, 12, 1},
                                             {2, 4, 16, 1},
                                             {2, 8, 8, 1},
                                             {1, 16, 8, 1},
                                             {1, 4, 16, 1},
                                             {1, 4, 8, 3},
                                             {1, 8, 8, 1},
                                             {1, 4, 8, 1}}) {
    const Tactic tactic{.threads = 32 * warps,
                        .rows = {512 * card.processors},
                        .resident = resident,
                        .tall = TallTiling{m, n, warps, resident * card.processors}};
    if (std::cmp_less_equal(plan_launch(loops, tactic).shared_bytes, card.shared_share(resident)))
      tactics.push_back(tactic);
  }
  return tactics;
}

}  // namespace reprise::detail
