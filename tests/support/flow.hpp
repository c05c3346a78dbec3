#pragma once

// What the tests of loops and branches share.

#include <utility>

#include "reprise/reprise.hpp"
#include "support/test.hpp"

namespace test {

/// A state with a counter.
struct Counted {
  at::Tensor i, x;
};

/// Applies `step` to `x` as often as the 0-dim tensor `count` says.
template <class F>
at::Tensor times(const at::Tensor& count, const at::Tensor& x, F step, std::int64_t most = 1000) {
  return reprise::while_loop([&](const Counted& s) { return s.i < count; },
                             [&](const Counted& s) { return Counted{s.i + 1, step(s.x)}; },
                             Counted{at::zeros_like(count), x}, most)
      .x;
}

/// `step` of `x` where `predicate` holds, and otherwise `x`.
template <class F>
at::Tensor maybe(const at::Tensor& predicate, const at::Tensor& x, F step) {
  return reprise::cond(predicate, [&] { return step(x); }, [&] { return x; });
}

/// An input whose `n` decides the path.
struct Job {
  at::Tensor n, x;
};

inline at::Tensor number(std::int64_t n, at::Device device = device_type()) {
  return at::full({}, n, at::device(device).dtype(at::kLong));
}

inline Job job(std::int64_t n, at::Device device = device_type()) {
  return {number(n, device), at::linspace(-1, 1, 64, device).view({8, 8}) + (0.125 * n)};
}

/// A graph of `body` from the example `first` equals the plain call, for each of `counts` from one
/// seed. Gives its report.
template <class F>
reprise::Report check_paths(F body, std::int64_t first, std::initializer_list<std::int64_t> counts,
                            const reprise::CaptureOptions& options = {}) {
  auto graph = reprise::or_throw(reprise::capture(body, job(first), options));
  INFO(graph.report());
  CHECK(graph.report().verified);
  for (const std::int64_t n : counts) {
    INFO("captured with ", first, ", called with ", n);
    at::manual_seed(n);
    const at::Tensor actual = reprise::or_throw(graph(job(n)));
    at::manual_seed(n);
    CHECK(same(actual, body(job(n))));
  }
  return graph.report();
}

}  // namespace test
