// Overlap changes which nodes wait for which, and never the result.

#include <torch/library.h>
#include <torch/torch.h>

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/capture/backend.hpp"
#if REPRISE_HAS_CUDA
#include "reprise/cuda/kernel_launch.hpp"
#endif
#include "reprise/kernel.hpp"
#include "reprise/reprise.hpp"
#include "support/bodies.hpp"
#include "support/gpu.hpp"
#include "support/random_program.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
namespace overlap_test {

using at::Tensor;
using reprise::or_throw;
using reprise::Overlap;
using reprise::detail::Hazards;
using test::captured;
using test::gpu;
using test::RandomProgram;
using test::same;

constexpr std::array all_modes{Overlap::off, Overlap::on, Overlap::automatic};

/// Touches memory only after a wait, so a missing edge to a later node shows every time.
constexpr const char* late_copy_source = R"(
__global__ void late_copy(float* to, const float* from, int count, int cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
})";

void late_copy(const Tensor& to, const Tensor& from, std::int64_t microseconds) {
  using LateCopy = reprise::Kernel<float*, const float*, int, int>;
  static const LateCopy kernel = or_throw(LateCopy::compile(late_copy_source, "late_copy"));
  or_throw(kernel.launch({1, 256}, to, from, static_cast<int>(from.numel()),
                         static_cast<int>(microseconds * 2000)));
}

/// The same, but no recorder hears of it.
void raw_late_copy(const Tensor& to, const Tensor& from, std::int64_t microseconds) {
  static const auto& module =
      reprise::detail::load_module(late_copy_source, {"late_copy"}, to.device().index());
  void* to_data = to.data_ptr();
  void* from_data = from.data_ptr();
  int count = static_cast<int>(from.numel());
  int cycles = static_cast<int>(microseconds * 2000);
  std::array<void*, 4> arguments{&to_data, &from_data, &count, &cycles};
  reprise::detail::KernelLaunch{module.function(0), dim3{1}, dim3{256}, arguments.data()}.enqueue(
      c10::cuda::getCurrentCUDAStream());
}

/// Memory that two operators share without their schemas saying so.
const Tensor& hidden_state() {
  static const Tensor state = at::zeros({64}, gpu());
  return state;
}

TORCH_LIBRARY(reprise_overlap_test, library) {
  library.def("stash(Tensor x) -> ()");
  library.def("fetch(Tensor like) -> Tensor");
  library.impl("stash", c10::DispatchKey::CUDA,
               [](const Tensor& x) { raw_late_copy(hidden_state(), x, 200); });
  library.impl("fetch", c10::DispatchKey::CUDA, [](const Tensor& like) {
    Tensor result = at::empty_like(like);
    test::raw_copy(result, hidden_state());
    return result;
  });
}

template <class Signature>
auto find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

/// Eight slow branches that share only what they read.
Tensor branches(const Tensor& x) {
  std::vector<Tensor> results;
  for (int i = 0; i < 8; ++i) {
    const Tensor result = at::empty_like(x);
    late_copy(result, x * i, 200);
    results.push_back(result.sin());
  }
  return at::stack(results);
}

Tensor row() { return at::randn({64}, gpu()); }

bool mentions(const std::vector<std::string>& lines, std::string_view part) {
  return c10::Join("\n", lines).find(part) != std::string::npos;
}

/// Late copies make up about a quarter of the statements.
std::vector<RandomProgram::Statement> announced_statements() {
  std::vector<RandomProgram::Statement> statements = RandomProgram::plain_statements();
  statements.insert(statements.end(), 4, [](const Tensor& to, const Tensor& from, std::int64_t at) {
    late_copy(to.narrow(0, at, 16), from.narrow(0, 16 - at, 16), 20 + (4 * at));
  });
  return statements;
}

struct Outcome {
  int wrong = 0;
  int overlapped = 0;
};

/// Replays each program five times beside eager. Verifying is off, so that it hides nothing.
Outcome run_programs(unsigned count, const std::vector<RandomProgram::Statement>& statements) {
  const auto square = [] { return at::randn({RandomProgram::side, RandomProgram::side}, gpu()); };
  Outcome outcome;
  for (unsigned seed = 0; seed < count; ++seed) {
    at::manual_seed(seed);
    const RandomProgram program{seed, 30, statements};
    const Tensor state = square();
    const Tensor eager_state = state.clone();
    auto exec = captured(
        [&](const Tensor& x) { return program(x, state); }, square(),
        {.overlap = Overlap::on, .verify = false, .state = {state}, .fuse = seed % 16 == 1});
    bool identical = true;
    for (int call = 0; call < 5; ++call) {
      const Tensor x = square();
      identical = same(or_throw(exec(x)), program(x, eager_state)) && identical;
    }
    outcome.wrong += identical && same(state, eager_state) ? 0 : 1;
    outcome.overlapped += exec.report().longest_path < exec.report().nodes ? 1 : 0;
  }
  return outcome;
}

