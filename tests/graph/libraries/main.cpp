// Two shared libraries, each with a hidden copy of the headers, work in one process.

#include <array>
#include <future>
#include <string>
#include <utility>

#include "library.hpp"
#include "reprise/torch/process.hpp"
#include "support/bodies.hpp"
#include "support/test.hpp"

namespace libraries {

using at::Tensor;
using test::affine;
using test::same;

std::array<std::pair<Library, Library>, 2> both_orders() {
  return {{{first(), second()}, {second(), first()}}};
}

TEST_CASE("two copies of the headers share what must exist once") {
  REQUIRE(first().private_address() != second().private_address());
  auto racing = std::async(std::launch::async, first().process);
  const void* const from_second = second().process();
  CHECK(racing.get() == from_second);
}

TEST_CASE("each library's check sees into a Graphed of the other") {
  for (const auto& [outer, inner] : both_orders()) {
    const Tensor calls = at::zeros({2});
    const Function net = inner.graphed([&](const Tensor& x) { return calls.add_(1), x.nonzero(); });
    const std::vector<reprise::Error> errors = outer.check(net, at::ones({4}));
    REQUIRE_EQ(errors.size(), 1);
    CHECK_ERROR(errors[0], host_sync, "nonzero");
    CHECK(same(calls, at::zeros({2})));
  }
}

TEST_CASE("an Exception from one library keeps its code in the other") {
  for (const auto& order : both_orders()) {
    const auto body = [&](const Tensor& x) { return order.second.capture(affine, x)(x); };
    try {
      (void)order.first.graphed(body)(at::ones({4}));
      FAIL("a CPU tensor was captured");
    } catch (const reprise::Exception& thrown) {
      CHECK_ERROR(thrown.error(), no_cuda);
    }
  }
}

TEST_CASE("a library that comes after one of another release says so" *
          doctest::test_suite("other-release")) {
  REQUIRE(first().newer_process() != nullptr);
  const std::vector<reprise::Error> errors = second().check(affine, at::ones({4}));
  REQUIRE_EQ(errors.size(), 1);
  const std::string own = c10::str("version ", reprise::detail::process_version, ";");
  const std::string other = c10::str("version ", reprise::detail::process_version + 1, ",");
  CHECK_ERROR(errors[0], invalid_state, "another library", other, own, "same release");
}

GPU_TEST("each library captures a graph of the other and destroys one meanwhile") {
  const test::Mlp model{at::kCUDA};
  const auto noisy = [&](const Tensor& x) { return model(x) + at::rand_like(x); };
  const Tensor x = at::randn({4, 16}, test::gpu());
  const Tensor expected = test::draws(1, 3, [&] { return affine(noisy(x)); });
  for (const auto& [outer, inner] : both_orders()) {
    const Function nested = inner.capture(noisy, x);
    Function doomed = inner.capture(affine, x);
    const auto body = [&](const Tensor& in) {
      doomed = nullptr;
      return affine(nested(in));
    };
    const Function whole = outer.capture(body, x);
    CHECK(test::close(test::draws(1, 3, [&] { return whole(x); }), expected));
    CHECK(test::close(test::draws(1, 3, [&] { return affine(nested(x)); }), expected));
  }
}

}  // namespace libraries
