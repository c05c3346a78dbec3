#pragma once

// The stages that every capture has. Each takes a value and gives the next. Those that make a graph
// faster are in optimizing.hpp and forms.hpp, and pipeline.hpp puts all in order.

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/capture/capture_body.hpp"
#include "reprise/capture/draft.hpp"
#include "reprise/capture/dry_run.hpp"
#include "reprise/capture/plan.hpp"
#include "reprise/capture/publish.hpp"

namespace reprise::detail {

/// As `capture_body`, and the run has to do what the last eager one did.
[[gnu::cold]] inline Captured record(WarmUp& warm_up, Example example, const Plan& plan,
                                     const std::shared_ptr<Pool>& pool, bool shared) {
  const Record& eager = warm_up.last().record;
  const std::size_t memory = plan.overlap == Overlap::off ? 0 : warm_up.options().overlap_memory;
  CapturedRunOptions options{memory, eager.backward, shared};
  if (plan.fuse) options.fusion_memory = warm_up.options().overlap_memory / 2;
  options.fast = plan.fast;
  if (plan.freeze) options.freeze = &eager;
  std::optional<Captured> captured;
  try {
    captured.emplace(capture_body(warm_up, example, pool, options));
  } catch (const Exception& thrown) {
    if (thrown.code() == Errc::out_of_memory) throw Setback{Cause::out_of_memory, thrown.error()};
    if (!is_raw_draw(current_obstacle()) || warm_up.state().owns_default_generator()) throw;
    throw Setback{Cause::raw_draw, thrown.error()};
  }
  const std::pair streams{warm_up.context().stream_handle(),
                          reinterpret_cast<std::int64_t>(capture_stream().stream())};
  const std::vector<Error> changes = differences(eager, captured->record, streams);
  if (changes.empty()) return *std::move(captured);
  // Any other late change would come again.
  if (any_fused(captured->record.steps)) throw Setback{Cause::fused_late, changes.front()};
  throw Exception{changes.front()};
}

/// Adds the copies of a call, and the checks before one. `written` tells which copied inputs the
/// body writes, and `lasts` which of the tensors that it made are meant to outlive the call.
[[gnu::cold]] inline Draft assemble(Captured captured, const Signature& signature, const Plan& plan,
                                    std::vector<bool> written,
                                    c10::function_ref<bool(const Buffer&)> lasts) {
  const auto empty = [](const at::Tensor& tensor) { return tensor.numel() == 0; };
  const Tensors& outputs = captured.outputs;
  if (captured.graph.size() == 0 &&
      (outputs.empty() || !std::all_of(outputs.begin(), outputs.end(), empty))) {
    raise(Errc::work_outside_capture, empty_graph,
          ": the body launched nothing on the current stream; make sure that it "
          "computes with CUDA tensors, and enter other streams with a reprise::StreamScope");
  }

  auto executable = std::make_unique<CudaExecutable>(signature, captured, std::move(written),
                                                     plan.has_copy_kernels);
  Draft draft{std::move(executable), std::move(captured.attribution), std::move(captured.program)};
  const std::vector<std::string_view>& labels = draft.attribution.labels;
  draft.chains.push_back(
      {std::make_shared<const Graph>(std::move(captured.graph)), std::move(draft.attribution.tasks),
       std::make_shared<std::vector<std::string>>(labels.begin(), labels.end())});
  const Tensors& results = draft.executable->output_buffers;
  for (const Buffer& buffer : captured.record.buffers) {
    if (buffer.origin != Origin::local) continue;
    const auto holds = [&](const at::Tensor& result) {
      return result.storage().unsafeGetStorageImpl() == buffer.id();
    };
    if (std::any_of(results.begin(), results.end(), holds)) continue;
    if (is_leftover(buffer) && lasts(buffer)) draft.executable->liveness.watch_leftover(buffer);
    if (buffer.dtype == at::kLong || buffer.dtype == at::kInt)
      draft.integers.push_back(buffer.range);
  }
  std::sort(draft.integers.begin(), draft.integers.end(),
            [](Range a, Range b) { return a.begin < b.begin; });
  draft.integers.erase(std::unique(draft.integers.begin(), draft.integers.end()),
                       draft.integers.end());

  Report& report = draft.report();
  report.blockers = plan.overlap == Overlap::off ? plan.known.blockers : draft.attribution.blockers;
  report.notes.insert(report.notes.end(), plan.known.notes.begin(), plan.known.notes.end());
  report.chain_us = plan.known.chain_us;
  report.overlapped_us = plan.known.overlapped_us;
  report.unfused_us = plan.known.unfused_us;
  report.fused_us = plan.known.fused_us;
  return draft;
}

/// Runs from the same state may differ by rounding. If they differ by more, and the body has work
/// that no schema describes, that work keeps state which nothing has saved.
[[gnu::cold]] inline void require_repeatable(const Captured& captured, WarmUp& warm_up,
                                             const Plan& plan) {
  const std::size_t outputs = warm_up.last().outputs.tensors.size();
  const bool unseen =
      captured.attribution.unattributed > 0 || has_foreign_operators(captured.record);
  const auto drift = plan.verify && unseen ? warm_up.reference().drift(outputs) : std::nullopt;
  if (!drift) return;
  const Error error = make_error(
      Errc::replay_mismatch, "two runs of the body from the same state differ in ", *drift,
      ". Some raw launch has a changing argument, or updates memory that no operator uses, as an "
      "AOTInductor package does its buffers. That memory keeps the effect of the runs so far; set "
      "it anew and name it in CaptureOptions::state, or pass what changes in a tensor");
  if (!warm_up.disturbance()) throw Exception{error};
  if (plan.count(Cause::disturbed) + 1 < most_comparisons) throw Setback{Cause::disturbed, error};
}

/// Compares replays with the last eager run. Where the chosen form rounds otherwise, the captured
/// chain shows that no work is missing, and that form only has to come close.
[[gnu::cold]] inline Draft verified(Draft draft, WarmUp& warm_up, Example example,
                                    const Plan& plan) {
  if (!plan.verify) return draft;
  Report& report = draft.report();
  DryRun dry_run{warm_up, *draft.executable, example};
  const Chain& captured = draft.chains[0];
  const auto mismatch = dry_run.mismatch(
      draft.integers, draft.attribution.any_opaque,
      report.fast ? std::make_shared<Form>(captured.graph, captured.labels, false) : nullptr);
  const auto far =
      report.fast && !mismatch ? dry_run.beyond_rounding(draft.integers) : std::nullopt;
  report.verified = !mismatch && !far;
  if (const auto varying = warm_up.reference().varying()) {
    report.eager_varies = true;
    report.notes.push_back(
        "the bits of " + *varying +
        " can differ between eager calls, so a replay equals an eager call only up to rounding");
  }
  if (report.verified) return draft;

  const std::optional<std::string> disturbed = warm_up.disturbance();
  if (disturbed && plan.count(Cause::disturbed) + 1 == most_comparisons) {
    report.notes.push_back("not compared with eager: other threads keep writing to " + *disturbed);
    return draft;
  }
  if (far && !disturbed) throw Setback{Cause::fast_failed, {Errc::replay_mismatch, *far}, report};
  throw Setback{
      disturbed ? Cause::disturbed : Cause::mismatch,
      make_error(Errc::replay_mismatch,
                 "a replay differs from the eager call: ", mismatch ? *mismatch : *far,
                 "; some work is missing from the graph or depends on the host, so launch your own "
                 "kernels on the current stream, and pass arguments that change in a tensor"),
      report};
}

}  // namespace reprise::detail
