#pragma once

// Captures the graphs that a followed call misses, and finds another way where that fails.

#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "reprise/cache/capture_turn.hpp"

namespace reprise::detail {

/// The table has made every segment that a follower is given.
inline SegmentEntry& entry_of(const Segment& segment) {
  return const_cast<SegmentEntry&>(static_cast<const SegmentEntry&>(segment));
}

/// Whether it is an error if a followed call of `kind` makes the host wait.
inline bool refuses_waits(const GraphedOptions& options, const Kind& kind) {
  return options.capture.breaks == Breaks::refuse && !kind.has_allowed_breaks;
}

class SegmentCapturer {
 public:
  /// The arguments are as for a `CaptureTurn`.
  SegmentCapturer(CacheState& state, Kind& kind, Instance& instance, Findings& findings,
                  Patience& patience, bool is_funded, Solitude* solitude)
      : state_(&state),
        kind_(&kind),
        instance_(&instance),
        findings_(&findings),
        turn_(state, kind, instance, findings, patience, is_funded, solitude) {}

  /// Gives null if there is to be no graph for now. `outdated` may be null. The segment
  /// `has_company` unless it is all of its call.
  [[gnu::cold]] std::shared_ptr<SegmentGraph> operator()(
      const std::shared_ptr<const Segment>& segment, const TensorIds& needed,
      const GraphArguments& arguments, const SegmentGraph* outdated, bool has_company) {
    // Another thread's capture may take long, and the call can do without a graph meanwhile.
    if (!turn_.is_outside_gate() && !CaptureLock{std::try_to_lock}.owns()) return nullptr;
    if (process_settings() != segment->script.settings) return nullptr;
    SegmentEntry& entry = entry_of(*segment);
    std::shared_ptr<SegmentGraph> entered;
    turn_.with_claim(entry, outdated, entry.script.device, [&] {
      std::shared_ptr<SegmentGraph> graph = new_graph(segment, needed, outdated);
      try {
        capture_in_some_way(*graph, entry.script, arguments, has_company);
      } catch (...) {
        if (turn_.is_upgrade()) return turn_.abandon_upgrade(current_obstacle());
        return on_failure(entry, current_obstacle(), *graph);
      }
      entered = turn_.enter(entry, std::move(graph), outdated);
    });
    return entered;
  }

 private:
  /// A graph that has no executable yet.
  std::shared_ptr<SegmentGraph> new_graph(const std::shared_ptr<const Segment>& segment,
                                          const TensorIds& needed, const SegmentGraph* outdated) {
    const TensorIds outputs = outdated != nullptr ? outdated->outputs : needed;
    auto graph = std::make_shared<SegmentGraph>(SegmentGraph{
        outputs, instance_, std::make_shared<ScriptBody>(segment, outputs),
        outdated != nullptr ? outdated->differentiation : std::make_shared<Differentiation>()});
    graph->differentiation->fallback = true;
    if (outdated == nullptr) {
      graph->differentiation->body = graph->differentiation->script = graph->body;
      expect_backward(*graph->differentiation, segment->script, outputs);
    }
    return graph;
  }

  /// Once backward has run through a result of the body, a new graph gets its backward pass from
  /// the start. The gradient of an output is likely to have the layout of that of a result like it.
  void expect_backward(Differentiation& own, const Script& script, const TensorIds& outputs) const {
    if (state_->results->seeded == 0) return;
    const SeedLayouts layouts = state_->results->layouts();
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (!has_history(script, {outputs[i]})) continue;
      own.seeded |= result_bit(i);
      for (const auto& [result, layout] : layouts) {
        if (layout.sizes == script.tensors[outputs[i]].layout.sizes) own.note_layout(i, layout);
      }
    }
  }

  /// What autograd holds at the end of a segment may have elements that nothing has written, as a
  /// workspace of cuDNN has. No replay can be compared then.
  void capture_in_some_way(SegmentGraph& graph, const Script& script,
                           const GraphArguments& arguments, bool has_company) {
    CaptureOptions options = state_->options.capture;
    const auto capture = [&](const CaptureSite& site) {
      capture_segment(graph, script, arguments, site);
    };
    try {
      return turn_.run(script.device, options, has_company, capture);
    } catch (const Exception& thrown) {
      if (thrown.code() != Errc::replay_mismatch || script.level == Level::above_autograd) throw;
    }
    options.verify = false;
    options.overlap = Overlap::off;
    turn_.run(script.device, options, has_company, capture);
  }

  void on_failure(SegmentEntry& entry, const Obstacle& obstacle, const SegmentGraph& graph) {
    const std::scoped_lock lock{state_->mutex};
    findings_->needs_another_run = true;
    const std::optional<std::size_t> op = graph.body->failed();
    const bool is_operators = obstacle.code == Errc::host_sync || obstacle.code == Errc::body_threw;
    if (is_operators && !op && graph.seeded != 0) {
      // No graph can hold the backward pass, but one can still hold the forward pass.
      kind_->level = Level::below_autograd;
      return;
    }
    if (std::string_view{obstacle.subject}.find(empty_graph) != std::string_view::npos) {
      entry.is_idle = true;
      return;
    }
    if (op && is_operators && !refuses_waits(state_->options, *kind_)) {
      // It waits for the device without any sign, so it runs between two segments from now on.
      state_->table.never_skip(entry.script, *op);
      return state_->table.erase(entry);
    }
    if (obstacle.code == Errc::stale_tensor) return state_->table.erase(entry);
    entry.note_failure(obstacle);
    findings_->fail(obstacle);
  }

  CacheState* state_;
  Kind* kind_;
  Instance* instance_;
  Findings* findings_;
  CaptureTurn turn_;
};

}  // namespace reprise::detail
