#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/buckets/bucket_fields.hpp"
#include "reprise/buckets/fit.hpp"
#include "reprise/replay/executable.hpp"

namespace reprise::detail {

/// A `BucketList` with its paths resolved, for bundles with the same extents.
class BucketPlan {
 public:
  [[gnu::cold]] BucketPlan(const BucketList& list, const Flat& in, Paths paths)
      : paths_(std::move(paths)), padded_by_(in.leaves.size()), narrowed_by_(in.leaves.size()) {
    std::size_t axis = 0;
    for (BucketFields& fields : FieldFinder{in, paths_}.resolve(list)) {
      const std::vector<std::string>& names = fields.buckets.unchecked;
      unchecked_.insert(unchecked_.end(), names.begin(), names.end());
      if (fields.by) {
        for (const std::size_t i : fields.leaves) narrowed_by_[i].push_back(narrowing_.size());
        narrowing_.push_back(std::move(fields));
        continue;
      }
      for (std::size_t k = 0; k < fields.leaves.size(); ++k)
        padded_by_[fields.leaves[k]].push_back({axis, fields.pads[k]});
      for (const std::size_t i : fields.masks) padded_by_[i].push_back({axis, {0, false}});
      axis += axes_of(fields);
      padding_.push_back(std::move(fields));
    }
  }

  /// What the caller has put into a `mask` does not count. Until `fit` it is no tensor at all.
  void drop_masks(Flat& in) const {
    for (const BucketFields& fields : padding_) {
      for (const std::size_t i : fields.masks) in.leaves[i].tensor = nullptr;
    }
  }

  /// False if the call is empty or lies above the last bucket. Narrows, and sets each `true_size`
  /// and `mask`.
  bool fit(Flat& in, Fit& result, Views& views) const {
    bool fits = true;
    for (const BucketFields& fields : narrowing_) {
      const Leaf& by = in.leaves[fields.by.value_or(0)];
      const std::int64_t value = by.dtype == at::kInt ? static_cast<std::int32_t>(by.bits)
                                                      : static_cast<std::int64_t>(by.bits);
      // In another graph's body the number is on the device.
      std::optional<std::int64_t> length;
      if (by.tensor == nullptr) length = bucket_for(fields.buckets.sizes, value);
      fits = fits && length;
      result.lengths.push_back(length.value_or(INT64_MAX));
      result.at_edge = result.at_edge || length == value;
    }
    result.narrowed = narrow(in, result.lengths, views);
    result.at_edge = result.at_edge && result.narrowed;
    for (const BucketFields& fields : padding_) fits = fit(fields, in, result, views) && fits;
    return fits;
  }

  /// Tells whether that has made any tensor shorter.
  bool narrow(Flat& in, c10::IntArrayRef lengths, Views& views) const {
    bool any = false;
    for (std::size_t k = 0; k < narrowing_.size(); ++k)
      any |= cut(narrowing_[k], in, lengths[k], views);
    return any;
  }

  /// Gives each `by` that value.
  void set_lengths(Flat& in, c10::IntArrayRef lengths) const {
    for (std::size_t k = 0; k < narrowing_.size(); ++k)
      set(in.leaves[narrowing_[k].by.value_or(0)], lengths[k]);
  }

  /// Zeroes those among the `sizes` of leaf `index` that `fit` tells.
  void blank(std::size_t index, const Fit& fit, std::int64_t* sizes, std::int64_t rank) const {
    for (const auto& [axis, pad] : padded_by_[index]) {
      if (const auto dim = wrap(pad.dim, rank)) sizes[*dim] = 0;
    }
    for (const std::size_t k : narrowed_by_[index]) {
      const auto dim = wrap(narrowing_[k].dim_of(index), rank);
      if (dim && sizes[*dim] == fit.lengths[k]) sizes[*dim] = 0;
    }
  }

  /// Whether the input at `index` is padded or narrowed. Its graph then has it without gaps.
  [[nodiscard]] bool resizes(std::size_t index) const {
    return !padded_by_[index].empty() || !narrowed_by_[index].empty();
  }

  /// `exact` is the signature of `in`, and `buckets` has one for each axis.
  [[nodiscard]] Signature padded(Signature exact, const Flat& in, c10::IntArrayRef buckets) const {
    for (std::size_t i = 0; i < exact.slots.size(); ++i) {
      pad(exact.slots[i], in, i, buckets);
      for (const Pad& each : exact.slots[i].pads) require_fits(each, exact.slots[i].dtype, i);
    }
    return exact;
  }

