#pragma once

// Matrix products, and the operators that slide a window over an image.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "reprise/codegen/folds.hpp"
#include "reprise/program/reduction.hpp"

namespace reprise::detail {

/// The positions of a product's two factors among its arguments.
inline std::array<std::size_t, 2> factors_of(const Call& call) {
  const std::size_t first = call.find("beta") != nullptr ? 1 : 0;
  return {first, first + 1};
}

inline Fold dot_for(at::ScalarType dtype, bool tf32) {
  return tf32 && dtype == at::kFloat ? Fold::tf32_dot : Fold::dot;
}

/// A dot with so few `terms` that a formula serves better than a fold, since a formula can join any
/// reader. The elements of each factor are `steps` apart.
inline std::uint32_t spelled_out(Statement& statement, std::array<Strided, 2> factors,
                                 std::array<std::int64_t, 2> steps, std::int64_t terms) {
  Statement::Named operands;
  std::string formula;
  for (std::int64_t k = 0; k < terms; ++k) {
    for (const std::size_t side : {0, 1}) {
      Strided& factor = factors.at(side);
      operands.emplace_back(intern(c10::str(side == 0 ? "x" : "y", k)), statement.load(factor));
      factor.address += steps.at(side) * c10::elementSize(factor.dtype);
    }
    formula = k == 0 ? "x0 * y0" : c10::str("mad(x", k, ", y", k, ", ", formula, ")");
  }
  return statement.apply(formula, compute_dtype(factors[0].dtype), operands);
}

/// For `mm`, `bmm`, `mv`, and the forms that add to the result.
inline Statements product_statements(const Call& call) {
  // Some of libtorch's kernels then leave the product out, and with it any NaN. Others do not.
  if (const CallArgument* alpha = call.find("alpha");
      alpha != nullptr && alpha->number().toDouble() == 0)
    return {};
  const auto [left_at, right_at] = factors_of(call);
  Strided left = call.arguments[left_at].tensors.at(0);
  Strided right = call.arguments[right_at].tensors.at(0);
  const Strided& out = call.results[0].tensors.at(0);
  const at::ScalarType compute = compute_dtype(left.dtype);
  const Along extents{left.sizes.back(), 1, 1};
  const std::size_t inner = std::max<std::size_t>(right.sizes.size(), 2) - 2;
  const Along left_along{left.strides.back(), 0, 0};
  const Along right_along{right.strides[inner], 0, 0};
  left.sizes.back() = right.sizes[inner] = 1;
  if (right.sizes.size() == 1) left.sizes.pop_back();

  Statement statement{out};
  std::uint32_t value = 0;
  if (extents[0] <= (call.habits.order != 0 ? 1 : out.sizes.size() > 2 ? 8 : 4)) {
    value = spelled_out(statement, {left, right}, {left_along[0], right_along[0]}, extents[0]);
  } else {
    const std::uint32_t a = statement.load(left, left_along, extents);
    const std::uint32_t b = statement.load(right, right_along, extents);
    value = statement.fold(dot_for(left.dtype, call.tf32), compute, extents, {a, b});
  }
  if (const CallArgument* beta = call.find("beta")) {
    Statement::Named operands{{"product", value},
                              {"alpha", statement.operand(*call.find("alpha"), compute)}};
    const bool adds = beta->number().toDouble() != 0;  // Otherwise not even a NaN is taken over.
    if (adds) {
      operands.emplace_back("self", statement.load(call.arguments[0].tensors.at(0)));
      operands.emplace_back("beta", statement.operand(*beta, compute));
    }
    value = statement.apply(adds ? "mad(alpha, product, beta * self)" : "alpha * product", compute,
                            operands);
  }
  Statements statements;
  statement.store(value, statements);
  return statements;
}

/// How a window moves over the last two dimensions of an image. Each pair has the rows first.
struct Window {
  using Pair = std::array<std::int64_t, 2>;

  Window(const Call& call, Pair sizes)
      : size(sizes),
        stride(pair_of(call, "stride", sizes)),
        padding(pair_of(call, "padding", {0, 0})),
        dilation(pair_of(call, "dilation", {1, 1})) {}

  static Pair pair_of(const Call& call, std::string_view name, Pair otherwise) {
    const CallArgument* argument = call.find(name);
    const at::DimVector given =
        argument != nullptr ? argument->host.toDimVector() : at::DimVector{};
    return given.empty() ? otherwise : Pair{given.front(), given.back()};
  }

