#pragma once

// Whether a capture is worth its time.

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>

namespace reprise::detail {

using Seconds = std::chrono::duration<double>;

/// Who pays for a capture.
enum class Funds : std::uint8_t { allowance, savings };

/// What speaks for capturing a kind of call.
struct Claim {
  /// How often it has come without a graph, this call included.
  std::size_t calls = 1;
  /// The replays of a graph like the one that it would get.
  std::size_t precedent = 0;
  /// Several count as one capture of the allowance.
  std::size_t graphs = 1;
};

/// A capture costs as much as some tens of eager calls. So beyond a small allowance, captures
/// may spend only what replays have saved, and a tenth of what all calls would have taken eagerly.
/// Any thread may use it.
class Budget {
 public:
  /// How often a kind of call must have come to get each capture of the allowance.
  static constexpr std::array<std::size_t, 8> allowance{1, 1, 1, 1, 16, 64, 256, 1024};
  static constexpr double share = 0.1;
  static constexpr Seconds reserve{0.1};

  /// What is granted from the allowance is gone.
  [[nodiscard]] std::optional<Funds> ask(Claim claim) {
    const std::scoped_lock lock{mutex_};
    if (capture_ && eager_) {
      // Savings are not for kinds that are unlikely to last.
      const auto likely = static_cast<double>(std::max(claim.calls, claim.precedent));
      const Seconds cost = static_cast<double>(claim.graphs) * *capture_;
      if (likely * *eager_ >= cost && balance() >= cost) return Funds::savings;
    }
    if (granted_ == allowance.size() || claim.calls < allowance.at(granted_)) return std::nullopt;
    ++granted_;
    return Funds::allowance;
  }

  [[nodiscard]] bool is_in_credit() const {
    const std::scoped_lock lock{mutex_};
    return balance().count() > 0;
  }

  /// Whether the savings have made up for all that calls have waited for, and could also pay for
  /// the longest step of an optimization. What is kept back for that lets captures come first.
  [[nodiscard]] bool can_optimize() const {
    const std::scoped_lock lock{mutex_};
    return balance() >= advanced_ + reserve;
  }

  /// A call has taken this long for a capture or a check that needed no savings.
  void advance(Seconds time) {
    const std::scoped_lock lock{mutex_};
    advanced_ += time;
  }

  /// It is charged twice, so that a program keeps half of its savings meanwhile.
  void on_optimizing(Seconds time) { spend(2 * time); }

  /// Until some eager call has been timed, each is taken to cost this much.
  void guess_eager_call(Seconds time) {
    const std::scoped_lock lock{mutex_};
    guess_ = time;
  }

  void spend(Seconds time) {
    const std::scoped_lock lock{mutex_};
    spent_ += time;
  }

  /// Pays ahead for captures that later calls will make.
  void spend_on_captures(std::size_t count) {
    const std::scoped_lock lock{mutex_};
    spent_ += static_cast<double>(count) * capture_.value_or(Seconds{});
  }

  /// The first ones also load libraries and kernels, so the fastest tells what another
  /// takes.
  void on_capture(Seconds time) {
    const std::scoped_lock lock{mutex_};
    capture_ = std::min(capture_.value_or(time), time);
  }

  void on_eager_call(Seconds time) {
    const std::scoped_lock lock{mutex_};
    eager_total_ += time;
    // A new shape may be slow once, which no replay saves.
    eager_ = std::min(time, 1.1 * eager_.value_or(time));
  }

  void on_replay(std::chrono::nanoseconds time) {
    replays_.fetch_add(1, std::memory_order_relaxed);
    replay_time_.fetch_add(time.count(), std::memory_order_relaxed);
  }

  /// Renews the allowance, and forgives debts.
  void renew() {
    const std::scoped_lock lock{mutex_};
    granted_ = 0;
    spent_ += std::min(balance(), Seconds{});
  }

  [[nodiscard]] std::size_t replays() const { return replays_; }

 private:
  [[nodiscard]] Seconds balance() const {
    // Where the device bounds the calls, eager ones take as long as replays, whatever the host
    // does.
    const Seconds replayed = std::chrono::nanoseconds{replay_time_.load()};
    const Seconds replaced =
        std::max(static_cast<double>(replays_.load()) * eager_.value_or(guess_), replayed);
    return (share * (eager_total_ + replaced)) + (replaced - replayed) - spent_;
  }

  mutable std::mutex mutex_;
  std::size_t granted_ = 0;
  std::optional<Seconds> capture_;
  std::optional<Seconds> eager_;  ///< The host's time for a typical eager call.
  Seconds guess_{};
  Seconds eager_total_{};
  Seconds spent_{};
  Seconds advanced_{};
  std::atomic<std::size_t> replays_ = 0;
  std::atomic<std::int64_t> replay_time_ = 0;
};

class Timer {
 public:
  [[nodiscard]] Seconds elapsed() const { return std::chrono::steady_clock::now() - start_; }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace reprise::detail
