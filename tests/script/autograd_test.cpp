// Gradients of followed bodies: backward after the call, backward inside the body, and train_step.

#include <torch/torch.h>

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "reprise/reprise.hpp"
#include "reprise/train.hpp"
#include "support/devices.hpp"
#include "support/twins.hpp"

namespace script_autograd_test {

using at::Tensor;
using reprise::graphed;
using reprise::or_throw;
using test::following;
using test::same;
using test::sample;
using test::Twins;

/// Passes its input on, and multiplies the gradient by a number that only backward reads.
struct Reverse : torch::autograd::Function<Reverse> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& weight,
                        const Tensor& x, const double* strength) {
    context->saved_data["strength"] = *strength;
    return x + weight * 0;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list gradients) {
    return {{}, gradients[0] * -context->saved_data["strength"].toDouble(), {}};
  }
};

struct Network {
  explicit Network(c10::Device device) {
    first->to(device);
    second->to(device);
  }

  Tensor operator()(const Tensor& x) {
    Tensor h = first(x).tanh();
    if (reverses) h = Reverse::apply(first->bias, h, &strength);
    if (hooks) h.register_hook([this](const Tensor& gradient) { return gradient * strength; });
    if (waits) h = h / h.abs().max().item<float>();
    return second(h).relu_().pow(2).mean();
  }

  [[nodiscard]] std::vector<Tensor> parameters() const {
    return {first->weight, first->bias, second->weight, second->bias};
  }

  torch::nn::Linear first{8, 8};
  torch::nn::Linear second{8, 8};
  double strength = 0.5;
  bool reverses = false;
  bool hooks = false;
  bool waits = false;
};

void check_same_weights(const Network& a, const Network& b) {
  for (std::size_t i = 0; i < 4; ++i)
    CHECK(test::close(a.parameters()[i], b.parameters()[i], 1e-6));
}

/// The ways in which a network can ask for more than its operators show.
const std::vector<bool Network::*> habits{nullptr, &Network::reverses, &Network::hooks,
                                          &Network::waits};

DEVICE_TEST("backward after a followed call gives eager's gradients") {
  for (bool Network::* habit : habits) {
    CAPTURE(std::ranges::find(habits, habit) - habits.begin());
    Twins<Network> twins{device};
    for (int i = 0; i < 24; ++i) {
      CAPTURE(i);
      // The habit begins in a call that the graph of the plain network has been launched for.
      twins.change([&](Network& model) {
        model.strength += 0.125;
        if (habit != nullptr) model.*habit = i >= 6;
      });
      const Tensor x = sample({4, 8}, i, device).requires_grad_();
      std::vector<Tensor> sources = twins.eager.parameters();
      sources.push_back(x);
      const auto wanted = torch::autograd::grad({twins.eager(x)}, sources);
      sources = twins.followed.parameters();
      sources.push_back(x);
      const auto found = torch::autograd::grad({or_throw(twins.net(x))}, sources);
      for (std::size_t k = 0; k < wanted.size(); ++k) CHECK(test::close(found[k], wanted[k], 1e-6));
      CHECK_EQ(twins.runs, i + 1);
    }
    CHECK_GE(twins.net.stats().replays, 16);
  }
}

template <class Optimizer, class Options>
void check_whole_loop(c10::Device device, const Options& options) {
  static const Options* shared_options = nullptr;
  shared_options = &options;
  struct Loop {
    explicit Loop(c10::Device device)
        : network(device),
          optimizer(std::make_unique<Optimizer>(network.parameters(), *shared_options)) {}

    Tensor operator()(const Tensor& x) {
      optimizer->zero_grad();
      const Tensor loss = network(x);
      loss.backward();
      torch::nn::utils::clip_grad_norm_(network.parameters(), 1e9);
      optimizer->step();
      auto& group = optimizer->param_groups()[0].options();
      group.set_lr(group.get_lr() * 0.97);
      network.strength *= 0.9;
      return loss.detach();
    }

    Network network;
    std::unique_ptr<Optimizer> optimizer;
  };
  for (bool Network::* habit : habits) {
    CAPTURE(std::ranges::find(habits, habit) - habits.begin());
    Twins<Loop> twins{device};
    if (habit != nullptr) twins.change([&](Loop& loop) { loop.network.*habit = true; });
    CHECK(twins.settles());
    check_same_weights(twins.followed.network, twins.eager.network);
    CHECK(same(twins.followed.network.first->weight.grad(),
               twins.eager.network.first->weight.grad()));
  }
}

DEVICE_TEST("stock Adam under a schedule is replayed steadily with eager's bits") {
  check_whole_loop<torch::optim::Adam>(device, torch::optim::AdamOptions{0.01}.weight_decay(0.1));
  check_whole_loop<torch::optim::AdamW>(device, torch::optim::AdamWOptions{0.01}.amsgrad(true));
}

DEVICE_TEST("stock SGD under a schedule is replayed steadily with eager's bits") {
  check_whole_loop<torch::optim::SGD>(device,
                                      torch::optim::SGDOptions{0.1}.momentum(0.9).nesterov(true));
}

