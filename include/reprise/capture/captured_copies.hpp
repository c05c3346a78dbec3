#pragma once

// Copies between host and device in a captured run.

#include <ATen/ATen.h>
#include <c10/cuda/CUDAGuard.h>

#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "reprise/cuda/stream_capture.hpp"
#include "reprise/torch/autograd.hpp"
#include "reprise/torch/operands.hpp"

namespace reprise::detail {

/// As `Hooks::copy_pinned`. libtorch would note the capture stream in the buffer's books. Whoever
/// frees the buffer then records an event there, which fails if any capture is under way.
inline bool capture_pinned_copy(const at::Tensor& to, const at::Tensor& from) {
  if (!is_bytewise(to, from) ||
      (at::GradMode::is_enabled() && (to.requires_grad() || from.requires_grad()))) {
    return false;
  }
  check_cuda(cudaMemcpyAsync(to.data_ptr(), from.const_data_ptr(), to.nbytes(), cudaMemcpyDefault,
                             c10::cuda::getCurrentCUDAStream()),
             "copy pinned memory");
  bump_version(to);
  return true;
}

/// What a body makes on the host and uploads. It is made before the capture begins.
class Constants {
 public:
  /// As `Hooks::constant`. It lies outside the pool, which other graphs overwrite.
  at::Tensor add(const at::Tensor& values, StreamCapture& capture) {
    const c10::InferenceMode ordinary{false};
    const std::thread::id before = capture.aside.exchange(std::this_thread::get_id());
    const auto back = c10::make_scope_exit([&] { capture.aside = before; });
    return waiting_.emplace_back(at::empty_like(values, callers_.device()), values.clone()).first;
  }

  /// Fills them, once the capture has ended. They live as long as the result.
  std::shared_ptr<const void> upload() {
    const c10::cuda::CUDAStreamGuard on_stream{callers_};
    const auto uploaded = std::make_shared<std::vector<at::Tensor>>();
    for (auto& [copy, values] : std::exchange(waiting_, {}))
      uploaded->push_back(copy.copy_(values));
    return uploaded;
  }

 private:
  c10::cuda::CUDAStream callers_ = c10::cuda::getCurrentCUDAStream();
  std::vector<std::pair<at::Tensor, at::Tensor>> waiting_;  ///< Each with its values.
};

}  // namespace reprise::detail
