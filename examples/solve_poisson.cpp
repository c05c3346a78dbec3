// Solves Poisson's equation to any tolerance with one launch; conjugate_gradient.hpp has the loop.
#include <torch/torch.h>

#include <iostream>

#include "conjugate_gradient.hpp"

int main() {
  const at::Device device = torch::cuda::is_available() ? at::kCUDA : at::kCPU;
  at::set_num_threads(1);  // With operators this small, threads only wait for each other.
  torch::manual_seed(0);
  const auto source = [&] { return torch::randn({64, 64}, at::device(device).dtype(at::kDouble)); };

  const auto solve = reprise::graphed<cg::Problem>(cg::solve);
  // A loose tolerance makes the capture quick. The graph serves any.
  reprise::or_throw(solve.prepare({cg::Problem{source(), 0.5}}));

  bool passed = true;
  for (const double tolerance : {1e-2, 1e-6, 1e-10}) {
    const cg::Problem problem{source(), tolerance};
    const auto [x, iterations] = reprise::or_throw(solve(problem));
    const auto residual = ((cg::laplacian(x) - problem.b).norm() / problem.b.norm()).item<double>();
    const bool equal = x.equal(cg::solve(problem).x);
    std::cout << "Tolerance " << tolerance << ": " << iterations.item<int64_t>()
              << " iterations, residual " << residual << ", "
              << (equal ? "equal to" : "DIFFERS FROM") << " eager\n";
    passed &= equal && residual < 1.01 * tolerance && residual > tolerance / 10;
  }
  std::cout << "Captures: " << solve.stats().captures << ", replays: " << solve.stats().replays
            << '\n';
  return passed && (device.is_cpu() || solve.stats().replays == 3) ? 0 : 1;
}
