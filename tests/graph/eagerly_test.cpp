// Regions of a body that run on the host in every call.

#include <torch/csrc/autograd/custom_function.h>

#include <stdexcept>

#include "support/breaks.hpp"
#include "support/devices.hpp"
#include "support/test.hpp"

namespace eagerly_test {

using at::Tensor;
using reprise::eagerly;
using reprise::or_throw;
using test::same;

Tensor scaled_by_sum(const Tensor& x) { return x * x.sum().item<float>(); }

TEST_CASE("outside a graph eagerly is a plain call") {
  const Tensor x = at::ones({4}).requires_grad_();
  CHECK(eagerly([](const Tensor& in) { return in; }, x).is_same(x));
  CHECK_THROWS_AS(eagerly([](const Tensor&) { throw std::out_of_range{"mine"}; }, x),
                  std::out_of_range);
  const auto net =
      reprise::graphed<Tensor>([](const Tensor& in) { return eagerly(scaled_by_sum, in); });
  CHECK(same(or_throw(net(x)), x * 4));
}

TEST_CASE("check allows anything in a region") {
  int calls = 0;
  const auto body = [&](const Tensor& x) {
    return eagerly(
               [&](const Tensor& in) { return scaled_by_sum(in) + in.nonzero().numel() + ++calls; },
               x) *
           2;
  };
  CHECK_EQ(c10::Join("\n", reprise::check(body, at::ones({4}))), "");
}

TEST_CASE("a region may change its shapes, use the body's variables and set them") {
  const Tensor x = at::ones({4});
  std::int64_t calls = 0;
  float sum = 0;
  const std::vector<std::function<Tensor(const Tensor&)>> bodies{
      [](const Tensor& in) {
        const Tensor doubled = in * 2;
        return eagerly([&](const Tensor& y) { return y + doubled; }, in);
      },
      [&](const Tensor& in) {
        return eagerly([&](const Tensor& y) { return y.repeat({++calls}); }, in).sum();
      },
      [&](const Tensor& in) {
        eagerly([&](const Tensor& y) { sum = y.sum().item<float>(); }, in);
        return in * sum;
      }};
  const test::GraphsOnCpu graphs;
  for (const auto& body : bodies) {
    CHECK_EQ(c10::Join("\n", reprise::check(body, x)), "");
    const auto net = reprise::graphed<Tensor>(body, {.recheck = 0});
    for (int call = 1; call <= 5; ++call) {
      const Tensor actual = or_throw(net(x * call));
      calls = std::max<std::int64_t>(calls - 1, 0);
      CHECK(same(actual, body(x * call)));
    }
  }
}

#if REPRISE_HAS_CUDA
using test::captured;
using test::check_like_twin;
using test::gpu;
using test::signs;
using test::TensorBody;

GPU_TEST("a region runs once in every call, even where breaks are refused") {
  int calls = 0;
  const auto body = [&](const Tensor& x) {
    return eagerly([&](const Tensor& in) { return scaled_by_sum(in) + ++calls; }, x.sin()).cos();
  };
  const auto exec = captured(body, signs(3), {.breaks = reprise::Breaks::refuse});
  CHECK(exec.report().verified);
  CHECK_EQ(exec.report().breaks.at(0).name, "reprise::eagerly");
  calls = 0;
  for (int call = 1; call <= 3; ++call)
    CHECK(same(or_throw(exec(signs(call))), (scaled_by_sum(signs(call).sin()) + call).cos()));
  CHECK_EQ(calls, 3);
}

GPU_TEST("a region takes and gives bundles, on either side, and may keep its inputs") {
  struct In {
    Tensor x;
    reprise::Value<float> factor;
  };
  std::vector<Tensor> log;
  const auto region = [&](const In& in) {
    log.push_back(in.x);
    return std::pair{(in.x * in.factor.tensor()).cpu().sin(), std::vector{in.x, in.x + 1}};
  };
  const auto body = [&](const In& in) {
    const auto [host, pair] = eagerly(region, In{in.x * 2, in.factor});
    eagerly([](const Tensor& x) { x.add_(1); }, pair[1]);
    return host.to(in.x.device()) + pair[0] * pair[1];
  };
  const auto exec = captured(body, In{signs(3), 1.0F});
  log.clear();
  const std::vector<In> calls{{signs(1), 2.0F}, {signs(5), 3.0F}};
  const std::vector<Tensor> results{or_throw(exec(calls[0])), or_throw(exec(calls[1]))};
  for (std::size_t i = 0; i < calls.size(); ++i) {
    CHECK(same(log.at(i), calls[i].x * 2));
    CHECK(same(results[i], body(calls[i])));
  }
}

GPU_TEST("a region's writes and draws take their place among the graph's") {
  const auto body_on = [](const Tensor& state) -> TensorBody {
    return [state](const Tensor& x) {
      const auto region = [state](const Tensor& in) {
        for (auto left = (in > 0).sum().item<int>(); left > 0; --left)
          state.add_(at::rand_like(in));
        return state + at::rand({8}).to(in.device());
      };
      state.add_(at::rand_like(x));
      return eagerly(region, x) + at::rand_like(x) + state;
    };
  };
  const Tensor state = at::zeros({8}, gpu());
  const Tensor twin = state.clone();
  check_like_twin(captured(body_on(state), signs(2)), body_on(twin),
                  {signs(2), signs(0), signs(5)});
  check_like_twin(reprise::graphed<Tensor>(body_on(state), {.recheck = 2}), body_on(twin),
                  {signs(0), signs(3), signs(5), signs(1)});
  CHECK(same(state, twin));
}

GPU_TEST("later operators see what a region has written to an outside CPU tensor") {
  const Tensor buffer = at::zeros({2});
  const auto body = [&](const Tensor& x) {
    eagerly([&](const Tensor& in) { *buffer.data_ptr<float>() = in.sum().item<float>(); }, x);
    return x.view({4, 2}) + buffer.to(x.device()) * buffer[0];
  };
  check_like_twin(captured(body, signs(3)), body, {signs(1), signs(6)});
}

GPU_TEST("a region may change its shapes or throw, and the graph goes on") {
  const auto region = [](const Tensor& x) {
    if (x.isnan().any().item<bool>()) throw std::runtime_error{"not a number"};
    return x.index({x > 0});
  };
  const auto exec = captured([&](const Tensor& x) { return eagerly(region, x) * 2; }, signs(3));
  CHECK_ERROR(exec(signs(3).log()), body_threw, "not a number");
  CHECK(same(or_throw(exec(signs(4))), signs(4).slice(0, 0, 4) * 2));
  CHECK(same(or_throw(exec(signs(3) * 2)), signs(3).slice(0, 0, 3) * 4));
}

GPU_TEST("a region is not run again when a later shape is new") {
  for (const bool raw : {false, true}) {
    int calls = 0;
    const auto body = [&](const Tensor& x) {
      if (raw) test::stall(1);
      const Tensor y = eagerly([&](const Tensor& in) { return in * ++calls; }, x);
      return y.index({y > 0});
    };
    const auto net = reprise::graphed<Tensor>(body);
    or_throw(net(signs(3)));
    calls = 0;
    for (int call = 1; call <= 8; ++call)
      CHECK(same(or_throw(net(signs(call))), signs(call).slice(0, 0, call) * call));
    CHECK_EQ(calls, 8);
  }
  const auto writes = [](const Tensor& x) {
    test::stall(1);
    const Tensor y = x * 2;
    eagerly([](const Tensor& in) { in.add_(1); }, y);
    return y.index({y > 0});
  };
  test::check_like_twin(reprise::graphed<Tensor>(writes), writes,
                        {signs(3), signs(3), signs(3), signs(5)});
  check_like_twin(reprise::graphed<Tensor>(writes, test::snapshot()), writes, {signs(3), signs(5)});
}

struct Scaled : torch::autograd::Function<Scaled> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return eagerly(scaled_by_sum, x);
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 const torch::autograd::variable_list& gradients) {
    return {eagerly(scaled_by_sum, gradients[0])};
  }
};

