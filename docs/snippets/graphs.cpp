// For capture.md, following.md, optimizer.md, changing-shapes.md, errors.md and migrating.md.
#include <torch/torch.h>

#include <cstdint>
#include <fstream>
#include <iostream>
#include <reprise/reprise.hpp>
#include <utility>
#include <vector>

#if REPRISE_HAS_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace graph_snippets {

using reprise::or_throw;

void capturing(torch::nn::Sequential model, const at::Tensor& example, const at::Tensor& batch,
               const at::Tensor& destination) {
  const auto body = [&](const at::Tensor& x) { return model->forward(x); };
  auto exec = reprise::or_throw(reprise::capture(body, example));
  at::Tensor result = reprise::or_throw(exec(batch));

  result = or_throw(exec(batch));           // A new tensor.
  or_throw(exec.into(batch, destination));  // Your tensor.

  exec.inputs().copy_(batch);
  or_throw(exec.replay());
  result = exec.outputs();  // The graph's tensor, which the next call overwrites.

  std::cout << exec.report();
  std::ofstream{"graph.dot"} << exec.dot();

  for (const reprise::Error& obstacle : reprise::check(body, example)) {
    std::cerr << obstacle << '\n';
  }

  const auto out = exec(batch);
  if (!out && out.error().code() == reprise::Errc::stale_tensor) {
    exec = or_throw(reprise::capture(body, batch));
  }
}

at::Tensor unfused(torch::nn::Sequential model, const at::Tensor& example) {
  const auto body = [&](const at::Tensor& x) { return model->forward(x); };
  auto plain = or_throw(reprise::capture(body, example, {.fuse = false}));
  auto net = reprise::graphed<at::Tensor>(body, {.capture = {.fuse = false}});
  return or_throw(plain(example)) + or_throw(net(example));
}

at::Tensor fastest(torch::nn::Sequential model, const at::Tensor& example) {
  const auto body = [&](const at::Tensor& x) { return model->forward(x); };
  const reprise::CaptureOptions options{.numerics = reprise::Numerics::fast, .freeze = true};
  auto exec = or_throw(reprise::capture(body, example, options));
  auto net = reprise::graphed<at::Tensor>(body, {.capture = options});
  return or_throw(exec(example)) + or_throw(net(example));
}

at::Tensor in_a_scope(torch::nn::Sequential model, const at::Tensor& example) {
  model->forward(example);  // Warming up is your job here.
  auto scope = or_throw(reprise::GraphCapture<at::Tensor>::begin(example));
  const at::Tensor out = model->forward(scope.inputs());
  auto exec = or_throw(std::move(scope).finish(out));
  return or_throw(exec(example));
}

at::Tensor serving(torch::nn::Sequential model, const at::Tensor& batch,
                   const std::vector<at::Tensor>& examples) {
  const auto body = [&](const at::Tensor& x) { return model->forward(x); };
  auto net = reprise::graphed<at::Tensor>(
      body, {.buckets = reprise::Buckets{.dim = 0, .sizes = {1, 2, 4, 8, 16, 32}}});
  const at::Tensor out = reprise::or_throw(net(batch));  // 5 rows run as 8, and 5 come back.

  or_throw(net.prepare(examples, [](std::size_t done, std::size_t total) {
    std::cout << done << " of " << total << '\n';
  }));

  auto keyed = reprise::graphed<at::Tensor>(
      body, {.key = [&] { return model->is_training(); }, .recheck = 0});
  return out + or_throw(keyed(batch));
}

at::Tensor following(torch::nn::Sequential model, const at::Tensor& batch) {
  double temperature = 1;
  auto sample = reprise::graphed<at::Tensor>(
      [&](const at::Tensor& x) { return (model->forward(x) / temperature).softmax(-1); });
  const at::Tensor before = or_throw(sample(batch));
  model->eval();
  temperature = 0.7;
  const at::Tensor after = or_throw(sample(batch));  // As in eager mode.
  return after - before;
}

at::Tensor masking(const at::Tensor& states) {
  struct In {
    at::Tensor states;  // [batch, length, width]
    reprise::Value<std::int64_t> length;
  };
  const auto mean_over_length = [](const In& in) {
    return in.states.sum(1) / in.length.tensor();  // The padding is zeros, and adds nothing.
  };
  const reprise::Buckets batch{.dim = 0, .sizes = {1, 4, 16}};
  const reprise::Buckets length{.dim = 1, .sizes = {64, 256}, .true_size = "length"};
  auto pool = reprise::graphed<In>(mean_over_length, {.buckets = {batch, length}});
  return or_throw(pool({states, 0}));
}

#if REPRISE_HAS_CUDA
at::Tensor by_hand(torch::nn::Sequential model, const at::Tensor& example,
                   const at::Tensor& batch) {
  const at::Tensor input = example.clone();
  at::Tensor output;
  at::cuda::CUDAGraph graph;
  torch::cuda::synchronize();
  {
    const c10::cuda::CUDAStreamGuard side{c10::cuda::getStreamFromPool()};
    for (int i = 0; i < 3; ++i) model->forward(input);
    graph.capture_begin();
    output = model->forward(input);
    graph.capture_end();
  }
  torch::cuda::synchronize();

  input.copy_(batch);
  graph.replay();
  at::Tensor result = output.clone();
  return result;
}
#endif

}  // namespace graph_snippets
