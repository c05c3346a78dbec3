#pragma once

// The few things that reprise asks of autograd, across libtorch's two kinds of node pointer.

#include <ATen/core/Tensor.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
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

template <class Pointer>
void set_accumulator(const at::Tensor& leaf, const Pointer& node) {
  if constexpr (requires { typename Pointer::weak_type; }) {
    torch::autograd::impl::set_grad_accumulator(leaf, node);
  } else {
    using Weak = c10::weak_intrusive_ptr<typename Pointer::element_type>;
    torch::autograd::impl::set_grad_accumulator(leaf, Weak{node});
  }
}

/// A leaf's gradient accumulator remembers the stream it was made on, and lives as long as any loss
/// computed from the leaf. One from before a capture would break it, and one from within would draw
/// later eager work onto the capture stream. So leaves get new accumulators until `restore`.
class FreshAccumulators {
 public:
  void renew(const at::Tensor& tensor, c10::Stream stream) {
    if (!tensor.requires_grad() || !tensor.is_leaf()) return;
    NodePointer old = torch::autograd::impl::try_get_grad_accumulator(tensor);
    if (old && old->stream() == stream) return;
    if (old) set_accumulator(tensor, NodePointer{});
    replaced_.emplace_back(tensor, std::move(old));
  }

  void restore() {
    // Backwards, as a leaf may have been renewed twice.
    for (; !replaced_.empty(); replaced_.pop_back()) {
      const auto& [leaf, old] = replaced_.back();
      if (torch::autograd::impl::try_get_grad_accumulator(leaf) != old) set_accumulator(leaf, old);
    }
  }

 private:
  std::vector<std::pair<at::Tensor, NodePointer>> replaced_;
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

/// Makes backward through `outputs` throw. Left detached, they would silently give no gradient.
inline void forbid_backward(c10::ArrayRef<const at::Tensor*> outputs) {
  if (outputs.empty()) return;
  const NodePointer node = refusing_node(
      "reprise: cannot run backward through the output of a replayed graph that capture has made; "
      "use reprise::graphed, call backward inside the body, or detach() the output");
  for (const at::Tensor* output : outputs) set_gradient_function(*output, node);
}

}  // namespace reprise::detail
