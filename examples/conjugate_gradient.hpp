// Conjugate gradient for Poisson's equation on a grid, with zeros round it.
#pragma once

#include <ATen/ATen.h>

#include <cstdint>
#include <reprise/reprise.hpp>

namespace cg {

/// The five-point stencil.
inline at::Tensor laplacian(const at::Tensor& u) {
  const auto padded = at::constant_pad_nd(u, {1, 1, 1, 1});
  const auto shifted = [&](int64_t row, int64_t column) {
    return padded.narrow(0, row, u.size(0)).narrow(1, column, u.size(1));
  };
  return 4 * u - shifted(0, 1) - shifted(2, 1) - shifted(1, 0) - shifted(1, 2);
}

struct State {
  at::Tensor x, r, p;
  at::Tensor rr;  // The square of the residual's norm.
  at::Tensor iterations;
};

inline State start(const at::Tensor& b) {
  return {at::zeros_like(b), b, b, (b * b).sum(), at::zeros({}, b.options().dtype(at::kLong))};
}

inline State iterate(const State& s) {
  const auto ap = laplacian(s.p);
  const auto alpha = s.rr / (s.p * ap).sum();
  const auto r = s.r - alpha * ap;
  const auto rr = (r * r).sum();
  return {s.x + alpha * s.p, r, r + rr / s.rr * s.p, rr, s.iterations + 1};
}

struct Problem {
  at::Tensor b;
  reprise::Value<double> tolerance;  // Of the residual's norm, relative to that of `b`.
};

struct Solution {
  at::Tensor x, iterations;
};

inline Solution solve(const Problem& in) {
  const State first = start(in.b);
  const auto enough = first.rr * in.tolerance.tensor().square();
  const State last = reprise::while_loop([&](const State& s) { return s.rr > enough; }, iterate,
                                         first, /*max_iterations=*/10'000);
  return {last.x, last.iterations};
}

}  // namespace cg
