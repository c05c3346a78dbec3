#pragma once

// libtorch's memory-efficient attention returns two tensors for its backward pass, which say where
// its dropout has drawn from the generator. These *seeds* are on the CPU in eager mode, and on the
// device in a capture. The backward pass expects them in the place that fits its own mode, and does
// not check that. So seeds stay inside one graph, or else the host has to have them.

#include <ATen/ops/scalar_tensor.h>

#include <cstddef>
#include <cstdint>

#include "reprise/script/reserved_draws.hpp"
#include "reprise/script/script.hpp"

namespace reprise::detail {

/// Whether `result` is a seed, if `callee` has made it on the CPU.
inline bool may_be_seed(const Callee& callee, const at::Tensor& result) {
  return result.dim() == 0 && has_any_of(callee.name(), {"attention"});
}

/// Seeds are the only tensors of a script that are not on its device.
inline bool is_seed(const Script& script, TensorId id) {
  return script.tensors[id].layout.device != script.device;
}

/// Whether the argument of `op` at `position` is a seed on the CPU, from before its script.
inline bool is_earlier_seed(const Op& op, std::size_t position) {
  const c10::IValue& kept = op.arguments[position];
  return kept.isTensor() && kept.toTensor().defined() && !is_hole(kept.toTensor()) &&
         op.callee.op() != nullptr &&
         op.callee.op()->schema().arguments()[position].name().starts_with("philox_");
}

/// Whether `op` has a dropout that needs such a seed, which a graph could not read.
inline bool reads_earlier_seeds(const Op& op) {
  for (std::size_t i = 0; i < op.arguments.size(); ++i) {
    if (is_earlier_seed(op, i)) return facts_of(*op.callee.op()).drops_out(op.arguments);
  }
  return false;
}

/// The seed `id` as its operator would have made it eagerly. Of each pair, the first is the seed of
/// the generator and the second is its offset. Without dropout, nothing reads them.
inline at::Tensor eager_seed(const Script& script, TensorId id, ReservedDraws& draws) {
  const std::size_t index = script.tensors[id].op;
  const Philox start = script.ops[index].draw ? draws.start_of(script, index) : Philox{};
  const bool is_second = id > 0 && script.makes(index, id - 1) && is_seed(script, id - 1);
  return at::scalar_tensor(static_cast<std::int64_t>(is_second ? start.offset : start.seed),
                           at::kLong);
}

}  // namespace reprise::detail
