#pragma once

#include <algorithm>
#include <cstdint>

namespace reprise::detail {

/// What the choice of kernels needs to know of a GPU. The device itself is asked for all of it.
struct Card {
  /// The shared memory that the system takes for each block.
  static constexpr std::int64_t reserved_bytes = 1024;

  /// The compute capability, such as 90.
  int architecture;
  std::int64_t processors;
  /// The most shared memory that one block can have.
  std::int64_t shared_bytes;
  /// Whether the blocks of a kernel can form clusters.
  bool clusters;
  /// How many times as fast float32 is as float64.
  int float64_slowdown;
  /// The size of the L2 cache.
  std::int64_t cache_bytes = 0;

  /// Adding floats in float64 costs little on the cards that are made for it. Most others are 32 or
  /// 64 times as slow at it.
  [[nodiscard]] bool has_fast_float64() const { return float64_slowdown <= 4; }

  /// Whether tensor cores can multiply elements of `item` bytes. `in_full` rules out TF32, so
  /// floats have to go through the instructions for float64.
  [[nodiscard]] bool has_tensor_cores(std::int64_t item, bool in_full) const {
    if (item == 2 || (item == 4 && !in_full)) return architecture >= 80;
    return architecture >= 90 && (item == 8 || has_fast_float64());
  }

  /// Whether it has the tensor memory accelerator and `wgmma`. Only Hopper has the latter.
  [[nodiscard]] bool has_pipelines() const { return architecture == 90; }

  /// The shared memory that each of this many `blocks` can have in one processor.
  [[nodiscard]] std::int64_t shared_share(std::int64_t blocks) const {
    return ((shared_bytes + reserved_bytes) / blocks / 1024 * 1024) - reserved_bytes;
  }

  /// How many blocks fit into one processor at once, if each thread takes these `registers`.
  [[nodiscard]] std::int64_t resident_blocks(std::int64_t warps, std::int64_t registers,
                                             std::int64_t shared) const {
    const std::int64_t warps_in_quarter = registers > 255 ? 0 : 512 / ((registers + 7) / 8 * 8);
    return std::min({4 * warps_in_quarter / warps, 64 / warps,
                     (shared_bytes + reserved_bytes) / (shared + reserved_bytes)});
  }
};

}  // namespace reprise::detail
