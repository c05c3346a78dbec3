#pragma once

// What a `Graphed` remembers, and what follows from that for a call which finds no graph.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cache/budget.hpp"
#include "reprise/cache/host_state_check.hpp"
#include "reprise/cache/lineage.hpp"
#include "reprise/cache/lru_map.hpp"
#include "reprise/cache/padding.hpp"
#include "reprise/cache/routes.hpp"
#include "reprise/cache/weights.hpp"
#include "reprise/capture/shared_pool.hpp"

namespace reprise::detail {

/// What is known of a signature, whether or not it has a graph.
struct History {
  /// Since it last got a graph.
  std::size_t eager_calls = 0;
  std::optional<Obstacle> failure{};
  PaddingHistory padding{};
  /// The body needs more of an input than a copy holds, so calls of this kind are eager.
  bool needs_originals = false;
  HostStateCheck host_state{};
  /// The calls of that check that have been counted as fallbacks.
  std::size_t counted = 0;
  /// Its next capture has been granted.
  std::optional<Funds> funds{};
  std::size_t graphs_made = 0;
  /// A capture has been tried in vain.
  bool tried = false;
  /// Why its last graph went stale, and the replays that it had served.
  std::string stale{};
  std::size_t precedent = 0;
  /// Only that of route 0 has any.
  std::shared_ptr<Routes> routes{};

  void on_graph() {
    ++graphs_made;
    eager_calls = precedent = 0;
    funds.reset();
    tried = false;
    stale.clear();
  }
};

/// What a call lacks before it can be replayed.
struct Miss {
  bool graph;
  bool rule;  ///< From a check of its padding or narrowing.
};

enum class Response : std::uint8_t { refuse, wait, save_time, check_host_state, capture };

/// A miss that `is_call` is not `prepare`'s. A `careful` call has to have the effect of one even if
/// the body keeps state on the host. `is_funded` is asked only if nothing else stands in the way.
inline Response respond(Miss miss, bool is_call, const History& history,
                        const GraphedOptions& options, bool careful,
                        c10::function_ref<bool()> is_funded) {
  if (history.failure || (miss.rule && history.padding.failure)) return Response::refuse;
  if (!is_call) return Response::capture;
  if (miss.graph && history.eager_calls < options.eager_calls) return Response::wait;
  if (!is_funded()) return Response::save_time;
  return miss.graph && (options.fallback || careful) && !history.host_state.passed()
             ? Response::check_host_state
             : Response::capture;
}

/// Whether trying again would fail again. A body may throw on one call's data only.
inline bool is_lasting(Errc code) {
  return code != Errc::body_threw && code != Errc::out_of_memory && code != Errc::capture_failed &&
         code != Errc::cuda_error && code != Errc::invalid_state;
}

struct CachedGraph {
  std::shared_ptr<Executable> graph;
  std::shared_ptr<History> history;
  /// What the body did, for a recheck.
  Outline outline{};
  /// Null if the graph has a pool of its own, of `own_bytes` with its buffers.
  const SharedPool* pool = nullptr;
  std::size_t own_bytes = 0;
  /// Counted under its instance's lock, and read under the table's.
  std::atomic<std::size_t> replays = 0;
  /// Those since the body last ran.
  std::size_t unchecked = 0;
  /// The `kind_of_run` that it repeats, if it has guards.
  std::optional<std::uint64_t> kind{};
  /// Null unless it was made in grad mode.
  std::shared_ptr<Lineage> lineage{};
  /// Last, as its tensors may lie in the graph's pool.
  WeightEffects effects{};
};

/// The graphs of a `Graphed`. The last word of a key is the instance.
class GraphTable {
 public:
  /// The instances share it.
  std::shared_ptr<History> history_of(CacheKey key) {
    constexpr std::size_t most_histories = 4096;
    key.pop_back();
    std::shared_ptr<History>& history = histories_[key];
    if (!history) history = std::make_shared<History>();
    if (histories_.size() > most_histories) histories_.erase_oldest();
    return history;
  }

  /// For `key` with route 0.
  std::shared_ptr<Routes> routes_of(const CacheKey& key) {
    std::shared_ptr<Routes>& routes = history_of(key)->routes;
    if (!routes) routes = std::make_shared<Routes>();
    return routes;
  }

  [[nodiscard]] std::size_t bytes() const {
    std::vector<const SharedPool*> counted;
    std::size_t total = 0;
    for (const auto& [key, entry] : graphs) {
      if (entry->pool == nullptr) {
        total += entry->own_bytes;
      } else if (std::find(counted.begin(), counted.end(), entry->pool) == counted.end()) {
        counted.push_back(entry->pool);
        total += entry->pool->bytes;
      }
    }
    return total;
  }

  /// Drops the least recently used graphs to keep within the limits, and gives their number. A
  /// shared pool shrinks only with its last graph, so even the newest may go.
  std::size_t evict(const GraphedOptions& limits) {
    const std::size_t before = graphs.size();
    while (graphs.size() > limits.max_graphs ||
           (limits.max_bytes != 0 && bytes() > limits.max_bytes)) {
      graphs.erase_oldest();
    }
    return before - graphs.size();
  }

  void clear() {
    graphs.clear();
    histories_.clear();
  }

  LruMap<std::shared_ptr<CachedGraph>> graphs;

 private:
  LruMap<std::shared_ptr<History>> histories_;
};

}  // namespace reprise::detail
