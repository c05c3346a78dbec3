#pragma once

// Backward through the results of a `Graphed`.

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/autograd/result_nodes.hpp"
#include "reprise/autograd/saved_call.hpp"

namespace reprise::detail {

inline constexpr std::size_t few_calls = 16;

/// Whether a `Graphed` that backward has never run through may save one more call, where it holds
/// so many `calls` and `bytes` already. Results that feed the next call would pile up for ever.
inline bool may_save_call(std::size_t calls, std::size_t bytes, bool has_overflowed) {
  return calls < few_calls || (!has_overflowed && calls < 4096 && bytes < (std::size_t{1} << 30U));
}

/// What the results of a `Graphed` tell it. Any thread may use it.
struct Differentiation : std::enable_shared_from_this<Differentiation> {
  std::weak_ptr<Body> body;
  /// A script is kept for as long as backward may need it. A user's body is not.
  std::shared_ptr<Body> script;
  /// As `GraphedOptions::fallback`.
  bool fallback = false;
  /// The results that have had a gradient.
  std::atomic<ResultSet> seeded = 0;
  /// A backward pass has been asked for a history of its own.
  std::atomic<bool> twice = false;
  /// A backward pass has shown the gradient of a result from which another result is computed.
  std::atomic<bool> observed = false;

  /// Of the calls that are saved to be run again.
  std::atomic<std::size_t> calls = 0, bytes = 0;
  std::atomic<bool> overflowed = false, any_released = false;

  /// From within a backward pass.
  void note(ResultSet results) {
    seeded |= results;
    if (at::GradMode::is_enabled()) twice = true;
  }

  void note_layout(std::size_t result, const SeedLayout& layout) {
    const std::scoped_lock lock{mutex_};
    layouts_[result] = layout;
  }

  void note_layout(std::size_t result, const at::Tensor& seed) {
    if (const auto layout = SeedLayout::of(seed)) note_layout(result, *layout);
  }

  /// The layouts that the seeds had last.
  [[nodiscard]] SeedLayouts layouts() {
    const std::scoped_lock lock{mutex_};
    return layouts_;
  }

  /// For the `results` of a call that the body has served.
  void watch(const Bundled& results) {
    for (std::size_t i = 0; i < results.tensors.size(); ++i) {
      const at::Tensor& result = results.tensors[i];
      if (!result.defined() || !result.grad_fn()) continue;
      result.register_hook([self = shared_from_this(), i](const at::Tensor& gradient) {
        if (!gradient.defined()) return;
        self->note(result_bit(i));
        self->note_layout(i, gradient);
      });
    }
  }

 private:
  std::mutex mutex_;
  SeedLayouts layouts_;
};

/// Why calls in grad mode are eager, once backward has asked for something that no graph gives.
[[gnu::cold]] inline Obstacle backward_without_graph(const Differentiation& differentiation) {
  if (differentiation.twice) {
    return {Errc::invalid_state, "backward through the body's results is asked for create_graph",
            "to have them replayed, take those derivatives inside the body of a Graphed or a "
            "train_step"};
  }
  return {
      Errc::invalid_state,
      "backward is asked for the gradient of a result from which another result is computed",
      "remove the hook or retain_grad from that result, or give each part of the body a Graphed "
      "of its own"};
}

/// One replayed call in autograd's graph.
class Tape final : public CallNode {
 public:
  /// Before the call. `graph` is null unless it has both passes.
  Tape(std::shared_ptr<Differentiation> shared, std::shared_ptr<Lineage> lineage, const Flat& in,
       std::shared_ptr<Executable> graph, const Cuts* cuts)
      : shared_(std::move(shared)), lineage_(std::move(lineage)), graph_(std::move(graph)) {
    using Copies = SavedCall::Copies;
    if (graph_) {
      rest_ = std::make_shared<Suspended>();
      if (cuts != nullptr) cuts_ = std::make_unique<Cuts>(*cuts);
      saved_.emplace(*lineage_, in, Copies::written_inputs);
    } else if (may_save_call(shared_->calls, shared_->bytes, shared_->overflowed)) {
      // Once a result has gone without backward, this is likely to be inference.
      const bool trains_on_inputs = lineage_->results.size() > lineage_->returned;
      const Copies copies = shared_->seeded != 0 ? Copies::all
                            : shared_->any_released
                                ? (trains_on_inputs ? Copies::written_inputs : Copies::nothing)
                            : shared_->calls < 4 ? Copies::all
                                                 : Copies::written;
      if (!lineage_->writes_tracked) saved_.emplace(*lineage_, in, copies);
    } else {
      shared_->overflowed = overflowed_ = true;
    }
    set_next_edges(edges_for(in));
  }
  Tape(Tape&&) = delete;
  ~Tape() override { release(); }