  /// The fold runs over `channels` and then the window.
  [[nodiscard]] Along extents(std::int64_t channels = 1) const {
    return {channels, size[1], size[0]};
  }

  /// Those that keep the window inside `image` and a `margin` round it, as far as that is needed.
  std::vector<std::uint32_t> coordinates(Statement& statement, const Strided& image,
                                         const Strided& out, Pair margin = {}) const {
    std::vector<std::uint32_t> terms;
    for (std::size_t axis = 0; axis < 2; ++axis) {
      const std::int64_t limit = image.sizes.end()[axis - 2] + (2 * margin[axis]);
      const std::int64_t first = margin[axis] - padding[axis];
      const std::int64_t last = first + ((out.sizes.end()[axis - 2] - 1) * stride[axis]) +
                                ((size[axis] - 1) * dilation[axis]);
      if (first >= 0 && last < limit) continue;
      Along along{};
      along.at(2 - axis) = dilation[axis];
      terms.push_back(statement.coordinate(first, 1 - axis, stride[axis], along, limit));
    }
    return terms;
  }

  /// The elements of `image` under the window, over `channels` that are `step` elements apart.
  /// `whole` is where the image lies.
  std::uint32_t load(Statement& statement, Strided image, const Strided& out, Range whole,
                     std::int64_t channels = 1, std::int64_t step = 0) const {
    Along along{step, 0, 0};
    for (std::size_t axis = 0; axis < 2; ++axis) {
      const std::size_t d = image.sizes.size() - 2 + axis;
      along.at(2 - axis) = image.strides[d] * dilation[axis];
      image = image.narrow(d, -padding[axis], out.sizes[d]);
      image.strides[d] *= stride[axis];
    }
    return statement.load(image, along, extents(channels), whole);
  }

