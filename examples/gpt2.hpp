// GPT-2 in plain libtorch. The caller supplies attention, and so decides how the KV cache is used.
#pragma once

#include <torch/torch.h>

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace gpt2 {

/// By the names that transformers uses, with matrices as [out, in]. "heads" holds their number.
using Weights = c10::Dict<std::string, at::Tensor>;

/// Reads what tools/generate_text.py exports.
inline Weights load_weights(const std::filesystem::path& file) {
  std::vector<char> bytes(std::filesystem::file_size(file));
  std::ifstream{file, std::ios::binary}.read(bytes.data(), std::ssize(bytes));
  Weights weights;
  for (const auto& entry : torch::pickle_load(bytes).toGenericDict()) {
    weights.insert(entry.key().toStringRef(), entry.value().toTensor());
  }
  return weights;
}

/// The defaults are GPT-2 small.
struct Shape {
  int64_t layers = 12, width = 768, heads = 12, vocabulary = 50257, positions = 1024;
};

/// The norms' gains have random signs, or the tied head would always choose the token that it got.
inline Weights random_weights(const Shape& shape) {
  const int64_t width = shape.width;
  Weights weights;
  const auto add = [&](const std::string& name, const at::Tensor& weight) {
    weights.insert(name + ".weight", weight);
    weights.insert(name + ".bias", at::randn({weight.size(0)}) / 50);
  };
  const auto matrix = [](int64_t out, int64_t in) { return at::randn({out, in}) / std::sqrt(in); };
  weights.insert("heads", at::scalar_tensor(shape.heads, at::kLong));
  weights.insert("wte.weight", at::randn({shape.vocabulary, width}));
  weights.insert("wpe.weight", at::randn({shape.positions, width}));
  for (int64_t i = 0; i < shape.layers; ++i) {
    const std::string block = c10::str("h.", i, '.');
    add(block + "ln_1", at::randn({width}));
    add(block + "attn.c_attn", matrix(3 * width, width));
    add(block + "attn.c_proj", matrix(width, width));
    add(block + "ln_2", at::randn({width}));
    add(block + "mlp.c_fc", matrix(4 * width, width));
    add(block + "mlp.c_proj", matrix(width, 4 * width));
  }
  add("ln_f", at::randn({width}) / std::sqrt(width));
  return weights;
}

/// A copy shares the weights.
class Model {
 public:
  Model(const Weights& weights, at::Device device)
      : heads_(weights.at("heads").item<int64_t>()),
        words_(weights.at("wte.weight").to(device)),
        places_(weights.at("wpe.weight").to(device)) {
    const auto get = [&](const std::string& name) {
      return Affine{weights.at(name + ".weight").to(device), weights.at(name + ".bias").to(device)};
    };
    for (int64_t i = 0; weights.contains(c10::str("h.", i, ".ln_1.weight")); ++i) {
      const auto part = [&](const char* name) { return get(c10::str("h.", i, '.', name)); };
      blocks_.push_back({part("ln_1"), part("attn.c_attn"), part("attn.c_proj"), part("ln_2"),
                         part("mlp.c_fc"), part("mlp.c_proj")});
    }
    last_norm_ = get("ln_f");
  }

  [[nodiscard]] at::Device device() const { return words_.device(); }
  [[nodiscard]] int64_t vocabulary() const { return words_.size(0); }
  [[nodiscard]] int64_t positions() const { return places_.size(0); }
  [[nodiscard]] int64_t head_size() const { return words_.size(1) / heads_; }
  /// The embedding of each position, [positions, width].
  [[nodiscard]] const at::Tensor& places() const { return places_; }

  /// Room for keys and values: [layers, 2, heads, positions, head size].
  [[nodiscard]] at::Tensor new_cache() const {
    return at::zeros({std::ssize(blocks_), 2, heads_, positions(), head_size()}, words_.options());
  }

  /// From `tokens`, [n], and their rows of `places()` to [n, width]. `attend(layer, qkv)` takes
  /// [3, heads, n, head size] and gives [heads, n, head size].
  template <class Attend>
  [[nodiscard]] at::Tensor states(const at::Tensor& tokens, const at::Tensor& places,
                                  const Attend& attend) const {
    at::Tensor x = at::embedding(words_, tokens) + places;
    for (int64_t layer = 0; const Block& block : blocks_) {
      const auto qkv = linear(norm(x, block.attention_norm), block.qkv);
      const auto mixed = attend(layer++, qkv.view({-1, 3, heads_, head_size()}).movedim(0, 2));
      x = x + linear(mixed.transpose(0, 1).flatten(1), block.out);
      x = x + linear(at::gelu(linear(norm(x, block.mlp_norm), block.up), "tanh"), block.down);
    }
    return x;
  }

  /// From one state, [1, width], to [vocabulary].
  [[nodiscard]] at::Tensor logits(const at::Tensor& state) const {
    return at::linear(norm(state, last_norm_), words_).squeeze(0);
  }

 private:
  struct Affine {
    at::Tensor weight, bias;
  };
  struct Block {
    Affine attention_norm, qkv, out, mlp_norm, up, down;
  };

  static at::Tensor linear(const at::Tensor& x, const Affine& by) {
    return at::linear(x, by.weight, by.bias);
  }
  static at::Tensor norm(const at::Tensor& x, const Affine& by) {
    return at::layer_norm(x, {x.size(1)}, by.weight, by.bias, 1e-5);
  }

  int64_t heads_;
  at::Tensor words_, places_;
  std::vector<Block> blocks_;
  Affine last_norm_;
};

}  // namespace gpt2