  /// The sizes, strides and pads that the input at `index` gets. Nothing if it has no buckets.
  [[nodiscard]] std::optional<Slot> padded_slot(const Flat& in, std::size_t index,
                                                c10::IntArrayRef buckets) const {
    if (padded_by_[index].empty()) return std::nullopt;
    const at::Tensor& tensor = *in.leaves[index].tensor;
    Slot slot{LeafKind::tensor, tensor.scalar_type(), at::DimVector{tensor.sizes()}};
    pad(slot, in, index, buckets);
    return slot;
  }

  /// For each axis.
  [[nodiscard]] Fit::Sizes largest() const {
    Fit::Sizes result;
    for (const BucketFields& fields : padding_)
      result.append(axes_of(fields), std::ranges::max(fields.buckets.sizes));
    return result;
  }

  /// Calls in the buckets of `fit` that are no larger, as sizes for `shrink`. The first have most
  /// padding in each choice of dimensions; in the others one dimension takes each size.
  [[nodiscard]] std::vector<Fit::Sizes> smaller_than(const Fit& fit) const {
    Fit::Sizes full;
    Fit::Sizes least;
    for (const BucketFields& fields : padding_) {
      const auto axis = std::ranges::find(fit.groups, std::ssize(full)) - fit.groups.begin();
      std::int64_t below = 0;
      for (const std::int64_t size : fields.buckets.sizes)
        below = std::max(below, size < fit.buckets[axis] ? size : 0);
      full.push_back(fit.buckets[axis]);
      least.push_back(below + 1);
    }
    std::vector<Fit::Sizes> calls;
    for (unsigned choice = (1U << std::min<std::size_t>(full.size(), 4)) - 1; choice > 0;
         --choice) {
      Fit::Sizes& sizes = calls.emplace_back(full);
      for (std::size_t k = 0; (choice >> k) != 0; ++k)
        sizes[k] = (choice >> k) % 2 == 1 ? least[k] : full[k];
      // Equal sizes would not tell which of them an output follows.
      Fit::Sizes unlike = sizes;
      for (std::int64_t k = 1; k < std::ssize(sizes); ++k)
        unlike[k] += unlike[k] + k < full[k] ? k : 0;
      if (unlike != sizes) calls.push_back(unlike);
    }
    constexpr std::int64_t most_sizes = 1024;
    for (std::size_t k = 0; k < full.size(); ++k) {
      for (std::int64_t size = least[k] + 1; size < std::min(full[k], least[k] + most_sizes);
           ++size)
        calls.emplace_back(full)[k] = size;
    }
    return calls;
  }

  /// Cuts the fields of each `Buckets` that pads to at most its size.
  void shrink(Flat& in, c10::IntArrayRef sizes, Views& views) const {
    for (std::size_t k = 0; k < padding_.size(); ++k) cut(padding_[k], in, sizes[k], views);
  }

  /// The paths that checks leave out.
  [[nodiscard]] const std::vector<std::string>& unchecked() const { return unchecked_; }

 private:
  void pad(Slot& slot, const Flat& in, std::size_t index, c10::IntArrayRef buckets) const {
    for (const auto& [axis, each] : padded_by_[index]) {
      const auto dim = wrap(each.dim, std::ssize(slot.sizes));
      if (!dim) continue;
      slot.sizes[*dim] = buckets[axis];
      slot.pads.push_back({*dim, each.value, each.last});
    }
    if (slot.kind == LeafKind::tensor && resizes(index)) slot.make_dense(*in.leaves[index].tensor);
  }

  static std::size_t axes_of(const BucketFields& fields) {
    return fields.buckets.ragged ? std::max<std::size_t>(fields.leaves.size(), 1) : 1;
  }

  static std::optional<std::int64_t> wrap(std::int64_t dim, std::int64_t rank) {
    if (dim >= rank || dim < -rank) return std::nullopt;
    return dim < 0 ? dim + rank : dim;
  }

  static void set(Leaf& leaf, std::int64_t number) {
    leaf = {nullptr, LeafKind::value, leaf.dtype, static_cast<std::uint64_t>(number)};
  }

  /// None for a tensor that is among the fields by default, and lacks it.
  [[nodiscard]] std::optional<std::int64_t> dim_in(const BucketFields& fields, const Flat& in,
                                                   std::size_t i) const {
    const at::Tensor& tensor = *in.leaves[i].tensor;
    const auto dim = wrap(fields.dim_of(i), tensor.dim());
    if (dim || (fields.buckets.fields.empty() && fields.dim_of(i) == fields.buckets.dim))
      return dim;
    raise(Errc::input_mismatch, name(i), " has shape ", tensor.sizes(), " and so no dimension ",
          fields.dim_of(i), "; leave it out of Buckets::fields, or give it another in `dims`");
  }

