// The decode workload: one token through a Llama-style model with random bfloat16 weights, with
// norm and rotary embedding written in plain operators.
#pragma once

#include <ATen/ATen.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

namespace bench {

class Decoder {
 public:
  static constexpr int64_t layers = 12, width = 768, heads = 12, head_size = width / heads;
  static constexpr int64_t hidden = 2048, context = 256, vocabulary = 32000;

  /// `x` is [1, heads, 1, head_size]; `cos` and `sin` are [1, head_size], each half a copy of the
  /// other.
  std::function<at::Tensor(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin)>
      rotary = [](const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
        const auto halves = x.chunk(2, -1);
        return x * cos + at::cat({-halves[1], halves[0]}, -1) * sin;
      };

  /// Both arguments are [1, hidden].
  std::function<at::Tensor(const at::Tensor& gate, const at::Tensor& up)> gated =
      [](const at::Tensor& gate, const at::Tensor& up) { return at::silu(gate) * up; };

  /// A copy shares the weights and the cache, so it can differ in `rotary` and `gated` alone.
  explicit Decoder(at::Device device = at::kCUDA) {
    const auto options = at::device(device).dtype(at::kBFloat16);
    const auto matrix = [&](int64_t out, int64_t in) {
      return at::randn({out, in}, options) / std::sqrt(in);
    };
    const auto gain = [&] { return at::rand({width}, options) + 0.5; };
    const auto cache = [&] { return at::randn({1, heads, context, head_size}, options); };
    for (int64_t i = 0; i < layers; ++i) {
      layers_.push_back({gain(), matrix(width, width), matrix(width, width), matrix(width, width),
                         matrix(width, width), gain(), matrix(hidden, width), matrix(hidden, width),
                         matrix(width, hidden), cache(), cache()});
    }
    embedding_ = at::randn({vocabulary, width}, options);
    final_gain_ = gain();
    head_ = matrix(vocabulary, width);
    slots_ = at::arange(context, options.dtype(at::kLong)).unsqueeze(0);
    const auto exponents = at::arange(0, head_size, 2, options.dtype(at::kFloat)) / head_size;
    const auto angles = (slots_.t() * at::pow(10000.0, -exponents)).repeat({1, 2});
    cos_ = angles.cos().to(at::kBFloat16);
    sin_ = angles.sin().to(at::kBFloat16);
  }

  /// A random token and the middle position: int64 tensors of shape [1].
  [[nodiscard]] std::vector<at::Tensor> random_inputs() const {
    return {at::randint(vocabulary, {1}, slots_.options()),
            at::full({1}, context / 2, slots_.options())};
  }

  /// The logits, [1, vocabulary]. Writes the cache at `position`, so repeating a call is harmless.
  at::Tensor operator()(const at::Tensor& token, const at::Tensor& position) const {
    const auto cos = cos_.index_select(0, position);
    const auto sin = sin_.index_select(0, position);
    const auto visible = slots_ <= position;
    auto x = at::embedding(embedding_, token);
    for (const auto& layer : layers_) {
      auto h = norm(x, layer.attention_gain);
      const auto project = [&](const at::Tensor& weight) {
        return at::linear(h, weight).view({1, heads, 1, head_size});
      };
      const auto query = rotary(project(layer.query), cos, sin);
      layer.keys.index_copy_(2, position, rotary(project(layer.key), cos, sin));
      layer.values.index_copy_(2, position, project(layer.value));
      const auto mixed = at::scaled_dot_product_attention(query, layer.keys, layer.values, visible);
      x = x + at::linear(mixed.reshape({1, width}), layer.out);
      h = norm(x, layer.mlp_gain);
      x = x + at::linear(gated(at::linear(h, layer.gate), at::linear(h, layer.up)), layer.down);
    }
    return at::linear(norm(x, final_gain_), head_);
  }

 private:
  struct Layer {
    at::Tensor attention_gain, query, key, value, out, mlp_gain, gate, up, down, keys, values;
  };

  static at::Tensor norm(const at::Tensor& x, const at::Tensor& gain) {
    const auto wide = x.to(at::kFloat);
    return (wide * (wide.pow(2).mean(-1, true) + 1e-5).rsqrt()).to(at::kBFloat16) * gain;
  }

  std::vector<Layer> layers_;
  at::Tensor embedding_, final_gain_, head_, slots_, cos_, sin_;
};

}  // namespace bench
