#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "reprise/cuda/topology.hpp"

namespace reprise::detail {

inline std::string dot_quoted(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || c == '\n') quoted += '\\';
    quoted += c == '\n' ? 'n' : c;
  }
  return quoted += '"';
}

/// Graphviz text with one longest path in red. A node without a label shows its number.
[[nodiscard]] inline std::string to_dot(const Topology& topology,
                                        const std::vector<std::string>& labels) {
  // A node's place on the path, counted from 1; 0 off it.
  std::vector<NodeId> place(topology.nodes);
  NodeId placed = 0;
  for (const NodeId node : longest_path(topology)) place[node] = ++placed;

  std::string dot = "digraph reprise {\n  node [shape=box, style=rounded, fontname=Helvetica];\n";
  for (NodeId node = 0; node < topology.nodes; ++node) {
    const std::string number = std::to_string(node);
    const bool labelled = node < labels.size() && !labels[node].empty();
    dot.append("  n").append(number).append(" [label=");
    dot.append(dot_quoted(labelled ? labels[node] : number));
    dot.append(place[node] != 0 ? ", color=red, penwidth=2];\n" : "];\n");
  }
  for (const auto [from, to] : topology.edges) {
    const bool critical = place[from] != 0 && place[to] == place[from] + 1;
    dot.append("  n").append(std::to_string(from)).append(" -> n").append(std::to_string(to));
    dot.append(critical ? " [color=red, penwidth=2];\n" : ";\n");
  }
  return dot += "}\n";
}

}  // namespace reprise::detail
