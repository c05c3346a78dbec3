#pragma once

// Which tensors share memory.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/torch/extent.hpp"

namespace reprise::detail {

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

/// A tensor, and its position among the inputs or outputs.
struct Numbered {
  const at::Tensor* tensor;
  std::size_t index;
};
using NumberedTensors = c10::SmallVector<Numbered, 8>;

/// Calls `visit` with the indices of each tensor of `a` and each of `b` that may share an element,
/// for as long as it returns true. A pair may come more than once. Only tensors whose spans overlap
/// are compared, so one search for many tensors is far quicker than a search for each.
inline void for_each_shared(c10::ArrayRef<Numbered> a, c10::ArrayRef<Numbered> b,
                            c10::function_ref<bool(std::size_t, std::size_t)> visit) {
  if (a.empty() || b.empty()) return;
  struct Span {
    Range range;
    const Numbered* owner;
    std::size_t side;
  };
  using Spans = c10::SmallVector<Span, 16>;
  Spans spans;
  for (const Numbered& item : a) spans.push_back({range_of(*item.tensor), &item, 0});
  for (const Numbered& item : b) spans.push_back({range_of(*item.tensor), &item, 1});
  const auto by_begin = [](const Span& x, const Span& y) { return x.range.begin < y.range.begin; };
  std::sort(spans.begin(), spans.end(), by_begin);

  const auto period_of = [](const Span& span) -> std::uintptr_t {
    const at::Tensor& tensor = *span.owner->tensor;
    return tensor.dim() == 0 ? 0 : tensor.stride(0) * tensor.element_size();
  };
  for (auto* next = spans.begin(); next != spans.end();) {
    Spans group{*next};
    for (std::uintptr_t end = next++->range.end; next != spans.end() && next->range.begin < end;) {
      end = std::max(end, next->range.end);
      group.push_back(*next++);
    }
    // The column blocks of one matrix all overlap in memory, but not within a row.
    const std::uintptr_t period = period_of(group.front());
    const auto repeats = [&](const Span& span) {
      return period_of(span) == period && span.owner->tensor->size(0) > 1;
    };
    if (period != 0 && group.size() > 8 && std::all_of(group.begin(), group.end(), repeats)) {
      for (std::size_t i = 0, count = group.size(); i < count; ++i) {
        Span span = group[i];
        const std::uintptr_t begin = span.range.begin % period;
        span.range = {begin,
                      begin + span.range.size() - ((span.owner->tensor->size(0) - 1) * period)};
        group[i] = span;
        if (span.range.end > period)
          group.push_back({{0, span.range.end - period}, span.owner, span.side});
      }
      std::sort(group.begin(), group.end(), by_begin);
    }
    std::array<Spans, 2> open;
    for (const Span& span : group) {
      Spans& others = open.at(1 - span.side);
      others.erase(std::remove_if(others.begin(), others.end(),
                                  [&](const Span& s) { return s.range.end <= span.range.begin; }),
                   others.end());
      for (const Span& other : others) {
        const Numbered& x = *(span.side == 0 ? span : other).owner;
        const Numbered& y = *(span.side == 0 ? other : span).owner;
        if (may_share(*x.tensor, *y.tensor) && !visit(x.index, y.index)) return;
      }
      open.at(span.side).push_back(span);
    }
  }
}

/// The indices of a tensor of `a` and one of `b` that may share an element. With `same_bundle`,
/// equal indices do not count.
inline std::optional<std::pair<std::size_t, std::size_t>> find_shared(c10::ArrayRef<Numbered> a,
                                                                      c10::ArrayRef<Numbered> b,
                                                                      bool same_bundle) {
  std::optional<std::pair<std::size_t, std::size_t>> found;
  for_each_shared(a, b, [&](std::size_t i, std::size_t j) {
    if (!same_bundle || i != j) found = {i, j};
    return !found;
  });
  return found;
}

}  // namespace reprise::detail
