#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/graph/builder.hpp"
#include "reprise/graph/cache_key.hpp"
#include "reprise/graph/eager_gate.hpp"
#include "reprise/graph/fallback.hpp"
#include "reprise/graph/graphed_options.hpp"
#include "reprise/graph/padding.hpp"
#include "reprise/graph/probation.hpp"
#include "reprise/graph/recheck.hpp"
#include "reprise/graph/settings.hpp"
#include "reprise/graph/strides.hpp"

namespace reprise::detail {

/// A `Graphed` without its types.
class GraphCache {
 public:
  GraphCache(std::unique_ptr<Body> body, GraphedOptions options)
      : body_(std::move(body)),
        options_(std::move(options)),
        bad_options_(resolve(options_)),
        admission_(credit()) {}

  /// With `run` false it only makes the graph, whatever the admission policy says.
  void call(Flat& in, Bundled& out, bool run) {
    if (bad_options_) throw Exception{*bad_options_};
    const c10::Device device = device_for(in);
    EagerGate::Call call{gate_};
    const bool captured = inside_capture(device);
    const bool nested = captured || call.interrupts();
    const bool graphable = options_.enabled && device.is_cuda() && !nested;
    require_valid(in, device, graphable);

    CacheKey key;
    if (graphable) append_host_state(key, options_);
    const bool recursive = graphable && call.move_outer_aside();
    // Inside a capture the body may be this very object's, whose lock is held.
    std::unique_lock lock{nested ? plan_mutex_ : mutex_};
    const BucketPlan* plan = (nested ? nested_plans_ : plans_).find(options_.buckets, in, *body_);
    const std::optional<Fit> fit =
        plan != nullptr ? plan->fit(in) : std::optional<Fit>{std::in_place};
    LaunchOrder* order = nullptr;
    if (graphable) {
      if (std::exchange(clear_due_, false)) forget();
      if (stateful_) wait_for_eager_calls();
      const std::size_t instance = instances_.of_current_stream(device, options_.instances);
      SharedPool& pool = pools_[{instance, device.index()}];
      order = pool.order.get();
      if (recursive) order->join(device);
      if (fit && is_graphable(in)) {
        append_call(key, in, plan, *fit);
        key.append({device.index(), static_cast<std::int64_t>(instance)});
        Request request{in, out, device, plan, *fit, pool, key, run};
        if (serve(request)) return;
      }
    }
    if (!run) return;

    if (order != nullptr) {
      order->join(device);
      call.begin_eager();
    }
    lock.unlock();
    const auto publish = c10::make_scope_exit([&] {
      if (order != nullptr) quietly([&] { order->join(device); });
    });
    out = run_eagerly(*body_, in, device);
    if (!captured) ++eager_calls_;
  }

  [[nodiscard]] GraphedStats stats() const {
    const std::scoped_lock lock{mutex_};
    GraphedStats result = stats_;
    result.eager_calls = eager_calls_;
    result.graphs = graphs_.size();
    result.bytes = bytes();
    return result;
  }

  [[nodiscard]] std::optional<Report> report() const {
    const std::scoped_lock lock{mutex_};
    if (graphs_.size() == 0) return std::nullopt;
    return std::prev(graphs_.end())->second.graph->report;
  }

  void clear() {
    const std::scoped_lock lock{mutex_};
    if (EagerGate::Call{gate_}.interrupts() && options_.enabled) {
      clear_due_ = true;  // The call that this one interrupts may be using a graph.
    } else {
      forget();
    }
  }

 private:
  struct Request {
    const Flat& in;
    Bundled& out;
    c10::Device device;
    const BucketPlan* plan;
    const Fit& fit;
    SharedPool& pool;
    const CacheKey& key;
    bool run;
    /// How to cut the outputs, where the check of the padding holds for this call only.
    std::optional<CutRule> own_rule{};
    /// The body has run as the call, and `out` has its results.
    bool has_run = false;
  };

  /// What is known of a signature, whether or not it has a graph.
  struct History {
    std::size_t eager_calls = 0;
    std::optional<Error> failure{};
    std::optional<Error> padding_failure{};
    std::vector<CutRule> rules{};
    std::size_t doubtful_checks = 0;
    Probation probation{};
    /// The calls of the probation that have been counted as fallbacks.
    std::size_t counted = 0;
    bool captured = false;

    [[nodiscard]] CutRule* rule_for(Request& request) {
      if (request.own_rule) return &*request.own_rule;
      const auto found = std::find_if(rules.begin(), rules.end(), [&](const CutRule& rule) {
        return rule.covers(request.fit);
      });
      return found == rules.end() ? nullptr : &*found;
    }
  };

