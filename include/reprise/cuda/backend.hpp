#pragma once

// What code that also compiles without CUDA may use of this folder. The other headers here, but for
// driver.hpp, need CUDA's.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <vector>

#include "reprise/core/config.hpp"
#include "reprise/core/stream.hpp"

#if REPRISE_HAS_CUDA
#include "reprise/cuda/allocator.hpp"
#include "reprise/cuda/gap_probe.hpp"
#include "reprise/cuda/launch_order.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/cuda/stream.hpp"
#include "reprise/cuda/uploads.hpp"
#else
namespace reprise {
namespace detail {

[[noreturn]] inline void require_cuda(std::string_view who) {
  raise(Errc::no_cuda, who,
        " needs CUDA, but this program was compiled without it (a CPU-only or ROCm libtorch, or no "
        "CUDA headers in reach); build against a CUDA libtorch with the toolkit's headers");
}

inline bool is_capturing(c10::Device /*device*/) { return false; }

/// All work is done when its call returns.
struct LaunchOrder {
  void join(c10::Device /*device*/) {}
  void drain() {}
};

struct Uploads {
  static bool copy(std::size_t /*position*/, const at::Tensor& /*to*/, const at::Tensor& /*from*/,
                   bool /*non_blocking*/) {
    return false;
  }
};

/// There is no stream that a body could use by itself.
struct GapProbe {
  explicit GapProbe(c10::Stream /*stream*/) {}
  void load() const {}
  void open(std::size_t /*index*/) {}
  void close() {}
  void discard(std::size_t /*index*/) {}
  std::vector<std::size_t> suspects() { return {}; }
};

}  // namespace detail

inline Result<Stream> Stream::create(c10::Device device, Priority /*priority*/) {
  return detail::attempt(Errc::cuda_error, "Stream::create", [&]() -> Stream {
    detail::require_cuda_type(device, "Stream::create");
    detail::require_cuda("Stream::create");
  });
}

}  // namespace reprise
#endif
