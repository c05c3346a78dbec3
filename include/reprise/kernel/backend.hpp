#pragma once

// Compiled functions, for code that also compiles without CUDA.

#include <c10/util/FunctionRef.h>

#include <forward_list>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "reprise/cuda/backend.hpp"
#include "reprise/kernel/launch_config.hpp"

#if REPRISE_HAS_CUDA
#include "reprise/kernel/device_function.hpp"
#else
namespace reprise::detail {

// Nothing compiles, so no Kernel or Elementwise ever exists to reach the rest.
inline void check_compiles(std::string_view, const std::string&) {
  require_cuda("compiling a kernel");
}

struct DeviceFunction {
  DeviceFunction(std::string_view source, const std::string& name, c10::DeviceIndex) {
    check_compiles(source, name);
  }
  [[nodiscard]] c10::DeviceIndex device() const noexcept { return 0; }
  [[nodiscard]] bool has_variables() const noexcept { return false; }
  void check(const LaunchConfig&, std::string_view) const {}
  void launch(const LaunchConfig&, void**) const {}
};

}  // namespace reprise::detail
#endif

namespace reprise::detail {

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
