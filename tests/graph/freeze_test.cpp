// Work that is done ahead for weights, and how it follows their updates.

#include <ATen/autocast_mode.h>
#include <torch/torch.h>

#include <string>
#include <vector>

#include "reprise/train.hpp"
#include "support/gpu.hpp"

#if REPRISE_HAS_CUDA
namespace freeze_test {

using at::Tensor;
using reprise::or_throw;
using test::captured;
using test::gpu;
using Tensors = std::vector<Tensor>;

const reprise::CaptureOptions frozen{.freeze = true};
const reprise::CaptureOptions fastest{.numerics = reprise::Numerics::fast, .freeze = true};

GPU_TEST("work on weights alone runs ahead with eager's bits and follows updates in place") {
  const Tensor first = at::randn({48, 32}, gpu());
  const Tensor second = at::randn({16, 32}, gpu());
  const Tensor unused = at::randn({4096}, gpu());
  const auto body = [&](const Tensor& x) {
    const Tensor joined = at::cat({first, second}).cumsum(1).to(at::kHalf);
    return at::linear(x.to(at::kHalf), joined) + (unused * x[0][0]).sum();
  };
  const Tensor x = at::randn({8, 32}, gpu());
  auto exec = captured(body, x, frozen);
  INFO(c10::str(exec.report()));
  CHECK_EQ(exec.report().frozen_operators, 3);
  CHECK_LT(exec.report().nodes, captured(body, x).report().nodes);
  CHECK_NE(c10::str(exec.report()).find("frozen:   3 operators"), std::string::npos);
  for (int i = 0; i < 4; ++i) {
    CHECK(or_throw(exec(x)).equal(body(x)));
    CHECK(or_throw(exec(x * 2)).equal(body(x * 2)));
    (i % 2 == 0 ? first : second.select(0, 3)).add_(0.5);
  }
  exec.inputs().copy_(x);
  or_throw(exec.replay());
  CHECK(exec.outputs().equal(body(x)));
}

GPU_TEST("updates by other graphs and by a training step are noticed") {
  torch::nn::Linear layer{32, 32};
  layer->to(at::kCUDA);
  const auto infer = [&](const Tensor& x) {
    const at::NoGradGuard no_grad;
    at::autocast::set_autocast_enabled(at::kCUDA, true);
    const auto off = reprise::detail::finally([] {
      at::autocast::set_autocast_enabled(at::kCUDA, false);
      at::autocast::clear_cache();
    });
    return layer(x);
  };
  const Tensor x = at::randn({8, 32}, gpu());
  auto net = reprise::graphed<Tensor>(infer, {.capture = frozen});
  or_throw(net.prepare({x}));
  CHECK_EQ(net.report().value().frozen_operators, 2);

  auto shrink = captured(
      [&](const Tensor& by) {
        const at::NoGradGuard no_grad;
        return layer->weight.mul_(by).sum();
      },
      at::full({}, 0.5, gpu()));
  reprise::AdamW optimizer{layer->parameters(), torch::optim::AdamWOptions{0.1}};
  auto step = reprise::train_step<Tensor>(
      [&](const Tensor& in) { return layer(in).square().mean(); }, optimizer);
  for (int i = 0; i < 10; ++i) {
    const Tensor before = or_throw(net(x));
    or_throw(i % 2 == 0 ? step(x) : shrink(at::full({}, 0.9, gpu())));
    CHECK(or_throw(net(x)).equal(infer(x)));
    CHECK_FALSE(infer(x).equal(before));
  }
  CHECK_EQ(step.stats().captures, 1);
  CHECK_EQ(net.stats().captures, 1);
}

GPU_TEST("eager steps of reprise's optimizers are noticed") {
  const Tensor weight = at::randn({64}, gpu()).requires_grad_();
  const Tensor x = at::randn({64}, gpu());
  const auto body = [&](const Tensor& in) { return weight.detach().exp() * in; };
  auto exec = captured(body, x, frozen);
  CHECK_EQ(exec.report().frozen_operators, 1);
  weight.sum().backward();
  const auto check = [&](auto optimizer) {
    const Tensor before = or_throw(exec(x));
    optimizer.step();
    CHECK_FALSE(body(x).equal(before));
    CHECK(or_throw(exec(x)).equal(body(x)));
  };
  check(reprise::SGD{{weight}, torch::optim::SGDOptions{0.1}});
  check(reprise::SGD{{weight}, torch::optim::SGDOptions{0.1}.momentum(0.9)});
  check(reprise::Adam{{weight}, torch::optim::AdamOptions{0.1}});
  check(reprise::AdamW{{weight}, torch::optim::AdamWOptions{0.1}});
}

GPU_TEST("writes that leave the version of a weight alone are noticed") {
  const Tensor flat = at::ones({128}, gpu());
  const Tensor weight = at::empty({0}, gpu()).set_(flat.storage(), 64, {64}, {1});
  const auto body = [&](const Tensor& x) { return x * (weight * 2); };
  const Tensor x = at::ones({64}, gpu());
  auto exec = captured(body, x, frozen);
  REQUIRE_EQ(exec.report().frozen_operators, 1);

  const Tensor parameter = weight.variable_data().requires_grad_();
  parameter.mutable_grad() = at::ones_like(weight);
  torch::optim::SGD optimizer{{parameter}, 0.25};
  auto other = captured([&](const Tensor& in) { flat.slice(0, 64).add_(in); }, x);
  const std::vector<std::function<void()>> writes{
      [&] { at::_foreach_lerp_({weight}, {weight * 9}, 0.5); },
      [&] { flat.mul_(3); },
      [&] { optimizer.step(); },
      [&] { at::from_blob(weight.data_ptr(), {8}, gpu()).add_(1); },
      [&] { test::on_another_thread([&] { return flat.sub_(2).sum().item<float>(); }); },
      [&] {
        at::batch_norm(at::randn({5, 64}, gpu()), {}, {}, weight, x.clone(), true, 0.5, 1e-5, true);
      },
      [&] { or_throw(other(x)); },
  };
  for (std::size_t i = 0; i < writes.size(); ++i) {
    const Tensor before = or_throw(exec(x));
    writes[i]();
    CHECK_MESSAGE(or_throw(exec(x)).equal(body(x)), "write ", i);
    CHECK_FALSE_MESSAGE(before.equal(body(x)), "write ", i);
  }
}

GPU_TEST("indices that the body makes are not kept alive by freezing") {
  const Tensor table = at::randn({32, 8}, gpu());
  const auto body = [&](const Tensor& in) {
    return table.index({at::arange(4, gpu(at::kLong))}) + in;
  };
  const Tensor x = at::randn({8}, gpu());
  auto exec = captured(body, x, frozen);
  CHECK(or_throw(exec(x)).equal(body(x)));
}

GPU_TEST("what only looks constant is done in every call") {
  const Tensor weight = at::randn({64}, gpu());
  const Tensor large = at::randn({4096}, gpu());
  const Tensor counter = at::zeros({64}, gpu());
  const auto body = [&](const Tensor& x) {
    const Tensor sum = weight.clone().add_(x);
    const Tensor twice = weight * 2;
    const Tensor early = twice * x;
    return Tensors{sum,
                   early + twice.add_(1),
                   at::dropout(weight, 0.5, true) + x,
                   at::randn_like(weight) + x,
                   counter.add_(1).sqrt() + x,
                   weight.exp(),
                   large * x[0]};
  };
  const Tensor x = at::randn({64}, gpu());
  auto exec = captured(body, x, frozen);
  for (int i = 0; i < 3; ++i) {
    at::manual_seed(i);
    const Tensors own = or_throw(exec(x));
    exec.outputs()[5].zero_();
    counter.sub_(1);
    at::manual_seed(i);
    CHECK(std::ranges::equal(own, body(x), test::same));
  }
  CHECK_EQ(exec.report().frozen_operators, 0);
}

GPU_TEST("nothing is frozen where no version would tell of a write") {
  const Tensor x = at::randn({64}, gpu());
  const Tensor weight = at::randn({64}, gpu());
  auto raw = captured(
      [&](const Tensor& in) {
        const Tensor copy = at::empty_like(in);
        test::raw_copy(copy, in);
        return weight.exp() + copy;
      },
      x, frozen);
  CHECK_EQ(raw.report().frozen_operators, 0);
  CHECK_NE(c10::str(raw.report()).find("not frozen: a raw kernel"), std::string::npos);

  const c10::InferenceMode inference;
  const Tensor unversioned = at::randn({64}, gpu());
  const auto body = [&](const Tensor& in) { return unversioned.exp() + weight.exp() * in; };
  auto exec = captured(body, x, frozen);
  CHECK_EQ(exec.report().frozen_operators, 1);
  CHECK(or_throw(exec(x)).equal(body(x)));
  unversioned.add_(1);
  weight.add_(1);
  CHECK(or_throw(exec(x)).equal(body(x)));
}

ISOLATED_GPU_TEST("graphs share one copy of the weights in another layout and it follows updates") {
  const Tensor weight = at::randn({256, 256, 3, 3}, gpu()) / 48;
  const Tensor mean = at::randn({256}, gpu());
  const Tensor variance = at::rand({256}, gpu()) + 0.5;
  const auto body = [&](const Tensor& x) {
    Tensor y = x;
    for (int i = 0; i < 2; ++i)
      y = at::batch_norm(at::conv2d(y, weight, {}, 1, 1), variance, mean, mean, variance, false, 0,
                         1e-5, true)
              .relu();
    return y;
  };
  const Tensor x = at::randn({1, 256, 7, 7}, gpu());
  auto exec = captured(body, x, fastest);
  INFO(c10::str(exec.report()));
  CHECK_EQ(exec.report().frozen_weights, 1);
  CHECK_EQ(exec.report().frozen_bytes, weight.nbytes());

  const std::int64_t before = test::Memory::now().allocated;
  auto other = captured(body, x, fastest);
  CHECK_LT(test::Memory::now().allocated - before, weight.nbytes() / 2);
  for (int i = 0; i < 4; ++i) {
    CHECK(test::close(or_throw(i % 2 == 0 ? exec(x) : other(x)), body(x), 1e-2));
    weight.neg_();
    mean.add_(0.25);
  }
}

ISOLATED_GPU_TEST("a capture that fails after work on weights leaves the process whole") {
  const Tensor weight = at::randn({512, 512}, gpu());
  const auto body = [&](const Tensor& in) {
    const Tensor derived = weight.tanh();
    if (test::capturing()) (void)weight.mm(weight.narrow(0, 0, 3));
    return in.mm(derived);
  };
  const Tensor x = at::randn({16, 512}, gpu());
  CHECK_FALSE(reprise::capture(body, x, frozen).has_value());
  const test::Memory before = test::Memory::now();
  for (int i = 0; i < 8; ++i) CHECK_FALSE(reprise::capture(body, x, frozen).has_value());
  test::check_flat_since(before);
  test::check_process_is_whole();
}

ISOLATED_GPU_TEST("frozen graphs leave no memory behind") {
  const Tensor weight = at::randn({512, 512}, gpu());
  const Tensor x = at::randn({16, 512}, gpu());
  const auto once = [&] {
    auto exec = captured([&](const Tensor& in) { return in.mm(weight.tanh()); }, x, fastest);
    CHECK_EQ(exec.report().frozen_operators, 1);
  };
  once();
  const test::Memory before = test::Memory::now();
  for (int i = 0; i < 60; ++i) once();
  test::check_flat_since(before);
}

}  // namespace freeze_test
#endif
