#pragma once

// Operators whose operands are not simply broadcast against the result.

#include <c10/core/WrapDimMinimal.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string_view>

#include "reprise/program/statement.hpp"

namespace reprise::detail {

inline void add_copy(Statements& statements, const Strided& to, const Strided& from) {
  Statement statement{to};
  statement.store(statement.load(from), statements);
}

inline Statements copy_statements(const Call& call, std::size_t /*way*/) {
  Statements statements;
  const CallArgument& source = *call.find("src");
  if (source.is_tensor()) add_copy(statements, call.results[0].tensors[0], source.tensors[0]);
  return statements;
}

inline Statements cat_statements(const Call& call, std::size_t /*way*/) {
  const Strided& out = call.results[0].tensors[0];
  const c10::IValue& given = call.find("dim")->host;
  if (!given.isInt()) return {};
  const auto dim =
      static_cast<std::size_t>(c10::maybe_wrap_dim(given.toInt(), std::ssize(out.sizes)));
  Statements statements;
  std::int64_t start = 0;
  for (const Strided& part : call.find("tensors")->tensors) {
    if (part.range().empty()) continue;
    add_copy(statements, out.narrow(dim, start, part.sizes[dim]), part);
    start += part.sizes[dim];
  }
  return statements;
}

/// libtorch rolls several dimensions one after another.
inline Statements roll_statements(const Call& call, std::size_t /*way*/) {
  const Strided& out = call.results[0].tensors[0];
  const Strided& in = call.find("self")->tensors.at(0);
  const at::DimVector dims = call.find("dims")->host.toDimVector();
  if (dims.size() != 1 || in.sizes.empty()) return {};
  const auto dim = static_cast<std::size_t>(c10::maybe_wrap_dim(dims[0], std::ssize(in.sizes)));
  const std::int64_t size = in.sizes[dim];
  const std::int64_t shift = ((call.find("shifts")->host.toDimVector()[0] % size) + size) % size;
  Statements statements;
  add_copy(statements, out.narrow(dim, shift, size - shift), in.narrow(dim, 0, size - shift));
  add_copy(statements, out.narrow(dim, 0, shift), in.narrow(dim, size - shift, shift));
  return statements;
}

/// By powers of two, for which libtorch's arithmetic in floats picks the expected pixels.
inline Statements upsample_statements(const Call& call, std::size_t /*way*/) {
  Strided in = call.arguments[0].tensors.at(0);
  Strided out = call.results[0].tensors[0];
  if (call.find("scales_h") == nullptr || out.range().empty()) return {};
  for (const auto& [dim, name] : {std::pair{3, "scales_w"}, {2, "scales_h"}}) {
    const std::int64_t factor = out.sizes[dim] / in.sizes[dim];
    const CallArgument& scale = *call.find(name);
    if (factor * in.sizes[dim] != out.sizes[dim] ||
        !std::has_single_bit(static_cast<std::uint64_t>(factor)) ||
        (!scale.is_none() && scale.number().toDouble() != static_cast<double>(factor)))
      return {};
    out.sizes[dim] = factor;
    out.sizes.insert(out.sizes.begin() + dim, in.sizes[dim]);
    out.strides.insert(out.strides.begin() + dim, out.strides[dim] * factor);
    in.sizes.insert(in.sizes.begin() + dim + 1, 1);
    in.strides.insert(in.strides.begin() + dim + 1, 0);
  }
  Statements statements;
  add_copy(statements, out, in);
  return statements;
}

/// In evaluation mode. cuDNN rounds one way where the channels are innermost, and another way
/// elsewhere; `way` 1 is the less likely of the two.
inline Statements batch_norm_statements(const Call& call, std::size_t way) {
  const CallArgument* training = call.find("training");
  const CallArgument* mean = call.find("running_mean");
  if (training == nullptr || training->host.toBool() || mean == nullptr || !mean->is_tensor())
    return {};
  const Strided& in = call.find("input")->tensors.at(0);
  const Strided& variance = call.find("running_var")->tensors.at(0);
  const at::ScalarType compute = compute_dtype(in.dtype);
  const bool cudnn = call.name.find("cudnn") != std::string_view::npos;
  const auto inverse_deviation = [&](Statement& statement, const Strided& of) {
    const at::Scalar eps = call.find(cudnn ? "epsilon" : "eps")->number();
    return statement.apply("rsqrt(var + eps)", compute,
                           {{"var", statement.load(of)}, {"eps", statement.number(eps, compute)}});
  };

  Statements statements;
  if (const Strided& saved = call.results.at(2).tensors.at(0); !saved.range().empty()) {
    add_copy(statements, call.results[1].tensors.at(0), mean->tensors[0]);
    Statement statement{saved};
    statement.store(inverse_deviation(statement, variance), statements);
  }
  Statement statement{call.results[0].tensors[0]};
  const auto by_channel = [&](Strided tensor) {
    tensor.sizes.resize(in.sizes.size() - 1, 1);
    tensor.strides.resize(in.sizes.size() - 1, 1);
    return tensor;
  };
  const auto parameter = [&](std::string_view name, int otherwise) {
    const CallArgument& given = *call.find(name);
    return given.is_tensor() ? statement.load(by_channel(given.tensors[0]))
                             : statement.number(otherwise, compute);
  };
  const at::DimVector& strides = call.as_captured().find("input")->tensors[0].strides;
  const bool channels_last = strides.size() > 3 && strides[1] == 1 && strides.back() > 1;
  // Adding zero takes the sign off a zero.
  const std::string_view formula =
      !cudnn                        ? "normalized(x, mean, scale, inverse, bias)"
      : channels_last == (way == 0) ? "mad(x, scale * inverse, mad(-mean * scale, inverse, bias))"
                                    : "mad(scale * (x - mean), inverse, bias) + 0";
  const std::uint32_t value =
      statement.apply(formula, compute,
                      {{"x", statement.load(in)},
                       {"mean", parameter("running_mean", 0)},
                       {"scale", parameter("weight", 1)},
                       {"bias", parameter("bias", 0)},
                       {"inverse", inverse_deviation(statement, by_channel(variance))}});
  statement.store(value, statements);
  return statements;
}

}  // namespace reprise::detail
