#pragma once

// A graph on its way from stage to stage.

#include <algorithm>
#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "reprise/codegen/spreading.hpp"
#include "reprise/optimize/kernel_check.hpp"
#include "reprise/optimize/library_call.hpp"
#include "reprise/program/operand_copies.hpp"
#include "reprise/program/splice.hpp"
#include "reprise/replay/cuda_executable.hpp"
#include "reprise/store/store.hpp"

namespace reprise::detail {

/// A graph whose operators run one after another on each stream, as captured or rewritten.
struct Chain {
  std::shared_ptr<const Graph> graph;
  std::vector<Task> tasks;
  Labels labels;
  std::vector<Fusion> fusions{};
  std::size_t dropped = 0;
  Schedule schedule{};
  /// Generated kernels or libraries' calls stand for some of its products or reductions.
  bool is_restated = false;
  /// It may round otherwise than the captured one.
  bool fast = false;
};

/// The `captured` chain of `program`, following a `schedule` whose kernels have been compiled and
/// tuned. Its `owner` keeps those kernels, the workspaces of libraries, and the spare memory.
[[gnu::cold]] inline Chain rewritten(const Chain& captured, const Program& program,
                                     Schedule schedule, CudaExecutable& owner) {
  const c10::Device device = owner.input.device;
  if (const std::size_t bytes = spare_bytes(program); bytes > 0) {
    owner.spare = owner.pool()->spare(bytes);
    for (Group& group : schedule) {
      for (Region& region : group.regions) {
        for (Loop& loop : region.loops) move_to_spare_memory(loop, owner.spare->range.begin);
      }
    }
  }

  Spliced spliced = splice(captured.graph->topology(), program, schedule);
  const auto labels = std::make_shared<std::vector<std::string>>();
  for (const NodeId origin : spliced.origins)
    labels->push_back(origin != no_node ? (*captured.labels)[origin] : "");

  std::vector<FusedLaunch> launches(schedule.size());
  for (std::size_t i = 0; i < schedule.size(); ++i) {
    if (schedule[i].generated && !schedule[i].library(program)) launches[i] = schedule[i].launch();
  }
  const Card card = card_of(device.index());
  const bool starts_early = card.architecture >= early_start_architecture;
  if (starts_early) spread_blocks(launches, card);

  std::vector<Fusion> fusions;
  std::map<NodeId, Graph::Substitute> kernels;
  std::deque<BoundKernel> bound;
  for (std::size_t i = 0; i < schedule.size(); ++i) {
    if (!schedule[i].generated) continue;
    const NodeId node = spliced.tasks[i].nodes.front();
    const std::optional<LibraryForm> form = schedule[i].library(program);
    if (form) {
      kernels[node] = LibraryCall{*form, device, schedule[i]}.captured(
          schedule[i].algorithm, owner.workspaces, spliced.tasks[i].writes);
    } else {
      dump_fused(launches[i].source);
      kernels[node] = bound.emplace_back(std::move(launches[i]), device.index()).node();
      owner.generated.insert(bound.back().function());
    }
    const std::string_view library = !form                         ? ""
                                     : is_convolution(*form->call) ? "cuDNN"
                                                                   : "cuBLASLt";

    const std::vector<std::string> names = schedule[i].names(program);
    (*labels)[node] = "fused:\n" + c10::Join("\n", names);
    const auto like = std::ranges::find_if(fusions, [&](const Fusion& other) {
      return other.operators == names && other.library == library;
    });
    ++(like != fusions.end() ? *like : fusions.emplace_back(Fusion{names, 0, std::string{library}}))
          .kernels;
  }
  const auto is_dropped = [](const Operation& each) {
    return each.dead && !each.ahead && !each.is_added && !each.is_recomputed;
  };
  return {std::make_shared<const Graph>(
              captured.graph->rebuilt(spliced.topology, spliced.origins, kernels, starts_early)),
          std::move(spliced.tasks),
          labels,
          std::move(fusions),
          static_cast<std::size_t>(std::ranges::count_if(program, is_dropped)),
          std::move(schedule),
          std::ranges::any_of(program, [](auto& each) { return each.restated && !each.dead; })};
}

struct Draft {
  struct Candidate {
    std::size_t chain;
    std::shared_ptr<const Graph> graph;
    bool priorities = false;
    /// It is instantiated only if it is timed or chosen.
    std::shared_ptr<const Form> form{};
  };

  std::unique_ptr<CudaExecutable> executable;
  Attribution attribution;
  Program program;
  /// As captured, and then with ever fewer nodes.
  std::vector<Chain> chains{};
  /// Where it keeps intermediate results that may be indices.
  std::vector<Range> integers{};
  /// The forms to choose from, the simplest first; at last only the chosen one.
  std::vector<Candidate> forms{};

  [[nodiscard]] Report& report() const { return executable->report; }

  const std::shared_ptr<const Form>& form_of(Candidate& candidate) const {
    if (candidate.form) return candidate.form;
    std::shared_ptr<const Graph> graph = candidate.graph;
    if (candidate.priorities) {
      const auto urgent = std::make_shared<Graph>(graph->rewired(graph->topology()));
      urgent->prioritize(critical_nodes(urgent->topology()));
      graph = urgent;
    }
    return candidate.form =
               std::make_shared<Form>(graph, chains[candidate.chain].labels, candidate.priorities);
  }

  /// Counts an entry of the kernel store that the graph rests on.
  void count(const Provenance& entry) const {
    ++(entry.is_read ? report().store.read : report().store.made);
    if (!entry.is_read) add_new(report().store.reasons, {entry.why_not});
  }

  void choose(std::size_t index) {
    forms = {forms[index]};
    const std::size_t chain = forms[0].chain;
    const std::shared_ptr<const Form>& form = form_of(forms[0]);
    executable->use(form);
    report().nodes = form->graph->size() - form->graph->cuts.size();
    report().longest_path = longest_path(form->graph->topology()).size();
    report().loops = std::ranges::count(form->graph->marks, Mark::Kind::loop, &Mark::kind);
    report().conds = std::ranges::count(form->graph->marks, Mark::Kind::cond, &Mark::kind);
    report().overlapped = form->graph != chains[chain].graph;
    report().prioritized = form->prioritized;
    report().fast = chains[chain].fast;
    report().fusions = chains[chain].fusions;
    report().dropped_operators = chains[chain].dropped;
  }
};

}  // namespace reprise::detail
