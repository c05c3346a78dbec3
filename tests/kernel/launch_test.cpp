// Kernels on the GPU, against libtorch's own operators.

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "reprise/kernel.hpp"
#include "reprise/kernel/backend.hpp"
#include "reprise/reprise.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
namespace launch_test {

using namespace reprise;
using test::close;
using test::gpu;
using test::same;

Elementwise fused(std::string_view snippet, const ElementwiseOptions& options = {}) {
  return or_throw(Elementwise::compile(snippet, options));
}

/// Small whole numbers, whose sums and products are exact in every dtype.
at::Tensor whole(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat) {
  return at::randint(dtype == at::kBool ? 2 : 10, shape, gpu()).to(dtype);
}

GPU_TEST("Elementwise equals libtorch in every dtype") {
  const Elementwise f = fused("x, y => x * y + x");
  for (const at::ScalarType dtype :
       {at::kBool, at::kByte, at::kChar, at::kShort, at::kInt, at::kLong, at::kHalf, at::kBFloat16,
        at::kFloat, at::kDouble}) {
    INFO(c10::str(dtype));
    for (const std::int64_t size : {0, 1, 3, 4096, 20011}) {
      const at::Tensor x = whole({size}, dtype);
      const at::Tensor y = whole({size}, dtype);
      CHECK(same(or_throw(f(x, y)), x * y + x));
    }
    const at::Tensor x = whole({37, 37}, dtype);
    CHECK(same(or_throw(f(x.t(), x)), x.t() * x + x.t()));
  }
}

GPU_TEST("half and bfloat16 are computed in float and rounded once") {
  const Elementwise f = fused("x, y => (x + y) - y");
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    const at::Tensor x = at::randn({1000}, gpu(dtype));
    const at::Tensor y = at::full({1000}, 4096, gpu(dtype));
    CHECK(same(or_throw(f(x, y)), ((x.to(at::kFloat) + 4096) - 4096).to(dtype)));
  }
}

GPU_TEST("Elementwise equals libtorch for random broadcasts and strides") {
  const Elementwise f = fused("x, y => x * 16 + y");
  std::mt19937 random{3};
  const auto below = [&](unsigned bound) { return static_cast<std::int64_t>(random() % bound); };
  const auto view_of = [&](const std::vector<std::int64_t>& shape) {
    std::vector<std::int64_t> padded;
    for (const std::int64_t size : shape) padded.push_back((2 * size) + 4);
    at::Tensor view = whole(padded);
    for (std::int64_t dim = 0; dim < view.dim(); ++dim) {
      const std::int64_t size = below(5) == 0 ? 1 : shape[dim];
      const std::int64_t first = below(3) == 0 ? below(5) : 0;
      const std::int64_t step = below(5) == 0 ? 2 : 1;
      view = view.slice(dim, first, first + (size * step), step);
    }
    if (below(3) == 0) return view.contiguous();
    return below(4) == 0 ? view.transpose(0, -1).contiguous().transpose(0, -1) : view;
  };
  for (int round = 0; round < 150; ++round) {
    std::vector<std::int64_t> shape(below(5));
    for (std::int64_t& size : shape) size = below(2) == 0 ? 4 * (1 + below(4)) : 1 + below(9);
    const at::Tensor x = view_of(shape);
    if (!shape.empty() && below(4) == 0) shape.erase(shape.begin());
    const at::Tensor y = view_of(shape);
    INFO(c10::str(x.sizes(), x.strides(), y.sizes(), y.strides()));
    REQUIRE(same(or_throw(f(x, y)), x * 16 + y));
  }
  CHECK(same(or_throw(f(whole({0, 1}), whole({5}))), whole({0, 5})));
  CHECK_ERROR(f(whole({3}), whole({4})), invalid_argument, "must match");
}

