// One BERT of 6 layers, taken from Python by each of three routes. tools/bench.py exports the
// files.

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/passes/tensorexpr_fuser.h>
#include <torch/nativert/ModelRunnerHandle.h>
#include <torch/script.h>

#include <filesystem>

#include "reprise/core/environment.hpp"
#include "reprise/reprise.hpp"
#include "suite.hpp"

namespace {

using namespace bench;

Tensors request() {
  const auto options = at::device(at::kCUDA).dtype(at::kLong);
  return {at::randint(30522, {1, 128}, options), at::ones({1, 128}, options)};
}

void compare(const Suite& suite, const std::string& route, const Body& body) {
  const Tensors in = request();
  const reprise::CaptureOptions fast{.numerics = reprise::Numerics::fast, .freeze = true};
  std::vector<reprise::Graphed<Tensors, Tensors>> nets;
  nets.push_back(reprise::graphed<Tensors>(body));
  nets.push_back(reprise::graphed<Tensors>(body, {.recheck = 0}));
  nets.push_back(reprise::graphed<Tensors>(body, {.capture = fast}));
  nets.push_back(reprise::graphed<Tensors>(body, {.capture = fast, .recheck = 0}));

  std::vector<Call> calls{[&] { body(in); }};
  for (const auto& net : nets) {
    reprise::or_throw(net.prepare({request()}));
    require_close(route, reprise::or_throw(net(in)), body(in));
    calls.emplace_back([&] { reprise::or_throw(net(in)); });
  }
  suite.row(route, medians(calls));
}

}  // namespace

int main(int argc, char** argv) {
  Suite suite{argc, argv};
  unsetenv("REPRISE_RECHECK");
  const at::NoGradGuard no_grad;
  const std::filesystem::path folder{reprise::detail::environment("MODELS")};
  suite.table("Latency by route from Python, us",
              {"eager", "reprise", "snapshot", "fast", "fast snapshot"});

#ifndef WITHOUT_NATIVERT
  suite.run("export", [&] {
    torch::nativert::ModelRunnerHandle model{folder / "bert_6_layers_export.pt2", "model"};
    compare(suite, "torch.export", [&](const Tensors& in) {
      return Tensors{model.run({in[0], in[1]}, {}).toTupleRef().elements()[0].toTensor()};
    });
  });
#endif
  suite.run("torchscript", [&] {
    torch::jit::setTensorExprFuserEnabled(false);
    auto model = torch::jit::load(folder / "bert_6_layers.pt");
    compare(suite, "TorchScript", [&](const Tensors& in) {
      return Tensors{model.forward({in[0], in[1]}).toTupleRef().elements()[0].toTensor()};
    });
  });
  suite.run("aoti", [&] {
    torch::inductor::AOTIModelPackageLoader package{folder / "bert_6_layers_aoti.pt2", "model",
                                                    /*run_single_threaded=*/true};
    compare(suite, "AOTInductor", [&](const Tensors& in) { return Tensors{package.run(in)[0]}; });
  });
  return suite.finish();
}
