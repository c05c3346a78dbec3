#include "reprise/trace/subgraph.hpp"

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

}  // namespace subgraph_test