  /// For `Executable::call`.
  [[nodiscard]] Suspended* rest() const { return rest_.get(); }

  /// Makes `self` the history of the call's results, and of the inputs that the body has written.
  void attach(const NodePointer& self, const Flat& in, Bundled& out) {
    const std::vector<Lineage::Result>& known = lineage_->results;
    Tensors results = out.tensors;
    for (std::size_t i = results.size(); i < known.size(); ++i)
      results.push_back(*in.leaves[*known[i].input].tensor);

    count_ = results.size();
    torch::autograd::edge_list edges(count_);
    for (std::size_t i = 0; i < count_; ++i) {
      if (!known[i].tracked || known[i].first != i) continue;
      if (saved_) saved_->add_result(i, results[i]);
      edges[i] = {self, add_input_metadata(results[i])};
      indices_.push_back(i);
    }
    if (lineage_->is_chained()) add_result_nodes(results, edges);

    for (std::size_t i = 0; i < count_; ++i) {
      const std::size_t first = known[i].first;
      if (!edges[first].is_valid()) continue;
      if (i >= out.tensors.size()) {
        replace_history(results[i], edges[first]);
      } else if (first != i) {
        out.tensors[i] = results[first];
      } else {
        torch::autograd::impl::set_gradient_edge(results[i], edges[i]);
      }
    }
    versions_ = lineage_->saved.now();
    if (graph_ || overflowed_) return;
    ++shared_->calls;
    shared_->bytes += counted_.emplace(saved_ ? saved_->bytes : 0);
  }

  [[nodiscard]] std::string name() const override { return "ReplayBackward"; }
  std::vector<at::Tensor> gradients_of_results(std::size_t index,
                                               const at::Tensor& gradient) override {
    const std::scoped_lock lock{mutex_};
    shared_->observed = true;
    cut_pass_ = torch::autograd::get_current_graph_task_id();
    begin_pass(result_bit(index));
    Tensors seeds(count_);
    seeds[index] = gradient;
    return run_again(seeds, /*cut_at_results=*/true).of_results;
  }

  void will_release_variables() override { comes_again_ = false; }
  void release_variables() override {
    const std::scoped_lock lock{mutex_};
    release();
  }

 private:
  using Gradients = torch::autograd::variable_list;

  torch::autograd::edge_list edges_for(const Flat& in) const {
    const std::vector<Lineage::Source>& sources = lineage_->sources;
    torch::autograd::edge_list edges = lineage_->edges;
    const bool keeps = edges.empty() && !graph_;
    edges.resize(sources.size());
    if (keeps) lineage_->edges.resize(sources.size());
    for (std::size_t j = 0; j < sources.size(); ++j) {
      // The history of an input may be that very pile.
      if (edges[j].is_valid() || (sources[j].input && overflowed_)) continue;
      const at::Tensor source = sources[j].input ? *in.leaves[*sources[j].input].tensor
                                                 : at::Tensor{sources[j].weight.lock()};
      if (!source.defined()) continue;
      edges[j] = torch::autograd::impl::gradient_edge(source);
      if (keeps && !sources[j].input && source.is_leaf()) lineage_->edges[j] = edges[j];
    }
    return edges;
  }

  /// Where one result is computed from another, this gives each of them a node of its own, and
  /// points their `edges` at those nodes.
  void add_result_nodes(const Tensors& results, torch::autograd::edge_list& edges) const {
    const std::vector<Lineage::Result>& known = lineage_->results;
    const auto inner = std::make_shared<InnerResults>();
    std::vector<bool> is_inner(known.size());
    for (const Lineage::Result& result : known) {
      for (const std::size_t other : result.behind) is_inner[other] = true;
    }
    // A node's edges have to be complete before another node leads to it.
    const auto add = [&](const auto& self, std::size_t i) -> void {
      if (edges[i].function.get() != this || (known[i].behind.empty() && !is_inner[i])) return;
      torch::autograd::edge_list next{edges[i]};
      for (const std::size_t other : known[i].behind) {
        self(self, other);
        next.push_back(edges[other]);
      }
      const NodePointer node = make_node<ResultNode>(i, known[i].behind, std::move(next), inner);
      edges[i] = {node, node->add_input_metadata(results[i])};
      if (is_inner[i]) inner->add(node.get());
    };
    for (std::size_t i = 0; i < known.size(); ++i) add(add, i);
  }

