#pragma once

// How far apart two results may be and still count as equal.

#include <ATen/ATen.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace reprise::detail {

inline constexpr double infinity = std::numeric_limits<double>::infinity();

/// The real numbers of `tensor`, in one dimension.
inline at::Tensor numbers_of(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.detach().contiguous().view(-1).as_strided({tensor.numel()}, {1});
  return flat.is_complex() ? at::view_as_real(flat).view(-1) : flat;
}

/// Calls `visit` with parts of `count` elements that are small enough for temporaries.
inline void for_each_chunk(std::int64_t count,
                           c10::function_ref<void(std::int64_t, std::int64_t)> visit) {
  constexpr std::int64_t chunk = std::int64_t{1} << 21U;
  for (std::int64_t begin = 0; begin < count; begin += chunk) {
    visit(begin, std::min(count, begin + chunk));
  }
}

/// For tensors of one shape and dtype. The host waits.
inline bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  return a.numel() == 0 || at::equal(numbers_of(a).view(at::kByte), numbers_of(b).view(at::kByte));
}

/// It is NaN if any of the `numbers` is. The host waits.
inline double largest_magnitude(const at::Tensor& numbers) {
  const auto [least, most] = at::aminmax(numbers);
  return std::max(-least.item<double>(), most.item<double>());
}

/// The magnitudes that the rounding errors of a result are relative to.
struct Scale {
  double top = 0;  ///< The largest finite one.
  /// The largest without masks: large values in a narrow band, far above all others.
  double bulk = 0;
};

inline constexpr double smallest_mask = 100;

[[gnu::cold]] inline Scale scale_of(const at::Tensor& tensor) {
  constexpr double band = 32;
  const at::Tensor numbers = numbers_of(tensor);
  // The largest magnitude below `limit`, and the smallest that is not.
  const auto around = [&](double limit) {
    std::pair found{0.0, infinity};
    for_each_chunk(numbers.numel(), [&](std::int64_t begin, std::int64_t end) {
      const at::Tensor x = numbers.slice(0, begin, end).to(at::kDouble).abs().nan_to_num(0, 0);
      const at::Tensor below = x < limit;
      found.first = std::max(found.first, (x * below).max().item<double>());
      found.second = std::min(found.second, x.masked_fill(below, infinity).min().item<double>());
    });
    return found;
  };
  const double top = around(infinity).first;
  for (double bulk = top;;) {
    if (bulk < smallest_mask) return {top, bulk};
    const auto [next, bottom] = around(bulk / band);
    if (bottom < std::max(band * next, smallest_mask)) return {top, bulk};
    bulk = next;
  }
}

/// The error, relative to a result's `Scale`, that a different order of summation can cause in a
/// whole model that computes in `dtype`.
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

struct Distance {
  /// The largest difference. NaN equals NaN, and is infinitely far from the rest.
  double error = 0;
  double scale = 0;
  std::int64_t beyond_rounding = 0;  ///< Elements that rounding does not explain.
  std::int64_t beyond_noise = 0;     ///< Those of them that the noise does not explain either.
};

/// The `distance` of real numbers in the usual case, where all are finite and small and differ only
/// by rounding. That takes few of libtorch's kernels, each of which is slow to load the first time.
inline std::optional<Distance> usual_distance(const at::Tensor& a, const at::Tensor& b,
                                              double tolerance) {
  Distance found;
  bool is_usual = a.is_floating_point();
  for_each_chunk(a.numel(), [&](std::int64_t begin, std::int64_t end) {
    if (!is_usual) return;
    const at::Tensor x = a.slice(0, begin, end).to(at::kDouble);
    const double top = largest_magnitude(x);
    const double gap = largest_magnitude(x - b.slice(0, begin, end).to(at::kDouble));
    is_usual = top < smallest_mask && std::isfinite(gap);
    found = {std::max(found.error, gap), std::max(found.scale, top)};
  });
  return is_usual && found.error <= tolerance * found.scale ? std::optional{found} : std::nullopt;
}

/// For tensors of one shape and dtype. `noise` is the largest error between repeated runs.
[[gnu::cold]] inline Distance distance(const at::Tensor& reference, const at::Tensor& other,
                                       double tolerance, double noise) {
  if (same_bits(reference, other)) return {};
  const at::Tensor a = numbers_of(reference);
  const at::Tensor b = numbers_of(other);
  if (const auto usual = usual_distance(a, b, tolerance)) return *usual;
  const Scale scale = scale_of(reference);
  Distance result{.scale = scale.bulk > 0 ? scale.bulk : scale.top};
  for_each_chunk(a.numel(), [&](std::int64_t begin, std::int64_t end) {
    const at::Tensor x = a.slice(0, begin, end).to(at::kDouble);
    const at::Tensor y = b.slice(0, begin, end).to(at::kDouble);
    at::Tensor gap = (x - y).abs().masked_fill((x == y) | (x.isnan() & y.isnan()), 0);
    gap = gap.nan_to_num(infinity, infinity);
    // Large integers may differ by less than a double can show.
    if (!a.is_floating_point()) gap = gap.maximum(a.slice(0, begin, end) != b.slice(0, begin, end));
    const at::Tensor rounding =
        (4 * x.abs().nan_to_num(0, 0)).clamp(scale.bulk, scale.top) * tolerance;
    const at::Tensor beyond = gap > rounding + (8 * rounding.clamp_max(noise));
    result.error = std::max(result.error, gap.max().item<double>());
    result.beyond_rounding += beyond.sum().item<std::int64_t>();
    result.beyond_noise += (beyond & (gap > 8 * noise)).sum().item<std::int64_t>();
  });
  return result;
}

