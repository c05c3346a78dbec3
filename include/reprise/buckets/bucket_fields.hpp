#pragma once

// Which leaves of a bundle the paths of a `Buckets` stand for.

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "reprise/buckets/options.hpp"
#include "reprise/script/signature.hpp"

namespace reprise::detail {

inline bool path_covers(std::string_view field, std::string_view path) {
  return path.starts_with(field) &&
         (path.size() == field.size() || path[field.size()] == '.' || path[field.size()] == '[');
}

/// Whether `field` is, or lies in, an optional that is absent or a container that is empty.
inline bool is_absent(const Paths& paths, std::string_view field) {
  return std::ranges::any_of(paths.empty, [&](const std::string& empty) {
    return path_covers(empty, field) || path_covers(field, empty);
  });
}

struct BucketFields {
  using Leaves = std::vector<std::size_t>;

  Buckets buckets;
  Leaves leaves{};  ///< Sorted.
  /// One for each of them. It tells the dimension even where nothing is padded.
  std::vector<Pad> pads{};
  /// None, one, or if it is ragged one for each of the `leaves`.
  Leaves true_sizes{};
  Leaves masks{};
  std::optional<std::size_t> by{};

  /// The dimension of one of the `leaves`. A negative one counts from the last.
  [[nodiscard]] std::int64_t dim_of(std::size_t leaf) const {
    return pads[static_cast<std::size_t>(std::ranges::lower_bound(leaves, leaf) - leaves.begin())]
        .dim;
  }
};

class FieldFinder {
 public:
  FieldFinder(const Flat& in, const Paths& paths) : in_(&in), paths_(&paths) {}

  /// Throws `invalid_argument` for buckets that make no sense.
  [[gnu::cold]] std::vector<BucketFields> resolve(const BucketList& list) {
    std::vector<BucketFields> all;
    for (const Buckets& buckets : list) {
      require_sense(buckets);
      BucketFields& fields = all.emplace_back(BucketFields{buckets});
      if (buckets.mask.empty()) continue;
      fields.masks = find("`mask` names", buckets.mask, "a copied tensor", is_copied);
      masks_.insert(masks_.end(), fields.masks.begin(), fields.masks.end());
    }
    for (BucketFields& fields : all) resolve(fields);
    return all;
  }

 private:
  using Leaves = BucketFields::Leaves;
  using Test = bool (*)(const Leaf&);

  static bool is_copied(const Leaf& leaf) { return leaf.kind == LeafKind::tensor; }
  static bool is_tensor(const Leaf& leaf) { return leaf.kind != LeafKind::value; }
  static bool is_count(const Leaf& leaf) {
    return leaf.kind == LeafKind::value && (leaf.dtype == at::kLong || leaf.dtype == at::kInt);
  }

  static void require_sense(const Buckets& buckets) {
    const auto refuse = [&](const auto&... parts) {
      raise(Errc::invalid_argument, "the buckets of dimension ", buckets.dim, parts...);
    };
    if (buckets.sizes.empty() || std::ranges::min(buckets.sizes) < 1) {
      refuse(" have sizes ", c10::IntArrayRef{buckets.sizes},
             "; list at least one, and only positive ones");
    }
    if (!buckets.by.empty() && (buckets.ragged || !buckets.true_size.empty() ||
                                !buckets.mask.empty() || !buckets.pads.empty())) {
      refuse(
          " have `by`, and so pad nothing; put `ragged`, `true_size`, `mask` and `pads` in "
          "another Buckets");
    }
    if (buckets.ragged && buckets.fields.empty())
      refuse(" are ragged but name no fields; list them in Buckets::fields");
  }

  void resolve(BucketFields& fields) const {
    const Buckets& buckets = fields.buckets;
    const bool narrows = !buckets.by.empty();
    const char* const count = "a Value<int> or Value<int64_t> of the input";
    Leaves named;
    for (const std::string& field : buckets.fields) {
      const Leaves found =
          find("the buckets name the field", field, narrows ? "a tensor" : "a copied tensor",
               narrows ? is_tensor : is_copied);
      named.insert(named.end(), found.begin(), found.end());
    }
    for (std::size_t i = 0; i < in_->leaves.size(); ++i) {
      const bool usual = in_->leaves[i].kind == (narrows ? LeafKind::in_place : LeafKind::tensor);
      if ((buckets.fields.empty() ? usual : has(named, i)) && !has(masks_, i))
        fields.leaves.push_back(i);
    }
    fields.pads.assign(fields.leaves.size(), Pad{buckets.dim, buckets.pad});
    for (const FieldPad& given : buckets.pads) {
      const auto* value = std::get_if<c10::Scalar>(&given.value);
      change_pads(fields, "pads", given.field, [&](Pad& pad) {
        pad = {pad.dim, value != nullptr ? *value : 0, value == nullptr};
      });
    }
    for (const FieldDim& given : buckets.dims)
      change_pads(fields, "dims", given.field, [&](Pad& pad) { pad.dim = given.dim; });

    if (!buckets.true_size.empty())
      fields.true_sizes = find("true_size names", buckets.true_size, count, is_count);
    require_count(fields, "true_size", fields.true_sizes);
    require_count(fields, "mask", fields.masks);
    if (!narrows) return;
    const Leaves by = find("`by` names", buckets.by, count, is_count);
    if (by.size() != 1)
      raise(Errc::invalid_argument, "`by` names ", by.size(), " values; name exactly one");
    fields.by = by.front();
  }

  /// Changes the pads of all the leaves that `field` stands for, as an `option` asks.
  void change_pads(BucketFields& fields, const char* option, const std::string& field,
                   c10::function_ref<void(Pad&)> change) const {
    bool used = is_absent(*paths_, field);
    for (std::size_t k = 0; k < fields.leaves.size(); ++k) {
      if (!path_covers(field, paths_->leaves[fields.leaves[k]])) continue;
      change(fields.pads[k]);
      used = true;
    }
    if (used) return;
    raise(Errc::invalid_argument, "`", option, "` names `", field,
          "`, which these buckets do not pad; name one of their fields");
  }

  static void require_count(const BucketFields& fields, const char* option, const Leaves& found) {
    const std::size_t wanted = fields.buckets.ragged ? fields.leaves.size() : 1;
    if (found.empty() || found.size() == wanted) return;
    raise(Errc::invalid_argument, "`", option, "` names ", found.size(), " fields instead of ",
          wanted, "; name one, or for ragged buckets a container with one for each field");
  }

  Leaves find(const char* who, const std::string& field, const char* what, Test fits) const {
    Leaves found;
    for (std::size_t i = 0; i < in_->leaves.size(); ++i) {
      if (path_covers(field, paths_->leaves[i]) && fits(in_->leaves[i])) found.push_back(i);
    }
    if (!found.empty() || is_absent(*paths_, field)) return found;
    raise(Errc::invalid_argument, who, " `", field, "`, which is not ", what,
          "; correct that path. The input's fields are: ", c10::Join(", ", paths_->leaves));
  }

  static bool has(const Leaves& leaves, std::size_t i) { return std::ranges::count(leaves, i) > 0; }

  const Flat* in_;
  const Paths* paths_;
  Leaves masks_;
};

}  // namespace reprise::detail
