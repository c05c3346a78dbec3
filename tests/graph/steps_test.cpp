// Calls get their graphs in steps: they are eager, then a plain graph serves, and then the
// optimized one. When each step comes depends on time, so these tests call until it has come.

#include <torch/torch.h>

#include <chrono>
#include <functional>
#include <future>
#include <vector>

#include "reprise/train.hpp"
#include "support/devices.hpp"
#include "support/flow.hpp"
#include "support/gpu.hpp"
#include "support/twins.hpp"
#include "train/support.hpp"

namespace steps_test {

using at::Tensor;
using reprise::or_throw;
using test::same;
using test::sample;

template <class Net>
bool is_final(const Net& net) {
  const std::optional<reprise::Report> report = net.report();
  return report && !report->optimizing;
}

/// Repeats `call` until the optimized graphs of `net` have served some. Gives how often plain ones
/// did.
template <class Net>
int call_until_final(const Net& net, const std::function<void(int)>& call) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{100};
  int plain = 0;
  for (int number = 0, final = 0; final < 8; ++number) {
    REQUIRE(std::chrono::steady_clock::now() < deadline);
    call(number);
    plain += net.report() && !is_final(net) ? 1 : 0;
    final = is_final(net) ? final + 1 : 0;
  }
  const std::vector<std::string> notes = net.report()->notes;
  for (const std::string& note : notes) CHECK_MESSAGE(!note.starts_with("not optimized"), note);
  return plain;
}

/// Its kernels are others for each `variant`, so that the store does not have them yet.
Tensor chain(Tensor x, int variant) {
  for (int i = 0; i < 8; ++i) x = ((variant >> i) % 2 == 0 ? x.sin() : x.cos()) * 1.5 + 0.25;
  return x;
}

template <int Variant>
struct Stateful {
  explicit Stateful(c10::Device device) : sum(at::zeros({4, 8}, device)) {}
  Tensor operator()(const Tensor& x) const {
    sum.mul_(0.5).add_(chain(x, Variant));
    return sum.cumsum(0) + at::rand_like(x);
  }
  Tensor sum;
};

struct WithBreak {
  explicit WithBreak(c10::Device /*device*/) {}
  Tensor operator()(const Tensor& x) const {
    const Tensor hidden = chain(x, 2);
    return hidden.sum().item<float>() > -1000 ? chain(hidden, 3) : hidden;
  }
};

DEVICE_TEST("state and random numbers are eager's in every step, and the body runs once a call") {
  const test::InSteps steps;
  test::Twins<Stateful<1>> twins{device};
  CHECK_GT(call_until_final(twins.net, [&](int) { twins.call(); }), 0);
  CHECK_EQ(twins.call(4), 4);
  CHECK_EQ(twins.net.stats().graphs, twins.net.stats().captures);
  if (device.is_cuda()) CHECK_FALSE(twins.net.report()->fusions.empty());
}

DEVICE_TEST("each graph of a body with a break is replaced by its optimized one") {
  const test::InSteps steps;
  test::Twins<WithBreak> twins{device};
  CHECK_GT(call_until_final(twins.net, [&](int) { twins.call(); }), 0);
  CHECK_EQ(twins.call(4), 4);
  CHECK_EQ(twins.net.stats().graphs, twins.net.stats().captures);
}

DEVICE_TEST("a snapshot is replaced by its optimized graph, and its state is eager's meanwhile") {
  const test::InSteps steps;
  const Tensor sum = at::zeros({4, 8}, device);
  const Tensor expected = sum.clone();
  const auto add_to = [](const Tensor& state) {
    return [state](const Tensor& x) { return state.mul_(0.5).add_(chain(x, 4)) * 2; };
  };
  const auto net = reprise::graphed<Tensor>(add_to(sum), {.recheck = 0});
  const auto call = [&](int number) {
    const Tensor x = sample({4, 8}, number, device);
    CHECK(same(or_throw(net(x)), add_to(expected)(x)));
  };
  CHECK_GT(call_until_final(net, call), 0);
  CHECK_EQ(net.stats().captures, 1);
}

