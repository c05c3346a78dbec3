#pragma once

#include <ATen/cuda/PinnedMemoryAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>

#include "reprise/cuda/kernel_launch.hpp"
#include "reprise/cuda/ptx.hpp"

namespace reprise::detail {

/// How long a kernel waits for the host at most. The host may itself be waiting for that stream.
inline constexpr std::chrono::nanoseconds longest_hold = std::chrono::milliseconds{10};

/// A number in pinned memory by which the host tells kernels that they need wait no longer.
class Tickets {
 public:
  Tickets() : memory_(at::cuda::getPinnedMemoryAllocator()->allocate(sizeof(std::uint64_t))) {
    release();
  }
  Tickets(Tickets&&) = delete;
  ~Tickets() { release(); }

  /// A kernel waits until the number at the `address` has reached its ticket.
  std::uint64_t take() { return latest_ = ++issued(); }
  [[nodiscard]] void* address() const { return memory_.get(); }
  void release() const { std::atomic_ref{*static_cast<std::uint64_t*>(address())}.store(latest_); }

 private:
  /// Tickets keep rising, so a kernel that runs late is not held by the next user of the memory.
  static std::atomic<std::uint64_t>& issued() {
    static std::atomic<std::uint64_t> count = 0;
    return count;
  }

  c10::DataPtr memory_;
  std::uint64_t latest_ = issued();
};

/// Holds up a stream until the host lets it go on.
class StreamGate {
 public:
  explicit StreamGate(c10::cuda::CUDAStream stream) : stream_(stream) {}

  void hold() {
    const c10::cuda::CUDAGuard on_device{stream_.device_index()};
    void* address = tickets_.address();
    std::uint64_t ticket = tickets_.take();
    std::int64_t patience = longest_hold.count();
    std::array<void*, 3> arguments{static_cast<void*>(&address), &ticket, &patience};
    KernelLaunch{ptx_function(source, "reprise_gate"), {}, {}, arguments.data()}.enqueue(stream_);
  }

  void release() const { tickets_.release(); }

 private:
  static constexpr const char* source = R"(
    .version 6.3
    .target sm_50
    .address_size 64
    .visible .entry reprise_gate(.param .u64 address, .param .u64 ticket, .param .u64 patience) {
      .reg .u64 %place, %wanted, %released, %now, %deadline;
      .reg .pred %waits;
      ld.param.u64 %place, [address];
      ld.param.u64 %wanted, [ticket];
      ld.param.u64 %deadline, [patience];
      mov.u64 %now, %globaltimer;
      add.u64 %deadline, %deadline, %now;
    again:
      ld.volatile.u64 %released, [%place];
      mov.u64 %now, %globaltimer;
      setp.lt.u64 %waits, %released, %wanted;
      setp.lt.and.u64 %waits, %now, %deadline, %waits;
      @%waits bra again;
      ret;
    })";

  c10::cuda::CUDAStream stream_;
  Tickets tickets_;
};

}  // namespace reprise::detail
