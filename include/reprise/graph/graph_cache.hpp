#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "reprise/graph/builder.hpp"
#include "reprise/graph/cache_key.hpp"
#include "reprise/graph/fallback.hpp"
#include "reprise/graph/graphed_options.hpp"
#include "reprise/graph/padding.hpp"

namespace reprise::detail {

inline bool disabled_by_environment() {
  const char* value = std::getenv("REPRISE_DISABLE");  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr && !is_any_of(value, {"", "0"});
}

/// A `Graphed` without its types.
class GraphCache {
 public:
  GraphCache(std::unique_ptr<Body> body, GraphedOptions options)
      : body_(std::move(body)),
        options_(std::move(options)),
        enabled_(REPRISE_HAS_CUDA != 0 && options_.enabled && !disabled_by_environment()),
        admission_(credit()),
        pools_(std::max<std::size_t>(options_.instances, 1)) {}

  /// With `run` false it only makes the graph, whatever the admission policy says.
  void call(Flat& in, Bundled& out, bool run) {
    const c10::Device device = device_for(in);
    const bool nested = inside_capture(device);
    const bool graphable = enabled_ && device.is_cuda() && !nested;
    require_valid(in, device, graphable);

    CacheKey key;
    if (graphable) options_.key.append_to(key);
    // Inside a capture the body may be this very object's, whose lock is held.
    std::unique_lock lock{nested ? plan_mutex_ : mutex_};
    const BucketPlan* plan = (nested ? nested_plans_ : plans_).find(options_.buckets, in, *body_);
    const std::optional<Fit> fit =
        plan != nullptr ? plan->fit(in) : std::optional<Fit>{std::in_place};
    if (graphable && fit && is_graphable(in)) {
      const std::size_t instance = instances_.of_current_stream(device, pools_.size());
      append_call(key, in, plan, *fit);
      key.append({device.index(), static_cast<std::int64_t>(instance)});
      if (serve({in, out, device, plan, *fit, instance, key, run})) return;
    }
    if (!run) return;

    // Eager calls may run side by side, but not beside a warm-up, which would roll them back.
    std::shared_lock gate{gate_, std::defer_lock};
    if (graphable) gate.lock();
    lock.unlock();
    out = run_eagerly(*body_, in, device);
    if (!nested) ++eager_calls_;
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
    graphs_.clear();
    histories_.clear();
    admission_ = Admission{credit()};
  }

 private:
  struct Request {
    const Flat& in;
    Bundled& out;
    c10::Device device;
    const BucketPlan* plan;
    const Fit& fit;
    std::size_t instance;
    const CacheKey& key;
    bool run;
  };

  /// What is known of a signature, whether or not it has a graph.
  struct History {
    std::size_t eager_calls = 0;
    std::optional<Error> failure{};
    std::optional<Error> padding_failure{};
    std::vector<CutRule> rules{};

    [[nodiscard]] CutRule* rule_for(const Fit& fit) {
      const auto found = std::find_if(rules.begin(), rules.end(),
                                      [&](const CutRule& rule) { return rule.covers(fit); });
      return found == rules.end() ? nullptr : &*found;
    }
  };

  struct Entry {
    std::shared_ptr<Executable> graph;
    std::shared_ptr<History> history;
    /// Null if the graph has a pool of its own.
    const SharedPool* pool = nullptr;
    std::size_t replays = 0;
  };

  static constexpr std::size_t max_histories = 4096;

  [[nodiscard]] std::size_t credit() const {
    std::size_t combinations = std::max<std::size_t>(options_.instances, 1);
    for (const Buckets& buckets : options_.buckets) combinations *= buckets.sizes.size();
    return 32 + combinations;
  }

