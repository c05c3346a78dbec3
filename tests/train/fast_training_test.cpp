// Whole runs of training with fast numerics, against the same runs in eager mode.

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <functional>
#include <string>
#include <vector>

#include "train/support.hpp"

#if REPRISE_HAS_CUDA
#include "support/fast.hpp"
#endif

#include "support/gpu.hpp"

#if REPRISE_HAS_CUDA
namespace fast_training_test {

using at::Tensor;
using test::gpu;
using train_support::Batch;
namespace nn = torch::nn;

constexpr int steps = 200;

struct Task {
  std::vector<Tensor> parameters;
  std::function<Tensor(const Tensor&)> logits{};
  std::function<Batch()> next_batch{};
};

/// Tells ten noisy patterns apart. It has a residual block, and images of both small and large
/// size.
Task convolutional() {
  const auto block = [](std::int64_t from, std::int64_t to, std::int64_t stride) {
    nn::Sequential layers{
        nn::Conv2d{nn::Conv2dOptions(from, to, 3).padding(1).stride(stride).bias(false)},
        nn::BatchNorm2d{to}};
    layers->to(at::kCUDA);
    return layers;
  };
  std::vector blocks{block(3, 32, 1), block(32, 64, 2), block(64, 64, 1)};
  nn::Linear head{64, 10};
  head->to(at::kCUDA);
  Task task{head->parameters()};
  for (const nn::Sequential& each : blocks)
    std::ranges::copy(each->parameters(), std::back_inserter(task.parameters));
  task.logits = [=](const Tensor& images) mutable {
    const Tensor x = blocks[1]->forward(blocks[0]->forward(images).relu()).relu();
    return head((blocks[2]->forward(x) + x).relu().mean({2, 3}));
  };
  task.next_batch = [patterns = at::randn({10, 3, 4, 4}, gpu()).repeat({1, 1, 8, 8})] {
    const Tensor labels = at::randint(10, {64}, gpu(at::kLong));
    const Tensor images = (patterns.index({labels}) / 4) + at::randn({64, 3, 32, 32}, gpu());
    return Batch{images.contiguous(at::MemoryFormat::ChannelsLast), labels};
  };
  return task;
}

/// Predicts the next token, which mostly follows from the present one.
Task transformer() {
  constexpr std::int64_t vocabulary = 256;
  constexpr std::int64_t width = 128;
  nn::Embedding embedding{vocabulary, width};
  nn::LayerNorm first{nn::LayerNormOptions({width})};
  nn::LayerNorm second{nn::LayerNormOptions({width})};
  nn::Linear project{width, 3 * width};
  nn::Linear up{width, 4 * width};
  nn::Linear down{4 * width, width};
  nn::Linear head{width, vocabulary};
  nn::ModuleList all{embedding, first, second, project, up, down, head};
  all->to(at::kCUDA);
  Task task{all->parameters()};
  task.logits = [=](const Tensor& tokens) mutable {
    Tensor x = embedding(tokens);
    const Tensor heads = project(first(x)).unflatten(2, {3, 2, width / 2}).permute({2, 0, 3, 1, 4});
    const Tensor attended =
        at::scaled_dot_product_attention(heads[0], heads[1], heads[2], {}, 0, true);
    x = x + at::dropout(attended.transpose(1, 2).flatten(2), 0.1, true);
    x = x + at::dropout(down(at::gelu(up(second(x)))), 0.1, true);
    return head(x).flatten(0, 1);
  };
  task.next_batch = [] {
    const Tensor tokens = at::randint(vocabulary, {16, 64}, gpu(at::kLong));
    return Batch{tokens, ((tokens * 7) + at::randint_like(tokens, 2)).flatten() % vocabulary};
  };
  return task;
}

Tensor loss_of(const Task& task, const Batch& batch) {
  at::autocast::set_autocast_dtype(at::kCUDA, at::kBFloat16);
  at::autocast::set_autocast_enabled(at::kCUDA, true);
  const auto back = c10::make_scope_exit([] {
    at::autocast::set_autocast_enabled(at::kCUDA, false);
    at::autocast::set_autocast_dtype(at::kCUDA, at::kHalf);
    at::autocast::clear_cache();
  });
  return at::cross_entropy_loss(task.logits(batch.x), batch.y);
}

/// Both runs start from one seed, so they have the same weights, batches and masks. The graph has
/// to fuse the operators with these `names`.
void check_follows(Task (*make_task)(), const std::vector<std::string>& names) {
  const test::Forced forced;
  const torch::optim::AdamWOptions options{2e-3};
  Tensor own = at::empty({steps}, gpu());
  Tensor eager = at::empty({steps}, gpu());

  torch::manual_seed(11);
  const Task task = make_task();
  reprise::AdamW optimizer{task.parameters, options};
  auto step = reprise::train_step<Batch>([&](const Batch& batch) { return loss_of(task, batch); },
                                         optimizer, {.graphed = {.capture = test::fast}});
  for (int i = 0; i < steps; ++i) own[i].copy_(reprise::or_throw(step(task.next_batch())));

  torch::manual_seed(11);
  const Task twin = make_task();
  torch::optim::AdamW stock{twin.parameters, options};
  for (int i = 0; i < steps; ++i) {
    stock.zero_grad();
    const Tensor loss = loss_of(twin, twin.next_batch());
    loss.backward();
    stock.step();
    eager[i].copy_(loss.detach());
  }

  const reprise::Report report = step.report().value();
  INFO(c10::str(report));
  CHECK(report.fast);
  CHECK_GE(step.stats().replays, steps - 5);
  for (const std::string& name : names) CHECK_MESSAGE(test::fuses(report, name), name);
  const auto first = eager[0].item<double>();
  CHECK_LT(eager.slice(0, -10).mean().item<double>(), first / 3);
  CHECK_LT((own - eager).abs().max().item<double>(), first / 100);
}

GPU_TEST("200 steps of a convolutional network with fast numerics follow eager's loss") {
  check_follows(convolutional,
                {"aten::native_batch_norm", "aten::native_batch_norm_backward",
                 "reprise::staged_batch_norm", "reprise::staged_batch_norm_backward"});
}

GPU_TEST("200 steps of a transformer with fast numerics follow eager's loss") {
  check_follows(transformer,
                {"aten::native_dropout", "aten::nll_loss_backward",
                 "aten::embedding_dense_backward", "aten::native_layer_norm_backward"});
}

}  // namespace fast_training_test
#endif
