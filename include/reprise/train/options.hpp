#pragma once

#include <c10/core/ScalarType.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>
#include <torch/optim/lbfgs.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/graph/graphed.hpp"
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
  /// `buckets` must stay empty: a padded batch would have other gradients.
  GraphedOptions graphed{};
  LossScaling loss_scaling{};
  /// A `ProcessGroup` from <reprise/distributed.hpp> makes the step data parallel.
  std::shared_ptr<detail::Collectives> group{};
  /// Gradients are averaged in buckets of about this size, each as soon as backward has filled it.
  std::size_t bucket_bytes = std::size_t{25} << 20U;
};

namespace detail {

inline void require_valid(const TrainOptions& options, const torch::optim::Optimizer& optimizer) {
  const auto require = [](bool holds, const auto&... complaint) {
    if (!holds) raise(Errc::invalid_argument, complaint...);
  };
  require(options.accumulate >= 1, "accumulate is ", options.accumulate,
          " but counts calls; make it at least 1");
  const at::ScalarType dtype = options.autocast.value_or(at::kHalf);
  require(dtype == at::kHalf || dtype == at::kBFloat16, "autocast is ", dtype,
          "; choose at::kBFloat16 or at::kHalf, or leave it unset");
  require(options.graphed.buckets.empty(),
          "buckets would pad the batch and so change its gradients; leave graphed.buckets empty, "
          "and each batch size gets a graph of its own");
  for (const ModuleRef& module : options.modules) {
    require(!module.is_null(), "one of the modules is null; make it before the step");
  }
  require(dynamic_cast<const torch::optim::LBFGS*>(&optimizer) == nullptr ||
              (options.accumulate == 1 && options.autocast != at::kHalf),
          "L-BFGS evaluates one batch many times, so it cannot accumulate or skip steps; leave "
          "accumulate at 1 and do not autocast to float16");
}

}  // namespace detail
}  // namespace reprise
