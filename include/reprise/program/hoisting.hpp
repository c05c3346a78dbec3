#pragma once

// Which operations of a program can run ahead of it, for `freeze`.

#include <algorithm>
#include <utility>
#include <vector>

#include "reprise/program/program.hpp"
#include "reprise/torch/sharing.hpp"

namespace reprise::detail {

/// Marks the operations that read only `constants` and each other's results, and write only memory
/// that is kept for them: `reserved`, but for what the user can reach, which is `exposed`. Gives
/// all that is constant then.
inline RangeSet hoist(Program& program, const RangeSet& constants, const RangeSet& reserved,
                      const std::vector<Range>& exposed) {
  const auto is_reserved = [&](Range range) { return reserved.contains(range); };
  const auto is_known = [&](Range range) {
    return constants.contains(range) || is_reserved(range);
  };
  for (Operation& operation : program) {
    operation.ahead = operation.pure && !operation.stays && !operation.task.barrier &&
                      std::ranges::all_of(operation.task.writes, is_reserved) &&
                      std::ranges::all_of(operation.task.reads, is_known);
  }
  for (bool changed = true; std::exchange(changed, false);) {
    std::vector<Range> ranges = exposed;
    for (const Operation& operation : program) {
      if (!operation.ahead) std::ranges::copy(operation.task.writes, std::back_inserter(ranges));
    }
    const RangeSet changing{std::move(ranges)};
    std::vector<Range> seen;  // An operation that stays has read these as they are now.
    const auto changes = [&](Range range) { return changing.overlaps(range); };
    const auto too_late = [&](Range range) {
      return changes(range) ||
             std::ranges::any_of(seen, [&](Range r) { return r.overlaps(range); });
    };
    for (Operation& operation : program) {
      if (operation.ahead && (std::ranges::any_of(operation.task.reads, changes) ||
                              std::ranges::any_of(operation.task.writes, too_late))) {
        operation.ahead = false;
        changed = true;
      }
      if (operation.ahead) continue;
      std::ranges::copy_if(operation.task.reads, std::back_inserter(seen),
                           [&](Range range) { return reserved.overlaps(range); });
    }
  }
  std::vector<Range> results;
  for (const Operation& operation : program) {
    if (operation.ahead) std::ranges::copy(operation.task.writes, std::back_inserter(results));
  }
  return constants.with(std::move(results));
}

}  // namespace reprise::detail