DEVICE_TEST("padded calls give eager's results in every step") {
  const test::InSteps steps;
  for (const std::size_t recheck : {0, 1}) {
    const auto body = [&](const Tensor& x) { return chain(x, 5 + static_cast<int>(recheck)); };
    const auto net = reprise::graphed<Tensor>(
        body, {.buckets = reprise::Buckets{.sizes = {4, 8, 16}}, .recheck = recheck});
    const auto call = [&](int number) {
      const Tensor x = sample({1 + (number % 16), 32}, number, device);
      CHECK(test::close(or_throw(net(x)), body(x)));
    };
    call_until_final(net, call);
    for (int number = 0; number < 64; ++number) call(number);
    CHECK_EQ(net.stats().graphs, 3);
  }
}

DEVICE_TEST("unsound padding never gives a wrong result, and soon gives its error") {
  const test::InSteps steps;
  const auto body = [](const Tensor& x) { return x - x.mean(0); };
  for (const std::size_t recheck : {0, 1}) {
    const auto net = reprise::graphed<Tensor>(
        body, {.buckets = reprise::Buckets{.sizes = {8}}, .recheck = recheck});
    const Tensor x = sample({3, 4}, 1, device);
    if (const reprise::Result<Tensor> first = net(x)) CHECK(same(*first, body(x)));
    CHECK_ERROR(net(x), replay_mismatch, "changes the answer");
  }
}

DEVICE_TEST("prepare gives every example its final graph, and tells its progress in order") {
  const test::InSteps steps;
  const auto body = [](const Tensor& x) { return chain(x, 7); };
  const auto net = reprise::graphed<Tensor>(body, {.instances = 2});
  std::vector<Tensor> examples;
  for (const int rows : {1, 2, 3}) examples.push_back(sample({rows, 8}, 1, device));
  std::vector<std::size_t> told;
  or_throw(net.prepare(examples, [&](std::size_t done, std::size_t) { told.push_back(done); }));
  CHECK(told == std::vector<std::size_t>{1, 2, 3});
  for (const Tensor& x : examples) {
    CHECK(same(or_throw(net(x)), body(x)));
    CHECK(is_final(net));
  }
  CHECK_EQ(net.stats().replays, 3);
  CHECK_EQ(net.stats().captures, 6);
}

DEVICE_TEST("the examples before one that fails still get their final graphs") {
  const test::InSteps steps;
  const auto net = reprise::graphed<Tensor>([](const Tensor& x) { return chain(x, 8).view({8}); });
  const Tensor good = sample({2, 4}, 1, device);
  CHECK_ERROR(net.prepare({good, sample({3, 4}, 1, device)}), body_threw);
  or_throw(net(good));
  CHECK(is_final(net));
}

DEVICE_TEST("without on_demand, a call runs the body at most once and never captures") {
  const test::InSteps steps;
  for (const std::size_t recheck : {0, 1}) {
    int runs = 0;
    const auto body = [&](const Tensor& x) { return ++runs, chain(x, 9); };
    const auto net = reprise::graphed<Tensor>(
        body,
        {.buckets = reprise::Buckets{.sizes = {4, 8}}, .recheck = recheck, .on_demand = false});
    const auto call = [&](int rows) {
      const Tensor x = sample({rows, 32}, rows, device);
      runs = 0;
      CHECK(test::close(or_throw(net(x)), chain(x, 9)));
      CHECK_LE(runs, 1);
    };
    call(3);
    or_throw(net.prepare({sample({4, 32}, 1, device)}));
    for (int i = 0; i < 40; ++i) call(1 + (i % 8));
    CHECK_EQ(net.stats().captures, 1);
    CHECK_EQ(net.stats().replays, 20);
    CHECK_EQ(net.stats().eager.unprepared, 21);
  }
}

DEVICE_TEST("without on_demand, a path that prepare has not seen is eager") {
  const test::InSteps steps;
  bool is_other = false;
  const auto body = [&](const Tensor& x) { return is_other ? x.exp() + x : chain(x, 10); };
  const auto net = reprise::graphed<Tensor>(
      body, {.buckets = reprise::Buckets{.sizes = {4}}, .on_demand = false});
  or_throw(net.prepare({sample({4, 32}, 1, device)}));
  for (int i = 0; i < 12; ++i) {
    is_other = i % 3 != 0;
    const Tensor x = sample({3 + (i % 2), 32}, i, device);
    CHECK(test::close(or_throw(net(x)), body(x)));
  }
  CHECK_EQ(net.stats().captures, 1);
  CHECK_EQ(net.stats().replays, 4);
  CHECK_EQ(net.stats().eager.unprepared, 8);
}

