// The program of docs/tutorial.md. It makes a slow model fast step by step, and times each step.
#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <reprise/reprise.hpp>
#include <string>
#include <vector>

namespace {

/// Gives ten scores for a sequence of token ids.
struct Classifier : torch::nn::Module {
  /// Both arguments have one element for each token. `real` is false for tokens to be ignored.
  at::Tensor forward(const at::Tensor& ids, const at::Tensor& real) {
    const at::Tensor states =
        encoder(embedding(ids).unsqueeze(1), at::Tensor{}, ~real.unsqueeze(0));
    return head((states.squeeze(1) * real.unsqueeze(1)).sum(0) / real.sum());
  }

  torch::nn::Embedding embedding = register_module("embedding", torch::nn::Embedding{1000, 128});
  torch::nn::TransformerEncoder encoder = register_module(
      "encoder", torch::nn::TransformerEncoder{torch::nn::TransformerEncoderLayer{128, 4}, 4});
  torch::nn::Linear head = register_module("head", torch::nn::Linear{128, 10});
};

struct Request {
  at::Tensor ids, real;
};

Request random_request(int64_t length, at::Device device) {
  return {torch::randint(1000, {length}, at::device(device).dtype(at::kLong)),
          torch::ones({length}, at::device(device).dtype(at::kBool))};
}

/// Serves each request with `call`, checks its answer, and prints the median time of a call.
void measure(const std::string& title, const std::function<at::Tensor(const Request&)>& call,
             const std::vector<Request>& requests, Classifier& model) {
  std::vector<double> times;
  for (const Request& request : requests) {
    const auto start = std::chrono::steady_clock::now();
    const at::Tensor scores = call(request).cpu();  // The download waits for the GPU.
    const auto elapsed = std::chrono::steady_clock::now() - start;
    times.push_back(std::chrono::duration<double, std::micro>(elapsed).count());
    const at::Tensor expected = model.forward(request.ids, request.real).cpu();
    TORCH_CHECK(scores.allclose(expected, 1e-4, 1e-4), title, " gave a wrong answer");
  }
  std::ranges::sort(times);
  std::cout << title << ": " << std::lround(times[times.size() / 2]) << " us\n";
}

}  // namespace

int main() try {
  using reprise::or_throw;
  const at::Device device = torch::cuda::is_available() ? at::kCUDA : at::kCPU;
  if (device.is_cpu()) std::cout << "There is no GPU, so every step runs eagerly.\n";
  const torch::NoGradGuard no_grad;
  Classifier model;
  model.to(device);
  model.eval();
  std::vector<Request> alike, mixed;
  for (int i = 0; i < 200; ++i) {
    alike.push_back(random_request(32, device));
    mixed.push_back(random_request(1 + (i * 37) % 128, device));
  }
  const auto time = [&](const std::string& title, auto& net, const std::vector<Request>& requests) {
    measure(title, [&](const Request& in) { return or_throw(net(in)); }, requests, model);
    const reprise::GraphedStats stats = net.stats();
    std::cout << "   " << stats.replays << " replays, " << stats.eager_calls << " eager calls\n";
  };

  const auto body = [&](const Request& in) { return model.forward(in.ids, in.real); };
  measure("1. Eager", body, alike, model);

  auto net = reprise::graphed<Request>(body);
  or_throw(net.prepare({random_request(32, device)}));
  time("2. With a graph", net, alike);
  if (const auto report = net.report()) std::cout << *report;

  measure("3. Lengths vary, eager", body, mixed, model);
  auto unpadded = reprise::graphed<Request>(body);
  time("3. Lengths vary, with graphed", unpadded, mixed);

  reprise::GraphedOptions options{.buckets = reprise::Buckets{.dim = 0, .sizes = {32, 128}}};
  const std::vector<Request> examples{random_request(32, device), random_request(128, device)};
  auto padded = reprise::graphed<Request>(body, options);
  or_throw(padded.prepare(examples));
  time("4. With buckets", padded, mixed);

  options.capture = {.numerics = reprise::Numerics::fast, .freeze = true};
  auto fast = reprise::graphed<Request>(body, options);
  or_throw(fast.prepare(examples));
  time("5. With fast numerics", fast, mixed);

  options.recheck = 0;
  auto snapshot = reprise::graphed<Request>(body, options);
  or_throw(snapshot.prepare(examples));
  time("6. As a snapshot", snapshot, mixed);

  const auto is_replayed = [](const auto& each) { return each.stats().eager_calls == 0; };
  const bool replayed =
      is_replayed(net) && is_replayed(padded) && is_replayed(fast) && is_replayed(snapshot);
  return replayed || device.is_cpu() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
