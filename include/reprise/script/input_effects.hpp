#pragma once

// What a body does to the state that autograd keeps for a copied input. It can set `requires_grad`,
// run backward into the input, or give it a new history by writing to it in place. A graph has only
// a copy of the input, so each call repeats these effects on the caller's tensor.

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/graph_task.h>

#include <cstddef>
#include <string>
#include <vector>

#include "reprise/script/signature.hpp"
#include "reprise/torch/autograd.hpp"

namespace reprise::detail {

struct InputEffect {
  std::size_t input;
  /// The value to which the body has changed `requires_grad` of a leaf, if it has.
  std::optional<bool> requires_grad{};
  /// The body has written to it in grad mode, so its history now includes that write.
  bool new_history = false;
  /// What backward passes inside the body have computed for it. Undefined if none has reached it.
  at::Tensor gradient{};
  /// Those passes were asked to retain the graph.
  bool retains_graph = false;

  /// Whether the body would do the same to `given` as it did to the copy that `slot` describes.
  [[nodiscard]] bool holds_for(const Slot& slot, const at::Tensor& given) const {
    if (!new_history && !gradient.defined()) return true;
    if (given.is_leaf() == slot.has_history) return false;
    if (!requires_grad && given.requires_grad() != slot.requires_grad) return false;
    // The body could read or reset the gradient that is there, and its copy had none.
    const auto* state = torch::autograd::impl::get_autograd_meta(given);
    return !gradient.defined() || slot.has_history || state == nullptr ||
           (!state->grad_.defined() && state->hooks_.empty());
  }

  /// This comes before the call, so that the results can have a gradient for `given`.
  void set_flag(const at::Tensor& given) const {
    if (requires_grad && given.is_leaf()) given.set_requires_grad(*requires_grad);
  }

  /// This comes after the call. The gradient is cut to the size of `given`, and copied.
  void pass_gradient(const at::Tensor& given) const {
    if (!gradient.defined() || !given.requires_grad()) return;
    const c10::NoGradGuard no_grad;
    const at::Tensor own = corner(gradient, given.sizes()).clone();
    if (!given.is_leaf()) return torch::autograd::backward({given}, {own}, retains_graph);
    given.mutable_grad() = given.grad().defined() ? given.grad().add_(own) : own;
  }
};

/// Gives the copied inputs of one run the state that the caller's tensors have, and tells
/// afterwards what the body has made of it. Make it on the stream that the body runs on.
class TrackedInputs {
 public:
  [[gnu::cold]] TrackedInputs(const Signature& signature, const Tensors& inputs) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const Slot& slot = signature.slots[i];
      if (slot.kind != LeafKind::tensor) continue;
      const NodePointer history = slot.has_history ? make_node<CallersHistory>() : NodePointer{};
      if (history) {
        set_gradient_function(inputs[i], history);
      } else if (slot.requires_grad) {
        inputs[i].set_requires_grad(true);
      }
      entries_.push_back({i, inputs[i], history, slot.requires_grad});
    }
  }

  [[nodiscard, gnu::cold]] std::vector<InputEffect> effects() const {
    std::vector<InputEffect> found;
    for (const auto& [index, tensor, history, required_grad] : entries_) {
      InputEffect effect{index};
      effect.new_history = tensor.grad_fn() && tensor.grad_fn() != history;
      if (history) {
        const auto& node = static_cast<const CallersHistory&>(*history);
        effect.gradient = node.gradient;
        effect.retains_graph = node.retains_graph;
      } else if (tensor.is_leaf()) {
        if (tensor.grad().defined()) effect.gradient = tensor.grad().detach();
        if (tensor.requires_grad() != required_grad) effect.requires_grad = !required_grad;
      }
      if (effect.requires_grad || effect.new_history || effect.gradient.defined())
        found.push_back(std::move(effect));
    }
    return found;
  }

 private:
  /// Stands for the operations that made the caller's tensor, and keeps the gradient that they
  /// would get.
  struct CallersHistory final : torch::autograd::Node {
    [[nodiscard]] std::string name() const override { return "InputBackward"; }

    torch::autograd::variable_list apply(torch::autograd::variable_list&& incoming) override {
      if (!incoming[0].defined()) return {};
      gradient = gradient.defined() ? gradient + incoming[0].detach() : incoming[0].detach();
      retains_graph = torch::autograd::get_current_graph_task_keep_graph();
      return {};
    }

    at::Tensor gradient;
    bool retains_graph = false;
  };

  struct Entry {
    std::size_t index;
    at::Tensor tensor;
    NodePointer history;
    bool required_grad;
  };

  std::vector<Entry> entries_;
};

}  // namespace reprise::detail
