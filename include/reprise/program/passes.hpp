#pragma once

// From a program to a schedule: which operations become one kernel, and in which order all run.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/codegen/kernel.hpp"
#include "reprise/program/library_form.hpp"
#include "reprise/program/program.hpp"
#include "reprise/program/region.hpp"

namespace reprise::detail {

/// The operations of a region, each after those whose results it computes again.
inline std::vector<Time> with_recomputed(const Program& program, const Region& region) {
  std::vector<Time> all;
  for (const Time member : region.operations) {
    std::ranges::copy_if(program[member].recomputes, std::back_inserter(all),
                         [&](Time earlier) { return std::ranges::count(all, earlier) == 0; });
    all.push_back(member);
  }
  return all;
}

/// One generated kernel, or one operation that keeps its captured nodes.
struct Group {
  /// Independent of each other. An opaque operation has one without loops.
  std::vector<Region> regions;
  bool generated = false;
  /// How its kernel runs folds.
  Tactic tactic{};
  /// How a library does its work, if one does.
  Algorithm algorithm{};
  /// How long that takes, if it has been timed.
  double microseconds = 0;
  /// How far its loops have moved each renamed storage, which the program's calls do not show.
  std::map<const void*, std::uintptr_t> shifts{};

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

  /// Where a tensor of one of its calls really is.
  [[nodiscard]] std::uintptr_t address_of(const Strided& tensor) const {
    const auto shift = shifts.find(tensor.storage);
    return tensor.address + (shift != shifts.end() ? shift->second : 0);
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
    for (const Region& part : regions) {
      for (const Time member : with_recomputed(program, part))
        all.emplace_back(program[member].name);
    }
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
  static constexpr Time look_ahead = 5;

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

  /// Which of the regions that `operation` needs it may join, the best way first. One of them may
  /// be all that stands in the way. Otherwise the one that stores most has most to gain.
  static std::vector<std::vector<bool>> ways_to_join(const std::vector<Region>& needed,
                                                     const Operation& operation) {
    if (operation.statements.empty()) return {};
    const std::size_t count = needed.size();
    std::vector<std::vector<bool>> ways{std::vector<bool>(count, true)};
    for (std::size_t i = 0; i < count && count <= 4; ++i) ways.emplace_back(count, true)[i] = false;
    if (count > 2) {
      const auto largest = std::ranges::max_element(needed, {}, &Region::stored_bytes);
      ways.emplace_back(count, false)[largest - needed.begin()] = true;
    }
    if (count > 1) ways.emplace_back(count, false);
    return ways;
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
    for (const std::vector<bool>& joins : ways_to_join(needed, operation)) {
      std::vector<Region> chosen;
      for (std::size_t i = 0; i < needed.size(); ++i) {
        if (joins[i]) chosen.push_back(needed[i]);
      }
      grown = grow(chosen, operation, now);
      if (!grown) continue;
      for (std::size_t i = needed.size(); i-- > 0;) {
        if (joins[i]) needed.erase(needed.begin() + static_cast<std::ptrdiff_t>(i));
      }
      break;
    }
    for (Region& region : needed) emit(std::move(region));
    if (grown && operation.is_added && operation.name != "aten::zero_") {
      emit(*std::move(grown));  // Its reader would otherwise take its work back in.
    } else if (grown) {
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
    const double before =
        cost_of(region.loops) + (launch_cost * static_cast<double>(earlier.size()));
    const std::size_t stored = region.stored_bytes();
    const bool ends_product = has_dots(region.loops);
    if (region.operations.size() >= most_operations || !region.add(operation.statements, now) ||
        region.loops.empty() || !fits_kernel(region.loops) ||
        (!earlier.empty() && !pays(region, before, now)) || !legal_(region.loops)) {
      return std::nullopt;
    }
    // The reduction can compute this on its way, which saves storing it.
    if (ends_product && region.stored_bytes() > stored && leads_to_reduction(now))
      return std::nullopt;
    const auto for_library = [&](Time member) { return (*program_)[member].library; };
    if (std::ranges::any_of(region.operations, for_library) &&
        (!for_library(region.operations[0]) || !library_form(*program_, region.operations) ||
         region.writes().size() > 1)) {
      return std::nullopt;
    }
    return region;
  }

  /// Whether the `region` that ends at `now` is no slower than its last operation apart from the
  /// rest, which costs `before`. It may get there only with the next few operations, as a rotary
  /// embedding does: it needs each result twice, until its two halves meet again.
  [[nodiscard]] bool pays(const Region& region, double before, Time now) const {
    if (cost_of(region.loops) <= before + cost_of((*program_)[now].statements)) return true;
    if (!has_folds(region.loops) || has_folds((*program_)[now].statements)) return false;
    Region together = region;
    Region rest;
    for (Time next = now; next < std::min<std::size_t>(now + look_ahead, program_->size());
         ++next) {
      const Operation& operation = (*program_)[next];
      if (operation.dead || operation.statements.empty() || has_folds(operation.statements) ||
          !rest.add(operation.statements, next) ||
          (next > now && !together.add(operation.statements, next)))
        return false;
      if (cost_of(together.loops) <= before + cost_of(rest.loops)) return true;
    }
    return false;
  }

  /// Whether a reduction reads an operand or the result of the pointwise operation at `now`,
  /// directly or through the next few operations.
  [[nodiscard]] bool leads_to_reduction(Time now) const {
    if (has_folds((*program_)[now].statements)) return false;
    const Task& task = (*program_)[now].task;
    std::vector<Range> results = task.writes;
    results.insert(results.end(), task.reads.begin(), task.reads.end());
    for (Time next = now + 1; next < std::min<std::size_t>(now + look_ahead, program_->size());
         ++next) {
      const Operation& operation = (*program_)[next];
      if (operation.dead || !meet(operation.task.reads, results)) continue;
      if (operation.statements.empty() || has_dots(operation.statements)) return false;
      if (has_folds(operation.statements)) return !has_attention(operation.statements[0]);
      results.insert(results.end(), operation.task.writes.begin(), operation.task.writes.end());
    }
    return false;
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
    // libtorch's `cat` launches as many blocks for each of its tensors as the largest needs.
    const bool has_many_parts = region.loops.size() > 8;
    const bool pays = !region.loops.empty() && (nodes > 1 || slow || has_many_parts || restated);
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

/// The address of the left operand of a region that is one product, or 0.
inline std::uintptr_t left_operand_of(const Region& region) {
  const bool is_product = !region.loops.empty() && std::ranges::all_of(region.loops, needs_tiles) &&
                          std::ranges::all_of(region.loops, suits_pipeline);
  if (!is_product) return 0;
  const Loop& loop = region.loops[0];
  return loop.terms[folds_of(loop)[0]->operands[0]].view.address;
}

/// Orders the groups by the length of the longest chain of conflicts before each. Those of equal
/// depth share a kernel if they are small, if they are copies that the optimizer has added, or if
/// they are products with one left operand, as the projections of an attention are. This gives
/// nothing if there are no such groups.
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
  // For a depth and a kin, the group that others may join. The kin is 0 for small groups, 1 for
  // copies, and otherwise the address of a left operand.
  std::map<std::pair<std::pair<std::size_t, std::size_t>, std::uintptr_t>, std::size_t> hosts;
  for (const std::size_t i : order) {
    const Region& region = schedule[i].regions.front();
    // A product of this size leaves much of the card idle.
    const double most = has_folds(region.loops) ? 8 * launch_cost : launch_cost;
    const bool is_ours = !region.loops.empty() && !schedule[i].library(program);
    const bool is_copy = program[region.operations[0]].is_added && !has_folds(region.loops);
    const bool small = is_ours && !is_copy && cost_of(region.loops) < most;
    const std::uintptr_t kin = is_copy                            ? 1
                               : is_ours && schedule[i].generated ? left_operand_of(region)
                                                                  : 0;
    const auto joins = [&](std::uintptr_t key) {
      const auto host = hosts.find({depths[i], key});
      if (host == hosts.end()) return false;
      Group& group = gathered[host->second];
      std::vector<Loop> loops = group.loops();
      loops.insert(loops.end(), region.loops.begin(), region.loops.end());
      if (!fits_kernel(loops)) return false;
      group.regions.push_back(region);
      return group.generated = true;
    };
    if ((kin != 0 && joins(kin)) || (small && joins(0))) continue;
    if (kin != 0) hosts[{depths[i], kin}] = gathered.size();
    if (small) hosts[{depths[i], 0}] = gathered.size();
    gathered.push_back(schedule[i]);
  }
  if (gathered.size() == schedule.size()) return std::nullopt;
  return gathered;
}

}  // namespace reprise::detail