GPU_TEST("tensors and numbers are promoted as libtorch promotes them") {
  const Elementwise f = fused("x, y => x * y");
  const std::vector<std::pair<at::ScalarType, at::ScalarType>> pairs{{at::kByte, at::kChar},
                                                                     {at::kBool, at::kLong},
                                                                     {at::kLong, at::kHalf},
                                                                     {at::kHalf, at::kBFloat16},
                                                                     {at::kFloat, at::kDouble}};
  for (const auto& [first, second] : pairs) {
    INFO(c10::str(first, " with ", second));
    const at::Tensor x = whole({100}, first);
    const at::Tensor y = whole({100}, second);
    CHECK(same(or_throw(f(x, y)), x * y));
    CHECK(same(or_throw(f(x, y[0])), x * y[0]));
    CHECK(same(or_throw(f(x, -3)), x * -3));
    CHECK(same(or_throw(f(0.25, y)), y * 0.25));
  }
  const at::Tensor longs = whole({100}, at::kLong);
  const std::int64_t large = (std::int64_t{1} << 55) + 1;
  CHECK(same(or_throw(f(longs, large)), longs * large));
  CHECK(same(or_throw(f(longs, at::scalar_tensor(0.5))), longs * 0.5));
  CHECK(close(or_throw(fused("x => sin(x)")(longs)), longs.sin()));
  CHECK(same(or_throw(fused("x => pow(x, 3) ^ 5")(longs)), longs.pow(3).bitwise_xor(5)));
  CHECK_ERROR(fused("x => x ^ 5")(whole({4})), compile_failed, "snippet(1)");
  CHECK_ERROR(f(whole({4}, at::kComplexFloat), 1), invalid_argument, "input `x`", "ComplexFloat");
}

GPU_TEST("a snippet's functions agree with libtorch's") {
  const Elementwise f =
      fused("x => (sin(cos(x)), sigmoid(x), clamp(x, -1, 0.5), pow(abs(x), 1.5))");
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble}) {
    const double tolerance = dtype == at::kFloat ? 1e-5 : 1e-13;
    at::Tensor x = at::randn({999}, gpu(dtype));
    x[0].fill_(std::numeric_limits<double>::quiet_NaN());
    const std::vector expected{x.cos().sin(), x.sigmoid(), x.clamp(-1, 0.5), x.abs().pow(1.5)};
    const std::vector<at::Tensor> outputs = or_throw(f.all(x));
    for (std::size_t i = 0; i < expected.size(); ++i) {
      CHECK(at::allclose(outputs.at(i), expected[i], tolerance, tolerance, /*equal_nan=*/true));
    }
  }
}

GPU_TEST("a block gives several outputs of their own dtypes") {
  const Elementwise f = fused(R"(x, y => {
    if (x > y) return x - y, true;
    return y - x, false;
  })",
                              {.output_dtypes = {at::kDouble, at::kBool}});
  const at::Tensor x = whole({24, 40});
  for (const at::Tensor& y : {whole({24, 40}), whole({40}), whole({40, 24}).t()}) {
    const std::vector<at::Tensor> outputs = or_throw(f.all(y, x));
    CHECK(same(outputs.at(0), (x - y).abs().to(at::kDouble)));
    CHECK(same(outputs.at(1), y > x));
  }
  CHECK_ERROR(f(x, x), invalid_argument, "call all()");
}

GPU_TEST("Elementwise takes sixteen inputs") {
  const Elementwise f = fused("a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p => a+b+c+d+e+f+g+h+i+j+k+l+m+n+o-p");
  const at::Tensor x = whole({16, 1000});
  const at::Tensor sum = or_throw(f(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9],
                                    x[10], x[11], x[12], x[13], x[14], x[15]));
  CHECK(same(sum, x.sum(0) - 2 * x[15]));
}

GPU_TEST("Elementwise writes in place or into given tensors and nowhere else") {
  const Elementwise f = fused("x, y => x * y + x");
  const at::Tensor x = whole({1001});
  const at::Tensor y = whole({1001});
  const at::Tensor expected = x * y + x;

  const at::Tensor room = at::full({3, 2004}, -1, gpu(at::kDouble));
  or_throw(f.into(room[0].slice(0, 2, 1003), x, y));
  or_throw(f.into(room[2].slice(0, 1, 2003, 2), x, y));
  CHECK(same(room.masked_select(room >= 0), expected.repeat({2}).to(at::kDouble)));

  const std::int64_t version = x._version();
  or_throw(f.in_place(x, y));
  CHECK(same(x, expected));
  CHECK_GT(x._version(), version);

  const at::Tensor old_y = y.clone();
  or_throw(fused("x, y => (y, x)").in_place(x, y));
  CHECK(same(x, old_y));
  CHECK(same(y, expected));
}

