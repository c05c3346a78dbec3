#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "reprise/cuda/stream_capture.hpp"
#include "reprise/optimize/frozen.hpp"
#include "reprise/program/program.hpp"
#include "reprise/script/input_effects.hpp"
#include "reprise/script/signature.hpp"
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
  /// As `Draws` takes them.
  std::vector<std::uint64_t> draws_at_pause{};
  std::vector<InputEffect> input_effects{};
};

}  // namespace reprise::detail
