// Threads serve requests of random batch sizes through one `Graphed`, each on a stream of its own.
// Batches are padded to a few sizes, so a few graphs serve them all.
#include <torch/torch.h>

#include <future>
#include <iostream>
#include <optional>
#include <random>
#include <reprise/reprise.hpp>
#include <vector>

int main() try {
  constexpr int threads = 8, requests_per_thread = 250, largest_batch = 32;
  const at::Device device = torch::cuda::is_available() ? at::Device{at::kCUDA, 0} : at::kCPU;
  namespace nn = torch::nn;
  nn::Sequential model{nn::Linear{64, 256}, nn::LayerNorm{nn::LayerNormOptions{{256}}}, nn::GELU{},
                       nn::Linear{256, 10}};
  model->to(device);

  auto net = reprise::graphed<at::Tensor>(
      [&](const at::Tensor& batch) { return model->forward(batch); },
      {.buckets = reprise::Buckets{.dim = 0, .sizes = {1, 2, 4, 8, 16, largest_batch}}});

  // Any request may start a capture. Meanwhile the other threads may allocate, launch and wait for
  // their own streams. They must not synchronize the whole device or draw from its default
  // generator, so the requests are cut from data that is made here.
  const auto data = torch::randn({1024, 64}, device);
  const auto expected = model->forward(data).detach().cpu();

  const auto serve = [&](int seed) {
    const torch::NoGradGuard no_grad;
    std::optional<reprise::Stream> stream;
    std::optional<reprise::StreamScope> scope;
    if (device.is_cuda()) {
      scope.emplace(stream.emplace(reprise::or_throw(reprise::Stream::create(device))));
    }
    std::mt19937 random(seed);
    int right = 0;
    for (int i = 0; i < requests_per_thread; ++i) {
      const auto rows = std::uniform_int_distribution<int64_t>{1, largest_batch}(random);
      const auto first = std::uniform_int_distribution<int64_t>{0, data.size(0) - rows}(random);
      const auto answer = reprise::or_throw(net(data.narrow(0, first, rows))).cpu();
      right += answer.allclose(expected.narrow(0, first, rows), 1e-4, 1e-4) ? 1 : 0;
    }
    return right;
  };

  std::vector<std::future<int>> workers(threads);
  for (int i = 0; i < threads; ++i) workers[i] = std::async(std::launch::async, serve, i);
  int right = 0;
  for (auto& worker : workers) right += worker.get();

  const auto stats = net.stats();
  std::cout << right << " of " << threads * requests_per_thread
            << " answers equal eager. Captures: " << stats.captures
            << ", replays: " << stats.replays << ", eager calls: " << stats.eager_calls << '\n';
  if (device.is_cpu()) std::cout << "No GPU, so no graph was made.\n";
  return right == threads * requests_per_thread && (device.is_cpu() || stats.replays > 0) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
