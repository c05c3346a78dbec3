#pragma once

// The passes that lead from a captured program to a schedule, in their order.

#include <algorithm>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "reprise/program/batch_norm_stages.hpp"
#include "reprise/program/index_lists.hpp"
#include "reprise/program/operand_copies.hpp"
#include "reprise/program/passes.hpp"
#include "reprise/program/placement.hpp"
#include "reprise/program/recomputing.hpp"
#include "reprise/program/renaming.hpp"
#include "reprise/program/restating.hpp"
#include "reprise/program/sharing_results.hpp"

namespace reprise::detail {

struct PlanningRules {
  Restating restating;
  /// The graph has kernels that no operation stands for, which could write any tensor.
  bool has_raw_launches = false;
  Legality legal = is_legal;
  /// As for `SpareMemory`.
  std::size_t spare_capacity = 0;
};

struct Planned {
  Program program;
  Renaming renaming{};
  /// Its addresses are those of the program, so some of them are not real yet.
  Schedule schedule{};
};

/// `means` has an entry for each operation. There is room for the storages of the schedule, and if
/// possible for those of its gathered form, which live longer.
inline Planned planned(const Program& captured, const std::vector<Means>& means,
                       const PlanningRules& rules) {
  constexpr int most_tries = 4;
  Program with_folds = captured;
  SpareMemory spare{rules.spare_capacity};
  add_index_lists(with_folds, means, rules.restating, spare);
  with_folds = restated(std::move(with_folds), means, rules.restating);
  add_batch_norm_stages(with_folds, means, spare);
  add_operand_copies(with_folds, means, rules.restating.is_exact, spare);
  find_last_uses(with_folds);
  std::set<const void*> homeless;
  std::optional<Planned> without_gathering;
  for (int tries = 1;; ++tries) {
    if (tries == most_tries && without_gathering) return *std::move(without_gathering);
    Planned plan{with_folds};
    if (tries < most_tries) plan.renaming = rename(plan.program, means, homeless);
    share_results(plan.program, plan.renaming);
    recompute_cheap_results(plan.program, plan.renaming);
    if (!rules.has_raw_launches) find_constants(plan.program);
    if (!plan.renaming.empty()) share_index_checks(plan.program);
    plan.schedule = fuse(plan.program, rules.legal);
    const auto has_room = [&](const std::optional<Schedule>& schedule) {
      return !schedule || placed(plan.program, *schedule, plan.renaming, homeless);
    };
    if (plan.renaming.empty()) return plan;
    if (!has_room(plan.schedule)) continue;
    if (has_room(gather(plan.program, plan.schedule))) return plan;
    if (!without_gathering) without_gathering = std::move(plan);
  }
}

}  // namespace reprise::detail
