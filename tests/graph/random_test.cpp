// Replays draw the random numbers that eager calls would have drawn.

#include <torch/torch.h>

#include <array>
#include <cstdint>
#include <vector>

#include "reprise/train.hpp"

#if REPRISE_HAS_CUDA
#include <ATen/cuda/CUDAGeneratorImpl.h>
#endif

#include "support/bodies.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
namespace random_test {

using at::Tensor;
using reprise::or_throw;
using test::captured;
using test::draws;
using test::gpu;
using test::same;

Tensor batch() { return at::randn({4, 16}, gpu()); }
Tensor noisy(const Tensor& x) { return at::dropout(x, 0.5, true) + at::randn_like(x); }

GPU_TEST("replays and eager draws share one sequence and follow reseeding") {
  const Tensor x = batch();
  auto exec = captured(noisy, x);
  for (const std::uint64_t seed : {1, 2, 1}) {
    int call = 0;
    const auto mixed = [&] {
      if (++call % 3 == 0) return noisy(x);
      if (call % 3 == 1) return or_throw(exec(x));
      exec.inputs().copy_(x);
      or_throw(exec.replay());
      return exec.outputs().clone();
    };
    const Tensor expected = draws(seed, 9, [&] { return noisy(x); });
    CHECK(same(draws(seed, 9, mixed), expected));
  }
}

GPU_TEST("a custom generator needs no registering") {
  at::Generator generator = at::cuda::detail::createCUDAGenerator();
  const auto body = [&](const Tensor& x) {
    return noisy(x) + at::rand(x.sizes(), generator, x.options());
  };
  const Tensor x = batch();
  generator.set_current_seed(11);
  const Tensor expected = draws(4, 5, [&] { return body(x); });
  const std::uint64_t offset = generator.get_offset();

  generator.set_current_seed(11);
  auto exec = captured(body, x);
  CHECK(same(draws(4, 5, [&] { return or_throw(exec(x)); }), expected));
  CHECK_EQ(generator.get_offset(), offset);
}

GPU_TEST("two random graphs on two streams draw the eager sequence") {
  const Tensor x = batch();
  const Tensor expected = draws(6, 40, [&] { return noisy(x); });
  std::array execs{captured(noisy, x), captured(noisy, x)};
  const std::array streams{c10::cuda::getStreamFromPool(), c10::cuda::getStreamFromPool()};
  c10::cuda::device_synchronize();
  at::manual_seed(6);
  std::vector<Tensor> results;
  for (std::size_t i = 0; i < 40; ++i) {
    const c10::cuda::CUDAStreamGuard on_stream{streams.at(i % 2)};
    if (i < 2) test::stall(5'000);
    results.push_back(or_throw(execs.at(i % 2)(x)));
  }
  c10::cuda::device_synchronize();
  CHECK(same(at::stack(results), expected));
}

GPU_TEST("a GraphCapture draws the eager sequence") {
  const Tensor x = batch();
  const Tensor expected = draws(8, 3, [&] { return noisy(x); });
  at::manual_seed(8);
  auto scope = or_throw(reprise::GraphCapture<Tensor>::begin(x));
  const Tensor out = noisy(scope.inputs());
  auto exec = or_throw(std::move(scope).finish(out));
  for (int i = 0; i < 3; ++i) CHECK(same(or_throw(exec(x)), expected[i]));
}

GPU_TEST("a body may save and restore a generator as checkpointing does") {
  for (at::Generator generator :
       {at::cuda::detail::getDefaultCUDAGenerator(), at::cuda::detail::createCUDAGenerator()}) {
    for (const bool ends_rewound : {false, true}) {
      const auto body = [&](const Tensor& x) {
        const auto draw = [&] { return at::rand(x.sizes(), generator, x.options()); };
        const Tensor start = generator.get_state();
        std::vector results{draw(), draw()};
        const Tensor end = generator.get_state();
        generator.set_state(start);
        results.push_back(draw());
        generator.set_state(end);
        results.push_back(draw());
        if (ends_rewound) generator.set_state(end);
        return at::stack(results);
      };
      const Tensor x = batch();
      generator.set_current_seed(3);
      const std::array expected{body(x), body(x), body(x)};
      const std::uint64_t offset = generator.get_offset();

      generator.set_current_seed(3);
      auto exec = captured(body, x);
      auto scope = or_throw(reprise::GraphCapture<Tensor>::begin(x));
      const Tensor out = body(scope.inputs());
      auto scoped = or_throw(std::move(scope).finish(out));
      CHECK(same(or_throw(exec(x)), expected[0]));
      CHECK(same(or_throw(scoped(x)), expected[1]));
      CHECK(same(or_throw(exec(x)), expected[2]));
      CHECK_EQ(generator.get_offset(), offset);
    }
  }
}

GPU_TEST("a body that restores an older state or sets an offset is refused") {
  at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator();
  const Tensor x = batch();
  const Tensor fixed = generator.get_state();
  const auto restores = [&](const Tensor& in) { return generator.set_state(fixed), noisy(in); };
  CHECK_ERROR(reprise::capture(restores, x), host_value_changes, "reseeds");
  CHECK(same(generator.get_state(), fixed));
  const auto rewinds = [&](const Tensor& in) {
    const std::uint64_t offset = generator.get_offset();
    const Tensor first = noisy(in);
    generator.set_offset(offset);
    return first + noisy(in);
  };
  CHECK_ERROR(reprise::capture(rewinds, x), capture_failed, "use get_state");
  test::check_process_is_whole();
}

GPU_TEST("a draw outside any operator advances the sequence in each replay") {
  at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator();
  const auto body = [&](const Tensor& x) {
    (void)generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(8);
    return noisy(x);
  };
  const Tensor x = batch();
  const Tensor expected = draws(3, 3, [&] { return body(x); });
  at::manual_seed(3);
  auto exec = captured(body, x);
  for (int i = 0; i < 3; ++i) CHECK(same(or_throw(exec(x)), expected[i]));
}

GPU_TEST("a generator that is replaced for each request is followed") {
  at::Generator generator = at::cuda::detail::createCUDAGenerator();
  const auto body = [&](const Tensor& x) { return at::rand(x.sizes(), generator, x.options()); };
  const Tensor x = batch();
  auto exec = captured(body, x);
  auto net = reprise::graphed<Tensor>(body);
  for (const std::uint64_t seed : {1, 2, 3}) {
    generator = at::cuda::detail::createCUDAGenerator();
    generator.set_current_seed(seed);
    const Tensor expected = body(x);
    generator.set_current_seed(seed);
    CHECK(same(or_throw(net(x)), expected));
    CHECK_ERROR(exec(x), stale_tensor, "generator");
  }
}

torch::nn::LSTM lstm_with_dropout() {
  at::manual_seed(0);
  torch::nn::LSTM lstm{torch::nn::LSTMOptions{16, 16}.num_layers(2).dropout(0.5)};
  lstm->to(at::kCUDA);
  return lstm;
}

ISOLATED_GPU_TEST("an LSTM with dropout follows reseeding among eager calls and other graphs") {
  const torch::NoGradGuard no_grad;
  torch::nn::LSTM lstm = lstm_with_dropout();
  const auto body = [&](const Tensor& x) { return noisy(std::get<0>(lstm(noisy(x)))); };
  const Tensor x = at::randn({5, 4, 16}, gpu());
  at::manual_seed(1);
  auto exec = captured(body, x);
  const Tensor first = or_throw(exec(x));
  CHECK(same(first, draws(1, 1, [&] { return body(x); })[0]));

  auto other = captured(noisy, x);
  auto net = reprise::graphed<Tensor>(body, {.recheck = 4});
  for (const std::uint64_t seed : {1, 2, 2, 1}) {
    const Tensor expected = draws(seed, 7, [&] { return noisy(body(x)); });
    std::uint64_t turn = seed;
    const auto mixed = [&] {
      ++turn;
      return or_throw(other(turn % 3 == 0 ? body(x) : or_throw(turn % 3 == 1 ? exec(x) : net(x))));
    };
    CHECK(same(draws(seed, 7, mixed), expected));
  }
  CHECK_EQ(net.stats().captures, 1);
  CHECK_EQ(net.stats().eager_calls, 0);
}

ISOLATED_GPU_TEST("an LSTM with dropout trains from one graph as in eager mode") {
  const auto train = [](bool enabled) {
    torch::nn::LSTM lstm = lstm_with_dropout();
    reprise::Adam optimizer{lstm->parameters()};
    const auto loss = [&](const Tensor& x) { return std::get<0>(lstm(x)).square().mean(); };
    auto step = reprise::train_step<Tensor>(loss, optimizer,
                                            {.graphed = {.enabled = enabled, .recheck = 4}});
    const Tensor x = at::randn({5, 4, 16}, gpu());
    const Tensor losses = draws(7, 10, [&] { return or_throw(step(x)); });
    CHECK_EQ(step.stats().captures, enabled ? 1 : 0);
    CHECK_EQ(step.stats().replays, enabled ? 10 : 0);
    return losses;
  };
  CHECK(at::allclose(train(true), train(false), 1e-3, 0));
}

}  // namespace random_test
#endif
