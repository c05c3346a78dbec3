// Random bodies, whose host state changes at random calls, equal their eager twins in results,
// state, random numbers and the count of runs.

#include <torch/torch.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <future>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/devices.hpp"
#include "support/twins.hpp"

namespace random_bodies_test {

using at::Tensor;
using reprise::or_throw;
using test::same;
using test::sample;

enum class Action : std::uint8_t {
  scale,
  add,
  product,
  view,
  write_view,
  update_state,
  replace_state,
  draw,
  draw_on_host,
  branch,
  read,
  keep,
  throw_half_way,
  look,
  count,
  differentiate,
  kinds,
};

struct Instruction {
  Action action;
  /// The registers that it reads and writes, and the switch of the host that it may depend on.
  std::size_t from, to, flag;
};

std::vector<Instruction> random_program(std::mt19937& random, bool is_shared) {
  std::vector<Instruction> program;
  const std::size_t length = 4 + (random() % 14);
  while (program.size() < length) {
    const auto action = static_cast<Action>(random() % static_cast<unsigned>(Action::kinds));
    // Threads would race for a generator.
    const bool draws = action == Action::draw || action == Action::draw_on_host;
    if (!is_shared || !draws) program.push_back({action, random() % 3, random() % 3, random() % 4});
  }
  return program;
}

/// All that a body reads and writes besides its input.
struct World {
  explicit World(c10::Device device, const std::vector<Tensor>& shared_weights)
      : weights(shared_weights),
        state(at::zeros({4, 8}, device)),
        carried(sample({4, 8}, 5, device)) {}

  /// Two worlds that get equal generators change in the same way.
  void change(std::mt19937 random) {
    if (random() % 8 == 0) number = 0.25 * static_cast<double>(1 + (random() % 7));
    if (random() % 10 == 0) weight = random() % weights.size();
    for (bool& flag : flags) flag = random() % 12 == 0 ? !flag : flag;
    fails = random() % 16 == 0;
  }