  void release() {
    if (const auto bytes = std::exchange(counted_, std::nullopt)) {
      --shared_->calls;
      shared_->bytes -= *bytes;
      shared_->any_released = true;
    }
    saved_.reset();
    rest_.reset();
    graph_.reset();
  }

  Gradients apply(Gradients&& incoming) override {
    const std::scoped_lock lock{mutex_};
    Tensors seeds(count_);
    ResultSet given = 0;
    for (std::size_t k = 0; k < indices_.size(); ++k) {
      if (incoming[k].defined()) given |= result_bit(indices_[k]);
      seeds[indices_[k]] = std::move(incoming[k]);
    }
    if (given == 0) return Gradients(num_outputs());
    begin_pass(given);
    const bool cut = cut_pass_ == torch::autograd::get_current_graph_task_id();
    if (!cut && !at::GradMode::is_enabled() && graph_serves(seeds, given) && takes_layouts(seeds))
      return replay(seeds, given);
    return run_again(seeds, cut).of_sources;
  }

  /// Whether the graph's backward pass is right where only the results `given` have `seeds`.
  [[nodiscard]] bool graph_serves(const Tensors& seeds, ResultSet given) const {
    // Results that share the last bit cannot be told apart on the device.
    const auto lacks_seed = [&](std::size_t i) {
      return (given & result_bit(i)) != 0 && !seeds[i].defined();
    };
    const auto holds = [&](const SeedRule& rule) { return rule.holds_for(given); };
    return graph_ && (given & ~lineage_->seeded) == 0 &&
           std::ranges::none_of(indices_, lacks_seed) &&
           std::ranges::all_of(lineage_->seed_rules, holds) &&
           (lineage_->accumulations.empty() || given == lineage_->seeded);
  }

  /// Whether the graph is to serve `seeds` in the layouts that they have. If those are not its own,
  /// it is replaced for later calls, and serves this pass only if the body cannot run again.
  bool takes_layouts(const Tensors& seeds) {
    bool same = true;
    bool has_room = true;
    for (const auto& [i, own] : lineage_->seed_layouts) {
      if (!seeds[i].defined()) continue;
      const std::optional<SeedLayout> given = SeedLayout::of(seeds[i]);
      if (given == own) continue;
      has_room = has_room && !own.is_expanded();
      // No other graph would suit such a seed better.
      if (!given || (given->is_expanded() && !lineage_->stateless)) continue;
      same = false;
      shared_->note_layout(i, seeds[i]);
    }
    if (!same) lineage_->outdated() = true;
    return has_room &&
           (same || !lineage_->stateless || !saved_->is_intact() || shared_->body.expired());
  }

  /// Throws unless backward can run through the results `given`.
  void begin_pass(ResultSet given) {
    if (lineage_->writes_tracked) {
      raise(Errc::invalid_state,
            "reprise: cannot run backward through the result of a replayed graph whose body trains "
            "weights or gives outside state a history; if it trains weights, run this backward in "
            "the body too. Otherwise write a detach() of the new value to that state, or pass the "
            "state in and return it");
    }
    if ((given & lineage_->through_flow) != 0 && !shared_->fallback)
      throw Exception{backward_through_flow().error()};
    shared_->note(given);
    require_possible();
  }

  SavedCall::Gradients run_again(const Tensors& seeds, bool cut_at_results) {
    const std::shared_ptr<Body> body = shared_->body.lock();
    if (!body) {
      raise(Errc::invalid_state,
            "reprise: backward through this result of a replayed graph has to run its body again, "
            "but the Graphed is gone; keep the Graphed alive until backward has run");
    }
    for (const std::size_t i : indices_) {
      if (seeds[i].defined()) shared_->note_layout(i, seeds[i]);
    }
    return saved_->differentiate(*body, next_edges(), seeds,
                                 /*create_graph=*/at::GradMode::is_enabled(), cut_at_results);
  }

