// Results that a `Graphed` writes to the caller's own tensors.

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/devices.hpp"
#include "support/test.hpp"

namespace into_test {

using at::Tensor;
using reprise::graphed;
using reprise::or_throw;
using test::on_device;
using test::same;
using Pair = std::pair<Tensor, Tensor>;

DEVICE_TEST("a Graphed writes its results into tensors with any strides in every kind of call") {
  const auto body = [](const Tensor& x) { return Pair{x.sin() * 2, x.sum(0)}; };
  for (const std::size_t recheck : {0, 1}) {
    const auto net =
        graphed<Tensor>(body, {.buckets = reprise::Buckets{.sizes = {8}}, .recheck = recheck});
    for (const std::int64_t rows : {8, 8, 8, 5, 7, 5, 11}) {
      const Tensor x = at::randint(9, {rows, 3}, on_device());
      const Tensor wide = at::zeros({3, 2 * rows}, on_device());
      const Pair out{wide.slice(1, 0, 2 * rows, 2).t(), at::empty({3}, on_device())};
      or_throw(net.into(x, out));
      CHECK((same(out.first, body(x).first) && same(out.second, body(x).second)));
      CHECK_FALSE(wide.slice(1, 1, 2 * rows, 2).any().item<bool>());
    }
    CHECK_GE(net.stats().replays, 4);
  }
}

DEVICE_TEST("the destinations of a Graphed may be its inputs") {
  const auto swap = graphed<Pair>([](const Pair& in) { return Pair{in.second, in.first}; });
  const Pair values{at::zeros({4}, on_device()), at::ones({4}, on_device())};
  for (int call = 1; call <= 5; ++call) {
    or_throw(swap.into(values, values));
    CHECK_EQ(values.first.sum().item<float>(), call % 2 * 4);
    CHECK_EQ((values.first + values.second).sum().item<float>(), 4);
  }
}

DEVICE_TEST("a Graphed can permute the columns of a matrix in place") {
  using Columns = std::vector<Tensor>;
  const auto rotate = graphed<Columns>([](Columns in) {
    std::rotate(in.begin(), in.begin() + 1, in.end());
    return in;
  });
  const Tensor matrix = at::randn({3, 20}, on_device());
  const Columns columns = matrix.unbind(1);
  for (int call = 0; call < 5; ++call) {
    const Tensor expected = matrix.roll(-1, 1);
    or_throw(rotate.into(columns, columns));
    CHECK(same(matrix, expected));
  }
}

DEVICE_TEST("a destination that could take no result is refused before the body runs") {
  int runs = 0;
  const auto net = graphed<Tensor>([&](const Tensor& x) { return ++runs, Pair{x + 1, x * 2}; });
  const Tensor x = at::ones({4}, on_device());
  const Tensor fine = at::zeros_like(x);
  CHECK_ERROR(net.into(x, {fine, Tensor{}}), invalid_argument, "undefined, sparse or nested");
  CHECK_ERROR(net.into(x, {fine, fine}), invalid_argument, "shares memory");
  CHECK_ERROR(net.into(x, {fine, x[0].expand({4})}), invalid_argument, "expanded");
  CHECK_ERROR(net.into(x, {fine, x.clone().requires_grad_()}), invalid_argument, "requires grad");
  CHECK_EQ(runs, 0);
}

DEVICE_TEST("if one result does not fit its destination then none is written") {
  const auto net = graphed<Tensor>([](const Tensor& x) { return std::vector{x + 1, x * 2}; });
  const Tensor x = at::ones({4}, on_device());
  const Tensor fine = at::zeros_like(x);
  CHECK_ERROR(net.into(x, {fine, at::zeros({2, 4}, on_device())}), input_mismatch,
              "`[1]` has shape [4]", "destination has [2, 4]");
  CHECK_ERROR(net.into(x, {fine, fine.to(at::kHalf)}), input_mismatch, "dtype Float", "has Half");
  CHECK_ERROR(net.into(x, {fine}), input_mismatch, "no destination was written");
  CHECK_FALSE(fine.any().item<bool>());
}

DEVICE_TEST("backward through a destination of a Graphed gives eager's gradients") {
  const Tensor weight = at::randn({4}, on_device()).requires_grad_();
  const auto net = graphed<Tensor>([&](const Tensor& x) { return Pair{x * weight, x + 1}; });
  for (int call = 0; call < 4; ++call) {
    const Tensor x = at::randn({4}, on_device());
    const Pair out{at::empty_like(x), at::empty_like(x)};
    or_throw(net.into(x, out));
    weight.mutable_grad().reset();
    out.first.sum().backward();
    CHECK(same(weight.grad(), x));
  }
}

}  // namespace into_test
