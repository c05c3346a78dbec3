// One contender's time for a training step that is eager but for one block. The same models are in
// tools/benchmark/graphed_callables.py, with the same operators and random draws.

#include <torch/torch.h>

#include "fused_adamw.hpp"
#include "graphed_callable.hpp"
#include "training_loop.hpp"

namespace {

namespace nn = torch::nn;
using bench::Tensors;

constexpr std::int64_t features = 64, width = 256, heads = 4, hidden = 1024, targets = 16;

struct EncoderLayer : nn::Module {
  at::Tensor forward(at::Tensor x) {
    const Tensors qkv =
        project(x).unflatten(2, {3, heads, width / heads}).permute({2, 0, 3, 1, 4}).unbind();
    const at::Tensor scores = qkv[0].matmul(qkv[1].transpose(2, 3)) / std::sqrt(width / heads);
    x = first_norm(x + mix(scores.softmax(3).matmul(qkv[2]).transpose(1, 2).flatten(2)));
    return second_norm(x + down(at::gelu(up(x))));
  }

  nn::Linear project = register_module("project", nn::Linear{width, 3 * width});
  nn::Linear mix = register_module("mix", nn::Linear{width, width});
  nn::Linear up = register_module("up", nn::Linear{width, hidden});
  nn::Linear down = register_module("down", nn::Linear{hidden, width});
  nn::LayerNorm first_norm = register_module("first_norm", norm());
  nn::LayerNorm second_norm = register_module("second_norm", norm());

 private:
  static nn::LayerNorm norm() { return nn::LayerNorm{std::vector<std::int64_t>{width}}; }
};

struct Model : nn::Module {
  explicit Model(bool encoder) {
    for (int layer = 0; layer < (encoder ? 2 : 4); ++layer) {
      if (encoder) {
        block->push_back(std::make_shared<EncoderLayer>());
      } else {
        block->push_back(nn::Linear{width, width});
        block->push_back(nn::GELU{});
      }
    }
  }

  nn::Linear stem = register_module("stem", nn::Linear{features, width});
  nn::Sequential block = register_module("block", nn::Sequential{});
  nn::Linear head = register_module("head", nn::Linear{width, targets});
};

Tensors random_batch(bool encoder) {
  if (encoder)
    return {at::randn({8, 64, features}, at::kCUDA), at::randn({8, 64, targets}, at::kCUDA)};
  return {at::randn({64, features}, at::kCUDA), at::randn({64, targets}, at::kCUDA)};
}

void enter(bench::Contender& self) {
  const bool encoder = self.workload == "encoder_block";
  TORCH_CHECK(encoder || self.workload == "mlp_block", "there is no workload ", self.workload);
  Model model{encoder};
  model.to(at::kCUDA);
  bench::draw_weights(model);
  const auto batches = bench::seeded_batches([&] { return random_batch(encoder); });
  const at::Tensor example = model.stem(batches[0][0]).detach();
  bench::load_libraries(model.block, example);
  bench::FusedAdamW optimizer{model.parameters(), torch::optim::AdamWOptions{1e-4}};

  self.wait_until_alone();
  bench::Layer block = [&](const at::Tensor& x) { return model.block->forward(x); };
  const auto graphs = reprise::graphed<at::Tensor>(block);
  if (self.name == "reprise") {
    block = [&](const at::Tensor& x) { return reprise::or_throw(graphs(x)); };
  } else if (self.name == "hand-written") {
    block = bench::graphed_callable(block, model.block->parameters(), example);
  } else {
    self.require_name("eager");
  }
  const bench::Body step = [&](const Tensors& batch) {
    optimizer.zero_grad();
    const at::Tensor loss = at::mse_loss(model.head(block(model.stem(batch[0]))), batch[1]);
    loss.backward();
    optimizer.step();
    return Tensors{loss.detach()};
  };
  Tensors results = bench::first_losses(step, batches);
  for (const at::Tensor& param : model.parameters()) results.push_back(param.grad().clone());
  bench::require_replays(graphs, [&] { bench::compete_in_loop(self, results, step, batches); });
}

}  // namespace

int main(int argc, char** argv) { return bench::Contender::main(argc, argv, enter); }
