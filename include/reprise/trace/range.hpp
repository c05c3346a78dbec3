#pragma once

#include <cstddef>
#include <cstdint>

namespace reprise::detail {

/// The addresses from `begin` up to, but not including, `end`.
struct Range {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  [[nodiscard]] constexpr bool empty() const noexcept { return end <= begin; }
  [[nodiscard]] constexpr std::size_t size() const noexcept { return empty() ? 0 : end - begin; }

  /// Whether some address is in both, so never with an empty range.
  [[nodiscard]] constexpr bool overlaps(Range other) const noexcept {
    return begin < other.end && other.begin < end && !empty() && !other.empty();
  }
  [[nodiscard]] constexpr bool contains(Range other) const noexcept {
    return begin <= other.begin && other.end <= end;
  }

  friend constexpr bool operator==(Range, Range) = default;
};

}  // namespace reprise::detail
