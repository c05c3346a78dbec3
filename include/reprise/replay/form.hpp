#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "reprise/replay/nesting.hpp"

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
    if (segments.empty() && !graph->marks.empty())
      segments.push_back(graph->rewired(graph->topology()));
    if (segments.empty()) execs.push_back(graph->instantiate(priorities));
    for (Graph& segment : segments) {
      const bool empty = segment.size() == 0;
      if (!segment.marks.empty()) segment = Nesting::of(segment);
      execs.push_back(empty ? nullptr : segment.instantiate(priorities));
    }
  }

  std::shared_ptr<const Graph> graph;
  Labels labels;
  /// What was instantiated, if the graph has cuts or marks.
  std::vector<Graph> segments;
  /// That of the graph, or one for each segment. An empty segment's is null.
  std::vector<UniqueExec> execs;
  bool prioritized;
};

}  // namespace reprise::detail
