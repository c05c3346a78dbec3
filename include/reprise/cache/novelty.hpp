#pragma once

// How a new kind of call differs from the one before it.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <utility>

#include "reprise/cache/key.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// Whether many numbers of a key have changed, each in its own way, as the sizes of ragged tables
/// do. Such a key is unlikely ever to come again.
inline bool is_scattered(c10::IntArrayRef key, c10::IntArrayRef before) {
  constexpr std::size_t few = 4;
  std::set<std::pair<std::int64_t, std::int64_t>> changes;
  for (std::size_t i = 0; key.size() == before.size() && i < key.size() && changes.size() <= few;
       ++i) {
    if (key[i] != before[i]) changes.emplace(key[i], before[i]);
  }
  return changes.size() > few;
}

/// The first thing in which the `key` of `in` differs from that `before` it, and how to keep that
/// from needing a graph of its own. Both are without buckets.
[[gnu::cold]] inline Obstacle what_varies(c10::IntArrayRef key, c10::IntArrayRef before,
                                          HostWords host, const Flat& in, const Paths& paths) {
  const auto found = [](std::string subject, std::string remedy) {
    return Obstacle{Errc::limit_exceeded, std::move(subject), std::move(remedy)};
  };
  const auto at = static_cast<std::size_t>(std::ranges::mismatch(key, before).in1 - key.begin());
  if (at < host.of_key) {
    return found("GraphedOptions::key keeps changing",
                 "pass what changes often as a reprise::Value or a tensor");
  }
  if (at <= host.all + 1) {
    return found(at <= host.all ? "the flags of the modules vary" : "grad mode or autocast varies",
                 "capture for each with Graphed::prepare");
  }
  std::size_t next = host.all + 2;
  if (const std::size_t word = at - next; word < in.extents.size()) {
    ExtentReader item{in.extents.data() + paths.items[word].first_word};
    return found(
        c10::str(field_name("input", paths.extents[word]), " varies, and now has ",
                 paths.items[word].describe(item)),
        "make a number that changes often a reprise::Value, and a list a tensor; for a few "
        "kinds, capture each with Graphed::prepare");
  }
  next += in.extents.size();
  for (std::size_t i = 0; i < in.leaves.size(); ++i) {
    const Leaf& leaf = in.leaves[i];
    if (leaf.kind == LeafKind::value) continue;
    const std::string name = field_name("input", paths.leaves[i]);
    if (at == next++)
      return found("the dtype, rank or device of " + name + " varies", "convert it first");
    if (!is_plain(*leaf.tensor)) continue;
    const auto rank = static_cast<std::size_t>(leaf.tensor->dim());
    const bool in_place = leaf.kind == LeafKind::in_place;
    if (at < next + rank) {
      return found(c10::str("dimension ", at - next, " of ", name, " varies"),
                   in_place
                       ? "pass all of it, and have Buckets::by narrow it"
                       : "pad it with GraphedOptions::buckets; or if it is a cache that "
                         "grows, pass a whole one as an InPlace, and have Buckets::by narrow it");
    }
    next += in_place ? (2 * rank) + 1 : rank;
    if (at < next) {
      return found(
          name + " is InPlace, and its address or strides vary",
          "keep all of them in one tensor, and pass which part to use as a Value or a table "
          "of pages");
    }
  }
  return found("there are many kinds of call", "capture each with Graphed::prepare");
}

}  // namespace reprise::detail
