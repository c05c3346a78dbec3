#pragma once

// A bundle without its type: what the code behind the templates works on.

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "reprise/core/extents.hpp"

namespace reprise::detail {

using Tensors = c10::SmallVector<at::Tensor, 8>;

enum class LeafKind : std::uint8_t { tensor, in_place, value };

struct Leaf {
  const at::Tensor* tensor;  ///< Points into the bundle. Null for a `Value` that holds a number.
  LeafKind kind;
  at::ScalarType dtype;  ///< A `Value`'s; otherwise `Undefined`.
  std::uint64_t bits;    ///< The bytes of a `Value`'s number, at the low end.
};

struct Flat {
  c10::SmallVector<Leaf, 16> leaves;
  Extents extents;
};

/// Specialized for each type that is a leaf, with `Leaf view(const T&)` and `T bind(at::Tensor)`.
template <class T>
struct LeafTraits {};

template <LeafKind Kind>
Leaf leaf_of(const at::Tensor& tensor) noexcept {
  return {&tensor, Kind, at::ScalarType::Undefined, 0};
}

template <>
struct LeafTraits<at::Tensor> {
  static Leaf view(const at::Tensor& tensor) noexcept { return leaf_of<LeafKind::tensor>(tensor); }
  static at::Tensor bind(at::Tensor tensor) noexcept { return tensor; }
};

}  // namespace reprise::detail
