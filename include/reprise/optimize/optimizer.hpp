#pragma once

// From a program to schedules whose kernels are compiled and checked. With exact numerics every
// kernel has to give libtorch's bits. With fast numerics, one with folds only has to be as
// accurate.

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "reprise/optimize/examiner.hpp"
#include "reprise/optimize/habits.hpp"
#include "reprise/program/planning.hpp"

namespace reprise::detail {

/// Lets a test prove that it notices an illegal kernel.
inline Legality& legality_for_testing() {
  static Legality legal = is_legal;
  return legal;
}

/// Lets a test have the likeliest tactics, or libraries' calls, whether or not they are the
/// fastest.
inline std::optional<Means>& means_for_testing() {
  static std::optional<Means> means;
  return means;
}

/// It touches the device only through its workshop, and so may run on any thread. Given the same
/// answers, it makes the same schedules.
class Optimizer {
 public:
  struct Wishes {
    bool fast = false;
    /// A gathered schedule is wanted too.
    bool gathers = false;
    /// The graph has kernels that no operation stands for, which could write any tensor.
    bool has_raw_launches = false;
    Repack repack{};
    std::size_t spare_capacity = 0;
    Legality legal = legality_for_testing();
    std::optional<Means> forced = means_for_testing();
  };

  Optimizer(Program program, Wishes wishes, const Platform& platform, Workshop& workshop)
      : captured_(with_blank_operations(std::move(program), platform.card)),
        wishes_(std::move(wishes)),
        means_(captured_.size(), wishes_.forced.value_or(Means::generated)),
        platform_(&platform),
        workshop_(&workshop),
        examiner_(program_, platform, workshop, /*searches=*/!wishes_.forced) {
    for (std::size_t i = 0; i < captured_.size(); ++i) {
      Operation& operation = captured_[i];
      if (!operation.call || !has_own_rule(operation) || !uses_little_of_much(operation)) continue;
      operation.statements.clear();
      means_[i] = Means::captured;
      note(operation.name, " uses little of a large tensor, all of which a check would copy");
    }
  }

