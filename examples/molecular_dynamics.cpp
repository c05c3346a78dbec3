// Molecular dynamics as a program such as LAMMPS would host it. The host program owns all the
// memory, builds the neighbour list and moves the atoms. It asks a libtorch model for the forces.
//
// The number of neighbours changes with each new list, so the list is padded to a few sizes. A pair
// of the padding lies beyond the cutoff, where it has no effect.
#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <iostream>
#include <memory>
#include <reprise/reprise.hpp>
#include <vector>

#if REPRISE_HAS_CUDA
#include <cuda_runtime.h>
#endif

namespace {

using at::Tensor;

constexpr int64_t cells = 4, atoms = 4 * cells * cells * cells, most_pairs = 28'000;
constexpr double cell = 1.68, box = cells * cell, cutoff = 2.5, skin = 0.4, time_step = 0.002;
constexpr int steps = 200, steps_for_each_list = 10;

// ---- The model ----

struct Atoms {
  Tensor positions;  // [atoms, 3]
  Tensor edges;      // [2, pairs]: an atom, and its neighbour.
  Tensor shift;      // [pairs, 3]: from the neighbour to its nearest periodic image.
};

struct Answer {
  Tensor energy;
  Tensor forces;  // [atoms, 3]
};

/// A repulsion between pairs, and a small network of the density that each atom has around it.
struct Potential {
  Tensor centres, weights;

  Answer operator()(const Atoms& in) const {
    const torch::AutoGradMode with_gradients{true};
    const Tensor positions = in.positions.detach().requires_grad_();
    const Tensor own = in.edges[0], other = in.edges[1];
    const Tensor r =
        (positions.index({other}) + in.shift - positions.index({own})).norm(2, 1, true);
    const Tensor envelope = (1 - (r / cutoff).clamp_max(1).square()).pow(3);
    const Tensor basis = (-4 * (r - centres).square()).exp() * envelope;
    const Tensor density = basis.new_zeros({atoms, basis.size(1)}).index_add(0, own, basis);
    const Tensor energy = (2 * envelope * r.pow(-12)).sum() + density.mm(weights).tanh().sum();
    return {energy.detach(), -torch::autograd::grad({energy}, {positions})[0]};
  }
};

// ---- The host program ----

/// Memory that libtorch knows nothing of.
class Buffer {
 public:
  Buffer(int64_t count, at::TensorOptions options) : options_(options) {
    const size_t bytes = count * options.dtype().itemsize();
#if REPRISE_HAS_CUDA
    if (void* address = nullptr; options.device().is_cuda()) {
      TORCH_CHECK(cudaMalloc(&address, bytes) == cudaSuccess, "the GPU has no memory left");
      memory_.reset(address, cudaFree);
      return;
    }
#endif
    memory_ = std::make_shared<std::byte[]>(bytes);  // NOLINT(*-avoid-c-arrays)
  }

  /// A tensor on its first elements. Nothing is copied.
  [[nodiscard]] Tensor as(at::IntArrayRef sizes) const {
    return torch::from_blob(memory_.get(), sizes, options_);
  }

 private:
  at::TensorOptions options_;
  std::shared_ptr<void> memory_;
};

class Simulation {
 public:
  /// Starts from a warm face-centred cubic crystal.
  explicit Simulation(at::Device device)
      : reals_(at::device(device).dtype(at::kDouble)),
        edges_(2 * most_pairs, reals_.dtype(at::kLong)) {
    const Tensor line = torch::arange(2 * cells);
    const Tensor grid = torch::cartesian_prod({line, line, line});
    positions().copy_(grid.index({grid.sum(1) % 2 == 0}) * (cell / 2));
    torch::manual_seed(1);
    velocities_.as({atoms, 3}).copy_(torch::randn({atoms, 3}));
    find_neighbours();
  }

  [[nodiscard]] Atoms input() const {
    return {positions(), edges_.as({2, pairs_}), shift_.as({pairs_, 3})};
  }

