#pragma once

// A graph that writes state cannot be launched before the body has confirmed its operators, so the
// device would be idle for all the time that following takes. A long script is therefore cut into
// pieces. The device works on each piece while the host follows the next one.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "reprise/script/script.hpp"

namespace reprise::detail {

/// For each operator, how many bytes a cut right after it would copy from one graph to the next.
/// That is `SIZE_MAX` where the script must not be cut.
inline std::vector<std::size_t> costs_of_cuts(const Script& script) {
  constexpr std::size_t overhead_of_copy = 4096;
  std::vector<std::size_t> costs(script.ops.size());
  const auto add = [&](std::size_t op, std::size_t bytes) {
    costs[op] = bytes > SIZE_MAX - costs[op] ? SIZE_MAX : costs[op] + bytes;
  };
  for (const ScriptTensor& tensor : script.tensors) {
    if (tensor.role != ScriptTensor::Role::made) continue;
    const bool views_outside = script.tensors[tensor.base].role != ScriptTensor::Role::made;
    const std::size_t bytes =
        c10::multiply_integers(tensor.layout.sizes) * tensor.layout.dtype.itemsize();
    for (std::size_t op = tensor.op; op < tensor.last_use && op < costs.size(); ++op)
      add(op, views_outside ? SIZE_MAX : bytes + overhead_of_copy);
  }
  int open_clauses = 0;
  for (std::size_t op = 0; op < costs.size(); ++op) {
    if (const Routine* routine = script.ops[op].callee.routine()) open_clauses += routine->nests;
    if (open_clauses > 0) add(op, SIZE_MAX);
  }
  return costs;
}

/// The operators after which `script` is to be cut, if that pays. Where much would have to be
/// copied, the kernels take so long that following hardly shows.
inline std::vector<std::size_t> cuts_into_pieces(const Script& script) {
  constexpr std::size_t fewest_ops = 128;
  constexpr std::size_t most_bytes = std::size_t{256} << 10U;
  const std::size_t size = script.ops.size();
  if (size < fewest_ops || script.level != Level::above_autograd ||
      std::ranges::none_of(script.ops, &Op::writes_state) ||
      std::ranges::any_of(script.tensors, &ScriptTensor::is_tracked_result)) {
    return {};
  }
  const std::vector<std::size_t> costs = costs_of_cuts(script);
  std::vector<std::size_t> cuts;
  // Each cut costs about 15 microseconds, so more of them have measured slower.
  for (const double part : {0.25, 0.6}) {
    const auto at = [&](double factor) {
      return costs.begin() + static_cast<std::ptrdiff_t>(factor * part * static_cast<double>(size));
    };
    const auto best = std::min_element(at(0.8), at(1.2));
    if (*best <= most_bytes) cuts.push_back(static_cast<std::size_t>(best - costs.begin()));
  }
  return cuts;
}

}  // namespace reprise::detail
