// One training step with AdamW: eager, with forward and backward in a hand-written graph and
// libtorch's optimizer after it, and with train_step.

#include <torch/torch.h>

#include <functional>
#include <string>

#include "harness.hpp"
#include "reprise/train.hpp"

namespace {

namespace nn = torch::nn;

struct Batch {
  at::Tensor x, y;
};

nn::Sequential mlp() {
  nn::Sequential model;
  for (int layer = 0; layer < 8; ++layer) {
    model->push_back(nn::Linear{256, 256});
    model->push_back(nn::GELU{});
  }
  return model;
}

nn::Sequential transformer() {
  nn::Sequential model;
  for (int layer = 0; layer < 4; ++layer) {
    model->push_back(nn::TransformerEncoderLayer{
        nn::TransformerEncoderLayerOptions{256, 4}.dim_feedforward(1024)});
  }
  return model;
}

nn::Sequential conv_norm(std::int64_t in, std::int64_t out, std::int64_t size,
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

nn::Sequential resnet18() {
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

/// One contender's own copy of a workload. All copies start from the same weights.
template <class Optimizer>
struct Learner {
  explicit Learner(nn::Sequential (*make)())
      : model([&] {
          torch::manual_seed(0);
          nn::Sequential made = make();
          made->to(at::kCUDA);
          return made;
        }()),
        optimizer(model->parameters(), torch::optim::AdamWOptions(1e-4)) {}

  at::Tensor loss(const Batch& batch) {
    const at::Tensor out = model->forward(batch.x);
    return batch.y.is_floating_point() ? at::mse_loss(out, batch.y)
                                       : at::cross_entropy_loss(out, batch.y);
  }

  at::Tensor forward_and_backward(const Batch& batch) {
    optimizer.zero_grad();
    const at::Tensor value = loss(batch);
    value.backward();
    return value.detach();
  }

  nn::Sequential model;
  Optimizer optimizer;
};

void measure(bench::Suite& suite, const std::string& name, nn::Sequential (*make)(),
             const Batch& batch, double target) {
  Learner<torch::optim::AdamW> plain{make};
  const auto eager = [&] {
    at::Tensor loss = plain.forward_and_backward(batch);
    plain.optimizer.step();
    return loss;
  };

  Learner<torch::optim::AdamW> partial{make};
  bench::HandWritten graph{[&](const bench::Tensors& in) {
                             return bench::Tensors{partial.forward_and_backward({in[0], in[1]})};
                           },
                           {batch.x, batch.y}};
  const auto hand_written = [&] {
    at::Tensor loss = graph({batch.x, batch.y}).front();
    partial.optimizer.step();
    return loss;
  };

  Learner<reprise::AdamW> whole{make};
  auto step = reprise::train_step<Batch>([&](const Batch& in) { return whole.loss(in); },
                                         whole.optimizer, {.modules = {whole.model}});
  const auto ours = [&] { return reprise::or_throw(step(batch)); };

  // Beside the losses, how far each has fallen: that shows an update which is missing or wrong.
  const auto trajectory = [](const std::function<at::Tensor()>& contender) {
    torch::manual_seed(1);
    bench::Tensors losses;
    for (int i = 0; i < 4; ++i) losses.push_back(contender());
    return at::stack(losses);
  };
  const at::Tensor expected = trajectory(eager);
  const auto compare = [&](const char* who, const at::Tensor& found) {
    bench::require_close(who, {found}, {expected}, 1e-2);
    bench::require_close(who, {found - found[0]}, {expected - expected[0]}, 5e-2);
  };
  compare("hand-written", trajectory(hand_written));
  compare("reprise", trajectory(ours));

  const auto us = bench::medians({eager, hand_written, ours}, bench::Timing::latency, 1.5);
  TORCH_CHECK(step.stats().captures == 1 && step.stats().eager_calls == 0,
              "the step did not stay on one graph");
  suite.row(name, {us[0], us[1], us[2], us[1] / us[2]}, bench::at_least(target));
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{argc, argv, "Times a training step with AdamW."};
  const auto gpu = at::device(at::kCUDA);
  suite.table("Training step with AdamW, us",
              {"eager", "graph + eager optimizer", "reprise", "speed-up"});
  suite.run("mlp", [&] {
    measure(suite, "MLP, batch 64", mlp, {at::randn({64, 256}, gpu), at::randn({64, 256}, gpu)},
            4.5);
  });
  suite.run("transformer", [&] {
    measure(suite, "Transformer encoder, batch 8", transformer,
            {at::randn({64, 8, 256}, gpu), at::randn({64, 8, 256}, gpu)}, 2.5);
  });
  suite.run("resnet18", [&] {
    measure(suite, "ResNet-18, batch 8", resnet18,
            {at::randn({8, 3, 224, 224}, gpu), at::randint(1000, {8}, gpu.dtype(at::kLong))}, 1.5);
  });
  return suite.finish();
}
