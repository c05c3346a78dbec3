// One contender's time for a step of the example's GAN. The workload says where on the CPU the
// batches lie: in pinned or in pageable memory.

#include "../../../examples/gan.hpp"

#include "fused_adamw.hpp"
#include "reprise/train.hpp"
#include "training_loop.hpp"

namespace {

using bench::Tensors;
using Batches = std::vector<Tensors>;

constexpr int laps = 3;  // Few, since a GAN amplifies differences of rounding.

template <class Optimizer>
struct Training {
  template <class Options>
  Training(gan::Gan& of, const Options& options)
      : model(of),
        for_discriminator(model.discriminator->parameters(), options),
        for_generator(model.generator->parameters(), options) {}

  Tensors operator()(const Tensors& batch) {
    const at::Tensor& real = batch[0];
    const at::Tensor fake = model.generate(real.size(0));

    for_discriminator.zero_grad();
    const at::Tensor discriminator_loss = model.discriminator_loss(real, fake.detach());
    discriminator_loss.backward();
    for_discriminator.step();

    for_generator.zero_grad();
    const at::Tensor generator_loss = model.generator_loss(fake);
    generator_loss.backward();
    for_generator.step();
    return {discriminator_loss.detach(), generator_loss.detach()};
  }

  gan::Gan& model;
  Optimizer for_discriminator, for_generator;
};

void compete(bench::Contender& self, const bench::Body& step, const Batches& batches) {
  bench::compete_in_loop(self, bench::first_losses(step, batches, laps), step, batches);
}

void eager(bench::Contender& self, gan::Gan& model, const Batches& batches) {
  Training<torch::optim::Adam> training{model, gan::adam_options()};
  const bench::Body step = [&](const Tensors& batch) {
    return training({batch[0].to(model.device, at::kFloat, /*non_blocking=*/true)});
  };
  compete(self, step, batches);
}

void hand_written(bench::Contender& self, gan::Gan& model, const Batches& batches) {
  const torch::optim::AdamOptions adam = gan::adam_options();
  Training<bench::FusedAdamW> training{
      model, torch::optim::AdamWOptions{adam.lr()}.betas(adam.betas()).weight_decay(0)};
  bench::HandWritten graph{std::ref(training), {batches[0][0].to(model.device)}};
  training.for_discriminator.rewind();
  training.for_generator.rewind();
  const bench::Body step = [&](const Tensors& batch) {
    graph.upload(batch);
    return graph.replay();
  };
  compete(self, step, batches);
}

void with_reprise(bench::Contender& self, gan::Gan& model, const Batches& batches) {
  Training<reprise::Adam> training{model, gan::adam_options()};
  const auto graphs =
      reprise::graphed<Tensors>([&](const Tensors& batch) { return training(batch); });
  const bench::Body step = [&](const Tensors& batch) {
    return reprise::or_throw(
        graphs({batch[0].to(model.device, at::kFloat, /*non_blocking=*/true)}));
  };
  const Tensors losses = bench::first_losses(step, batches, laps);
  bench::require_replays(graphs, [&] { bench::compete_in_loop(self, losses, step, batches); });
}

void enter(bench::Contender& self) {
  const bool pinned = self.workload == "pinned";
  TORCH_CHECK(pinned || self.workload == "pageable", "there is no workload ", self.workload);
  gan::Gan model{at::kCUDA};
  const Batches batches = bench::seeded_batches([&] {
    const at::Tensor points = gan::ring(gan::batch_size);
    return Tensors{pinned ? points.pin_memory() : points};
  });
  bench::load_libraries(model.discriminator, batches[0][0].to(model.device));

  self.wait_until_alone();
  if (self.name == "eager") return eager(self, model, batches);
  if (self.name == "hand-written") return hand_written(self, model, batches);
  self.require_name("reprise");
  with_reprise(self, model, batches);
}

}  // namespace

int main(int argc, char** argv) { return bench::Contender::main(argc, argv, enter); }
