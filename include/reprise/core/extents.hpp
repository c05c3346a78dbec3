#pragma once

// A bundle's structure as words: writing them, reading them, and saying what they mean.

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace reprise::detail {

/// All of a bundle but its tensors, in visiting order: a series of items, such as a length, the
/// keys of a map or a type. The words before an item tell what it is, and its own where it ends.
/// No word is an address or an index, so they mean the same in every shared library.
using Extents = c10::SmallVector<std::int64_t, 4>;

inline void put_count(Extents& extents, std::size_t count) {
  extents.push_back(static_cast<std::int64_t>(count));
}

inline void put_text(Extents& extents, std::string_view text) {
  put_count(extents, text.size());
  for (; !text.empty(); text.remove_prefix(std::min<std::size_t>(text.size(), 8))) {
    std::int64_t word = 0;
    std::memcpy(&word, text.data(), std::min<std::size_t>(text.size(), 8));
    extents.push_back(word);
  }
}

struct ExtentReader {
  const std::int64_t* next;

  std::int64_t word() { return *next++; }
  std::size_t count() { return static_cast<std::size_t>(word()); }

  /// Points into the words.
  std::string_view text() {
    const std::size_t size = count();
    const std::string_view result{reinterpret_cast<const char*>(next), size};
    next += (size + 7) / 8;
    return result;
  }
};

/// Reads one item, and gives what follows "has" in a message.
using Describe = std::string (*)(ExtentReader&);

inline std::string describe_length(ExtentReader& words) {
  return "length " + std::to_string(words.word());
}

/// For a count and as many keys. `Spell` reads one and gives it as it stands in a path.
template <Describe Spell>
std::string describe_keys(ExtentReader& words) {
  std::string keys;
  for (std::size_t left = words.count(); left > 0; --left) {
    keys.append(keys.empty() ? "the keys " : ", ").append(Spell(words));
  }
  return keys.empty() ? "no keys" : keys;
}

inline std::string in_quotes(std::string_view text) {
  std::string result{'"'};
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') result += '\\';
    result += letter;
  }
  return result += '"';
}

/// Where things lie: `past[2].key`, `features["age"]`, `[1]`, or nothing for the bundle itself.
struct Paths {
  struct Item {
    std::size_t first_word;
    Describe describe;
  };

  std::vector<std::string> leaves;
  std::vector<std::string> extents;  ///< One for each word.
  std::vector<Item> items;           ///< One for each word.
  std::vector<std::string> empty;    ///< Of each container without elements, and each `None`.
};

struct ExtentDifference {
  std::string path, given, expected;
};

/// The first item in which two bundles of one type differ; there must be one. `paths` may be those
/// of either.
inline ExtentDifference first_difference(const Paths& paths, c10::IntArrayRef given,
                                         c10::IntArrayRef expected) {
  std::size_t i = 0;
  while (given[i] == expected[i]) ++i;
  const auto describe = [&item = paths.items[i]](c10::IntArrayRef extents) {
    ExtentReader words{extents.data() + item.first_word};
    return item.describe(words);
  };
  return {paths.extents[i], describe(given), describe(expected)};
}

inline std::string keyed_path(const std::string& parent, const std::string& key) {
  return parent + '[' + key + ']';
}

inline std::string child_path(const std::string& parent, std::size_t position,
                              std::string_view name = {}) {
  if (name.empty()) return keyed_path(parent, std::to_string(position));
  return parent + (parent.empty() ? "" : ".") + std::string{name};
}

/// Fills in `Paths`, item by item.
struct PathWriter {
  ExtentReader words;
  Paths paths;

  /// Passes over the next item, and gives a reader at its start.
  ExtentReader take(const std::string& path, Describe describe) {
    const ExtentReader start = words;
    (void)describe(words);
    const Paths::Item item{paths.items.size(), describe};
    for (const std::int64_t* word = start.next; word != words.next; ++word) {
      paths.extents.push_back(path);
      paths.items.push_back(item);
    }
    return start;
  }

  std::size_t take_length(const std::string& path) {
    const std::size_t length = take(path, &describe_length).count();
    if (length == 0) paths.empty.push_back(path);
    return length;
  }

  /// Gives the path of each entry.
  template <Describe Spell>
  std::vector<std::string> take_keys(const std::string& path) {
    ExtentReader keys = take(path, &describe_keys<Spell>);
    std::vector<std::string> entries(keys.count());
    for (std::string& entry : entries) entry = keyed_path(path, Spell(keys));
    if (entries.empty()) paths.empty.push_back(path);
    return entries;
  }
};

}  // namespace reprise::detail
