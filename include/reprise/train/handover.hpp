#pragma once

// Gradients on their way out of the graph, for `keep_grads` or an optimizer that is stepped
// eagerly.

#include <ATen/core/Tensor.h>
#include <ATen/ops/stack.h>
#include <torch/optim/optimizer.h>

#include <cstddef>
#include <optional>
#include <vector>

namespace reprise::detail {

/// Each trainable parameter's `Gradient`, as a bundle.
struct Handover {
  std::vector<std::optional<at::Tensor>> grads, skips;
};

/// Sets each `grad()`, and tells whether any is defined. The host waits if there are skips.
inline bool hand_over(const Handover& handover, const torch::optim::Optimizer& optimizer,
                      const std::vector<at::Tensor>& trainable) {
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& param : group.params()) param.mutable_grad().reset();
  }
  std::vector<at::Tensor> skips;
  for (const auto& skip : handover.skips) {
    if (skip) skips.push_back(*skip);
  }
  const at::Tensor skipped = skips.empty() ? at::Tensor{} : at::stack(skips).cpu();
  const float* next = skips.empty() ? nullptr : skipped.data_ptr<float>();
  bool any = false;
  for (std::size_t i = 0; i < trainable.size(); ++i) {
    if ((handover.skips[i] && *next++ != 0) || !handover.grads[i]) continue;
    trainable[i].mutable_grad() = *handover.grads[i];
    any = true;
  }
  return any;
}

}  // namespace reprise::detail
