#pragma once

// Graphs with conditional nodes, which are put together one node after another.

#include <cuda_runtime_api.h>

#include <utility>
#include <vector>

#include "reprise/cuda/graph.hpp"

namespace reprise::detail {

/// Lets a test have the graphs of a CUDA before 12.8.
inline bool& without_else_for_testing() {
  static bool without = false;
  return without;
}

/// Whether an IF node may have a second body.
inline bool conditionals_have_else() {
  return std::min(CUDART_VERSION, driver_version()) >= driver_for_else &&
         !without_else_for_testing();
}

/// Appends nodes to a graph that something else owns.
class NodeChain {
 public:
  explicit NodeChain(cudaGraph_t graph, bool is_body = false) : graph_(graph), is_body_(is_body) {}

  /// `node` is in the graph already.
  void add(cudaGraphNode_t node) {
    cudaGraphNode_t before = std::exchange(last_, node);
    if (before == nullptr) return;
    check_cuda(
        REPRISE_WITH_EDGE_DATA(cudaGraphAddDependencies, _v2)(graph_, &before, &node, nullptr, 1),
        "add a graph edge");
  }

  /// Adds a copy of `child`.
  void add(const Graph& child) {
    if (child.size() == 0) return;
    if (is_body_ && std::ranges::count(child.ordinary_nodes(), false) > 0) {
      raise(
          Errc::capture_failed,
          "a loop or a cond holds a host function or an external event, which CUDA does not allow "
          "in a conditional node; move that out of it");
    }
    cudaGraphNode_t node = nullptr;
    check_cuda(cudaGraphAddChildGraphNode(&node, graph_, nullptr, 0, child.get()),
               "add a child graph");
    add(node);
  }

  /// For one conditional node of this graph. A kernel has to set it each time before that is
  /// reached.
  [[nodiscard]] cudaGraphConditionalHandle new_handle() const {
    cudaGraphConditionalHandle handle = 0;
    check_cuda(cudaGraphConditionalHandleCreate(&handle, graph_, 0, 0), "make a condition");
    return handle;
  }

  /// Gives its bodies.
  std::vector<NodeChain> add_conditional(cudaGraphConditionalNodeType type,
                                         cudaGraphConditionalHandle handle, unsigned bodies) {
    cudaGraphNodeParams params{};
    params.type = cudaGraphNodeTypeConditional;
    params.conditional.handle = handle;
    params.conditional.type = type;
    params.conditional.size = bodies;
    cudaGraphNode_t node = nullptr;
    check_cuda(
        REPRISE_WITH_EDGE_DATA(cudaGraphAddNode, _v2)(&node, graph_, nullptr, nullptr, 0, &params),
        "add a conditional node");
    add(node);
    std::vector<NodeChain> chains;
    for (unsigned i = 0; i < bodies; ++i)
      chains.emplace_back(params.conditional.phGraph_out[i], /*is_body=*/true);
    return chains;
  }

 private:
  cudaGraph_t graph_;
  bool is_body_;
  cudaGraphNode_t last_ = nullptr;
};

}  // namespace reprise::detail
