#pragma once

// One call of a `Graphed` whose `recheck` is not 1. It launches a snapshot, and captures that first
// if it is missing. A body that turns out to need the host is left to be followed.

#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "reprise/cache/capture_turn.hpp"
#include "reprise/cache/padding_guard.hpp"
#include "reprise/cache/recheck.hpp"
#include "reprise/cache/snapshot_graph.hpp"

namespace reprise::detail {

class SnapshotCall final : public Findings {
 public:
  /// The call is inside the gate. If it `is_listed`, its captures need no budget. Only `prepare`
  /// names an `instance`.
  SnapshotCall(CacheState& state, PaddingGuard& padding, Body& body, AdmittedCall& call, Kind& kind,
               bool is_listed, std::optional<std::size_t> instance = {})
      : state_(&state),
        padding_(&padding),
        body_(&body),
        call_(&call),
        kind_(&kind),
        named_instance_(instance),
        instance_(&state.instance_for(call.device, instance)),
        turn_(state, kind, *instance_, *this, call.patience, is_listed || instance.has_value(),
              nullptr) {
    why = Why::early;
  }
  SnapshotCall(SnapshotCall&&) = delete;

  /// Gives nothing if the call has to be eager or followed.
  std::optional<Bundled> serve() {
    const Differentiation& results = *state_->results;
    if (at::GradMode::is_enabled() && (results.twice || results.observed))
      return fail(backward_without_graph(results)), std::nullopt;
    // A graph that has gone stale is captured again at once.
    for (int tries = 0; tries < 2; ++tries) {
      const std::shared_ptr<SnapshotGraph> graph = find_or_capture();
      if (!graph) return std::move(first_run_);
      if (!graph->executable->serves(call_->in)) return why = Why::arguments, std::nullopt;
      try {
        return launch(graph);
      } catch (const Exception& thrown) {
        // Arguments that alias each other are no trouble for an eager call.
        if (thrown.code() == Errc::invalid_argument) return why = Why::arguments, std::nullopt;
        if (thrown.code() != Errc::stale_tensor && thrown.code() != Errc::host_tensor) throw;
        trouble.on_stale(thrown.what());
        drop(*graph);
      }
    }
    return std::nullopt;
  }

  /// Tells whether the call has its graph now, and has had its padding checked.
  bool prepare() {
    const std::shared_ptr<SnapshotGraph> graph = find_or_capture();
    if (graph) note_use(graph, /*replays=*/0);
    return graph != nullptr;
  }

  /// Set if a graph has served the call, with the time that it has taken.
  std::optional<std::chrono::nanoseconds> served_time;

 private:
  std::shared_ptr<SnapshotGraph> find_or_capture() {
    std::unique_lock lock{state_->mutex};
    entry_ = state_->table.snapshot_of(*kind_);
    const auto own = std::ranges::find(entry_->graphs, instance_, &SegmentGraph::instance);
    std::shared_ptr<SegmentGraph> graph = own != entry_->graphs.end() ? *own : nullptr;
    lock.unlock();
    if (!graph || graph->is_outdated() || graph->is_due()) {
      const std::shared_ptr<SegmentGraph> old = graph;
      if (graph && graph->is_outdated()) graph.reset();
      // After runs in vain the call is eager, since they have replaced what the old graph has left.
      turn_.with_claim(*entry_, old.get(), call_->device, [&] { graph = capture(old.get()); });
      if (failure && !state_->options.fallback) throw Refusal{*failure};
    }
    if (!graph || !check_padding()) return nullptr;
    return std::static_pointer_cast<SnapshotGraph>(graph);
  }

  /// Finds the rule for cutting the results, if the call is padded or narrowed.
  bool check_padding() {
    if (!call_->fit.changed() || rule_) return true;
    if ((rule_ = padding_->rule_for(*call_, *kind_, std::nullopt))) return true;
    if (!call_->patience.allows_step()) return postpone(call_->patience), false;
    if (auto verdict = padding_->check(*call_, *kind_, /*is_call=*/!named_instance_))
      rule_ = padding_->learn(*kind_, *std::move(verdict), /*path=*/0);
    if (!rule_) why = call_->why.value_or(why);
    return rule_.has_value();
  }

  [[gnu::cold]] std::shared_ptr<SegmentGraph> capture(const SegmentGraph* outdated) {
    const auto graph = std::make_shared<SnapshotGraph>();
    graph->instance = instance_;
    graph->differentiation = state_->results;
    // The check of padding could not undo state that a first run makes, so that run comes before.
    if (call_->plan && !kind_->is_settled && !run_body(*graph, /*captures=*/false)) return nullptr;
    const bool is_checked = check_padding();
    if (is_checked && call_->plan) padding_->reserve_largest(*call_, named_instance_);
    if (is_postponed || (!turn_.is_upgrade() && call_->plan && !call_->patience.allows_step()))
      return turn_.postpone(), nullptr;
    if (!is_checked) return nullptr;
    if (!run_body(*graph, /*captures=*/true)) return nullptr;
    if (turn_.is_upgrade()) {
      // A snapshot stands for the body as it was, and only a recheck may report a change of that.
      const auto changes =
          differences(static_cast<const SnapshotGraph*>(outdated)->outline, graph->outline);
      if (!changes.empty()) return turn_.abandon_upgrade(Obstacle::of(changes.front())), nullptr;
    }
    // No later run could repeat the dropout of a recurrent network, which means training.
    if (graph->lineage && graph->lineage->unrepeatable && graph->seeded == 0) {
      state_->results->seeded = ~ResultSet{0};
      rule_.reset();
      return capture(outdated);
    }
    return turn_.enter(*entry_, graph, outdated);
  }

