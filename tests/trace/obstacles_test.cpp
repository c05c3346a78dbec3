// How a failure becomes a message.

#include "reprise/trace/obstacles.hpp"

#include <c10/util/ScopeExit.h>

#include <optional>
#include <string>

#include "support/test.hpp"

namespace obstacles_test {

using namespace reprise::detail;
using reprise::Errc;

reprise::Error explained(const std::string& text, const std::optional<Obstacle>& breaker = {},
                         bool invalidated = true) {
  return explain_capture_failure(Obstacle::of({Errc::body_threw, text}), breaker, invalidated)
      .error();
}

TEST_CASE("what CUDA says of a broken capture is traced to its cause") {
  const std::string forbidden = "operation not permitted when stream is capturing";
  const std::string earlier = "operation failed due to a previous error during capture";
  CHECK_ERROR(explained("would make the legacy stream depend"), work_outside_capture,
              "StreamScope");
  CHECK_ERROR(explained(forbidden, sync_obstacle("aten::foo")), host_sync, "aten::foo");
  CHECK_ERROR(explained(forbidden), host_sync, "outside any operator");
  CHECK_ERROR(explained(earlier, sync_obstacle("aten::foo")), capture_failed, "any thread",
              earlier);
  CHECK_ERROR(explained("set_offset during capture", {}, false), capture_failed, "set_state");
  CHECK_ERROR(explained("no data", {}, false), body_threw, "no data");
}

TEST_CASE("an error keeps all its parts as an obstacle") {
  const reprise::Error error{Errc::cuda_error, "could not launch; try again", 700};
  CHECK_EQ(Obstacle::of(error).located(), error);
  CHECK_ERROR(attempt(Errc::body_threw, "", [&] { throw Refusal{Obstacle::of(error)}; }),
              cuda_error, "try again");
}

TEST_CASE("a slow message is made only after the locks on its way have been released") {
  struct Slow : DeferredException {
    explicit Slow(const bool& flag)
        : DeferredException({Errc::host_sync, "quick"}), locked(&flag) {}
    [[nodiscard]] reprise::Error full_error() const override {
      return {code(), *locked ? "locked" : "free"};
    }
    const bool* locked;
  };
  bool locked = true;
  const auto result = attempt(Errc::body_threw, "", [&] {
    const auto unlock = c10::make_scope_exit([&] { locked = false; });
    throw Slow{locked};
  });
  CHECK_ERROR(result, host_sync, "free");
}

TEST_CASE("a line is the user's unless it lies in the headers wherever those are installed") {
  const std::string relative = "../../include/reprise/trace/call_site.hpp";
  CHECK_FALSE(is_users("/src/build/../../include/reprise/any_folder/new.hpp:3", relative));
  CHECK_FALSE(is_users("/usr/include/reprise/core/body.hpp:3", relative));
  CHECK_FALSE(
      is_users("/src/vendor/graphs/core/body.hpp:3", "/src/vendor/graphs/trace/call_site.hpp"));
  CHECK_FALSE(is_users("/src/./reprise/core/body.hpp:3", "./reprise/trace/call_site.hpp"));
  CHECK_FALSE(is_users("/opt/torch/include/ATen/ops/add.h:27", relative));
  CHECK(is_users("/home/reprise/core/model.hpp:3", relative));
  CHECK(is_users("/home/reprise/train/main.cpp:3", "reprise/trace/call_site.hpp"));
}

}  // namespace obstacles_test
