// The source that is generated for programs, as far as NVRTC can judge it without a GPU.

#include <set>
#include <string>
#include <vector>

#include "program/lifted.hpp"
#include "reprise/codegen/kernel.hpp"
#include "support/pointwise.hpp"

#if REPRISE_HAS_CUDA
#include "reprise/kernel/module.hpp"
#endif

#include "support/test.hpp"

namespace source_test {

using namespace reprise::detail;
using at::Tensor;
using test::Lifter;

FusedLaunch launch_for(const std::function<Tensor()>& body) {
  const Schedule schedule = fuse(Lifter::program_of(body));
  REQUIRE_EQ(schedule.size(), 1);
  return plan_launch(schedule[0].loops());
}

TEST_CASE("regions that differ only in sizes and numbers share their source") {
  const auto source = [](const Tensor& x, double factor) {
    return launch_for([&] { return x.mul(factor).add_(x).relu_(); }).source;
  };
  CHECK_EQ(source(at::ones({3, 5}), 2), source(at::ones({700}), 0.25));
  CHECK_NE(source(at::ones({3, 5}), 2), source(at::ones({3, 5}, at::kHalf), 2));
}

TEST_CASE("a kernel is named after its operators and kernels with other code have other names") {
  const auto name = [](const Tensor& x) {
    return kernel_name_of(launch_for([&] { return x.mul(2).add_(x).relu_(); }).source);
  };
  CHECK(name(at::ones({8})).starts_with("reprise_mul_add_clamp_min_"));
  CHECK_EQ(name(at::ones({8})), name(at::ones({9})));
  CHECK_NE(name(at::ones({8})), name(at::ones({8}, at::kHalf)));
}

TEST_CASE("a rule is chosen by the arguments and none takes one that it does not know") {
  const Tensor x = at::ones({8});
  const auto formula = [](const std::function<Tensor()>& body) {
    const Program program = Lifter::program_of(body);
    const Statements& statements = program.back().statements;
    return statements.empty() ? "none" : std::string{statements[0].terms.back().formula};
  };
  const auto has = [](const std::string& text, const char* part) {
    return text.find(part) != text.npos;
  };
  CHECK(has(formula([&] { return x.pow(2); }), "self * self"));
  CHECK(has(formula([&] { return x.pow(2.0000001); }), "pow("));
  CHECK(has(formula([&] { return at::gelu(x, "tanh"); }), "tanh"));
  CHECK(has(formula([&] { return x.clamp({}, 1); }), "(lowest(self_, max_))"));
  CHECK_EQ(formula([&] { return x.round(2); }), "none");
  CHECK_EQ(formula([&] { return x * c10::complex<double>{0, 1}; }), "none");
}

#if REPRISE_HAS_CUDA
std::string ptx_of(const FusedLaunch& launch) {
  const std::string name = kernel_name_of(launch.source);
  return compile_source(with_support(launch.source, rule_helpers), {&name, 1}, 990).image;
}

TEST_CASE("every rule has a use and compiles") {
  std::set<std::string_view> unused;
  // Only the optimizer calls the stages of a batch norm.
  for (const Rule& rule : pointwise_rules()) {
    if (!rule.name.starts_with("staged_")) unused.insert(rule.formula);
  }
  for (const at::ScalarType dtype : {at::kBool, at::kChar, at::kBFloat16, at::kDouble}) {
    const Tensor x = at::ones({64}, dtype);
    std::vector<Loop> loops;
    for (const test::PointwiseUse& use : test::accepted_uses(x)) {
      for (const Operation& operation : Lifter::program_of([&] { return use.run(x, x, x); })) {
        for (std::size_t choice = 0; operation.call && choice < 2; ++choice) {
          for (const Loop& loop : statements_of(*operation.call, choice)) loops.push_back(loop);
        }
      }
    }
    std::string source;
    for (std::size_t i = 0; i < loops.size(); i += max_loops) {
      const FusedLaunch launch =
          plan_launch({loops.begin() + i, loops.begin() + std::min(loops.size(), i + max_loops)});
      CHECK_NOTHROW((void)ptx_of(launch));
      source += launch.source;
    }
    std::erase_if(unused, [&](auto formula) { return source.find(formula) != source.npos; });
  }
  CHECK_EQ(c10::Join("; ", unused), "");
}

TEST_CASE("a store at an index checks it") {
  const Tensor cache = at::ones({6, 4});
  const Tensor index = at::ones({1}, at::kLong);
  const std::string ptx =
      ptx_of(launch_for([&] { return cache.index_copy_(0, index, at::ones({1, 4})); }));
  CHECK_NE(ptx.find("__assertfail"), std::string::npos);
}

TEST_CASE("a large kernel moves packs and keeps one operator's product from the next one's sum") {
  const Tensor x = at::ones({1 << 18});
  const auto square = [&] { return x * x; };
  const std::string ptx = ptx_of(launch_for([&] { return at::hardsigmoid(square()); }));
  CHECK_NE(ptx.find("ld.global.v4"), std::string::npos);
  CHECK_NE(ptx.find("xor.b32"), std::string::npos);
  CHECK_EQ(ptx.find("fma."), std::string::npos);
}
#endif

}  // namespace source_test
