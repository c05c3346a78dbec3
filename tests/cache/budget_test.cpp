// The budget for captures, on runs whose times are made up.

#include "reprise/cache/budget.hpp"

#include <chrono>
#include <cstddef>
#include <functional>
#include <map>
#include <random>

#include "support/test.hpp"

namespace budget_test {

using namespace reprise::detail;
using namespace std::chrono_literals;

struct Totals {
  std::size_t captures = 0;
  /// In eager calls.
  double time = 0;
};

/// A capture takes 150 eager calls, and a replay a quarter of one.
Totals run(std::size_t calls, const std::function<std::size_t(std::size_t)>& kind_of) {
  Budget budget;
  Totals totals;
  std::map<std::size_t, std::size_t> misses;
  std::map<std::size_t, std::size_t> replays;
  std::size_t newest = 0;
  for (std::size_t call = 0; call < calls; ++call) {
    const std::size_t kind = kind_of(call);
    if (!replays.contains(kind)) {
      const auto funds = budget.ask({++misses[kind], replays.empty() ? 0 : replays[newest]});
      if (!funds) {
        budget.on_eager_call(1ms);
        totals.time += 1;
        continue;
      }
      budget.on_capture(150ms);
      if (funds == Funds::savings) budget.spend(150ms);
      totals = {totals.captures + 1, totals.time + 150};
      newest = kind;
    }
    ++replays[kind];
    budget.on_replay(250us);
    totals.time += 0.25;
  }
  return totals;
}

TEST_CASE("kinds of call that do not last get the allowance and no more") {
  CHECK_EQ(run(20'000, [](std::size_t call) { return call; }).captures, 4);
  CHECK_EQ(run(20'000, [](std::size_t call) { return call / 6; }).captures, 4);
}

TEST_CASE("kinds that last all get their graphs") {
  const Totals epochs = run(20'000, [](std::size_t call) { return call / 1000; });
  CHECK_EQ(epochs.captures, 20);
  CHECK_LT(epochs.time, 0.41 * 20'000);
  CHECK_EQ(run(20'000, [](std::size_t call) { return call % 30; }).captures, 30);
}

TEST_CASE("savings are not spent on the odd calls among many of one kind") {
  CHECK_LE(run(50'000, [](std::size_t call) { return call % 10 == 9 ? call : 0; }).captures, 5);
}

TEST_CASE("no run takes more than a tenth longer than eager and the allowance") {
  std::mt19937 random{0};
  for (int trial = 0; trial < 60; ++trial) {
    const std::size_t lifetime = 1 + (random() % 300);
    const std::size_t at_once = 1 + (random() % 8);
    const std::size_t calls = 1000 + (random() % 20'000);
    const Totals totals = run(calls, [&](std::size_t call) {
      return (call / (lifetime * at_once) * at_once) + (random() % at_once);
    });
    REQUIRE_LE(totals.time, (1.1 * static_cast<double>(calls)) + (150 * Budget::allowance.size()));
  }
}

TEST_CASE("optimizing begins once replays have saved a reserve, and takes half of what they save") {
  Budget budget;
  budget.on_eager_call(1ms);
  int steps = 0;
  for (int call = 1; call <= 10000; ++call) {
    budget.on_replay(600us);  // With the share of an eager call, this earns 0.5 ms.
    if (call < 190) CHECK_FALSE(budget.can_optimize());
    if (budget.can_optimize()) budget.on_optimizing(10ms), ++steps;
  }
  CHECK_EQ(steps, doctest::Approx(245).epsilon(0.01));
}

TEST_CASE("captures that are paid for ahead use up the savings") {
  Budget budget;
  budget.on_eager_call(1ms);
  budget.on_capture(10ms);
  for (int call = 0; call < 50; ++call) budget.on_replay(600us);
  const Claim reload{.calls = 50, .graphs = 2};
  CHECK(budget.ask(reload) == Funds::savings);
  budget.spend_on_captures(2);
  CHECK(budget.ask(reload) != Funds::savings);
}

TEST_CASE("calls that the device bounds earn a share of its time") {
  Budget budget;
  budget.on_eager_call(1ms);
  for (int call = 0; call < 11; ++call) budget.on_replay(100ms);
  CHECK(budget.can_optimize());
  budget.advance(50ms);
  CHECK_FALSE(budget.can_optimize());
  CHECK(budget.is_in_credit());
}

}  // namespace budget_test
