#pragma once

// The members of `Stream` that call CUDA.

#include <atomic>
#include <deque>
#include <mutex>
#include <string_view>
#include <utility>

#include "reprise/core/config.hpp"
#include "reprise/core/stream.hpp"
#include "reprise/cuda/status.hpp"

#if REPRISE_HAS_CUDA
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#endif

namespace reprise {
namespace detail {

inline c10::Device existing_cuda_device(c10::Device device, std::string_view who) {
  if (!device.is_cuda()) {
    raise(Errc::invalid_argument, who, " was given ", device,
          ", which is not a CUDA device; Stream::from_pool takes any device");
  }
  require_cuda(who);
  return existing_device(device, who);
}

#if REPRISE_HAS_CUDA
/// Every stream that `Stream::create` has made. None is ever destroyed: libtorch's allocator
/// remembers the streams of its blocks, and records events on them long after their owner has gone.
class CreatedStreams {
 public:
  static CreatedStreams& instance() {
    static auto* const streams = new CreatedStreams;  // Outlives every static `Stream`.
    return *streams;
  }

  /// Prefers the oldest stream, since each one that is used gathers cached blocks and workspaces.
  std::pair<c10::Stream, StreamLease> lease(c10::DeviceIndex device, Priority priority) {
    const c10::cuda::CUDAGuard on_device{device};
    const std::scoped_lock lock{mutex_};
    Slot& slot = free_slot(device, priority);
    const c10::Stream stream = c10::cuda::getStreamFromExternal(slot.handle, device);
    slot.taken = true;
    return {stream, StreamLease{&slot.taken}};
  }

 private:
  struct Slot {
    cudaStream_t handle = nullptr;
    c10::DeviceIndex device = 0;
    Priority priority = Priority::normal;
    std::atomic<bool> taken = false;
  };

  /// A stream that was a branch of a capture stays part of it until the whole capture ends.
  static bool outside_capture(cudaStream_t handle) noexcept {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    return succeeded(cudaStreamIsCapturing(handle, &status)) &&
           status == cudaStreamCaptureStatusNone;
  }

  static cudaStream_t make_stream(Priority priority) {
    int least = 0;
    int greatest = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&least, &greatest), "read the stream priorities");
    cudaStream_t handle = nullptr;
    check_cuda(cudaStreamCreateWithPriority(&handle, cudaStreamNonBlocking,
                                            priority == Priority::high ? greatest : least),
               "create a stream");
    return handle;
  }

  Slot& free_slot(c10::DeviceIndex device, Priority priority) {
    for (Slot& slot : slots_) {
      if (!slot.taken && slot.device == device && slot.priority == priority &&
          outside_capture(slot.handle)) {
        return slot;
      }
    }
    cudaStream_t handle = make_stream(priority);
    Slot& slot = slots_.emplace_back();
    slot.handle = handle;
    slot.device = device;
    slot.priority = priority;
    return slot;
  }

  std::mutex mutex_;
  std::deque<Slot> slots_;
};
#endif

}  // namespace detail

inline Result<Stream> Stream::create(c10::Device device, [[maybe_unused]] Priority priority) {
  return detail::attempt(Errc::cuda_error, "Stream::create", [&]() -> Stream {
    [[maybe_unused]] const auto found = detail::existing_cuda_device(device, "Stream::create");
#if REPRISE_HAS_CUDA
    auto [stream, lease] = detail::CreatedStreams::instance().lease(found.index(), priority);
    return {stream, std::move(lease)};
#else
    __builtin_unreachable();  // Without CUDA no device passes the check above.
#endif
  });
}

#if REPRISE_HAS_CUDA
inline Result<Stream> Stream::from_handle(cudaStream_t handle, c10::Device device) {
  return detail::attempt(Errc::cuda_error, "Stream::from_handle", [&]() -> Stream {
    const c10::DeviceIndex index =
        detail::existing_cuda_device(device, "Stream::from_handle").index();
    // libtorch would take the odd value of cudaStreamLegacy for the number of a pooled stream.
    if (handle == nullptr || handle == cudaStreamLegacy) {
      return {c10::cuda::getDefaultCUDAStream(index), nullptr};
    }
    return {c10::cuda::getStreamFromExternal(handle, index), nullptr};
  });
}

inline cudaStream_t Stream::handle() const {
  return device().is_cuda() ? c10::cuda::CUDAStream{stream_}.stream() : nullptr;
}
#endif

}  // namespace reprise
