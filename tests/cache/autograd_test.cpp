// What a `Graphed` learns and repeats of autograd, on bodies that stay on the CPU.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "reprise/autograd/tape.hpp"
#include "reprise/autograd/weights.hpp"
#include "support/checkpoint.hpp"
#include "support/test.hpp"

namespace autograd_test {

using namespace reprise::detail;
using at::Tensor;
using test::same;

Tensor leaf(double value) { return at::full({2}, value).requires_grad_(); }

/// A body that has been warmed up on `example`.
struct Traced {
  template <class F>
  Traced(F function, Tensor input, ResultSet seeded = 0)
      : example(std::move(input)), body(make_body<Tensor>(std::move(function))) {
    TracedBody traced{*body, seeded, reprise::detail::SeedLayouts{}};
    const Flat in = flat_of(example);
    const Signature signature = signature_of("input", in, body->input_paths, at::kCPU);
    const reprise::CaptureOptions options;
    WarmUp warm_up{open_context(at::kCPU), traced, options};
    warm_up.state().gradients.emplace(std::vector<WeakTensor>{});
    warm_up.require_settled({signature, in});
    lineage = traced.lineage(warm_up.last(), at::kCPU);
    uses = warm_up.state().gradients->uses();
    outputs = warm_up.last().outputs.tensors;
    shared->body = body;
  }

  /// The body without grad mode does what a graph of inference would.
  Tensors results(const Tensor& x) const {
    const Taping taping{shared, lineage, flat_of(x), nullptr, nullptr};
    Bundled out = [&] {
      const at::NoGradGuard no_grad;
      return body->run({x}, {});
    }();
    taping.attach(flat_of(x), out);
    return out.tensors;
  }

  Tensor call(const Tensor& x) const { return results(x)[0]; }

