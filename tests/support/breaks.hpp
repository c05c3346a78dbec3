#pragma once

// What the tests of breaks share.

#include <functional>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/gpu.hpp"

#if REPRISE_HAS_CUDA
namespace test {

using TensorBody = std::function<at::Tensor(const at::Tensor&)>;

inline const reprise::CaptureOptions with_breaks{.breaks = reprise::Breaks::allow};

/// Eight different numbers, of which the first `positive` are above zero.
inline at::Tensor signs(std::int64_t positive) {
  return positive - 0.5 - at::arange(8, on_device());
}

/// Its shape depends on the data.
inline at::Tensor positives(const at::Tensor& x) {
  return (x * 2).index({x > 0}).cumsum(0, at::kDouble).round() + 1;
}

/// Calls `graph` and `twin` with each of `inputs`, from one seed each. Results have to be equal,
/// and so do the random numbers that come next.
template <class Graph>
void check_like_twin(const Graph& graph, const TensorBody& twin,
                     const std::vector<at::Tensor>& inputs) {
  for (std::size_t call = 0; call < inputs.size(); ++call) {
    INFO("call ", call);
    at::manual_seed(call);
    const at::Tensor given = inputs[call].clone();
    const at::Tensor actual = reprise::or_throw(graph(given));
    const at::Tensor next = at::rand({4}, on_device());
    at::manual_seed(call);
    const at::Tensor other = inputs[call].clone();
    CHECK(same(actual, twin(other)));
    CHECK(same(next, at::rand({4}, on_device())));
    CHECK(same(given, other));
  }
}

}  // namespace test
#endif
