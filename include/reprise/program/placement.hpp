#pragma once

// Finds real addresses for the renamed storages that a schedule still stores. They share the blocks
// that the captured run has given to all renamed storages, so they take no further memory. Used
// again as soon as possible, those few blocks also stay in the cache.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "reprise/program/passes.hpp"
#include "reprise/program/renaming.hpp"

namespace reprise::detail {

/// Memory that the groups from `first` to `last` of a schedule need.
struct Tenancy {
  Range range;
  std::size_t first;
  std::size_t last;
  std::vector<std::size_t> users{};
};

/// The first place for `bytes` in the `blocks` that none of the `taken` ranges touches. Its
/// address has the given `remainder`, since kernels were chosen for a certain alignment.
inline std::optional<std::uintptr_t> first_gap(const std::vector<Range>& blocks,
                                               const RangeSet& taken, std::size_t bytes,
                                               std::uintptr_t remainder) {
  constexpr std::uintptr_t alignment = 512;
  const auto aligned = [&](std::uintptr_t at) { return at + ((remainder - at) % alignment); };
  for (const Range block : blocks) {
    std::uintptr_t at = aligned(block.begin);
    auto obstacle =
        std::ranges::partition_point(taken.ranges(), [&](Range range) { return range.end <= at; });
    for (; at + bytes <= block.end; ++obstacle) {
      if (obstacle == taken.ranges().end() || at + bytes <= obstacle->begin) return at;
      at = std::max(at, aligned(obstacle->end));
    }
  }
  return std::nullopt;
}

/// Places the storages of one stretch between fences. Unseen work may use any other block.
class StretchPlacer {
 public:
  /// The stretch has the `groups`, and the operations from `begin` to `end`.
  StretchPlacer(const Program& program, Time begin, Time end, c10::ArrayRef<Group> groups,
                const Renaming& renaming)
      : ancestors_(groups.size(), std::vector<bool>(groups.size())) {
    for (const RenamedStorage& storage : renaming) {
      if (storage.first_use >= begin && storage.first_use < end) storages_.push_back(&storage);
    }
    find_blocks();
    AccessHistory history{{}};
    for (NodeId g = 0; g < groups.size(); ++g) {
      tasks_.push_back(groups[g].task(program));
      for (const NodeId parent : history.add(g, tasks_.back())) {
        for (std::size_t i = 0; i < parent; ++i)
          ancestors_[g][i] = ancestors_[g][i] || ancestors_[parent][i];
        ancestors_[g][parent] = true;
      }
    }
    find_other_tenants(program, begin, end, groups);
  }

  /// Adds how far each storage moves to `shifts`, or else adds the storage to `homeless`.
  void place(std::map<const void*, std::uintptr_t>& shifts, std::set<const void*>& homeless) {
    for (auto& [storage, wanted] : renamed_tenancies()) {
      const auto place_apart_from = [&, &own = wanted](auto conflicts) {
        std::vector<Range> taken;
        for (const Tenancy& other : tenants_) {
          if (conflicts(own, other)) taken.push_back(other.range);
        }
        return first_gap(blocks_, RangeSet{std::move(taken)}, own.range.size(), own.range.begin);
      };
      const auto coincide = [](const Tenancy& a, const Tenancy& b) {
        return a.first <= b.last && b.first <= a.last;
      };
      // If it can, it avoids memory that would make independent groups wait for each other.
      std::optional<std::uintptr_t> at = place_apart_from([&](const Tenancy& a, const Tenancy& b) {
        return coincide(a, b) || !(is_before(a, b) || is_before(b, a));
      });
      if (!at) at = place_apart_from(coincide);
      if (!at) homeless.insert(storage->id);
      if (!at) continue;
      shifts[storage->id] = *at - storage->range.begin;
      wanted.range = {*at, *at + wanted.range.size()};
      tenants_.push_back(std::move(wanted));
    }
  }

 private:
  /// Ranges that only touch may belong to different allocations, and so stay apart.
  void find_blocks() {
    std::vector<Range> ranges;
    for (const RenamedStorage* storage : storages_) ranges.push_back(storage->captured);
    std::ranges::sort(ranges, {}, &Range::begin);
    for (const Range range : ranges) {
      if (blocks_.empty() || !blocks_.back().overlaps(range)) blocks_.push_back(range);
      blocks_.back().end = std::max(blocks_.back().end, range.end);
    }
    // Small storages should not break up the large blocks.
    std::ranges::stable_sort(blocks_, {}, &Range::size);
  }

