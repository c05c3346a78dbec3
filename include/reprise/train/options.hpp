#pragma once

#include <c10/core/ScalarType.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>
#include <torch/optim/lbfgs.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "reprise/cache/options.hpp"
#include "reprise/train/collectives.hpp"
#include "reprise/train/scaling.hpp"

namespace reprise {

struct TrainOptions {
  /// Scales the gradients down, on the device, so that their joint 2-norm is at most this.
  std::optional<double> clip_norm{};
  /// Every `accumulate`-th call updates the parameters, with the mean of those calls' gradients.
  std::int64_t accumulate = 1;
  /// `at::kBFloat16`, or `at::kHalf`, which also switches loss scaling on.
  std::optional<at::ScalarType> autocast{};
  /// Their `train()` and `eval()` flags, and those of their submodules, select the graph.
  std::vector<ModuleRef> modules{};
  /// With `buckets`, padding must change neither the loss nor the gradients.
  GraphedOptions graphed{};
  LossScaling loss_scaling{};
  /// A `ProcessGroup` from <reprise/distributed.hpp> makes the step data parallel.
  std::shared_ptr<detail::Collectives> group{};
  /// Gradients are averaged in buckets of about this size, each as soon as backward has filled it.
  std::size_t bucket_bytes = std::size_t{25} << 20U;
  /// `grad()` of each parameter holds the last update's gradient, as it was applied.
  bool keep_grads = false;
};

}  // namespace reprise
