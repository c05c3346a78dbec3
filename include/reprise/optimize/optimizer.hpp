#pragma once

// From a program to schedules whose kernels are compiled and checked: for libtorch's bits, or if
// they have folds for its accuracy.

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "reprise/optimize/failed_check.hpp"
#include "reprise/optimize/frozen.hpp"
#include "reprise/optimize/habits.hpp"
#include "reprise/optimize/tuner.hpp"
#include "reprise/program/restating.hpp"

namespace reprise::detail {

/// Lets a test prove that it notices an illegal kernel.
inline Legality& legality_for_testing() {
  static Legality legal = is_legal;
  return legal;
}

class Optimizer {
 public:
  /// Unless it `may_compile`, it throws `KernelsMissing` for kernels that the process lacks.
  /// `frozen` may be null.
  Optimizer(Program program, CaptureContext& context, bool may_compile, bool fast, Frozen* frozen)
      : captured_(std::move(program)),
        means_(captured_.size(), means_for_testing().value_or(Means::generated)),
        sampler_(context),
        may_compile_(may_compile),
        fast_(fast),
        frozen_(frozen) {
    for (std::size_t i = 0; i < captured_.size(); ++i) {
      Operation& operation = captured_[i];
      if (!operation.call || !has_own_rule(operation) || !uses_little_of_much(*operation.call))
        continue;
      operation.statements.clear();
      means_[i] = Means::captured;
      note(operation.name, " uses little of a large tensor, all of which a check would copy");
    }
  }

  /// The fused schedule, and then a gathered one if that is wanted and differs.
  [[gnu::cold]] std::vector<Schedule> run(bool gathers) {
    constexpr int most_blames = 2;
    constexpr int most_rounds = 8;
    if (fast_) learn_habits(captured_, sampler_.device(), card_of(sampler_.device().index()));
    Schedule fused;
    std::vector<Group> wrong;
    for (int round = 1, blames = 0;; ++round) {
      if (round == most_rounds && std::exchange(fast_, false)) note("too many fast kernels failed");
      fused = planned();
      const std::optional<Schedule> likely = gathers ? gather(program_, fused) : std::nullopt;
      compile(fused, likely.value_or(Schedule{}));
      // Giving an operator back changes its neighbours' kernels, which could go on for long.
      const bool by_speed = round - blames <= 3 && !means_for_testing();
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

    std::vector<Schedule> schedules{fused};
    if (auto gathered = gathers ? gather(program_, fused) : std::nullopt) {
      if (uses_of(*gathered).size() > most_kernels) return schedules;
      compile(*gathered, {});
      const auto fine = [](Verdict verdict) { return verdict == Verdict::fine; };
      if (std::ranges::all_of(judge(*gathered, false), fine))
        schedules.push_back(*std::move(gathered));
    }
    return schedules;
  }

  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] Tuner& tuner() { return tuner_; }
  [[nodiscard]] Program take_program() && { return std::move(program_); }
  /// Why operators were left alone.
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

 private:
  /// Each takes a core for a tenth of a second, or twice that with folds.
  static constexpr std::size_t most_kernels = 256;

  enum class Verdict : std::uint8_t { fine, differs, rejected };

  static bool uses_little_of_much(const Call& call) {
    constexpr std::size_t much = std::size_t{128} << 20U;
    bool found = false;
    call.for_each_tensor([&](const Strided& tensor) {
      const std::size_t span = tensor.range().size();
      const std::size_t bytes =
          c10::multiply_integers(tensor.sizes) * c10::elementSize(tensor.dtype);
      found = found || (span > much && (8 * bytes < span || call.find("index") != nullptr));
    });
    return found;
  }

