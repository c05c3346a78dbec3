#pragma once

// What a `Graphed` remembers of its calls: the segments, which of them tends
// to come after which, and their graphs. Its owner holds a lock for every use.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/buckets/padding.hpp"
#include "reprise/cache/counts.hpp"
#include "reprise/cache/generalize.hpp"
#include "reprise/cache/options.hpp"
#include "reprise/cache/pieces.hpp"
#include "reprise/cache/segment_graph.hpp"
#include "reprise/core/lru_map.hpp"
#include "reprise/script/guide.hpp"
#include "reprise/trial/host_state_check.hpp"

namespace reprise::detail {

/// Whether trying again would fail again. A body may throw on one call's data only.
inline bool is_lasting(Errc code) {
  return code != Errc::body_threw && code != Errc::out_of_memory && code != Errc::capture_failed &&
         code != Errc::cuda_error && code != Errc::invalid_state;
}

struct SegmentEntry;

/// The start of a kind of call, or the end of a segment.
struct Place {
  /// The segments that have come here, the likeliest first.
  std::vector<std::weak_ptr<SegmentEntry>> next;
  /// How often new operators have come here since a segment was last followed from here.
  std::size_t misses = 0;
  /// How many operators with work the latest recording here had.
  std::size_t latest_work = 0;
  /// The segment before it has ended although the host has needed no result.
  bool follows_cut = false;

  /// After a few recordings in vain, ever fewer calls pay for another.
  [[nodiscard]] bool is_worth_recording() const {
    return misses <= 8 || std::has_single_bit(misses);
  }
};

struct SegmentEntry : Segment {
  using Segment::Segment;

  /// It differs between segments whose results could depend on padding in different ways.
  const std::uint64_t fingerprint = [this] {
    std::uint64_t digest = script.digest();
    for (const ScriptNumber& number : script.numbers)
      digest = mix(digest, number.leader ? 0 : number.bits);
    return digest;
  }();

  /// It may be followed by a raw launch.
  const bool may_have_raw_work = std::ranges::any_of(script.ops, &Op::is_last);

  Place after;
  /// What its recording has suspected. It is not followed before another recording has decided.
  Suspects unconfirmed;
  /// How many more recordings have to suspect all of that before it counts.
  std::size_t confirmations_due = 1;
  /// One for each instance, and for each set of results that the body has held at its end.
  std::vector<std::shared_ptr<SegmentGraph>> graphs;
  /// Why it cannot be captured.
  std::optional<Obstacle> failure;
  /// The captures that have failed for a reason that may pass.
  std::size_t failures = 0;
  bool is_being_captured = false;
  /// Its operators have turned out to launch nothing.
  std::atomic<bool> is_idle = false;
  /// It has left the table, though a call that is under way may still hold it.
  bool is_erased = false;
  /// As in `Precedent`.
  std::size_t variants = 0;
  std::size_t replays = 0;
  /// How often it has been followed without a graph since it last got one.
  std::size_t eager_calls = 0;
  std::size_t captures = 0;
  std::uint64_t last_use = 0;

  /// A failure that may pass counts as lasting once it has come three times.
  void note_failure(const Obstacle& obstacle) {
    if (is_lasting(obstacle.code) || ++failures == 3) failure = obstacle;
  }
};

/// The calls that have one key: the same signature after padding, and the same settings.
struct Kind {
  /// Its calls run the body. Otherwise they launch a graph of its `snapshot`.
  std::atomic<bool> follows = true;
  /// An attempt at a snapshot has found only such breaks as are allowed.
  std::atomic<bool> has_allowed_breaks = false;
  /// The body has made whatever state it makes in its first run for a snapshot.
  std::atomic<bool> is_settled = false;
  std::weak_ptr<SegmentEntry> snapshot;
  Place start;
  Level level = Level::above_autograd;
  std::size_t calls = 0;
  /// The calls since its last replay.
  std::size_t misses = 0;
  std::atomic<bool> has_replayed = false;
  /// Its calls have used no GPU so far.
  bool stays_on_cpu = true;
  /// Why its latest followed call was no replay.
  std::optional<Why> why{};
  /// Why its calls fail, or with `fallback` why they are eager.
  std::optional<Obstacle> refusal{};
  /// Why the latest of its graphs to go stale has done so.
  std::string staleness{};
  bool is_prepared = false;
  /// Its body has a loop or a `cond`.
  std::atomic<bool> has_clauses = false;
  /// With `fallback`, this has to be passed before any part of the body runs in vain.
  HostStateCheck host_state{};
  PaddingHistory padding{};
  /// The results whose gradients those checks have compared.
  ResultSet checked_results = 0;
  /// Why padding would change gradients that no backward pass has asked for so far.
  std::optional<Obstacle> gradient_failure{};

