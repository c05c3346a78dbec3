// Replays an AOTInductor package, and compares that with the package's own runner.
#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <reprise/reprise.hpp>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: aoti PACKAGE\n"
                 "PACKAGE takes one float32 tensor of shape [8, 64] on the GPU. To make one, run\n"
                 "tools/export_models.py FOLDER mlp_aoti\n";
    return 2;
  }
  // By default the runner waits for an event of its previous run, which a capture forbids.
  torch::inductor::AOTIModelPackageLoader package{argv[1], "model", /*run_single_threaded=*/true};
  if (package.get_metadata()["AOTI_DEVICE_KEY"] != "cuda") {
    std::cerr << argv[1] << " was not compiled for CUDA; export it on a machine with a GPU\n";
    return 2;
  }
  const auto body = [&](const at::Tensor& x) { return package.run({x}).at(0); };
  const auto random_input = [] { return at::randn({8, 64}, at::kCUDA); };

  auto exec = reprise::capture(body, random_input());
  if (!exec) {
    std::cerr << exec.error() << '\n';
    return 1;
  }
  std::cout << exec->report() << '\n';

  constexpr int trials = 100;
  int equal = 0;
  for (int trial = 0; trial < trials; ++trial) {
    const auto x = random_input();
    equal += reprise::or_throw((*exec)(x)).equal(body(x)) ? 1 : 0;
  }
  std::cout << "Replay equals the package's runner on " << equal << " of " << trials
            << " inputs.\n";
  return equal == trials ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
