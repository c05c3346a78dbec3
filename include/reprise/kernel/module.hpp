#pragma once

// From CUDA source to kernels that can be launched, once per process.

#include <c10/core/Device.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>
#include <cuda_runtime_api.h>
#include <pthread.h>

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/codegen/card.hpp"
#include "reprise/core/once.hpp"
#include "reprise/cuda/driver_api.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/kernel/nvrtc.hpp"

namespace reprise::detail {

struct CompiledSource {
  /// A cubin, or PTX with its closing NUL.
  std::string image;
  bool is_ptx = false;
  /// The symbol of each name expression.
  std::vector<std::string> symbols;
  /// The source has `__device__` or `static` variables: memory that no argument stands for.
  bool has_variables = false;
};

/// Whether `ptx` uses a global variable, other than the compiler's own tables and strings.
inline bool uses_variables(std::string_view ptx) {
  for (std::string_view rest = ptx; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (!line.starts_with('.') || line.find(".global ") == std::string_view::npos) continue;
    // Such as `.global .align 4 .b8 name[8] = {...};`.
    std::string_view name = line.substr(0, std::min(line.find_first_of("[;"), line.find(" =")));
    name.remove_prefix(name.rfind(' ') + 1);
    const bool internal =
        name.starts_with("__cudart_") || name.starts_with("$str") || name.starts_with("__unnamed_");
    if (internal) continue;
    // A constant is defined even if every use was folded away.
    for (const char* end : {";", "]", "+", ")"}) {
      if (rest.find(std::string{name} + end) != std::string_view::npos) return true;
    }
  }
  return false;
}

/// The newest architecture that NVRTC knows and a GPU of `architecture` can run.
inline int nearest_architecture(const Nvrtc& api, int architecture) {
  int count = 0;
  (void)api.architecture_count(&count);
  std::vector<int> known(static_cast<std::size_t>(count));
  (void)api.architectures(known.data());
  int nearest = 0;
  for (const int candidate : known) {
    if (candidate <= architecture) nearest = std::max(nearest, candidate);
  }
  if (nearest == 0) {
    raise(Errc::compile_failed, "architecture sm_", architecture, " is older than any that ",
          api.path, " compiles for; use a libtorch built for an earlier CUDA");
  }
  return nearest;
}

/// Runs `work`, which must not throw, on a deep stack, and waits for it. NVRTC recurses once per
/// operator of an expression, and a few thousand of them overflow an ordinary thread's stack.
inline void run_on_deep_stack(c10::function_ref<void()> work) {
  const auto start = [](void* pending) -> void* {
    (*static_cast<c10::function_ref<void()>*>(pending))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_t thread{};
  (void)pthread_attr_init(&attributes);
  (void)pthread_attr_setstacksize(&attributes, std::size_t{256} << 20);  // Touched only if needed.
  if (pthread_create(&thread, &attributes, start, &work) == 0) {
    (void)pthread_join(thread, nullptr);
  } else {
    work();
  }
  (void)pthread_attr_destroy(&attributes);
}

/// Compiles C++17 for a compute capability such as 90; needs no GPU. Gives a cubin, or PTX for the
/// driver to finish where the GPU is newer than NVRTC.
inline CompiledSource compile_source(std::string_view source, c10::ArrayRef<std::string> names,
                                     int architecture) {
  const Nvrtc& api = nvrtc();
  const auto check = [&](int result) {
    if (result != 0) raise(Errc::compile_failed, "NVRTC failed: ", api.error_string(result));
  };
  Nvrtc::Program program = nullptr;
  check(api.create(&program, std::string{source}.c_str(), "source", 0, nullptr, nullptr));
  const auto destroy = c10::make_scope_exit([&] { (void)api.destroy(&program); });
  const auto fetch = [&](Nvrtc::GetSize* get_size, Nvrtc::GetBytes* get_bytes) {
    std::size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get_bytes(program, bytes.data()));
    return bytes;
  };
  for (const std::string& name : names) check(api.add_name(program, name.c_str()));

  CompiledSource compiled;
  const int nearest = nearest_architecture(api, architecture);
  compiled.is_ptx = nearest != architecture;
  const std::string target = c10::str(compiled.is_ptx ? "-arch=compute_" : "-arch=sm_", nearest);
  // cuda_fp16.h and its kin lie beside the library, or in a wheel of their own before CUDA 13.
  const std::string headers = "-I" + directory_of(api.path) + "/../include";
  const std::string wheel_headers = "-I" + directory_of(api.path) + "/../../cuda_runtime/include";
  const std::vector<const char*> options{target.c_str(), "-std=c++17", "-default-device",
                                         headers.c_str(), wheel_headers.c_str()};
  int status = 0;
  run_on_deep_stack(
      [&] { status = api.compile(program, static_cast<int>(options.size()), options.data()); });
  if (status != 0) {
    raise(Errc::compile_failed, "the CUDA source does not compile (", api.error_string(status),
          "):\n", fetch(api.log_size, api.log).c_str());
  }

  compiled.image = fetch(api.ptx_size, api.ptx);
  compiled.has_variables = uses_variables(compiled.image);
  if (!compiled.is_ptx) compiled.image = fetch(api.cubin_size, api.cubin);
  for (const std::string& name : names) {
    const char* symbol = nullptr;
    check(api.lowered_name(program, name.c_str(), &symbol));
    compiled.symbols.emplace_back(symbol);
  }
  return compiled;
}

/// Loaded kernels. They serve every device of their architecture, and are never unloaded, so no
/// graph or pending launch can outlive them.
class Module {
 public:
  explicit Module(const CompiledSource& compiled) : has_variables_(compiled.has_variables) {
    const RelaxedCaptureMode relaxed;
    CUlibrary library = nullptr;
    driver().load_library("load a compiled kernel", &library, compiled.image.data(), nullptr,
                          nullptr, 0U, nullptr, nullptr, 0U);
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
  return {
      .architecture = architecture_of(device),
      .processors = device_attribute(cudaDevAttrMultiProcessorCount, device),
      .shared_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
      .clusters = device_attribute(cudaDevAttrClusterLaunch, device) != 0,
      .float64_slowdown = device_attribute(cudaDevAttrSingleToDoublePrecisionPerfRatio, device)};
}

/// Compiles once per process for each source, names and architecture. `names` are name expressions
/// such as `copy<32>`. May be called from any thread, and during a stream capture.
inline const Module& load_module(std::string_view source, c10::ArrayRef<std::string> names,
                                 c10::DeviceIndex device) {
  const int architecture = architecture_of(device);
  std::string key = std::to_string(architecture);
  for (const std::string& name : names) key.append(1, '\0').append(name);
  key.append(1, '\0').append(source);
  return once_per_process<Module>(key, [&] {
    const c10::cuda::CUDAGuard on_device{device};
    const CompiledSource compiled = compile_source(source, names, architecture);
    require_driver(driver_for_kernel(nvrtc().release, compiled.is_ptx), "a compiled kernel",
                   c10::str(compiled.is_ptx ? "the PTX of " : "the cubin of ", nvrtc().path));
    return Module{compiled};
  });
}

}  // namespace reprise::detail
