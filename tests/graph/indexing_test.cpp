// Generated kernels that load and store at indices.

#include "support/indexing.hpp"

#include <torch/csrc/autograd/autograd.h>

#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "reprise/state/compare.hpp"

#if REPRISE_HAS_CUDA
#include "support/fast.hpp"
#endif

#include "support/gpu.hpp"

#if REPRISE_HAS_CUDA
namespace indexing_test {

using at::Tensor;
using reprise::or_throw;
using reprise::Report;
using reprise::detail::same_bits;
using test::captured;
using test::Forced;
using test::fuses;
using test::gpu;
using test::IndexUse;
using test::Network;
using Tensors = std::vector<Tensor>;

/// Captures all `uses` in one graph, and calls that with the `others`.
Report check_uses(const std::vector<IndexUse>& uses, const Network& example,
                  const std::vector<Network>& others, const reprise::CaptureOptions& options = {}) {
  const auto body = [&](const Network& network) {
    Tensors results;
    for (const IndexUse& use : uses) results.push_back(use.body(network));
    return results;
  };
  auto exec = captured(body, example, options);
  INFO(c10::str(exec.report()));
  for (const Network& network : others) {
    const Tensors own = or_throw(exec(network));
    const Tensors eager = body(network);
    for (std::size_t i = 0; i < uses.size(); ++i) {
      INFO(uses[i].name, " in ", c10::toString(eager[i].scalar_type()));
      CHECK(test::same(own[i], eager[i]));
    }
  }
  return exec.report();
}

/// One network is random. In the other, most edges lead to one node, as padding does.
std::vector<Network> others_like(const Network& example) {
  std::vector<Network> others;
  for (int i = 0; i < 2; ++i) {
    others.push_back(Network::random(example.on_nodes.options(), example.on_nodes.size(0),
                                     example.on_edges.size(0), example.on_edges.size(1)));
  }
  others[1].pairs.slice(1, 20).fill_(5);
  return others;
}

GPU_TEST("gathers join their readers and keep eager's bits") {
  for (const auto& [dtype, edges] :
       {std::pair{at::kFloat, 150}, {at::kHalf, 6000}, {at::kLong, 3001}}) {
    const Network example = Network::random(gpu(dtype), 37, edges);
    const Report report = check_uses(test::gather_uses(), example, others_like(example));
    for (const char* name : {"aten::index", "aten::gather"}) CHECK(fuses(report, name));
  }
}

GPU_TEST("scatters take in what comes before them and lose no value") {
  for (const auto& [dtype, edges] :
       {std::pair{at::kFloat, 6000}, {at::kDouble, 150}, {at::kInt, 3001}, {at::kHalf, 4000}}) {
    const Network example = Network::random(gpu(dtype), 1000, edges);
    // A long sum in 16 bits would round.
    std::vector<Network> others = others_like(example);
    others.resize(dtype == at::kHalf ? 1 : 2);
    const Report report = check_uses(test::scatter_uses(), example, others);
    for (const char* name :
         {"aten::index_add_", "aten::scatter_add_", "aten::scatter_reduce_", "aten::scatter_"})
      CHECK(fuses(report, name));
  }
  const Network example = Network::random(gpu(at::kBFloat16), 2000, 3000);
  check_uses({test::scatter_uses()[0]}, example, {others_like(example)[0]});
}

GPU_TEST("a scatter that is not in place or leaves out its target is fused too") {
  using N = const Network&;
  const std::vector<IndexUse> uses{
      {"sum", [](N n) { return n.on_nodes.index_add(0, n.to(), n.on_edges * 2); }},
      {"largest",
       [](N n) { return n.on_nodes.scatter_reduce(0, n.spread(), n.on_edges - 9, "amax", false); }},
      {"mean",
       [](N n) { return n.on_nodes.scatter_reduce(0, n.spread(), n.on_edges * 2, "mean"); }},
      {"spoiled", [](N n) {
         const Tensor values =
             n.on_edges.where(n.on_edges < 2, std::numeric_limits<double>::quiet_NaN());
         return n.on_nodes.scatter_reduce(0, n.spread(), values, "amin").nan_to_num(9);
       }}};
  const Network example = Network::random(gpu(), 100);
  const Report report = check_uses(uses, example, others_like(example));
  for (const char* name : {"aten::index_add", "aten::scatter_reduce"}) CHECK(fuses(report, name));
}

GPU_TEST("sums that libtorch takes in a fixed order have its bits") {
  const Forced forced;
  for (const auto& [dtype, nodes, edges] :
       {std::tuple{at::kFloat, 37, 150}, {at::kFloat, 9001, 40000}, {at::kDouble, 300, 5000}}) {
    const Network example = Network::random(gpu(dtype), nodes, edges);
    std::vector<Network> others = others_like(example);
    for (Network& other : others) other.on_nodes.normal_(), other.on_edges.normal_();
    std::vector<IndexUse> uses = test::list_uses();
    uses.pop_back();  // The backward form of `embedding` does not always repeat its own bits.
    const Report report = check_uses(uses, example, others);
    CHECK(test::share_a_kernel(report, "aten::_index_put_impl_", "aten::index"));
  }
}

GPU_TEST("with fast numerics those sums are right and repeat their bits") {
  const Forced forced;
  for (const auto& [dtype, nodes, edges] :
       {std::tuple{at::kFloat, 4, 9000}, {at::kHalf, 900, 150}}) {
    const Network example = Network::random(gpu(dtype), nodes, edges);
    std::vector<Network> others = others_like(example);
    others[1].pairs.clamp_max_(nodes - 1);
    const Report report = check_uses(test::list_uses(), example, others, test::fast);
    for (const char* name : {"aten::_index_put_impl_", "aten::embedding_dense_backward"})
      CHECK(fuses(report, name));
  }
  const Network network = Network::random(gpu(), 50, 20000);
  network.on_edges.normal_();
  auto exec = captured(test::list_uses()[0].body, network, test::fast);
  const Tensor first = or_throw(exec(network));
  for (int i = 0; i < 10; ++i) CHECK(same_bits(or_throw(exec(network)), first));
}

GPU_TEST("a user who asks for deterministic algorithms gets no atomic sum") {
  const Forced forced;
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/true);
  const auto back = reprise::detail::finally(
      [] { at::globalContext().setDeterministicAlgorithms(false, false); });
  const Network example = Network::random(gpu(), 50, 20000);
  std::vector<Network> others = others_like(example);
  for (Network& other : others) other.on_edges.normal_();
  const std::vector<IndexUse> all = test::scatter_uses();
  const Report report = check_uses({all.begin(), all.begin() + 3}, example, others);
  CHECK(fuses(report, "aten::_index_put_impl_"));
  CHECK_FALSE((fuses(report, "aten::index_add_") || fuses(report, "aten::scatter_add_")));
}

