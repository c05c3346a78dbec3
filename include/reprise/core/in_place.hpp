#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

#include "reprise/core/leaf.hpp"

namespace reprise {

/// A tensor that is never copied: the graph works in the caller's memory, such as a KV cache. Every
/// call must pass the same memory as the example did, and is checked for it.
class InPlace {
 public:
  InPlace() = default;
  InPlace(at::Tensor tensor) noexcept : tensor_(std::move(tensor)) {}

  [[nodiscard]] const at::Tensor& tensor() const noexcept { return tensor_; }

 private:
  at::Tensor tensor_;
};

template <>
struct detail::LeafTraits<InPlace> {
  static Leaf view(const InPlace& field) noexcept {
    return leaf_of<LeafKind::in_place>(field.tensor());
  }
  static InPlace bind(at::Tensor tensor) noexcept { return {std::move(tensor)}; }
};

}  // namespace reprise
