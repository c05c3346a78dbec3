#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "reprise/cache/snapshot_graph.hpp"
#include "reprise/trial/recorded_call.hpp"

namespace reprise::detail {

struct Rechecked {
  /// The results of the call. Without them the run has had no effect.
  std::optional<Bundled> out{};
  /// How the body no longer does what was captured.
  std::optional<Error> change{};
  /// The graph cannot serve the next call.
  bool outdated = false;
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

/// Serves a call of `snapshot` by running the body on the inputs that a replay would get, and
/// compares what it does with what was captured. Throws what a replay would, with nothing run.
[[gnu::cold]] inline Rechecked recheck(SnapshotGraph& snapshot, Body& body, const Flat& in,
                                       const Cuts* cuts, bool rollback) {
  Executable& graph = *snapshot.executable;
  const Signature& signature = graph.input;
  const Outline& captured = snapshot.outline;
  const Lineage* const lineage = snapshot.lineage.get();
  graph.set_input_flags(in);
  const WeightEffects::Call gradients_in_place{snapshot.effects, graph};
  graph.admit(in);
  if (signature.device.is_cuda()) graph.order->join(signature.device);
  RecordedCall call{open_context(signature.device), rollback};
  call.opens_windows = snapshot.opens_windows;
  call.most_in_part = std::size_t{256} << 20U;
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
    return {};
  }

  Outline now = call.outline();
  if (lineage != nullptr && lineage->seeded != 0) now.steps.pop_back();  // The return statement.
  const std::vector<Error> changes = differences(captured, now);
  // TorchScript may fuse a model anew at any time, which changes no result.
  const bool fused_anew = now.steps.size() != captured.steps.size() &&
                          (any_fused(now.steps) != any_fused(captured.steps));
  if (!changes.empty() && !fused_anew) {
    return {.change = make_error(
                Errc::host_value_changes,
                "the body no longer does what was captured: ", changes.front().message(),
                ". You can also leave GraphedOptions::recheck at 1, or name what changes in "
                "GraphedOptions::key or modules. Up to ",
                snapshot.unchecked.load(), " earlier calls may be stale; this one was ",
                call.undo() ? "undone"
                            : "not undone, because rollback is off or there was no memory for it",
                ", and the next captures anew")};
  }

  // Results that are cut are copies, so one of them would no longer be computed from another.
  if (cuts != nullptr && lineage != nullptr && lineage->is_chained() && call.undo()) return {};

  Bundled out = call.outputs;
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
  if (signature.device.is_cuda()) graph.order->join(signature.device);
  return {.out = std::move(out), .outdated = fused_anew || !call.kept.empty()};
}

}  // namespace reprise::detail