  /// Runs the velocity Verlet method, and gives the total energy after each step.
  Tensor run(const std::function<void(const Atoms&, const Answer&)>& compute) {
    const Answer answer{energy_.as({}), forces_.as({atoms, 3})};
    const Tensor velocities = velocities_.as({atoms, 3});
    std::vector<Tensor> totals;
    compute(input(), answer);
    for (int step = 1; step <= steps; ++step) {
      velocities.add_(answer.forces, time_step / 2);
      positions().add_(velocities, time_step);
      if (step % steps_for_each_list == 0) find_neighbours();
      compute(input(), answer);
      velocities.add_(answer.forces, time_step / 2);
      totals.push_back(answer.energy + velocities.square().sum() / 2);
    }
    return torch::stack(totals).cpu();
  }

 private:
  [[nodiscard]] Tensor positions() const { return positions_.as({atoms, 3}); }

  void find_neighbours() {
    const Tensor x = positions().cpu();
    const Tensor apart = x.unsqueeze(0) - x.unsqueeze(1);
    const Tensor shift = -box * (apart / box).round();
    const Tensor is_near = ((apart + shift).norm(2, 2) < cutoff + skin).fill_diagonal_(false);
    pairs_ = is_near.sum().item<int64_t>();
    TORCH_CHECK(pairs_ <= most_pairs, "the neighbour list is too short");
    input().edges.copy_(is_near.nonzero().t());
    input().shift.copy_(shift.index({is_near}));
  }

  at::TensorOptions reals_;
  Buffer positions_{3 * atoms, reals_}, velocities_{3 * atoms, reals_}, forces_{3 * atoms, reals_};
  Buffer energy_{1, reals_}, shift_{3 * most_pairs, reals_}, edges_;
  int64_t pairs_ = 0;
};

double drift_of(const Tensor& totals) {
  return ((totals - totals[0]).abs().max() / atoms).item<double>();
}

}  // namespace

int main() {
  const at::Device device = torch::cuda::is_available() ? at::kCUDA : at::kCPU;
  const torch::NoGradGuard no_grad;
  torch::manual_seed(0);
  const auto reals = at::device(device).dtype(at::kDouble);
  const Potential potential{torch::linspace(0.8, cutoff, 8, reals),
                            torch::randn({8, 16}).to(reals) / 8};

  // The padding is pairs of atom 0 with a far image of itself.
  const reprise::Buckets pairs{.dim = 0,
                               .sizes = {20'000, 22'000, 24'000, most_pairs},
                               .fields = {"edges", "shift"},
                               .pads = {{"shift", 2 * cutoff}},
                               .dims = {{"edges", 1}}};
  // Without `on_demand`, no step ever stops to capture or to check.
  const auto model = reprise::graphed<Atoms>(potential, {.buckets = pairs, .on_demand = false});

  Simulation simulation{device};
  std::vector<Atoms> examples;
  for (const int64_t size : pairs.sizes) {
    const Atoms first = simulation.input();
    const Tensor some = torch::arange(size, reals.dtype(at::kLong)) % first.shift.size(0);
    examples.push_back(
        {first.positions, first.edges.index_select(1, some), first.shift.index({some})});
  }
  reprise::or_throw(model.prepare(examples));

  using Clock = std::chrono::steady_clock;
  std::vector<Clock::duration> times;
  const Tensor totals = simulation.run([&](const Atoms& in, const Answer& out) {
    const auto start = Clock::now();
    reprise::or_throw(model.into(in, out));
    times.push_back(Clock::now() - start);
  });
  const Tensor eager_totals = Simulation{device}.run([&](const Atoms& in, const Answer& out) {
    const Answer answer = potential(in);
    out.energy.copy_(answer.energy);
    out.forces.copy_(answer.forces);
  });

  const reprise::GraphedStats stats = model.stats();
  std::ranges::sort(times);
  const auto microseconds = [](Clock::duration time) {
    return time / std::chrono::microseconds{1};
  };
  std::cout << "The energy of an atom drifted by " << drift_of(totals) << ", and by "
            << drift_of(eager_totals) << " in eager mode.\n"
            << stats.replays << " calls were replays and " << stats.eager_calls
            << " were eager. The median call took the host "
            << microseconds(times[times.size() / 2]) << " us, and the longest "
            << microseconds(times.back()) << " us.\n";
  const bool conserves = drift_of(totals) < 1e-3 && torch::allclose(totals, eager_totals, 1e-8);
  return conserves && (device.is_cpu() || stats.eager_calls == 0) ? 0 : 1;
}
