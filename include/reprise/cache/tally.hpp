#pragma once

// Keeps track of how the calls of a `Graphed` fare. Kinds that keep gaining nothing are tried only
// now and then, and the user is told why.

#include <array>
#include <cstddef>
#include <mutex>
#include <optional>
#include <utility>

#include "reprise/cache/admitted_call.hpp"
#include "reprise/cache/capture_turn.hpp"

namespace reprise::detail {

/// Its functions are called without the lock of the state.
class Tally {
 public:
  Tally(CacheState& state, const Body& body) : state_(&state), body_(&body) {}

  /// Counts a call of `kind`, and tells why it should not even look for graphs, if it should not.
  std::optional<Why> begin(const AdmittedCall& call, Kind& kind) {
    const GraphedOptions& options = state_->options;
    const std::scoped_lock lock{state_->mutex};
    const bool is_new = kind.calls++ == 0;
    if (is_new && !call.family().equals(families_[0]))
      families_ = {CacheKey{call.family()}, std::move(families_[0])};
    // The call that records a script is eager too, and so is the last of the `eager_calls`.
    if (kind.calls + (kind.follows ? 1 : 0) <= options.eager_calls) return Why::early;
    if (kind.refusal && !options.fallback) throw Refusal{*kind.refusal};
    if (kind.refusal) return Why::fallback;
    // While new kinds keep coming and none comes again, a first sight is not worth an entry.
    const bool is_fleeting = is_new && !kind.is_prepared && misses_ >= calls_before_warning;
    if (!is_fleeting && kind.is_worth_trying()) return std::nullopt;
    ++kind.misses;
    if (kind.stays_on_cpu && call.device.is_cpu() && !follows_on_cpu()) return Why::no_gpu;
    ++misses_;
    return kind.why.value_or(Why::cost);
  }

  /// Whether the user has asked for this kind of call by listing its bucket, so that its first
  /// graphs need no budget.
  bool is_listed(const AdmittedCall& call, const Kind& kind) {
    if (!call.plan) return false;
    const std::scoped_lock lock{state_->mutex};
    if (!state_->first_family) state_->first_family.emplace(call.family());
    return !kind.has_replayed && call.family().equals(*state_->first_family);
  }

  /// Notes how a call that has looked for graphs has fared. This may tell the user.
  void end(const AdmittedCall& call, Kind& kind, bool is_replay, const Findings& found) {
    std::unique_lock lock{state_->mutex};
    kind.has_replayed = kind.has_replayed || is_replay;
    if (!found.trouble.staleness().empty()) kind.staleness = found.trouble.staleness();
    if (found.is_postponed && !is_replay && !found.failure) return;
    kind.misses = is_replay ? 0 : kind.misses + 1;
    kind.why = found.why == Why::early ? Why::cost : found.why;
    if (is_replay || found.why != Why::no_gpu) misses_ = is_replay ? 0 : misses_ + 1;
    const bool is_failure = found.failure && state_->notices.is_new(*found.failure);
    const bool gains_nothing = !found.failure && misses_ >= calls_before_warning && !has_warned_;
    std::optional<Obstacle> notice = is_failure ? found.failure : std::nullopt;
    if (gains_nothing) notice = explain(call, kind, found);
    has_warned_ = has_warned_ || (gains_nothing && notice);
    lock.unlock();
    if (!notice) return;
    state_->notices.tell(*notice, is_failure ? Why::fallback : Why::cost,
                         state_->options.on_fallback);
  }

 private:
  /// So many calls in a row gain nothing before the user is told.
  static constexpr std::size_t calls_before_warning = 16;

  /// Why calls keep gaining nothing, as far as this one shows it.
  [[gnu::cold]] std::optional<Obstacle> explain(const AdmittedCall& call, const Kind& kind,
                                                const Findings& found) const {
    std::optional<Obstacle> own = found.trouble.explain();
    const bool is_among_many = kind.calls <= 2 || (!own && found.why == Why::cost);
    if (!is_among_many || families_[1].empty()) return own;
    return what_varies(call.family(),
                       call.family().equals(families_[1]) ? families_[0] : families_[1],
                       call.host_words, call.in, body_->input_paths(call.in.extents));
  }

  CacheState* state_;
  const Body* body_;

  // The rest is under the lock of the state.
  /// The calls since the last replay, of any kind.
  std::size_t misses_ = 0;
  bool has_warned_ = false;
  /// The latest two keys that were new, without their buckets.
  std::array<CacheKey, 2> families_;
};

}  // namespace reprise::detail
