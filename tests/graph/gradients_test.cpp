// The gradients that a call gives to its results and inputs, and those of other threads.

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <atomic>
#include <utility>
#include <vector>

#include "support/checkpoint.hpp"
#include "support/devices.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
namespace gradients_test {

using at::Tensor;
using reprise::graphed;
using reprise::or_throw;
using test::on_device;
using test::same;
using Tensors = std::vector<Tensor>;

Tensor leaf(double value) { return at::full({4}, value, on_device()).requires_grad_(); }
Tensor gradient(const Tensor& y, const Tensor& x) {
  return torch::autograd::grad({y.sum()}, {x})[0];
}

/// `step` gets a block and the number of the step, and gives a tensor that has to equal eager's.
/// Returns the counts of the graphed block.
template <class Body, class Step>
reprise::GraphedStats check_steps(const Body& body, const Step& step,
                                  reprise::GraphedOptions options = {}) {
  options.on_fallback = [](const reprise::Error&) {};
  const auto net = graphed<Tensor>(body, options);
  for (int number = 0; number < 8; ++number) {
    const Tensor actual = step([&](const Tensor& x) { return or_throw(net(x)); }, number);
    const Tensor expected = step(body, number);
    CHECK_MESSAGE(same(actual, expected), c10::str("step ", number, ": ", actual, expected));
  }
  return net.stats();
}

GPU_TEST("a capture leaves the gradients of another thread alone") {
  for (const int kind : {0, 1, 2}) {
    INFO("kind ", kind);
    const Tensor weight = leaf(1);
    const Tensor before = weight * 2;
    Tensor during;
    const auto net = graphed<Tensor>(
        [&](const Tensor& x) {
          const at::AutoGradMode mode{kind > 0};
          const Tensor y = x * weight;
          if (test::capturing()) during = test::on_another_thread([&] { return weight * 3; });
          return kind == 2 ? gradient(y, weight) : y;
        },
        test::snapshot());
    const Tensor x = at::full({4}, 7, on_device());
    CHECK(same(or_throw(net(x)), x));
    CHECK(same(gradient(before + during, weight), at::full({4}, 5, on_device())));
  }
}

GPU_TEST("threads that train with shared weights are right while one of them captures") {
  const test::Mlp model{test::device_type(), /*trainable=*/true};
  const auto block = graphed<Tensor>(std::cref(model));
  const auto whole =
      graphed<Tensor>([&](const Tensor& x) { return gradient(model(x), model.first); });
  std::atomic<int> wrong = 0;
  test::on_threads(4, [&](int thread) {
    for (int step = 0; step < 60; ++step) {
      const Tensor x = at::full({1 + (step / 12), 16}, (0.01 * step) + thread, on_device());
      const Tensor expected = gradient(model(x), model.first);
      wrong += test::close(gradient(or_throw(block(x)), model.first), expected) ? 0 : 1;
      wrong += test::close(or_throw(whole(x)), expected) ? 0 : 1;
    }
  });
  CHECK_EQ(wrong.load(), 0);
  CHECK_GT(block.stats().replays + whole.stats().replays, 0);
}

const auto chain = [](const Tensor& x) {
  const Tensor h = x * 2;
  return Tensors{h * 3, h};
};

DEVICE_TEST("results that depend on each other replay as long as nobody looks between them") {
  const auto stats = check_steps(chain, [](const auto& block, int number) {
    const Tensor x = leaf(number);
    const Tensors y = block(x);
    return gradient(y[0] + y[1].square(), x);
  });
  CHECK_GE(stats.replays, 6);
}

DEVICE_TEST("a result from which another is computed shows eager's gradient, however it is asked") {
  for (const int first_look : {0, 3}) {
    for (const int way : {0, 1, 2}) {
      check_steps(chain, [&](const auto& block, int number) {
        const Tensor x = leaf(number);
        const Tensors y = block(x);
        const Tensor loss = (y[0] + y[1]).sum();
        if (number < first_look) return gradient(loss, x);
        if (way == 0) return gradient(loss, y[1]);
        if (way == 1) y[1].retain_grad();
        if (way == 2) y[1].register_hook([](const Tensor& g) { return g.square(); });
        loss.backward();
        return way == 1 ? at::cat({x.grad(), y[1].grad()}) : x.grad();
      });
    }
  }
}

DEVICE_TEST("a result that the loss leaves out takes no part in backward") {
  int runs = 0;
  const auto body = [&](const Tensor& x) {
    ++runs;
    const Tensor h = x * 1;
    return Tensors{h * 2, h.sqrt(), x.log()};
  };
  const auto net = graphed<Tensor>(body);
  const auto step = [&](const auto& block, double value, std::size_t used) {
    const Tensor x = leaf(value);
    const Tensors y = block(x);
    return gradient(at::stack(c10::ArrayRef<Tensor>{y}.slice(0, used)), x);
  };
  const auto replayed = [&](const Tensor& x) { return or_throw(net(x)); };
  for (int i = 0; i < 2; ++i) CHECK(same(step(replayed, 1, 3), step(body, 1, 3)));
  const Tensors expected{step(body, 0, 1), step(body, 4, 2)};
  runs = 0;
  CHECK(same(step(replayed, 0, 1), expected[0]));
  CHECK(same(step(replayed, 4, 2), expected[1]));
  CHECK_EQ(runs, 2);

  const auto spectrum = [](const Tensor& x) {
    const auto [values, vectors] = at::linalg_eigh(x.diag());
    return Tensors{values, vectors};
  };
  check_steps(spectrum, [](const auto& block, int number) {
    const Tensor x = (at::arange(4, on_device()) * (number < 4 ? 1 : 0)).requires_grad_();
    const Tensors y = block(x);
    return gradient(number < 4 ? y[0] + y[1] : y[0], x);
  });
}

GPU_TEST("a block gives eager's bits whatever layout the gradient of its result has") {
  const Tensor weight = at::randn({96, 96}, on_device()).requires_grad_();
  const Tensor bias = at::randn({96}, on_device()).requires_grad_();
  const auto body = [&](const Tensor& x) { return at::addmm(bias, x, weight); };
  const Tensor values = at::randn({600, 600}, on_device());
  const Tensor x = at::randn({300, 96}, on_device());
  const Tensor dense = values.narrow(0, 0, 300).narrow(1, 0, 96).contiguous();
  const Tensors seeds{dense, dense.t().contiguous().t(), values.narrow(0, 0, 300).narrow(1, 1, 96),
                      dense[0].expand({300, 96}), dense[0][0].expand({300, 96})};
  for (const Tensor& first : seeds) {
    for (const Tensor& later : {seeds[0], seeds[2]}) {
      const auto stats = check_steps(body, [&](const auto& block, int number) {
        const Tensor input = x.clone().requires_grad_();
        const Tensors found = torch::autograd::grad({block(input)}, {input, weight, bias},
                                                    {number < 4 ? first : later});
        return at::cat({found[0], found[1], found[2].unsqueeze(0)});
      });
      CHECK_GE(stats.replays, 6);
      CHECK_EQ(stats.captures, first.is_same(later) ? 1 : 2);
    }
  }
}

DEVICE_TEST("the hooks of a weight's accumulator run in a captured backward pass") {
  const Tensor weight = leaf(1);
  const Tensor calls = at::zeros({}, on_device());
  const auto node = torch::autograd::impl::grad_accumulator(weight);
  node->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [&](const Tensors& outputs, const Tensors& /*inputs*/) { return calls.add_(1), outputs; }));
  const auto net = graphed<Tensor>([&](const Tensor& x) {
    (x * weight).sum().backward();
    return x + 1;
  });
  for (int call = 0; call < 8; ++call) or_throw(net(at::ones({4}, on_device())));
  CHECK_GE(net.stats().replays, 3);
  CHECK_EQ(calls.item<float>(), 8);
}

