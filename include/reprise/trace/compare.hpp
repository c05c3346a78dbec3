#pragma once

// How far apart two results may be and still count as equal.

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <vector>

namespace reprise::detail {

struct Distance {
  double error =
      0;  ///< The largest difference. NaN equals NaN and is infinitely far from the rest.
  double scale = 0;           ///< The largest finite magnitude in the reference.
  std::int64_t outliers = 0;  ///< Elements that differ by more than the given limit.
};

/// For tensors of one shape and dtype. The host waits.
[[gnu::cold]] inline Distance distance(const at::Tensor& reference, const at::Tensor& other,
                                       std::optional<double> limit = {}) {
  Distance result;
  const at::Tensor a = reference.contiguous().view(-1).as_strided({reference.numel()}, {1});
  const at::Tensor b = other.contiguous().view(-1).as_strided({other.numel()}, {1});
  if (a.numel() == 0 || at::equal(a.view(at::kByte), b.view(at::kByte))) return result;

  constexpr double infinity = std::numeric_limits<double>::infinity();
  constexpr std::int64_t chunk = std::int64_t{1} << 21U;  // Bounds the temporaries.
  const auto widen = [](const at::Tensor& part) {
    return (part.is_complex() ? at::view_as_real(part) : part).to(at::kDouble);
  };
  for (std::int64_t start = 0; start < a.numel(); start += chunk) {
    const at::Tensor x = widen(a.slice(0, start, start + chunk));
    const at::Tensor y = widen(b.slice(0, start, start + chunk));
    const at::Tensor gap = (x - y).abs().masked_fill((x == y) | (x.isnan() & y.isnan()), 0);
    result.error = std::max(result.error, gap.nan_to_num(infinity, infinity).max().item<double>());
    if (limit) result.outliers += (gap > *limit).sum().item<std::int64_t>();
    result.scale = std::max(result.scale, x.abs().nan_to_num(0, 0).max().item<double>());
  }
  // Large integers may differ by less than a double can show.
  if (c10::isIntegralType(a.scalar_type(), true)) result.error = std::max(result.error, 1.0);
  return result;
}

/// The error, relative to a tensor's largest magnitude, that a different order of summation can
/// cause in a whole model that computes in `dtype`.
inline double rounding_tolerance(at::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kDouble:
      return 1e-10;
    case at::kFloat:
      return 1e-4;
    case at::kHalf:
      return 8e-3;
    case at::kBFloat16:
      return 4e-2;
    default:
      return c10::isFloatingType(dtype) ? 0.25 : 0;
  }
}

/// A tensor that a run produced or changed.
struct Observed {
  std::string label;
  at::Tensor value;
};

/// Eager results, and how much they vary by themselves from run to run.
class Reference {
 public:
  [[nodiscard]] const std::vector<Observed>& results() const { return results_; }

  [[nodiscard]] bool noisy() const {
    return std::any_of(noise_.begin(), noise_.end(), [](double noise) { return noise > 0; });
  }

  /// Takes `results` as the reference. With `repeat`, they come from the same work as the last.
  void update(std::vector<Observed> results, bool repeat) {
    if (!repeat) noise_.clear();
    noise_.resize(results.size());
    for (std::size_t i = 0; repeat && i < std::min(results.size(), results_.size()); ++i) {
      if (!comparable(results[i].value, results_[i].value)) continue;
      noise_[i] = std::max(noise_[i], distance(results_[i].value, results[i].value).error);
    }
    results_ = std::move(results);
  }

  /// Describes the first result that is too far off. Without `precision` the same kernels are
  /// taken to have run, so only operators that are not deterministic excuse a difference; with it,
  /// rounding at that relative precision does too.
  [[nodiscard]] std::optional<std::string> mismatch(const std::vector<Observed>& results,
                                                    std::optional<double> precision = {}) const {
    for (std::size_t i = 0; i < std::min(results.size(), results_.size()); ++i) {
      const at::Tensor& expected = results_[i].value;
      const at::Tensor& actual = results[i].value;
      if (!expected.defined() || !actual.defined()) continue;
      if (!comparable(expected, actual)) {
        return c10::str(results_[i].label, " has shape ", actual.sizes(), " instead of ",
                        expected.sizes());
      }
      double tolerance = rounding_tolerance(expected.scalar_type());
      if (tolerance > 0 && precision) tolerance = std::max(tolerance, *precision);
      if (!precision && !noisy()) tolerance /= 8;  // Two runs may have agreed by chance.
      const Distance found = distance(expected, actual);
      const double limit = std::max(8 * noise_[i], tolerance * found.scale);
      if (found.error <= limit) continue;
      // Noise can tip a few elements over a threshold, as in Adam's first step or an argmax.
      if (noisy() && std::isfinite(found.error) &&
          distance(expected, actual, limit).outliers * 100 <= expected.numel())
        continue;
      return c10::str(results_[i].label, " is off by ", found.error, " where values reach ",
                      found.scale);
    }
    return std::nullopt;
  }

 private:
  static bool comparable(const at::Tensor& a, const at::Tensor& b) {
    return a.defined() && b.defined() && a.sizes() == b.sizes() &&
           a.scalar_type() == b.scalar_type();
  }

  std::vector<Observed> results_;
  std::vector<double> noise_;
};

}  // namespace reprise::detail
