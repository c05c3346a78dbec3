// tools/bench.py compares the time to compile this file with that of with_reprise.cpp.
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/torch.h>

at::Tensor run(torch::nn::Linear& model, const at::Tensor& example, const at::Tensor& batch) {
  const auto input = example.clone();
  at::Tensor output;
  at::cuda::CUDAGraph graph;
  c10::cuda::device_synchronize();
  {
    const c10::cuda::CUDAStreamGuard guard{c10::cuda::getStreamFromPool()};
    for (int i = 0; i < 3; ++i) model(input);
    c10::cuda::device_synchronize();
    graph.capture_begin();
    output = model(input);
    graph.capture_end();
  }
  input.copy_(batch);
  graph.replay();
  return output.clone();
}