GPU_TEST("backward goes through a region, also in an autograd function") {
  const Tensor weight = signs(2).requires_grad_();
  const auto gradient_through = [&](const TensorBody& part) -> TensorBody {
    return [&, part](const Tensor& x) {
      return torch::autograd::grad({(part(x * weight) + weight).square().sum()}, {weight})[0];
    };
  };
  for (const TensorBody& body :
       {gradient_through([](const Tensor& x) { return eagerly(scaled_by_sum, x); }),
        gradient_through([](const Tensor& x) { return Scaled::apply(x); })})
    check_like_twin(captured(body, signs(3)), body, {signs(1), signs(6)});
}

GPU_TEST("a region runs in the modes of its place in the body") {
  const test::Mlp mlp{at::kCUDA, /*trainable=*/true};
  const auto body = [&](const Tensor& x) {
    const at::NoGradGuard no_grad;
    const test::Autocast autocast;
    return eagerly([&](const Tensor& in) { return mlp(in); }, x.repeat({2})) * 2;
  };
  const auto exec = captured(body, signs(3));
  check_like_twin(exec, body, {signs(1)});
  mlp.first.detach().mul_(2);
  const c10::InferenceMode inference;
  CHECK(same(or_throw(exec(signs(1))), body(signs(1))));
}

GPU_TEST("a GraphCapture refuses a region") {
  auto scope = or_throw(reprise::GraphCapture<Tensor>::begin(signs(3)));
  CHECK_THROWS_WITH_AS(eagerly(scaled_by_sum, scope.inputs()), doctest::Contains("no warm-up"),
                       reprise::Exception);
}
#endif

}  // namespace eagerly_test
