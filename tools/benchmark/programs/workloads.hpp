// The inference workloads. tools/benchmark/twins.py has each in Python, with the same random draws.
#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/script.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "decode.hpp"
#include "harness.hpp"

namespace bench {

struct Workload {
  Body body;
  std::function<Tensors()> random_inputs;
};

inline std::function<Tensors()> normal(std::vector<int64_t> shape) {
  return [shape = std::move(shape)] { return Tensors{at::randn(shape, at::kCUDA)}; };
}

inline at::Tensor random_weight(int64_t out, int64_t in) {
  return at::randn({out, in}, at::kCUDA) / std::sqrt(in);
}

/// The gradient of an ensemble's mean energy by its input, as a molecular dynamics step needs it.
/// With `batched`, each layer of all members is one product, as an expert would write it.
inline Workload ensemble_forces(bool batched) {
  static constexpr std::array<int64_t, 5> widths{384, 256, 192, 160, 1};
  static constexpr int64_t members = 8, rows = 64;
  std::vector<Tensors> weights(widths.size() - 1), biases(weights.size());
  for (size_t layer = 0; layer < weights.size(); ++layer) {
    for (int64_t member = 0; member < members; ++member) {
      weights[layer].push_back(random_weight(widths[layer + 1], widths[layer]));
      biases[layer].push_back(at::randn({widths[layer + 1]}, at::kCUDA) / 10);
    }
    if (!batched) continue;
    weights[layer] = {at::stack(weights[layer]).mT()};
    biases[layer] = {at::stack(biases[layer]).unsqueeze(1)};
  }
  const auto energy = [=](at::Tensor x, size_t member) {
    for (size_t layer = 0; layer < weights.size(); ++layer) {
      const at::Tensor &weight = weights[layer][member], &bias = biases[layer][member];
      x = batched ? at::baddbmm(bias, x, weight) : at::linear(x, weight, bias);
      if (layer + 1 < weights.size()) x = at::celu(x);
    }
    return x;
  };
  const auto body = [=](const Tensors& in) {
    const at::AutoGradMode grad{true};
    const auto features = in[0].detach().requires_grad_();
    if (batched) {
      return torch::autograd::grad({energy(features.expand({members, -1, -1}), 0).mean()},
                                   {features});
    }
    Tensors energies(members);
    for (size_t i = 0; i < energies.size(); ++i) energies[i] = energy(features, i);
    return torch::autograd::grad({at::stack(energies).mean()}, {features});
  };
  return {body, normal({rows, widths[0]})};
}

inline Workload decode_step() {
  const Decoder decoder;
  return {[decoder](const Tensors& in) { return Tensors{decoder(in[0], in[1])}; },
          [decoder] { return decoder.random_inputs(); }};
}

/// An LSTM from plain operators. The inputs of all steps are projected at once.
inline Workload recurrent_cell() {
  static constexpr int64_t steps = 32, batch = 16, width = 256;
  const at::Tensor from_input = random_weight(4 * width, width);
  const at::Tensor from_state = random_weight(4 * width, width);
  const at::Tensor bias = at::randn({4 * width}, at::kCUDA) / 10;
  const auto body = [=](const Tensors& in) {
    at::Tensor h = at::zeros({batch, width}, in[0].options()), c = h;
    for (const at::Tensor& projected : at::linear(in[0], from_input, bias).unbind()) {
      const Tensors gates = (projected + at::linear(h, from_state)).chunk(4, 1);
      c = gates[1].sigmoid() * c + gates[0].sigmoid() * gates[2].tanh();
      h = gates[3].sigmoid() * c.tanh();
    }
    return Tensors{h};
  };
  return {body, normal({steps, batch, width})};
}

/// Steps of the heat equation on a periodic grid.
inline Workload stencil() {
  const auto body = [](const Tensors& in) {
    at::Tensor u = in[0];
    for (int step = 0; step < 20; ++step) {
      u = u + 0.1 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u);
    }
    return Tensors{u};
  };
  return {body, normal({256, 256})};
}

/// The server's model: 8 x (Linear 256, GELU).
inline Workload mlp(int64_t rows) {
  static constexpr int64_t width = 256;
  Tensors weights(8);
  for (auto& weight : weights) weight = random_weight(width, width) * std::sqrt(2.0);
  const auto body = [weights](const Tensors& in) {
    auto x = in[0];
    for (const auto& weight : weights) x = at::gelu(at::linear(x, weight));
    return Tensors{x};
  };
  return {body, normal({rows, width})};
}

inline Workload traced(const std::filesystem::path& file, std::function<Tensors()> random_inputs) {
  TORCH_CHECK(std::filesystem::exists(file), file, " is missing; tools/export_models.py makes it");
  const auto body = [module = torch::jit::load(file.string())](const Tensors& in) mutable {
    const auto result = module.forward({in[0]});
    if (result.isTensor()) return Tensors{result.toTensor()};
    Tensors outputs;
    for (const auto& each : result.toTupleRef().elements()) outputs.push_back(each.toTensor());
    return outputs;
  };
  return {body, std::move(random_inputs)};
}

/// Any name that is not known here is that of a traced model in `models`.
inline Workload workload_named(const std::string& name, const std::filesystem::path& models) {
  if (name == "ensemble") return ensemble_forces(false);
  if (name == "decode") return decode_step();
  if (name == "recurrent") return recurrent_cell();
  if (name == "stencil") return stencil();
  if (name.starts_with("rows_")) return mlp(std::stoi(name.substr(5)));
  std::string input;  // Such as "1x3x224x224", or "1x128:int64:30522".
  std::ifstream{models / (name + ".inputs")} >> input;
  std::istringstream sizes{input.substr(0, input.find(':'))};
  std::vector<int64_t> shape;
  for (std::string size; std::getline(sizes, size, 'x');) shape.push_back(std::stoi(size));
  const auto tokens = [=] {
    return Tensors{at::randint(std::stoi(input.substr(input.rfind(':') + 1)), shape,
                               at::device(at::kCUDA).dtype(at::kLong))};
  };
  return traced(models / (name + ".pt"),
                input.find(':') != std::string::npos ? tokens : normal(shape));
}

}  // namespace bench
