#include <ATen/ATen.h>
#include <torch/csrc/jit/api/module.h>

#include <optional>
#include <reprise/reprise.hpp>
#include <string>
#include <vector>

struct Layer {
  reprise::InPlace key, value;
};

struct Step {
  at::Tensor tokens;
  std::optional<at::Tensor> mask;
  std::vector<Layer> past;
  reprise::Value<float> temperature;
};

static_assert(reprise::Bundle<Step>);

at::Tensor probabilities(const Step& step, const at::Tensor& logits) {
  return at::softmax(logits / step.temperature.tensor(), -1);
}

void remember(const Step& step, const at::Tensor& position, const at::Tensor& key) {
  step.past[0].key.tensor().index_copy_(0, position, key);
}

using Images = reprise::TensorOf<float, reprise::dynamic, 3, 224, 224>;

reprise::Result<at::Tensor> pooled(const at::Tensor& batch) {
  const reprise::Result<Images> images = Images::from(batch);
  if (!images) return reprise::Failure{images.error()};
  return at::adaptive_avg_pool2d(*images, {1, 1});
}

reprise::Result<c10::IValue> score(torch::jit::Module& module,
                                   const c10::Dict<std::string, at::Tensor>& features) {
  using Arguments = std::vector<c10::IValue>;
  auto net = reprise::graphed<Arguments>([&](const Arguments& in) { return module.forward(in); });
  reprise::Result<c10::IValue> result = net(Arguments{features, "mean"});
  return result;
}
