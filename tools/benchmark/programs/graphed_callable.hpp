// What Python's torch.cuda.make_graphed_callables does, written by hand.
#pragma once

#include <ATen/cuda/CUDAGraph.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "harness.hpp"

namespace bench {

using Layer = std::function<at::Tensor(const at::Tensor&)>;

/// A graph forward and a graph backward, in one pool. Unlike Python's they are warmed up on the
/// caller's stream, so that the process keeps launching on that one alone.
struct GraphPair : torch::CustomClassHolder {
  GraphPair(const Layer& layer, const Tensors& params, const at::Tensor& example)
      : input(example.detach().clone().requires_grad_()) {
    Tensors sources = params;
    sources.insert(sources.begin(), input);
    output_grad = at::ones_like(layer(input));
    for (int i = 0; i < 3; ++i) torch::autograd::grad({layer(input)}, sources, {output_grad});
    synchronize();

    const c10::cuda::CUDAStreamGuard guard{c10::cuda::getStreamFromPool()};
    forward.capture_begin();
    const at::Tensor result = layer(input);
    forward.capture_end();
    backward.capture_begin(forward.pool());
    grads = torch::autograd::grad({result}, sources, {output_grad});
    backward.capture_end();
    synchronize();
    output = result.detach();  // Its history would tie the parameters to the capture stream.
  }

  at::cuda::CUDAGraph forward, backward;
  at::Tensor input, output, output_grad;
  Tensors grads;  ///< Of the input, and then of the parameters.
};

/// The output and the gradients are the graphs' own buffers, which the next call overwrites.
struct ReplayPair : torch::autograd::Function<ReplayPair> {
  static at::Tensor forward(torch::autograd::AutogradContext* context,
                            const c10::intrusive_ptr<GraphPair>& graphs, const at::Tensor& x,
                            at::TensorList /*params*/) {
    context->saved_data["graphs"] = c10::IValue::make_capsule(graphs);
    graphs->input.copy_(x);
    graphs->forward.replay();
    return graphs->output.detach();
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& output_grads) {
    auto& graphs = static_cast<GraphPair&>(*context->saved_data["graphs"].toCapsule());
    graphs.output_grad.copy_(output_grads[0]);
    graphs.backward.replay();
    Tensors grads(1);  // None for `graphs`.
    for (const at::Tensor& grad : graphs.grads) grads.push_back(grad.detach());
    return grads;
  }
};

inline Layer graphed_callable(const Layer& layer, const Tensors& params,
                              const at::Tensor& example) {
  return [params, graphs = c10::make_intrusive<GraphPair>(layer, params, example)](
             const at::Tensor& x) { return ReplayPair::apply(graphs, x, at::TensorList{params}); };
}

}  // namespace bench
