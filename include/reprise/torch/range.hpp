#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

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

/// Ranges of addresses, for quick tests of overlap.
class RangeSet {
 public:
  RangeSet() = default;
  explicit RangeSet(std::vector<Range> ranges) {
    std::sort(ranges.begin(), ranges.end(), [](Range a, Range b) { return a.begin < b.begin; });
    for (const Range& range : ranges) {
      if (range.empty()) continue;
      if (!ranges_.empty() && range.begin <= ranges_.back().end) {
        ranges_.back().end = std::max(ranges_.back().end, range.end);
      } else {
        ranges_.push_back(range);
      }
    }
  }

  [[nodiscard]] bool empty() const { return ranges_.empty(); }
  /// In order, and with gaps between them.
  [[nodiscard]] const std::vector<Range>& ranges() const { return ranges_; }

  [[nodiscard]] bool overlaps(Range range) const {
    const auto next = std::partition_point(ranges_.begin(), ranges_.end(),
                                           [&](Range other) { return other.end <= range.begin; });
    return next != ranges_.end() && next->overlaps(range);
  }

  [[nodiscard]] bool contains(Range range) const {
    const auto next = std::partition_point(ranges_.begin(), ranges_.end(),
                                           [&](Range other) { return other.end <= range.begin; });
    return range.empty() || (next != ranges_.end() && next->contains(range));
  }

  [[nodiscard]] RangeSet with(std::vector<Range> more) const {
    more.insert(more.end(), ranges_.begin(), ranges_.end());
    return RangeSet{std::move(more)};
  }

 private:
  std::vector<Range> ranges_;
};

}  // namespace reprise::detail