GPU_TEST("random programs with delays and products are bit-identical to eager when overlapped") {
  auto statements = announced_statements();
  statements.insert(statements.end(), 2, RandomProgram::product());
  const Outcome outcome = run_programs(150, statements);
  CHECK_EQ(outcome.wrong, 0);
  CHECK_EQ(outcome.overlapped, 150);
}

GPU_TEST("random programs with raw launches are bit-identical to eager when overlapped") {
  auto statements = announced_statements();
  statements.emplace_back([](const Tensor& to, const Tensor& from, std::int64_t at) {
    raw_late_copy(to, from, 20 + at);
  });
  statements.emplace_back(
      [](const Tensor& to, const Tensor& from, std::int64_t) { test::raw_copy(to, from); });
  const Outcome outcome = run_programs(150, statements);
  CHECK_EQ(outcome.wrong, 0);
  CHECK_EQ(outcome.overlapped, 150);
}

// No products here: cuBLAS can hang when two of them race for one workspace.
ISOLATED_GPU_TEST("the random programs fail when any one kind of hazard is ignored") {
  for (bool Hazards::* const kind :
       {&Hazards::read_after_write, &Hazards::write_after_read, &Hazards::write_after_write}) {
    reprise::detail::hazards_for_testing().*kind = false;
    CHECK_GT(run_programs(30, announced_statements()).wrong, 0);
    reprise::detail::hazards_for_testing().*kind = true;
  }
  CHECK_EQ(run_programs(30, announced_statements()).wrong, 0);
}

GPU_TEST("independent branches overlap unless that is turned off") {
  const Tensor x = row();
  for (const Overlap mode : all_modes) {
    INFO("mode ", mode);
    auto exec = captured(branches, row(), {.overlap = mode});
    CHECK(same(or_throw(exec(x)), branches(x)));
    const reprise::Report& report = exec.report();
    CHECK_EQ(report.overlapped, report.longest_path < report.nodes / 2);
    if (mode == Overlap::automatic) {
      REQUIRE((report.chain_us && report.overlapped_us));
      if (report.overlapped) CHECK_LE(*report.overlapped_us, *report.chain_us);
      if (*report.overlapped_us < *report.chain_us / 2) CHECK(report.overlapped);
    } else {
      CHECK_EQ(report.overlapped, mode == Overlap::on);
    }
  }
}

GPU_TEST("timing both forms leaves state and the random sequence alone") {
  const Tensor calls = at::zeros({}, gpu());
  const auto noisy = [](const Tensor& x) { return branches(x) + at::rand_like(x); };
  const Tensor x = row();
  const Tensor expected = test::draws(2, 2, [&] { return noisy(x); });
  at::manual_seed(2);
  auto exec = captured([&](const Tensor& in) { return calls.add_(1), noisy(in); }, x);
  CHECK(exec.report().overlapped_us.has_value());
  CHECK_EQ(calls.item<int>(), 0);
  for (int i = 0; i < 2; ++i) CHECK(same(or_throw(exec(x)), expected[i]));
}

GPU_TEST("forward and backward of an ensemble are bit-identical in every mode") {
  std::vector<Tensor> weights(4);
  for (Tensor& weight : weights) weight = at::randn({8192, 32}, gpu()).div_(90).requires_grad_();
  const Tensor filter = at::randn({4, 32, 1, 1}, gpu()).requires_grad_();
  const auto gradients = [&](const Tensor& x) {
    std::vector<Tensor> members;
    for (const Tensor& weight : weights) members.push_back(x.mm(weight).tanh());
    const Tensor features = at::stack(members).view({4, 32, 4, 8});
    std::vector<Tensor> parameters = weights;
    parameters.push_back(filter);
    return torch::autograd::grad({at::conv2d(features, filter).square().sum()}, parameters);
  };
  const bool was_deterministic = at::globalContext().deterministicCuDNN();
  at::globalContext().setDeterministicCuDNN(true);
  const Tensor x = at::randn({32, 8192}, gpu());
  const std::vector<Tensor> expected = gradients(x);
  for (const Overlap mode : all_modes) {
    auto exec = captured(gradients, x, {.overlap = mode});
    if (mode == Overlap::on) CHECK_LT(exec.report().longest_path, exec.report().nodes);
    for (int call = 0; call < 10; ++call) {
      const std::vector<Tensor> actual = or_throw(exec(x));
      for (std::size_t i = 0; i < expected.size(); ++i) CHECK(same(actual.at(i), expected[i]));
    }
  }
  at::globalContext().setDeterministicCuDNN(was_deterministic);
}

ISOLATED_GPU_TEST("the first backward pass of a process overlaps as well as a later one") {
  const std::vector<Tensor> members = at::randn({8, 64, 64}, gpu()).unbind();
  const auto forces = [&](const Tensor& positions) {
    const Tensor x = positions.detach().requires_grad_();
    std::vector<Tensor> energies;
    for (const Tensor& weight : members) energies.push_back(x.mm(weight).tanh().mm(weight).tanh());
    return torch::autograd::grad({at::stack(energies).sum()}, {x})[0];
  };
  const Tensor x = at::randn({64, 64}, gpu());
  const reprise::Report first = captured(forces, x, {.overlap = Overlap::on}).report();
  const reprise::Report later = captured(forces, x, {.overlap = Overlap::on}).report();
  CHECK_EQ(first.longest_path, later.longest_path);
  CHECK_LT(first.pool_bytes, later.pool_bytes + (16 * test::mebibyte));
}

