#pragma once

// Which operator made which node.

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/trace/dependencies.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// The last nodes of a step's stream before and after it.
struct Span {
  c10::SmallVector<NodeId, 2> before;
  c10::SmallVector<NodeId, 2> after;
};

/// Hands out each node once: to the first frontier that it leads to.
class NodeClaims {
 public:
  explicit NodeClaims(const Topology& graph)
      : before_(Neighbours::before(graph)), claimed_(graph.nodes) {}

  std::vector<NodeId> operator()(c10::ArrayRef<NodeId> frontier) {
    std::vector<NodeId> found;
    const auto visit = [&](NodeId node) {
      if (!claimed_[node]) found.push_back(node);
      claimed_[node] = true;
    };
    for (const NodeId node : frontier) visit(node);
    for (std::size_t i = 0; i < found.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows
      for (const NodeId earlier : before_[found[i]]) visit(earlier);
    }
    return found;
  }

 private:
  Neighbours before_;
  std::vector<bool> claimed_;
};

struct Attribution {
  std::vector<Task> tasks;
  std::vector<std::size_t> steps;        ///< One for each task.
  std::vector<std::string_view> labels;  ///< One for each node.
  std::size_t unattributed = 0;
  std::vector<std::string> blockers;
  /// Some node's arguments are unknown.
  bool any_opaque = false;
};

/// A step owns the nodes that lead to its stream's end after it, but did not before it. `spans` has
/// one entry for each step. Only `ordinary` nodes may move: kernels, fills, copies and empty ones.
[[gnu::cold]] inline Attribution attribute(const Topology& graph, const std::vector<bool>& ordinary,
                                           const Record& record, const std::vector<Span>& spans) {
  NodeClaims claim{graph};
  Attribution result;
  result.labels.assign(graph.nodes, "unattributed");
  result.unattributed = graph.nodes;
  std::vector<Range> outside;
  for (const Buffer& buffer : record.buffers) {
    if (buffer.origin != Origin::local) outside.push_back(buffer.range);
  }
  std::map<std::string_view, std::size_t> barriers;
  for (std::size_t i = 0; i < spans.size(); ++i) {
    const Step& step = record.steps[i];
    claim(spans[i].before);
    Task task{claim(spans[i].after), step.reads, step.writes, !step.barrier.empty()};
    if (task.nodes.empty()) continue;
    task.barrier |= step.writes.empty();  // It does something, but not to any memory that was seen.
    for (const NodeId node : task.nodes) {
      task.barrier |= !ordinary[node];
      result.labels[node] = step.name;
    }
    for (std::size_t j = 0; step.fused && j < step.reads.size(); ++j) {
      for (const Range& range : outside) {
        if (range.overlaps(step.reads[j])) task.reads.push_back(range);
      }
    }
    result.any_opaque |= task.barrier;
    if (task.barrier && step.learned == 0 && !step.marks)
      ++barriers[step.barrier.empty() ? step.name : step.barrier];
    result.unattributed -= task.nodes.size();
    result.tasks.push_back(std::move(task));
    result.steps.push_back(i);
  }
  result.any_opaque |= result.unattributed > 0;
  for (const auto& [name, count] : barriers) {
    result.blockers.push_back(c10::str(name, " may have hidden state (", count, " times)"));
  }
  if (result.unattributed > 0) {
    result.blockers.push_back(c10::str(result.unattributed, " nodes come from no operator"));
  }
  return result;
}

}  // namespace reprise::detail
