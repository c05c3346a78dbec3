// One contender's latency of a training step with AdamW.

#include <torch/torch.h>

#include <functional>
#include <string>

#include "fused_adamw.hpp"
#include "reprise/train.hpp"
#include "training_models.hpp"

namespace {

namespace nn = torch::nn;
using bench::loss_of;
using bench::model_named;
using bench::random_batch;
using bench::Tensors;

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
