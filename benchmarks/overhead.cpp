// What a call costs the host, and what that means for a threaded server.
#include <ATen/cuda/CUDAEvent.h>

#include <atomic>
#include <future>
#include <mutex>
#include <random>
#include <thread>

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

/// Requests per second of threads that each have a stream and wait for every answer.
double serve(const std::string& who, const bench::Body& handler, const bench::Body& reference,
             const std::vector<c10::cuda::CUDAStream>& streams, const Tensors& requests) {
  std::atomic<bool> done{false};
  const auto client = [&](size_t id) {
    const c10::cuda::CUDAStreamGuard guard{streams[id]};
    std::minstd_rand random(id + 1);
    Tensors request, answer;
    int served = 0;
    const double elapsed = bench::seconds([&] {
      for (; served == 0 || !done; ++served) {
        request = {requests[random() % requests.size()]};
        answer = handler(request);
        bench::synchronize();
      }
    });
    bench::require_close(who, answer, reference(request));
    return served / elapsed;
  };
  bench::synchronize();
  std::vector<std::future<double>> clients;
  clients.reserve(streams.size());
  for (size_t id = 0; id < streams.size(); ++id) {
    clients.push_back(std::async(std::launch::async, client, id));
  }
  std::this_thread::sleep_for(std::chrono::milliseconds{150});
  done = true;
  double rate = 0;
  for (auto& each : clients) rate += each.get();
  return rate;
}

void server(bench::Suite& suite) {
  constexpr int64_t width = 256, largest = 32;
  auto weights = random_tensors(8, {width, width});
  for (auto& weight : weights) weight *= std::sqrt(2.0 / width);
  const bench::Body mlp = [&](const Tensors& in) {
    auto x = in[0];
    for (const auto& weight : weights) x = at::gelu(at::linear(x, weight));
    return Tensors{x};
  };
  Tensors requests;
  for (int64_t rows = 1; rows <= largest; ++rows) {
    requests.push_back(at::randn({rows, width}, at::kCUDA));
  }

  // One graph for the largest batch. The mutex covers only the enqueueing; an event orders callers.
  bench::HandWritten hand{mlp, {requests.back()}};
  std::mutex mutex;
  at::cuda::CUDAEvent idle;
  const bench::Body by_hand = [&](const Tensors& in) {
    const auto stream = c10::cuda::getCurrentCUDAStream();
    const auto input = hand.inputs()[0].narrow(0, 0, in[0].size(0));
    const auto output = hand.outputs()[0].narrow(0, 0, in[0].size(0));
    const std::scoped_lock lock{mutex};
    idle.block(stream);
    input.copy_(in[0]);
    hand.graph().replay();
    Tensors answer{output.clone()};
    idle.record(stream);
    return answer;
  };

  reprise::GraphedOptions options{.buckets = reprise::Buckets{.dim = 0, .sizes = {8, 16, largest}}};
  auto net = reprise::graphed<Tensors>(mlp, options);
  options.instances = 4;
  auto several = reprise::graphed<Tensors>(mlp, options);

  const std::vector<std::pair<std::string, bench::Body>> contenders{
      {"eager", mlp},
      {"hand-written behind a mutex", by_hand},
      {"reprise", [&](const Tensors& in) { return or_throw(net(in)); }},
      {"reprise, 4 instances", [&](const Tensors& in) { return or_throw(several(in)); }}};
  std::vector<c10::cuda::CUDAStream> streams;
  while (streams.size() < 8) streams.push_back(c10::cuda::getStreamFromPool());

  constexpr int warm_rounds = 2, timed_rounds = 5;
  std::vector<std::vector<double>> rates(contenders.size());
  for (int round = 0; round < warm_rounds + timed_rounds; ++round) {
    for (size_t i = 0; i < contenders.size(); ++i) {
      const double rate = serve(contenders[i].first, contenders[i].second, mlp, streams, requests);
      if (round >= warm_rounds) rates[i].push_back(rate);
    }
  }
  for (size_t i = 0; i < contenders.size(); ++i) {
    const double rate = bench::median(rates[i]);
    suite.row(contenders[i].first,
              {rate, rate / bench::median(rates[0]), rate / bench::median(rates[1])});
  }
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{
      argc, argv,
      "Times calls of a ten-kernel body on float32 tensors of 4,096 elements, and a\n"
      "threaded server. Workloads: host, back_to_back, replay, cache_hit, server."};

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

  suite.table("Server: 8 threads, batches of 1 to 32, MLP of 8 x (Linear 256, GELU)",
              {"requests/s", "over eager", "over hand-written"});
  suite.run("server", [&] { server(suite); });
  return suite.finish();
}
