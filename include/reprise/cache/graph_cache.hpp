#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "reprise/cache/graph_maker.hpp"
#include "reprise/cache/recheck.hpp"

namespace reprise::detail {

/// Finds the graph for each call, has it made, or runs the body eagerly.
class GraphCache final : public GraphMaker {
 public:
  using GraphMaker::GraphMaker;

  Bundled call(Flat&& in, bool is_call) override {
    if (bad_options_) throw Exception{*bad_options_};
    Bundled out;
    if (is_call) {
      Request request{in, out, true};
      run(request);
      request.views.widen_results(in, out);
    } else {
      prepare(in);
    }
    return out;
  }

  [[nodiscard]] GraphedStats stats() const override {
    const std::scoped_lock lock{mutex_};
    GraphedStats result = stats_;
    counts_.add_to(result);
    result.replays = budget_.replays();
    result.graphs = table_.graphs.size();
    result.bytes = table_.bytes();
    return result;
  }

  [[nodiscard]] std::optional<Report> report() const override {
    const std::scoped_lock lock{mutex_};
    if (table_.graphs.size() == 0) return std::nullopt;
    return std::prev(table_.graphs.end())->second->graph->report;
  }

  void clear() override {
    std::unique_lock lock{mutex_};
    // The call that this one interrupts may be using a graph.
    const bool later = EagerGate::Call{instances_.gate}.interrupts() && options_.enabled;
    if (!later) capture_ended_.wait(lock, [&] { return !capturing_; });
    clear_due_ = later;
    if (!later) forget();
  }

 private:
  /// Makes the graph of `example` for each instance, and checks the padding that smaller calls in
  /// its buckets would have, on parts of it.
  [[gnu::cold]] void prepare(const Flat& example) {
    Bundled none;
    Flat fitted = example;
    Request first{fitted, none, false};
    if (run(first) != Outcome::served) return;
    for (std::size_t index = 0; index < options_.instances; ++index) {
      if (static_cast<std::int64_t>(index) == first.key.back()) continue;
      Flat in = example;
      Request request{in, none, false};
      request.instance = index;
      run(request);
    }
    if (!first.plan) return;

    int checks = 64;
    int failures = 4;
    for (const Fit::Sizes& sizes : first.plan->smaller_than(first.fit)) {
      Views parts;
      Flat in = example;
      first.plan->shrink(in, sizes, parts);
      Request request{in, none, false};
      request.trial = true;
      failures -= run(request) == Outcome::served ? 0 : 1;
      checks -= request.checked ? 1 : 0;
      if (failures == 0 || checks == 0) break;
    }
  }

  Outcome run(Request& request) {
    Flat& in = request.in;
    EagerGate::Call call{instances_.gate};
    request.plan = plans_.find(options_.buckets, in, body_->input_paths);
    if (request.plan) request.plan->drop_masks(in);
    request.device = device_for(in);
    request.from_host = request.device.is_cpu();
    if (request.from_host) request.device = host_calls_.gpu().value_or(request.device);
    // Inside a capture the body may be this very object's, whose locks are held.
    const bool captured = inside_capture(request.device);
    const bool free = options_.enabled && !captured && !call.interrupts();
    require_valid(in, *body_, request.device,
                  free && request.device.is_cuda() && !request.from_host && !options_.fallback);
    const bool fits = !request.plan || request.plan->fit(in, request.fit, request.views);
    if (free && !request.is_call && request.device.is_cpu() && !allocation_counts().empty()) {
      host_calls_.learn(gpu_used_by(*body_, in, options_.capture));
      request.device = host_calls_.gpu().value_or(request.device);
    }

    const auto eagerly = [&] {
      // Narrowing may be the very thing that was refused.
      if (request.why == Why::fallback) in = request.views.widened(in);
      request.out = run_eagerly(*body_, in, request.device, std::move(request.regions));
      if (!captured) ++counts_.eager(request.why);
    };
    if (free && request.device.is_cuda()) {
      request.host_words = append_host_state(request.key, options_);
      return call_on_gpu(request, call, fits && is_graphable(in), eagerly);
    }
    request.why = !options_.enabled ? Why::disabled : free ? Why::no_gpu : Why::early;
    if (request.is_call) free&& request.from_host ? host_calls_.watch(eagerly) : eagerly();
    return Outcome::eager;
  }

