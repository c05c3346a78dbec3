// A graph owns what its nodes use, whatever becomes of the caches of libtorch's libraries.

#include <torch/torch.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cuda/fft.hpp"
#include "reprise/reprise.hpp"
#include "reprise/trace/fft.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

namespace libraries_test {

using at::Tensor;
using reprise::detail::FftLayout;
using reprise::detail::FftShape;
using Dims = std::vector<std::int64_t>;
using Tensors = std::vector<Tensor>;

/// One call of one of the operators that all of `torch::fft` comes down to.
struct Call {
  std::string name;
  std::vector<c10::IValue> arguments;
  bool out = false;

  /// The arguments, and any `out`, which has yet to be resized.
  [[nodiscard]] std::vector<c10::IValue> stack() const {
    const Tensor& x = arguments[0].toTensor();
    const at::ScalarType real = c10::toRealValueType(x.scalar_type());
    const at::ScalarType to = name.ends_with("c2r") ? real : c10::toComplexType(real);
    std::vector<c10::IValue> all = arguments;
    if (out) all.emplace_back(at::empty({0}, x.options().dtype(to)));
    return all;
  }

  [[nodiscard]] Tensor by_libtorch() const {
    std::vector<c10::IValue> values = stack();
    c10::Dispatcher::singleton()
        .findSchemaOrThrow(name.c_str(), out ? "out" : "")
        .callBoxed(values);
    return values.front().toTensor();
  }

  [[nodiscard]] Tensor by(reprise::detail::RunFft run) const {
    const reprise::detail::FftCall call{name, stack()};
    return call.finish(call.transform(run));
  }

  [[nodiscard]] std::string describe() const {
    const Tensor& x = arguments[0].toTensor();
    return c10::str(name, " ", x.sizes(), x.strides(), "+", x.storage_offset(), " over ",
                    arguments[1], ", ", arguments[2], ", ", arguments[3], out ? ", out" : "");
  }
};

/// Each operator that takes `x`, with each normalization in turn.
std::vector<Call> calls_on(const Tensor& x, const Dims& dims) {
  const std::int64_t odd = (2 * x.size(dims.back())) - 1;
  std::vector<Call> calls;
  if (x.is_complex()) {
    calls = {{"aten::_fft_c2c", {x, dims, 0, true}},
             {"aten::_fft_c2c", {x, dims, 2, false}},
             {"aten::_fft_c2r", {x, dims, 1, odd}}};
    if (odd > 1) calls.push_back({"aten::_fft_c2r", {x, dims, 2, odd - 1}});
  } else {
    calls = {{"aten::_fft_r2c", {x, dims, 0, true}},
             {"aten::_fft_r2c", {x, dims, 1, true}},
             {"aten::_fft_r2c", {x, dims, 2, false}}};
  }
  for (const std::size_t i : {1, 2}) calls.push_back({calls[i].name, calls[i].arguments, true});
  return calls;
}

/// Views of a contiguous tensor of five dimensions.
Tensors views_of(const Tensor& x) {
  return {x,
          x.permute({3, 0, 4, 2, 1}),
          x.slice(4, 1),
          x.slice(4, 0, {}, 2).slice(1, 1),
          x.narrow(3, 1, 1),
          x.narrow(2, 0, 1).narrow(0, 0, 1).expand_as(x)};
}

std::vector<Dims> choices_of_dims() {
  return {{4}, {1}, {3, 4}, {4, 2}, {0, 1}, {2, 3, 4}, {0, 1, 3}, {4, 1, 2, 3}, {0, 1, 2, 3, 4}};
}

/// The memory that a plan with this layout would use, by the formula in cuFFT's manual.
Tensor signals_at(const Tensor& memory, const FftShape& shape, const FftLayout& layout,
                  bool one_sided) {
  Dims sizes{shape.batch};
  sizes.insert(sizes.end(), shape.lengths.begin(), shape.lengths.end());
  if (one_sided) sizes.back() = (sizes.back() / 2) + 1;
  if (layout.embed.empty()) {
    return memory.as_strided({c10::multiply_integers(sizes)}, {1}).view(sizes);
  }
  Dims strides(sizes.size(), layout.stride);
  for (std::size_t i = sizes.size() - 2; i > 0; --i) strides[i] = strides[i + 1] * layout.embed[i];
  strides[0] = layout.distance;
  return memory.as_strided(sizes, strides);
}

void run_on_cpu(const FftShape& shape, const Tensor& in, const Tensor& out, bool forward) {
  REQUIRE_LE(shape.lengths.size(), 3);
  const Tensor from = signals_at(in, shape, shape.input, !out.is_complex()).contiguous();
  const Tensor to = signals_at(out, shape, shape.output, !in.is_complex());
  Dims dims;
  for (std::int64_t dim = 1; dim < from.dim(); ++dim) dims.push_back(dim);
  if (!in.is_complex()) {
    CHECK_EQ(reinterpret_cast<std::uintptr_t>(in.data_ptr()) % out.itemsize(), 0);
    to.copy_(at::_fft_r2c(from, dims, 0, true));
  } else if (out.is_complex()) {
    to.copy_(at::_fft_c2c(from, dims, 0, forward));
  } else {
    to.copy_(at::_fft_c2r(from, dims, 0, shape.lengths.back()));
    in.zero_();
  }
}

TEST_CASE("batched transforms add up to libtorch's FFT operators for any strides") {
  for (const at::ScalarType dtype : {at::kDouble, at::kComplexDouble}) {
    const Tensor whole = at::randn({2, 3, 4, 5, 6}, dtype);
    const Tensor before = whole.clone();
    for (const Tensor& x : views_of(whole)) {
      for (const Dims& dims : choices_of_dims()) {
        for (const Call& call : calls_on(x, dims)) {
          INFO(call.describe());
          CHECK(test::close(call.by(run_on_cpu), call.by_libtorch(), 1e-9));
        }
      }
    }
    CHECK(test::same(whole, before));
  }
}

std::vector<FftShape> plans_for(const Call& call) {
  std::vector<FftShape> shapes;
  (void)call.by(
      [&](const FftShape& shape, const Tensor&, const Tensor&, bool) { shapes.push_back(shape); });
  return shapes;
}

TEST_CASE("FFT plans have the parameters that libtorch gives its own") {
  const auto is = [](const Call& call, const std::vector<FftShape>& expected) {
    return plans_for(call) == expected;
  };
  const at::ScalarType real = at::kFloat;
  const at::ScalarType complex = at::kComplexFloat;
  const Tensor x = at::zeros({4, 6, 10});
  const Tensor z = x.to(complex);
  CHECK(is({"aten::_fft_c2c", {z, Dims{2}, 0, true}}, {{complex, complex, 24, {10}}}));
  CHECK(is({"aten::_fft_r2c", {x, Dims{1, 2}, 0, true}}, {{real, complex, 4, {6, 10}}}));
  // One side of a spectrum of one dimension never counts as packed.
  CHECK(is({"aten::_fft_r2c", {x, Dims{2}, 0, true}},
           {{real, complex, 24, {10}, {{10}, 1, 10}, {{10}, 1, 6}}}));
  CHECK(is({"aten::_fft_c2c", {z, Dims{0}, 0, true}},
           {{complex, complex, 60, {4}, {{4}, 60, 1}, {{4}, 1, 4}}}));
  CHECK_EQ(plans_for({"aten::_fft_r2c", {x, Dims{0, 1, 2}, 0, true}}).size(), 2);
}

#if REPRISE_HAS_CUDA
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
#endif

}  // namespace libraries_test
