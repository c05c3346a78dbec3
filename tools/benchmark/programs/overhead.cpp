// What reprise's checks and its cache add to a call. These are fractions of a microsecond, less
// than two processes differ by, so both sides share one.
#include "suite.hpp"
#include "ten_kernels.hpp"
#include "with_reprise.hpp"

namespace {

using bench::random_tensors;
using bench::ten_kernels;
using bench::Tensors;
using bench::Timing;
using reprise::or_throw;

void replay_alone(bench::Suite& suite, size_t weight_count, double target) {
  const auto weights = random_tensors(weight_count);
  const bench::Body body = [&](const Tensors& in) {
    return ten_kernels(weights.empty() ? in : Tensors{in[0], at::stack(weights).mean(0)});
  };
  const auto example = random_tensors(1);
  bench::HandWritten hand{body, example};
  auto exec = or_throw(reprise::capture(body, example));

  const auto input = random_tensors(1);
  exec.inputs()[0].copy_(input[0]);
  or_throw(exec.replay());
  bench::require_close("reprise", exec.outputs(), body(input));
  bench::require_close("hand-written", hand(input), body(input));

  const auto us = bench::medians({[&] { hand.graph().replay(); }, [&] { or_throw(exec.replay()); }},
                                 Timing::host);
  suite.row(c10::str("weights: ", weight_count), {us[0], us[1], us[1] - us[0]},
            bench::at_most(target));
}

void cache_hit(bench::Suite& suite, const std::string& name, reprise::GraphedOptions options) {
  const auto batches = bench::seeded_batches([] { return random_tensors(4); });
  const auto net = std::make_shared<reprise::Graphed<Tensors, Tensors>>(
      reprise::graphed<Tensors>(bench::Body{ten_kernels}, std::move(options)));
  std::vector<bench::Call> calls;
  for (const bench::Body& run :
       {bench::calling(bench::captured(ten_kernels, batches.back())), bench::calling(net)}) {
    for (const Tensors& batch : batches) bench::require_close(name, run(batch), ten_kernels(batch));
    calls.push_back(bench::in_rotation(run, batches));
  }
  const auto us = bench::medians(calls, Timing::host);
  TORCH_CHECK(net->stats().captures == 1 && net->stats().replays > 100, "calls missed the cache");
  suite.row(name, {us[0], us[1], us[1] - us[0]}, bench::at_most(1));
}

/// The generated kernels of a `Graphed` can use the tensors of a call directly. A `GraphExec`
/// always has its two copy nodes, since its user may look at its buffers.
void without_copy_nodes(bench::Suite& suite, int64_t elements) {
  const bench::Body body = [](const Tensors& in) { return Tensors{(in[0] * 2).sin() + in[0]}; };
  const auto batches =
      bench::seeded_batches([&] { return Tensors{at::randn({elements}, at::kCUDA)}; });
  const auto net = std::make_shared<reprise::Graphed<Tensors, Tensors>>(
      reprise::graphed<Tensors>(body, {.recheck = 0}));
  std::vector<bench::Call> calls;
  for (const bench::Body& run :
       {bench::calling(bench::captured(body, batches[0])), bench::calling(net)}) {
    bench::require_close("reprise", run(batches[0]), body(batches[0]));
    calls.push_back(bench::in_rotation(run, batches));
  }
  const reprise::Report report = net->report().value();
  TORCH_CHECK(report.folded_inputs && report.folded_outputs, "the graph has kept a copy node");
  const auto us = bench::medians(calls);
  suite.row(c10::str(elements, " floats"), {us[0], us[1], us[1] / us[0]}, bench::at_most(0.9));
}

/// The body writes each of `count` inputs, and each has a destination.
double many_arguments(int64_t count, bool columns) {
  const auto parts = [&] { return at::zeros({count, count}, at::kCUDA).unbind(columns ? 1 : 0); };
  const bench::Body body = [](const Tensors& in) {
    at::_foreach_add_(in, 1);
    return in;
  };
  const Tensors in = parts();
  const Tensors out = parts();
  auto exec = or_throw(reprise::capture(body, in));
  or_throw(exec.into(in, out));
  bench::require_close("reprise", out, body(parts()));
  return bench::medians({[&] { or_throw(exec.into(in, out)); }}, Timing::host).front();
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{argc, argv};
  suite.table("Host time of replay(), us", {"CUDAGraph", "reprise", "extra"});
  suite.run("replay", [&] { replay_alone(suite, 0, 0); });
  suite.run("replay", [&] { replay_alone(suite, 300, 2); });

  suite.table("Host time of a cache hit, us", {"GraphExec", "Graphed", "extra"});
  suite.run("cache_hit", [&] { cache_hit(suite, "exact shape", {}); });
  suite.run("cache_hit", [&] {
    cache_hit(suite, "padded to a bucket", {.buckets = reprise::Buckets{.sizes = {1024, 5120}}});
  });

  suite.table("Latency of a pointwise graph, us", {"with copy nodes", "without", "ratio"});
  for (const int64_t elements : {1 << 10, 1 << 22})
    suite.run("copy_nodes", [&] { without_copy_nodes(suite, elements); });

  suite.table("Host time with written inputs and destinations, us", {"100", "1,000", "ratio"});
  for (const bool columns : {false, true}) {
    suite.run("arguments", [&] {
      const double few = many_arguments(100, columns);
      const double many = many_arguments(1000, columns);
      suite.row(columns ? "columns of a matrix" : "rows of a matrix", {few, many, many / few},
                bench::at_most(15));
    });
  }
  return suite.finish();
}
