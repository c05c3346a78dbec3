// Backward through the results of a `Graphed`.

#include <torch/torch.h>

#include <functional>
#include <utility>
#include <vector>

#include "support/devices.hpp"
#include "support/gpu.hpp"

#if REPRISE_HAS_CUDA
namespace backward_test {

using at::Tensor;
using reprise::graphed;
using reprise::or_throw;
using test::close;
using test::on_device;
using test::same;
using Block = std::function<Tensor(const Tensor&)>;
using Tensors = std::vector<Tensor>;

Tensor rows(std::int64_t count = 8) { return at::randn({count, 16}, on_device()); }

template <class Net>
auto calling(const Net& net) {
  return [&net](const auto& in) { return or_throw(net(in)); };
}

/// Gives the gradients that `loss` has for `leaves`, from the same seed for each `number`.
Tensors gradients_of(int number, const Tensors& leaves, const std::function<Tensor()>& loss) {
  at::manual_seed(number);
  for (const Tensor& leaf : leaves) leaf.mutable_grad().reset();
  loss().backward();
  Tensors found{at::rand({4}, on_device())};  // Shows where the generator has come to.
  for (const Tensor& leaf : leaves) found.push_back(leaf.grad());
  return found;
}

void check_close(const Tensors& actual, const Tensors& expected, double tolerance = 1e-4) {
  REQUIRE_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    INFO("tensor ", i);
    REQUIRE_EQ(actual[i].defined(), expected[i].defined());
    if (actual[i].defined()) CHECK(close(actual[i], expected[i], tolerance));
  }
}

/// `loss` is given the block in either form.
template <class Net, class Body, class Loss>
void check_steps(const Net& net, const Body& body, const Tensors& leaves, const Loss& loss,
                 int steps = 5, double tolerance = 1e-4) {
  for (int step = 0; step < steps; ++step) {
    INFO("step ", step);
    check_close(gradients_of(step, leaves, [&] { return loss(calling(net)); }),
                gradients_of(step, leaves, [&] { return loss(body); }), tolerance);
  }
}

GPU_TEST("a block in an eager step gives its inputs and weights their gradients") {
  for (const auto& [fallback, recheck] : {std::pair{false, 1U}, {false, 0U}, {true, 0U}}) {
    const test::Mlp model{test::device_type(), /*trainable=*/true};
    const Tensor before = rows(16).requires_grad_();
    model.first.register_hook([](const Tensor& gradient) { return gradient * 2; });
    int runs = 0;
    const auto net = graphed<Tensor>([&](const Tensor& x) { return ++runs, model(x); },
                                     {.fallback = fallback, .recheck = recheck});
    const auto loss = [&](const auto& block) { return block(rows().mm(before)).relu_().sum(); };
    check_steps(net, model, {before, model.first, model.second}, loss);
    CHECK_EQ(net.stats().captures, fallback || recheck == 1 ? 1 : 2);
    CHECK_EQ(net.stats().graphs, 1);
    CHECK(net.report()->verified);
    runs = 0;
    check_steps(net, model, {before, model.first, model.second}, loss);
    CHECK_EQ(runs, 5 * recheck);
  }
}

DEVICE_TEST("a cell is called many times before one backward") {
  using State = std::pair<Tensor, Tensor>;
  torch::nn::LSTMCell cell{16, 16};
  cell->to(test::device_type());
  const auto body = [&](const State& in) -> State {
    auto [h, c] = cell(at::dropout(in.first, 0.2, true), std::tuple{in.first, in.second});
    return {h, c};
  };
  const Tensor start = rows().requires_grad_();
  Tensors leaves = cell->parameters();
  leaves.push_back(start);
  const auto net = graphed<State>(body);
  check_steps(net, body, leaves, [&](const auto& block) {
    State state{start, start};
    for (int i = 0; i < 12; ++i) state = block(state);
    return state.first.square().sum();
  });
  CHECK_LE(net.stats().captures, 3);
  CHECK_GE(net.stats().replays, 56);
}

