// Loops and branches in a body that is followed.

#include <torch/torch.h>

#include <cstdint>
#include <functional>
#include <tuple>

#include "reprise/reprise.hpp"
#include "reprise/train.hpp"
#include "support/devices.hpp"
#include "support/twins.hpp"

namespace script_flow_test {

using at::Tensor;
using test::same;
using test::sample;
using test::Twins;

/// Halves until the values are small. Each step may do more, as the flags say.
struct Shrink {
  Tensor operator()(const Tensor& x) {
    using State = std::tuple<Tensor, Tensor>;
    const auto step = [&](const State& state) {
      Tensor y = std::get<0>(state) * factor;
      if (branches)
        y = reprise::cond(y.sum() > 0, [&] { return y - 0.01; }, [&] { return y.sin(); });
      if (waits) y = y / (1 + y.abs().max().item<float>());
      if (draws) y = y * at::rand_like(y);
      total.add_(y.mm(weight).detach());
      return State{y, std::get<1>(state) + 1};
    };
    const auto is_large = [](const State& state) { return std::get<0>(state).abs().max() > 0.1; };
    const auto [y, steps] =
        reprise::while_loop(is_large, step, State{x.cos() * x, at::zeros({}, device)}, 20);
    return y + steps;
  }

  c10::Device device;
  Tensor weight = sample({8, 8}, 1, device);
  Tensor total = at::zeros({4, 8}, device);
  double factor = 0.5;
  bool branches = false;
  bool waits = false;
  bool draws = false;
};

DEVICE_TEST("a loop stays in the graph and follows the host") {
  Twins<Shrink> twins{device};
  CHECK(twins.settles());
  CHECK(twins.net.report()->breaks.empty());
  for (const double factor : {0.6, 0.7, 0.4}) {
    twins.change([&](Shrink& model) { model.factor = factor; });
    twins.call(3);
  }
  twins.change([](Shrink& model) { model.factor = 0.3; });
  CHECK_EQ(twins.call(2), 2);
  twins.change([](Shrink& model) { model.branches = true; });
  CHECK(twins.settles());
  CHECK(twins.net.report()->breaks.empty());
  CHECK_EQ(twins.net.report()->loops, device.is_cuda() ? 1 : 0);
  CHECK(same(twins.followed.total, twins.eager.total));
}

DEVICE_TEST("the host decides a loop whose step no graph can hold") {
  for (bool Shrink::* habit : {&Shrink::waits, &Shrink::draws}) {
    Twins<Shrink> twins{device};
    CHECK(twins.settles());
    twins.change([&](Shrink& model) { model.*habit = true; });
    twins.call(12);
    CHECK_GE(twins.call(8), 6);
    CHECK(same(twins.followed.total, twins.eager.total));
  }
}

DEVICE_TEST("a branch that is not taken has no effect and may index out of range") {
  struct Model {
    c10::Device device;
    Tensor counts = at::zeros({8}, device);
    Tensor operator()(const Tensor& x) const {
      const Tensor place = (x[0][0] * 8).to(at::kLong).view({1});
      const auto inside = [&] {
        counts.index_add_(0, place, at::ones({1}, device));
        return x.index_select(1, place);
      };
      return reprise::cond(((place >= 0) & (place < 8)).all(), inside,
                           [&] { return x.sum(1, true); });
    }
  };
  Twins<Model> twins{device};
  CHECK(twins.settles());
  twins.call(10);
  CHECK(same(twins.followed.counts, twins.eager.counts));
  CHECK_GT(twins.eager.counts.sum().item<float>(), 0);
}

DEVICE_TEST("a clause that changes the host gives an error") {
  const Tensor x = sample({4, 8}, 1, device);
  const auto call_with = [&](const std::function<void(const Tensor&)>& clause) {
    return reprise::graphed<Tensor>(
        [&](const Tensor& in) { reprise::cond(in.sum() > 100, [&] { clause(in); }, [] {}); })(x);
  };
  Tensor kept;
  CHECK_ERROR(call_with([&](const Tensor& in) { kept = in * 2; }), invalid_argument, "gets out");
  int count = 0;
  CHECK_ERROR(call_with([&](const Tensor& /*in*/) { kept.add_(++count); }), host_value_changes,
              "something else each time");
  Tensor sum;
  const auto add = [&](const Tensor& in) {
    (sum.defined() ? sum : sum = at::zeros_like(in)).add_(in);
  };
  CHECK_ERROR(call_with(add), invalid_state, "make the tensor beforehand");
}

DEVICE_TEST("a training step may take gradients through a loop") {
  const auto train = [&](bool enabled) {
    const Tensor weight = sample({8, 8}, 1, device).div(8).requires_grad_();
    const auto loss = [&](const Tensor& x) {
      const auto is_large = [](const Tensor& y) { return y.abs().max() > 0.5; };
      const auto step = [&](const Tensor& y) { return y.mm(weight).tanh() * 0.7; };
      return reprise::while_loop(is_large, step, x * 3, 4).square().sum();
    };
    reprise::SGD optimizer{{weight}, 0.01};
    reprise::GraphedOptions options = test::following();
    options.enabled = enabled;
    auto step = reprise::train_step<Tensor>(loss, optimizer, {.graphed = options});
    for (int i = 0; i < 12; ++i) reprise::or_throw(step(sample({4, 8}, i, device)));
    return weight.detach();
  };
  CHECK(test::close(train(true), train(false)));
}

}  // namespace script_flow_test
