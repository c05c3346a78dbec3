#pragma once

// Which GPU a body uses whose inputs are all on the CPU.

#include <optional>

#include "reprise/capture/backend.hpp"

namespace reprise::detail {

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

}  // namespace reprise::detail
