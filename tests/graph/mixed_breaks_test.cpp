// Breaks in the midst of everything else that a graph does.

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <torch/nn/modules/rnn.h>

#include "support/breaks.hpp"
#include "support/random_program.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
namespace mixed_breaks_test {

using at::Tensor;
using reprise::graphed;
using reprise::or_throw;
using test::captured;
using test::check_like_twin;
using test::gpu;
using test::RandomProgram;
using test::same;
using test::signs;
using test::TensorBody;
using test::with_breaks;

std::vector<RandomProgram::Statement> break_statements() {
  using T = const Tensor&;
  using Row = std::int64_t;
  return {
      [](T to, T from, Row row) {
        (from[row].sum() > 0).item<bool>() ? to.mul_(0.5) : to.cos_().t_().t_();
      },
      [](T to, T from, Row row) { to[row].add_(from[row].index({from[0] > 0.9}).sum()).sin_(); },
      [](T to, T from, Row row) {
        to.narrow(0, 0, 1 + (from[row] > 0.99).sum().item<int>() / 2).neg_();
      },
      [](T to, T from, Row) { to.copy_(at::normal(to, from.abs())).tanh_(); },
      [](T to, T from, Row row) { to.masked_fill_(from > 0.5, from[row][0]); },
      [](T to, T from, Row) {
        to.add_(reprise::eagerly([](T x) { return x / (1 + x.max().abs().item<float>()); }, from))
            .sin_();
      },
      [](T to, T from, Row) { to.sub_(from.cpu().flip(0).mul_(0.5).cuda()).cos_(); },
      [](T to, T, Row) {
        to.mul_(at::arange(RandomProgram::side).sin().cuda()).add_(at::rand_like(to));
      },
      [](T to, T from, Row row) { to[from[row].argmax()].copy_(from[to[row].argmin()]); },
  };
}

void check_random_programs(unsigned first_seed) {
  constexpr std::size_t length = 16;
  const auto planted = break_statements();
  reprise::GraphedStats total;
  for (unsigned seed = first_seed; seed < first_seed + 8; ++seed) {
    INFO("seed ", seed);
    RandomProgram program{seed, length, RandomProgram::fusable_statements()};
    for (std::size_t i = 0; i < 4; ++i)
      program.plant((4 * i) + ((seed + i) % 4),
                    planted[(seed + (i * (1 + (seed % 4)))) % planted.size()]);
    at::manual_seed(seed);
    const Tensor state = at::randn({RandomProgram::side, RandomProgram::side}, gpu());
    const Tensor twin = state.clone();
    std::vector<Tensor> inputs(10);
    std::ranges::generate(inputs, [&] { return at::randn_like(state); });
    // Unverified, so that no fault is hidden by a more modest graph.
    const auto net = graphed<Tensor>(
        [&](const Tensor& x) { return program(x, state); },
        {.capture = {.overlap = seed % 2 == 0 ? reprise::Overlap::on : reprise::Overlap::off,
                     .verify = false,
                     .overlap_memory = seed % 4 == 1 ? 0U : 1U << 28U}});
    check_like_twin(net, [&](const Tensor& x) { return program(x, twin); }, inputs);
    CHECK(same(state, twin));
    CHECK_EQ(net.stats().fallbacks, 0);
    total.resumed += net.stats().resumed;
    total.eager_calls += net.stats().eager_calls;
  }
  CHECK((total.resumed > 0 && total.eager_calls > 0));
}

ISOLATED_GPU_TEST("random programs with breaks have eager's bits") { check_random_programs(0); }
ISOLATED_GPU_TEST("other random programs with breaks have eager's bits") {
  check_random_programs(8);
}

GPU_TEST("a loop may ask the device in each of its rounds") {
  const auto body = [](const Tensor& x) {
    Tensor y = x.abs() + 1;
    while ((y.max() < 1000).item<bool>()) y = y * 1.02;
    return y;
  };
  const auto exec = captured(body, signs(3), with_breaks);
  CHECK_GT(exec.report().breaks.size(), 250);
  check_like_twin(exec, body, {signs(3), signs(8), signs(4), signs(3)});
}

GPU_TEST("a break may lie in a branch, and may resize its `out`") {
  const auto body = [](const Tensor& x) {
    Tensor found = at::empty({0}, gpu(at::kLong));
    const Tensor y = x.exp();
    {
      const reprise::StreamScope scope{c10::cuda::getStreamFromPool()};
      at::nonzero_out(found, x > 0);
    }
    return y.index({found}) + y.sum();
  };
  check_like_twin(graphed<Tensor>(body), body,
                  {signs(3), signs(3) * 2, signs(5), signs(5), signs(0), signs(0)});
}

GPU_TEST("a break keeps its place under autocast, and in backward") {
  const test::Mlp mlp{at::kCUDA, /*trainable=*/true};
  const auto body = [&](const Tensor& x) {
    const test::Autocast autocast;
    const Tensor y = mlp(x.repeat({2})).view({2, 8}).index({at::indexing::Slice{}, x > 0});
    const Tensor loss = at::linalg_inv(y.mm(y.t()).to(at::kFloat) + at::eye(2, gpu())).prod();
    return torch::autograd::grad({loss}, {mlp.first})[0];
  };
  const auto net = graphed<Tensor>(body);
  for (int round = 0; round < 3; ++round)
    check_like_twin(net, body, {signs(3), signs(3) / 2, signs(5), signs(5), signs(3)});
  CHECK_GE(net.stats().replays, 4);
}

GPU_TEST("a new shape leaves every generator as in eager mode") {
  const auto body_with = [](const at::Generator& own) -> TensorBody {
    return [own](const Tensor& x) {
      test::stall(1);
      const Tensor first = at::normal(x, x.abs(), own) + at::rand_like(x);
      const Tensor kept = first.index({x > 0});
      return kept + at::randn(kept.sizes(), own, gpu());
    };
  };
  const at::Generator ours = at::cuda::detail::createCUDAGenerator();
  const at::Generator twin = ours.clone();
  check_like_twin(graphed<Tensor>(body_with(ours)), body_with(twin),
                  {signs(3), signs(3), signs(5), signs(5), signs(3)});
  CHECK_EQ(ours.get_offset(), twin.get_offset());
}

ISOLATED_GPU_TEST("a new shape leaves the dropout of cuDNN's recurrent networks as in eager mode") {
  const at::NoGradGuard no_grad;
  torch::nn::LSTM rnn{torch::nn::LSTMOptions{8, 8}.num_layers(2).dropout(0.5)};
  rnn->to(at::kCUDA);
  const TensorBody body = [&](const Tensor& x) {
    return std::get<0>(rnn(x + at::rand({1, 1, 8}, gpu()))).view({8}).index({x > 0});
  };
  const auto calls = [](const TensorBody& call) {
    at::manual_seed(1);
    std::vector<Tensor> results;
    for (const std::int64_t count : {7, 7, 8, 7, 8, 8, 6}) results.push_back(call(signs(count)));
    return at::cat(results);
  };
  const auto followed = graphed<Tensor>(body);
  CHECK(same(calls([&](const Tensor& x) { return or_throw(followed(x)); }), calls(body)));
  const auto net = graphed<Tensor>(body, test::snapshot());
  const TensorBody replayed = [&](const Tensor& x) { return or_throw(net(x)); };
  CHECK(same(calls(replayed), calls(body)));
  CHECK(same(calls(replayed), calls(body)));
}

}  // namespace mixed_breaks_test
#endif
