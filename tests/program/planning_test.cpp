// The passes between a captured program and its schedule: renaming, shared results and placement.

#include "reprise/program/planning.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "program/plans.hpp"
#include "program/restated.hpp"
#include "support/folds.hpp"
#include "support/random_program.hpp"

#include "support/test.hpp"

namespace planning_test {

using namespace reprise::detail;
using namespace test::fast_programs;
using at::Tensor;

TEST_CASE("a block that is used again does not end a kernel") {
  const Tensor x = at::ones({8, 8});
  const Plans plans{[&] {
    Tensor y = x.sin();
    y = y.mm(x);
    y = y.tanh();  // This gets the block that the product reads.
    return y.mm(x) + x;
  }};
  CHECK_EQ(test::outline(plans.plain, fuse(plans.plain)), "sin [mm] tanh [mm add]");
  CHECK_EQ(plans.text(), "[sin] [mm tanh] [mm add]");
  CHECK(plans.is_right(plans.plan.schedule));
}

TEST_CASE("random programs compute the same at their new addresses") {
  std::size_t saved = 0;
  for (unsigned seed = 0; seed < 12; ++seed) {
    INFO("seed ", seed);
    const test::RandomProgram body{seed, 6, test::RandomProgram::folding_statements()};
    const Tensor x = at::ones({test::RandomProgram::side, test::RandomProgram::side});
    const Tensor state = x.clone();
    const Plans plans{[&] { return body(x, state).narrow(0, 1, 3) * 2; }};
    const Schedule& fused = plans.plan.schedule;
    CHECK(plans.is_right(gather(plans.plan.program, fused).value_or(fused)));
    saved += fuse(plans.plain).size() > fused.size() ? 1 : 0;
  }
  CHECK_GT(saved, 0);
}

TEST_CASE("a repeated expression is computed once unless its operands have changed") {
  const Tensor x = at::ones({8, 8});
  const auto products_of = [&](const std::function<void(const Tensor&)>& between) {
    const Tensor weight = at::ones({8, 8});
    const Plans plans{[&] {
      const Tensor first = x.mm(weight.exp()).softmax(0);
      between(weight);
      return first.mm(x.mm(weight.exp()));
    }};
    CHECK(plans.is_right(plans.plan.schedule));
    return std::ranges::count_if(plans.plan.program, [](const Operation& operation) {
      return !operation.dead && operation.name == "aten::mm";
    });
  };
  CHECK_EQ(products_of([](const Tensor&) {}), 2);
  CHECK_EQ(products_of([](const Tensor& weight) { weight[3].mul_(2); }), 3);
}

TEST_CASE("a repeat is not shared if it differs in a number or is written later") {
  const Tensor x = at::ones({8, 8});
  const auto check = [&](const std::function<Tensor()>& second) {
    const Plans plans{[&] { return (x * 2).mm(x).mm(second().mm(x)); }};
    CHECK(plans.is_right(plans.plan.schedule));
    CHECK(std::ranges::none_of(plans.plan.program, &Operation::dead));
  };
  check([&] { return x * 3; });
  check([&] { return (x * 2).sin_(); });
}

TEST_CASE("only loads of what the program never writes count as constant") {
  const Tensor x = at::ones({8, 8});
  const Tensor state = at::ones({8, 8});
  const Plans plans{[&] { return state.copy_(x.mm(state)); }};
  const Loop& product = plans.plan.program[0].statements[0];
  const Term& dot = *folds_of(product).at(0);
  CHECK(product.terms[dot.operands[0]].view.is_constant);
  CHECK_FALSE(product.terms[dot.operands[1]].view.is_constant);
}

TEST_CASE("a cast that a norm can do on its way stays out of the product before it") {
  const Tensor x = at::ones({64, 64}, at::kHalf);
  const Fast fast{[&] {
    const Tensor y = x.mm(x) + x;
    return test::rms_norm(y, x[0]).mm(y);
  }};
  CHECK(fast.text().starts_with("[mm add] [copy_ pow mean"));
}

TEST_CASE("projections of one input share a kernel however large they are") {
  const Tensor x = at::ones({512, 1024}, at::kHalf);
  const Tensor weights = at::ones({2, 512, 1024}, at::kHalf);
  const auto kernels = [&](const Tensor& other) {
    Tensor first;
    const Fast fast{[&] {
      first = at::linear(x, weights[0]);
      return at::linear(other, weights[1]);
    }};
    first = at::empty({0});
    return gather(fast.program, fast.schedule).value_or(fast.schedule).size();
  };
  CHECK_EQ(kernels(x), 1);
  CHECK_EQ(kernels(x.clone()), 2);
}

TEST_CASE("a transposed residual stream gets the layout that its norms read") {
  const Tensor x = at::ones({16, 40});
  const Tensor weight = at::ones({16, 16});
  const Fast fast{[&] {
    const Tensor y = x.t().sin();
    return at::layer_norm(y + at::layer_norm(y, 16).mm(weight), 16);
  }};
  for (const Operation& operation : fast.program) {
    if (operation.name == "aten::native_layer_norm")
      CHECK_EQ(operation.call->arguments[0].tensors[0].strides.back(), 1);
  }
  CHECK_NE(fast.text().find("native_layer_norm]"), std::string::npos);
}

TEST_CASE("exact numerics restate only what can be added in libtorch's order") {
  const auto text = [](const std::function<Tensor()>& body) {
    return Fast{body, {}, Means::generated, [](Program&) {}, /*is_exact=*/true}.text();
  };
  const Tensor x = at::ones({8, 128});
  const Tensor half = x.to(at::kHalf);
  CHECK_EQ(text([&] { return half.mm(half.t()).relu(); }), "[mm clamp_min]");
  CHECK_EQ(text([&] { return x.mm(x.t()).relu(); }), "mm clamp_min");
  CHECK_EQ(text([&] { return test::rms_norm(x, x[0]); }), "[pow mean add rsqrt mul mul]");
  CHECK_EQ(text([&] { return x.sin().mean(0); }), "sin mean");
  // A product with one row takes in nothing before it, as that would need another order.
  CHECK_EQ(text([&] { return half.narrow(0, 0, 1).sin().mm(half.t()); }), "sin [mm]");
}

}  // namespace planning_test
