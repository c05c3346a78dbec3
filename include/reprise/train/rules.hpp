#pragma once

// What differs between the optimizers: their state, their options and libtorch's kernel.

#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/rsub.h>
#include <ATen/ops/stack.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "reprise/train/update.hpp"

#ifndef REPRISE_SEPARATE_COMPILATION
#include "reprise/train/update_kernel.hpp"
#endif

namespace reprise::detail {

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

  static Formula formula(const Options& options) { return {Formula::sgd, options.nesterov()}; }
  static Numbers numbers(const Options& options) {
    return {options.lr(), options.weight_decay(), options.momentum(), options.dampening()};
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
      launch(update.params, update.grads, update.moments[0], /*first=*/false, update.skip);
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

  static Formula formula(const Options& options) {
    return {decoupled ? Formula::adamw : Formula::adam, options.amsgrad()};
  }
  static Numbers numbers(const Options& options) {
    const auto [beta1, beta2] = options.betas();
    return {options.lr(), options.weight_decay(), beta1, beta2, options.eps()};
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
    launch(update.params, update.grads, update.moments[0], update.moments[1], update.moments[2],
           update.steps, rate, std::get<0>(options.betas()), std::get<1>(options.betas()),
           options.weight_decay(), options.eps(), options.amsgrad(), /*maximize=*/false,
           update.divisor, update.skip);
  }
};

using AdamRule =
    AdamFamilyRule<torch::optim::Adam, torch::optim::AdamOptions, torch::optim::AdamParamState>;
using AdamWRule =
    AdamFamilyRule<torch::optim::AdamW, torch::optim::AdamWOptions, torch::optim::AdamWParamState>;

}  // namespace reprise::detail
