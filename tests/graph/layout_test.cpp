// Arguments whose strides or neighbours matter.

#include <ATen/ATen.h>

#include <cstdint>
#include <functional>
#include <random>
#include <vector>

#include "reprise/replay/strides.hpp"
#include "reprise/reprise.hpp"
#include "reprise/trace/sharing.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

namespace layout_test {

using at::Tensor;
using reprise::or_throw;
using test::gpu;
using test::same;

/// Views of one shape, with every kind of stride.
std::vector<Tensor> views(at::TensorOptions options) {
  const auto table = [&](c10::IntArrayRef sizes) { return at::randn(sizes, options); };
  return {table({4, 6}), table({6, 4}).t(), table({4, 9}).narrow(1, 1, 6),
          table({4, 6, 2}).select(2, 0), table({6, 8}).narrow(1, 0, 4).t()};
}

TEST_CASE("strides made for a layout give views and copies where the original does") {
  using namespace reprise::detail;
  for (const Tensor& x : views(at::kCPU)) {
    const at::DimVector layout = layout_of(x.sizes(), x.strides());
    const Tensor twin = at::empty_strided(x.sizes(), strides_for(x.sizes(), layout));
    CHECK(layout_of(twin.sizes(), twin.strides()) == layout);
    CHECK_EQ(twin.is_contiguous(), x.is_contiguous());
    CHECK_EQ(twin.flatten().is_alias_of(twin), x.flatten().is_alias_of(x));
    CHECK_EQ(twin.t().flatten().is_alias_of(twin), x.t().flatten().is_alias_of(x));
  }
}

TEST_CASE("the search for shared memory finds a pair whenever there is one") {
  using namespace reprise::detail;
  std::mt19937 random{3};
  const Tensor table = at::zeros({6, 400});
  int found = 0;
  for (int round = 0; round < 400; ++round) {
    std::vector<Tensor> parts;
    for (int i = 0; i < 12; ++i) {
      const auto pick = [&](std::int64_t count) {
        return static_cast<std::int64_t>(random()) % count;
      };
      // Rows, columns, or columns that wrap around the end of a row.
      const Tensor columns = table.as_strided({5, 1 + pick(4)}, {400, 1}, pick(400));
      parts.push_back(round % 2 == 0 || i % 2 == 0 ? columns
                                                   : table[pick(6)].narrow(0, pick(390), 3));
    }
    NumberedTensors all;
    bool expected = false;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      all.push_back({&parts[i], i});
      for (std::size_t j = 0; j < i; ++j) expected = expected || may_share(parts[i], parts[j]);
    }
    const auto pair = find_shared(all, all, true);
    REQUIRE_EQ(pair.has_value(), expected);
    if (pair) CHECK(may_share(parts[pair->first], parts[pair->second]));
    found += pair ? 1 : 0;
  }
  CHECK_GT(found, 100);
  CHECK_LT(found, 380);
}

#if REPRISE_HAS_CUDA
GPU_TEST("whether a write reaches an input follows its strides as in eager mode or is refused") {
  using Body = std::function<Tensor(const Tensor&)>;
  const std::vector<Body> bodies{
      [](const Tensor& x) { return x.reshape({-1}).add_(1); },
      [](const Tensor& x) { return x.contiguous().add_(1); },
      [](const Tensor& x) {
        const Tensor y = x.flatten();
        x.add_(1);
        return y;
      },
      [](const Tensor& x) { return x.add_(1) * 2; },
  };
  for (std::size_t b = 0; b < bodies.size(); ++b) {
    for (const Tensor& example : views(gpu())) {
      auto exec = test::captured(bodies[b], example, {.overlap = reprise::Overlap::off});
      auto net = reprise::graphed<Tensor>(bodies[b]);
      or_throw(net.prepare({example}));
      for (const Tensor& x : views(gpu())) {
        INFO("body ", b, " with ", x.strides(), " after ", example.strides());
        const Tensor before = x.clone();
        const Tensor expected = bodies[b](x).clone();
        const Tensor after = x.clone();
        CHECK(same(or_throw(net(x.copy_(before))), expected));
        CHECK(same(x, after));

        const auto result = exec(x.copy_(before));
        if (b + 1 == bodies.size() || result) {
          CHECK(same(or_throw(result), expected));
          CHECK(same(x, after));
        } else {
          CHECK_ERROR(result, input_mismatch, "strides");
          CHECK(same(x, before));
        }
      }
      if (b + 1 == bodies.size()) CHECK_EQ(net.stats().eager_calls, 0);
    }
  }
}
#endif

}  // namespace layout_test
