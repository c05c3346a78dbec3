#pragma once

// One result of a body may be computed from another, as in `return {h * 3, h}`. In eager mode the
// gradient of the second then includes what comes through the first. That only shows if somebody
// looks at the second result itself, with a hook or by asking for its gradient. So each such result
// gets a node of its own, with the edges that it would have in eager mode. As long as nobody looks,
// these nodes pass their gradients straight on to the node of the call.

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "reprise/torch/autograd.hpp"

namespace reprise::detail {

/// The node of a whole call, as the nodes of its results see it.
class CallNode : public torch::autograd::Node {
 public:
  /// The gradients that the result `index`, whose own is `gradient`, gives to the other results.
  /// There is one for each result. The rest of this backward pass then has to end at the results
  /// too.
  virtual std::vector<at::Tensor> gradients_of_results(std::size_t index,
                                                       const at::Tensor& gradient) = 0;
};

/// The nodes of those results of one call from which other results are computed.
class InnerResults {
 public:
  void add(torch::autograd::Node* node) {
    const std::scoped_lock lock{mutex_};
    nodes_.push_back(node);
  }

  void remove(torch::autograd::Node* node) {
    const std::scoped_lock lock{mutex_};
    std::erase(nodes_, node);
  }

  /// Whether the backward pass under way shows the gradient of one of them to anybody. The answer
  /// stays the same throughout that pass.
  bool are_observed() {
    const std::scoped_lock lock{mutex_};
    const int pass = torch::autograd::get_current_graph_task_id();
    if (std::exchange(pass_, pass) != pass) observed_ = std::ranges::any_of(nodes_, is_observed);
    return observed_;
  }

 private:
  static bool is_observed(torch::autograd::Node* node) {
    const auto& plans = *torch::autograd::get_current_graph_task_exec_info();
    const auto plan = plans.find(node);
    return (plan != plans.end() && plan->second.captures_) || !node->tensor_pre_hooks().empty() ||
           !node->retains_grad_hooks().empty() || !node->pre_hooks().empty() ||
           !node->post_hooks().empty();
  }

  std::mutex mutex_;
  std::vector<torch::autograd::Node*> nodes_;
  int pass_ = -1;
  bool observed_ = false;
};

/// Its first edge leads to the `CallNode`, and the others to the results `behind` its own.
class ResultNode final : public torch::autograd::Node {
 public:
  ResultNode(std::size_t index, std::vector<std::size_t> behind, torch::autograd::edge_list&& edges,
             std::shared_ptr<InnerResults> inner)
      : Node(std::move(edges)),
        index_(index),
        behind_(std::move(behind)),
        inner_(std::move(inner)) {}

  ResultNode(ResultNode&&) = delete;
  ~ResultNode() override { inner_->remove(this); }

  [[nodiscard]] std::string name() const override { return "ReplayBackward"; }

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& incoming) override {
    torch::autograd::variable_list outgoing(num_outputs());
    if (incoming[0].defined() && !behind_.empty() && inner_->are_observed()) {
      auto& call = static_cast<CallNode&>(*next_edge(0).function);
      std::vector<at::Tensor> found = call.gradients_of_results(index_, incoming[0]);
      for (std::size_t k = 0; k < behind_.size(); ++k)
        outgoing[k + 1] = std::move(found[behind_[k]]);
    }
    outgoing[0] = std::move(incoming[0]);
    return outgoing;
  }

  std::size_t index_;
  std::vector<std::size_t> behind_;
  std::shared_ptr<InnerResults> inner_;
};

}  // namespace reprise::detail
