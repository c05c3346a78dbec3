#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <unordered_map>
#include <utility>

#include "reprise/cache/options.hpp"
#include "reprise/torch/extent.hpp"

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

}  // namespace reprise::detail
