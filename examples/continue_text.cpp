// Generates text with a language model that export_decoder.py has exported, and compares the tokens
// with those of transformers. docs/from-python.md explains both programs.
#include <torch/nativert/ModelRunnerHandle.h>
#include <torch/torch.h>

#include <array>
#include <filesystem>
#include <iostream>
#include <reprise/reprise.hpp>
#include <vector>

#include "answers.hpp"

namespace {

constexpr int64_t cache_length = 256;  // As in export_decoder.py.

/// A prompt is read in chunks of these sizes, so four graphs serve every length without padding.
constexpr std::array<int64_t, 4> chunk_sizes{64, 16, 4, 1};

struct Chunk {
  at::Tensor ids;                 // [count]
  reprise::Value<int64_t> start;  // How many tokens come before these.
};

/// Reads a chunk into the model's cache, and gives the likeliest next token.
using Reader = reprise::Graphed<Chunk, at::Tensor>;

at::Tensor generate(const Reader& read, const at::Tensor& prompt, int64_t count) {
  TORCH_CHECK(prompt.numel() > 0 && count > 0 && prompt.numel() + count <= cache_length,
              "a text needs a prompt and a new token, and can have ", cache_length, " tokens");
  at::Tensor token;
  int64_t start = 0;
  for (const int64_t size : chunk_sizes) {
    for (; start + size <= prompt.numel(); start += size) {
      token = reprise::or_throw(read({prompt.narrow(0, start, size), start}));
    }
  }
  // The token stays on the GPU, so the host never waits in this loop.
  std::vector<at::Tensor> tokens{token};
  while (std::ssize(tokens) < count) {
    tokens.push_back(reprise::or_throw(read({tokens.back(), start++})));
  }
  return torch::cat(tokens);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: continue_text FOLDER\n"
                 "To fill the folder, run examples/export_decoder.py FOLDER\n";
    return 2;
  }
  const std::filesystem::path folder = argv[1];
  const std::vector<NamedTensors> answers = load_answers(folder / "answers.pt");
  const at::TensorOptions options = answers.at(0).at("prompt").options();

  const torch::NoGradGuard no_grad;
  torch::nativert::ModelRunnerHandle model{folder / "decoder.pt2", "model"};
  const Reader read = reprise::graphed<Chunk>([&](const Chunk& in) {
    const at::Tensor positions = torch::arange(in.ids.numel(), options) + in.start.tensor();
    const c10::IValue logits =
        model.run({}, {{"input_ids", in.ids.unsqueeze(0)}, {"cache_position", positions}});
    return logits.toTensor().select(1, -1).argmax(-1);
  });

  std::vector<Chunk> examples;
  for (const int64_t size : chunk_sizes) examples.push_back({torch::ones({size}, options), 0});
  reprise::or_throw(read.prepare(examples));

  bool is_right = true;
  for (const NamedTensors& python : answers) {
    const at::Tensor& expected = python.at("continuation");
    const bool is_equal = generate(read, python.at("prompt"), expected.numel()).equal(expected);
    std::cout << "After a prompt of " << python.at("prompt").numel() << " tokens, the next "
              << expected.numel() << (is_equal ? " equal" : " DIFFER FROM") << " transformers'.\n";
    is_right = is_right && is_equal;
  }

  const reprise::GraphedStats stats = read.stats();
  std::cout << stats.replays << " calls were replays, and " << stats.eager_calls
            << " were eager.\n";
  return is_right && (options.device().is_cpu() || stats.eager_calls == 0) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