DEVICE_TEST("results and gradients stay the caller's and backward passes come in any order") {
  const test::Mlp model{test::device_type(), /*trainable=*/true};
  const auto net = graphed<Tensor>(std::cref(model));
  const auto all = [&](const Block& block) {
    at::manual_seed(1);
    Tensors found{block(rows()), block(rows()), block(rows())};
    for (const int i : {1, 0, 1, 2, 0}) {
      const Tensor loss = found[i].square().sum();
      found.push_back(torch::autograd::grad({loss}, {model.first}, {}, /*retain_graph=*/true)[0]);
      found.push_back(block(rows()));
    }
    return found;
  };
  for (int round = 0; round < 3; ++round) check_close(all(calling(net)), all(model));
}

DEVICE_TEST("a second backward and a weight that has changed give errors") {
  const test::Mlp model{test::device_type(), /*trainable=*/true};
  const auto net = graphed<Tensor>(std::cref(model));
  for (int round = 0; round < 2; ++round) {
    const Tensor stale = or_throw(net(rows()));
    model.second.detach().mul_(0.5);
    CHECK_THROWS_WITH(stale.sum().backward(), doctest::Contains("modified"));
    const Tensor result = or_throw(net(rows()));
    result.sum().backward();
    CHECK_THROWS_WITH(result.sum().backward(), doctest::Contains("retain_graph"));
  }
}

DEVICE_TEST("a gradient penalty is right and later calls say why they are eager") {
  for (const int plain_steps : {0, 3}) {
    const test::Mlp model{test::device_type(), /*trainable=*/true};
    std::vector<reprise::Error> reasons;
    const auto net = graphed<Tensor>(
        std::cref(model), {.on_fallback = [&](const auto& error) { reasons.push_back(error); }});
    const Tensors leaves{model.first, model.second};
    const auto twice = [&](const auto& block) {
      const Tensor x = rows().requires_grad_();
      const Tensor y = block(block(x)).sum();
      return torch::autograd::grad({y}, {x}, {}, true, /*create_graph=*/true)[0].square().mean();
    };
    const auto once = [&](const auto& block) { return block(rows().requires_grad_()).sum(); };
    check_steps(net, model, leaves, once, plain_steps);
    check_steps(net, model, leaves, twice, 3);
    REQUIRE_EQ(reasons.size(), 1);
    CHECK_ERROR(reasons[0], invalid_state, "create_graph");
  }
}

GPU_TEST("state and random numbers are those of the eager loop from the first step on") {
  struct Model {
    Tensor operator()(const Tensor& x) {
      direction.copy_(weight.detach().mv(direction).tanh() + 0.1);
      return at::dropout(norm(x.mm(weight) * direction.clone()), 0.3, true);
    }
    torch::nn::BatchNorm1d norm{16};
    Tensor weight = rows(16).requires_grad_();
    Tensor direction = at::ones({16}, on_device());
  };
  const auto train = [](bool enabled) {
    at::manual_seed(5);
    Model model;
    model.norm->to(test::device_type());
    const auto net = graphed<Tensor>(std::ref(model), {.enabled = enabled, .recheck = 5});
    Tensors found;
    for (int step = 0; step < 8; ++step) {
      const Tensors more = gradients_of(step, {model.weight, model.norm->weight}, [&] {
        const Tensor first = or_throw(net(rows()));
        return (first * or_throw(net(rows())).sin()).sum();
      });
      found.insert(found.end(), more.begin(), more.end());
    }
    CHECK_EQ(net.stats().rechecks, enabled ? 2 : 0);
    CHECK_EQ(net.stats().captures, enabled ? 2 : 0);
    found.insert(found.end(), {model.direction, model.norm->running_var});
    return found;
  };
  check_close(train(true), train(false), 1e-3);
}

ISOLATED_GPU_TEST("a recurrent network with dropout has both passes from its first call") {
  torch::nn::LSTM lstm{torch::nn::LSTMOptions{16, 16}.num_layers(2).dropout(0.5)};
  lstm->to(test::device_type());
  const Block body = [&](const Tensor& x) {
    return std::get<0>(lstm(x.view({4, 2, 16}))).view_as(x);
  };
  const auto loss = [](const auto& block) {
    return block(block(rows().requires_grad_())).square().sum();
  };
  check_steps(graphed<Tensor>(body), body, lstm->parameters(), loss);
  const auto net = graphed<Tensor>(body, test::snapshot());
  check_steps(net, body, lstm->parameters(), loss);
  CHECK_EQ(net.stats().captures, 1);
}

