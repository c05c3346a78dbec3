#pragma once

// From compiled source to kernels that can be launched.

#include <c10/core/Device.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ArrayRef.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/codegen/card.hpp"
#include "reprise/core/once.hpp"
#include "reprise/cuda/driver_api.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/kernel/compiler.hpp"
#include "reprise/torch/process.hpp"

namespace reprise::detail {

/// Loaded kernels, which serve every device of their architecture. They are unloaded with the last
/// copy of this object, so one has to outlive each graph and each launch that uses them.
class Module {
 public:
  Module(const CompiledSource& compiled, c10::DeviceIndex device)
      : has_variables_(compiled.has_variables) {
    require_driver(driver_for_kernel(nvrtc().release, compiled.is_ptx), "a compiled kernel",
                   c10::str(compiled.is_ptx ? "the PTX of " : "the cubin of ", nvrtc().path));
    const c10::cuda::CUDAGuard on_device{device};
    const RelaxedCaptureMode relaxed;
    CUlibrary library = nullptr;
    driver().load_library("load a compiled kernel", &library, compiled.image.data(), nullptr,
                          nullptr, 0U, nullptr, nullptr, 0U);
    library_.reset(library, [](CUlibrary loaded) {
      CaptureLock::when_idle([loaded] {
        const RelaxedCaptureMode later;
        driver().unload_library("unload a kernel", loaded);
      });
    });
    for (const std::string& symbol : compiled.symbols)
      driver().get_kernel("load the kernel " + symbol, &kernels_.emplace_back(), library,
                          symbol.c_str());
  }

  /// The kernel of the `index`th name expression, loaded on the current device. Loading may wait
  /// for the device.
  [[nodiscard]] CUfunction function(std::size_t index) const {
    const RelaxedCaptureMode relaxed;
    CUfunction loaded = nullptr;
    driver().get_function("load a compiled kernel", &loaded, kernels_.at(index));
    return loaded;
  }

  [[nodiscard]] bool has_variables() const noexcept { return has_variables_; }

 private:
  std::shared_ptr<void> library_;
  std::vector<CUkernel> kernels_;
  bool has_variables_;
};

inline int device_attribute(cudaDeviceAttr attribute, c10::DeviceIndex device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "query the device");
  return value;
}

inline int architecture_of(c10::DeviceIndex device) {
  return (10 * device_attribute(cudaDevAttrComputeCapabilityMajor, device)) +
         device_attribute(cudaDevAttrComputeCapabilityMinor, device);
}

inline Card card_of(c10::DeviceIndex device) {
  return {.architecture = architecture_of(device),
          .processors = device_attribute(cudaDevAttrMultiProcessorCount, device),
          .shared_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          .clusters = device_attribute(cudaDevAttrClusterLaunch, device) != 0,
          .float64_slowdown = device_attribute(cudaDevAttrSingleToDoublePrecisionPerfRatio, device),
          .cache_bytes = device_attribute(cudaDevAttrL2CacheSize, device)};
}

/// Loads a module once for each source, names and architecture, and never unloads it, since it may
/// have variables. `names` are name expressions such as `copy<32>`. May be called from any thread,
/// and during a stream capture.
inline const Module& load_module(std::string_view source, c10::ArrayRef<std::string> names,
                                 c10::DeviceIndex device) {
  const int architecture = architecture_of(device);
  const StoreKey<CompiledSource> key = kernel_key(source, names, architecture);
  return once_per_process<Module>(
      key.name, [&] { return Module{find_or_compile(key, source, names, architecture), device}; });
}

}  // namespace reprise::detail
