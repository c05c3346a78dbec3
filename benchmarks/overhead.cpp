// What a call costs the host.
#include "harness.hpp"
#include "reprise/reprise.hpp"

namespace {

using bench::Tensors;
using bench::Timing;
using reprise::or_throw;

Tensors random_tensors(size_t count, at::IntArrayRef shape = {4096}) {
  Tensors tensors(count);
  for (auto& tensor : tensors) tensor = at::randn(shape, at::kCUDA);
  return tensors;
}

/// A chain of ten kernels that reads up to 16 inputs.
Tensors ten_kernels(const Tensors& in) {
  auto x = in[0];
  for (size_t i = 0; i < 16; i += 2) x = at::addcmul(x, in[i % in.size()], in[(i + 1) % in.size()]);
  const auto y = x.tanh();
  return {y, x * y};
}

/// Checks `run` against `ten_kernels`, then gives a call of it whose inputs and outputs never lie
/// where the previous call's did, as in real use.
template <class F>
bench::Call with_fresh_addresses(const std::string& who, size_t inputs, F run) {
  std::vector<Tensors> batches(7);
  for (auto& batch : batches) {
    batch = random_tensors(inputs);
    bench::require_close(who, run(batch), ten_kernels(batch));
  }
  return [run, batches, kept = Tensors{}, turn = size_t{0}]() mutable {
    kept = run(batches[turn++ % batches.size()]);
  };
}

/// The same for a reprise callable, which must outlive the call.
template <class Callable>
bench::Call calling(Callable& callable, size_t inputs) {
  return with_fresh_addresses("reprise", inputs,
                              [&](const Tensors& in) { return or_throw(callable(in)); });
}

void host_time(bench::Suite& suite, size_t inputs, double target) {
  const auto example = random_tensors(inputs);
  bench::HandWritten hand{ten_kernels, example};
  auto exec = or_throw(reprise::capture(bench::Body{ten_kernels}, example));
  const auto by_hand = [&](const Tensors& in) { return hand(in); };
  const auto us =
      bench::medians({with_fresh_addresses("eager", inputs, ten_kernels),
                      with_fresh_addresses("hand-written", inputs, by_hand), calling(exec, inputs)},
                     Timing::host);
  suite.row(c10::str("inputs: ", inputs), {us[0], us[1], us[2], us[1] / us[2]},
            bench::at_least(target));
}

void back_to_back(bench::Suite& suite, size_t inputs) {
  const auto example = random_tensors(inputs);
  bench::HandWritten hand{ten_kernels, example};
  auto exec = or_throw(reprise::capture(bench::Body{ten_kernels}, example));
  const auto by_hand = [&](const Tensors& in) { return hand(in); };
  const auto bare = [graph = hand.graph().raw_cuda_graph_exec(),
                     stream = c10::cuda::getCurrentCUDAStream().stream()] {
    C10_CUDA_CHECK(cudaGraphLaunch(graph, stream));
  };
  const auto us = bench::medians(
      {with_fresh_addresses("hand-written", inputs, by_hand), bare, calling(exec, inputs)},
      Timing::back_to_back);
  suite.row(c10::str("inputs: ", inputs), {us[0], us[1], us[2], us[2] / us[1]},
            bench::at_most(1.3));
}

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
  constexpr size_t inputs = 4;
  auto exec = or_throw(reprise::capture(bench::Body{ten_kernels}, random_tensors(inputs)));
  auto net = reprise::graphed<Tensors>(bench::Body{ten_kernels}, std::move(options));
  const auto us = bench::medians({calling(exec, inputs), calling(net, inputs)}, Timing::host);
  TORCH_CHECK(net.stats().captures == 1 && net.stats().replays > 100, "the calls missed the cache");
  suite.row(name, {us[0], us[1], us[1] - us[0]}, bench::at_most(1));
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{argc, argv,
                     "Times calls of a ten-kernel body on float32 tensors of 4,096 elements.\n"
                     "Workloads: host, back_to_back, replay, cache_hit."};

  suite.table("Host time per call, us", {"eager", "hand-written", "reprise", "speed-up"});
  suite.run("host", [&] { host_time(suite, 1, 3); });
  suite.run("host", [&] { host_time(suite, 4, 5); });
  suite.run("host", [&] { host_time(suite, 16, 8); });

  suite.table("Calls back to back, us", {"hand-written", "bare launch", "reprise", "over bare"});
  for (const size_t inputs : {1, 4, 16}) {
    suite.run("back_to_back", [&] { back_to_back(suite, inputs); });
  }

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
