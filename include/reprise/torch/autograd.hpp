#pragma once

// The few things that reprise asks of autograd, across libtorch's two kinds of node pointer.

#include <ATen/core/Tensor.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/variable.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "reprise/core/result.hpp"

namespace reprise::detail {

using NodePointer = decltype(torch::autograd::Edge::function);

template <class Node, class Pointer = NodePointer, class... Args>
Pointer make_node(Args&&... args) {
  if constexpr (requires { typename Pointer::weak_type; }) {
    // With that deleter a long chain of nodes does not overflow the stack.
    return Pointer{new Node(std::forward<Args>(args)...), [](Node* node) { deleteNode(node); }};
  } else {
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
  }
}

/// Points edges of autograd's graph somewhere else, until `restore`. Their nodes have to live that
/// long.
class RedirectedEdges {
 public:
  void redirect(torch::autograd::Node& node, std::size_t index, const torch::autograd::Edge& to) {
    torch::autograd::Edge& edge = node.next_edges()[index];
    originals_.emplace_back(&edge, std::exchange(edge, to));
    // The node of a write to a view holds the operator's own node, whose later edges have to agree.
    const auto* slices = dynamic_cast<torch::autograd::CopySlices*>(&node);
    if (slices != nullptr && slices->fn && index > 0)
      redirect(*inner_.emplace_back(slices->fn), index, to);
  }

  void restore() {
    for (auto& [edge, original] : std::exchange(originals_, {})) *edge = std::move(original);
  }

 private:
  std::vector<std::pair<torch::autograd::Edge*, torch::autograd::Edge>> originals_;
  /// A backward pass would free these.
  std::vector<NodePointer> inner_;
};

/// Keeps backward off autograd's own threads while it lives.
class BackwardOnThisThread {
 public:
  [[nodiscard]] BackwardOnThisThread() { state().set_multithreading_enabled(false); }
  BackwardOnThisThread(BackwardOnThisThread&&) = delete;
  ~BackwardOnThisThread() { state().set_multithreading_enabled(before_); }

 private:
  static c10::AutogradState& state() { return c10::AutogradState::get_tls_state(); }

  bool before_ = state().get_multithreading_enabled();
};

/// Autograd must notice a write, as it would in eager mode.
inline void bump_version(const at::Tensor& tensor) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (impl->version_counter().enabled()) impl->bump_version();
}

/// Whether a node that accumulates the gradient of `leaf` is alive. This takes no new reference to
/// the tensor, because that would lock Python's interpreter if the tensor is known to it.
inline bool has_gradient_accumulator(const c10::TensorImpl& leaf) {
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(leaf.autograd_meta());
  return meta != nullptr && !meta->grad_accumulator_.expired();
}

/// A node that throws `message` in a backward pass. One that asks for certain gradients runs it
/// only if those are among its `sources`, or lie behind them.
inline NodePointer refusing_node(const char* message, c10::ArrayRef<at::Tensor> sources = {}) {
  torch::autograd::edge_list edges;
  for (const at::Tensor& source : sources) {
    if (source.requires_grad()) edges.push_back(torch::autograd::impl::gradient_edge(source));
  }
  return make_node<torch::autograd::Error>(message, std::move(edges));
}

inline void set_gradient_function(const at::Tensor& tensor, const NodePointer& node) {
  torch::autograd::impl::set_gradient_edge(tensor, {node, node->add_input_metadata(tensor)});
}

/// An alias of `tensor` whose gradient goes to `edge`, by way of a node of its own.
inline at::Tensor linked(const at::Tensor& tensor, torch::autograd::Edge edge) {
  const NodePointer node = make_node<torch::autograd::Identity>();
  node->add_next_edge(std::move(edge));
  at::Tensor alias = tensor.tensor_data();
  set_gradient_function(alias, node);
  return alias;
}

/// Makes `edge` the history of a `tensor` that has been overwritten, as an operator that writes in
/// place would.
inline void replace_history(const at::Tensor& tensor, const torch::autograd::Edge& edge) {
  if (!tensor.is_view()) {
    torch::autograd::impl::rebase_history(tensor, edge);
    return;
  }
  // The base of a view needs a new history too. A copy onto the same memory gives it one, and moves
  // no data.
  const c10::AutoGradMode recorded{true};
  const at::Tensor alias = tensor.tensor_data();
  torch::autograd::impl::set_gradient_edge(alias, edge);
  tensor.copy_(alias);
}

inline constexpr const char* no_backward_through_capture =
    "reprise: cannot run backward through the output of a replayed graph that reprise::capture has "
    "made; "
    "use reprise::graphed, call backward inside the body, or detach() the output";

/// Makes backward through `outputs` throw. Left detached, they would silently give no gradient.
inline void forbid_backward(c10::ArrayRef<const at::Tensor*> outputs) {
  if (outputs.empty()) return;
  const NodePointer node = refusing_node(no_backward_through_capture);
  for (const at::Tensor* output : outputs) set_gradient_function(*output, node);
}

/// The same for an input that a graph has written, whose old history would give wrong gradients.
inline void forbid_backward_after_write(const at::Tensor& input) {
  const NodePointer node = refusing_node(no_backward_through_capture, input);
  replace_history(input, {node, node->add_input_metadata(input)});
}

}  // namespace reprise::detail
