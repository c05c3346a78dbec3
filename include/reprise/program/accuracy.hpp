#pragma once

// Whether a kernel that rounds otherwise is as close to a float64 run as libtorch's are.

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "reprise/state/compare.hpp"

namespace reprise::detail {

/// A result with fewer elements than this says too little about a kernel in one run.
inline constexpr std::int64_t few_elements = 64;

/// The errors of one result, over any number of runs.
class Errors {
 public:
  /// All three have one shape, and `eager` and `own` one dtype. The host waits.
  [[gnu::cold]] void add(const at::Tensor& exact, const at::Tensor& eager, const at::Tensor& own) {
    const at::Tensor truth = exact.reshape({1, -1});
    const at::Tensor both = at::stack({eager, own}).reshape({2, -1});
    last_place_ = last_place_of(own.scalar_type());
    if (truth.numel() < few_elements) {
      small_results_.push_back(at::cat({truth.to(at::kDouble), both.to(at::kDouble)}));
      return;
    }
    for_each_chunk(truth.numel(), [&](std::int64_t begin, std::int64_t end) {
      add_part(truth.slice(1, begin, end).to(at::kDouble),
               both.slice(1, begin, end).to(at::kDouble));
    });
  }

  /// At most twice eager's on average, and nowhere far above its worst. Eager's error may be zero
  /// by luck, so a part of the last place is allowed as well.
  [[nodiscard]] bool acceptable() {
    // Small results are measured together, so that one whose terms happen to cancel is compared
    // with the typical size of them all.
    if (!small_results_.empty()) {
      const at::Tensor all = at::cat(std::exchange(small_results_, {}), 1);
      if (all.numel() > 0) add_part(all.slice(0, 0, 1), all.slice(0, 1));
    }
    return own_sum_ <= (2 * eager_sum_) + (inexact_ * last_place_ / 16) &&
           own_worst_ <= (8 * eager_worst_) + (4 * last_place_);
  }

  [[nodiscard]] double ratio() const { return own_sum_ / eager_sum_; }

 private:
  /// `both` has a row for eager's results and one for the others.
  void add_part(const at::Tensor& exact, const at::Tensor& both) {
    const at::Tensor ignored = ~(exact.isfinite() & both[0].isfinite());
    const at::Tensor size = exact.abs().masked_fill(ignored, 0);
    // Relative errors would be without bound where terms cancel. If they cancel everywhere, the
    // errors are taken relative to the inputs, which are near 1.
    const at::Tensor typical = size.mean();
    const at::Tensor errors = ((both - exact).abs() / (size + typical.masked_fill(typical == 0, 1)))
                                  .nan_to_num(infinity, infinity)
                                  .masked_fill(ignored, 0);
    const at::Tensor lost = exact.isnan() & both[0].isnan() & ~both[1].isnan();
    const at::Tensor counts = at::cat({lost, (errors > 0).any(0, true)}).sum(1, false, at::kDouble);
    const at::Tensor found = at::cat({errors.sum(1), errors.amax(1), counts}).cpu();
    const auto* figures = found.const_data_ptr<double>();
    eager_sum_ += figures[0];
    own_sum_ += figures[1] + (figures[4] > 0 ? infinity : 0);
    eager_worst_ = std::max(eager_worst_, figures[2]);
    own_worst_ = std::max(own_worst_, figures[3]);
    inexact_ += figures[5];
  }

  /// Nothing is wider than float64, so there eager's results are the measure, and have no error.
  static double last_place_of(at::ScalarType dtype) {
    return dtype == at::kDouble     ? 0x1p-44
           : dtype == at::kFloat    ? 0x1p-23
           : dtype == at::kHalf     ? 0x1p-10
           : dtype == at::kBFloat16 ? 0x1p-7
                                    : 0;
  }

  /// Each has three rows, for the exact results, eager's and the kernel's.
  std::vector<at::Tensor> small_results_;
  double eager_sum_ = 0;
  double own_sum_ = 0;
  double eager_worst_ = 0;
  double own_worst_ = 0;
  double inexact_ = 0;  ///< The elements that either has an error in.
  double last_place_ = 0;
};

}  // namespace reprise::detail