GPU_TEST("an output that cannot take the result is refused and left alone") {
  const Elementwise f = fused("x, y => x * y + x");
  const at::Tensor x = whole({8});
  const at::Tensor before = x.clone();
  CHECK_ERROR(f.in_place(x, whole({2, 8})), invalid_argument, "shape");
  CHECK_ERROR(f.into(whole({8}, at::kInt), x, x), invalid_argument, "output 1", "cannot hold");
  CHECK_ERROR(f.into(x.slice(0, 1), x.slice(0, 0, 7), 2), invalid_argument,
              "single memory location");
  CHECK_ERROR(f.into(x[0].expand({8}), before, 2), invalid_argument, "single memory location");
  CHECK_ERROR(fused("x => (x, -x)").into({x, x}, before), invalid_argument,
              "single memory location");
  CHECK_ERROR(f.into(at::ones({8}), x, x), invalid_argument, "output 1", "is on cpu");
  CHECK_ERROR(f(at::_neg_view(x), x), invalid_argument, "resolve_neg");
  CHECK(same(x, before));
}

ISOLATED_GPU_TEST("Elementwise reaches more than 2^31 elements") {
  const Elementwise f = fused("x, y => x + y");
  constexpr std::int64_t columns = (std::int64_t{1} << 30) + 3;
  const at::Tensor x = at::ones({2, columns}, gpu(at::kByte));
  or_throw(f.in_place(x, 2));
  or_throw(f.in_place(x, at::arange(2, gpu(at::kByte)).unsqueeze(1)));
  for (const int row : {0, 1}) {
    CHECK_EQ(x[row].min().item<int>(), 3 + row);
    CHECK_EQ(x[row].max().item<int>(), 3 + row);
  }
}

Elementwise differentiable() {
  return fused("x, a, y => (a * sin(x) * y, x + y)",
               {.derivative = "x, a, y, g, h => (g * a * cos(x) * y + h, 0, g * a * sin(x) + h)"});
}

GPU_TEST("a derivative gives libtorch's gradients") {
  using torch::autograd::grad;
  const Elementwise f = differentiable();
  const at::Tensor x = at::randn({5, 12}, gpu()).requires_grad_();
  const at::Tensor y = at::randn({12}, gpu(at::kDouble)).requires_grad_();
  const auto loss = [](const std::vector<at::Tensor>& out) { return (out[0] * out[1]).sum(); };
  const auto gradients = grad({loss(or_throw(f.all(x, 3, y)))}, {x, y});
  const auto expected = grad({loss({3 * x.sin() * y, x + y})}, {x, y});
  CHECK(close(gradients[0], expected[0], 1e-4));
  CHECK(close(gradients[1], expected[1], 1e-4));

  // One output is unused, and one input is a constant.
  const at::Tensor first = or_throw(f.all(x.detach(), 3, y))[0];
  CHECK(close(grad({first.sum()}, {y})[0], 3 * x.detach().to(at::kDouble).sin().sum(0)));

  const at::Tensor again = loss(or_throw(f.all(x, 3, y)));
  CHECK_THROWS_WITH(grad({again}, {x}, {}, true, /*create_graph=*/true),
                    doctest::Contains("not itself differentiable"));
}

GPU_TEST("a gradient that cannot be given is refused") {
  const Elementwise f = fused("x => x * x");
  const at::Tensor x = whole({8}).requires_grad_();
  CHECK_ERROR(f(x), invalid_argument, "input `x`", "no derivative");
  CHECK_ERROR(f.in_place(x), invalid_argument, "requires a gradient");
  CHECK_ERROR(f.into(x, x.detach()), invalid_argument, "output 1", "requires a gradient");

  const at::Tensor loss = (x * x).sum();
  {
    const at::NoGradGuard no_grad;
    CHECK(same(or_throw(f(x)), x * x));
    or_throw(f.in_place(x));
  }
  CHECK_THROWS_WITH(loss.backward(), doctest::Contains("modified by an inplace operation"));
}

constexpr auto kernels = R"(
  template <class T> __global__ void scale(T* out, const T* in, T factor, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = factor * in[i];
  }
  struct Shift { char sign; int by; };
  __global__ void reverse(float4* data, Shift shift) {
    extern __shared__ float4 tile[];
    const int i = threadIdx.y * blockDim.x + threadIdx.x;
    tile[shift.by + i] = data[i];
    __syncthreads();
    data[i] = tile[shift.by + blockDim.x * blockDim.y - 1 - i];
    data[i].w *= shift.sign;
  })";

