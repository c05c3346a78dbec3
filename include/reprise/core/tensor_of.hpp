#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "reprise/core/dtype.hpp"
#include "reprise/core/leaf.hpp"
#include "reprise/core/result.hpp"

namespace reprise {

/// An extent of a `TensorOf` that may have any size.
inline constexpr std::int64_t dynamic = -1;

namespace detail {

inline std::string describe_extents(c10::IntArrayRef extents) {
  std::string text;
  for (const std::int64_t extent : extents) {
    if (!text.empty()) text += ", ";
    text += extent == dynamic ? "dynamic" : std::to_string(extent);
  }
  return "[" + text + "]";
}

inline void require_tensor_of(const at::Tensor& tensor, at::ScalarType dtype,
                              c10::IntArrayRef extents) {
  const auto refuse = [&](const auto&... difference) {
    raise(Errc::input_mismatch, "a TensorOf needs dtype ", dtype, " and shape ",
          describe_extents(extents), ", but the tensor ", difference...);
  };
  if (!tensor.defined()) refuse("is undefined; give it a value first");
  if (tensor.scalar_type() != dtype) {
    refuse("has dtype ", tensor.scalar_type(), "; convert it with to()");
  }
  const auto fits = [](std::int64_t extent, std::int64_t size) {
    return extent == dynamic || extent == size;
  };
  if (!std::ranges::equal(extents, tensor.sizes(), fits)) {
    refuse("has shape ", tensor.sizes(), "; reshape it or change the type");
  }
}

}  // namespace detail

/// A tensor whose dtype, rank and extents are in its type. It shares the tensor that it is made
/// from.
template <class T, std::int64_t... Extents>
class TensorOf {
  static_assert(((Extents >= 0 || Extents == dynamic) && ...),
                "each extent of a reprise::TensorOf is a size or reprise::dynamic");

 public:
  static constexpr at::ScalarType dtype = detail::dtype_for<T>;
  static constexpr std::array<std::int64_t, sizeof...(Extents)> extents{Extents...};

  /// Holds an undefined tensor, as one that was moved from does. A graph refuses it.
  TensorOf() = default;

  /// Gives `input_mismatch` unless `tensor` fits the type. Nothing is converted or copied.
  [[nodiscard]] static Result<TensorOf> from(at::Tensor tensor) {
    return detail::attempt(Errc::input_mismatch, "TensorOf::from", [&] {
      detail::require_tensor_of(tensor, dtype, {extents.data(), extents.size()});
      return TensorOf{Unchecked{}, std::move(tensor)};
    });
  }

  [[nodiscard]] const at::Tensor& tensor() const noexcept { return tensor_; }
  const at::Tensor* operator->() const noexcept { return &tensor_; }
  operator at::Tensor() const noexcept { return tensor_; }

 private:
  friend struct detail::LeafTraits<TensorOf>;

  struct Unchecked {};
  TensorOf(Unchecked /*tag*/, at::Tensor tensor) noexcept : tensor_(std::move(tensor)) {}

  at::Tensor tensor_;
};

template <class T, std::int64_t... Sizes>
struct detail::LeafTraits<TensorOf<T, Sizes...>> {
  using Field = TensorOf<T, Sizes...>;

  static Leaf view(const Field& field) noexcept {
    return leaf_of<LeafKind::tensor>(field.tensor());
  }
  static Field bind(at::Tensor tensor) noexcept {
    return Field{typename Field::Unchecked{}, std::move(tensor)};
  }
};

}  // namespace reprise