/// The mean difference where `reference` is finite, relative to its mean magnitude there. Infinite
/// if `other` is not finite in all those places. For real tensors of one shape.
[[gnu::cold]] inline double relative_gap(const at::Tensor& reference, const at::Tensor& other) {
  if (same_bits(reference, other)) return 0;
  const at::Tensor a = numbers_of(reference);
  const at::Tensor b = numbers_of(other);
  double gap = 0;
  double size = std::numeric_limits<double>::min();
  for_each_chunk(a.numel(), [&](std::int64_t begin, std::int64_t end) {
    const at::Tensor x = a.slice(0, begin, end).to(at::kDouble);
    const at::Tensor ignored = ~x.isfinite();
    gap += (x - b.slice(0, begin, end)).abs().masked_fill(ignored, 0).sum().item<double>();
    size += x.abs().masked_fill(ignored, 0).sum().item<double>();
  });
  return std::isfinite(gap) ? std::min(gap / size, std::numeric_limits<double>::max()) : infinity;
}

/// A tensor that a run produced or changed.
struct Observed {
  std::string label;
  at::Tensor value;
  /// It depends on an operator that adds in no fixed order, so runs may agree only by chance.
  bool unordered = false;
  /// Where `value` has only the parts that runs have changed, adds those of later runs.
  std::function<at::Tensor(const at::Tensor&)> complete{};

  [[nodiscard]] at::Tensor whole() const {
    return complete && value.defined() ? complete(value) : value;
  }
};

/// What a comparison allows beyond the variation that the reference has shown.
struct Leeway {
  /// Other kernels ran, so every result may differ by rounding at this relative precision.
  std::optional<double> precision{};
  /// Noise may tip a few elements over a threshold, as in Adam's first step or an argmax.
  bool tipping = true;
};

/// The results of some runs, and how much each varies by itself.
class Reference {
 public:
  [[nodiscard]] const std::vector<Observed>& results() const { return results_; }

  [[nodiscard]] bool noisy() const {
    return std::any_of(noise_.begin(), noise_.end(), [](auto& noise) { return noise.error > 0; });
  }

  /// The label of a result whose bits vary from run to run, or may.
  [[nodiscard]] std::optional<std::string> varying() const {
    for (std::size_t i = 0; i < results_.size(); ++i) {
      if (noise_[i].error > 0 || (results_[i].unordered && results_[i].value.defined()))
        return results_[i].label;
    }
    return std::nullopt;
  }

  /// Describes a result in which repeated runs differ by more than another order of their sums
  /// explains. The first so many results are `outputs`, and the others state.
  [[nodiscard]] std::optional<std::string> drift(std::size_t outputs) const {
    for (std::size_t i = 0; i < results_.size(); ++i) {
      const Observed& result = results_[i];
      const bool is_state = i >= outputs;
      // Rounding can tip a few outputs over a threshold, and turn any step of an optimizer round.
      if (!result.value.defined() || (is_state && result.unordered)) continue;
      const std::int64_t tipped = is_state || result.unordered ? result.value.numel() / 100 : 0;
      if (noise_[i].beyond_rounding > tipped)
        return c10::str(result.label, " by ", noise_[i].error);
    }
    return std::nullopt;
  }

  /// Takes `results` as the reference. With `repeat`, they come from the same work as the last.
  void update(std::vector<Observed> results, bool repeat) {
    if (!repeat) noise_.clear();
    noise_.resize(results.size());
    for (std::size_t i = 0; repeat && i < std::min(results.size(), results_.size()); ++i) {
      const at::Tensor before = results_[i].whole();
      const at::Tensor now = results[i].whole();
      if (!comparable(now, before)) continue;
      const Distance found = distance(before, now, rounding_tolerance(before.scalar_type()), 0);
      noise_[i].error = std::max(noise_[i].error, found.error);
      noise_[i].beyond_rounding = std::max(noise_[i].beyond_rounding, found.beyond_rounding);
    }
    results_ = std::move(results);
  }

  /// Describes the first result that is too far off. One that repeats itself must be equal.
  [[nodiscard]] std::optional<std::string> mismatch(const std::vector<Observed>& results,
                                                    Leeway leeway = {}) const {
    for (std::size_t i = 0; i < std::min(results.size(), results_.size()); ++i) {
      const at::Tensor expected = results_[i].whole();
      const at::Tensor actual = results[i].whole();
      if (!expected.defined() || !actual.defined()) continue;
      if (!comparable(expected, actual)) {
        return c10::str(results_[i].label, " has shape ", actual.sizes(), " instead of ",
                        expected.sizes());
      }
      const Distance& noise = noise_[i];
      const bool varies = noise.error > 0 || results_[i].unordered || results[i].unordered;
      double tolerance = rounding_tolerance(expected.scalar_type());
      if (tolerance > 0 && leeway.precision) tolerance = std::max(tolerance, *leeway.precision);
      if (!varies && !leeway.precision) tolerance = 0;
      const Distance found = distance(expected, actual, tolerance, noise.error);
      const bool may_tip = varies && leeway.tipping && std::isfinite(found.error);
      const std::int64_t few = may_tip ? std::min<std::int64_t>(expected.numel() / 100, 8) : 0;
      if (found.beyond_noise <= few && found.beyond_rounding <= (4 * noise.beyond_rounding) + few) {
        continue;
      }
      return c10::str(results_[i].label, " is off by ", found.error, " where values reach ",
                      found.scale, ", in ", found.beyond_rounding, " of ", expected.numel(),
                      " elements");
    }
    return std::nullopt;
  }

 private:
  static bool comparable(const at::Tensor& a, const at::Tensor& b) {
    return a.defined() && b.defined() && a.sizes() == b.sizes() &&
           a.scalar_type() == b.scalar_type();
  }

  std::vector<Observed> results_;
  std::vector<Distance> noise_;
};

}  // namespace reprise::detail
