#pragma once

// The kernels that the optimizer has generated, compiled once in a process.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <future>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "reprise/codegen/source.hpp"
#include "reprise/core/result.hpp"
#include "reprise/kernel/backend.hpp"
#include "reprise/program/rules.hpp"

namespace reprise::detail {

class FusedKernels {
 public:
  using Clock = std::chrono::steady_clock;

  /// The kernel for the source of a `FusedLaunch`, or why there is none. Null until it is compiled.
  static const Result<DeviceFunction>* find(const std::string& source, c10::DeviceIndex device) {
    FusedKernels& self = instance();
    const std::scoped_lock lock{self.mutex_};
    const auto& known = self.kernels_[device];
    const auto found = known.find(source);
    return found == known.end() ? nullptr : &found->second;
  }

  /// Side by side, in their order. Those after the first `needed` are given up if their turn does
  /// not come within `time`.
  static void compile(const std::vector<std::string>& sources, c10::DeviceIndex device,
                      std::size_t needed, Clock::duration time) {
    const auto deadline = Clock::now() + time;
    std::atomic<std::size_t> next = 0;
    const auto work = [&] {
      for (std::size_t i = next++; i < sources.size(); i = next++) {
        Result<DeviceFunction> kernel = attempt(Errc::compile_failed, "a fused kernel", [&] {
          if (i >= needed && Clock::now() > deadline) raise(Errc::limit_exceeded, "no time");
          return DeviceFunction{with_support(sources[i], rule_helpers),
                                std::string{fused_kernel_name}, device};
        });
        const std::scoped_lock lock{instance().mutex_};
        instance().kernels_[device].emplace(sources[i], std::move(kernel));
      }
    };
    std::vector<std::future<void>> others;
    const std::size_t threads =
        std::min({sources.size(), std::size_t{std::thread::hardware_concurrency()}, most_threads});
    while (others.size() + 1 < threads) {
      others.push_back(std::async(std::launch::async, work));
    }
    work();
  }

 private:
  /// Each needs memory of its own for NVRTC.
  static constexpr std::size_t most_threads = 16;

  static FusedKernels& instance() {
    static auto* const kernels = new FusedKernels;
    return *kernels;
  }

  std::mutex mutex_;
  std::map<c10::DeviceIndex, std::map<std::string, Result<DeviceFunction>>> kernels_;
};

/// Ends a capture that needs kernels, so that they are compiled outside its locks.
struct KernelsMissing {
  std::vector<std::string> sources;
  c10::DeviceIndex device;
  /// How many of them are needed. The others are further tactics, which `time` is allowed for.
  std::size_t needed = 0;
  FusedKernels::Clock::duration time{};

  void compile() const { FusedKernels::compile(sources, device, needed, time); }
};

}  // namespace reprise::detail
