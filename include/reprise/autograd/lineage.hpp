#pragma once

// What the results of a body that runs in grad mode have a gradient for.

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/autograd/seed_layouts.hpp"
#include "reprise/autograd/subgraph.hpp"
#include "reprise/trace/recorder.hpp"
#include "reprise/trial/example.hpp"
#include "reprise/trial/run.hpp"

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

  /// A tensor that a call gives a history.
  struct Result {
    bool tracked = false;
    /// The position of the first result that is the same tensor. Mostly that is its own.
    std::size_t first = 0;
    /// The other results from which it is computed.
    std::vector<std::size_t> behind{};
    /// Set if the body does not return it, but has written to this input in grad mode.
    std::optional<std::size_t> input{};
  };

  /// A gradient that a backward pass inside the backward pass adds to the `grad()` of a leaf, as a
  /// re-entrant checkpoint does.
  struct Accumulation {
    WeakTensor leaf;
    /// Its place among the gradients of the graph.
    std::size_t gradient;
  };

  /// What the body returns, and then the inputs that it has written.
  std::vector<Result> results{};
  std::size_t returned = 0;
  std::vector<Source> sources{};
  /// The results that the graph has a backward pass for.
  ResultSet seeded = 0;
  /// Those that no graph could have one for, as `Subgraph::through_flow`.
  ResultSet through_flow = 0;
  /// Whether the graph's backward pass takes one more seed, as `Subgraph::gate` describes. That
  /// pass then serves only where the `seed_rules` hold.
  bool gated = false;
  std::vector<SeedRule> seed_rules{};
  std::vector<Accumulation> accumulations{};
  /// The layouts that it was captured for. A padded graph has none, and takes any seed.
  SeedLayouts seed_layouts{};
  /// The body writes nothing outside its own tensors, so it can be run again for any call.
  bool stateless = false;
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
  /// Seeds have come in other layouts. Backward sets this, on any thread, so use `outdated`.
  bool has_other_seeds = false;

  [[nodiscard]] std::atomic_ref<bool> outdated() { return std::atomic_ref{has_other_seeds}; }

  [[nodiscard]] bool any() const { return std::ranges::any_of(results, &Result::tracked); }

  /// Whether some result is computed from another one.
  [[nodiscard]] bool is_chained() const {
    return std::ranges::any_of(results,
                               [](const Result& result) { return !result.behind.empty(); });
  }
};

/// Runs the user's body under a recorder, and notes its `Lineage`. If some results are `seeded`, a
/// `Pause` and their backward pass follow, whose gradients are further outputs.
class TracedBody final : public Body {
 public:
  /// `layouts` are those that seeds have had so far. A graph that pads is given none.
  TracedBody(Body& body, ResultSet seeded, std::optional<SeedLayouts> layouts)
      : Body(body.input_paths, body.output_paths),
        body_(&body),
        seeded_(seeded),
        layouts_(std::move(layouts)) {}

  Body& untraced() override { return *body_; }
  [[nodiscard]] bool is_script() const override { return body_->is_script(); }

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
    SeedLayout layout;
    at::DimVector unpadded;

