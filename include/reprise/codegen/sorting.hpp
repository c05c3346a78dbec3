#pragma once

// Describes a loop to templates/sorting.hpp, which defines the words "key" and "head".

#include <algorithm>
#include <cstdint>
#include <utility>

#include "reprise/codegen/emitter.hpp"

namespace reprise::detail {

inline constexpr std::int64_t sorting_threads = 1024;

/// A block has counters for this many keys in its shared memory.
inline std::int64_t keys_in_block(std::int64_t keys) {
  return std::min<std::int64_t>(256, ceil_div(keys + 1, 32));
}

/// Whether the kernel takes less than about half a millisecond. Each block reads all the indices.
inline bool suits_sorting(std::int64_t keys, std::int64_t indices) {
  return ceil_div(keys + 1, keys_in_block(keys)) * indices <= 500'000'000;
}

inline PlannedLoop plan_sorting(const Loop& loop, Formulas& formulas) {
  const Term& fold = *folds_of(loop)[0];
  const auto keys = static_cast<std::int64_t>(fold.bits);
  const std::int64_t each = keys_in_block(keys);
  const std::uint32_t key = fold.operands[0];
  Emitter emit{loop, formulas};
  emit.constants({{"threads", sorting_threads},
                  {"count", count_of(fold.view.extents)},
                  {"keys", keys},
                  {"keys_in_block", each}});
  emit.placement("place", fold.view.extents);
  emit.line("static int* lists(const uint64_t* word) { return reinterpret_cast<int*>(",
            emit.base_of_store(0), "); }");
  emit.evaluation("static void find_key(const uint64_t* word, int& key", {key},
                  {emit.load_set("Loads", loads_for(loop, key), {})},
                  [&] { emit.line("key = v", key, ";"); });
  const std::int64_t counters = (((sorting_threads / 32) + 1) * each) + 1;
  return std::move(emit).finish("sorting", ceil_div(keys + 1, each), 4 * counters);
}

}  // namespace reprise::detail
