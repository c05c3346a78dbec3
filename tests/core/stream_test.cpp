#include "reprise/stream.hpp"

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>
#include <type_traits>
#include <unordered_set>
#include <vector>

#include "reprise/cuda/driver.hpp"
#include "support/test.hpp"

namespace stream_test {
namespace {

using reprise::Event;
using reprise::or_throw;
using reprise::Priority;
using reprise::Stream;
using reprise::StreamScope;

static_assert(std::is_nothrow_move_constructible_v<Stream>);
static_assert(!std::is_copy_constructible_v<Stream>);
static_assert(std::is_convertible_v<const Stream&, c10::Stream>);
static_assert(!std::is_move_constructible_v<StreamScope>);
static_assert(std::is_nothrow_destructible_v<StreamScope>);

TEST_CASE("scopes and events do nothing on the CPU") {
  const Stream stream = or_throw(Stream::from_pool(at::kCPU));
  CHECK(stream.device().is_cpu());
  const StreamScope outer{stream};
  StreamScope inner{or_throw(Stream::from_pool(at::kCPU))};
  for (const Event& event : {inner.detach(), Event{}, or_throw(Event::record(stream))}) {
    CHECK(or_throw(event.query()));
    CHECK(event.wait().has_value());
    CHECK(event.wait(stream).has_value());
    CHECK(event.synchronize().has_value());
  }
  CHECK(stream.synchronize().has_value());
}

TEST_CASE("a second detach gives an event that says so") {
  StreamScope scope{or_throw(Stream::from_pool(at::kCPU))};
  CHECK(scope.detach().wait().has_value());
  const Event again = scope.detach();
  CHECK_ERROR(again.wait(), invalid_state, "already detached");
  CHECK_ERROR(again.query(), invalid_state, "already detached");
}

TEST_CASE("a stream of a device that is not there is an error") {
  CHECK_ERROR(Stream::create(at::kCPU), invalid_argument, "cpu", "from_pool");
  CHECK_ERROR(Stream::from_pool(at::kVulkan), invalid_argument, "vulkan");
  const c10::Device missing{at::kCUDA, 100};
  if (REPRISE_HAS_CUDA && at::hasCUDA()) {
    CHECK_ERROR(Stream::create(missing), invalid_argument, "cuda:100");
    CHECK_ERROR(Stream::from_pool(missing), invalid_argument, "cuda:100");
  } else {
    CHECK_ERROR(Stream::create(), no_cuda, "Stream::create");
  }
  if (!at::hasCUDA()) CHECK_ERROR(Stream::from_pool(), no_cuda, "Stream::from_pool");
}

TEST_CASE("a driver that is too old is named, with the version needed and what to do") {
  using reprise::detail::driver_for_graphs;
  using reprise::detail::driver_for_kernel;
  using reprise::detail::driver_for_runtime;
  const auto complaint = [](int driver, int needed) {
    return reprise::detail::driver_too_old(driver, needed, "this", "that").value_or("");
  };
  CHECK(complaint(12080, driver_for_runtime(13020)) ==
        "this needs a driver for CUDA 13.0 or later because of that, but this one is for CUDA "
        "12.8; update the NVIDIA driver, or use a libtorch built for CUDA 12");
  CHECK(complaint(13000, driver_for_runtime(13020)).empty());
  CHECK(complaint(0, driver_for_runtime(13020)).empty());

  CHECK(complaint(12020, driver_for_runtime(12080)).empty());
  CHECK(complaint(12020, driver_for_graphs).ends_with("CUDA 12.2; update the NVIDIA driver"));
  CHECK(complaint(12030, driver_for_graphs).empty());
  CHECK(complaint(12030, reprise::detail::driver_for_conditionals)
            .starts_with("this needs a driver for CUDA 12.4"));

  CHECK(complaint(13000, driver_for_kernel(13020, /*is_ptx=*/false)).empty());
  CHECK(!complaint(12080, driver_for_kernel(13020, /*is_ptx=*/false)).empty());
  CHECK(complaint(13000, driver_for_kernel(13020, /*is_ptx=*/true)).ends_with("NVIDIA driver"));
  CHECK(complaint(13020, driver_for_kernel(13020, /*is_ptx=*/true)).empty());
}

#if REPRISE_HAS_CUDA
c10::Stream current() { return c10::cuda::getCurrentCUDAStream(); }

/// Holds up a stream until it is opened, so that order is tested without a race. Run every kernel
/// once beforehand: loading one can wait for the whole device.
class Gate {
 public:
  explicit Gate(const Stream& stream) : stream_(stream.handle()) {
    REQUIRE(cudaLaunchHostFunc(stream_, &Gate::hold, &open_) == cudaSuccess);
  }
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() {
    open_ = true;
    (void)cudaStreamSynchronize(stream_);
  }