  Outcome call_on_gpu(Request& request, EagerGate::Call& call, bool replayable,
                      c10::function_ref<void()> run_eagerly) {
    const bool recursive = call.move_outer_aside();
    if (replayable) {
      const std::uint64_t device = std::uint64_t{1} << (request.device.index() % 64);
      if ((set_up_ & device) == 0) {
        set_up_device(request.device);
        set_up_ |= device;
      }
      append_call(request.key, request.in, request.plan.get(), request.fit);
    }
    Turn turn{std::unique_lock{mutex_}};
    const std::size_t index =
        instances_.choose(turn, request.device, options_.instances, request.instance);
    request.key.append({0, request.device.index(), static_cast<std::int64_t>(index)});
    const bool tracks = replayable && at::GradMode::is_enabled();
    if (tracks) {
      request.seeded = differentiation_->seeded;
      request.variant = weights_.variant();
      request.take_variant();
    }
    resume(turn, [&] { return replayable && is_simple_replay(request); });
    if (has_routes_ && replayable && request.is_call) choose_route(request);
    LaunchOrder& order = *turn.instance->pool.order;
    if (recursive) order.join(request.device);

    Outcome outcome = replayable ? Outcome::again : request.eagerly(Why::size);
    if (tracks && (differentiation_->twice || differentiation_->observed))
      outcome = on_unusual_backward(request);
    for (bool fresh = false; outcome == Outcome::again; fresh = true)
      outcome = serve(request, turn, fresh);
    if (request.notice) {
      turn.launch.unlock();
      turn.table.unlock();
      notices_.tell(*request.notice, request.why, options_.on_fallback);
    }
    if (outcome == Outcome::served || !request.is_call) return outcome;

    if (!turn.table) resume(turn);
    if (instances_.stateful) instances_.wait_for_launches(turn.instance);
    order.join(request.device);
    call.begin_eager();
    turn.launch.unlock();
    turn.table.unlock();
    const auto publish = finally([&] { order.join(request.device); });
    const Timer timer;
    run_eagerly();
    budget_.on_eager_call(timer.elapsed());
    return outcome;
  }

  /// Whether the call needs nothing but one launch, which no capture disturbs.
  bool is_simple_replay(const Request& request) {
    const auto* found = has_routes_ || clear_due_ ? nullptr : table_.graphs.find(request.key);
    if (found == nullptr || !request.is_call) return false;
    const CachedGraph& entry = **found;
    return entry.graph->simple && entry.graph->serves(request.in) &&
           (!request.fit.changed() || entry.history->padding.rule_for(request.fit) != nullptr);
  }

  /// A call starts with the graph that served the last one.
  void choose_route(Request& request) {
    request.routes = table_.routes_of(request.key);
    request.take_route(request.routes->likely());
    if (table_.graphs.find(request.key) != nullptr) return;
    request.routes->start_over();
    request.take_route(0);
  }

