#pragma once

// Times one way to run a group, with the caches as they are in the real graph. There a kernel finds
// its inputs in the L2 cache, since the kernels before it have just written them. Its weights are
// in the cache only if all the weights of the program fit.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "reprise/codegen/card.hpp"
#include "reprise/cuda/stopwatch.hpp"
#include "reprise/optimize/rehearsal.hpp"

namespace reprise::detail {

/// The bytes that have to pass through the cache to evict the weights, or 0 if those would stay.
inline std::int64_t eviction_bytes(const Program& program, const Card& card) {
  std::map<const void*, std::size_t> weights;
  for (const Operation& operation : program) {
    for (const Loop& loop : operation.statements) {
      for (const Term& term : loop.terms) {
        if (term.view.is_constant)
          weights[term.view.storage] = range_of(loop.shape, term.view).size();
      }
    }
  }
  std::int64_t bytes = 0;
  for (const auto& [storage, size] : weights) bytes += static_cast<std::int64_t>(size);
  // Large cards keep what all processors read in both halves of their cache.
  return bytes > card.cache_bytes / 2 ? 3 * card.cache_bytes / 2 : 0;
}

/// Gives a function that enqueues the work on the memory that the rehearsal has now.
using Binder = c10::function_ref<std::function<void()>(Rehearsal&)>;

/// In microseconds. With an `eviction`, each launch gets a copy of the weights that no recent
/// launch has used. The host waits.
[[gnu::cold]] inline double time_on(Sampler& sampler, Rehearsal& rehearsal, std::int64_t eviction,
                                    Binder bind) {
  std::vector<std::function<void()>> turns{bind(rehearsal)};
  const auto bytes = static_cast<std::int64_t>(rehearsal.constant_bytes());
  if (eviction == 0 || bytes == 0) return device_time(turns[0]);
  while (std::ssize(turns) < std::min<std::int64_t>(launches_in_round, ceil_div(eviction, bytes))) {
    rehearsal.move_constants();
    turns.push_back(bind(rehearsal));
  }
  const at::Tensor other = sampler.context().scratch(eviction, sampler.device()).view(at::kFloat);
  std::size_t turn = 0;
  return device_time([&] { turns[turn++ % turns.size()](); }, [&] { (void)other.sum(); });
}

}  // namespace reprise::detail
