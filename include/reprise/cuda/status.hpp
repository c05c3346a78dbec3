#pragma once

#include "reprise/core/config.hpp"
#include "reprise/core/result.hpp"
#include "reprise/cuda/driver.hpp"

#if REPRISE_HAS_CUDA
#include <c10/cuda/CUDAFunctions.h>
#include <cuda_runtime_api.h>
#endif

namespace reprise::detail {

#if REPRISE_HAS_CUDA
/// Throws `no_cuda` if there is a driver, and it is older than `needed`.
inline void require_driver(int needed, std::string_view who, std::string_view reason) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess) (void)cudaGetLastError();
  if (const auto message = driver_too_old(driver, needed, who, reason)) {
    raise(Errc::no_cuda, *message);
  }
}
#endif

/// Drops libtorch's warnings on this thread while it lives.
class Muted : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}

  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

/// Throws `no_cuda`, with the reason, unless this program can use a GPU.
inline void require_cuda(std::string_view who) {
#if REPRISE_HAS_CUDA
  if (c10::cuda::device_count() > 0) return;
  // With too old a driver libtorch only warns, once, and then counts no device.
  require_driver(driver_for_runtime(CUDART_VERSION), who, "libtorch's CUDA runtime");
  raise(Errc::no_cuda, who,
        " needs a CUDA device and libtorch sees none; check the driver and CUDA_VISIBLE_DEVICES");
#else
  raise(Errc::no_cuda, who,
        " needs CUDA, but this program was compiled without it (a CPU-only or ROCm libtorch, or no "
        "CUDA headers in reach); build against a CUDA libtorch with the toolkit's headers");
#endif
}

#if REPRISE_HAS_CUDA
[[noreturn, gnu::cold]] inline void raise_cuda(cudaError_t status, std::string_view action) {
  (void)cudaGetLastError();  // Otherwise libtorch's next kernel check reports this as its own.
  throw Exception{
      Error{status == cudaErrorMemoryAllocation ? Errc::out_of_memory : Errc::cuda_error,
            c10::str("could not ", action, ": ", cudaGetErrorString(status), " (",
                     cudaGetErrorName(status), ")"),
            status}};
}

/// Throws unless `status` is success. `action` completes "could not ...".
inline void check_cuda(cudaError_t status, std::string_view action) {
  if (status != cudaSuccess) raise_cuda(status, action);
}

/// Whether `status` is success; a failure is cleared, so that libtorch does not trip over it.
inline bool succeeded(cudaError_t status) noexcept {
  if (status != cudaSuccess) (void)cudaGetLastError();
  return status == cudaSuccess;
}
#endif

}  // namespace reprise::detail
