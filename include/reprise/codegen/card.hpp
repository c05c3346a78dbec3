#pragma once

#include <algorithm>
#include <cstdint>

namespace reprise::detail {

/// What the choice of kernels needs to know of a GPU. The device itself is asked for all of it.
struct Card {
  /// The compute capability, such as 90.
  int architecture;
  std::int64_t processors;
  /// The most shared memory that one block can have.
  std::int64_t shared_bytes;
  /// Whether the blocks of a kernel can form clusters.
  bool clusters;
  /// How many times as fast float32 is as float64.
  int float64_slowdown;

  /// Adding floats in float64 costs little on the cards that are made for it. Most others are 32 or
  /// 64 times as slow at it.
  [[nodiscard]] bool has_fast_float64() const { return float64_slowdown <= 4; }

  /// Whether tensor cores can multiply elements of `item` bytes. `in_full` rules out TF32, so
  /// floats have to go through the instructions for float64.
  [[nodiscard]] bool has_tensor_cores(std::int64_t item, bool in_full) const {
    if (item == 2 || (item == 4 && !in_full)) return architecture >= 80;
    return architecture >= 90 && (item == 8 || has_fast_float64());
  }

  /// What a generated kernel may use. Where a card has more, a second block gets the rest.
  [[nodiscard]] std::int64_t shared_budget() const {
    return std::min<std::int64_t>(shared_bytes, 96 << 10);
  }
};

}  // namespace reprise::detail