DEVICE_TEST("a body may take a gradient of a gradient") {
  struct Model {
    explicit Model(c10::Device device) : network(device) {}
    Tensor operator()(const Tensor& x) {
      const Tensor position = (x * 1).detach().requires_grad_();
      const Tensor energy = network(position) + (position * position.sin()).sum();
      const Tensor force = torch::autograd::grad({energy}, {position}, {}, true, true)[0];
      return torch::autograd::grad({force.square().sum()}, {network.first->weight})[0];
    }
    Network network;
  };
  Twins<Model> twins{device};
  CHECK(twins.settles());
  CHECK_EQ(twins.net.stats().graphs, 1);
}

const c10::Device gpu{at::kCUDA, 0};

/// Two attentions in float32, for which libtorch keeps the seeds of dropout on the CPU.
Tensor attend_twice(const Tensor& x, const Tensor& weight, double dropout) {
  const Tensor heads = at::linear(x, weight);
  const Tensor once = at::scaled_dot_product_attention(heads, heads, heads, {}, dropout).sin();
  return at::scaled_dot_product_attention(once, heads, once, {}, dropout).square().sum();
}

ISOLATED_GPU_TEST("a break may come between an attention and its backward pass") {
  struct Model {
    c10::Device device;
    double dropout = 0;
    Tensor weight = (sample({32, 32}, 1, device) / 8).requires_grad_();
    Tensor operator()(const Tensor& x) const {
      const Tensor loss = attend_twice(x, weight, dropout);
      TORCH_CHECK(loss.item<double>() > 0);
      return torch::autograd::grad({loss}, {weight})[0];
    }
  };
  const std::vector<std::int64_t> sizes{1, 2, 48, 32};
  for (const double dropout : {0.0, 0.25}) {
    CAPTURE(dropout);
    Twins<Model> twins{gpu};
    twins.change([&](Model& model) { model.dropout = dropout; });
    CHECK(twins.settles(sizes));
    if (dropout == 0) CHECK_EQ(twins.net.stats().graphs, 2);

    // All runs of `prepare` have the same seeds, which must not be taken for constants.
    auto prepared = graphed<Tensor>(twins.followed, following());
    const Tensor x = sample(sizes, 3, gpu);
    or_throw(prepared.prepare({x}));
    at::manual_seed(5);
    const Tensor wanted = twins.eager(x);
    at::manual_seed(5);
    CHECK(same(or_throw(prepared(x)), wanted));
  }
}

GPU_TEST("a body that holds the seeds of an attention at a break gets eager's values") {
  struct Model {
    c10::Device device;
    Tensor operator()(const Tensor& x) const {
      const Tensor heads = x + at::rand_like(x);
      const auto [out, sums, seed, offset] =
          at::_scaled_dot_product_efficient_attention(heads, heads, heads, {}, false, 0.25);
      TORCH_CHECK(out.abs().sum().item<double>() > 0);
      return out + at::stack({seed, offset}).repeat({16}).to(device);
    }
  };
  Twins<Model> twins{gpu};
  CHECK_GT(twins.call(12, {1, 2, 48, 32}), 0);
}

#if REPRISE_HAS_CUDA
ISOLATED_GPU_TEST("a capture refuses the backward pass of an eager attention with dropout") {
  const reprise::StreamScope scope{c10::cuda::getStreamFromPool()};
  const Tensor weight = (sample({32, 32}, 1, at::kCUDA) / 8).requires_grad_();
  const Tensor loss = attend_twice(sample({1, 2, 48, 32}, 2, at::kCUDA), weight, 0.25);
  const auto body = [&](const Tensor& scale) {
    return torch::autograd::grad({loss}, {weight}, {scale}, /*retain_graph=*/true)[0];
  };
  CHECK_ERROR(reprise::capture(body, at::ones({}, at::kCUDA)), host_tensor,
              "dropout of a forward pass that ran outside the graph");
}
#endif

DEVICE_TEST("a body that runs backward for the first time in a replayed call is followed") {
  struct Model {
    explicit Model(c10::Device device) : network(device) {}
    Tensor operator()(const Tensor& x) {
      const Tensor y = network(x).expand({2});
      if (!trains) return y.detach();
      return torch::autograd::grad({y}, {network.first->bias}, {seed})[0];
    }
    Network network;
    Tensor seed = at::ones({2}, network.first->bias.device());
    bool trains = false;
  };
  Twins<Model> twins{device};
  CHECK(twins.settles());
  twins.change([](Model& model) { model.trains = true; });
  CHECK(twins.settles());
}

DEVICE_TEST("a flag that the body sets does not reach back to earlier operators") {
  struct Model {
    c10::Device device;
    bool sets = false;
    Tensor operator()(const Tensor& x) const {
      const Tensor a = (x * 2).add_(1);
      const Tensor b = a + 1;
      if (sets) a.set_requires_grad(true);
      const Tensor c = a * 3;
      CHECK_EQ(c.requires_grad(), sets);
      return b;
    }
  };
  Twins<Model> twins{device};
  CHECK(twins.settles());
  twins.change([](Model& model) { model.sets = true; });
  CHECK(twins.settles());
}

