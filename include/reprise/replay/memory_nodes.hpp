#pragma once

// A memset or memcpy node amid kernels makes a launch cost far more host time than a kernel node
// does, so the copy kernel takes over their work.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "reprise/cuda/graph.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/replay/copy_table.hpp"
#include "reprise/replay/staging.hpp"
#include "reprise/torch/range.hpp"

namespace reprise::detail {

/// A larger copy stays with CUDA, which may run it on a copy engine beside the kernels.
inline constexpr std::size_t max_replaced_copy_bytes = std::size_t{4} << 20;

inline bool is_memory_of(c10::DeviceIndex device, const void* pointer) noexcept {
  cudaPointerAttributes attributes{};
  return succeeded(cudaPointerGetAttributes(&attributes, pointer)) &&
         attributes.type == cudaMemoryTypeDevice && attributes.device == device;
}

/// Adds the node's work to `table`, or nothing if in doubt.
inline void encode_memset(cudaGraphNode_t node, c10::DeviceIndex device, CopyTable& table) {
  cudaMemsetParams set{};
  if (!succeeded(cudaGraphMemsetNodeGetParams(node, &set))) return;
  const std::size_t element = set.elementSize;
  if (element != 1 && element != 2 && element != 4) return;
  if ((set.height > 1 && set.pitch % element != 0) || !is_memory_of(device, set.dst)) return;
  table.add_rows(set.dst, Pattern{&set.value, element}, set.width * element, set.height, set.pitch);
}

/// Adds the node's work to `table`, or nothing if in doubt.
inline void encode_memcpy(cudaGraphNode_t node, c10::DeviceIndex device, CopyTable& table) {
  cudaMemcpy3DParms copy{};
  if (!succeeded(cudaGraphMemcpyNodeGetParams(node, &copy))) return;
  const auto plain = [device](cudaArray_t array, cudaPos start, const cudaPitchedPtr& memory) {
    return array == nullptr && start.x == 0 && start.y == 0 && start.z == 0 &&
           is_memory_of(device, memory.ptr);
  };
  const std::size_t bytes = copy.extent.width;
  const auto range = [bytes](const cudaPitchedPtr& memory) {
    const auto begin = reinterpret_cast<std::uintptr_t>(memory.ptr);
    return Range{begin, begin + bytes};
  };
  if (copy.extent.height == 1 && copy.extent.depth == 1 && bytes <= max_replaced_copy_bytes &&
      plain(copy.srcArray, copy.srcPos, copy.srcPtr) &&
      plain(copy.dstArray, copy.dstPos, copy.dstPtr) &&
      !range(copy.srcPtr).overlaps(range(copy.dstPtr))) {
    table.add_bytes(copy.dstPtr.ptr, copy.srcPtr.ptr, bytes);
  }
}

/// Replaces memsets and small flat copies within the kernels' device, which must be current, by
/// kernel nodes. Gives their number.
inline std::size_t memory_nodes_to_kernels(Graph& graph, const CopyKernels& kernels) {
  if (!graph.editable()) return 0;
  CopyTable table{CopyTable::worst_case(1)};
  std::size_t replaced = 0;
  for (NodeId id = 0; id < graph.size(); ++id) {
    table.clear();
    if (graph.type(id) == cudaGraphNodeTypeMemset) {
      encode_memset(graph.node(id), kernels.device(), table);
    } else if (graph.type(id) == cudaGraphNodeTypeMemcpy) {
      encode_memcpy(graph.node(id), kernels.device(), table);
    }
    if (table.empty()) continue;
    void* argument = nullptr;
    graph.replace(id, kernels.params(table, argument));
    ++replaced;
  }
  return replaced;
}

}  // namespace reprise::detail
