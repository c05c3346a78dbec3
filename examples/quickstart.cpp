// The program of the README: it calls a model through reprise, and compares with the plain call.
#include <torch/torch.h>

#include <iostream>
#include <reprise/reprise.hpp>

int main() {
  const auto device = torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
  const torch::NoGradGuard no_grad;
  torch::nn::TransformerEncoder model{torch::nn::TransformerEncoderLayer{128, 4}, 4};
  model->to(device);
  model->eval();

  // `net` does what the lambda does. Once a shape comes again, a CUDA graph does the work.
  auto net = reprise::graphed<at::Tensor>([&](const at::Tensor& x) { return model(x); });

  for (int call = 0; call < 100; ++call) {
    const at::Tensor x = torch::randn({32, 1, 128}, device);
    const at::Tensor y = reprise::or_throw(net(x));
    if (!y.equal(model(x))) return 1;
  }
  std::cout << "All 100 results equal the model's own, and " << net.stats().replays
            << " came from a graph.\n";
}
