#pragma once

// Chooses how a group with folds runs, by timing our tactics, a library's algorithms and libtorch's
// own kernels.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/codegen/tactics.hpp"
#include "reprise/optimize/kernel_check.hpp"
#include "reprise/optimize/library_call.hpp"
#include "reprise/program/restating.hpp"
#include "reprise/state/compare.hpp"

namespace reprise::detail {

/// What a capture may spend on compiling tactics other than each kernel's likeliest, and again on
/// timing them.
inline constexpr std::chrono::seconds tuning_time{3};

/// Lets a test have the likeliest tactics, or libraries' calls, whether or not they are the
/// fastest.
inline std::optional<Means>& means_for_testing() {
  static std::optional<Means> means;
  return means;
}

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

/// Its choices are kept for the process, under the `CaptureLock`.
class Tuner {
 public:
  explicit Tuner(Sampler& sampler)
      : sampler_(&sampler), device_(sampler.device().index()), card_(card_of(device_)) {}

  /// The sources that `tune` would like, the likeliest first. None if it needs no more.
  const std::vector<std::string>& sources_of(const Program& program, const Group& group) {
    return entry(program, group).sources;
  }

  /// Tries those that have been compiled. The host waits.
  [[gnu::cold]] const Tuned& tune(const Program& program, const Group& group) {
    Entry& known = entry(program, group);
    const auto start = Clock::now();
    deadline_ = start + left_;
    const auto account = finally([&] { left_ -= Clock::now() - start; });
    const std::optional<LibraryForm> form = group.library(program);
    if (!known.tuned) {
      known = {.tuned = form ? tune_library(program, group, *form)
                             : tune_tactics(program, group, known)};
    } else if (known.tuned->algorithm) {
      // Handles are a thread's own, and cannot be made during a capture.
      Rehearsal rehearsal{*sampler_, program, group, Sample::ordinary, 0};
      LibraryCall{*form, sampler_->device(), &rehearsal}.enqueue(*known.tuned->algorithm);
    }
    return *known.tuned;
  }

  /// Of a library's group that `tune` has found one for.
  const Algorithm& algorithm_of(const Program& program, const Group& group) {
    return entry(program, group).tuned.value().algorithm.value();
  }

 private:
  using Clock = FusedKernels::Clock;

  struct Entry {
    std::vector<Tactic> tactics{};
    std::vector<std::string> sources{};
    std::optional<Tuned> tuned{};
  };

  [[nodiscard]] bool has_time() const { return Clock::now() < deadline_; }

  Entry& entry(const Program& program, const Group& group) {
    static auto* const entries = new std::map<std::uint64_t, Entry>;
    const std::vector<Loop> loops = group.loops();
    const bool library = group.library(program).has_value();
    const auto [found, fresh] = entries->try_emplace(mix(group.digest(program), device_));
    Entry& known = found->second;
    for (const Tactic& tactic :
         fresh && !library ? tactics_for(loops, card_) : std::vector<Tactic>{}) {
      FusedLaunch launch = plan_launch(loops, tactic);
      if (std::cmp_greater(launch.shared_bytes, card_.shared_budget()) ||
          std::ranges::count(known.sources, launch.source) > 0)
        continue;
      known.tactics.push_back(tactic);
      known.sources.push_back(std::move(launch.source));
    }
    return known;
  }

