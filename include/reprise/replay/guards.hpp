#pragma once

// What a graph does about guards that fail, as decisions apart from the work.

#include <algorithm>
#include <cstddef>
#include <limits>
#include <optional>
#include <vector>

#include "reprise/replay/report.hpp"
#include "reprise/replay/signature.hpp"
#include "reprise/trace/record.hpp"
#include "reprise/trace/sharing.hpp"
#include "reprise/trace/windows.hpp"

namespace reprise::detail {

/// The ways out of a call that has come to each break of a captured run.
struct Exits {
  /// The body can take over there.
  std::vector<bool> resumable;
  /// The call can be undone at this many of the first breaks, once `saved` has been.
  std::size_t undoable = 0;
  std::vector<Range> saved;
  /// A guard that has neither way.
  std::optional<std::size_t> trapped;
};

/// Up to this much is saved on each call even where the body could take over, so that another
/// graph may serve instead.
inline constexpr std::size_t cheap_to_save = std::size_t{4} << 20U;

/// `eager` is a run that agrees with the `captured` one. The body cannot take over from a graph
/// that has `unseen` work, or whose inputs are `padded`. Such work may write `unseen_writes`.
[[gnu::cold]] inline Exits find_exits(const Record& captured, const Record& eager, bool unseen,
                                      bool padded, const std::vector<Range>& unseen_writes) {
  const std::vector<BreakCall>& breaks = captured.breaks;
  const bool forked = captured.streams.size() > 1;
  const bool plain = !unseen && !padded && !forked && !captured.backward && !captured.windows &&
                     !captured.rnn_dropout && !any_fused(captured.steps) &&
                     std::ranges::none_of(eager.buffers, is_leftover);
  const auto first_step = [&](auto test) {
    return static_cast<std::size_t>(std::ranges::find_if(captured.shortcuts, test) -
                                    captured.shortcuts.begin());
  };
  const std::size_t possible = first_step([](const Shortcut& step) { return !step.possible; });
  const std::size_t tracked = first_step([](const Shortcut& step) { return step.tracked; });

  Exits exits;
  std::optional<std::size_t> last_guard;
  bool must_save = false;
  bool repeatable = true;
  for (std::size_t i = 0; i < breaks.size(); ++i) {
    const BreakCall& call = breaks[i];
    // A region that has run is passed over, and not run again.
    const std::size_t step = call.step + (call.kind == BreakKind::region ? 1 : 0);
    // The other side of a branch may run backward, for which a graph leaves no history.
    const bool branches =
        std::ranges::any_of(call.returned.values, [](auto& x) { return x.isScalar(); });
    exits.resumable.push_back(plain && step <= possible && (call.restartable || step > call.step) &&
                              (!branches || step <= tracked));
    repeatable = repeatable && !call.has_effects;
    if (repeatable) exits.undoable = i + 1;
    if (!call.guarded) continue;
    last_guard = i;
    must_save = must_save || !exits.resumable[i];
    if (!repeatable && !exits.resumable[i] && !exits.trapped) exits.trapped = i;
  }

  std::vector<Range> state;
  for (const Buffer& buffer : eager.buffers) {
    if (buffer.origin >= Origin::in_place && !buffer.device.is_cpu() && buffer.written() &&
        !buffer.storage.expired())
      state.push_back(buffer.range);
  }
  const RangeSet lasting{std::move(state)};
  // All that may have been written once the call has come to break `i`.
  std::vector<Range> written = unseen ? unseen_writes : std::vector<Range>{};
  std::size_t next_step = 0;
  std::size_t clean = 0;
  for (std::size_t i = 0;
       i < breaks.size() && (written.empty() || (last_guard && i <= *last_guard)); ++i) {
    for (; next_step < (forked ? eager.steps.size() : breaks[i].step + 1); ++next_step) {
      for (const Range range : eager.steps[next_step].writes) {
        if (!range.empty() && lasting.contains(range)) written.push_back(range);
      }
    }
    if (written.empty()) clean = i + 1;
    if (i == last_guard) exits.saved = RangeSet{written}.ranges();
  }
  std::size_t bytes = 0;
  for (const Range range : exits.saved) bytes += range.size();
  if (!must_save && bytes > cheap_to_save) exits.saved.clear();
  exits.undoable = std::min(exits.undoable, exits.saved.empty() ? clean : *last_guard + 1);
  return exits;
}

/// Whether the body should take over, where another graph could serve too. That one would repeat
/// the operators `before` the break, to save the launches of those `after` it.
inline bool prefers_resuming(std::size_t before, std::size_t after) {
  return before >= 32 && 2 * after < before;
}

/// For the `Report`.
[[gnu::cold]] inline std::vector<Break> breaks_of(const Record& record) {
  std::vector<Break> breaks;
  for (const BreakCall& call : record.breaks) {
    if (!call.cuts()) continue;
    if (record.pause && &call == &record.breaks[record.pause->at]) {
      breaks.push_back({"backward", "comes later, from outside the body"});
      continue;
    }
    const char* cause = call.kind == BreakKind::wait       ? "makes the host wait"
                        : call.kind == BreakKind::download ? "copies to the host"
                        : call.kind == BreakKind::region   ? "is to run on the host"
                                                           : "uses CPU tensors that may change";
    breaks.push_back({call.subject, cause, call.guarded});
  }
  return breaks;
}

/// Throws for a `Value` that lies outside what it indexes, which would otherwise fail on the
/// device.
inline void check_indices(const std::vector<IndexLimit>& limits, const Signature& input,
                          const Flat& in) {
  for (const auto [i, extent, length] : limits) {
    const Leaf& leaf = in.leaves[i];
    if (leaf.tensor != nullptr) continue;
    const std::size_t spare =
        c10::isSignedType(leaf.dtype) ? 64 - (8 * c10::elementSize(leaf.dtype)) : 0;
    const std::int64_t index = static_cast<std::int64_t>(leaf.bits << spare) >> spare;
    if (is_in_range(index, length, extent)) continue;
    raise(Errc::invalid_argument, input.name(i), " is ", index, ", but the body takes ", length,
          " of ", extent, " elements from there; keep it in range");
  }
}

/// Tells when a guard has failed so often that calls should not count on it.
class Doubt {
 public:
  /// Whether this call is to give up at the guard without trying it.
  bool gives_up() { return std::exchange(untried_, untried_ - std::min(untried_, 1U)) > 0; }

  void on_hit() { level_ -= std::min(level_, 1U); }
  /// Once more than a third fail, ever more calls go by until the next try.
  void on_miss() {
    level_ = std::min(level_ + 2, 12U);
    untried_ = level_ <= 4 ? 0 : 1U << (level_ - 4);
  }

 private:
  unsigned level_ = 0;
  unsigned untried_ = 0;
};

}  // namespace reprise::detail