  struct Entry {
    std::shared_ptr<Executable> graph;
    std::shared_ptr<History> history;
    /// Null if the graph has a pool of its own.
    const SharedPool* pool = nullptr;
    std::size_t replays = 0;
    /// Those since the body last ran.
    std::size_t unchecked = 0;
  };

  static constexpr std::size_t max_histories = 4096;
  static constexpr std::size_t max_doubtful_checks = 4;

  void forget() {
    graphs_.clear();
    histories_.clear();
    admission_ = Admission{credit()};
  }

  /// Calls that write the same state must not be enqueued at the same time.
  void wait_for_eager_calls() {
    if (gate_.close(std::chrono::seconds{10})) return;
    raise(Errc::invalid_state,
          "an eager call of this Graphed has kept this one waiting for ten seconds; a body that "
          "writes state must not wait for another thread's call of its own Graphed");
  }

  /// Waits for all calls, which a warm-up would roll back. False if an eager one does not return.
  [[nodiscard]] EagerGate::Closed quiesce() {
    EagerGate::Closed closed = gate_.close(std::chrono::seconds{1});
    if (!closed) return closed;
    for (auto& [instance, pool] : pools_) pool.order->drain();
    return closed;
  }

  [[nodiscard]] std::size_t credit() const {
    std::size_t combinations = std::max<std::size_t>(options_.instances, 1);
    for (const Buckets& buckets : options_.buckets) combinations *= buckets.sizes.size();
    return 32 + combinations;
  }

  void require_valid(const Flat& in, c10::Device device, bool graphable) const {
    for (std::size_t i = 0; i < in.leaves.size(); ++i) {
      const at::Tensor* tensor = in.leaves[i].tensor;
      if (tensor != nullptr && !tensor->defined()) {
        raise(Errc::input_mismatch, field_name("input", body_->input_paths(in.extents).leaves[i]),
              " is undefined; pass a tensor, or make the field a std::optional");
      }
      if (graphable && !options_.fallback && tensor != nullptr &&
          (tensor->device() != device || !is_plain(*tensor))) {
        (void)signature_of("input", in, body_->input_paths, device);  // Throws, with the reason.
      }
    }
  }

  /// False if the call is to run eagerly.
  bool serve(Request& request) {
    const bool padded = request.fit.padded();
    for (bool fresh = false;; fresh = true) {
      Entry* entry = graphs_.find(request.key);
      CutRule* rule = entry != nullptr && padded ? entry->history->rule_for(request) : nullptr;
      if (entry == nullptr || (padded && rule == nullptr)) {
        if (!prepare(request, entry)) return request.has_run;
        continue;
      }
      if (!request.run) return true;
      if (!serves_strides(*entry->graph, request.in)) return false;
      const Cuts* cuts = padded ? &rule->cuts(request.fit) : nullptr;
      // A recheck does not wait for another thread's capture, but leaves it to a later call.
      std::optional<CaptureLock> right;
      const bool due = !fresh && options_.recheck != 0 &&
                       entry->unchecked + 1 >= options_.recheck &&
                       right.emplace(std::try_to_lock).owns();
      try {
        due ? entry->graph->admit(request.in)
            : entry->graph->call(request.in, request.out.tensors, cuts);
      } catch (const Exception& thrown) {
        request.out.tensors.clear();
        // Arguments that alias each other are no trouble for an eager call.
        if (thrown.code() == Errc::invalid_argument) return false;
        if (thrown.code() != Errc::stale_tensor && thrown.code() != Errc::host_tensor) throw;
        const bool newborn = fresh && entry->replays == 0;
        graphs_.erase(request.key);
        // The others would keep the old weights in memory until their own next call.
        graphs_.erase_if([](const Entry& other) { return other.graph->is_stale(); });
        if (newborn) return false;
        continue;
      }
      admission_.on_replay(++entry->replays);
      if (due) {
        run_recheck(request, *entry, cuts);
      } else {
        request.out.extents = entry->graph->output.extents;
        ++entry->unchecked;
      }
      ++stats_.replays;
      return true;
    }
  }

  bool serves_strides(Executable& graph, const Flat& in) {
    return !unserved_layout(graph, in, [&]() -> std::optional<bool> {
      const EagerGate::Closed alone = quiesce();
      if (!alone) return std::nullopt;
      return strides_are_harmless(graph, *body_, in, options_.capture);
    });
  }

