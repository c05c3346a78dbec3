// Trains a GAN from a stock data loader. The loop's usual body, with two backward passes and two
// optimizers, is wrapped in one `graphed`. Runs on the CPU where there is no GPU.

#include <torch/torch.h>

#include <chrono>
#include <cmath>
#include <iostream>
#include <numbers>
#include <optional>
#include <reprise/train.hpp>

#include "gan.hpp"

namespace {

using Batch = torch::data::TensorExample;

struct Ring : torch::data::Dataset<Ring, Batch> {
  Batch get(std::size_t index) override { return points[static_cast<std::int64_t>(index)]; }
  [[nodiscard]] std::optional<std::size_t> size() const override { return points.size(0); }

  at::Tensor points = gan::ring(10'000);  // The last batch of an epoch is short.
};

struct Losses {
  at::Tensor discriminator, generator;
};

/// Whether the points lie on the ring, and all round it.
bool has_learned(gan::Gan& model) {
  constexpr std::int64_t count = 10'000, sectors = 8;
  const torch::NoGradGuard no_grad;
  const at::Tensor points = model.generate(count).cpu();
  const at::Tensor near = (points.norm(2, 1) - 1).abs() < 0.25;
  const at::Tensor angles = at::atan2(points.select(1, 1), points.select(1, 0)).index({near});
  const at::Tensor counts = angles.histc(sectors, -std::numbers::pi, std::numbers::pi);
  const double on_ring = counts.sum().item<double>() / count;
  const double thinnest = counts.min().item<double>() * sectors / count;
  std::cout << std::lround(100 * on_ring) << "% of the generated points lie on the ring, and its "
            << "thinnest eighth has " << std::lround(100 * thinnest) << "% of its share\n";
  return on_ring >= 0.8 && thinnest >= 0.4;
}

}  // namespace

int main() try {
  torch::manual_seed(0);
  at::set_num_threads(1);  // With tensors this small, more would only wait for each other.
  const at::Device device = torch::cuda::is_available() ? at::kCUDA : at::kCPU;
  const auto loader = torch::data::make_data_loader(
      Ring{}.map(torch::data::transforms::Stack<Batch>{}), gan::batch_size);
  gan::Gan model{device};
  reprise::Adam for_discriminator(model.discriminator->parameters(), gan::adam_options());
  reprise::Adam for_generator(model.generator->parameters(), gan::adam_options());

  const auto train = [&](const at::Tensor& real) {
    const at::Tensor fake = model.generate(real.size(0));

    for_discriminator.zero_grad();
    const at::Tensor discriminator_loss = model.discriminator_loss(real, fake.detach());
    discriminator_loss.backward();
    for_discriminator.step();

    for_generator.zero_grad();
    const at::Tensor generator_loss = model.generator_loss(fake);
    generator_loss.backward();
    for_generator.step();
    return Losses{discriminator_loss.detach(), generator_loss.detach()};
  };
  // Following this body would run autograd on the host in each step. It never changes, so a
  // snapshot can stand for it. A snapshot has no breaks, so the upload stays outside.
  const auto step = reprise::graphed<at::Tensor>(train, {.recheck = 0});

  for (int epoch = 1; epoch <= 15; ++epoch) {
    const auto start = std::chrono::steady_clock::now();
    Losses losses;
    int steps = 0;
    for (const Batch& batch : *loader) {
      losses = reprise::or_throw(step(batch.data.to(device, at::kFloat, /*non_blocking=*/true)));
      ++steps;
    }
    if (epoch % 5 != 0) continue;
    std::cout << "epoch " << epoch << ": losses " << losses.discriminator.item<float>() << " and "
              << losses.generator.item<float>();
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    std::cout << ", " << std::lround(took.count() / steps) << " us a step with the loader\n";
  }

  const reprise::GraphedStats stats = step.stats();
  std::cout << stats.captures << " graphs, " << stats.replays << " replays and "
            << stats.eager_calls << " eager steps on " << device << '\n';
  TORCH_CHECK(has_learned(model), "the generator has not learned the ring");
  TORCH_CHECK(device.is_cpu() || (stats.captures <= 2 && stats.replays > 20 * stats.eager_calls),
              "the steps did not stay on one graph for each of the two batch sizes");
  return 0;
} catch (const c10::Error& error) {
  std::cerr << error.what_without_backtrace() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
