// One contender's latency of a training step with AdamW. tools/benchmark/twins.py has each model in
// Python, with the same random draws.

#include <torch/torch.h>

#include <functional>
#include <string>

#include "fused_adamw.hpp"
#include "reprise/train.hpp"
#include "training_loop.hpp"

namespace {

namespace nn = torch::nn;
using bench::Tensors;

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

nn::Sequential model_named(const std::string& name) {
  TORCH_CHECK(name == "mlp" || name == "transformer" || name == "resnet18", "no model ", name);
  nn::Sequential model = name == "mlp" ? mlp() : name == "transformer" ? transformer() : resnet18();
  model->to(at::kCUDA);
  bench::draw_weights(*model);
  return model;
}

Tensors random_batch(const std::string& name) {
  if (name == "resnet18") {
    return {at::randn({8, 3, 224, 224}, at::kCUDA),
            at::randint(1000, {8}, at::device(at::kCUDA).dtype(at::kLong))};
  }
  using Shape = std::vector<int64_t>;
  const Shape shape = name == "mlp" ? Shape{64, 256} : Shape{64, 8, 256};
  return {at::randn(shape, at::kCUDA), at::randn(shape, at::kCUDA)};
}

at::Tensor loss_of(nn::Sequential model, const Tensors& batch) {
  const at::Tensor out = model->forward(batch[0]);
  return batch[1].is_floating_point() ? at::mse_loss(out, batch[1])
                                      : at::cross_entropy_loss(out, batch[1]);
}

at::Tensor forward_and_backward(nn::Sequential model, const Tensors& batch) {
  model->zero_grad();
  const at::Tensor loss = loss_of(model, batch);
  loss.backward();
  return loss.detach();
}

const torch::optim::AdamWOptions adamw{1e-4};

template <class Optimizer>
bench::Body step_with(std::shared_ptr<Optimizer> optimizer, const nn::Sequential& model) {
  return [=](const Tensors& batch) {
    const at::Tensor loss = forward_and_backward(model, batch);
    optimizer->step();
    return Tensors{loss};
  };
}

bench::Body eager(const nn::Sequential& model) {
  return step_with(std::make_shared<torch::optim::AdamW>(model->parameters(), adamw), model);
}

/// The whole step in one graph.
bench::Body hand_written(const nn::Sequential& model, const Tensors& example) {
  const auto optimizer = std::make_shared<bench::FusedAdamW>(model->parameters(), adamw);
  const auto graph = std::make_shared<bench::HandWritten>(step_with(optimizer, model), example);
  optimizer->rewind();
  return [graph, owns_the_state = optimizer](const Tensors& batch) { return (*graph)(batch); };
}

/// Beside the losses, how far they fall: that shows an update which is missing or wrong.
void compete(bench::Contender& self, const bench::Body& step, const std::vector<Tensors>& batches) {
  at::manual_seed(2);
  Tensors losses(64);  // So many that their fall dwarfs the noise of other dropout masks.
  for (at::Tensor& loss : losses) loss = step(batches[0])[0];
  const at::Tensor all = at::stack(losses);
  self.compete({all, all - all[0]}, bench::in_rotation(step, batches));
}

/// In evaluation mode, since a run in float64 would draw other dropout masks.
bench::Body gradients_of(const std::string& name, at::ScalarType dtype) {
  nn::Sequential model = model_named(name);
  model->to(dtype);
  model->eval();
  return [=](Tensors batch) {
    for (at::Tensor& each : batch) each = each.is_floating_point() ? each.to(dtype) : each;
    Tensors all = torch::autograd::grad({loss_of(model, batch)}, model->parameters());
    for (at::Tensor& each : all) each = each.flatten();
    return Tensors{at::cat(all)};
  };
}

double gradient_error(const std::string& name, const std::vector<Tensors>& batches,
                      const reprise::CaptureOptions& options) {
  const bench::Body eager = gradients_of(name, at::kFloat);
  return bench::error_over_eager(bench::calling(bench::captured(eager, batches[0], options)), eager,
                                 gradients_of(name, at::kDouble), batches);
}

void enter(bench::Contender& self) {
  const nn::Sequential model = model_named(self.workload);
  const auto batches = bench::seeded_batches([&] { return random_batch(self.workload); });
  forward_and_backward(model, batches[0]);  // libtorch's own first call.

  self.wait_until_alone();
  if (self.name == "eager") return compete(self, eager(model), batches);
  if (self.name == "hand-written") return compete(self, hand_written(model, batches[0]), batches);
  const reprise::CaptureOptions options = bench::options_of(self);
  reprise::AdamW optimizer{model->parameters(), adamw};
  auto step = reprise::train_step<Tensors>(
      [&](const Tensors& batch) { return loss_of(model, batch); }, optimizer,
      {.modules = {model}, .graphed = {.capture = options}});
  if (options.freeze) self.facts.emplace("error", gradient_error(self.workload, batches, options));
  compete(self, [&](const Tensors& in) { return Tensors{reprise::or_throw(step(in))}; }, batches);
  TORCH_CHECK(step.stats().captures == 1 && step.stats().eager_calls == 0,
              "the step did not stay on one graph");
}

}  // namespace

int main(int argc, char** argv) { return bench::Contender::main(argc, argv, enter); }
