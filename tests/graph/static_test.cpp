// Host values that select the graph.

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

namespace static_test {

using at::Tensor;
using reprise::graphed;
using reprise::or_throw;
using reprise::Static;
using test::same;

enum class Order : std::uint8_t { largest, smallest };

struct Request {
  Tensor x;
  Static<int> top_k = 1;
  Static<Order> order{};
  Static<std::string> version = "one";
  std::optional<Static<float>> scale{};
};

Tensor answer(const Request& in) {
  const Tensor best =
      std::get<0>(in.x.topk(in.top_k.value(), -1, in.order.value() == Order::largest));
  return (best + static_cast<double>(in.version.value().size())) *
         (in.scale ? in.scale->value() : 1);
}

std::vector<Request> requests(const Tensor& x) {
  return {{x},
          {x, 3},
          {x, 3, Order::smallest},
          {x, 3, Order::smallest, "a name of more than eight letters"},
          {x, 3, Order::smallest, "", 0.1F}};
}

TEST_CASE("a Static reaches the body as it was given and may be returned") {
  auto net = graphed<Request>([](const Request& in) { return std::pair{answer(in), in.version}; });
  for (const Request& request : requests(at::randn({8}))) {
    const auto [result, version] = or_throw(net(request));
    CHECK(same(result, answer(request)));
    CHECK_EQ(version.value(), request.version.value());
  }
  CHECK_EQ(net.stats().eager.no_gpu + net.stats().eager.disabled, 5);
}

#if REPRISE_HAS_CUDA
GPU_TEST("each Static value has its own graph whichever thread brings it") {
  auto net = graphed<Request>(answer);
  const std::vector<Request> all = requests(at::randn({8}, test::gpu()));
  or_throw(net.prepare(all));
  test::on_threads(5, [&](int thread) {
    for (int call = 0; call < 50; ++call) {
      const Request& request = all.at((thread + call) % all.size());
      CHECK(same(or_throw(net(request)), answer(request)));
    }
  });
  CHECK_EQ(net.stats().captures, 5);
  CHECK_EQ(net.stats().replays, 250);
}

GPU_TEST("a GraphExec takes only the Static values of its example") {
  const Tensor x = at::randn({8}, test::gpu());
  const Request example{x, 3, Order::smallest, "one", 0.1F};
  const auto exec = test::captured(answer, example);
  CHECK(same(or_throw(exec(example)), answer(example)));
  CHECK_EQ(exec.inputs().top_k.value(), 3);
  CHECK_ERROR(exec({x, 4, Order::smallest, "one", 0.1F}), input_mismatch, "`top_k`", "value 4",
              "value 3");
  CHECK_ERROR(exec({x, 3, Order::smallest, "two", 0.1F}), input_mismatch, "`version`", "\"two\"");
  CHECK_ERROR(exec({x, 3, Order::smallest, "one", 0.25F}), input_mismatch, "`scale`", "0.25",
              "0.1;");
}
#endif

}  // namespace static_test