GPU_TEST("index_add with few indices keeps the fixed order of libtorch's kernel") {
  const Network example = Network::random(gpu(), 2, 16, 5000);
  const Network other{example.on_nodes, at::randn_like(example.on_edges), example.pairs};
  CHECK_FALSE(fuses(check_uses({test::scatter_uses()[1]}, example, {other}), "aten::index_add_"));
}

GPU_TEST("gathers join reductions and products and those join scatters") {
  const Forced forced;
  using N = const Network&;
  const std::vector<IndexUse> uses{
      {"bags", [](N n) { return at::embedding(n.on_nodes, n.pairs.view({-1, 10})).sum(1); }},
      {"scores", [](N n) { return (n.on_nodes.index({n.from()}) * n.on_edges).sum(1); }},
      {"filters",
       [](N n) {
         const Tensor filters = n.on_edges.mm(n.on_nodes.slice(0, 0, 64).sign().abs() / 2).sign();
         return n.on_nodes.index_add(0, n.to(), filters * n.on_nodes.index({n.from()}));
       }},
      {"summed scores",
       [](N n) { return n.on_nodes.select(1, 0).index_add(0, n.to(), n.on_edges.amax(1)); }}};
  for (const auto dtype : {at::kFloat, at::kHalf}) {
    const Network example = Network::random(gpu(dtype), 200, 9000, 64);
    CHECK(fuses(check_uses(uses, example, {others_like(example)[0]}, test::fast), "aten::mm"));
  }
}

GPU_TEST("forces by autograd equal eager's") {
  const Tensor weight = at::randn({64, 64}, gpu()) / 8;
  const auto forces = [&](const Network& n) {
    const at::AutoGradMode with_gradients{true};
    const Tensor positions = n.on_nodes.slice(1, 0, 3).detach().requires_grad_();
    const Tensor lengths =
        (positions.index({n.from()}) - positions.index({n.to()})).square().sum(1, true);
    Tensor features = n.on_nodes;
    for (int layer = 0; layer < 2; ++layer) {
      const Tensor filters = (n.on_edges * (-lengths / 9).exp()).mm(weight).tanh();
      const Tensor messages = features.mm(weight).index_select(0, n.from()) * filters;
      features = features.index_add(0, n.to(), messages / 8).sin();
    }
    return torch::autograd::grad({features.sum()}, {positions})[0];
  };
  for (const reprise::CaptureOptions& options : {reprise::CaptureOptions{}, test::fast}) {
    const Network example = Network::random(gpu(), 500, 8000, 64);
    auto exec = captured(forces, example, options);
    CHECK(fuses(exec.report(), "aten::index_add"));
    const Network other = others_like(example)[0];
    CHECK(test::close(or_throw(exec(other)), forces(other), 1e-4));
  }
}

void check_stops(const IndexUse& use, const char* name, std::int64_t wild) {
  const Forced forced;
  const Network network = Network::random(gpu());
  auto exec = captured(use.body, network);
  REQUIRE(fuses(exec.report(), name));
  network.pairs.select(1, 77).fill_(wild);
  or_throw(exec(network));
  CHECK_EQ(cudaDeviceSynchronize(), cudaErrorAssert);
}

ISOLATED_GPU_TEST("an index beyond its table stops a fused gather") {
  check_stops(test::gather_uses()[1], "aten::index", 37);
}

ISOLATED_GPU_TEST("a negative index stops a fused scatter") {
  check_stops(test::scatter_uses()[1], "aten::index_add_", -1);
}

ISOLATED_GPU_TEST("an index out of range stops a fused sum in a fixed order") {
  check_stops(test::list_uses()[1], "aten::_index_put_impl_", -38);
}

}  // namespace indexing_test
#endif