  bool cut(const BucketFields& fields, Flat& in, std::int64_t size, Views& views) const {
    bool any = false;
    for (const std::size_t i : fields.leaves) {
      const auto dim = dim_in(fields, in, i);
      if (!dim || in.leaves[i].tensor->size(*dim) <= size) continue;
      views.narrow(in, i, *dim, size);
      any = true;
    }
    return any;
  }

  bool fit(const BucketFields& fields, Flat& in, Fit& result, Views& views) const {
    const std::size_t first = result.sizes.size();
    add_sizes(fields, in, result.sizes);
    const c10::IntArrayRef sizes = c10::IntArrayRef{result.sizes}.slice(first);
    const std::int64_t longest = *std::max_element(sizes.begin(), sizes.end());
    const auto bucket = bucket_for(fields.buckets.sizes, longest);
    result.buckets.append(sizes.size(), bucket.value_or(0));
    result.groups.append(sizes.size(), &fields - padding_.data());
    for (std::size_t k = 0; k < fields.true_sizes.size(); ++k)
      set(in.leaves[fields.true_sizes[k]], sizes[k]);
    for (std::size_t k = 0; k < fields.masks.size(); ++k) {
      const c10::Device device =
          fields.leaves.empty() ? device_for(in) : in.leaves[fields.leaves[k]].tensor->device();
      views.put(in.leaves[fields.masks[k]], all_true(sizes[k], device));
    }
    return bucket && longest > 0;
  }

  /// One for each axis.
  void add_sizes(const BucketFields& fields, const Flat& in, Fit::Sizes& sizes) const {
    std::optional<std::size_t> first;
    for (const std::size_t i : fields.leaves) {
      const auto dim = dim_in(fields, in, i);
      if (!dim) continue;
      const std::int64_t size = in.leaves[i].tensor->size(*dim);
      if (!first || fields.buckets.ragged) sizes.push_back(size);
      first = first.value_or(i);
      if (size == sizes.back()) continue;
      raise(Errc::input_mismatch, name(i), " has size ", size, " in dimension ", fields.dim_of(i),
            " but ", name(*first), " has ", sizes.back(),
            "; list in Buckets::fields only those that share the dimension, name in `dims` those "
            "that have it elsewhere, or set `ragged`");
    }
    if (first) return;
    if (!fields.buckets.fields.empty()) return sizes.push_back(fields.buckets.sizes.front());
    raise(Errc::input_mismatch, "no input that can be padded has a dimension ", fields.buckets.dim,
          "; correct Buckets::dim, or use Buckets::by for an InPlace");
  }

  /// Mostly one element that is expanded, which takes no launch and which no body can write to.
  [[nodiscard]] at::Tensor all_true(std::int64_t size, c10::Device device) const {
    const auto options = at::device(device).dtype(at::kBool);
    if (size < 2 || device.is_cpu() || inside_capture(device)) return at::ones({size}, options);
    const std::scoped_lock lock{mutex_};
    at::Tensor& one = ones_[device];
    if (!one.defined()) {
      const c10::InferenceMode ordinary{false};
      one = at::ones({1}, at::kBool).to(device);  // It waits, so any stream may read it.
    }
    return one.expand({size});
  }

  void require_fits(const Pad& pad, at::ScalarType dtype, std::size_t i) const {
    const auto fits = attempt(Errc::invalid_argument, "", [&] {
      if (dtype == at::kHalf) (void)pad.value.toHalf();
      if (dtype == at::kBFloat16) (void)pad.value.toBFloat16();
      (void)at::scalar_tensor(pad.value, dtype);
    });
    if (fits) return;
    raise(Errc::invalid_argument, "Buckets::pad is ", pad.value, ", which ", name(i), " of dtype ",
          dtype, " cannot hold; choose a value in its range, or give it its own in `pads`");
  }

  [[nodiscard]] std::string name(std::size_t i) const {
    return field_name("input", paths_.leaves[i]);
  }

  Paths paths_;
  std::vector<BucketFields> padding_;
  std::vector<BucketFields> narrowing_;
  /// For each leaf: an axis with its pad, and an index into `narrowing_`.
  std::vector<std::vector<std::pair<std::size_t, Pad>>> padded_by_;
  std::vector<std::vector<std::size_t>> narrowed_by_;
  std::vector<std::string> unchecked_;
  mutable std::mutex mutex_;
  mutable std::unordered_map<c10::Device, at::Tensor> ones_;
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
