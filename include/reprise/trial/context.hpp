#pragma once

#include <ATen/ATen.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "reprise/cuda/backend.hpp"
#include "reprise/trace/recorder.hpp"
#include "reprise/trial/example.hpp"

namespace reprise::detail {

class WarmUp;

/// Throws `no_cuda` unless a graph can be made on `device`.
inline void require_gpu(c10::Device device) {
  require_cuda("a graph");
  if (device.is_cuda()) return;
  raise(Errc::no_cuda, "the inputs are on ", device,
        " but a graph needs CUDA tensors; move them, or use reprise::graphed, which runs eagerly");
}

/// What running a body under the recorder needs of its device. This one is the CPU's, which needs
/// nothing; `open_context` chooses.
class CaptureContext {
 public:
  explicit CaptureContext(c10::Device device) : device_(device) {
    // Any operator ends a `GraphCapture` of this thread that another one has dropped.
    if (recording() && recorded_call() == nullptr) (void)at::empty({0});
    leave_recorded_call("makes a graph");
    if (recording() || is_capturing(device)) {
      raise(
          Errc::invalid_state,
          "a capture cannot begin inside another; make the graph first, or call its body directly");
    }
    if (!device.is_cpu()) require_gpu(device);
  }
  CaptureContext(CaptureContext&&) = delete;
  virtual ~CaptureContext() = default;

  [[nodiscard]] c10::Device device() const { return device_; }

  /// The caller's stream as a number, even while the capture stream is current.
  [[nodiscard]] virtual std::int64_t stream_handle() const { return 0; }

  /// The host waits for the caller's stream. `action` completes the message "could not ...".
  void synchronize(std::string_view action = "run the body") const { wait_for_stream(action); }

  /// Uninitialized bytes that must not outlive this object.
  virtual at::Tensor scratch(std::size_t bytes, c10::Device device) {
    return at::empty({static_cast<std::int64_t>(bytes)}, at::device(device).dtype(at::kByte));
  }

  /// Tells `recorder` of allocations for as long as the result lives.
  [[nodiscard]] virtual std::shared_ptr<void> report_allocations(Recorder& /*recorder*/) const {
    return nullptr;
  }

  /// An eager run is about to call cuBLAS.
  virtual void on_product() {}

  /// Whether the body may write to memory without an operator.
  virtual bool has_unseen_work(WarmUp& /*warm_up*/, Example /*example*/) { return true; }

 private:
  virtual void wait_for_stream(std::string_view /*action*/) const {}

  c10::Device device_;
};

}  // namespace reprise::detail
