// The models of requests.cpp, with random weights.
#pragma once

#include <random>

#include "harness.hpp"

namespace bench {

inline at::Tensor random_matrix(int64_t out, int64_t in, at::ScalarType dtype = at::kFloat) {
  return at::randn({out, in}, at::device(at::kCUDA).dtype(dtype)) / std::sqrt(in);
}

inline at::Tensor random_integers(int64_t bound, at::IntArrayRef shape) {
  return at::randint(bound, shape, at::device(at::kCUDA).dtype(at::kLong));
}

/// Residual blocks of a norm and two products.
struct ResidualMlp {
  using Activation = at::Tensor (*)(const at::Tensor&);

  ResidualMlp(int blocks, int64_t width, Activation activation) : activation(activation) {
    for (int block = 0; block < blocks; ++block) {
      weights.push_back(random_matrix(2 * width, width));
      weights.push_back(random_matrix(width, 2 * width));
    }
  }

  at::Tensor operator()(at::Tensor x) const {
    for (size_t i = 0; i < weights.size(); i += 2) {
      const at::Tensor hidden = at::linear(at::layer_norm(x, x.size(-1)), weights[i]);
      x = x.add(at::linear(activation(hidden), weights[i + 1]), 0.5);
    }
    return x;
  }

  Activation activation;
  Tensors weights;
};

/// Embedding tables, a dense tower, the dot products of all their pairs, and an MLP on top.
class Recommender {
 public:
  static constexpr int64_t tables = 8, rows = 100'000, width = 64, features = 16;
  static constexpr int64_t most_candidates = 32, longest_bag = 32;

  struct Request {
    at::Tensor dense;    ///< [features, batch]
    Tensors indices;     ///< For each table, its bags one after another.
    at::Tensor offsets;  ///< [tables, batch]: where each bag starts.
  };

  Recommender() {
    for (int64_t i = 0; i < tables; ++i) tables_.push_back(random_matrix(rows, width));
    const at::Tensor pairs = at::triu_indices(tables + 1, tables + 1, 1);
    pairs_ = (pairs[0] * (tables + 1) + pairs[1]).to(at::kCUDA);
    tower_ = layers({features, 512, 256, width});
    top_ = layers({width + pairs_.size(0), 512, 512, 256, 1});
  }

  /// Each has its own batch size and bag lengths. Later tables have longer bags.
  static std::vector<Request> random_requests(int64_t count) {
    std::mt19937 random{0};
    const auto between = [&](int64_t low, int64_t high) {
      return std::uniform_int_distribution{low, high}(random);
    };
    const at::Tensor indices = random_integers(rows, {1 << 20});
    const at::Tensor dense = at::randn({count, features * most_candidates}, at::kCUDA);
    std::vector<Request> requests;
    for (const at::Tensor& numbers : dense.unbind()) {
      const int64_t batch = between(most_candidates / 4, most_candidates);
      Request& request = requests.emplace_back();
      request.dense = numbers.narrow(0, 0, features * batch).view({features, batch});
      std::vector<int64_t> offsets;
      for (int64_t table = 1; table <= tables; ++table) {
        int64_t total = 0;
        for (int64_t bag = 0; bag < batch; ++bag) {
          offsets.push_back(total);
          total += between(1, longest_bag * table / tables);
        }
        request.indices.push_back(indices.narrow(0, between(0, indices.size(0) - total), total));
      }
      request.offsets = at::tensor(offsets, indices.options()).view({tables, batch});
    }
    return requests;
  }

  /// A logit for each candidate. Bags beyond the batch are dropped.
  at::Tensor operator()(const Request& in) const {
    const int64_t batch = in.dense.size(1);
    Tensors parts{mlp(tower_, in.dense.t())};
    for (int64_t i = 0; i < tables; ++i) {
      const at::Tensor bags =
          std::get<0>(at::embedding_bag(tables_[i], in.indices[i], in.offsets[i]));
      parts.push_back(bags.size(0) == batch ? bags : bags.narrow(0, 0, batch));
    }
    const at::Tensor all = at::stack(parts, 1);
    const at::Tensor products = all.bmm(all.mT()).flatten(1).index_select(1, pairs_);
    return mlp(top_, at::cat({parts[0], products}, 1));
  }

 private:
  struct Layer {
    at::Tensor weight, bias;
  };

  static std::vector<Layer> layers(const std::vector<int64_t>& widths) {
    std::vector<Layer> result;
    for (size_t i = 1; i < widths.size(); ++i) {
      result.push_back({random_matrix(widths[i], widths[i - 1]), random_matrix(1, widths[i])[0]});
    }
    return result;
  }

  static at::Tensor mlp(const std::vector<Layer>& layers, at::Tensor x) {
    for (const Layer& layer : layers) {
      x = at::linear(x, layer.weight, layer.bias);
      if (&layer != &layers.back()) x.relu_();
    }
    return x;
  }

  Tensors tables_;
  at::Tensor pairs_;
  std::vector<Layer> tower_, top_;
};

/// A transformer that leaves attention, and so the cache, to its caller.
class Transformer {
 public:
  static constexpr int64_t vocabulary = 4096, head_size = 64;

  /// Takes a layer's number, and its queries, keys and values: [batch, heads, length, head_size].
  using Attend =
      std::function<at::Tensor(int64_t, const at::Tensor&, const at::Tensor&, const at::Tensor&)>;

  Transformer(int64_t layers, int64_t heads, at::ScalarType dtype = at::kFloat) {
    const int64_t width = heads * head_size;
    for (int64_t i = 0; i < layers; ++i) {
      layers_.push_back({random_matrix(3 * width, width, dtype), random_matrix(width, width, dtype),
                         random_matrix(4 * width, width, dtype),
                         random_matrix(width, 2 * width, dtype)});
    }
    embedding_ = random_matrix(vocabulary, width, dtype) * std::sqrt(width);
    head_ = random_matrix(vocabulary, width, dtype);
  }

  static at::Tensor random_tokens(at::IntArrayRef shape) {
    return random_integers(vocabulary, shape);
  }

  /// The logits for `tokens`, [batch, length].
  at::Tensor operator()(const at::Tensor& tokens, const Attend& attend) const {
    const auto norm = [](const at::Tensor& x) { return at::layer_norm(x, x.size(-1)); };
    at::Tensor x = at::embedding(embedding_, tokens);
    for (int64_t i = 0; i < std::ssize(layers_); ++i) {
      const Layer& layer = layers_[i];
      const Tensors qkv = at::linear(norm(x), layer.qkv)
                              .unflatten(2, {3, -1, head_size})
                              .permute({2, 0, 3, 1, 4})
                              .unbind();
      x = x + at::linear(attend(i, qkv[0], qkv[1], qkv[2]).transpose(1, 2).flatten(2), layer.out);
      const Tensors gate_up = at::linear(norm(x), layer.gate_up).chunk(2, -1);
      x = x + at::linear(at::silu(gate_up[0]) * gate_up[1], layer.down);
    }
    return at::linear(norm(x), head_);
  }

  /// As an encoder: each token sees all that are `visible`.
  at::Tensor operator()(const at::Tensor& tokens,
                        const std::optional<at::Tensor>& visible = {}) const {
    return (*this)(tokens, [&](int64_t, const auto& query, const auto& key, const auto& value) {
      return at::scaled_dot_product_attention(query, key, value, visible);
    });
  }

 private:
  struct Layer {
    at::Tensor qkv, out, gate_up, down;
  };

  std::vector<Layer> layers_;
  at::Tensor embedding_, head_;
};

}  // namespace bench
