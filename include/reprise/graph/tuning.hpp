#pragma once

// Launching a new graph without a trace: to compare it with eager, and to time its forms.

#include "reprise/cuda/status.hpp"

#if REPRISE_HAS_CUDA
#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "reprise/graph/rehearsal.hpp"
#include "reprise/graph/replayer.hpp"

namespace reprise::detail {

/// Lets a test prove that it notices a missing kind of edge.
inline Hazards& hazards_for_testing() {
  static Hazards hazards;
  return hazards;
}

/// The graph with only the edges that data needs, or null, with the reason in the report.
[[gnu::cold]] inline std::shared_ptr<Graph> overlap(Replayer& replayer) {
  const Graph& chain = *replayer.chain;
  auto& blockers = replayer.report.blockers;
  if (chain.size() > overlap_node_limit) {
    blockers.push_back(c10::str("the graph has more than ", overlap_node_limit, " nodes"));
    return nullptr;
  }
  if (!chain.editable()) {
    blockers.emplace_back("the graph has nodes that CUDA does not allow to be rearranged");
    return nullptr;
  }
  const Topology relaxed =
      relax(chain.topology(), replayer.attribution().tasks, hazards_for_testing());
  if (longest_path(relaxed).size() == longest_path(chain.topology()).size()) {
    blockers.emplace_back("each operator on the longest path needs the one before it");
    return nullptr;
  }
  return std::make_shared<Graph>(chain.rewired(relaxed));
}

/// Calls of a graph on the rehearsal's inputs, state and random numbers, each undone afterwards.
class Trials {
 public:
  Trials(Rehearsal& rehearsal, Replayer& replayer, const Flat& example)
      : rehearsal_(&rehearsal),
        replayer_(&replayer),
        example_(&example),
        inputs_(allocate_inputs(replayer.input, example)),
        flat_(view_of(inputs_, example.extents,
                      [&](std::size_t i) { return example.leaves[i].kind; })) {
    replayer.draws.start_of = [&rehearsal](const at::Generator& source) {
      return rehearsal.start_of(source);
    };
  }

  /// Describes how a replay differs from the last eager run, if it does. Work that is missing from
  /// the graph could leave right values behind, so the pool is filled with NaNs first; `integers`
  /// get zeros instead, since a wild index would end the process.
  [[gnu::cold]] std::optional<std::string> mismatch(const std::vector<Range>& integers) {
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    const auto fill = [&](Range range, int byte) {
      check_cuda(cudaMemsetAsync(pointer_to(range.begin), byte, range.size(), stream),
                 "overwrite the graph's memory");
    };
    for (const Range& segment : segments_of(replayer_->pool()->id)) {
      fill(segment, 0xFF);
      for (const Range& range : integers) {
        if (segment.contains(range)) fill(range, 0);
      }
    }
    const Reference& eager = rehearsal_->reference();
    const std::vector<Observed> replayed = results();
    if (auto found = eager.mismatch(replayed)) return found;
    if (!eager.noisy() || !replayer_->attribution().any_opaque) return std::nullopt;

    // Eager runs also differ where a raw launch gets a new argument each time. Replays then vary
    // less than they do, which they would not if a kernel were the cause.
    Reference replays;
    replays.update(replayed, false);
    for (int i = 0; i < 4; ++i) replays.update(results(), true);
    return replays.mismatch(eager.results(), {.tipping = false});
  }

  /// The median latency of a call in each form, in microseconds. The forms take turns.
  [[gnu::cold]] std::vector<double> time(const std::vector<std::shared_ptr<const Form>>& forms) {
    using Clock = std::chrono::steady_clock;
    constexpr int fewest_rounds = 3;
    constexpr int most_rounds = 15;
    const auto deadline = Clock::now() + std::chrono::milliseconds{100};
    std::vector<std::vector<double>> samples(forms.size());
    // Round 0 uploads the graphs, and does not count.
    for (int round = 0; round <= most_rounds; ++round) {
      if (round > fewest_rounds && Clock::now() > deadline) break;
      for (std::size_t i = 0; i < forms.size(); ++i) {
        const auto undo = c10::make_scope_exit([&] { quietly([&] { rehearsal_->restore(); }); });
        replayer_->use(forms[i]);
        load_inputs(replayer_->input, *example_, inputs_);
        rehearsal_->bench().synchronize();
        Tensors outputs;
        const auto start = Clock::now();
        replayer_->call(flat_, outputs, nullptr);
        rehearsal_->bench().synchronize();
        const std::chrono::duration<double, std::micro> took = Clock::now() - start;
        if (round > 0) samples[i].push_back(took.count());
      }
    }
    std::vector<double> medians;
    for (std::vector<double>& times : samples) {
      std::sort(times.begin(), times.end());
      medians.push_back(times[times.size() / 2]);
    }
    return medians;
  }

 private:
  std::vector<Observed> results() {
    const auto undo = c10::make_scope_exit([&] { quietly([&] { rehearsal_->restore(); }); });
    load_inputs(replayer_->input, *example_, inputs_);
    Run run;
    run.outputs.extents = replayer_->output.extents;
    replayer_->call(flat_, run.outputs.tensors, nullptr);
    run.state = rehearsal_->state();
    for (const at::Tensor& input : inputs_) run.inputs.push_back(input.detach());
    for (std::size_t i = 0; i < run.outputs.tensors.size(); ++i) {
      // Part of the state, which the reference sees only as it was restored.
      if (replayer_->output.slots[i].kind == LeafKind::in_place) run.outputs.tensors[i].reset();
    }
    return rehearsal_->results_of(run, replayer_->input);
  }

  at::NoGradGuard no_grad_;
  Rehearsal* rehearsal_;
  Replayer* replayer_;
  const Flat* example_;
  Tensors inputs_;
  Flat flat_;
};

}  // namespace reprise::detail
#endif
