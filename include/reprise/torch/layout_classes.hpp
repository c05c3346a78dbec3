#pragma once

// libtorch chooses its kernels by the strides and the alignment of a tensor. They decide the order
// of a sum, which random number an element gets, the strides of a result, and whether `reshape`
// gives a view or a copy. A copy that stands in for a tensor has to agree with it in all of that.

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "reprise/torch/extent.hpp"

namespace reprise::detail {

/// The number of elements after which an offset or a stride looks the same to libtorch's kernels,
/// which load up to 16 bytes or four elements at once. Integers give the same results however they
/// are loaded.
inline std::int64_t alignment_period(at::ScalarType dtype) {
  if (!c10::isFloatingType(dtype) && !c10::isComplexType(dtype)) return 1;
  return std::max<std::int64_t>(4, 16 / static_cast<std::int64_t>(c10::elementSize(dtype)));
}

/// By how many elements `tensor` starts after an aligned address.
inline std::int64_t misalignment_of(const at::Tensor& tensor) {
  const std::int64_t period = alignment_period(tensor.scalar_type());
  if (period == 1 || !tensor.is_cuda()) return 0;
  const auto item = static_cast<std::uintptr_t>(tensor.element_size());
  return static_cast<std::int64_t>(range_of(tensor).begin / item) % period;
}

/// The smallest strides that libtorch treats like the given ones. The order of the dimensions
/// stays, and so do the expanded dimensions, the places of the gaps, and each stride modulo
/// `period`. So slices of tensors of any size have only a few compact forms. Dense strides stay as
/// they are, and so do those of windows that overlap.
inline at::DimVector compact_strides(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                                     std::int64_t period) {
  if (std::ranges::count(sizes, 0) > 0) return c10::contiguous_strides(sizes);
  at::DimVector order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t d) { return std::pair{strides[d], sizes[d]}; });

  at::DimVector compact(sizes.size(), 0);
  std::int64_t given_end = 1;
  std::int64_t compact_end = 1;
  for (const std::int64_t d : order) {
    if (sizes[d] == 1) {
      compact[d] = compact_end;
    } else if (strides[d] != 0) {
      const std::int64_t gap = strides[d] - given_end;
      if (gap < 0) return at::DimVector{strides};
      compact[d] = compact_end + (gap == 0 ? 0 : 1 + ((gap - 1) % period));
      given_end = strides[d] * sizes[d];
      compact_end = compact[d] * sizes[d];
    }
  }
  return compact;
}

inline at::DimVector compact_strides(const at::Tensor& tensor) {
  return compact_strides(tensor.sizes(), tensor.strides(), alignment_period(tensor.scalar_type()));
}

/// Strides without gaps for `sizes`, with the dimensions in the order that they have in `like`.
inline at::DimVector dense_strides(const at::Tensor& like, c10::IntArrayRef sizes) {
  if (like.sizes() == sizes && like.is_non_overlapping_and_dense()) return compact_strides(like);
  if (like.is_contiguous()) return c10::contiguous_strides(sizes);
  return at::DimVector{at::infer_dense_strides(sizes, like.strides())};
}

/// Whether the strides are those of a new tensor of these sizes, even where a size is 1.
inline bool are_standard(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  std::int64_t expected = 1;
  for (std::size_t d = sizes.size(); d-- > 0; expected *= std::max<std::int64_t>(sizes[d], 1)) {
    if (strides[d] != expected) return false;
  }
  return true;
}

/// A number for compact strides and a misalignment. It is 0 for the layout of a new tensor.
inline std::uint64_t layout_class(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                                  std::int64_t misalignment) {
  if (are_standard(sizes, strides)) return misalignment;
  return std::accumulate(strides.begin(), strides.end(), mix(1, misalignment + 2), mix);
}

/// Tensors of one shape and dtype have the same class if one copy can stand in for them all.
inline std::uint64_t layout_class(const at::Tensor& tensor) {
  const std::int64_t misalignment = misalignment_of(tensor);
  if (are_standard(tensor.sizes(), tensor.strides())) return misalignment;
  return layout_class(tensor.sizes(), compact_strides(tensor), misalignment);
}

/// A class that only tells the order of the dimensions, and so does not depend on the sizes.
inline std::uint64_t order_class(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return 0;
  const at::DimVector twos(tensor.dim(), 2);
  return layout_class(twos, at::infer_dense_strides(twos, tensor.strides()), 0);
}

/// Whether the storage of `tensor` holds its elements and nothing else.
inline bool fills_its_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

/// How many elements the storage of a tensor with this layout needs.
inline std::int64_t elements_spanned(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                                     std::int64_t offset) {
  return static_cast<std::int64_t>(
      at::detail::computeStorageNbytes(sizes, strides, /*itemsize=*/1, offset));
}

/// An uninitialized tensor that starts `offset` elements into its storage, and is not a view.
/// `at::empty` would fill it in deterministic mode, and a capture would repeat that in each replay.
inline at::Tensor empty_at(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::int64_t offset,
                           const at::TensorOptions& options) {
  const c10::DeviceGuard on_device{options.device()};
  at::Tensor tensor = at::detail::empty_generic(
      {elements_spanned(sizes, strides, offset)}, c10::GetAllocator(options.device().type()),
      c10::DispatchKeySet{options.computeDispatchKey()}, options.dtype().toScalarType(), {});
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

/// As `copy_`, but `to` may be expanded if `from` repeats its elements in the same way.
inline void copy_elements(at::Tensor to, at::Tensor from, bool non_blocking = false) {
  for (std::int64_t d = 0; d < to.dim(); ++d) {
    if (to.stride(d) != 0 || to.size(d) < 2) continue;
    to = to.narrow(d, 0, 1);
    from = from.narrow(d, 0, 1);
  }
  to.copy_(from, non_blocking);
}

}  // namespace reprise::detail
