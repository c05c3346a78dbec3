#pragma once

// What every capture of a `Graphed` goes through, whether it is of a script or of the body itself:
// the budget, the gate, and the entry into the table.

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "reprise/cache/cache_state.hpp"
#include "reprise/cache/patience.hpp"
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
  /// A step has been left to a later call, so this one says nothing about what its kind can gain.
  bool is_postponed = false;

  void postpone(const Patience& patience) {
    is_postponed = true;
    why = patience.is_none() ? Why::unprepared : Why::early;
  }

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
  CaptureTurn(CacheState& state, Kind& kind, Instance& instance, Findings& findings,
              Patience& patience, bool is_funded, Solitude* solitude)
      : state_(&state),
        kind_(&kind),
        instance_(&instance),
        findings_(&findings),
        patience_(&patience),
        solitude_(solitude),
        is_funded_(is_funded) {}

  [[nodiscard]] bool is_outside_gate() const { return solitude_ != nullptr; }

  /// Runs `work`, which is to capture `entry` on `device`, unless that is known to fail, is under
  /// way, would not pay or has to wait for a later call. A graph that has a `predecessor` to
  /// replace needs no funds.
  void with_claim(SegmentEntry& entry, const SegmentGraph* predecessor, c10::Device device,
                  c10::function_ref<void()> work) {
    is_upgrade_ = predecessor != nullptr && predecessor->executable->optimization &&
                  !predecessor->is_outdated();
    // The graphs that are due in one call have been chosen with its patience in mind.
    const bool has_time = patience_->allows_step() || (is_upgrade_ && !patience_->is_none());
    // Even a plain graph needs a kernel for its loops. Only a snapshot waits for that.
    const bool lacks_kernel = kind_->has_clauses && patience_->is_brief() &&
                              state_->options.recheck == 1 && !set_up_device(device);
    if (!has_time || lacks_kernel) return findings_->postpone(*patience_);
    if (!claim(entry, predecessor)) return;
    const auto end = finally([&] {
      const std::scoped_lock lock{state_->mutex};
      entry.is_being_captured = false;
    });
    timer_ = {};
    earlier_ = is_upgrade_ ? predecessor->executable->optimization : nullptr;
    work();
  }

  /// Whether the capture that is under way only replaces a plain graph.
  [[nodiscard]] bool is_upgrade() const { return is_upgrade_; }

  /// That capture has failed, so the plain graph stays.
  void abandon_upgrade(const Obstacle& cause) {
    const std::scoped_lock lock{state_->mutex};
    earlier_->abandon(cause.located().message());
  }

  /// The claim has led to no graph, and a later call is to go on with its funds.
  void postpone() {
    const std::scoped_lock lock{state_->mutex};
    if (std::exchange(has_paid_, false)) ++state_->granted;
    if (std::exchange(funds_, std::nullopt) == Funds::savings) state_->budget.spend_on_captures(1);
    findings_->postpone(*patience_);
  }

  /// Runs `capture` outside the gate. Under fast numerics, a graph that `has_company` in its call
  /// starts out plain, so that all of them can be replaced together.
  void run(c10::Device device, const CaptureOptions& options, bool has_company,
           c10::function_ref<void(const CaptureSite&)> capture) {
    if (device.is_cuda()) instance_->pool.order->join(device);
    Effort effort = patience_->effort();
    effort.earlier = earlier_;
    if (has_company && effort.is_in_call && !is_upgrade_ && options.numerics == Numerics::fast)
      effort.level = Effort::Level::plain;
    std::optional<Solitude> own;
    Solitude& outside = solitude_ != nullptr ? *solitude_ : own.emplace(*state_);
    if (state_->may_write()) outside.be_alone();
    capture({options, [&] { outside.be_alone(); }, &state_->mutex, std::move(effort)});
  }

  /// Puts a new graph into the table. Gives null if it is too large to stay there.
  std::shared_ptr<SegmentGraph> enter(SegmentEntry& entry, std::shared_ptr<SegmentGraph> graph,
                                      const SegmentGraph* outdated) {
    account_for(*graph);
    const std::scoped_lock lock{state_->mutex};
    state_->stats.captures += is_upgrade_ ? 0 : 1;
    if (is_upgrade_) graph->replays = outdated->replays;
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
                 "raise that limit, or call with smaller inputs"}));
    return nullptr;
  }

 private:
  void account_for(const SegmentGraph& graph) {
    constexpr std::chrono::microseconds eager_launch{5};
    Budget& budget = state_->budget;
    if (is_upgrade_)
      return budget.on_optimizing(patience_->is_brief() ? timer_.elapsed() : Seconds{});
    if (funds_ == Funds::savings) budget.spend(timer_.elapsed());
    if (funds_ != Funds::savings && patience_->is_brief()) budget.advance(timer_.elapsed());
    budget.on_capture(timer_.elapsed());
    budget.guess_eager_call(graph.executable->report.nodes * eager_launch);
  }

  bool claim(SegmentEntry& entry, const SegmentGraph* predecessor) {
    const std::scoped_lock lock{state_->mutex};
    if (entry.failure && !is_upgrade_) return findings_->fail(*entry.failure), false;
    if (entry.is_being_captured || entry.is_erased || entry.is_idle) return false;
    // Another thread may have replaced it just now.
    const auto is_it = [&](const auto& graph) { return graph.get() == predecessor; };
    if (is_upgrade_ && std::ranges::none_of(entry.graphs, is_it)) return false;
    if (predecessor == nullptr && !is_funded(entry)) {
      findings_->why = Why::cost;
      if (entry.captures > 0) findings_->trouble.on_lost_graph(kind_->staleness);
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
    const Claim reload{std::max<std::size_t>(stale.replays, 1), 0, stale.graphs};
    if (const auto funds = stale.graphs > 0 ? state_->budget.ask(reload) : std::nullopt) {
      state_->granted += stale.graphs;
      if (funds == Funds::savings) state_->budget.spend_on_captures(stale.graphs);
    }
    if (state_->granted > 0) return --state_->granted, has_paid_ = true;
    // The user has asked for each instance.
    const auto is_own = [&](const auto& graph) { return graph->instance == instance_; };
    if (!entry.graphs.empty() && std::ranges::none_of(entry.graphs, is_own)) return true;

    // Each graph that it has had and lost makes the next one less promising.
    const std::size_t lost = entry.captures / state_->options.instances;
    const std::size_t calls =
        std::max(entry.eager_calls, kind_->misses) >> std::min<std::size_t>(2 * lost, 10);
    funds_ = state_->budget.ask({std::max<std::size_t>(calls, 1), entry.replays});
    return is_funded_ = has_paid_ = funds_.has_value();
  }

  CacheState* state_;
  Kind* kind_;
  Instance* instance_;
  Findings* findings_;
  Patience* patience_;
  Solitude* solitude_;
  bool is_funded_;
  /// It has taken a grant or funds.
  bool has_paid_ = false;
  std::optional<Funds> funds_;
  Timer timer_;
  bool is_upgrade_ = false;
  std::shared_ptr<Optimization> earlier_;
};

}  // namespace reprise::detail
