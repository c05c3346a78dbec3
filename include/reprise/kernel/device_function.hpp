#pragma once

#include <c10/cuda/CUDAStream.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "reprise/codegen/templates/memory.hpp"
#include "reprise/cuda/kernel_launch.hpp"
#include "reprise/kernel/launch_config.hpp"
#include "reprise/kernel/module.hpp"

namespace reprise::detail {

/// Throws `compile_failed` unless `source` compiles and has the kernel `name`. With a GPU the
/// result is loaded and kept; without one it is only built, for a common architecture.
inline void check_compiles(std::string_view source, const std::string& name) {
  if (c10::cuda::device_count() > 0) {
    (void)load_module(source, {&name, 1}, c10::cuda::current_device());
  } else {
    (void)find_or_compile(source, {&name, 1}, 80);
  }
}

/// One `__global__` function, ready to launch on one device.
class DeviceFunction {
 public:
  DeviceFunction(std::string_view source, const std::string& name, c10::DeviceIndex device)
      : DeviceFunction(load_module(source, {&name, 1}, device), name, device) {}

  /// For the first kernel of `loaded`.
  DeviceFunction(Module loaded, const std::string& name, c10::DeviceIndex device)
      : loaded_(std::move(loaded)), device_(device) {
    const c10::cuda::CUDAGuard on_device{device};
    const RelaxedCaptureMode relaxed;
    function_ = loaded_.function(0);
    const auto attribute = [&](CUfunction_attribute which) {
      int value = 0;
      driver().get_attribute("load the kernel " + name, &value, which, function_);
      return value;
    };
    max_threads_ = attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    const int shared = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) -
                       attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
    driver().set_attribute("allow a kernel all shared memory", function_,
                           CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared);
    max_shared_bytes_ = static_cast<std::size_t>(shared);
  }

  [[nodiscard]] c10::DeviceIndex device() const noexcept { return device_; }
  [[nodiscard]] bool has_variables() const noexcept { return loaded_.has_variables(); }

  /// Throws where CUDA would refuse `config`, which would also break a capture.
  void check(const LaunchConfig& config, std::string_view name) const {
    const auto within = [](const Dim3& extents, std::int64_t least, const Dim3& most) {
      return extents.x >= least && extents.y >= least && extents.z >= least &&
             extents.x <= most.x && extents.y <= most.y && extents.z <= most.z;
    };
    constexpr Dim3 max_grid{INT32_MAX, 65535, 65535};
    constexpr Dim3 max_block{1024, 1024, 64};
    const Dim3& block = config.block;
    if (!within(config.grid, 0, max_grid)) {
      raise(Errc::invalid_argument, "the grid of `", name, "` is ", config.grid,
            "; keep it between 0 and ", max_grid);
    }
    if (!within(block, 1, max_block) || block.x * block.y * block.z > max_threads_) {
      raise(Errc::invalid_argument, "the block of `", name, "` is ", block, "; give it 1 to ",
            max_threads_, " threads, within ", max_block);
    }
    if (config.shared_bytes > max_shared_bytes_) {
      raise(Errc::invalid_argument, "`", name, "` asks for ", config.shared_bytes,
            " bytes of shared memory; this device can give it ", max_shared_bytes_);
    }
  }

  /// Enqueues on the device's current stream.
  void launch(const LaunchConfig& config, void** parameters) const {
    const auto narrow = [](const Dim3& extents) {
      return dim3{static_cast<unsigned>(extents.x), static_cast<unsigned>(extents.y),
                  static_cast<unsigned>(extents.z)};
    };
    const c10::cuda::CUDAGuard on_device{device_};
    KernelLaunch{function_, narrow(config.grid), narrow(config.block), parameters,
                 static_cast<unsigned>(config.shared_bytes)}
        .enqueue(c10::cuda::getCurrentCUDAStream(device_));
  }

  /// The same for a `node`. A kernel that waits for the one before it by itself may start `early`.
  void launch(const KernelLaunch& node, bool early) const {
    node.enqueue(c10::cuda::getCurrentCUDAStream(device_),
                 early && architecture_of(device_) >= early_start_architecture);
  }

  /// A launch as a graph's node.
  [[nodiscard]] KernelLaunch node(std::int64_t blocks, int threads, void** parameters,
                                  std::size_t shared_bytes = 0) const {
    return {function_, dim3{static_cast<unsigned>(blocks)}, dim3{static_cast<unsigned>(threads)},
            parameters, static_cast<unsigned>(shared_bytes)};
  }

 private:
  Module loaded_;
  CUfunction function_ = nullptr;
  std::size_t max_shared_bytes_ = 0;
  int max_threads_ = 0;
  c10::DeviceIndex device_;
};

}  // namespace reprise::detail
