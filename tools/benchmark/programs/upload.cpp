// One contender's time for a training step whose pinned batch takes about as long to upload as the
// step takes to run.

#include <c10/core/Event.h>
#include <torch/torch.h>

#include <array>

#include "fused_adamw.hpp"
#include "reprise/train.hpp"
#include "training_loop.hpp"

namespace {

namespace nn = torch::nn;
using bench::Tensors;
using Batches = std::vector<Tensors>;

constexpr std::int64_t rows = 4096, features = 1536, width = 512, targets = 16;
const torch::optim::AdamWOptions adamw{1e-4};

/// The model predicts the first few of its own inputs.
at::Tensor loss_of(nn::Sequential model, const Tensors& batch) {
  const at::Tensor x = batch[0].to(at::kCUDA);
  return at::mse_loss(model->forward(x), x.slice(1, 0, targets));
}

/// Two graphs of one step take turns. A second stream fills the inputs of one while the other runs.
class Prefetching {
 public:
  Prefetching(const bench::Body& step, const Tensors& example)
      : slots_{Slot{{step, example}}, Slot{{step, example}}} {}

  Tensors operator()(const Tensors& batch) {
    Slot& slot = slots_.at(calls_++ % slots_.size());
    const c10::cuda::CUDAStream steps = c10::cuda::getCurrentCUDAStream();
    {
      const c10::cuda::CUDAStreamGuard guard{uploads_};
      slot.used.block(uploads_);
      slot.graph.upload(batch);
      slot.filled.record(uploads_);
    }
    slot.filled.block(steps);
    Tensors results = slot.graph.replay();
    slot.used.record(steps);
    return results;
  }

 private:
  struct Slot {
    bench::HandWritten graph;
    c10::Event filled{at::kCUDA}, used{at::kCUDA};
  };

  std::array<Slot, 2> slots_;
  c10::cuda::CUDAStream uploads_ = c10::cuda::getStreamFromPool();
  std::size_t calls_ = 0;
};

void without_reprise(bench::Contender& self, const nn::Sequential& model, const Batches& batches) {
  bench::FusedAdamW optimizer{model->parameters(), adamw};
  const bench::Body eager = [&](const Tensors& batch) {
    optimizer.zero_grad();
    const at::Tensor loss = loss_of(model, batch);
    loss.backward();
    optimizer.step();
    return Tensors{loss.detach()};
  };
  const Tensors example{batches[0][0].to(at::kCUDA)};
  bench::Body step = eager;
  if (self.name == "hand-written") {
    step = [graph = std::make_shared<bench::HandWritten>(eager, example)](const Tensors& batch) {
      graph->upload(batch);
      return graph->replay();
    };
  } else if (self.name == "hand-written prefetch") {
    step = bench::sharing(std::make_shared<Prefetching>(eager, example));
  } else {
    self.require_name("eager");
  }
  optimizer.rewind();
  bench::compete_in_loop(self, bench::first_losses(step, batches), step, batches);
}

void with_reprise(bench::Contender& self, const nn::Sequential& model, const Batches& batches) {
  reprise::AdamW optimizer{model->parameters(), adamw};
  auto graphs = reprise::train_step<Tensors>(
      [&](const Tensors& batch) { return loss_of(model, batch); }, optimizer);
  const bench::Body step = [&](const Tensors& batch) {
    return Tensors{reprise::or_throw(graphs(batch))};
  };
  const Tensors losses = bench::first_losses(step, batches);
  bench::require_replays(graphs, [&] { bench::compete_in_loop(self, losses, step, batches); });
}

void enter(bench::Contender& self) {
  const bool on_device = self.name == "reprise on device";
  nn::Sequential model{
      nn::Linear{features, width}, nn::GELU{}, nn::Linear{width, width},  nn::GELU{},
      nn::Linear{width, width},    nn::GELU{}, nn::Linear{width, targets}};
  model->to(at::kCUDA);
  double scale = 1;  // Sets each batch's loss apart from the others'.
  const Batches batches = bench::seeded_batches([&] {
    scale += 0.25;
    const at::Tensor x = scale * at::randn({rows, features}, at::kCUDA);
    if (on_device) return Tensors{x};
    return Tensors{at::empty(x.sizes(), at::TensorOptions{}.pinned_memory(true)).copy_(x)};
  });
  bench::load_libraries(model, batches[0][0].to(at::kCUDA));

  self.wait_until_alone();
  (on_device || self.name == "reprise" ? with_reprise : without_reprise)(self, model, batches);
}

}  // namespace

int main(int argc, char** argv) { return bench::Contender::main(argc, argv, enter); }
