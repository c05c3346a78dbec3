#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "reprise/cache/any_graphed.hpp"
#include "reprise/cache/eager.hpp"
#include "reprise/cache/fallback.hpp"
#include "reprise/cache/host_calls.hpp"
#include "reprise/cache/instances.hpp"
#include "reprise/cache/recheck.hpp"
#include "reprise/cache/request.hpp"
#include "reprise/cache/settings.hpp"
#include "reprise/cache/stride_check.hpp"

namespace reprise::detail {

/// Finds the graph for each call, has it made, or runs the body eagerly.
class GraphCache final : public AnyGraphed {
 public:
  GraphCache(std::unique_ptr<Body> body, GraphedOptions options)
      : body_(std::move(body)),
        options_(std::move(options)),
        bad_options_(resolve(options_)),
        admission_(credit_for(options_)) {}

  Bundled call(Flat&& in, bool is_call) override {
    if (bad_options_) throw Exception{*bad_options_};
    Bundled out;
    Request request{in, out, is_call, device_for(in)};
    EagerGate::Call call{instances_.gate};
    request.from_host = request.device.is_cpu();
    if (request.from_host) request.device = host_calls_.gpu().value_or(request.device);
    // Inside a capture the body may be this very object's, whose locks are held.
    const bool captured = inside_capture(request.device);
    const bool free = options_.enabled && !captured && !call.interrupts();
    require_valid(in, *body_, request.device,
                  free && request.device.is_cuda() && !request.from_host && !options_.fallback);
    if (free && !is_call && request.device.is_cpu() && !allocation_counts().empty()) {
      host_calls_.learn(gpu_used_by(*body_, in, options_.capture));
      request.device = host_calls_.gpu().value_or(request.device);
    }
    const bool graphable = free && request.device.is_cuda();

    if (graphable) append_host_state(request.key, options_);
    request.plan = plans_.find(options_.buckets, in, body_->input_paths);
    const bool fits = !request.plan || request.plan->fit(in, request.fit);
    const auto run = [&] {
      out = run_eagerly(*body_, in, request.device, std::move(request.regions));
      if (!captured) ++eager_calls_;
    };
    if (graphable) {
      call_on_gpu(request, call, fits && is_graphable(in), run);
    } else if (is_call) {
      free&& request.from_host ? host_calls_.watch(run) : run();
    }
    return out;
  }

  [[nodiscard]] GraphedStats stats() const override {
    const std::scoped_lock lock{mutex_};
    GraphedStats result = stats_;
    result.replays = admission_.replays();
    result.eager_calls = eager_calls_;
    result.failed_guards = failed_guards_;
    result.resumed = resumed_;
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
    const std::scoped_lock lock{mutex_};
    // The call that this one interrupts may be using a graph.
    clear_due_ = EagerGate::Call{instances_.gate}.interrupts() && options_.enabled;
    if (!clear_due_) forget();
  }

 private:
  enum class Outcome : std::uint8_t { served, eager, again };

  void call_on_gpu(Request& request, EagerGate::Call& call, bool replayable,
                   c10::function_ref<void()> run_eagerly) {
    const bool recursive = call.move_outer_aside();
    if (replayable) {
      append_call(request.key, request.in, request.plan.get(), request.fit);
      const std::uint64_t device = std::uint64_t{1} << (request.device.index() % 64);
      if ((compiled_for_ & device) == 0) {
        compile_ahead(request.device);
        compiled_for_ |= device;
      }
    }
    Turn turn{std::unique_lock{mutex_}};
    const std::size_t index = instances_.choose(turn, request.device, options_.instances);
    request.key.append({0, request.device.index(), static_cast<std::int64_t>(index)});
    resume(turn);
    if (has_routes_ && replayable && request.is_call) choose_route(request);
    LaunchOrder& order = *turn.instance->pool.order;
    if (recursive) order.join(request.device);

    Outcome outcome = replayable ? Outcome::again : Outcome::eager;
    for (bool fresh = false; outcome == Outcome::again; fresh = true)
      outcome = serve(request, turn, fresh);
    if (request.notice) {
      turn.launch.unlock();
      turn.table.unlock();
      notices_.tell(*request.notice, options_.on_fallback);
    }
    if (outcome == Outcome::served || !request.is_call) return;

    if (!turn.table) resume(turn);
    if (instances_.stateful) instances_.wait_for_launches(turn);
    order.join(request.device);
    call.begin_eager();
    turn.launch.unlock();
    turn.table.unlock();
    const auto publish = finally([&] { order.join(request.device); });
    run_eagerly();
  }

