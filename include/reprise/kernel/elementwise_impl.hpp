#pragma once

// The members of `Elementwise` that are no templates.

#include <algorithm>
#include <string>
#include <utility>

#include "reprise/kernel/elementwise.hpp"
#include "reprise/kernel/elementwise_gradient.hpp"
#include "reprise/kernel/elementwise_program.hpp"

namespace reprise {

REPRISE_DECL Elementwise::Elementwise(std::string_view snippet, const ElementwiseOptions& options)
    : program_(&detail::elementwise_program("snippet", snippet, detail::max_snippet_operands,
                                            options.output_dtypes)),
      name_(program_->name()),
      inputs_(program_->snippet().inputs.size()),
      outputs_(program_->snippet().outputs) {
  if (options.derivative.empty()) return;
  derivative_ = &detail::elementwise_program("derivative", options.derivative,
                                             2 * detail::max_snippet_operands, {});
  const detail::Snippet& given = derivative_->snippet();
  if (given.inputs.size() != inputs_ + outputs_ || given.outputs != inputs_) {
    detail::raise(Errc::invalid_argument, "the derivative has ", given.inputs.size(),
                  " inputs and ", given.outputs, " outputs; it must take the snippet's ", inputs_,
                  " inputs and a gradient for each of its ", outputs_,
                  " outputs, and give a gradient for each input");
  }
}

REPRISE_DECL void Elementwise::check(InputList inputs) const {
  if (inputs.size() != inputs_) {
    detail::raise(Errc::invalid_argument, name_, " takes ", inputs_, " inputs but was given ",
                  inputs.size(), "; pass one for each name before the `=>`");
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].tensor.defined() && inputs[i].tensor._fw_grad(0).defined()) {
      detail::raise(Errc::invalid_argument, program_->input_name(i),
                    " has a forward-mode tangent, which would be lost; use reverse mode");
    }
  }
}

REPRISE_DECL detail::Tensors Elementwise::run(InputList inputs, bool single) const {
  check(inputs);
  if (single && outputs_ != 1) {
    detail::raise(Errc::invalid_argument, name_, " has ", outputs_,
                  " outputs and operator() gives one; call all()");
  }
  const auto differentiated = [](const detail::ElementwiseInput& input) {
    return input.tensor.defined() && detail::wants_gradient(input.tensor);
  };
  if (derivative_ != nullptr && std::any_of(inputs.begin(), inputs.end(), differentiated)) {
    return detail::ElementwiseGradient::run(*program_, *derivative_, inputs);
  }
  detail::refuse_gradients(*program_, inputs,
                           "the snippet has no derivative; give one in ElementwiseOptions, "
                           "or call under a NoGradGuard");
  return program_->run(inputs, {});
}

REPRISE_DECL void Elementwise::run_into(InputList inputs, at::TensorList outputs) const {
  check(inputs);
  if (outputs.size() != outputs_) {
    detail::raise(Errc::invalid_argument, name_, " has ", outputs_, " outputs but was given ",
                  outputs.size(), " tensors to write them to; pass one for each output");
  }
  detail::refuse_gradients(*program_, inputs,
                           "only new outputs are differentiable; use operator() or all(), "
                           "or call under a NoGradGuard");
  (void)program_->run(inputs, outputs);
}

REPRISE_DECL void Elementwise::run_in_place(InputList inputs) const {
  detail::Tensors outputs;
  for (std::size_t i = 0; inputs.size() == inputs_ && i < std::min(outputs_, inputs_); ++i) {
    if (inputs[i].number) {
      detail::raise(Errc::invalid_argument, program_->input_name(i),
                    " is a number, so in_place() cannot write to it; pass a tensor");
    }
    outputs.push_back(inputs[i].tensor);
  }
  run_into(inputs, outputs);
}

}  // namespace reprise
