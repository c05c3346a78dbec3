// Indexing with a number that only the device knows.

#include <functional>

#include "support/breaks.hpp"
#include "support/test.hpp"

namespace windows_test {

using at::Tensor;
using at::indexing::Slice;
using reprise::or_throw;
using test::same;

struct In {
  reprise::InPlace cache;
  Tensor row;
  reprise::Value<std::int64_t> position;
};
using Body = std::function<Tensor(const In&)>;

In example(c10::Device device, std::int64_t position) {
  return {at::randn({6, 6, 4}, device), at::randn({6, 4}, device), position};
}

/// Each is given the cache, a row, and the position as a tensor.
std::vector<Body> bodies() {
  using T = const Tensor&;
  const std::vector<std::function<Tensor(T, T, T)>> uses{
      [](T cache, T row, T v) { return cache[v] + row; },
      [](T cache, T, T v) { return cache[v]; },
      [](T cache, T row, T v) { return cache[v] = row, cache.sum(0); },
      [](T cache, T row, T v) { return cache.index({Slice{}, v}) * row; },
      [](T cache, T row, T v) { return Tensor{cache}.index_put_({Slice{}, v}, row).sum(1); },
      [](T cache, T row, T v) { return cache.narrow(1, v, 2).mul_(row.unsqueeze(1)).sum(1); },
      [](T cache, T row, T v) { return cache[v][v - 1].add_(row[0]) + cache.sum(0).sum(0); },
      [](T cache, T row, T v) {
        const Tensor first = cache[v];
        const Tensor second = cache.narrow(0, v, 1);
        cache.add_(1);
        first[2].copy_(row[0]);
        return first + second[0];
      },
      // The view has gaps, so this is a copy.
      [](T cache, T row, T v) {
        return cache.index({Slice{}, v}).reshape({24}).add_(1) + row.view({24});
      },
      [](T cache, T row, T) { return cache[row.sum(1).argmax()] * 2; },
      [](T, T row, T v) {
        const Tensor leaf = row.detach().requires_grad_();
        const Tensor doubled = leaf * 2;
        doubled[v].mul_(3);
        return torch::autograd::grad({(doubled.sum(0) * leaf[v]).sum()}, {leaf})[0];
      },
  };
  std::vector<Body> result;
  result.reserve(uses.size());
  for (const auto& use : uses)
    result.emplace_back(
        [use](const In& in) { return use(in.cache.tensor(), in.row, in.position.tensor()); });
  return result;
}

/// These use the number on the host as well.
std::vector<Body> bodies_that_need_it() {
  return {[](const In& in) {
            const std::int64_t i = in.position.tensor().item().toLong();
            return in.cache.tensor()[i] * i;
          },
          [](const In& in) {
            const std::int64_t i = in.position.tensor().item().toLong();
            const Tensor row = in.cache.tensor()[i];
            return i == 0 ? row.sin() : row.cos();
          },
          [](const In& in) {
            const auto i = in.position.tensor().item<std::int64_t>();
            const Tensor row = in.cache.tensor()[i];
            return i == 4 ? row.sin() : row.cos();
          }};
}

TEST_CASE("check passes indexing with a Value, and refuses any other use of its number") {
  const In in = example(at::kCPU, 2);
  const Tensor before = in.cache.tensor().clone();
  for (const Body& body : bodies()) CHECK_EQ(c10::Join("\n", reprise::check(body, in)), "");
  const Body scales = [](const In& call) {
    return call.row * call.position.tensor().item<std::int64_t>();
  };
  CHECK_ERROR(reprise::check(scales, in).at(0), host_sync, "item");
  CHECK(same(in.cache.tensor(), before));
  CHECK_ERROR(reprise::check(bodies()[0], example(at::kCPU, 6)).at(0), body_threw, "out of range");
}

#if REPRISE_HAS_CUDA
template <class Graph>
void check_positions(const Graph& graph, const Body& body, const In& captured) {
  const Tensor twin = captured.cache.tensor().clone();
  for (const std::int64_t position : {0, 4, -3, 1, 4}) {
    const Tensor row = at::randn({6, 4}, test::gpu());
    CHECK(test::close(or_throw(graph(In{captured.cache, row, position})),
                      body({twin, row, position}), 1e-6));
    CHECK(same(captured.cache.tensor(), twin));
  }
}

GPU_TEST("indexing with a Value gives eager's results, in reads and in writes") {
  int index = 0;
  for (const Body& body : bodies()) {
    INFO("body ", index++);
    const In in = example(at::kCUDA, 2);
    check_positions(test::captured(body, in), body, in);
    check_positions(reprise::graphed<In>(body, {.recheck = 2}), body, in);
  }
}

GPU_TEST("narrowing at a device number is no break") {
  const In in = example(at::kCUDA, 2);
  const auto exec = test::captured(bodies()[5], in);
  CHECK(exec.report().breaks.empty());
  check_positions(exec, bodies()[5], in);
}

GPU_TEST("a body may use the number that it indexes with on the host too") {
  for (const Body& body : bodies_that_need_it()) {
    const In in = example(at::kCUDA, 2);
    check_positions(test::captured(body, in), body, in);
    check_positions(reprise::graphed<In>(body), body, in);
  }
}

GPU_TEST("a raw kernel's write to such a view is not lost") {
  const Body narrows = [](const In& in) {
    test::raw_copy(in.cache.tensor().narrow(0, in.position.tensor(), 1), in.row);
    return in.cache.tensor().sum(0);
  };
  const In in = example(at::kCUDA, 2);
  const reprise::CaptureOptions named{.state = {in.cache.tensor()}};
  CHECK_ERROR(reprise::capture(narrows, in, named), host_sync, "narrow");
  const Body selects = [](const In& call) {
    test::raw_copy(call.cache.tensor()[call.position.tensor()], call.row);
    return call.cache.tensor().sum(0);
  };
  check_positions(test::captured(selects, in, named), selects, in);
}

ISOLATED_GPU_TEST("a Value that is out of range gives an error before anything is launched") {
  In in = example(at::kCUDA, 2);
  const auto exec = test::captured(bodies()[5], in);
  const auto net = reprise::graphed<In>(bodies()[0]);
  or_throw(net(in));
  for (const std::int64_t position : {5, -1, -7}) {
    in.position = position;
    CHECK_ERROR(exec(in), invalid_argument, "`position`", "2 of 6");
  }
  CHECK_ERROR(net(in), body_threw, "out of range");
  test::check_process_is_whole();
}
#endif

}  // namespace windows_test