DEVICE_TEST("a re-entrant checkpoint in a block gives its weight eager's gradient") {
  const Tensor weight = leaf(2);
  for (const bool drops : {true, false}) {
    const auto body = [&](const Tensor& x) { return test::checkpointed(x, weight) + 1; };
    const auto stats = check_steps(body, [&](const auto& block, int number) {
      weight.mutable_grad() = drops ? Tensor{} : at::ones({4}, on_device());
      const Tensor x = leaf(number);
      block(x).sum().backward();
      return at::cat({x.grad(), weight.grad()});
    });
    CHECK_GE(stats.replays, 6);
  }
}

GPU_TEST("a body that runs backward into an input gives the caller's tensor its gradient") {
  const auto attack = [](const Tensor& x) {
    x.requires_grad_();
    x.square().sum().backward();
    return x.detach() + x.grad();
  };
  const auto twice = [](const auto& block, int number) {
    const Tensor x = at::full({4}, number, on_device());
    const Tensor first = block(x);
    CHECK(x.requires_grad());
    const Tensor once = x.grad().clone();
    const Tensor second = block(x);
    return at::cat({first, once, second, x.grad()});
  };
  CHECK_GE(check_steps(attack, twice).replays, 8);
  check_steps(attack, twice, {.recheck = 2});
  auto exec = test::captured(attack, at::ones({4}, on_device()));
  CHECK(same(twice([&](const Tensor& x) { return or_throw(exec(x)); }, 3), twice(attack, 3)));

  const auto head = [](const Tensor& features) {
    const Tensor loss = features.square().sum();
    loss.backward();
    return loss.detach();
  };
  const auto stats = check_steps(head, [](const auto& block, int number) {
    const Tensor x = leaf(number);
    block(x * 3);
    return x.grad();
  });
  CHECK_GE(stats.replays, 5);
}

DEVICE_TEST("a body that sets requires_grad on an input has a gradient for it") {
  check_steps([](const Tensor& x) { return x.requires_grad_().square(); },
              [](const auto& block, int number) {
                const Tensor x = at::full({4}, number, on_device());
                block(x).sum().backward();
                return x.grad();
              });
}

GPU_TEST("an input that the body writes in grad mode gets eager's history") {
  const Tensor weight = leaf(3);
  const auto body = [&](const Tensor& x) { return x.sub_(weight).relu_() * 3; };
  for (const std::size_t recheck : {0, 3}) {
    for (const int kind : {0, 1, 2}) {
      INFO("kind ", kind, ", recheck ", recheck);
      const auto step = [&](const auto& block, int number) {
        const Tensor x = (at::arange(8, on_device()) + number).requires_grad_();
        const Tensor whole = kind == 2 ? x.detach().clone() : x * 1;
        const Tensor part = kind == 1 ? whole.slice(0, 0, 4) : whole.slice(0, 0, 4).clone();
        const Tensor y = block(part);
        const Tensor loss = y.sum() + part.square().sum() + whole.sum() + x.sum();
        return at::cat(torch::autograd::grad({loss}, {x, weight}));
      };
      CHECK_GE(check_steps(body, step, {.recheck = recheck}).replays, 5);
    }
  }
  CHECK_ERROR(graphed<Tensor>(body)(leaf(1)), body_threw, "leaf");

  const Tensor written = leaf(1) * 1;
  or_throw(test::captured(body, written)(written));
  CHECK_THROWS_WITH(written.sum().backward(), doctest::Contains("cannot run backward"));
}

}  // namespace gradients_test
#endif
