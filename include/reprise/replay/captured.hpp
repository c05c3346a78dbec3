#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "reprise/cuda/stream_capture.hpp"
#include "reprise/program/program.hpp"
#include "reprise/replay/frozen.hpp"
#include "reprise/replay/guards.hpp"
#include "reprise/replay/input_effects.hpp"
#include "reprise/trace/attribution.hpp"

namespace reprise::detail {

/// All that a capture gives.
struct Captured {
  std::shared_ptr<Pool> pool;      // First: the tensors below are in it.
  std::shared_ptr<Frozen> frozen;  ///< Null without `freeze`.
  Tensors inputs;
  Tensors outputs;
  Signature output_signature;
  std::vector<Draw> draws;
  Record record;
  Graph graph;
  Attribution attribution;
  Program program{};  ///< Empty unless the run was to be fused.
  /// As `Draws` and `Segments` take them.
  std::vector<std::vector<std::uint64_t>> cuts{};
  Tensors host_outputs{};
  std::vector<InputEffect> input_effects{};
  Exits exits{};
};

}  // namespace reprise::detail
