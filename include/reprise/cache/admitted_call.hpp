#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "reprise/buckets/buckets.hpp"
#include "reprise/cache/counts.hpp"
#include "reprise/cache/key.hpp"
#include "reprise/cache/patience.hpp"

namespace reprise::detail {

/// A call of a `Graphed` whose inputs have been checked and fitted to their buckets.
struct AdmittedCall {
  Flat& in;
  c10::Device device = c10::kCPU;
  std::shared_ptr<const BucketPlan> plan{};
  Fit fit{};
  Views views{};
  CacheKey key{};
  HostWords host_words{};
  /// Why it runs plainly, if it does. A call inside a capture is not counted.
  std::optional<Why> why{};
  /// No graph has had a part in it.
  bool is_eager = true;
  Patience patience{};
  /// For the plain graphs that it has launched.
  std::vector<Unfinished> unfinished{};

  /// The key without its buckets.
  [[nodiscard]] c10::IntArrayRef family() const {
    return {key.data(), key.size() - fit.buckets.size() - fit.lengths.size()};
  }
};

}  // namespace reprise::detail
