#pragma once

// How one call goes into its buckets.

#include <c10/util/SmallVector.h>

#include <cstddef>
#include <cstdint>
#include <forward_list>
#include <optional>
#include <utility>

#include "reprise/core/body.hpp"

namespace reprise::detail {

/// The smallest of `sizes` that holds `size`.
inline std::optional<std::int64_t> bucket_for(c10::IntArrayRef sizes, std::int64_t size) {
  std::optional<std::int64_t> best;
  for (const std::int64_t bucket : sizes) {
    if (bucket >= size && (!best || bucket < *best)) best = bucket;
  }
  return best;
}

/// A `Buckets` that pads has one axis, or if it is ragged one for each field.
struct Fit {
  using Sizes = c10::SmallVector<std::int64_t, 2>;

  /// For each axis, the size that the call has and the bucket that it goes to.
  Sizes sizes{};
  Sizes buckets{};
  /// For each axis, a number that only those of one `Buckets` share.
  Sizes groups{};
  /// For each `Buckets` with `by`, what it narrows to.
  Sizes lengths{};
  /// That has made some tensor shorter.
  bool narrowed = false;
  /// And some `by` has the very size of its bucket.
  bool at_edge = false;

  [[nodiscard]] bool padded() const { return sizes != buckets; }
  /// Whether a graph sees other shapes than the caller's.
  [[nodiscard]] bool changed() const { return narrowed || padded(); }

  /// Of all axes in the group of axis `k`.
  [[nodiscard]] std::int64_t padding_with(std::size_t k) const {
    std::int64_t total = 0;
    for (std::size_t j = 0; j < sizes.size(); ++j) {
      if (j == k || (!groups.empty() && groups[j] == groups[k])) total += buckets[j] - sizes[j];
    }
    return total;
  }
};

/// The tensors that stand in a `Flat` in place of the caller's.
class Views {
 public:
  void put(Leaf& leaf, at::Tensor tensor) { leaf.tensor = &made_.emplace_front(std::move(tensor)); }

  void narrow(Flat& in, std::size_t index, std::int64_t dim, std::int64_t length) {
    Leaf& leaf = in.leaves[index];
    const at::Tensor* whole = leaf.tensor;
    put(leaf, whole->narrow(dim, 0, length));
    narrowed_.push_front({index, whole, leaf.tensor});
  }

  /// Undoes `narrow`.
  [[nodiscard]] Flat widened(Flat in) const {
    for (const Narrowed& each : narrowed_) in.leaves[each.index].tensor = each.whole;
    return in;
  }

  /// A body that returns what it was given must not hand its caller a shorter cache.
  void widen_results(const Flat& in, Bundled& out) const {
    for (const Narrowed& each : narrowed_) {
      if (in.leaves[each.index].kind != LeafKind::in_place) continue;
      for (std::size_t i = 0; i < out.tensors.size(); ++i) {
        // A replay tells no kinds, but copies every other kind of result.
        const bool in_place = out.kinds.empty() || out.kinds[i] == LeafKind::in_place;
        if (in_place && out.tensors[i].is_same(*each.view)) out.tensors[i] = *each.whole;
      }
    }
  }

 private:
  struct Narrowed {
    std::size_t index;
    const at::Tensor* whole;
    const at::Tensor* view;
  };

  std::forward_list<at::Tensor> made_;
  std::forward_list<Narrowed> narrowed_;  ///< The latest first.
};

}  // namespace reprise::detail
