#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace reprise {

/// Whether independent operators run side by side.
enum class Overlap : std::uint8_t {
  automatic,  ///< Time both forms and keep the faster.
  on,
  off,
};

/// How far results may differ from those of the eager call.
enum class Numerics : std::uint8_t {
  exact,  ///< Every bit is eager's.
  fast,   ///< Rounding may differ, precision may not.
};

/// Whether a graph may stop for an operator that makes the host wait, and go on after it.
enum class Breaks : std::uint8_t {
  automatic,  ///< `capture` refuses, `graphed` and `train_step` allow.
  allow,
  refuse,
};

struct CaptureOptions {
  Overlap overlap = Overlap::automatic;
  /// Compare replays with an eager run before `capture` returns.
  bool verify = true;
  /// Undo what warming up wrote. Off, nothing is copied, and a body that writes to outside memory
  /// has done so several times; it is then neither verified nor timed.
  bool rollback = true;
  /// Further tensors to roll back: those that raw kernels write.
  std::vector<at::Tensor> state{};
  /// The most device memory that overlap and fusion may add, in bytes.
  std::size_t overlap_memory = std::size_t{256} << 20U;
  /// Merge operators into fewer kernels. `GraphCapture` never does. The next two need it.
  bool fuse = true;
  Numerics numerics = Numerics::exact;
  /// Tensors that the body only reads seldom change, so work on them alone is done ahead.
  bool freeze = false;
  Breaks breaks = Breaks::automatic;
};

/// A graph with more nodes than this stays a chain.
inline constexpr std::size_t overlap_node_limit = 16384;

}  // namespace reprise
