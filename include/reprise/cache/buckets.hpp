#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cache/options.hpp"
#include "reprise/replay/signature.hpp"

namespace reprise::detail {

/// The smallest of `sizes` that holds `size`.
inline std::optional<std::int64_t> bucket_for(c10::IntArrayRef sizes, std::int64_t size) {
  std::optional<std::int64_t> best;
  for (const std::int64_t bucket : sizes) {
    if (bucket >= size && (!best || bucket < *best)) best = bucket;
  }
  return best;
}

inline bool path_covers(std::string_view field, std::string_view path) {
  return path.starts_with(field) &&
         (path.size() == field.size() || path[field.size()] == '.' || path[field.size()] == '[');
}

/// For each `Buckets`, the size that a call has and the bucket that it goes to.
struct Fit {
  c10::SmallVector<std::int64_t, 2> sizes;
  c10::SmallVector<std::int64_t, 2> buckets;

  [[nodiscard]] bool padded() const { return sizes != buckets; }
};

/// A `BucketList` with its paths resolved, for bundles with the same extents.
class BucketPlan {
 public:
  [[gnu::cold]] BucketPlan(const BucketList& list, const Flat& in, Paths paths)
      : paths_(std::move(paths)) {
    for (const Buckets& buckets : list) {
      if (buckets.sizes.empty() ||
          *std::min_element(buckets.sizes.begin(), buckets.sizes.end()) < 1) {
        raise(Errc::invalid_argument, "the buckets of dimension ", buckets.dim, " have sizes ",
              c10::IntArrayRef{buckets.sizes}, "; list at least one, and only positive ones");
      }
      Axis& axis = axes_.emplace_back(Axis{buckets});
      for (const std::string& field : buckets.fields) add_field(axis, in, field);
      for (std::size_t i = 0; buckets.fields.empty() && i < in.leaves.size(); ++i) {
        if (in.leaves[i].kind == LeafKind::tensor) axis.leaves.push_back(i);
      }
      if (!buckets.true_size.empty()) axis.size_leaf = find_size_field(in, buckets.true_size);
    }
  }

  /// False if the call is empty or lies above the last bucket. Sets the `true_size` values.
  bool fit(Flat& in, Fit& result) const {
    bool fits = true;
    for (const Axis& axis : axes_) {
      const std::int64_t size = size_along(axis, in);
      if (axis.size_leaf) {
        Leaf& leaf = in.leaves[*axis.size_leaf];
        leaf = {nullptr, LeafKind::value, leaf.dtype, static_cast<std::uint64_t>(size)};
      }
      const auto bucket = bucket_for(axis.buckets.sizes, size);
      fits = fits && bucket && size > 0;
      result.sizes.push_back(size);
      result.buckets.push_back(bucket.value_or(0));
    }
    return fits;
  }

  /// Replaces the padded ones among the `sizes` of leaf `index` by their `buckets`.
  void pad(std::size_t index, c10::IntArrayRef buckets, std::int64_t* sizes, std::int64_t rank,
           std::vector<Pad>* pads = nullptr) const {
    for (std::size_t k = 0; k < axes_.size(); ++k) {
      const Axis& axis = axes_[k];
      const auto dim = wrap(axis.buckets.dim, rank);
      if (!dim || !std::binary_search(axis.leaves.begin(), axis.leaves.end(), index)) continue;
      sizes[*dim] = buckets[k];
      if (pads != nullptr) pads->push_back({*dim, axis.buckets.pad});
    }
  }

  /// `exact` is the signature of `in`.
  [[nodiscard]] Signature padded(Signature exact, const Flat& in, c10::IntArrayRef buckets) const {
    for (std::size_t i = 0; i < exact.slots.size(); ++i) {
      Slot& slot = exact.slots[i];
      pad(i, buckets, slot.sizes.data(), std::ssize(slot.sizes), &slot.pads);
      for (const Pad& each : slot.pads) require_fits(each, slot.dtype, i);
      if (!slot.pads.empty()) slot.strides = dense_strides(*in.leaves[i].tensor, slot.sizes);
    }
    return exact;
  }

  [[nodiscard]] std::vector<std::int64_t> largest() const {
    std::vector<std::int64_t> result;
    for (const Axis& axis : axes_) {
      result.push_back(*std::max_element(axis.buckets.sizes.begin(), axis.buckets.sizes.end()));
    }
    return result;
  }

 private:
  struct Axis {
    Buckets buckets;
    std::vector<std::size_t> leaves{};  ///< Sorted.
    std::optional<std::size_t> size_leaf{};
  };

