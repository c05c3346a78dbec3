#pragma once

#include "reprise/cuda/status.hpp"

#if REPRISE_HAS_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>

#include <mutex>
#include <optional>

#include "reprise/cuda/stream.hpp"

namespace reprise::detail {

inline bool is_capturing(cudaStream_t stream) noexcept {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  return !succeeded(cudaStreamIsCapturing(stream, &status)) ||
         status != cudaStreamCaptureStatusNone;
}

/// Keeps launches that use the same memory in order, on whichever streams they are made.
/// While they all come on one of libtorch's own streams, which last for ever, that costs nothing:
/// the event is recorded only when somebody needs it.
///
/// The GPU idles while work passes from one stream to the next. So a launch that finds another
/// stream's still unfinished goes to a relay stream, where those that queue up run back to back.
class LaunchOrder {
 public:
  LaunchOrder() = default;
  LaunchOrder(const LaunchOrder&) = delete;
  LaunchOrder& operator=(const LaunchOrder&) = delete;
  ~LaunchOrder() {
    if (event_ != nullptr) (void)succeeded(cudaEventDestroy(event_));
  }

  /// Has `enqueue` put work on the stream that it is given. That work comes after all earlier work
  /// of this object and of `caller`, and before their later work.
  template <class F>
  void submit(c10::cuda::CUDAStream caller, const F& enqueue) {
    const std::scoped_lock lock{mutex_};
    const bool switches = last_ && *last_ != caller;
    // A stream with a priority would lose it on the relay.
    const bool relayed = switches && record() && !finished() && caller.priority() == 0;
    const c10::cuda::CUDAStream stream = relayed ? relay(caller.device()) : caller;
    if (switches) follow(stream);
    several_streams_ |= switches;
    last_ = stream;
    recorded_ = false;
    if (relayed) {
      check_cuda(cudaEventRecord(event_, caller), "record an event");
      check_cuda(cudaStreamWaitEvent(stream, event_), "wait for the caller's stream");
    }
    enqueue(stream);
    if (relayed) follow(caller);
    // libtorch gives a foreign stream, which may be destroyed at any time, its address as id.
    const bool foreign = caller.id() != 0 && caller.id() % 2 == 0;
    if (several_streams_ || foreign) record();
  }

  /// The host waits for all work given so far.
  void drain() {
    const std::scoped_lock lock{mutex_};
    if (last_ && record()) check_cuda(cudaEventSynchronize(event_), "wait for a graph to finish");
    last_.reset();
  }

  /// Whether `drain` can work now.
  [[nodiscard]] bool can_drain() {
    const std::scoped_lock lock{mutex_};
    return !last_ || recorded_ || !is_capturing(*last_);
  }

 private:
  bool record() {
    if (recorded_) return true;
    if (!last_ || is_capturing(*last_)) return false;
    if (event_ == nullptr) {
      check_cuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
    }
    check_cuda(cudaEventRecord(event_, *last_), "record an event");
    recorded_ = true;
    return true;
  }

  /// Whether the work before the recorded event is done.
  [[nodiscard]] bool finished() const {
    // Asking would break a capture that another thread makes in CUDA's global mode.
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed{cudaStreamCaptureModeRelaxed};
    return succeeded(cudaEventQuery(event_));
  }

  /// Makes `next` wait for the last stream's work, and take its place.
  void follow(c10::cuda::CUDAStream next) {
    if (!record()) {
      raise(Errc::invalid_state,
            "the stream of this graph's previous call is being captured, so the two calls cannot "
            "be ordered; call again when that capture has ended");
    }
    check_cuda(cudaStreamWaitEvent(next, event_), "wait for the previous call");
    last_ = next;
  }

  c10::cuda::CUDAStream relay(c10::Device device) {
    if (!relay_) relay_ = or_throw(Stream::create(device));
    return c10::cuda::CUDAStream{*relay_};
  }

  std::mutex mutex_;
  std::optional<Stream> relay_;
  std::optional<c10::cuda::CUDAStream> last_;
  cudaEvent_t event_ = nullptr;
  bool recorded_ = false;
  bool several_streams_ = false;
};

}  // namespace reprise::detail
#endif
