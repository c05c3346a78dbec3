#pragma once

// Uses of each operator that loads or stores at indices, with awkward sizes and layouts.

#include <ATen/ATen.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace test {

/// A random graph with features. These are small whole numbers, so their sums are the same in any
/// order and in any dtype.
struct Network {
  static Network random(at::TensorOptions options, std::int64_t nodes = 37,
                        std::int64_t edges = 150, std::int64_t features = 40) {
    const auto values = [&](std::int64_t rows) {
      return at::randint(-2, 3, {rows, features}, options.dtype(at::kLong)).to(options.dtype());
    };
    return {values(nodes), values(edges), at::randint(nodes, {2, edges}, options.dtype(at::kLong))};
  }

  [[nodiscard]] at::Tensor from() const { return pairs[0]; }
  [[nodiscard]] at::Tensor to() const { return pairs[1]; }
  /// `to` for each feature.
  [[nodiscard]] at::Tensor spread() const { return to().unsqueeze(1).expand_as(on_edges); }

  at::Tensor on_nodes;
  at::Tensor on_edges;
  at::Tensor pairs;
};

struct IndexUse {
  std::string name;
  std::function<at::Tensor(const Network&)> body;
};

using Indices = c10::List<std::optional<at::Tensor>>;

inline std::vector<IndexUse> gather_uses() {
  using N = const Network&;
  return {
      {"rows", [](N n) { return n.on_nodes.index_select(0, n.from()) * n.on_edges; }},
      {"both ends", [](N n) { return n.on_nodes.index({n.from()}) - n.on_nodes.index({n.to()}); }},
      {"columns", [](N n) { return n.on_nodes.t().index_select(1, n.from()) + 1; }},
      {"three features",
       [](N n) { return n.on_nodes.narrow(1, 1, 3).index({n.from()}).contiguous() * 2; }},
      {"single elements", [](N n) { return n.on_nodes.select(1, 2).index({n.pairs}) * 2; }},
      {"from the end", [](N n) { return n.on_nodes.index({-1 - n.from()}).abs(); }},
      {"32 bits", [](N n) { return n.on_nodes.index_select(0, n.to().to(at::kInt)).neg(); }},
      {"one index", [](N n) { return n.on_nodes.index_select(0, n.from()[3]) + n.on_edges; }},
      {"two indices", [](N n) { return n.on_edges.index({n.from(), n.to() % 5}) * 2; }},
      {"indices apart",
       [](N n) {
         const at::Tensor cube = n.on_nodes.unflatten(1, {-1, 4});
         return cube.index(
                    Indices{n.from().unsqueeze(1), std::nullopt, n.to().slice(0, 0, 3) % 4}) *
                2;
       }},
      {"inner index",
       [](N n) {
         return n.on_nodes.unflatten(1, {2, -1}).index(Indices{std::nullopt, n.pairs % 2}) + 1;
       }},
      {"an index for each element",
       [](N n) { return n.on_nodes.gather(1, n.on_nodes.abs().to(at::kLong)) * n.on_nodes; }},
      {"embedding", [](N n) { return at::embedding(n.on_nodes, n.pairs) + n.on_edges; }},
      {"of a formula", [](N n) { return (n.on_nodes * 2 + 1).index({n.from()}) * n.on_edges; }},
      {"in halves",
       [](N n) {
         const std::vector<at::Tensor> halves = n.on_nodes.index({n.from()}).chunk(2, 1);
         return at::cat({halves[1], -halves[0], n.on_edges}, 1);
       }},
  };
}

inline std::vector<IndexUse> scatter_uses() {
  using N = const Network&;
  return {
      {"messages",
       [](N n) {
         const at::Tensor messages = n.on_nodes.index_select(0, n.from()) * n.on_edges;
         return at::zeros_like(n.on_nodes).scatter_add_(0, n.spread(), messages);
       }},
      {"scaled",
       [](N n) { return n.on_nodes.clone().index_add_(0, n.to(), n.on_edges.abs(), -2); }},
      {"three features",
       [](N n) {
         return n.on_nodes.narrow(1, 0, 3).clone().index_add_(0, n.to(),
                                                              -n.on_edges.narrow(1, 1, 3));
       }},
      {"into columns",
       [](N n) {
         return n.on_nodes.t().contiguous().index_add_(1, n.to(), n.on_edges.t().contiguous() + 1);
       }},
      {"an index for each element",
       [](N n) {
         return n.on_nodes.clone().scatter_add_(0, n.on_edges.abs().to(at::kLong).slice(0, 0, 20),
                                                n.on_edges);
       }},
      {"joined",
       [](N n) {
         const at::Tensor outer =
             n.on_edges.slice(1, 0, 8).unsqueeze(2) * n.on_edges.slice(1, 0, 3).unsqueeze(1);
         const at::Tensor joined = at::cat({n.on_edges.slice(1, 0, 16) + 1, outer.flatten(1)}, 1);
         return n.on_nodes.slice(1, 0, 40).clone().index_add_(0, n.to(), joined);
       }},
      {"largest",
       [](N n) {
         return n.on_nodes.clone().scatter_reduce_(0, n.spread(), n.on_edges * 2, "amax");
       }},
      {"smallest",
       [](N n) {
         return n.on_nodes.clone().scatter_reduce_(0, n.spread(), n.on_edges - 1, "amin");
       }},
      {"a number",
       [](N n) { return n.on_nodes.clone().scatter_(0, n.spread().slice(0, 0, 9), 7); }},
  };
}

/// The scattered sums that libtorch takes in a fixed order.
inline std::vector<IndexUse> list_uses() {
  using N = const Network&;
  const auto put = [](const at::Tensor& to, const Indices& indices, const at::Tensor& values) {
    return to.clone().index_put_(indices, values, /*accumulate=*/true);
  };
  return {
      {"messages",
       [=](N n) {
         const at::Tensor messages = n.on_nodes.index({n.from()}) * n.on_edges;
         return put(at::zeros_like(n.on_nodes), {n.to()}, messages).relu();
       }},
      {"onto other values", [=](N n) { return put(n.on_nodes, {n.to()}, n.on_edges + 1); }},
      {"three features",
       [=](N n) {
         return put(n.on_nodes.slice(1, 0, 3), {-1 - n.to()}, -n.on_edges.slice(1, 2, 5));
       }},
      {"equal values", [=](N n) { return put(n.on_nodes, {n.pairs}, n.on_edges[0]); }},
      {"into columns",
       [=](N n) {
         return put(n.on_nodes.t().contiguous(), {std::nullopt, n.to()}, n.on_edges.t() * 2);
       }},
      {"embedding",
       [](N n) {
         const at::Tensor grad = at::stack({n.on_edges, n.on_edges * 2});
         return at::embedding_dense_backward(grad, n.pairs, n.on_nodes.size(0), 3, false);
       }},
  };
}

}  // namespace test
