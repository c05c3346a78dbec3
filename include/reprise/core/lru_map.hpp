#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <unordered_map>
#include <utility>

namespace reprise::detail {

/// A map that knows which entry was used longest ago.
template <class Key, class T, class Hash = std::hash<Key>>
class LruMap {
 public:
  /// Counts as a use.
  T* find(const Key& key) {
    if (!entries_.empty() && entries_.back().first == key) return &entries_.back().second;
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.end(), entries_, found->second);
    return &found->second->second;
  }

  /// Counts as a use, and makes the entry if need be.
  T& operator[](const Key& key) {
    if (T* found = find(key)) return *found;
    const auto added = entries_.emplace(entries_.end(), key, T{});
    index_.emplace(key, added);
    return added->second;
  }

  /// Removes the entry that was used longest ago, and gives its value. The map must not be empty.
  T take_oldest() {
    index_.erase(entries_.front().first);
    T value = std::move(entries_.front().second);
    entries_.pop_front();
    return value;
  }

  void clear() {
    index_.clear();
    entries_.clear();
  }

  [[nodiscard]] std::size_t size() const { return entries_.size(); }

 private:
  using Entries = std::list<std::pair<Key, T>>;
  Entries entries_;
  std::unordered_map<Key, typename Entries::iterator, Hash> index_;
};

}  // namespace reprise::detail
