#pragma once

// Puts a snippet and its derivative into autograd's graph.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/core/result.hpp"
#include "reprise/kernel/elementwise_program.hpp"

namespace reprise::detail {

/// Throws if autograd would expect a gradient for one of `inputs`. `obstacle` completes the
/// message.
inline void refuse_gradients(const ElementwiseProgram& program,
                             c10::ArrayRef<ElementwiseInput> inputs, const char* obstacle) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].tensor.defined() && wants_gradient(inputs[i].tensor)) {
      raise(Errc::invalid_argument, program.input_name(i), " requires a gradient, but ", obstacle);
    }
  }
}

/// A call that autograd can follow.
struct ElementwiseGradient : torch::autograd::Function<ElementwiseGradient> {
  using Context = torch::autograd::AutogradContext;

  /// What the backward pass needs besides the tensors, which autograd saves and versions.
  struct Call : torch::CustomClassHolder {
    const ElementwiseProgram* derivative = nullptr;
    std::vector<std::optional<at::Scalar>> numbers;
  };

  static Tensors run(const ElementwiseProgram& program, const ElementwiseProgram& derivative,
                     c10::ArrayRef<ElementwiseInput> inputs) {
    const auto call = c10::make_intrusive<Call>();
    call->derivative = &derivative;
    std::vector<at::Tensor> tensors;
    for (const ElementwiseInput& input : inputs) {
      call->numbers.push_back(input.number);
      if (input.tensor.defined()) tensors.push_back(input.tensor);
    }
    const auto compute = [&] { return program.run(inputs, {}); };
    const std::vector<at::Tensor> outputs =
        apply(at::TensorList{tensors}, call, c10::function_ref<Tensors()>{compute});
    return {outputs.begin(), outputs.end()};
  }

  static std::vector<at::Tensor> forward(Context* context, at::TensorList tensors,
                                         const c10::intrusive_ptr<Call>& call,
                                         c10::function_ref<Tensors()> compute) {
    const Tensors outputs = compute();
    context->save_for_backward(tensors.vec());
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    context->set_materialize_grads(false);
    return {outputs.begin(), outputs.end()};
  }

  // Autograd itself sums a gradient over broadcast dimensions and converts it to its input's dtype.
  static std::vector<at::Tensor> backward(Context* context,
                                          const std::vector<at::Tensor>& output_gradients) {
    const auto holder = context->saved_data["call"].toCapsule();
    const auto& call = static_cast<const Call&>(*holder);
    const std::vector<at::Tensor> tensors = context->get_saved_variables();

    std::vector<ElementwiseInput> inputs;
    OutputSet skipped;
    std::size_t next = 0;
    for (const std::optional<at::Scalar>& number : call.numbers) {
      skipped[inputs.size()] = number || !context->needs_input_grad(next);
      inputs.push_back({number ? at::Tensor{} : tensors[next++], number});
    }
    for (const at::Tensor& gradient : output_gradients) {
      inputs.push_back(gradient.defined() ? ElementwiseInput{gradient}
                                          : ElementwiseInput{{}, at::Scalar{0}});
    }

    std::vector<at::Tensor> gradients;
    if (skipped.count() < call.numbers.size()) {
      refuse_gradients(*call.derivative, inputs,
                       "a derivative is not itself differentiable; do not set create_graph");
      const Tensors results = call.derivative->run(inputs, {}, skipped);
      for (std::size_t i = 0; i < results.size(); ++i) {
        if (!call.numbers[i]) gradients.push_back(results[i]);
      }
    }
    gradients.resize(tensors.size() + 2);  // One for each argument of `forward`.
    return gradients;
  }
};

}  // namespace reprise::detail
