// A small GAN that learns to draw points on a ring.
#pragma once

#include <torch/torch.h>

#include <cstdint>
#include <numbers>

namespace gan {

inline constexpr std::int64_t batch_size = 128;

/// The real data, on the CPU: points scattered about the unit circle.
inline at::Tensor ring(std::int64_t count) {
  const at::Tensor angle = 2 * std::numbers::pi * at::rand({count});
  return at::stack({angle.cos(), angle.sin()}, 1) + 0.05 * at::randn({count, 2});
}

inline torch::optim::AdamOptions adam_options() {
  return torch::optim::AdamOptions{1e-3}.betas({0.5, 0.999});
}

struct Gan {
  explicit Gan(at::Device where) : device(where) {
    generator->to(device);
    discriminator->to(device);
  }

  at::Tensor generate(std::int64_t count) {
    return generator->forward(at::randn({count, noise_size}, device));
  }

  at::Tensor discriminator_loss(const at::Tensor& real, const at::Tensor& fake) {
    return loss(real, 1) + loss(fake, 0);
  }

  at::Tensor generator_loss(const at::Tensor& fake) { return loss(fake, 1); }

  at::Device device;
  torch::nn::Sequential generator = mlp(noise_size, 2), discriminator = mlp(2, 1);

 private:
  static constexpr std::int64_t noise_size = 8, width = 64;

  static torch::nn::Sequential mlp(std::int64_t in, std::int64_t out) {
    namespace nn = torch::nn;
    const auto leaky = nn::LeakyReLUOptions{}.negative_slope(0.2);
    return nn::Sequential{nn::Linear{in, width}, nn::LeakyReLU{leaky}, nn::Linear{width, width},
                          nn::LeakyReLU{leaky}, nn::Linear{width, out}};
  }

  at::Tensor loss(const at::Tensor& points, double label) {
    const at::Tensor logits = discriminator->forward(points);
    return at::binary_cross_entropy_with_logits(logits, at::full_like(logits, label));
  }
};

}  // namespace gan
