#pragma once

// libtorch's NCCL backend, where it is compiled in.

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <cstdlib>
#include <memory>

#include "reprise/cuda/backend.hpp"

#if REPRISE_HAS_CUDA && defined(USE_C10D_NCCL)
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
namespace reprise::detail {
using NcclBackend = c10d::ProcessGroupNCCL;
inline constexpr bool nccl_needs_device = false;
}  // namespace reprise::detail
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
namespace reprise::detail {
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
/// This one refuses every collective until it is bound to a device, which connects the ranks.
inline constexpr bool nccl_needs_device = true;
}  // namespace reprise::detail
#endif
#endif

namespace reprise::detail {

using StorePointer = c10::intrusive_ptr<c10d::Store>;

#if REPRISE_HAS_CUDA && defined(USE_C10D_NCCL)
inline constexpr bool has_nccl = true;

inline std::shared_ptr<c10d::Backend> make_nccl(const StorePointer& store, int rank, int size,
                                                std::chrono::milliseconds timeout) {
  // Registering a graph's buffers involves every rank, and one rank may capture alone.
  setenv("NCCL_GRAPH_REGISTER", "0", /*overwrite=*/0);  // NOLINT(concurrency-mt-unsafe)
  auto options = NcclBackend::Options::create();
  options->timeout = timeout;
  const auto owner = c10::make_intrusive<NcclBackend>(store, rank, size, options);
  if constexpr (nccl_needs_device) {
    owner->setBoundDeviceId(c10::Device{at::kCUDA, c10::cuda::current_device()});
  }
  return {owner.get(), [owner](c10d::Backend* backend) { quietly([&] { backend->shutdown(); }); }};
}
#else
inline constexpr bool has_nccl = false;

inline std::shared_ptr<c10d::Backend> make_nccl(const StorePointer& /*store*/, int /*rank*/,
                                                int /*size*/,
                                                std::chrono::milliseconds /*timeout*/) {
  raise(Errc::library_not_found,
        "this program was compiled without NCCL; define USE_C10D_NCCL with libtorch's nccl.h in "
        "reach, or use Gloo");
}
#endif

}  // namespace reprise::detail
