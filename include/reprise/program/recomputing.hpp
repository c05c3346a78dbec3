#pragma once

// A forward pass keeps many results for the backward pass that are cheaper to compute again than to
// store and load: a gather from a small table, a cast to a wider dtype, or an activation whose
// input is kept anyway. This pass puts the formula of such a result into each of its readers.

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/program/renaming.hpp"

namespace reprise::detail {

/// Tries to do without one renamed storage. `program` has been through `find_last_uses`.
class Recomputation {
 public:
  Recomputation(Program& program, const Renaming& renaming, const RenamedStorage& result)
      : program_(&program), renaming_(&renaming), result_(&result), now_(result.first_use) {}

  /// Tells whether it has changed the program. The operation that gave the result is then dead.
  bool run() {
    // A smaller result stays in the cache, and each further load would only delay its readers.
    constexpr std::size_t smallest = std::size_t{1} << 20U;
    const Operation& source = at(now_);
    if (result_->range.size() < smallest || source.dead || source.statements.size() != 1 ||
        has_folds(source.statements) || source.statements[0].stores.size() != 1)
      return false;
    if (!find_readers() || !is_beyond_fusing() || !is_cheap() || !inputs_last()) return false;
    std::vector<Statements> changed;
    for (const Time reader : readers_) {
      std::optional<Statements> statements = with_formula(reader);
      if (!statements) return false;
      changed.push_back(*std::move(statements));
    }
    for (std::size_t i = 0; i < readers_.size(); ++i)
      change(at(readers_[i]), std::move(changed[i]));
    keep_inputs();
    at(now_).is_recomputed = true;
    return true;
  }

 private:
  [[nodiscard]] Operation& at(Time time) const { return (*program_)[time]; }
  [[nodiscard]] const Loop& formula() const { return at(now_).statements[0]; }

  static bool meets(const std::vector<Range>& ranges, Range range) {
    return std::ranges::any_of(ranges, [&](Range each) { return each.overlaps(range); });
  }

  [[nodiscard]] bool is_renamed(Range range) const {
    return range.begin >= renaming_->front().range.begin &&
           range.end <= renaming_->back().range.end;
  }

  /// Tells whether there are any, and nothing writes the result again.
  bool find_readers() {
    for (Time next = now_ + 1; !meets(at(next - 1).freed, result_->range); ++next) {
      if (next == program_->size()) return false;
      if (at(next).dead || at(next).is_recomputed) continue;
      if (meets(at(next).task.writes, result_->range)) return false;
      if (meets(at(next).task.reads, result_->range)) readers_.push_back(next);
    }
    return !readers_.empty();
  }

  /// Whether the result would be stored otherwise. A fold or an opaque operation comes before its
  /// last reader then, or that reader picks from it by index. A gather counts in any case, since
  /// that makes the results which are computed from it cheap too.
  [[nodiscard]] bool is_beyond_fusing() const {
    for (Time next = now_ + 1; next < readers_.back(); ++next) {
      if (!at(next).dead && (at(next).statements.empty() || has_dots(at(next).statements)))
        return true;
    }
    return uses_indices(formula()) ||
           std::ranges::any_of(at(readers_.back()).statements, uses_indices);
  }

  /// Its readers must not load much more than before, and no large input may be stored just for
  /// them.
  [[nodiscard]] bool is_cheap() const {
    const auto stored = static_cast<double>(result_->range.size());
    double all = 0;
    double only_for_this = 0;
    for (const Term& term : formula().terms) {
      if (term.kind != Term::Kind::load) continue;
      const Range range = range_of(formula().shape, term.view);
      const auto bytes = static_cast<double>(range.size());
      const auto reads = [&](const Operation& later) {
        return !later.dead && !later.is_recomputed && meets(later.task.reads, range);
      };
      all += bytes;
      if (is_renamed(range) &&
          std::none_of(program_->begin() + readers_.back(), program_->end(), reads))
        only_for_this += bytes;
    }
    return all <= 1.25 * stored && only_for_this <= 0.6 * stored;
  }

  /// Whether they are unchanged until the last reader. A renamed storage can be kept for longer.
  [[nodiscard]] bool inputs_last() const {
    for (const Range input : at(now_).task.reads) {
      for (Time next = now_; next <= readers_.back(); ++next) {
        const Operation& operation = at(next);
        if (operation.task.barrier || meets(operation.task.writes, input) ||
            (next < readers_.back() && !is_renamed(input) && meets(operation.freed, input)))
          return false;
      }
    }
    return true;
  }

  /// The statements of `reader` once they compute the result, if a kernel can run those.
  [[nodiscard]] std::optional<Statements> with_formula(Time reader) const {
    const Statements& before = at(reader).statements;
    if (at(reader).library) return std::nullopt;
    Statements after;
    for (Loop statement : before) {
      if (!meets(Region{{}, {statement}}.reads(), result_->range)) {
        after.push_back(std::move(statement));
        continue;
      }
      Region region{{now_}, {formula()}};
      region.loops[0].stores[0].last_use = reader;
      for (Store& store : statement.stores) store.last_use = forever;
      if (!region.add({statement}, reader) || !fits_kernel(region.loops) || !is_legal(region.loops))
        return std::nullopt;
      after.insert(after.end(), region.loops.begin(), region.loops.end());
    }
    return after;
  }

  void change(Operation& reader, Statements statements) const {
    reader.statements = std::move(statements);
    reader.task.reads = Region{{}, reader.statements}.reads();
    reader.recomputes.insert(at(now_).recomputes.begin(), at(now_).recomputes.end());
    reader.recomputes.insert(now_);
  }

  void keep_inputs() const {
    for (Time next = now_; next < readers_.back(); ++next) {
      std::erase_if(at(next).freed, [&](Range block) {
        const bool is_input = meets(at(now_).task.reads, block);
        if (is_input) at(readers_.back()).freed.push_back(block);
        return is_input;
      });
    }
  }

  Program* program_;
  const Renaming* renaming_;
  const RenamedStorage* result_;
  Time now_;
  std::vector<Time> readers_;
};

/// No pass after this one may give an operation new statements from its call.
inline void recompute_cheap_results(Program& program, const Renaming& renaming) {
  bool any = false;
  for (const RenamedStorage& result : renaming)
    any |= Recomputation{program, renaming, result}.run();
  if (any) find_last_uses(program);
}

}  // namespace reprise::detail
