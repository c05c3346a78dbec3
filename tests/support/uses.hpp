#pragma once

// The form of a table of everyday libtorch code. The rows are in uses_nn.hpp and uses_tensor.hpp.

#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>
#include <torch/types.h>

#include <cstdint>
#include <functional>
#include <string>
#include <tuple>
#include <vector>

namespace test::everyday {

using at::Tensor;
using Tensors = std::vector<Tensor>;

/// A use whose modules and tensors have been made.
struct Instance {
  std::function<Tensors(const Tensor&)> body{};
  Tensors parameters{};
  Tensors buffers{};
};

struct Use {
  std::string name;
  /// Of the input, which is float and is not written.
  std::vector<std::int64_t> shape;
  Instance (*make)(c10::Device);
};

using Uses = std::vector<Use>;

inline Instance placed(torch::nn::Module& module, c10::Device device) {
  module.to(device);
  return {.parameters = module.parameters(), .buffers = module.buffers()};
}

template <class Impl>
Instance placed(torch::nn::ModuleHolder<Impl>& module, c10::Device device) {
  return placed(*module, device);
}

inline Instance placed(Tensor& tensor, c10::Device device) {
  tensor = tensor.to(device);
  return {.buffers = {tensor}};
}

inline Tensors listed(Tensors tensors) { return tensors; }

template <class... More>
Tensors listed(const Tensor& first, const More&... more) {
  return {first, more...};
}

template <class... Each>
Tensors listed(const std::tuple<Each...>& tensors) {
  return std::apply([](const Each&... each) { return Tensors{each...}; }, tensors);
}

#define EVERYDAY_SHAPE(...) {__VA_ARGS__}

/// A row: its name, the shape of `x` in parentheses, and the results.
#define USE_OF(name, shape, ...)                                                                   \
  Use {                                                                                            \
    name, EVERYDAY_SHAPE shape,                                                                    \
        [](c10::Device) { return Instance{+[](const Tensor& x) { return listed(__VA_ARGS__); }}; } \
  }

/// A row that also has `m`: a module or a tensor, which is made once and moved to the device.
#define USE_WITH(name, shape, outside, ...)                                         \
  Use {                                                                             \
    name, EVERYDAY_SHAPE shape, [](c10::Device device) {                            \
      auto m = outside;                                                             \
      Instance instance = placed(m, device);                                        \
      instance.body = [m](const Tensor& x) mutable { return listed(__VA_ARGS__); }; \
      return instance;                                                              \
    }                                                                               \
  }

/// Integers below `count` that change with `x`, as tokens and labels do.
inline Tensor ids(const Tensor& x, std::int64_t count) {
  return (x.detach().abs() * 1000).to(at::kLong).remainder(count);
}

/// A class for each row of `x`, of as many as it has columns.
inline Tensor labels(const Tensor& x) { return ids(x.select(1, 0), x.size(1)); }

/// The weights differ, as the plain sum of a softmax or of a norm's result has no gradient.
inline Tensor weighted_sum(const Tensor& result) {
  const Tensor real = result.is_complex() ? at::view_as_real(result.resolve_conj()) : result;
  return (real.flatten() * at::arange(real.numel(), real.options()).cos()).sum();
}

/// The body's results, and then the gradients for each parameter and for the input.
inline Tensors with_gradients(const Instance& instance, const Tensor& x) {
  Tensors leaves = instance.parameters;
  leaves.push_back(x.detach().requires_grad_());
  Tensors results = instance.body(leaves.back());
  Tensor loss;
  for (Tensor& result : results) {
    if (!result.requires_grad()) continue;
    loss = loss.defined() ? loss + weighted_sum(result) : weighted_sum(result);
    result = result.detach();
  }
  const Tensors gradients = torch::autograd::grad({loss}, leaves, {}, /*retain_graph=*/false,
                                                  /*create_graph=*/false, /*allow_unused=*/true);
  for (std::size_t i = 0; i < leaves.size(); ++i)
    results.push_back(gradients[i].defined() ? gradients[i] : at::zeros_like(leaves[i]));
  return results;
}

}  // namespace test::everyday
