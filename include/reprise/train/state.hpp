#pragma once

#include <torch/serialize/archive.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/train/fused.hpp"
#include "reprise/train/gradients.hpp"
#include "reprise/train/options.hpp"

namespace reprise::detail {

inline void require_valid(const TrainOptions& options, const torch::optim::Optimizer& optimizer) {
  const auto require = [](bool holds, const auto&... complaint) {
    if (!holds) raise(Errc::invalid_argument, complaint...);
  };
  require(options.accumulate >= 1, "accumulate is ", options.accumulate,
          " but counts calls; make it at least 1");
  const at::ScalarType dtype = options.autocast.value_or(at::kHalf);
  require(dtype == at::kHalf || dtype == at::kBFloat16, "autocast is ", dtype,
          "; choose at::kBFloat16 or at::kHalf, or leave it unset");
  for (const ModuleRef& module : options.modules) {
    require(!module.is_null(), "one of the modules is null; construct that module before the step");
  }
  require(dynamic_cast<const torch::optim::LBFGS*>(&optimizer) == nullptr ||
              (options.accumulate == 1 && options.autocast != at::kHalf),
          "L-BFGS evaluates one batch many times, so it cannot accumulate or skip steps; leave "
          "accumulate at 1 and do not autocast to float16");
}

/// What a training step carries from call to call, laid out for the optimizer's parameters.
class TrainState {
 public:
  TrainState(const torch::optim::Optimizer& optimizer, const TrainOptions& options)
      : scaler(options.clip_norm,
               options.autocast == at::kHalf ? std::optional{options.loss_scaling} : std::nullopt),
        optimizer_(&optimizer),
        options_(options) {}

  /// Follows the optimizer's trainable parameters, which the user may change between any two calls.
  void lay_out() {
    std::vector<std::int64_t> layout;
    layout.reserve(layout_.size());
    describe_parameters(*optimizer_, layout);
    for (const auto& group : optimizer_->param_groups()) {
      for (const at::Tensor& param : group.params()) {
        layout.insert(layout.end(), {static_cast<std::int64_t>(param.scalar_type()),
                                     param.get_device(), param.numel()});
      }
    }
    if (layout == layout_ && !params.empty()) return;
    scaler.validate();
    require_valid(options_, *optimizer_);

    const OutsideTheBody outside;
    std::vector<at::Tensor> found;
    std::unordered_map<const void*, std::size_t> places;
    for (const auto& group : optimizer_->param_groups()) {
      for (const at::Tensor& param : group.params()) {
        if (!param.requires_grad()) continue;
        if (!places.emplace(param.unsafeGetTensorImpl(), found.size()).second) continue;
        found.push_back(param);
        if (param.device() == found.front().device()) continue;
        raise(Errc::invalid_argument, "the optimizer has parameters on ", found.front().device(),
              " and on ", param.device(),
              ", but a step runs on one device; move them all to one device");
      }
    }
    if (found.empty()) {
      raise(Errc::invalid_argument,
            "none of the optimizer's parameters requires a gradient; unfreeze at least one");
    }
    scaler.place_on(found.front().device());
    if (options_.accumulate > 1 || options_.group) {
      GradientSums anew{found, options_.bucket_bytes};
      for (const auto& [id, i] : places) {
        const auto old = positions.find(id);
        if (accumulated == 0 || old == positions.end()) continue;
        anew.sum(i).copy_(sums->sum(old->second));
        anew.use_of(i).copy_(sums->use_of(old->second));
      }
      sums = std::move(anew);
    }
    params = std::move(found);
    positions = std::move(places);
    layout_ = std::move(layout);
    same_on_all_ranks = false;
  }

  void save(torch::serialize::OutputArchive& archive) {
    lay_out();
    archive.write("accumulated", c10::IValue{accumulated});
    archive.write("tensors", c10::IValue{carried(accumulated)});
    archive.write("shapes", c10::IValue{shapes(accumulated)});
  }

  void load(torch::serialize::InputArchive& archive) {
    const c10::NoGradGuard no_grad;
    lay_out();
    c10::IValue count, tensors;
    bool fits = archive.try_read("accumulated", count) && count.isInt() && count.toInt() >= 0 &&
                count.toInt() < options_.accumulate && archive.try_read("tensors", tensors) &&
                tensors.isTensorList();
    const auto from = fits ? tensors.toTensorVector() : std::vector<at::Tensor>{};
    const auto to = carried(fits ? count.toInt() : 0);
    fits = fits && std::equal(to.begin(), to.end(), from.begin(), from.end(),
                              [](const auto& a, const auto& b) { return a.sizes() == b.sizes(); });
    // Files of the first release have no shapes.
    if (c10::IValue saved; fits && archive.try_read("shapes", saved)) {
      fits = saved.isIntList() && saved.toIntVector() == shapes(count.toInt());
    }
    if (!fits) {
      raise(Errc::invalid_argument,
            "the checkpoint is not that of this training step; load one saved from a step with the "
            "same parameters, accumulate and autocast");
    }
    for (std::size_t i = 0; i < to.size(); ++i) to[i].copy_(from[i]);
    accumulated = count.toInt();
  }

  GradientScaler scaler;
  std::vector<at::Tensor> params;  ///< The trainable ones, each once.
  std::unordered_map<const void*, std::size_t> positions;
  std::optional<GradientSums> sums;
  std::int64_t accumulated = 0;
  /// The first rank has sent its values of these parameters.
  bool same_on_all_ranks = false;

 private:
  /// The rank and sizes of each parameter. Sums are flat, and only those of trainable ones exist.
  [[nodiscard]] std::vector<std::int64_t> shapes(std::int64_t calls) const {
    std::vector<std::int64_t> found;
    for (const auto& group : optimizer_->param_groups()) {
      for (const at::Tensor& param : group.params()) {
        found.push_back(calls > 0 && !param.requires_grad() ? ~param.dim() : param.dim());
        found.insert(found.end(), param.sizes().begin(), param.sizes().end());
      }
    }
    return found;
  }

  /// The tensors that carry over from one call to the next.
  [[nodiscard]] std::vector<at::Tensor> carried(std::int64_t calls) const {
    std::vector<at::Tensor> tensors;
    if (calls > 0) tensors = sums->buffers();
    if (scaler.scale().defined()) {
      tensors.insert(tensors.end(), {scaler.scale(), scaler.good_steps()});
    }
    return tensors;
  }

  const torch::optim::Optimizer* optimizer_;
  const TrainOptions& options_;
  std::vector<std::int64_t> layout_;
};

}  // namespace reprise::detail
