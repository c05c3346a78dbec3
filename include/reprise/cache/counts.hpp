#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "reprise/cache/options.hpp"

namespace reprise::detail {

/// In the order of `EagerCauses`.
enum class Why : std::uint8_t {
  disabled,
  no_gpu,
  size,
  arguments,
  guard,
  early,
  cost,
  fallback,
  unprepared
};

/// The parts of `GraphedStats` that calls count without a lock.
class Counts {
 public:
  std::atomic<std::size_t>& eager(Why cause) { return eager_.at(static_cast<std::size_t>(cause)); }

  void add_to(GraphedStats& stats) const {
    stats.eager = {eager_[0], eager_[1], eager_[2], eager_[3], eager_[4],
                   eager_[5], eager_[6], eager_[7], eager_[8]};
    stats.eager_calls = std::accumulate(eager_.begin(), eager_.end(), std::size_t{0});
    stats.failed_guards = failed_guards;
    stats.resumed = resumed;
  }

  std::atomic<std::size_t> failed_guards = 0;
  std::atomic<std::size_t> resumed = 0;

 private:
  std::array<std::atomic<std::size_t>, 9> eager_{};
};

}  // namespace reprise::detail
