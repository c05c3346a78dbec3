#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "reprise/core/config.hpp"
#include "reprise/core/result.hpp"

#if REPRISE_HAS_CUDA
struct CUstream_st;  // What a cudaStream_t points to.
#endif

namespace reprise {

/// When both have kernels waiting, the GPU starts those of a `high` stream first.
enum class Priority : std::uint8_t { normal, high };

namespace detail {

struct EndLease {
  void operator()(std::atomic<bool>* taken) const noexcept { taken->store(false); }
};

/// Holds the flag that keeps a created stream from being handed out again.
using StreamLease = std::unique_ptr<std::atomic<bool>, EndLease>;

/// `device` with its index filled in. Throws unless it exists.
inline c10::Device existing_device(c10::Device device, std::string_view who) {
  const int count = c10::impl::hasDeviceGuardImpl(device.type())
                        ? c10::impl::VirtualGuardImpl{device.type()}.deviceCount()
                        : 0;
  if (count == 0 && device.is_cuda()) {
    raise(Errc::no_cuda, who,
          " needs a CUDA device and libtorch sees none; check the driver, CUDA_VISIBLE_DEVICES and "
          "that libtorch_cuda is linked");
  }
  if (count == 0 || device.index() >= count) {
    raise(Errc::invalid_argument, who, " was given ", device, ", but libtorch sees ", count,
          " of that type; name a device that exists");
  }
  return device.has_index() ? device : c10::impl::VirtualGuardImpl{device.type()}.getDevice();
}

inline void require_cuda_type(c10::Device device, std::string_view who) {
  if (device.is_cuda()) return;
  raise(Errc::invalid_argument, who, " was given ", device,
        ", which is not a CUDA device; Stream::from_pool takes any device");
}

}  // namespace detail

/// A queue of work on a device. It moves; the `c10::Stream` that it converts to is a view, and
/// copies. A device without an index means the current one. Members that call CUDA come
/// with cuda/backend.hpp.
class Stream {
 public:
  /// A CUDA stream that no other live `Stream` has, and that does not synchronize with the default
  /// stream. Destroying the `Stream` neither waits for its work nor cancels it.
  [[nodiscard]] static inline Result<Stream> create(c10::Device device = c10::kCUDA,
                                                    Priority priority = Priority::normal);

  /// The next stream of libtorch's pool, which hands out the same 32 in turn to all who ask.
  /// For the CPU it is the only stream there is, on which scopes and events do nothing.
  [[nodiscard]] static Result<Stream> from_pool(c10::Device device = c10::kCUDA,
                                                Priority priority = Priority::normal) {
    return detail::attempt(Errc::cuda_error, "Stream::from_pool", [&] {
      if (device.is_cpu()) return Stream{c10::Stream{c10::Stream::DEFAULT, device}, nullptr};
      const c10::Device found = detail::existing_device(device, "Stream::from_pool");
      const c10::impl::VirtualGuardImpl backend{found.type()};
      return Stream{backend.getStreamFromGlobalPool(found, priority == Priority::high), nullptr};
    });
  }

#if REPRISE_HAS_CUDA
  /// Borrows a `cudaStream_t` of `device`, which its owner must keep alive.
  [[nodiscard]] static inline Result<Stream> from_handle(CUstream_st* handle,
                                                         c10::Device device = c10::kCUDA);

  /// The `cudaStream_t`, for launches of your own. Null for a stream that is not CUDA's.
  [[nodiscard]] inline CUstream_st* handle() const;
#endif

  operator c10::Stream() const noexcept { return stream_; }
  [[nodiscard]] c10::Device device() const noexcept { return stream_.device(); }

  /// Blocks the host until all work on the stream has finished.
  [[nodiscard]] Result<void> synchronize() const {
    return detail::attempt(Errc::cuda_error, "could not synchronize with a stream",
                           [&] { stream_.synchronize(); });
  }

 private:
  Stream(c10::Stream stream, detail::StreamLease lease) noexcept
      : stream_(stream), lease_(std::move(lease)) {}

  c10::Stream stream_;
  detail::StreamLease lease_;
};

}  // namespace reprise
