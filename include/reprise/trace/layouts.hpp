#pragma once

// Whether `reshape` or `contiguous` gives a view or a copy depends on strides. These say how.

#include <ATen/core/DimVector.h>

#include <algorithm>
#include <cstdint>
#include <utility>

namespace reprise::detail {

/// What decides between a view and a copy: the dimensions longer than 1, from the innermost, each
/// as twice its number, plus 1 if there is a gap beneath it.
inline at::DimVector layout_of(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::DimVector dims;
  for (std::int64_t dim = std::ssize(sizes) - 1; dim >= 0; --dim) {
    if (sizes[dim] > 1) dims.push_back(dim);
  }
  std::stable_sort(dims.begin(), dims.end(),
                   [&](auto a, auto b) { return strides[a] < strides[b]; });
  std::int64_t dense = 1;
  for (std::int64_t& dim : dims) {
    const bool gap = strides[dim] != std::exchange(dense, strides[dim] * sizes[dim]);
    dim = (2 * dim) + (gap ? 1 : 0);
  }
  return dims;
}

/// Strides with that layout, and gaps that take little memory and keep rows aligned.
inline at::DimVector strides_for(c10::IntArrayRef sizes, c10::IntArrayRef layout) {
  at::DimVector strides(sizes.size(), 1);
  std::int64_t next = 1;
  for (const std::int64_t entry : layout) {
    strides[entry / 2] = next + ((entry % 2) * (next % 8 == 0 ? 8 : 1));
    next = strides[entry / 2] * std::max<std::int64_t>(sizes[entry / 2], 1);
  }
  return strides;
}

}  // namespace reprise::detail
