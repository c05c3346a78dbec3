#pragma once

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "reprise/capture/forms.hpp"
#include "reprise/capture/optimizing.hpp"
#include "reprise/capture/shared_pool.hpp"
#include "reprise/capture/stages.hpp"

namespace reprise::detail {

/// One pass. The captured run is the body's last, or its leftovers would not be the graph's.
[[gnu::cold]] inline std::unique_ptr<CudaExecutable> capture_once(WarmUp& warm_up, Example example,
                                                                  const Plan& plan,
                                                                  const Effort& effort,
                                                                  const SharedPool& place,
                                                                  bool shared) {
  const std::shared_ptr<Pool> open = shared ? place.pool.lock() : nullptr;
  Captured captured =
      record(warm_up, example, plan, open ? open : std::make_shared<Pool>(), shared);
  require_repeatable(captured, warm_up, plan);
  const bool fused = any_fused(captured.record.steps);
  Draft draft = assemble(std::move(captured), example.signature, plan, warm_up.last().written(),
                         [](const Buffer&) { return true; });
  draft.executable->order = place.order;
  if (draft.executable->stateful) warm_up.state().be_alone();
  if (effort.only_reserves) return std::move(draft.executable);
  // What fused kernels read may have been seen while TorchScript was still profiling.
  if (fused) draft.executable->liveness.watch(warm_up.first().record);
  draft = hoisted(std::move(draft));
  draft = optimize(std::move(draft), warm_up, plan, effort);
  const Plan rest = draft.executable->optimization ? stopgap_plan(plan) : plan;
  draft = arrange(std::move(draft), rest);
  draft = fastest(std::move(draft), warm_up, example, rest, effort, /*own_pool=*/!open);
  if (shared) draft = folded(std::move(draft));
  return verified(std::move(draft), warm_up, example, plan).executable;
}

inline void prepare_pass(Plan::First first, WarmUp& warm_up, Example example) {
  using First = Plan::First;
  if (first == First::empty_cache) allocator::emptyCache();
  if (first == First::swap_generator) warm_up.state().take_over_default_generator();
  if (first == First::swap_generator || first == First::warm_up) warm_up.require_settled(example);
  for (int i = 0; first == First::measure_noise && i < 2; ++i) warm_up.run(example, true);
}

/// From a body to a finished graph. With `cache`, the graph goes into that pool if it can, and has
/// no buffers to show.
[[gnu::cold]] inline std::shared_ptr<Executable> capture_graph(WarmUp& warm_up, Example example,
                                                               SharedPool* cache,
                                                               Effort effort = {}) {
  RECORD_USER_SCOPE("reprise::capture");
  warm_up.require_settled(example);
  const Record& eager = warm_up.last().record;
  const bool shared = cache != nullptr && !warm_up.last().needs_own_pool;
  const auto reads = [](const Step& step) { return !step.reads.empty(); };
  Plan plan =
      first_plan(warm_up.options(), std::count_if(eager.steps.begin(), eager.steps.end(), reads),
                 warm_up.can_undo());
  // A second capture would write the state of such a body again.
  if (!plan.can_undo) effort = {.earlier = effort.earlier};
  const SupportKernels& support = SupportKernels::on(example.signature.device.index());
  const bool decides = !effort.only_reserves && std::ranges::any_of(eager.steps, &Step::marks);
  if (!effort.is_in_call || decides) support.compile();
  plan.has_copy_kernels = support.are_ready();

  std::unique_ptr<CudaExecutable> graph;
  while (!graph) {
    prepare_pass(plan.first, warm_up, example);
    try {
      graph = capture_once(warm_up, example, plan, effort, cache != nullptr ? *cache : SharedPool{},
                           shared);
    } catch (const Setback& setback) {
      std::optional<Plan> next = revised(std::move(plan), setback);
      if (!next) throw;
      if (setback.cause == Cause::fast_failed || setback.cause == Cause::kernel_refused)
        failed_check_for_testing()(setback.what());
      plan = *std::move(next);
    }
  }

  if (std::ranges::count(plan.known.notes, c10::str("not fused: ", fused_graph_differed)) > 0)
    failed_check_for_testing()(fused_graph_differed);
  if (graph->report.unattributed_nodes > 0 && warm_up.options().rollback) {
    graph->report.notes.emplace_back(
        "rollback may be incomplete: name what raw kernels write in CaptureOptions::state");
  }
  if (shared) {
    graph->release_buffers();
    cache->pool = graph->pool();
    cache->bytes = graph->report.pool_bytes;
  } else {
    example.load(graph->input_buffers);
  }
  warm_up.context().synchronize();
  return publish(std::move(graph));
}

}  // namespace reprise::detail
