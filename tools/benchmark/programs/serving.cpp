// One contender's requests a second, in a threaded server with random batch sizes. A workload is
// one_bucket or three_buckets, with _x4 at its end for four instances.
#include <ATen/cuda/CUDAEvent.h>

#include <atomic>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <random>
#include <thread>

#include "with_reprise.hpp"
#include "workloads.hpp"

namespace {

using bench::Tensors;
using Sizes = std::vector<int64_t>;
using Streams = std::vector<c10::cuda::CUDAStream>;

constexpr int64_t width = 256, largest = 32;

at::Tensor random_rows(int64_t rows) { return at::randn({rows, width}, at::kCUDA); }

/// A hand-written graph for each bucket and instance. As with reprise, `streams` take the
/// instances in turn. The mutex covers only the enqueueing; an event orders an instance's callers.
bench::Body by_hand(const bench::Body& body, const Sizes& buckets, size_t count,
                    const Streams& streams) {
  struct Instance {
    std::map<int64_t, bench::HandWritten> graphs;
    std::mutex mutex;
    at::cuda::CUDAEvent idle;
  };
  const auto instances = std::make_shared<std::deque<Instance>>(count);
  for (Instance& instance : *instances) {
    const c10::cuda::CUDAStream capture_stream = c10::cuda::getStreamFromPool();
    for (const int64_t rows : buckets) {
      instance.graphs.try_emplace(rows, body, Tensors{random_rows(rows)}, capture_stream);
    }
  }
  return [instances, streams](const Tensors& in) {
    const auto stream = c10::cuda::getCurrentCUDAStream();
    const auto position = static_cast<size_t>(std::ranges::find(streams, stream) - streams.begin());
    Instance& instance = (*instances)[position % instances->size()];
    const int64_t rows = in[0].size(0);
    bench::HandWritten& hand = instance.graphs.lower_bound(rows)->second;
    const auto input = hand.inputs()[0].narrow(0, 0, rows);
    const auto output = hand.outputs()[0].narrow(0, 0, rows);
    Tensors answer{at::empty_like(output)};
    const std::scoped_lock lock{instance.mutex};
    instance.idle.block(stream);
    input.copy_(in[0]);
    hand.graph().replay();
    answer[0].copy_(output);
    instance.idle.record(stream);
    return answer;
  };
}

/// Requests per second of threads that each have a stream and wait for every answer.
double serve(const bench::Body& handler, const bench::Body& reference, const Streams& streams,
             const Tensors& requests) {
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
    bench::require_close("the server", answer, reference(request));
    return served / elapsed;
  };
  bench::synchronize();
  std::vector<std::future<double>> clients;
  clients.reserve(streams.size());
  for (size_t id = 0; id < streams.size(); ++id) {
    clients.push_back(std::async(std::launch::async, client, id));
  }
  std::this_thread::sleep_for(std::chrono::milliseconds{100});
  done = true;
  double rate = 0;
  for (auto& each : clients) rate += each.get();
  return rate;
}

void enter(bench::Contender& self) {
  const Sizes buckets = self.workload.starts_with("one") ? Sizes{largest} : Sizes{8, 16, largest};
  const size_t instances = self.workload.ends_with("_x4") ? 4 : 1;
  const bench::Body mlp = bench::mlp(largest).body;
  Tensors requests;
  for (int64_t rows = 1; rows <= largest; ++rows) requests.push_back(random_rows(rows));
  Streams streams;
  while (streams.size() < 8) streams.push_back(c10::cuda::getStreamFromPool());
  for (const at::Tensor& request : requests) mlp({request});

  self.wait_until_alone();
  bench::Body handler = mlp;
  if (self.name == "hand-written") {
    handler = by_hand(mlp, buckets, instances, streams);
  } else if (self.name != "eager") {
    handler = bench::calling(std::make_shared<reprise::Graphed<Tensors, Tensors>>(
        reprise::graphed<Tensors>(mlp, {.buckets = reprise::Buckets{.sizes = buckets},
                                        .capture = bench::options_of(self),
                                        .instances = instances})));
  }
  bench::synchronize();
  // Every stream meets every size before the clock runs.
  for (const c10::cuda::CUDAStream stream : streams) {
    const c10::cuda::CUDAStreamGuard guard{stream};
    for (const at::Tensor& request : requests) {
      bench::require_close(self.name, handler({request}), mlp({request}));
    }
  }
  std::vector<Tensors> batches;
  for (const at::Tensor& request : requests) batches.push_back({request});
  self.compete(handler(batches[20]), bench::in_rotation(handler, batches),
               [&] { return std::vector{serve(handler, mlp, streams, requests)}; });
}

}  // namespace

int main(int argc, char** argv) { return bench::Contender::main(argc, argv, enter); }
