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

#include "reprise/cache/saved_call.hpp"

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
  /// As `GraphedOptions::fallback`.
  bool fallback = false;
  /// The results that have had a gradient.
  std::atomic<ResultSet> seeded = 0;
  /// A backward pass has been asked for a history of its own.
  std::atomic<bool> twice = false;

  /// Of the calls that are saved to be run again.
  std::atomic<std::size_t> calls = 0, bytes = 0;
  std::atomic<bool> overflowed = false, any_released = false;

  /// From within a backward pass.
  void note(ResultSet results) {
    seeded |= results;
    if (at::GradMode::is_enabled()) twice = true;
  }

  /// For the `results` of a call that the body has served.
  void watch(const Bundled& results) {
    for (std::size_t i = 0; i < results.tensors.size(); ++i) {
      const at::Tensor& result = results.tensors[i];
      if (!result.defined() || !result.grad_fn()) continue;
      result.register_hook([self = shared_from_this(), i](const at::Tensor& gradient) {
        if (gradient.defined()) self->note(result_bit(i));
      });
    }
  }
};

/// One replayed call in autograd's graph.
class Tape final : public torch::autograd::Node {
 public:
  /// Before the call. `graph` is null unless it has both passes.
  Tape(std::shared_ptr<Differentiation> shared, std::shared_ptr<Lineage> lineage, const Flat& in,
       std::shared_ptr<Executable> graph, const Cuts* cuts)
      : shared_(std::move(shared)), lineage_(std::move(lineage)), graph_(std::move(graph)) {
    using Copies = SavedCall::Copies;
    if (graph_) {
      rest_ = std::make_shared<Suspended>();
      if (cuts != nullptr) cuts_ = std::make_unique<Cuts>(*cuts);
      saved_.emplace(*lineage_, in, Copies::nothing);
    } else if (may_save_call(shared_->calls, shared_->bytes, shared_->overflowed)) {
      // Once a result has gone without backward, this is likely to be inference.
      const Copies copies = shared_->any_released ? Copies::nothing
                            : shared_->calls < 4  ? Copies::all
                                                  : Copies::written;
      if (!lineage_->writes_tracked) saved_.emplace(*lineage_, in, copies);
    } else {
      shared_->overflowed = overflowed_ = true;
    }
    set_next_edges(edges_for(in));
  }
  Tape(Tape&&) = delete;
  ~Tape() override { release(); }

  /// No result has been dropped yet, and only a few are waiting.
  [[nodiscard]] bool is_early() const {
    return !shared_->any_released && shared_->calls < few_calls;
  }

  /// For `Executable::call`.
  [[nodiscard]] Suspended* rest() const { return rest_.get(); }

  /// Makes `self` the history of the call's results. Where the body has `resumed` the call, it
  /// has marked those that have one.
  void attach(const NodePointer& self, const Bundled& out, bool resumed) {
    const Tensors& results = out.tensors;
    count_ = results.size();
    for (std::size_t i = 0; i < count_; ++i) {
      const bool tracked = resumed ? out.kinds[i] != LeafKind::in_place && results[i].defined() &&
                                         results[i].requires_grad()
                                   : lineage_->tracked[i];
      if (!tracked) continue;
      if (saved_) saved_->add_result(i, results[i]);
      set_gradient_function(results[i], self);
      indices_.push_back(i);
    }
    versions_ = lineage_->saved.now();
    if (graph_ || overflowed_) return;
    if (saved_) saved_->resumed = resumed;
    ++shared_->calls;
    shared_->bytes += counted_.emplace(saved_ ? saved_->bytes : 0);
  }

  [[nodiscard]] std::string name() const override { return "ReplayBackward"; }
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
    if (lineage_->writes_tracked) {
      raise(Errc::invalid_state,
            "reprise: cannot run backward through the result of a replayed graph whose body "
            "trains weights itself (run this backward in the body too), or gives outside state a "
            "history (write a detach() of the new value, or pass that state in and return it)");
    }
    if ((given & lineage_->through_flow) != 0 && !shared_->fallback)
      throw Exception{backward_through_flow().error()};
    shared_->note(given);
    require_possible();

    const bool twice = at::GradMode::is_enabled();
    if (graph_ && !twice && (given & ~lineage_->seeded) == 0) {
      if (std::optional<Gradients> gradients = replay(seeds, given)) return *std::move(gradients);
    }
    const std::shared_ptr<Body> body = shared_->body.lock();
    if (!body) {
      raise(Errc::invalid_state,
            "reprise: backward through this result of a replayed graph has to run its body again, "
            "but the Graphed is gone; keep it until then");
    }
    return saved_->differentiate(*body, next_edges(), seeds, twice);
  }

  void require_possible() const {
    if (overflowed_)
      SavedCall::refuse("too many calls had been saved for that without any backward");
    if (!saved_) {
      raise(Errc::invalid_state,
            "reprise: backward runs through the result of a replayed graph a second time, but the "
            "first has freed what was saved; give that one retain_graph");
    }
    if (inside_capture(lineage_->device)) {
      raise(Errc::invalid_state,
            "reprise: backward inside a capture runs through the result of a graph that was "
            "replayed outside it; make that call inside too, or detach() its result");
    }
  }

  /// Nothing if a guard fails.
  std::optional<Gradients> replay(const Tensors& seeds, ResultSet given) {
    if (lineage_->saved.now() != versions_ || !saved_->in_place_intact()) {
      raise(Errc::invalid_state,
            "reprise: a weight or an InPlace that backward through a replayed graph needs has been "
            "modified by an inplace operation since the call; run backward before the update");
    }
    Tensors wanted;
    for (const std::size_t i : indices_) {
      if ((lineage_->seeded & result_bit(i)) != 0) wanted.push_back(seeds[i]);
    }
    Tensors found;
    if (!graph_->finish(*rest_, wanted, cuts_.get(), comes_again_, found)) return std::nullopt;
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

  [[nodiscard]] bool is_early() const { return node_ && tape().is_early(); }

  void attach(const Bundled& out, bool resumed = false) const {
    if (node_) return tape().attach(node_, out, resumed);
    if (lineage_ == nullptr || resumed || !lineage_->any()) return;
    const NodePointer node = refusing_node(
        "reprise: the result of this replayed graph has a gradient only for tensors that its "
        "body made; pass those in");
    for (std::size_t i = 0; i < out.tensors.size(); ++i) {
      if (lineage_->tracked[i]) set_gradient_function(out.tensors[i], node);
    }
  }

 private:
  [[nodiscard]] Tape& tape() const { return static_cast<Tape&>(*node_); }

  const Lineage* lineage_;
  NodePointer node_;
};

}  // namespace reprise::detail
