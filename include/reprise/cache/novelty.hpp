#pragma once

// How a new kind of call differs from the one before it.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cache/key.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// Why calls run eagerly although the body could be captured.
inline Obstacle too_costly(const std::string& cause, std::string remedy) {
  return {Errc::limit_exceeded, "captures would take longer than they save, as " + cause,
          std::move(remedy)};
}

/// The first thing in which the `key` of `in` differs from that `before` it, and how to keep that
/// from needing a graph of its own. Both are without buckets.
[[gnu::cold]] inline Obstacle what_varies(c10::IntArrayRef key, c10::IntArrayRef before,
                                          HostWords host, const Flat& in, const Paths& paths) {
  const auto at = static_cast<std::size_t>(std::ranges::mismatch(key, before).in1 - key.begin());
  const char* const prepare = "capture for each with Graphed::prepare";
  if (at < host.of_key) {
    return too_costly("GraphedOptions::key keeps changing",
                      "pass what changes often as a reprise::Value or a tensor");
  }
  if (at <= host.all) return too_costly("the flags of the modules vary", prepare);

  CacheKey words(host.all);
  std::vector<KeyPart> parts;
  append_call(words, in, nullptr, {}, &parts);
  const KeyPart part =
      *std::prev(std::ranges::upper_bound(parts, at, {}, [](KeyPart each) { return each.begin; }));
  const std::size_t word = at - part.begin;
  const auto name = [&] { return field_name("input", paths.leaves[part.leaf]); };
  switch (part.kind) {
    case KeyPart::modes:
      return too_costly(word == 0 ? "grad mode, autocast or another setting of libtorch varies"
                                  : "it varies which weights require grad, or have a gradient",
                        prepare);
    case KeyPart::extents: {
      ExtentReader item{in.extents.data() + paths.items[word].first_word};
      return too_costly(
          c10::str(field_name("input", paths.extents[word]), " varies, and now has ",
                   paths.items[word].describe(item)),
          "make a number that changes often a reprise::Value, and a list a tensor; for a few "
          "kinds, capture each with Graphed::prepare");
    }
    case KeyPart::type:
      return too_costly("the dtype, rank or device of " + name() + " varies", "convert it first");
    case KeyPart::sizes:
      return too_costly(
          c10::str("dimension ", word, " of ", name(), " varies"),
          in.leaves[part.leaf].kind == LeafKind::in_place
              ? "pass all of it, and have Buckets::by narrow it"
              : "pad it with GraphedOptions::buckets; or if it is a cache that "
                "grows, pass a whole one as an InPlace, and have Buckets::by narrow it");
    case KeyPart::layout:
      return too_costly("the strides or the alignment of " + name() + " vary",
                        "pass a contiguous clone");
    case KeyPart::place:
      return too_costly(
          name() + " is InPlace, and its address or strides vary",
          "keep all of them in one tensor, and pass which part to use as a Value or a table "
          "of pages");
    case KeyPart::buckets:
      break;
  }
  return too_costly("there are many kinds of call", "capture each with Graphed::prepare");
}

}  // namespace reprise::detail
