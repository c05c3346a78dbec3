#pragma once

// The edges of a captured graph once its operations follow a schedule.

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "reprise/cuda/topology.hpp"
#include "reprise/program/passes.hpp"

namespace reprise::detail {

struct Spliced {
  Topology topology;
  /// For each node, the captured one that it is or takes the place of. They keep their order,
  /// so a graph's copy nodes are still its last. The kernels of added operations have `no_node`,
  /// and come first.
  std::vector<NodeId> origins;
  /// One for each group.
  std::vector<Task> tasks;
};

/// The edges among the `kept` nodes, with a path through others as one edge.
inline std::vector<Edge> contracted(const Topology& topology, const std::vector<bool>& kept) {
  const Neighbours before = Neighbours::before(topology);
  std::vector<std::vector<NodeId>> sources(topology.nodes);
  std::vector<Edge> edges;
  for (const NodeId node : topological_order(topology)) {
    std::vector<NodeId>& own = sources[node];
    for (const NodeId parent : before[node]) {
      own.insert(own.end(), sources[parent].begin(), sources[parent].end());
    }
    std::sort(own.begin(), own.end());
    own.erase(std::unique(own.begin(), own.end()), own.end());
    if (!kept[node]) continue;
    for (const NodeId source : own) edges.push_back({source, node});
    own = {node};
  }
  return edges;
}

/// The `kept` nodes alone, in the order that `topology` gives them. It has no tasks.
inline Spliced part_of(const Topology& topology, const std::vector<bool>& kept) {
  Spliced part;
  std::vector<NodeId> ids(topology.nodes, no_node);
  for (NodeId node = 0; node < topology.nodes; ++node) {
    if (!kept[node]) continue;
    ids[node] = static_cast<NodeId>(part.topology.nodes++);
    part.origins.push_back(node);
  }
  for (const auto [from, to] : contracted(topology, kept))
    part.topology.edges.push_back({ids[from], ids[to]});
  return part;
}

/// Renumbers the nodes whose origins are beyond the `captured` ones, from the end to the front.
inline Spliced with_added_nodes_first(Spliced spliced, std::size_t captured) {
  std::vector<NodeId>& origins = spliced.origins;
  const auto added = std::ranges::count_if(origins, [&](NodeId node) { return node >= captured; });
  std::shift_right(origins.begin(), origins.end(), added);
  std::fill_n(origins.begin(), added, no_node);
  const auto move = [&](NodeId& node) {
    node = static_cast<NodeId>((node + added) % origins.size());
  };
  for (Edge& edge : spliced.topology.edges) move(edge.from), move(edge.to);
  for (Task& task : spliced.tasks) std::ranges::for_each(task.nodes, move);
  return spliced;
}

/// Between two fences the groups form a chain. All that led into that stretch or out of it still
/// does.
inline Spliced splice(const Topology& captured, const Program& program, const Schedule& schedule) {
  const std::vector<std::size_t> stretches = stretches_of(program);
  const auto start_of = [&](Time operation) {
    return static_cast<NodeId>(captured.nodes + (2 * stretches[operation]));
  };
  Topology wired{captured.nodes + (program.empty() ? 0 : 2 * (stretches.back() + 1))};
  std::vector<bool> kept(captured.nodes, true);
  kept.resize(wired.nodes);
  std::vector<Time> owners(captured.nodes, forever);
  for (Time i = 0; i < program.size(); ++i) {
    if (program[i].entries.empty()) continue;
    wired.edges.push_back({start_of(i), start_of(i) + 1});
    for (const NodeId node : program[i].task.nodes) owners[node] = i, kept[node] = false;
  }

  std::vector<Task> tasks;
  std::vector<bool> plain(program.size());
  std::vector<NodeId> ends;
  for (std::size_t i = 0; i < schedule.size(); ++i) {
    const Group& group = schedule[i];
    const Operation& last = program[group.last()];
    if (last.is_added) kept.push_back(false);
    const std::vector<NodeId> kernel{last.is_added ? static_cast<NodeId>(wired.nodes++)
                                                   : last.task.nodes.front()};
    tasks.push_back(group.task(program));
    tasks.back().nodes = group.generated ? kernel : last.task.nodes;
    if (last.entries.empty() && !last.is_added) continue;
    plain[group.last()] = !group.generated;
    for (const NodeId node : tasks.back().nodes) kept[node] = true;

    const NodeId start = start_of(group.last());
    if (i == 0 || start_of(schedule[i - 1].last()) != start) ends = {start};
    for (const NodeId from : ends) {
      for (const NodeId to : group.generated ? kernel : last.entries) {
        wired.edges.push_back({from, to});
      }
    }
    ends = group.generated ? kernel : last.exits;
    if (i + 1 < schedule.size() && start_of(schedule[i + 1].last()) == start) continue;
    for (const NodeId from : ends) wired.edges.push_back({from, start + 1});
  }
  // The way round a stretch serves only one that has become empty.
  std::vector<bool> filled(wired.nodes);
  for (const Group& group : schedule) filled[start_of(group.last())] = true;
  std::erase_if(wired.edges,
                [&](Edge edge) { return filled[edge.from] && edge.to == edge.from + 1; });

  for (const auto [from, to] : captured.edges) {
    const Time a = owners[from];
    const Time b = owners[to];
    if (a != forever && b != forever && stretches[a] == stretches[b]) {
      if (a == b && plain[a]) wired.edges.push_back({from, to});
    } else {
      wired.edges.push_back(
          {a == forever ? from : start_of(a) + 1, b == forever ? to : start_of(b)});
    }
  }

  Spliced result = part_of(wired, kept);
  for (Task& task : tasks) {
    for (NodeId& node : task.nodes)
      node = static_cast<NodeId>(std::ranges::lower_bound(result.origins, node) -
                                 result.origins.begin());
  }
  result.tasks = std::move(tasks);
  return with_added_nodes_first(std::move(result), captured.nodes);
}

}  // namespace reprise::detail