GPU_TEST("operators outside aten are barriers and the report names them") {
  (void)hidden_state();
  const auto stash = find_operator<void(const Tensor&)>("reprise_overlap_test::stash");
  const auto fetch = find_operator<Tensor(const Tensor&)>("reprise_overlap_test::fetch");
  const auto body = [&](const Tensor& x) {
    stash.call(x.sin());
    return fetch.call(x) + x.cos();
  };
  auto exec = captured(body, row(), {.overlap = Overlap::on, .verify = false});
  for (int call = 0; call < 3; ++call) {
    const Tensor x = row();
    CHECK(same(or_throw(exec(x)), x.sin() + x.cos()));
  }
  CHECK(mentions(exec.report().blockers, "reprise_overlap_test::stash"));
}

GPU_TEST("a graph with raw work is timed only where its state is named") {
  const Tensor state = at::zeros({64}, gpu());
  const auto body = [&](const Tensor& x) {
    test::raw_copy(state, x);
    return branches(x);
  };
  auto unnamed = captured(body, row());
  CHECK_FALSE(unnamed.report().overlapped);
  CHECK_FALSE(unnamed.report().overlapped_us.has_value());
  CHECK_FALSE(unnamed.report().blockers.empty());
  CHECK(mentions(unnamed.report().notes, "roll"));
  CHECK(captured(body, row(), {.state = {state}}).report().overlapped_us.has_value());
}

GPU_TEST("branches made with StreamScope are kept in every mode") {
  const std::array<c10::Stream, 2> sides{c10::cuda::getStreamFromPool(),
                                         c10::cuda::getStreamFromPool()};
  const auto body = [&](const Tensor& x) {
    const Tensor results = x.new_empty({2, 64});
    std::vector<reprise::Event> done;
    for (int i = 0; i < 2; ++i) {
      reprise::StreamScope scope{sides.at(i)};
      late_copy(results[i], x, 100);
      results[i].mul_(i + 2).sin_();
      done.push_back(scope.detach());
    }
    for (reprise::Event& event : done) or_throw(event.wait());
    return results.sum(0);
  };
  for (const Overlap mode : all_modes) {
    auto exec = captured(body, row(), {.overlap = mode});
    CHECK_EQ(exec.report().fusions.at(0).kernels, 2);
    CHECK_LE(exec.report().longest_path, exec.report().nodes - 2);
    const Tensor x = row();
    CHECK(same(or_throw(exec(x)), (x * 2).sin() + (x * 3).sin()));
  }
}

GPU_TEST("overlap takes no more memory than it is allowed") {
  constexpr std::size_t budget = 32 * test::mebibyte;
  const auto body = [](const Tensor& x) {
    std::vector<Tensor> sums;
    for (int i = 0; i < 32; ++i) sums.push_back((x * i).sin().sum());
    return at::stack(sums);
  };
  const Tensor x = at::randn({test::mebibyte}, gpu());
  const std::size_t chain = captured(body, x, {.overlap = Overlap::off}).report().pool_bytes;
  auto exec = captured(body, x, {.overlap = Overlap::on, .overlap_memory = budget});
  CHECK_LE(exec.report().pool_bytes, chain + budget);
  CHECK(same(or_throw(exec(x)), body(x)));
  auto tuned = captured(body, x);
  if (!tuned.report().overlapped) CHECK_LE(tuned.report().pool_bytes, chain);
}

GPU_TEST("past the node limit the chain is kept and the report says so") {
  const auto body = [](const Tensor& x) {
    const std::array halves{at::zeros_like(x), at::zeros_like(x)};
    for (std::size_t i = 0; i < 16'400; ++i) halves.at(i % 2).add_(x);
    return halves[0] + halves[1];
  };
  const Tensor x = at::ones({8}, gpu());
  auto exec = captured(body, x, {.overlap = Overlap::on, .fuse = false});
  CHECK_FALSE(exec.report().overlapped);
  CHECK_FALSE(exec.report().blockers.empty());
  CHECK(same(or_throw(exec(x * 2)), x * 32'800));
}

GPU_TEST("the DOT text labels nodes by operator and marks the critical path") {
  const auto body = [](const Tensor& x) { return x.sin().exp().tanh() + x.cos(); };
  const std::string dot = captured(body, row(), {.overlap = Overlap::on, .fuse = false}).dot();
  CHECK(dot.starts_with("digraph"));
  CHECK_NE(dot.find("->"), std::string::npos);
  // What follows an operator's name on its line: the node's attributes.
  const auto style_of = [&](std::string_view name) {
    const std::size_t start = dot.find(name);
    REQUIRE_NE(start, std::string::npos);
    return dot.substr(start + name.size(), dot.find('\n', start) - start - name.size());
  };
  CHECK_EQ(style_of("exp"), style_of("tanh"));
  CHECK_NE(style_of("exp"), style_of("cos"));
}

}  // namespace overlap_test
#endif
