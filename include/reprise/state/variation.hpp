#pragma once

// Other values for an example or a state, for checks that a lucky one would pass.

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <cstdint>

#include "reprise/state/compare.hpp"

namespace reprise::detail {

/// A contiguous copy with other values, the same ones each time. They stay close to the original,
/// so probabilities, lengths and indices remain valid: a zero becomes less than 0.5, or 1 in
/// integers, and other floating-point numbers shrink by up to a quarter.
[[gnu::cold]] inline at::Tensor varied(const at::Tensor& tensor) {
  const at::NoGradGuard no_grad;
  const at::Tensor copy = tensor.detach().clone(at::MemoryFormat::Contiguous);
  const at::Tensor numbers = numbers_of(copy);
  for_each_chunk(numbers.numel(), [&](std::int64_t begin, std::int64_t end) {
    const at::Tensor part = numbers.slice(0, begin, end);
    const at::Tensor x = part.to(at::kDouble);
    if (!part.is_floating_point()) {
      part.copy_(at::where(x == 0, at::ones_like(part), part));
      return;
    }
    constexpr double golden_ratio = 1.618033988749895;
    const at::Tensor share = (at::arange(begin + 1, end + 1, x.options()) * golden_ratio).frac();
    part.copy_(at::where(x == 0, (share + 1) / 4, x * (share + 3) / 4));
  });
  return copy;
}

/// Whether most elements are zero, or all are equal. Such values hide what mixes them.
[[gnu::cold]] inline bool is_bland(const at::Tensor& tensor) {
  const at::Tensor x = numbers_of(tensor).to(at::kFloat);
  return x.numel() > 0 &&
         (2 * x.count_nonzero().item<std::int64_t>() < x.numel() || at::equal(x.min(), x.max()));
}

}  // namespace reprise::detail
