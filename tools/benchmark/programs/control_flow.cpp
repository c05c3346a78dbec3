// A solver whose loop runs on the device, against loops that ask the host, and what a branch costs.
#include "../../../examples/conjugate_gradient.hpp"
#include "suite.hpp"
#include "with_reprise.hpp"

namespace {

using at::Tensor;
using bench::Tensors;
using reprise::or_throw;

constexpr double tolerance = 1e-8;

Tensors flat(const cg::State& s) { return {s.x, s.r, s.p, s.rr, s.iterations}; }

/// A graph of so many iterations, after each of which the host reads one bool. It may overshoot.
bench::Body by_hand(int iterations, const Tensor& example) {
  Tensors first = flat(cg::start(example));
  first.push_back(first[3]);
  const bench::Body advance = [=](const Tensors& in) -> Tensors {
    cg::State s{in[0], in[1], in[2], in[3], in[4]};
    for (int i = 0; i < iterations; ++i) s = cg::iterate(s);
    at::_foreach_copy_({in[0], in[1], in[2], in[3]}, {s.x, s.r, s.p, s.rr});
    in[4].copy_(s.iterations);
    return {s.rr > in[5]};
  };
  return [graph = std::make_shared<bench::HandWritten>(advance, first)](const Tensors& in) {
    Tensors state = flat(cg::start(in[0]));
    state.push_back(state[3] * (tolerance * tolerance));
    graph->upload(state);
    for (bool more = true; more; more = graph->outputs()[0].item<bool>()) graph->graph().replay();
    return Tensors{graph->inputs()[0].clone(), graph->inputs()[4].clone()};
  };
}

void conjugate_gradient(bench::Suite& suite) {
  const auto batches = bench::seeded_batches(
      [] { return Tensors{at::randn({128, 128}, at::device(at::kCUDA).dtype(at::kDouble))}; });
  const bench::Body eager = [](const Tensors& in) {
    const auto [x, iterations] = cg::solve({in[0], tolerance});
    return Tensors{x, iterations};
  };
  const std::vector<bench::Body> contenders{
      eager, by_hand(1, batches[0][0]), by_hand(16, batches[0][0]),
      bench::calling(bench::captured(eager, batches[0], {.numerics = reprise::Numerics::fast})),
      bench::calling(bench::captured(eager, batches[0]))};

  std::vector<bench::Call> calls;
  std::vector<double> counts;
  for (const bench::Body& run : contenders) {
    for (const Tensors& batch : batches) {
      const Tensors expected = eager(batch), actual = run(batch);
      bench::require_close("a solver", {actual[0]}, {expected[0]}, 1e-6);
      if (&run != &contenders.back()) continue;
      TORCH_CHECK(actual[0].equal(expected[0]) && actual[1].equal(expected[1]),
                  "the graph's iterations are not eager's");
      counts.push_back(actual[1].item<double>());
    }
    calls.push_back(bench::in_rotation(run, batches));
  }
  std::vector<double> figures{bench::median(counts)};
  for (const double us : bench::medians(calls, bench::Timing::latency, 3))
    figures.push_back(us / 1000);
  suite.row("128 x 128, float64", figures, bench::at_most(8));
}

using Branch = std::function<Tensor(const Tensor& predicate, const Tensor& x)>;

/// Twenty products with `branch` after each, against the products alone.
void cost_of_branch(bench::Suite& suite, const std::string& name, const Branch& branch,
                    const std::optional<bench::Target>& target) {
  constexpr int count = 20;
  const Tensor weight = at::randn({32, 32}, at::kCUDA) / 6;
  const auto body_with = [&](const Branch& after) -> bench::Body {
    return [&, after](const Tensors& in) {
      Tensor x = in[1];
      for (int i = 0; i < count; ++i) x = after(in[0], x.mm(weight));
      return Tensors{x};
    };
  };
  const Tensor no = at::zeros({}, at::device(at::kCUDA).dtype(at::kBool));
  const Tensors skips{no, at::randn({32, 32}, at::kCUDA)}, takes{~no, skips[1]};
  const bench::Body eager = body_with(branch);
  const auto plain =
      bench::calling(bench::captured(body_with([](auto&, auto& x) { return x; }), skips));
  const auto graph = bench::calling(bench::captured(eager, skips));
  for (const Tensors& in : {skips, takes}) bench::require_close(name, graph(in), eager(in));
  TORCH_CHECK(!graph(skips)[0].equal(graph(takes)[0]), "the predicate plays no part");
  const auto us =
      bench::medians({[&] { plain(skips); }, [&] { graph(takes); }, [&] { graph(skips); }});
  suite.row(name, {(us[1] - us[0]) / count, (us[2] - us[0]) / count}, target);
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{argc, argv};
  suite.table("Conjugate gradient, ms for a solve",
              {"iterations", "eager", "a graph for each iteration", "sixteen to a graph",
               "while_loop, fast", "while_loop"});
  suite.run("solver", [&] { conjugate_gradient(suite); });

  suite.table("Cost of a cond with one small kernel, us", {"if true", "if false"});
  suite.run("branch", [&] {
    using reprise::cond;
    const auto in_place = [](const Tensor& holds, const Tensor& x) {
      return cond(holds, [&] { x.sin_(); }, [] {}), x;
    };
    const auto or_itself = [](const Tensor& holds, const Tensor& x) {
      return cond(holds, [&] { return x.sin(); }, [&] { return x; });
    };
    const auto or_another = [](const Tensor& holds, const Tensor& x) {
      return cond(holds, [&] { return x.sin(); }, [&] { return x.cos(); });
    };
    cost_of_branch(suite, "Or else nothing", in_place, bench::at_most(5));
    cost_of_branch(suite, "Or else its input", or_itself, bench::at_most(5));
    cost_of_branch(suite, "Or else another kernel", or_another, std::nullopt);
  });
  return suite.finish();
}
