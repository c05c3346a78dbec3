#pragma once

// Which storages of a program the optimizer may give another layout or another place.

#include <algorithm>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "reprise/program/program.hpp"

namespace reprise::detail {

/// A storage that operations with statements use.
struct StorageUses {
  Range range;
  /// The latest comes first.
  std::vector<std::pair<Time, const Strided*>> uses;
  /// Only those operations ever see it: the first of them writes all of it, and it dies before
  /// anything else could read it.
  bool is_private = false;

  [[nodiscard]] Time first_use() const { return uses.back().first; }
  [[nodiscard]] Time last_use() const { return uses.front().first; }
};

/// Whether `operation` reads none of a storage with this many `bytes`, and writes all.
inline bool starts_afresh(const Operation& operation, const void* storage, std::size_t bytes) {
  std::int64_t stored = 0;
  for (const Loop& loop : operation.statements) {
    const auto reads = [&](const Term& term) { return term.view.storage == storage; };
    if (std::ranges::any_of(loop.terms, reads)) return false;
    for (const Store& store : loop.stores)
      stored +=
          store.view.storage == storage && !store.choice ? loop.elements() * store.view.item() : 0;
  }
  return std::cmp_greater_equal(stored, bytes);
}

/// `is_free` tells whether an operation works with tensors of any layout and in any place. The
/// result points into the calls of `program`, which has been through `find_last_uses`.
inline std::map<const void*, StorageUses> storages_of(const Program& program,
                                                      c10::function_ref<bool(Time)> is_free) {
  std::map<const void*, StorageUses> storages;
  LastUses others;
  for (auto now = static_cast<Time>(program.size()); now-- > 0;) {
    const Operation& operation = program[now];
    for (const Range block : operation.freed) others.free(block);
    if (operation.fence || operation.task.barrier) others.use_all(now + 1);
    if (operation.dead) continue;
    if (!is_free(now)) {
      for (const auto* ranges : {&operation.task.reads, &operation.task.writes}) {
        for (const Range range : *ranges) others.use(range, now + 1);
      }
      continue;
    }
    operation.call->for_each_tensor([&](const Strided& tensor) {
      if (tensor.range().empty()) return;
      StorageUses& storage = storages[tensor.storage];
      const Range range = tensor.range();
      storage.range = storage.uses.empty() ? range
                                           : Range{std::min(storage.range.begin, range.begin),
                                                   std::max(storage.range.end, range.end)};
      storage.uses.emplace_back(now, &tensor);
      storage.is_private = others.of(storage.range) == 0;
    });
  }
  for (auto& [id, storage] : storages)
    storage.is_private &= starts_afresh(program[storage.first_use()], id, storage.range.size());
  return storages;
}

}  // namespace reprise::detail
