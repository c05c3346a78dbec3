#pragma once

#include <ATen/ATen.h>

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "reprise/cuda/fft.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/cuda/stream_capture.hpp"
#include "reprise/graph/body.hpp"
#include "reprise/trace/process.hpp"
#include "reprise/trace/recorder.hpp"

namespace reprise::detail {

/// Whether work on `device` is going into a graph, or a body is being recorded, on this thread.
inline bool inside_capture([[maybe_unused]] c10::Device device) {
#if REPRISE_HAS_CUDA
  if (device.is_cuda() && is_capturing(c10::cuda::getCurrentCUDAStream(device.index())))
    return true;
#endif
  return recording();
}

/// While this thread makes a `RecordedCall`, where to note why its recording ended early.
inline std::optional<Error>*& real_call() {
  static thread_local std::optional<Error>* interruption = nullptr;
  return interruption;
}

/// For what cannot be part of a graph. A call that is recorded only to judge its body must still
/// succeed, so it goes on unrecorded, with `what` as its obstacle.
inline void leave_real_call(std::string_view what) {
  if (real_call() == nullptr) return;
  *std::exchange(real_call(), nullptr) =
      make_error(Errc::invalid_state, "the body ", what,
                 ", which a graph cannot do; move that out of the body");
  c10::impl::tls_set_dispatch_key_included(recording_key, false);
}

/// The caller's own tensors, with each `Value` on `device`.
inline Tensors eager_inputs(const Flat& in, c10::Device device) {
  Tensors tensors;
  for (const Leaf& leaf : in.leaves) {
    if (leaf.tensor == nullptr && !recording() && inside_capture(device)) {
      raise(Errc::host_value_changes,
            "a Value was passed inside a capture that reprise does not record, which would freeze "
            "it; pass a tensor, or make the outer graph with reprise::capture");
    }
    tensors.push_back(leaf.tensor != nullptr ? *leaf.tensor : number_tensor(leaf, device));
  }
  return tensors;
}

/// Runs the body as the user would.
inline Bundled run_eagerly(Body& body, const Flat& in, c10::Device device) {
  return body.run(eager_inputs(in, device), in.extents);
}

/// Throws `no_cuda` unless a graph can be made on `device`.
inline void require_gpu(c10::Device device) {
  require_cuda("a graph");
  if (device.is_cuda()) return;
  raise(Errc::no_cuda, "the inputs are on ", device,
        " but a graph needs CUDA tensors; move them, or use reprise::graphed, which runs eagerly");
}

/// Where bodies are warmed up, verified and timed: the right to capture, and the caller's stream.
/// All launches go to that stream, since a process that has launched on a second one runs every
/// graph more slowly from then on. For CPU tensors there is nothing to set up.
class Workbench {
 public:
  explicit Workbench(c10::Device device) : device_(device) {
    if (auto* recorder = dynamic_cast<Recorder*>(active_interceptor())) recorder->clean_up();
    leave_real_call("makes a graph");
    if (inside_capture(device)) {
      raise(
          Errc::invalid_state,
          "a capture cannot begin inside another; make the graph first, or call its body directly");
    }
    if (device.is_cpu()) return;
    require_gpu(device);
#if REPRISE_HAS_CUDA
    require_native_allocator();
    lock_.emplace();
    register_fft();
    scope_.emplace(c10::cuda::getCurrentCUDAStream(device.index()));
    // To autograd's threads that handle means another stream, which nothing orders with this one.
    if (stream() == cudaStreamPerThread) backward_here_.emplace();
#endif
  }
  Workbench(const Workbench&) = delete;
  Workbench& operator=(const Workbench&) = delete;
  ~Workbench() {
    quietly([&] { synchronize(); });
  }

  [[nodiscard]] c10::Device device() const { return device_; }

#if REPRISE_HAS_CUDA
  /// The caller's, even while the capture stream is current.
  [[nodiscard]] cudaStream_t stream() const { return scope_->current_stream(); }
#endif

  /// That stream as a number; 0 for the CPU.
  [[nodiscard]] std::int64_t stream_handle() const {
#if REPRISE_HAS_CUDA
    if (scope_) return reinterpret_cast<std::intptr_t>(stream());
#endif
    return 0;
  }

  /// The host waits for the caller's stream.
  void synchronize() const {
#if REPRISE_HAS_CUDA
    if (scope_) check_cuda(cudaStreamSynchronize(stream()), "run the body");
#endif
  }

  /// Uninitialized bytes that must not outlive this object.
  at::Tensor scratch(std::size_t bytes, c10::Device device) {
    const auto allocate = [&] {
      return at::empty({static_cast<std::int64_t>(bytes)}, at::device(device).dtype(at::kByte));
    };
#if REPRISE_HAS_CUDA
    if (scope_ && device == device_ && bytes > (std::size_t{1} << 20U)) {
      try {
        return scratch_.with(device.index(), allocate);
      } catch (const c10::OutOfMemoryError&) {
        return allocate();  // Only this way can the allocator use and free its cache.
      }
    }
#endif
    return allocate();
  }

  /// Tells `recorder` of allocations for as long as the result lives.
  [[nodiscard]] std::shared_ptr<void> report_allocations(
      [[maybe_unused]] Recorder& recorder) const {
#if REPRISE_HAS_CUDA
    if (scope_) {
      return std::make_shared<AllocationListener>([&recorder](const BlockEvent& event) {
        event.allocated ? recorder.on_allocation(event.block)
                        : void(recorder.on_free(event.block.begin));
      });
    }
#endif
    return nullptr;
  }

 private:
  c10::Device device_;
#if REPRISE_HAS_CUDA
  std::optional<CaptureLock> lock_;
  ScratchPool scratch_;
  std::optional<c10::cuda::CUDAStreamGuard> scope_;
  std::optional<BackwardOnThisThread> backward_here_;
#endif
};

}  // namespace reprise::detail
