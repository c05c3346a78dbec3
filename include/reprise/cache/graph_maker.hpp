#pragma once

#include <algorithm>
#include <array>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cache/any_graphed.hpp"
#include "reprise/cache/eager.hpp"
#include "reprise/cache/fallback.hpp"
#include "reprise/cache/host_calls.hpp"
#include "reprise/cache/instances.hpp"
#include "reprise/cache/novelty.hpp"
#include "reprise/cache/recorded_call.hpp"
#include "reprise/cache/request.hpp"
#include "reprise/cache/settings.hpp"

namespace reprise::detail {

/// The part of the `GraphCache` that answers a call which no graph can serve as yet.
class GraphMaker : public AnyGraphed {
 public:
  GraphMaker(std::unique_ptr<Body> body, GraphedOptions options)
      : body_(std::move(body)), options_(std::move(options)), bad_options_(resolve(options_)) {
    if (REPRISE_HAS_CUDA == 0) options_.enabled = false;
    differentiation_->body = body_;
    differentiation_->fallback = options_.fallback;
  }

 protected:
  /// Takes both locks, in their order. A capture that is under way has to end first, unless the
  /// call `may_pass` it.
  void resume(Turn& turn, c10::function_ref<bool()> may_pass = [] { return false; }) {
    turn.launch = {};
    if (!turn.table) turn.table.lock();
    capture_ended_.wait(turn.table, [&] { return !capturing_ || (in_company_ && may_pass()); });
    if (std::exchange(clear_due_, false)) forget();
    instances_.take_turn(turn);
  }

  void forget() {
    table_.clear();
    budget_.renew();
    first_family_.reset();
  }

  /// Drops the graphs that can no longer serve, for the `cause` that one of them gave. They make
  /// one claim, since a reload is one event however many there are.
  void drop_stale(const CachedGraph& first, const std::string& cause) {
    std::vector<std::shared_ptr<History>> histories;
    std::size_t replays = 0;
    // The others would keep the old weights in memory until their own next call.
    table_.graphs.erase_if([&](const std::shared_ptr<CachedGraph>& entry) {
      if (entry.get() != &first && !entry->graph->is_stale()) return false;
      entry->history->stale = cause;
      entry->history->precedent = entry->replays;
      replays += entry->replays;
      histories.push_back(entry->history);
      return true;
    });
    if (histories.empty()) return;  // Another call has been here first.
    const auto funds = budget_.ask({std::max<std::size_t>(replays, 1), 0, histories.size()});
    for (const std::shared_ptr<History>& history : histories) {
      if (funds) history->funds = funds, history->graphs_made = 0;
    }
  }

  [[gnu::cold]] Outcome on_miss(Request& request, Turn& turn,
                                const std::shared_ptr<CachedGraph>& entry) {
    if (request.seeded > seeded_) begin_training(request.seeded);
    const std::shared_ptr<History> history =
        entry ? entry->history : table_.history_of(request.key);
    if (history->needs_originals) return request.eagerly(Why::arguments);
    const Miss miss{.graph = !entry,
                    .rule = request.fit.changed() && !request.own_rule &&
                            history->padding.rule_for(
                                request.fit, entry ? entry->kind : std::nullopt) == nullptr};
    if (request.trial && (!entry || may_index_unseen(*entry, request.in))) return Outcome::eager;
    switch (respond(miss, request.is_call, *history, options_, request.from_host,
                    [&] { return is_funded(miss, request, *history); })) {
      case Response::refuse:
        return give_up(history->failure ? *history->failure : *history->padding.failure, request);
      case Response::wait:
        ++history->eager_calls;
        return request.eagerly(Why::early);
      case Response::save_time:
        ++history->eager_calls;
        return save_time(request, *history);
      case Response::check_host_state:
        return check_host_state(request, turn, *history);
      case Response::capture:
        break;
    }
    EagerGate::Closed alone = instances_.quiesce(turn);
    if (!alone && request.is_call) return request.eagerly(Why::early);
    if (!alone)
      raise(Errc::invalid_state,
            "an eager call of this Graphed does not return; prepare again later");

    const Timer timer;
    const bool charged =
        request.is_call && (miss.graph ? history->funds == Funds::savings
                                       : history->padding.checks++ >= PaddingHistory::free_checks);
    Made made = make(miss, request, turn, entry.get(), *history);
    if (made.missing) {
      alone = {};
      turn.launch.unlock();
      turn.table.unlock();
      made.missing->compile();
      request.compiled = true;
      resume(turn);
    }
    if (charged) budget_.spend(timer.elapsed());
    if (made.graph) budget_.on_capture(timer.elapsed());
    return accept(std::move(made), request, turn.instance->pool, history);
  }

  /// Decides a call in grad mode, once backward has asked for something that no graph gives.
  [[gnu::cold]] Outcome on_unusual_backward(Request& request) {
    return fall_back(backward_without_graph(*differentiation_), request);
  }

