#pragma once

// Whether `reshape` or `contiguous` gives a view or a copy depends on strides, and a graph sees
// only those of its own buffers. That shows where one side is then written.

#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "reprise/replay/executable.hpp"
#include "reprise/trace/layouts.hpp"

namespace reprise::detail {

/// The layout that `tensor` has once it is in the buffer of `slot`.
inline at::DimVector layout_in(const Slot& slot, const at::Tensor& tensor) {
  at::DimVector layout = layout_of(tensor.sizes(), slot.strides);
  for (std::int64_t& entry : layout) entry -= entry % 2;
  return layout;
}

/// The layouts of the inputs that the graph might treat unlike eager; empty if there is none.
inline std::vector<std::int64_t> doubtful_layouts(const GraphBuffers& graph, const Flat& in) {
  std::vector<std::int64_t> key;
  for (const std::size_t i : graph.follows_strides) {
    const at::Tensor& tensor = *in.leaves[i].tensor;
    if (tensor.is_contiguous() && graph.input_buffers[i].is_contiguous()) continue;
    // Writing to an expanded view is refused in any case.
    if (at::has_internal_overlap(tensor) == at::MemOverlap::Yes) continue;
    const at::DimVector layout = layout_of(tensor.sizes(), tensor.strides());
    if (layout == layout_in(graph.input.slots[i], tensor)) continue;
    key.push_back(~static_cast<std::int64_t>(i));
    key.insert(key.end(), layout.begin(), layout.end());
  }
  return key;
}

/// An input whose strides the graph cannot serve, if there is one. `judge` is asked once for each
/// set of layouts whether it is harmless, or again if it could not tell.
inline std::optional<std::size_t> unserved_layout(GraphBuffers& graph, const Flat& in,
                                                  c10::function_ref<std::optional<bool>()> judge) {
  const std::vector<std::int64_t> layouts = doubtful_layouts(graph, in);
  if (layouts.empty()) return std::nullopt;
  auto known = graph.layouts.find(layouts);
  if (known == graph.layouts.end()) {
    if (const auto harmless = judge()) known = graph.layouts.emplace(layouts, *harmless).first;
  }
  if (known != graph.layouts.end() && known->second) return std::nullopt;
  return static_cast<std::size_t>(~layouts.front());
}

}  // namespace reprise::detail
