#include "reprise/reprise.hpp"
#include "train/support.hpp"

#if REPRISE_HAS_CUDA
#include <ATen/cuda/CUDAGraph.h>
#endif

#include "support/test.hpp"

namespace optimizers_test {

using namespace train_support;
namespace optim = torch::optim;

static_assert(std::is_base_of_v<optim::Adam, reprise::Adam>);
static_assert(std::is_move_constructible_v<reprise::AdamW>);
static_assert(!std::is_copy_constructible_v<reprise::SGD>);

template <class F>
reprise::Result<void> outcome(F work) {
  return reprise::detail::attempt(reprise::Errc::body_threw, "libtorch threw", work);
}

void check_eager_tracking(at::Device device) {
  for_each_optimizer([&]<class Ours, class Stock>(std::string name, const auto& options) {
    INFO(name);
    const auto train = [&]<class Optimizer>() {
      auto model = make_model(device);
      Optimizer optimizer{two_groups(model, options), options};
      optim::StepLR schedule{optimizer, 40, 0.5};
      for (int i = 0; i < 200; ++i) {
        eager_step(model, optimizer, batch_number(i, device));
        schedule.step();
      }
      return model;
    };
    CHECK_LT(distance(train.template operator()<Ours>(), train.template operator()<Stock>()), 2e-4);
  });
}

TEST_CASE("each optimizer tracks the stock one for 200 eager steps") {
  check_eager_tracking(at::kCPU);
}
GPU_TEST("each optimizer tracks the stock one for 200 eager steps on the GPU") {
  check_eager_tracking(at::kCUDA);
}

void check_awkward_parameters(at::Device device) {
  for_each_optimizer([&]<class Ours, class Stock>(std::string name, const auto& options) {
    INFO(name);
    const auto train = [&]<class Optimizer>() {
      torch::manual_seed(1);
      const auto on = at::device(device);
      const at::Tensor tied = at::randn({40}, on);
      const at::Tensor late = at::randn({5}, on);
      const at::Tensor unused = at::randn({5}, on);
      std::vector<at::Tensor> params{
          at::randn({4, 6, 3, 3}, on).contiguous(at::MemoryFormat::ChannelsLast),
          at::randn({6, 10}, on).slice(1, 0, 10, 2),
          at::randn({3, 7}, on).t(),
          at::randn({9}, on.dtype(at::kDouble)),
          at::randn({}, on),
          tied,
          tied,
          late,
          unused};
      Optimizer optimizer{params, options};
      for (int i = 0; i < 8; ++i) {
        for (at::Tensor& param : params) {
          if (param.is_same(unused) || (param.is_same(late) && i < 3)) continue;
          param.mutable_grad() = at::randn(param.sizes(), param.options());
        }
        optimizer.step();
      }
      CHECK_EQ(optimizer.state().count(unused.unsafeGetTensorImpl()), 0);
      return params;
    };
    CHECK_LT(distance(train.template operator()<Ours>(), train.template operator()<Stock>()), 1e-5);
  });
}

TEST_CASE("strided and tied and late and unused parameters are stepped as by the stock optimizer") {
  check_awkward_parameters(at::kCPU);
}
GPU_TEST("awkward parameters are stepped as by the stock optimizer on the GPU") {
  check_awkward_parameters(at::kCUDA);
}

TEST_CASE("SGD takes bfloat16 and complex and empty parameters and sparse gradients") {
  std::vector<at::Tensor> params{at::ones({100}, at::kBFloat16), at::ones({3}, at::kComplexFloat),
                                 at::ones({4}), at::ones({0})};
  for (at::Tensor& param : params) param.mutable_grad() = at::ones_like(param);
  params[2].mutable_grad() = at::ones({4}).to_sparse();
  reprise::SGD optimizer{params, optim::SGDOptions(0.25).momentum(0.5)};
  optimizer.step();
  optimizer.step();
  for (const at::Tensor& param : params) CHECK(at::equal(param, at::full_like(param, 0.375)));
}

TEST_CASE("an optimizer runs its closure and survives a move and a change of dtype") {
  auto model = make_model(at::kCPU, false);
  auto reference = make_model(at::kCPU, false);
  reprise::Adam first{model->parameters()};
  optim::Adam stock{reference->parameters()};
  const Batch batch = batch_number(0, at::kCPU);
  const at::Tensor loss = first.step([&] {
    at::Tensor value = loss_of(model)(batch);
    value.backward();
    return value;
  });
  CHECK(test::close(loss, eager_step(reference, stock, batch)));
  reprise::Adam second = std::move(first);
  second.zero_grad();
  model->to(at::kDouble);
  eager_step(model, second, {batch.x.to(at::kDouble), batch.y.to(at::kDouble)});
  eager_step(reference, stock, batch);
  CHECK_LT(distance(model, reference), 1e-6);
}

TEST_CASE("checkpoints pass between these optimizers and the stock ones in both directions") {
  for_each_optimizer([&]<class Ours, class Stock>(std::string name, const auto& options) {
    INFO(name);
    // Ten steps with `Before`, then ten with an `After` that was made with another rate.
    const auto train = [&]<class Before, class After>() {
      auto model = make_model(at::kCPU, false);
      Before before{two_groups(model, options), options};
      for (int i = 0; i < 10; ++i) eager_step(model, before, batch_number(i, at::kCPU));
      auto resumed = make_model(at::kCPU, false, 99);
      After after{two_groups(resumed, options), options};
      after.param_groups()[1].options().set_lr(0.7);
      restore(resumed, saved(model));
      restore(after, saved(before));
      for (int i = 10; i < 20; ++i) {
        eager_step(model, before, batch_number(i, at::kCPU));
        eager_step(resumed, after, batch_number(i, at::kCPU));
      }
      return distance(model, resumed);
    };
    CHECK_EQ((train.template operator()<Ours, Ours>()), 0);
    CHECK_LT((train.template operator()<Ours, Stock>()), 1e-5);
    CHECK_LT((train.template operator()<Stock, Ours>()), 1e-5);
  });
}

TEST_CASE("a checkpoint from before the first step resets the state") {
  const auto options = optim::SGDOptions(0.1).momentum(0.9).dampening(0.5);
  auto model = make_model(at::kCPU, false);
  reprise::SGD optimizer{model->parameters(), options};
  REQUIRE(optimizer.prepare());
  const std::string weights = saved(model);
  const std::string untouched = saved(optimizer);
  eager_step(model, optimizer, batch_number(0, at::kCPU));
  restore(model, weights);
  restore(optimizer, untouched);

  auto reference = make_model(at::kCPU, false);
  optim::SGD stock{reference->parameters(), options};
  restore(stock, untouched);
  CHECK(stock.state().empty());
  eager_step(model, optimizer, batch_number(1, at::kCPU));
  eager_step(reference, stock, batch_number(1, at::kCPU));
  CHECK_LT(distance(model, reference), 1e-6);
}

TEST_CASE("a wrong or cut-off checkpoint is refused and changes nothing") {
  auto model = make_model(at::kCPU, false);
  auto twin = make_model(at::kCPU, false);
  reprise::Adam optimizer{model->parameters()};
  reprise::Adam untouched{twin->parameters()};
  const auto step_both = [&](int i) {
    eager_step(model, optimizer, batch_number(i, at::kCPU));
    eager_step(twin, untouched, batch_number(i, at::kCPU));
  };
  step_both(0);
  const auto load = [&](const std::string& bytes) {
    return outcome([&] { restore(optimizer, bytes); });
  };
  const auto stepped = [](auto&& other) {
    for (at::Tensor& param : other.param_groups()[0].params()) {
      param.mutable_grad() = at::ones_like(param);
    }
    other.step();
    return saved(other);
  };
  std::vector<at::Tensor> others = make_model(at::kCPU, false)->parameters();

  CHECK_ERROR(load(saved(model)), invalid_argument, "holds no optimizer");
  CHECK_ERROR(load(stepped(optim::SGD{others, optim::SGDOptions(1).momentum(0.5)})),
              invalid_argument, "not that of this Adam");
  others.back() = at::zeros({5});
  const std::string misshapen = stepped(optim::Adam{others, optim::AdamOptions(0.5)});
  CHECK_ERROR(load(misshapen), invalid_argument, "parameter 3 of group 0", "[4]", "[5]");
  others.pop_back();
  CHECK_ERROR(load(stepped(optim::Adam{others})), invalid_argument, "different size");
  CHECK_FALSE(load(misshapen.substr(0, misshapen.size() / 2)));

  step_both(1);
  CHECK_EQ(distance(model, twin), 0);
}

GPU_TEST("an optimizer stepped inside a plain capture follows its learning rate") {
  for_each_optimizer([&]<class Ours, class Stock>(std::string name, const auto& options) {
    INFO(name);
    auto model = make_model(at::kCUDA, false);
    auto reference = make_model(at::kCUDA, false);
    Ours optimizer{model->parameters(), options};
    Stock stock{reference->parameters(), options};
    auto exec = reprise::or_throw(
        reprise::capture([&](const Batch& batch) { return eager_step(model, optimizer, batch); },
                         batch_number(0, at::kCUDA)));
    CHECK_EQ(distance(model, reference), 0);
    for (int i = 0; i < 30; ++i) {
      optimizer.param_groups()[0].options().set_lr(options.lr() / (1 + i));
      stock.param_groups()[0].options().set_lr(options.lr() / (1 + i));
      reprise::or_throw(exec(batch_number(i, at::kCUDA)));
      eager_step(reference, stock, batch_number(i, at::kCUDA));
    }
    CHECK_LT(distance(model, reference), 1e-4);

    optimizer.param_groups()[0].params().pop_back();
    CHECK_ERROR(exec(batch_number(0, at::kCUDA)), stale_tensor, "parameters");
  });
}

#if REPRISE_HAS_CUDA
ISOLATED_GPU_TEST("an optimizer stepped in a hand-written graph counts its steps") {
  const c10::cuda::CUDAStreamGuard on_side{c10::cuda::getStreamFromPool()};
  at::Tensor param = at::ones({100}, test::gpu()).requires_grad_();
  at::Tensor reference = at::ones({100}, test::gpu()).requires_grad_();
  param.mutable_grad() = at::zeros_like(param);
  reference.mutable_grad() = param.grad();
  reprise::Adam optimizer{std::vector{param}};
  optim::Adam stock{std::vector{reference}};
  REQUIRE(optimizer.prepare());
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  optimizer.step();
  graph.capture_end();
  for (int i = 0; i < 50; ++i) {
    param.mutable_grad().normal_();
    optimizer.param_groups()[0].options().set_lr(0.01 / (1 + i));
    stock.param_groups()[0].options().set_lr(0.01 / (1 + i));
    REQUIRE(optimizer.prepare());
    graph.replay();
    stock.step();
  }
  CHECK(test::close(param, reference));
}
#endif

}  // namespace optimizers_test
