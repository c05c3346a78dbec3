// The optimizer that an expert puts into a hand-written graph.
#pragma once

#include <torch/optim/adamw.h>

#include "harness.hpp"

namespace bench {

/// Launches the kernels of Python's fused, capturable AdamW. Every parameter needs a gradient.
class FusedAdamW {
 public:
  FusedAdamW(Tensors params, torch::optim::AdamWOptions options)
      : params_(std::move(params)), options_(std::move(options)) {
    for (const at::Tensor& param : params_) {
      initial_.push_back(param.detach().clone());
      means_.push_back(at::zeros_like(param));
      variances_.push_back(at::zeros_like(param));
      steps_.push_back(at::zeros({}, param.device()));
    }
  }

  void zero_grad() {
    for (const at::Tensor& param : params_) param.mutable_grad().reset();
  }

  void step() {
    const at::NoGradGuard no_grad;
    Tensors grads;
    for (const at::Tensor& param : params_) grads.push_back(param.grad());
    const auto [beta1, beta2] = options_.betas();
    at::_foreach_add_(steps_, 1);
    at::_fused_adamw_(params_, grads, means_, variances_, {}, steps_, options_.lr(), beta1, beta2,
                      options_.weight_decay(), options_.eps(), /*amsgrad=*/false,
                      /*maximize=*/false);
  }

  /// Undoes all steps so far, such as those of a warm-up.
  void rewind() {
    const at::NoGradGuard no_grad;
    at::_foreach_copy_(params_, initial_);
    for (const Tensors& state : {means_, variances_, steps_}) at::_foreach_zero_(state);
  }

 private:
  Tensors params_, initial_, means_, variances_, steps_;
  torch::optim::AdamWOptions options_;
};

}  // namespace bench
