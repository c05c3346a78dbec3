#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "reprise/cuda/driver_api.hpp"

namespace reprise::detail {

/// One launch of a compiled kernel, for a stream or for a node of a graph. The device that the
/// function was loaded on has to be current.
struct KernelLaunch {
  CUfunction function = nullptr;
  dim3 grid;
  dim3 block;
  /// The address of each argument. CUDA copies the values before any member below returns.
  void** arguments = nullptr;
  unsigned shared_bytes = 0;

  /// A kernel that waits for the one before it by itself may start `early`.
  void enqueue(cudaStream_t stream, bool early = false) const {
    CUlaunchAttribute overlap{};
    overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    overlap.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{grid.x,  grid.y,       grid.z, block.x,  block.y,
                                block.z, shared_bytes, stream, &overlap, early ? 1U : 0U};
    driver().launch("launch a kernel", &config, function, arguments, nullptr);
  }

  /// Adds a node without edges to `graph`.
  [[nodiscard]] cudaGraphNode_t add_to(cudaGraph_t graph) const {
    const CUDA_KERNEL_NODE_PARAMS params = as_node();
    cudaGraphNode_t node = nullptr;
    driver().add_node("add a kernel node", &node, graph, nullptr, 0U, &params);
    return node;
  }

  /// Makes this what `node` does in later launches of `exec`.
  void assign_to(cudaGraphExec_t exec, cudaGraphNode_t node) const {
    const CUDA_KERNEL_NODE_PARAMS params = as_node();
    driver().set_node("update a kernel node", exec, node, &params);
  }

 private:
  [[nodiscard]] CUDA_KERNEL_NODE_PARAMS as_node() const {
    return {function, grid.x,       grid.y,    grid.z,  block.x, block.y,
            block.z,  shared_bytes, arguments, nullptr, nullptr, nullptr};
  }
};

}  // namespace reprise::detail
