#pragma once

// What a stream has captured so far.

#include <c10/util/SmallVector.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>

#include "reprise/cuda/status.hpp"

// CUDA 13 gave the plain names to the functions that take edge data.
#if CUDART_VERSION >= 13000
#define REPRISE_WITH_EDGE_DATA(name, suffix) name
#else
#define REPRISE_WITH_EDGE_DATA(name, suffix) name##suffix
#endif

namespace reprise::detail {

struct CaptureInfo {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusInvalidated;
  unsigned long long id = 0;
  /// The nodes that the stream's next node will depend on.
  c10::SmallVector<cudaGraphNode_t, 2> frontier{};
};

/// A stream that cannot be asked counts as invalidated.
[[nodiscard]] inline CaptureInfo capture_info(cudaStream_t stream) noexcept {
  CaptureInfo info;
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* data = nullptr;  // Without it the query fails on programmatic edges.
  std::size_t count = 0;
  if (!succeeded(REPRISE_WITH_EDGE_DATA(cudaStreamGetCaptureInfo, _v3)(
          stream, &info.status, &info.id, nullptr, &nodes, &data, &count))) {
    return {};
  }
  if (info.status != cudaStreamCaptureStatusActive) return {info.status};
  info.frontier.assign(nodes, nodes + count);
  return info;
}

/// Makes what `stream` captures next wait for `nodes` too.
inline void capture_dependencies(cudaStream_t stream, c10::SmallVector<cudaGraphNode_t, 2> nodes) {
  const CaptureInfo info = capture_info(stream);
  const auto is_known = [&](cudaGraphNode_t node) {
    return std::ranges::count(info.frontier, node) > 0;
  };
  nodes.erase(std::remove_if(nodes.begin(), nodes.end(), is_known), nodes.end());
  if (nodes.empty()) return;
  check_cuda(REPRISE_WITH_EDGE_DATA(cudaStreamUpdateCaptureDependencies, _v2)(
                 stream, nodes.data(), nullptr, nodes.size(), cudaStreamAddCaptureDependencies),
             "order captured streams");
}

/// Adds a node that does nothing to what `stream` is capturing.
inline cudaGraphNode_t capture_empty_node(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* data = nullptr;
  std::size_t count = 0;
  check_cuda(REPRISE_WITH_EDGE_DATA(cudaStreamGetCaptureInfo, _v3)(stream, &status, nullptr, &graph,
                                                                   &nodes, &data, &count),
             "ask for a capture's last nodes");
  cudaGraphNode_t added = nullptr;
  check_cuda(cudaGraphAddEmptyNode(&added, graph, nodes, count), "add an empty node");
  check_cuda(REPRISE_WITH_EDGE_DATA(cudaStreamUpdateCaptureDependencies, _v2)(
                 stream, &added, nullptr, 1, cudaStreamSetCaptureDependencies),
             "go on from an empty node");
  return added;
}

}  // namespace reprise::detail
