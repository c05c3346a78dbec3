#pragma once

// Computes a repeated expression once, such as a mask that every layer of a model converts again.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/program/passes.hpp"
#include "reprise/program/renaming.hpp"

namespace reprise::detail {

/// Names the values of a program, so that equal names mean equal bits.
class ValueNames {
 public:
  /// What `operation` stores, apart from where its storage is.
  [[nodiscard]] std::vector<std::uint64_t> expression_of(const Operation& operation) {
    std::vector<std::uint64_t> words{digest_of(operation.statements)};
    for (const Loop& loop : operation.statements) {
      for (const Term& term : loop.terms) {
        words.push_back(term.bits);
        if (term.kind != Term::Kind::load) continue;
        words.push_back(canonical(term.view));
        // A load has a new value after each write.
        const Range range = range_of(loop.shape, term.view);
        const bool is_shared = shifts_.contains(term.view.storage);
        for (const NodeId writer : writes_.add(no_node, {{}, {range}}))
          words.push_back(is_shared ? 0 : writer);
      }
      for (const Store& store : loop.stores)
        words.push_back(store.view.address - operation.statements[0].stores[0].view.address);
    }
    return words;
  }

  void note_writes(const Operation& operation, Time now) {
    (void)writes_.add(now, {{}, {}, operation.task.writes});
  }

  /// The `storage` is written only once, with the bits that lie `shift` bytes further on.
  void equate(const void* storage, std::uintptr_t shift) { shifts_[storage] = shift; }

 private:
  [[nodiscard]] std::uintptr_t canonical(const View& view) const {
    const auto shift = shifts_.find(view.storage);
    return view.address + (shift != shifts_.end() ? shift->second : 0);
  }

  AccessHistory writes_{{.write_after_read = false, .write_after_write = false}};
  std::map<const void*, std::uintptr_t> shifts_;
};

/// Has the readers of a repeated result read its first copy, which leaves the repeat dead. Cheap
/// results are left alone where their readers can compute them on the way, which saves storing
/// them.
inline void share_results(Program& program, const Renaming& renaming) {
  if (renaming.empty()) return;
  const auto storages = storages_of(program, [&](Time now) { return program[now].restated; });
  const std::vector<std::size_t> stretches = stretches_of(program);
  std::map<Time, const RenamedStorage*> only_results;
  for (const RenamedStorage& storage : renaming) {
    const auto writes = [&](const auto& use) {
      const auto hits = [&](Range range) { return range.overlaps(storage.range); };
      return use.first != storage.first_use &&
             std::ranges::any_of(program[use.first].task.writes, hits);
    };
    const auto found = storages.find(storage.id);
    if (found != storages.end() && found->second.last_use() > storage.first_use &&
        std::ranges::none_of(found->second.uses, writes))
      only_results[storage.first_use] = &storage;
  }

  ValueNames names;
  std::map<std::vector<std::uint64_t>, const RenamedStorage*> firsts;
  std::map<const void*, std::pair<const RenamedStorage*, std::uintptr_t>> replaced;
  for (Time now = 0; now < program.size(); ++now) {
    if (now > 0 && stretches[now] != stretches[now - 1]) firsts.clear();
    const Operation& operation = program[now];
    if (operation.dead) continue;
    const auto result = only_results.find(now);
    const auto has_other_results = [&](const Loop& loop) {
      return loop.stores[0].view.storage != result->second->id && loop.stores[0].last_use > now;
    };
    if (result != only_results.end() &&
        std::ranges::none_of(operation.statements, has_other_results)) {
      const RenamedStorage& own = *result->second;
      const RenamedStorage& first =
          *firsts.try_emplace(names.expression_of(operation), &own).first->second;
      const std::uintptr_t shift = first.range.begin - own.range.begin;
      names.equate(own.id, shift);
      const auto needs_memory = [&](const auto& use) {
        return std::ranges::any_of(program[use.first].statements, [](const Loop& loop) {
          return has_attention(loop) || needs_tiles(loop);
        });
      };
      if (&first != &own && (has_folds(operation.statements) ||
                             std::ranges::any_of(storages.at(own.id).uses, needs_memory)))
        replaced[own.id] = {&first, shift};
    }
    names.note_writes(operation, now);
  }

  for (const auto& [id, by] : replaced) {
    const RenamedStorage* const first = by.first;
    const StorageUses& storage = storages.at(id);
    for (const auto& [now, tensor] : storage.uses) {
      if (now == storage.first_use()) continue;
      displace(program[now], [&, own = id, by = by](Strided& read, std::size_t /*position*/) {
        if (read.storage != own) return false;
        read.storage = by.first->id;
        read.address += by.second;
        return true;
      });
    }
    // The first copy now lives until the end of its stretch.
    for (Operation& operation : program) std::erase(operation.freed, first->range);
    const auto end = std::ranges::upper_bound(stretches, stretches[first->first_use]);
    program[static_cast<std::size_t>(end - stretches.begin()) - 1].freed.push_back(first->range);
  }
  if (!replaced.empty()) find_last_uses(program);
}

/// Of the stores at one constant index, only the first keeps the assert that names the cause. The
/// others end the kernel without a message. An assert is a call, and a kernel with any call has to
/// wait for each of its wgmma instructions. `program` has been through `find_constants`.
inline void share_index_checks(Program& program) {
  constexpr std::string_view call = "assert(";
  std::set<std::pair<std::uintptr_t, std::int64_t>> checked;
  for (Operation& operation : program) {
    for (Loop& loop : operation.statements) {
      const Store& store = loop.stores[0];
      if (operation.dead || !store.choice) continue;
      Term& check = loop.terms[*store.choice];
      const View& index = loop.terms[check.operands[0]].view;
      if (!index.is_constant || distinct_elements(loop.shape, index) > 1 ||
          checked.emplace(index.address, store.view.choices).second)
        continue;
      std::string formula{check.formula};
      check.formula = intern(formula.replace(formula.find(call), call.size(), "trap_unless("));
    }
    if (operation.fence) checked.clear();
  }
}

}  // namespace reprise::detail
