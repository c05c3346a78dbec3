// Runs a model through a CUDA graph, and compares answer and latency with the eager call.
#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <reprise/reprise.hpp>
#include <vector>

namespace {

/// Median microseconds for one call and the wait for its result.
double latency(const std::function<void()>& call) {
  std::vector<double> samples(200);
  for (auto& sample : samples) {
    const auto start = std::chrono::steady_clock::now();
    call();
    torch::cuda::synchronize();
    const auto elapsed = std::chrono::steady_clock::now() - start;
    sample = std::chrono::duration<double, std::micro>(elapsed).count();
  }
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

}  // namespace

int main() try {
  const auto device = torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
  const torch::NoGradGuard no_grad;
  torch::nn::TransformerEncoder model{torch::nn::TransformerEncoderLayer{128, 4}, 4};
  model->to(device);
  model->eval();

  struct In {
    at::Tensor tokens, mask;
  };
  const auto body = [&](const In& in) { return model(in.tokens, in.mask); };
  auto net = reprise::graphed<In>(body);  // Makes a graph for each shape that comes again.

  const In in{torch::randn({32, 1, 128}, device), torch::zeros({32, 32}, device)};
  const reprise::Result<at::Tensor> out = net(in);
  if (!out) {
    std::cerr << out.error() << '\n';  // Says what went wrong, and what to do about it.
    return 1;
  }

  reprise::or_throw(net.prepare({in}));  // Or else one of the next calls would make the graph.
  if (net.stats().captures == 0) {
    const auto obstacles = reprise::check(body, in);
    std::cout << "No graph was made: there is no GPU, or graphs are switched off. The model ran "
              << "eagerly and gave " << out->sizes() << ".\n"
              << "Obstacles to capturing it: " << obstacles.size() << '\n';
    for (const auto& obstacle : obstacles) std::cout << "  " << obstacle << '\n';
    return obstacles.empty() ? 0 : 1;
  }

  const In next{torch::randn_like(in.tokens), torch::randn_like(in.mask)};
  const auto difference = (reprise::or_throw(net(next)) - body(next)).abs().max().item<double>();
  const double eager = latency([&] { body(next); });
  const double replayed = latency([&] { reprise::or_throw(net(next)); });
  std::cout << "A transformer encoder of 4 layers, one call:\n"
            << "  eager:   " << std::lround(eager) << " us\n"
            << "  reprise: " << std::lround(replayed) << " us, " << std::setprecision(3)
            << eager / replayed << " times as fast\n"
            << "  largest difference: " << difference << '\n';
  return difference <= 1e-5 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
