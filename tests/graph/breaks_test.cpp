// Operators that make the host wait, and what a call does when they give something new.

#include "support/breaks.hpp"

#include <torch/library.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/sgd.h>

#include <atomic>

#include "reprise/train.hpp"
#include "support/devices.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
namespace breaks_test {

using at::Tensor;
using reprise::graphed;
using reprise::or_throw;
using test::captured;
using test::check_like_twin;
using test::on_device;
using test::positives;
using test::same;
using test::signs;
using test::TensorBody;
using test::with_breaks;

Tensor branch(const Tensor& x) {
  return (x.sum() > 0).item<bool>() ? x.sin() : x.cos().repeat({2});
}

GPU_TEST(
    "capture refuses a wait unless it is allowed, and graphed allows it unless it is refused") {
  const auto body = [](const Tensor& x) { return x.nonzero() * 2; };
  CHECK_ERROR(reprise::capture(body, signs(3)), host_sync, "nonzero_static", "Breaks::allow");
  CHECK_ERROR(graphed<Tensor>(body, {.capture = {.breaks = reprise::Breaks::refuse}})(signs(3)),
              host_sync, "nonzero_static");
  const auto net = graphed<Tensor>(body);
  check_like_twin(net, body, {signs(3), signs(4), signs(4), signs(4), signs(4)});
  CHECK_GE(net.stats().replays, 2);

  const auto exec = captured(body, signs(3), with_breaks);
  CHECK(exec.report().verified);
  REQUIRE_EQ(exec.report().breaks.size(), 1);
  CHECK_EQ(exec.report().breaks[0].name, "aten::nonzero");
  CHECK(exec.report().breaks[0].guarded);
  CHECK(c10::str(exec.report()).find("break:    aten::nonzero makes the host wait") !=
        std::string::npos);
  CHECK(captured(test::affine, signs(3), with_breaks).report().breaks.empty());
}

GPU_TEST("a body with a break is followed whatever `recheck` says") {
  int runs = 0;
  float logged = 0;
  const TensorBody body = [&](const Tensor& x) {
    ++runs;
    logged = x.sum().item<float>();
    return x * logged;
  };
  const auto check_followed = [&](const auto& graph) {
    or_throw(graph(signs(3)));
    runs = 0;
    for (std::int64_t count = 0; count < 8; ++count) {
      CHECK(same(or_throw(graph(signs(count))), signs(count) * signs(count).sum()));
      CHECK_EQ(logged, signs(count).sum().item<float>());
    }
    CHECK_EQ(runs, 8);
  };
  check_followed(captured(body, signs(3), with_breaks));
  const auto net = graphed<Tensor>(body, test::snapshot());
  check_followed(net);
  CHECK_GE(net.stats().replays, 6);
  CHECK_EQ(net.stats().rechecks, 0);
}

GPU_TEST("the operators on both sides of a break are fused") {
  const auto body = [](const Tensor& x) {
    const Tensor y = (x.sin() * 2).tanh();
    return y.isfinite().all().item<bool>() ? (y.cos() + x).exp() : x;
  };
  const auto exec = captured(body, signs(3), with_breaks);
  CHECK_GE(exec.report().fusions.size(), 2);
  check_like_twin(exec, body, {signs(1), signs(5)});
}

GPU_TEST("a GraphExec with a break gives the eager result in each of its three ways") {
  const auto exec = captured(positives, signs(3), with_breaks);
  check_like_twin(exec, positives, {signs(3), signs(5), signs(0), signs(3), signs(8)});

  const auto choose = [](const Tensor& x) {
    x.mul_(2);
    return (x.sum() > 0).item<bool>() ? x.sin() : x.cos();
  };
  const auto fixed = captured(choose, signs(7), with_breaks);
  for (const std::int64_t count : {1, 7}) {
    const Tensor into = at::empty({8}, on_device());
    or_throw(fixed.into(signs(count), into));
    CHECK(same(into, choose(signs(count))));
    fixed.inputs().copy_(signs(count));
    or_throw(fixed.replay());
    CHECK(same(fixed.outputs(), into));
    CHECK(same(fixed.inputs(), signs(count) * 2));
  }
  CHECK_ERROR(exec.into(signs(5), at::empty({3}, on_device(at::kDouble))), input_mismatch,
              "other shapes");
}

DEVICE_TEST("a path that comes again gets a graph of its own") {
  const auto net = graphed<Tensor>(branch, test::snapshot());
  check_like_twin(net, branch, {signs(7), signs(1), signs(6), signs(2), signs(7), signs(1)});
  CHECK_EQ(net.stats().captures, 3);
  const reprise::GraphedStats before = net.stats();
  check_like_twin(net, branch, {signs(2), signs(7), signs(1)});
  CHECK_EQ(net.stats().replays, before.replays + 3);
  CHECK_EQ(net.stats().failed_guards, before.failed_guards);
  CHECK_EQ(net.stats().resumed, before.resumed);
}

/// Writes state, an input and random numbers on both sides of a break.
TensorBody effects_on(const Tensor& state, bool backward) {
  const Tensor weight = at::ones({8}, on_device()).requires_grad_();
  return [=](const Tensor& x) {
    state.add_(at::rand_like(x) + x);
    x.mul_(2);
    Tensor y = at::normal(state, x.abs());
    if (backward) y = torch::autograd::grad({(y * weight).sum()}, {weight})[0];
    y = y.index({x > 0});
    state.mul_(0.5);
    return y + at::rand_like(y);
  };
}

GPU_TEST("a new shape after writes and draws leaves the effect of exactly one call") {
  for (const bool backward : {false, true}) {
    INFO("backward: ", backward);
    const Tensor state = at::zeros({8}, on_device());
    const Tensor twin = state.clone();
    std::vector<Tensor> inputs;
    for (const std::int64_t count : {3, 3, 5, 3, 5, 5, 3, 1, 2, 4, 6, 7, 8, 0, 3, 5})
      inputs.push_back(signs(count));
    check_like_twin(graphed<Tensor>(effects_on(state, backward)), effects_on(twin, backward),
                    inputs);
    const auto net = graphed<Tensor>(effects_on(state, backward), test::snapshot());
    check_like_twin(net, effects_on(twin, backward), inputs);
    CHECK(same(state, twin));
    CHECK_GE(net.stats().replays, 4);
    CHECK_EQ(net.stats().replays + net.stats().eager_calls, inputs.size());

    const auto exec = captured(effects_on(state, backward), signs(3), with_breaks);
    check_like_twin(exec, effects_on(twin, backward), inputs);
    CHECK(same(state, twin));
  }
}

DEVICE_TEST("an operator's own error comes as in eager mode, and the body may catch it") {
  const Tensor calls = at::zeros({}, on_device());
  const auto invert = [&](const Tensor& x) { return calls.add_(1), at::linalg_inv(x.diag()); };
  const auto net = graphed<Tensor>(invert);
  or_throw(net.prepare({signs(3)}));
  CHECK(same(or_throw(net(signs(3))), at::linalg_inv(signs(3).diag())));
  CHECK_EQ(net.report().value_or(reprise::Report{}).breaks.size(), 1);
  CHECK_ERROR(net(signs(3) * 0), body_threw, "singular");
  CHECK(same(or_throw(net(signs(4))), at::linalg_inv(signs(4).diag())));
  CHECK_EQ(calls.item<int>(), 3);

  const auto with_jitter = [](const Tensor& x) {
    try {
      return at::linalg_cholesky(x.diag());
    } catch (const c10::Error&) {
      return at::linalg_cholesky((x.abs() + 1).diag());
    }
  };
  check_like_twin(graphed<Tensor>(with_jitter), with_jitter,
                  {signs(8), signs(2), signs(3), signs(9), signs(2)});
  check_like_twin(graphed<Tensor>(with_jitter), with_jitter, {signs(2), signs(8), signs(3)});
}

/// Waits in a way that the recorder cannot see, as an extension's NMS does.
Tensor leading_positives(const Tensor& x) {
  const Tensor count = (x > 0).sum();
  std::int64_t size = 0;
  c10::cuda::memcpy_and_sync(&size, count.data_ptr(), sizeof size, cudaMemcpyDeviceToHost,
                             c10::cuda::getCurrentCUDAStream());
  return x.slice(0, 0, size).clone();
}

ISOLATED_GPU_TEST("an extension's operator that waits becomes a break") {
  torch::Library library{torch::Library::DEF, "breaks_test", std::nullopt, __FILE__, __LINE__};
  library.def("leading(Tensor x) -> Tensor",
              torch::dispatch(c10::DispatchKey::CUDA, &leading_positives));
  const auto leading = c10::Dispatcher::singleton()
                           .findSchemaOrThrow("breaks_test::leading", "")
                           .typed<Tensor(const Tensor&)>();
  const auto body = [&](const Tensor& x) { return leading.call(x * 2) + 1; };
  CHECK_ERROR(reprise::capture(body, signs(3)), host_sync, "breaks_test::leading");
  const auto net = graphed<Tensor>(body, {.recheck = 2});
  check_like_twin(net, body, {signs(3), signs(3), signs(5), signs(2), signs(3)});
  CHECK_GE(net.stats().replays, 3);
  const auto padded = graphed<Tensor>(body, {.buckets = reprise::Buckets{.sizes = {16}}});
  check_like_twin(padded, body, {signs(3), signs(3), signs(3), signs(3)});
  CHECK_GE(padded.stats().replays, 3);
  test::check_process_is_whole();
}

DEVICE_TEST("a body with a break needs no recheck to notice a change") {
  double factor = 2;
  const auto body = [&](const Tensor& x) { return branch(x * factor); };
  const auto net = graphed<Tensor>(body, {.recheck = 2});
  check_like_twin(net, body, {signs(7), signs(1), signs(7), signs(2), signs(7)});
  factor = 3;
  check_like_twin(net, body, {signs(1), signs(7)});
  CHECK_EQ(net.stats().rechecks, 0);
}

DEVICE_TEST("a first call that finds nothing does not stand in the way of later ones") {
  const std::vector<std::function<Tensor(const Tensor&)>> bodies{
      [](const Tensor& x) { return (x > 0).nonzero() + 1; },
      [](const Tensor& x) { return x.masked_select(x > 0) * 2; },
      [](const Tensor& x) { return x.index({x > 0}).sum(); },
      [](const Tensor& x) { return std::get<0>(at::_unique(x.index({x > 0}))) + 1; },
      [](const Tensor& x) { return x.index_select(0, at::where(x > 0)[0]); }};
  for (const auto& body : bodies) {
    const auto net = graphed<Tensor>(body);
    check_like_twin(net, body, {signs(0), signs(0), signs(8), signs(3), signs(0)});
    CHECK_GE(net.stats().replays, 2);
  }
}

DEVICE_TEST("padded calls take each route") {
  const auto body = [](const Tensor& x) {
    return (x.sum() > 0).item<bool>() ? x * 2 : (x * 3).unsqueeze(1);
  };
  for (const std::size_t recheck : {0, 2}) {
    const auto net =
        graphed<Tensor>(body, {.buckets = reprise::Buckets{.sizes = {16}}, .recheck = recheck});
    check_like_twin(net, body,
                    {signs(7), signs(1), signs(1), signs(7).slice(0, 0, 5), signs(0).slice(0, 2),
                     signs(6), signs(2)});
    INFO("recheck ", recheck, ", eager calls ", net.stats().eager_calls);
    CHECK_GE(net.stats().replays, 4);
  }
}

DEVICE_TEST("a padded call on one route does not decide how those on another are cut") {
  const auto body = [](const Tensor& x) {
    return (x.sum() > 0).item<bool>() ? x * 2 : x.sum().expand({16}) * 3;
  };
  const auto net = graphed<Tensor>(body, {.buckets = reprise::Buckets{.sizes = {16}}});
  const Tensor ones = at::ones({16}, on_device());
  const Tensor few = ones.slice(0, 0, 5);
  check_like_twin(net, body, {ones, -few, few, -few, -few, few, -few, few});
  CHECK_GE(net.stats().replays, 5);
}

GPU_TEST("a break may lie beside a branch on another stream") {
  const auto body = [](const Tensor& x) {
    Tensor side;
    reprise::Event done;
    {
      reprise::StreamScope scope{c10::cuda::getStreamFromPool()};
      side = x.exp().sum();
      done = scope.detach();
    }
    const Tensor main = positives(x);
    or_throw(done.wait());
    return main + side;
  };
  check_like_twin(graphed<Tensor>(body), body,
                  {signs(3), signs(3) * 2, signs(4), signs(4), signs(3)});
}

GPU_TEST("threads share a Graphed whose shapes vary") {
  const auto net = graphed<Tensor>(positives, {.instances = 2});
  std::atomic<int> wrong = 0;
  test::on_threads(4, [&](int thread) {
    for (int call = 0; call < 40; ++call) {
      const Tensor x = signs((call * (thread + 1)) % 4);
      wrong += same(or_throw(net(x)), positives(x)) ? 0 : 1;
    }
  });
  CHECK_EQ(wrong.load(), 0);
}

DEVICE_TEST("a training step with a wait in backward equals its eager twin") {
  const auto loss_with = [](const Tensor& weight) {
    return [weight](const Tensor& x) {
      return (at::dropout(x, 0.1, true).relu() * weight).prod() + weight.square().sum();
    };
  };
  const Tensor weight = at::ones({8}, on_device()).requires_grad_();
  const Tensor twin = at::ones({8}, on_device()).requires_grad_();
  reprise::SGD ours{{weight}, torch::optim::SGDOptions{1e-4}.momentum(0.5)};
  torch::optim::SGD stock{{twin}, torch::optim::SGDOptions{1e-4}.momentum(0.5)};
  auto step = reprise::train_step<Tensor>(loss_with(weight), ours);
  for (int call = 0; call < 24; ++call) {
    const Tensor x = signs(7 + (call % 2)) / 4;
    at::manual_seed(call);
    or_throw(step(x));
    at::manual_seed(call);
    stock.zero_grad();
    loss_with(twin)(x).backward();
    stock.step();
  }
  CHECK(test::close(weight, twin));
  CHECK_GE(step.stats().replays, 8);
}

GPU_TEST("clip_grad_norm_ is a wait like any other") {
  const Tensor weight = at::ones({8}, on_device()).requires_grad_();
  weight.mutable_grad() = at::zeros_like(weight);
  const auto clipping = [&](const std::function<double(double)>& factor) -> TensorBody {
    return [&, factor](const Tensor& x) {
      weight.grad().copy_(x);
      const double norm = torch::nn::utils::clip_grad_norm_({weight}, 1.5);
      return weight.grad() * factor(norm);
    };
  };
  const TensorBody body = clipping([](double) { return 2.0; });
  CHECK_ERROR(reprise::capture(body, signs(3)), host_sync, "item", "Breaks::allow");
  for (const TensorBody& each : {body, clipping([](double norm) { return norm; }),
                                 clipping([](double norm) { return norm > 9 ? 0.0 : 1.0; })}) {
    const auto net = graphed<Tensor>(each, test::snapshot());
    check_like_twin(net, each, {signs(3), signs(8), signs(3) / 100, signs(1), signs(2)});
    CHECK_EQ(net.stats().replays, 5);
  }
}

ISOLATED_GPU_TEST("calls whose shapes vary leave memory flat") {
  const Tensor state = at::zeros({8}, on_device());
  for (const bool backward : {false, true}) {
    const auto net = graphed<Tensor>(effects_on(state, backward));
    const auto calls = [&](int count) {
      for (int call = 0; call < count; ++call) or_throw(net(signs(call % 3)));
    };
    calls(50);
    const test::Memory before = test::Memory::now();
    calls(900);
    test::check_flat_since(before);
  }
}

}  // namespace breaks_test
#endif
