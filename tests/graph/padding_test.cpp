// Graphed with buckets: padding in, cutting back out, and refusing when that changes the answer.

#include <cstdint>
#include <functional>
#include <future>
#include <numeric>
#include <tuple>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/bodies.hpp"
#include "support/devices.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"
#include "support/twins.hpp"

namespace padding_test {

using at::Tensor;
using reprise::Buckets;
using reprise::graphed;
using reprise::or_throw;
using test::affine;
using test::close;
using test::on_device;
using test::same;

struct Text {
  Tensor tokens, mask, bias;
  reprise::Value<std::int64_t> length{0};
};

TEST_CASE("buckets that make no sense are refused on any device") {
  const auto call_with = [](const Buckets& buckets) {
    auto net =
        graphed<Text>([](const Text& in) { return in.tokens + in.mask; }, {.buckets = buckets});
    return net({at::ones({3}), at::ones({3}), at::ones({3})});
  };
  CHECK(call_with({.sizes = {4, 8}, .fields = {"tokens", "mask"}}).has_value());
  CHECK_ERROR(call_with({.sizes = {0, 4}}), invalid_argument, "sizes");
  CHECK_ERROR(call_with({.sizes = {4}, .fields = {"token"}}), invalid_argument, "token");
  CHECK_ERROR(call_with({.sizes = {4}, .true_size = "mask"}), invalid_argument, "mask");
}

#if REPRISE_HAS_CUDA
Tensor batch(std::int64_t rows) { return at::randn({rows, 16}, on_device()); }
Buckets powers_of_two() { return {.dim = 0, .sizes = {2, 4, 8, 16}}; }

DEVICE_TEST("one graph serves every size of its bucket and larger sizes run eagerly") {
  const test::Mlp model{test::device_type()};
  auto net = graphed<Tensor>(std::cref(model), {.buckets = powers_of_two()});
  or_throw(net.prepare({batch(2), batch(4), batch(8), batch(16)}));
  for (const std::int64_t rows : {16, 9, 1, 2, 3, 4, 8, 5, 7, 12, 17, 40}) {
    INFO(rows, " rows");
    const Tensor x = batch(rows);
    CHECK(close(or_throw(net(x)), model(x)));
  }
  CHECK_EQ(net.stats().captures, 4);
  CHECK_EQ(net.stats().eager_calls, 2);
}

DEVICE_TEST("only the output dimensions that follow the input's are cut back") {
  const auto body = [](const Tensor& x) {
    return std::vector{affine(x).t(), x.unsqueeze(1) - x.unsqueeze(0), x.abs().amax(0)};
  };
  auto net = graphed<Tensor>(body, {.buckets = powers_of_two()});
  for (const std::int64_t rows : {16, 11, 9, 16}) {
    const Tensor x = batch(rows);
    const std::vector<Tensor> actual = or_throw(net(x));
    const std::vector<Tensor> expected = body(x);
    for (std::size_t i = 0; i < expected.size(); ++i) CHECK(same(actual.at(i), expected[i]));
  }
}

DEVICE_TEST("rows from a longer earlier call never leak and the pad value takes their place") {
  auto sum =
      graphed<Tensor>([](const Tensor& x) { return x.sum(0); }, {.buckets = Buckets{.sizes = {8}}});
  auto product = graphed<Tensor>([](const Tensor& x) { return x.prod(0); },
                                 {.buckets = Buckets{.sizes = {8}, .pad = 1}});
  for (const std::int64_t rows : {8, 5, 7, 1, 8, 2}) {
    const Tensor x = at::randint(2, 5, {rows, 16}, on_device(at::kLong));
    CHECK(same(or_throw(sum(x)), x.sum(0)));
    CHECK(same(or_throw(product(x)), x.prod(0)));
  }
}

DEVICE_TEST("batch and length are padded at once by field and the body gets the true length") {
  const auto body = [](const Text& in) {
    const Tensor weighted = in.tokens * in.mask;
    return std::tuple{weighted, weighted.sum(1, true) * in.length.tensor() + in.bias};
  };
  const std::vector<Buckets> buckets{
      {.dim = 0, .sizes = {2, 4}, .fields = {"tokens", "mask"}},
      {.dim = 1, .sizes = {8, 32}, .fields = {"tokens", "mask"}, .true_size = "length"}};
  auto net = graphed<Text>(body, {.buckets = buckets});
  for (const std::int64_t rows : {3, 4, 1, 2}) {
    for (const std::int64_t length : {32, 9, 8, 3, 20}) {
      INFO(rows, " rows of ", length);
      const Text in{at::randint(100, {rows, length}, on_device(at::kLong)),
                    at::rand({rows, length}, on_device()) < 0.7,
                    at::arange(3, on_device(at::kLong))};
      const auto [weighted, pooled] = or_throw(net(in));
      CHECK(same(weighted, in.tokens * in.mask));
      CHECK(same(pooled, (in.tokens * in.mask).sum(1, true) * length + in.bias));
    }
  }
  CHECK_EQ(net.stats().captures, 4);
}

DEVICE_TEST("a padded input that the body writes is cut back into the caller's tensor") {
  auto net = graphed<Tensor>([](const Tensor& x) { x.add_(1); }, {.buckets = powers_of_two()});
  const Tensor whole = at::zeros({8, 16}, on_device());
  for (int call = 0; call < 2; ++call) or_throw(net(whole.narrow(0, 0, 5)));
  CHECK(same(whole.narrow(0, 0, 5), at::full({5, 16}, 2, on_device())));
  CHECK(same(whole.narrow(0, 5, 3), at::zeros({3, 16}, on_device())));
}

DEVICE_TEST("padding that changes the answer is an error though a full bucket works") {
  const auto centred = [](const Tensor& x) { return x - x.mean(0); };
  auto net = graphed<Tensor>(centred, {.buckets = powers_of_two()});
  const Tensor full = batch(8) + 3;
  CHECK(close(or_throw(net(full)), centred(full)));
  for (const std::int64_t rows : {5, 6, 3}) {
    CHECK_ERROR(net(batch(rows) + 3), replay_mismatch, "pad");
  }
}

DEVICE_TEST("padding that changes only written state is an error and leaves the state alone") {
  const Tensor running_mean = at::zeros({16}, on_device());
  const auto body = [&](const Tensor& x) { return running_mean.add_(x.mean(0)), affine(x); };
  auto net = graphed<Tensor>(body, {.buckets = powers_of_two()});
  CHECK_ERROR(net(batch(5) + 3), replay_mismatch, "pad");
  CHECK(same(running_mean, at::zeros({16}, on_device())));
}

DEVICE_TEST("padding that writes state is refused whatever the example and the state hold") {
  struct In {
    Tensor slots, x;
  };
  for (const at::ScalarType dtype : {at::kFloat, at::kLong}) {
    for (const std::int64_t first : {1, 0}) {
      const Tensor cache = at::zeros({4, 16}, on_device(dtype));
      const Tensor expected = cache.clone();
      auto net = graphed<In>([&](const In& in) { cache.index_copy_(0, in.slots, in.x); },
                             {.buckets = Buckets{.sizes = {2}}});
      int refused = 0;
      for (const Tensor& slots :
           {at::full({1}, first, on_device(at::kLong)), at::arange(0, 3, 2, on_device(at::kLong)),
            at::full({1}, 3, on_device(at::kLong))}) {
        const Tensor x = at::randint(2, 9, {slots.size(0), 16}, on_device(dtype));
        if (const auto result = net({slots, x})) {
          expected.index_copy_(0, slots, x);
        } else {
          CHECK_ERROR(result, replay_mismatch, "pad");
          ++refused;
        }
        // Two writes to one slot may land in either order.
        if (first != 0 || slots.size(0) > 1 || slots[0].item<int>() != 0)
          CHECK(same(cache, expected));
      }
      CHECK_GT(refused, 0);
    }
  }
}

DEVICE_TEST("padding that leaks is refused for an example of zeros and beside a mask") {
  const auto centred = [](const Tensor& x) { return x - x.mean(0); };
  CHECK_ERROR(graphed<Tensor>(centred, {.buckets = powers_of_two()})(batch(5) * 0), replay_mismatch,
              "other values");
  const auto masked = [&](const Tensor& x) {
    const Tensor y = centred(x);
    y.select(1, 0).fill_(-1e9);
    return y;
  };
  CHECK_ERROR(graphed<Tensor>(masked, {.buckets = powers_of_two()})(batch(5) + 3), replay_mismatch,
              "pad");
}

DEVICE_TEST("the comparison of a padded call counts as one call") {
  const Tensor total = at::zeros({16}, on_device());
  auto net =
      graphed<Tensor>([&](const Tensor& x) { total.add_(x.sum(0)); }, {.buckets = powers_of_two()});
  for (const std::int64_t rows : {5, 3, 6}) or_throw(net(at::ones({rows, 16}, on_device())));
  CHECK(same(total, at::full({16}, 14, on_device())));
}

GPU_TEST("padding a body that draws random numbers needs its option") {
  const auto body = [](const Tensor& x) { return at::dropout(x, 0.5, true); };
  const Tensor x = at::ones({5, 16}, on_device());
  CHECK_ERROR(graphed<Tensor>(body, {.buckets = powers_of_two()})(x), invalid_argument,
              "pad_random");
  auto net = graphed<Tensor>(body, {.buckets = powers_of_two(), .pad_random = true});
  const Tensor y = or_throw(net(x));
  CHECK(same(y, (y != 0) * x * 2));
  CHECK_FALSE(same(y, or_throw(net(x))));
}

DEVICE_TEST("fields that disagree about a bucketed dimension are not padded into agreeing") {
  using In = std::tuple<Tensor, Tensor>;
  auto net = graphed<In>([](const In& in) { return std::get<0>(in) + std::get<1>(in); },
                         {.buckets = powers_of_two()});
  (void)or_throw(net({batch(7), batch(7)}));
  CHECK_ERROR(net({batch(5), batch(6)}), input_mismatch, "5", "6");
}

ISOLATED_GPU_TEST("32 buckets take little more memory than the largest in either order") {
  const auto body = [](const Tensor& x) { return (x.sin() * x.cos()).tanh(); };
  std::vector<std::int64_t> ascending(32);
  std::iota(ascending.begin(), ascending.end(), 1);
  const Tensor table = at::randn({32, test::mebibyte / 2}, on_device());
  const auto bytes_for = [&](const std::vector<std::int64_t>& calls) {
    c10::cuda::CUDACachingAllocator::emptyCache();
    const std::int64_t before = test::Memory::now().reserved;
    auto net = graphed<Tensor>(body, {.buckets = Buckets{.sizes = ascending}});
    for (const std::int64_t rows : calls) {
      const Tensor x = table.narrow(0, 0, rows);
      or_throw(net.prepare({x}));
      REQUIRE(same(or_throw(net(x)), body(x)));
    }
    CHECK_EQ(net.stats().graphs, calls.size());
    c10::cuda::CUDACachingAllocator::emptyCache();
    return static_cast<double>(test::Memory::now().reserved - before);
  };
  const double largest = bytes_for({32});
  CHECK_LE(bytes_for(ascending), 1.3 * largest);
  CHECK_LE(bytes_for({ascending.rbegin(), ascending.rend()}), 1.3 * largest);
}
#endif

DEVICE_TEST(
    "a call is eager if a slow one on another thread keeps its padding from being checked") {
  for (const bool grad : {false, true}) {
    const at::AutoGradMode mode{grad};
    const Tensor calls = at::zeros({}, device);
    const Tensor weight = at::ones({}, device).requires_grad_();
    std::promise<void> entered;
    std::promise<void> released;
    const auto body = [&](const Tensor& x) {
      if (x.size(0) == 9) {
        entered.set_value();
        released.get_future().wait();
        return x;
      }
      calls.add_(1);
      return x * weight;
    };
    reprise::GraphedOptions options = test::following();
    options.buckets = reprise::Buckets{.sizes = {8}};
    const auto net = reprise::graphed<Tensor>(body, options);
    reprise::or_throw(net(at::ones({8}, device)));
    auto slow = std::async(std::launch::async, [&] { return net(at::ones({9}, device)); });
    entered.get_future().wait();

    const Tensor x = at::ones({3}, device);
    const reprise::Result<Tensor> result = net(x);
    released.set_value();
    CHECK(slow.get().has_value());
    CHECK(test::same(reprise::or_throw(result), x));
    for (int call = 0; call < 6; ++call) CHECK(test::same(reprise::or_throw(net(x)), x));
    CHECK_EQ(calls.item<float>(), 8);
    CHECK_GT(net.stats().replays, 0);
  }
}

}  // namespace padding_test
