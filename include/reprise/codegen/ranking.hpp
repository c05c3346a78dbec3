#pragma once

// Picks a few tactics out of many, by estimates of their times.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "reprise/codegen/card.hpp"
#include "reprise/codegen/kernel.hpp"

namespace reprise::detail {

inline double real(std::int64_t n) { return static_cast<double>(n); }

/// How much longer a kernel takes if its clusters do not all fit at once. A cluster has to lie
/// within one part of the card, so large ones leave some processors unused.
inline double crowding(std::int64_t blocks, std::int64_t cluster, std::int64_t resident,
                       const Card& card) {
  return cluster > 2 && 11 * blocks > 10 * resident * card.processors ? 1.4 : 1;
}

/// What a kernel with tensor cores costs in a graph beyond the `microseconds` that it takes when it
/// follows itself. Each processor that it takes is one where the next kernel cannot start early.
/// And unlike a pipeline, a kernel of small tiles does not load its weights while it waits. The two
/// factors come from swapping the tactics of whole models on an H200.
inline double hidden_cost(const Tactic& tactic, std::int64_t blocks, double microseconds,
                          std::int64_t processors) {
  const double occupancy = 0.5 * std::min(1.0, real(blocks) / real(processors));
  return occupancy + (tactic.tiling ? 0.15 * microseconds : 0);
}

class Ranking {
 public:
  /// Tactics of one `family` are so alike that only the best of them is worth timing.
  void add(double cycles, Shape family, Tactic tactic) {
    entries_.push_back({cycles, std::move(family), std::move(tactic)});
  }

  /// The best comes first.
  [[nodiscard]] std::vector<Tactic> best(std::size_t most) && {
    std::ranges::stable_sort(entries_, {}, &Entry::cycles);
    std::vector<Shape> families;
    std::vector<Tactic> chosen;
    for (const Entry& entry : entries_) {
      if (chosen.size() == most) break;
      if (std::ranges::count(families, entry.family) > 0) continue;
      families.push_back(entry.family);
      chosen.push_back(entry.tactic);
    }
    return chosen;
  }

 private:
  struct Entry {
    double cycles;
    Shape family;
    Tactic tactic;
  };

  std::vector<Entry> entries_;
};

}  // namespace reprise::detail
