#pragma once

// Tensors that stand for others in work that is repeated later: same layout, other owner.

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/core/ivalue.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/FunctionRef.h>
#include <torch/version.h>

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "reprise/torch/extent.hpp"
#include "reprise/torch/interceptor.hpp"

namespace reprise::detail {

using Stack = std::vector<c10::IValue>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// Calls `visit` with each defined tensor in `value`, which may be a list.
inline void for_each_tensor(const c10::IValue& value,
                            c10::function_ref<void(const at::Tensor&)> visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) for_each_tensor(element, visit);
  }
}

inline void for_each_tensor_of(c10::ArrayRef<c10::IValue> values,
                               c10::function_ref<void(const at::Tensor&)> visit) {
  for (const c10::IValue& value : values) for_each_tensor(value, visit);
}

inline bool has_named_dimensions([[maybe_unused]] const at::Tensor& tensor) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
  return tensor.has_names();
#else
  return false;  // Later releases have no such tensors.
#endif
}

/// The device of the first argument that is not on the CPU. It may lack an index.
inline c10::Device device_of(c10::ArrayRef<c10::IValue> arguments) {
  c10::Device device = c10::kCPU;
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && device.is_cpu()) device = argument.toDevice();
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (device.is_cpu()) device = tensor.device();
    });
  }
  return device;
}

/// `value` with each of those tensors replaced.
inline c10::IValue map_tensors(const c10::IValue& value,
                               c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList list{value.toList().elementType()};
  for (const c10::IValue& element : value.toListRef())
    list.push_back(map_tensors(element, replace));
  return list;
}

/// Whether `alias_on` can stand for each tensor among `values`.
inline bool are_ordinary(c10::ArrayRef<c10::IValue> values) {
  bool ordinary = true;
  for_each_tensor_of(values, [&](const at::Tensor& tensor) {
    ordinary = ordinary && is_plain(tensor) && !tensor._is_zerotensor() &&
               (tensor.is_cpu() || tensor.is_cuda());
  });
  return ordinary;
}

/// Whether `to.copy_(from)` is a copy of adjacent bytes.
inline bool is_bytewise(const at::Tensor& to, const at::Tensor& from) {
  return to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
         (to.strides() == from.strides() || (to.is_contiguous() && from.is_contiguous())) &&
         to.is_non_overlapping_and_dense() && to.is_conj() == from.is_conj() &&
         to.is_neg() == from.is_neg();
}

/// A new tensor that lies in `storage` as `like` does in its own, but `shift` bytes further.
inline at::Tensor alias_on(c10::Storage storage, const at::Tensor& like, std::int64_t shift = 0) {
  const c10::DispatchKeySet keys{like.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA};
  auto alias = c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  alias->set_sizes_and_strides(like.sizes(), like.strides(),
                               like.storage_offset() + (shift / like.element_size()));
  alias->_set_conj(like.is_conj());
  alias->_set_neg(like.is_neg());
  return at::Tensor{std::move(alias)};
}

/// The memory of `tensor`, which it does not keep alive.
inline c10::Storage unowned_storage(const at::Tensor& tensor) {
  const Range range = range_of(*tensor.storage().unsafeGetStorageImpl());
  return {c10::Storage::use_byte_size_t{}, range.size(),
          at::DataPtr{pointer_to(range.begin), tensor.device()}};
}

/// An ordinary tensor like `tensor`, in whichever mode, on memory that it does not keep alive.
inline at::Tensor unowned(const at::Tensor& tensor) {
  const c10::InferenceMode ordinary{false};
  return alias_on(unowned_storage(tensor), tensor);
}

/// As large as the storage of `like`, on its device, and uninitialized.
inline c10::Storage storage_like(const at::Tensor& like) {
  return {c10::Storage::use_byte_size_t{}, like.storage().sym_nbytes(),
          c10::GetAllocator(like.device().type()), /*resizable=*/true};
}

/// For a CPU tensor: the same layout, in a copy of its storage.
inline at::Tensor with_own_bytes(const at::Tensor& tensor) {
  const c10::Storage copy = storage_like(tensor);
  const Range from = range_of(*tensor.storage().unsafeGetStorageImpl());
  std::copy_n(static_cast<const char*>(pointer_to(from.begin)), from.size(),
              static_cast<char*>(copy.mutable_data()));
  return alias_on(copy, tensor);
}

/// Calls `visit` with the tensors that hold the data of `tensor`: itself, unless it is sparse.
inline void for_each_part(const at::Tensor& tensor,
                          c10::function_ref<void(const at::Tensor&)> visit) {
  if (tensor.layout() == at::kStrided) {
    if (tensor.has_storage() && !tensor.is_meta()) visit(tensor);
    return;
  }
  const Unrecorded unrecorded;
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> parts;
  if (tensor.is_sparse()) {
    parts = {tensor._indices(), tensor._values()};
  } else if (tensor.layout() == at::kSparseCsr || tensor.layout() == at::kSparseBsr) {
    parts = {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
  } else if (tensor.layout() == at::kSparseCsc || tensor.layout() == at::kSparseBsc) {
    parts = {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
  }
  for (const at::Tensor& part : parts) visit(part);
}

}  // namespace reprise::detail
