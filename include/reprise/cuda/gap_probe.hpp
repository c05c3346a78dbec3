#pragma once

// A body may put work on its stream between two operators, with a raw launch for instance, or wait
// for that stream. Neither CUDA nor libtorch tells of that, and capturing the stream to find out
// would change what the body does. So a *sensor* puts work of its own at both ends of each such
// gap.

#include <ATen/cuda/CUDAContextLight.h>

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/cuda/gap_sensors.hpp"
#include "reprise/cuda/stream_gate.hpp"

namespace reprise::detail {

/// Watches the gaps between the operators of one eager run. It may suspect a gap wrongly, as when
/// the host stalls or other threads use the stream.
class GapProbe {
 public:
  explicit GapProbe(c10::Stream stream) : stream_(stream) {}

  /// Has the driver compile the sensor now, and not in the first run that is watched.
  void load() const {
    if (stream_.device().is_cuda()) (void)best_sensor();
  }

  /// The operator `index` has returned.
  void open(std::size_t index) {
    if (!stream_.device().is_cuda()) return;
    close();
    // A tool that makes each launch wait would have the sensor time out in each gap.
    if (stalls_in_a_row_ >= 8) return gaps_.push_back({index, std::nullopt});
    if (!sensor_) sensor_ = best_sensor();
    const auto begun = std::chrono::steady_clock::now();
    gaps_.push_back({index, sensor_->open()});
    const bool has_stalled = std::chrono::steady_clock::now() - begun > longest_hold / 2;
    stalls_in_a_row_ = has_stalled ? stalls_in_a_row_ + 1 : 0;
    is_open_ = true;
  }

  /// The next operator is about to run, or the body has ended.
  void close() {
    if (std::exchange(is_open_, false)) sensor_->close();
  }

  /// Forgets the gaps after the operators from `index` on.
  void discard(std::size_t index) {
    close();
    while (!gaps_.empty() && gaps_.back().index >= index) gaps_.pop_back();
  }

  /// The operators after which the body may have used the stream. The host waits.
  [[nodiscard]] std::vector<std::size_t> suspects() {
    close();
    std::vector<std::size_t> found;
    if (gaps_.empty()) return found;
    const std::vector<bool> readings = sensor_->readings();
    for (const auto& [index, reading] : gaps_) {
      if ((!reading || readings[*reading]) && (found.empty() || found.back() != index))
        found.push_back(index);
    }
    return found;
  }

 private:
  struct Gap {
    std::size_t index;
    /// Its position among the sensor's readings, if it has been watched.
    std::optional<std::size_t> reading;
  };

  [[nodiscard]] c10::cuda::CUDAStream stream() const { return c10::cuda::CUDAStream{stream_}; }

  [[nodiscard]] std::unique_ptr<GapSensor> best_sensor() const {
    if (at::cuda::getDeviceProperties(stream_.device_index())->major >= 9)
      return std::make_unique<OverlapSensor>(stream());
    return std::make_unique<TimingSensor>(stream());
  }

  c10::Stream stream_;
  std::unique_ptr<GapSensor> sensor_;
  std::vector<Gap> gaps_;
  bool is_open_ = false;
  int stalls_in_a_row_ = 0;
};

}  // namespace reprise::detail
