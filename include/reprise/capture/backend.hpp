#pragma once

// The ways into this folder, which without CUDA can only warm a body up on the CPU.

#include <functional>
#include <memory>

#include "reprise/capture/shared_pool.hpp"
#include "reprise/kernel/fused_kernels.hpp"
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

/// Does what has to come before the first capture on `device`, and before the `Settings` are read.
/// Compiling would otherwise happen under the locks of that capture.
inline void set_up_device(c10::Device device) {
  settle_attention_order(device);
  quietly([&] { (void)CopyKernels::on(device.index()); });
}

}  // namespace reprise::detail
#else
namespace reprise::detail {

inline std::unique_ptr<CaptureContext> open_context(c10::Device device) {
  return std::make_unique<CaptureContext>(device);
}

inline void set_up_device(c10::Device /*device*/) {}

inline std::shared_ptr<Executable> capture_graph(WarmUp&, Example, SharedPool*) {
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