  void follow_breaks() { follows = has_allowed_breaks = true; }

  /// Following costs a little, so a kind that keeps gaining nothing is tried only now and then.
  [[nodiscard]] bool is_worth_trying() const {
    constexpr std::size_t interval = 16;
    return misses < (has_replayed ? 4 : 1) * interval || misses % interval == 0;
  }
};

class SegmentTable {
 public:
  SegmentTable() = default;
  SegmentTable(SegmentTable&&) = delete;
  ~SegmentTable() { clear(); }

  /// `follows` is for a kind that is new.
  std::shared_ptr<Kind> kind_of(const CacheKey& key, bool follows) {
    constexpr std::size_t most_kinds = 4096;
    std::shared_ptr<Kind>& kind = kinds_[key];
    if (!kind) (kind = std::make_shared<Kind>())->follows = follows;
    if (kinds_.size() > most_kinds) kinds_.take_oldest();
    return kind;
  }

  [[nodiscard]] bool is_prepared(const CacheKey& key) {
    const std::shared_ptr<Kind>* kind = kinds_.find(key);
    return kind != nullptr && (*kind)->is_prepared;
  }

  /// The entry that holds the snapshots of `kind`. It has no operators.
  std::shared_ptr<SegmentEntry> snapshot_of(Kind& kind) {
    std::shared_ptr<SegmentEntry> entry = kind.snapshot.lock();
    if (entry && !entry->is_erased) return entry;
    kind.snapshot = entry = entries_.emplace_back(std::make_shared<SegmentEntry>(Script{}));
    entry->last_use = tick();
    trim();
    return entry;
  }

  /// Enters a script that was recorded at `place`, or finds the segment that has it already.
  std::shared_ptr<SegmentEntry> add(Place& place, Script script, Suspects suspects) {
    std::shared_ptr<SegmentEntry> earlier;
    for (const std::shared_ptr<SegmentEntry>& entry : entries_) {
      if (entry->script.digest() != script.digest()) continue;
      if (entry->unconfirmed.empty() && covers(entry->script, script)) return link(place, entry);
      // Layers that are alike have the same digest too, but other weights and other places.
      if (position_in(place, *entry) || has_tensors_of(entry->script, script)) earlier = entry;
    }
    std::size_t confirmations_due = 1;
    if (earlier) {
      generalize(script, earlier->script,
                 {earlier->variants, earlier->captures > 0, earlier->replays});
      suspects = confirmed(script, *earlier, suspects, confirmations_due);
    }
    const bool is_piece = place.follows_cut || script.ops.back().is_last;
    for (const std::size_t op : is_piece ? std::vector<std::size_t>{} : cuts_into_pieces(script))
      script.ops[op].is_last = true;
    const auto entry = std::make_shared<SegmentEntry>(std::move(script));
    entry->unconfirmed = std::move(suspects);
    entry->confirmations_due = confirmations_due;
    if (earlier) succeed(*entry, *earlier);
    entry->after.follows_cut = entry->script.ops.back().is_last;
    entries_.push_back(entry);
    link(place, entry);
    drop_stale();
    trim();
    return entry;
  }

  /// A call has followed `entry` from `place`, so it is the likeliest there now.
  void on_followed(Place& place, SegmentEntry& entry) {
    entry.last_use = tick();
    place.misses = 0;
    if (const auto position = position_in(place, entry); position && *position > 0) {
      const auto first = place.next.begin();
      std::rotate(first, first + *position, first + *position + 1);
    }
  }