  /// A call starts with the graph that served the last one.
  void choose_route(Request& request) {
    request.routes = table_.routes_of(request.key);
    request.take_route(request.routes->likely());
    if (table_.graphs.find(request.key) != nullptr) return;
    request.routes->start_over();
    request.take_route(0);
  }

  /// Takes both locks, in their order.
  void resume(Turn& turn) {
    turn.launch = {};
    if (!turn.table) turn.table.lock();
    if (std::exchange(clear_due_, false)) forget();
    instances_.take_turn(turn);
  }

  void forget() {
    table_.clear();
    admission_.forgive();
  }

  /// `fresh` tells that an earlier round of this call has made or dropped a graph.
  Outcome serve(Request& request, Turn& turn, bool fresh) {
    const auto* found = table_.graphs.find(request.key);
    const std::shared_ptr<CachedGraph> entry = found != nullptr ? *found : nullptr;
    const CutRule* rule = request.own_rule ? &*request.own_rule : nullptr;
    const bool padded = request.fit.padded();
    if (entry && padded && rule == nullptr)
      rule = entry->history->rule_for(request.fit, entry->kind);
    if (!entry || (padded && rule == nullptr)) return on_miss(request, turn, entry.get());
    if (!request.is_call) return Outcome::served;

    Executable& graph = *entry->graph;
    if (entry->kind && !request.routes) request.routes = table_.routes_of(request.key);
    if (padded && entry->kind && rule->kind != entry->kind) {  // Its guards would fail.
      const auto next = request.next_graph({}, rule->kind);
      return next ? switch_graph(request, *next) : Outcome::eager;
    }
    const auto judge_strides = [&]() -> std::optional<bool> {
      const EagerGate::Closed alone = instances_.quiesce(turn);
      if (!alone) return std::nullopt;
      return strides_are_harmless(graph, *body_, request.in, options_.capture);
    };
    if (unserved_layout(graph, request.in, judge_strides)) return Outcome::eager;

    const Cuts sizes = padded ? rule->cuts(request.fit) : Cuts{};
    const Cuts* cuts = padded ? &sizes : nullptr;
    // A recheck does not wait for another thread's capture, but leaves it to a later call.
    std::optional<CaptureLock> right;
    const bool due = !fresh && options_.recheck != 0 && entry->unchecked + 1 >= options_.recheck &&
                     right.emplace(std::try_to_lock).owns();
    due ? instances_.wait_for_launches(turn) : turn.table.unlock();
    std::optional<Detour> detour;
    try {
      due ? graph.admit(request.in) : void(detour = graph.call(request.in, request.out, cuts));
    } catch (const Exception& thrown) {
      request.out = {};
      // Arguments that alias each other are no trouble for an eager call.
      if (thrown.code() == Errc::invalid_argument) return Outcome::eager;
      if (thrown.code() != Errc::stale_tensor && thrown.code() != Errc::host_tensor) throw;
      right.reset();
      resume(turn);
      // The others would keep the old weights in memory until their own next call.
      table_.graphs.erase_if(
          [&](const auto& other) { return other == entry || other->graph->is_stale(); });
      if (request.detours == 0) request.take_route(0);
      return fresh && entry->replays == 0 ? Outcome::eager : Outcome::again;
    }
    if (detour) {
      if (const Outcome outcome = take_detour(request, turn, graph, *detour);
          outcome != Outcome::served)
        return outcome;
    }
    if (!due) ++entry->unchecked;
    if (due && !run_recheck(request, *entry, cuts)) return Outcome::eager;
    admission_.on_replay(++entry->replays);
    return Outcome::served;
  }

