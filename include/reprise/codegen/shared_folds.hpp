#pragma once

// A norm has a result for each element, and others for each row, such as the mean that its backward
// pass needs. Those are loops of different shapes, and each would compute the folds for itself. So
// before a kernel is generated, the loops for the rows join the one for the elements.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/codegen/folds.hpp"

namespace reprise::detail {

/// `host` with the stores of `guest`, if that has one element for each row of the host, and if the
/// two have folds in common.
inline std::optional<Loop> hosting(Loop host, Loop guest) {
  if (guest.elements() == 1) {
    guest.shape.clear();
    guest.for_each_view([](View& view) { view.strides.clear(); });
  }
  for (std::size_t d = 0; d < host.shape.size(); ++d) {
    if ((outer_dimensions(host) >> d & 1U) == 0) {
      guest.shape.insert(guest.shape.begin() + d, host.shape[d]);
      guest.for_each_view([&](View& view) { view.strides.insert(view.strides.begin() + d, 0); });
    }
    const std::int64_t inner = std::min(host.shape[d], guest.shape[d]);
    Loop& coarser = host.shape[d] > inner ? host : guest;
    if (coarser.shape[d] % inner != 0) return std::nullopt;
    if (coarser.shape[d] > inner) coarser.split(d, inner);
  }
  for (Store& store : guest.stores) store.is_for_row = true;
  const std::size_t folds = folds_of(host).size();
  host.absorb(guest);
  tidy_terms(host);
  if (folds_of(host).size() > folds) return std::nullopt;
  return host;
}

/// The same work in fewer loops, where that computes fewer folds.
inline std::vector<Loop> with_shared_folds(std::vector<Loop> loops) {
  const auto reduces = [](const Loop& loop) {
    return loop.has(Term::Kind::fold) && !has_dots(loop) && !has_attention(loop);
  };
  for (std::size_t host = 0; host < loops.size(); ++host) {
    if (!reduces(loops[host])) continue;
    const std::int64_t rows = count_of(loops[host].shape, outer_dimensions(loops[host]));
    for (std::size_t guest = loops.size(); rows < loops[host].elements() && guest-- > 0;) {
      if (loops[guest].elements() != rows || !reduces(loops[guest])) continue;
      std::optional<Loop> both = hosting(loops[host], loops[guest]);
      if (!both) continue;
      loops[host] = *std::move(both);
      loops.erase(loops.begin() + static_cast<std::ptrdiff_t>(guest));
      if (guest < host) --host;
    }
  }
  return loops;
}

}  // namespace reprise::detail
