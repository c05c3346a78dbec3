// Greedy decoding of a small Llama-style model. One graph serves every step: the KV cache is
// `InPlace`, so it is never copied, and the position is a `Value`, so it is not frozen. Each
// step reads the whole cache, which suits a small one; generate.cpp narrows a large one.
#include <torch/torch.h>

#include <cmath>
#include <iostream>
#include <reprise/reprise.hpp>
#include <vector>

namespace {

constexpr int64_t layers = 4, width = 256, heads = 4, head_size = width / heads;
constexpr int64_t vocabulary = 1000, context = 64;

struct Step {
  at::Tensor token;                  // [1]
  reprise::Value<int64_t> position;  // Where the token goes in the cache.
  reprise::InPlace cache;            // [layers, 2, 1, heads, context, head_size]
};

class Llama {
 public:
  explicit Llama(at::Device device) {
    const auto matrix = [&](int64_t out, int64_t in) {
      return torch::randn({out, in}, device) / std::sqrt(in);
    };
    for (int64_t i = 0; i < layers; ++i) {
      layers_.push_back({matrix(3 * width, width), matrix(width, width), matrix(4 * width, width),
                         matrix(width, 2 * width)});
    }
    embedding_ = torch::randn({vocabulary, width}, device);
    head_ = matrix(vocabulary, width);
    slots_ = torch::arange(context, device).unsqueeze(0);
    frequencies_ = torch::pow(10000.0, torch::arange(0, head_size, 2, device) / -head_size);
  }

  /// The likeliest next token.
  at::Tensor operator()(const Step& step) const {
    // Attention covers the whole cache and masks the future, so no shape depends on the position.
    const auto position = step.position.tensor().view({1});
    const auto visible = slots_ <= position;
    const auto angles = position * frequencies_;
    const auto cos = angles.cos(), sin = angles.sin();
    const auto rotate = [&](const at::Tensor& x) {
      const auto half = x.chunk(2, -1);
      return torch::cat({half[0] * cos - half[1] * sin, half[1] * cos + half[0] * sin}, -1);
    };
    const auto norm = [](const at::Tensor& x) { return torch::rms_norm(x, {width}); };

    auto x = torch::embedding(embedding_, step.token);
    for (int64_t i = 0; i < layers; ++i) {
      const auto& layer = layers_[i];
      const auto keys = step.cache.tensor()[i][0], values = step.cache.tensor()[i][1];
      const auto qkv = torch::linear(norm(x), layer.qkv).view({3, 1, heads, 1, head_size});
      keys.index_copy_(2, position, rotate(qkv[1]));
      values.index_copy_(2, position, qkv[2]);
      const auto mixed = torch::scaled_dot_product_attention(rotate(qkv[0]), keys, values, visible);
      x = x + torch::linear(mixed.reshape({1, width}), layer.out);
      const auto gate_up = torch::linear(norm(x), layer.gate_up).chunk(2, -1);
      x = x + torch::linear(torch::silu(gate_up[0]) * gate_up[1], layer.down);
    }
    return torch::linear(norm(x), head_).argmax(-1);
  }

 private:
  struct Layer {
    at::Tensor qkv, out, gate_up, down;
  };
  std::vector<Layer> layers_;
  at::Tensor embedding_, head_, slots_, frequencies_;
};

/// Fills the context. Tokens stay on the device, so the host never waits inside the loop.
at::Tensor generate(const std::function<at::Tensor(const Step&)>& next, at::Device device) {
  const auto cache = torch::zeros({layers, 2, 1, heads, context, head_size}, device);
  std::vector tokens{torch::ones({1}, at::device(device).dtype(at::kLong))};
  for (int64_t position = 0; position < context; ++position) {
    tokens.push_back(next({tokens.back(), position, cache}));
  }
  return torch::cat(tokens).cpu();
}

}  // namespace

int main() try {
  torch::manual_seed(0);
  const at::Device device = torch::cuda::is_available() ? at::kCUDA : at::kCPU;
  const Llama model{device};

  auto net = reprise::graphed<Step>(model);
  const auto tokens = generate([&](const Step& in) { return reprise::or_throw(net(in)); }, device);
  const bool equal = tokens.equal(generate(model, device));

  const auto stats = net.stats();
  std::cout << at::IntArrayRef{tokens.data_ptr<int64_t>(), context + 1} << '\n'
            << "Tokens " << (equal ? "equal" : "DIFFER FROM")
            << " eager. Captures: " << stats.captures << ", replays: " << stats.replays << '\n';
  if (device.is_cpu()) std::cout << "No GPU, so no graph was made.\n";
  return equal && (device.is_cpu() || stats.captures == 1) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
