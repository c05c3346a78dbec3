#pragma once

// A graph that is captured from the user's body itself, and is then launched without running it.

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/autograd/weights.hpp"
#include "reprise/buckets/probe.hpp"
#include "reprise/cache/admitted_call.hpp"
#include "reprise/cache/segment_graph.hpp"

namespace reprise::detail {

/// To the table, it is the graph of a segment that has no script.
struct SnapshotGraph : SegmentGraph {
  /// What the body has done, for a recheck to compare with.
  Outline outline{};
  bool opens_windows = true;
  /// The replays since the body has last run.
  std::atomic<std::size_t> unchecked = 0;
  WeightEffects effects{};

  /// The caller holds the lock of the instance. This throws as `Executable::call` does.
  Bundled replay(const Flat& in, const Cuts* cuts) {
    executable->set_input_flags(in);
    WeightEffects::Call call{effects, *executable};
    const Taping taping{differentiation, lineage, in, executable, cuts};
    Bundled out;
    executable->call(in, out, cuts, taping.rest());
    call.replayed();
    executable->pass_input_gradients(in);
    taping.attach(in, out);
    ++unchecked;
    return out;
  }
};

/// One series of runs of the body on the inputs of a call, which are undone.
class SnapshotCapture {
 public:
  /// `weights` are those that earlier captures have seen. The host waits for other captures.
  SnapshotCapture(SnapshotGraph& graph, Body& body, const AdmittedCall& call,
                  const CaptureSite& site, const std::vector<WeakTensor>& weights)
      : graph_(&graph),
        call_(&call),
        site_(&site),
        options_(site.options),
        exact_(signature_of("input", call.in, body.input_paths, call.device)) {
    graph.seeded = 0;
    if (at::GradMode::is_enabled()) {
      if (!call.device.is_cpu()) graph.seeded = graph.differentiation->seeded;
      traced_.emplace(body, graph.seeded,
                      call.plan ? std::nullopt : std::optional{graph.differentiation->layouts()});
    }
    options_.freeze = options_.freeze && graph.seeded == 0;
    WarmUp& runs = warm_up.emplace(open_context(call.device), traced_ ? *traced_ : body, options_);
    site.apply_to(runs);
    if (call.plan) runs.state().inspector = &probe_;
    if (traced_ && graph.seeded == 0) runs.state().gradients.emplace(weights);
  }

  /// Throws unless the body could be captured for the call's own shapes.
  void settle() { warm_up->require_settled({exact_, call_->in}); }

  /// Makes the graph, in the shapes of the call's buckets.
  void capture(bool pads_random) {
    const Signature padded =
        call_->plan ? call_->plan->padded(exact_, call_->in, call_->fit.buckets) : exact_;
    if (call_->device.is_cpu()) warm_up->require_settled({padded, call_->in});
    site_->capture(*graph_, *warm_up, {padded, call_->in});

    const Record& record = warm_up->last().record;
    graph_->outline = outline_of(record, warm_up->context().stream_handle());
    if (record.pause) graph_->outline.steps.resize(record.pause->step);
    graph_->opens_windows = warm_up->opens_windows;
    graph_->has_own_kernels = graph_->executable->report.unattributed_nodes > 0 ||
                              std::ranges::any_of(record.steps, is_own_kernel);
    if (!traced_) return;
    graph_->lineage = traced_->lineage(warm_up->last(), call_->device);
    if (pads_random) graph_->lineage->padded = padded;
    const bool runs_backward = record.backward && !record.pause;
    graph_->effects = {runs_backward ? weights() : std::vector<WeakTensor>{}, uses()};
  }

  /// Lets the first run count as the call, since it has made state that cannot be undone.
  Bundled commit_first_run() {
    const Flat& in = call_->in;
    const auto lineage = traced_ ? traced_->lineage(warm_up->last(), call_->device) : nullptr;
    for (const InputEffect& effect : warm_up->first().input_effects)
      effect.set_flag(*in.leaves[effect.input].tensor);
    const Taping taping{graph_->differentiation, lineage, in, nullptr, nullptr};
    Bundled out = warm_up->commit_first_run(in);
    if (lineage) out.tensors.resize(std::min(out.tensors.size(), lineage->returned));
    taping.attach(in, out);
    if (call_->device.is_cuda()) graph_->instance->pool.order->join(call_->device);
    return out;
  }

  /// In grad mode, the leaves that the last run has used, and what it has done to their gradients.
  [[nodiscard]] std::vector<WeakTensor> weights() const {
    return traced_ ? weights_of(warm_up->last().record) : std::vector<WeakTensor>{};
  }
  [[nodiscard]] std::vector<GradientUse> uses() {
    const std::optional<LeafGradients>& gradients = warm_up->state().gradients;
    return gradients ? gradients->uses() : std::vector<GradientUse>{};
  }

 private:
  static bool is_own_kernel(const Step& step) {
    return !step.name.starts_with("aten::") && !step.writes.empty() && !step.fused;
  }

  SnapshotGraph* graph_;
  const AdmittedCall* call_;
  const CaptureSite* site_;
  CaptureOptions options_;
  Signature exact_;
  std::optional<TracedBody> traced_;
  PaddingProbe probe_;

 public:
  /// It refers to the members above, and so has to go first.
  std::optional<WarmUp> warm_up;
};

}  // namespace reprise::detail
