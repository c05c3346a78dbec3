#pragma once

// cuDNN's recurrent networks draw their dropout masks from a buffer of random states. libtorch
// keeps one for each device, and the first such call after a reseeding replaces it by a new one.

#include <ATen/ATen.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "reprise/cuda/status.hpp"
#include "reprise/torch/generators.hpp"
#include "reprise/torch/operands.hpp"

namespace reprise::detail {

/// Keeps the buffer that a graph was captured with in the state that eager calls would find.
class RnnDropout {
 public:
  RnnDropout(const at::Tensor& state, double rate)
      : libtorchs_(state.getIntrusivePtr()),
        own_(state.variable_data()),
        generator_(default_generator(state.device())),
        rate_(rate) {}

  /// Call where the body's first recurrent network would run, as this may draw a seed. The host
  /// waits only after a reseeding.
  void follow() {
    const c10::InferenceMode any_tensor;  // The buffer may have been made in this mode.
    const std::scoped_lock swap_lock{process().random};
    const Philox now{generator_.current_seed(), offset_of(generator_)};
    // Autograd may keep a buffer alive that libtorch has replaced.
    const bool reseeded = now.seed != seen_.seed || now.offset < seen_.offset;
    seen_ = now;
    at::Tensor state{reseeded || libtorchs_.use_count() != 1 ? ask_libtorch() : lock()};
    if (!state.is_alias_of(own_)) {
      own_.copy_(state);
      state.unsafeGetTensorImpl()->set_storage_keep_dtype(own_.storage());
    }
    if (!generator_.get<at::CUDAGeneratorImpl>()->reset_rnn_state()) return;
    const at::Tensor seed = at::empty({}, own_.options().dtype(at::kLong)).random_(generator_);
    own_.copy_(
        at::_cudnn_init_dropout_state(rate_, true, seed.item<std::int64_t>(), own_.options()));
  }

 private:
  [[nodiscard]] at::Tensor lock() {
    auto state = libtorchs_.lock();
    return state ? at::Tensor{std::move(state)} : ask_libtorch();
  }

  /// Notes the last argument of cuDNN's operator, which is the buffer.
  struct Observer final : Interceptor {
    void on_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     std::vector<c10::IValue>& stack) override {
      if (op.operator_name().name == "aten::_cudnn_rnn" && stack.back().isTensor()) {
        state = stack.back().toTensor();
      }
      op.redispatchBoxed(keys, &stack);
    }

    at::Tensor state;
  };

  /// Only an operator's arguments show the buffer. A network without dropout leaves it as it is.
  [[gnu::cold]] at::Tensor ask_libtorch() {
    const auto observer = std::make_shared<Observer>();
    const c10::DebugInfoGuard slot{interceptor_slot(), observer};
    const c10::impl::IncludeDispatchKeyGuard intercepted{recording_key};
    const Muted weights_not_flat;
    const auto zeros = [&](c10::IntArrayRef sizes) {
      return at::zeros(sizes, own_.options().dtype(at::kFloat));
    };
    (void)at::rnn_tanh(zeros({1, 1, 8}), zeros({1, 1, 8}), {zeros({8, 8}), zeros({8, 8})},
                       /*has_biases=*/false, /*num_layers=*/1, /*dropout=*/0, /*train=*/false,
                       /*bidirectional=*/false, /*batch_first=*/false);
    at::Tensor state = std::move(observer->state);
    if (!state.defined() || state.sizes() != own_.sizes()) {
      raise(Errc::stale_tensor,
            "cuDNN's dropout state is no longer in use; switch cuDNN on again, or capture again");
    }
    libtorchs_ = WeakTensor{state.getIntrusivePtr()};
    return state;
  }

  WeakTensor libtorchs_;
  at::Tensor own_;
  at::Generator generator_;
  Philox seen_{0, 0};
  double rate_;
};

}  // namespace reprise::detail
