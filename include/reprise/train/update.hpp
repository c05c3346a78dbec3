#pragma once

// One update of some parameters, and the kernel that a graph has for it.

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/rsub.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "reprise/core/config.hpp"

namespace reprise::detail {

/// The numeric options of a parameter group: the learning rate, the weight decay, and then SGD's
/// momentum and dampening or Adam's betas and epsilon.
using Numbers = std::array<double, 5>;

/// All else that decides what an update computes.
struct Formula {
  enum Family : std::uint8_t { sgd, adam, adamw } family;
  /// Nesterov's momentum, or AMSGrad.
  bool variant;
};

/// Parameters that one fused call can update: one dtype, one device, and dense tensors that agree
/// in their strides.
struct Update {
  std::vector<at::Tensor> params{}, grads{};
  std::array<std::vector<at::Tensor>, 3> moments{};
  /// Updates made so far, one float32 device scalar for each parameter that has moments.
  std::vector<at::Tensor> steps{};
  /// Float32 device scalars: what the gradients are divided by, and 1 to leave everything as it is.
  std::optional<at::Tensor> divisor{}, skip{};

  /// Adds 1 to the steps, unless that is skipped or the device scalar `counts` is 0.
  void count(std::optional<at::Tensor> counts = {}) const {
    if (steps.empty()) return;
    if (skip) counts = counts ? counts->mul(at::rsub(*skip, 1)) : at::rsub(*skip, 1);
    counts ? at::_foreach_add_(steps, *counts) : at::_foreach_add_(steps, 1);
  }
};

/// The most parameters of one launch.
inline constexpr std::size_t update_capacity = 48;

/// Where each launch ends, for parameters of these `sizes`. A few launches can run beside each
/// other, and beside the backward pass of earlier layers.
inline std::vector<std::size_t> launch_ends(c10::IntArrayRef sizes) {
  constexpr std::int64_t launches = 4;
  std::int64_t total = 0;
  for (const std::int64_t size : sizes) total += size;
  std::vector<std::size_t> ends;
  std::int64_t taken = 0;
  for (std::size_t i = 1; i <= sizes.size(); ++i) {
    taken += sizes[i - 1];
    const std::size_t count = i - (ends.empty() ? 0 : ends.back());
    if (i < sizes.size() && count < update_capacity && launches * taken < total) continue;
    ends.push_back(i);
    taken = 0;
  }
  return ends;
}

/// Compiles the kernel for parameters like `param`, once. False where there is no NVRTC.
REPRISE_DECL bool load_update_kernel(Formula formula, const at::Tensor& param);

/// Enqueues `update` with the `Numbers` that the float64 tensor `numbers` holds by then. If it
/// `measures`, gives float32 numbers whose 2-norm is that of the gradients.
REPRISE_DECL at::Tensor launch_update(Formula formula, const Update& update,
                                      const at::Tensor& numbers, bool measures);

}  // namespace reprise::detail