/// Trains one model by steps and its twin eagerly.
struct Training {
  Training(c10::Device on, reprise::TrainOptions options)
      : device(on),
        step(reprise::train_step<train_support::Batch>(train_support::loss_of(model), optimizer,
                                                       std::move(options))) {}

  void take(int number) {
    const train_support::Batch batch = train_support::batch_number(number % 16, device);
    CHECK(test::close(or_throw(step(batch)), train_support::eager_step(twin, stock, batch), 1e-3));
  }

  c10::Device device;
  torch::nn::Sequential model = train_support::make_model(device, false);
  torch::nn::Sequential twin = train_support::make_model(device, false);
  reprise::SGD optimizer{model->parameters(), 0.01};
  torch::optim::SGD stock{twin->parameters(), 0.01};
  reprise::TrainStep<train_support::Batch> step;
};

DEVICE_TEST("a training step that is prepared has its final graph, and has not trained") {
  const test::InSteps steps;
  Training training{device, {.graphed = {.on_demand = false}}};
  or_throw(training.step.prepare({train_support::batch_number(0, device)}));
  CHECK_EQ(train_support::distance(training.model->parameters(), training.twin->parameters()), 0);
  for (int number = 0; number < 4; ++number) training.take(number);
  CHECK(is_final(training.step));
  CHECK_EQ(training.step.stats().replays, 4);
}

#if REPRISE_HAS_CUDA

GPU_TEST("a training step trains as eager steps do while its graph is replaced") {
  const test::InSteps steps;
  for (const std::size_t recheck : {0, 1}) {
    Training training{at::kCUDA, {.clip_norm = 1e6, .graphed = {.recheck = recheck}}};
    call_until_final(training.step, [&](int number) { training.take(number); });
    CHECK_LT(train_support::distance(training.model->parameters(), training.twin->parameters()),
             1e-3);
  }
}

GPU_TEST("a prepared training step that accumulates needs no further graph") {
  const test::InSteps steps;
  Training training{at::kCUDA, {.accumulate = 3, .graphed = {.on_demand = false}}};
  const train_support::Batch batch = train_support::batch_number(0, at::kCUDA);
  or_throw(training.step.prepare({batch}));
  for (int i = 0; i < 3; ++i) or_throw(training.step(batch));
  CHECK_EQ(training.step.stats().replays, 3);
  train_support::eager_step(training.twin, training.stock, batch);
  CHECK_LT(train_support::distance(training.model->parameters(), training.twin->parameters()),
           1e-5);
}

GPU_TEST("backward runs through a result whose graph has been replaced since") {
  const test::InSteps steps;
  const Tensor weight = sample({8, 8}, 1, at::kCUDA).requires_grad_();
  const auto body = [&](const Tensor& x) { return chain(x.mm(weight), 11); };
  const auto gradient = [&](const Tensor& y) {
    return torch::autograd::grad({y.sum()}, {weight})[0];
  };
  const auto net = reprise::graphed<Tensor>(body);
  Tensor earlier;
  Tensor expected;
  const auto call = [&](int number) {
    const Tensor x = sample({4, 8}, number, at::kCUDA);
    const Tensor result = or_throw(net(x));
    if (earlier.defined()) CHECK(same(gradient(earlier), expected));
    earlier = result;
    expected = gradient(body(x));
  };
  CHECK_GT(call_until_final(net, call), 0);
}

GPU_TEST("under fast numerics, a call has either eager's bits or those of the final graphs") {
  const test::InSteps steps;
  const at::NoGradGuard no_grad;
  const Tensor weight = sample({96, 96}, 1, at::kCUDA) / 9;
  const auto half = [&](const Tensor& x) { return at::linear(x, weight).tanh().softmax(1) * 30; };
  const auto body = [&](const Tensor& x) {
    const Tensor hidden = half(half(x));
    return hidden.sum().item<float>() > 0 ? half(hidden.cos()) : hidden;
  };
  const auto net = reprise::graphed<Tensor>(
      body, {.capture = {.numerics = reprise::Numerics::fast, .freeze = true}});
  const Tensor x = sample({8, 96}, 2, at::kCUDA);
  std::vector<Tensor> results{body(x)};
  const auto call = [&](int) {
    if (const Tensor result = or_throw(net(x)); !same(result, results.back()))
      results.push_back(result);
  };
  CHECK_GT(call_until_final(net, call), 0);
  CHECK(net.report()->fast);
  CHECK_EQ(results.size(), 2);
}

