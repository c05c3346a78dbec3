// Arguments whose strides or neighbours matter.

#include <ATen/ATen.h>

#include <cstdint>
#include <functional>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "reprise/reprise.hpp"
#include "reprise/torch/layout_classes.hpp"
#include "reprise/torch/sharing.hpp"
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

TEST_CASE("compact strides give views and copies where the original does") {
  using namespace reprise::detail;
  for (const Tensor& x : views(at::kCPU)) {
    const Tensor twin = at::empty_strided(x.sizes(), compact_strides(x));
    CHECK_EQ(layout_class(twin), layout_class(x));
    CHECK_EQ(twin.is_contiguous(), x.is_contiguous());
    CHECK_EQ(twin.flatten().is_alias_of(twin), x.flatten().is_alias_of(x));
    CHECK_EQ(twin.t().flatten().is_alias_of(twin), x.t().flatten().is_alias_of(x));
  }
}

TEST_CASE("slices of tensors of any width have few layouts, and other tensors keep their strides") {
  using namespace reprise::detail;
  std::set<std::uint64_t> classes;
  for (std::int64_t width = 7; width < 200; ++width) {
    const Tensor slice = at::empty({4, width}).narrow(1, 0, 6);
    CHECK_EQ(compact_strides(slice)[0] % 4, width % 4);
    classes.insert(layout_class(slice));
    CHECK_EQ(layout_class(at::empty({1, width}).narrow(1, 3, 1)), 0);
  }
  CHECK_EQ(classes.size(), 4);
  for (const Tensor& x :
       {at::empty({2, 3, 1, 1}, at::TensorOptions{}.memory_format(at::MemoryFormat::ChannelsLast)),
        at::empty({5, 3}).t(), at::empty({6}).expand({4, 6}), at::empty({20}).unfold(0, 6, 2)})
    CHECK_EQ(c10::IntArrayRef{compact_strides(x)}, x.strides());
}

TEST_CASE("the search for shared memory finds every pair that shares") {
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
    std::set<std::pair<std::size_t, std::size_t>> expected, visited;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      all.push_back({&parts[i], i});
      for (std::size_t j = 0; j < parts.size(); ++j) {
        if (may_share(parts[i], parts[j])) expected.emplace(i, j);
      }
    }
    for_each_shared(all, all,
                    [&](std::size_t i, std::size_t j) { return visited.emplace(i, j), true; });
    REQUIRE(visited == expected);
    // Each part shares memory with itself, which `find_shared` is told not to count.
    const auto pair = find_shared(all, all, true);
    REQUIRE_EQ(pair.has_value(), expected.size() > parts.size());
    if (pair) CHECK(may_share(parts[pair->first], parts[pair->second]));
    found += pair ? 1 : 0;
  }
  CHECK_GT(found, 100);
  CHECK_LT(found, 380);
}

#if REPRISE_HAS_CUDA
GPU_TEST("whether a write reaches an input follows its strides as in eager mode") {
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

        CHECK(same(or_throw(exec(x.copy_(before))), expected));
        CHECK(same(x, after));
      }
    }
  }
}

/// Views of 64 by 48 elements, the dense one first.
std::vector<Tensor> large_views(at::ScalarType dtype) {
  const auto table = [&](c10::IntArrayRef sizes) { return at::randn(sizes, gpu(dtype)); };
  return {table({64, 48}),
          table({48, 64}).t(),
          table({(64 * 48) + 1}).slice(0, 1).view({64, 48}),
          table({64, 400}).narrow(1, 16, 48),
          table({64, 301}).narrow(1, 3, 48),
          table({64, 48, 3}).select(2, 1),
          table({1, 48}).expand({64, 48}),
          table({200}).unfold(0, 48, 2).narrow(0, 0, 64)};
}

