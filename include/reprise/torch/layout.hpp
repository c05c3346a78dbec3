#pragma once

#include <ATen/core/DimVector.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>

#include "reprise/torch/extent.hpp"
#include "reprise/torch/numbers.hpp"

namespace reprise::detail {

/// All that the host can learn about a strided tensor without its memory and its history.
struct Layout {
  at::DimVector sizes{};
  at::DimVector strides{};
  std::int64_t offset = 0;
  caffe2::TypeMeta dtype{};
  c10::Device device = c10::kCPU;
  /// The dispatch keys tell, among other things, whether it is an inference tensor or conjugated.
  c10::DispatchKeySet keys{};

  static Layout of(const c10::TensorImpl& tensor) {
    return {at::DimVector{tensor.sizes()},
            at::DimVector{tensor.strides()},
            tensor.storage_offset(),
            tensor.dtype(),
            tensor.device(),
            keys_of(tensor)};
  }
  static Layout of(const at::Tensor& tensor) { return of(*tensor.unsafeGetTensorImpl()); }

  /// Whether `tensor` has this layout. It may lie at another offset in its storage.
  [[nodiscard]] bool fits(const c10::TensorImpl& tensor) const {
    return keys_of(tensor) == keys && tensor.dtype() == dtype && tensor.device() == device &&
           std::ranges::equal(tensor.sizes(), sizes) &&
           std::ranges::equal(tensor.strides(), strides);
  }

  /// The digest leaves out the offset, as `fits` does.
  [[nodiscard]] std::uint64_t digest() const {
    std::uint64_t sum = mix(keys.raw_repr(), static_cast<std::uint64_t>(dtype.toScalarType()));
    for (std::size_t d = 0; d < sizes.size(); ++d) sum = mix(mix(sum, sizes[d]), strides[d]);
    return mix(sum, sizes.size());
  }

  bool operator==(const Layout&) const = default;

 private:
  /// A tensor gets the key of a number only after the operator that makes it has returned.
  static c10::DispatchKeySet keys_of(const c10::TensorImpl& tensor) {
    return tensor.key_set().remove(number_key);
  }
};

/// The address of the first element. For a tensor that has no memory yet, it is as if that began at
/// address 0. Unlike `data_ptr`, this does not make a `Placeholder` real.
inline std::uintptr_t first_address(const c10::TensorImpl& tensor) {
  const c10::StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  return (storage != nullptr ? range_of(*storage).begin : 0) +
         (tensor.storage_offset() * tensor.itemsize());
}

}  // namespace reprise::detail
