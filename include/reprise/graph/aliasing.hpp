#pragma once

// A graph works on copies of its inputs, so it cannot see one argument change through another.

#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <vector>

#include "reprise/graph/signature.hpp"

namespace reprise::detail {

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

  [[nodiscard]] bool overlaps(Range range) const {
    const auto next = std::partition_point(ranges_.begin(), ranges_.end(),
                                           [&](Range other) { return other.end <= range.begin; });
    return next != ranges_.end() && next->overlaps(range);
  }

 private:
  std::vector<Range> ranges_;
};

/// Whether two tensors may share an element. Column blocks of one matrix do not.
inline bool may_share(const at::Tensor& a, const at::Tensor& b) {
  const Range first = range_of(a);
  const Range second = range_of(b);
  if (!first.overlaps(second)) return false;
  if (a.dim() == 0 || b.dim() == 0) return true;
  // If both repeat with one period, it is enough that they keep apart within it.
  const auto period = static_cast<std::uintptr_t>(a.stride(0) * a.element_size());
  if (period == 0 || period != static_cast<std::uintptr_t>(b.stride(0) * b.element_size())) {
    return true;
  }
  const std::uintptr_t width_a = first.size() - ((a.size(0) - 1) * period);
  const std::uintptr_t width_b = second.size() - ((b.size(0) - 1) * period);
  const std::uintptr_t shift = (second.begin % period + period - first.begin % period) % period;
  return shift < width_a || shift + width_b > period;
}

[[noreturn, gnu::cold]] inline void refuse_overlap(const std::string& name,
                                                   const std::string& other) {
  raise(Errc::invalid_argument, name, " shares memory with ", other,
        ", and one of them is written; pass a clone, or make it InPlace");
}

inline void require_distinct_elements(const at::Tensor& tensor, const Signature& signature,
                                      std::size_t index) {
  if (at::has_internal_overlap(tensor) != at::MemOverlap::Yes && !tensor.is_conj() &&
      !tensor.is_neg()) {
    return;
  }
  raise(Errc::invalid_argument, signature.name(index),
        " is written, but is an expanded or conjugated view; pass a tensor of its own");
}

}  // namespace reprise::detail
