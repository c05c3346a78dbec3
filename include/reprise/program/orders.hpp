#pragma once

// The orders in which libtorch's kernels are likely to add. A generated kernel that adds in the
// same order has the same bits, so exact numerics can use it. Only a check on the card shows
// whether it does. The numbers are those of `Term::order`.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include "reprise/codegen/card.hpp"
#include "reprise/program/library_form.hpp"
#include "reprise/program/statements.hpp"

namespace reprise::detail {

using Orders = std::vector<std::uint16_t>;

/// The threads that libtorch gives each row, where a sum or a mean runs over the last dimension of
/// a dense tensor of floats. There are none if it shares out a row in another way.
inline Orders row_orders(const Call& call) {
  constexpr std::int64_t block = 512;
  constexpr std::int64_t shortest = 64;
  const Strided& in = call.arguments[0].tensors[0];
  const CallArgument* dtype = call.find("dtype");
  if (in.dtype != at::kFloat || in.sizes.empty() || (dtype != nullptr && !dtype->is_none()))
    return {};
  const Reduction::Axes axes = axes_of(call, in);
  const std::int64_t length = in.sizes.back();
  const std::int64_t elements = c10::multiply_integers(in.sizes);
  if (!axes.back() || std::ranges::count(axes, true) > 1 || length < shortest || length % 4 != 0 ||
      in.strides.back() != 1 || in.address % 16 != 0 ||
      std::cmp_not_equal(in.range().size(), 4 * elements))
    return {};
  const auto power = [](std::int64_t n) {
    return static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(n)));
  };
  const std::int64_t height = std::min<std::int64_t>(16, power(elements / length));
  const std::int64_t width = std::min(block / height, power(length >= 128 ? length / 4 : length));
  // With longer rows, further warps join in.
  if (height > 1 && ceil_div(length, width) >= std::min<std::int64_t>(16 * height, 256)) return {};
  if (ceil_div(length, width) >= 256) return {};
  return {static_cast<std::uint16_t>(width)};
}

/// The threads that libtorch gives each row of a layer norm or an RMS norm, if it loads in runs.
inline Orders norm_orders(const Call& call) {
  const Strided& in = call.arguments[0].tensors[0];
  const at::DimVector shape = call.find("normalized_shape")->host.toDimVector();
  const bool suits = in.dtype != at::kDouble && shape.size() == 1 && shape[0] % 4 == 0;
  return suits ? Orders{128} : Orders{};
}

/// The threads that libtorch gives each group of a group norm.
inline Orders group_norm_orders(const Call& call) {
  const std::int64_t pixels = call.find("HxW")->host.toInt();
  const std::int64_t channels = call.find("C")->host.toInt() / call.find("group")->host.toInt();
  if (pixels == 1 || call.arguments[0].tensors[0].dtype == at::kDouble) return {};
  return channels * pixels < 512 ? Orders{32} : Orders{512};
}

/// libtorch gives each row of a softmax a warp or a part of one, if the row is short and dense.
inline Orders softmax_orders(const Call& call) {
  constexpr std::int64_t longest = 2048;
  const Strided& in = call.arguments[0].tensors[0];
  if (in.dtype == at::kDouble || in.sizes.empty() || !axes_of(call, in).back() ||
      in.sizes.back() < 2 || in.sizes.back() > longest)
    return {};
  // In 16 bits another order changes few results, so it takes many of them for a check to tell.
  const at::ScalarType result = call.find("half_to_float")->host.toBool() ? at::kFloat : in.dtype;
  const std::int64_t fewest = result == at::kHalf ? 1 << 16 : result == at::kBFloat16 ? 1 << 19 : 0;
  if (c10::multiply_integers(in.sizes) < fewest) return {};
  return {std::bit_ceil(static_cast<std::uint16_t>(std::min<std::int64_t>(32, in.sizes.back())))};
}

/// A depthwise convolution takes one tap after another. The others use tensor cores.
inline Orders convolution_orders(const Call& call, bool has_pipeline) {
  const Strided& in = call.arguments[0].tensors[0];
  const at::DimVector& sizes = call.arguments[1].tensors.at(0).sizes;
  if (sizes[1] == 1 && sizes[0] == in.sizes[1]) {
    // libtorch's own kernel starts from the bias, which no fold does.
    return in.dtype != at::kDouble && tensor_named(call, "bias") == nullptr ? Orders{1} : Orders{};
  }
  if (!has_pipeline) return {};
  const bool has_taps = c10::multiply_integers(sizes) > sizes[0] * sizes[1];
  return has_taps && sizes[1] > 32 ? Orders{64, 32} : Orders{64};
}

/// The threads that add the losses of a batch. With weights, libtorch merges each product with the
/// sum.
inline Orders loss_orders(const Call& call) {
  if (tensor_named(call, "weight") != nullptr || !Target::suits(call)) return {};
  const std::int64_t sixteenth =
      std::max<std::int64_t>(1, call.arguments[0].tensors[0].sizes[0] / 16);
  return {static_cast<std::uint16_t>(1 << std::clamp(std::lround(std::log2(sixteenth)), 5L, 10L))};
}

/// `index_put` takes one value after another, unless its slices are single elements. For wide
/// slices it rounds each step to the dtype, which no fold does in 16 bits.
inline Orders list_orders(const Call& call) {
  const std::int64_t slice = slice_of(call);
  const bool is_narrow = c10::isReducedFloatingType(call.arguments[0].tensors[0].dtype);
  return slice == 1 || (slice > 32 && is_narrow) ? Orders{} : Orders{1};
}

/// The orders worth trying for a call with folds, the likeliest first. Only its arguments count.
inline Orders orders_of(const Call& call, const Card& card) {
  const FoldRule* rule = fold_rule(call);
  if (rule == nullptr || !call.arguments[0].is_tensor() ||
      call.arguments[0].tensors[0].range().empty())
    return {};
  const bool has_pipeline =
      card.has_pipelines() && c10::isReducedFloatingType(call.arguments[0].tensors[0].dtype);
  if (rule->statements == product_statements && has_pipeline) return {64};
  if (rule->statements == convolution_statements) return convolution_orders(call, has_pipeline);
  if (rule->statements == softmax_statements) return softmax_orders(call);
  if (rule->name == "native_group_norm") return group_norm_orders(call);
  if (rule->name == "sum" || rule->name == "mean") return row_orders(call);
  if (rule->name == "native_layer_norm" || rule->name == "_fused_rms_norm")
    return norm_orders(call);
  if (rule->statements == pooling_statements) return {1};
  if (rule->statements == total_loss_statements) return loss_orders(call);
  if (rule->name == "_index_put_impl") return list_orders(call);
  return {};
}

}  // namespace reprise::detail
