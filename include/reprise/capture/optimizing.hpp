#pragma once

// The stages of a capture that replace its operators: by work that is done ahead, and by generated
// kernels.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/capture/draft.hpp"
#include "reprise/capture/plan.hpp"
#include "reprise/optimize/failed_check.hpp"
#include "reprise/optimize/optimizer.hpp"
#include "reprise/program/hoisting.hpp"
#include "reprise/replay/support_kernels.hpp"
#include "reprise/trial/warm_up.hpp"

namespace reprise::detail {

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

/// Whether there is anything that the optimizer could work on. Otherwise the report may say why
/// not.
inline bool is_optimizable(const Draft& draft, const Plan& plan) {
  if (!plan.fuse || draft.attribution.steps.empty()) return false;
  if (!draft.program.empty() && draft.chains[0].graph->editable()) return true;
  draft.report().notes.emplace_back(
      draft.program.empty()
          ? "not fused: the body runs operators on several threads at once"
          : "not fused: the graph has nodes that CUDA does not allow to be rearranged");
  return false;
}

inline Optimizer::Wishes wishes_of(const Draft& draft, const Plan& plan, Repack repack) {
  return {.fast = plan.fast,
          .gathers = plan.overlap != Overlap::on,
          .has_raw_launches = draft.attribution.unattributed > 0,
          .repack = std::move(repack),
          .spare_capacity = plan.spare_capacity};
}

/// Starts to fill the store with what `draft` needs. The work shares no memory with the graph.
[[gnu::cold]] inline std::shared_ptr<Optimization> start_optimization(const Draft& draft,
                                                                      const Plan& plan,
                                                                      const Optimization* earlier) {
  const c10::Device device = draft.executable->input.device;
  const Frozen* const frozen = draft.executable->frozen.get();
  return std::make_shared<Optimization>(
      [program = draft.program, platform = Platform{device},
       wishes = wishes_of(draft, plan,
                          frozen != nullptr ? imagined_copies(frozen->constants) : Repack{}),
       &support = SupportKernels::on(device.index())](Workshop& workshop) mutable {
        if (!program.empty()) Optimizer{std::move(program), wishes, platform, workshop}.run();
        support.compile();
      },
      earlier);
}

/// Adds the chains in which generated kernels stand for operators. Tells whether the store has had
/// all that is needed for them; if not, the draft is as it was.
[[gnu::cold]] inline bool add_fused_chains(Draft& draft, const Plan& plan,
                                           const Optimization* earlier) {
  Frozen* const frozen = draft.executable->frozen.get();
  const auto real_copies = [&](const Strided& weight, const at::DimVector& strides) {
    std::optional<Strided> copy;
    if (frozen->constants.contains(weight.range()))  // Without the memory, the weight serves.
      quietly([&] { copy = frozen->copy_of(weight, strides); });
    return copy;
  };
  const Platform platform{draft.executable->input.device};
  Workshop::Notebook notebook = Optimization::notebook_after(earlier);
  Workshop workshop{notebook, /*is_last=*/earlier != nullptr && earlier->is_last()};
  Optimizer optimizer{draft.program,
                      wishes_of(draft, plan, frozen != nullptr ? real_copies : Repack{}), platform,
                      workshop};
  std::vector<Schedule> schedules;
  try {
    schedules = optimizer.run();
  } catch (const Workshop::Unknown&) {
    return false;
  }

  add_new(draft.report().notes, optimizer.notes());
  for (const std::string& what : optimizer.failed_checks()) failed_check_for_testing()(what);
  draft.program = std::move(optimizer).take_program();
  for (const Schedule& schedule : schedules) {
    const auto is_captured = [](const Operation& each) { return !each.is_added; };
    if (std::ssize(schedule) == std::ranges::count_if(draft.program, is_captured) &&
        std::ranges::none_of(schedule, &Group::generated))
      continue;
    try {
      Chain chain = rewritten(draft.chains[0], draft.program, schedule, *draft.executable);
      chain.fast = plan.fast && chain.is_restated;
      draft.chains.push_back(std::move(chain));
    } catch (const c10::OutOfMemoryError& thrown) {
      throw Setback{Cause::out_of_memory, {Errc::out_of_memory, thrown.what_without_backtrace()}};
    } catch (const Exception& thrown) {
      // A library's call may lack its workspace, and the driver may refuse a kernel.
      throw Setback{plan.fast ? Cause::fast_failed : Cause::kernel_refused, thrown.error()};
    }
  }
  for (const auto& [name, provenance] : workshop.used) draft.count(provenance);
  return true;
}

/// Has generated kernels stand for operators. If `effort` does not allow that yet, the graph stays
/// plain and gets an `Optimization`.
[[gnu::cold]] inline Draft optimize(Draft draft, WarmUp& warm_up, const Plan& plan, Effort effort) {
  const bool fuses = is_optimizable(draft, plan);
  if (!fuses) draft.program.clear();
  bool is_final = plan.has_copy_kernels && (!fuses || effort.level != Effort::Level::plain);
  while (is_final && fuses && !add_fused_chains(draft, plan, effort.earlier.get())) {
    is_final = effort.level == Effort::Level::complete;
    if (!is_final) break;
    const std::shared_ptr<Optimization> next =
        start_optimization(draft, plan, effort.earlier.get());
    next->finish(warm_up.context());
    effort.earlier = next;
  }
  if (!is_final)
    draft.executable->optimization = start_optimization(draft, plan, effort.earlier.get());

  Report& report = draft.report();
  for (const Range segment : draft.executable->workspaces.segments())
    report.pool_bytes += segment.size();
  if (draft.executable->spare) report.pool_bytes += draft.executable->spare->range.size();
  if (plan.fast && any_fused(warm_up.last().record.steps)) {
    report.notes.emplace_back(
        "not fused: the kernels that TorchScript made; call "
        "torch::jit::setTensorExprFuserEnabled(false) before the module first runs");
  }
  if (Frozen* const frozen = draft.executable->frozen.get()) {
    report.frozen_weights = frozen->keep_copies_for(draft.program);
    report.frozen_bytes = frozen->bytes();
    if (!is_final) report.frozen_operators = 0;
    frozen->watch_writes();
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
    FusedLaunch launch = with_encoded_maps(chain.schedule[i].launch());
    const auto kernel =
        load_fused(std::exchange(launch.source, {}), draft.executable->input.device.index());
    draft.executable->generated.insert(kernel);
    folding.kernels.push_back(
        {chain.tasks[i].nodes.front(), kernel.get(), std::move(launch), inputs[i], outputs[i]});
  }
  if (!folding.kernels.empty()) draft.executable->fold(std::move(folding));
  return draft;
}

}  // namespace reprise::detail
