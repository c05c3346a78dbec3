#pragma once

// The part of the optimizers that no update rule changes, and all that `train_step` knows of them.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/FunctionRef.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/core/result.hpp"
#include "reprise/cuda/backend.hpp"
#include "reprise/torch/interceptor.hpp"
#include "reprise/train/rules.hpp"

namespace reprise::detail {

/// What is made in this scope is outside memory to a recorder, as if it had been there all along.
class OutsideTheBody {
 public:
  [[nodiscard]] OutsideTheBody() = default;

 private:
  c10::InferenceMode ordinary_tensors_{false};
  c10::NoGradGuard no_grad_;
  c10::impl::ForceDispatchKeyGuard unrecorded_{
      c10::impl::tls_local_dispatch_key_set().included_.remove(recording_key),
      c10::impl::tls_local_dispatch_key_set().excluded_};
};

/// One parameter's gradient; undefined where it has none.
struct Gradient {
  at::Tensor value{};
  /// If defined, a float32 device scalar: 1 leaves the parameter and its state alone, 0 updates.
  at::Tensor skip{};
};

/// Whether a kernel can walk two dense tensors of one shape with a single index.
inline bool same_order(const at::Tensor& a, const at::Tensor& b) {
  for (std::int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

/// Runs `apply` on `update`, through working copies of whatever the fused kernels cannot take.
inline void apply_conformed(Update update, c10::function_ref<void(const Update&)> apply) {
  std::vector<std::pair<at::Tensor, at::Tensor>> write_back;
  for (std::size_t i = 0; i < update.params.size(); ++i) {
    at::Tensor like = update.params[i];
    // libtorch's fused updates leave the version alone, and `freeze` relies on it.
    if (!like.is_inference()) like.unsafeGetTensorImpl()->bump_version();
    // On the CPU, libtorch's fused SGD leaves most elements of a 16-bit parameter unchanged.
    const bool widen = like.is_cpu() && c10::isReducedFloatingType(like.scalar_type());
    if (widen || !like.is_non_overlapping_and_dense()) {
      like = at::empty_like(like, widen ? at::kFloat : like.scalar_type());
    }
    const auto conform = [&](at::Tensor& tensor, bool written) {
      if (tensor.scalar_type() != like.scalar_type() || !same_order(tensor, like)) {
        at::Tensor copy = at::empty_like(like).copy_(tensor);
        if (written) write_back.emplace_back(tensor, copy);
        tensor = std::move(copy);
      } else if (tensor.strides() != like.strides()) {
        tensor = tensor.as_strided(like.sizes(), like.strides());
      }
      if (tensor.is_complex()) tensor = at::view_as_real(tensor.resolve_conj());
    };
    conform(update.grads[i], false);
    for (std::vector<at::Tensor>& moments : update.moments) {
      if (!moments.empty()) conform(moments[i], true);
    }
    conform(update.params[i], true);
  }
  apply(update);
  for (const auto& [tensor, copy] : write_back) tensor.copy_(copy);
}

/// Appends which parameters an optimizer has, and if it is to tell `flags` which are frozen.
inline void describe_parameters(const torch::optim::Optimizer& optimizer,
                                std::vector<std::int64_t>& key, bool flags = true) {
  for (const auto& group : optimizer.param_groups()) {
    key.push_back(static_cast<std::int64_t>(group.params().size()));
    for (const at::Tensor& param : group.params()) {
      key.push_back(reinterpret_cast<std::intptr_t>(param.unsafeGetTensorImpl()) +
                    (flags && param.requires_grad() ? 1 : 0));
    }
  }
}

class FusedOptimizer {
 public:
  /// Makes the state of every trainable parameter, and sends changed options to the device on the
  /// current stream. Only a graph captured by hand needs this: call it before the capture and
  /// before each replay.
  virtual Result<void> prepare() {
    return attempt(Errc::invalid_state, "could not prepare the optimizer", [&] { make_state(); });
  }

  virtual ~FusedOptimizer() = default;

 protected:
  FusedOptimizer() = default;
  // `self_` stays with its object, so a graph notices that its optimizer was moved from.
  FusedOptimizer(FusedOptimizer&& other) { *this = std::move(other); }  // NOLINT
  FusedOptimizer& operator=(FusedOptimizer&& other) noexcept {
    copies_ = std::exchange(other.copies_, {});
    lacks_kernel_ = other.lacks_kernel_;
    return *this;
  }

  /// The device's copy of a group's `Numbers`, for parameters like `param`.
  const at::Tensor& device_numbers(std::size_t group, const at::Tensor& param) {
    const c10::Device device = param.device();
    const Numbers wanted = numbers_of(group);
    auto copy = std::find_if(copies_.begin(), copies_.end(), [&](const DeviceNumbers& known) {
      return known.group == group && known.tensor.device() == device;
    });
    const bool exists = copy != copies_.end();
    if (exists && copy->sent == wanted) {
      copy->changed_in_run = false;
      return copy->tensor;
    }
    if (exists && recording() && is_capturing(device)) {
      if (!std::exchange(copy->changed_in_run, false))
        return copy->tensor;  // Sent before each launch.
      raise(Errc::host_value_changes,
            "the optimizer's options change in each run of the body, which a replay would not do; "
            "step the scheduler outside the body");
    }
    refuse_during_capture(device, "learning rate");
    const bool in_run = exists && rehearsing();
    if (exists) settle_skipped(&copy->tensor);  // An earlier update still needs the old numbers.
    const OutsideTheBody outside;
    if (!exists) {
      lacks_kernel_ = !load_update_kernel(formula_of(group), param);
      const at::Tensor zeros = at::zeros({std::ssize(wanted)}, param.options().dtype(at::kDouble));
      copy = copies_.insert(copy, {group, zeros, zeros.unbind()});
    }
    copy->send(wanted, in_run);
    return copy->tensor;
  }

  static void refuse_during_capture(c10::Device device, const char* what) {
    if (!is_capturing(device)) return;
    raise(Errc::invalid_state, "the optimizer's ", what,
          " is not on the device yet, and a graph would set it anew on every replay; call the "
          "optimizer's prepare() before the capture begins");
  }

  /// Has the graph being recorded follow the numeric options, and notice any other change.
  void watch_options() {
    if (!recording()) return;
    std::vector<std::int64_t> now;
    watch([weak = std::weak_ptr{self_}, captured = assumptions(now),
           now]() mutable -> std::optional<Error> {
      const auto self = weak.lock();
      if (!self || (*self)->assumptions(now) != captured) {
        return make_error(Errc::stale_tensor,
                          "the optimizer is gone, or its parameters or an option that selects its "
                          "formula have changed since the capture; capture again");
      }
      for (DeviceNumbers& copy : (*self)->copies_) {
        if (copy.group < (*self)->stock().param_groups().size())
          copy.send((*self)->numbers_of(copy.group));
      }
      return std::nullopt;
    });
  }

  /// There is no NVRTC, so graphs use libtorch's kernels, and follow only the learning rate.
  bool lacks_kernel_ = false;

 private:
  friend class Trainer;

  struct DeviceNumbers {
    std::size_t group;
    at::Tensor tensor;
    std::vector<at::Tensor> elements;
    Numbers sent{};
    /// The latest warm-up run found other numbers than the one before it.
    bool changed_in_run = false;

    void send(const Numbers& numbers, bool in_run = false) {
      changed_in_run = in_run;
      for (std::size_t i = 0; i < numbers.size(); ++i) {
        if (numbers.at(i) != sent.at(i)) elements[i].fill_(numbers.at(i));
      }
      sent = numbers;
    }
  };

  /// Otherwise the first update would wait for the compiler.
  void load_kernels() const {
    for (std::size_t group = 0; group < stock().param_groups().size(); ++group) {
      const std::vector<at::Tensor>& params = stock().param_groups()[group].params();
      if (!params.empty() && params[0].is_cuda())
        (void)load_update_kernel(formula_of(group), params[0]);
    }
  }

  /// Appends what a graph of `update` freezes of the options.
  void describe_options(std::vector<std::int64_t>& key) const {
    for (std::size_t group = 0; group < stock().param_groups().size(); ++group) {
      key.push_back((2 * static_cast<std::int64_t>(moments_of(group))) +
                    (formula_of(group).variant ? 1 : 0));
      for (std::size_t i = 1; lacks_kernel_ && i < Numbers{}.size(); ++i)
        key.push_back(std::bit_cast<std::int64_t>(numbers_of(group).at(i)));
    }
  }

  /// Fills `words`. A graph watches the flags of its parameters by itself.
  const std::vector<std::int64_t>& assumptions(std::vector<std::int64_t>& words) const {
    words.clear();
    describe_parameters(stock(), words, /*flags=*/false);
    describe_options(words);
    return words;
  }

  [[nodiscard]] virtual const torch::optim::Optimizer& stock() const = 0;
  [[nodiscard]] virtual Formula formula_of(std::size_t group) const = 0;
  [[nodiscard]] virtual Numbers numbers_of(std::size_t group) const = 0;
  /// How many of them a graph keeps for each parameter.
  [[nodiscard]] virtual std::size_t moments_of(std::size_t group) const = 0;
  virtual void make_state() = 0;
  /// One step with the given gradients. With a `divisor` it may overwrite them. Without one it can
  /// add tensors to `norms` whose joint 2-norm is theirs.
  virtual void update(c10::function_ref<Gradient(const at::Tensor&)> gradient_of,
                      const std::optional<at::Tensor>& divisor, std::vector<at::Tensor>* norms) = 0;

  std::vector<DeviceNumbers> copies_;
  std::shared_ptr<FusedOptimizer*> self_ = std::make_shared<FusedOptimizer*>(this);
};

}  // namespace reprise::detail
