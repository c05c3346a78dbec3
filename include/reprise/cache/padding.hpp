#pragma once

// Finding out whether padding is harmless, and how outputs are cut back.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cache/buckets.hpp"
#include "reprise/capture/warm_up.hpp"
#include "reprise/replay/executable.hpp"

namespace reprise::detail {

/// Tells the runs of a body with guards apart, as far as that matters for cutting their `outputs`.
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
  CutRule(Fit fit, Cuts exact, const Cuts& padded) : fit_(std::move(fit)), cuts_(std::move(exact)) {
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
    if (fit.sizes == fit_.sizes) return true;
    for (std::size_t k = 0; k < fit.sizes.size(); ++k) {
      const bool was_padded = fit_.sizes[k] != fit_.buckets[k];
      const std::size_t leader = group(fit_, k);
      if (was_padded && fit.sizes[k] != fit.sizes[leader]) return false;
      if (fit.sizes[k] < fit_.sizes[k] && !(was_padded && proven_[k])) return false;
    }
    return regular_;
  }

  [[nodiscard]] Cuts cuts(const Fit& fit) const {
    Cuts cuts = cuts_;
    if (!regular_) return cuts;
    for (const Follow& follow : follows_) cuts[follow.output][follow.dim] = fit.sizes[follow.axis];
    return cuts;
  }

  /// The `kind_of_run` of the padded run.
  std::uint64_t kind = 0;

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
  std::vector<Follow> follows_;
  std::vector<bool> proven_;  ///< Every output follows this axis.
  bool regular_ = true;       ///< Every dimension that changed follows an axis.
};

/// Whether an integer input holds its pad value. A padded index then names the same place as a real
/// one, and the real write may hide the padding's.
[[gnu::cold]] inline bool holds_pad_value(const Signature& padded, const Flat& in) {
  for (std::size_t i = 0; i < padded.slots.size(); ++i) {
    if (!c10::isIntegralType(padded.slots[i].dtype, false)) continue;
    for (const Pad& pad : padded.slots[i].pads) {
      if (in.leaves[i].tensor->eq(pad.value).any().item<bool>()) return true;
    }
  }
  return false;
}

/// What `check_padding` found.
struct PaddingVerdict {
  CutRule rule;
  /// It holds for this call, but another's values could show more.
  bool doubtful;
};

/// Compares a padded run with an unpadded one, and throws if they differ. The warm-up has
/// settled on `exact`. Gives nothing if others wrote to what the body reads meanwhile.
[[gnu::cold]] inline std::optional<PaddingVerdict> check_padding(WarmUp& warm_up,
                                                                 const Signature& exact,
                                                                 const Signature& padded,
                                                                 const Flat& in, const Fit& fit,
                                                                 bool allow_random) {
  const auto refuse = [&](const std::string& what) {
    raise(Errc::replay_mismatch, "padding from ", c10::IntArrayRef{fit.sizes}, " to ",
          c10::IntArrayRef{fit.buckets}, " changes the answer: ", what,
          "; mask the padding out with Buckets::true_size, choose another pad value, or do without "
          "buckets");
  };
  const bool random = warm_up.last().is_random();
  if (random && !allow_random) {
    raise(Errc::invalid_argument,
          "the body draws random numbers, and padding changes which ones; accept that with "
          "GraphedOptions::pad_random, or do without buckets");
  }
  Cuts exact_sizes;
  Cuts padded_sizes;
  std::optional<std::uint64_t> kind;
  // The last run was an unpadded one on `call`.
  const auto compare = [&](const Flat& call, bool vary_state) -> std::optional<std::string> {
    const Run repeat = warm_up.last();
    warm_up.run({padded, call}, false, vary_state);
    Run wide = warm_up.last();
    // Other values may take another route, whose shapes say nothing of this call's.
    const bool first = !kind.has_value();
    if (first) kind = kind_of_run(wide.record.steps, wide.output_signature.value_or(Signature{}));
    // Once more, now that all the state which either shape writes is known.
    warm_up.run({exact, call}, false, vary_state);
    const Run& narrow = warm_up.last();
    if (wide.outputs.extents != narrow.outputs.extents) refuse("the number of outputs differs");
    for (std::size_t i = 0; i < wide.outputs.tensors.size(); ++i) {
      at::Tensor& output = wide.outputs.tensors[i];
      const c10::IntArrayRef sizes = narrow.outputs.tensors[i].sizes();
      if (sizes.size() != output.sizes().size() ||
          !std::equal(sizes.begin(), sizes.end(), output.sizes().begin(), std::less_equal<>{})) {
        refuse(c10::str(narrow.output_signature->name(i), " has shape ", output.sizes(),
                        ", which cannot be cut to ", sizes));
      }
      if (first) exact_sizes.emplace_back(sizes), padded_sizes.emplace_back(output.sizes());
      output = corner(output, sizes);
    }
    for (std::size_t i = 0; i < wide.inputs.size(); ++i) {
      if (wide.inputs[i].defined()) wide.inputs[i] = corner(wide.inputs[i], exact.slots[i].sizes);
    }
    if (random || !warm_up.can_undo()) return std::nullopt;
    Reference reference;
    reference.update(warm_up.results_of(repeat, exact), false);
    reference.update(warm_up.results_of(narrow, exact), true);
    return reference.mismatch(warm_up.results_of(wide, exact), {precision_of(narrow.record)});
  };

  std::optional<std::string> mismatch = compare(in, false);
  const auto& state = warm_up.last().state;
  const bool writes = std::any_of(state.begin(), state.end(), [](auto& s) { return s.defined(); });
  const auto bland = [](const Leaf& leaf) {
    return VariedCall::varies(leaf) && is_bland(*leaf.tensor);
  };
  // Zeros that are mixed with zeros, or written over zeros, show nothing.
  if (!mismatch && !random && warm_up.can_undo() &&
      (writes || std::any_of(in.leaves.begin(), in.leaves.end(), bland))) {
    const VariedCall other{in};
    warm_up.run({exact, other.flat}, false, writes);
    mismatch = compare(other.flat, writes);
    if (mismatch) *mismatch += ", with other values than this call's in the inputs and the state";
  }
  if (mismatch && warm_up.disturbance()) return std::nullopt;
  if (mismatch) refuse(*mismatch);
  CutRule rule{fit, std::move(exact_sizes), padded_sizes};
  rule.kind = kind.value_or(0);
  return PaddingVerdict{std::move(rule), writes && holds_pad_value(padded, in)};
}

}  // namespace reprise::detail