  /// Those of the storages that have kept their addresses in our blocks. Each lasts from one time
  /// that its memory is freed to the next.
  void find_other_tenants(const Program& program, Time begin, Time end,
                          c10::ArrayRef<Group> groups) {
    const RangeSet ours{blocks_};
    std::map<Time, std::size_t> group_of;
    for (std::size_t g = 0; g < groups.size(); ++g) {
      for (const Time member : groups[g].operations()) group_of[member] = g;
    }
    std::vector<Tenancy> alive;
    RangeSet freed;
    for (Time now = begin; now < end; ++now) {
      const Operation& operation = program[now];
      const auto use = [&](Range range) {
        const std::size_t g = group_of.at(now);
        // What has not been freed here may hold something from before.
        Tenancy own{range, freed.contains(range) ? g : 0, g, {g}};
        std::erase_if(alive, [&](const Tenancy& other) {
          if (!other.range.overlaps(range)) return false;
          own.range = {std::min(own.range.begin, other.range.begin),
                       std::max(own.range.end, other.range.end)};
          own.first = std::min(own.first, other.first);
          own.last = std::max(own.last, other.last);
          own.users.insert(own.users.end(), other.users.begin(), other.users.end());
          return true;
        });
        alive.push_back(std::move(own));
      };
      for (const auto* ranges :
           {&operation.task.reads, &operation.task.writes, &operation.scratch}) {
        for (const Range range : *ranges) {
          if (!operation.dead && ours.overlaps(range)) use(range);
        }
      }
      for (const Range block : operation.freed) {
        if (!ours.overlaps(block)) continue;
        freed = freed.with({block});
        const auto ended =
            std::stable_partition(alive.begin(), alive.end(),
                                  [&](const Tenancy& each) { return !block.contains(each.range); });
        std::move(ended, alive.end(), std::back_inserter(tenants_));
        alive.erase(ended, alive.end());
      }
    }
    for (Tenancy& lasting : alive) {
      lasting.last = groups.size();
      tenants_.push_back(std::move(lasting));
    }
  }

  /// The largest comes first, since it has the fewest choices. A storage that no group stores has
  /// none.
  [[nodiscard]] std::vector<std::pair<const RenamedStorage*, Tenancy>> renamed_tenancies() const {
    std::vector<std::pair<const RenamedStorage*, Tenancy>> all;
    std::map<const RenamedStorage*, std::size_t> places;
    for (std::size_t g = 0; g < tasks_.size(); ++g) {
      for (const auto* ranges : {&tasks_[g].reads, &tasks_[g].writes}) {
        for (const Range range : *ranges) {
          const auto found = std::ranges::partition_point(
              storages_,
              [&](const RenamedStorage* each) { return each->range.end <= range.begin; });
          if (found == storages_.end() || !(*found)->range.overlaps(range)) continue;
          const auto [place, is_new] = places.try_emplace(*found, all.size());
          if (is_new) all.emplace_back(*found, Tenancy{(*found)->range, g, g});
          all[place->second].second.last = g;
          all[place->second].second.users.push_back(g);
        }
      }
    }
    std::ranges::stable_sort(all, std::greater{},
                             [](const auto& each) { return each.first->range.size(); });
    return all;
  }

  /// Whether the data alone makes `later` wait for all users of `earlier`.
  [[nodiscard]] bool is_before(const Tenancy& earlier, const Tenancy& later) const {
    const std::vector<bool>& awaited = ancestors_[std::ranges::min(later.users)];
    return std::ranges::all_of(earlier.users, [&](std::size_t user) { return awaited[user]; });
  }

  std::vector<const RenamedStorage*> storages_;
  std::vector<Range> blocks_;
  /// For each group, its memory and the groups that it has to wait for.
  std::vector<Task> tasks_;
  std::vector<std::vector<bool>> ancestors_;
  std::vector<Tenancy> tenants_;
};

/// The schedule with real addresses. It gives nothing if there is no room for some storages, and
/// adds those to `homeless`.
inline std::optional<Schedule> placed(const Program& program, Schedule schedule,
                                      const Renaming& renaming, std::set<const void*>& homeless) {
  if (renaming.empty()) return schedule;
  const std::size_t known = homeless.size();
  std::map<const void*, std::uintptr_t> shifts;
  std::size_t first_group = 0;
  for (Time begin = 0, end = 1; end <= program.size(); ++end) {
    if (end < program.size() && !program[end - 1].fence) continue;
    std::size_t count = 0;
    while (first_group + count < schedule.size() && schedule[first_group + count].last() < end)
      ++count;
    StretchPlacer{program, begin, end, c10::ArrayRef<Group>{schedule}.slice(first_group, count),
                  renaming}
        .place(shifts, homeless);
    first_group += count;
    begin = end;
  }
  if (homeless.size() > known) return std::nullopt;

  for (Group& group : schedule) {
    for (Region& region : group.regions) {
      for (Loop& loop : region.loops) {
        loop.for_each_view([&](View& view) {
          const auto shift = shifts.find(view.storage);
          if (shift == shifts.end()) return;
          view.move(shift->second);
          group.shifts.insert(*shift);
        });
      }
    }
  }
  return schedule;
}

}  // namespace reprise::detail