  /// The fused schedule, and then a gathered one if that is wanted and differs.
  [[gnu::cold]] std::vector<Schedule> run() {
    constexpr int most_blames = 2;
    constexpr int most_rounds = 8;
    learn_habits(captured_, wishes_.fast, *platform_, *workshop_);
    Schedule fused;
    std::vector<Group> wrong;
    for (int round = 1, blames = 0;; ++round) {
      if (round == most_rounds) {
        std::ranges::fill(means_, Means::captured);
        note("too many kernels for products and reductions failed");
      }
      fused = plan();
      compile_ahead(fused, wishes_.gathers);
      // Giving an operator back changes its neighbours' kernels, which could go on for long.
      const bool by_speed = round - blames <= 3 && !wishes_.forced;
      const std::vector<Verdict> verdicts = judge(fused, by_speed);
      wrong.clear();
      fused = without(std::move(fused), [&](std::size_t i, const Group& group) {
        if (verdicts[i] == Verdict::differs) wrong.push_back(group);
        return verdicts[i] != Verdict::fine;
      });
      if (!wrong.empty() && blames < most_blames && blame(wrong)) {
        ++blames;
      } else if (!give_up_stranded(fused)) {
        break;
      }
    }
    for (const Group& group : wrong)
      note_failed_check(kernel_for(group), " did not give libtorch's bits");

    std::vector<Schedule> schedules;
    const auto add = [&](Schedule schedule) {
      std::set<const void*> homeless;
      if (auto real = placed(program_, std::move(schedule), renaming_, homeless))
        schedules.push_back(*std::move(real));
    };
    add(fused);
    const auto gathered = wishes_.gathers ? gather(program_, fused) : std::nullopt;
    if (gathered && !has_too_many_kernels(*gathered)) {
      compile_ahead(*gathered, false);
      Schedule kept = worth_gathering(*gathered, fused);
      if (kept.size() < fused.size()) add(std::move(kept));
    }
    return schedules;
  }

  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] Program take_program() && { return std::move(program_); }
  /// Why operators were left alone.
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }
  /// Those of the reasons that are faults of a generated kernel.
  [[nodiscard]] const std::vector<std::string>& failed_checks() const { return failed_checks_; }

 private:
  /// Each takes a core for a tenth of a second, or twice that with folds.
  static constexpr std::size_t most_kernels = 256;

  /// In microseconds. It stands for the time of a small kernel without folds, which is never timed.
  static constexpr double quickest_kernel = 1.5;

  enum class Verdict : std::uint8_t { fine, differs, rejected };

  static bool uses_little_of_much(const Operation& operation) {
    constexpr std::size_t much = std::size_t{128} << 20U;
    bool found = false;
    const auto look_at = [&](Range range, std::int64_t elements, at::ScalarType dtype) {
      found |= range.size() > much && 8 * elements * c10::elementSize(dtype) < range.size();
    };
    operation.call->for_each_tensor([&](const Strided& tensor) {
      look_at(tensor.range(), c10::multiply_integers(tensor.sizes), tensor.dtype);
    });
    for (Loop loop : operation.statements) {
      loop.for_each_view([&](const View& view) {
        if (view.choices > 1) look_at(range_of(loop.shape, view), loop.elements(), view.dtype);
      });
    }
    return found;
  }

  /// Makes `program_`, and a schedule in which each of its restated operations has a kernel.
  Schedule plan() {
    const PlanningRules rules{{platform_->card, !wishes_.fast, wishes_.repack},
                              wishes_.has_raw_launches,
                              wishes_.legal,
                              wishes_.spare_capacity};
    for (;;) {
      auto [program, renaming, fused] = planned(captured_, means_, rules);
      program_ = std::move(program);
      renaming_ = std::move(renaming);
      if (!std::exchange(has_conditions_, true))
        examiner_.assume(
            {!wishes_.fast, eviction_bytes(program_, platform_->card), platform_->card.processors});
      Schedule schedule = within_budget(std::move(fused));
      if (!give_up_stranded(schedule) && (wishes_.fast || !try_other_orders())) return schedule;
    }
  }

  /// The operation in a kernel of its own that stores all its results, if one can hold it.
  [[nodiscard]] std::optional<Group> alone(Time now) const {
    Statements statements = program_[now].statements;
    std::erase_if(statements, [](const Loop& loop) { return loop.has(Term::Kind::unknown); });
    for (Loop& loop : statements) {
      for (Store& store : loop.stores) store.last_use = forever;
    }
    Region region;
    if (!region.add(statements, now) || region.loops.empty() || !fits_kernel(region.loops))
      return std::nullopt;
    return Group{{std::move(region)}, true};
  }

  /// Checks each operation with folds alone, where no later rounding can hide that it adds in
  /// another order than libtorch. Those that do get their next order. Tells whether there were any.
  bool try_other_orders() {
    Schedule singles;
    bool any = false;
    for (Time now = 0; now < program_.size(); ++now) {
      if (program_[now].dead || program_[now].is_added || !has_folds(program_[now].statements))
        continue;
      if (std::optional<Group> single = alone(now)) {
        singles.push_back(*std::move(single));
      } else {
        means_[now] = Means::captured;
        any = true;
      }
    }
    examiner_.compile_ahead(sources_of(singles), {});
    for (const std::vector<std::size_t>& groups : by_cost(singles)) {
      workshop_->subject = kernel_for(singles[groups[0]]);
      const Result<std::string> fault = examiner_.fault_of(singles[groups[0]], /*is_exact=*/true);
      if (fault && fault->empty()) continue;
      if (!fault) note_failure(singles[groups[0]], fault.error());
      for (const std::size_t i : groups) {
        Operation& operation = captured_[singles[i].last()];
        if (++operation.rule == orders_of(*operation.call, platform_->card).size() && fault)
          note("libtorch's kernel for some calls of ", operation.call->name,
               " adds in another order");
      }
      any = true;
    }
    return any;
  }

  /// Takes each gathered kernel apart again that fails, or is slower than its parts in `fused`.
  Schedule worth_gathering(Schedule gathered, const Schedule& fused) {
    const std::vector<Verdict> verdicts = judge(gathered, false);
    std::map<Time, const Group*> parts;
    for (const Group& group : fused) parts[group.last()] = &group;
    Schedule kept;
    for (std::size_t i = 0; i < gathered.size(); ++i) {
      Schedule apart;
      double microseconds = 0;
      for (const Region& region : gathered[i].regions) {
        const Group& part = apart.emplace_back(*parts.at(region.operations.back()));
        microseconds += part.folds() ? part.microseconds : quickest_kernel;
      }
      if (verdicts[i] == Verdict::fine &&
          (gathered[i].microseconds <= microseconds || wishes_.forced))
        apart = {std::move(gathered[i])};
      kept.insert(kept.end(), apart.begin(), apart.end());
    }
    return kept;
  }

  /// Gives the restated operations that have no kernel their next `Means`. Those with folds go
  /// first, since the others may then do without them. Tells whether there were any.
  bool give_up_stranded(const Schedule& schedule) {
    for (const bool folds : {true, false}) {
      bool any = false;
      for (const Group& group : schedule) {
        const Operation& operation = program_[group.last()];
        if (group.generated || !operation.restated || has_folds(operation.statements) != folds)
          continue;
        const bool may_use_library =
            folds && wishes_.fast && !operation.library && !operation.is_added;
        means_[group.last()] = may_use_library ? Means::library : Means::captured;
        any = true;
      }
      if (any) return true;
    }
    return false;
  }

  /// For each distinct kernel, the number of operations that it serves.
  std::map<std::string, std::size_t> uses_of(const Schedule& schedule) {
    std::map<std::string, std::size_t> uses;
    for (const Group& group : schedule) {
      if (group.generated) uses[examiner_.source_of(group)] += group.operations().size();
    }
    uses.erase("");
    return uses;
  }

  std::vector<std::string> sources_of(const Schedule& schedule) {
    std::vector<std::string> sources;
    for (const auto& [source, uses] : uses_of(schedule)) sources.push_back(source);
    return sources;
  }

  bool has_too_many_kernels(const Schedule& schedule) {
    return schedule.size() > most_kernels && uses_of(schedule).size() > most_kernels;
  }

  Schedule within_budget(Schedule schedule) {
    if (!has_too_many_kernels(schedule)) return schedule;
    const auto uses = uses_of(schedule);
    std::vector<std::pair<std::string, std::size_t>> ranked(uses.begin(), uses.end());
    std::stable_sort(ranked.begin(), ranked.end(),
                     [](auto& a, auto& b) { return a.second > b.second; });
    const std::map<std::string, std::size_t> rest(ranked.begin() + most_kernels, ranked.end());
    note("of ", uses.size(), " different kernels only the ", most_kernels,
         " that save most were made");
    return without(std::move(schedule), [&](std::size_t /*index*/, const Group& group) {
      return rest.contains(examiner_.source_of(group));
    });
  }

  /// For each distinct kernel with folds, the indices of its groups. The costliest come first.
  [[nodiscard]] std::vector<std::vector<std::size_t>> by_cost(const Schedule& schedule) const {
    std::map<std::uint64_t, std::pair<double, std::vector<std::size_t>>> kernels;
    for (std::size_t i = 0; i < schedule.size(); ++i) {
      if (!schedule[i].generated || !schedule[i].folds()) continue;
      auto& [cost, groups] = kernels[schedule[i].digest(program_)];
      cost += launch_cost + cost_of(schedule[i].loops());
      groups.push_back(i);
    }
    std::vector<std::pair<double, std::vector<std::size_t>>> ranked;
    for (auto& [digest, kernel] : kernels) ranked.push_back(std::move(kernel));
    std::ranges::sort(ranked, std::greater{});
    std::vector<std::vector<std::size_t>> order;
    for (auto& [cost, groups] : ranked) order.push_back(std::move(groups));
    return order;
  }

  /// Has the kernels of `all` compiled side by side, with those of its gathered form if it
  /// `gathers`.
  void compile_ahead(Schedule all, bool gathers) {
    if (!workshop_->is_open()) return;
    const std::optional<Schedule> gathered = gathers ? gather(program_, all) : std::nullopt;
    if (gathered && !has_too_many_kernels(*gathered))
      all.insert(all.end(), gathered->begin(), gathered->end());
    std::vector<const Group*> costliest;
    for (const std::vector<std::size_t>& groups : by_cost(all))
      costliest.push_back(&all[groups[0]]);
    examiner_.compile_ahead(sources_of(all), costliest);
  }

  /// One for each group. Gives those with folds their tactics or algorithms. If they are judged
  /// `by_speed`, they have to beat libtorch's kernels.
  std::vector<Verdict> judge(Schedule& schedule, bool by_speed) {
    std::vector<Verdict> verdicts(schedule.size(), Verdict::fine);
    for (const std::vector<std::size_t>& groups : by_cost(schedule)) {
      const auto [verdict, tuned] = judge_folds(schedule[groups[0]], by_speed);
      for (const std::size_t i : groups) {
        verdicts[i] = verdict;
        schedule[i].tactic = tuned.tactic.value_or(Tactic{});
        schedule[i].algorithm = tuned.algorithm.value_or(Algorithm{});
        schedule[i].microseconds = tuned.microseconds;
      }
    }
    for (std::size_t i = 0; i < schedule.size(); ++i) {
      if (schedule[i].generated && !schedule[i].folds()) verdicts[i] = judge_pointwise(schedule[i]);
    }
    return verdicts;
  }

  std::pair<Verdict, Tuned> judge_folds(const Group& group, bool by_speed) {
    workshop_->subject = kernel_for(group);
    const Result<Tuned> tuned = examiner_.tune(group);
    if (!tuned) {
      note_failure(group, tuned.error());
      return {Verdict::rejected, {}};
    }
    const bool has_choice = tuned->tactic || tuned->algorithm;
    // Its folds have libtorch's bits when they are alone, so a pointwise rule may be to blame.
    if (!wishes_.fast && !has_choice && !tuned->fault.empty()) return {Verdict::differs, {}};
    if (!tuned->obstacle.empty()) note(kernel_for(group), " ", tuned->obstacle);
    if (!tuned->fault.empty()) note_failed_check(kernel_for(group), " ", tuned->fault);
    const bool loses = by_speed && tuned->microseconds + time_of_copies(group) > tuned->rival;
    if (loses) note(kernel_for(group), " was not the fastest");
    return {has_choice && !loses ? Verdict::fine : Verdict::rejected, *tuned};
  }

  /// An estimate for the copies that have been added for the group, in microseconds.
  [[nodiscard]] double time_of_copies(const Group& group) const {
    double bytes = 0;
    for (const Time member : group.operations()) {
      for (const Operation& added : added_before(program_, member)) {
        for (const Range range : added.task.reads) bytes += 2 * static_cast<double>(range.size());
      }
    }
    return bytes / bytes_in_microsecond;
  }

  /// A product with few terms has no fold, but need not have eager's bits either.
  Verdict judge_pointwise(const Group& group) {
    const auto is_product = [&](Time member) {
      return fold_rule(*program_[member].call) != nullptr;
    };
    const bool is_exact = std::ranges::none_of(group.regions, [&](const Region& region) {
      return std::ranges::any_of(with_recomputed(program_, region), is_product);
    });
    workshop_->subject = kernel_for(group);
    const Result<std::string> fault = examiner_.fault_of(group, is_exact);
    if (!fault) return note_failure(group, fault.error()), Verdict::rejected;
    if (fault->empty()) return Verdict::fine;
    if (is_exact) return Verdict::differs;
    return note_failed_check(kernel_for(group), " ", *fault), Verdict::rejected;
  }

  /// Tries each operation of the `wrong` groups alone, and gives those that fail their next rule.
  /// Tells whether there were any.
  bool blame(const std::vector<Group>& wrong) {
    Schedule singles;
    for (const Group& group : wrong) {
      for (const Time member : group.operations()) {
        if (has_folds(program_[member].statements)) continue;
        if (std::optional<Group> single = alone(member)) singles.push_back(*std::move(single));
      }
    }
    singles = within_budget(std::move(singles));
    compile_ahead(singles, false);
    const std::vector<Verdict> verdicts = judge(singles, false);
    for (std::size_t i = 0; i < singles.size(); ++i) {
      if (verdicts[i] == Verdict::fine) continue;
      Operation& operation = captured_[singles[i].last()];
      if (operation.is_added) {
        means_[singles[i].last()] = Means::captured;
        note_failed_check("a copy for a convolution did not give libtorch's bits");
        continue;
      }
      const at::ScalarType dtype = singles[i].regions[0].loops.back().stores[0].view.dtype;
      choose_rule(operation, operation.rule + 1);
      if (operation.statements.empty())
        note_failed_check("no rule gives libtorch's bits for ", operation.name, " in ", dtype);
    }
    return std::ranges::count(verdicts, Verdict::fine) < std::ssize(verdicts);
  }

  [[nodiscard]] std::string kernel_for(const Group& group) const {
    return (group.library(program_) ? "a library's kernel for " : "a kernel for ") +
           c10::Join(", ", group.names(program_));
  }

  template <class... Parts>
  void note(const Parts&... parts) {
    std::string text = c10::str("not fused: ", parts...);
    if (notes_.size() < 16 && std::find(notes_.begin(), notes_.end(), text) == notes_.end()) {
      notes_.push_back(std::move(text));
    }
  }

  template <class... Parts>
  void note_failed_check(const Parts&... parts) {
    note(parts...);
    failed_checks_.push_back(c10::str(parts...));
  }

  void note_failure(const Group& group, const Error& error) {
    const bool could_run =
        error.code() != Errc::out_of_memory && error.code() != Errc::library_not_found;
    could_run ? note_failed_check(kernel_for(group), ": ", error.message()) : note(error.message());
  }

  Program captured_;
  Wishes wishes_;
  /// One for each operation.
  std::vector<Means> means_;
  Program program_;
  Renaming renaming_;
  const Platform* platform_;
  Workshop* workshop_;
  Examiner examiner_;
  /// The examiner has been told how to time. The first plan decides that, so that it never changes.
  bool has_conditions_ = false;
  std::vector<std::string> failed_checks_;
  std::vector<std::string> notes_;
};

}  // namespace reprise::detail
