// Generates text with GPT-2; generator.hpp has all that concerns graphs. With no arguments it
// checks a small random model against eager mode. tools/generate_text.py runs it on trained ones.
#include <torch/torch.h>

#include <iostream>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "generator.hpp"

namespace {

using gpt2::Ids;
using gpt2::Request;

at::Device best_device() { return torch::cuda::is_available() ? at::kCUDA : at::kCPU; }

/// With no graph, bucket or cached key: it reads the whole text again for each token.
Ids generate_plainly(const gpt2::Model& model, const Request& request) {
  const auto scratch = model.new_cache();
  auto text = at::tensor(request.prompt).to(model.device());
  const auto read = [&] { return prefill(model, {text, text.size(0), scratch, request.sampling}); };
  return complete(request, read(), [&](const at::Tensor& token, int64_t /*length*/) {
    text = at::cat({text, token});
    return read();
  });
}

bool check_against_eager() {
  at::set_num_threads(1);  // With operators this small, threads only wait for each other.
  torch::manual_seed(0);
  const gpt2::Shape shape{
      .layers = 2, .width = 64, .heads = 4, .vocabulary = 500, .positions = 128};
  const gpt2::Model model{random_weights(shape), best_device()};
  const gpt2::Sampling greedy, warm{20, 0.9F, 0.8F}, hot{20, 0.6F, 1.5F};
  gpt2::Generator generate{model};
  for (const bool one_launch : {false, true}) {
    generate.prepare(greedy, one_launch);
    generate.prepare(warm, one_launch);
  }

  bool passed = true;
  const auto compare = [&](const std::string& name, Request request) {
    torch::manual_seed(1);
    const Ids expected = generate_plainly(model, request);
    torch::manual_seed(1);
    const Ids ids = generate(request);
    torch::manual_seed(1);
    request.one_launch = true;
    const bool equal = ids == expected && generate(request) == expected;
    const size_t distinct = std::set(ids.begin(), ids.end()).size();
    std::cout << name << ", prompt of " << request.prompt.size() << ": " << ids.size()
              << " tokens, " << distinct << " distinct, " << (equal ? "equal" : "DIFFER FROM")
              << " eager\n";
    passed &= equal && 2 * distinct > ids.size();
    return expected;
  };
  // The longest comes first, so that the others find its keys in the cache.
  for (const int64_t length : {70, 40, 32, 5}) {
    Request request{.prompt = Ids(length), .count = 40};
    for (int64_t i = 0; i < length; ++i) request.prompt[i] = (length + 7 * i) % shape.vocabulary;
    const Ids ids = compare("Greedy", request);
    passed &= compare("To a stop token", {request.prompt, 40, ids[20]}).size() <= 21;
    request.sampling = length % 10 == 0 ? warm : hot;
    passed &= compare("Sampled", request) != ids;
  }

  const auto show = [&](const std::string& name, const reprise::GraphedStats& stats) {
    std::cout << name << " captures: " << stats.captures << ", replays: " << stats.replays
              << ", eager calls: " << stats.eager_calls << '\n';
    passed &= model.device().is_cpu() || stats.eager_calls == 0;
  };
  show("Prefill", generate.prefill_stats());
  show("Decode", generate.decode_stats());
  show("One launch", generate.rest_stats());
  if (model.device().is_cpu()) std::cout << "No GPU, so no graph was made.\n";
  return passed;
}

template <class T>
T parse(const std::string& word) {
  std::istringstream in{word};
  T number{};
  if (in >> number && in.eof()) return number;
  throw std::invalid_argument{"`" + word + "` is not a number of the right kind"};
}

/// Prints the new ids on one line.
void generate_from_file(std::vector<std::string> words) {
  const bool one_launch = std::erase(words, "--one-launch") > 0;
  if (words.size() < 8) throw std::invalid_argument{"too few arguments"};
  const auto top_k = parse<int64_t>(words[3]);
  const auto top_p = parse<float>(words[4]), temperature = parse<float>(words[5]);
  if (top_k < 1 || top_p < 0 || top_p > 1 || temperature <= 0) {
    throw std::invalid_argument{"TOP_K and TEMPERATURE must be positive, and TOP_P from 0 to 1"};
  }
  Request request{{},
                  parse<int64_t>(words[1]),
                  parse<int64_t>(words[2]),
                  {top_k, top_p, temperature},
                  one_launch};
  for (size_t i = 7; i < words.size(); ++i) request.prompt.push_back(parse<int64_t>(words[i]));
  torch::manual_seed(parse<uint64_t>(words[6]));

  gpt2::Generator generate{gpt2::Model{gpt2::load_weights(words[0]), best_device()}};
  std::cout << c10::Join(" ", generate(request)) << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc == 1) return check_against_eager() ? 0 : 1;
  generate_from_file({argv + 1, argv + argc});
  return 0;
} catch (const std::invalid_argument& error) {
  std::cerr << error.what()
            << "\nusage: generate [WEIGHTS [--one-launch] COUNT STOP_ID TOP_K TOP_P "
               "TEMPERATURE SEED ID...]\n";
  return 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