GPU_TEST("every layout of an input gives eager's bits and strides") {
  for (const auto dtype : {at::kFloat, at::kHalf}) {
    const Tensor weight = at::randn({48, 40}, gpu(dtype));
    const auto body = [&](const Tensor& x) {
      const Tensor twice = x * 2;
      return std::vector{twice,
                         at::dropout(x, 0.5, true),
                         x.sum(),
                         x.sum(0),
                         x.sum(1),
                         x.mm(weight),
                         twice.select(1, 3),
                         twice.sum(0).expand({3, 48})};
    };
    const std::vector<Tensor> inputs = large_views(dtype);
    const auto net = reprise::graphed<Tensor>(body);
    auto exec = test::captured(body, inputs[0]);
    for (const Tensor& x : inputs) {
      INFO(c10::str(dtype, " with strides ", x.strides(), " at ", x.storage_offset()));
      or_throw(net.prepare({x}));
      at::manual_seed(5);
      const std::vector<Tensor> expected = body(x);
      for (const bool cached : {true, false}) {
        at::manual_seed(5);
        const std::vector<Tensor> actual = or_throw(cached ? net(x) : exec(x));
        for (std::size_t i = 0; i < expected.size(); ++i) {
          CHECK_MESSAGE(same(actual[i], expected[i]), "result ", i);
          CHECK_MESSAGE(actual[i].strides() == expected[i].strides(), "result ", i);
        }
      }
    }
    CHECK_EQ(net.stats().replays, inputs.size());
  }
}

GPU_TEST("a body that views the storage of an input sees the caller's") {
  using Body = std::function<Tensor(const Tensor&)>;
  const std::vector<Body> bodies{
      [](const Tensor& x) { return at::as_strided_copy(x, {3, 3}, {1, 2}); },
      [](const Tensor& x) { return x.as_strided({4}, {3}, 1) * 2; }};
  for (const Body& body : bodies) {
    const std::vector<Tensor> inputs = large_views(at::kFloat);
    const auto net = reprise::graphed<Tensor>(body);
    auto exec = test::captured(body, inputs[0]);
    for (int round = 0; round < 5; ++round) {
      for (const Tensor& x : inputs)
        CHECK((same(or_throw(net(x)), body(x)) && same(or_throw(exec(x)), body(x))));
    }
    CHECK_GE(net.stats().replays, 3);
  }
  const auto beyond = [](const Tensor& x) { return x.as_strided({8}, {1}) * 2; };
  const Tensor part = at::randn({16}, gpu()).slice(0, 4, 8);
  CHECK(same(or_throw(reprise::graphed<Tensor>(beyond)(part)), beyond(part)));
}

GPU_TEST("inputs whose offsets vary cause only a few captures") {
  int captures = 0;
  const auto body = [&](const Tensor& x) {
    captures += test::capturing() ? 1 : 0;
    return x.sum();
  };
  const reprise::CaptureOptions plain{.overlap = reprise::Overlap::off, .fuse = false};
  const Tensor floats = at::randn({5000}, gpu());
  for (const auto& [stream, most] : {std::pair{floats, 4}, {floats.to(at::kLong), 1}}) {
    const auto net = reprise::graphed<Tensor>(body, {.capture = plain});
    captures = 0;
    auto exec = test::captured(body, stream.narrow(0, 0, 4000), plain);
    for (std::int64_t offset = 0; offset < 200; ++offset) {
      const Tensor x = stream.narrow(0, offset, 4000);
      CHECK((same(or_throw(net(x)), x.sum()) && same(or_throw(exec(x)), x.sum())));
    }
    CHECK_LE(captures, 2 * most);
    CHECK_GT(net.stats().replays, 150);
  }
}

GPU_TEST("a GraphExec that leaves gradients behind serves several layouts in turn") {
  const Tensor weight = at::ones({48}, gpu()).requires_grad_();
  const auto body = [&](const Tensor& x) {
    weight.mutable_grad().reset();
    (x * weight).sum().backward();
  };
  const std::vector<Tensor> inputs = large_views(at::kFloat);
  auto exec = test::captured(body, inputs[0]);
  for (std::size_t call = 0; call < 30; ++call) {
    const Tensor& x = inputs[call / 2 % 2];
    or_throw(exec(x));
    CHECK(test::close(weight.grad(), x.sum(0)));
  }
}
#endif

}  // namespace layout_test
