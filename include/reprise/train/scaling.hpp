#pragma once

// Mixed precision and clipping. Both end in two device scalars that the fused kernels take, so
// neither makes a pass of its own over the gradients beyond their norm.

#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_amp_update_scale.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <vector>

#include "reprise/core/result.hpp"

namespace reprise {

/// Dynamic loss scaling under float16 autocast. A step whose gradients overflow is skipped.
struct LossScaling {
  double initial = 65536;
  /// Multiplies the scale after `growth_interval` updates in a row with no overflow.
  double growth = 2;
  /// Multiplies the scale after an overflow.
  double backoff = 0.5;
  std::int64_t growth_interval = 2000;
};

namespace detail {

/// Without a dtype it leaves the caller's autocast as it is.
class AutocastScope {
 public:
  [[nodiscard]] AutocastScope(c10::DeviceType device, std::optional<at::ScalarType> dtype)
      : device_(device),
        dtype_(at::autocast::get_autocast_dtype(device)),
        enabled_(at::autocast::is_autocast_enabled(device)),
        cache_(at::autocast::is_autocast_cache_enabled()) {
    // Cached casts would outlive the update of their weights.
    set(dtype.value_or(dtype_), dtype.has_value() || enabled_, false);
  }
  AutocastScope(AutocastScope&&) = delete;
  AutocastScope& operator=(AutocastScope&&) = delete;
  ~AutocastScope() { set(dtype_, enabled_, cache_); }

 private:
  void set(at::ScalarType dtype, bool enabled, bool cache) const {
    at::autocast::set_autocast_dtype(device_, dtype);
    at::autocast::set_autocast_enabled(device_, enabled);
    at::autocast::set_autocast_cache_enabled(cache);
  }

  c10::DeviceType device_;
  at::ScalarType dtype_;
  bool enabled_, cache_;
};

/// Writes the 2-norm of all `tensors` together to the float32 scalar `out`.
inline void joint_norm(const std::vector<at::Tensor>& tensors, at::Tensor out) {
  std::map<at::ScalarType, std::vector<at::Tensor>> by_dtype;
  for (const at::Tensor& tensor : tensors) by_dtype[tensor.scalar_type()].push_back(tensor);
  const bool single = tensors.size() == 1 && by_dtype.contains(at::kFloat);
  std::vector<at::Tensor> norms;
  for (const auto& [dtype, alike] : by_dtype) {
    if (single) break;
    const auto wide = c10::isReducedFloatingType(dtype) ? std::optional{at::kFloat} : std::nullopt;
    for (const at::Tensor& norm : at::_foreach_norm(alike, 2, wide)) norms.push_back(norm);
  }
  const at::Tensor all = single ? tensors.front() : at::stack(norms);
  all.scalar_type() == at::kFloat ? at::linalg_vector_norm_out(out, all)
                                  : out.copy_(at::linalg_vector_norm(all));
}

class GradientScaler {
 public:
  /// What gradients are divided by, and 1 where they overflowed. Both may be missing.
  struct Verdict {
    std::optional<at::Tensor> divisor, overflow;
  };

  GradientScaler(std::optional<double> clip_norm, std::optional<LossScaling> scaling)
      : clip_norm_(clip_norm), scaling_(scaling) {}

  void validate() const {
    if (clip_norm_ && !(*clip_norm_ > 0)) {
      raise(Errc::invalid_argument, "clip_norm is ", *clip_norm_,
            " but must be positive; leave it unset for no clipping");
    }
    if (scaling_ &&
        !(scaling_->initial > 0 && std::isfinite(scaling_->initial) && scaling_->growth >= 1 &&
          scaling_->backoff > 0 && scaling_->backoff <= 1 && scaling_->growth_interval >= 1)) {
      raise(Errc::invalid_argument,
            "loss_scaling is out of range; it needs a finite initial > 0, growth >= 1, "
            "0 < backoff <= 1 and growth_interval >= 1");
    }
  }

  void place_on(c10::Device device) {
    const auto place = [&](at::Tensor& tensor, double first, at::ScalarType dtype) {
      tensor = tensor.defined() ? tensor.to(device)
                                : at::full({}, first, at::device(device).dtype(dtype));
    };
    place(norm_, 0, at::kFloat);
    if (!scaling_) return;
    place(scale_, scaling_->initial, at::kFloat);
    place(good_steps_, 0, at::kInt);
  }

  /// Of the latest update's gradients, unscaled and before clipping.
  [[nodiscard]] const at::Tensor& norm() const { return norm_; }
  /// Undefined without loss scaling.
  [[nodiscard]] const at::Tensor& scale() const { return scale_; }
  [[nodiscard]] const at::Tensor& good_steps() const { return good_steps_; }

  /// The gradient that backward starts from.
  [[nodiscard]] at::Tensor seed(const at::Tensor& loss, double weight) const {
    if (!scaling_) return at::full(loss.sizes(), weight, loss.options());
    return scale_.mul(weight).to(loss.scalar_type()).reshape(loss.sizes());
  }

  /// Where it gives a divisor it has set `norm()`, and moved the loss scale on.
  Verdict judge(const std::vector<at::Tensor>& grads) {
    if (!clip_norm_ && !scaling_) return {};
    constexpr double epsilon = 1e-6;  // As in torch::nn::utils::clip_grad_norm_.
    joint_norm(grads, norm_);
    if (!scaling_) return {norm_.add(epsilon).div_(*clip_norm_).clamp_min_(1), std::nullopt};
    Verdict verdict{
        clip_norm_ ? norm_.add(scale_, epsilon).div_(*clip_norm_).maximum(scale_) : scale_.clone(),
        norm_.lt(std::numeric_limits<double>::infinity()).logical_not_().to(at::kFloat)};
    norm_.div_(scale_);
    at::_amp_update_scale_(scale_, good_steps_, *verdict.overflow, scaling_->growth,
                           scaling_->backoff, scaling_->growth_interval);
    return verdict;
  }

 private:
  std::optional<double> clip_norm_;
  std::optional<LossScaling> scaling_;
  at::Tensor norm_, scale_, good_steps_;
};

}  // namespace detail
}  // namespace reprise
