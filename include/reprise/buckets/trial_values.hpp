#pragma once

// Padding can be neutral for one call by luck: zeros do not change the maximum of positive numbers.
// So the check of the padding also tries the call with values of both signs and of other sizes.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "reprise/script/signature.hpp"
#include "reprise/state/variation.hpp"
#include "reprise/torch/operators.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

enum class TrialValues : std::uint8_t {
  /// Large, and beyond the pad value. For a pad value of zero they are negative.
  beyond_pad,
  /// Small, and of the other sign.
  small,
};

/// A pad value of this size or more is meant as an infinity, which no real value passes.
inline constexpr double infinite_pad = 1e4;

/// Whether `tensor` has only the values of a mask: 0 and 1, or 0 and a large negative number.
[[gnu::cold]] inline bool looks_like_mask(const at::Tensor& tensor) {
  return (tensor.eq(0) | tensor.eq(1) | tensor.to(at::kFloat).le(-0.99 * infinite_pad))
      .all()
      .item<bool>();
}

/// Whether an operator of the run orders the elements of `input`. Other integers are likely to be
/// indices or lengths, of which most values are not valid.
[[gnu::cold]] inline bool is_ordered(const Record& record, std::size_t input) {
  const auto is_it = [&](std::uint32_t index) {
    return record.buffers[index].origin == Origin::input &&
           ~record.buffers[index].identity == input;
  };
  return std::ranges::any_of(record.steps, [&](const Step& step) {
    return has_any_of(step.name, {"max", "min", "sort", "topk", "kthvalue", "median"}) &&
           !has_any_of(step.name, {"clamp", "imum", "unpool", "softm"}) &&
           std::ranges::any_of(step.buffers, is_it);
  });
}

[[gnu::cold]] inline at::Tensor with_values(const at::Tensor& tensor, double pad,
                                            TrialValues kind) {
  const c10::NoGradGuard no_grad;
  const double side = pad > 0 ? 1 : -1;
  const at::Tensor sizes = varied(tensor).to(at::kDouble).abs();
  const double reach = std::abs(pad) < infinite_pad ? std::abs(pad) : 0;
  if (!tensor.is_floating_point())
    return (kind == TrialValues::small ? -side * sizes : side * (sizes + reach)).to(tensor.dtype());
  // However large the call's own values are, the small ones are below 1.
  const at::Tensor values = kind == TrialValues::small
                                ? -side * sizes / (4 * sizes.max().clamp_min(4))
                                : side * ((4 * sizes) + reach);
  return values.to(tensor.dtype());
}

/// A call like another, with `TrialValues` in the inputs that are padded.
class TrialCall {
 public:
  /// `padded` is the signature that `in` gets, and `record` is of a run with it.
  [[gnu::cold]] TrialCall(Flat in, const Signature& padded, const Record& record, TrialValues kind)
      : flat(std::move(in)), tensors_(flat.leaves.size()) {
    const auto is_padded = [](const Slot& slot) { return !slot.pads.empty(); };
    const auto holds_numbers = [&](const Slot& slot) {
      return is_padded(slot) && slot.dtype != at::kBool;
    };
    // A mask needs something to mask, so the only padded input is not one.
    const bool may_have_mask = std::ranges::count_if(padded.slots, holds_numbers) > 1;
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      const Slot& slot = padded.slots[i];
      Leaf& leaf = flat.leaves[i];
      if (!holds_numbers(slot) || leaf.tensor->numel() == 0) continue;
      const bool suits =
          leaf.tensor->is_floating_point() ||
          (leaf.tensor->is_signed() && !leaf.tensor->is_complex() && is_ordered(record, i));
      if (!suits || (may_have_mask && looks_like_mask(*leaf.tensor))) continue;
      const Pad& pad = slot.pads.front();
      tensors_[i] = with_values(*leaf.tensor, pad.last ? 0 : pad.value.toDouble(), kind);
      tensors_[i].set_requires_grad(leaf.tensor->requires_grad());
      leaf.tensor = &tensors_[i];
    }
  }

  [[nodiscard]] bool differs() const { return std::ranges::any_of(tensors_, &at::Tensor::defined); }

  Flat flat;

 private:
  std::vector<at::Tensor> tensors_;
};

}  // namespace reprise::detail
