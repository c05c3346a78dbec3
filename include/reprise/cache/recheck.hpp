#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "reprise/cache/lineage.hpp"
#include "reprise/cache/recorded_call.hpp"
#include "reprise/capture/backend.hpp"

namespace reprise::detail {

struct Rechecked {
  /// The body no longer does what was captured, and the call was undone.
  std::optional<Error> change{};
  /// The call stands, but the graph cannot serve the next one.
  bool outdated = false;
  /// The run has had no effect, so the graph is to serve the call.
  bool replays = false;
};

/// Does to the tensors of `in` what a recorded run of the body has done to their `copies`.
[[gnu::cold]] inline void hand_back_inputs(const Executable& graph, const Record& record,
                                           const Tensors& copies, const Flat& in) {
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (in.leaves[i].kind != LeafKind::tensor ||
        !(graph.written[i] || was_written(record, copies[i])))
      continue;
    const c10::InferenceMode any_tensor;
    const at::Tensor& given = *in.leaves[i].tensor;
    given.copy_(corner(copies[i].detach(), given.sizes()));
  }
  for (InputEffect effect : graph.input_effects) {
    const at::Tensor& copy = copies[effect.input];
    const at::Tensor& given = *in.leaves[effect.input].tensor;
    effect.gradient = copy.is_leaf() ? copy.grad() : at::Tensor{};
    effect.pass_gradient(given);
    if (!effect.new_history) continue;
    const c10::AutoGradMode recorded{true};
    replace_history(given, torch::autograd::impl::gradient_edge(
                               copy.sizes() == given.sizes() ? copy : corner(copy, given.sizes())));
  }
}

/// Serves a call of `graph` by running the body on the inputs that a replay would get, and compares
/// what it does with what was captured. The graph has admitted `in`. `unchecked` counts the replays
/// since the last comparison. Of a graph with a pause, `captured` is the first half. `lineage` is
/// null unless the call is in grad mode.
[[gnu::cold]] inline Rechecked recheck(Executable& graph, const Outline& captured,
                                       const Lineage* lineage, Body& body, const Flat& in,
                                       Bundled& out, const Cuts* cuts, bool rollback,
                                       std::size_t unchecked) {
  const Signature& signature = graph.input;
  graph.order->join(signature.device);
  RecordedCall call{open_context(signature.device), rollback, captured.allowances};
  // Only a padded call that takes another route has to be undone.
  if (cuts == nullptr || graph.trail().empty()) call.most_in_part = std::size_t{256} << 20U;
  Tensors inputs;
  try {
    inputs = or_throw(attempt(Errc::cuda_error, "could not copy the inputs",
                              [&] { return Example{signature, in}.copy_with_history(); }));
    // The body may read the gradient of a leaf, which an alias with a history would pass on.
    for (const InputEffect& effect : graph.input_effects) {
      if (effect.gradient.defined() && !signature.slots[effect.input].has_history)
        inputs[effect.input] = inputs[effect.input].tensor_data().set_requires_grad(true);
    }
    call.run(body, in, inputs);
  } catch (const Exception& thrown) {
    const bool untouched = thrown.code() == Errc::out_of_memory &&
                           graph.report.unattributed_nodes == 0 && (call.undo() || !graph.stateful);
    if (!untouched) throw;
    return {.replays = true};
  }

  Outline now = call.outline();
  if (lineage != nullptr && lineage->seeded != 0) now.steps.pop_back();  // The return statement.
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
    // Its outputs cannot be cut. The graph's guards will find it another graph, as for any call.
    if (call.undo() || !graph.stateful) return {.replays = true};
    raise(Errc::invalid_state,
          "a recheck of a padded call took another branch than its graph, and could not be undone; "
          "leave `rollback` on, or set `recheck` to 0");
  }
  // Results that are cut are copies, so one of them would no longer be computed from another.
  if (cuts != nullptr && lineage != nullptr && lineage->is_chained() && call.undo())
    return {.replays = true};

  if (!call.record.hosts.empty()) synchronize_streams(call.record);
  out = call.outputs;
  for (std::size_t i = 0; i < out.tensors.size(); ++i) {
    if (out.kinds[i] == LeafKind::in_place) continue;
    at::Tensor& result = out.tensors[i];
    result = result.resolve_conj().resolve_neg();
    const Buffer* buffer = buffer_of(call.record, result);
    if (cuts != nullptr) {
      result = corner(result, (*cuts)[i]).clone();
    } else if (buffer != nullptr && buffer->origin >= Origin::in_place) {
      result = result.clone();
    }
  }
  hand_back_inputs(graph, call.record, inputs, in);
  graph.order->join(signature.device);
  return {.outdated = fused_anew || !call.kept.empty()};
}

}  // namespace reprise::detail
