#pragma once

// Captures the graphs that one call misses, as far as they are worth their time.

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "reprise/cache/counts.hpp"
#include "reprise/cache/following_state.hpp"
#include "reprise/cache/table.hpp"
#include "reprise/cache/trouble.hpp"

namespace reprise::detail {

/// What has kept graphs from serving a call.
struct Findings {
  /// Why the call is no replay, if it is none.
  Why why = Why::no_gpu;
  Trouble trouble;
  /// Why a segment could not be captured, if one could not.
  std::optional<Obstacle> failure;
  /// The next run of the body will be followed in another way.
  bool needs_another_run = false;
};

/// The table has made every segment that a follower is given.
inline SegmentEntry& entry_of(const Segment& segment) {
  return const_cast<SegmentEntry&>(static_cast<const SegmentEntry&>(segment));
}

class SegmentCapturer {
 public:
  /// If the call `is_funded`, its captures need no budget. `solitude` is null unless the call as a
  /// whole is outside the gate.
  SegmentCapturer(FollowingState& state, Kind& kind, Instance& instance, Findings& findings,
                  bool is_funded, Solitude* solitude)
      : state_(&state),
        kind_(&kind),
        instance_(&instance),
        findings_(&findings),
        solitude_(solitude),
        is_funded_(is_funded) {}

  /// Gives null if there is to be no graph for now. `outdated` may be null.
  [[gnu::cold]] std::shared_ptr<SegmentGraph> operator()(
      const std::shared_ptr<const Segment>& segment, const TensorIds& needed,
      const GraphArguments& arguments, const SegmentGraph* outdated) {
    SegmentEntry& entry = entry_of(*segment);
    const Script& script = entry.script;
    // Another thread's capture may take long, and the call can do without a graph meanwhile.
    if (solitude_ == nullptr && !CaptureLock{std::try_to_lock}.owns()) return nullptr;
    if (process_settings() != script.settings || !begin_capture(entry, outdated != nullptr))
      return nullptr;
    const auto end = finally([&] {
      const std::scoped_lock lock{state_->mutex};
      entry.is_being_captured = false;
    });

    const TensorIds outputs = outdated != nullptr ? outdated->outputs : needed;
    auto graph = std::make_shared<SegmentGraph>(SegmentGraph{
        outputs, instance_, std::make_shared<ScriptBody>(segment, outputs),
        outdated != nullptr ? outdated->differentiation : std::make_shared<Differentiation>()});
    graph->differentiation->fallback = true;
    if (outdated == nullptr) {
      graph->differentiation->body = graph->differentiation->script = graph->body;
      expect_backward(*graph->differentiation, script, outputs);
    }
    const Timer timer;
    try {
      capture_in_some_way(*graph, script, arguments);
    } catch (...) {
      on_failure(entry, current_obstacle(), *graph);
      return nullptr;
    }
    if (funds_ == Funds::savings) state_->budget.spend(timer.elapsed());
    state_->budget.on_capture(timer.elapsed());
    return enter(entry, std::move(graph), outdated);
  }

 private:
  /// Whether a capture of `entry` is worth its time. One grant serves all segments of a call.
  bool is_funded(const SegmentEntry& entry) {
    if (is_funded_) return true;
    if (entry.eager_calls == 0) state_->table.drop_stale();
    // A reload is one event, however many graphs it has made stale.
    const SegmentTable::Stale stale = state_->table.take_stale();
    if (stale.graphs > 0 &&
        state_->budget.ask({std::max<std::size_t>(stale.replays, 1), 0, stale.graphs}))
      state_->granted += stale.graphs;
    if (state_->granted > 0) return --state_->granted, true;
    // The user has asked for each instance.
    const auto is_own = [&](const auto& graph) { return graph->instance == instance_; };
    if (!entry.graphs.empty() && std::ranges::none_of(entry.graphs, is_own)) return true;

    // Each graph that it has had and lost makes the next one less promising.
    const std::size_t lost = entry.captures / state_->options.instances;
    const std::size_t calls =
        std::max(entry.eager_calls, kind_->misses) >> std::min<std::size_t>(2 * lost, 10);
    funds_ = state_->budget.ask({std::max<std::size_t>(calls, 1), entry.replays});
    return is_funded_ = funds_.has_value();
  }

