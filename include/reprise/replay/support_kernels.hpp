#pragma once

// The kernels that reprise adds to graphs, whatever their bodies: those for copies, and the one
// that decides loops and branches. They are compiled in the background from a process's first call
// on.

#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "reprise/core/once.hpp"
#include "reprise/kernel/background.hpp"
#include "reprise/replay/copy_kernel.hpp"
#include "reprise/replay/decision.hpp"

namespace reprise::detail {

class SupportKernels {
 public:
  /// The first call for an architecture starts the compiling.
  static const SupportKernels& on(c10::DeviceIndex device) {
    const int architecture = architecture_of(device);
    return once_per_process<SupportKernels>(std::to_string(architecture), [&] {
      const SupportKernels kernels{architecture};
      Background::get().start([kernels] { kernels.compile(); });
      return kernels;
    });
  }

  /// Whether loading them would no longer wait for the compiler. It may still fail.
  [[nodiscard]] bool are_ready() const { return *are_ready_; }

  /// Waits until they are ready. Any thread but a worker may call this.
  void compile() const {
    if (are_ready()) return;
    std::vector<std::string> names = copy_kernel::names();
    names.emplace_back(decision_kernel_name);
    Background::get().in_parallel(names.size(), [&](std::size_t i) {
      const bool decides = names[i] == decision_kernel_name;
      (void)find_or_compile(decides ? decision_source() : copy_kernel::source(), {&names[i], 1},
                            architecture_);
    });
    *are_ready_ = true;
  }

 private:
  explicit SupportKernels(int architecture) : architecture_(architecture) {}

  int architecture_;
  std::shared_ptr<std::atomic<bool>> are_ready_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace reprise::detail
