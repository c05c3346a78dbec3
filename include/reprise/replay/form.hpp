#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cuda/graph.hpp"

namespace reprise::detail {

/// What each node of a graph is.
using Labels = std::shared_ptr<const std::vector<std::string>>;

/// One arrangement of a graph's nodes, ready to launch.
struct Form {
  Form(std::shared_ptr<const Graph> arranged, Labels names, bool priorities)
      : graph(std::move(arranged)),
        labels(std::move(names)),
        segments(graph->segments()),
        prioritized(priorities) {
    if (segments.empty()) execs.push_back(graph->instantiate(priorities));
    for (const Graph& segment : segments)
      execs.push_back(segment.size() > 0 ? segment.instantiate(priorities) : nullptr);
  }

  std::shared_ptr<const Graph> graph;
  Labels labels;
  /// None unless the graph has cuts.
  std::vector<Graph> segments;
  /// That of the graph, or one for each segment. An empty segment's is null.
  std::vector<UniqueExec> execs;
  bool prioritized;
};

}  // namespace reprise::detail
