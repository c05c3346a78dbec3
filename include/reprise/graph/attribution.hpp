#pragma once

// Which operator made which node.

#include "reprise/cuda/status.hpp"

#if REPRISE_HAS_CUDA
#include <algorithm>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/graph/session.hpp"
#include "reprise/trace/dependencies.hpp"

namespace reprise::detail {

struct Attribution {
  std::vector<Task> tasks;
  std::vector<std::string_view> labels;  ///< One for each node.
  std::size_t unattributed = 0;
  std::vector<std::string> blockers;
  bool any_fused = false;
  /// Some node's arguments are unknown.
  bool any_opaque = false;
};

/// A step owns the nodes that lead to its stream's end after it, but did not before it.
[[gnu::cold]] inline Attribution attribute(const Captured& captured) {
  const Graph& graph = captured.graph;
  std::vector<std::vector<NodeId>> predecessors(graph.size());
  for (const Edge& edge : graph.topology().edges) predecessors[edge.to].push_back(edge.from);

  std::vector<bool> claimed(graph.size());
  const auto claim = [&](c10::ArrayRef<cudaGraphNode_t> frontier) {
    std::vector<NodeId> found;
    const auto visit = [&](NodeId node) {
      if (!claimed[node]) found.push_back(node);
      claimed[node] = true;
    };
    for (cudaGraphNode_t node : frontier) visit(graph.id_of(node));
    for (std::size_t i = 0; i < found.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows
      for (const NodeId earlier : predecessors[found[i]]) visit(earlier);
    }
    return found;
  };

  Attribution result;
  result.labels.assign(graph.size(), "unattributed");
  result.unattributed = graph.size();
  std::vector<Range> outside;
  for (const Buffer& buffer : captured.record.buffers) {
    if (buffer.origin != Origin::local) outside.push_back(buffer.range);
  }
  std::map<std::string_view, std::size_t> barriers;
  for (std::size_t i = 0; i < captured.spans.size(); ++i) {
    const Step& step = captured.record.steps[i];
    claim(captured.spans[i].before);
    Task task{claim(captured.spans[i].after), step.reads, step.writes, !step.barrier.empty()};
    if (task.nodes.empty()) continue;
    task.barrier |= step.writes.empty();  // It does something, but not to any memory that was seen.
    for (const NodeId node : task.nodes) {
      const cudaGraphNodeType type = graph.type(node);
      task.barrier |= type != cudaGraphNodeTypeKernel && type != cudaGraphNodeTypeMemset &&
                      type != cudaGraphNodeTypeMemcpy && type != cudaGraphNodeTypeEmpty;
      result.labels[node] = step.name;
    }
    for (std::size_t j = 0; step.fused && j < step.reads.size(); ++j) {
      for (const Range& range : outside) {
        if (range.overlaps(step.reads[j])) task.reads.push_back(range);
      }
    }
    if (task.barrier) ++barriers[step.barrier.empty() ? step.name : step.barrier];
    result.any_fused |= step.fused;
    result.unattributed -= task.nodes.size();
    result.tasks.push_back(std::move(task));
  }
  result.any_opaque = result.unattributed > 0 || !barriers.empty();
  for (const auto& [name, count] : barriers) {
    result.blockers.push_back(c10::str(name, " may have hidden state (", count, " times)"));
  }
  if (result.unattributed > 0) {
    result.blockers.push_back(c10::str(result.unattributed, " nodes come from no operator"));
  }
  return result;
}

}  // namespace reprise::detail
#endif
