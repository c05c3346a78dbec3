#pragma once

// From a graph with marks to one with conditional nodes. CUDA cannot clone the result, so this is
// the last thing that is done to a graph.

#include <algorithm>
#include <utility>
#include <vector>

#include "reprise/cuda/conditional.hpp"
#include "reprise/program/splice.hpp"
#include "reprise/replay/decision.hpp"

namespace reprise::detail {

/// Cuts a graph into pieces at its marks, and makes each a child graph in the body where it
/// belongs.
class Nesting {
 public:
  /// Its own nodes are the copy nodes of `flat`, in their order.
  [[gnu::cold]] static Graph of(const Graph& flat) {
    std::vector<NodeId> ends = flat.ends(/*last=*/false);
    const std::size_t firsts = ends.size();
    std::ranges::copy(flat.ends(/*last=*/true), std::back_inserter(ends));
    Graph root = flat.rebuilt({ends.size()}, ends, {});
    NodeChain chain{root.get()};
    for (NodeId id = 0; id < firsts; ++id) chain.add(root.node(id));
    Nesting nesting{flat, ends};
    nesting.fill(chain, 0, flat.marks.size(), {});
    for (auto id = static_cast<NodeId>(firsts); id < ends.size(); ++id) chain.add(root.node(id));
    return root;
  }

 private:
  Nesting(const Graph& flat, const std::vector<NodeId>& ends) : marks_(flat.marks) {
    std::vector<bool> inner(flat.size(), true);
    for (const NodeId id : ends) inner[id] = false;
    const Spliced part = part_of(flat.topology(), inner);
    Graph whole = flat.rebuilt(part.topology, part.origins, {});
    for (const Mark& mark : std::exchange(whole.marks, {})) whole.cuts.push_back(mark.node);
    pieces_ = whole.segments();
  }

  /// Adds the pieces from `first` to `last`, with `decision` after them. Each piece ends with the
  /// mark of its index.
  void fill(NodeChain& chain, std::size_t first, std::size_t last, const Decision& decision) {
    while (first < last) {
      first =
          marks_[first].kind == Mark::Kind::loop ? add_loop(chain, first) : add_cond(chain, first);
    }
    add_piece(chain, last, decision);
  }

  void add_piece(NodeChain& chain, std::size_t index, Decision decision) {
    Graph& piece = pieces_[index];
    if (decision.is_needed()) {
      void* argument = &decision;
      const c10::DeviceIndex device = c10::cuda::current_device();
      const int threads = decision.copying_blocks > 0 ? copy_kernel::threads : 1;
      piece.add_last(decision_kernel(device).node(1 + decision.copying_blocks, threads, &argument),
                     /*waits=*/architecture_of(device) >= early_start_architecture);
    }
    chain.add(piece);
  }

  /// These add the piece before `marks_[at]` and what opens there, and give the piece after that.
  std::size_t add_loop(NodeChain& chain, std::size_t at) {
    const std::size_t last = end_of_clause(marks_, at);
    const Mark& loop = marks_[at];
    const Mark& end = marks_[last];
    Decision again{end.predicate, loop.count, loop.most, 0, {0, chain.new_handle()}, {0, 1}};
    Decision start = again;
    start.predicate = loop.predicate;
    start.starts = 1;
    start.shift(false, end, loop);
    again.shift(true, loop, end);
    add_piece(chain, at, start);
    fill(chain.add_conditional(cudaGraphCondTypeWhile, start.handles[1], 1)[0], at + 1, last,
         again);
    return last + 1;
  }

  std::size_t add_cond(NodeChain& chain, std::size_t at) {
    const std::size_t middle = end_of_clause(marks_, at);
    const std::size_t last = end_of_clause(marks_, middle);
    const auto& then_copies = marks_[middle].copies;
    const auto& else_copies = marks_[last].copies;
    const bool has_else = !else_copies;
    const bool has_then = !then_copies || (else_copies && !then_copies->empty());
    const bool shares_node = has_then && has_else && conditionals_have_else();
    Decision decision{marks_[at].predicate};
    Decision after_then;
    decision.used = {has_else && !shares_node ? 1 : 0, has_then ? 1 : 0};
    for (std::size_t i = 0; i < 2; ++i)
      decision.handles.at(i) = decision.used.at(i) != 0 ? chain.new_handle() : 0;
    decision.shift(false, marks_[middle], marks_[at]);
    (has_then ? after_then : decision).shift(true, marks_[last], marks_[middle]);

    if (const auto& copies = else_copies ? else_copies : then_copies) decision.add(*copies);
    add_piece(chain, at, decision);
    std::vector<NodeChain> bodies;
    if (has_then) {
      bodies = chain.add_conditional(cudaGraphCondTypeIf, decision.handles[1], shares_node ? 2 : 1);
      fill(bodies[0], at + 1, middle, after_then);
    }
    if (has_else) {
      if (!shares_node) bodies = chain.add_conditional(cudaGraphCondTypeIf, decision.handles[0], 1);
      fill(bodies.back(), middle + 1, last, {});
    }
    return last + 1;
  }

  std::vector<Mark> marks_;
  std::vector<Graph> pieces_;
};

}  // namespace reprise::detail
