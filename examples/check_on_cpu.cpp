// Guards a function against changes that would break its capture, on a machine with no GPU.
#include <torch/torch.h>

#include <algorithm>
#include <iostream>
#include <reprise/reprise.hpp>

int main() {
  // Two obstacles. The host must wait to learn how many elements are positive, and a graph would
  // freeze the step count.
  int step = 0;
  const auto before = [&](const at::Tensor& x) { return x.index({x > 0}).sum() / ++step; };

  // The same function with fixed shapes, and the step count as an input.
  struct In {
    at::Tensor x;
    reprise::Value<int> step;
  };
  const auto after = [](const In& in) { return in.x.where(in.x > 0, 0).sum() / in.step.tensor(); };

  const auto x = torch::randn({64});
  const auto obstacles = reprise::check(before, x);
  std::cout << "Obstacles before the rewrite: " << obstacles.size() << '\n';
  for (const auto& obstacle : obstacles) std::cout << "  " << obstacle << '\n';

  const auto remaining = reprise::check(after, In{x, 1});
  std::cout << "Obstacles after it: " << remaining.size() << '\n';
  for (const auto& obstacle : remaining) std::cout << "  " << obstacle << '\n';

  const auto found = [&](reprise::Errc code) {
    return std::ranges::count(obstacles, code, &reprise::Error::code) > 0;
  };
  const bool found_both =
      found(reprise::Errc::host_sync) && found(reprise::Errc::host_value_changes);
  return found_both && remaining.empty() ? 0 : 1;
}