  Tensor example;
  std::shared_ptr<Body> body;
  std::shared_ptr<Differentiation> shared = std::make_shared<Differentiation>();
  std::shared_ptr<Lineage> lineage;
  std::vector<GradientUse> uses;
  Tensors outputs;
};

TEST_CASE("the backward pass of seeded results is appended and leaves grad alone") {
  const Tensor first = leaf(2);
  const Tensor second = leaf(3);
  const Traced traced{
      [&](const Tensor& x) { return std::vector{x * first, x * second, x.detach()}; }, leaf(5),
      0b001};
  CHECK(std::ranges::equal(traced.lineage->results, std::vector{true, true, false}, {},
                           &Lineage::Result::tracked));
  REQUIRE_EQ(traced.lineage->sources.size(), 3);
  REQUIRE_EQ(traced.outputs.size(), 5);
  CHECK(test::close(traced.outputs[3] / 2, traced.outputs[4] / 5));
  CHECK_FALSE(traced.lineage->sources[2].gradient);
  CHECK_FALSE(first.grad().defined());
}

TEST_CASE("a saved call is repeated with its own state and has no second effect") {
  const auto train = [](bool taped) {
    const Tensor weight = leaf(0.5);
    const Tensor state = at::ones({2});
    const auto body = [&](const Tensor& x) { return (x * weight * state.add_(1).clone()).sin(); };
    const Tensor x = leaf(0.25);
    const Traced traced{body, x};
    const auto block = [&](const Tensor& in) { return taped ? traced.call(in) : body(in); };
    const Tensor slope = torch::autograd::grad({block(block(x)).sum()}, {x}, {}, true, true)[0];
    slope.square().sum().backward();
    CHECK_EQ(traced.shared->twice, taped);
    return at::cat({slope.detach(), x.grad(), weight.grad(), state});
  };
  CHECK(test::close(train(true), train(false)));
}

TEST_CASE("a result from which another is computed gets that one's gradient too") {
  const auto body = [](const Tensor& x) {
    const Tensor h = x * 2;
    const Tensor g = h.square();
    return std::vector{(g * 3) + h, g, h, h};
  };
  const Traced traced{body, leaf(1)};
  const auto observe = [](const auto& block, bool looks) {
    const Tensor x = leaf(1.5);
    const auto y = block(x);
    const Tensor loss = (y[0] + y[1] + y[3]).sum();
    if (!looks) return torch::autograd::grad({loss}, {x})[0];
    const Tensor asked = torch::autograd::grad({loss}, {y[2]}, {}, true)[0];
    y[2].retain_grad();
    y[1].register_hook([](const Tensor& gradient) { return gradient * 10; });
    loss.backward();
    return at::cat({asked, y[2].grad(), x.grad()});
  };
  for (const bool looks : {false, true}) {
    CHECK(same(observe([&](const Tensor& x) { return traced.results(x); }, looks),
               observe(body, looks)));
    CHECK_EQ(traced.shared->observed, looks);
  }
}

TEST_CASE("an input that the body writes gets the history of that write") {
  const Tensor weight = leaf(3);
  const auto body = [&](const Tensor& x) { return x.mul_(weight).relu_() * 3; };
  const Traced traced{body, leaf(1) * 1};
  const auto gradients = [&](const auto& block) {
    const Tensor x = at::tensor({1.0F, -2.0F, 3.0F, 4.0F}).requires_grad_();
    const Tensor whole = x * 2;
    const Tensor loss = block(whole.slice(0, 0, 2)).sum();
    return at::cat(torch::autograd::grad({loss + whole.square().sum()}, {x, weight}));
  };
  CHECK(same(gradients([&](const Tensor& x) { return traced.call(x); }), gradients(body)));
}

TEST_CASE("the made-up gradients of a re-entrant backward pass reach no weight") {
  const Tensor weight = leaf(2);
  const Traced traced{[&](const Tensor& x) { return test::checkpointed(x, weight); }, leaf(5), 0b1};
  CHECK_FALSE(weight.grad().defined());
  REQUIRE_EQ(traced.lineage->accumulations.size(), 1);
  REQUIRE_EQ(traced.outputs.size(), 3);
  CHECK(test::close(traced.outputs[1] / 2, traced.outputs[2] / 5));
}

TEST_CASE("a call that cannot be repeated throws in backward") {
  const Tensor weight = leaf(2);
  double scale = 1;
  const Traced traced{[&](const Tensor& x) { return x * weight * scale; }, at::ones({2})};
  const Tensor x = at::ones({2});
  const Tensor early = traced.call(x);
  x.add_(1);
  early.sum().backward();
  CHECK(same(weight.grad(), at::ones({2})));
  CHECK_THROWS_WITH(early.sum().backward(), doctest::Contains("retain_graph"));

  // Once backward has run, each call keeps a copy of its inputs, but none of its weights.
  const Tensor copied = traced.call(x);
  x.add_(1);
  copied.sum().backward();
  CHECK(same(weight.grad(), at::full({2}, 3.0)));
  const Tensor late = traced.call(x);
  weight.detach().add_(1);
  CHECK_THROWS_WITH(late.sum().backward(), doctest::Contains("modified"));
  const Tensor rescaled = traced.call(x);
  scale = 2;
  CHECK_THROWS_WITH(rescaled.sum().backward(), doctest::Contains("other results"));
}

TEST_CASE("results that feed the next call do not pile up") {
  const Tensor weight = leaf(1);
  const Traced traced{[&](const Tensor& x) { return x * weight; }, leaf(1)};
  Tensor state = leaf(1);
  for (int i = 0; i < 4000; ++i) state = traced.call(state);
  CHECK_EQ(traced.shared->calls, 4000);
  for (int i = 0; i < 200; ++i) state = traced.call(state);
  CHECK_LE(traced.shared->calls, few_calls);
  CHECK_THROWS_WITH(state.sum().backward(), doctest::Contains("too many calls"));
  state.reset();
  CHECK_EQ(traced.shared->bytes, 0);
}

TEST_CASE("warming up finds what a body does with a gradient and leaves that as it was") {
  struct Case {
    std::string script;
    bool given, depends, replaces, leaves_one;
  };
  for (const Case& each :
       {Case{"zfb", false, false, true, true}, Case{"fzb", true, false, true, true},
        Case{"fb", false, true, true, true}, Case{"fb", true, true, false, true},
        Case{"fbz", false, true, true, false}, Case{"fbz", true, true, true, false},
        Case{"zfbz", false, false, true, false}}) {
    INFO(each.script, ", given ", each.given);
    const Tensor weight = leaf(2);
    const Tensor before = each.given ? at::ones({2}) : Tensor{};
    weight.mutable_grad() = before;
    const auto body = [&](const Tensor& x) {
      Tensor loss;
      for (const char letter : each.script) {
        if (letter == 'z') weight.mutable_grad().reset();
        if (letter == 'f') loss = (x * weight).sum();
        if (letter == 'b') loss.backward();
      }
    };
    const Traced traced{body, at::ones({2})};
    REQUIRE_EQ(traced.uses.size(), 1);
    CHECK_EQ(traced.uses[0].depends, each.depends);
    CHECK_EQ(traced.uses[0].replaces, each.replaces);
    CHECK_EQ(traced.uses[0].end.defined(), each.leaves_one);
    CHECK(weight.grad().is_same(before));
    if (each.given) CHECK(same(before, at::ones({2})));
  }
}

TEST_CASE("calls are saved up to a limit and after that only a few") {
  CHECK(may_save_call(1000, 1000, false));
  CHECK(may_save_call(1, std::size_t{8} << 30U, true));
  CHECK_FALSE(may_save_call(100, std::size_t{2} << 30U, false));
  CHECK_FALSE(may_save_call(5000, 1000, false));
  CHECK_FALSE(may_save_call(100, 1000, true));
}

TEST_CASE("the variant of weights follows their flags and the gradients that matter") {
  const Tensor first = leaf(1);
  Tensor second = leaf(2);
  Weights weights;
  weights.add({WeakTensor{first.getIntrusivePtr()}},
              {{.leaf = WeakTensor{second.getIntrusivePtr()}, .depends = true}});
  first.mutable_grad() = at::ones({2});
  CHECK_EQ(weights.variant(), 0);
  first.requires_grad_(false);
  const std::uint64_t frozen = weights.variant();
  CHECK_NE(frozen, 0);
  second.mutable_grad() = at::ones({2});
  CHECK_NE(weights.variant(), frozen);
  second.reset();
  CHECK_EQ(weights.variant(), frozen);
}

}  // namespace autograd_test
