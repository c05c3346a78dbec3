#pragma once

// How the outputs of a padded call are cut back, and for which calls one check holds.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "reprise/buckets/fit.hpp"
#include "reprise/replay/executable.hpp"
#include "reprise/trace/differences.hpp"

namespace reprise::detail {

/// Tells the runs of a body with breaks apart, as far as that matters for cutting their `outputs`.
[[gnu::cold]] inline std::uint64_t kind_of_run(const std::vector<Step>& steps,
                                               const Signature& outputs) {
  std::uint64_t digest = learned_in(steps);
  for (const Slot& slot : outputs.slots) {
    for (const std::int64_t size : slot.sizes) digest = mix(digest, size);
  }
  return digest;
}

/// What one unpadded run showed of the output shapes, and which other sizes that holds for.
class CutRule {
 public:
  /// `exact` and `padded` are the output shapes of the two runs.
  CutRule(Fit fit, Cuts exact, const Cuts& padded)
      : fit_(std::move(fit)), cuts_(std::move(exact)), padded_(padded) {
    proven_.assign(fit_.sizes.size(), !cuts_.empty());
    for (std::size_t out = 0; out < cuts_.size(); ++out) {
      const std::size_t before = follows_.size();
      for (std::size_t dim = 0; dim < cuts_[out].size(); ++dim) {
        if (cuts_[out][dim] == padded[out][dim]) continue;
        const std::size_t axis = axis_with(fit_, cuts_[out][dim], padded[out][dim]);
        regular_ = regular_ && axis < fit_.sizes.size();
        follows_.push_back({out, dim, axis});
      }
      for (std::size_t k = 0; k < proven_.size(); ++k) {
        const auto same = [&](const Follow& follow) { return follow.axis == group(fit_, k); };
        proven_[k] =
            proven_[k] && std::any_of(follows_.begin() + static_cast<std::ptrdiff_t>(before),
                                      follows_.end(), same);
      }
    }
  }

  /// An output that did not follow an axis may still do so in steps, as after a strided
  /// convolution. It is trusted to stay as it is only between the size seen and the bucket.
  [[nodiscard]] bool covers(const Fit& fit) const {
    if (fit.at_edge && !edge_holds) return false;
    if (fit.sizes == fit_.sizes || !fit.padded()) return true;
    for (std::size_t k = 0; k < fit.sizes.size(); ++k) {
      const bool was_padded = fit_.sizes[k] != fit_.buckets[k];
      const std::size_t leader = group(fit_, k);
      const auto follows = [&](const Follow& follow) { return follow.axis == leader; };
      if (was_padded && fit.sizes[k] != fit.sizes[leader] && std::ranges::any_of(follows_, follows))
        return false;
      if (fit.sizes[k] < fit_.sizes[k] && !(was_padded && (settled || proven_[k]))) return false;
      // One dimension's padding may be all that has kept another's out, as a last bag does.
      const std::int64_t now = fit.padding_with(k);
      const std::int64_t then = fit_.padding_with(k);
      if ((now == 0 && then > 0) || (reached && now > 2 * then)) return false;
    }
    return regular_;
  }

  /// Whether a padded call has given `results` of the shapes that this rule was made for.
  [[nodiscard]] bool is_for(const Tensors& results) const {
    const auto has_sizes = [](const at::Tensor& result, const at::DimVector& sizes) {
      return result.defined() && result.sizes() == c10::IntArrayRef{sizes};
    };
    // The check may have added gradients after the results.
    return results.size() <= padded_.size() &&
           std::equal(results.begin(), results.end(), padded_.begin(), has_sizes);
  }

  [[nodiscard]] Cuts cuts(const Fit& fit) const {
    Cuts cuts = cuts_;
    if (!regular_) return cuts;
    for (const Follow& follow : follows_) cuts[follow.output][follow.dim] = fit.sizes[follow.axis];
    return cuts;
  }

  /// The `kind_of_run` of the padded run.
  std::uint64_t kind = 0;
  /// As `shapes_are_settled`.
  bool settled = false;
  /// Other padding gives other results. What this one adds is within rounding, but may grow with
  /// it.
  bool reached = false;
  /// The body stays within a narrowed tensor that has just the size that `by` tells.
  bool edge_holds = true;

 private:
  struct Follow {
    std::size_t output;
    std::size_t dim;
    std::size_t axis;
  };

  /// The first axis that went from `size` to `bucket`, or the number of axes.
  static std::size_t axis_with(const Fit& fit, std::int64_t size, std::int64_t bucket) {
    std::size_t k = 0;
    while (k < fit.sizes.size() && (fit.sizes[k] != size || fit.buckets[k] != bucket)) ++k;
    return k;
  }
  /// Axes with equal numbers cannot be told apart.
  static std::size_t group(const Fit& fit, std::size_t k) {
    return axis_with(fit, fit.sizes[k], fit.buckets[k]);
  }

  Fit fit_;
  Cuts cuts_;
  Cuts padded_;
  std::vector<Follow> follows_;
  std::vector<bool> proven_;  ///< Every output follows this axis.
  bool regular_ = true;       ///< Every dimension that changed follows an axis.
};

}  // namespace reprise::detail