  /// Claims the right to capture `entry`. A graph that `replaces` another needs no funds.
  bool begin_capture(SegmentEntry& entry, bool replaces) {
    const std::scoped_lock lock{state_->mutex};
    if (entry.failure) {
      findings_->failure = entry.failure;
      findings_->why = Why::fallback;
      return false;
    }
    if (entry.is_being_captured || entry.is_erased || entry.is_idle) return false;
    if (!replaces && !is_funded(entry)) {
      findings_->why = Why::cost;
      findings_->trouble.on_unfunded(entry.captures > 0);
      return false;
    }
    return entry.is_being_captured = true;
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
                           const GraphArguments& arguments) {
    CaptureOptions options = state_->options.capture;
    try {
      return capture_outside_gate(graph, script, arguments, options);
    } catch (const Exception& thrown) {
      if (thrown.code() != Errc::replay_mismatch || script.level == Level::above_autograd) throw;
    }
    options.verify = false;
    options.overlap = Overlap::off;
    capture_outside_gate(graph, script, arguments, options);
  }

  void capture_outside_gate(SegmentGraph& graph, const Script& script,
                            const GraphArguments& arguments, const CaptureOptions& options) {
    if (script.device.is_cuda()) {
      instance_->pool.order->join(script.device);
      set_up_device(script.device);
    }
    for (bool may_compile = false;; may_compile = true) {
      std::optional<KernelsMissing> missing;
      {
        std::optional<Solitude> own;
        Solitude& outside = solitude_ != nullptr ? *solitude_ : own.emplace(*state_);
        if (others_write()) outside.be_alone();
        try {
          return capture_segment(graph, script, arguments,
                                 {options, [&] { outside.be_alone(); }, &state_->mutex},
                                 may_compile);
        } catch (KernelsMissing& thrown) {
          missing = std::move(thrown);
        }
      }
      missing->compile();
    }
  }

  /// Whether other calls could change what a capture reads.
  [[nodiscard]] bool others_write() const {
    const std::scoped_lock lock{state_->mutex};
    return state_->writes_state || !state_->options.capture.state.empty();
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
    if (op && is_operators && !refuses_waits()) {
      // It waits for the device without any sign, so it runs between two segments from now on.
      state_->table.never_skip(entry.script, *op);
      return state_->table.erase(entry);
    }
    if (obstacle.code == Errc::stale_tensor) return state_->table.erase(entry);
    if (is_lasting(obstacle.code) || ++entry.failures == 3) entry.failure = obstacle;
    findings_->failure = obstacle;
    findings_->why = Why::fallback;
  }

  [[nodiscard]] bool refuses_waits() const {
    return state_->options.capture.breaks == Breaks::refuse;
  }

  /// Puts a new graph into the table. Gives null if it is too large to stay there.
  std::shared_ptr<SegmentGraph> enter(SegmentEntry& entry, std::shared_ptr<SegmentGraph> graph,
                                      const SegmentGraph* outdated) {
    const std::scoped_lock lock{state_->mutex};
    ++state_->stats.captures;
    instance_->reservation.reset();
    state_->writes_state = state_->writes_state || graph->executable->stateful;
    if (graph->seeded != 0 && state_->results->seeded == 0) state_->results->seeded = ~ResultSet{0};
    if (entry.is_erased) return graph;
    std::erase_if(entry.graphs, [&](const auto& each) { return each.get() == outdated; });
    entry.captures += outdated == nullptr ? 1 : 0;
    entry.eager_calls = 0;
    graph->last_use = state_->table.tick();
    entry.graphs.push_back(graph);

    const bool is_only = state_->table.graphs() == 1;
    const std::size_t bytes = state_->table.bytes();
    const std::size_t evicted = state_->table.evict(state_->options);
    state_->stats.evictions += evicted;
    if (!is_only || evicted == 0) {
      // One that went with the rest of its pool is made again, in a new pool.
      if (entry.graphs.empty()) ++state_->granted, findings_->needs_another_run = true;
      return graph;
    }
    findings_->failure = entry.failure =
        Obstacle{Errc::limit_exceeded,
                 c10::str("one graph takes ", bytes, " bytes but GraphedOptions::max_bytes is ",
                          state_->options.max_bytes),
                 "raise that limit"};
    findings_->why = Why::fallback;
    return nullptr;
  }

  FollowingState* state_;
  Kind* kind_;
  Instance* instance_;
  Findings* findings_;
  Solitude* solitude_;
  bool is_funded_;
  std::optional<Funds> funds_;
};

}  // namespace reprise::detail
