#pragma once

// Tensors that stand for others in work that is repeated later: same layout, other owner.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "reprise/trace/extent.hpp"

namespace reprise::detail {

using Stack = std::vector<c10::IValue>;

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

/// What an operator left on the stack.
struct Returned {
  Stack values{};
  /// For each value the position of the argument that it is, or -1.
  std::vector<std::ptrdiff_t> arguments{};

  /// `keep` gives what is to stand for a tensor.
  static Returned of(c10::ArrayRef<c10::IValue> given, c10::ArrayRef<c10::IValue> results,
                     c10::function_ref<at::Tensor(const at::Tensor&)> keep) {
    Returned returned;
    for (const c10::IValue& result : results) {
      const auto* const same = std::find_if(given.begin(), given.end(), [&](const c10::IValue& x) {
        return x.isTensor() && result.isTensor() && x.toTensor().defined() &&
               x.toTensor().is_same(result.toTensor());
      });
      returned.arguments.push_back(same == given.end() ? -1 : same - given.begin());
      returned.values.push_back(map_tensors(result, keep));
    }
    return returned;
  }

  /// Replaces the last `count` values of `stack`, the arguments, by such results. `make` gives the
  /// tensors that are not among the arguments.
  void replace_arguments(Stack& stack, std::size_t count,
                         c10::function_ref<at::Tensor(const at::Tensor&)> make) const {
    const auto base = static_cast<std::ptrdiff_t>(stack.size() - count);
    for (std::size_t i = 0; i < values.size(); ++i) {
      c10::IValue result =
          arguments[i] < 0 ? map_tensors(values[i], make) : *(stack.begin() + base + arguments[i]);
      stack.push_back(std::move(result));
    }
    stack.erase(stack.begin() + base, stack.begin() + base + static_cast<std::ptrdiff_t>(count));
  }
};

}  // namespace reprise::detail
