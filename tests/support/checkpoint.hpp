#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

namespace test {

/// A re-entrant checkpoint round `x * weight`. Autograd is not told of the weight. Backward
/// computes the product again, and runs a pass of its own that adds to `weight.grad()`.
struct Checkpoint : torch::autograd::Function<Checkpoint> {
  struct Hidden {
    at::Tensor weight;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const Hidden& hidden) {
    context->save_for_backward({x});
    context->saved_data["weight"] = hidden.weight;
    return x * hidden.weight;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& incoming) {
    const at::AutoGradMode recorded{true};
    const at::Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    torch::autograd::backward({x * context->saved_data["weight"].toTensor()}, incoming);
    return {x.grad(), at::Tensor{}};
  }
};

inline at::Tensor checkpointed(const at::Tensor& x, const at::Tensor& weight) {
  return Checkpoint::apply(x, Checkpoint::Hidden{weight});
}

}  // namespace test
