#include <ATen/ATen.h>

#include <functional>
#include <reprise/reprise.hpp>

namespace control_flow_page {

using Network = std::function<at::Tensor(const at::Tensor&)>;

auto equilibrium(const Network& layer) {
  struct State {
    at::Tensor z, change;
  };
  auto solve = reprise::graphed<at::Tensor>([&](const at::Tensor& x) {
    const auto unsettled = [](const State& s) { return s.change > 1e-4; };
    const auto step = [&](const State& s) {
      const at::Tensor z = layer(s.z + x);
      return State{z, (z - s.z).abs().amax()};
    };
    return reprise::while_loop(unsettled, step, State{x, x.new_ones({})}, /*max_iterations=*/500).z;
  });
  return solve;
}

at::Tensor early_exit(const Network& large, const at::Tensor& x, const at::Tensor& guess) {
  const at::Tensor is_sure = guess.softmax(-1).amax(-1).amin() > 0.9;
  return reprise::cond(is_sure, [&] { return guess; }, [&] { return large(x); });
}

}  // namespace control_flow_page
