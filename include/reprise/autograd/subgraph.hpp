#pragma once

#include <ATen/ops/where.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/torch/operators.hpp"
#include "reprise/trace/clauses.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// Some of a body's results, a bit for each. The 64th stands for all later ones too.
using ResultSet = std::uint64_t;

inline ResultSet result_bit(std::size_t index) {
  return ResultSet{1} << std::min<std::size_t>(index, 63);
}

/// A condition under which a backward pass that was made for many results is also right for fewer:
/// if any of the results `when` has a gradient, one of the results `then` has to have one too.
struct SeedRule {
  ResultSet when;
  ResultSet then;

  [[nodiscard]] bool holds_for(ResultSet given) const {
    return (given & when) == 0 || (given & then) != 0;
  }
};

/// The part of autograd's graph that one run of a body has made.
class Subgraph {
 public:
  /// A tensor at which the graph ends, and which some `results` have a gradient for.
  struct Source {
    at::Tensor tensor;
    /// Its position among the inputs. A tensor from outside has neither position.
    std::optional<std::size_t> input;
    /// Its position among the results, where the graph is cut at those.
    std::optional<std::size_t> result{};
    ResultSet results = 0;
  };

  /// `results` that are undefined, or have no history, are passed over. With `cut_at_results`, a
  /// result from which another one is computed counts as a source of that one.
  [[gnu::cold]] Subgraph(c10::ArrayRef<at::Tensor> results, c10::ArrayRef<at::Tensor> inputs,
                         const Record& record, bool cut_at_results = false)
      : cut_at_results_(cut_at_results) {
    for (std::size_t i = 0; i < inputs.size(); ++i) know(inputs[i], i);
    for_each_owner(record, [&](const at::Tensor& tensor, const Buffer&) { know(tensor, {}); });
    for (const Buffer& buffer : record.buffers) seen_.insert(buffer.id());
    for (std::size_t i = 0; i < results.size(); ++i) {
      at::Tensor& root = roots_.emplace_back();
      if (!results[i].defined() || !results[i].requires_grad()) continue;
      const Edge edge = torch::autograd::impl::gradient_edge(results[i]);
      root = linked(results[i], edge);
      results_.try_emplace(place_of(edge), Source{results[i], std::nullopt, i});
    }
    for (std::size_t i = 0; i < roots_.size(); ++i) {
      if (roots_[i].defined()) walk(roots_[i].grad_fn().get(), result_bit(i));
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

  /// The other results from which the result `index` is computed, with no third one in between.
  [[nodiscard]] std::vector<std::size_t> results_behind(std::size_t index) const {
    std::set<std::size_t> found;
    std::unordered_set<const Node*> visited;
    std::vector<const Node*> waiting;
    if (roots_[index].defined() && results_.size() > 1)
      waiting.push_back(roots_[index].grad_fn().get());
    while (!waiting.empty()) {
      const Node* const node = waiting.back();
      waiting.pop_back();
      for (const Edge& edge : node->next_edges()) {
        if (!edge.is_valid()) continue;
        const Place place = place_of(edge);
        if (const auto other = results_.find(place);
            other != results_.end() && other->second.result != index) {
          found.insert(*other->second.result);
        } else if (!known_.contains(place) && visited.insert(edge.function.get()).second) {
          waiting.push_back(edge.function.get());
        }
      }
    }
    return {found.begin(), found.end()};
  }

  /// Lets one backward pass for the results `seeded` serve any subset of them. `given` is a 0-dim
  /// tensor with the `ResultSet` that has gradients in a call, and the seeds of the others are
  /// zeros. Eager mode would not run the nodes that only those others reach, and from zeros they
  /// may well compute NaN. So what such a node passes on to a shared one is dropped on the device.
  /// Gives the conditions under which that is enough.
  std::vector<SeedRule> gate(ResultSet seeded, const at::Tensor& given) {
    for (const auto& [node, reached] : reached_) {
      const ResultSet own = reached & seeded;
      std::vector<std::size_t> shared;
      for (std::size_t i = 0; own != 0 && !is_root(node) && i < node->num_outputs(); ++i) {
        const Edge& edge = node->next_edge(i);
        if (edge.is_valid() && (results_at(edge) & seeded) != own) shared.push_back(i);
      }
      if (!shared.empty()) node->add_post_hook(dropping_hook(std::move(shared), own, given));
    }

    std::vector<SeedRule> rules;
    for (const auto& [slot, reached] : reached_slots_) {
      const SeedRule rule{reached_.at(slot.first) & seeded, reached & seeded};
      if (rule.then != 0 && rule.then != rule.when && !takes_zeros_for_none(*slot.first))
        rules.push_back(rule);
    }
    return rules;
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
    RedirectedEdges edges;
    const auto restore = c10::make_scope_exit([&] { edges.restore(); });
    for (const auto& [node, index, source] : ends_)
      edges.redirect(*node, index, torch::autograd::impl::gradient_edge(stand_ins[source]));
    const c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
    return torch::autograd::grad(roots, stand_ins, given, create_graph, create_graph,
                                 /*allow_unused=*/true);
  }

 private:
  using Node = torch::autograd::Node;
  using Edge = torch::autograd::Edge;
  using Gradients = torch::autograd::variable_list;
  /// Where a tensor is in the graph: a leaf itself, or else the output of a node.
  using Place = std::pair<const void*, std::uint32_t>;

  /// An edge that leads to a source.
  struct End {
    Node* node;
    std::size_t index;
    std::size_t source;
  };

  static const at::Tensor* leaf_at(const Edge& edge) {
    const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(edge.function.get());
    return leaf != nullptr ? &leaf->variable : nullptr;
  }

  static Place place_of(const Edge& edge) {
    const at::Tensor* leaf = leaf_at(edge);
    return leaf != nullptr ? Place{leaf->unsafeGetTensorImpl(), 0}
                           : Place{edge.function.get(), edge.input_nr};
  }

  /// Whether a node with several outputs is known to treat a gradient of zeros as it treats a
  /// missing one. Others leave out a term, which may be infinite: that of `linalg_eigh` for its
  /// vectors is.
  static bool takes_zeros_for_none(const Node& node) {
    return has_any_of(node.name(), {"SplitBackward", "SplitWithSizesBackward", "UnbindBackward",
                                    "CudnnRnnBackward", "ThnnFusedLstmCellBackward"});
  }

  /// A hook that drops the `outputs` of its node unless one of `results` is among the `given`.
  static std::unique_ptr<torch::autograd::FunctionPostHook> dropping_hook(
      std::vector<std::size_t> outputs, ResultSet results, at::Tensor given) {
    return std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [outputs = std::move(outputs), results, given = std::move(given)](
            Gradients gradients, const Gradients& /*incoming*/) {
          const at::Tensor runs = given.bitwise_and(static_cast<std::int64_t>(results)).ne(0);
          for (const std::size_t i : outputs) {
            // Adding a negative zero changes no bit of any number.
            if (gradients[i].defined())
              gradients[i] = at::where(runs.to(gradients[i].device()), gradients[i], -0.0);
          }
          return gradients;
        });
  }

  [[nodiscard]] bool is_root(const Node* node) const {
    return std::ranges::any_of(roots_, [&](const at::Tensor& root) {
      return root.defined() && root.grad_fn().get() == node;
    });
  }

  /// The results that reach the node or the source at the end of `edge`.
  [[nodiscard]] ResultSet results_at(const Edge& edge) const {
    const auto known = known_.find(place_of(edge));
    return known != known_.end() ? sources_[indices_.at(&known->second)].results
                                 : reached_.at(edge.function.get());
  }

  void know(const at::Tensor& tensor, std::optional<std::size_t> input) {
    if (!tensor.defined() || !tensor.requires_grad()) return;
    const Place place = tensor.is_leaf() ? Place{tensor.unsafeGetTensorImpl(), 0}
                                         : Place{tensor.grad_fn().get(), tensor.output_nr()};
    known_.try_emplace(place, Source{tensor, input});
  }

  /// Its index in `sources_`, if `edge` leads to one. No result is a source of its own root.
  std::optional<std::size_t> source_at(const Edge& edge, bool from_root) {
    // Only a raw kernel has used such a leaf. Any other leaf that is not known is the body's own.
    if (const at::Tensor* leaf = leaf_at(edge);
        leaf != nullptr &&
        (!leaf->has_storage() || !seen_.contains(leaf->storage().unsafeGetStorageImpl()))) {
      know(*leaf, {});
    }
    const Place place = place_of(edge);
    const bool is_result = cut_at_results_ && !from_root && results_.contains(place);
    if (!is_result && !known_.contains(place)) return std::nullopt;
    const Source& source = (is_result ? results_ : known_).at(place);
    const auto [index, fresh] = indices_.try_emplace(&source, sources_.size());
    if (fresh) sources_.push_back(source);
    return index->second;
  }

  void walk(Node* root, ResultSet result) {
    for (std::vector<Node*> waiting{root}; !waiting.empty();) {
      Node* const node = waiting.back();
      waiting.pop_back();
      const ResultSet before = std::exchange(reached_[node], reached_[node] | result);
      if ((before & result) != 0) continue;
      for (std::size_t i = 0; i < node->num_outputs(); ++i) {
        const Edge& edge = node->next_edge(i);
        if (!edge.is_valid()) continue;
        if (const std::optional<std::size_t> source = source_at(edge, node == root)) {
          sources_[*source].results |= result;
          if (before == 0) ends_.push_back({node, i, *source});
        } else {
          if (edge.function->num_inputs() > 1)
            reached_slots_[{edge.function.get(), edge.input_nr}] |= result;
          waiting.push_back(edge.function.get());
        }
      }
    }
  }

  bool cut_at_results_;
  /// The inputs and the tensors from outside.
  std::map<Place, Source> known_;
  std::map<Place, Source> results_;
  /// For an entry of those two, its position in `sources_`.
  std::map<const Source*, std::size_t> indices_;
  std::unordered_set<const c10::StorageImpl*> seen_;
  /// The results that reach each node, and each output of a node that has several.
  std::unordered_map<Node*, ResultSet> reached_;
  std::map<std::pair<Node*, std::uint32_t>, ResultSet> reached_slots_;
  /// For each result an alias with a node of its own, from which backward passes start.
  std::vector<at::Tensor> roots_;
  std::vector<Source> sources_;
  std::vector<End> ends_;
};

}  // namespace reprise::detail
