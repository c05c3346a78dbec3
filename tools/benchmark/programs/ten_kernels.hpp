// A body so small that a call's cost on the host shows.
#pragma once

#include "harness.hpp"

namespace bench {

inline Tensors random_tensors(size_t count) {
  Tensors tensors(count);
  for (auto& tensor : tensors) tensor = at::randn({4096}, at::kCUDA);
  return tensors;
}

/// A chain of ten kernels that reads up to 16 inputs.
inline Tensors ten_kernels(const Tensors& in) {
  auto x = in[0];
  for (size_t i = 0; i < 16; i += 2) x = at::addcmul(x, in[i % in.size()], in[(i + 1) % in.size()]);
  const auto y = x.tanh();
  return {y, x * y};
}

}  // namespace bench