using Scale = Kernel<float*, const float*, float, int>;
Scale scale() { return or_throw(Scale::compile(kernels, "scale<float>")); }

GPU_TEST("Kernel launches with tensors or pointers") {
  const at::Tensor in = whole({1000});
  const at::Tensor out = at::zeros_like(in);
  const std::int64_t version = out._version();
  or_throw(scale().launch({(in.numel() + 255) / 256, 256}, out, in, 2, in.numel()));
  CHECK(same(out, in * 2));
  CHECK_GT(out._version(), version);
  or_throw(scale().launch({dim3{4}, dim3{256}}, out, in.const_data_ptr<float>(), 0.5, 1000));
  CHECK(same(out, in / 2));
  or_throw(scale().launch({0, 256}, out, in, 7, 1000));
  CHECK(same(out, in / 2));
}

GPU_TEST("Kernel takes structs and more shared memory than the default limit") {
  struct Shift {
    signed char sign;
    int by;
  };
  const auto reverse = or_throw(Kernel<float4*, Shift>::compile(kernels, "reverse"));
  const at::Tensor data = whole({64, 4});
  const at::Tensor expected = data.flip(0);
  expected.select(1, 3).mul_(2);
  or_throw(
      reverse.launch({.grid = 1, .block = {8, 8}, .shared_bytes = 60000}, data, Shift{2, 3500}));
  CHECK(same(data, expected));
  CHECK_ERROR(reverse.launch({1, 1}, data.flatten().slice(0, 1, 5), Shift{}), invalid_argument,
              "aligned");
}

GPU_TEST("Kernel refuses a bad argument or configuration by name") {
  const Scale k = scale();
  const at::Tensor x = whole({8});
  CHECK_ERROR(k.launch({1, 8}, x, x.to(at::kDouble), 1, 8), invalid_argument,
              "argument 2 of `scale<float>`", "Double", "const float*");
  CHECK_ERROR(k.launch({1, 8}, x.cpu(), x, 1, 8), invalid_argument, "argument 1", "is on cpu");
  CHECK_ERROR(k.launch({1, 8}, x, x.slice(0, 0, 8, 2), 1, 4), invalid_argument, "not contiguous");
  CHECK_ERROR(k.launch({1, 8}, x, x, 1, std::int64_t{1} << 31), invalid_argument, "argument 4");
  CHECK_ERROR(k.launch({1, 8}, x.clone().requires_grad_(), x, 1, 8), invalid_argument, "gradient");
  CHECK_ERROR(k.launch({-1, 8}, x, x, 1, 8), invalid_argument, "grid");
  CHECK_ERROR(k.launch({1, {64, 32}}, x, x, 1, 8), invalid_argument, "block", "[64, 32, 1]");
  CHECK_ERROR(k.launch({1, 8, 1 << 30}, x, x, 1, 8), invalid_argument, "shared memory");
  CHECK(k.launch({1, 8}, x, x, 1, 8));
}

GPU_TEST("a module is compiled once per process") {
  const std::vector<std::string> names{"scale<int>", "scale<double>"};
  const auto* first = &reprise::detail::load_module(kernels, names, 0);
  CHECK(first == &reprise::detail::load_module(kernels, names, 0));
  CHECK(first->function(0) != first->function(1));
}

GPU_TEST_WITH_ENV("a missing NVRTC is reported", "REPRISE_NVRTC=/nonexistent/libnvrtc.so") {
  CHECK_ERROR(Elementwise::compile("x => x"), library_not_found, "/nonexistent/libnvrtc.so");
  CHECK_ERROR(Scale::compile(kernels, "scale<float>"), library_not_found, "REPRISE_NVRTC");
}

GPU_TEST("kernels follow the current stream of each thread") {
  const Elementwise f = fused("x, i => x + i + 0");
  std::vector<at::Tensor> results(4);
  test::on_threads(4, [&](int index) {
    at::Tensor x = at::zeros({256}, gpu());
    for (int round = 0; round < 20; ++round) {
      test::stall(200);
      x.add_(1);
      x = or_throw(f(x, index));
      or_throw(scale().launch({1, 256}, x, x, -1, 256));
      x.neg_();
    }
    results[index] = x;
  });
  for (int index = 0; index < 4; ++index) {
    CHECK(same(results[index], at::full({256}, 20 * (index + 1), gpu())));
  }
}

