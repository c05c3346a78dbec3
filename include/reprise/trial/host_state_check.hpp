#pragma once

// A capture runs a body several times, which no rollback undoes on the host. So where an eager call
// may stand in for a replay, real calls first have to show that the body keeps no state there.

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/trace/differences.hpp"

namespace reprise::detail {

/// Whether two calls on inputs of different sizes used the same operators, numbers and addresses.
inline bool agree_up_to_shapes(const Outline& a, const Outline& b) {
  const auto same_argument = [](const Argument& x, const Argument& y) {
    return x.address == y.address && (!x.shown.isScalar() || x.digest == y.digest);
  };
  return std::equal(a.steps.begin(), a.steps.end(), b.steps.begin(), b.steps.end(),
                    [&](const Step& x, const Step& y) {
                      return x.name == y.name &&
                             std::equal(x.arguments.begin(), x.arguments.end(), y.arguments.begin(),
                                        y.arguments.end(), same_argument);
                    });
}

/// Judges a body by the calls that it has served eagerly.
class HostStateCheck {
 public:
  struct Call {
    at::DimVector sizes;  ///< Along the dimensions that have buckets.
    Outline outline;
    std::optional<Obstacle> obstacle;
    std::vector<WeakStorage> kept;
  };

  [[nodiscard]] bool passed() const { return passed_; }
  [[nodiscard]] std::size_t calls() const { return calls_; }

  /// Gives the reason once it is clear that the body cannot be captured.
  [[gnu::cold]] std::optional<Obstacle> add(Call call) {
    std::optional<Obstacle> reason = judge(call);
    ++calls_;
    if (reason || passed_) {
      recent_.clear();
    } else {
      std::erase_if(recent_, [&](const Call& other) { return other.sizes == call.sizes; });
      if (recent_.size() == remembered) recent_.erase(recent_.begin());
      recent_.push_back(std::move(call));
    }
    return reason;
  }

 private:
  static constexpr std::size_t remembered = 8;
  static constexpr std::size_t most_calls = 64;

  std::optional<Obstacle> judge(const Call& call) {
    if (recent_.empty()) return std::nullopt;  // The first call may set things up.
    if (call.obstacle) return call.obstacle;
    const auto& before = recent_.back().kept;
    const bool hoards = !call.kept.empty() && std::any_of(before.begin(), before.end(),
                                                          [](auto& s) { return !s.expired(); });
    const auto twin = std::find_if(recent_.begin(), recent_.end(),
                                   [&](const Call& other) { return other.sizes == call.sizes; });
    std::vector<Error> changes;
    if (twin != recent_.end()) changes = differences(twin->outline, call.outline);
    if (hoards) {
      changes.push_back(
          make_error(Errc::host_value_changes,
                     "the body keeps a tensor of each call; a replay would not, so copy it into a "
                     "tensor that was made before, or return it and keep it outside the body. ",
                     growing_cache_remedy));
    }
    if (!changes.empty()) {
      const bool alike =
          twin != recent_.end() && twin->outline.steps.size() == call.outline.steps.size();
      if (!never_settles(++disagreements_, alike)) return std::nullopt;
      return Obstacle::of(changes.front());
    }
    passed_ = twin != recent_.end() || agree_up_to_shapes(recent_.back().outline, call.outline);
    if (passed_ || calls_ + 1 < most_calls) return std::nullopt;
    return Obstacle{Errc::host_value_changes,
                    "the body's numbers change from call to call, and no size has come again to "
                    "tell whether they follow the size",
                    "give Graphed::prepare an example of each size, or pass numbers that change as "
                    "a reprise::Value"};
  }

  std::vector<Call> recent_;
  std::size_t calls_ = 0;
  std::size_t disagreements_ = 0;
  bool passed_ = false;
};

}  // namespace reprise::detail