  /// Has another graph serve the call, or the body.
  Outcome take_detour(Request& request, Turn& turn, Executable& graph, const Detour& detour) {
    request.out = {};
    if (detour.route) ++failed_guards_;
    const std::optional<std::uint64_t> next = detour.route && detour.wants_graph
                                                  ? request.next_graph(graph.trail(), *detour.route)
                                                  : std::nullopt;
    if (!next && detour.can_resume) {
      request.out = graph.resume(detour, *body_, request.in);
      ++resumed_;
      return Outcome::served;
    }
    request.regions = graph.undo(detour, /*miss=*/!next);
    if (!next) return Outcome::eager;
    resume(turn);
    return switch_graph(request, *next);
  }

  Outcome switch_graph(Request& request, std::uint64_t route) {
    has_routes_ = true;
    request.take_route(route);
    request.own_rule.reset();
    return Outcome::again;
  }

  /// Tells whether that has served the call.
  [[gnu::cold]] bool run_recheck(const Request& request, CachedGraph& entry, const Cuts* cuts) {
    const Rechecked found = recheck(*entry.graph, entry.outline, *body_, request.in, request.out,
                                    cuts, options_.capture.rollback, entry.unchecked);
    if (found.change) {
      forget();  // The other graphs have frozen the same state.
      throw Exception{*found.change};
    }
    if (!found.replayed && !found.undone) ++stats_.rechecks;
    entry.unchecked = 0;
    if (found.outdated) table_.graphs.erase(request.key);
    return !found.undone;
  }

  [[gnu::cold]] Outcome on_miss(Request& request, Turn& turn, const CachedGraph* entry) {
    const std::shared_ptr<History> history =
        entry != nullptr ? entry->history : table_.history_of(request.key);
    const Miss miss{
        .graph = entry == nullptr,
        .rule = request.fit.padded() && !request.own_rule &&
                history->rule_for(request.fit, entry != nullptr ? entry->kind : std::nullopt) ==
                    nullptr};
    if (history->host_state.differentiated()) history->failure = differentiated_results();
    switch (respond(miss, request.is_call, *history, options_, admission_.patience(),
                    request.from_host)) {
      case Response::refuse:
        return give_up(history->failure ? *history->failure : *history->padding_failure, request);
      case Response::run_eagerly:
        ++history->eager_calls;
        return Outcome::eager;
      case Response::check_host_state:
        return check_host_state(request, turn, *history);
      case Response::capture:
        break;
    }
    EagerGate::Closed alone = instances_.quiesce(turn);
    if (!alone && request.is_call) return Outcome::eager;
    if (!alone)
      raise(Errc::invalid_state,
            "an eager call of this Graphed does not return; prepare again later");

    Made made = make_missing(miss, request, *body_, options_, turn.instance->pool,
                             entry != nullptr ? &entry->outline.allowances : nullptr);
    if (made.verdict) {
      history->learn(*made.verdict);
      request.own_rule = made.verdict->rule;
    }
    if (made.missing) {
      alone = {};
      turn.launch.unlock();
      turn.table.unlock();
      made.missing->compile();
      request.compiled = true;
      resume(turn);
      return Outcome::again;
    }
    if (made.graph) return add(std::move(made), request, turn.instance->pool, history);
    if (made.failure && is_lasting(made.failure->code)) {
      return give_up((made.padding_failed ? history->padding_failure : history->failure)
                         .emplace(*made.failure),
                     request);
    }
    if (!made.failure && made.verdict) return Outcome::again;
    if (!made.failure || may_fall_back(request)) admission_.on_capture();
    if (made.failure) return give_up(*made.failure, request);
    eager_calls_ += made.has_run ? 1 : 0;
    return made.has_run ? Outcome::served : Outcome::eager;
  }

