// The models that are trained. tools/benchmark/twins.py has each in Python, with the same random
// draws.
#pragma once

#include <torch/torch.h>

#include <string>

#include "training_loop.hpp"

namespace bench {

namespace nn = torch::nn;

inline nn::Sequential small_mlp() {
  nn::Sequential model;
  for (int layer = 0; layer < 8; ++layer) {
    model->push_back(nn::Linear{256, 256});
    model->push_back(nn::GELU{});
  }
  return model;
}

inline nn::Sequential transformer() {
  nn::Sequential model;
  for (int layer = 0; layer < 4; ++layer) {
    model->push_back(nn::TransformerEncoderLayer{
        nn::TransformerEncoderLayerOptions{256, 4}.dim_feedforward(1024)});
  }
  return model;
}

inline nn::Sequential conv_norm(std::int64_t in, std::int64_t out, std::int64_t size,
                                std::int64_t stride) {
  return nn::Sequential{
      nn::Conv2d{nn::Conv2dOptions{in, out, size}.stride(stride).padding(size / 2).bias(false)},
      nn::BatchNorm2d{out}};
}

struct BasicBlock : nn::Module {
  BasicBlock(std::int64_t in, std::int64_t out)
      : first(register_module("first", conv_norm(in, out, 3, out / in))),
        second(register_module("second", conv_norm(out, out, 3, 1))) {
    if (in != out) shortcut = register_module("shortcut", conv_norm(in, out, 1, 2));
  }

  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor y = second->forward(first->forward(x).relu_());
    return y.add_(shortcut ? shortcut->forward(x) : x).relu_();
  }

  nn::Sequential first, second, shortcut{nullptr};
};

inline nn::Sequential resnet18() {
  nn::Sequential model = conv_norm(3, 64, 7, 2);
  model->push_back(nn::ReLU{nn::ReLUOptions{true}});
  model->push_back(nn::MaxPool2d{nn::MaxPool2dOptions{3}.stride(2).padding(1)});
  std::int64_t width = 64;
  for (const std::int64_t next : {64, 64, 128, 128, 256, 256, 512, 512}) {
    model->push_back(std::make_shared<BasicBlock>(width, next));
    width = next;
  }
  model->push_back(nn::AdaptiveAvgPool2d{1});
  model->push_back(nn::Flatten{});
  model->push_back(nn::Linear{512, 1000});
  return model;
}

inline nn::Sequential model_named(const std::string& name) {
  TORCH_CHECK(name == "mlp" || name == "transformer" || name == "resnet18", "no model ", name);
  nn::Sequential model = name == "mlp"           ? small_mlp()
                         : name == "transformer" ? transformer()
                                                 : resnet18();
  model->to(at::kCUDA);
  draw_weights(*model);
  return model;
}

inline Tensors random_batch(const std::string& name) {
  if (name == "resnet18") {
    return {at::randn({8, 3, 224, 224}, at::kCUDA),
            at::randint(1000, {8}, at::device(at::kCUDA).dtype(at::kLong))};
  }
  using Shape = std::vector<int64_t>;
  const Shape shape = name == "mlp" ? Shape{64, 256} : Shape{64, 8, 256};
  return {at::randn(shape, at::kCUDA), at::randn(shape, at::kCUDA)};
}

inline at::Tensor loss_of(nn::Sequential model, const Tensors& batch) {
  const at::Tensor out = model->forward(batch[0]);
  return batch[1].is_floating_point() ? at::mse_loss(out, batch[1])
                                      : at::cross_entropy_loss(out, batch[1]);
}

}  // namespace bench
