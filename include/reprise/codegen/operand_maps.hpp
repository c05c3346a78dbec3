#pragma once

// How the tensor memory accelerator can copy one step of a dot's operand, if it can at all.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "reprise/codegen/epilogue.hpp"

namespace reprise::detail {

/// Neighbouring dimensions of a loop that step through an operand as one, or an index of its fold.
struct Digit {
  std::int64_t size = 1;
  std::int64_t stride = 0;
  /// Its value, in terms of the indices `at`.
  std::string index = "0";
  /// The innermost of those dimensions.
  std::optional<std::size_t> dim{};
};

/// Joins those `dimensions` along which `view` goes on evenly, and so do all the `coordinates`.
inline std::vector<Digit> digits_of(const Loop& loop, const View& view, const Shape& dimensions,
                                    c10::ArrayRef<const Term*> coordinates = {}) {
  std::vector<Digit> digits;
  for (const std::int64_t d : dimensions) {
    const auto continues = [&](const View& each) {
      return each.strides[d] == each.strides[*digits.back().dim] * digits.back().size;
    };
    const auto follows = [&](const Term* coordinate) { return continues(coordinate->view); };
    if (!digits.empty() && continues(view) && std::ranges::all_of(coordinates, follows)) {
      digits.back().index += c10::str(" + at.i[", d, "] * ", digits.back().size);
      digits.back().size *= loop.shape[d];
    } else {
      digits.push_back({loop.shape[d], view.strides[d], c10::str("at.i[", d, "]"), d});
    }
  }
  return digits;
}

struct OperandMap {
  /// Adds a dimension, of which a box has `count` elements.
  void add(const Digit& digit, std::int64_t count) {
    map.sizes.push_back(digit.size);
    map.strides.push_back(digit.stride);
    map.box.push_back(count);
    coordinates.push_back(digit.index);
  }

  /// Adds those that the operand moves along, with one element in a box.
  void add_outer(const std::vector<Digit>& digits) {
    for (const Digit& digit : digits) {
      if (digit.stride != 0) add(digit, 1);
    }
  }

  [[nodiscard]] bool is_valid() const {
    const auto is_aligned = [](std::int64_t bytes) { return bytes % 16 == 0; };
    return map.sizes.size() <= 5 && map.address % 16 == 0 &&
           std::all_of(map.strides.begin() + 1, map.strides.end(), is_aligned);
  }

  TensorMap map;
  /// The arguments of `Copy::box` or `Copy::pixels`, in terms of the indices `at`.
  std::vector<std::string> coordinates{};
  /// Its elements are neighbours across the sum, and not along it. A box then has 64 of them.
  bool is_transposed = false;
};

class OperandMapper {
 public:
  /// For the operand `side` of `dot`, of which a tile has `count` rows or columns, and a step
  /// `depth` terms.
  OperandMapper(const Loop& loop, const Sides& sides, const Term& dot, std::size_t side,
                std::int64_t count, std::int64_t depth)
      : view_(&loop.terms[dot.operands[side]].view),
        extents_(dot.view.extents),
        count_(count),
        depth_(depth) {
    for (std::size_t i = 2; side == 0 && i < dot.operands.size(); ++i)
      limits_.push_back(&loop.terms[dot.operands[i]]);
    across_ = digits_of(loop, *view_, side == 0 ? sides.rows : sides.columns, limits_);
    batch_ = digits_of(loop, *view_, sides.batch, limits_);
    std::erase_if(batch_, [](const Digit& digit) { return digit.stride == 0; });
  }

  [[nodiscard]] std::optional<OperandMap> map() const {
    const auto stands_still = [](const Digit& digit) { return digit.stride == 0; };
    if (std::ranges::any_of(across_, stands_still)) return std::nullopt;
    std::optional<OperandMap> found;
    if (limits_.empty() && view_->bounds.empty()) found = as_boxes();
    if (!(found && found->is_valid()) && view_->along[0] == view_->item()) found = as_windows();
    return found && found->is_valid() ? found : std::nullopt;
  }

 private:
  [[nodiscard]] std::optional<OperandMap> as_boxes() const {
    OperandMap found{{view_->address, view_->dtype}};
    const Digit terms{extents_[0], view_->along[0], "at.k[0]"};
    found.is_transposed = terms.stride != view_->item();
    if (found.is_transposed) {
      if (view_->item() != 2 || across_.size() != 1 || across_[0].stride != 2 || count_ % 64 != 0)
        return std::nullopt;
      found.add(across_[0], 64);
      found.add(terms, depth_);
    } else {
      found.add(terms, depth_);
      if (across_.empty()) found.add({.stride = 16}, count_);
      std::int64_t rest = count_;
      for (const Digit& digit : across_) {
        const std::int64_t box = &digit == &across_.back() ? rest : std::min(rest, digit.size);
        if (&digit != &across_.back() && (rest % box != 0 || digit.size % box != 0))
          return std::nullopt;
        found.add(digit, box);
        rest /= box;
      }
    }
    for (std::size_t k = 1; k < extents_.size(); ++k) {
      if (view_->along[k] != 0)
        found.add({extents_[k], view_->along[k], c10::str("at.k[", k, "]")}, 1);
    }
    found.add_outer(batch_);
    return found;
  }

