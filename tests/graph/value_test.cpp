// The tensor of a `Value` acts as the plain number does.

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <utility>
#include <vector>

#include "reprise/kernel.hpp"
#include "reprise/reprise.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

namespace value_test {

using at::Tensor;
using reprise::or_throw;
using reprise::Value;
using test::same;
using In = std::pair<Tensor, Value<double>>;

TEST_CASE(
    "a Value does not widen the dtype of a result, and neither does what is computed from it") {
  const auto body = [](const In& in) {
    const Tensor v = in.second.tensor();
    return std::vector{in.first * v, in.first + (1 - v), in.first.to(at::kLong) * v.sqrt(), v * v};
  };
  const auto net = reprise::graphed<In>(body, {.enabled = false});
  const std::vector<Tensor> results = or_throw(net({at::full({}, 3.0F), 0.25}));
  CHECK(same(results[0], at::full({}, 0.75F)));
  CHECK(same(results[1], at::full({}, 3.75F)));
  CHECK(same(results[2], at::full({}, 1.5F)));
  CHECK(same(results[3], at::full({}, 0.0625, at::kDouble)));
}

#if REPRISE_HAS_CUDA
using test::gpu;

/// `v` is a plain number, or the tensor of a `Value`.
template <class Number>
std::vector<Tensor> arithmetic(const Tensor& x, const Number& v) {
  const Tensor leaf = x.detach().requires_grad_();
  return {x * v,
          v * x,
          x + v,
          x - v,
          v - x,
          x / v,
          x.add(v, 3),
          at::rsub(x, v),
          at::div(x, v, "floor"),
          x.lerp(x.flip(0), v),
          x.clone().mul_(v),
          x.clone().div_(v),
          x * (1 - v),
          x[0] * v,
          x.to(at::kLong) * v,
          x < v,
          torch::autograd::grad({(leaf * v / v).square().sum()}, {leaf})[0]};
}

GPU_TEST("a Value gives the bits of the plain number, in a graph or not") {
  const auto body = [](const In& in) { return arithmetic(in.first, in.second.tensor()); };
  for (const auto dtype : {at::kBFloat16, at::kHalf, at::kFloat, at::kDouble}) {
    at::manual_seed(1);
    const Tensor x = at::randn({512}, gpu(dtype));
    auto exec = test::captured(body, In{x, 0.5});
    for (const double number : {1.0038, 0.3, 7.77}) {
      const std::vector<Tensor> expected = arithmetic(x, number);
      const std::vector<Tensor> eager = body({x, number});
      const std::vector<Tensor> replayed = or_throw(exec({x, number}));
      for (std::size_t i = 0; i < expected.size(); ++i) {
        INFO(c10::str("result ", i, " in ", dtype, " with ", number));
        CHECK(same(eager[i], expected[i]));
        CHECK(same(replayed[i], expected[i]));
      }
    }
  }
}

GPU_TEST("an Elementwise takes a Value as it takes the plain number") {
  const auto scale = or_throw(reprise::Elementwise::compile("x, v => x * v"));
  const auto body = [&](const In& in) { return or_throw(scale(in.first, in.second.tensor())) + 1; };
  const Tensor x = at::randn({512}, gpu(at::kBFloat16));
  const Tensor expected = or_throw(scale(x, 1.0038)) + 1;
  CHECK(same(body({x, 1.0038}), expected));
  CHECK(same(or_throw(test::captured(body, In{x, 0.5})({x, 1.0038})), expected));
}
#endif

}  // namespace value_test
