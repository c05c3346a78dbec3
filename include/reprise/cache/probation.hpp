#pragma once

// A snapshot, the check of padding and the clauses of a loop run the body or parts of it in vain,
// which nothing undoes on the host. So where calls may fall back, real ones first have to show that
// the body keeps no state there.

#include <mutex>
#include <optional>

#include "reprise/cache/admitted_call.hpp"
#include "reprise/cache/cache_state.hpp"
#include "reprise/cache/eager.hpp"
#include "reprise/trial/recorded_call.hpp"

namespace reprise::detail {

inline bool is_on_probation(const CacheState& state, const AdmittedCall& call, const Kind& kind) {
  if (!state.options.fallback) return false;
  const std::scoped_lock lock{state.mutex};
  return (!kind.follows || call.fit.changed() || kind.has_clauses) && !kind.host_state.passed() &&
         !kind.is_prepared;
}

/// Serves the call eagerly, and learns from it.
[[gnu::cold]] inline Bundled serve_on_probation(CacheState& state, Body& body,
                                                const AdmittedCall& call, Kind& kind) {
  const Solitude outside{state};
  const auto join = [&] {
    if (call.device.is_cuda()) state.order_for(call.device).join(call.device);
  };
  join();
  const auto publish = finally(join);
  RecordedCall run{open_context(call.device), /*undoable=*/false};
  run.run(body, call.in, eager_inputs(call.in, call.device));
  const std::optional<Obstacle> obstacle =
      run.obstacle(/*waits=*/state.options.capture.breaks == Breaks::allow);

  std::unique_lock lock{state.mutex};
  ++state.counts.eager(Why::early);
  // The first call may wait only because it sets something up.
  if (!kind.follows && kind.host_state.calls() > 0 && !run.record.breaks.empty() && !obstacle) {
    kind.follow_breaks();
    if (!call.fit.changed()) return run.outputs;
  }
  const std::optional<Obstacle> failure = kind.host_state.add(
      {at::DimVector{c10::IntArrayRef{call.fit.sizes}}, run.outline(), obstacle, run.kept});
  if (!failure || kind.refusal) return run.outputs;
  kind.refusal = failure;
  state.counts.eager(Why::early) -= kind.host_state.calls();
  state.counts.eager(Why::fallback) += kind.host_state.calls();
  lock.unlock();
  state.tell_once(*failure);
  return run.outputs;
}

}  // namespace reprise::detail
