#pragma once

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAStream.h>

#include <array>
#include <cstddef>
#include <cstring>

#include "reprise/core/once.hpp"
#include "reprise/cuda/stream.hpp"
#include "reprise/trace/breaks.hpp"

namespace reprise::detail {

/// Stands for a break that copies a CPU tensor to the device. That would come after all earlier
/// work, and mostly make the host wait for it. Here the host waits only for a copy to a buffer
/// apart: a pinned one if it is small, and otherwise one on the device, by another stream.
class Upload {
 public:
  static bool serves(const BreakCall& call) {
    if (call.name != "aten::copy_") return false;
    const at::Tensor& to = call.arguments[0].toTensor();
    const at::Tensor& from = call.arguments[1].toTensor();
    return to.is_cuda() && from.is_cpu() && is_bytewise(to, from) && to.numel() > 0 &&
           !(is_small(to) && call.arguments[2].toBool());
  }

  [[gnu::cold]] explicit Upload(const at::Tensor& to) {
    for (Buffer& buffer : buffers_) {
      buffer.memory = is_small(to)
                          ? at::empty(to.sizes(), at::dtype(to.dtype()).pinned_memory(true))
                          : at::empty_like(to);
      buffer.free.record(c10::cuda::getCurrentCUDAStream(to.get_device()));
    }
    if (is_small(to)) return;
    side_ = once_per_process<cudaStream_t>(c10::str(to.device()),
                                           [] { return new_stream(Priority::normal); });
  }

  /// On the device.
  [[nodiscard]] std::size_t bytes() const {
    return side_ != nullptr ? buffers_.size() * buffers_[0].memory.nbytes() : 0;
  }

  /// As `copy_`.
  void run(Stack& stack) {
    const at::Tensor& to = stack[0].toTensor();
    const void* const source = stack[1].toTensor().const_data_ptr();
    const auto copy = [&](void* target, const void* from, cudaStream_t on) {
      check_cuda(cudaMemcpyAsync(target, from, to.nbytes(), cudaMemcpyDefault, on), "upload");
    };
    Buffer& buffer = buffers_.at(calls_++ % buffers_.size());
    buffer.free.synchronize();
    void* const staged = buffer.memory.data_ptr();
    if (side_ == nullptr) {
      std::memcpy(staged, source, to.nbytes());
    } else {
      copy(staged, source, side_);
      check_cuda(cudaStreamSynchronize(side_), "upload");
    }
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(to.get_device());
    copy(to.data_ptr(), staged, stream);
    buffer.free.record(stream);
    stack.resize(1);
  }

 private:
  struct Buffer {
    at::Tensor memory;
    c10::Event free{c10::kCUDA};
  };

  /// It takes less time in order than a second stream may cost every graph of the process.
  static bool is_small(const at::Tensor& tensor) {
    return tensor.nbytes() <= std::size_t{1} << 20U;
  }

  cudaStream_t side_ = nullptr;
  std::array<Buffer, 2> buffers_;
  std::size_t calls_ = 0;
};

}  // namespace reprise::detail
