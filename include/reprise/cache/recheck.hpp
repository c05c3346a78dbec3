#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "reprise/cache/recorded_call.hpp"
#include "reprise/capture/backend.hpp"

namespace reprise::detail {

struct Rechecked {
  /// The body no longer does what was captured, and the call was undone.
  std::optional<Error> change{};
  /// The call stands, but the graph cannot serve the next one.
  bool outdated = false;
  /// There was none for an eager run, so the graph is to serve the call.
  bool no_memory = false;
  /// The padded call took another route, for which its outputs cannot be cut. It was undone.
  bool undone = false;
};

/// Serves a call of `graph` by running the body on the inputs that a replay would get, and compares
/// what it does with what was captured. The graph has admitted `in`. `unchecked` counts the replays
/// since the last comparison. Of a graph with a pause, `captured` is the first `half`.
[[gnu::cold]] inline Rechecked recheck(Executable& graph, const Outline& captured, bool half,
                                       Body& body, const Flat& in, Bundled& out, const Cuts* cuts,
                                       bool rollback, std::size_t unchecked) {
  const Signature& signature = graph.input;
  graph.order->join(signature.device);
  RecordedCall call{open_context(signature.device), rollback, captured.allowances};
  // Only a padded call that takes another route has to be undone.
  if (cuts == nullptr || graph.trail().empty()) call.most_in_part = std::size_t{256} << 20U;
  Tensors inputs;
  try {
    inputs = or_throw(attempt(Errc::cuda_error, "could not copy the inputs",
                              [&] { return Example{signature, in}.copy_with_history(); }));
    call.run(body, in, inputs);
  } catch (const Exception& thrown) {
    const bool untouched = thrown.code() == Errc::out_of_memory &&
                           graph.report.unattributed_nodes == 0 && (call.undo() || !graph.stateful);
    if (!untouched) throw;
    return {.no_memory = true};
  }

  Outline now = call.outline();
  if (half) now.steps.pop_back();  // The return statement.
  const bool comparable =
      captured.allowances.exposed.empty() || now.host_integers == captured.host_integers;
  const std::vector<Error> changes = comparable ? differences(captured, now) : std::vector<Error>{};
  // TorchScript may fuse a model anew at any time, which changes no result.
  const bool fused_anew = now.steps.size() != captured.steps.size() &&
                          (any_fused(now.steps) != any_fused(captured.steps));
  if (!changes.empty() && !fused_anew) {
    return {make_error(Errc::host_value_changes,
                       "the body no longer does what was captured: ", changes.front().message(),
                       ". Or name that state in GraphedOptions::key or modules. Up to ", unchecked,
                       " earlier calls may be stale; this one was ",
                       call.undo() ? "undone" : "not undone, for want of rollback or memory",
                       ", and the next captures anew")};
  }

  const bool same_route = comparable && learned_in(now.steps) == learned_in(captured.steps);
  if (!same_route && cuts != nullptr) {
    if (call.undo() || !graph.stateful) return {.undone = true};
    raise(Errc::invalid_state,
          "a recheck of a padded call took another branch than its graph, and could not be undone; "
          "leave `rollback` on, or set `recheck` to 0");
  }
  if (!call.record.hosts.empty()) synchronize_streams(call.record);
  out = call.outputs;
  for (std::size_t i = 0; i < out.tensors.size(); ++i) {
    if (out.kinds[i] == LeafKind::in_place) continue;
    const at::Tensor result = out.tensors[i].resolve_conj().resolve_neg();
    out.tensors[i] = (cuts != nullptr ? corner(result, (*cuts)[i]) : result).clone();
  }
  {
    const c10::InferenceMode any_tensor;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const at::Tensor* given = in.leaves[i].tensor;
      const bool copied = in.leaves[i].kind == LeafKind::tensor;
      if (graph.written[i] || (copied && was_written(call.record, inputs[i])))
        given->copy_(corner(inputs[i].detach(), given->sizes()));
    }
  }
  graph.order->join(signature.device);
  return {.outdated = fused_anew || !call.kept.empty()};
}

}  // namespace reprise::detail
