#pragma once

// The stages of a capture that arrange its nodes in several forms, and keep the fastest.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "reprise/capture/draft.hpp"
#include "reprise/capture/dry_run.hpp"
#include "reprise/capture/plan.hpp"
#include "reprise/optimize/optimizer.hpp"

namespace reprise::detail {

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
            "timing the graph would repeat the writes of raw launches; name those in "
            "CaptureOptions::state, or ask for "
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

/// Lists the forms that the plan leaves to choose from: the shortest chain, and then the branched
/// forms.
[[gnu::cold]] inline Draft arrange(Draft draft, const Plan& plan) {
  const std::size_t shortest = draft.chains.size() - 1;
  std::string blocker;
  for (std::size_t i = shortest; plan.overlap != Overlap::off; --i) {
    std::shared_ptr<const Graph> branched;
    std::tie(branched, blocker) = branch(draft, draft.chains[i], plan);
    if (branched) draft.forms.push_back({i, branched});
    if (branched && plan.time) draft.forms.push_back({i, branched, /*priorities=*/true});
    if (i <= 1) break;  // The captured chain serves only if there is no other.
  }
  if (draft.forms.empty() && !blocker.empty()) draft.report().blockers.push_back(blocker);
  if (draft.forms.empty() || plan.time)
    draft.forms.insert(draft.forms.begin(), {shortest, draft.chains[shortest].graph});
  return draft;
}

/// Names the timings of the `forms` of `draft`, whose body has made the `eager` record. No address
/// enters it.
[[gnu::cold]] inline StoreKey<std::vector<Samples>> key_of_forms(
    const Draft& draft, const std::vector<Draft::Candidate>& forms, const Record& eager) {
  std::uint64_t work = draft.report().staging_bytes;
  for (const Step& step : eager.steps) {
    work = mix(work, digest_of(step.name));
    for (const Argument& argument : step.arguments) work = mix(work, argument.digest);
    for (const Range range : step.reads) work = mix(work, range.size());
  }
  std::string shapes;
  for (const Draft::Candidate& form : forms)
    shapes += encoded(form.chain, form.priorities, form.graph->size());
  for (const Chain& chain : draft.chains) {
    for (const Group& group : chain.schedule)
      work = mix(work, digest_of(encoded(group.last(), group.tactic, group.algorithm)));
  }
  return Platform{draft.executable->input.device}.key<std::vector<Samples>>("forms", work, shapes);
}

/// The latencies of the `forms`, from the store or by trial. Priorities are only a candidate, so a
/// graph that does not take them is no error, and gets no samples.
[[gnu::cold]] inline std::vector<Samples> latencies(const Draft& draft,
                                                    std::vector<Draft::Candidate>& forms,
                                                    WarmUp& warm_up, Example example,
                                                    const Effort& effort) {
  const auto key = key_of_forms(draft, forms, warm_up.last().record);
  std::optional<Stored<std::vector<Samples>>> stored = kernel_store().find(key);
  if (!stored) {
    std::vector<std::shared_ptr<const Form>> made;
    for (Draft::Candidate& form : forms) {
      form.priorities ? quietly([&] { (void)draft.form_of(form); }) : void(draft.form_of(form));
      made.push_back(form.form);
    }
    const std::chrono::milliseconds limit{effort.is_in_call ? 20 : 40};
    DryRun dry_run{warm_up, *draft.executable, example};
    std::vector<Samples> samples = dry_run.time(made, limit);
    // On a busy GPU a few calls may all be slow. A verdict against fusion lasts, so it needs more.
    const bool times_fusion = forms.back().chain == 0 && forms[0].chain != 0;
    if (times_fusion && fusion_loses(samples[0], samples.back()))
      samples = dry_run.time(made, 10 * limit);
    stored = kernel_store().keep(key, samples);
  }
  draft.count(stored->provenance);
  return std::move(stored->value);
}

/// Keeps the fastest form. `own_pool` tells that another pass could start from an empty pool.
[[gnu::cold]] inline Draft fastest(Draft draft, WarmUp& warm_up, Example example, const Plan& plan,
                                   const Effort& effort, bool own_pool) {
  Report& report = draft.report();
  const std::size_t count = draft.forms.size();
  const bool times_fusion =
      draft.chains.size() > 1 && plan.time && may_repeat(draft, plan) && !report.unfused_us;
  std::vector<Draft::Candidate> forms = std::move(draft.forms);
  if (times_fusion) forms.push_back({0, draft.chains[0].graph});
  std::size_t best = 0;
  if (forms.size() > 1) {
    const std::vector<Samples> samples = latencies(draft, forms, warm_up, example, effort);
    std::vector<double> times;
    for (std::size_t i = 0; i < count; ++i) times.push_back(typical(samples[i]));
    if (times_fusion) {
      report.fused_us = times[0];
      report.unfused_us = typical(samples.back());
    }
    if (times_fusion && !means_for_testing() && fusion_loses(samples[0], samples.back())) {
      throw Setback{Cause::fusion_lost, {Errc::capture_failed, "fusion was in vain"}, report};
    }
    if (count > 1) {
      const Choice choice = choose_form(times, plan.overlap == Overlap::on);
      report.chain_us = times[0];
      report.overlapped_us = choice.overlapped_us;
      best = choice.form;
    }
    if (!draft.executable->pace)
      draft.executable->pace = std::chrono::nanoseconds{std::llround(1000 * times[best])};
  }
  draft.forms = std::move(forms);
  draft.choose(best);
  // Kernels for products and reductions have a use for that memory too.
  const bool is_restated = draft.chains[draft.forms[0].chain].is_restated;
  if (plan.overlap != Overlap::off && !report.overlapped && !is_restated && own_pool &&
      !draft.executable->optimization && !draft.executable->pool()->is_smallest()) {
    throw Setback{
        Cause::overlap_lost, {Errc::capture_failed, "overlap took memory in vain"}, report};
  }
  return draft;
}

}  // namespace reprise::detail
