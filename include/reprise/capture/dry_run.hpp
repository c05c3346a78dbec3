#pragma once

// Launching a new graph without a trace: to compare it with eager, and to time its forms.

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "reprise/capture/plan.hpp"
#include "reprise/replay/cuda_executable.hpp"
#include "reprise/trial/warm_up.hpp"

namespace reprise::detail {

/// Calls of a graph on the warm_up's inputs, state and random numbers, each undone afterwards.
class DryRun {
 public:
  DryRun(WarmUp& warm_up, CudaExecutable& graph, Example example)
      : warm_up_(&warm_up),
        graph_(&graph),
        example_(example),
        inputs_(example.allocate()),
        flat_(view_of(inputs_, example.values.extents,
                      [&](std::size_t i) { return example.values.leaves[i].kind; })) {
    if (const std::optional<Pause>& pause = warm_up.last().record.pause) {
      // A call has the seed that tells which results have gradients on the host.
      for (const at::Tensor& seed : pause->make_seeds())
        seeds_.push_back(seed.scalar_type() == at::kLong ? seed.cpu() : seed);
    }
    graph.draws.start_of = [&warm_up](const at::Generator& source) {
      return warm_up.state().start_of(source);
    };
  }
  DryRun(DryRun&&) = delete;
  ~DryRun() { graph_->draws.start_of = {}; }

  /// Describes how a replay differs from the last eager run, if it does. `integers` are as in
  /// `poison`, and `any_opaque` as in `Attribution`. `other` is a form to launch for this alone.
  [[gnu::cold]] std::optional<std::string> mismatch(const std::vector<Range>& integers,
                                                    bool any_opaque,
                                                    std::shared_ptr<const Form> other) {
    const auto back = finally([&] { graph_->try_out(nullptr); });
    graph_->try_out(std::move(other));
    const Reference& eager = warm_up_->reference();
    std::vector<Observed> replayed;
    // A launch that missed the graph ran for real, on a stream that nobody waits for. However late
    // it lands, it can make only one replay right.
    for (int i = 0; i < 2; ++i) {
      replayed.clear();
      poison(integers);
      replayed = results();
      if (auto found = eager.mismatch(replayed)) return found;
    }
    if (!eager.noisy() || !any_opaque) return std::nullopt;

    // Eager runs also differ where a raw launch gets a new argument each time. Replays then vary
    // less than they do, which they would not if a kernel were the cause.
    Reference replays;
    replays.update(replayed, false);
    for (int i = 0; i < 4; ++i) replays.update(results(), true);
    return replays.mismatch(eager.results(), {.tipping = false});
  }

  /// The same for a form that rounds otherwise. Rounding can decide an index, or the sign of an
  /// optimizer's step, so indices do not count, and state only has to stay finite.
  [[gnu::cold]] std::optional<std::string> beyond_rounding(const std::vector<Range>& integers) {
    poison(integers);
    const std::vector<Observed> replayed = results();
    const std::vector<Observed>& eager = warm_up_->reference().results();
    const double limit = 10 * precision_of(warm_up_->last().record);
    for (std::size_t i = 0; i < std::min(eager.size(), replayed.size()); ++i) {
      const at::Tensor expected = eager[i].whole();
      const at::Tensor actual = replayed[i].whole();
      if (!expected.defined() || !actual.defined() || !expected.is_floating_point()) continue;
      const double gap = relative_gap(expected, actual);
      if (i < graph_->output.slots.size() ? gap > limit : std::isinf(gap))
        return c10::str("with fast kernels, ", eager[i].label, " was off by ", gap, " of its size");
    }
    return std::nullopt;
  }

  /// The latencies of calls in each form. The forms take turns, for about `limit` in all.
  /// A form may be null, and then gets no samples.
  [[gnu::cold]] std::vector<Samples> time(const std::vector<std::shared_ptr<const Form>>& forms,
                                          std::chrono::milliseconds limit) {
    constexpr int fewest_rounds = 3;
    constexpr int most_rounds = 15;
    constexpr double short_call = 500;
    const auto deadline = Clock::now() + limit;
    std::vector<Samples> samples(forms.size());
    // The first round also uploads the graphs, which makes it an outlier like any other.
    for (int round = 0; round < most_rounds; ++round) {
      if (round >= fewest_rounds &&
          (Clock::now() > deadline || std::ranges::all_of(samples, is_steady)))
        break;
      for (std::size_t i = 0; i < forms.size(); ++i) {
        if (!forms[i]) continue;
        graph_->use(forms[i]);
        // The first call after another form is a few microseconds slower, most of all after a long
        // wait. That would decide between short ones.
        double took = latency();
        if (took < short_call) took = latency();
        samples[i].insert(std::ranges::upper_bound(samples[i], took), took);
      }
    }
    return samples;
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// Fills the pool with NaNs, or work that is missing from the graph could leave right values
  /// behind. `integers` get zeros instead, since a wild index would end the process.
  void poison(const std::vector<Range>& integers) {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    const auto fill = [&](Range range, int byte) {
      check_cuda(cudaMemsetAsync(pointer_to(range.begin), byte, range.size(), stream),
                 "overwrite the graph's memory");
    };
    const std::vector<Range> segments = segments_of(graph_->pool()->id);
    // Other graphs of the pool may be serving calls meanwhile.
    graph_->order->submit(stream, [&] {
      for (const Range& segment : segments) {
        fill(segment, 0xFF);
        for (const Range& range : integers) {
          if (segment.contains(range)) fill(range, 0);
        }
      }
    });
  }

  /// The microseconds of one call, which is undone.
  double latency() {
    const auto undo = finally([&] { warm_up_->state().restore(); });
    example_.load(inputs_);
    Bundled outputs;
    return std::chrono::duration<double, std::micro>{call(outputs)}.count();
  }

  /// Gives its latency.
  Clock::duration call(Bundled& outputs) {
    warm_up_->context().synchronize();
    const auto start = Clock::now();
    launch(outputs);
    const std::chrono::nanoseconds host = Clock::now() - start;
    warm_up_->context().synchronize();
    const std::chrono::nanoseconds took = Clock::now() - start;
    graph_->pace = std::min(graph_->pace.value_or(took), std::max(host, took - host));
    return took;
  }

  void launch(Bundled& outputs) {
    if (seeds_.empty()) return graph_->call(flat_, outputs, nullptr, nullptr);
    const auto rest = std::make_shared<Suspended>();
    graph_->call(flat_, outputs, nullptr, rest.get());
    outputs.tensors.append(graph_->finish(*rest, seeds_, nullptr, /*again=*/false));
  }

  std::vector<Observed> results() {
    const auto undo = finally([&] { warm_up_->state().restore(); });
    example_.load(inputs_);
    Run run;
    call(run.outputs);
    run.state = warm_up_->state().contents();
    for (const at::Tensor& input : inputs_) run.inputs.push_back(input.detach());
    for (const Slot& slot : graph_->output.slots) run.outputs.kinds.push_back(slot.kind);
    return warm_up_->results_of(run, graph_->input);
  }

  at::NoGradGuard no_grad_;
  WarmUp* warm_up_;
  CudaExecutable* graph_;
  Example example_;
  Tensors inputs_;
  Flat flat_;
  /// These are for a graph that has a backward half.
  Tensors seeds_;
};

}  // namespace reprise::detail
