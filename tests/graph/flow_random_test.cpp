// Random numbers in loops and branches.

#include <torch/nn/modules/rnn.h>

#include <limits>

#include "support/breaks.hpp"
#include "support/flow.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
namespace flow_random_test {

using at::Tensor;
using reprise::cond;
using reprise::or_throw;
using test::check_paths;
using test::gpu;
using test::Job;
using test::job;
using test::maybe;
using test::same;
using test::times;

Tensor noisy(const Tensor& x) { return x + at::randn_like(x); }
Tensor dropped(const Tensor& x) { return at::dropout(x, 0.5, true) + at::rand({8}, gpu()); }

GPU_TEST("a call draws the numbers of an eager call from the same seed, on every path") {
  const auto body = [](const Job& in) {
    Tensor x = times(in.n, noisy(in.x), [&](const Tensor& y) {
      const Tensor z = cond(
          at::rand({}, gpu()) < 0.5, [&] { return times(in.n - 2, y, noisy); },
          [&] { return dropped(y); });
      return maybe(z.sum() > 0, z, noisy);
    });
    x = cond(in.n > 1, [&] { return x; }, [&] { return dropped(x); });
    x = cond(in.n > 2, [&] { return x * 2; }, [&] { return noisy(x); });
    return noisy(x);
  };
  for (const std::int64_t first : {0, 1, 6}) check_paths(body, first, {0, 1, 2, 3, 9});
}

GPU_TEST("no iteration of any call repeats the numbers of another") {
  for (const std::int64_t most : {std::int64_t{6}, std::numeric_limits<std::int64_t>::max()}) {
    const auto body = [&](const Job& in) {
      const auto step = [](const Tensor& x) {
        return at::cat({x.slice(0, 1), at::rand({1}, gpu(at::kDouble))});
      };
      return times(in.n, at::zeros({6}, gpu(at::kDouble)), step, most);
    };
    auto graph = or_throw(reprise::capture(body, job(0)));
    std::vector<Tensor> drawn;
    for (int call = 0; call < 4; ++call)
      drawn.insert(drawn.end(), {or_throw(graph(job(6))), at::rand({1}, gpu(at::kDouble))});
    CHECK_EQ(std::get<0>(at::_unique(at::cat(drawn))).numel(), 28);
  }
}

GPU_TEST("a loop that runs to its limit leaves the generator where an eager call does") {
  const test::TensorBody body = [](const Tensor& x) {
    return times(x.numel() + at::zeros({}, gpu()), x, noisy, 8);
  };
  test::check_like_twin(or_throw(reprise::capture(body, test::signs(1))), body,
                        {test::signs(2), test::signs(3)});
}

GPU_TEST("each generator follows its own draws through a loop") {
  at::Generator own = at::globalContext().defaultGenerator(at::kCUDA).clone();
  const auto body = [&](const Job& in) {
    const auto step = [&](const Tensor& x) {
      return maybe(x.sum() > 0, noisy(x),
                   [&](const Tensor& y) { return y - at::rand({8}, own, gpu()); });
    };
    return step(times(in.n, in.x, step));
  };
  auto graph = or_throw(reprise::capture(body, job(0)));
  CHECK(graph.report().verified);
  for (const std::int64_t n : {0, 1, 7}) {
    at::manual_seed(n), own.set_current_seed(99);
    const Tensor actual = or_throw(graph(job(n)));
    at::manual_seed(n), own.set_current_seed(99);
    CHECK(same(actual, body(job(n))));
  }
}

GPU_TEST("a break that draws goes on from where a loop has come to") {
  const auto body = [](const Job& in) {
    const Tensor x = reprise::eagerly(noisy, times(in.n, in.x, noisy));
    return noisy(reprise::eagerly([](const Tensor& y) { return y * 2; }, times(in.n, x, dropped)));
  };
  for (const std::int64_t first : {0, 3}) check_paths(body, first, {0, 1, 5});
}

GPU_TEST("a break that draws goes on from the draws between two loops") {
  const auto body = [](const Job& in) {
    const auto twice = [](const Tensor& x) { return x * 2; };
    return noisy(reprise::eagerly(noisy, times(in.n, noisy(times(in.n, in.x, twice)), twice)));
  };
  for (const std::int64_t first : {0, 3}) check_paths(body, first, {0, 1, 5});
}

GPU_TEST("cuDNN's dropout has to be seeded before a loop that draws") {
  torch::nn::LSTM lstm{torch::nn::LSTMOptions{8, 8}.num_layers(2).dropout(0.5)};
  lstm->to(at::kCUDA);
  const at::NoGradGuard no_grad;
  const auto recur = [&](const Tensor& x) { return std::get<0>(lstm(x.unsqueeze(1))).squeeze(1); };
  CHECK_ERROR(reprise::capture([&](const Job& in) { return times(in.n, in.x, recur); }, job(1)),
              invalid_argument, "recurrent network with dropout");
  check_paths([&](const Job& in) { return times(in.n, recur(in.x), noisy); }, 1, {0, 4});
  lstm->eval();
  check_paths([&](const Job& in) { return times(in.n, in.x, recur); }, 0, {0, 4});
}

}  // namespace flow_random_test
#endif