  /// Makes `program_`, and a schedule in which each of its restated operations has a kernel.
  Schedule planned() {
    Repack repack;
    if (frozen_ != nullptr) {
      repack = [&](const Strided& weight, const at::DimVector& strides) {
        std::optional<Strided> copy;
        if (frozen_->constants.contains(weight.range()))  // Without the memory, the weight serves.
          quietly([&] { copy = frozen_->copy_of(weight, strides); });
        return copy;
      };
    }
    for (;;) {
      program_ = fast_ ? restated(captured_, means_, repack) : captured_;
      find_last_uses(program_);
      Schedule schedule = within_budget(fuse(program_, legality_for_testing()));
      if (!give_up_stranded(schedule)) return schedule;
    }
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
        means_[group.last()] = folds && !operation.library ? Means::library : Means::captured;
        any = true;
      }
      if (any) return true;
    }
    return false;
  }

  /// The first source of a generated group, or none if it needs none any more.
  std::string source_of(const Group& group) {
    if (!group.folds()) return group.launch().source;
    const std::vector<std::string>& sources = tuner_.sources_of(program_, group);
    return sources.empty() ? "" : sources[0];
  }

  /// For each distinct kernel, the number of operations that it serves.
  std::map<std::string, std::size_t> uses_of(const Schedule& schedule) {
    std::map<std::string, std::size_t> uses;
    for (const Group& group : schedule) {
      if (group.generated) uses[source_of(group)] += group.operations().size();
    }
    uses.erase("");
    return uses;
  }

  Schedule within_budget(Schedule schedule) {
    const auto uses = uses_of(schedule);
    if (uses.size() <= most_kernels) return schedule;
    std::vector<std::pair<std::string, std::size_t>> ranked(uses.begin(), uses.end());
    std::stable_sort(ranked.begin(), ranked.end(),
                     [](auto& a, auto& b) { return a.second > b.second; });
    const std::map<std::string, std::size_t> rest(ranked.begin() + most_kernels, ranked.end());
    note("of ", uses.size(), " different kernels only the ", most_kernels,
         " that save most were made");
    return without(std::move(schedule), [&](std::size_t /*index*/, const Group& group) {
      return rest.contains(source_of(group));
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

  void compile(const Schedule& first, const Schedule& second) {
    KernelsMissing missing{{}, sampler_.device().index()};
    std::set<std::string> asked;
    const auto ask = [&](const std::string& source) {
      if (FusedKernels::find(source, missing.device) == nullptr && asked.insert(source).second)
        missing.sources.push_back(source);
    };
    Schedule all = first;
    if (uses_of(second).size() <= most_kernels) all.insert(all.end(), second.begin(), second.end());
    for (const auto& [source, uses] : uses_of(all)) ask(source);
    missing.needed = missing.sources.size();
    const auto kernels = by_cost(all);
    for (std::size_t rank = 1, more = means_for_testing() ? 0 : 1; std::exchange(more, 0) > 0;
         ++rank) {
      for (const std::vector<std::size_t>& groups : kernels) {
        const std::vector<std::string>& sources = tuner_.sources_of(program_, all[groups[0]]);
        if (rank < sources.size()) ask(sources[rank]), ++more;
      }
    }
    missing.time = may_compile_ ? compile_until_ - FusedKernels::Clock::now() : tuning_time;
    if (!missing.sources.empty() && !may_compile_) throw std::move(missing);
    missing.compile();
  }

  /// One for each group. Gives those with folds their tactics. If they are judged `by_speed`, they
  /// have to beat libtorch's kernels.
  std::vector<Verdict> judge(Schedule& schedule, bool by_speed) {
    std::vector<Verdict> verdicts(schedule.size(), Verdict::fine);
    const auto guarded = [&](const Group& group, c10::function_ref<Verdict()> work) {
      const Result<Verdict> verdict =
          attempt(Errc::cuda_error, "comparing a kernel with libtorch failed", work);
      if (!verdict) {
        sampler_.require_working_device(kernel_for(group));
        const Error& error = verdict.error();
        const bool could_run =
            error.code() != Errc::out_of_memory && error.code() != Errc::library_not_found;
        could_run ? note_failed_check(error.message()) : note(error.message());
      }
      return verdict ? *verdict : Verdict::rejected;
    };
    for (const std::vector<std::size_t>& groups : by_cost(schedule)) {
      const Group& group = schedule[groups[0]];
      Tuned tuned;
      const Verdict verdict = guarded(group, [&] {
        tuned = tuner_.tune(program_, group);
        if (!tuned.obstacle.empty()) note(kernel_for(group), " ", tuned.obstacle);
        if (!tuned.fault.empty()) note_failed_check(kernel_for(group), " ", tuned.fault);
        if (tuned.slower && by_speed) note(kernel_for(group), " was not the fastest");
        return (tuned.tactic || tuned.algorithm) && !(tuned.slower && by_speed) ? Verdict::fine
                                                                                : Verdict::rejected;
      });
      for (const std::size_t i : groups) {
        verdicts[i] = verdict;
        schedule[i].tactic = tuned.tactic.value_or(Tactic{});
      }
    }
    for (std::size_t i = 0; i < schedule.size(); ++i) {
      if (!schedule[i].generated || schedule[i].folds()) continue;
      verdicts[i] = guarded(schedule[i], [&] { return judge_pointwise(schedule[i]); });
    }
    return verdicts;
  }

  /// A product with one term has no fold, but need not have eager's bits either.
  Verdict judge_pointwise(const Group& group) {
    const auto is_product = [&](Time member) {
      return fold_rule(program_[member].name) != nullptr;
    };
    if (std::ranges::none_of(group.operations(), is_product))
      return gives_same_bits(sampler_, program_, group) ? Verdict::fine : Verdict::differs;
    const auto launch = [&](Rehearsal& on) {
      BoundKernel{plan_launch(on.loops()), sampler_.device().index()}();
    };
    const std::optional<std::string> fault = inaccuracy(sampler_, program_, group, launch);
    if (fault) note_failed_check(kernel_for(group), " ", *fault);
    return fault ? Verdict::rejected : Verdict::fine;
  }

  /// Tries each operation of the `wrong` groups alone, and gives those that fail their next rule.
  /// Tells whether there were any.
  bool blame(const std::vector<Group>& wrong) {
    Schedule singles;
    for (const Group& group : wrong) {
      for (const Time member : group.operations()) {
        Region alone;
        if (alone.add(program_[member].statements, member) && !alone.loops.empty())
          singles.push_back({{std::move(alone)}, true});
      }
    }
    singles = within_budget(std::move(singles));
    compile(singles, {});
    const std::vector<Verdict> verdicts = judge(singles, false);
    for (std::size_t i = 0; i < singles.size(); ++i) {
      if (verdicts[i] == Verdict::fine) continue;
      Operation& operation = captured_[singles[i].last()];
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
    failed_check_for_testing()(c10::str(parts...));
  }

  Program captured_;
  /// One for each operation.
  std::vector<Means> means_;
  Program program_;
  Sampler sampler_;
  Tuner tuner_{sampler_};
  bool may_compile_;
  bool fast_;
  Frozen* frozen_;
  FusedKernels::Clock::time_point compile_until_ = FusedKernels::Clock::now() + tuning_time;
  std::vector<std::string> notes_;
};

}  // namespace reprise::detail
