#pragma once

// The members of `Stream` that call CUDA.

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "reprise/core/stream.hpp"
#include "reprise/cuda/status.hpp"

namespace reprise {
namespace detail {

inline c10::Device existing_cuda_device(c10::Device device, std::string_view who) {
  require_cuda_type(device, who);
  require_cuda(who);
  return existing_device(device, who);
}

inline cudaStream_t new_stream(Priority priority) {
  int least = 0;
  int greatest = 0;
  check_cuda(cudaDeviceGetStreamPriorityRange(&least, &greatest), "read the stream priorities");
  cudaStream_t handle = nullptr;
  check_cuda(cudaStreamCreateWithPriority(&handle, cudaStreamNonBlocking,
                                          priority == Priority::high ? greatest : least),
             "create a stream");
  return handle;
}

/// No stream is ever destroyed: libtorch's allocator remembers the streams of its blocks, and
/// records events on them long after their owner has gone. The oldest free one is preferred, since
/// each one that is used gathers cached blocks and workspaces.
inline std::pair<c10::Stream, StreamLease> lease_stream(c10::DeviceIndex device,
                                                        Priority priority) {
  using Created = std::deque<std::pair<cudaStream_t, std::atomic<bool>>>;
  static auto* const mutex = new std::mutex;  // These outlive every static `Stream`.
  static auto* const by_kind = new std::map<std::pair<c10::DeviceIndex, Priority>, Created>;

  const c10::cuda::CUDAGuard on_device{device};
  const std::scoped_lock lock{*mutex};
  Created& created = (*by_kind)[{device, priority}];
  // A stream that was a branch of a capture stays part of it until the whole capture ends.
  const auto free = std::find_if(created.begin(), created.end(),
                                 [](auto& one) { return !one.second && !is_capturing(one.first); });
  auto& [handle, taken] =
      free != created.end() ? *free : created.emplace_back(new_stream(priority), false);
  const c10::Stream stream = c10::cuda::getStreamFromExternal(handle, device);
  taken = true;
  return {stream, StreamLease{&taken}};
}

}  // namespace detail

inline Result<Stream> Stream::create(c10::Device device, Priority priority) {
  return detail::attempt(Errc::cuda_error, "Stream::create", [&]() -> Stream {
    const auto found = detail::existing_cuda_device(device, "Stream::create");
    auto [stream, lease] = detail::lease_stream(found.index(), priority);
    return {stream, std::move(lease)};
  });
}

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

}  // namespace reprise
