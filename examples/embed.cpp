// Serves a sentence encoder that export_encoder.py has exported, and compares its answers with
// Python's. docs/from-python.md explains both programs.
#include <torch/nativert/ModelRunnerHandle.h>
#include <torch/torch.h>

#include <filesystem>
#include <iostream>
#include <reprise/reprise.hpp>
#include <vector>

#include "answers.hpp"

namespace {

struct Request {
  at::Tensor ids, mask;  // [sentences, tokens]. The mask is 0 where there is no token.
};

struct Answer {
  at::Tensor vectors;  // [sentences, width]
  at::Tensor states;   // [sentences, tokens, width]
};

/// The largest difference between the two, as a part of the largest value.
double distance(const at::Tensor& found, const at::Tensor& expected) {
  TORCH_CHECK(found.sizes() == expected.sizes(), "an answer has the shape ", found.sizes());
  return ((found - expected).abs().max() / expected.abs().max()).item<double>();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: embed FOLDER\nTo fill the folder, run examples/export_encoder.py FOLDER\n";
    return 2;
  }
  const std::filesystem::path folder = argv[1];
  const std::vector<NamedTensors> answers = load_answers(folder / "answers.pt");
  const at::Device device = answers.at(0).at("ids").device();

  const torch::NoGradGuard no_grad;
  torch::nativert::ModelRunnerHandle model{folder / "encoder.pt2", "model"};
  const auto body = [&](const Request& in) {
    const auto out = model.run({in.ids, in.mask}, {}).toTuple();
    return Answer{out->elements()[0].toTensor(), out->elements()[1].toTensor()};
  };

  // Requests are padded with zeros, and a zero in the mask makes the model ignore that token.
  const reprise::Buckets sentences{.dim = 0, .sizes = {1, 4, 16}};
  const reprise::Buckets tokens{.dim = 1, .sizes = {16, 64, 256}};
  auto encode = reprise::graphed<Request>(body, {.buckets = {sentences, tokens}});

  std::vector<Request> examples;
  for (const int64_t rows : sentences.sizes) {
    for (const int64_t length : tokens.sizes) {
      const at::Tensor ones = torch::ones({rows, length}, at::device(device).dtype(at::kLong));
      examples.push_back({torch::randint_like(ones, 100), ones});
    }
  }
  reprise::or_throw(encode.prepare(examples));

  // A padded request may get other kernels than Python's, which round in another way.
  const at::ScalarType dtype = answers[0].at("states").scalar_type();
  const double tolerance = dtype == at::kFloat ? 1e-5 : dtype == at::kHalf ? 5e-3 : 4e-2;
  bool is_right = true;
  for (const NamedTensors& python : answers) {
    const Answer answer = reprise::or_throw(encode({python.at("ids"), python.at("mask")}));
    const double vectors = distance(answer.vectors, python.at("vectors"));
    const double states = distance(answer.states, python.at("states"));
    std::cout << "For ids of shape " << python.at("ids").sizes() << ", the vectors differ from "
              << "Python's by " << vectors << " and the states by " << states << ".\n";
    is_right = is_right && vectors <= tolerance && states <= tolerance;
  }

  const reprise::GraphedStats stats = encode.stats();
  std::cout << (is_right ? "All answers equal Python's up to rounding" : "Some answers are WRONG")
            << ", and " << stats.replays << " of " << answers.size() << " came from a graph.\n";
  return is_right && (device.is_cpu() || stats.eager_calls == 0) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