 private:
  static void hold(void* open) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{10};
    while (!*static_cast<std::atomic<bool>*>(open) && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    }
  }

  cudaStream_t stream_;
  std::atomic<bool> open_ = false;
};

/// Whether work enqueued on `stream` now would be held up.
bool held_up(c10::Stream stream) {
  const Event event = or_throw(Event::record(stream));
  std::this_thread::sleep_for(std::chrono::milliseconds{50});
  return !or_throw(event.query());
}

/// A current stream of its own, a second one, and a tensor whose kernels have been loaded.
struct Streams {
  Stream outer = or_throw(Stream::create());
  Stream side = or_throw(Stream::create());
  c10::StreamGuard guard{outer};
  at::Tensor x = at::zeros({64}, test::gpu()).add_(1).mul_(1);

  Streams() { or_throw(outer.synchronize()); }
  [[nodiscard]] bool holds(float value) const { return test::same(x, at::full_like(x, value)); }
  void begin_capture() const {
    REQUIRE(cudaStreamBeginCapture(outer.handle(), cudaStreamCaptureModeThreadLocal) ==
            cudaSuccess);
  }
  /// Ends the capture, launches its graph once, and gives the number of nodes that wait for none.
  [[nodiscard]] std::size_t launch_capture() const {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t exec = nullptr;
    std::size_t roots = 0;
    REQUIRE(cudaStreamEndCapture(outer.handle(), &graph) == cudaSuccess);
    CHECK(cudaGraphGetRootNodes(graph, nullptr, &roots) == cudaSuccess);
    REQUIRE(cudaGraphInstantiateWithFlags(&exec, graph, 0) == cudaSuccess);
    CHECK(cudaGraphLaunch(exec, outer.handle()) == cudaSuccess);
    or_throw(outer.synchronize());
    CHECK(cudaGraphExecDestroy(exec) == cudaSuccess);
    CHECK(cudaGraphDestroy(graph) == cudaSuccess);
    return roots;
  }
};

GPU_TEST("created streams are never shared and are recycled") {
  const auto create_many = [] {
    std::vector<Stream> live;
    std::unordered_set<c10::Stream> distinct;
    while (live.size() < 40) distinct.insert(live.emplace_back(or_throw(Stream::create())));
    return distinct;
  };
  const auto first = create_many();
  CHECK(first.size() == 40);
  CHECK(create_many() == first);
}

GPU_TEST("streams have their priority and do not block on the default stream") {
  for (const auto make : {&Stream::create, &Stream::from_pool}) {
    const Stream normal = or_throw(make(at::kCUDA, Priority::normal));
    const Stream high = or_throw(make(at::kCUDA, Priority::high));
    CHECK(normal.device() == current().device());
    CHECK(c10::cuda::CUDAStream{high}.priority() < c10::cuda::CUDAStream{normal}.priority());
    unsigned flags = 0;
    CHECK(cudaStreamGetFlags(normal.handle(), &flags) == cudaSuccess);
    CHECK(flags == cudaStreamNonBlocking);
  }
}

GPU_TEST("a foreign stream can be made current") {
  const Stream owner = or_throw(Stream::create());
  const StreamScope scope{or_throw(Stream::from_handle(owner.handle()))};
  CHECK(c10::cuda::getCurrentCUDAStream().stream() == owner.handle());
  CHECK(or_throw(Stream::from_handle(cudaStreamLegacy)).handle() == nullptr);
}

GPU_TEST("a scope keeps a temporary stream to itself") {
  const StreamScope scope{or_throw(Stream::create())};
  CHECK(current() != c10::Stream{or_throw(Stream::create())});
}

GPU_TEST("a scope starts after the earlier work of the outer stream") {
  Streams s;
  {
    const Gate gate{s.outer};
    s.x.add_(1);
    const StreamScope scope{s.side};
    CHECK(current() == c10::Stream{s.side});
    CHECK(held_up(s.side));
    s.x.mul_(3);
  }
  CHECK(s.holds(6));
}

GPU_TEST("the outer stream is current again and waits even when the scope throws") {
  Streams s;
  const Gate gate{s.side};
  const auto interrupted = [&] {
    const StreamScope scope{s.side};
    throw std::runtime_error{"stop"};
  };
  CHECK_THROWS_AS(interrupted(), std::runtime_error);
  CHECK(current() == c10::Stream{s.outer});
  CHECK(held_up(s.outer));
}

GPU_TEST("detach leaves the outer stream free until it waits for the event") {
  Streams s;
  Event done;
  {
    const Gate gate{s.side};
    {
      StreamScope scope{s.side};
      s.x.add_(1);
      done = scope.detach();
      CHECK(current() == c10::Stream{s.outer});
    }
    or_throw(s.outer.synchronize());
    CHECK_FALSE(or_throw(done.query()));
    or_throw(done.wait());
    CHECK(held_up(s.outer));
  }
  or_throw(done.synchronize());
  CHECK(or_throw(done.query()));
  CHECK(s.holds(2));
}

GPU_TEST("a scope cannot be detached from under an inner one") {
  const c10::Stream before = current();
  {
    StreamScope first{or_throw(Stream::create())};
    const StreamScope second{or_throw(Stream::create())};
    CHECK_ERROR(first.detach().wait(), invalid_state, "inner scopes");
  }
  CHECK(current() == before);
}

GPU_TEST("a detached scope is a branch of a capture") {
  Streams s;
  const at::Tensor y = at::ones_like(s.x);
  s.begin_capture();
  StreamScope scope{s.side};
  y.add_(1);
  const Event done = scope.detach();
  s.x.mul_(3);
  CHECK(done.wait().has_value());
  s.x.mul_(y);
  CHECK(s.launch_capture() == 2);
  CHECK(s.holds(6));
}

GPU_TEST("a scope on another thread forks from a capture and joins it") {
  Streams s;
  s.begin_capture();
  s.x.add_(1);
  reprise::Result<void> branch;
  std::thread{[&] {
    branch = reprise::detail::attempt(reprise::Errc::body_threw, "the branch", [&] {
      const c10::StreamGuard guard{s.outer};
      const StreamScope scope{s.side};
      s.x.mul_(3);
    });
  }}.join();
  s.x.add_(1);
  CHECK(s.launch_capture() == 1);
  or_throw(branch);
  CHECK(s.holds(7));
}

GPU_TEST("a stream is not recycled while it is part of a capture") {
  Streams s;
  s.begin_capture();
  c10::Stream branch = s.outer;
  {
    const StreamScope scope{or_throw(Stream::create())};
    branch = current();
    s.x.add_(1);
  }
  CHECK(c10::Stream{or_throw(Stream::create())} != branch);
  CHECK(s.launch_capture() == 1);
  CHECK(c10::Stream{or_throw(Stream::create())} == branch);
}

ISOLATED_GPU_TEST("a scope ends quietly in a broken capture") {
  Streams s;
  s.begin_capture();
  {
    const StreamScope scope{s.side};
    s.x.add_(1);
    CHECK_ERROR(s.side.synchronize(), cuda_error, "captur");
  }
  CHECK(current() == c10::Stream{s.outer});
  cudaGraph_t graph = nullptr;
  CHECK(cudaStreamEndCapture(s.outer.handle(), &graph) != cudaSuccess);
  (void)cudaGetLastError();
  {
    const StreamScope scope{s.side};
    s.x.mul_(3);
  }
  CHECK(s.holds(3));
}
#endif

}  // namespace
}  // namespace stream_test
