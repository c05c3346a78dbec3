#pragma once

// The stages of a capture. Each takes a value and gives the next; pipeline.hpp puts them in order.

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
#include "reprise/optimize/optimizer.hpp"
#include "reprise/program/hoisting.hpp"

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

  auto executable = std::make_unique<CudaExecutable>(signature, captured, std::move(written));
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

/// Moves the operators that use only frozen tensors to a graph of their own.
[[gnu::cold]] inline Draft hoisted(Draft draft) {
  std::shared_ptr<Frozen>& frozen = draft.executable->frozen;
  if (!frozen || draft.program.empty()) return draft;
  const Graph& graph = *draft.chains[0].graph;
  if (draft.attribution.unattributed > 0 || !graph.editable()) {
    draft.report().notes.emplace_back("not frozen: a raw kernel may write to any tensor");
    frozen->constants = {};
    return draft;
  }
  frozen->constants =
      hoist(draft.program, frozen->constants, RangeSet{frozen->pool.segments()}, frozen->exposed());
  std::vector<bool> ahead(graph.size());
  for (const Operation& operation : draft.program) {
    if (!operation.ahead) continue;
    ++draft.report().frozen_operators;
    for (const Range range : operation.task.reads) frozen->watch(range);
    for (const NodeId node : operation.task.nodes) ahead[node] = true;
  }
  if (const Spliced part = part_of(graph.topology(), ahead); !part.origins.empty())
    frozen->run_ahead(graph.rebuilt(part.topology, part.origins, {}).instantiate(false));
  return draft;
}

/// Adds the chains in which generated kernels stand for operators.
[[gnu::cold]] inline Draft optimize(Draft draft, WarmUp& warm_up, const Plan& plan) {
  std::vector<std::string>& notes = draft.report().notes;
  if (!plan.fuse || draft.attribution.steps.empty()) return draft;
  if (draft.program.empty() || !draft.chains[0].graph->editable()) {
    notes.emplace_back(
        draft.program.empty()
            ? "not fused: the body runs operators on several threads at once"
            : "not fused: the graph has nodes that CUDA does not allow to be rearranged");
    return draft;
  }
  Frozen* const frozen = draft.executable->frozen.get();
  Optimizer optimizer{std::move(draft.program), warm_up.context(),
                      !warm_up.can_restart || !plan.can_undo, plan.fast, frozen};
  for (const Schedule& schedule : optimizer.run(/*gathers=*/plan.overlap != Overlap::on)) {
    const Program& program = optimizer.program();
    if (schedule.size() == program.size() && std::ranges::none_of(schedule, &Group::generated))
      continue;
    try {
      draft.chains.push_back(rewritten(draft.chains[0], program, schedule,
                                       warm_up.context().device(), optimizer.tuner(),
                                       draft.executable->workspaces));
    } catch (const Exception& thrown) {
      if (!plan.fast) throw;
      throw Setback{Cause::fast_failed,
                    thrown.error()};  // A library's call may lack its workspace.
    }
  }
  notes.insert(notes.end(), optimizer.notes().begin(), optimizer.notes().end());
  draft.program = std::move(optimizer).take_program();
  for (const Range segment : draft.executable->workspaces.segments())
    draft.report().pool_bytes += segment.size();
  if (plan.fast && any_fused(warm_up.last().record.steps)) {
    notes.emplace_back(
        "not fused: the kernels that TorchScript made; call "
        "torch::jit::setTensorExprFuserEnabled(false) before the module first runs");
  }
  if (frozen != nullptr) {
    draft.report().frozen_weights = frozen->keep_copies_for(draft.program);
    draft.report().frozen_bytes = frozen->bytes();
  }
  return draft;
}

/// Lets a test prove that it notices a missing kind of edge.
inline Hazards& hazards_for_testing() {
  static Hazards hazards;
  return hazards;
}

/// Whether launches have no effect that the rollback misses.
inline bool may_repeat(const Draft& draft, const Plan& plan) {
  return plan.can_undo && (draft.attribution.unattributed == 0 || plan.state_named);
}

/// The graph of `chain` with only the edges that data needs, or why there is none.
[[gnu::cold]] inline std::pair<std::shared_ptr<const Graph>, std::string> branch(const Draft& draft,
                                                                                 const Chain& chain,
                                                                                 const Plan& plan) {
  const Graph& graph = *chain.graph;
  if (plan.overlap == Overlap::automatic && !may_repeat(draft, plan)) {
    return {nullptr,
            "timing would repeat their writes; name those in CaptureOptions::state, or ask for "
            "Overlap::on"};
  }
  if (graph.size() > overlap_node_limit) return {nullptr, too_many_nodes()};
  if (!graph.editable()) {
    return {nullptr, "the graph has nodes that CUDA does not allow to be rearranged"};
  }
  const Topology relaxed = relax(graph.topology(), chain.tasks, hazards_for_testing());
  if (longest_path(relaxed).size() == longest_path(graph.topology()).size()) {
    return {nullptr, "each operator on the longest path needs the one before it"};
  }
  return {std::make_shared<const Graph>(graph.rewired(relaxed)), ""};
}

