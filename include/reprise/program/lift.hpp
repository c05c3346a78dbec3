#pragma once

// From the record of a captured run to its program.

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "reprise/program/program.hpp"
#include "reprise/program/statements.hpp"
#include "reprise/trace/attribution.hpp"
#include "reprise/trace/call_log.hpp"

namespace reprise::detail {

/// Gives `operation` the statements of its `choice`th rule, or makes it opaque.
inline void choose_rule(Operation& operation, std::size_t choice) {
  operation.rule = choice;
  operation.statements.clear();
  // A number that does not convert is libtorch's business.
  quietly([&] { operation.statements = statements_of(*operation.call, choice); });
}

inline bool has_own_rule(const Operation& operation) {
  return !operation.statements.empty() || (operation.call && fold_rule(*operation.call) != nullptr);
}

/// Makes `later` a part of `operation`. A block that was freed between them and then used again
/// stays alive.
inline void absorb(Operation& operation, const Operation& later) {
  const auto append = [](auto& to, const auto& from) {
    to.insert(to.end(), from.begin(), from.end());
  };
  const std::vector<Range>& written = later.task.writes;
  std::erase_if(operation.freed, [&](Range block) {
    return std::any_of(written.begin(), written.end(), [&](Range r) { return r.overlaps(block); });
  });
  append(operation.freed, later.freed);
  append(operation.task.nodes, later.task.nodes);
  append(operation.task.reads, later.task.reads);
  append(operation.task.writes, written);
  operation.pure &= later.pure;
  operation.call.reset();
}

/// Notes where each operation begins and ends, and which are followed by the next one alone.
inline void find_fences(Program& program, const Topology& graph) {
  std::vector<Task> tasks;
  for (const Operation& operation : program) tasks.push_back(operation.task);
  const UnitGraph collapsed{transitive_reduction(graph), tasks};
  std::vector<NodeId> units(program.size(), no_node);
  for (NodeId id = 0; id < collapsed.units.size(); ++id) {
    const Unit& unit = collapsed.units[id];
    if (unit.task == nullptr) continue;
    const auto index = static_cast<std::size_t>(unit.task - tasks.data());
    units[index] = id;
    program[index].entries = unit.entries;
    program[index].exits = unit.exits;
  }
  const Neighbours before = Neighbours::before(collapsed.topology);
  const Neighbours after = Neighbours::after(collapsed.topology);
  for (std::size_t i = 0; i < program.size(); ++i) {
    Operation& operation = program[i];
    const NodeId next = i + 1 < program.size() ? units[i + 1] : no_node;
    if (units[i] == no_node) {
      operation.task.barrier = operation.fence = true;
      operation.pure = false;
      operation.statements.clear();
      operation.call.reset();
    } else if (const auto followers = after[units[i]]; i + 1 == program.size()) {
      operation.fence = !followers.empty();
    } else {
      operation.fence = followers.size() != 1 || followers[0] != next || before[next].size() != 1;
    }
  }
}

/// `pieces` come from a `CallLog`, and `spans` are as for `attribute`.
[[gnu::cold]] inline Program lift(const Topology& graph, const Record& record,
                                  const std::vector<Span>& spans, const Attribution& attribution,
                                  std::vector<Piece> pieces,
                                  c10::function_ref<NodeId(void*)> id_of) {
  Program program;
  NodeClaims claim{graph};
  std::size_t next = 0;
  for (std::size_t t = 0; t < attribution.tasks.size(); ++t) {
    const Task& whole = attribution.tasks[t];
    const std::size_t index = attribution.steps[t];
    const Step& step = record.steps[index];
    const std::size_t first = program.size();
    claim(spans[index].before);
    for (; next < pieces.size() && pieces[next].step <= index; ++next) {
      Piece& piece = pieces[next];
      if (piece.step < index) continue;
      c10::SmallVector<NodeId, 2> end;
      for (void* handle : piece.after) end.push_back(id_of(handle));
      const bool known = piece.known && !whole.barrier;
      Operation operation{step.name,
                          {claim(end), known ? std::move(piece.reads) : whole.reads,
                           known ? std::move(piece.writes) : whole.writes,
                           whole.barrier || (!piece.known && step.name.starts_with("aten::"))}};
      operation.freed = std::move(piece.freed);
      operation.stays = step.random || (step.in_clause && has_indices(record, step));
      operation.pure = known && !operation.task.writes.empty() &&
                       (piece.call || step.name.starts_with("aten::"));
      if (known && piece.call) {
        operation.call = std::move(piece.call);
        choose_rule(operation, 0);
      }
      if (!operation.statements.empty()) {
        operation.name = operation.call->name;
      } else if (program.size() > first && !has_own_rule(operation) &&
                 !has_own_rule(program.back())) {
        absorb(program.back(), operation);
        program.back().task.barrier |= operation.task.barrier;
        continue;
      }
      program.push_back(std::move(operation));
    }
    for (std::size_t i = first; i < program.size(); ++i) {
      if (!program[i].statements.empty()) continue;
      program[i].scratch = step.workspaces;
      for (const Range range : step.workspaces) std::erase(program[i].task.writes, range);
    }
  }
  find_fences(program, graph);
  return program;
}

}  // namespace reprise::detail
