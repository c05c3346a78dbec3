#pragma once

// Takes the plain graphs of a `Graphed` towards their optimized ones: a little after each call, or
// all the way in `prepare`. The graphs themselves are replaced by the next capture.

#include <algorithm>
#include <chrono>
#include <memory>
#include <mutex>
#include <vector>

#include "reprise/cache/admitted_call.hpp"
#include "reprise/cache/cache_state.hpp"

namespace reprise::detail {

/// Runs the checks and timings that `unfinished` waits for just now, if there are any.
inline void serve_errands(const Unfinished& unfinished, Optimization::Clock::duration slice) {
  if (!unfinished.optimization->job().has_errand()) return;
  unfinished.optimization->serve(*open_context(unfinished.device), slice);
}

/// Comes after a call that has launched plain graphs, and has left the gate. It never waits for
/// another thread. It throws only if the device has failed, which loses the results of the call
/// too.
[[gnu::cold]] inline void refine_after(AdmittedCall& call, CacheState& state) {
  const auto is_done = [](const Unfinished& each) { return each.optimization->is_done(); };
  const auto waits = [](const Unfinished& each) { return each.optimization->job().has_errand(); };
  if (!state.budget.can_optimize()) return;

  const auto& all = call.unfinished;
  const auto done = std::ranges::find_if(all, is_done);
  const bool is_fast = state.options.capture.numerics == Numerics::fast;
  if (!is_fast && done != all.end()) {
    done->optimization->is_due = true;
  } else if (std::ranges::all_of(all, is_done)) {
    // Otherwise a call would have neither eager's bits nor those that it will have in the end.
    for (const Unfinished& each : all) each.optimization->is_due = true;
  } else if (const auto next = std::ranges::find_if(all, waits); next != all.end()) {
    const CaptureLock right{std::try_to_lock};
    if (!right.owns() || !call.patience.allows_step()) return;
    const Timer timer;
    serve_errands(*next, std::chrono::milliseconds{5});
    state.budget.on_optimizing(timer.elapsed());
  }
}

/// The optimizations that `prepare` has started. They all compile at once, while this thread serves
/// the errands of whichever has some.
class Backlog {
 public:
  Backlog() = default;
  explicit Backlog(Unfinished only) : all_{std::move(only)} {}

  /// Takes over those of the table's graphs that are new to it, and gives the number of all so far.
  std::size_t collect(CacheState& state) {
    const std::scoped_lock lock{state.mutex};
    for (const Unfinished& each : state.table.unfinished()) {
      if (std::ranges::count(all_, each.optimization, &Unfinished::optimization) == 0)
        all_.push_back(each);
    }
    return all_.size();
  }

  /// Lets the jobs go on, without waiting for any.
  void serve_waiting() {
    for (const Unfinished& each : all_) serve_errands(each, slice);
  }

  /// Waits until the first `count` are done, so that their graphs can be replaced.
  void finish(std::size_t count) {
    std::vector<const Job*> jobs;
    for (const Unfinished& each : all_) jobs.push_back(&each.optimization->job());
    for (; finished_ < count; ++finished_) {
      Optimization& awaited = *all_[finished_].optimization;
      while (const auto next = Job::next_errand(awaited.job(), jobs))
        serve_errands(all_[*next], slice);
      awaited.is_due = !awaited.is_abandoned;
    }
  }

 private:
  /// Other threads may capture between two slices.
  static constexpr std::chrono::milliseconds slice{100};

  std::vector<Unfinished> all_;
  std::size_t finished_ = 0;
};

}  // namespace reprise::detail