  Tuned tune_tactics(const Program& program, const Group& group, const Entry& known) {
    if (known.tactics.empty()) return {.obstacle = "needs tensor cores that this card lacks"};
    std::vector<std::pair<double, Tactic>> timed;
    double plain = infinity;
    std::string refusal;
    {
      Rehearsal rehearsal{*sampler_, program, group, Sample::ordinary, 0};
      for (std::size_t i = 0; i < known.tactics.size(); ++i) {
        const Result<DeviceFunction>* compiled = FusedKernels::find(known.sources[i], device_);
        if (i > 0 && (compiled == nullptr || !*compiled)) continue;
        // A variant that this card cannot launch leaves the others to choose from.
        const Result<double> time = attempt(Errc::cuda_error, "", [&] {
          BoundKernel kernel{plan_launch(rehearsal.loops(), known.tactics[i]), device_};
          return timed.empty() || has_time() ? device_time([&] { kernel(); }) : infinity;
        });
        if (time) {
          timed.emplace_back(*time, known.tactics[i]);
        } else {
          sampler_->require_working_device("a kernel for " + c10::Join(", ", group.names(program)));
          refusal = time.error().message();
        }
      }
      if (timed.empty()) return {.obstacle = "could not be launched: " + refusal};
      // The regions of a gathered kernel have been compared one by one.
      const double best = std::ranges::min(timed, {}, &std::pair<double, Tactic>::first).first;
      if (group.regions.size() == 1) plain = time_apart(program, group, rehearsal, best);
    }
    std::ranges::stable_sort(timed, {}, &std::pair<double, Tactic>::first);
    Tuned tuned;
    for (const auto& [time, tactic] : timed) {
      const auto fault =
          inaccuracy(*sampler_, program, group, [&, own = tactic](Rehearsal& rehearsal) {
            BoundKernel{plan_launch(rehearsal.loops(), own), device_}();
          });
      if (!fault) return {tactic, {}, std::isfinite(time) && time > plain, {}, tuned.fault};
      tuned.fault = *fault;
    }
    return tuned;
  }

  Tuned tune_library(const Program& program, const Group& group, const LibraryForm& form) {
    std::optional<std::pair<double, Algorithm>> best;
    double plain = 0;
    {
      Rehearsal rehearsal{*sampler_, program, group, Sample::ordinary, 0};
      best = LibraryCall{form, sampler_->device(), &rehearsal}.fastest(has_time());
      plain = time_apart(program, group, rehearsal, 0);
    }
    if (!best) return {.obstacle = "is not among cuBLASLt's"};
    const auto fault = inaccuracy(*sampler_, program, group, [&](Rehearsal& rehearsal) {
      LibraryCall{form, sampler_->device(), &rehearsal}.enqueue(best->second);
    });
    if (fault) return {.fault = *fault};
    // Its captured nodes would take the layout from its neighbours too.
    return {.algorithm = best->second,
            .slower = best->first > (form.call->captured ? 1.1 : 1) * plain};
  }

  /// The time of libtorch's kernels for the folds, and an estimate for one that does the rest.
  /// A library's call counts instead where it could be what gets below the time `to_beat`.
  double time_apart(const Program& program, const Group& group, Rehearsal& rehearsal,
                    double to_beat) {
    constexpr double bytes_in_microsecond = 2e6;
    constexpr double quickest_call = 8;
    double rest = 0;
    std::vector<Time> folds;
    for (const Time now : group.operations()) {
      const Statements& statements = program[now].statements;
      if (has_folds(statements)) {
        folds.push_back(now);
      } else {
        rest = std::max(rest, (launch_cost + cost_of(statements)) / bytes_in_microsecond);
      }
    }
    double time = rest;
    for (const Time now : folds) {
      const Call& call = *program[now].call;
      const std::vector<c10::IValue> arguments = rehearsal.arguments_of(call);
      double own = device_time([&] {
        std::vector<c10::IValue> stack = arguments;
        call.run(stack);
      });
      const std::optional<LibraryForm> form = library_form(program, {now});
      if (form && to_beat > rest + (quickest_call * static_cast<double>(folds.size()))) {
        quietly([&] {
          own = std::min(
              own,
              LibraryCall{*form, sampler_->device(), &rehearsal}.fastest(has_time()).value().first);
        });
      }
      time += own;
    }
    return time;
  }

  Sampler* sampler_;
  c10::DeviceIndex device_;
  Card card_;
  Clock::duration left_ = tuning_time;
  Clock::time_point deadline_;
};

}  // namespace reprise::detail
