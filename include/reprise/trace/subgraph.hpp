#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/trace/clauses.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// Some of a body's results, a bit for each. The 64th stands for all later ones too.
using ResultSet = std::uint64_t;

inline ResultSet result_bit(std::size_t index) {
  return ResultSet{1} << std::min<std::size_t>(index, 63);
}

/// The part of autograd's graph that one run of a body has made.
class Subgraph {
 public:
  /// An input or an outside tensor that some `results` have a gradient for.
  struct Source {
    at::Tensor tensor;
    std::optional<std::size_t> input;
    ResultSet results = 0;
  };

  /// `results` that are undefined, or have no history, are passed over.
  [[gnu::cold]] Subgraph(c10::ArrayRef<at::Tensor> results, c10::ArrayRef<at::Tensor> inputs,
                         const Record& record) {
    for (std::size_t i = 0; i < inputs.size(); ++i) know(inputs[i], i);
    for_each_owner(record, [&](const at::Tensor& tensor, const Buffer&) { know(tensor, {}); });
    for (const Buffer& buffer : record.buffers) seen_.insert(buffer.id());
    for (const at::Tensor& result : results) {
      at::Tensor& root = roots_.emplace_back();
      if (!result.defined() || !result.requires_grad()) continue;
      root = linked(result, torch::autograd::impl::gradient_edge(result));
      walk(root.grad_fn().get(), result_bit(roots_.size() - 1));
    }
  }

  [[nodiscard]] const std::vector<Source>& sources() const { return sources_; }

  /// The results whose history has a loop or a `cond` in it.
  [[nodiscard]] ResultSet through_flow() const {
    ResultSet found = 0;
    for (const auto& [node, results] : reached_)
      found |= dynamic_cast<const FlowBackward*>(node) != nullptr ? results : 0;
    return found;
  }

  /// One for each source, from one of the `seeds` for each result; any may be undefined. Nothing
  /// behind a source runs, not even its hooks.
  std::vector<at::Tensor> gradients(c10::ArrayRef<at::Tensor> seeds, bool create_graph) {
    std::vector<at::Tensor> roots, given, stand_ins;
    for (std::size_t i = 0; i < roots_.size(); ++i) {
      if (!roots_[i].defined() || !seeds[i].defined()) continue;
      roots.push_back(roots_[i]);
      given.push_back(seeds[i]);
    }
    if (roots.empty() || sources_.empty()) return std::vector<at::Tensor>(sources_.size());
    for (const Source& source : sources_)
      stand_ins.push_back(source.tensor.variable_data().set_requires_grad(true));

    std::vector<std::pair<Edge*, Edge>> replaced;
    const auto restore = c10::make_scope_exit([&] {
      for (auto& [edge, original] : replaced) *edge = std::move(original);
    });
    for (const auto& [edge, source] : ends_) {
      replaced.emplace_back(
          edge, std::exchange(*edge, torch::autograd::impl::gradient_edge(stand_ins[source])));
    }
    const c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
    return torch::autograd::grad(roots, stand_ins, given, create_graph, create_graph,
                                 /*allow_unused=*/true);
  }

 private:
  using Node = torch::autograd::Node;
  using Edge = torch::autograd::Edge;
  /// A leaf itself, since its accumulator may be replaced during a run, or else a node's output.
  using Place = std::pair<const void*, std::uint32_t>;

  void know(const at::Tensor& tensor, std::optional<std::size_t> input) {
    if (!tensor.defined() || !tensor.requires_grad()) return;
    const Place place = tensor.is_leaf() ? Place{tensor.unsafeGetTensorImpl(), 0}
                                         : Place{tensor.grad_fn().get(), tensor.output_nr()};
    known_.try_emplace(place, Source{tensor, input});
  }

  /// Its index in `sources_`, if `edge` leads to one.
  std::optional<std::size_t> source_at(const Edge& edge) {
    Place place{edge.function.get(), edge.input_nr};
    if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(edge.function.get())) {
      const at::Tensor& tensor = leaf->variable;
      place = {tensor.unsafeGetTensorImpl(), 0};
      // Only a raw kernel has used it. Any other leaf that is not known is the body's own.
      if (!tensor.has_storage() || !seen_.contains(tensor.storage().unsafeGetStorageImpl()))
        know(tensor, {});
    }
    const auto known = known_.find(place);
    if (known == known_.end()) return std::nullopt;
    const auto [index, fresh] = indices_.try_emplace(place, sources_.size());
    if (fresh) sources_.push_back(known->second);
    return index->second;
  }

  void add_end(Node& node, Edge& edge, std::size_t source) {
    ends_.emplace_back(&edge, source);
    // That of a write to a view holds the operator's own node, whose later edges have to agree.
    const auto* slices = dynamic_cast<torch::autograd::CopySlices*>(&node);
    const auto index = static_cast<std::size_t>(&edge - node.next_edges().data());
    if (slices != nullptr && slices->fn && index > 0)
      ends_.emplace_back(&inner_.emplace_back(slices->fn)->next_edges()[index], source);
  }

  void walk(Node* root, ResultSet result) {
    for (std::vector<Node*> waiting{root}; !waiting.empty();) {
      Node* const node = waiting.back();
      waiting.pop_back();
      const ResultSet before = std::exchange(reached_[node], reached_[node] | result);
      if ((before & result) != 0) continue;
      for (Edge& edge : node->next_edges()) {
        if (!edge.is_valid()) continue;
        if (const std::optional<std::size_t> source = source_at(edge)) {
          sources_[*source].results |= result;
          if (before == 0) add_end(*node, edge, *source);
        } else {
          waiting.push_back(edge.function.get());
        }
      }
    }
  }

  std::map<Place, Source> known_;
  std::map<Place, std::size_t> indices_;
  std::unordered_set<const c10::StorageImpl*> seen_;
  std::unordered_map<const Node*, ResultSet> reached_;
  std::vector<at::Tensor> roots_;
  std::vector<Source> sources_;
  /// The edges that lead to a source.
  std::vector<std::pair<Edge*, std::size_t>> ends_;
  /// Nodes with such edges that a backward pass would free.
  std::vector<NodePointer> inner_;
};

}  // namespace reprise::detail