GPU_TEST("threads that call at once all get eager's bits while the graphs are replaced") {
  const test::InSteps steps;
  const auto body = [](const Tensor& x) { return chain(x, 12).cumsum(1); };
  const auto net = reprise::graphed<Tensor>(body, {.instances = 2});
  test::on_threads(4, [&](int index) {
    call_until_final(net, [&](int number) {
      const Tensor x = sample({4 + (index % 2), 8}, number, at::kCUDA);
      CHECK(same(or_throw(net(x)), body(x)));
    });
  });
}

GPU_TEST("a plain graph goes on serving if its optimized one cannot be captured") {
  const test::InSteps steps;
  bool refuses = false;
  const auto body = [&](const Tensor& x) {
    TORCH_CHECK(!refuses || !test::capturing(), "not again");
    return chain(x, 13);
  };
  const auto net = reprise::graphed<Tensor>(body, test::snapshot());
  const Tensor x = sample({4, 8}, 1, at::kCUDA);
  for (; !is_final(net); refuses = true) CHECK(same(or_throw(net(x)), chain(x, 13)));
  const std::size_t replays = net.stats().replays;
  CHECK(same(or_throw(net(x)), chain(x, 13)));
  CHECK_EQ(net.stats().replays, replays + 1);
  CHECK_NE(c10::str(*net.report()).find("not again"), std::string::npos);
}

GPU_TEST("a snapshot is not replaced by the graph of a body that has changed") {
  const test::InSteps steps;
  double factor = 2;
  const auto net = reprise::graphed<Tensor>([&](const Tensor& x) { return chain(x, 14) * factor; },
                                            test::snapshot());
  const Tensor x = sample({4, 8}, 1, at::kCUDA);
  for (; !is_final(net); factor = 3) or_throw(net(x));
  CHECK(same(or_throw(net(x)), chain(x, 14) * 2));
}

ISOLATED_GPU_TEST("the first calls of a process do not wait for reprise's own kernels") {
  const test::InSteps steps;
  const auto straight = [](const Tensor& x) { return x.cumsum(0); };
  const auto looping = [](const Tensor& x) {
    const auto is_small = [](const Tensor& y) { return y.sum() < 1000; };
    return reprise::while_loop(is_small, [](const Tensor& y) { return y * 2; }, x, 100);
  };
  const Tensor x = at::ones({8}, test::gpu());
  const Tensor sums = straight(x);
  const Tensor doubled = looping(x);

  // While all workers are held up, a call that waited for one would never return.
  auto gate = std::make_unique<std::promise<void>>();
  const std::shared_future<void> opened = gate->get_future();
  for (std::size_t i = 0; i < reprise::detail::Background::workers(); ++i)
    reprise::detail::Background::get().post([opened] { opened.wait(); });
  const auto plain = reprise::graphed<Tensor>(straight, {.capture = {.fuse = false}});
  const auto followed = reprise::graphed<Tensor>(looping, test::following());
  for (int i = 0; i < 40; ++i) {
    CHECK(same(or_throw(plain(x)), sums));
    CHECK(same(or_throw(followed(x)), doubled));
  }
  CHECK_GT(plain.stats().replays, 30);
  CHECK_FALSE(plain.report()->staging_kernels);
  CHECK_EQ(followed.stats().eager.early, 40);

  gate.reset();
  call_until_final(plain, [&](int) { CHECK(same(or_throw(plain(x)), sums)); });
  CHECK(plain.report()->staging_kernels);
  call_until_final(followed, [&](int) { CHECK(same(or_throw(followed(x)), doubled)); });
  CHECK_EQ(followed.report()->loops, 1);
}

GPU_TEST("an entry of another model of card is not found") {
  const reprise::detail::Platform here{c10::Device{at::kCUDA, 0}};
  const std::string machine = reprise::detail::describe_machine(0);
  CHECK_NE(machine.find(at::cuda::getDeviceProperties(0)->name), std::string::npos);
  reprise::detail::Platform other = here;
  other.identity = reprise::detail::checksum_of("another card");
  reprise::detail::kernel_store().keep(other.key<int>("tuning", 1), 7);
  CHECK_FALSE(reprise::detail::kernel_store().find(here.key<int>("tuning", 1)));
}

#endif

}  // namespace steps_test
