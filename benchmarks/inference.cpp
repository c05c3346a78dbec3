// Inference latency of eager, hand-written and reprise, and what reprise's capture costs.
#include <torch/csrc/autograd/autograd.h>
#include <torch/script.h>

#include <array>
#include <filesystem>

#include "decode.hpp"
#include "harness.hpp"
#include "reprise/reprise.hpp"

namespace {

namespace fs = std::filesystem;
using bench::Tensors;
using reprise::or_throw;

struct Workload {
  bench::Body body;
  std::function<Tensors()> random_inputs;
};

/// The gradient of an ensemble's mean energy by its input, as a molecular dynamics step needs it.
Workload ensemble_forces() {
  constexpr std::array<int64_t, 5> widths{384, 256, 192, 160, 1};
  std::vector<std::vector<std::pair<at::Tensor, at::Tensor>>> members(8);
  for (auto& layers : members) {
    for (size_t i = 1; i < widths.size(); ++i) {
      layers.emplace_back(
          at::randn({widths[i], widths[i - 1]}, at::kCUDA) / std::sqrt(widths[i - 1]),
          at::randn({widths[i]}, at::kCUDA) / 10);
    }
  }
  const auto body = [members](const Tensors& in) {
    const at::AutoGradMode grad{true};
    const auto features = in[0].detach().requires_grad_();
    Tensors energies;
    for (const auto& layers : members) {
      auto x = features;
      for (const auto& [weight, bias] : layers) {
        x = at::linear(x, weight, bias);
        if (x.size(1) > 1) x = at::celu(x);
      }
      energies.push_back(x);
    }
    return torch::autograd::grad({at::stack(energies).mean()}, {features});
  };
  return {body, [] { return Tensors{at::randn({64, 384}, at::kCUDA)}; }};
}

Workload decode_step() {
  const bench::Decoder decoder;
  return {[decoder](const Tensors& in) { return Tensors{decoder(in[0], in[1])}; },
          [decoder] { return decoder.random_inputs(); }};
}

Workload traced(const fs::path& file, std::function<at::Tensor()> random_input) {
  TORCH_CHECK(fs::exists(file), file, " is missing; run tools/export_models.py and pass --models");
  const auto body = [module = torch::jit::load(file.string())](const Tensors& in) mutable {
    const auto result = module.forward({in[0]});
    if (result.isTensor()) return Tensors{result.toTensor()};
    Tensors outputs;
    for (const auto& each : result.toTupleRef().elements()) outputs.push_back(each.toTensor());
    return outputs;
  };
  return {body, [random_input = std::move(random_input)] { return Tensors{random_input()}; }};
}

/// What the tables after the first say about one capture.
struct Capture {
  std::string workload, title;
  double seconds, hand_bytes, bytes;
  reprise::Report report;
};

Capture measure(bench::Suite& suite, const std::string& name, const std::string& title,
                const Workload& workload, double target) {
  const auto& body = workload.body;
  const auto example = workload.random_inputs();
  for (int i = 0; i < 5; ++i) body(example);  // Library handles, cuDNN plans, TorchScript's fusion.

  const double at_start = bench::reserved_bytes();
  bench::HandWritten hand{body, example};
  const double with_hand = bench::reserved_bytes();
  std::optional<reprise::GraphExec<Tensors, Tensors>> exec;
  const double seconds =
      bench::seconds([&] { exec.emplace(or_throw(reprise::capture(body, example))); });
  const double with_both = bench::reserved_bytes();

  const auto in = workload.random_inputs();
  const auto outputs = or_throw((*exec)(in));
  const auto reference = body(in);
  bench::require_close("reprise", outputs, reference);
  bench::require_close("hand-written", hand(in), reference);
  TORCH_CHECK(!reference[0].equal(body(example)[0]), "the outputs do not depend on the inputs");

  const auto us = bench::medians({[&] { body(in); }, [&] { hand(in); },
                                  [&] { hand.graph().replay(); }, [&] { or_throw((*exec)(in)); }});
  suite.row(title, {us[0], us[1], us[2], us[3], us[1] / us[3]}, bench::at_least(target));
  return {name, title, seconds, with_hand - at_start, with_both - with_hand, exec->report()};
}

void print_costs(bench::Suite& suite, const std::vector<Capture>& captures) {
  suite.table("Capture", {"nodes", "longest path", "seconds"});
  for (const auto& each : captures) {
    const auto nodes = static_cast<double>(each.report.nodes);
    const auto path = static_cast<double>(each.report.longest_path);
    suite.run(each.workload,
              [&] { suite.row(each.title, {nodes, path, each.seconds}, bench::at_most(1)); });
  }

  suite.table("Device memory of a graph, MiB", {"hand-written", "reprise", "staging", "above"});
  for (const auto& each : captures) {
    const double hand = each.hand_bytes / bench::mebibyte, own = each.bytes / bench::mebibyte;
    // The allocator reserves memory in steps of 2 MiB.
    const double staging =
        2 * std::ceil(static_cast<double>(each.report.staging_bytes) / bench::mebibyte / 2);
    suite.run(each.workload, [&] {
      suite.row(each.title, {hand, own, staging, own - staging - hand},
                bench::at_most(each.report.overlapped ? 256 : 0));
    });
  }
  for (const auto& each : captures) std::cout << '\n' << each.title << '\n' << each.report << '\n';
}

/// Draws a block of three branches as a chain, and with only the edges that its data needs.
void draw(const fs::path& folder) {
  const auto weights = at::randn({3, 256, 256}, at::kCUDA).unbind();
  const bench::Body block = [&](const Tensors& in) {
    Tensors branches;
    for (const auto& weight : weights) branches.push_back(in[0].mm(weight).relu());
    return Tensors{at::cat(branches, 1).softmax(1)};
  };
  const Tensors example{at::randn({64, 256}, at::kCUDA)};
  fs::create_directories(folder);
  for (const auto overlap : {reprise::Overlap::off, reprise::Overlap::on}) {
    const auto file = folder / (overlap == reprise::Overlap::on ? "overlapped.dot" : "chain.dot");
    const auto exec = or_throw(reprise::capture(block, example, {.overlap = overlap}));
    TORCH_CHECK((std::ofstream{file} << exec.dot()).good(), "could not write ", file);
  }
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{
      argc,
      argv,
      "Times one call and a stream sync. Workloads: ensemble, googlenet, inception_v3, decode,\n"
      "bert, resnet50, mobilenet_v3, and dot with --dot.",
      {{"--models", "DIR  the folder that tools/export_models.py filled (default: build/models)"},
       {"--dot", "DIR     write a small graph before and after overlap, as Graphviz files"}}};
  const at::NoGradGuard no_grad;
  const fs::path models = suite.option("--models").value_or("build/models");

  std::vector<Capture> captures;
  const auto run = [&](const std::string& name, const std::string& title, double target,
                       const std::function<Workload()>& make) {
    suite.run(name, [&] { captures.push_back(measure(suite, name, title, make(), target)); });
  };
  const auto run_traced = [&](const std::string& name, const std::string& title, double target,
                              const std::function<at::Tensor()>& input) {
    run(name, title, target, [&] { return traced(models / (name + ".pt"), input); });
  };
  const auto image = [](int64_t size) {
    return [size] { return at::randn({1, 3, size, size}, at::kCUDA); };
  };
  const auto tokens = [] {
    return at::randint(30522, {1, 128}, at::device(at::kCUDA).dtype(at::kLong));
  };

  suite.table("Inference latency, us",
              {"eager", "hand-written", "its replay alone", "reprise", "speed-up"});
  run("ensemble", "Ensemble forces", 4, ensemble_forces);
  run_traced("googlenet", "GoogLeNet", 1.6, image(224));
  run_traced("inception_v3", "Inception v3", 1.45, image(299));
  run("decode", "Decode step", 1.2, decode_step);
  run_traced("bert", "BERT-base", 1.15, tokens);
  run_traced("resnet50", "ResNet-50", 1.03, image(224));
  run_traced("mobilenet_v3", "MobileNet v3", 1, image(224));
  print_costs(suite, captures);
  if (const auto folder = suite.option("--dot")) suite.run("dot", [&] { draw(*folder); });
  return suite.finish();
}
