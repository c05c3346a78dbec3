// Buckets for ragged fields, with pads of their own and masks, and for caches that are narrowed.

#include <algorithm>
#include <array>
#include <cstdint>
#include <random>
#include <tuple>
#include <utility>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/bodies.hpp"
#include "support/devices.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

namespace ragged_test {

using at::Tensor;
using reprise::Buckets;
using reprise::graphed;
using reprise::InPlace;
using reprise::last_element;
using reprise::or_throw;
using reprise::Value;
using test::close;
using test::same;

struct Lists {
  std::vector<Tensor> values;
  std::vector<Tensor> masks;
  std::vector<Value<int>> counts;
};

void check_ragged_means(at::Device device) {
  const auto body = [](const Lists& in) {
    std::vector<Tensor> means;
    for (std::size_t i = 0; i < in.values.size(); ++i)
      means.push_back(((in.values[i] + 1) * in.masks[i]).sum() /
                      in.counts[i].tensor().clamp_min(1));
    return at::stack(means);
  };
  auto net = graphed<Lists>(body, {.buckets = Buckets{.sizes = {16, 64},
                                                      .fields = {"values"},
                                                      .true_size = "counts",
                                                      .ragged = true,
                                                      .mask = "masks"}});
  std::mt19937 random{0};
  for (int call = 0; call < 60; ++call) {
    Lists in{{}, std::vector<Tensor>(3), std::vector<Value<int>>(3)};
    std::vector<Tensor> expected;
    for (int i = 0; i < 3; ++i) {
      const auto size =
          static_cast<std::int64_t>(random() % (call % 2 == 0 ? 16 : 64)) + (i == 0 ? 1 : 0);
      in.values.push_back(at::randn({size}, device));
      expected.push_back((in.values.back() + 1).sum() / std::max<std::int64_t>(size, 1));
    }
    REQUIRE(close(or_throw(net(in)), at::stack(expected)));
  }
  CHECK_EQ(net.stats().captures, device.is_cuda() ? 2 : 0);
  CHECK_GE(net.stats().replays, device.is_cuda() ? 56 : 0);
}

TEST_CASE("ragged fields get their masks and sizes") { check_ragged_means(at::kCPU); }

struct Step {
  Tensor x;
  Value<std::int64_t> length;
  InPlace cache;
};

/// Attention of `x` over the places so far, its own included.
std::tuple<Tensor, InPlace> attend(const Step& in) {
  const Tensor& cache = in.cache.tensor();
  cache.index_copy_(1, in.length.tensor().view({1}) - 1, in.x);
  const Tensor unseen = at::arange(cache.size(1), cache.device()) >= in.length.tensor();
  return {in.x.matmul(cache.mT()).masked_fill(unseen, -1e30).softmax(-1).matmul(cache), in.cache};
}

Buckets by_length() { return {.dim = 1, .sizes = {4, 8, 16}, .by = "length"}; }

void check_narrowing(at::Device device) {
  std::int64_t seen = 0;
  auto net =
      graphed<Step>([&](const Step& in) { return seen = in.cache.tensor().size(1), attend(in); },
                    {.buckets = by_length(), .recheck = 3});
  InPlace cache = at::zeros({2, 20, 8}, device);
  const Tensor twin = cache.tensor().clone();
  for (std::int64_t length = 1; length <= 20; ++length) {
    const Tensor x = at::randn({2, 1, 8}, device);
    Tensor y;
    std::tie(y, cache) = or_throw(net({x, length, cache}));
    const Tensor position = at::scalar_tensor(length, x.options().dtype(at::kLong));
    const Step whole{x, reprise::detail::LeafTraits<Value<std::int64_t>>::bind(position), twin};
    REQUIRE(close(y, std::get<0>(attend(whole))));
    REQUIRE(same(cache.tensor(), twin));
    CHECK_EQ(seen, length <= 4 ? 4 : length <= 8 ? 8 : length <= 16 ? 16 : 20);
  }
  CHECK_EQ(net.stats().captures, device.is_cuda() ? 3 : 0);
  CHECK_EQ(net.stats().eager.size, device.is_cuda() ? 4 : 0);
}

TEST_CASE("a cache is narrowed to the bucket of its length and comes back whole") {
  check_narrowing(at::kCPU);
}

TEST_CASE("options of buckets that make no sense are refused on any device") {
  const auto call_with = [](const Buckets& buckets) {
    return graphed<Step>(attend,
                         {.buckets = buckets})({at::ones({2, 1, 8}), 1, at::ones({2, 9, 8})});
  };
  CHECK(call_with(by_length()).has_value());
  CHECK_ERROR(call_with({.sizes = {4}, .by = "x"}), invalid_argument, "`by`", "Value<int>");
  CHECK_ERROR(call_with({.sizes = {4}, .by = "length", .ragged = true}), invalid_argument,
              "pad nothing");
  CHECK_ERROR(call_with({.dim = 3, .sizes = {4}, .fields = {"cache"}, .by = "length"}),
              input_mismatch, "`cache`");
  CHECK_ERROR(call_with({.sizes = {4}, .ragged = true}), invalid_argument, "Buckets::fields");
  CHECK_ERROR(call_with({.sizes = {4}, .pads = {{"cache", 1}}}), invalid_argument, "`pads`",
              "cache");
  CHECK_ERROR(call_with({.sizes = {4}, .mask = "length"}), invalid_argument, "`mask`");
}

#if REPRISE_HAS_CUDA
using test::on_device;

GPU_TEST("ragged fields share the graph of the longest") {
  check_ragged_means(test::device_type());
}
GPU_TEST("a narrowed cache has a graph for each bucket") { check_narrowing(test::device_type()); }

ISOLATED_GPU_TEST(
    "a position in place of a length is refused where it would lie outside the cache") {
  const auto body = [](const Step& in) {
    in.cache.tensor().index_copy_(1, in.length.tensor().view({1}), in.x);
  };
  const Tensor cache = at::zeros({2, 20, 8}, on_device());
  const Tensor x = at::ones({2, 1, 8}, on_device());
  auto net = graphed<Step>(body, {.buckets = by_length()});
  or_throw(net({x, 3, cache}));
  CHECK_ERROR(net({x, 4, cache}), body_threw, "index 4 for 4", "position + 1");
  CHECK_ERROR(net({x, 8, cache}), body_threw, "index 8 for 8", "position + 1");
  or_throw(net({x, 7, cache}));
  CHECK_EQ(cache.sum().item<float>(), 32);
  test::check_process_is_whole();
}

DEVICE_TEST("each field is padded with its own value or its last element in two dimensions") {
  using In = std::tuple<Tensor, Tensor, Tensor>;
  const std::vector<Tensor> seen{at::zeros({4, 8}, on_device()), at::zeros({4, 8}, on_device()),
                                 at::zeros({4, 8}, on_device())};
  const auto body = [](const In& in, const std::vector<InPlace>& to) {
    const std::array fields{std::get<0>(in), std::get<1>(in), std::get<2>(in)};
    for (int i = 0; i < 3; ++i)
      to[i].tensor().slice(0, 0, fields[i].size(0)).slice(1, 0, fields[i].size(1)).copy_(fields[i]);
  };
  using Call = std::pair<In, std::vector<InPlace>>;
  auto net = graphed<Call>(
      [&](const Call& call) { body(call.first, call.second); },
      {.buckets = {
           Buckets{.dim = 0,
                   .sizes = {4},
                   .pad = 5,
                   .pads = {{"[0][0]", last_element}, {"[0][1]", last_element}},
                   .unchecked = {"[1]"}},
           Buckets{.dim = 1,
                   .sizes = {8},
                   .pads = {{"[0][0]", last_element}, {"[0][1]", 7}, {"[0][2]", last_element}}}}});
  const Tensor whole = at::randn({4, 8}, on_device());
  or_throw(net.prepare({Call{{whole, whole, whole}, {seen[0], seen[1], seen[2]}}}));
  for (const auto& [rows, length] : {std::pair{2, 3}, {4, 5}, {1, 8}, {3, 1}}) {
    const Tensor x = at::randn({rows, length}, on_device());
    or_throw(net({{x, x, x}, {seen[0], seen[1], seen[2]}}));
    const auto down = [&](const Tensor& y) {
      return y.index_select(0, at::arange(4, on_device(at::kLong)).clamp_max(rows - 1));
    };
    const Tensor across =
        x.index_select(1, at::arange(8, on_device(at::kLong)).clamp_max(length - 1));
    CHECK(same(seen[0], down(across)));
    CHECK(same(seen[1], down(at::constant_pad_nd(x, {0, 8 - length}, 7))));
    CHECK(same(seen[2], at::constant_pad_nd(across, {0, 0, 0, 4 - rows}, 5)));
  }
  CHECK_EQ(net.stats().replays, 4);
}

DEVICE_TEST("fields that have their dimension in different places share a bucket") {
  struct In {
    Tensor values, edges, shift;
  };
  const auto body = [](const In& in) {
    const Tensor messages = in.values.index_select(0, in.edges[1]) * in.shift;
    return std::pair{at::zeros_like(in.values).index_add_(0, in.edges[0], messages),
                     messages.t() + 1};
  };
  const auto input = [](std::int64_t edges, std::int64_t shifts) {
    return In{at::randint(9, {7, 3}, on_device()), at::randint(7, {2, edges}, on_device(at::kLong)),
              at::randint(9, {shifts, 3}, on_device())};
  };
  Buckets pairs{.sizes = {16, 32}, .fields = {"edges", "shift"}, .dims = {{"edges", -1}}};
  const auto net = graphed<In>(body, {.buckets = pairs});
  for (const std::int64_t edges : {9, 9, 16, 5, 12, 20, 31, 17, 3}) {
    const In in = input(edges, edges);
    const auto [sums, messages] = or_throw(net(in));
    CHECK((same(sums, body(in).first) && same(messages, body(in).second)));
  }
  CHECK_EQ(net.stats().captures, 2);
  CHECK_ERROR(net(input(5, 6)), input_mismatch, "`shift` has size 6 in dimension 0",
              "`edges` has 5");

  pairs.dims = {{"values", 1}};
  CHECK_ERROR(graphed<In>(body, {.buckets = pairs})(input(5, 5)), invalid_argument,
              "`dims` names `values`");
  pairs.dims = {{"edges", 2}};
  CHECK_ERROR(graphed<In>(body, {.buckets = pairs})(input(5, 5)), input_mismatch, "no dimension 2");
}

ISOLATED_GPU_TEST("zero padding of offsets is refused and never reaches the device") {
  struct Bags {
    Tensor indices, offsets;
  };
  const Tensor table = at::randn({100, 8}, on_device());
  const auto body = [&](const Bags& in) {
    return std::get<0>(at::embedding_bag(table, in.indices, in.offsets, false, 0, false, {}, true));
  };
  const auto bags = [](std::int64_t count) {
    return Bags{at::randint(100, {24}, on_device(at::kLong)),
                at::arange(count + 1, on_device(at::kLong)) * (24 / count)};
  };
  Buckets buckets{.sizes = {5, 13}, .fields = {"offsets"}};
  auto zeros = graphed<Bags>(body, {.buckets = buckets});
  or_throw(zeros.prepare({bags(4)}));  // The pool is sized by padding this to the largest bucket.
  CHECK_ERROR(zeros(bags(3)), invalid_argument, "offsets", "last_element");
  buckets.pads = {{"offsets", last_element}};
  auto net = graphed<Bags>(body, {.buckets = buckets});
  for (const std::int64_t count : {3, 4, 2, 8, 6, 12}) {
    const Bags in = bags(count);
    CHECK(close(or_throw(net(in)), body(in)));
  }
  CHECK_GE(net.stats().replays, 3);
  test::check_process_is_whole();
}

DEVICE_TEST("the top ids of a model pass the check although near ties flip") {
  const Tensor first = at::randn({2048, 512}, on_device()) / 45;
  // Each item has hundreds of near twins.
  const Tensor items = at::randn({512, 16}, on_device()).repeat({1, 256}) *
                       (1 + (1e-7 * at::randn({512, 4096}, on_device())));
  const auto body = [&](const Tensor& x) {
    return std::get<1>(x.mm(first).tanh().mm(items).topk(50));
  };
  const reprise::GraphedOptions options{.buckets = Buckets{.sizes = {256}}};
  int flips = 0;
  for (const std::int64_t rows : {1, 3, 9, 17, 40, 70}) {
    const Tensor x = at::randn({rows, 2048}, on_device());
    const Tensor as_padded = body(at::constant_pad_nd(x, {0, 0, 0, 256 - rows})).slice(0, 0, rows);
    flips += same(as_padded, body(x)) ? 0 : 1;
    const auto net = graphed<Tensor>(body, options);
    CHECK(same(or_throw(net(x)), body(x)));
    CHECK(same(or_throw(net(x)), as_padded));
  }
  CHECK_GT(flips, 0);
  const auto leaky = [&](const Tensor& x) { return body(x - x.mean(0)); };
  // With few rows and a mean near zero, the same ids come first in one example of twelve.
  const Tensor offset = at::randn({40, 2048}, on_device()) + 1;
  CHECK_ERROR(graphed<Tensor>(leaky, options)(offset), replay_mismatch, "pad");
}

DEVICE_TEST("noise of an unpadded shape needs no option and leaves the check on") {
  const auto body = [](const Tensor& x) { return x + at::randn({16}, x.options()); };
  const Buckets buckets{.sizes = {8}};
  auto net = graphed<Tensor>(body, {.buckets = buckets});
  const Tensor x = at::ones({5, 16}, on_device());
  CHECK(same(test::draws(1, 3, [&] { return or_throw(net(x)); }),
             test::draws(1, 3, [&] { return body(x); })));
  const auto leaky = [&](const Tensor& in) { return body(in).mean(0); };
  CHECK_ERROR(graphed<Tensor>(leaky, {.buckets = buckets, .pad_random = true})(x), replay_mismatch,
              "pad");
}
#endif

}  // namespace ragged_test
