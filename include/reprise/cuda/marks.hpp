#pragma once

// A graph is captured as if each loop ran once and each `cond` took both branches. Empty nodes mark
// where those *clauses* begin and end, and become conditional nodes only when it is instantiated.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "reprise/cuda/topology.hpp"

namespace reprise::detail {

struct Mark {
  /// A loop has `loop` and `end`, and a `cond` has `cond`, `otherwise` and `end`.
  enum class Kind : std::uint8_t { loop, cond, otherwise, end };

  /// Where the graph reads a generator's offset, and how far its draws have come from there.
  struct Position {
    std::int64_t* offset;
    std::uint64_t reached;
  };

  struct Copy {
    void* to;
    const void* from;
    std::size_t bytes;
  };
  static constexpr std::size_t most_copies = 15;

  Kind kind = Kind::end;
  /// The bool that decides here, if one does.
  const void* predicate = nullptr;
  /// Of a `loop`: where it counts its iterations, and how many it may have.
  std::int64_t* count = nullptr;
  std::int64_t most = 1;
  /// Set if these are all that the branch which ends here does, and they may as well come before
  /// the other branch, which overwrites them.
  std::optional<std::vector<Copy>> copies{};
  NodeId node = 0;
  /// One for each of the graph's generators.
  std::vector<Position> positions{};

  [[nodiscard]] bool opens() const { return kind <= Kind::cond; }
  /// How many more loops and `cond`s are open after it.
  [[nodiscard]] int nests() const { return (opens() ? 1 : 0) - (kind == Kind::end ? 1 : 0); }
  /// During a capture, a mark has no position for a generator that is first used after it.
  [[nodiscard]] std::uint64_t reached(std::size_t generator) const {
    return generator < positions.size() ? positions[generator].reached : 0;
  }
};

/// The index of the mark that ends the clause after `marks[first]`.
inline std::size_t end_of_clause(std::span<const Mark> marks, std::size_t first) {
  std::size_t at = first + 1;
  for (int depth = 0; depth > 0 || marks[at].opens(); ++at) depth += marks[at].nests();
  return at;
}

/// Whether only the device knows how far a `generator` has come after `marks`: a clause has drawn
/// from it, or one is still open.
inline bool shifts_draws(std::span<const Mark> marks, std::size_t generator) {
  int depth = 0;
  for (std::size_t i = 0; i < marks.size(); ++i) {
    if (depth > 0 && marks[i].reached(generator) != marks[i - 1].reached(generator)) return true;
    depth += marks[i].nests();
  }
  return depth > 0;
}

/// So many calls can each take this many offsets that a process never runs out of them.
inline constexpr std::uint64_t most_repeated_draws = std::uint64_t{1} << 36U;

/// How much further than the captured run the loops among `marks` may take a `generator`.
inline std::uint64_t repeated_draws(std::span<const Mark> marks, std::size_t generator) {
  struct Open {
    std::uint64_t start;
    std::uint64_t repeats;
    std::uint64_t more = 0;
  };
  std::vector<Open> open{{0, 0}};
  for (const Mark& mark : marks) {
    const std::uint64_t now = mark.reached(generator);
    if (mark.opens())
      open.push_back({now, static_cast<std::uint64_t>(std::max<std::int64_t>(mark.most, 1) - 1)});
    if (mark.kind != Mark::Kind::end) continue;
    const auto [start, repeats, more] = open.back();
    open.pop_back();
    const std::uint64_t once = now - std::min(now, start) + more;
    const bool too_many = once > 0 && repeats > most_repeated_draws / once;
    open.back().more =
        too_many ? most_repeated_draws
                 : std::min(most_repeated_draws, open.back().more + more + (repeats * once));
  }
  return open.front().more;
}

}  // namespace reprise::detail
