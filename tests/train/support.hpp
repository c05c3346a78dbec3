#pragma once

#include <torch/torch.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <sstream>
#include <string>
#include <vector>

#include "reprise/train.hpp"

/// A promise that holds eagerly on the CPU and through graphs on the GPU.
#define ON_BOTH_DEVICES(function, name)                 \
  void function(at::Device device);                     \
  TEST_CASE(name) { function(at::kCPU); }               \
  GPU_TEST(name " on the GPU") { function(at::kCUDA); } \
  void function(at::Device device)

namespace train_support {

struct Batch {
  at::Tensor x, y;
};

/// The same numbers on every device, without touching the default generators.
inline Batch batch_number(int number, at::Device device, std::int64_t rows = 16) {
  auto generator = at::make_generator<at::CPUGeneratorImpl>(1000 + number);
  const at::Tensor x = at::randn({rows, 8}, generator);
  return {x.to(device), (x.narrow(1, 0, 4).sin() + x.narrow(1, 4, 4)).to(device)};
}

/// Seeds the default generators, so two models made in turn start equal and draw the same masks.
inline torch::nn::Sequential make_model(at::Device device, bool stateful = true, int seed = 7) {
  torch::manual_seed(seed);
  torch::nn::Sequential model;
  // A bias before BatchNorm has only rounding noise for a gradient, which Adam would amplify.
  model->push_back(torch::nn::Linear(torch::nn::LinearOptions(8, 32).bias(!stateful)));
  if (stateful) model->push_back(torch::nn::BatchNorm1d(32));
  model->push_back(torch::nn::Tanh());
  if (stateful) model->push_back(torch::nn::Dropout(0.2));
  model->push_back(torch::nn::Linear(32, 4));
  model->to(device);
  return model;
}

inline auto loss_of(torch::nn::Sequential model) {
  return [model](const Batch& batch) mutable {
    return at::mse_loss(model->forward(batch.x), batch.y);
  };
}

/// The step as it is written without this library.
inline at::Tensor eager_step(const torch::nn::Sequential& model, torch::optim::Optimizer& optimizer,
                             const Batch& batch, double clip_norm = 0) {
  optimizer.zero_grad();
  const at::Tensor loss = loss_of(model)(batch);
  loss.backward();
  if (clip_norm > 0) torch::nn::utils::clip_grad_norm_(model->parameters(), clip_norm);
  optimizer.step();
  return loss.detach();
}

/// The largest difference between two lists of tensors; infinite if there is a NaN.
inline double distance(const std::vector<at::Tensor>& a, const std::vector<at::Tensor>& b) {
  double largest = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const auto gap = (a[i].cpu() - b.at(i).cpu()).abs().max().item<double>();
    largest = std::isnan(gap) ? std::numeric_limits<double>::infinity() : std::max(largest, gap);
  }
  return largest;
}

inline double distance(const torch::nn::Sequential& a, const torch::nn::Sequential& b) {
  return std::max(distance(a->parameters(), b->parameters()), distance(a->buffers(), b->buffers()));
}

template <class T>
std::string saved(const T& value) {
  std::ostringstream out;
  torch::save(value, out);
  return out.str();
}

template <class T>
void restore(T& value, const std::string& bytes) {
  torch::load(value, bytes.data(), bytes.size());
}

/// Calls `check.template operator()<Ours, Stock>(name, options)` for each optimizer and option.
template <class Check>
void for_each_optimizer(Check check) {
  namespace optim = torch::optim;
  const auto sgd = [&](const char* name, const optim::SGDOptions& options) {
    check.template operator()<reprise::SGD, optim::SGD>(name, options);
  };
  sgd("SGD", optim::SGDOptions(0.05).weight_decay(0.01));
  sgd("momentum", optim::SGDOptions(0.02).momentum(0.9));
  sgd("dampening", optim::SGDOptions(0.05).momentum(0.9).dampening(0.5).weight_decay(0.01));
  sgd("Nesterov", optim::SGDOptions(0.02).momentum(0.9).nesterov(true));
  for (const bool amsgrad : {false, true}) {
    check.template operator()<reprise::Adam, optim::Adam>(
        amsgrad ? "Adam with AMSGrad" : "Adam",
        optim::AdamOptions(0.005).weight_decay(amsgrad ? 0.01 : 0).amsgrad(amsgrad));
    check.template operator()<reprise::AdamW, optim::AdamW>(
        amsgrad ? "AdamW with AMSGrad" : "AdamW",
        optim::AdamWOptions(0.005).betas({0.8, 0.95}).weight_decay(0.1).amsgrad(amsgrad));
  }
}

/// The first parameter in a group of its own, with twice the learning rate.
template <class Options>
std::vector<torch::optim::OptimizerParamGroup> two_groups(const torch::nn::Sequential& model,
                                                          const Options& options) {
  const std::vector<at::Tensor> all = model->parameters();
  auto faster = std::make_unique<Options>(options);
  faster->lr(2 * options.lr());
  std::vector<torch::optim::OptimizerParamGroup> groups;
  groups.emplace_back(std::vector{all.front()}, std::move(faster));
  groups.emplace_back(std::vector(all.begin() + 1, all.end()));
  return groups;
}

/// A loop that is a template over `Plain` and `Reprise` is its own eager twin.
struct Plain {
  using SGD = torch::optim::SGD;
  using Adam = torch::optim::Adam;

  template <class In>
  static auto graphed(auto body) {
    return body;
  }

  template <class In>
  static auto train_step(auto loss, torch::optim::Optimizer& optimizer,
                         const reprise::TrainOptions& options = {}) {
    return [loss, &optimizer, clip_norm = options.clip_norm](const In& in) mutable {
      optimizer.zero_grad();
      auto out = loss(in);
      if constexpr (requires { out.loss; }) {
        out.loss.backward();
      } else {
        out.backward();
      }
      const std::vector<at::Tensor>& params = optimizer.param_groups()[0].params();
      if (clip_norm) torch::nn::utils::clip_grad_norm_(params, *clip_norm);
      optimizer.step();
      return out;
    };
  }

  static auto call(auto& step, const auto& in) { return step(in); }
};

struct Reprise {
  using SGD = reprise::SGD;
  using Adam = reprise::Adam;

  template <class In>
  static auto graphed(auto body) {
    return reprise::graphed<In>(body);
  }

  template <class In>
  static auto train_step(auto loss, torch::optim::Optimizer& optimizer,
                         const reprise::TrainOptions& options = {}) {
    return reprise::train_step<In>(loss, optimizer, options);
  }

  static auto call(auto& step, const auto& in) { return reprise::or_throw(step(in)); }
};

}  // namespace train_support
