#pragma once

// The tensors that a call gives to its caller.

#include <ATen/EmptyTensor.h>

#include <algorithm>

#include "reprise/cuda/allocator.hpp"
#include "reprise/replay/executable.hpp"
#include "reprise/torch/autograd.hpp"

namespace reprise::detail {

/// As `at::empty_strided`, without the dispatcher.
inline at::Tensor new_output(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                             at::ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, allocator::get(),
                                           c10::DispatchKeySet{c10::DispatchKey::CUDA}, dtype);
}

/// With other sizes than `like`, in its memory format.
inline at::Tensor new_output_like(const at::Tensor& like, c10::IntArrayRef sizes) {
  const at::ScalarType dtype = like.scalar_type();
  if (!like.is_contiguous()) return new_output(sizes, dense_strides(like, sizes), dtype);
  return at::detail::empty_generic(sizes, allocator::get(),
                                   c10::DispatchKeySet{c10::DispatchKey::CUDA}, dtype, {});
}

/// Makes backward throw through each `result` that an eager call with `in` would give a gradient
/// function. With `hidden`, that is any that could have one.
inline void guard_outputs(const Signature& output, bool hidden, const Flat& in,
                          c10::function_ref<const at::Tensor*(std::size_t)> result) {
  const bool tracked =
      hidden || std::any_of(in.leaves.begin(), in.leaves.end(), [](const Leaf& leaf) {
        return leaf.tensor != nullptr && leaf.tensor->requires_grad();
      });
  c10::SmallVector<const at::Tensor*, 8> results;
  for (std::size_t i = 0; i < output.slots.size(); ++i) {
    const Slot& slot = output.slots[i];
    if (slot.kind != LeafKind::in_place &&
        (c10::isFloatingType(slot.dtype) || c10::isComplexType(slot.dtype)) &&
        (slot.requires_grad || tracked) && !result(i)->is_inference()) {
      results.push_back(result(i));
    }
  }
  forbid_backward(results);
}

}  // namespace reprise::detail
