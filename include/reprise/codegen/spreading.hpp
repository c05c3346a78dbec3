#pragma once

// A kernel that starts early gets its blocks placed while the kernel before it still runs. The card
// puts them wherever there is most room. So a processor that happens to be free takes two or more,
// and the whole kernel then waits for that one. Claiming more shared memory than a block needs
// prevents it.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "reprise/codegen/card.hpp"
#include "reprise/codegen/folds.hpp"
#include "reprise/codegen/launch.hpp"

namespace reprise::detail {

/// Raises the shared memory of heavy kernels until no processor can take more than its share of
/// their blocks. A product is left alone if it would then no longer fit beside a neighbour, since
/// that is what lets it fetch its weights early. `launches` are in the order in which they run.
inline void spread_blocks(std::vector<FusedLaunch>& launches, const Card& card) {
  const std::int64_t all = card.shared_bytes + Card::reserved_bytes;
  const auto share_of = [&](const FusedLaunch& launch) {
    return ceil_div(launch.blocks, card.processors);
  };
  const auto footprint = [&](const FusedLaunch& launch, std::size_t bytes) {
    return share_of(launch) * (static_cast<std::int64_t>(bytes) + Card::reserved_bytes);
  };
  std::vector<FusedLaunch*> heavy;
  for (FusedLaunch& launch : launches) {
    if (launch.is_heavy) heavy.push_back(&launch);
  }
  for (std::size_t i = 0; i < heavy.size(); ++i) {
    FusedLaunch& own = *heavy[i];
    const std::size_t raised =
        std::max(own.shared_bytes, static_cast<std::size_t>(all / (share_of(own) + 1)));
    const auto would_part_from = [&](std::size_t other) {
      if (other >= heavy.size()) return false;
      const std::int64_t left = all - footprint(*heavy[other], heavy[other]->shared_bytes);
      return footprint(own, own.shared_bytes) <= left && footprint(own, raised) > left;
    };
    if (own.has_no_weights || !(would_part_from(i - 1) || would_part_from(i + 1)))
      own.shared_bytes = raised;
  }
}

}  // namespace reprise::detail
