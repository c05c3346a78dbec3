// tools/bench.py compares the time to compile this file with that of by_hand.cpp.
#include <torch/torch.h>

#include <reprise/reprise.hpp>

at::Tensor run(torch::nn::Linear& model, const at::Tensor& example, const at::Tensor& batch) {
  auto exec = reprise::capture([&](const at::Tensor& input) { return model(input); }, example);
  return reprise::or_throw(reprise::or_throw(exec)(batch));
}
