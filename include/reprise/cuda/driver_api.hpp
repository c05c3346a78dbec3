#pragma once

// The functions of CUDA's driver that reprise calls. They are looked up and never linked, so a
// program still starts on a machine without a driver.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string_view>

#include "reprise/cuda/status.hpp"

namespace reprise::detail {

/// The driver's function `name` as CUDA `version` defined it, or null if the driver lacks it.
template <class Function>
Function* find_driver_function(const char* name, int version) noexcept {
  void* address = nullptr;
  cudaDriverEntryPointQueryResult found{};
  const bool answered = succeeded(
      cudaGetDriverEntryPointByVersion(name, &address, version, cudaEnableDefault, &found));
  return answered && found == cudaDriverEntryPointSuccess ? reinterpret_cast<Function*>(address)
                                                          : nullptr;
}

/// One function of the driver. Calling it throws if the driver reports a failure.
template <class Function>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name)
      : function_(find_driver_function<Function>(name, 12000)) {
    if (function_ == nullptr)
      raise(Errc::no_cuda, "the NVIDIA driver has no function ", name, "; update the driver");
  }

  /// `action` completes the message "could not ...". The driver's codes are also the runtime's.
  template <class... Arguments>
  void operator()(std::string_view action, Arguments... arguments) const {
    check_cuda(static_cast<cudaError_t>(function_(arguments...)), action);
  }

 private:
  Function* function_;
};

/// What it takes to load and launch compiled kernels. The runtime library can do that itself only
/// from CUDA 12.8 on, and libtorch is also built for CUDA 12.6.
struct Driver {
  DriverFunction<decltype(cuCtxGetCurrent)> current_context{"cuCtxGetCurrent"};
  DriverFunction<decltype(cuLibraryLoadData)> load_library{"cuLibraryLoadData"};
  DriverFunction<decltype(cuLibraryUnload)> unload_library{"cuLibraryUnload"};
  DriverFunction<decltype(cuLibraryGetKernel)> get_kernel{"cuLibraryGetKernel"};
  DriverFunction<decltype(cuKernelGetFunction)> get_function{"cuKernelGetFunction"};
  DriverFunction<decltype(cuFuncGetAttribute)> get_attribute{"cuFuncGetAttribute"};
  DriverFunction<decltype(cuFuncSetAttribute)> set_attribute{"cuFuncSetAttribute"};
  DriverFunction<decltype(cuLaunchKernelEx)> launch{"cuLaunchKernelEx"};
  DriverFunction<decltype(cuGraphAddKernelNode)> add_node{"cuGraphAddKernelNode"};
  DriverFunction<decltype(cuGraphExecKernelNodeSetParams)> set_node{
      "cuGraphExecKernelNodeSetParams"};
  DriverFunction<decltype(cuTensorMapEncodeTiled)> encode_boxes{"cuTensorMapEncodeTiled"};
  DriverFunction<decltype(cuTensorMapEncodeIm2col)> encode_windows{"cuTensorMapEncodeIm2col"};
};

/// The driver, ready for calls from this thread on its current device.
inline const Driver& driver() {
  static const Driver functions;
  // The runtime gives a new thread its context at the first call that needs one. The driver does
  // not.
  CUcontext context = nullptr;
  functions.current_context("find the current context", &context);
  if (context == nullptr) {
    int device = 0;
    check_cuda(cudaGetDevice(&device), "find the current device");
    check_cuda(cudaSetDevice(device), "set the current device");
  }
  return functions;
}

}  // namespace reprise::detail
