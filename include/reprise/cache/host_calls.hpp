#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <optional>
#include <vector>

#include "reprise/capture/backend.hpp"

namespace reprise::detail {

/// The first GPU that a run used.
inline std::optional<c10::Device> gpu_of(const Record& record) {
  const auto found =
      std::ranges::find_if(record.buffers, [](auto& b) { return b.device.is_cuda(); });
  return found == record.buffers.end() ? std::nullopt : std::optional{found->device};
}

/// Does `work` with a warm-up on the CPU, as far as the body's first operator on a GPU. Gives that
/// GPU. With `forward_only` it stops at a backward pass too, after which an optimizer makes state.
[[gnu::cold]] inline std::optional<c10::Device> until_gpu(WarmUp& warm_up, bool forward_only,
                                                          c10::function_ref<void()> work) {
  std::optional<c10::Device> gpu;
  bool stopped = false;
  warm_up.state().watch_device = [&](c10::Device where) {
    if (where.is_cuda() && !stopped && REPRISE_HAS_CUDA) gpu = where;
    stopped = stopped || gpu || (forward_only && torch::autograd::get_current_node());
    if (stopped) raise(Errc::invalid_state, "reprise has seen enough of this run");
  };
  try {
    work();
  } catch (const Exception&) {
    if (!stopped) throw;
  }
  return gpu;
}

/// The GPU that a body uses whose inputs are all on the CPU, by a run that is undone.
[[gnu::cold]] inline std::optional<c10::Device> gpu_used_by(Body& body, const Flat& in,
                                                            const CaptureOptions& options) {
  if (REPRISE_HAS_CUDA == 0 || !at::hasCUDA()) return std::nullopt;
  const Signature signature = signature_of("input", in, body.input_paths, c10::kCPU);
  WarmUp warm_up{open_context(c10::kCPU), body, options};
  return until_gpu(warm_up, /*forward_only=*/true, [&] { warm_up.run({signature, in}, false); });
}

/// Finds out, at next to no cost and with no lock, whether calls on CPU tensors use a GPU. It may
/// take another thread's work for theirs.
class HostCalls {
 public:
  [[nodiscard]] std::optional<c10::Device> gpu() const {
    const c10::DeviceIndex index = index_;
    return index < 0 ? std::nullopt : std::optional{c10::Device{c10::kCUDA, index}};
  }
  void learn(std::optional<c10::Device> gpu) { index_ = gpu ? gpu->index() : c10::DeviceIndex{-1}; }

  /// Runs an eager call. Ever fewer of them are looked at.
  void watch(c10::function_ref<void()> call) {
    if (!std::has_single_bit(++calls_)) return call();
    std::vector<std::int64_t> before = allocation_counts();
    call();
    const std::vector<std::int64_t> after = allocation_counts();
    before.resize(after.size());
    const auto grown = std::ranges::mismatch(after, before).in1;
    if (grown != after.end()) index_ = static_cast<c10::DeviceIndex>(grown - after.begin());
  }

 private:
  std::atomic<c10::DeviceIndex> index_ = -1;
  std::atomic<std::size_t> calls_ = 0;
};

}  // namespace reprise::detail
