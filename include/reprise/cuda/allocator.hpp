#pragma once

// What reprise needs from libtorch's caching allocator.

#include <ATen/Context.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "reprise/cuda/status.hpp"
#include "reprise/torch/range.hpp"

namespace reprise::detail {

namespace allocator = c10::cuda::CUDACachingAllocator;
using PoolId = c10::MempoolId_t;

inline void require_native_allocator() {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  if (allocator::name() != "native") {
    raise(Errc::capture_failed,
          "graphs need libtorch's own caching allocator, but this process uses ", allocator::name(),
          "; remove the backend from PYTORCH_CUDA_ALLOC_CONF, or the call that installs it");
  }
  // `isEnabled` knows only of calls to `enable`, and not of the environment variable.
  if (!allocator::isEnabled() || c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true) {
    raise(Errc::capture_failed,
          "graphs need libtorch's caching allocator, but its caching is off in this process; unset "
          "PYTORCH_NO_CUDA_MEMORY_CACHING, and do not call CUDACachingAllocator::enable(false)");
  }
}

struct BlockEvent {
  Range block;
  const void* stream;
  bool allocated;  ///< Or else freed.
};

/// Reports every thread's allocations and frees while it lives, under the allocator's lock.
/// There is one at a time.
class AllocationListener {
 public:
  [[nodiscard]] explicit AllocationListener(std::function<void(const BlockEvent&)> listener)
      : listener_(std::move(listener)) {
    // A tracker cannot be detached, so one stays for good and mostly finds nobody listening.
    static const bool attached = (allocator::attachAllocatorTraceTracker(&track), true);
    (void)attached;
    current() = this;
  }
  AllocationListener(AllocationListener&&) = delete;
  ~AllocationListener() {
    const std::scoped_lock lock{mutex()};
    current() = nullptr;
  }

 private:
  static void track(const allocator::TraceEntry& entry) {
    if (current().load(std::memory_order_relaxed) == nullptr) return;
    const bool allocated = entry.action_ == allocator::TraceEntry::ALLOC;
    if (!allocated && entry.action_ != allocator::TraceEntry::FREE_REQUESTED) return;
    const std::scoped_lock lock{mutex()};
    if (AllocationListener* self = current()) {
      self->listener_({{entry.addr_, entry.addr_ + entry.size_}, entry.stream_, allocated});
    }
  }
  static std::atomic<AllocationListener*>& current() {
    static std::atomic<AllocationListener*> listener = nullptr;
    return listener;
  }
  static std::mutex& mutex() {
    static auto* const instance = new std::mutex;
    return *instance;
  }

  std::function<void(const BlockEvent&)> listener_;
};

/// The device memory that a private pool has reserved.
inline std::vector<Range> segments_of(PoolId pool) {
  std::vector<Range> ranges;
  for (const auto& segment : allocator::snapshot(pool).segments) {
    if (segment.owner_private_pool_id != pool) continue;
    ranges.push_back({segment.address, segment.address + segment.total_size});
  }
  return ranges;
}

/// Gives the memory of a released pool back to the driver. A pool in which the user still has
/// tensors is tried again with the next one. The caller holds the `CaptureLock`.
inline void return_to_driver(PoolId pool) {
  static auto* const waiting = new std::vector<PoolId>;
  if (waiting->size() >= 16) waiting->erase(waiting->begin());
  waiting->push_back(pool);
  std::erase_if(*waiting, [](PoolId id) {
    allocator::emptyCache(id);
    return segments_of(id).empty();
  });
}

/// Memory apart from the allocator's cache and from a graph's pool, which goes back to the driver
/// with this object. It must outlive its tensors.
class ScratchPool {
 public:
  ScratchPool() = default;
  ScratchPool(ScratchPool&&) = delete;
  ~ScratchPool() {
    quietly([&] {
      for (int i = 0; i < uses_; ++i) allocator::releasePool(device_, id_);
      if (uses_ > 0) return_to_driver(id_);
    });
  }

  /// Runs `allocate` with this thread's allocations going to this pool.
  template <class F>
  auto with(c10::DeviceIndex device, F&& allocate) {
    open(device);
    const auto end = c10::make_scope_exit([&] { close(); });
    return std::forward<F>(allocate)();
  }

  /// The same in two steps.
  void open(c10::DeviceIndex device) {
    device_ = device;
    allocator::beginAllocateToPool(device, id_, [own = std::this_thread::get_id()](cudaStream_t) {
      return std::this_thread::get_id() == own;
    });
    ++uses_;
  }
  void close() const { allocator::endAllocateToPool(device_, id_); }

  [[nodiscard]] std::vector<Range> segments() const {
    return uses_ > 0 ? segments_of(id_) : std::vector<Range>{};
  }

 private:
  PoolId id_ = at::cuda::graph_pool_handle();
  c10::DeviceIndex device_ = 0;
  int uses_ = 0;
};

}  // namespace reprise::detail
