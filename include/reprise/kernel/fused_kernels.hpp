#pragma once

// The kernels that the optimizer generates, from the source of a `FusedLaunch` to the device.

#include <cstddef>
#include <fstream>
#include <memory>
#include <string>
#include <utility>

#include "reprise/codegen/dispatch.hpp"
#include "reprise/core/environment.hpp"
#include "reprise/core/lru_map.hpp"
#include "reprise/kernel/device_function.hpp"
#include "reprise/kernel/tensor_maps.hpp"
#include "reprise/program/rules.hpp"

namespace reprise::detail {

/// This throws where there is no NVRTC.
inline StoreKey<CompiledSource> fused_kernel_key(const std::string& source, int architecture) {
  static const auto* const support = new std::string{checksum_of(with_support("", rule_helpers))};
  const std::string name = kernel_name_of(source);
  return kernel_key(*support + source, {&name, 1}, architecture);
}

/// Finds the kernel in the store, or compiles it. Any thread may call this.
inline CompiledSource compile_fused(const std::string& source, int architecture) {
  const std::string name = kernel_name_of(source);
  return find_or_compile(fused_kernel_key(source, architecture), with_support(source, rule_helpers),
                         {&name, 1}, architecture);
}

/// Call this under the `CaptureLock`. A kernel stays loaded while a result for it lives, or while
/// it is among those that were asked for last.
inline std::shared_ptr<const DeviceFunction> load_fused(const std::string& source,
                                                        c10::DeviceIndex device) {
  constexpr std::size_t most_loaded = 512;
  static auto* const loaded = new LruMap<std::string, std::shared_ptr<const DeviceFunction>>;
  const std::string key = std::to_string(device) + ' ' + source;
  if (const auto* known = loaded->find(key)) return *known;
  auto function = std::make_shared<const DeviceFunction>(
      Module{compile_fused(source, architecture_of(device)), device}, kernel_name_of(source),
      device);
  if (loaded->size() == most_loaded) loaded->take_oldest();
  return (*loaded)[key] = std::move(function);
}

/// If the variable `REPRISE_DUMP` names a folder, this writes the kernel's whole source there.
inline void dump_fused(const std::string& source) {
  const std::string_view folder = environment("REPRISE_DUMP");
  if (folder.empty()) return;
  const std::string path = c10::str(folder, '/', kernel_name_of(source), ".cu");
  if (std::ofstream{path} << with_support(source, rule_helpers) << std::flush) return;
  TORCH_WARN_ONCE("reprise could not write ", path, "; REPRISE_DUMP must name an existing folder");
}

/// A compiled kernel with its parameters. Make it under the `CaptureLock`.
class BoundKernel {
 public:
  BoundKernel(FusedLaunch launch, c10::DeviceIndex device)
      : launch_(with_encoded_maps(std::move(launch))),
        function_(load_fused(launch_.source, device)) {}
  BoundKernel(BoundKernel&&) = delete;

  /// It points into this object.
  KernelLaunch node() {
    return function_->node(launch_.blocks, launch_.threads, &parameter_, launch_.shared_bytes);
  }

  /// Enqueues it on the current stream. If it starts `early`, as it does in a graph, the kernel
  /// before it must not write its constants.
  void operator()(bool early = false) { function_->launch(node(), early); }

  /// It has to outlive each graph that has the node.
  [[nodiscard]] const std::shared_ptr<const DeviceFunction>& function() const { return function_; }

 private:
  FusedLaunch launch_;
  void* parameter_ = launch_.words.data();
  std::shared_ptr<const DeviceFunction> function_;
};

}  // namespace reprise::detail
