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
  return suite.finish();
}
