#pragma once

// What differs between the optimizers: their state, their options and their fused kernel.

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/rsub.h>
#include <ATen/ops/stack.h>
#include <c10/util/FunctionRef.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace reprise::detail {

/// Parameters that one fused call can update: one dtype, one device, and dense tensors that agree
/// in their strides.
struct Update {
  std::vector<at::Tensor> params{}, grads{};
  std::array<std::vector<at::Tensor>, 3> moments{};
  /// Updates made so far, one float32 device scalar for each parameter that has moments.
  std::vector<at::Tensor> steps{};
  /// Float32 device scalars: what the gradients are divided by, and 1 to leave everything as it is.
  std::optional<at::Tensor> divisor{}, skip{};
  /// A graph is being made, where further launches cost the host nothing.
  bool for_graph = false;

  /// Calls `launch` on updates that together cover this one.
  ///
  /// The fused kernels give 65,536 elements to each block, so a small model would keep a few
  /// multiprocessors busy for long. For a graph it is cut into finer pieces, and into several
  /// launches, which can run beside each other and beside the backward pass of earlier layers.
  void in_pieces(c10::function_ref<void(const Update&)> launch) const {
    constexpr std::int64_t per_launch = 36;  // As many tensors as one launch of Adam holds.
    constexpr std::int64_t launches = 4;
    constexpr std::int64_t finest = 8192;
    constexpr std::int64_t coarsest = 32768;
    std::int64_t total = 0;
    for (const at::Tensor& param : params) total += param.numel();
    const std::int64_t piece = (total / (per_launch * launches * finest) + 1) * finest;
    if (!for_graph || piece > coarsest) return launch(*this);

    const Update none{.divisor = divisor, .skip = skip};
    Update part = none;
    for (std::size_t i = 0; i < params.size(); ++i) {
      for (std::int64_t begin = 0; begin < params[i].numel(); begin += piece) {
        const auto cut = [&](const std::vector<at::Tensor>& from, std::vector<at::Tensor>& to) {
          if (from.empty()) return;
          to.push_back(from[i].as_strided({std::min(piece, from[i].numel() - begin)}, {1},
                                          from[i].storage_offset() + begin));
        };
        if (std::ssize(part.params) == per_launch) launch(std::exchange(part, none));
        cut(params, part.params);
        cut(grads, part.grads);
        for (std::size_t m = 0; m < moments.size(); ++m) cut(moments.at(m), part.moments.at(m));
        if (!steps.empty()) part.steps.push_back(steps[i]);
      }
    }
    launch(part);
  }

  void count() const {
    if (steps.empty()) return;
    if (skip) {
      at::_foreach_add_(steps, at::rsub(*skip, 1));
    } else {
      at::_foreach_add_(steps, 1);
    }
  }
};

struct SgdRule {
  using Stock = torch::optim::SGD;
  using Options = torch::optim::SGDOptions;
  using State = torch::optim::SGDParamState;
  static constexpr std::string_view name = "SGD";

  static std::array<at::Tensor*, 1> moments(State& state) { return {&state.momentum_buffer()}; }
  static std::size_t moments_needed(const Options& options) {
    return options.momentum() != 0 ? 1 : 0;
  }
  static std::int64_t steps(const State& state) {
    return state.momentum_buffer().defined() ? 1 : 0;
  }
  static void set_steps(State& /*state*/, std::int64_t /*steps*/) {}

  /// The options that a graph freezes.
  static std::array<double, 4> frozen(const Options& options) {
    return {options.momentum(), options.dampening(), options.weight_decay(),
            options.nesterov() ? 1.0 : 0.0};
  }

  template <class Rate>
  static void apply(const Options& options, const Update& update, const Rate& rate) {
    const auto launch = [&](at::TensorList params, at::TensorList grads, at::TensorList momenta,
                            bool first, const std::optional<at::Tensor>& skip) {
      at::_fused_sgd_(params, grads, momenta, options.weight_decay(), options.momentum(), rate,
                      options.dampening(), options.nesterov(), /*maximize=*/false, first,
                      update.divisor, skip);
    };
    if (options.momentum() == 0 || options.dampening() == 0) {
      update.in_pieces([&](const Update& part) {
        launch(part.params, part.grads, part.moments[0], /*first=*/false, part.skip);
      });
    } else {
      // A parameter's first step is not dampened, and the kernel takes that as a host flag. So
      // both forms are launched, and the step count on the device switches one of them off.
      at::Tensor skip_first = at::stack(update.steps).clamp_max(1);
      at::Tensor skip_later = at::rsub(skip_first, 1);
      if (update.skip) {
        skip_first = skip_first.maximum(*update.skip);
        skip_later = skip_later.maximum(*update.skip);
      }
      for (std::size_t i = 0; i < update.params.size(); ++i) {
        const auto index = static_cast<std::int64_t>(i);
        launch(update.params[i], update.grads[i], update.moments[0][i], true, skip_first[index]);
        launch(update.params[i], update.grads[i], update.moments[0][i], false, skip_later[index]);
      }
    }
    update.count();
  }
};

template <class StockType, class OptionsType, class StateType>
struct AdamFamilyRule {
  using Stock = StockType;
  using Options = OptionsType;
  using State = StateType;
  static constexpr bool decoupled = std::is_same_v<Stock, torch::optim::AdamW>;
  static constexpr std::string_view name = decoupled ? "AdamW" : "Adam";

  static std::array<at::Tensor*, 3> moments(State& state) {
    return {&state.exp_avg(), &state.exp_avg_sq(), &state.max_exp_avg_sq()};
  }
  static std::size_t moments_needed(const Options& options) { return options.amsgrad() ? 3 : 2; }
  static std::int64_t steps(const State& state) { return state.step(); }
  static void set_steps(State& state, std::int64_t steps) { state.step(steps); }

  static std::array<double, 5> frozen(const Options& options) {
    return {std::get<0>(options.betas()), std::get<1>(options.betas()), options.eps(),
            options.weight_decay(), options.amsgrad() ? 1.0 : 0.0};
  }

  template <class Rate>
  static void apply(const Options& options, const Update& update, const Rate& rate) {
    const auto launch = [](const auto&... arguments) {
      if constexpr (decoupled) {
        at::_fused_adamw_(arguments...);
      } else {
        at::_fused_adam_(arguments...);
      }
    };
    update.count();
    update.in_pieces([&](const Update& part) {
      launch(part.params, part.grads, part.moments[0], part.moments[1], part.moments[2], part.steps,
             rate, std::get<0>(options.betas()), std::get<1>(options.betas()),
             options.weight_decay(), options.eps(), options.amsgrad(), /*maximize=*/false,
             part.divisor, part.skip);
    });
  }
};

using AdamRule =
    AdamFamilyRule<torch::optim::Adam, torch::optim::AdamOptions, torch::optim::AdamParamState>;
using AdamWRule =
    AdamFamilyRule<torch::optim::AdamW, torch::optim::AdamWOptions, torch::optim::AdamWParamState>;

}  // namespace reprise::detail