  /// Reads the operand as images, whose windows are its rows or columns.
  [[nodiscard]] std::optional<OperandMap> as_windows() const {
    if (!batch_.empty()) return std::nullopt;
    OperandMap found{{view_->address,
                      view_->dtype,
                      {extents_[0]},
                      {view_->item()},
                      {depth_, count_},
                      TensorMap::Windows{}},
                     {"at.k[0]"}};
    std::vector<std::string> taps;
    auto next = across_.begin();
    std::size_t used_limits = 0;
    for (std::size_t axis = 0; axis < 2; ++axis) {
      const auto limits_axis = [&](const Term* limit) { return limit->view.along[1 + axis] != 0; };
      const auto position = std::ranges::find_if(limits_, limits_axis);
      const Term* const limit = position != limits_.end() ? *position : nullptr;
      // The next digit moves along this axis, unless a coordinate says that it does not.
      const auto is_elsewhere = [&](const Term* other) {
        return (other->view.strides[*next->dim] != 0) != (other == limit);
      };
      const bool moves = next != across_.end() && std::ranges::none_of(limits_, is_elsewhere);
      if (!add_axis(found, axis, moves ? *next++ : Digit{}, limit, taps)) return std::nullopt;
      used_limits += limit != nullptr ? 1 : 0;
    }
    const Digit images = next != across_.end() ? *next++ : Digit{.stride = 16};
    const auto moves_with_images = [&](const Term* limit) {
      return images.dim && limit->view.strides[*images.dim] != 0;
    };
    if (next != across_.end() || used_limits != limits_.size() ||
        std::ranges::any_of(limits_, moves_with_images))
      return std::nullopt;
    found.map.sizes.push_back(images.size);
    found.map.strides.push_back(images.stride);
    found.coordinates.push_back(images.index);
    found.coordinates.insert(found.coordinates.end(), taps.begin(), taps.end());
    return found;
  }

  /// Adds the image's axis along which the `windows` move. Without a `limit` there is no padding.
  bool add_axis(OperandMap& found, std::size_t axis, const Digit& windows, const Term* limit,
                std::vector<std::string>& taps) const {
    const std::int64_t tap_bytes = view_->along[1 + axis];
    const std::int64_t last_tap = extents_[1 + axis] - 1;
    std::int64_t pitch = std::gcd(windows.stride, tap_bytes);
    if (limit != nullptr && pitch != 0) {
      pitch = windows.dim ? windows.stride / limit->view.strides[*windows.dim]
                          : tap_bytes / limit->view.along[1 + axis];
    }
    if (pitch == 0 && limit != nullptr) return false;
    if (pitch == 0) pitch = 16;
    const std::int64_t stride = std::max<std::int64_t>(1, windows.stride / pitch);
    const std::int64_t dilation = tap_bytes / pitch;
    const std::int64_t first =
        limit != nullptr ? static_cast<std::int64_t>(limit->view.address) : 0;
    const std::int64_t last = first + ((windows.size - 1) * stride);
    const std::int64_t size = limit != nullptr ? static_cast<std::int64_t>(limit->bits)
                                               : last + (last_tap * dilation) + 1;
    const std::int64_t upper = last - (size - 1);

    found.map.address -= static_cast<std::uintptr_t>(first * pitch);
    found.map.sizes.push_back(size);
    found.map.strides.push_back(pitch);
    TensorMap::Windows& all = found.map.windows.value();
    all.lower.at(axis) = static_cast<int>(first);
    all.upper.at(axis) = static_cast<int>(upper);
    all.stride.at(axis) = static_cast<int>(stride);
    found.coordinates.push_back(c10::str(first, " + (", windows.index, ") * ", stride));
    taps.push_back(c10::str("at.k[", 1 + axis, "] * ", dilation));
    return stride <= 8 && std::abs(first) < 128 && std::abs(upper) < 128 &&
           last_tap * dilation < 256;
  }

  const View* view_;
  Along extents_;
  std::int64_t count_;
  std::int64_t depth_;
  /// The coordinates that keep a window inside its image.
  std::vector<const Term*> limits_;
  /// Its rows or columns.
  std::vector<Digit> across_;
  std::vector<Digit> batch_;
};

}  // namespace reprise::detail