/// Saves a tensor that it has written to.
struct Rectified : torch::autograd::Function<Rectified> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x, bool strays) {
    const Tensor y = (x * 2).relu_();
    context->save_for_backward({y});
    return strays ? y.clone() : y * 1;
  }

  static std::vector<Tensor> backward(torch::autograd::AutogradContext* context,
                                      const std::vector<Tensor>& given) {
    return {given[0] * (context->get_saved_variables()[0] > 0) * 2, Tensor{}};
  }
};

DEVICE_TEST("a custom function may save what it has written, whether or not the call strays") {
  bool strays = false;
  const auto body = [&](const Tensor& x) { return Rectified::apply(x, strays).sin(); };
  const auto net = graphed<Tensor>(body, following());
  for (int call = 0; call < 10; ++call) {
    strays = call == 6;
    const Tensor x = sample({4, 8}, call, device).requires_grad_();
    CHECK(same(torch::autograd::grad({or_throw(net(x)).sum()}, {x})[0],
               torch::autograd::grad({body(x).sum()}, {x})[0]));
  }
  CHECK_GE(net.stats().replays, 4);
}

DEVICE_TEST("catching up leaves no cast of a weight in the cache of autocast") {
  const Tensor weight = sample({8, 8}, 1, device).requires_grad_();
  int ending = 0;
  const auto body = [&](const Tensor& x) {
    Tensor y;
    {
      const reprise::detail::AutocastScope autocast{device.type(), at::kBFloat16};
      y = x.mm(weight);
    }
    return ending == 0 ? y.sin() : y.cos();
  };
  const auto net = graphed<Tensor>(body, following());
  for (int call = 0; call < 8; ++call) {
    ending = call == 5 ? 1 : 0;
    const Tensor x = sample({4, 8}, call, device);
    const Tensor actual = or_throw(net(x));
    const Tensor product = x.to(at::kBFloat16).mm(weight.to(at::kBFloat16));
    CHECK(same(actual, ending == 0 ? product.sin() : product.cos()));
    weight.detach().mul_(2);
    CHECK(same(body(x), body(x)));
  }
}

DEVICE_TEST("padding that changes only gradients leaves calls unpadded until backward asks") {
  const Tensor weight = sample({8, 8}, 1, device).requires_grad_();
  const auto body = [&](const Tensor& x) { return x.mm(weight).square().sum(1).sqrt(); };
  std::vector<std::string> told;
  reprise::GraphedOptions options = following(&told);
  options.buckets = reprise::Buckets{.sizes = {8}};
  const auto net = graphed<Tensor>(body, options);
  const Tensor x = sample({5, 8}, 2, device);
  for (int call = 0; call < 3; ++call) CHECK(same(or_throw(net(x)), body(x)));
  REQUIRE_EQ(told.size(), 1);
  CHECK_NE(told[0].find("NoGradGuard"), std::string::npos);
  CHECK(same(torch::autograd::grad({or_throw(net(x)).sum()}, {weight})[0],
             torch::autograd::grad({body(x).sum()}, {weight})[0]));
  CHECK_ERROR(net(x), replay_mismatch, "the gradient");
}

DEVICE_TEST("train_step runs the loss once in each call and follows the host") {
  for (bool Network::* habit : habits) {
    CAPTURE(std::ranges::find(habits, habit) - habits.begin());
    test::seed_generators(1, device);
    Network eager{device};
    test::seed_generators(1, device);
    Network followed{device};
    reprise::SGD stock{eager.parameters(), torch::optim::SGDOptions{0.1}.momentum(0.9)};
    reprise::SGD optimizer{followed.parameters(), torch::optim::SGDOptions{0.1}.momentum(0.9)};
    int runs = 0;
    double weight = 1;
    auto step =
        reprise::train_step<Tensor>([&](const Tensor& x) { return ++runs, followed(x) * weight; },
                                    optimizer, {.graphed = following()});
    std::size_t replays = 0;
    for (int i = 0; i < 24; ++i) {
      CAPTURE(i);
      weight *= 0.95;
      for (Network* model : {&eager, &followed}) {
        model->strength *= 0.9;
        if (habit != nullptr) model->*habit = i >= 6;
      }
      const Tensor x = sample({4, 8}, i, device);
      stock.zero_grad();
      const Tensor loss = eager(x) * weight;
      loss.backward();
      stock.step();
      if (i == 18) replays = step.stats().replays;
      CHECK(test::close(or_throw(step(x)), loss.detach()));
      CHECK_EQ(runs, i + 1);
    }
    CHECK_EQ(step.stats().replays - replays, 6);
    check_same_weights(followed, eager);
  }
}

}  // namespace script_autograd_test
