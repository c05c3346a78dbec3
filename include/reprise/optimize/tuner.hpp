#pragma once

// Chooses how a group with folds runs, by timing our tactics, a library's algorithms and libtorch's
// own kernels. Each timing and each check is an errand of its own, so that none takes long.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/codegen/tactics.hpp"
#include "reprise/cuda/stopwatch.hpp"
#include "reprise/optimize/kernel_check.hpp"
#include "reprise/optimize/library_call.hpp"
#include "reprise/optimize/workshop.hpp"
#include "reprise/state/compare.hpp"

namespace reprise::detail {

/// The kernel store keeps these.
struct Tuned {
  /// The fastest of its kind that is accurate enough. Neither if there is none.
  std::optional<Tactic> tactic{};
  std::optional<Algorithm> algorithm{};
  /// The next `Means` is faster still.
  bool slower = false;
  /// The reason why no candidate could be tried.
  std::string obstacle{};
  /// How a candidate has failed its check.
  std::string fault{};
};

/// It needs an open workshop.
class Tuner {
 public:
  Tuner(Workshop& workshop, const Program& program) : workshop_(&workshop), program_(&program) {}

  /// The kernels of the `tactics` have been compiled, and the likeliest comes first.
  [[gnu::cold]] Tuned tune_tactics(const Group& group, const std::vector<Tactic>& tactics) {
    const auto kernel_for = [](Rehearsal& on, const Tactic& tactic) {
      return BoundKernel{plan_launch(on.loops(), tactic), on.device().index()};
    };
    const auto timed = fastest_first(group, tactics, [&](Rehearsal& on, const Tactic& tactic) {
      BoundKernel kernel = kernel_for(on, tactic);
      return device_time([&] { kernel(); });
    });
    // The regions of a gathered kernel have been compared one by one.
    const double plain = group.regions.size() == 1 ? time_apart(group, timed[0].first) : infinity;
    Tuned tuned;
    for (const auto& [time, tactic] : timed) {
      const auto fault =
          fault_of(group, [&, own = tactic](Rehearsal& on) { kernel_for(on, own)(); });
      if (!fault) return {tactic, {}, time > plain, {}, tuned.fault};
      tuned.fault = *fault;
    }
    return tuned;
  }

  [[gnu::cold]] Tuned tune_library(const Group& group, const LibraryForm& form) {
    const auto best = fastest_algorithm(group, form);
    if (!best) return {.obstacle = "has no algorithm for these tensors"};
    const auto fault = fault_of(
        group, [&](Rehearsal& on) { LibraryCall{form, on.device(), &on}.enqueue(best->second); });
    if (fault) return {.fault = *fault};
    // Its captured nodes would take the layout from its neighbours too.
    return {.algorithm = best->second,
            .slower = best->first > (form.call->captured ? 1.1 : 1) * time_apart(group, 0)};
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// Once the timings for one graph have taken this long, each group gets its likeliest candidate.
  static constexpr std::chrono::seconds tuning_time{3};

  [[nodiscard]] bool has_time() const { return spent_ < tuning_time; }

  /// One errand on ordinary samples.
  template <class F>
  auto rehearse(const Group& group, const F& work) {
    return workshop_->on_device([&](Sampler& sampler) {
      const auto account = finally([&, start = Clock::now()] { spent_ += Clock::now() - start; });
      Rehearsal rehearsal{sampler, *program_, group, Sample::ordinary, 0};
      return work(rehearsal);
    });
  }

  std::optional<std::string> fault_of(const Group& group, Candidate candidate) {
    return workshop_->on_device(
        [&](Sampler& sampler) { return inaccuracy(sampler, *program_, group, candidate); });
  }

  /// Some `ways` with their microseconds. One that this card cannot launch, or has no memory for,
  /// leaves the others to choose from. This throws if none is left.
  template <class Way, class Time>
  std::vector<std::pair<double, Way>> fastest_first(const Group& group,
                                                    const std::vector<Way>& ways,
                                                    const Time& time_of) {
    std::vector<std::pair<double, Way>> timed;
    for (std::size_t i = 0; i < ways.size() && (timed.empty() || has_time()); ++i) {
      try {
        timed.emplace_back(rehearse(group, [&](Rehearsal& on) { return time_of(on, ways[i]); }),
                           ways[i]);
      } catch (const std::exception&) {
        if (timed.empty() && i + 1 == ways.size()) throw;
      }
    }
    std::ranges::stable_sort(timed, {}, &std::pair<double, Way>::first);
    return timed;
  }

  std::optional<std::pair<double, Algorithm>> fastest_algorithm(const Group& group,
                                                                const LibraryForm& form) {
    constexpr std::size_t most_algorithms = 10;
    const std::vector<Algorithm> algorithms = rehearse(group, [&](Rehearsal& on) {
      return LibraryCall{form, on.device(), &on}.algorithms(has_time() ? most_algorithms : 1);
    });
    if (algorithms.empty()) return std::nullopt;
    return fastest_first(group, algorithms, [&](Rehearsal& on, const Algorithm& algorithm) {
      LibraryCall call{form, on.device(), &on};
      return device_time([&] { call.enqueue(algorithm); });
    })[0];
  }

  /// The time of libtorch's kernels for the folds, and an estimate for one that does the rest.
  /// A library's call counts instead where it could be what gets below the time `to_beat`.
  double time_apart(const Group& group, double to_beat) {
    constexpr double bytes_in_microsecond = 2e6;
    constexpr double quickest_call = 8;
    double rest = 0;
    std::vector<Time> folds;
    for (const Time now : group.operations()) {
      const Statements& statements = (*program_)[now].statements;
      if (has_folds(statements)) {
        folds.push_back(now);
      } else {
        rest = std::max(rest, (launch_cost + cost_of(statements)) / bytes_in_microsecond);
      }
    }
    double time = rest;
    for (const Time now : folds) {
      double own = rehearse(group, [&, &call = *(*program_)[now].call](Rehearsal& on) {
        const std::vector<c10::IValue> arguments = on.arguments_of(call);
        return device_time([&] {
          std::vector<c10::IValue> stack = arguments;
          call.run(stack);
        });
      });
      const std::optional<LibraryForm> form = library_form(*program_, {now});
      if (form && to_beat > rest + (quickest_call * static_cast<double>(folds.size())))
        quietly([&] { own = std::min(own, fastest_algorithm(group, *form).value().first); });
      time += own;
    }
    return time;
  }

  Workshop* workshop_;
  const Program* program_;
  Clock::duration spent_{};
};

}  // namespace reprise::detail
