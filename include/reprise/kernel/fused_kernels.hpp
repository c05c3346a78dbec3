#pragma once

// The kernels that the optimizer generates, from the source of a `FusedLaunch` to the device.

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "reprise/codegen/source.hpp"
#include "reprise/core/lru_map.hpp"
#include "reprise/kernel/device_function.hpp"
#include "reprise/program/rules.hpp"

namespace reprise::detail {

/// This throws where there is no NVRTC.
inline StoreKey<CompiledSource> fused_kernel_key(const std::string& source, int architecture) {
  static const auto* const support = new std::string{checksum_of(with_support("", rule_helpers))};
  const std::string name{fused_kernel_name};
  return kernel_key(*support + source, {&name, 1}, architecture);
}

/// Finds the kernel in the store, or compiles it. Any thread may call this.
inline CompiledSource compile_fused(const std::string& source, int architecture) {
  const std::string name{fused_kernel_name};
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
      Module{compile_fused(source, architecture_of(device)), device},
      std::string{fused_kernel_name}, device);
  if (loaded->size() == most_loaded) loaded->take_oldest();
  return (*loaded)[key] = std::move(function);
}

}  // namespace reprise::detail
