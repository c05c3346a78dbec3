#pragma once

// What a warm-up run takes and gives.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/script/input_effects.hpp"
#include "reprise/script/signature.hpp"
#include "reprise/state/variation.hpp"
#include "reprise/torch/operators.hpp"
#include "reprise/torch/settings.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// One eager run, and what it left before that was undone.
struct Run {
  Record record;
  Bundled outputs;
  std::optional<Signature> output_signature;
  /// The copied inputs that it wrote to; the others are undefined.
  Tensors inputs;
  std::vector<InputEffect> input_effects;
  std::vector<at::Tensor> state;
  std::vector<std::pair<at::Generator, std::uint64_t>> draws;
  /// For each output, input and part of the state in turn, `Observed::unordered`.
  std::vector<bool> unordered;
  /// While padding is checked, the gradients that it has made. Some may be undefined.
  Tensors gradients;
  /// What outlives a call, or its first half, would be overwritten by the other graphs of a pool.
  bool needs_own_pool = false;

  [[nodiscard]] std::vector<bool> written() const {
    std::vector<bool> flags;
    for (const at::Tensor& input : inputs) flags.push_back(input.defined());
    return flags;
  }
  [[nodiscard]] bool is_random() const { return !draws.empty() || record.rnn_dropout; }
};

/// The relative error that other shapes, and so other kernels, can cause in this run.
inline double precision_of(const Record& record) {
  double precision = 0;
  for (const Buffer& buffer : record.buffers) {
    if (buffer.used && buffer.device.is_cuda()) {
      precision = std::max(precision, rounding_tolerance(buffer.dtype));
    }
  }
  // cuDNN multiplies floats with ten bits of mantissa by default, and cuBLAS on request.
  const auto reduced = [](const Step& step) {
    return has_any_of(step.name, {"conv", "lstm", "gru", "rnn"});
  };
  const bool tf32 =
      products_may_use_tf32() || std::any_of(record.steps.begin(), record.steps.end(), reduced);
  return tf32 && precision >= rounding_tolerance(at::kFloat) ? std::max(precision, 4e-3)
                                                             : precision;
}

/// A call like another, with `varied` values in its copied floating-point inputs.
struct VariedCall {
  explicit VariedCall(Flat in) : flat(std::move(in)), tensors_(flat.leaves.size()) {
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      Leaf& leaf = flat.leaves[i];
      if (!varies(leaf)) continue;
      tensors_[i] = varied(*leaf.tensor);
      leaf.tensor = &tensors_[i];
    }
  }

  static bool varies(const Leaf& leaf) {
    return leaf.kind == LeafKind::tensor && leaf.tensor->is_floating_point();
  }

  Flat flat;

 private:
  std::vector<at::Tensor> tensors_;
};

}  // namespace reprise::detail