  void erase(const SegmentEntry& unwanted) {
    erase_if([&](const SegmentEntry& entry) { return &entry == &unwanted; });
  }

  void clear() {
    erase_if([](const SegmentEntry& /*entry*/) { return true; });
    kinds_.clear();
    changes_.clear();
  }

  /// The host arguments of `callee` have differed from the script's, after operators with this
  /// `digest`. Once the `weight`s add up to 3, the operator is no longer skipped there.
  void note_change(std::uint64_t digest, const Callee& callee, int weight) {
    constexpr std::size_t most_remembered = 4096;
    if (changes_.size() == most_remembered) changes_.clear();
    changes_[mix(digest, address_of(callee.id()))] += weight;
  }

  void never_skip(const Script& script, std::size_t op) {
    note_change(script.digest_of_first(op), script.ops[op].callee, unskipped);
  }

  [[nodiscard]] bool is_unskipped(std::uint64_t digest, const Callee& callee) const {
    const auto found = changes_.find(mix(digest, address_of(callee.id())));
    return found != changes_.end() && found->second >= unskipped;
  }

  [[nodiscard]] std::size_t graphs() const {
    std::size_t count = 0;
    for (const auto& entry : entries_) count += entry->graphs.size();
    return count;
  }

  [[nodiscard]] std::vector<Unfinished> unfinished() const {
    std::vector<Unfinished> all;
    for (const auto& entry : entries_) {
      for (const auto& graph : entry->graphs) graph->add_to(all);
    }
    return all;
  }

  [[nodiscard]] std::size_t bytes() const {
    std::vector<const Instance*> counted;
    std::size_t total = 0;
    for (const auto& entry : entries_) {
      for (const auto& graph : entry->graphs) {
        total += graph->own_bytes();
        if (!graph->executable->shares_pool || std::ranges::count(counted, graph->instance) > 0)
          continue;
        counted.push_back(graph->instance);
        total += graph->instance->pool.bytes;
      }
    }
    return total;
  }

  /// Drops the least recently used graphs to keep within the limits, and gives their number. A
  /// shared pool shrinks only with its last graph, so even the newest may go.
  std::size_t evict(const GraphedOptions& limits) {
    std::size_t count = 0;
    for (; graphs() > limits.max_graphs || (limits.max_bytes != 0 && bytes() > limits.max_bytes);
         ++count) {
      SegmentEntry* owner = nullptr;
      std::shared_ptr<SegmentGraph> oldest;
      for (const auto& entry : entries_) {
        for (const auto& graph : entry->graphs) {
          if (oldest && oldest->last_use <= graph->last_use) continue;
          owner = entry.get();
          oldest = graph;
        }
      }
      std::erase(owner->graphs, oldest);
    }
    return count;
  }

  /// The graphs that have gone stale since this was last asked, and the replays that they served.
  struct Stale {
    std::size_t graphs = 0;
    std::size_t replays = 0;
  };
  Stale take_stale() { return std::exchange(stale_, {}); }

  /// Drops the graphs whose tensors are gone, as they would keep old weights in memory. With
  /// `asks_graphs` it drops all that could not serve now, though some might again, as when a weight
  /// has been frozen for a while. A `culprit` goes in any case.
  void drop_stale(bool asks_graphs = false, const SegmentGraph* culprit = nullptr) {
    const auto is_lost = [](const ScriptTensor& tensor) {
      return tensor.role == ScriptTensor::Role::fixed && is_gone(tensor);
    };
    for (const auto& entry : entries_) {
      const bool lost =
          !entry->graphs.empty() && std::ranges::any_of(entry->script.tensors, is_lost);
      std::erase_if(entry->graphs, [&](const std::shared_ptr<SegmentGraph>& graph) {
        if (!lost && graph.get() != culprit && !(asks_graphs && graph->executable->is_stale()))
          return false;
        ++stale_.graphs;
        stale_.replays += graph->replays;
        return true;
      });
    }
  }

