#pragma once

// From a program to a schedule: which operations become one kernel, and in which order all run.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/codegen/fold_source.hpp"
#include "reprise/program/library_form.hpp"
#include "reprise/program/program.hpp"
#include "reprise/program/region.hpp"

namespace reprise::detail {

/// One generated kernel, or one operation that keeps its captured nodes.
struct Group {
  /// Independent of each other. An opaque operation has one without loops.
  std::vector<Region> regions;
  bool generated = false;
  /// How its kernel runs folds.
  Tactic tactic{};
  /// How a library does its work, if one does.
  Algorithm algorithm{};

  [[nodiscard]] bool folds() const {
    return std::ranges::any_of(regions, [](const Region& part) { return has_folds(part.loops); });
  }

  /// Set if a library's call stands for it, and not a kernel of ours.
  [[nodiscard]] std::optional<LibraryForm> library(const Program& program) const {
    const std::vector<Time>& first = regions[0].operations;
    return generated && program[first[0]].library ? library_form(program, first) : std::nullopt;
  }
  /// Equal for groups that one kernel, or one algorithm of a library's, can serve.
  [[nodiscard]] std::uint64_t digest(const Program& program) const {
    const std::optional<LibraryForm> form = library(program);
    std::uint64_t sum = mix(digest_of(loops()), form ? form->call->digest() : 0);
    for (const Time member : operations()) sum = mix(sum, digest_of(program[member].name));
    return sum;
  }

  [[nodiscard]] FusedLaunch launch() const { return plan_launch(loops(), tactic); }
  [[nodiscard]] Time last() const { return regions.back().operations.back(); }

  [[nodiscard]] std::vector<Time> operations() const {
    std::vector<Time> all;
    for (const Region& part : regions) {
      all.insert(all.end(), part.operations.begin(), part.operations.end());
    }
    return all;
  }

  [[nodiscard]] std::vector<std::string> names(const Program& program) const {
    std::vector<std::string> all;
    for (const Time member : operations()) all.emplace_back(program[member].name);
    return all;
  }

  [[nodiscard]] std::vector<Loop> loops() const {
    std::vector<Loop> all;
    for (const Region& part : regions) all.insert(all.end(), part.loops.begin(), part.loops.end());
    return all;
  }

  /// The memory that it touches, without nodes.
  [[nodiscard]] Task task(const Program& program) const {
    if (generated) {
      const Region whole{{}, loops()};
      return {{}, whole.reads(), whole.writes()};
    }
    const Operation& operation = program[last()];
    Task own{{}, operation.task.reads, operation.task.writes, operation.task.barrier};
    own.writes.insert(own.writes.end(), operation.scratch.begin(), operation.scratch.end());
    return own;
  }
};

/// Dead operations are in no group, and no group crosses a fence.
using Schedule = std::vector<Group>;

/// Decides whether loops may share a kernel. Only tests have a reason to give another.
using Legality = bool (*)(const std::vector<Loop>&);

/// Puts operators with statements off for as long as nothing else needs their memory, so that later
/// ones can join them. The regions that wait are independent of each other.
class Fuser {
 public:
  Fuser(const Program& program, Legality legal) : program_(&program), legal_(legal) {}

  Schedule run() && {
    for (Time now = 0; now < program_->size(); ++now) {
      const Operation& operation = (*program_)[now];
      if (!operation.dead) place(operation, now);
      const std::size_t most = operation.fence || now + 1 == program_->size() ? 0 : most_waiting;
      while (waiting_.size() > most) {
        emit(std::move(waiting_.front().region));
        waiting_.erase(waiting_.begin());
      }
    }
    return in_order(std::move(schedule_));
  }

  /// Each group runs where its last operation did.
  static Schedule in_order(Schedule schedule) {
    std::sort(schedule.begin(), schedule.end(),
              [](const Group& a, const Group& b) { return a.last() < b.last(); });
    return schedule;
  }

 private:
  static constexpr std::size_t most_waiting = 64;
  static constexpr std::size_t most_operations = 256;

  struct Waiting {
    Region region;
    std::vector<Range> reads;
    std::vector<Range> writes;
  };

  static bool meet(const std::vector<Range>& some, const std::vector<Range>& others) {
    return std::any_of(some.begin(), some.end(), [&](Range range) {
      return std::any_of(others.begin(), others.end(), [&](Range r) { return r.overlaps(range); });
    });
  }

  void place(const Operation& operation, Time now) {
    const Task task = Group{{{{now}}}}.task(*program_);
    std::vector<Region> needed;
    for (Waiting& other : std::exchange(waiting_, {})) {
      if (task.barrier || meet(task.reads, other.writes) || meet(task.writes, other.writes) ||
          meet(task.writes, other.reads)) {
        needed.push_back(std::move(other.region));
      } else {
        waiting_.push_back(std::move(other));
      }
    }
    std::optional<Region> grown;
    if (!operation.statements.empty()) grown = grow(needed, operation, now);
    // One of them may be all that stands in the way.
    for (std::size_t i = 0; !grown && !operation.statements.empty() && i < needed.size(); ++i) {
      if (needed.size() > 4) break;
      std::vector<Region> others = needed;
      others.erase(others.begin() + static_cast<std::ptrdiff_t>(i));
      grown = grow(others, operation, now);
      if (grown) emit(std::move(needed[i]));
    }
    if (!grown) {
      for (Region& region : needed) emit(std::move(region));
      if (!operation.statements.empty()) grown = grow({}, operation, now);
    }
    if (grown) {
      waiting_.push_back({{}, grown->reads(), grown->writes()});
      waiting_.back().region = *std::move(grown);
    } else {
      emit({{now}});
    }
  }

