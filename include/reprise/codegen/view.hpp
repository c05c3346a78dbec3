#pragma once

// Where the elements of a loop lie in memory, and how two such views meet.

#include <ATen/core/DimVector.h>
#include <c10/core/ScalarType.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>

#include "reprise/torch/range.hpp"

namespace reprise::detail {

/// The sizes of a loop, innermost first, or something for each of its dimensions.
using Shape = at::DimVector;

/// Something for each index of a fold, the innermost first.
using Along = std::array<std::int64_t, 3>;

struct View {
  std::uintptr_t address = 0;
  at::ScalarType dtype = at::kFloat;
  /// In bytes, and never negative.
  Shape strides{};
  /// As in `Strided`. No decision depends on it, since blocks are used again.
  const void* storage = nullptr;
  /// An index on the device may move each element by up to `choices - 1` times `step` bytes. The
  /// term that gives this index is the view's *choice*.
  std::int64_t choices = 1;
  std::int64_t step = 0;
  /// Inside a fold, the bytes for each of its indices, and how many values those take.
  Along along{};
  Along extents{1, 1, 1};
  /// The tensor that a window lies in. Where it reaches beyond that, nothing is loaded.
  Range bounds{};
  /// Nothing in the program writes it, so it may be loaded before the previous kernel has ended.
  bool is_constant = false;

  /// Follows its storage, which moves by this many `bytes`.
  void move(std::uintptr_t bytes) {
    address += bytes;
    if (!bounds.empty()) bounds = {bounds.begin + bytes, bounds.end + bytes};
  }

  [[nodiscard]] bool folded() const { return along != Along{}; }
  [[nodiscard]] std::int64_t item() const {
    return static_cast<std::int64_t>(c10::elementSize(dtype));
  }
  [[nodiscard]] bool has_layout_of(const View& other) const {
    return address == other.address && item() == other.item() && strides == other.strides &&
           choices == other.choices && step == other.step && along == other.along &&
           extents == other.extents;
  }
  [[nodiscard]] bool same_elements(const View& other) const {
    return choices == 1 && has_layout_of(other);
  }
};

/// The largest value of the sum of each index times its step.
inline std::int64_t span_of(const Shape& shape, const Shape& steps) {
  std::int64_t span = 0;
  for (std::size_t d = 0; d < shape.size(); ++d) span += (shape[d] - 1) * steps[d];
  return span;
}

inline Range range_of(const Shape& shape, const View& view) {
  if (!view.bounds.empty()) return view.bounds;
  std::int64_t bytes =
      span_of(shape, view.strides) + ((view.choices - 1) * view.step) + view.item();
  for (std::size_t k = 0; k < view.along.size(); ++k)
    bytes += (view.extents[k] - 1) * view.along[k];
  return {view.address, view.address + static_cast<std::uintptr_t>(bytes)};
}

/// How many different elements a view has, apart from those of its fold and its choices.
inline std::int64_t distinct_elements(const Shape& shape, const View& view) {
  std::int64_t count = 1;
  for (std::size_t d = 0; d < shape.size(); ++d) count *= view.strides[d] != 0 ? shape[d] : 1;
  return count;
}

/// The dimensions that have several elements, the largest stride first. None if some stride does
/// not step over all smaller ones, which libtorch's own views always do unless they are expanded.
inline std::optional<Shape> nested_dimensions(const Shape& shape, const View& view) {
  Shape order;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] > 1) order.push_back(static_cast<std::int64_t>(d));
  }
  std::sort(order.begin(), order.end(),
            [&](auto a, auto b) { return view.strides[a] < view.strides[b]; });
  std::int64_t inner = view.item();
  for (const std::int64_t d : order) {
    if (view.strides[d] < inner) return std::nullopt;
    inner += (shape[d] - 1) * view.strides[d];
  }
  std::reverse(order.begin(), order.end());
  return order;
}

/// How the elements of one loop's view lie in another's.
struct Relation {
  enum class Kind : std::uint8_t {
    apart,
    inside,
    cut,    ///< Ask again for the indices of `dim` below `at`, and for the rest.
    split,  ///< Ask again with `dim` as two dimensions, the inner one of size `at`.
    unknown,
  };

  Kind kind = Kind::unknown;
  std::size_t dim = 0;
  std::int64_t at = 0;
  /// If inside, element `i` is the one whose index `j` is `origin[j] + Σ steps[j][d] * i[d]`.
  Shape origin{};
  c10::SmallVector<Shape, 5> steps{};

  /// How `other` in the other loop moves with the fold that the first view is in, whose indices
  /// follow the `rank` dimensions of its loop.
  [[nodiscard]] Along along_of(const View& other, std::size_t rank) const {
    Along along{};
    for (std::size_t j = 0; j < steps.size(); ++j) {
      for (std::size_t k = 0; k < along.size() && rank < steps[j].size(); ++k)
        along.at(k) += steps[j][rank + k] * other.strides[j];
    }
    return along;
  }

