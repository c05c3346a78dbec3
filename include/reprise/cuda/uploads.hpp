#pragma once

// A copy from the CPU comes after all earlier work of its stream, and mostly makes the host wait
// for that. So the host could not prepare a step while the one before is still running. Here it
// waits only for a copy to a buffer apart: a pinned one if the tensor is small, and otherwise one
// on the device, which another stream fills.

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>

#include <array>
#include <cstddef>
#include <cstring>
#include <map>
#include <utility>

#include "reprise/core/once.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/cuda/stream.hpp"

namespace reprise::detail {

/// Its owner serializes the calls.
class Uploads {
 public:
  /// Does `to.copy_(from)` for two tensors with the same adjacent bytes, unless libtorch's own copy
  /// is as good. `position` counts the uploads of one call. Tells whether it has made the copy.
  bool copy(std::size_t position, const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
    // A small copy takes less time in order than a second stream may cost every graph.
    const bool is_small = to.nbytes() <= std::size_t{1} << 20U;
    if (is_small && non_blocking) return false;
    const c10::cuda::CUDAGuard on_device{to.device()};
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    Ring& ring = rings_[{position, is_small}];
    Buffer& buffer = ring.buffers.at(ring.uses++ % ring.buffers.size());
    if (!buffer.memory.defined() || buffer.memory.nbytes() < to.nbytes()) {
      for (Buffer& each : ring.buffers) each.grow(to, is_small, stream);
    }
    buffer.free.synchronize();

    const auto enqueue = [&](void* target, const void* source, cudaStream_t on) {
      check_cuda(cudaMemcpyAsync(target, source, to.nbytes(), cudaMemcpyDefault, on), "upload");
    };
    void* const staged = buffer.memory.data_ptr();
    if (is_small) {
      std::memcpy(staged, from.const_data_ptr(), to.nbytes());
    } else {
      cudaStream_t side = once_per_process<cudaStream_t>(
          c10::str(to.device()), [] { return new_stream(Priority::normal); });
      enqueue(staged, from.const_data_ptr(), side);
      check_cuda(cudaStreamSynchronize(side), "upload");
    }
    enqueue(to.data_ptr(), staged, stream);
    buffer.free.record(stream);
    return true;
  }

 private:
  struct Buffer {
    Buffer() = default;
    Buffer(Buffer&&) = delete;
    ~Buffer() {
      quietly([&] { free.synchronize(); });
    }

    void grow(const at::Tensor& like, bool is_pinned, c10::cuda::CUDAStream stream) {
      free.synchronize();
      const c10::InferenceMode ordinary{false};
      const auto options =
          is_pinned ? at::TensorOptions{}.pinned_memory(true) : at::device(like.device());
      memory = at::empty({static_cast<std::int64_t>(like.nbytes())}, options.dtype(at::kByte));
      // Earlier work of the stream may still use that memory.
      free.record(stream);
    }

    at::Tensor memory;
    c10::Event free{c10::kCUDA};
  };

  /// The buffers take turns, so the host can be two calls ahead of the device.
  struct Ring {
    std::array<Buffer, 2> buffers;
    std::size_t uses = 0;
  };

  std::map<std::pair<std::size_t, bool>, Ring> rings_;
};

}  // namespace reprise::detail
