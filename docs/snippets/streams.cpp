#include <ATen/ATen.h>

#include <reprise/stream.hpp>

at::Tensor on_a_side_stream(const at::Tensor& x, const at::Tensor& weight) {
  const reprise::Stream side = reprise::or_throw(reprise::Stream::create(x.device()));
  at::Tensor y;
  {
    const reprise::StreamScope scope{side};  // starts after the work that made x
    y = at::matmul(x, weight);
  }  // the outer stream waits here; the host does not
  return y.relu();
}

at::Tensor side_by_side(const at::Tensor& x, const at::Tensor& a, const at::Tensor& b,
                        const reprise::Stream& side) {
  reprise::StreamScope scope{side};
  const at::Tensor left = at::matmul(x, a);
  const reprise::Event done = scope.detach();  // the outer stream is current again

  const at::Tensor right = at::matmul(x, b);  // may run beside the first product
  reprise::or_throw(done.wait());
  return left + right;
}

#if REPRISE_HAS_CUDA
void on_a_foreign_stream(cudaStream_t foreign, const at::Tensor& x) {
  const reprise::StreamScope scope{reprise::or_throw(reprise::Stream::from_handle(foreign))};
  x.mul_(2);
}
#endif
