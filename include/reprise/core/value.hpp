#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/scalar_tensor.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "reprise/core/dtype.hpp"
#include "reprise/core/leaf.hpp"

namespace reprise {

namespace detail {

/// Makes a 0-dim tensor act as a plain number. That takes libtorch's dispatcher, which a file that
/// only calls graphs should not have to compile. So the code that makes graphs sets this pointer.
inline void (*number_maker)(const at::Tensor&) = nullptr;

inline at::Tensor as_number(at::Tensor tensor) {
  if (number_maker != nullptr) number_maker(tensor);
  return tensor;
}

}  // namespace detail

/// A host number that may differ on every call. It cannot be read back as a number, because a graph
/// would freeze whatever the body did with that.
template <class T>
class Value {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= sizeof(std::uint64_t),
                "reprise::Value holds a bool, an integer, a float or a double");

 public:
  Value() = default;
  Value(T number) noexcept : number_(number) {}

  /// The number as a 0-dim tensor of `T`'s dtype, on the graph's device. Operators treat it as they
  /// would the plain number. Where the body was called directly, it is made on the current CUDA
  /// device, or on the CPU if there is none.
  [[nodiscard]] at::Tensor tensor() const {
    if (tensor_.defined()) return tensor_;
    const auto device = at::detail::getCUDAHooks().hasCUDA() ? at::kCUDA : at::kCPU;
    return detail::as_number(
        at::scalar_tensor(static_cast<typename detail::Canonical<T>::type>(number_),
                          at::device(device).dtype(detail::dtype_for<T>)));
  }

 private:
  friend struct detail::LeafTraits<Value>;

  at::Tensor tensor_;
  T number_{};
};

template <class T>
struct detail::LeafTraits<Value<T>> {
  static Leaf view(const Value<T>& field) noexcept {
    static_assert(std::endian::native == std::endian::little);
    Leaf leaf{field.tensor_.defined() ? &field.tensor_ : nullptr, LeafKind::value, dtype_for<T>, 0};
    std::memcpy(&leaf.bits, &field.number_, sizeof(T));
    return leaf;
  }
  static Value<T> bind(at::Tensor tensor) {
    Value<T> field;
    field.tensor_ = as_number(std::move(tensor));
    return field;
  }
};

}  // namespace reprise
