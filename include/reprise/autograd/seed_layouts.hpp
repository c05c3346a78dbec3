#pragma once

// A seed is the gradient that backward hands to a result. Its layout decides the bits of all that
// is computed from it, and the forward pass cannot know it. So a graph that has both passes is made
// for the layouts that the seeds had last.

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>

#include "reprise/torch/layout_classes.hpp"

namespace reprise::detail {

struct SeedLayout {
  at::DimVector sizes;
  at::DimVector strides;
  std::int64_t misalignment = 0;

  /// Nothing for a seed that is not ordinary memory on a GPU.
  static std::optional<SeedLayout> of(const at::Tensor& seed) {
    if (!seed.is_cuda() || !is_plain(seed) || seed._is_zerotensor()) return std::nullopt;
    return SeedLayout{at::DimVector{seed.sizes()}, compact_strides(seed), misalignment_of(seed)};
  }

  bool operator==(const SeedLayout&) const = default;

  /// Such a seed has no room for other values than repeated ones.
  [[nodiscard]] bool is_expanded() const { return std::ranges::count(strides, 0) > 0; }

  /// The likeliest layout for other sizes of the same rank: the order of the dimensions stays, and
  /// so do the expanded ones.
  [[nodiscard]] SeedLayout resized(c10::IntArrayRef wanted) const {
    if (wanted.equals(sizes)) return *this;
    at::DimVector stored{wanted};
    for (std::size_t d = 0; d < stored.size(); ++d) stored[d] = strides[d] == 0 ? 1 : stored[d];
    at::DimVector dense{at::infer_dense_strides(stored, strides)};
    for (std::size_t d = 0; d < stored.size(); ++d) dense[d] = strides[d] == 0 ? 0 : dense[d];
    return {at::DimVector{wanted}, compact_strides(wanted, dense, 1)};
  }
};

/// The layout of each result's seed, by the position of that result.
using SeedLayouts = std::map<std::size_t, SeedLayout>;

}  // namespace reprise::detail
