#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "nms.hpp"

namespace {

__device__ float area(float4 box) { return fmaxf(box.z - box.x, 0) * fmaxf(box.w - box.y, 0); }

__device__ bool overlap(float4 a, float4 b, float threshold) {
  const float shared = area({fmaxf(a.x, b.x), fmaxf(a.y, b.y), fminf(a.z, b.z), fminf(a.w, b.w)});
  return shared > threshold * (area(a) + area(b) - shared);
}

/// One block walks the boxes from the best down. For each that is still alive, its threads strike
/// out the later ones that overlap it.
__global__ void suppress(const float4* sorted, const int64_t* order, bool* struck, int64_t count,
                         float threshold, int64_t* kept, int64_t limit) {
  int64_t found = 0;
  for (int64_t best = 0; best < count && found < limit; ++best) {
    if (struck[best]) continue;
    if (threadIdx.x == 0) kept[found] = order[best];
    ++found;
    for (int64_t other = best + 1 + threadIdx.x; other < count; other += blockDim.x) {
      if (overlap(sorted[best], sorted[other], threshold)) struck[other] = true;
    }
    __syncthreads();
  }
}

at::Tensor nms_cuda(const at::Tensor& boxes, const at::Tensor& scores, double threshold,
                    int64_t limit) {
  TORCH_CHECK(scores.dim() == 1 && boxes.sizes().equals({scores.size(0), 4}),
              "nms needs boxes [n, 4] and scores [n], not ", boxes.sizes(), " and ",
              scores.sizes());
  TORCH_CHECK(boxes.scalar_type() == at::kFloat && boxes.device() == scores.device(),
              "nms needs float32 boxes on the device of the scores");
  const c10::cuda::CUDAGuard on_device{boxes.device()};
  const at::Tensor order = scores.argsort(/*stable=*/true, 0, /*descending=*/true);
  const at::Tensor sorted = boxes.index_select(0, order).contiguous();
  const at::Tensor struck = at::zeros_like(order, at::kBool);
  at::Tensor kept = at::full({limit}, -1, order.options());
  suppress<<<1, 512, 0, c10::cuda::getCurrentCUDAStream()>>>(
      static_cast<const float4*>(sorted.const_data_ptr()), order.const_data_ptr<int64_t>(),
      struck.data_ptr<bool>(), order.numel(), static_cast<float>(threshold),
      kept.data_ptr<int64_t>(), limit);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return kept;
}

}  // namespace

// As an operator, the kernel shows reprise what it reads and writes. A bare launch would be
// captured too, but ordered against all other work.
TORCH_LIBRARY(extension, library) {
  library.def("nms(Tensor boxes, Tensor scores, float threshold, int limit) -> Tensor");
  library.impl("nms", c10::DispatchKey::CUDA, &nms_cuda);
}

at::Tensor nms(const at::Tensor& boxes, const at::Tensor& scores, double threshold, int64_t limit) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("extension::nms", "").typed<decltype(nms)>();
  return op.call(boxes, scores, threshold, limit);
}
