#pragma once

// A captured run as the optimizer sees it: operations in order, and when their memory dies.

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <map>
#include <memory>
#include <set>
#include <string_view>
#include <vector>

#include "reprise/codegen/loop.hpp"
#include "reprise/torch/sharing.hpp"
#include "reprise/trace/call.hpp"
#include "reprise/trace/dependencies.hpp"

namespace reprise::detail {

struct Operation {
  std::string_view name;
  /// Its captured nodes, and the memory that they touch.
  Task task{};
  /// What it computes, one loop after another. Empty if it is opaque.
  std::vector<Loop> statements{};
  /// Workspaces, whose contents matter to nothing after it.
  std::vector<Range> scratch{};
  /// The blocks that are freed before the next operation.
  std::vector<Range> freed{};
  /// It has no effect beyond its writes.
  bool pure = false;
  /// Something other than the next operation may follow it, such as a raw launch or another stream.
  bool fence = false;
  /// Its first and its last nodes. None for one that has to stay where it is.
  std::vector<NodeId> entries{};
  std::vector<NodeId> exits{};
  std::shared_ptr<const Call> call{};
  /// Which of the rules for `call` gave the statements, or which order of its sums.
  std::size_t rule = 0;
  bool dead = false;
  /// It cannot run ahead: it draws, or has indices that may be valid only where a predicate holds.
  bool stays = false;
  /// It is left out, since its results are there from before the launch.
  bool ahead = false;
  /// Its task is that of its statements, so its captured nodes cannot stand in for them.
  bool restated = false;
  /// It is for cuBLASLt or cuDNN, so no more can join it than those can do.
  bool library = false;
  /// The optimizer has added it, so it has no captured nodes. It is dead until it gets a call.
  bool is_added = false;
  /// It is dead because the statements of its readers compute its result.
  bool is_recomputed = false;
  /// The operations whose results its statements compute in that way.
  std::set<Time> recomputes{};
};

using Program = std::vector<Operation>;

/// Walks a program backwards, and knows for each block that is still to be freed who uses it last.
class LastUses {
 public:
  void free(Range block) {
    const auto [first, end] = overlapping(block);
    blocks_.erase(first, end);
    blocks_[block.begin] = {block.end, 0};
    unused_.push_back(block.begin);
  }

  void use(Range range, Time now) {
    for (auto [block, end] = overlapping(range); block != end; ++block) {
      block->second.last_use = std::max(block->second.last_use, now);
    }
  }

  void use_all(Time now) {
    for (const std::uintptr_t address : std::exchange(unused_, {}))
      use({address, address + 1}, now);
  }

  [[nodiscard]] Time of(Range range) {
    if (range.empty()) return 0;
    const auto [first, end] = overlapping(range);
    const bool inside = first != end && Range{first->first, first->second.end}.contains(range);
    return inside ? first->second.last_use : forever;
  }

 private:
  struct Block {
    std::uintptr_t end;
    Time last_use;
  };
  using Blocks = std::map<std::uintptr_t, Block>;

  std::pair<Blocks::iterator, Blocks::iterator> overlapping(Range range) {
    if (range.empty()) return {blocks_.end(), blocks_.end()};
    auto first = blocks_.upper_bound(range.begin);
    if (first != blocks_.begin() && std::prev(first)->second.end > range.begin) --first;
    return {first, blocks_.lower_bound(range.end)};
  }

  Blocks blocks_;
  std::vector<std::uintptr_t> unused_;
};

/// Marks the operations whose results nothing reads, and tells each store how long it is needed.
/// Unseen work may read whatever is alive.
inline void find_last_uses(Program& program) {
  LastUses uses;
  std::uint64_t stores = 0;
  for (auto now = static_cast<Time>(program.size()); now-- > 0;) {
    Operation& operation = program[now];
    const Task& task = operation.task;
    for (const Range block : operation.freed) uses.free(block);
    if (operation.fence) uses.use_all(now + 1);
    const auto unused = [&](Range range) { return uses.of(range) <= now; };
    operation.dead =
        operation.ahead || (operation.pure && std::ranges::all_of(task.writes, unused));
    if (operation.dead) continue;
    for (Loop& statement : operation.statements) {
      for (Store& store : statement.stores) {
        store.last_use = std::max(now, uses.of(range_of(statement.shape, store.view)));
        store.statement = stores++;
      }
    }
    if (task.barrier) uses.use_all(now);
    for (const auto* ranges : {&task.reads, &task.writes}) {
      for (const Range range : *ranges) uses.use(range, now);
    }
  }
}

/// Marks the loads of memory that nothing in the program writes. `program` has been through
/// `find_last_uses`, and the graph has no raw launch.
inline void find_constants(Program& program) {
  std::vector<Range> ranges;
  for (const Operation& operation : program) {
    if (operation.task.barrier) return;
    if (operation.dead) continue;
    ranges.insert(ranges.end(), operation.task.writes.begin(), operation.task.writes.end());
    ranges.insert(ranges.end(), operation.scratch.begin(), operation.scratch.end());
  }
  const RangeSet written{std::move(ranges)};
  for (Operation& operation : program) {
    for (Loop& loop : operation.statements) {
      for (Term& term : loop.terms) {
        if (term.kind == Term::Kind::load)
          term.view.is_constant =
              !term.is_indexed() && !written.overlaps(range_of(loop.shape, term.view));
      }
    }
  }
}

}  // namespace reprise::detail
