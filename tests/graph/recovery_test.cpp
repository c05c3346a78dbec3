// Failed captures, lifetimes, threads and memory: the process stays whole.

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/bodies.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
namespace recovery_test {

using at::Tensor;
using c10::cuda::CUDAStreamGuard;
using reprise::Errc;
using reprise::or_throw;
using test::affine;
using test::captured;
using test::capturing;
using test::gpu;
using test::mebibyte;
using test::Memory;
using test::same;

struct Fault {
  std::string name;
  /// Empty where only CUDA can tell what went wrong.
  std::optional<Errc> code;
  std::function<void(const Tensor&)> commit;
  bool in_eager_runs = false;
};

/// Most strike only while the stream is capturing, which is the hard time to recover from.
std::vector<Fault> faults() {
  const auto stop = [](const Tensor&) { throw std::runtime_error{"stop"}; };
  const auto read = [](const Tensor& x) { (void)x.sum().item<float>(); };
  return {
      {"an exception in warm-up", Errc::body_threw, stop, true},
      {"an exception", Errc::body_threw, stop},
      {"an exception of no known type", Errc::body_threw, [](const Tensor&) { throw 42; }},
      {"a bad shape", Errc::body_threw, [](const Tensor& x) { (void)x.view({7}); }},
      {"item in warm-up", Errc::host_sync, read, true},
      {"item", Errc::host_sync, read},
      {"an exception in a branch", Errc::body_threw,
       [](const Tensor& x) {
         const reprise::StreamScope branch{c10::cuda::getStreamFromPool()};
         (void)affine(x);
         throw std::runtime_error{"stop"};
       }},
      {"a stream sync", std::nullopt,
       [](const Tensor&) { c10::cuda::getCurrentCUDAStream().synchronize(); }},
      {"a stream sync whose status is ignored", std::nullopt,
       [](const Tensor&) { (void)cudaStreamSynchronize(c10::cuda::getCurrentCUDAStream()); }},
      {"a device sync", std::nullopt, [](const Tensor&) { c10::cuda::device_synchronize(); }},
  };
}

/// Captures a body that draws, multiplies and updates `state` before it commits `fault`.
reprise::Result<reprise::GraphExec<Tensor, Tensor>> capture_with(const Fault& fault,
                                                                 const Tensor& state) {
  const auto body = [&](const Tensor& x) {
    Tensor y = x.mm(at::rand_like(x));
    state.add_(1);
    if (fault.in_eager_runs || capturing()) fault.commit(y);
    return y;
  };
  return reprise::capture(body, at::ones({16, 16}, gpu()));
}

ISOLATED_GPU_TEST("a failed capture leaves state and generators and older graphs as they were") {
  const Tensor x = at::randn({8}, gpu());
  const Tensor state = at::zeros({8}, gpu());
  auto older = captured(affine, x);
  for (const Fault& fault : faults()) {
    INFO(fault.name);
    at::manual_seed(5);
    const auto exec = capture_with(fault, state);
    REQUIRE_FALSE(exec.has_value());
    if (fault.code) CHECK_EQ(test::unlike_error(exec, *fault.code, {}), "");
    const Tensor next = at::rand({1, 8}, gpu());
    CHECK(same(next, test::draws(5, 1, [] { return at::rand({8}, gpu()); })));
    CHECK(same(state, at::zeros({8}, gpu())));
    CHECK(same(or_throw(older(x)), affine(x)));
    test::check_process_is_whole();
  }
}

GPU_TEST("what the body threw is in the error") {
  const auto body = [](const Tensor&) -> Tensor { throw std::runtime_error{"no such layer"}; };
  CHECK_ERROR(reprise::capture(body, at::ones({8}, gpu())), body_threw, "no such layer");
}

ISOLATED_GPU_TEST("a GraphCapture that is dropped or unwound abandons its capture") {
  const Tensor x = at::randn({8}, gpu());
  const Tensor state = at::zeros({8}, gpu());
  state.add_(at::rand_like(x) * 0);
  const auto abandon = [&](const std::function<void()>& last) {
    auto scope = or_throw(reprise::GraphCapture<Tensor>::begin(x));
    state.add_(at::rand_like(scope.inputs()));
    last();
  };
  abandon([] {});
  test::check_process_is_whole();
  CHECK_THROWS_AS(abandon([] { throw std::logic_error{"stop"}; }), std::logic_error);
  test::check_process_is_whole();
  CHECK_THROWS(abandon([] { c10::cuda::getCurrentCUDAStream().synchronize(); }));
  test::check_process_is_whole();
  CHECK(same(state, at::zeros({8}, gpu())));
}

ISOLATED_GPU_TEST("a branch that is never joined gives an error or is joined") {
  const Tensor state = at::zeros({8}, gpu());
  const c10::Stream side = c10::cuda::getStreamFromPool();
  const auto body = [&](const Tensor& x) {
    reprise::StreamScope branch{side};
    state.add_(x);
    (void)branch.detach();
  };
  const Tensor x = at::ones({8}, gpu());
  auto exec = reprise::capture(body, x);
  if (exec) or_throw((*exec)(x));
  test::check_process_is_whole();
  CHECK(same(state, exec ? x : x * 0));
}

ISOLATED_GPU_TEST("running out of memory in the body is an Error") {
  for (const bool in_eager_runs : {true, false}) {
    const auto body = [&](const Tensor& x) {
      if (in_eager_runs || capturing()) (void)at::empty({std::int64_t{1} << 40}, gpu());
      return affine(x);
    };
    CHECK_ERROR(reprise::capture(body, at::ones({8}, gpu())), out_of_memory);
    test::check_process_is_whole();
  }
}

ISOLATED_GPU_TEST("a cache too large to save is an Error until rollback and verify are off") {
  const Tensor cache = at::zeros({1024 * mebibyte}, gpu(at::kByte));
  std::size_t available = 0;
  std::size_t total = 0;
  REQUIRE_EQ(cudaMemGetInfo(&available, &total), cudaSuccess);
  c10::cuda::CUDACachingAllocator::setMemoryFraction(1536.0 * mebibyte / static_cast<double>(total),
                                                     cache.device().index());
  const auto body = [&](const Tensor& x) { cache.copy_(x); };
  const Tensor x = at::ones({1}, gpu(at::kByte));
  CHECK_ERROR(reprise::capture(body, x), out_of_memory);
  CHECK_EQ(cache.max().item<int>(), 0);

  auto exec = captured(body, x, {.verify = false, .rollback = false});
  or_throw(exec(x * 7));
  CHECK_EQ(cache.min().item<int>(), 7);
}

GPU_TEST("graphs with products of several shapes run at once on their own streams") {
  struct Job {
    Tensor x, expected;
    reprise::GraphExec<Tensor, Tensor> exec;
    c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
    std::vector<Tensor> results{};
  };
  // A long inner dimension makes cuBLAS split the product through its workspace.
  const auto gram = [](const Tensor& x) { return x.mm(x.t()); };
  std::vector<Job> jobs;
  for (const std::int64_t rows : {32, 32, 64}) {
    const Tensor x = at::randint(-2, 3, {rows, 32'768}, gpu());
    jobs.push_back({x, gram(x), captured(gram, x)});
  }
  c10::cuda::device_synchronize();
  for (int round = 0; round < 50; ++round) {
    for (Job& job : jobs) {
      const CUDAStreamGuard on_stream{job.stream};
      if (round == 0) test::stall(10'000);
      job.results.push_back(or_throw(job.exec(job.x)));
    }
  }
  c10::cuda::device_synchronize();
  for (const Job& job : jobs) {
    for (const Tensor& result : job.results) REQUIRE(same(result, job.expected));
  }
}

/// Each input is made late and each result is used at once, so any missing wait shows.
void check_queued_calls() {
  const Tensor total = at::zeros({8}, gpu());
  auto exec = captured([&](const Tensor& x) { return total.mul_(2).add_(x).clone(); },
                       at::ones({8}, gpu()));
  const std::array streams{c10::cuda::getStreamFromPool(), c10::cuda::getStreamFromPool(),
                           c10::cuda::getStreamFromPool(/*isHighPriority=*/true),
                           c10::cuda::getDefaultCUDAStream()};
  c10::cuda::device_synchronize();
  std::vector<Tensor> results;
  for (const std::size_t turn : {0, 1, 0, 0, 3, 2, 1, 3, 1, 1, 2, 0, 1, 3, 0, 1}) {
    const CUDAStreamGuard on_stream{streams.at(turn)};
    test::stall(results.size() % 3 == 0 ? 5'000 : 100);
    const Tensor x = at::full({8}, static_cast<double>(results.size()), gpu());
    results.push_back(or_throw(exec(x)) + 1);
  }
  c10::cuda::device_synchronize();
  double expected = 0;
  for (std::size_t i = 0; i < results.size(); ++i) {
    expected = (2 * expected) + static_cast<double>(i);
    CHECK(same(results[i], at::full({8}, expected + 1, gpu())));
  }
}

GPU_TEST("calls that queue up from several streams keep their order") { check_queued_calls(); }

GPU_TEST_WITH_ENV("queued calls keep their order with plain copies", "REPRISE_NVRTC=/nonexistent") {
  check_queued_calls();
}

GPU_TEST("one GraphExec serves many threads and streams") {
  const auto body = [](const Tensor& x) { return affine(x).cumsum(0); };
  auto exec = captured(body, at::zeros({256}, gpu(at::kLong)));
  std::atomic<int> wrong = 0;
  test::on_threads(8, [&](int thread) {
    const Tensor rows = at::arange(200 * 256, gpu(at::kLong)).view({200, 256}) * (thread + 1);
    std::vector<Tensor> results;
    for (const Tensor& row : rows.unbind()) results.push_back(or_throw(exec(row)));
    if (!same(at::stack(results), affine(rows).cumsum(1))) ++wrong;
  });
  CHECK_EQ(wrong.load(), 0);
}

ISOLATED_GPU_TEST("a graph may be destroyed while it runs") {
  const test::Mlp model{at::kCUDA};
  const Tensor x = at::randn({4, 16}, gpu());
  std::optional exec{captured(std::cref(model), x)};
  const c10::cuda::CUDAStream side = c10::cuda::getStreamFromPool();
  c10::cuda::device_synchronize();
  Tensor y;
  {
    const CUDAStreamGuard on_side{side};
    test::stall(50'000);
    y = or_throw((*exec)(x));
  }
  exec.reset();
  std::vector<Tensor> squatters(64);
  for (Tensor& squatter : squatters) squatter = at::full({4, 16}, 9, gpu());
  c10::cuda::CUDACachingAllocator::emptyCache();
  side.synchronize();
  CHECK(test::close(y, model(x)));
  CHECK(same(at::stack(squatters), at::full({64, 4, 16}, 9, gpu())));
}

ISOLATED_GPU_TEST("a graph may be destroyed during another capture by either thread") {
  const test::Mlp model{at::kCUDA};
  const Tensor x = at::randn({4, 16}, gpu());
  std::optional here{captured(std::cref(model), x)};
  std::optional there{captured(std::cref(model), x)};
  (void)or_throw((*here)(x));
  (void)or_throw((*there)(x));
  const auto body = [&](const Tensor& in) {
    const Tensor y = model(in);
    if (capturing()) {
      here.reset();
      test::on_another_thread([&] { there.reset(); });
    }
    return model(y);
  };
  auto exec = captured(body, x);
  CHECK_FALSE((here || there));
  CHECK(test::close(or_throw(exec(x)), model(model(x))));
  test::check_process_is_whole();
}

ISOLATED_GPU_TEST("another thread may allocate and pin and sync and draw and replay in a capture") {
  const Tensor x = at::randn({8}, gpu());
  auto older = captured(affine, x);
  const auto load = [&] {
    const CUDAStreamGuard on_stream{c10::cuda::getStreamFromPool()};
    const Tensor pinned = at::ones({8 * mebibyte}, at::TensorOptions{}.pinned_memory(true));
    const Tensor batch = pinned.to(at::kCUDA, /*non_blocking=*/true);
    const Tensor noise = at::rand({8}, gpu());
    return batch.min().item<float>() == 1 && same(or_throw(older(noise)), affine(noise));
  };
  bool loaded = false;
  const auto body = [&](const Tensor& in) {
    const Tensor y = in.sin();
    if (capturing()) loaded = test::on_another_thread(load);
    return affine(y);
  };
  auto exec = captured(body, x);
  CHECK(loaded);
  CHECK(same(or_throw(exec(x)), affine(x.sin())));
  CHECK_LT(exec.report().pool_bytes, 32 * mebibyte);
}

ISOLATED_GPU_TEST("another thread may free pinned memory at any time of a capture") {
  const auto pin_and_free = [] {
    void* memory = nullptr;
    const cudaError_t pinned = cudaMallocHost(&memory, mebibyte);
    return pinned != cudaSuccess ? pinned : cudaFreeHost(memory);
  };
  const auto body = [&](const Tensor& in) {
    const Tensor y = in.sin();
    CHECK_EQ(test::on_another_thread(pin_and_free), cudaSuccess);
    return affine(y);
  };
  const Tensor x = at::randn({8}, gpu());
  std::atomic<int> failures = 0;
  const std::jthread loader{[&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      failures += pin_and_free() == cudaSuccess ? 0 : 1;
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
  }};
  for (int round = 0; round < 8; ++round)
    CHECK(same(or_throw(captured(body, x)(x)), affine(x.sin())));
  CHECK_EQ(failures.load(), 0);
}

ISOLATED_GPU_TEST("threads capture and replay and destroy at the same time") {
  std::atomic<int> wrong = 0;
  test::on_threads(3, [&](int thread) {
    for (int round = 0; round < 15; ++round) {
      const Tensor weight = at::full({16, 16}, thread + round, gpu());
      const Tensor x = at::ones({4, 16}, gpu());
      auto exec = captured([&](const Tensor& in) { return affine(in.mm(weight)); }, x);
      if (!same(or_throw(exec(x)), affine(x * 16 * (thread + round)))) ++wrong;
    }
  });
  CHECK_EQ(wrong.load(), 0);
  test::check_process_is_whole();
}

ISOLATED_GPU_TEST("a device sync on another thread costs at most the capture") {
  const Tensor x = at::randn({8}, gpu());
  const auto body = [](const Tensor& in) {
    const Tensor y = in.sin();
    if (capturing()) (void)test::on_another_thread([] { return cudaDeviceSynchronize(); });
    return affine(y);
  };
  if (auto exec = reprise::capture(body, x)) CHECK(same(or_throw((*exec)(x)), affine(x.sin())));
  test::check_process_is_whole();
}

ISOLATED_GPU_TEST("memory is flat over 1000 failed captures") {
  const std::vector<Fault> kinds = faults();
  const Tensor state = at::zeros({8}, gpu());
  const auto fail = [&](std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      REQUIRE_FALSE(capture_with(kinds[i % kinds.size()], state).has_value());
    }
  };
  fail(50);
  const Memory before = Memory::now();
  fail(1000);
  test::check_flat_since(before);
  test::check_process_is_whole();
}

ISOLATED_GPU_TEST("memory is flat over 1000 captures that are called and destroyed") {
  const test::Mlp model{at::kCUDA};
  const Tensor x = at::randn({4, 16}, gpu());
  const Tensor expected = model(x);
  const auto cycle = [&](int count) {
    for (int i = 0; i < count; ++i) {
      REQUIRE(test::close(or_throw(captured(std::cref(model), x)(x)), expected));
    }
  };
  cycle(50);
  const Memory before = Memory::now();
  cycle(1000);
  test::check_flat_since(before);
}

GPU_TEST_WITH_ENV("the cudaMallocAsync allocator is refused before the body runs",
                  "PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync") {
  const Tensor x = at::ones({8}, gpu());
  int runs = 0;
  CHECK_ERROR(reprise::capture([&](const Tensor& in) { return in * ++runs; }, x), capture_failed,
              "cudaMallocAsync");
  CHECK_EQ(runs, 0);
  CHECK_EQ(x.sum().item<float>(), 8);
}

GPU_TEST_WITH_ENV("an allocator whose caching is off is refused before the body runs",
                  "PYTORCH_NO_CUDA_MEMORY_CACHING=1") {
  int runs = 0;
  const auto body = [&](const Tensor& in) { return in * ++runs; };
  CHECK_ERROR(reprise::capture(body, at::ones({8}, gpu())), capture_failed,
              "PYTORCH_NO_CUDA_MEMORY_CACHING");
  CHECK_EQ(runs, 0);
}

GPU_TEST_WITH_ENV("recovery and rollback and overlap and liveness hold with expandable segments",
                  "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True") {
  const Tensor state = at::zeros({8}, gpu());
  for (const Fault& fault : faults()) CHECK_FALSE(capture_with(fault, state).has_value());
  test::check_process_is_whole();

  test::Mlp model{at::kCUDA};
  const auto twice = [&](const Tensor& x) { return model(x) + model(x.sin()); };
  const Tensor x = at::randn({65'536, 16}, gpu());
  auto exec = captured([&](const Tensor& in) { return state.add_(1), twice(in); }, x,
                       {.overlap = reprise::Overlap::on});
  c10::cuda::CUDACachingAllocator::emptyCache();
  CHECK(test::close(or_throw(exec(x * 2)), twice(x * 2)));
  CHECK(same(state, at::ones({8}, gpu())));
  model.second.reset();
  CHECK_ERROR(exec(x), stale_tensor);
}

}  // namespace recovery_test
#endif
