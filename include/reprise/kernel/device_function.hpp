#pragma once

// What Kernel and Elementwise share: one compiled function, and the tensors it may be given.

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <cstdint>
#include <forward_list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "reprise/core/config.hpp"
#include "reprise/core/result.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/kernel/launch_config.hpp"
#include "reprise/kernel/module.hpp"

#if REPRISE_HAS_CUDA
#include <c10/cuda/CUDAStream.h>
#endif

namespace reprise::detail {

/// The subject of a message, such as "input `x`". Its text is built only on failure.
using Subject = c10::function_ref<std::string()>;

/// Throws unless a kernel can address `tensor`. The first tensor of a call sets `device`, which is
/// negative until then, and the others must lie there too.
inline void check_kernel_tensor(const at::Tensor& tensor, c10::DeviceIndex& device, Subject who) {
  if (!tensor.defined()) raise(Errc::invalid_argument, who(), " is an undefined tensor");
  if (!tensor.is_cuda()) {
    require_cuda(who());
    raise(Errc::invalid_argument, who(), " is on ", tensor.device(),
          " but kernels run on a CUDA device; move it there");
  }
  if (tensor.layout() != at::kStrided || tensor.is_nested() || !tensor.has_storage() ||
      tensor.is_neg() || tensor.is_conj() || tensor._is_zerotensor()) {
    raise(Errc::invalid_argument, who(),
          " is sparse, nested or a lazy view, so its values are not in strided memory; pass the "
          "result of to_dense(), resolve_neg() or resolve_conj()");
  }
  if (device < 0) device = tensor.device().index();
  if (tensor.device().index() != device) {
    raise(Errc::invalid_argument, who(), " is on ", tensor.device(),
          " but an earlier tensor is on cuda:", int{device}, "; move them to one device");
  }
}

inline bool wants_gradient(const at::Tensor& tensor) {
  return tensor.requires_grad() && c10::GradMode::is_enabled();
}

/// Throws if autograd would be misled by a write to `tensor`.
inline void check_writable(const at::Tensor& tensor, Subject who) {
  if (wants_gradient(tensor)) {
    raise(Errc::invalid_argument, who(),
          " requires a gradient, and autograd cannot follow a kernel that overwrites it; detach "
          "it, or call under a NoGradGuard");
  }
}

#if REPRISE_HAS_CUDA
inline c10::DeviceIndex current_cuda_device() { return c10::cuda::current_device(); }

/// Throws `compile_failed` unless `source` compiles and has the kernel `name`. With a GPU the
/// result is loaded and kept; without one it is built for a common architecture and dropped.
inline void check_compiles(std::string_view source, const std::string& name) {
  if (c10::cuda::device_count() > 0) {
    (void)load_module(source, {&name, 1}, current_cuda_device());
  } else {
    (void)compile_source(source, {&name, 1}, 80);
  }
}

/// One `__global__` function, ready to launch on one device.
class DeviceFunction {
 public:
  DeviceFunction(std::string_view source, const std::string& name, c10::DeviceIndex device)
      : loaded_(load_module(source, {&name, 1}, device)),
        function_(loaded_->kernel(0)),
        device_(device) {
    const c10::cuda::CUDAGuard on_device{device};
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed{cudaStreamCaptureModeRelaxed};
    cudaFuncAttributes attributes{};
    check_cuda(cudaFuncGetAttributes(&attributes, function_), "load the kernel " + name);
    max_threads_ = attributes.maxThreadsPerBlock;
    const int shared = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) -
                       static_cast<int>(attributes.sharedSizeBytes);
    check_cuda(cudaFuncSetAttribute(function_, cudaFuncAttributeMaxDynamicSharedMemorySize, shared),
               "allow a kernel all shared memory");
    max_shared_bytes_ = static_cast<std::size_t>(shared);
  }

  [[nodiscard]] c10::DeviceIndex device() const noexcept { return device_; }
  [[nodiscard]] bool has_variables() const noexcept { return loaded_->has_variables(); }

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
    check_cuda(cudaLaunchKernel(function_, narrow(config.grid), narrow(config.block), parameters,
                                config.shared_bytes, c10::cuda::getCurrentCUDAStream(device_)),
               "launch a kernel");
  }

 private:
  std::shared_ptr<const Module> loaded_;
  const void* function_;
  std::size_t max_shared_bytes_ = 0;
  int max_threads_ = 0;
  c10::DeviceIndex device_;
};

#else
// Nothing compiles, so no Kernel or Elementwise ever exists to reach the rest.
inline void check_compiles(std::string_view, const std::string&) {
  require_cuda("compiling a kernel");
}

inline c10::DeviceIndex current_cuda_device() { return 0; }

struct DeviceFunction {
  DeviceFunction(std::string_view source, const std::string& name, c10::DeviceIndex) {
    check_compiles(source, name);
  }
  [[nodiscard]] c10::DeviceIndex device() const noexcept { return 0; }
  [[nodiscard]] bool has_variables() const noexcept { return false; }
  void check(const LaunchConfig&, std::string_view) const {}
  void launch(const LaunchConfig&, void**) const {}
};
#endif

/// The functions that one Kernel or Elementwise has needed so far, each under a small `Key`.
template <class Key>
class DeviceFunctions {
 public:
  /// Finds the function, or loads the kernel `name` from `source()`. The result lives as long as
  /// this object.
  const DeviceFunction& get(const Key& key, c10::DeviceIndex device, const std::string& name,
                            c10::function_ref<std::string()> source) const {
    std::unique_lock lock{mutex_};
    for (const Entry& entry : entries_) {
      if (entry.function.device() == device && entry.key == key) return entry.function;
    }
    lock.unlock();  // Other threads keep launching while this one compiles.
    Entry entry{key, DeviceFunction{source(), name, device}};
    lock.lock();
    return entries_.emplace_front(std::move(entry)).function;
  }

 private:
  struct Entry {
    Key key;
    DeviceFunction function;
  };
  mutable std::mutex mutex_;
  mutable std::forward_list<Entry> entries_;
};

/// Appends the bytes of `value`, for `Launch::host_bytes`.
template <class T>
void append_bytes(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

}  // namespace reprise::detail
