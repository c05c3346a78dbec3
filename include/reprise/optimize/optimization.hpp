#pragma once

// The background work that a plain graph waits for, and how much of it a capture does by itself.

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/optimize/workshop.hpp"
#include "reprise/torch/modes.hpp"

namespace reprise::detail {

/// Fills the kernel store with what the next capture of a body will need. Destroying it cancels
/// that, and does not wait.
class Optimization {
 public:
  using Clock = Job::Clock;

  /// A capture may need other kernels than the one before it, since it lays out its memory anew.
  static constexpr int most_rounds = 3;

  /// `work` runs on another thread, and may outlive this object. `earlier` may be null.
  Optimization(std::function<void(Workshop&)> work, const Optimization* earlier)
      : round_(earlier != nullptr ? earlier->round_ + 1 : 1),
        notebook_(std::make_shared<Workshop::Notebook>(notebook_after(earlier))),
        job_([notebook = notebook_, work = std::move(work)](Job::Control& control) {
          Workshop workshop{*notebook, control};
          work(workshop);
        }) {}

  /// What a workshop starts from, if it comes after `earlier`. That may be null.
  static Workshop::Notebook notebook_after(const Optimization* earlier) {
    if (earlier == nullptr || !earlier->is_done()) return {};
    return {.failures = earlier->notebook_->failures};
  }

  [[nodiscard]] bool is_last() const { return round_ >= most_rounds; }
  [[nodiscard]] bool is_done() const { return job_.is_done(); }
  [[nodiscard]] const Job& job() const { return job_; }

  /// Runs checks and timings on the current stream, until `slice` is over or none has come for a
  /// while. The host waits. This throws only if the device has failed.
  [[gnu::cold]] void serve(CaptureContext& context, Clock::duration slice) {
    constexpr std::chrono::milliseconds between_errands{1};
    const Clock::time_point end = Clock::now() + slice;
    context.synchronize("finish the work that was enqueued before the check of a kernel");
    Sampler sampler{context};
    notebook_->sampler = &sampler;
    Modes::plain(/*grad=*/false).run([&] {
      while (job_.serve(between_errands)) {
        if (notebook_->device_fault) throw Exception{*notebook_->device_fault};
        if (Clock::now() >= end) break;
      }
    });
  }

  /// Serves it until it is done.
  void finish(CaptureContext& context) {
    while (Job::next_errand(job_, {&job_})) serve(context, std::chrono::hours{1});
  }

  /// The plain graph is to be replaced when it is next used.
  std::atomic<bool> is_due = false;

  /// The plain graph stays for good. Its owner holds a lock for this and for `why_abandoned`.
  void abandon(std::string reason) {
    why_abandoned = std::move(reason);
    is_due = false;
    is_abandoned = true;
  }
  std::atomic<bool> is_abandoned = false;
  std::string why_abandoned;

 private:
  int round_;
  std::shared_ptr<Workshop::Notebook> notebook_;
  Job job_;
};

/// A plain graph's optimization, with the device that its errands need.
struct Unfinished {
  std::shared_ptr<Optimization> optimization;
  c10::Device device;
};

/// How far a capture goes.
struct Effort {
  enum class Level : std::uint8_t {
    plain,     ///< It gives the plain graph, with an `Optimization`.
    stored,    ///< The same, unless the store has all that the optimized graph needs.
    complete,  ///< It waits for what the store lacks, under its locks.
  };

  Level level = Level::complete;
  /// A call is waiting. So not even the copy kernels are waited for, and timing is brief.
  bool is_in_call = false;
  /// The graph will never be launched, as it only gives a pool its size.
  bool only_reserves = false;
  /// That of the plain graph which the new one is to replace.
  std::shared_ptr<const Optimization> earlier{};
};

}  // namespace reprise::detail