DEVICE_TEST("a result without a gradient gives its weights none and brings in no NaN") {
  const test::Mlp model{test::device_type(), /*trainable=*/true};
  const auto body = [&](const Tensor& x) {
    return Tensors{x.mm(model.first), x.mm(model.second), (x.mm(model.first) * 0).log(), x.argmax(),
                   x};
  };
  const Tensor x = rows().requires_grad_();
  const auto net = graphed<Tensor>(body);
  for (const int used : {0, 1, 0, 4}) {
    check_steps(
        net, body, {x, model.first, model.second},
        [&](const auto& block) { return block(x * 2)[used].square().sum(); }, 3);
  }
  CHECK_FALSE(or_throw(net(x))[3].requires_grad());
}

GPU_TEST("padding is cut from gradients and is refused if it reaches them") {
  const test::Mlp model{test::device_type(), /*trainable=*/true};
  const reprise::Buckets buckets{.dim = 0, .sizes = {8, 16}};
  const auto net = graphed<Tensor>(std::cref(model), {.buckets = buckets, .recheck = 4});
  for (const std::int64_t count : {5, 7, 8, 3, 11}) {
    const Tensor x = rows(count).requires_grad_();
    check_steps(
        net, model, {x, model.first, model.second},
        [&](const auto& block) { return block(x).square().sum(); }, 2);
  }
  CHECK_EQ(net.stats().captures, 3);
  CHECK_EQ(net.stats().eager_calls, 0);

  const auto lengths = graphed<Tensor>(
      [&](const Tensor& x) { return model(x).square().sum(1).sqrt(); }, {.buckets = buckets});
  or_throw(lengths(rows(5))).sum().backward();
  CHECK(model.first.grad().isfinite().all().item<bool>());
  CHECK_ERROR(lengths(rows(5)), replay_mismatch, "the gradient");
}

GPU_TEST("a block with guards and tensors on the CPU runs backward") {
  const test::Mlp model{test::device_type(), /*trainable=*/true};
  const Tensors leaves{model.first, model.second};
  const Block branches = [&](const Tensor& x) {
    return (x.sum() > 0).item<bool>() ? model(x) : x.mm(model.first).sin();
  };
  const auto sum = [](const auto& block) { return (block(rows()) * block(rows())).sum(); };
  check_steps(graphed<Tensor>(branches), branches, leaves, sum, 12);
  const Block masks = [&](const Tensor& x) { return model(x.index({x.select(1, 0) > 0})).sum(0); };
  check_steps(graphed<Tensor>(masks), masks, leaves, sum, 12);

  const Block travels = [&](const Tensor& x) { return model(x.cuda()).cpu(); };
  const auto net = graphed<Tensor>(travels);
  const Tensor x = rows().cpu().requires_grad_();
  check_steps(
      net, travels, {x, model.first, model.second},
      [&](const auto& block) { return (block(x) * block(x * 2)).sum(); }, 6);
  CHECK_GE(net.stats().replays, 6);
}

GPU_TEST("autocast and fast numerics and another stream serve a block") {
  const test::Mlp model{test::device_type(), /*trainable=*/true};
  const Tensors leaves{model.first, model.second};
  const c10::cuda::CUDAStreamGuard on_side{
      (at::cuda::device_synchronize(), c10::cuda::getStreamFromPool())};
  const auto reduced = [](const auto& block) {
    const test::Autocast autocast;
    return block(rows()).to(at::kFloat).square().mean();
  };
  check_steps(graphed<Tensor>(std::cref(model)), model, leaves, reduced, 3, 1e-2);
  const reprise::CaptureOptions fast{.numerics = reprise::Numerics::fast, .freeze = true};
  check_steps(graphed<Tensor>(std::cref(model), {.capture = fast}), model, leaves,
              [](const auto& block) { return block(block(rows())).square().mean(); });
}