  Outcome add(Made made, Request& request, const SharedPool& pool,
              const std::shared_ptr<History>& history) {
    const Executable& graph = *made.graph;
    instances_.stateful |= graph.stateful;
    const Report& report = graph.report;
    const auto entry = std::make_shared<CachedGraph>(
        CachedGraph{std::move(made.graph), history, std::move(made.outline),
                    graph.shares_pool ? &pool : nullptr,
                    report.pool_bytes + report.staging_bytes + report.saved_bytes});
    if (!graph.trail().empty()) entry->kind = kind_of_run(entry->outline.steps, graph.output);
    table_.graphs[request.key] = entry;
    history->eager_calls = 0;
    ++stats_.captures;
    // The check for host state has been charged for already.
    const bool paid = history->host_state.passed() && !std::exchange(history->captured, true);
    if (request.is_call && !paid) admission_.on_capture();

    const bool alone = table_.graphs.size() == 1;
    const std::size_t bytes = table_.bytes();
    const std::size_t evicted = table_.evict(options_);
    stats_.evictions += evicted;
    if (!alone || evicted == 0) return Outcome::again;
    history->failure =
        Obstacle{Errc::limit_exceeded,
                 c10::str("one graph takes ", bytes, " bytes but GraphedOptions::max_bytes is ",
                          options_.max_bytes),
                 "raise it, or set `fallback`"};
    return give_up(*history->failure, request);
  }

  /// Serves the call eagerly, and learns from it whether the body can be captured.
  [[gnu::cold]] Outcome check_host_state(Request& request, const Turn& turn, History& history) {
    std::optional<RecordedCall> call;
    instances_.wait_for_launches(turn);
    try {
      (void)signature_of("input", request.in, body_->input_paths, request.device);
      call.emplace(open_context(request.device), false,
                   Allowances{.waits = options_.capture.breaks == Breaks::allow, .windows = false});
    } catch (...) {
      return give_up(history.failure.emplace(current_obstacle()), request);
    }
    HostStateCheck& check = history.host_state;
    if (check.calls() == 0) admission_.on_capture();
    turn.instance->pool.order->join(request.device);
    call->run(*body_, request.in, eager_inputs(request.in, request.device));
    request.out = call->outputs;
    ++eager_calls_;
    if (request.from_host && gpu_of(call->record) != request.device) {
      host_calls_.learn(gpu_of(call->record));
      return Outcome::served;
    }

    const std::optional<Obstacle> obstacle = call->obstacle();
    check.watch(call->outputs.tensors);
    history.failure = check.add({at::DimVector{c10::IntArrayRef{request.fit.sizes}},
                                 call->outline(), obstacle, call->kept});
    if (const auto& reason = history.failure ? history.failure : obstacle) {
      stats_.fallbacks += check.calls() - std::exchange(history.counted, check.calls());
      if (notices_.is_new(*reason)) request.notice = reason;
    }
    return Outcome::served;
  }

  /// A route that has no graph has been served eagerly before.
  [[nodiscard]] bool may_fall_back(const Request& request) const {
    return options_.fallback || request.from_host || request.detours > 0;
  }

  /// Throws, unless the call may run eagerly instead.
  Outcome give_up(const Obstacle& obstacle, Request& request) {
    if (!may_fall_back(request)) throw Refusal{obstacle};
    if (request.is_call) ++stats_.fallbacks;
    if (notices_.is_new(obstacle)) request.notice = obstacle;
    return Outcome::eager;
  }

  std::unique_ptr<Body> body_;
  GraphedOptions options_;
  std::optional<Error> bad_options_;
  BucketPlans plans_;
  Admission admission_;
  std::atomic<std::size_t> eager_calls_ = 0;
  std::atomic<std::size_t> failed_guards_ = 0;
  std::atomic<std::size_t> resumed_ = 0;
  HostCalls host_calls_;
  std::atomic<std::uint64_t> compiled_for_ = 0;  ///< A bit for each device.
  /// Guards all below. Recursive, for a body that asks for `stats`.
  mutable std::recursive_mutex mutex_;
  bool clear_due_ = false;
  bool has_routes_ = false;  ///< Some call has gone from one graph to another.
  GraphedStats stats_;
  FallbackNotices notices_;
  Instances instances_;
  GraphTable table_;
};

}  // namespace reprise::detail
