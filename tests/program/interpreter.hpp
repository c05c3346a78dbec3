#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "reprise/program/passes.hpp"

namespace reprise::detail {

/// Computes with digests in place of numbers, so that two results are equal only if they come about
/// in the same way.
class Interpreter {
 public:
  explicit Interpreter(const Program& program) : program_(&program) {}

  /// One operation after another.
  std::map<std::uint64_t, std::uint64_t> run() {
    Schedule plain;
    for (Time i = 0; i < program_->size(); ++i) plain.push_back({{{{i}}}});
    return run(plain, false);
  }

  /// What is in memory at the end, and what each opaque operation has read.
  std::map<std::uint64_t, std::uint64_t> run(const Schedule& schedule, bool backwards) {
    for (const Group& group : schedule) {
      std::vector<Loop> loops =
          group.generated ? group.loops() : (*program_)[group.last()].statements;
      if (group.generated && backwards) std::reverse(loops.begin(), loops.end());
      for (const Loop& loop : loops) run(loop, backwards);
      if (loops.empty()) run_opaque(group.last());
    }
    std::map<std::uint64_t, std::uint64_t> lasting;
    for (const Operation& operation : *program_) {
      for (const Range range : operation.task.writes) {
        for (auto at = range.begin; at < range.end; at += 4) lasting[at] = read(at);
      }
      for (const Range block : operation.freed) {
        lasting.erase(lasting.lower_bound(block.begin), lasting.lower_bound(block.end));
      }
    }
    lasting.merge(seen_);
    return lasting;
  }

 private:
  std::uint64_t read(std::uintptr_t address) {
    return memory_.try_emplace(address, address).first->second;
  }

  void run(const Loop& loop, bool backwards) {
    const std::int64_t count = loop.elements();
    for (std::int64_t n = 0; n < count; ++n) {
      Element element{this, &loop, backwards ? count - 1 - n : n};
      std::vector<std::uint64_t> results;
      for (const auto& store : loop.stores) results.push_back(element.value(store.term));
      std::vector<std::uintptr_t> places;
      for (const auto& store : loop.stores)
        places.push_back(element.place(store.view, store.choice));
      // A sum of digests is the same in any order, as the result of atomic operations should be.
      for (std::size_t i = 0; i < results.size(); ++i) {
        const bool combines = loop.stores[i].combine != Combine::replace;
        memory_[places[i]] = results[i] + (combines ? read(places[i]) : 0);
      }
    }
  }

  struct Element {
    Interpreter* owner;
    const Loop* loop;
    std::int64_t number;
    /// The indices of the fold that is running, and the digests that are known for them.
    Along indices{};
    std::vector<std::uint64_t> values = std::vector<std::uint64_t>(loop->terms.size());
    std::vector<std::uint64_t> folds = values;

    [[nodiscard]] std::uintptr_t place(const View& view) const {
      std::uintptr_t address = view.address;
      std::int64_t rest = number;
      for (std::size_t d = 0; d < loop->shape.size(); rest /= loop->shape[d++])
        address += (rest % loop->shape[d]) * view.strides[d];
      for (std::size_t k = 0; k < indices.size(); ++k) address += indices.at(k) * view.along.at(k);
      return address;
    }

    /// The digest of an index serves as that index.
    std::uintptr_t place(const View& view, std::optional<std::uint32_t> choice) {
      return place(view) + (choice ? value(*choice) % view.choices * view.step : 0);
    }

    std::uint64_t value(std::uint32_t index) {
      const Term& term = loop->terms[index];
      if (term.kind == Term::Kind::fold)
        return folds[index] != 0 ? folds[index] : folds[index] = fold(term);
      if (term.kind == Term::Kind::coordinate) return term.bits == 0 ? place(term.view) : 0;
      if (term.is_indexed()) return owner->read(place(term.view, term.operands[0]));
      if (term.kind == Term::Kind::load) return owner->read(place(term.view));
      if (values[index] != 0) return values[index];
      std::uint64_t digest = mix(term.bits, address_of(term.formula.data()));
      for (const std::uint32_t operand : term.operands) digest = mix(digest, value(operand));
      return values[index] = digest;
    }

    std::uint64_t fold(const Term& term) {
      const Along& extents = term.view.extents;
      const Along outer = indices;
      const std::vector<std::uint64_t> known = values;
      auto digest = static_cast<std::uint64_t>(term.fold) + 1;
      for (std::int64_t k = 0; k < count_of(extents); ++k) {
        indices = {k % extents[0], k / extents[0] % extents[1], k / extents[0] / extents[1]};
        std::ranges::fill(values, 0);
        const auto outside = [&](std::uint32_t operand) {
          const Term& each = loop->terms[operand];
          return each.kind == Term::Kind::coordinate && each.bits != 0 &&
                 place(each.view) >= each.bits;
        };
        if (std::ranges::any_of(term.operands, outside)) continue;
        for (const std::uint32_t operand : term.operands) digest = mix(digest, value(operand));
      }
      indices = outer;
      values = known;
      return digest;
    }
  };

  void run_opaque(Time now) {
    const Operation& operation = (*program_)[now];
    std::uint64_t digest = now;
    const Range input = operation.task.reads.at(0);
    for (auto at = input.begin; at < input.end; at += 4) digest = mix(digest, read(at));
    if (!operation.dead) seen_[now] = digest;
    for (const Range range : operation.task.writes) {
      for (auto at = range.begin; at < range.end; at += 4) memory_[at] = mix(digest, at);
    }
  }

  const Program* program_;
  std::unordered_map<std::uintptr_t, std::uint64_t> memory_;
  std::map<std::uint64_t, std::uint64_t> seen_;
};

}  // namespace reprise::detail

namespace test {
using reprise::detail::Interpreter;
}  // namespace test
