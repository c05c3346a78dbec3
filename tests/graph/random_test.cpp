// Replays draw the random numbers that eager calls would have drawn.

#include <ATen/ATen.h>

#include <array>
#include <cstdint>
#include <vector>

#include "reprise/reprise.hpp"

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

}  // namespace random_test
#endif
