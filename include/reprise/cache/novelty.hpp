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
  return {Errc::limit_exceeded,
          "capturing graphs would take more time than they save, because " + cause,
          std::move(remedy)};
}

/// The first thing in which the `key` of `in` differs from that `before` it, and how to keep that
/// from needing a graph of its own. Both are without buckets.
[[gnu::cold]] inline Obstacle what_varies(c10::IntArrayRef key, c10::IntArrayRef before,
                                          HostWords host, const Flat& in, const Paths& paths) {
  const auto at = static_cast<std::size_t>(std::ranges::mismatch(key, before).in1 - key.begin());
  const char* const prepare = "keep that the same, or call Graphed::prepare once in each state";
  if (at < host.of_key) {
    return too_costly("GraphedOptions::key keeps changing",
                      "pass what changes often as a reprise::Value or a tensor");
  }
  if (at <= host.all)
    return too_costly("the train() flags of GraphedOptions::modules vary", prepare);

  CacheKey words(host.all);
  std::vector<KeyPart> parts;
  append_call(words, in, nullptr, {}, &parts);
  const KeyPart part =
      *std::prev(std::ranges::upper_bound(parts, at, {}, [](KeyPart each) { return each.begin; }));
  const std::size_t word = at - part.begin;
  const auto name = [&] { return field_name("input", paths.leaves[part.leaf]); };
  switch (part.kind) {
    case KeyPart::modes:
      return too_costly(
          word == 0 ? "grad mode, autocast or another setting of libtorch varies"
                    : "the set of weights that require grad, or that have a gradient, varies",
          prepare);
    case KeyPart::extents: {
      ExtentReader item{in.extents.data() + paths.items[word].first_word};
      return too_costly(
          c10::str(field_name("input", paths.extents[word]), " varies, and now has ",
                   paths.items[word].describe(item)),
          "pass a number that changes often as a reprise::Value, and a list of varying length as "
          "one tensor. If there are only a few variants, give Graphed::prepare an example of each");
    }
    case KeyPart::type:
      return too_costly("the dtype, rank or device of " + name() + " varies",
                        "convert it to one dtype, rank and device before the call");
    case KeyPart::sizes:
      return too_costly(
          c10::str("dimension ", word, " of ", name(), " varies"),
          in.leaves[part.leaf].kind == LeafKind::in_place
              ? "pass the whole tensor as a cache of fixed length, and have Buckets::by narrow it"
              : c10::str("if that is the size of a request, pad it to a few sizes with "
                         "GraphedOptions::buckets. ",
                         growing_cache_remedy));
    case KeyPart::layout:
      return too_costly("the strides or the alignment of " + name() + " vary",
                        "pass its clone(at::MemoryFormat::Contiguous)");
    case KeyPart::place:
      return too_costly(name() + " is InPlace, and its address or strides vary",
                        "pass the same tensor in each call. To work on several caches, keep them "
                        "all in that tensor, and pass an index that says which part to use");
    case KeyPart::buckets:
      break;
  }
  return too_costly("the calls fall into many buckets",
                    "give Graphed::prepare an example of each, or list fewer sizes");
}

}  // namespace reprise::detail