  std::vector<Tensor> weights;
  std::size_t weight = 0;
  double number = 1;
  std::array<bool, 4> flags{};
  bool fails = false;
  Tensor state;
  Tensor carried;
  std::vector<Tensor> kept;
  int runs = 0;
};

Tensor step(const Instruction& instruction, World& world, const Tensor& x, const Tensor& other) {
  const bool flag = world.flags.at(instruction.flag);
  switch (instruction.action) {
    case Action::scale:
      return x * world.number;
    case Action::add:
      return (x + other).tanh();
    case Action::product:
      return x.mm(world.weights[world.weight]).sin();
    case Action::view:
      return flag ? x.view({4, 8}) : x.t().t();
    case Action::write_view: {
      const Tensor y = x + 1;
      y[1].mul_(other[2].detach().clone());
      return y;
    }
    case Action::update_state:
      world.state.mul_(0.5).add_(x.detach());
      return x + world.state;
    case Action::replace_state:
      return x + (world.carried = (world.carried + x.detach()).tanh());
    case Action::draw:
      return flag ? x + at::randn_like(x) : at::dropout(x, 0.25, true);
    case Action::draw_on_host:
      return x * at::rand({}).item<double>();
    case Action::branch:
      return flag ? x.cos() : x;
    case Action::read:
      return x.sum().item<float>() > 0 ? x - 1 : x * x.max().item<float>();
    case Action::keep:
      if (flag) world.kept.push_back(instruction.to == 0 ? x[0] : x);
      return x;
    case Action::throw_half_way:
      if (world.fails) throw std::runtime_error{"half way"};
      return x;
    case Action::look:
      if (flag) (void)x.const_data_ptr();
      return x;
    case Action::count:
      return x / (1 + (0.01 * world.runs));
    default: {
      if (!flag) return x;
      const at::AutoGradMode recorded{true};
      const Tensor leaf = x.detach().requires_grad_();
      return torch::autograd::grad({(leaf.sin() * leaf + leaf).sum()}, {leaf})[0];
    }
  }
}

Tensor run(const std::vector<Instruction>& program, World& world, const Tensor& x) {
  ++world.runs;
  std::array registers{x, x * 0.5, x};
  for (const Instruction& each : program)
    registers.at(each.to) = step(each, world, registers.at(each.from), registers.at(each.to));
  return registers[0] + registers[1] * registers[2];
}

/// The body uses the world of the thread that calls it.
thread_local World* current_world = nullptr;

/// Gives a description of the first difference, or an empty one.
template <class Net>
std::string compare(const Net& net, const std::vector<Instruction>& program,
                    const std::vector<Tensor>& weights, unsigned seed, bool is_shared) {
  const c10::Device device = weights[0].device();
  const at::AutoGradMode mode{weights[0].requires_grad()};
  World eager{device, weights};
  World followed{device, weights};
  current_world = &followed;
  std::mt19937 random{seed};
  for (int call = 0; call < 32; ++call) {
    const std::mt19937 changes{random()};
    eager.change(changes);
    followed.change(changes);
    const auto outcome = [&](const std::function<Tensor(const Tensor&)>& body) {
      if (!is_shared) test::seed_generators(call, device);
      std::vector<Tensor> seen;
      try {
        seen.push_back(body(sample({4, 8}, call, device)));
      } catch (const std::exception& thrown) {
        if (std::string_view{thrown.what()}.find("half way") == std::string_view::npos) throw;
      }
      if (!seen.empty() && seen[0].requires_grad())
        seen.push_back(torch::autograd::grad({seen[0].sum()}, {weights[eager.weight]})[0]);
      if (!is_shared) seen.insert(seen.end(), {at::rand({2}, device), at::rand({2})});
      return seen;
    };
    const auto wanted = outcome([&](const Tensor& x) { return run(program, eager, x); });
    const auto found = outcome([&](const Tensor& x) { return or_throw(net(x)); });
    if (found.size() != wanted.size()) return c10::str("call ", call, " ends in another way");
    for (std::size_t i = 0; i < found.size(); ++i) {
      // A gradient that passes through several graphs may be summed in another order.
      const bool is_gradient = i == 1 && found[0].requires_grad();
      if (!(is_gradient ? test::close(found[i], wanted[i], 1e-3) : same(found[i], wanted[i])))
        return c10::str("call ", call, " differs in value ", i);
    }
    if (!same(followed.state, eager.state) || !same(followed.carried, eager.carried))
      return c10::str("call ", call, " leaves another state");
  }
  if (followed.runs != eager.runs) return c10::str("the body ran ", followed.runs, " times");
  return std::ranges::equal(followed.kept, eager.kept, same) ? "" : "other tensors were kept";
}

struct Trial {
  Trial(unsigned seed, c10::Device device, bool is_shared) {
    std::mt19937 random{seed};
    program = random_program(random, is_shared);
    for (int i = 0; i < 3; ++i)
      weights.push_back(sample({8, 8}, i, device).requires_grad_(seed % 3 == 0));
  }

  auto graphed() {
    reprise::GraphedOptions options{.recheck = 1};
    options.on_fallback = [](const reprise::Error& /*error*/) {};
    return reprise::graphed<Tensor>(
        [this](const Tensor& x) { return run(program, *current_world, x); }, options);
  }

  std::vector<Instruction> program;
  std::vector<Tensor> weights;
};

DEVICE_TEST("random bodies with changing host state equal their eager twins") {
  std::size_t replays = 0;
  const unsigned trials = device.is_cpu() ? 60 : 24;
  for (unsigned seed = 0; seed < trials; ++seed) {
    CAPTURE(seed);
    Trial trial{seed, device, /*is_shared=*/false};
    const auto net = trial.graphed();
    CHECK_EQ(compare(net, trial.program, trial.weights, seed, /*is_shared=*/false), "");
    replays += net.stats().replays;
  }
  CHECK_GT(replays, trials * 32 / 3);
}

DEVICE_TEST("random bodies equal their eager twins on several threads at once") {
  std::size_t replays = 0;
  for (unsigned seed = 100; seed < (device.is_cpu() ? 112 : 106); ++seed) {
    CAPTURE(seed);
    Trial trial{seed, device, /*is_shared=*/true};
    const auto net = trial.graphed();
    std::vector<std::future<std::string>> threads;
    for (unsigned thread = 0; thread < 3; ++thread) {
      threads.push_back(std::async(std::launch::async, [&, thread] {
        return compare(net, trial.program, trial.weights, seed + thread, /*is_shared=*/true);
      }));
    }
    for (auto& thread : threads) CHECK_EQ(thread.get(), "");
    replays += net.stats().replays;
  }
  CHECK_GT(replays, 0);
}

}  // namespace random_bodies_test