  /// `fresh` tells that an earlier round of this call has made or dropped a graph.
  Outcome serve(Request& request, Turn& turn, bool fresh) {
    const auto* found = table_.graphs.find(request.key);
    const std::shared_ptr<CachedGraph> entry = found != nullptr ? *found : nullptr;
    const CutRule* rule = request.own_rule ? &*request.own_rule : nullptr;
    const bool padded = request.fit.padded();
    const bool needs_rule = rule == nullptr && (padded || request.fit.narrowed);
    if (entry && needs_rule) rule = entry->history->padding.rule_for(request.fit, entry->kind);
    if (!entry || (needs_rule && rule == nullptr)) return on_miss(request, turn, entry);
    if (!request.is_call) return Outcome::served;
    if (!fresh && entry->lineage && entry->lineage->outdated())
      return start_anew(request, turn, *entry, "the gradients of the results change their layout");

    Executable& graph = *entry->graph;
    if (entry->kind && !request.routes) request.routes = table_.routes_of(request.key);
    if (padded && entry->kind && rule->kind != entry->kind) {  // Its guards would fail.
      const auto next = request.next_graph({}, rule->kind, budget_);
      has_routes_ = has_routes_ || next;
      return next ? switch_graph(request, *next) : request.eagerly(Why::guard);
    }
    if (!graph.serves(request.in)) return request.eagerly(Why::arguments);
    graph.set_input_flags(request.in);
    const Cuts sizes = padded ? rule->cuts(request.fit) : Cuts{};
    const Cuts* cuts = padded ? &sizes : nullptr;
    // A recheck does not wait for another thread's capture, but leaves it to a later call.
    std::optional<CaptureLock> right;
    const bool due = !fresh && !capturing_ && options_.recheck != 0 &&
                     entry->unchecked + 1 >= options_.recheck &&
                     right.emplace(std::try_to_lock).owns();
    due ? instances_.wait_for_launches(turn.instance) : turn.table.unlock();
    std::optional<WeightEffects::Call> effects{std::in_place, entry->effects, graph};
    const Taping taping{differentiation_, due ? nullptr : entry->lineage, request.in, entry->graph,
                        cuts};
    std::optional<Detour> detour;
    try {
      due ? graph.admit(request.in)
          : void(detour = graph.call(request.in, request.out, cuts, taping.rest()));
    } catch (const Exception& thrown) {
      request.out = {};
      // Arguments that alias each other are no trouble for an eager call.
      if (thrown.code() == Errc::invalid_argument) return request.eagerly(Why::arguments);
      if (thrown.code() != Errc::stale_tensor && thrown.code() != Errc::host_tensor) throw;
      right.reset();
      effects.reset();
      const Outcome next = start_anew(request, turn, *entry, thrown.what());
      return fresh && entry->replays == 0 ? request.eagerly(Why::early) : next;
    }
    Outcome outcome = Outcome::served;
    if (due) outcome = run_recheck(request, *entry, cuts);
    if (detour) outcome = take_detour(request, graph, *detour, taping.is_early());
    if (outcome == Outcome::served && !due) {
      if (!detour) {
        effects->replayed();
        graph.pass_input_gradients(request.in);
      }
      taping.attach(request.in, request.out, /*resumed=*/detour.has_value());
      ++entry->unchecked;
    }
    effects.reset();
    if (detour && outcome == Outcome::again) resume(turn), has_routes_ = true;
    if (outcome != Outcome::served) return outcome;
    ++entry->replays;
    budget_.on_replay(graph.pace.value_or(std::chrono::nanoseconds{}));
    return Outcome::served;
  }

  /// Drops the graph of `entry`, which can no longer serve for this `cause`.
  Outcome start_anew(Request& request, Turn& turn, const CachedGraph& entry,
                     const std::string& cause) {
    resume(turn);
    drop_stale(entry, cause);
    if (request.detours == 0) request.take_route(0);
    return Outcome::again;
  }

  /// Has another graph serve the call, or the body. Where a first backward pass may be `near`, that
  /// starts anew, since it may use weights that the graph's lineage lacks.
  Outcome take_detour(Request& request, Executable& graph, const Detour& detour, bool near) {
    request.out = {};
    if (detour.route) ++counts_.failed_guards;
    const std::optional<std::uint64_t> next =
        detour.route && detour.wants_graph
            ? request.next_graph(graph.trail(), *detour.route, budget_)
            : std::nullopt;
    if (!next && detour.can_resume && !(near && detour.can_undo)) {
      request.out = graph.resume(detour, *body_, request.in);
      ++counts_.resumed;
      return Outcome::served;
    }
    request.regions = graph.undo(detour, /*miss=*/!next);
    return next ? switch_graph(request, *next) : request.eagerly(Why::guard);
  }

  static Outcome switch_graph(Request& request, std::uint64_t route) {
    request.take_route(route);
    request.own_rule.reset();
    return Outcome::again;
  }

  [[gnu::cold]] Outcome run_recheck(Request& request, CachedGraph& entry, const Cuts* cuts) {
    const Rechecked found =
        recheck(*entry.graph, entry.outline, entry.lineage.get(), *body_, request.in, request.out,
                cuts, options_.capture.rollback, entry.unchecked);
    if (found.change) {
      forget();  // The other graphs have frozen the same state.
      throw Exception{*found.change};
    }
    entry.unchecked = 0;
    if (found.replays) return Outcome::again;
    ++stats_.rechecks;
    differentiation_->watch(request.out);
    if (found.outdated) drop_stale(entry, "the body leaves new tensors behind at each recheck");
    return Outcome::served;
  }

  BucketPlans plans_;
  std::atomic<std::uint64_t> set_up_ = 0;  ///< A bit for each device.
  bool has_routes_ = false;  ///< Some call has gone from one graph to another. Under `mutex_`.
};

}  // namespace reprise::detail