  static std::optional<std::int64_t> wrap(std::int64_t dim, std::int64_t rank) {
    if (dim >= rank || dim < -rank) return std::nullopt;
    return dim < 0 ? dim + rank : dim;
  }

  void add_field(Axis& axis, const Flat& in, const std::string& field) const {
    bool found = false;
    for (std::size_t i = 0; i < in.leaves.size(); ++i) {
      if (!path_covers(field, paths_.leaves[i]) || in.leaves[i].kind != LeafKind::tensor) continue;
      found = true;
      axis.leaves.insert(std::upper_bound(axis.leaves.begin(), axis.leaves.end(), i), i);
    }
    // An optional that is absent, or a container that is empty, has nothing to pad.
    for (const std::string& empty : paths_.empty) {
      found = found || path_covers(empty, field) || path_covers(field, empty);
    }
    if (found) return;
    raise(Errc::invalid_argument, "the buckets name the field `", field,
          "`, which is not a copied tensor; the input's fields are: ",
          c10::Join(", ", paths_.leaves));
  }

  [[nodiscard]] std::size_t find_size_field(const Flat& in, const std::string& field) const {
    for (std::size_t i = 0; i < in.leaves.size(); ++i) {
      if (paths_.leaves[i] == field && in.leaves[i].kind == LeafKind::value &&
          (in.leaves[i].dtype == at::kLong || in.leaves[i].dtype == at::kInt)) {
        return i;
      }
    }
    raise(Errc::invalid_argument, "true_size names `", field,
          "`, which is not a Value<int> or Value<int64_t> of the input; add one");
  }

  [[nodiscard]] std::int64_t size_along(const Axis& axis, const Flat& in) const {
    std::optional<std::int64_t> size;
    std::size_t first = 0;
    for (const std::size_t i : axis.leaves) {
      const at::Tensor& tensor = *in.leaves[i].tensor;
      const auto dim = wrap(axis.buckets.dim, tensor.dim());
      if (!dim && axis.buckets.fields.empty()) continue;
      if (!dim) {
        raise(Errc::input_mismatch, name(i), " has shape ", tensor.sizes(), " and so no dimension ",
              axis.buckets.dim, " to pad; leave it out of Buckets::fields");
      }
      const std::int64_t own = tensor.size(*dim);
      if (!size) first = i;
      if (size && *size != own) {
        raise(Errc::input_mismatch, name(i), " has size ", own, " in dimension ", axis.buckets.dim,
              " but ", name(first), " has ", *size,
              "; list in Buckets::fields only those that share the dimension");
      }
      size = own;
    }
    if (size) return *size;
    if (!axis.buckets.fields.empty()) return axis.buckets.sizes.front();
    raise(Errc::input_mismatch, "no copied input has a dimension ", axis.buckets.dim,
          " to pad; correct Buckets::dim");
  }

  void require_fits(const Pad& pad, at::ScalarType dtype, std::size_t i) const {
    const auto fits = attempt(Errc::invalid_argument, "", [&] {
      if (dtype == at::kHalf) (void)pad.value.toHalf();
      if (dtype == at::kBFloat16) (void)pad.value.toBFloat16();
      (void)at::scalar_tensor(pad.value, dtype);
    });
    if (fits) return;
    raise(Errc::invalid_argument, "Buckets::pad is ", pad.value, ", which ", name(i), " of dtype ",
          dtype, " cannot hold; choose a value in its range");
  }

  [[nodiscard]] std::string name(std::size_t i) const {
    return field_name("input", paths_.leaves[i]);
  }

  Paths paths_;
  std::vector<Axis> axes_;
};

/// The `BucketPlan` for each structure of bundle that has come lately. Any thread may ask.
class BucketPlans {
 public:
  /// Null without buckets.
  std::shared_ptr<const BucketPlan> find(const BucketList& buckets, const Flat& in,
                                         PathsOf paths_of) {
    if (buckets.empty()) return nullptr;
    const std::scoped_lock lock{mutex_};
    for (const auto& [extents, plan] : plans_) {
      if (extents == in.extents) return plan;
    }
    if (plans_.size() == 64) plans_.clear();
    return plans_
        .emplace_back(in.extents, std::make_shared<BucketPlan>(buckets, in, paths_of(in.extents)))
        .second;
  }

 private:
  std::mutex mutex_;
  std::vector<std::pair<Extents, std::shared_ptr<const BucketPlan>>> plans_;
};

}  // namespace reprise::detail