  void require_possible() const {
    if (overflowed_)
      SavedCall::refuse(
          "too many calls in grad mode had been waiting for a first backward, so its inputs were "
          "dropped");
    if (!saved_) {
      raise(Errc::invalid_state,
            "reprise: backward runs through the result of a replayed graph a second time, but the "
            "first has freed what was saved; pass retain_graph to the first");
    }
    leave_followed_call();
    if (inside_capture(lineage_->device)) {
      raise(Errc::invalid_state,
            "reprise: backward inside a capture runs through the result of a graph that was "
            "replayed outside it; make that call inside too, or detach() its result");
    }
  }

  Gradients replay(const Tensors& seeds, ResultSet given) {
    if (lineage_->saved.now() != versions_ || !saved_->in_place_intact()) {
      raise(Errc::invalid_state,
            "reprise: a weight or an InPlace that backward through a replayed graph needs has been "
            "modified by an inplace operation since the call; run backward before the update");
    }
    Tensors wanted;
    for (const std::size_t i : indices_) {
      if ((lineage_->seeded & result_bit(i)) != 0) wanted.push_back(seeds[i]);
    }
    if (lineage_->gated)
      wanted.push_back(at::scalar_tensor(static_cast<std::int64_t>(given), at::kLong));
    Tensors found = graph_->finish(*rest_, wanted, cuts_.get(), comes_again_);
    for (const auto& [leaf, place] : lineage_->accumulations) {
      if (const at::Tensor alive{leaf.lock()}; alive.defined())
        torch::autograd::backward({alive}, {std::move(found[place])});
    }
    Gradients gradients;
    gradients.reserve(num_outputs());
    for (const Lineage::Source& source : lineage_->sources) {
      const bool reached = source.gradient && (source.results & given) != 0;
      gradients.push_back(reached ? std::move(found[*source.gradient]) : at::Tensor{});
    }
    return gradients;
  }

  std::shared_ptr<Differentiation> shared_;
  std::shared_ptr<Lineage> lineage_;
  std::shared_ptr<Executable> graph_;
  std::shared_ptr<Suspended> rest_;
  std::unique_ptr<Cuts> cuts_;
  std::optional<SavedCall> saved_;
  /// Of the results that have it for their history, among so many.
  c10::SmallVector<std::size_t, 4> indices_;
  std::size_t count_ = 0;
  std::uint64_t versions_ = 0;
  bool overflowed_ = false;
  /// Its share of `Differentiation::bytes`, while it counts among the `calls`.
  std::optional<std::size_t> counted_;
  bool comes_again_ = true;
  /// The backward pass in which the nodes of the results have passed gradients to each other.
  std::optional<int> cut_pass_;
};

/// Gives the results of one call their history. It does nothing without a `lineage`.
class Taping {
 public:
  /// As `Tape`.
  Taping(const std::shared_ptr<Differentiation>& shared, const std::shared_ptr<Lineage>& lineage,
         const Flat& in, const std::shared_ptr<Executable>& graph, const Cuts* cuts)
      : lineage_(lineage.get()) {
    if (!lineage || lineage->sources.empty()) return;
    node_ = make_node<Tape>(shared, lineage, in, lineage->seeded != 0 ? graph : nullptr, cuts);
  }

  [[nodiscard]] Suspended* rest() const { return node_ ? tape().rest() : nullptr; }

  void attach(const Flat& in, Bundled& out) const {
    if (node_) return tape().attach(node_, in, out);
    if (lineage_ == nullptr || !lineage_->any()) return;
    const NodePointer node = refusing_node(
        "reprise: the result of this replayed graph has a gradient only for tensors that its body "
        "made; make those tensors outside the body, and pass them in");
    for (std::size_t i = 0; i < lineage_->results.size(); ++i) {
      const Lineage::Result& result = lineage_->results[i];
      if (result.input) {
        const at::Tensor& written = *in.leaves[*result.input].tensor;
        replace_history(written, {node, node->add_input_metadata(written)});
      } else if (result.tracked) {
        set_gradient_function(out.tensors[i], node);
      }
    }
  }

 private:
  [[nodiscard]] Tape& tape() const { return static_cast<Tape&>(*node_); }

  const Lineage* lineage_;
  NodePointer node_;
};

}  // namespace reprise::detail