    [[nodiscard]] at::Tensor make() const {
      const auto& [sizes, strides, offset] = layout;
      const at::Tensor values = at::zeros(sizes, options);
      at::Tensor part = values;
      for (std::size_t d = 0; d < std::min(sizes.size(), unpadded.size()); ++d)
        part = part.slice(static_cast<std::int64_t>(d), 0, unpadded[d]);
      part.copy_(varied(part) - 0.375);
      at::Tensor seed = at::empty({elements_spanned(sizes, strides, offset)}, options)
                            .as_strided(sizes, strides, offset);
      copy_elements(seed, values);
      return seed;
    }
  };

  Bundled invoke(Tensors& inputs, c10::IntArrayRef extents) override {
    const Tensors given = inputs;
    Tensors sources;
    for (const at::Tensor& input : given) sources.push_back(with_present_history(input));
    Bundled out = body_->run(std::move(inputs), extents);
    resolve_outputs(out);
    auto& recorder = dynamic_cast<Recorder&>(*active_interceptor());
    latest_ = {.returned = out.tensors.size(),
               .stateless = is_stateless(recorder.record()),
               .writes_tracked = writes_tracked(recorder.record())};

    Tensors results;
    for (std::size_t i = 0; i < out.tensors.size(); ++i)
      add_result(results, out.kinds[i] != LeafKind::in_place ? out.tensors[i] : at::Tensor{}, {});
    for (std::size_t i = 0; i < given.size(); ++i) {
      const Buffer* buffer = buffer_of(recorder.record(), given[i]);
      if (buffer->origin != Origin::input) continue;
      const bool was_leaf = sources[i].is_same(given[i]);
      // Running the body again would add to the caller's gradient a second time.
      latest_.writes_tracked |= was_leaf && given[i].is_leaf() && given[i].grad().defined();
      if (given[i].is_leaf() || (!was_leaf && given[i].grad_fn() == sources[i].grad_fn())) continue;
      add_result(results, given[i], i);
      if (was_leaf) sources[i].reset();
    }
    if (!latest_.any()) return out;

    if (latest_.writes_tracked) {
      const auto add = [&](const at::Tensor& tensor, std::optional<std::size_t> input) {
        if (tensor.defined() && tensor.requires_grad())
          latest_.sources.push_back({input, WeakTensor{tensor.getIntrusivePtr()}, 0});
      };
      for (std::size_t i = 0; i < sources.size(); ++i) add(sources[i], i);
      for_each_owner(recorder.record(), [&](auto& tensor, auto& /*buffer*/) { add(tensor, {}); });
      return out;
    }

    for (std::size_t i = 0; i < results.size(); ++i) {
      if (latest_.results[i].first != i) results[i].reset();
    }
    Subgraph graph{results, sources, recorder.record()};
    latest_.through_flow = graph.through_flow();
    for (std::size_t i = 0; i < results.size(); ++i)
      latest_.results[i].behind = graph.results_behind(i);
    for (const Subgraph::Source& source : graph.sources()) {
      latest_.sources.push_back(
          {source.input, WeakTensor{source.tensor.getIntrusivePtr()}, source.results});
      latest_.seeded |= source.results & seeded_;
    }
    if (latest_.seeded != 0) append_gradients(graph, recorder, results, out);
    return out;
  }

  /// A leaf itself. For any other tensor, an alias that keeps its history if the body writes to it.
  static at::Tensor with_present_history(const at::Tensor& tensor) {
    if (tensor.is_leaf()) return tensor;
    at::Tensor alias = tensor.tensor_data();
    torch::autograd::impl::set_gradient_edge(alias, torch::autograd::impl::gradient_edge(tensor));
    return alias;
  }

  /// Appends `tensor` to `results` if it has a history, and otherwise an undefined one.
  void add_result(Tensors& results, const at::Tensor& tensor, std::optional<std::size_t> input) {
    const bool tracked = tensor.defined() && tensor.requires_grad();
    const auto same = [&](const at::Tensor& other) { return tracked && other.is_same(tensor); };
    const auto first =
        static_cast<std::size_t>(std::ranges::find_if(results, same) - results.begin());
    latest_.results.push_back({tracked, first, {}, input});
    results.push_back(tracked ? tensor : at::Tensor{});
  }

  static bool is_stateless(const Record& record) {
    return !record.rnn_dropout && std::ranges::none_of(record.buffers, [](const Buffer& buffer) {
      return buffer.origin >= Origin::in_place && buffer.written();
    });
  }

  /// Chooses the layout of the seed for the `result` at `index`, and notes that in the lineage.
  SeedLayout choose_layout(std::size_t index, const at::Tensor& result) {
    SeedLayout layout{at::DimVector{result.sizes()}, dense_strides(result, result.sizes())};
    if (!layouts_) return layout;
    const auto seen = layouts_->find(index);
    // A graph that is made for an expanded seed has no room for any other, so the body would have
    // to run again for those. Only a stateless body can do that.
    if (seen != layouts_->end() && std::ssize(seen->second.sizes) == result.dim() &&
        (latest_.stateless || !seen->second.is_expanded()))
      layout = seen->second.resized(result.sizes());
    return latest_.seed_layouts[index] = layout;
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
      wanted.push_back({result.options().device(recorder.device()), choose_layout(i, result),
                        sizes_.try_emplace(i, result.sizes()).first->second});
    }
    latest_.gated = !std::has_single_bit(latest_.seeded);
    const auto make_seeds = [wanted, gated = latest_.gated, device = recorder.device()] {
      Tensors made;
      for (const Seed& seed : wanted) made.push_back(seed.make());
      if (gated) made.push_back(at::full({}, -1, at::device(device).dtype(at::kLong)));
      return made;
    };
    const Tensors given = recorder.pause(latest_.returned, make_seeds);
    std::vector<at::Tensor> seeds(results.size());
    for (std::size_t k = 0; k < places.size(); ++k)
      seeds[places[k]] = given[k].to(results[places[k]].device());
    if (latest_.gated) latest_.seed_rules = graph.gate(latest_.seeded, given.back());

    // These seeds are made up, so nothing that follows from them may reach a real `grad()`.
    std::unordered_set<const c10::TensorImpl*> weights;
    for_each_owner(recorder.record(), [&](const at::Tensor& tensor, const Buffer& /*buffer*/) {
      weights.insert(tensor.unsafeGetTensorImpl());
    });
    recorder.accumulators().collect_for(std::move(weights));
    const std::vector<at::Tensor> found = graph.gradients(seeds, /*create_graph=*/false);

    const auto append = [&](const at::Tensor& gradient) {
      out.tensors.push_back(gradient);
      out.kinds.push_back(LeafKind::tensor);
      return out.tensors.size() - 1 - latest_.returned;
    };
    for (std::size_t j = 0; j < found.size(); ++j) {
      if (found[j].defined()) latest_.sources[j].gradient = append(found[j]);
    }
    for (const auto& [leaf, gradient] : recorder.accumulators().take_collected())
      latest_.accumulations.push_back({WeakTensor{leaf.getIntrusivePtr()}, append(gradient)});
  }

  Body* body_;
  ResultSet seeded_;
  std::optional<SeedLayouts> layouts_;
  Lineage latest_;
  /// Those of the results in the first run, which is not padded.
  std::map<std::size_t, at::DimVector> sizes_;
};

}  // namespace reprise::detail