DEVICE_TEST("weights that are frozen and unfrozen select the graph") {
  const test::Mlp model{test::device_type()};
  const Tensor x = rows().requires_grad_();
  const auto net = graphed<Tensor>(std::cref(model));
  for (int round = 0; round < 6; ++round) {
    model.first.requires_grad_(round % 2 == 1);
    check_steps(net, model, {x, model.first}, [&](const auto& block) { return block(x).sum(); }, 2);
  }
  CHECK_LE(net.stats().captures, 3);
  CHECK_GE(net.stats().replays, 10);
}

DEVICE_TEST("a first backward that cannot repeat the call of a snapshot says why") {
  const test::Mlp model{test::device_type(), /*trainable=*/true};
  double scale = 1;
  const Block body = [&](const Tensor& x) { return model(x) * scale; };
  const Tensor orphan = or_throw(graphed<Tensor>(body, test::snapshot())(rows()));
  CHECK_THROWS_WITH(orphan.sum().backward(), doctest::Contains("Graphed is gone"));

  const auto net = graphed<Tensor>(body, {.key = [&] { return scale; }, .recheck = 0});
  const Tensor result = or_throw(net(rows()));
  scale = 2;
  CHECK_THROWS_WITH(result.sum().backward(), doctest::Contains("other results"));
}

DEVICE_TEST("backward through a snapshot that gives state a history throws whatever it asks for") {
  const test::Mlp model{test::device_type(), /*trainable=*/true};
  const Tensor state = rows();
  const auto carries =
      graphed<Tensor>([&](const Tensor& x) { return state.copy_(model(x)) * 2; }, test::snapshot());
  const Tensor x = rows().requires_grad_();
  CHECK_THROWS_WITH(or_throw(carries(x)).sum().backward(), doctest::Contains("detach"));
  for (const Tensor& wanted : {x, model.first}) {
    CHECK_THROWS_WITH(
        torch::autograd::grad({or_throw(carries(x)).sum()}, {wanted}, {}, false, false,
                              /*allow_unused=*/true),
        doctest::Contains("detach"));
  }
}

DEVICE_TEST("running statistics that a replay updates do not stop the backward of an eager call") {
  torch::nn::BatchNorm1d norm{16};
  norm->to(test::device_type());
  const Block body = [&](const Tensor& x) { return norm(x); };
  check_steps(graphed<Tensor>(body), body, norm->parameters(), [&](const auto& block) {
    const Tensor eager = body(rows());
    return (eager * block(rows()).sin()).sum();
  });
}

DEVICE_TEST("the first run of a body that makes state has a history too") {
  const test::Mlp model{test::device_type(), /*trainable=*/true};
  Tensor calls;
  const auto net = graphed<Tensor>([&](const Tensor& x) {
    if (!calls.defined()) calls = at::zeros({}, on_device());
    calls.add_(1);
    return model(x);
  });
  check_steps(net, model, {model.first}, [](const auto& block) { return block(rows()).sum(); }, 3);
  CHECK_EQ(calls.item<float>(), 3);
}

ISOLATED_GPU_TEST("inference without a NoGradGuard has the same graph and keeps nothing") {
  test::Mlp model{test::device_type(), /*trainable=*/true};
  const auto guarded = graphed<Tensor>(std::cref(model));
  const auto net = graphed<Tensor>(std::cref(model));
  {
    const at::NoGradGuard no_grad;
    or_throw(guarded.prepare({rows()}));
  }
  or_throw(net.prepare({rows()}));
  Tensor state = or_throw(net(rows()));
  CHECK_EQ(net.report()->nodes, guarded.report()->nodes);
  CHECK(net.report()->breaks.empty());
  for (int i = 0; i < 5000; ++i) state = or_throw(net(state));
  const test::Memory before = test::Memory::now();
  for (int i = 0; i < 20100; ++i) state = or_throw(net(state));
  test::check_flat_since(before);

  // The result's history holds the old weight.
  model.first = rows(16).requires_grad_();
  const Tensor x = rows();
  CHECK(same(or_throw(net(x)), model(x)));
}

}  // namespace backward_test
#endif
