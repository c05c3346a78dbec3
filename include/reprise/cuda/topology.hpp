#pragma once

// The shape of a graph without its contents, and what follows from the shape alone.

#include <algorithm>
#include <bitset>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

namespace reprise::detail {

using NodeId = std::uint32_t;
inline constexpr NodeId no_node = std::numeric_limits<NodeId>::max();

struct Edge {
  NodeId from = 0;
  NodeId to = 0;

  friend constexpr auto operator<=>(const Edge&, const Edge&) = default;
  /// nvcc does not emit the one that the line above implies.
  friend constexpr bool operator==(const Edge&, const Edge&) = default;
};

/// An acyclic graph. Its nodes are numbered from 0, in any order.
struct Topology {
  std::size_t nodes = 0;
  std::vector<Edge> edges{};
};

inline void sort_unique(std::vector<Edge>& edges) {
  std::sort(edges.begin(), edges.end());
  edges.erase(std::unique(edges.begin(), edges.end()), edges.end());
}

/// Each node's neighbours on one side, in the order of the topology's edges.
class Neighbours {
 public:
  [[nodiscard]] static Neighbours before(const Topology& topology) {
    return {topology, &Edge::to, &Edge::from};
  }
  [[nodiscard]] static Neighbours after(const Topology& topology) {
    return {topology, &Edge::from, &Edge::to};
  }

  [[nodiscard]] std::span<const NodeId> operator[](std::size_t node) const {
    return {nodes_.data() + starts_[node], starts_[node + 1] - starts_[node]};
  }

 private:
  Neighbours(const Topology& topology, NodeId Edge::* own, NodeId Edge::* other)
      : starts_(topology.nodes + 2), nodes_(topology.edges.size()) {
    for (const Edge& edge : topology.edges) ++starts_[edge.*own + 2];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (const Edge& edge : topology.edges) nodes_[starts_[edge.*own + 1]++] = edge.*other;
  }

  std::vector<std::size_t> starts_;
  std::vector<NodeId> nodes_;
};

/// Every node, each after all its ancestors.
[[nodiscard]] inline std::vector<NodeId> topological_order(const Topology& topology) {
  std::vector<std::size_t> waiting(topology.nodes);
  for (const Edge& edge : topology.edges) ++waiting[edge.to];
  std::vector<NodeId> order;
  order.reserve(topology.nodes);
  for (NodeId node = 0; node < topology.nodes; ++node) {
    if (waiting[node] == 0) order.push_back(node);
  }
  const Neighbours after = Neighbours::after(topology);
  for (std::size_t done = 0; done < order.size(); ++done) {
    for (const NodeId next : after[order[done]]) {
      if (--waiting[next] == 0) order.push_back(next);
    }
  }
  return order;
}

/// The same order with no edge that others imply. The edges come sorted.
[[nodiscard]] inline Topology transitive_reduction(const Topology& topology) {
  const std::vector<NodeId> order = topological_order(topology);
  std::vector<std::size_t> position(topology.nodes);
  for (std::size_t at = 0; at < order.size(); ++at) position[order[at]] = at;
  const Neighbours before = Neighbours::before(topology);

  // Ancestors are tracked for one window of the order at a time, which keeps memory linear.
  constexpr std::size_t window = 1024;
  std::vector<std::bitset<window>> ancestors(topology.nodes);
  Topology reduced{topology.nodes};
  for (std::size_t first = 0; first < order.size(); first += window) {
    for (std::size_t at = first; at < order.size(); ++at) {
      const NodeId node = order[at];
      std::bitset<window>& reached = ancestors[at];
      reached.reset();
      for (const NodeId parent : before[node]) {
        if (position[parent] >= first) reached |= ancestors[position[parent]];
      }
      for (const NodeId parent : before[node]) {
        const std::size_t bit = position[parent] - first;  // Wraps for an earlier window.
        if (bit >= window || reached[bit]) continue;
        reached[bit] = true;
        reduced.edges.push_back({parent, node});
      }
    }
  }
  sort_unique(reduced.edges);
  return reduced;
}

/// For each node, the number of nodes on the longest path that reaches it through `earlier`.
[[nodiscard]] inline std::vector<std::size_t> depths(const std::vector<NodeId>& order,
                                                     const Neighbours& earlier) {
  std::vector<std::size_t> depth(order.size(), 1);
  for (const NodeId node : order) {
    for (const NodeId other : earlier[node]) depth[node] = std::max(depth[node], depth[other] + 1);
  }
  return depth;
}

/// One of the paths with the most nodes, from its first node to its last.
[[nodiscard]] inline std::vector<NodeId> longest_path(const Topology& topology) {
  if (topology.nodes == 0) return {};
  const Neighbours before = Neighbours::before(topology);
  const std::vector<std::size_t> depth = depths(topological_order(topology), before);
  const auto deepest = std::max_element(depth.begin(), depth.end());
  std::vector<NodeId> path(*deepest);
  path.back() = static_cast<NodeId>(deepest - depth.begin());
  for (std::size_t at = path.size() - 1; at > 0; --at) {
    for (const NodeId parent : before[path[at]]) {
      if (depth[parent] == at) path[at - 1] = parent;
    }
  }
  return path;
}

/// For each node, the first segment that may hold it, where segment `i` ends with node `cuts[i]`.
[[nodiscard]] inline std::vector<std::size_t> segments_between(const Topology& topology,
                                                               const std::vector<NodeId>& cuts) {
  std::vector<std::size_t> segments(topology.nodes);
  std::vector<bool> is_cut(topology.nodes);
  for (std::size_t i = 0; i < cuts.size(); ++i) segments[cuts[i]] = i, is_cut[cuts[i]] = true;
  const Neighbours before = Neighbours::before(topology);
  for (const NodeId node : topological_order(topology)) {
    for (const NodeId parent : before[node])
      segments[node] = std::max(segments[node], segments[parent] + (is_cut[parent] ? 1 : 0));
  }
  return segments;
}

/// Whether each node lies on some longest path.
[[nodiscard]] inline std::vector<bool> critical_nodes(const Topology& topology) {
  if (topology.nodes == 0) return {};
  std::vector<NodeId> order = topological_order(topology);
  const std::vector<std::size_t> depth = depths(order, Neighbours::before(topology));
  std::reverse(order.begin(), order.end());
  const std::vector<std::size_t> height = depths(order, Neighbours::after(topology));
  const std::size_t longest = *std::max_element(depth.begin(), depth.end());
  std::vector<bool> critical(topology.nodes);
  for (const NodeId node : order) critical[node] = depth[node] + height[node] - 1 == longest;
  return critical;
}

}  // namespace reprise::detail
