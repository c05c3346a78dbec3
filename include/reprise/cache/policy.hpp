#pragma once

// Which signatures get a graph, and which graph goes when there are too many.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <unordered_map>
#include <utility>

#include "reprise/cache/options.hpp"
#include "reprise/trace/extent.hpp"

namespace reprise::detail {

struct HashKey {
  std::size_t operator()(const CacheKey& key) const noexcept {
    std::uint64_t hash = 0;
    for (const std::int64_t word : key) hash = mix(hash, static_cast<std::uint64_t>(word));
    return hash;
  }
};

/// A map that knows which entry was used longest ago.
template <class T>
class LruMap {
 public:
  /// Counts as a use.
  T* find(const CacheKey& key) {
    if (!entries_.empty() && entries_.back().first == key) return &entries_.back().second;
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.end(), entries_, found->second);
    return &found->second->second;
  }

  /// Counts as a use, and makes the entry if need be.
  T& operator[](const CacheKey& key) {
    if (T* found = find(key)) return *found;
    const auto added = entries_.emplace(entries_.end(), key, T{});
    index_.emplace(key, added);
    return added->second;
  }

  void erase(const CacheKey& key) {
    const auto found = index_.extract(key);
    if (found) entries_.erase(found.mapped());
  }
  template <class F>
  void erase_if(const F& unwanted) {
    for (auto next = entries_.begin(); next != entries_.end();) {
      const auto entry = next++;
      if (unwanted(entry->second)) erase(entry->first);
    }
  }
  void erase_oldest() { erase(entries_.front().first); }
  void clear() {
    index_.clear();
    entries_.clear();
  }

  [[nodiscard]] std::size_t size() const { return entries_.size(); }
  /// From the oldest to the newest.
  [[nodiscard]] auto begin() const { return entries_.begin(); }
  [[nodiscard]] auto end() const { return entries_.end(); }

 private:
  using Entries = std::list<std::pair<CacheKey, T>>;
  Entries entries_;
  std::unordered_map<CacheKey, typename Entries::iterator, HashKey> index_;
};

/// A capture costs as much as dozens of eager calls, so it is a loan that replays pay back. Once
/// too many are unpaid, a signature must come more and more often before it gets a graph.
class Admission {
 public:
  /// The replays that pay for one capture.
  static constexpr std::size_t payback = 4;

  /// `credit` captures may be unpaid at once.
  explicit Admission(std::size_t credit) : credit_(credit) {}

  /// How many eager calls a signature needs now before it is captured.
  [[nodiscard]] std::size_t patience() const {
    const std::size_t unpaid = unpaid_;
    return unpaid < credit_ ? 0 : std::size_t{1} << std::min<std::size_t>(unpaid - credit_, 10);
  }

  void on_capture() { ++unpaid_; }
  void forgive() { unpaid_ = 0; }

  /// `replays` counts those of the graph, this one included. Any thread may call it.
  void on_replay(std::size_t replays) {
    // Old debts are slowly forgiven as well, or a long-running server would stop capturing.
    const std::size_t paid = (replays == payback ? 1 : 0) + (++replays_ % 1024 == 0 ? 1 : 0);
    std::size_t unpaid = unpaid_;
    while (paid > 0 && !unpaid_.compare_exchange_weak(unpaid, unpaid - std::min(unpaid, paid))) {
    }
  }

  [[nodiscard]] std::size_t replays() const { return replays_; }

 private:
  std::size_t credit_;
  std::atomic<std::size_t> unpaid_ = 0;
  std::atomic<std::size_t> replays_ = 0;
};

/// Enough for every bucket on every instance, and some more.
inline std::size_t credit_for(const GraphedOptions& options) {
  std::size_t combinations = std::max<std::size_t>(options.instances, 1);
  for (const Buckets& buckets : options.buckets) combinations *= buckets.sizes.size();
  return 32 + combinations;
}

}  // namespace reprise::detail
