#pragma once

// What the results of a body that runs in grad mode have a gradient for.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/capture/example.hpp"
#include "reprise/capture/run.hpp"
#include "reprise/trace/recorder.hpp"
#include "reprise/trace/subgraph.hpp"

namespace reprise::detail {

/// Tells whether some tensors have been written to. It does not keep them alive.
class Versions {
 public:
  void add(const at::Tensor& tensor) {
    const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
    if (counter.enabled()) counters_.push_back(counter);
  }

  [[nodiscard]] std::uint64_t now() const {
    std::uint64_t sum = 0;
    for (const c10::VariableVersion& counter : counters_) sum += counter.current_version();
    return sum;
  }

 private:
  c10::SmallVector<c10::VariableVersion, 4> counters_;
};

struct Lineage {
  struct Source {
    std::optional<std::size_t> input;
    WeakTensor weight;
    ResultSet results;
    /// Its place among the gradients of a graph that has both passes.
    std::optional<std::size_t> gradient{};
  };

  /// For each result, whether it has a history.
  std::vector<bool> tracked{};
  std::vector<Source> sources{};
  /// The results that the graph has a backward pass for.
  ResultSet seeded = 0;
  /// Those that no graph could have one for, as `Subgraph::through_flow`.
  ResultSet through_flow = 0;
  /// The body writes to a tensor that has a history, which no replay would extend, or trains
  /// weights itself. The `sources` are then all that backward could ask for, so that it meets the
  /// error.
  bool writes_tracked = false;

  c10::Device device = c10::kCPU;
  /// Set where the random numbers of a call depend on its padding.
  std::optional<Signature> padded{};
  /// As `GraphBuffers::written`, and for `InPlace` inputs too.
  std::vector<bool> written{};
  /// Of the outside tensors that the body only reads, and of those that its backward pass uses.
  Versions read{};
  Versions saved{};
  /// What the body both writes and computes from, unless that is large.
  std::vector<WeakStorage> state{};
  std::vector<c10::weak_intrusive_ptr<c10::GeneratorImpl>> generators{};
  /// No later run could draw the same dropout masks.
  bool unrepeatable = false;
  /// To the weights among the `sources` that are leaves. Making them takes longer than a replay.
  torch::autograd::edge_list edges{};

  [[nodiscard]] bool any() const { return std::ranges::count(tracked, true) > 0; }
};

/// Runs the user's body under a recorder, and notes its `Lineage`. If some results are `seeded`, a
/// `Pause` and their backward pass follow, whose gradients are further outputs.
class TracedBody final : public Body {
 public:
  TracedBody(Body& body, ResultSet seeded)
      : Body(body.input_paths, body.output_paths), body_(&body), seeded_(seeded) {
    warned = body.warned;
  }
  ~TracedBody() override { body_->warned = warned; }

  /// `run` is an eager one.
  [[nodiscard, gnu::cold]] std::shared_ptr<Lineage> lineage(const Run& run,
                                                            c10::Device device) const {
    const Record& record = run.record;
    auto found = std::make_shared<Lineage>(latest_);
    if (found->sources.empty()) return found;
    found->device = device;
    found->written = run.written();
    found->unrepeatable = record.rnn_dropout.has_value();
    for (const auto& [generator, distance] : run.draws)
      found->generators.emplace_back(generator.getIntrusivePtr());

    std::vector<bool> used_later(record.buffers.size());
    for (std::size_t i = record.pause ? record.pause->step : SIZE_MAX; i < record.steps.size();
         ++i) {
      for (const std::uint32_t index : record.steps[i].buffers) used_later[index] = true;
    }
    for_each_owner(record, [&](const at::Tensor& tensor, const Buffer& buffer) {
      if (!buffer.written()) found->read.add(tensor);
      if (used_later[&buffer - record.buffers.data()] && !buffer.rnn_dropout)
        found->saved.add(tensor);
    });

    constexpr std::size_t most_state = std::size_t{16} << 20U;
    std::size_t bytes = 0;
    for (const Buffer& buffer : record.buffers) {
      if (buffer.origin < Origin::in_place || !buffer.written() || buffer.rnn_dropout) continue;
      if (buffer.origin == Origin::in_place) found->written[~buffer.identity] = true;
      if (is_read(record, buffer.range) && (bytes += buffer.range.size()) <= most_state)
        found->state.push_back(buffer.storage);
    }
    return found;
  }

 private:
  /// Stands for the gradient of a result while a graph is made. As in a call, padding gets zeros.
  struct Seed {
    at::TensorOptions options;
    at::DimVector sizes, strides, unpadded;

