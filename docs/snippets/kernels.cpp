#include <ATen/ATen.h>

#include <vector>

#include "reprise/kernel.hpp"

namespace kernels_page {

using reprise::Elementwise;
using reprise::or_throw;

at::Tensor first(const at::Tensor& a, const at::Tensor& b) {
  auto f = reprise::or_throw(reprise::Elementwise::compile("x, y => sin(cos(x)) * y"));
  at::Tensor z = reprise::or_throw(f(a, b));
  return z;
}

std::vector<at::Tensor> calls(const at::Tensor& x, const at::Tensor& v, const at::Tensor& force,
                              const at::Tensor& next_x, const at::Tensor& next_v) {
  auto step = or_throw(Elementwise::compile(R"(x, v, force, dt => {
    T faster = v + dt * force;
    return x + dt * faster, faster;
  })"));
  std::vector<at::Tensor> next = or_throw(step.all(x, v, force, 0.01));  // New tensors.
  or_throw(step.into({next_x, next_v}, x, v, force, 0.01));              // Yours.
  or_throw(step.in_place(x, v, force, 0.01));                            // `x` and `v`.
  return next;
}

void gradient(const at::Tensor& gate, const at::Tensor& up) {
  const char* derivative = R"(x, y, g => {
    T s = sigmoid(x);
    return g * y * s * (1 + x * (1 - s)), g * x * s;
  })";
  auto gated =
      or_throw(Elementwise::compile("x, y => x * sigmoid(x) * y", {.derivative = derivative}));
  or_throw(gated(gate, up)).sum().backward();
}

void kernel(const at::Tensor& out, const at::Tensor& in) {
  const char* source = R"(
    template <class T> __global__ void reverse(T* out, const T* in, int n) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) out[i] = in[n - 1 - i];
    })";
  using Reverse = reprise::Kernel<float*, const float*, int>;
  auto reverse = or_throw(Reverse::compile(source, "reverse<float>"));
  or_throw(reverse.launch({(in.numel() + 255) / 256, 256}, out, in, in.numel()));
}

}  // namespace kernels_page
