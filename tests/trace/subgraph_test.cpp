#include "reprise/autograd/subgraph.hpp"

#include <vector>

#include "support/test.hpp"

namespace subgraph_test {

using namespace reprise::detail;
using at::Tensor;
using test::same;

Tensor leaf(double value) { return at::full({2}, value).requires_grad_(); }

TEST_CASE("gradients stop at the sources and run none of their hooks") {
  const Tensor weight = leaf(3);
  const Tensor other = leaf(5);
  int hooks = 0;
  weight.register_hook([&](const Tensor& /*gradient*/) { ++hooks; });
  const Tensor input = weight * 2;
  const std::vector<Tensor> results{input * weight, other * 4, input, at::ones({2})};
  Subgraph graph{results, {input}, {}};
  REQUIRE_EQ(graph.sources().size(), 3);
  CHECK_EQ(graph.sources()[0].input, 0);
  CHECK_EQ(graph.sources()[0].results, 0b101);
  CHECK(graph.sources()[1].tensor.is_same(weight));
  CHECK_EQ(graph.sources()[2].results, 0b010);

  const Tensor one = at::ones({2});
  const std::vector<Tensor> found = graph.gradients({one, Tensor{}, one, one}, true);
  CHECK(same(found[0], one * 4));
  CHECK(same(found[1], one * 6));
  CHECK_FALSE(found[2].defined());
  CHECK_EQ(hooks, 0);
  results[0].sum().backward();
  CHECK(same(weight.grad(), one * 12));
}

TEST_CASE("a source may be written into a view") {
  const Tensor weight = leaf(3);
  const Tensor result = at::ones({4});
  result.slice(0, 2).mul_(weight).mul_(weight);
  CHECK(same(Subgraph{result, {}, {}}.gradients(at::ones({4}), false)[0], at::full({2}, 6.0)));
}

TEST_CASE("a gated pass gives eager's gradient for each subset of the results") {
  using reprise::detail::ResultSet;
  const auto body = [](const at::Tensor& x) {
    const at::Tensor h = x * 2;
    return std::vector{h * 3, h.sqrt(), x.log()};
  };
  for (const ResultSet given : {0b001, 0b011, 0b101, 0b111}) {
    const at::Tensor x = at::tensor({0.0F, 2.0F}).requires_grad_();
    const std::vector<at::Tensor> results = body(x), twins = body(x);
    std::vector<at::Tensor> seeds;
    at::Tensor loss = at::zeros({});
    for (std::size_t i = 0; i < results.size(); ++i) {
      const bool used = (given >> i & 1U) != 0;
      seeds.push_back(at::full({2}, used ? 1.0 : 0.0));
      if (used) loss = loss + twins[i].sum();
    }
    reprise::detail::Subgraph graph{results, x, {}};
    CHECK(
        graph.gate(0b111, at::scalar_tensor(static_cast<std::int64_t>(given), at::kLong)).empty());
    CHECK(test::same(graph.gradients(seeds, false)[0], torch::autograd::grad({loss}, {x})[0]));
  }
}

TEST_CASE("no gate serves where an operator leaves out the term of a missing gradient") {
  const at::Tensor x = at::eye(2).requires_grad_();
  const auto [values, vectors] = at::linalg_eigh(x);
  const std::vector results{values, vectors};
  const auto rules =
      reprise::detail::Subgraph{results, x, {}}.gate(0b11, at::full({}, -1, at::kLong));
  const auto serves = [&](reprise::detail::ResultSet given) {
    return std::ranges::all_of(rules, [&](const auto& rule) { return rule.holds_for(given); });
  };
  CHECK(serves(0b11));
  CHECK_FALSE(serves(0b01));
}

}  // namespace subgraph_test
