// With fast numerics, NaN and infinity end up where they do in eager mode.

#include <ATen/ATen.h>

#include <cmath>
#include <functional>
#include <tuple>
#include <vector>

#include "support/gpu.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
#include "support/fast.hpp"

namespace special_values_test {

using at::Tensor;
using test::gpu;
using Tensors = std::vector<Tensor>;

/// Captures `body` on ordinary `inputs`, and calls it once `spoil` has changed them. Gives the
/// report.
reprise::Report check_like_eager(const std::function<Tensor(const Tensors&)>& body,
                                 const Tensors& inputs, const std::function<void()>& spoil) {
  const test::Forced forced;
  auto exec = test::captured(body, inputs, test::fast);
  spoil();
  const Tensor actual = reprise::or_throw(exec(inputs));
  const Tensor expected = body(inputs);
  CHECK(at::equal(actual.isnan(), expected.isnan()));
  CHECK(at::allclose(actual, expected, 0.05, 0.05, /*equal_nan=*/true));
  return exec.report();
}

GPU_TEST("a NaN weight over the padding of a convolution counts as it does in eager mode") {
  for (const auto dtype : {at::kFloat, at::kHalf}) {
    for (const auto& [in, out, groups] :
         {std::tuple{4, 4, 1}, {4, 4, 2}, {8, 8, 8}, {32, 32, 1}, {128, 128, 16}}) {
      INFO(c10::str(dtype, " with ", in, " channels in ", groups, " groups"));
      const Tensors inputs{at::randn({2, in, 14, 14}, gpu(dtype)),
                           at::randn({out, in / groups, 3, 3}, gpu(dtype)) / 8};
      const auto body = [count = groups](const Tensors& x) {
        return at::conv2d(x[0], x[1], {}, 1, 1, 1, count) + 1;
      };
      CHECK(check_like_eager(body, inputs, [&] {
              inputs[1][0][0][0][0] = NAN;
              inputs[1][1][0][2][1] = NAN;
            }).fast);
    }
  }
}

GPU_TEST("an RMS norm spreads an infinity as far as in eager mode") {
  for (const std::int64_t width : {6, 8}) {
    const Tensors inputs{at::randn({4, width}, gpu())};
    const auto body = [&](const Tensors& x) { return at::rms_norm(x[0], {width}) + 1; };
    CHECK(check_like_eager(body, inputs, [&] {
            inputs[0][0][1] = inputs[0][1][1] = INFINITY;
            inputs[0][1][2] = NAN;
          }).fast);
  }
}

GPU_TEST("a product that is scaled by zero keeps or loses NaN as in eager mode") {
  for (const std::vector<std::int64_t>& added : {std::vector<std::int64_t>{8}, {8, 8}}) {
    const Tensors inputs{at::randn(added, gpu()), at::randn({8, 8}, gpu())};
    const auto body = [](const Tensors& x) { return at::addmm(x[0], x[1], x[1], 1, 0) + 1; };
    check_like_eager(body, inputs, [&] { inputs[1][2][3] = NAN; });
  }
}

GPU_TEST("a NaN value behind a causal mask reaches the queries that it does in eager mode") {
  for (const auto dtype : {at::kFloat, at::kHalf}) {
    for (const std::int64_t length : {40, 300}) {
      INFO(c10::str(dtype, " with ", length, " keys"));
      const Tensors inputs = at::randn({3, 1, 2, length, 64}, gpu(dtype)).unbind();
      const auto body = [](const Tensors& x) {
        return at::scaled_dot_product_attention(x[0], x[1], x[2], {}, 0, /*is_causal=*/true);
      };
      CHECK(check_like_eager(body, inputs, [&] {
              inputs[2][0][0][length - 1][0] = inputs[2][0][0][length / 2][1] = NAN;
            }).fast);
    }
  }
}

}  // namespace special_values_test
#endif
