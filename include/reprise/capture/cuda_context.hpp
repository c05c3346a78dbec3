#pragma once

#include <memory>
#include <optional>

#include "reprise/capture/stages.hpp"
#include "reprise/cuda/fft.hpp"

namespace reprise::detail {

/// The right to capture, and the caller's stream. All launches go to that stream, since a process
/// that has launched on a second one runs every graph more slowly from then on.
class CudaContext final : public CaptureContext {
 public:
  explicit CudaContext(c10::Device device)
      : CaptureContext(device), stream_(c10::cuda::getCurrentCUDAStream(device.index())) {
    require_native_allocator();
    register_fft();
    // To autograd's threads that handle means another stream, which nothing orders with this one.
    if (stream() == cudaStreamPerThread) backward_here_.emplace();
  }
  ~CudaContext() override { (void)succeeded(cudaStreamSynchronize(stream())); }

  [[nodiscard]] std::int64_t stream_handle() const override {
    return reinterpret_cast<std::intptr_t>(stream());
  }

  at::Tensor scratch(std::size_t bytes, c10::Device on) override {
    const auto allocate = [&] { return CaptureContext::scratch(bytes, on); };
    if (on != device() || bytes <= (std::size_t{1} << 20U)) return allocate();
    try {
      return scratch_.with(on.index(), allocate);
    } catch (const c10::OutOfMemoryError&) {
      return allocate();  // Only this way can the allocator use and free its cache.
    }
  }

  [[nodiscard]] std::shared_ptr<void> report_allocations(Recorder& recorder) const override {
    return std::make_shared<AllocationListener>([&recorder](const BlockEvent& event) {
      event.allocated ? recorder.on_allocation(event.block)
                      : void(recorder.on_free(event.block.begin));
    });
  }

  /// Otherwise the capture could lend this thread no workspace, and would pay for one more.
  void on_product() override { known_blas_handle() = at::cuda::getCurrentCUDABlasHandle(); }

  bool has_unseen_work(WarmUp& warm_up, Example example) override {
    if (!warm_up.last().record.breaks.empty()) return warm_up.has_work_between_steps(example);
    try {
      return capture_body(warm_up, example, std::make_shared<Pool>(), {}).attribution.unattributed >
             0;
    } catch (const NeedsHost&) {
      return true;
    } catch (const Exception&) {
      if (is_raw_draw(current_obstacle())) return true;
      throw;
    }
  }

 private:
  void wait_for_stream(std::string_view action) const override {
    check_cuda(cudaStreamSynchronize(stream()), action);
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_.current_stream(); }

  CaptureLock lock_;
  ScratchPool scratch_;
  c10::cuda::CUDAStreamGuard stream_;
  std::optional<BackwardOnThisThread> backward_here_;
};

}  // namespace reprise::detail
