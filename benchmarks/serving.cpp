// A threaded server with random batch sizes, and what each of its buckets costs the GPU.
#include <ATen/cuda/CUDAEvent.h>

#include <atomic>
#include <future>
#include <memory>
#include <mutex>
#include <random>
#include <thread>

#include "harness.hpp"
#include "reprise/reprise.hpp"

namespace {

using bench::Tensors;
using reprise::or_throw;
using Sizes = std::vector<int64_t>;

constexpr int64_t width = 256, largest = 32;

at::Tensor random_rows(int64_t rows) { return at::randn({rows, width}, at::kCUDA); }

bench::Body random_mlp() {
  Tensors weights(8);
  for (auto& weight : weights) weight = random_rows(width) * std::sqrt(2.0 / width);
  return [weights](const Tensors& in) {
    auto x = in[0];
    for (const auto& weight : weights) x = at::gelu(at::linear(x, weight));
    return Tensors{x};
  };
}

/// A hand-written graph for each of `buckets`. The mutex covers only the enqueueing;
/// an event orders callers.
bench::Body by_hand(const bench::Body& body, const Sizes& buckets) {
  struct Shared {
    std::map<int64_t, bench::HandWritten> graphs;
    std::mutex mutex;
    at::cuda::CUDAEvent idle;
  };
  const auto shared = std::make_shared<Shared>();
  for (const int64_t rows : buckets) {
    shared->graphs.try_emplace(rows, body, Tensors{random_rows(rows)});
  }
  return [shared](const Tensors& in) {
    const int64_t rows = in[0].size(0);
    bench::HandWritten& hand = shared->graphs.lower_bound(rows)->second;
    const auto stream = c10::cuda::getCurrentCUDAStream();
    const auto input = hand.inputs()[0].narrow(0, 0, rows);
    const auto output = hand.outputs()[0].narrow(0, 0, rows);
    const std::scoped_lock lock{shared->mutex};
    shared->idle.block(stream);
    input.copy_(in[0]);
    hand.graph().replay();
    Tensors answer{output.clone()};
    shared->idle.record(stream);
    return answer;
  };
}

bench::Body with_reprise(const bench::Body& body, const Sizes& buckets, size_t instances) {
  const auto net = std::make_shared<reprise::Graphed<Tensors, Tensors>>(reprise::graphed<Tensors>(
      body, {.buckets = reprise::Buckets{.sizes = buckets}, .instances = instances}));
  return [net](const Tensors& in) { return or_throw((*net)(in)); };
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
  const bench::Body mlp = random_mlp();
  Tensors requests;
  for (int64_t rows = 1; rows <= largest; ++rows) requests.push_back(random_rows(rows));

  const Sizes one{largest}, three{8, 16, largest};
  const std::vector<std::pair<std::string, bench::Body>> contenders{
      {"eager", mlp},
      {"32: hand-written", by_hand(mlp, one)},
      {"32: reprise", with_reprise(mlp, one, 1)},
      {"32: reprise, 4 instances", with_reprise(mlp, one, 4)},
      {"8, 16, 32: hand-written", by_hand(mlp, three)},
      {"8, 16, 32: reprise", with_reprise(mlp, three, 1)},
      {"8, 16, 32: reprise, 4 instances", with_reprise(mlp, three, 4)}};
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

void bucket(bench::Suite& suite, int64_t rows) {
  const bench::Body mlp = random_mlp();
  const Tensors in{random_rows(rows)};
  bench::HandWritten hand{mlp, in};
  const bench::Body net = with_reprise(mlp, {rows}, 1);
  bench::require_close("hand-written", hand(in), mlp(in));
  bench::require_close("reprise", net(in), mlp(in));
  suite.row(c10::str("rows: ", rows),
            bench::medians({[&] { hand(in); }, [&] { net(in); }}, bench::Timing::latency, 0.2));
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{argc, argv,
                     "Serves an MLP of 8 x (Linear 256, GELU) in float32, with several lists of\n"
                     "buckets. Workloads: server, buckets."};

  suite.table("Server: 8 threads, batches of 1 to 32",
              {"requests/s", "over eager", "over one hand-written graph"});
  suite.run("server", [&] { server(suite); });

  suite.table("Latency of one bucket, us", {"hand-written", "reprise"});
  for (const int64_t rows : {4, 8, 16, 32}) suite.run("buckets", [&] { bucket(suite, rows); });
  return suite.finish();
}
