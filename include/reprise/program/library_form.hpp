#pragma once

// The operations that one call of cuBLASLt or cuDNN can do.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "reprise/program/program.hpp"
#include "reprise/program/statements.hpp"

namespace reprise::detail {

inline bool is_backward_convolution(const Call& call) {
  return call.name == "aten::convolution_backward";
}

/// In either direction.
inline bool is_convolution(const Call& call) {
  return call.name.find("conv") != std::string_view::npos;
}

/// One of a library's ways to do a call. Only that library knows what the id means.
struct Algorithm {
  std::array<std::uint64_t, 8> id{};
  std::size_t workspace = 0;
};

struct LibraryForm {
  enum class Activation : std::uint8_t { none, relu, tanh_gelu };

  const Call* call = nullptr;
  /// The call's result, or where that of the activation goes.
  Strided out;
  Activation activation = Activation::none;
};

/// The elements from one row of a matrix, or of each of a batch, to the next. None unless the
/// elements of a row are neighbours.
inline std::optional<std::int64_t> pitch_of(const Strided& matrix, bool transposed = false) {
  const std::size_t along = matrix.sizes.size() - (transposed ? 2 : 1);
  const std::size_t across = matrix.sizes.size() - (transposed ? 1 : 2);
  const std::int64_t pitch =
      matrix.sizes[across] == 1 ? matrix.sizes[along] : matrix.strides[across];
  if ((matrix.sizes[along] > 1 && matrix.strides[along] != 1) || pitch < matrix.sizes[along])
    return std::nullopt;
  return pitch;
}

/// Whether what a product adds is one number for each column.
inline bool is_bias(const Strided& added, const Strided& out) {
  return !added.sizes.empty() && added.sizes.back() == out.sizes.back() &&
         added.strides.back() == 1 &&
         added.range().size() == out.sizes.back() * c10::elementSize(added.dtype);
}

inline bool suits_blas(const Call& call) {
  const Strided& out = call.results[0].tensors[0];
  if (out.sizes.size() < 2 || !pitch_of(out)) return false;
  for (const std::size_t at : factors_of(call)) {
    const Strided& factor = call.arguments[at].tensors[0];
    if (factor.dtype != out.dtype || !(pitch_of(factor) || pitch_of(factor, true))) return false;
  }
  const CallArgument* beta = call.find("beta");
  if (beta == nullptr || beta->number().toDouble() == 0) return true;
  const Strided& added = call.arguments[0].tensors[0];
  return (beta->number().toDouble() == 1 && is_bias(added, out)) ||
         (added.sizes == out.sizes && pitch_of(added));
}

/// For a convolution or a product, and for a product with the activation of all its results.
inline std::optional<LibraryForm> library_form(const Program& program,
                                               const std::vector<Time>& operations) {
  const Call& call = *program[operations[0]].call;
  const FoldRule* rule = fold_rule(call);
  const bool product =
      rule != nullptr && rule->statements == product_statements && suits_blas(call);
  const bool is_backward = is_backward_convolution(call);
  if (!product && !is_backward && call.name != "aten::cudnn_convolution") return std::nullopt;
  LibraryForm form{&call, call.results[is_backward ? gradient_of(call) : 0].tensors[0]};
  if (operations.size() == 1) return form;

  const Operation& next = program[operations[1]];
  const Call& after = *next.call;
  const std::string_view family = family_of(after.name);
  const CallArgument* floor = after.find("min");
  if (family == "clamp_min" && floor->is_number() && floor->number().toDouble() == 0) {
    form.activation = LibraryForm::Activation::relu;
  } else if (family == "gelu" && after.find("approximate")->host.toStringView() == "tanh") {
    form.activation = LibraryForm::Activation::tanh_gelu;
  }
  if (!product || operations.size() > 2 || form.activation == LibraryForm::Activation::none ||
      form.out.dtype == at::kDouble || !is_dense(next.statements[0])) {
    return std::nullopt;
  }
  const Strided& in = after.arguments[0].tensors.at(0);
  const Strided& out = after.results[0].tensors[0];
  if (in.range() != form.out.range() || out.dtype != form.out.dtype ||
      next.statements[0].elements() != c10::multiply_integers(form.out.sizes)) {
    return std::nullopt;
  }
  form.out.address = out.address;
  form.out.storage = out.storage;
  return form;
}

}  // namespace reprise::detail