/// Instantiates the forms that the plan leaves to choose from: the shortest chain, and then the
/// branched forms.
[[gnu::cold]] inline Draft arrange(Draft draft, const Plan& plan) {
  const std::size_t shortest = draft.chains.size() - 1;
  std::string blocker;
  for (std::size_t i = shortest; plan.overlap != Overlap::off; --i) {
    std::shared_ptr<const Graph> branched;
    std::tie(branched, blocker) = branch(draft, draft.chains[i], plan);
    if (branched) draft.add_form(i, branched, false);
    // Priorities are only a candidate, so a graph that does not take them is no error.
    quietly([&] {
      if (!branched || !plan.time) return;
      const auto urgent = std::make_shared<Graph>(branched->rewired(branched->topology()));
      urgent->prioritize(critical_nodes(urgent->topology()));
      draft.add_form(i, urgent, true);
    });
    if (i <= 1) break;  // The captured chain serves only if there is no other.
  }
  if (draft.forms.empty() && !blocker.empty()) draft.report().blockers.push_back(blocker);
  if (draft.forms.empty() || plan.time) {
    draft.add_form(shortest, draft.chains[shortest].graph, false);
    std::rotate(draft.forms.begin(), draft.forms.end() - 1, draft.forms.end());
  }
  if (draft.forms.size() == 1) draft.choose(0);
  return draft;
}

/// Keeps the fastest form. `own_pool` tells that another pass could start from an empty pool.
[[gnu::cold]] inline Draft fastest(Draft draft, WarmUp& warm_up, Example example, const Plan& plan,
                                   bool own_pool) {
  Report& report = draft.report();
  std::vector<std::shared_ptr<const Form>> forms;
  for (const Draft::Candidate& candidate : draft.forms) forms.push_back(candidate.form);
  const bool times_fusion =
      draft.chains.size() > 1 && plan.time && may_repeat(draft, plan) && !report.unfused_us;
  if (times_fusion) {
    forms.push_back(std::make_shared<Form>(draft.chains[0].graph, draft.chains[0].labels, false));
  }
  if (forms.size() > 1) {
    const std::vector<Samples> samples = DryRun{warm_up, *draft.executable, example}.time(forms);
    std::vector<double> times;
    for (std::size_t i = 0; i < draft.forms.size(); ++i) times.push_back(median(samples[i]));
    if (times_fusion) {
      report.fused_us = times[0];
      report.unfused_us = median(samples.back());
    }
    if (times_fusion && !means_for_testing() && fusion_loses(samples[0], samples.back())) {
      throw Setback{Cause::fusion_lost, {Errc::capture_failed, "fusion was in vain"}, report};
    }
    std::size_t best = 0;
    if (times.size() > 1) {
      const Choice choice = choose_form(times, plan.overlap == Overlap::on);
      report.chain_us = times[0];
      report.overlapped_us = choice.overlapped_us;
      best = choice.form;
    }
    draft.choose(best);
  }
  // Fast kernels have a use for that memory too.
  if (plan.overlap != Overlap::off && !report.overlapped && !report.fast && own_pool &&
      !draft.executable->pool()->is_smallest()) {
    throw Setback{
        Cause::overlap_lost, {Errc::capture_failed, "overlap took memory in vain"}, report};
  }
  return draft;
}

/// Lets generated kernels do without the copy nodes next to them. Only for a graph whose buffers no
/// user sees.
[[gnu::cold]] inline Draft folded(Draft draft) {
  const Chain& chain = draft.chains[draft.forms[0].chain];
  if (chain.fusions.empty() || draft.attribution.any_opaque || !draft.report().staging_kernels)
    return draft;
  const auto side = [&](bool outputs) {
    const auto buffers = draft.executable->foldable(outputs);
    auto found =
        buffers ? fold_copies(draft.program, chain.schedule, *buffers, outputs) : std::nullopt;
    return found.value_or(Relocations{});
  };
  Relocations inputs = side(false);
  Relocations outputs = side(true);
  Folding folding{!inputs.empty(), !outputs.empty()};
  for (std::size_t i = 0; i < chain.schedule.size(); ++i) {
    if (!inputs.contains(i) && !outputs.contains(i)) continue;
    FusedLaunch launch = chain.schedule[i].launch();
    const auto& kernel = *FusedKernels::find(std::exchange(launch.source, {}),
                                             draft.executable->input.device.index());
    folding.kernels.push_back({chain.tasks[i].nodes.front(), &or_throw(kernel), std::move(launch),
                               inputs[i], outputs[i]});
  }
  if (!folding.kernels.empty()) draft.executable->fold(std::move(folding));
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
    report.notes.push_back("not compared with eager: others keep writing to " + *disturbed);
    return draft;
  }
  if (far && !disturbed) throw Setback{Cause::fast_failed, {Errc::replay_mismatch, *far}, report};
  throw Setback{
      disturbed ? Cause::disturbed : Cause::mismatch,
      make_error(Errc::replay_mismatch,
                 "a replay differs from the eager call: ", mismatch ? *mismatch : *far,
                 "; some work is missing from the graph or depends on the host (a raw launch on "
                 "another stream, or with a changing argument)"),
      report};
}

}  // namespace reprise::detail