    [[nodiscard]] at::Tensor make() const {
      at::Tensor seed = at::empty_strided(sizes, strides, options).zero_();
      at::Tensor part = seed;
      for (std::size_t d = 0; d < std::min(sizes.size(), unpadded.size()); ++d)
        part = part.slice(static_cast<std::int64_t>(d), 0, unpadded[d]);
      part.copy_(varied(part) - 0.375);
      return seed;
    }
  };

  Bundled invoke(Tensors& inputs, c10::IntArrayRef extents) override {
    Tensors tracked_inputs;
    for (const at::Tensor& input : inputs)
      tracked_inputs.push_back(input.requires_grad() ? input : at::Tensor{});
    Bundled out = body_->run(std::move(inputs), extents);
    resolve_outputs(out);

    auto& recorder = dynamic_cast<Recorder&>(*active_interceptor());
    latest_ = {.writes_tracked = writes_tracked(recorder.record())};
    Tensors results;
    for (std::size_t i = 0; i < out.tensors.size(); ++i) {
      const at::Tensor& result = out.tensors[i];
      latest_.tracked.push_back(out.kinds[i] != LeafKind::in_place && result.defined() &&
                                result.requires_grad());
      results.push_back(latest_.tracked[i] ? result : at::Tensor{});
    }
    if (!latest_.any()) return out;
    if (latest_.writes_tracked) {
      const auto add = [&](const at::Tensor& tensor, std::optional<std::size_t> input) {
        if (tensor.requires_grad())
          latest_.sources.push_back({input, WeakTensor{tensor.getIntrusivePtr()}, 0});
      };
      for (std::size_t i = 0; i < tracked_inputs.size(); ++i) add(tracked_inputs[i], i);
      for_each_owner(recorder.record(), [&](auto& tensor, auto& /*buffer*/) { add(tensor, {}); });
      return out;
    }

    Subgraph graph{results, tracked_inputs, recorder.record()};
    latest_.through_flow = graph.through_flow();
    for (const auto& [tensor, input, reached] : graph.sources()) {
      latest_.sources.push_back({input, WeakTensor{tensor.getIntrusivePtr()}, reached});
      latest_.seeded |= reached & seeded_;
    }
    if (latest_.seeded != 0) append_gradients(graph, recorder, results, out);
    return out;
  }

  static bool writes_tracked(const Record& record) {
    const auto tracked = [&](const WeakTensor& owner) {
      const at::Tensor tensor{owner.lock()};
      return tensor.requires_grad() && (record.backward || !tensor.is_leaf());
    };
    return std::ranges::any_of(record.buffers, [&](const Buffer& buffer) {
      return buffer.origin >= Origin::in_place && buffer.written() &&
             std::ranges::any_of(buffer.owners, tracked);
    });
  }

  void append_gradients(Subgraph& graph, Recorder& recorder, const Tensors& results, Bundled& out) {
    std::vector<std::size_t> places;
    std::vector<Seed> wanted;
    for (std::size_t i = 0; i < results.size(); ++i) {
      const at::Tensor& result = results[i];
      if (!result.defined() || (latest_.seeded & result_bit(i)) == 0) continue;
      places.push_back(i);
      wanted.push_back({result.options().device(recorder.device()), at::DimVector{result.sizes()},
                        dense_strides(result, result.sizes()),
                        sizes_.try_emplace(i, result.sizes()).first->second});
    }
    const auto make_seeds = [wanted](const Tensors& /*none*/) {
      Bundled made;
      for (const Seed& seed : wanted) made.tensors.push_back(seed.make());
      return made;
    };
    const Bundled given = recorder.pause(results.size(), {make_seeds});

    std::vector<at::Tensor> seeds(results.size());
    for (std::size_t k = 0; k < places.size(); ++k)
      seeds[places[k]] = given.tensors[k].to(results[places[k]].device());
    const std::vector<at::Tensor> found = graph.gradients(seeds, /*create_graph=*/false);
    for (std::size_t j = 0; j < found.size(); ++j) {
      if (!found[j].defined()) continue;
      latest_.sources[j].gradient = out.tensors.size() - results.size();
      out.tensors.push_back(found[j]);
      out.kinds.push_back(LeafKind::tensor);
    }
  }

  Body* body_;
  ResultSet seeded_;
  Lineage latest_;
  /// Those of the results in the first run, which is not padded.
  std::map<std::size_t, at::DimVector> sizes_;
};

}  // namespace reprise::detail
