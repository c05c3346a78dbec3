#pragma once

// What every capture of a `Graphed` goes through, whether it is of a script or of the body itself:
// the budget, the gate, and the entry into the table.

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "reprise/cache/cache_state.hpp"
#include "reprise/cache/trouble.hpp"

namespace reprise::detail {

/// What has kept graphs from serving a call.
struct Findings {
  /// Why the call is no replay, if it is none.
  Why why = Why::no_gpu;
  Trouble trouble;
  /// Why a graph could not be captured, if one could not.
  std::optional<Obstacle> failure;
  /// The next run of the body will be followed in another way.
  bool needs_another_run = false;

  void fail(Obstacle cause) {
    failure = std::move(cause);
    why = Why::fallback;
  }
};

/// The captures of one call.
class CaptureTurn {
 public:
  /// If the call `is_funded`, its captures need no budget. `solitude` is null unless the call as a
  /// whole is outside the gate.
  CaptureTurn(CacheState& state, Kind& kind, Instance& instance, Findings& findings, bool is_funded,
              Solitude* solitude)
      : state_(&state),
        kind_(&kind),
        instance_(&instance),
        findings_(&findings),
        solitude_(solitude),
        is_funded_(is_funded) {}

  [[nodiscard]] bool is_outside_gate() const { return solitude_ != nullptr; }

  /// Runs `work`, which is to capture `entry`, unless that is known to fail, is under way or would
  /// not pay. A graph that `replaces` another needs no funds.
  void with_claim(SegmentEntry& entry, bool replaces, c10::function_ref<void()> work) {
    if (!claim(entry, replaces)) return;
    const auto end = finally([&] {
      const std::scoped_lock lock{state_->mutex};
      entry.is_being_captured = false;
    });
    timer_ = {};
    work();
  }

  /// Runs `capture` outside the gate. If that lacks generated kernels, they are compiled while no
  /// lock is held, and it runs again.
  void run(c10::Device device, const CaptureOptions& options,
           c10::function_ref<void(const CaptureSite&)> capture) {
    if (device.is_cuda()) {
      instance_->pool.order->join(device);
      set_up_device(device);
    }
    for (bool may_compile = false;; may_compile = true) {
      std::optional<KernelsMissing> missing;
      {
        std::optional<Solitude> own;
        Solitude& outside = solitude_ != nullptr ? *solitude_ : own.emplace(*state_);
        if (state_->may_write()) outside.be_alone();
        try {
          return capture({options, [&] { outside.be_alone(); }, &state_->mutex, may_compile});
        } catch (KernelsMissing& thrown) {
          missing = std::move(thrown);
        }
      }
      missing->compile();
    }
  }

  /// Puts a new graph into the table. Gives null if it is too large to stay there.
  std::shared_ptr<SegmentGraph> enter(SegmentEntry& entry, std::shared_ptr<SegmentGraph> graph,
                                      const SegmentGraph* outdated) {
    if (funds_ == Funds::savings) state_->budget.spend(timer_.elapsed());
    state_->budget.on_capture(timer_.elapsed());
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
    findings_->fail(entry.failure.emplace(
        Obstacle{Errc::limit_exceeded,
                 c10::str("one graph takes ", bytes, " bytes but GraphedOptions::max_bytes is ",
                          state_->options.max_bytes),
                 "raise that limit"}));
    return nullptr;
  }

 private:
  bool claim(SegmentEntry& entry, bool replaces) {
    const std::scoped_lock lock{state_->mutex};
    if (entry.failure) return findings_->fail(*entry.failure), false;
    if (entry.is_being_captured || entry.is_erased || entry.is_idle) return false;
    if (!replaces && !is_funded(entry)) {
      findings_->why = Why::cost;
      if (entry.captures > 0) findings_->trouble.on_lost_graph();
      return false;
    }
    return entry.is_being_captured = true;
  }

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

  CacheState* state_;
  Kind* kind_;
  Instance* instance_;
  Findings* findings_;
  Solitude* solitude_;
  bool is_funded_;
  std::optional<Funds> funds_;
  Timer timer_;
};

}  // namespace reprise::detail