  /// A number that is larger each time.
  std::uint64_t tick() { return ++clock_; }

 private:
  struct HashKey {
    std::size_t operator()(const CacheKey& key) const noexcept {
      return std::accumulate(key.begin(), key.end(), std::uint64_t{0}, mix);
    }
  };

  static constexpr int unskipped = 3;
  static constexpr std::size_t most_at_one_place = 16;
  static constexpr std::size_t most_without_graph = 1024;

  static std::optional<std::ptrdiff_t> position_in(const Place& place, const SegmentEntry& entry) {
    const auto found = std::ranges::find_if(
        place.next, [&](const auto& each) { return each.lock().get() == &entry; });
    return found == place.next.end() ? std::nullopt : std::optional{found - place.next.begin()};
  }

  /// A new segment comes after one that has a graph, so the usual path stays the first to be tried.
  std::shared_ptr<SegmentEntry> link(Place& place, const std::shared_ptr<SegmentEntry>& entry) {
    entry->last_use = tick();
    place.latest_work = entry->work;
    std::erase_if(place.next,
                  [&](const auto& each) { return each.expired() || each.lock() == entry; });
    const bool has_usual = !place.next.empty() && !place.next.front().lock()->graphs.empty();
    place.next.insert(place.next.begin() + (has_usual ? 1 : 0), entry);
    if (place.next.size() > most_at_one_place) {
      const auto lacks_graph = [](const auto& each) { return each.lock()->graphs.empty(); };
      const auto last = std::find_if(place.next.rbegin(), place.next.rend() - 2, lacks_graph);
      place.next.erase(last == place.next.rend() - 2 ? place.next.end() - 1
                                                     : std::prev(last.base()));
    }
    return entry;
  }

  /// Acts on the suspects of `script` that its `earlier` recording has had too, if that settles
  /// them. Otherwise it gives those that are left, and sets how many confirmations are `due`.
  static Suspects confirmed(Script& script, const SegmentEntry& earlier, const Suspects& found,
                            std::size_t& due) {
    if (earlier.unconfirmed.empty()) return {};
    Suspects suspects = common(found, earlier.unconfirmed);
    due = confirmations_after(found, earlier.unconfirmed, earlier.confirmations_due);
    if (suspects.empty() || due > 0) return suspects;
    due = 1;
    // A tool that makes each launch wait has every gap suspected, and nothing could be gained.
    if (suspects.size() > std::max<std::size_t>(16, script.ops.size() / 2)) return suspects;
    for (const std::size_t op : suspects) script.ops[op].is_last = true;
    return {};
  }

  /// `entry` has the digest of `earlier`, and replaces it if that is of no further use.
  void succeed(SegmentEntry& entry, SegmentEntry& earlier) {
    const bool is_same = covers(earlier.script, entry.script);
    entry.variants = earlier.variants + (is_same ? 0 : 1);
    entry.after = earlier.after;
    const bool is_useless = !earlier.unconfirmed.empty() || covers(entry.script, earlier.script);
    if (earlier.graphs.empty() && is_useless) erase(earlier);
  }

  void trim() {
    if (entries_.size() <= most_without_graph) return;
    const auto age = [](const auto& entry) {
      return entry->graphs.empty() ? entry->last_use : UINT64_MAX;
    };
    const auto oldest = std::ranges::min(entries_, {}, age);
    if (oldest->graphs.empty()) erase(*oldest);
  }

  /// A graph holds the script of its entry, so the graphs have to go first.
  void erase_if(c10::function_ref<bool(const SegmentEntry&)> unwanted) {
    std::erase_if(entries_, [&](const std::shared_ptr<SegmentEntry>& entry) {
      if (!unwanted(*entry)) return false;
      entry->graphs.clear();
      entry->is_erased = true;
      return true;
    });
  }

  LruMap<CacheKey, std::shared_ptr<Kind>, HashKey> kinds_;
  std::vector<std::shared_ptr<SegmentEntry>> entries_;
  std::unordered_map<std::uint64_t, int> changes_;
  Stale stale_;
  std::uint64_t clock_ = 0;
};

}  // namespace reprise::detail
