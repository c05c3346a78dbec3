#pragma once

// The operators behind `scaled_dot_product_attention`, where they use no dropout, window or
// packing.

#include <ATen/ATen.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/codegen/folds.hpp"
#include "reprise/program/reduction.hpp"
#include "reprise/torch/operators.hpp"

namespace reprise::detail {

/// What a call says besides its queries, keys and values.
struct Attention {
  explicit Attention(const Call& call)
      : heads_first(call.name.find("cudnn") != std::string_view::npos) {
    scale = 1 / std::sqrt(static_cast<double>(call.arguments[0].tensors.at(0).sizes.back()));
    for (std::size_t i = 3; i < call.arguments.size(); ++i) {
      const CallArgument& argument = call.arguments[i];
      if (argument.is_none()) continue;
      if (argument.name.ends_with("bias")) {
        bias = i;
      } else if (argument.name == "scale") {
        scale = argument.host.toDouble();
      } else if (argument.name == "is_causal" || argument.name == "custom_mask_type") {
        causal = argument.number().toDouble() != 0;
      } else if (!argument.name.starts_with("max_") && argument.name != "compute_log_sumexp") {
        const bool off = argument.is_number() && argument.number().toDouble() ==
                                                     (argument.name.starts_with("window") ? -1 : 0);
        plain = plain && off;
      }
    }
  }

  /// With the dimensions of batch, heads, positions and features.
  [[nodiscard]] Strided by_head(Strided tensor) const {
    if (heads_first) return tensor;
    std::swap(tensor.sizes[1], tensor.sizes[2]);
    std::swap(tensor.strides[1], tensor.strides[2]);
    return tensor;
  }

  /// The result for `arguments` of any dtype. A row that sees no key gives zeros.
  [[nodiscard]] at::Tensor computed(const std::vector<c10::IValue>& arguments) const {
    const auto turned = [&](const at::Tensor& x) { return heads_first ? x : x.transpose(1, 2); };
    const at::Tensor queries = turned(arguments[0].toTensor());
    // Heads that share their keys and values count as more rows.
    const auto times = [](const at::Tensor& x, const at::Tensor& shared) {
      const at::Tensor stacked = x.reshape({x.size(0), shared.size(1), -1, x.size(3)});
      return stacked.matmul(shared).reshape({x.size(0), x.size(1), x.size(2), -1});
    };
    at::Tensor scores = times(queries, turned(arguments[1].toTensor()).mT()) * scale;
    if (bias != 0) scores = scores + arguments[bias].toTensor();
    if (causal)
      scores = scores + at::full_like(scores, -std::numeric_limits<double>::infinity()).triu(1);
    return turned(times(at::_safe_softmax(scores, -1), turned(arguments[2].toTensor())));
  }

  bool heads_first;
  double scale;
  /// Its position among the arguments, or 0.
  std::size_t bias = 0;
  bool causal = false;
  bool plain = true;
};

/// The loop is over the batch, the heads of the keys, the heads of the queries that share one of
/// those, the queries, and the features of the values.
inline Statements attention_statements(const Call& call) {
  const Attention how{call};
  // The kernel looks for the highest score before it scales them.
  if (!how.plain || !(how.scale > 0) || call.arguments[0].tensors[0].sizes.size() != 4) return {};
  const std::int64_t key_heads = how.by_head(call.arguments[1].tensors.at(0)).sizes[1];
  const auto grouped = [&](Strided of) {
    const std::size_t missing = 4 - of.sizes.size();
    of.sizes.insert(of.sizes.begin(), missing, 1);
    of.strides.insert(of.strides.begin(), missing, 0);
    const std::int64_t sharing = ceil_div(of.sizes[1], key_heads);
    of.sizes.insert(of.sizes.begin() + 1, of.sizes[1] / sharing);
    of.sizes[2] = sharing;
    of.strides.insert(of.strides.begin() + 1, of.strides[1] * sharing);
    return of;
  };
  const auto tensor = [&](const CallArgument& argument) {
    return grouped(how.by_head(argument.tensors.at(0)));
  };
  const Strided query = tensor(call.arguments[0]);
  const Strided key = tensor(call.arguments[1]);
  const Strided value = tensor(call.arguments[2]);
  const Along extents{key.sizes[4], key.sizes[3], 1};
  // The kernels align a causal mask differently otherwise.
  if ((how.causal && query.sizes[3] != key.sizes[3]) || query.sizes[1] != key_heads ||
      value.sizes[1] != key_heads || value.sizes[2] != 1) {
    return {};
  }

  Statement statement{tensor(call.results[0])};
  // The features and the keys are that many dimensions from the end, or with 0 not among them.
  const auto each = [&](Strided of, std::ptrdiff_t features, std::ptrdiff_t keys) {
    const auto stride = [&](std::ptrdiff_t back) {
      return back > 0 && std::exchange(of.sizes.end()[-back], 1) > 1 ? of.strides.end()[-back] : 0;
    };
    const Along along{stride(features), stride(keys), 0};
    return statement.load(of, along, extents);
  };
  const Strided* bias = how.bias != 0 ? &call.arguments[how.bias].tensors.at(0) : nullptr;
  std::vector<std::uint32_t> operands{
      each(query, 1, 0), each(key, 1, 2), each(value, 0, 2),
      statement.number(how.scale, at::kFloat),
      bias != nullptr ? each(grouped(*bias), 0, 1) : statement.number(0, at::kFloat)};
  if (how.causal) operands.push_back(statement.coordinate(0, 1, 1, {0, -1, 0}, extents[1]));
  Statements statements;
  statement.store(
      statement.fold(Fold::attention, at::kFloat, extents, operands, call.habits.causal_block),
      statements);
  for (std::size_t i = 1; i < call.results.size(); ++i) {
    if (call.results[i].is_tensor()) add_unknown(statements, call.results[i].tensors[0]);
  }
  return statements;
}

inline std::span<const FoldRule> attention_rules() {
  static constexpr FoldRule rules[] = {
      // NOLINT(*-avoid-c-arrays)
      {"_efficient_attention_forward", attention_statements},
      {"_flash_attention_forward", attention_statements},
      {"_cudnn_attention_forward", attention_statements},
      {"_scaled_dot_product_cudnn_attention", attention_statements},
  };
  return rules;
}

}  // namespace reprise::detail
