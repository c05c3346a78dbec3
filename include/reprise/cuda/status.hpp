#pragma once

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include "reprise/core/result.hpp"
#include "reprise/core/teardown.hpp"
#include "reprise/cuda/driver.hpp"

namespace reprise::detail {

/// 0 if there is none.
inline int driver_version() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess) (void)cudaGetLastError();
  return driver;
}

/// Throws `no_cuda` if there is a driver, and it is older than `needed`.
inline void require_driver(int needed, std::string_view who, std::string_view reason) {
  if (const auto message = driver_too_old(driver_version(), needed, who, reason)) {
    raise(Errc::no_cuda, *message);
  }
}

/// Lets this thread make calls that CUDA forbids while any capture is under way.
struct RelaxedCaptureMode : c10::cuda::CUDAStreamCaptureModeGuard {
  [[nodiscard]] RelaxedCaptureMode() : CUDAStreamCaptureModeGuard(cudaStreamCaptureModeRelaxed) {}
};

/// Drops libtorch's warnings on this thread while it lives.
class Muted : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}

  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

/// Throws `no_cuda`, with the reason, unless this program can use a GPU.
inline void require_cuda(std::string_view who) {
  if (c10::cuda::device_count() > 0) return;
  // With too old a driver libtorch only warns, once, and then counts no device.
  require_driver(driver_for_runtime(CUDART_VERSION), who, "libtorch's CUDA runtime");
  raise(Errc::no_cuda, who,
        " needs a CUDA device and libtorch sees none; check the driver and CUDA_VISIBLE_DEVICES");
}

/// What the user can do about `status`, beginning with a semicolon, or nothing.
[[gnu::cold]] inline const char* remedy_for(cudaError_t status) {
  switch (status) {
    case cudaErrorMemoryAllocation:
      return "; free device memory, or use smaller inputs";
    case cudaErrorAssert:
    case cudaErrorIllegalAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorLaunchFailure:
      return "; an earlier kernel has failed, so this process cannot use the GPU any more. To find "
             "its operator, run the program with REPRISE_DISABLE=1 and CUDA_LAUNCH_BLOCKING=1";
    default:
      return "";
  }
}

[[noreturn, gnu::cold]] inline void raise_cuda(cudaError_t status, std::string_view action) {
  (void)cudaGetLastError();  // Otherwise libtorch's next kernel check reports this as its own.
  throw Exception{
      Error{status == cudaErrorMemoryAllocation ? Errc::out_of_memory : Errc::cuda_error,
            c10::str("could not ", action, ": ", cudaGetErrorString(status), " (",
                     cudaGetErrorName(status), ")", remedy_for(status)),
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

/// A stream that cannot be asked counts as capturing.
inline bool is_capturing(cudaStream_t stream) noexcept {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  return !succeeded(cudaStreamIsCapturing(stream, &status)) ||
         status != cudaStreamCaptureStatusNone;
}

/// Whether the current stream of `device` is being captured, by this library or by hand.
inline bool is_capturing(c10::Device device) {
  if (!device.is_cuda()) return false;
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device.index());
  Teardown::watch_thread();
  return is_capturing(stream);
}

}  // namespace reprise::detail
