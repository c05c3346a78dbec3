// Programs with folds: their structure, and that a schedule computes the same.

#include <algorithm>
#include <string>
#include <vector>

#include "program/interpreter.hpp"
#include "program/restated.hpp"
#include "reprise/codegen/tactics.hpp"
#include "reprise/program/restating.hpp"
#include "support/folds.hpp"
#include "support/random_program.hpp"

#include "support/test.hpp"

namespace folds_test {

using namespace reprise::detail;
using namespace test::fast_programs;
using at::Tensor;
using test::conv;

std::string text_of(const std::string& name) { return Fast{use_named(name), at::kFloat}.text(); }

/// The strides of the first argument of the last operation that is called `name`.
at::DimVector input_strides(const Fast& fast, std::string_view name) {
  const auto found =
      std::ranges::find(fast.program.rbegin(), fast.program.rend(), name, &Operation::name);
  return found->call->arguments[0].tensors[0].strides;
}

TEST_CASE("every use of a rule with folds leaves no operator without a kernel") {
  for (const test::FoldUse& use : test::fold_uses()) {
    const Fast fast{use, at::kFloat};
    INFO(use.name, ": ", fast.text());
    CHECK(std::ranges::all_of(fast.schedule, &Group::generated));
  }
}

TEST_CASE("a product takes in what follows it and with few rows what comes before") {
  CHECK_EQ(text_of("linear"), "[addmm gelu]");
  CHECK_EQ(text_of("gates"), "[mm mul tanh sigmoid mul add]");
  CHECK_EQ(text_of("gated row"), "[pow mean add rsqrt mul mul mm mm silu mul]");

  const Tensor x = at::ones({32, 64});
  const Tensor weight = at::ones({64, 64});
  CHECK_EQ(Fast{[&] { return x.sin().mm(weight).relu().mm(weight); }}.text(),
           "sin [mm clamp_min] [mm]");
  CHECK_EQ(Fast{[&] { return x.mm(weight).softmax(1); }}.text(), "[mm] [_softmax]");
}

TEST_CASE("a reduction takes in its neighbours unless it runs over another's results") {
  CHECK_EQ(text_of("softmax"), "[mul add _softmax]");
  CHECK_EQ(text_of("plain RMS norm"), "[pow mean add rsqrt mul mul]");
  const Tensor x = at::ones({64, 80});
  CHECK_EQ(Fast{[&] { return x.sum(1).exp().sum(); }}.text(), "[sum exp] [sum]");
  CHECK_EQ(Fast{[&] { return x.softmax(1).sum(0); }}.text(), "[_softmax] [sum]");
}

TEST_CASE("attention takes in what follows it if it is plain and its rows are aligned") {
  const Tensor x = at::ones({2, 20, 3, 16});
  const Tensor mask = at::ones({2, 3, 20, 20});
  const std::string name = "_efficient_attention_forward";
  const Fast masked{[&] {
    const Tensor bias = mask.log();
    return attend(x * 2, x, bias, true).transpose(1, 2).contiguous();
  }};
  CHECK_EQ(masked.text(), "log mul [" + name + " copy_]");
  CHECK_EQ(Fast{[&] { return attend(x, x, {}, false, 0.5); }}.text(), name);
  CHECK_EQ(Fast{[&] { return attend(x, x.narrow(1, 0, 7), {}, true); }}.text(), name);
  CHECK_EQ(Fast{[&, keys = at::ones({2, 2000, 3, 16})] { return attend(x, keys); }}.text(),
           "[" + name + "]");
  CHECK_EQ(Fast{[odd = x.narrow(3, 1, 8)] { return attend(odd, odd); }}.text(), name);
}

TEST_CASE("a kernel with folds overwrites nothing that they read") {
  const Tensor x = at::ones({64, 64});
  CHECK_EQ(Fast{[&] { return x.add_(x.mm(x)); }}.text(), "[mm] add_");
  CHECK_EQ(Fast{[&] { return x.sub_(x.mean(1, true)); }}.text(), "[mean] [sub_]");
}

TEST_CASE("a large product is left to cuBLASLt and one long sum to libtorch") {
  const Tensor x = at::ones({1600, 1600});
  const Fast fast{[&] { return x.mm(x).sin().sum(); }};
  CHECK_EQ(fast.text(), "[mm] sin sum");
  CHECK(fast.schedule[0].library(fast.program).has_value());
}

TEST_CASE("a library's algorithm is shared only between calls that are alike") {
  const Tensor weight = at::ones({8, 8});
  const auto digest = [&](Means means, const Tensor& left) {
    const Fast fast{[&] { return left.mm(weight); }, {}, means};
    return fast.schedule.at(0).digest(fast.program);
  };
  const Tensor rows = at::ones({64, 8});
  CHECK_EQ(digest(Means::library, rows), digest(Means::library, rows.clone()));
  CHECK_NE(digest(Means::library, rows), digest(Means::generated, rows));
  CHECK_NE(digest(Means::library, rows), digest(Means::library, rows.t().contiguous().t()));
}

TEST_CASE("an operator stays if a result without a rule is read") {
  const Tensor x = at::ones({64, 64});
  const Fast fast{[&] { return std::get<1>(x.max(1)); }};
  CHECK_EQ(fast.text(), "max");
}

TEST_CASE("independent products of one shape become one kernel with one copy of the code") {
  const Tensor x = at::ones({32, 64});
  const std::vector<Tensor> weights{at::ones({64, 48}), at::ones({64, 48}), at::ones({64, 48})};
  const Fast fast{[&] {
    std::vector<Tensor> results;
    for (const Tensor& weight : weights) results.push_back(x.mm(weight).relu());
    return results[0].cumsum(0) + results[1].cumsum(0) + results[2].cumsum(0);
  }};
  const Schedule gathered = gather(fast.program, fast.schedule).value();
  const std::vector<Loop> loops = gathered[0].loops();
  REQUIRE_EQ(loops.size(), 3);
  const std::string source = plan_launch(loops, tactics_for(loops, hopper)[0]).source;
  CHECK_EQ(source.find("struct Loop"), source.rfind("struct Loop"));
}

TEST_CASE("images get their channels last unless something without a rule sees them") {
  const Tensor x = at::ones({2, 8, 6, 5});
  const Tensor weight = at::ones({8, 8, 1, 1});
  const at::DimVector last{240, 1, 40, 8};
  const at::DimVector first{240, 30, 5, 1};
  const auto strides = [&](const std::function<Tensor(const Tensor&)>& between) {
    return input_strides(Fast{[&] { return conv(between(conv(x, weight)), weight); }},
                         "aten::cudnn_convolution");
  };
  CHECK(strides([](const Tensor& y) { return y.relu(); }) == last);
  CHECK(strides([](const Tensor& y) {
          return at::cat({y.narrow(1, 4, 4), y.narrow(1, 0, 4)}, 1);
        }) == last);
  CHECK(strides([](const Tensor& y) { return y.cumsum(1); }) == first);
  CHECK(strides([](const Tensor& y) { return y.flatten(1).roll(7, 1).view_as(y); }) == first);
  Tensor kept;
  CHECK(strides([&](const Tensor& y) { return kept = y.relu(); }) == first);
}

TEST_CASE("a network computes the same with its channels last") {
  const Tensor x = at::ones({2, 4, 5, 4});
  const Tensor wide = at::ones({8, 4, 3, 3});
  const Tensor half = at::ones({4, 4, 1, 3});
  const Tensor depthwise = at::ones({8, 1, 3, 3});
  Program plain;
  const Fast fast{
      [&] {
        const auto halves = conv(x, wide, {1, 1}, {1, 1}).relu_().chunk(2, 1);
        const Tensor joined = at::cat({halves[0], conv(halves[1], half, {1, 1}, {0, 1})}, 1);
        const Tensor shuffled = joined.view({2, 2, 4, 5, 4}).transpose(1, 2).reshape({2, 8, 5, 4});
        const Tensor y = conv(shuffled, depthwise, {1, 1}, {1, 1}).add_(shuffled);
        return conv(at::avg_pool2d(y * y.amax({2, 3}, true), 2, 1), depthwise);
      },
      {},
      Means::generated,
      [&](const Program& captured) { plain = captured; }};
  for (Operation& operation : plain) restate(operation, operation.call);
  const auto moved = [](const Operation& operation) { return operation.call->captured != nullptr; };
  CHECK(std::ranges::all_of(fast.program, moved));
  CHECK((test::Interpreter{fast.program}.run(fast.schedule, false) ==
         test::Interpreter{plain}.run()));
}

TEST_CASE(
    "random programs with folds compute the same when fused and not without the check of "
    "legality") {
  const auto wrong = [](unsigned seeds, Legality legal) {
    int count = 0;
    for (unsigned seed = 0; seed < seeds; ++seed) {
      const test::RandomProgram body{seed, 6, test::RandomProgram::folding_statements()};
      const Tensor x = at::ones({test::RandomProgram::side, test::RandomProgram::side});
      const Tensor state = x.clone();
      const Program program = Fast{[&] { return body(x, state).narrow(0, 1, 3) * 2; }}.program;
      const Schedule fused = fuse(program, legal);
      const Schedule gathered = gather(program, fused).value_or(fused);
      count += test::Interpreter{program}.run(gathered, seed % 2 == 0) ==
                       test::Interpreter{program}.run()
                   ? 0
                   : 1;
    }
    return count;
  };
  CHECK_EQ(wrong(10, is_legal), 0);
  CHECK_GT(wrong(3, [](const std::vector<Loop>&) { return true; }), 0);
}

TEST_CASE("a constant weight is read from a copy in the order of its sums") {
  const Tensor x = at::ones({1, 8, 6, 6});
  const Tensor weight = at::ones({16, 8, 3, 3});
  const Tensor matrix = at::ones({256, 10});
  std::vector<at::DimVector> asked;
  const Fast fast{[&] { return conv(x, weight).flatten(1).mm(matrix).mm(matrix.t()); },
                  [&](const Strided& tensor, const at::DimVector& strides) {
                    Strided copy = tensor;
                    copy.strides = asked.emplace_back(strides);
                    return copy;
                  }};
  CHECK(asked == std::vector<at::DimVector>{{72, 1, 24, 8}, {1, 256}});
  CHECK(fast.program[0].call->arguments[1].tensors[0].strides == asked.at(0));
  CHECK(fast.program[0].call->as_captured().arguments[1].tensors[0].strides == weight.strides());
}

TEST_CASE("a library's product takes in only what its epilogue can do") {
  const Tensor x = at::ones({32, 64});
  const Tensor bias = at::ones({32});
  const auto text = [&](const std::function<Tensor(const Tensor&)>& after) {
    return Fast{[&] { return after(at::linear(x, x, bias)); }, {}, Means::library}.text();
  };
  CHECK_EQ(text([](const Tensor& y) { return y.relu(); }), "[addmm clamp_min]");
  CHECK_EQ(text([](const Tensor& y) { return at::gelu(y, "tanh"); }), "[addmm gelu]");
  CHECK_EQ(text([](const Tensor& y) { return at::gelu(y); }), "[addmm] gelu");
  CHECK_EQ(text([](const Tensor& y) { return y.clamp_min(1); }), "[addmm] clamp_min");
  CHECK_EQ(text([](const Tensor& y) { return y.relu() + y; }), "[addmm] [clamp_min add]");
  CHECK_EQ(text([](const Tensor& y) { return y.narrow(0, 0, 8).relu(); }), "[addmm] clamp_min");
}

}  // namespace folds_test
