#pragma once

// A body may put work on its stream between two operators, with a raw launch for instance, or wait
// for that stream. Neither CUDA nor libtorch tells of that, and capturing the stream to find out
// would change what the body does. But it shows in the time between two events. The stream is kept
// busy meanwhile, so that the device comes to both events only after the host has enqueued them.

#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/Sleep.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

namespace reprise::detail {

/// Watches the gaps between the operators of one eager run. It may suspect a gap wrongly, when the
/// host is slow or other threads use the stream.
class GapProbe {
 public:
  explicit GapProbe(c10::Stream stream) : stream_(stream) {}

  /// The operator `index` has returned.
  void open(std::size_t index) {
    if (!stream_.device().is_cuda()) return;
    keep_busy();
    Gap& gap = gaps_.emplace_back();
    gap.index = index;
    gap.before.record(stream());
    gap.begin.record(stream());
    is_open_ = true;
  }

  /// The next operator is about to run, or the body has ended.
  void close() {
    if (!std::exchange(is_open_, false)) return;
    Gap& gap = gaps_.back();
    gap.end.record(stream());
    gap.was_reached = gap.before.query();
  }

  /// Runs an operator, and tells whether the device has caught up with the host meanwhile. It has
  /// if the operator waits for the device.
  template <class F>
  bool may_wait(const F& run) {
    if (!stream_.device().is_cuda()) return run(), false;
    keep_busy();
    at::cuda::CUDAEvent before;
    before.record(stream());
    run();
    return before.query();
  }

  /// The operators after which the body may have used the stream. The host waits.
  [[nodiscard]] std::vector<std::size_t> suspects() {
    close();
    std::vector<std::size_t> found;
    if (gaps_.empty()) return found;
    gaps_.back().end.synchronize();
    // Two events with nothing between them tell how long an empty gap is.
    std::vector<float> empty;
    for (const Gap& gap : gaps_) empty.push_back(gap.before.elapsed_time(gap.begin));
    const auto middle = empty.begin() + ((std::ssize(empty) - 1) / 2);
    std::ranges::nth_element(empty, middle);
    for (const Gap& gap : gaps_) {
      const bool is_long = gap.begin.elapsed_time(gap.end) > *middle + shortest_work_ms;
      if ((gap.was_reached || is_long) && (found.empty() || found.back() != gap.index))
        found.push_back(gap.index);
    }
    return found;
  }

 private:
  /// Less than an empty kernel or a fill of one byte adds to a gap.
  static constexpr float shortest_work_ms = 0.0006F;
  /// About 300 microseconds.
  static constexpr std::int64_t spin_cycles = 500'000;

  struct Gap {
    std::size_t index = 0;
    at::cuda::CUDAEvent before{cudaEventDefault};
    at::cuda::CUDAEvent begin{cudaEventDefault};
    at::cuda::CUDAEvent end{cudaEventDefault};
    /// The device came to it while it was still open.
    bool was_reached = false;
  };

  [[nodiscard]] c10::cuda::CUDAStream stream() const { return c10::cuda::CUDAStream{stream_}; }

  /// Leaves two spins unfinished, so that at least one whole spin is still to come.
  void keep_busy() {
    const c10::cuda::CUDAStreamGuard on_stream{stream_};
    for (at::cuda::CUDAEvent& finished : spins_) {
      if (!finished.query()) continue;
      at::cuda::sleep(spin_cycles);
      finished.record(stream());
    }
  }

  c10::Stream stream_;
  std::array<at::cuda::CUDAEvent, 2> spins_;
  std::deque<Gap> gaps_;
  bool is_open_ = false;
};

}  // namespace reprise::detail
