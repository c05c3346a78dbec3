// The check of strides compares eager runs, so it works on the CPU as well.

#include "reprise/cache/stride_check.hpp"

#include <functional>

#include "support/test.hpp"

namespace stride_check_test {

using namespace reprise::detail;
using at::Tensor;
using Function = std::function<Tensor(const Tensor&)>;

const auto rows = [] { return at::arange(1.0, 7.0).view({3, 2}); };

TEST_CASE("other strides are harmless unless they decide whether a write reaches the input") {
  const auto harmless = [](const Function& function) {
    const Tensor dense = rows();
    const Tensor transposed = dense.t().contiguous().t();
    GraphBuffers graph;
    graph.input = signature_of("input", flat_of(dense), &paths_of<Tensor>, at::kCPU);
    graph.follows_strides = {0};
    const bool result =
        strides_are_harmless(graph, *make_body<Tensor>(function), flat_of(transposed), {});
    CHECK(test::same(transposed, dense));
    return result;
  };
  CHECK(harmless([](const Tensor& x) { return x.mul_(2).reshape({6}) + 1; }));
  CHECK_FALSE(harmless([](const Tensor& x) { return x.reshape({6}).mul_(2) + 1; }));
}

}  // namespace stride_check_test
