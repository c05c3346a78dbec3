// A graph owns what its nodes use, whatever becomes of the caches of libtorch's libraries.

#include <torch/torch.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/fft.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
#include "reprise/cuda/fft.hpp"

namespace libraries_test {

using namespace test::fft;
using reprise::detail::FftShape;
using Tensors = std::vector<Tensor>;
using reprise::or_throw;
using test::captured;
using test::gpu;

TEST_CASE("cuFFT is bound from the library that libtorch has loaded") {
  CHECK(static_cast<bool>(reprise::detail::cufft().execute));
}

/// Equal in every bit, the sign of a zero included.
bool same_bits(const Tensor& a, const Tensor& b) {
  const auto bytes = [](const Tensor& x) {
    return x.resolve_conj().clone(at::MemoryFormat::Contiguous).flatten().view(at::kByte);
  };
  return a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() &&
         at::equal(bytes(a), bytes(b));
}

/// Destroys libtorch's plans, and has others take their memory.
void evict_plans() {
  c10::cuda::device_synchronize();
  at::_cufft_clear_plan_cache(0);
  for (const std::int64_t length : {137, 139, 900, 1100}) {
    (void)at::fft_rfft(at::ones({8, length}, gpu()));
  }
  c10::cuda::device_synchronize();
}

using Body = std::function<Tensors(const Tensor&)>;

/// Captures `body`, and compares it with eager on another input once libtorch's plans are gone.
void check_outlives_plans(const Body& body, const Tensor& example) {
  auto exec = captured(body, example);
  const Tensor x = example.flip(-1);
  const Tensors eager = body(x);
  evict_plans();
  const Tensors replayed = or_throw(exec(x));
  REQUIRE_EQ(replayed.size(), eager.size());
  for (std::size_t i = 0; i < eager.size(); ++i) {
    CAPTURE(i);
    CHECK(same_bits(replayed[i], eager[i]));
  }
}

Tensors there_and_back(const Tensor& x) {
  const Tensor spectrum = at::fft_rfft(x);
  return {spectrum, at::fft_irfft(spectrum, x.size(-1))};
}

ISOLATED_GPU_TEST("an FFT replays after libtorch's plans are gone, whatever the cache's size") {
  for (const std::int64_t size : {4096, 2, 0}) {
    at::_cufft_set_plan_cache_max_size(0, size);
    for (const std::int64_t length : {1000, 131}) {
      CAPTURE(size);
      CAPTURE(length);
      check_outlives_plans(there_and_back, at::randn({8, length}, gpu()));
    }
  }
}

ISOLATED_GPU_TEST("FFTs with reprise's plans have eager's bits and strides for any layout") {
  for (const at::ScalarType dtype : {at::kFloat, at::kComplexFloat}) {
    for (const Tensor& x : views_of(at::randn({2, 3, 4, 5, 6}, gpu(dtype)))) {
      for (const Dims& dims : choices_of_dims()) {
        std::vector<std::shared_ptr<void>> plans;
        const auto run = [&](const FftShape& shape, const Tensor& in, const Tensor& out,
                             bool forward) {
          const auto plan = reprise::detail::fft_plan(shape);
          plans.push_back(plan);
          plan->run(in, out, forward);
        };
        for (const Call& call : calls_on(x, dims)) {
          INFO(call.describe());
          const Tensor result = call.by(run);
          const Tensor eager = call.by_libtorch();
          CHECK(same_bits(result, eager));
          CHECK_EQ(result.strides(), eager.strides());
        }
      }
    }
  }
}

ISOLATED_GPU_TEST("captured FFTs have eager's bits for each norm, rank and precision") {
  const auto body = [](const Tensor& x) {
    const Tensor spectrum = at::fft_fft2(x.transpose(0, 3), {}, {-2, -1}, "ortho");
    Tensor out = at::empty({3, 3, 10, x.size(3)}, spectrum.options());
    at::fft_rfft_out(out, x, {}, 1, "forward");
    return Tensors{spectrum,
                   out,
                   at::fft_ifft(spectrum.conj(), {}, 1),
                   at::fft_fftn(x),
                   at::fft_rfft(x.slice(3, 1), {}, -1, "forward"),
                   at::fft_irfftn(at::fft_rfftn(x.slice(2, 0, {}, 2))),
                   at::fft_hfft(spectrum)};
  };
  check_outlives_plans(body, at::randn({3, 4, 10, 131}, gpu()));
  check_outlives_plans(body, at::randn({3, 4, 10, 100}, gpu(at::kDouble)));
}

ISOLATED_GPU_TEST("captured FFTs have eager's bits in half precision") {
  const auto body = [](const Tensor& x) {
    const Tensor spectrum = at::fft_rfft(x, {}, 0, "ortho");
    return Tensors{at::view_as_real(spectrum), at::fft_irfft(spectrum, {}, 0),
                   at::view_as_real(at::fft_fft2(x))};
  };
  check_outlives_plans(body, at::randn({64, 32}, gpu(at::kHalf)));
}

ISOLATED_GPU_TEST("gradients pass through a captured FFT") {
  for (const std::int64_t length : {1000, 131}) {
    const Tensor filter = at::randn({length}, gpu()).requires_grad_();
    const auto body = [&](const Tensor& x) {
      const Tensor y = at::fft_irfft(at::fft_rfft(x) * at::fft_rfft(filter), length);
      return torch::autograd::grad({y.square().sum()}, {filter});
    };
    check_outlives_plans(body, at::randn({8, length}, gpu()));
  }
}

ISOLATED_GPU_TEST("an FFT is captured in inference mode") {
  const c10::InferenceMode inference;
  check_outlives_plans(there_and_back, at::randn({8, 1000}, gpu()));
}

ISOLATED_GPU_TEST("graphs share an FFT plan, which goes with the last of them") {
  const Tensor x = at::randn({8, 1000}, gpu(at::kComplexFloat));
  const auto body = [](const Tensor& in) { return at::fft_fft(in); };
  std::weak_ptr<void> plan;
  {
    auto second = [&] {
      const auto first = captured(body, x);
      plan = reprise::detail::fft_plan({x.scalar_type(), x.scalar_type(), 8, {1000}});
      CHECK_EQ(plan.use_count(), 1);
      return captured(body, x);
    }();
    CHECK_EQ(plan.use_count(), 1);
    evict_plans();
    CHECK(same_bits(or_throw(second(x)), body(x)));
  }
  CHECK(plan.expired());
}

auto scoped_rfft(const Tensor& x) {
  auto scope = or_throw(reprise::GraphCapture<Tensor>::begin(x));
  const Tensor spectrum = at::fft_rfft(scope.inputs());
  return or_throw(std::move(scope).finish(spectrum));
}

ISOLATED_GPU_TEST("a GraphCapture plans its FFTs as it goes") {
  const Tensor x = at::randn({8, 1000}, gpu());
  const Tensor eager = at::fft_rfft(x);
  auto exec = scoped_rfft(x);
  evict_plans();
  CHECK(same_bits(or_throw(exec(x)), eager));
}

ISOLATED_GPU_TEST("a GraphCapture that cannot plan an FFT notices when libtorch's plan is gone") {
  const Tensor x = at::randn({8, 131}, gpu());
  const Tensor eager = at::fft_rfft(x);
  auto exec = scoped_rfft(x);
  CHECK(same_bits(or_throw(exec(x)), eager));
  at::_cufft_clear_plan_cache(0);
  CHECK_ERROR(exec(x), stale_tensor, "reprise::capture");
  (void)at::fft_rfft(x);
  CHECK_ERROR(exec(x), stale_tensor);
}

GPU_TEST_WITH_ENV("a convolution replays after cuDNN's plan is gone",
                  "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT=1") {
  for (const at::ScalarType dtype : {at::kFloat, at::kHalf}) {
    const auto random = [&](at::IntArrayRef sizes) {
      return at::randn(sizes, gpu(dtype)).contiguous(at::MemoryFormat::ChannelsLast);
    };
    const Tensor weight = random({64, 64, 3, 3});
    const Tensor x = random({8, 64, 32, 32});
    const auto body = [&](const Tensor& in) { return at::conv2d(in, weight); };
    const Tensor eager = body(x);
    auto exec = captured(body, x);
    for (std::int64_t size = 8; size < 16; ++size) (void)body(random({2, 64, size, size}));
    CHECK(same_bits(or_throw(exec(x)), eager));
  }
}

}  // namespace libraries_test
#endif