  Pair size, stride, padding, dilation;
};

/// The image and the weight of a convolution with `padded_channels`, with the zeros around them.
inline std::array<Strided, 2> padded_operands(const Call& call) {
  Strided image = call.arguments[0].tensors.at(0);
  Strided weight = call.arguments[1].tensors.at(0);
  const Window::Pair padding = Window::pair_of(call, "padding", {0, 0});
  for (std::size_t d = 2; d < 4; ++d)
    image = image.narrow(d, -padding.at(d - 2), image.sizes[d] + (2 * padding.at(d - 2)));
  image.sizes[1] = image.sizes[1] / weight.sizes[1] * call.padded_channels;
  weight.sizes[1] = call.padded_channels;
  return {image, weight};
}

/// The loop is over images, groups, the channels of a group, rows and columns.
inline Statements convolution_statements(const Call& call) {
  std::array operands_of_call{call.arguments[0].tensors.at(0), call.arguments[1].tensors.at(0)};
  const auto& [in, weight] = operands_of_call;
  if (in.sizes.size() != 4 || call.habits.loses_nan) return {};
  const bool is_padded = call.padded_channels != 0;
  if (is_padded) operands_of_call = padded_operands(call);
  const std::int64_t channels = weight.sizes[1];
  const std::int64_t groups = in.sizes[1] / channels;
  const auto grouped = [&](Strided tensor, std::size_t dim) {
    const std::int64_t each = std::exchange(tensor.sizes[dim], groups) / groups;
    tensor.sizes.insert(tensor.sizes.begin() + dim + 1, each);
    tensor.strides.insert(tensor.strides.begin() + dim + 1, tensor.strides[dim]);
    tensor.strides[dim] *= each;
    return tensor;
  };
  const auto by_channel = [&](Strided tensor) {
    tensor.sizes = {tensor.sizes[0], 1, 1};
    tensor.strides.resize(3);
    return grouped(tensor, 0);
  };
  const Strided out = grouped(call.results[0].tensors.at(0), 1);
  Window window{call, {weight.sizes[2], weight.sizes[3]}};
  if (is_padded) window.padding = {};
  Along extents = window.extents(channels);
  const at::ScalarType compute = compute_dtype(in.dtype);

  Statement statement{out};
  std::vector<std::uint32_t> operands = window.coordinates(statement, in, out);
  const Along weight_along{weight.strides[1], weight.strides[3], weight.strides[2]};
  operands.insert(operands.begin(),
                  {window.load(statement, grouped(in, 1).narrow(2, 0, 1), out,
                               operands.empty() ? Range{} : in.range(), channels, in.strides[1]),
                   statement.load(by_channel(weight), weight_along, extents)});
  // The channels of a pixel may be too few for one load, as in the patches of a picture.
  if (channels * c10::elementSize(in.dtype) % 16 != 0 || (is_padded && channels == 8))
    statement.join_inner_indices(extents);
  std::uint32_t value = statement.fold(dot_for(in.dtype, call.tf32), compute, extents, operands,
                                       call.habits.skips_padding ? 1 : 0);
  if (const Strided* bias = tensor_named(call, "bias")) {
    value = statement.apply("sum + bias", compute,
                            {{"sum", value}, {"bias", statement.load(by_channel(*bias))}});
  }
  Statements statements;
  statement.store(value, statements);
  return statements;
}

/// The position of the one gradient that a call of `convolution_backward` computes. That is 0 for
/// the input, and 1 for the weight.
inline std::size_t gradient_of(const Call& call) { return call.results[0].is_tensor() ? 0 : 1; }

/// Only cuDNN computes this, so the statement says no more than which memory it uses, and how long
/// its sums are. The recorder has made a call of its own for each gradient.
inline Statements convolution_backward_statements(const Call& call) {
  const std::size_t side = gradient_of(call);
  const Strided& grad = call.arguments[0].tensors.at(0);
  const Strided& other = call.arguments[2 - side].tensors.at(0);
  if (grad.sizes.size() != 4 || call.find("transposed")->host.toBool() ||
      std::ranges::count_if(call.results, &CallArgument::is_tensor) != 1)
    return {};
  const Strided& out = call.results[side].tensors.at(0);
  const Strided& weight = call.arguments[2].tensors.at(0);
  const std::int64_t multiplications =
      c10::multiply_integers(grad.sizes) * c10::multiply_integers(weight.sizes) / weight.sizes[0];
  const Along extents{ceil_div(multiplications, c10::multiply_integers(out.sizes)), 1, 1};
  Statement statement{out};
  const auto all_of = [&](const Strided& tensor) {
    return statement.load({tensor.storage, tensor.address, tensor.dtype}, {}, {}, tensor.range());
  };
  Statements statements;
  statement.store(statement.fold(dot_for(out.dtype, call.tf32), compute_dtype(out.dtype), extents,
                                 {all_of(grad), all_of(other)}),
                  statements);
  return statements;
}

inline Statements pooling_statements(const Call& call) {
  const Strided& in = call.arguments[0].tensors.at(0);
  const Strided& out = call.results[0].tensors.at(0);
  const Window window{call, Window::pair_of(call, "kernel_size", {})};
  const at::ScalarType compute = compute_dtype(in.dtype);
  const CallArgument* divisor = call.find("divisor_override");

  Statement statement{out};
  std::vector<std::uint32_t> operands = window.coordinates(statement, in, out);
  operands.insert(operands.begin(),
                  window.load(statement, in, out, operands.empty() ? Range{} : in.range()));
  std::uint32_t value = statement.fold(divisor != nullptr ? Fold::sum : Fold::max, compute,
                                       window.extents(), operands);
  if (divisor != nullptr) {
    const bool padded = call.find("count_include_pad")->host.toBool();
    operands = window.coordinates(statement, in, out, padded ? window.padding : Window::Pair{});
    const bool constant = operands.empty() || !divisor->is_none();
    const at::Scalar area =
        divisor->is_none() ? window.size[0] * window.size[1] : divisor->number();
    operands.insert(operands.begin(), statement.number(constant ? area : 1, compute));
    const std::uint32_t count =
        constant ? operands[0] : statement.fold(Fold::sum, compute, window.extents(), operands);
    value = statement.apply("sum / count", compute, {{"sum", value}, {"count", count}});
  }
  Statements statements;
  statement.store(value, statements);
  if (divisor == nullptr) add_unknown(statements, call.results[1].tensors.at(0));
  return statements;
}

inline std::span<const FoldRule> product_rules() {
  constexpr auto computes_with_cudnn = [](const Call& call) { return call.may_use_cudnn; };
  static constexpr FoldRule rules[] = {
      // NOLINT(*-avoid-c-arrays)
      {"mm", product_statements},
      {"addmm", product_statements},
      {"bmm", product_statements},
      {"baddbmm", product_statements},
      {"addmv", product_statements},
      {"cudnn_convolution", convolution_statements},
      {"convolution_backward", convolution_backward_statements, true, computes_with_cudnn},
      {"_conv_depthwise2d", convolution_statements},
      {"max_pool2d_with_indices", pooling_statements},
      {"avg_pool2d", pooling_statements},
  };
  return rules;
}

}  // namespace reprise::detail