  /// The same for the choice of the first view, which comes after the indices of the fold.
  [[nodiscard]] std::int64_t step_of(const View& other, std::size_t rank) const {
    std::int64_t step = 0;
    for (std::size_t j = 0; j < steps.size() && rank < steps[j].size(); ++j)
      step += steps[j].back() * other.strides[j];
    return step;
  }

  /// What is `other` in the other loop, for the loop of the `first` view.
  [[nodiscard]] View pull(const View& other, const View& first) const {
    const std::size_t rank = first.strides.size();
    View view = other;
    view.strides.assign(rank, 0);
    for (std::size_t j = 0; j < steps.size(); ++j) {
      view.address += static_cast<std::uintptr_t>(origin[j] * other.strides[j]);
      for (std::size_t d = 0; d < rank; ++d) view.strides[d] += steps[j][d] * other.strides[j];
    }
    if (const Along along = along_of(other, rank); along != Along{}) {
      view.along = along;
      view.extents = first.extents;
    }
    if (const std::int64_t step = step_of(other, rank); step != 0) {
      view.step = step;
      view.choices = first.choices;
    }
    return view;
  }
};

/// A cut that helps to part the indices where `first + Σ steps[d] * i[d]` is below `limit` from the
/// others. There must be some of each.
inline Relation cut_at(const Shape& shape, std::int64_t first, const Shape& steps,
                       std::int64_t limit) {
  const auto dim =
      static_cast<std::size_t>(std::max_element(steps.begin(), steps.end()) - steps.begin());
  const std::int64_t step = steps[dim];
  const std::int64_t rest = span_of(shape, steps) - ((shape[dim] - 1) * step);
  for (const std::int64_t room : {limit - first - rest, limit - first}) {
    const std::int64_t at = (room + step - 1) / step;
    if (at > 0 && at < shape[dim]) return {Relation::Kind::cut, dim, at};
  }
  return {Relation::Kind::cut, dim, 1};
}

/// Reads each offset of `view` as a number whose digits are the indices of `other`. Where no digit
/// carries, they are linear in the indices of `view`.
inline Relation relate(const Shape& shape, const View& view, const Shape& other_shape,
                       const View& other) {
  using enum Relation::Kind;
  if (!range_of(shape, view).overlaps(range_of(other_shape, other))) return {apart};
  if (!view.bounds.empty()) return {unknown};
  if (view.folded() || view.choices > 1) {
    Shape whole = shape;
    View flat{view.address, view.dtype, view.strides};
    whole.append(view.extents.begin(), view.extents.end());
    flat.strides.append(view.along.begin(), view.along.end());
    whole.push_back(view.choices);
    flat.strides.push_back(view.step);
    const Relation found = relate(whole, flat, other_shape, other);
    // Only the dimensions of the loop can be cut.
    return found.dim < shape.size() ? found : Relation{unknown};
  }
  std::optional<Shape> order = nested_dimensions(other_shape, other);
  if (!order || view.item() != other.item() || other.choices > 1) return {unknown};
  order->push_back(-1);  // One more digit, which is 0 unless the offset falls between elements.

  const std::size_t rank = shape.size();
  Relation found{inside};
  found.origin.assign(other_shape.size(), 0);
  found.steps.assign(other_shape.size(), Shape(rank, 0));
  std::optional<Relation> border;
  auto offset = static_cast<std::int64_t>(view.address - other.address);
  Shape rest = view.strides;
  for (const std::int64_t j : *order) {
    const std::int64_t stride = j < 0 ? other.item() : other.strides[j];
    const std::int64_t size = j < 0 ? 1 : other_shape[j];
    // What lies beyond this digit need not even divide into its steps, so it is cut off first.
    if (offset >= size * stride) return {apart};
    const bool sticks_out = offset + span_of(shape, rest) >= size * stride;
    const Relation at_end = sticks_out ? cut_at(shape, offset, rest, size * stride) : Relation{};
    const std::int64_t first = (offset / stride) - (offset % stride < 0 ? 1 : 0);
    offset -= first * stride;
    Shape steps(rank, 0);
    for (std::size_t d = 0; d < rank; ++d) {
      steps[d] = shape[d] > 1 ? rest[d] / stride : 0;
      rest[d] = shape[d] > 1 ? rest[d] % stride : 0;
    }
    if (offset + span_of(shape, rest) >= stride) {
      for (std::size_t d = 0; d < rank; ++d) {
        const std::int64_t period = stride / std::gcd(stride, rest[d]);
        if (period > 1 && period < shape[d] && shape[d] % period == 0) return {split, d, period};
      }
      return sticks_out ? at_end : cut_at(shape, offset, rest, stride);
    }
    const std::int64_t last = first + span_of(shape, steps);
    if (last < 0) return {apart};
    if (!border && (first < 0 || last >= size)) {
      border = cut_at(shape, first, steps, first < 0 ? 0 : size);
    }
    if (j < 0) continue;
    found.origin[j] = first;
    found.steps[j] = steps;
  }
  if (offset != 0) return {unknown};
  return border ? *border : found;
}

}  // namespace reprise::detail
