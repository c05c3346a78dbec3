#pragma once

// Chooses how a group with folds runs, by timing our tactics, a library's algorithms and libtorch's
// own kernels. Each timing and each check is an errand of its own, so that none takes long.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "reprise/codegen/tactics.hpp"
#include "reprise/optimize/kernel_check.hpp"
#include "reprise/optimize/library_call.hpp"
#include "reprise/optimize/timing.hpp"
#include "reprise/optimize/workshop.hpp"
#include "reprise/state/compare.hpp"

namespace reprise::detail {

/// The kernel store keeps these.
struct Tuned {
  /// The fastest of its kind that has passed its check. Neither if there is none.
  std::optional<Tactic> tactic{};
  std::optional<Algorithm> algorithm{};
  double microseconds = 0;
  /// The microseconds with the next `Means`.
  double rival = infinity;
  /// The reason why no candidate could be tried.
  std::string obstacle{};
  /// How a candidate has failed its check.
  std::string fault{};
};

/// What the choice for a group depends on, besides the group and the machine.
struct TuningConditions {
  /// Kernels have to give eager's bits.
  bool is_exact = false;
  /// As for `time_on`.
  std::int64_t eviction = 0;
  std::int64_t processors = 1;
};

/// It needs an open workshop.
class Tuner {
 public:
  Tuner(Workshop& workshop, const Program& program) : workshop_(&workshop), program_(&program) {}

  /// The kernels of the `tactics` have been compiled, and the likeliest comes first.
  [[gnu::cold]] Tuned tune_tactics(const Group& group, const std::vector<Tactic>& tactics) {
    auto timed = fastest_first(tactics, [&](const Tactic& tactic) {
      return time(group, [&](Rehearsal& on) {
        return [kernel = std::make_shared<BoundKernel>(plan_launch(on.loops(), tactic),
                                                       on.device().index())] {
          (*kernel)(/*early=*/true);
        };
      });
    });
    if (tactics[0].pipeline || tactics[0].attention) {
      std::ranges::stable_sort(timed, {}, [&, loops = group.loops()](const auto& each) {
        const auto& [took, tactic] = each;
        const std::int64_t blocks = plan_launch(loops, tactic).blocks;
        return took + hidden_cost(tactic, blocks, took, conditions.processors);
      });
    }

    // The regions of a gathered kernel have been compared one by one.
    const double plain = group.regions.size() == 1 ? time_apart(group, timed[0].first) : infinity;
    Tuned tuned;
    for (const auto& [took, tactic] : timed) {
      const auto fault = workshop_->on_device([&, own = tactic](Sampler& sampler) {
        return fault_of_kernel(sampler, *program_, group, own, conditions.is_exact);
      });
      if (!fault) return {tactic, {}, took, plain, {}, tuned.fault};
      tuned.fault = *fault;
    }
    return tuned;
  }

  [[gnu::cold]] Tuned tune_library(const Group& group, const LibraryForm& form) {
    constexpr std::size_t most_checks = 3;
    const auto timed = fastest_algorithms(group, form);
    if (timed.empty()) return {.obstacle = "has no algorithm for these tensors"};
    Tuned tuned;
    for (const auto& [took, algorithm] :
         std::span{timed}.first(std::min(timed.size(), most_checks))) {
      const auto fault = workshop_->on_device([&, own = algorithm](Sampler& sampler) {
        return inaccuracy(sampler, *program_, group,
                          [&](Rehearsal& on) { LibraryCall{form, on.device(), on}.enqueue(own); });
      });
      // Its captured nodes would take the layout from its neighbours too.
      if (!fault)
        return {{}, algorithm, took, (form.call->captured ? 1.1 : 1) * time_apart(group, 0)};
      tuned.fault = *fault;
    }
    return tuned;
  }

  TuningConditions conditions;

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
      Rehearsal rehearsal{sampler, *program_, group, Sample::ordinary, Rehearsal::timing};
      return work(sampler, rehearsal);
    });
  }

  double time(const Group& group, Binder bind) {
    return rehearse(group, [&](Sampler& sampler, Rehearsal& on) {
      return time_on(sampler, on, conditions.eviction, bind);
    });
  }

  /// Some `ways` with their microseconds. One that this card cannot launch, or has no memory for,
  /// leaves the others to choose from. This throws if none is left.
  template <class Way, class Time>
  std::vector<std::pair<double, Way>> fastest_first(const std::vector<Way>& ways,
                                                    const Time& time_of) {
    std::vector<std::pair<double, Way>> timed;
    for (std::size_t i = 0; i < ways.size() && (timed.empty() || has_time()); ++i) {
      try {
        timed.emplace_back(time_of(ways[i]), ways[i]);
      } catch (const std::exception&) {
        if (timed.empty() && i + 1 == ways.size()) throw;
      }
    }
    std::ranges::stable_sort(timed, {}, &std::pair<double, Way>::first);
    return timed;
  }

  std::vector<std::pair<double, Algorithm>> fastest_algorithms(const Group& group,
                                                               const LibraryForm& form) {
    constexpr std::size_t most_algorithms = 10;
    const std::vector<Algorithm> algorithms = rehearse(group, [&](Sampler&, Rehearsal& on) {
      return LibraryCall{form, on.device(), on}.algorithms(has_time() ? most_algorithms : 1);
    });
    if (algorithms.empty()) return {};
    return fastest_first(algorithms, [&](const Algorithm& algorithm) {
      return rehearse(group, [&](Sampler& sampler, Rehearsal& rehearsal) {
        // cuDNN is too slow to plan a call for each copy of the weights, which are small anyway.
        const std::int64_t eviction = is_convolution(*form.call) ? 0 : conditions.eviction;
        return time_on(sampler, rehearsal, eviction, [&](Rehearsal& on) {
          return [&, call = std::make_shared<LibraryCall>(form, on.device(), on)] {
            call->enqueue(algorithm);
          };
        });
      });
    });
  }

  /// The time of libtorch's kernels for the folds, and an estimate for one that does the rest.
  /// A library's call counts instead where it could be what gets below the time `to_beat`.
  double time_apart(const Group& group, double to_beat) {
    constexpr double quickest_call = 8;
    double rest = 0;
    std::vector<Time> folds;
    for (const Time now : with_recomputed(*program_, group.regions[0])) {
      const Statements& statements = (*program_)[now].statements;
      if (has_folds(statements)) {
        folds.push_back(now);
      } else {
        rest = std::max(rest, (launch_cost + cost_of(statements)) / bytes_in_microsecond);
      }
    }
    double total = rest;
    for (const Time now : folds) {
      double own = time(group, [&, &call = *(*program_)[now].call](Rehearsal& on) {
        return [&call, arguments = on.arguments_of(call)] {
          std::vector<c10::IValue> stack = arguments;
          call.run(stack);
        };
      });
      const std::optional<LibraryForm> form = library_form(*program_, {now});
      if (form && !conditions.is_exact &&
          to_beat > rest + (quickest_call * static_cast<double>(folds.size())))
        quietly([&] { own = std::min(own, fastest_algorithms(group, *form).at(0).first); });
      total += own;
    }
    return total;
  }

  Workshop* workshop_;
  const Program* program_;
  Clock::duration spent_{};
};

}  // namespace reprise::detail
