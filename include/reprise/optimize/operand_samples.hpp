#pragma once

// Random values are not enough for the operands of some calls. These functions rework them.

#include <ATen/ATen.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

#include "reprise/program/library_form.hpp"

namespace reprise::detail {

/// Gives the memory on which a tensor of a call is rehearsed.
using TensorFor = c10::function_ref<at::Tensor(const Strided&)>;

/// Whether the loops have sums that `make_terms_cancel` knows. Their results have few bits, which
/// would nearly always hide the order of the sum.
inline bool can_cancel(const std::vector<Loop>& loops) {
  const auto suits = [](const Term& term) {
    return term.is_dot() || term.fold == Fold::group_moments;
  };
  return std::ranges::any_of(
      loops, [&](const Loop& loop) { return std::ranges::any_of(loop.terms, suits); });
}

/// Mirrors the operands along their sum, one of them with the opposite sign. They are scaled so
/// that the error of rounding is about as large as a bias.
[[gnu::cold]] inline void make_terms_cancel(const Call& call, TensorFor tensor_for) {
  constexpr double scale = 64;
  const auto operand = [&](std::size_t side) {
    Strided like = call.arguments[factors_of(call).at(side)].tensors[0];
    for (std::size_t d = 0; d < like.sizes.size(); ++d)
      like.sizes[d] = like.strides[d] == 0 ? 1 : like.sizes[d];
    return tensor_for(like);
  };
  // The middle of an odd number of terms stays, and is so small that adding it rounds.
  const auto mirror = [](const at::Tensor& x, at::IntArrayRef dims, int sign) {
    const at::Tensor both = x.add(x.flip(dims), sign);
    x.copy_(at::where(both == 0, x / scale, both * scale));
  };

  const at::Tensor first = operand(0);
  if (call.find("group") != nullptr) {
    at::DimVector pixels(first.dim() - 2);
    std::iota(pixels.begin(), pixels.end(), 2);
    return mirror(first, pixels, -1);
  }
  const at::Tensor second = operand(1);
  if (!is_convolution(call)) {
    mirror(first, -1, 1);
    mirror(second, second.dim() == 1 ? -1 : -2, -1);
  } else if (second.size(1) > 16 || second.size(2) * second.size(3) == 1) {
    mirror(first, 1, 1);
    mirror(second, 1, -1);
  } else {
    // So few channels would cancel within one instruction, so the taps cancel over an even image.
    // Short sums round only if their terms differ much in size.
    first.copy_(first.slice(2, 0, 1).slice(3, 0, 1) * scale);
    mirror(second.mul_(second.abs().clamp_max(1).pow(4)), {2, 3}, -1);
  }
}

/// Fills a vector with indices below `limit`, which differ for each `round`. If they
/// `are_distinct`, none but 0 comes twice, so that a scattered sum has the same bits in any order.
[[gnu::cold]] inline void fill_with_indices(const at::Tensor& vector, std::int64_t limit, int round,
                                            bool are_distinct) {
  constexpr std::int64_t prime = 2'654'435'761;
  const std::int64_t count = vector.numel();
  const at::Tensor positions = at::arange(count, vector.options().dtype(at::kLong)) + (round + 1);
  if (!are_distinct)
    return void(vector.copy_(((positions * prime).bitwise_right_shift(9)) % limit));
  // A prime above `count` shuffles the positions, and a few of them then get an index.
  const at::Tensor shuffled = positions * prime % std::max(count, limit);
  vector.copy_(shuffled * (shuffled < limit));
}

/// Puts zeros around the operands of a convolution with `padded_channels`. cuDNN pads such operands
/// too, and its zeros may carry a NaN to further results. An image `with_nan` shows that.
[[gnu::cold]] inline void pad_operands(const Call& call, TensorFor tensor_for, bool with_nan) {
  for (const std::size_t side : {0, 1}) {
    const at::Tensor operand = tensor_for(call.arguments[side].tensors[0]);
    const at::Tensor values = operand.clone();
    tensor_for(padded_operands(call).at(side)).zero_();
    operand.copy_(values);
    if (side == 1 || !with_nan) continue;
    const std::int64_t middle = operand.size(3) / 2;
    operand[0][0][operand.size(2) / 2]
        .slice(0, middle, middle + 2)
        .fill_(std::numeric_limits<double>::quiet_NaN());
  }
}

}  // namespace reprise::detail
