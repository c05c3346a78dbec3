#pragma once

// What Kernel and Elementwise demand of the text and the tensors that they are given.

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <string>
#include <string_view>

#include "reprise/cuda/backend.hpp"

namespace reprise::detail {

/// The most text that a user may give in one call.
inline constexpr std::size_t max_source_bytes = std::size_t{1} << 20;

/// Refuses text that the compiler would choke on, or silently cut short.
inline void check_source_text(std::string_view text, std::string_view what,
                              std::size_t limit = max_source_bytes) {
  if (text.size() > limit) {
    raise(Errc::limit_exceeded, what, " has ", text.size(), " bytes and the limit is ", limit,
          "; split it into several kernels");
  }
  if (const std::size_t at = text.find('\0'); at != std::string_view::npos) {
    raise(Errc::compile_failed, what, " has a NUL character at byte ", at, "; remove it");
  }
}

/// The subject of a message, such as "input `x`". Its text is built only on failure.
using Subject = c10::function_ref<std::string()>;

/// Throws unless a kernel can address `tensor`. The first tensor of a call sets `device`, which is
/// negative until then, and the others must lie there too.
inline void check_kernel_tensor(const at::Tensor& tensor, c10::DeviceIndex& device, Subject who) {
  if (!tensor.defined())
    raise(Errc::invalid_argument, who(), " is an undefined tensor; give it a value");
  if (!tensor.is_cuda()) {
    require_cuda(who());
    raise(Errc::invalid_argument, who(), " is on ", tensor.device(),
          " but kernels run on a CUDA device; move it there");
  }
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_neg() ||
      tensor.is_conj() || tensor._is_zerotensor()) {
    raise(Errc::invalid_argument, who(),
          " is sparse, nested or a lazy view, so its values are not in strided memory; pass the "
          "result of to_dense(), resolve_neg() or resolve_conj()");
  }
  if (device < 0) device = tensor.device().index();
  if (tensor.device().index() != device) {
    raise(Errc::invalid_argument, who(), " is on ", tensor.device(),
          " but an earlier tensor is on cuda:", int{device}, "; move them to one device");
  }
}

inline bool wants_gradient(const at::Tensor& tensor) {
  return tensor.requires_grad() && c10::GradMode::is_enabled();
}

/// Throws if autograd would be misled by a write to `tensor`.
inline void check_writable(const at::Tensor& tensor, Subject who) {
  if (wants_gradient(tensor)) {
    raise(Errc::invalid_argument, who(),
          " requires a gradient, and autograd cannot follow a kernel that overwrites it; detach "
          "it, or call under a NoGradGuard");
  }
}

}  // namespace reprise::detail