GPU_TEST("kernels can be compiled during a stream capture") {
  const at::Tensor x = whole({256});
  const at::Tensor expected = (x * 5 - 11) * 2;
  auto scope = or_throw(GraphCapture<at::Tensor>::begin(x));
  const at::Tensor y = or_throw(fused("x => x * 5 - 11")(scope.inputs()));
  const auto k =
      or_throw(Scale::compile(std::string{kernels} + "// Not seen yet.", "scale<float>"));
  or_throw(k.launch({1, 256}, y, y, 2, 256));
  auto exec = or_throw(std::move(scope).finish(y));
  CHECK(same(or_throw(exec(x)), expected));
}

GPU_TEST("a graph of branching kernels equals eager after their handles are gone") {
  const auto body = [](const at::Tensor& x) {
    const at::Tensor left = or_throw(fused("x, a => x + a")(x, 1));
    const at::Tensor right = at::empty_like(x);
    or_throw(scale().launch({x.numel() / 256, 256}, right, x, 3, x.numel()));
    const at::Tensor early = right + left;
    or_throw(fused("x, y => x * y + x").in_place(left, right));
    return left - early;
  };
  auto exec = test::captured(body, whole({1 << 20}));
  for (int round = 0; round < 10; ++round) {
    const at::Tensor x = whole({1 << 20});
    CHECK(same(or_throw(exec(x)), (x + 1) * 3 * x - 3 * x));
  }
}

GPU_TEST("what kernels write is rolled back after a capture") {
  const at::Tensor total = at::ones({256}, gpu());
  const at::Tensor doubled = at::ones({256}, gpu());
  const at::Tensor x = whole({256});
  auto exec = test::captured(
      [&](const at::Tensor& in) {
        or_throw(fused("x, y => x + y").in_place(total, in));
        or_throw(scale().launch({1, 256}, doubled, doubled, 2, 256));
      },
      x);
  CHECK(same(total, at::ones_like(x)));
  CHECK(same(doubled, at::ones_like(x)));
  or_throw(exec(x));
  CHECK(same(total, x + 1));
  CHECK(same(doubled, at::full_like(x, 2)));
}

GPU_TEST("a graph notices that a kernel's tensor has moved") {
  const at::Tensor x = whole({256});
  at::Tensor weight = whole({256});
  auto by_snippet = test::captured(
      [&](const at::Tensor& in) { return or_throw(fused("x, y => x * y")(in, weight)); }, x);
  auto by_kernel = test::captured(
      [&](const at::Tensor& in) { or_throw(scale().launch({1, 256}, in, weight, 1, 256)); }, x);
  weight.set_data(whole({256}));
  CHECK_ERROR(by_snippet(x), stale_tensor);
  CHECK_ERROR(by_kernel(x), stale_tensor);
}

GPU_TEST("a kernel's number that a graph would freeze is refused") {
  const Elementwise f = fused("x, y => x * y");
  const at::Tensor x = whole({256});
  int step = 0;
  CHECK_ERROR(capture([&](const at::Tensor& in) { return or_throw(f(in, ++step)); }, x),
              host_value_changes);
  CHECK_ERROR(
      capture([&](const at::Tensor& in) { or_throw(scale().launch({1, 256}, in, in, 1, ++step)); },
              x),
      host_value_changes);
  const at::Tensor on_host = at::scalar_tensor(2);
  CHECK_ERROR(capture([&](const at::Tensor& in) { return or_throw(f(in, on_host)); }, x),
              host_tensor, "input `y`");
}

GPU_TEST("a derivative is captured with the backward pass") {
  const Elementwise f = differentiable();
  const at::Tensor weight = at::randn({12}, gpu()).requires_grad_();
  auto exec = test::captured(
      [&](const at::Tensor& x) {
        return torch::autograd::grad({or_throw(f.all(weight, 3, x))[0].sum()}, {weight})[0];
      },
      at::randn({5, 12}, gpu()));
  const at::Tensor x = at::randn({5, 12}, gpu());
  CHECK(close(or_throw(exec(x)), 3 * weight.detach().cos() * x.sum(0), 1e-4));
}

}  // namespace launch_test
#endif
