// Follows comets round a star with one launch. An embedded Runge-Kutta pair estimates each step's
// error, and the device decides whether to accept the step, how long the next is, and when to stop.
#include <torch/torch.h>

#include <iostream>
#include <numbers>
#include <reprise/reprise.hpp>

namespace {

using at::Tensor;

/// `y` is [2, comets, 2]: places, and then velocities.
Tensor slope(const Tensor& y) {
  const Tensor place = y[0];
  return torch::stack({y[1], -place * place.square().sum(1, true).pow(-1.5)});
}

struct Problem {
  Tensor y;
  reprise::Value<double> duration, tolerance;
};

struct Point {
  Tensor time, y, slope;
  Tensor steps;  // That led here.
};

struct State {
  Point point;
  Tensor size;  // Of the next step.
  Tensor tries;
};

/// Bogacki and Shampine's pair of orders 3 and 2.
State try_step(const Problem& in, const State& s) {
  const Point& from = s.point;
  const Tensor h = torch::minimum(s.size, in.duration.tensor() - from.time);
  const Tensor k2 = slope(from.y + h / 2 * from.slope);
  const Tensor k3 = slope(from.y + h * 0.75 * k2);
  const Tensor y = from.y + h / 9 * (2 * from.slope + 3 * k2 + 4 * k3);
  const Tensor k4 = slope(y);
  const Tensor deviation = h / 72 * (6 * k2 + 8 * k3 - 5 * from.slope - 9 * k4);
  const Tensor error = deviation.abs().amax() / in.tolerance.tensor();

  const auto accept = [&] { return Point{from.time + h, y, k4, from.steps + 1}; };
  const Point to = reprise::cond(error <= 1, accept, [&] { return from; });
  return {to, h * (0.9 * error.pow(-1.0 / 3)).clamp(0.2, 5), s.tries + 1};
}

State integrate(const Problem& in) {
  const Tensor zero = torch::zeros({}, in.y.options()), none = zero.to(at::kLong);
  return reprise::while_loop([&](const State& s) { return s.point.time < in.duration.tensor(); },
                             [&](const State& s) { return try_step(in, s); },
                             State{{zero, in.y, slope(in.y), none}, zero + 0.5, none}, 100'000);
}

/// Orbits that all take 2 pi, with eccentricities up to `most`. Each starts nearest to the star.
Tensor comets(double most, at::Device device) {
  const Tensor e = torch::linspace(0, most, 256, at::device(device).dtype(at::kDouble));
  const Tensor zero = torch::zeros_like(e);
  return torch::stack(
      {torch::stack({1 - e, zero}, 1), torch::stack({zero, ((1 + e) / (1 - e)).sqrt()}, 1)});
}

}  // namespace

int main() {
  const at::Device device = torch::cuda::is_available() ? at::kCUDA : at::kCPU;
  at::set_num_threads(1);  // With operators this small, threads only wait for each other.
  const auto solve = reprise::graphed<Problem>(integrate);
  // An example that takes no step at all makes the same graph as any other.
  reprise::or_throw(solve.prepare({Problem{comets(0, device), 0, 1}}));

  bool passed = true;
  for (const double eccentricity : {0.1, 0.5, 0.8}) {
    const Problem problem{comets(eccentricity, device), 2 * std::numbers::pi, 1e-7};
    const State end = reprise::or_throw(solve(problem));
    const auto steps = end.point.steps.item<int64_t>(), tries = end.tries.item<int64_t>();
    const auto miss = (end.point.y[0] - problem.y[0]).abs().max().item<double>();
    const bool equal = end.point.y.equal(integrate(problem).point.y);
    std::cout << "Eccentricities up to " << eccentricity << ": " << steps << " steps, "
              << tries - steps << " rejected, back within " << miss << " of the start, "
              << (equal ? "equal to" : "DIFFERS FROM") << " eager\n";
    passed &= equal && miss < 1e-4 && tries > steps;
  }
  std::cout << "Captures: " << solve.stats().captures << ", replays: " << solve.stats().replays
            << '\n';
  return passed && (device.is_cpu() || solve.stats().replays == 3) ? 0 : 1;
}