  std::shared_ptr<Body> body_;
  std::shared_ptr<Differentiation> differentiation_ = std::make_shared<Differentiation>();
  GraphedOptions options_;
  std::optional<Error> bad_options_;
  Budget budget_;
  Counts counts_;
  HostCalls host_calls_;
  /// Guards all below. Recursive, for a body that asks for `stats`.
  mutable std::recursive_mutex mutex_;
  bool clear_due_ = false;
  /// A capture is under way that has given up this lock.
  bool capturing_ = false;
  std::condition_variable_any capture_ended_;
  GraphedStats stats_;
  FallbackNotices notices_;
  Instances instances_;
  Weights weights_;
  GraphTable table_;

 private:
  static constexpr std::size_t calls_before_warning = 8;

  /// Only libtorch's own operators are kept from indexing outside an example that has been cut.
  static bool may_index_unseen(const CachedGraph& entry, const Flat& in) {
    const auto foreign = [](const Step& step) {
      return !step.name.starts_with("aten::") && !step.writes.empty() && !step.fused;
    };
    const auto integers = [](const Leaf& leaf) {
      return leaf.kind != LeafKind::value && c10::isIntegralType(leaf.tensor->scalar_type(), false);
    };
    return std::ranges::any_of(in.leaves, integers) &&
           (entry.graph->report.unattributed_nodes > 0 ||
            std::ranges::any_of(entry.outline.steps, foreign));
  }

  bool is_funded(Miss miss, Request& request, History& history) {
    if (!miss.graph)
      return history.padding.checks < PaddingHistory::free_checks || budget_.is_in_credit();
    if (request.funds) history.funds = std::exchange(request.funds, std::nullopt);
    if (history.funds) return true;
    const c10::IntArrayRef family = request.family();
    if (!family.equals(families_[0])) families_ = {CacheKey{family}, std::move(families_[0])};

    // The user has asked for each bucket and each instance.
    const bool listed = first_family_ && family.equals(*first_family_) && request.route() == 0;
    if (!history.tried && history.graphs_made < options_.instances &&
        (history.graphs_made > 0 || listed)) {
      history.funds = Funds::allowance;
      return true;
    }
    Claim claim{history.eager_calls + 1 - options_.eager_calls, history.precedent};
    // Each graph that it has had and lost makes the next one less promising.
    claim.calls >>= std::min<std::size_t>(2 * (history.graphs_made / options_.instances), 10);
    if (claim.calls == 1 && history.graphs_made == 0 && is_scattered(family, families_[1]))
      return false;
    if (const auto newest = newest_.lock(); newest && history.graphs_made == 0)
      claim.precedent = newest->replays;
    history.funds = budget_.ask(claim);
    if (history.funds && !first_family_) first_family_.emplace(family);
    return history.funds.has_value();
  }

  Outcome save_time(Request& request, const History& history) {
    if (request.route() != 0) request.routes->drop(request.route());
    if (++saved_calls_ != calls_before_warning) return request.eagerly(Why::cost);
    request.notice =
        !history.stale.empty() ? too_costly("graphs keep going stale: " + history.stale, "")
        : history.padding.checks >= PaddingHistory::free_checks
            ? too_costly("each new size needs its padding checked",
                         "pad the inputs to fewer sizes first")
        : history.graphs_made > 0
            ? too_costly("graphs are evicted before they come again",
                         "raise GraphedOptions::max_graphs or max_bytes")
            : what_varies(request.family(), families_[1].empty() ? request.family() : families_[1],
                          request.host_words, request.in, body_->input_paths(request.in.extents));
    return request.eagerly(Why::cost);
  }

  /// Backward has run through further results, so the graphs made in grad mode have had their day.
  void begin_training(ResultSet seeded) {
    seeded_ = seeded;
    table_.graphs.erase_if([](const auto& entry) { return entry->lineage != nullptr; });
    budget_.renew();
    first_family_.reset();
  }

  /// Where the body has written no state so far, calls that have a graph go on until it does.
  Made make(Miss miss, const Request& request, Turn& turn, const CachedGraph* entry,
            const History& history) {
    SharedPool pool = turn.instance->pool;
    CaptureJob job{miss,
                   *body_,
                   options_,
                   differentiation_,
                   entry != nullptr ? &entry->outline.allowances : nullptr,
                   weights_.all(),
                   !history.tried && history.graphs_made == 0,
                   !history.padding.values_tried};
    if (!instances_.stateful && options_.capture.state.empty() && table_.graphs.size() > 0) {
      capturing_ = in_company_ = true;
      turn.launch.unlock();
      turn.table.unlock();
      job.be_alone = [this] {
        const std::scoped_lock lock{mutex_};
        in_company_ = false;
        instances_.wait_for_replays(nullptr);
      };
    }
    Made made = make_missing(job, request, pool);
    if (job.be_alone) {
      turn.table.lock();
      turn.launch.lock();
      capturing_ = in_company_ = false;
      capture_ended_.notify_all();
    }
    turn.instance->pool.pool = pool.pool;
    turn.instance->pool.bytes = pool.bytes;
    return made;
  }

