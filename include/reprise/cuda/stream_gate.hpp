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

/// Holds up a stream until the host lets it go on.
class StreamGate {
 public:
  explicit StreamGate(c10::cuda::CUDAStream stream)
      : stream_(stream),
        memory_(at::cuda::getPinnedMemoryAllocator()->allocate(sizeof(std::uint64_t))),
        ticket_(tickets().load()) {
    release();
  }
  StreamGate(StreamGate&&) = delete;
  ~StreamGate() { release(); }

  void hold() {
    const c10::cuda::CUDAGuard on_device{stream_.device_index()};
    ticket_ = ++tickets();
    void* address = memory_.get();
    std::int64_t patience = longest_hold.count();
    std::array<void*, 3> arguments{static_cast<void*>(&address), &ticket_, &patience};
    KernelLaunch{ptx_function(source, "reprise_gate"), {}, {}, arguments.data()}.enqueue(stream_);
  }

  void release() { std::atomic_ref{*static_cast<std::uint64_t*>(memory_.get())}.store(ticket_); }

 private:
  /// Tickets keep rising, so a kernel that runs late is not held by the next gate in its memory.
  static std::atomic<std::uint64_t>& tickets() {
    static std::atomic<std::uint64_t> latest = 0;
    return latest;
  }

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
  /// Holds the latest ticket that has been released.
  c10::DataPtr memory_;
  std::uint64_t ticket_;
};

}  // namespace reprise::detail
