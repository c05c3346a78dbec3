#pragma once

// The keys of a `std::map` or `std::unordered_map`, as extents.

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <type_traits>

#include "reprise/core/extents.hpp"

namespace reprise::detail {

template <class Key>
concept MapKey =
    std::is_same_v<Key, std::string> ||
    ((std::is_integral_v<Key> || std::is_enum_v<Key>) && sizeof(Key) <= sizeof(std::int64_t));

template <class Key>
void put_key(Extents& extents, const Key& key) {
  if constexpr (std::is_same_v<Key, std::string>) {
    put_text(extents, key);
  } else {
    extents.push_back(static_cast<std::int64_t>(key));
  }
}

template <class Key>
Key read_key(ExtentReader& words) {
  if constexpr (std::is_same_v<Key, std::string>) {
    return Key{words.text()};
  } else {
    return static_cast<Key>(words.word());
  }
}

template <class Key>
std::string spell_key(ExtentReader& words) {
  if constexpr (std::is_same_v<Key, std::string>) {
    return in_quotes(words.text());
  } else if constexpr (std::is_enum_v<Key>) {
    return spell_key<std::underlying_type_t<Key>>(words);
  } else {
    return std::to_string(+read_key<Key>(words));
  }
}

/// In an order that depends on the keys alone.
template <class Map>
auto ordered_entries(const Map& map) {
  c10::SmallVector<const typename Map::value_type*, 16> entries;
  for (const auto& entry : map) entries.push_back(&entry);
  if constexpr (requires { typename Map::hasher; }) {
    std::sort(entries.begin(), entries.end(),
              [](const auto* a, const auto* b) { return a->first < b->first; });
  }
  return entries;
}

}  // namespace reprise::detail
