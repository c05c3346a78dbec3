#pragma once

// From a program to schedules whose kernels are compiled, and known to give libtorch's bits.

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/capture/kernel_check.hpp"
#include "reprise/kernel/fused_kernels.hpp"
#include "reprise/program/lift.hpp"
#include "reprise/program/passes.hpp"

namespace reprise::detail {

/// Lets a test prove that it notices an illegal kernel.
inline Legality& legality_for_testing() {
  static Legality legal = is_legal;
  return legal;
}

class Optimizer {
 public:
  /// Unless it `may_compile`, it throws `KernelsMissing` for kernels that the process lacks.
  Optimizer(Program program, CaptureContext& context, bool may_compile)
      : program_(std::move(program)),
        check_(context),
        device_(context.device().index()),
        may_compile_(may_compile) {
    find_last_uses(program_);
  }

  /// The fused schedule, and then a gathered one if that is wanted and differs.
  [[gnu::cold]] std::vector<Schedule> run(bool gathers) {
    constexpr int most_rounds = 3;
    Schedule fused;
    std::vector<Group> wrong;
    for (int round = 1;; ++round) {
      fused = within_budget(fuse(program_, legality_for_testing()));
      const std::optional<Schedule> likely = gathers ? gather(program_, fused) : std::nullopt;
      compile(fused, likely.value_or(Schedule{}));
      wrong.clear();
      fused = without(std::move(fused), [&](const Group& group) {
        const Verdict verdict = judge(group);
        if (verdict == Verdict::differs) wrong.push_back(group);
        return verdict != Verdict::equal;
      });
      if (wrong.empty() || round == most_rounds || !blame(wrong)) break;
    }
    for (const Group& group : wrong) {
      note("a kernel for ", c10::Join(", ", group.names(program_)),
           " did not give libtorch's bits");
    }

    std::vector<Schedule> schedules{fused};
    if (auto gathered = gathers ? gather(program_, fused) : std::nullopt) {
      if (sources_of(*gathered).size() > most_kernels) return schedules;
      compile(*gathered, {});
      const auto fine = [&](const Group& group) {
        return !group.generated || judge(group) == Verdict::equal;
      };
      if (std::all_of(gathered->begin(), gathered->end(), fine))
        schedules.push_back(*std::move(gathered));
    }
    return schedules;
  }

  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] Program take_program() && { return std::move(program_); }
  /// Why operators were left alone.
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

 private:
  /// Each takes a core for about a tenth of a second.
  static constexpr std::size_t most_kernels = 256;

  enum class Verdict : std::uint8_t { equal, differs, unknown };

  /// For each distinct kernel, the number of operations that it serves.
  static std::map<std::string, std::size_t> sources_of(const Schedule& schedule) {
    std::map<std::string, std::size_t> sources;
    for (const Group& group : schedule) {
      if (group.generated) sources[plan_launch(group.loops()).source] += group.operations().size();
    }
    return sources;
  }

  Schedule within_budget(Schedule schedule) {
    const auto sources = sources_of(schedule);
    if (sources.size() <= most_kernels) return schedule;
    std::vector<std::pair<std::string, std::size_t>> ranked(sources.begin(), sources.end());
    std::stable_sort(ranked.begin(), ranked.end(),
                     [](auto& a, auto& b) { return a.second > b.second; });
    const std::map<std::string, std::size_t> chosen(ranked.begin(), ranked.begin() + most_kernels);
    note("of ", sources.size(), " different kernels only the ", most_kernels,
         " that save most were made");
    return without(std::move(schedule), [&](const Group& group) {
      return !chosen.contains(plan_launch(group.loops()).source);
    });
  }

  void compile(const Schedule& first, const Schedule& second) {
    auto sources = sources_of(first);
    if (auto more = sources_of(second); more.size() <= most_kernels) sources.merge(more);
    KernelsMissing missing{{}, device_};
    for (const auto& [source, uses] : sources) {
      if (FusedKernels::find(source, device_) == nullptr) missing.sources.push_back(source);
    }
    if (!missing.sources.empty() && !may_compile_) throw std::move(missing);
    missing.compile();
  }

  Verdict judge(const Group& group) {
    const FusedLaunch launch = plan_launch(group.loops());
    const Result<bool> equal =
        attempt(Errc::cuda_error, "comparing a kernel with libtorch failed", [&] {
          return check_.passes(program_, group, launch,
                               or_throw(*FusedKernels::find(launch.source, device_)));
        });
    if (!equal) note(equal.error().message());
    return !equal ? Verdict::unknown : *equal ? Verdict::equal : Verdict::differs;
  }

  /// Tries each operation of the `wrong` groups alone, and gives those that fail their next rule.
  /// Tells whether there were any.
  bool blame(const std::vector<Group>& wrong) {
    Schedule singles;
    for (const Group& group : wrong) {
      for (const Time member : group.operations()) {
        Region alone;
        if (alone.add(program_[member].statements, member) && !alone.loops.empty()) {
          singles.push_back({{std::move(alone)}, true});
        }
      }
    }
    singles = within_budget(std::move(singles));
    compile(singles, {});
    bool any = false;
    for (const Group& single : singles) {
      if (!single.generated || judge(single) == Verdict::equal) continue;
      Operation& operation = program_[single.last()];
      const at::ScalarType dtype = operation.statements.back().stores[0].view.dtype;
      choose_rule(operation, operation.rule + 1);
      if (operation.statements.empty()) {
        note("no rule gives libtorch's bits for ", operation.name, " in ", dtype);
      }
      any = true;
    }
    find_last_uses(program_);
    return any;
  }

  template <class... Parts>
  void note(const Parts&... parts) {
    std::string text = c10::str("not fused: ", parts...);
    if (notes_.size() < 16 && std::find(notes_.begin(), notes_.end(), text) == notes_.end()) {
      notes_.push_back(std::move(text));
    }
  }

  Program program_;
  KernelCheck check_;
  c10::DeviceIndex device_;
  bool may_compile_;
  std::vector<std::string> notes_;
};

}  // namespace reprise::detail
