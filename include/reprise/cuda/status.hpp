#pragma once

#include "reprise/core/config.hpp"
#include "reprise/core/result.hpp"

#if REPRISE_HAS_CUDA
#include <c10/cuda/CUDAFunctions.h>
#include <cuda_runtime_api.h>
#endif

namespace reprise::detail {

/// Throws `no_cuda`, with the reason, unless this program can make graphs and launch kernels.
inline void require_cuda(std::string_view who) {
#if REPRISE_HAS_CUDA
  if (c10::cuda::device_count() > 0) return;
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
