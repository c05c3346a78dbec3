// What a graph is made of, and the edits made to it. The profiler and the reading of kernel
// arguments do not mix with compute-sanitizer.

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "graph/bare_graph.hpp"
#include "reprise/reprise.hpp"
#include "support/profile.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
#include "reprise/cuda/kernel_arguments.hpp"
#include "reprise/replay/memory_nodes.hpp"
#endif

namespace nodes_test {

using test::gpu;

/// The names of the CUDA calls that the host makes during `work`.
template <class F>
std::vector<std::string> cuda_calls(F work) {
  const auto result = test::profile(work);
  std::vector<std::string> names;
  for (const auto& event : result->events()) {
    if (event.deviceType() == at::kCPU && event.name().starts_with("cu"))
      names.push_back(event.name());
  }
  return names;
}

ISOLATED_GPU_TEST("a call is one graph launch with no kernel launch or copy beside it") {
  struct In {
    at::Tensor a, b;
    reprise::Value<float> scale;
  };
  const auto body = [](const In& in) {
    return std::array{in.a * in.scale.tensor(), in.b + at::rand_like(in.b)};
  };
  const auto fresh = [] { return In{at::randn({64}, gpu()), at::randn({8, 8}, gpu()).t(), 2.F}; };
  auto exec = reprise::or_throw(reprise::capture(body, fresh()));
  const In in = fresh();
  const auto count = [](const std::vector<std::string>& calls, std::string_view part) {
    return std::count_if(calls.begin(), calls.end(), [&](const std::string& name) {
      return name.find(part) != std::string::npos;
    });
  };

  const auto eager = cuda_calls([&] { (void)body(in)[0].clone(); });
  REQUIRE_GT(count(eager, "LaunchKernel"), 0);
  REQUIRE_GT(count(eager, "Memcpy"), 0);

  const auto replayed = cuda_calls([&] { reprise::or_throw(exec(in)); });
  INFO(c10::Join(" ", replayed));
  CHECK_EQ(count(replayed, "cudaGraphLaunch"), 1);
  for (const char* part : {"LaunchKernel", "Memcpy", "Memset"}) CHECK_EQ(count(replayed, part), 0);
}

#if REPRISE_HAS_CUDA
using namespace reprise::detail;

GPU_TEST("a rewired graph has the wanted edges and the same results") {
  // Products of this size bring the edges and memsets that cuBLAS makes.
  const at::Tensor a = at::randn({64, 4096}, gpu(at::kHalf));
  std::array outputs{at::empty({64, 64}, a.options()), at::empty({64, 64}, a.options())};
  const at::Tensor counter = at::zeros({1}, gpu());
  const at::Tensor expected = at::mm(a, a.t());
  c10::cuda::device_synchronize();
  const c10::cuda::CUDAStreamGuard current{c10::cuda::getStreamFromPool()};
  const auto work = [&] {
    counter.add_(1);
    for (at::Tensor& output : outputs) at::mm_out(output, a, a.t());
  };
  work();
  CHECK(capture_info(current.current_stream()).status == cudaStreamCaptureStatusNone);

  cudaGraphNode_t last = nullptr;
  const Graph graph = test::bare_graph(
      [&](cudaStream_t stream) {
        work();
        last = capture_info(stream).frontier.at(0);
      },
      current.current_stream());
  const std::vector<NodeId> path = longest_path(graph.topology());
  REQUIRE_EQ(path.size(), graph.size());
  CHECK_EQ(graph.id_of(last), path.back());
  REQUIRE(graph.editable());

  // The counter moves from the front to the back.
  Topology wanted = graph.topology();
  std::erase(wanted.edges, Edge{path[0], path[1]});
  wanted.edges.push_back({path.back(), path[0]});
  Graph rewired = graph.rewired(wanted);
  rewired.prioritize(critical_nodes(wanted));
  cudaGraph_t clone = nullptr;
  check_cuda(cudaGraphClone(&clone, rewired.get()), "clone");
  const Graph read_back{UniqueGraph{clone}};
  CHECK_EQ(read_back.topology().edges.size(), wanted.edges.size());
  cudaGraphNode_t moved = nullptr;
  check_cuda(cudaGraphNodeFindInClone(&moved, rewired.node(path[0]), clone), "find");
  CHECK_EQ(longest_path(read_back.topology()).back(), read_back.id_of(moved));

  for (at::Tensor& output : outputs) output.zero_();
  test::launch(rewired.instantiate(true));
  for (const at::Tensor& output : outputs) CHECK(test::close(output, expected, 1e-2));
  CHECK_EQ(counter.item<float>(), 2);
  CHECK_NOTHROW((void)graph.rewired({graph.size()}));
}

GPU_TEST("memsets and small device copies become kernels that write the same bytes") {
  constexpr std::size_t large = max_replaced_copy_bytes + 1;
  const at::Tensor start = at::randint(256, {3 * large}, gpu(at::kByte));
  const at::Tensor host = at::ones({8}, at::kByte).pin_memory();
  const at::Tensor buffer = start.clone();
  auto* const bytes = buffer.data_ptr<std::uint8_t>();
  Graph graph = test::bare_graph([&](cudaStream_t stream) {
    C10_CUDA_CHECK(cudaMemsetAsync(bytes + 3, 0x5a, 70001, stream));
    C10_CUDA_CHECK(cudaMemset2DAsync(bytes + 1024, 512, 7, 100, 9, stream));
    C10_CUDA_CHECK(cudaMemcpyAsync(bytes + 100001, bytes, 9001, cudaMemcpyDeviceToDevice, stream));
    C10_CUDA_CHECK(cudaMemcpyAsync(bytes + 200000, bytes, 9001, cudaMemcpyDefault, stream));
    // These two stay.
    C10_CUDA_CHECK(cudaMemcpyAsync(bytes, host.data_ptr(), 8, cudaMemcpyHostToDevice, stream));
    C10_CUDA_CHECK(cudaMemcpyAsync(bytes + large, bytes, large, cudaMemcpyDeviceToDevice, stream));
  });
  test::launch(graph.instantiate(false));
  const at::Tensor expected = buffer.clone();

  CHECK_EQ(memory_nodes_to_kernels(graph, test::copy_kernels()), 4);
  buffer.copy_(start);
  test::launch(graph.instantiate(false));
  CHECK(test::same(buffer, expected));
}

GPU_TEST("a graph that allocates is not edited but can still be staged") {
  const at::Tensor numbers = at::zeros({2}, gpu(at::kInt));
  auto* const first = numbers.data_ptr<std::int32_t>();
  Graph graph = test::bare_graph([&](cudaStream_t stream) {
    void* scratch = nullptr;
    C10_CUDA_CHECK(cudaMallocAsync(&scratch, 4, stream));
    C10_CUDA_CHECK(cudaMemcpyAsync(scratch, first, 4, cudaMemcpyDeviceToDevice, stream));
    C10_CUDA_CHECK(cudaMemcpyAsync(first + 1, scratch, 4, cudaMemcpyDeviceToDevice, stream));
    C10_CUDA_CHECK(cudaFreeAsync(scratch, stream));
  });
  CHECK_FALSE(graph.editable());
  CHECK_EQ(memory_nodes_to_kernels(graph, test::copy_kernels()), 0);

  CopyStage stage{&test::copy_kernels(), {0}};
  stage.add_number(first, 5, 4);
  graph.add_first(stage.params(0));
  stage.clear();
  stage.add_number(first, 9, 4);
  graph.add_last(stage.params(0));
  test::launch(graph.instantiate(false));
  CHECK(test::same(numbers.cpu(), at::tensor({9, 5}, at::kInt)));
}

GPU_TEST("a kernel node's pointers are read unless a struct could hide some") {
  const auto& compiled = load_module(
      "struct Pair { float *a, *b; };"
      "__global__ void plain(float*, int, float*) {}"
      "__global__ void packed(Pair) {}",
      {"plain", "packed"}, c10::cuda::current_device());
  const at::Tensor buffer = at::empty({2}, gpu());
  std::array pair{buffer.data_ptr<float>(), buffer.data_ptr<float>() + 1};
  int number = 3;
  std::array<void*, 3> arguments{pair.data(), &number, &pair[1]};
  const auto pointers_of = [&](std::size_t kernel) {
    const Graph graph = test::bare_graph([&](cudaStream_t stream) {
      KernelLaunch{compiled.function(kernel), 1, 1, arguments.data()}.enqueue(stream);
    });
    return pointer_arguments(graph.node(0));
  };
  const auto address = reinterpret_cast<std::uintptr_t>(pair[0]);
  CHECK((pointers_of(0) == std::vector<std::uintptr_t>{address, address + sizeof(float)}));
  CHECK_FALSE(pointers_of(1).has_value());
}
#endif

}  // namespace nodes_test