  [[gnu::cold]] void run_recheck(const Request& request, Entry& entry, const Cuts* cuts) {
    const Rechecked found = recheck(*entry.graph, *body_, request.in, request.out, cuts,
                                    options_.capture.rollback, entry.unchecked);
    if (found.change) {
      forget();  // The other graphs have frozen the same state.
      throw Exception{*found.change};
    }
    if (!found.replayed) ++stats_.rechecks;
    entry.unchecked = 0;
    if (found.outdated) graphs_.erase(request.key);
  }

  /// Makes the graph, or the rule for this padding, or both. False if the call is not to be
  /// replayed.
  [[gnu::cold]] bool prepare(Request& request, Entry* entry) {
    const std::shared_ptr<History> history =
        entry != nullptr ? entry->history : history_of(request);
    const bool needs_rule = request.fit.padded() && history->rule_for(request) == nullptr;
    if (history->failure) return give_up(*history->failure, request);
    if (needs_rule && history->padding_failure) return give_up(*history->padding_failure, request);
    if (entry == nullptr && request.run) {
      const std::size_t waited = history->eager_calls;
      if (waited < options_.eager_calls || waited - options_.eager_calls < admission_.patience()) {
        ++history->eager_calls;
        return false;
      }
      if (options_.fallback && !history->probation.passed())
        return run_on_probation(request, *history);
    }
    const EagerGate::Closed alone = quiesce();
    if (!alone) {
      if (request.run) return false;
      raise(Errc::invalid_state,
            "an eager call of this Graphed does not return; prepare again later");
    }

    std::optional<Error>* blame = &history->failure;
    const auto made = attempt(Errc::capture_failed, "the capture failed", [&] {
      const Flat& in = request.in;
      const Signature exact = signature_of("input", in, body_->input_paths, request.device);
      const Signature padded =
          request.plan != nullptr ? request.plan->padded(exact, in, request.fit.buckets) : exact;
      Rehearsal rehearsal{*body_, request.device, options_.capture};
      try {
        if (request.plan == nullptr) return add_graph(rehearsal, exact, request, history), true;
        rehearsal.require_settled(exact, in);
      } catch (const Exception&) {
        if (!request.run || !rehearsal.first_run_stands()) throw;
        request.out = rehearsal.commit_first_run(in);
        request.pool.order->join(request.device);
        request.has_run = true;
        ++eager_calls_;
        return false;
      }
      if (needs_rule) {
        blame = &history->padding_failure;
        auto verdict =
            check_padding(rehearsal, exact, padded, in, request.fit, options_.pad_random);
        if (!verdict) return false;
        keep(*std::move(verdict), request, *history);
        blame = &history->failure;
      }
      if (entry != nullptr) return true;
      const auto reservation = reserve_largest(rehearsal, exact, request);
      return add_graph(rehearsal, padded, request, history), true;
    });
    if (made && *made) return entry != nullptr || enforce_limits(request, *history);
    if (made) {
      admission_.on_capture();
      return false;
    }
    if (is_lasting(made.error().code())) {
      *blame = made.error();
    } else if (options_.fallback) {
      admission_.on_capture();
    }
    return give_up(made.error(), request);
  }

  static void keep(PaddingVerdict verdict, Request& request, History& history) {
    if (verdict.doubtful && ++history.doubtful_checks < max_doubtful_checks) {
      request.own_rule = std::move(verdict.rule);
      return;
    }
    if (history.rules.size() == 1024) history.rules.clear();
    history.rules.push_back(std::move(verdict.rule));
  }

  /// Serves the call eagerly, and learns from it whether the body can be captured.
  [[gnu::cold]] bool run_on_probation(Request& request, History& history) {
    const Flat& in = request.in;
    std::optional<RecordedCall> call;
    const auto begun = attempt(Errc::capture_failed, "the capture failed", [&] {
      (void)signature_of("input", in, body_->input_paths, request.device);
      call.emplace(request.device, false);
    });
    if (!begun) return give_up(history.failure.emplace(begun.error()), request);
    if (history.probation.calls() == 0) admission_.on_capture();
    request.pool.order->join(request.device);
    call->run(*body_, in, eager_inputs(in, request.device));
    request.out = call->outputs;
    request.has_run = true;
    ++eager_calls_;

    const std::optional<Error> obstacle = call->obstacle();
    history.failure = history.probation.add({at::DimVector{c10::IntArrayRef{request.fit.sizes}},
                                             call->outline(), obstacle, call->kept});
    call.reset();
    if (!history.failure && !obstacle) return false;
    stats_.fallbacks +=
        history.probation.calls() - std::exchange(history.counted, history.probation.calls());
    notices_.tell(history.failure ? *history.failure : *obstacle, options_.on_fallback);
    return false;
  }

