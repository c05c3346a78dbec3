#pragma once

// How much slow work one call of a `Graphed` takes on.

#include <chrono>
#include <cstdint>
#include <optional>

#include "reprise/optimize/optimization.hpp"

namespace reprise::detail {

/// A *step* is a check of padding, a capture, or a slice of an optimization. Each takes tens of
/// eager calls, so a call that has begun one soon leaves all further steps to later calls.
class Patience {
 public:
  using Clock = std::chrono::steady_clock;

  enum class Mode : std::uint8_t {
    none,       ///< The call takes no step.
    brief,      ///< It takes one, and others only within `limit` of that.
    preparing,  ///< It takes all, but leaves to the background what the kernel store lacks.
    endless,    ///< It waits for that too.
  };

  static constexpr std::chrono::milliseconds limit{15};

  explicit Patience(Mode mode = Mode::endless) : mode_(mode) {}

  /// Asks for a step. Once this has said no, it keeps doing so until `extend`.
  bool allows_step() {
    if (mode_ != Mode::brief || is_extended_) return mode_ != Mode::none;
    const Clock::time_point now = Clock::now();
    if (!first_step_) first_step_ = now;
    return now - *first_step_ < limit;
  }

  /// Lets all further steps of the call count as one.
  void extend() { is_extended_ = true; }

  [[nodiscard]] bool is_none() const { return mode_ == Mode::none; }
  [[nodiscard]] bool is_brief() const { return mode_ == Mode::brief; }

  /// For the captures of this call.
  [[nodiscard]] Effort effort() const {
    return {mode_ == Mode::endless ? Effort::Level::complete : Effort::Level::stored, is_brief()};
  }

 private:
  Mode mode_;
  bool is_extended_ = false;
  std::optional<Clock::time_point> first_step_;
};

}  // namespace reprise::detail
