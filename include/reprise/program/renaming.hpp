#pragma once

// A captured run uses its blocks again and again. Two operations that merely get the same block
// then seem to depend on each other, and cannot share a kernel. So while kernels are planned, each
// private storage has an address of its own, where there is no memory. placement.hpp finds it a
// real one.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "reprise/program/restating.hpp"
#include "reprise/program/storages.hpp"

namespace reprise::detail {

struct RenamedStorage {
  const void* id;
  /// Where it was captured, and where it is said to be.
  Range captured;
  Range range;
  Time first_use;
};

/// In the order of their first uses, which is that of their new addresses too.
using Renaming = std::vector<RenamedStorage>;

/// Renames the private storages of `program`, other than those that have to `stay`.
inline Renaming rename(Program& program, const std::vector<Means>& means,
                       const std::set<const void*>& stay) {
  constexpr std::uintptr_t unused = std::uintptr_t{1} << 61U;
  constexpr std::uintptr_t alignment = 512;
  const auto is_unseen = [](const Operation& each) { return each.task.barrier && !each.fence; };
  // Pointwise operators alone fuse well enough without this, and keep their captured nodes at hand.
  const auto gains = [](const Operation& each) {
    const auto has_many_indices = [](const Loop& loop) {
      return std::ranges::any_of(loop.terms, [&](const Term& term) {
        return term.is_index && distinct_elements(loop.shape, term.view) > 1;
      });
    };
    return each.restated || std::ranges::any_of(each.statements, has_many_indices);
  };
  if (std::ranges::none_of(program, gains) || std::ranges::any_of(program, is_unseen)) return {};
  const auto is_free = [&](Time now) { return is_restatable(program[now], means[now]); };
  const std::map<const void*, StorageUses> storages = storages_of(program, is_free);

  Renaming renaming;
  std::map<const void*, std::uintptr_t> shifts;
  for (Time now = 0; now < program.size(); ++now) {
    if (!is_free(now) || program[now].dead) continue;
    displace(program[now], [&](Strided& tensor, std::size_t /*position*/) {
      if (tensor.range().empty() || stay.contains(tensor.storage)) return false;
      const StorageUses& storage = storages.at(tensor.storage);
      if (!storage.is_private || storage.range.begin % 16 != 0) return false;
      const std::uintptr_t begin =
          unused + (renaming.size() << 40U) + (storage.range.begin % alignment);
      const auto [shift, is_new] = shifts.try_emplace(tensor.storage, begin - storage.range.begin);
      if (is_new) {
        const Range range{begin, begin + storage.range.size()};
        renaming.push_back({tensor.storage, storage.range, range, now});
        program[storage.last_use()].freed.push_back(range);
      }
      tensor.address += shift->second;
      return true;
    });
  }
  find_last_uses(program);
  return renaming;
}

}  // namespace reprise::detail
