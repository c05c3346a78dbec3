#pragma once

// Which of a captured graph's edges the data needs.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "reprise/cuda/topology.hpp"
#include "reprise/torch/range.hpp"

namespace reprise::detail {

/// One operator: its nodes and all the memory they touch.
struct Task {
  std::vector<NodeId> nodes{};
  std::vector<Range> reads{};
  std::vector<Range> writes{};
  /// It may touch more than is listed.
  bool barrier = false;
};

/// The conflicts that order two tasks. Only tests have a reason to drop one.
struct Hazards {
  bool read_after_write = true;
  bool write_after_read = true;
  bool write_after_write = true;
};

/// For each address, who wrote it last and who has read it since.
class AccessHistory {
 public:
  explicit AccessHistory(Hazards hazards) : hazards_(hazards) {}

  /// Notes the accesses of `task` under the name `id`, and gives the earlier ones it must follow.
  std::vector<NodeId> add(NodeId id, const Task& task) {
    std::vector<NodeId> earlier;
    for (const Range range : task.reads) {
      if (range.empty()) continue;
      const auto last = split(range.end);
      for (auto cell = split(range.begin); cell != last; ++cell) {
        if (hazards_.read_after_write) earlier.push_back(cell->second.writer);
        cell->second.readers.push_back(id);
      }
    }
    for (const Range range : task.writes) {
      if (range.empty()) continue;
      const auto last = split(range.end);
      const auto first = split(range.begin);
      for (auto cell = first; cell != last; ++cell) {
        const auto& [writer, readers] = cell->second;
        if (hazards_.write_after_write) earlier.push_back(writer);
        if (hazards_.write_after_read)
          earlier.insert(earlier.end(), readers.begin(), readers.end());
      }
      first->second = Cell{id};
      cells_.erase(std::next(first), last);
    }
    std::erase_if(earlier, [id](NodeId other) { return other == id || other == no_node; });
    std::sort(earlier.begin(), earlier.end());
    earlier.erase(std::unique(earlier.begin(), earlier.end()), earlier.end());
    return earlier;
  }

 private:
  /// Holds from its key up to the next key.
  struct Cell {
    NodeId writer = no_node;
    std::vector<NodeId> readers{};
  };
  using Cells = std::map<std::uintptr_t, Cell>;

  /// The cell that starts at `address`, cut from the one around it if need be.
  Cells::iterator split(std::uintptr_t address) {
    const auto next = cells_.upper_bound(address);
    if (next == cells_.begin()) return cells_.try_emplace(next, address);
    return cells_.try_emplace(next, address, std::prev(next)->second);
  }

  Cells cells_;
  Hazards hazards_;
};

/// Nodes that move as one: a whole task, or a single node that stays where it is.
struct Unit {
  const Task* task = nullptr;
  std::vector<NodeId> entries{};
  std::vector<NodeId> exits{};
};

/// The nodes of task `id` that have no neighbour in it on one side. Empty unless they all have the
/// same neighbours there and no other node of the task has any outside: the task would then be
/// half inside a branch, and moving it as one would change that branch.
inline std::vector<NodeId> border_of(const Task& task, NodeId id, const std::vector<NodeId>& owner,
                                     const Neighbours& side) {
  std::vector<NodeId> border;
  for (const NodeId node : task.nodes) {
    const std::span<const NodeId> near = side[node];
    const auto inside =
        std::count_if(near.begin(), near.end(), [&](NodeId other) { return owner[other] == id; });
    if (inside == 0) {
      const std::span<const NodeId> shared = border.empty() ? near : side[border.front()];
      if (!std::equal(near.begin(), near.end(), shared.begin(), shared.end())) return {};
      border.push_back(node);
    } else if (inside != std::ssize(near)) {
      return {};
    }
  }
  return border;
}

/// A transitively reduced graph with its tasks collapsed.
struct UnitGraph {
  std::vector<Unit> units;
  /// Between units. An edge stands for all those from the exits of one to the entries of the other.
  Topology topology;