  /// Whether trying again would fail again. A body may throw on one call's data only.
  static bool is_lasting(Errc code) {
    return code != Errc::body_threw && code != Errc::out_of_memory &&
           code != Errc::capture_failed && code != Errc::cuda_error && code != Errc::invalid_state;
  }

  std::shared_ptr<History> history_of(const Request& request) {
    CacheKey key = request.key;
    key.pop_back();  // The instances share it.
    std::shared_ptr<History>& history = histories_[key];
    if (!history) history = std::make_shared<History>();
    std::shared_ptr<History> result = history;
    if (histories_.size() > max_histories) histories_.erase_oldest();
    return result;
  }

  /// A pool that has grown by small steps is too fragmented for a large graph, so a new one is
  /// sized by capturing the largest bucket. The result keeps the pool open.
  std::shared_ptr<Executable> reserve_largest(Rehearsal& rehearsal, const Signature& exact,
                                              const Request& request) {
    const std::vector<std::int64_t> largest = request.plan->largest();
    SharedPool& pool = request.pool;
    if (pool.is_open() || options_.max_bytes != 0 || !rehearsal.can_undo() ||
        c10::IntArrayRef{largest} == c10::IntArrayRef{request.fit.buckets}) {
      return nullptr;
    }
    return attempt(Errc::capture_failed, "",
                   [&] {
                     const Signature signature = request.plan->padded(exact, request.in, largest);
                     return build_graph(rehearsal, signature, request.in, &pool);
                   })
        .value_or(nullptr);
  }

  void add_graph(Rehearsal& rehearsal, const Signature& signature, const Request& request,
                 const std::shared_ptr<History>& history) {
    SharedPool& pool = request.pool;
    auto graph = build_graph(rehearsal, signature, request.in, &pool);
    const bool shares = graph->shares_pool;
    stateful_ = stateful_ || graph->stateful;
    graphs_[request.key] = {std::move(graph), history, shares ? &pool : nullptr};
    history->eager_calls = 0;
    ++stats_.captures;
    // A probation has been charged for already.
    const bool paid = history->probation.passed() && !std::exchange(history->captured, true);
    if (request.run && !paid) admission_.on_capture();
  }

  /// Evicts the least recently used graphs. False if the new one is too large by itself.
  bool enforce_limits(const Request& request, History& history) {
    const auto too_large = [&] { return options_.max_bytes != 0 && bytes() > options_.max_bytes; };
    const bool alone = graphs_.size() == 1;
    // A pool shrinks only when its last graph goes; the newest is then captured into a new one.
    while (graphs_.size() > options_.max_graphs || too_large()) {
      const std::size_t reserved = bytes();
      graphs_.erase_oldest();
      ++stats_.evictions;
      if (!alone) continue;
      history.failure = make_error(Errc::limit_exceeded, "one graph takes ", reserved,
                                   " bytes but GraphedOptions::max_bytes is ", options_.max_bytes,
                                   "; raise it, or set `fallback`");
      return give_up(*history.failure, request);
    }
    return true;
  }

  [[nodiscard]] std::size_t bytes() const {
    std::vector<const SharedPool*> counted;
    std::size_t total = 0;
    for (const auto& [key, entry] : graphs_) {
      if (entry.pool == nullptr) {
        total += entry.graph->report.pool_bytes + entry.graph->report.staging_bytes;
      } else if (std::find(counted.begin(), counted.end(), entry.pool) == counted.end()) {
        counted.push_back(entry.pool);
        total += entry.pool->bytes;
      }
    }
    return total;
  }

  /// Throws `error`, unless the options ask for an eager call instead.
  bool give_up(const Error& error, const Request& request) {
    if (!options_.fallback) throw Exception{error};
    if (request.run) ++stats_.fallbacks;
    notices_.tell(error, options_.on_fallback);
    return false;
  }

  std::unique_ptr<Body> body_;
  GraphedOptions options_;
  std::optional<Error> bad_options_;
  /// Recursive, for a body or a callback that asks for `stats`.
  mutable std::recursive_mutex mutex_;
  std::recursive_mutex plan_mutex_;  ///< For `nested_plans_`.
  EagerGate gate_;
  bool stateful_ = false;  ///< Some graph has written memory that outlasts a call.
  bool clear_due_ = false;
  Admission admission_;
  GraphedStats stats_;
  std::atomic<std::size_t> eager_calls_ = 0;
  BucketPlans plans_;
  BucketPlans nested_plans_;
  Instances instances_;
  FallbackNotices notices_;
  /// For each instance and device.
  std::map<std::pair<std::size_t, c10::DeviceIndex>, SharedPool> pools_;
  LruMap<std::shared_ptr<History>> histories_;
  LruMap<Entry> graphs_;
};

}  // namespace reprise::detail
