// Work in the background, and the workshops through which it fills the kernel store.

#include <unistd.h>

#include <atomic>
#include <future>
#include <memory>
#include <thread>

#include "reprise/optimize/optimization.hpp"
#include "support/test.hpp"

namespace background_test {

using namespace reprise::detail;
using reprise::Errc;

/// No other process that shares the store has it.
StoreKey<int> key(std::string_view name) { return StoreKey<int>{"test", name, getpid()}; }

int never() {
  FAIL_CHECK("this must not run");
  return 0;
}

TEST_CASE("a job runs on another thread, and its errands on the thread that serves it") {
  CaptureContext context{c10::kCPU};
  std::thread::id planner;
  std::thread::id server;
  std::atomic<std::size_t> sum = 0;
  const auto work = [&](Workshop& workshop) {
    planner = std::this_thread::get_id();
    server = workshop.on_device([](Sampler&) { return std::this_thread::get_id(); });
    workshop.in_parallel(100, [&](std::size_t i) { sum += i; });
  };
  Optimization optimization{work, nullptr};
  CHECK_FALSE(optimization.is_done());
  optimization.finish(context);
  CHECK(planner != std::this_thread::get_id());
  CHECK(server == std::this_thread::get_id());
  CHECK_EQ(sum.load(), 4950);
}

TEST_CASE("a closed workshop has what an open one has made, and knows why it has not") {
  CaptureContext context{c10::kCPU};
  const auto work = [](Workshop& workshop) {
    const auto fail = [](Sampler&) -> int { raise(Errc::out_of_memory, "no room"); };
    (void)workshop.recall(key("failed"), [&] { return workshop.on_device(fail); });
    (void)workshop.recall(key("made"), [] { return 7; });
  };
  Optimization optimization{work, nullptr};
  optimization.finish(context);

  Workshop::Notebook notebook = Optimization::notebook_after(&optimization);
  Workshop closed{notebook, /*is_last=*/false};
  CHECK_EQ(closed.recall(key("made"), never).value(), 7);
  CHECK_ERROR(closed.recall(key("failed"), never), out_of_memory, "no room");
  CHECK_THROWS_AS((void)closed.recall(key("new"), never), Workshop::Unknown);
  CHECK_EQ(closed.used.size(), 1);
  CHECK_FALSE(kernel_store().find(key("failed")));

  Workshop last{notebook, /*is_last=*/true};
  CHECK_ERROR(last.recall(key("new"), never), limit_exceeded);
}

TEST_CASE("dropping an optimization does not wait, and nothing that it has half made is stored") {
  std::promise<void> started;
  std::promise<void> dropped;
  const auto ended = std::make_shared<std::promise<void>>();
  std::future<void> end = ended->get_future();
  const auto work = [&, ended](Workshop& workshop) {
    const auto tell = finally([&] { ended->set_value(); });
    (void)workshop.recall(key("dropped"), [&] {
      started.set_value();
      dropped.get_future().wait();
      quietly([&] { workshop.on_device([](Sampler&) { return never(); }); });
      return 1;
    });
  };
  auto optimization = std::make_unique<Optimization>(work, nullptr);
  started.get_future().wait();
  optimization.reset();
  dropped.set_value();
  end.wait();
  CHECK_FALSE(kernel_store().find(key("dropped")));
}

}  // namespace background_test