  void require_valid(const Flat& in, c10::Device device, bool graphable) const {
    if (options_.instances == 0 || options_.max_graphs == 0) {
      raise(Errc::invalid_argument, "GraphedOptions::instances and max_graphs are ",
            options_.instances, " and ", options_.max_graphs, "; both must be at least 1");
    }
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
  bool serve(const Request& request) {
    const bool padded = request.fit.padded();
    for (bool fresh = false;; fresh = true) {
      Entry* entry = graphs_.find(request.key);
      CutRule* rule = entry != nullptr && padded ? entry->history->rule_for(request.fit) : nullptr;
      if (entry == nullptr || (padded && rule == nullptr)) {
        bool has_run = false;
        if (!prepare(request, entry, has_run)) return has_run;
        continue;
      }
      if (!request.run) return true;
      try {
        const Cuts* cuts = padded ? &rule->cuts(request.fit) : nullptr;
        entry->graph->call(request.in, request.out.tensors, cuts);
        request.out.extents = entry->graph->output.extents;
        ++stats_.replays;
        admission_.on_replay(++entry->replays);
        return true;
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
      }
    }
  }

  /// Makes the graph, or the rule for this padding, or both. False if the call is not to be
  /// replayed; `has_run` tells whether it has run already, and has its outputs.
  [[gnu::cold]] bool prepare(const Request& request, Entry* entry, bool& has_run) {
    const std::shared_ptr<History> history =
        entry != nullptr ? entry->history : history_of(request);
    const bool needs_rule = request.fit.padded() && history->rule_for(request.fit) == nullptr;
    if (history->failure) return give_up(*history->failure, request);
    if (needs_rule && history->padding_failure) return give_up(*history->padding_failure, request);
    if (entry == nullptr && request.run &&
        history->eager_calls < options_.eager_calls + admission_.patience()) {
      ++history->eager_calls;
      return false;
    }

    std::optional<Error>* blame = &history->failure;
    const auto made = attempt(Errc::capture_failed, "the capture failed", [&] {
      const std::scoped_lock exclusive{gate_};
      for (const auto& [key, other] : graphs_) other.graph->drain();
      const Flat& in = request.in;
      const Signature exact = signature_of("input", in, body_->input_paths, request.device);
      Rehearsal rehearsal{*body_, request.device, options_.capture};
      try {
        if (request.plan == nullptr) return add_graph(rehearsal, exact, request, history);
        rehearsal.require_settled(exact, in);
      } catch (const Exception&) {
        if (!request.run || !rehearsal.first_run_stands()) throw;
        request.out = rehearsal.commit_first_run(in);
        has_run = true;
        return;
      }
      const Signature padded = request.plan->padded(exact, in, request.fit.buckets);
      if (needs_rule) {
        blame = &history->padding_failure;
        if (history->rules.size() == 1024) history->rules.clear();
        history->rules.push_back(
            check_padding(rehearsal, exact, padded, in, request.fit, options_.pad_random));
        blame = &history->failure;
      }
      if (entry != nullptr) return;
      const auto reservation = reserve_largest(rehearsal, exact, request);
      add_graph(rehearsal, padded, request, history);
    });

    if (has_run) {
      admission_.on_capture();
      ++eager_calls_;
      return false;
    }
    if (made) return entry != nullptr || enforce_limits(request, *history);
    if (is_lasting(made.error().code())) {
      *blame = made.error();
    } else if (options_.fallback) {
      admission_.on_capture();
    }
    return give_up(made.error(), request);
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

  SharedPool& pool_for(const Request& request) {
    return pools_[request.instance][request.device.index()];
  }

  /// A pool that has grown by small steps is too fragmented for a large graph, so a new one is
  /// sized by capturing the largest bucket. The result keeps the pool open.
  std::shared_ptr<Executable> reserve_largest(Rehearsal& rehearsal, const Signature& exact,
                                              const Request& request) {
    const std::vector<std::int64_t> largest = request.plan->largest();
    SharedPool& pool = pool_for(request);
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
    SharedPool& pool = pool_for(request);
    auto graph = build_graph(rehearsal, signature, request.in, &pool);
    const bool shares = graph->shares_pool;
    graphs_[request.key] = {std::move(graph), history, shares ? &pool : nullptr};
    history->eager_calls = 0;
    ++stats_.captures;
    if (request.run) admission_.on_capture();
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
  bool enabled_;
  mutable std::mutex mutex_;
  std::mutex plan_mutex_;  ///< For `nested_plans_`.
  std::shared_mutex gate_;
  Admission admission_;
  GraphedStats stats_;
  std::atomic<std::size_t> eager_calls_ = 0;
  BucketPlans plans_;
  BucketPlans nested_plans_;
  Instances instances_;
  FallbackNotices notices_;
  /// For each instance and device.
  std::vector<std::map<c10::DeviceIndex, SharedPool>> pools_;
  LruMap<std::shared_ptr<History>> histories_;
  LruMap<Entry> graphs_;
};

}  // namespace reprise::detail
