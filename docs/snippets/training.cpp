#include <torch/torch.h>

#include <chrono>
#include <vector>

#include "reprise/distributed.hpp"

namespace training_snippets {

using namespace std::chrono_literals;

struct Batch {
  at::Tensor x, y;
};

void basics(torch::nn::Sequential model, const std::vector<Batch>& batches) {
  reprise::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(1e-3));
  torch::optim::StepLR schedule(optimizer, 1000, 0.5);
  auto step = reprise::train_step<Batch>(
      [&](const Batch& batch) { return at::mse_loss(model->forward(batch.x), batch.y); }, optimizer,
      {.clip_norm = 1.0});

  for (const Batch& batch : batches) {
    at::Tensor loss = reprise::or_throw(step(batch));  // On the device; the host does not wait.
    schedule.step();
  }

  torch::save(model, "model.pt");
  torch::save(optimizer, "optimizer.pt");
  torch::save(step, "step.pt");  // Only with float16, or in the middle of an accumulation.

  torch::load(model, "model.pt");
  torch::load(optimizer, "optimizer.pt");
  torch::load(step, "step.pt");
}

void padded(torch::nn::Sequential model, torch::optim::Optimizer& optimizer) {
  struct Rows {
    at::Tensor x, y, real;
  };
  const auto loss = [&](const Rows& batch) {
    const at::Tensor errors = (model->forward(batch.x) - batch.y).square().sum(1);
    return (errors * batch.real).sum() / batch.real.sum();
  };
  const reprise::Buckets rows{.dim = 0, .sizes = {256, 512, 1024}, .mask = "real"};
  auto step = reprise::train_step<Rows>(loss, optimizer, {.graphed = {.buckets = rows}});
}

void block(torch::nn::Sequential encoder, torch::nn::Linear head,
           torch::optim::Optimizer& optimizer, const std::vector<Batch>& batches) {
  auto encode =
      reprise::graphed<at::Tensor>([&](const at::Tensor& x) { return encoder->forward(x); });
  for (const Batch& batch : batches) {
    optimizer.zero_grad();
    at::mse_loss(head(reprise::or_throw(encode(batch.x))), batch.y).backward();
    optimizer.step();
  }
}

void data_parallel(torch::nn::Sequential model, const std::vector<Batch>& own_batches) {
  const auto group = reprise::or_throw(reprise::ProcessGroup::join());
  model->to(group.device());
  reprise::AdamW optimizer(model->parameters());
  auto step = reprise::train_step<Batch>(
      [&](const Batch& batch) { return at::mse_loss(model->forward(batch.x), batch.y); }, optimizer,
      {.modules = {model}, .group = group});

  for (const Batch& batch : own_batches) reprise::or_throw(step(batch));
  reprise::or_throw(group.wait(5min));  // Before anything that would wait with no timeout.
}

}  // namespace training_snippets