  UnitGraph(const Topology& reduced, const std::vector<Task>& tasks) {
    std::vector<NodeId> owner(reduced.nodes, no_node);
    std::vector<bool> contested(tasks.size());
    for (NodeId id = 0; id < tasks.size(); ++id) {
      for (const NodeId node : tasks[id].nodes) {
        if (owner[node] != no_node) contested[id] = contested[owner[node]] = true;
        owner[node] = id;
      }
    }

    const Neighbours before = Neighbours::before(reduced);
    const Neighbours after = Neighbours::after(reduced);
    std::vector<NodeId> unit_of(reduced.nodes, no_node);
    for (NodeId id = 0; id < tasks.size(); ++id) {
      const Task& task = tasks[id];
      if (task.barrier || contested[id]) continue;
      Unit unit{&task, border_of(task, id, owner, before), border_of(task, id, owner, after)};
      if (unit.entries.empty() || unit.exits.empty()) continue;
      for (const NodeId node : task.nodes) unit_of[node] = static_cast<NodeId>(units.size());
      units.push_back(std::move(unit));
    }
    for (NodeId node = 0; node < reduced.nodes; ++node) {
      if (unit_of[node] != no_node) continue;
      unit_of[node] = static_cast<NodeId>(units.size());
      units.push_back({nullptr, {node}, {node}});
    }

    topology.nodes = units.size();
    for (const auto [from, to] : reduced.edges) {
      if (unit_of[from] != unit_of[to]) topology.edges.push_back({unit_of[from], unit_of[to]});
    }
    sort_unique(topology.edges);
  }

  /// Barriers, forks and joins keep their place. Within each straight run of units between them,
  /// only conflicts make edges.
  [[nodiscard]] Topology relaxed(Hazards hazards) const {
    const Neighbours before = Neighbours::before(topology);
    const Neighbours after = Neighbours::after(topology);
    const auto moves = [&](NodeId unit) {
      return units[unit].task != nullptr && before[unit].size() <= 1 && after[unit].size() <= 1;
    };

    Topology needed{units.size()};
    for (const Edge edge : topology.edges) {
      if (!moves(edge.from) && !moves(edge.to)) needed.edges.push_back(edge);
    }
    for (NodeId head = 0; head < units.size(); ++head) {
      if (!moves(head) || (!before[head].empty() && moves(before[head][0]))) continue;
      std::vector<NodeId> run{head};
      while (!after[run.back()].empty() && moves(after[run.back()][0])) {
        run.push_back(after[run.back()][0]);
      }
      AccessHistory history{hazards};
      for (const NodeId unit : run) {
        for (const NodeId from : history.add(unit, *units[unit].task)) {
          needed.edges.push_back({from, unit});
        }
        for (const NodeId start : before[head]) needed.edges.push_back({start, unit});
        for (const NodeId end : after[run.back()]) needed.edges.push_back({unit, end});
      }
    }
    return transitive_reduction(needed);
  }
};

/// `captured` without the order that no conflict needs. Tasks that conflict stay in order, nothing
/// is ordered that was not, and a barrier or a node of no task keeps all its ancestors and
/// descendants. Edges inside a task stay; no other edge is implied by the rest. They come sorted.
[[nodiscard]] inline Topology relax(const Topology& captured, const std::vector<Task>& tasks,
                                    Hazards hazards = {}) {
  const UnitGraph collapsed{transitive_reduction(captured), tasks};
  Topology result{captured.nodes};
  for (const Edge edge : collapsed.relaxed(hazards).edges) {
    for (const NodeId from : collapsed.units[edge.from].exits) {
      for (const NodeId to : collapsed.units[edge.to].entries) result.edges.push_back({from, to});
    }
  }

  const Neighbours after = Neighbours::after(captured);
  std::vector<const Task*> owner(captured.nodes);
  for (const Task& task : tasks) {
    for (const NodeId node : task.nodes) owner[node] = &task;
    for (const NodeId from : task.nodes) {
      for (const NodeId to : after[from]) {
        if (owner[to] == &task) result.edges.push_back({from, to});
      }
    }
  }
  sort_unique(result.edges);
  return result;
}

}  // namespace reprise::detail
