#pragma once

// The ways into this folder, which without CUDA can only warm a body up on the CPU.

#include <functional>
#include <memory>

#include "reprise/capture/shared_pool.hpp"
#include "reprise/replay/executable.hpp"
#include "reprise/torch/settings.hpp"
#include "reprise/trial/warm_up.hpp"

#if REPRISE_HAS_CUDA
#include "reprise/capture/open_capture.hpp"
#include "reprise/capture/pipeline.hpp"

namespace reprise::detail {

/// On a GPU it holds the `CaptureLock`.
inline std::unique_ptr<CaptureContext> open_context(c10::Device device) {
  if (device.is_cuda()) return std::make_unique<CudaContext>(device);
  return std::make_unique<CaptureContext>(device);
}

/// Does what has to come before the `Settings` are read for a graph on `device`, and has the
/// `SupportKernels` compiled in the background. Tells whether they are ready.
inline bool set_up_device(c10::Device device) {
  if (!device.is_cuda()) return true;
  settle_attention_order(device);
  return SupportKernels::on(device.index()).are_ready();
}

}  // namespace reprise::detail
#else
namespace reprise::detail {

inline std::unique_ptr<CaptureContext> open_context(c10::Device device) {
  return std::make_unique<CaptureContext>(device);
}

inline bool set_up_device(c10::Device /*device*/) { return true; }

inline std::shared_ptr<Executable> capture_graph(WarmUp&, Example, SharedPool*,
                                                 const Effort& = {}) {
  require_cuda("a graph");
}

struct OpenCapture {
  OpenCapture(const Signature&, const Flat&, const CaptureOptions&) { require_cuda("a graph"); }
  [[nodiscard]] Tensors inputs() const { return {}; }
  void abandon(const std::function<void()>&) {}
  std::shared_ptr<Executable> finish(const Bundled&, PathsOf) { return nullptr; }
};

}  // namespace reprise::detail
#endif
