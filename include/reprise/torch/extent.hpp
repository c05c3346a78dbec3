#pragma once

// Where a tensor lies in memory.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

#include "reprise/torch/range.hpp"

namespace reprise::detail {

inline std::uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

inline void* pointer_to(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// A strided tensor that gets its storage only when somebody asks for that.
class LateTensor : public c10::TensorImpl {
 protected:
  using TensorImpl::TensorImpl;
};

/// Whether sizes, strides and a storage say all about where its elements are.
inline bool is_plain(const at::Tensor& tensor) {
  const c10::TensorImpl* const impl = tensor.unsafeGetTensorImpl();
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         ((!impl->unsafe_storage() && dynamic_cast<const LateTensor*>(impl) != nullptr) ||
          tensor.has_storage());
}

/// Also of a storage whose data may not be read.
inline Range range_of(const c10::StorageImpl& storage) {
  const auto begin =
      address_of(const_cast<c10::StorageImpl&>(storage)._mutable_data_ptr_no_checks().get());
  return {begin, begin == 0 ? 0 : begin + storage.nbytes()};
}

/// From the first element to the end of the last, gaps included.
inline Range range_of(const at::Tensor& tensor) {
  const Range storage = range_of(*tensor.storage().unsafeGetStorageImpl());
  if (tensor.is_nested() || storage.empty()) return storage;
  if (tensor.numel() == 0) return {0, 0};
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  std::int64_t last = 0;
  for (std::size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  const auto item = static_cast<std::uintptr_t>(tensor.element_size());
  const auto begin = storage.begin + (static_cast<std::uintptr_t>(tensor.storage_offset()) * item);
  return {begin, begin + (static_cast<std::uintptr_t>(last + 1) * item)};
}

inline std::uint64_t mix(std::uint64_t digest, std::uint64_t value) {
  digest = (digest ^ value) * 0x9E3779B97F4A7C15ULL;
  return digest ^ (digest >> 29U);
}

/// Changes with dtype, sizes, strides or, if it is to count, storage offset.
inline std::uint64_t layout_digest(const c10::TensorImpl& tensor, bool with_offset = true) {
  auto digest = static_cast<std::uint64_t>(tensor.dtype().toScalarType()) +
                (with_offset ? static_cast<std::uint64_t>(tensor.storage_offset()) << 8U : 0);
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    digest = (digest * 0x9E3779B97F4A7C15ULL) + static_cast<std::uint64_t>(sizes[i]) +
             (static_cast<std::uint64_t>(strides[i]) << 32U);
  }
  return digest;
}

}  // namespace reprise::detail
