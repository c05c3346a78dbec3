// A program of its own, since it needs line tables, which are slow to search in a large one.
#include "reprise/trace/call_site.hpp"

#include "reprise/graph/capture.hpp"

#include "support/test.hpp"

namespace call_site {

TEST_CASE("a frame in reprise's own headers is passed over") {
  const auto site = reprise::detail::CallSite::here();
  const std::string place = c10::str("call_site.cpp:", __LINE__ - 1);
  CHECK(site.describe().ends_with(place));
}

TEST_CASE("each obstacle names the caller's file and line") {
  int line = 0;
  const auto body = [&](const at::Tensor& x) {
    line = __LINE__;
    const at::Tensor found = x.nonzero();
    return found * x.sum().item<float>();
  };
  const auto errors = reprise::check(body, at::ones({4}));
  REQUIRE_EQ(errors.size(), 2);
  CHECK_ERROR(errors[0], host_sync, "nonzero", c10::str("call_site.cpp:", line + 1));
  CHECK_ERROR(errors[1], host_sync, "item", c10::str("call_site.cpp:", line + 2));
}

GPU_TEST("a refused capture names the caller's file and line") {
  int line = 0;
  const auto body = [&](const at::Tensor& x) { return line = __LINE__, x.index({x > 0}); };
  const auto exec = reprise::capture(body, at::ones({4}, test::gpu()));
  CHECK_ERROR(exec, host_sync, "aten::index", c10::str("call_site.cpp:", line));
}

}  // namespace call_site
