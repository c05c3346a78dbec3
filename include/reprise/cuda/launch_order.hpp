#pragma once

#include <c10/core/Device.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <mutex>
#include <optional>

#include "reprise/cuda/status.hpp"

namespace reprise::detail {

/// Keeps launches that use the same memory in order, on whichever streams they are made.
/// While they all come on one of libtorch's own streams, which last for ever, that costs nothing:
/// the event is recorded only when somebody needs it.
class LaunchOrder {
 public:
  LaunchOrder() = default;
  LaunchOrder(LaunchOrder&&) = delete;
  ~LaunchOrder() {
    if (event_ != nullptr) (void)succeeded(cudaEventDestroy(event_));
  }

  /// Runs `enqueue`, whose work on `stream` comes after all earlier work given to this object.
  template <class F>
  void submit(c10::cuda::CUDAStream stream, const F& enqueue) {
    const std::scoped_lock lock{mutex_};
    // That one handle names another stream in each thread.
    if (last_ && (*last_ != stream || stream.stream() == cudaStreamPerThread)) {
      if (!record()) {
        raise(Errc::invalid_state,
              "the stream of this graph's previous call is being captured, so the two calls cannot "
              "be ordered; call again when that capture has ended");
      }
      check_cuda(cudaStreamWaitEvent(stream, event_), "wait for the previous call");
      several_streams_ = true;
    }
    last_ = stream;
    recorded_ = false;
    enqueue();
    // libtorch gives a foreign stream, which may be destroyed at any time, its address as id.
    const bool foreign = stream.id() != 0 && stream.id() % 2 == 0;
    if (several_streams_ || foreign) record();
  }

  /// Makes the current stream wait for all earlier work, and later work wait for that stream.
  void join(c10::Device device) {
    submit(c10::cuda::getCurrentCUDAStream(device.index()), [] {});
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
    if (!last_) return false;
    const c10::cuda::CUDAGuard on_device{last_->device_index()};
    if (is_capturing(*last_)) return false;
    if (event_ == nullptr) {
      check_cuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
    }
    check_cuda(cudaEventRecord(event_, *last_), "record an event");
    recorded_ = true;
    return true;
  }

  std::mutex mutex_;
  std::optional<c10::cuda::CUDAStream> last_;
  cudaEvent_t event_ = nullptr;
  bool recorded_ = false;
  bool several_streams_ = false;
};

}  // namespace reprise::detail