  Outcome accept(Made made, Request& request, const SharedPool& pool,
                 const std::shared_ptr<History>& history) {
    // Nothing that an example of reprise's own making shows against the body counts.
    if (request.trial) {
      request.checked = true;
      if (!made.verdict || made.verdict->doubtful) return Outcome::eager;
    }
    if (made.needs_originals) {
      history->needs_originals = true;
      return request.eagerly(Why::arguments);
    }
    if (made.verdict) {
      history->padding.learn(*made.verdict);
      request.own_rule = made.verdict->rule;
    }
    weights_.add(made.weights, made.uses);
    // A recurrent network drops out only in training.
    if (made.graph && made.lineage && made.lineage->unrepeatable && request.seeded == 0) {
      request.seeded = differentiation_->seeded = ~ResultSet{0};
      request.take_variant();
      request.own_rule.reset();
      return Outcome::again;
    }
    if (made.graph) return add(std::move(made), request, pool, history);
    if (made.failure && is_lasting(made.failure->code)) {
      return give_up((made.padding_failed ? history->padding.failure : history->failure)
                         .emplace(*made.failure),
                     request);
    }
    if (made.missing || (!made.failure && made.verdict)) return Outcome::again;
    if (!made.failure || may_fall_back(request)) history->funds.reset(), history->tried = true;
    if (made.failure) return give_up(*made.failure, request);
    if (!made.has_run) return request.eagerly(Why::early);
    ++counts_.eager(Why::early);
    return Outcome::served;
  }

  Outcome add(Made made, Request& request, const SharedPool& pool,
              const std::shared_ptr<History>& history) {
    const Executable& graph = *made.graph;
    instances_.stateful |= graph.stateful;
    const Report& report = graph.report;
    const auto entry = std::shared_ptr<CachedGraph>{
        new CachedGraph{std::move(made.graph), history, std::move(made.outline),
                        graph.shares_pool ? &pool : nullptr,
                        report.pool_bytes + report.staging_bytes + report.saved_bytes}};
    entry->kind = made.kind;
    entry->lineage = std::move(made.lineage);
    if (!made.runs_backward) made.weights.clear();
    entry->effects = {made.weights, std::move(made.uses)};
    table_.graphs[request.key] = entry;
    newest_ = entry;
    ++stats_.captures;

    const bool alone = table_.graphs.size() == 1;
    const std::size_t bytes = table_.bytes();
    const std::size_t evicted = table_.evict(options_);
    stats_.evictions += evicted;
    // One that went with the rest of its pool is made again, in a new one, from the same funds.
    if (table_.graphs.size() > 0) history->on_graph();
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
    const Timer timer;
    const auto charge = finally([&] {
      if (history.funds == Funds::savings) budget_.spend(timer.elapsed());
    });
    std::optional<RecordedCall> call;
    instances_.wait_for_launches(turn.instance);
    try {
      (void)signature_of("input", request.in, body_->input_paths, request.device);
      call.emplace(open_context(request.device), false,
                   Allowances{.waits = options_.capture.breaks == Breaks::allow, .windows = false});
    } catch (...) {
      return give_up(history.failure.emplace(current_obstacle()), request);
    }
    HostStateCheck& check = history.host_state;
    turn.instance->pool.order->join(request.device);
    call->run(*body_, request.in, eager_inputs(request.in, request.device));
    request.out = call->outputs;
    ++counts_.eager(Why::early);
    if (request.from_host && gpu_of(call->record) != request.device) {
      host_calls_.learn(gpu_of(call->record));
      return Outcome::served;
    }

    const std::optional<Obstacle> obstacle = call->obstacle();
    differentiation_->watch(call->outputs);
    history.failure = check.add({at::DimVector{c10::IntArrayRef{request.fit.sizes}},
                                 call->outline(), obstacle, call->kept});
    if (const auto& reason = history.failure ? history.failure : obstacle) {
      const std::size_t calls = check.calls() - std::exchange(history.counted, check.calls());
      stats_.fallbacks += calls;
      counts_.eager(Why::early) -= calls;
      counts_.eager(Why::fallback) += calls;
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
    if (request.trial) return Outcome::eager;
    if (!may_fall_back(request)) throw Refusal{obstacle};
    return fall_back(obstacle, request);
  }

  Outcome fall_back(const Obstacle& obstacle, Request& request) {
    if (request.is_call) ++stats_.fallbacks;
    if (notices_.is_new(obstacle)) request.notice = obstacle;
    return request.eagerly(Why::fallback);
  }

  bool in_company_ = false;  ///< Replays may run beside that capture.
  /// Keys without buckets: the first to be captured, and the latest two to have missed.
  std::optional<CacheKey> first_family_;
  std::array<CacheKey, 2> families_;
  std::weak_ptr<const CachedGraph> newest_;
  std::size_t saved_calls_ = 0;
  ResultSet seeded_ = 0;
};

}  // namespace reprise::detail
