// `graphed` takes ordinary libtorch code as it is, and gives what eager mode gives.

#include <algorithm>
#include <cstdint>
#include <exception>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/uses_nn.hpp"
#include "support/uses_tensor.hpp"
// After libtorch's headers.
#include "support/devices.hpp"
#include "support/test.hpp"

namespace everyday_test {

namespace everyday = test::everyday;
using at::Tensor;
using everyday::Tensors;
using everyday::Use;
using everyday::Uses;

Uses all_uses() {
  Uses all;
  for (const Uses& area : {everyday::layer_uses(), everyday::sequence_uses(), everyday::loss_uses(),
                           everyday::functional_uses(), everyday::linalg_uses(),
                           everyday::indexing_uses(), everyday::statistics_uses()}) {
    all.insert(all.end(), area.begin(), area.end());
  }
  return all;
}

/// Backward runs inside the graphed body, or `through` its results.
enum class Direction { forward, backward, through };

std::string title(const Use& use, Direction direction) {
  return use.name + (direction == Direction::forward    ? ", forward"
                     : direction == Direction::backward ? ", backward"
                                                        : ", as a block");
}

using Body = decltype(everyday::Instance::body);

/// Two of these are twins: they have equal state, and share none. `wrap` is given what to graph.
everyday::Instance instance_of(const Use& use, Direction direction, c10::Device device,
                               const std::function<Body(Body)>& wrap = std::identity{}) {
  at::manual_seed(1);
  everyday::Instance made = use.make(device);
  if (direction == Direction::through) made.body = wrap(made.body);
  everyday::Instance instance = made;
  instance.body = [made, direction](const Tensor& x) {
    const at::AutoGradMode mode{direction != Direction::forward};
    return direction == Direction::forward ? made.body(x) : everyday::with_gradients(made, x);
  };
  if (direction != Direction::through) instance.body = wrap(instance.body);
  return instance;
}

/// Drawn on the CPU, so that the test without a GPU sees the same values.
Tensors inputs_of(const Use& use, c10::Device device) {
  at::manual_seed(3);  // With this one, the two give other shapes and take other branches.
  const Tensor a = at::randn(use.shape).to(device);
  const Tensor b = at::randn(use.shape).to(device);
  return {a, b, a, a, a, a, b, a};
}

/// Asks the CPU, so that a use meets the GPU for the first time inside `graphed`.
std::vector<Direction> directions_of(const Use& use) {
  const Tensors results = use.make(at::kCPU).body(inputs_of(use, at::kCPU)[0].requires_grad_());
  if (std::ranges::none_of(results, &Tensor::requires_grad)) return {Direction::forward};
  return {Direction::forward, Direction::backward, Direction::through};
}

/// Empty if there is none. Every bit counts, unless eager calls do not repeat their own: then that
/// `varies`.
std::string difference(const Tensors& actual, const Tensors& eager, bool varies) {
  if (actual.size() != eager.size())
    return c10::str(actual.size(), " tensors instead of ", eager.size());
  for (std::size_t i = 0; i < eager.size(); ++i) {
    const Tensor a = actual[i].detach().cpu();
    const Tensor e = eager[i].detach().cpu();
    if (a.dtype() != e.dtype() || a.sizes() != e.sizes() ||
        actual[i].device() != eager[i].device()) {
      return c10::str("tensor ", i, " is ", actual[i].toString(), a.sizes(), " instead of ",
                      eager[i].toString(), e.sizes());
    }
    if (!e.isfinite().all().item<bool>()) return c10::str("tensor ", i, " is not finite in eager");
    if (at::equal(a, e)) continue;
    if (!e.is_floating_point() && !e.is_complex()) return c10::str("tensor ", i, " differs");
    const auto error = (a - e).abs().max().item<double>();
    const auto magnitude = e.abs().max().item<double>();
    if (!(varies && error <= 1e-4 * magnitude))
      return c10::str("tensor ", i, " is off by ", error, " at a magnitude of ", magnitude);
  }
  return {};
}

/// The first difference of `instance` from an eager twin, in eight calls and in the state they
/// leave.
std::string unlike_twin(const everyday::Instance& instance, const Use& use, Direction direction,
                        c10::Device device, const std::function<bool()>& has_varied) {
  const everyday::Instance twin = instance_of(use, direction, device);
  std::vector<std::pair<Tensors, Tensors>> calls;
  bool varies = false;
  for (const Tensor& x : inputs_of(use, device)) {
    at::manual_seed(calls.size() + 1);
    const Tensors actual = instance.body(x);
    at::manual_seed(calls.size() + 1);
    calls.emplace_back(actual, twin.body(x));
    varies = has_varied();
  }
  for (std::size_t i = 0; i < calls.size(); ++i) {
    if (const std::string found = difference(calls[i].first, calls[i].second, varies);
        !found.empty())
      return c10::str("in call ", i + 1, ", ", found);
  }
  if (const std::string found = difference(instance.parameters, twin.parameters, varies);
      !found.empty())
    return "of the parameters, " + found;
  if (const std::string found = difference(instance.buffers, twin.buffers, varies); !found.empty())
    return "of the buffers, " + found;
  return {};
}

struct Outcome {
  /// Empty if every call succeeded, and had the effect of an eager one.
  std::string fault{};
  std::size_t replays = 0;
};

/// `varies` is set once a graph has found that eager calls of the use do not repeat their bits.
Outcome run_graphed(const Use& use, Direction direction, c10::Device device, bool& varies) {
  Outcome outcome;
  int call = 0;
  bool refused = false;
  try {
    std::optional<reprise::Graphed<Tensor, Tensors>> graphed;
    const auto wrap = [&](Body body) -> Body {
      // The product is there to be replayed even if the use itself is one break.
      graphed.emplace(reprise::graphed<Tensor>([body](const Tensor& x) { return body(x * 1); }));
      return [&](const Tensor& x) {
        ++call;
        auto result = (*graphed)(x);
        refused = !result;
        return reprise::or_throw(std::move(result));
      };
    };
    const auto has_varied = [&] {
      const std::optional<reprise::Report> report = graphed->report();
      return varies = varies || (report && report->eager_varies);
    };
    outcome.fault =
        unlike_twin(instance_of(use, direction, device, wrap), use, direction, device, has_varied);
    outcome.replays = graphed->stats().replays;
  } catch (const std::exception& error) {
    outcome.fault =
        c10::str(refused ? "graphed" : "eager code", " failed in call ", call, ": ", error.what());
  }
  return outcome;
}

TEST_CASE("there are at least 100 everyday uses") {
  const Uses uses = all_uses();
  std::set<std::string> names;
  for (const Use& use : uses) CHECK_MESSAGE(names.insert(use.name).second, use.name);
  CHECK_GE(names.size(), 100);
}

TEST_CASE("each everyday use runs on the CPU, is finite, and agrees with its twin") {
  int differentiable = 0;
  for (const Use& use : all_uses()) {
    INFO(use.name);
    for (const Direction direction : directions_of(use)) {
      bool varies = false;
      const Outcome outcome = run_graphed(use, direction, at::kCPU, varies);
      CHECK_MESSAGE(outcome.fault.empty(), title(use, direction), ": ", outcome.fault);
      if (direction == Direction::backward) ++differentiable;
    }
  }
  CHECK_GE(differentiable, 100);
}

void check_area(const Uses& uses, c10::Device device) {
  for (const Use& use : uses) {
    bool varies = false;
    for (const Direction direction : directions_of(use)) {
      const Outcome outcome = run_graphed(use, direction, device, varies);
      CHECK_MESSAGE(outcome.fault.empty(), title(use, direction), ": ", outcome.fault);
      if (outcome.fault.empty()) CHECK_MESSAGE(outcome.replays >= 2, title(use, direction));
    }
  }
}

TEST_CASE("each everyday use is followed and replayed on the CPU") {
  const test::GraphsOnCpu graphs;
  check_area(all_uses(), at::kCPU);
}

#if REPRISE_HAS_CUDA
// Isolated, as the other GPU tests of a file share a process and so cannot run side by side.
ISOLATED_GPU_TEST("everyday layers replay") { check_area(everyday::layer_uses(), at::kCUDA); }
ISOLATED_GPU_TEST("everyday sequence models replay") {
  check_area(everyday::sequence_uses(), at::kCUDA);
}
ISOLATED_GPU_TEST("everyday losses replay") { check_area(everyday::loss_uses(), at::kCUDA); }
ISOLATED_GPU_TEST("everyday nn::functional replays") {
  check_area(everyday::functional_uses(), at::kCUDA);
}
ISOLATED_GPU_TEST("everyday linalg and fft replay") {
  check_area(everyday::linalg_uses(), at::kCUDA);
}
ISOLATED_GPU_TEST("everyday indexing replays") { check_area(everyday::indexing_uses(), at::kCUDA); }
ISOLATED_GPU_TEST("everyday statistics and branches replay") {
  check_area(everyday::statistics_uses(), at::kCUDA);
}
#endif

}  // namespace everyday_test