  [[nodiscard]] std::optional<Region> grow(const std::vector<Region>& earlier,
                                           const Operation& operation, Time now) const {
    Region region;
    for (const Region& part : earlier) region.join(part);
    const double apart = cost_of(region.loops) + cost_of(operation.statements) +
                         (launch_cost * static_cast<double>(earlier.size()));
    if (region.operations.size() >= most_operations || !region.add(operation.statements, now) ||
        region.loops.empty() || !fits_kernel(region.loops) ||
        (!earlier.empty() && cost_of(region.loops) > apart) || !legal_(region.loops)) {
      return std::nullopt;
    }
    const auto for_library = [&](Time member) { return (*program_)[member].library; };
    if (std::ranges::any_of(region.operations, for_library) &&
        (!for_library(region.operations[0]) || !library_form(*program_, region.operations) ||
         region.writes().size() > 1)) {
      return std::nullopt;
    }
    return region;
  }

  void emit(Region region) {
    std::size_t nodes = 0;
    bool restated = false;
    for (const Time member : region.operations) {
      nodes += (*program_)[member].task.nodes.size();
      restated |= (*program_)[member].restated;
    }
    // libtorch moves whole packs only if all operands are dense. An `Elementwise` has such a kernel
    // already.
    const bool slow = (*program_)[region.operations.back()].name.starts_with("aten::") &&
                      !std::all_of(region.loops.begin(), region.loops.end(), is_dense);
    const bool pays = !region.loops.empty() && (nodes > 1 || slow || restated);
    schedule_.push_back({{std::move(region)}, pays});
  }

  const Program* program_;
  Legality legal_;
  std::vector<Waiting> waiting_;
  Schedule schedule_;
};

/// Joins operators with those whose results they read. `program` has been through `find_last_uses`.
inline Schedule fuse(const Program& program, Legality legal = is_legal) {
  return Fuser{program, legal}.run();
}

/// A schedule from `fuse`, in which the groups that are `rejected` have their captured nodes back.
inline Schedule without(Schedule schedule,
                        c10::function_ref<bool(std::size_t, const Group&)> rejected) {
  Schedule kept;
  for (std::size_t i = 0; i < schedule.size(); ++i) {
    Group& group = schedule[i];
    if (!group.generated || !rejected(i, group)) {
      kept.push_back(std::move(group));
      continue;
    }
    for (const Time member : group.operations()) kept.push_back({{{{member}}}});
  }
  return Fuser::in_order(std::move(kept));
}

/// For each operation, how many fences come before it.
inline std::vector<std::size_t> stretches_of(const Program& program) {
  std::vector<std::size_t> stretches;
  std::size_t fences = 0;
  for (const Operation& operation : program) {
    stretches.push_back(fences);
    fences += operation.fence ? 1 : 0;
  }
  return stretches;
}

/// Orders the groups by the length of the longest chain of conflicts before each, and gives the
/// small ones of equal depth one kernel. None if there are no such groups.
inline std::optional<Schedule> gather(const Program& program, const Schedule& schedule) {
  const std::vector<std::size_t> stretches = stretches_of(program);
  std::vector<std::pair<std::size_t, std::size_t>> depths;  // With the stretch in front.
  AccessHistory history{{}};
  for (NodeId i = 0; i < schedule.size(); ++i) {
    const std::size_t stretch = stretches[schedule[i].last()];
    if (i > 0 && stretch != depths.back().first) history = AccessHistory{{}};
    std::size_t depth = 0;
    for (const NodeId earlier : history.add(i, schedule[i].task(program))) {
      depth = std::max(depth, depths[earlier].second + 1);
    }
    depths.emplace_back(stretch, depth);
  }
  std::vector<std::size_t> order(schedule.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](auto a, auto b) { return depths[a] < depths[b]; });

  Schedule gathered;
  std::optional<std::pair<std::size_t, std::size_t>> host;  // In `gathered` and in `schedule`.
  for (const std::size_t i : order) {
    const Region& region = schedule[i].regions.front();
    // A product of this size leaves much of the card idle.
    const double most = has_folds(region.loops) ? 8 * launch_cost : launch_cost;
    const bool small =
        !region.loops.empty() && cost_of(region.loops) < most && !schedule[i].library(program);
    if (small && host && depths[host->second] == depths[i]) {
      Group& group = gathered[host->first];
      std::vector<Loop> loops = group.loops();
      loops.insert(loops.end(), region.loops.begin(), region.loops.end());
      if (fits_kernel(loops)) {
        group.regions.push_back(region);
        group.generated = true;
        continue;
      }
    }
    if (small) host = {gathered.size(), i};
    gathered.push_back(schedule[i]);
  }
  if (gathered.size() == schedule.size()) return std::nullopt;
  return gathered;
}

}  // namespace reprise::detail