  /// Warms the body up, and gives `graph` its executable if it `captures`. Tells whether it could.
  bool run_body(SnapshotGraph& graph, bool captures) {
    const GraphedOptions& options = state_->options;
    const auto run = [&](const CaptureSite& site) {
      SnapshotCapture runs{graph, *body_, *call_, site, state_->known_weights()};
      runs.warm_up->skips_first_sum =
          !named_instance_ && !kind_->is_settled && options.capture.rollback;
      try {
        captures ? runs.capture(options.pad_random) : runs.settle();
      } catch (const Exception&) {
        const bool stands = runs.warm_up->first_run_stands();
        // A copy of an input lacks the memory around it, which a followed body can see.
        if (!stands && runs.warm_up->may_look_beyond(call_->in))
          throw NeedsHost{current_obstacle()};
        if (!stands || named_instance_) throw;
        first_run_ = runs.commit_first_run();
      }
      const std::scoped_lock lock{state_->mutex};
      state_->weights.add(runs.weights(), runs.uses());
      kind_->is_settled = true;
      if (first_run_) ++state_->granted;
    };
    try {
      turn_.run(call_->device, options.capture, /*has_company=*/false, run);
      return !first_run_;
    } catch (const NeedsHost&) {
      const std::scoped_lock lock{state_->mutex};
      kind_->follow_breaks();
    } catch (...) {
      if (turn_.is_upgrade()) return turn_.abandon_upgrade(current_obstacle()), false;
      const std::scoped_lock lock{state_->mutex};
      fail(current_obstacle());
      // A call that gives an error has not used up its grant.
      if (!options.fallback && !is_lasting(failure->code)) return ++state_->granted, false;
      entry_->note_failure(*failure);
    }
    return false;
  }

  Bundled launch(const std::shared_ptr<SnapshotGraph>& graph) {
    const Cuts sizes = call_->fit.padded() ? rule_->cuts(call_->fit) : Cuts{};
    const Cuts* const cuts = call_->fit.padded() ? &sizes : nullptr;
    const std::size_t interval = state_->options.recheck;
    std::optional<Bundled> out;
    if (interval != 0 && graph->unchecked + 1 >= interval) out = run_recheck(*graph, cuts);
    if (!out) {
      const std::scoped_lock lock{instance_->mutex};
      out = graph->replay(call_->in, cuts);
    }
    served_time = graph->executable->pace.value_or(std::chrono::nanoseconds{});
    note_use(graph, /*replays=*/1);
    graph->add_to(call_->unfinished);
    return *std::move(out);
  }

  /// Serves the call by running the body. Gives nothing if the graph has to serve it after all.
  [[gnu::cold]] std::optional<Bundled> run_recheck(SnapshotGraph& graph, const Cuts* cuts) {
    // It does not wait for another thread's capture, but leaves the recheck to a later call.
    if (!CaptureLock{std::try_to_lock}.owns()) return std::nullopt;
    Solitude outside{*state_};
    if (state_->may_write()) outside.be_alone();
    Rechecked found = [&] {
      const CaptureLock right;
      const std::scoped_lock lock{instance_->mutex};
      return recheck(graph, *body_, call_->in, cuts, state_->options.capture.rollback);
    }();
    graph.unchecked = 0;
    if (found.outdated) drop(graph);
    if (found.out) state_->results->watch(*found.out);
    const std::scoped_lock lock{state_->mutex};
    state_->stats.rechecks += found.out ? 1 : 0;
    if (!found.change) return std::move(found.out);
    state_->forget();  // The other graphs have frozen the same state.
    throw Exception{*found.change};
  }

  void note_use(const std::shared_ptr<SnapshotGraph>& graph, std::size_t replays) {
    const std::scoped_lock lock{state_->mutex};
    graph->replays += replays;
    entry_->replays += replays;
    graph->last_use = entry_->last_use = state_->table.tick();
    state_->latest = {.graphs = {graph}};
  }

  void drop(const SegmentGraph& stale) {
    const std::scoped_lock lock{state_->mutex};
    state_->table.drop_stale(/*asks_graphs=*/true, &stale);
  }

  CacheState* state_;
  PaddingGuard* padding_;
  Body* body_;
  AdmittedCall* call_;
  Kind* kind_;
  std::optional<std::size_t> named_instance_;
  Instance* instance_;
  CaptureTurn turn_;
  std::shared_ptr<SegmentEntry> entry_;
  std::optional<CutRule> rule_;
  /// The results of the body's first run, if that counts as the call.
  std::optional<Bundled> first_run_;
};

}  // namespace reprise::detail
