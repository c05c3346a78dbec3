// The decisions about guards, on records made by hand.

#include "reprise/replay/guards.hpp"

#include "reprise/cache/routes.hpp"
#include "reprise/trace/topology.hpp"
#include "support/test.hpp"

namespace guards_test {

using namespace reprise::detail;  // NOLINT(google-build-using-namespace)

/// A run whose steps each write one part of an outside tensor, with guards at some of them.
struct Run {
  Run(std::size_t steps, std::size_t step_bytes, const std::vector<std::size_t>& guards) {
    const Range whole{4096, 4096 + (steps * step_bytes)};
    record.buffers.push_back({keep.storage().getWeakStorageImpl(),
                              whole,
                              {c10::kCUDA, 0},
                              Origin::outside,
                              0,
                              at::kFloat,
                              {},
                              "aten::add_"});
    record.buffers[0].writer = "aten::add_";
    for (std::size_t i = 0; i < steps; ++i) {
      const std::uintptr_t begin = whole.begin + (i * step_bytes);
      record.steps.push_back({.name = "aten::add_", .writes = {{begin, begin + step_bytes}}});
      record.shortcuts.push_back({.possible = true});
    }
    for (const std::size_t step : guards)
      record.breaks.push_back({.step = step, .guarded = true, .restartable = true});
  }

  [[nodiscard]] Exits exits(bool padded = false) const {
    return find_exits(record, record, false, padded, {});
  }

  at::Tensor keep = at::ones({1});
  Record record;
};

TEST_CASE("only what is written before the last guard is saved") {
  const Exits exits = Run{10, 100, {2, 5}}.exits();
  CHECK((exits.saved == std::vector<Range>{{4096, 4096 + 600}}));
  CHECK_EQ(exits.undoable, 2);
  CHECK(exits.resumable == std::vector{true, true});

  Run forked{10, 100, {2}};
  forked.record.streams.assign(2, c10::Stream{c10::Stream::DEFAULT, c10::kCPU});
  CHECK((forked.exits().saved == std::vector<Range>{{4096, 4096 + 1000}}));
  CHECK(forked.exits().resumable == std::vector{false});
}

TEST_CASE("much state is saved only if the body cannot take over") {
  Run run{4, cheap_to_save, {2}};
  CHECK(run.exits().saved.empty());
  CHECK_EQ(run.exits().undoable, 0);
  CHECK_EQ(run.exits(/*padded=*/true).undoable, 1);
  run.record.shortcuts[1].possible = false;
  CHECK_EQ(run.exits().saved.size(), 1);
}

TEST_CASE("a break with no guard costs no copy, and can be undone only if nothing was written") {
  Run run{4, 100, {0, 2}};
  run.record.steps[0].writes.clear();
  for (BreakCall& call : run.record.breaks) call.guarded = false;
  CHECK(run.exits().saved.empty());
  CHECK_EQ(run.exits().undoable, 1);
}

TEST_CASE("a guard after a region with effects needs a body that can take over") {
  Run run{4, 100, {1, 2}};
  run.record.breaks[0] = {.kind = BreakKind::region, .step = 1, .has_effects = true};
  CHECK_FALSE(run.exits().trapped);
  CHECK_EQ(run.exits().undoable, 0);
  CHECK(run.exits(/*padded=*/true).trapped == 1);
}

TEST_CASE("a guard that mostly fails is seldom tried, and trusted again once it holds") {
  const auto tries = [](Doubt& doubt, int calls, int fails_one_in) {
    int tried = 0;
    for (int call = 0; call < calls; ++call) {
      if (doubt.gives_up()) continue;
      fails_one_in > 0 && tried % fails_one_in == 0 ? doubt.on_miss() : doubt.on_hit();
      ++tried;
    }
    return tried;
  };
  Doubt doubt;
  CHECK_EQ(tries(doubt, 1000, 4), 1000);
  CHECK_LE(tries(doubt, 1000, 1), 12);
  CHECK_GE(tries(doubt, 1000, 0), 740);
  CHECK_EQ(tries(doubt, 1000, 4), 1000);
}

TEST_CASE("a route gets a graph when it comes again, and calls find their way back") {
  Routes routes;
  bool pays = true;
  const auto next = [&](std::uint64_t from, const std::vector<std::uint64_t>& trail,
                        std::uint64_t met) {
    return routes.next(from, trail, met, [&](std::size_t /*calls*/) { return pays; });
  };
  const std::vector<std::uint64_t> first{1, 10, 11};
  CHECK_FALSE(next(0, first, 20));
  CHECK(next(0, first, 20) == 20);
  CHECK_EQ(routes.likely(), 20);
  CHECK(next(20, {1, 20, 21}, 10) == 0);
  CHECK_FALSE(next(0, {1, 30}, 10));  // The first graph was captured anew.
  CHECK_FALSE(next(20, {1, 40}, 20));

  std::size_t graphs = 2;
  for (std::uint64_t call = 0; call < 200; ++call)
    graphs += next(0, first, 100 + (call / 2)) ? 1 : 0;
  CHECK_EQ(graphs, Routes::most_graphs);

  routes.drop(100);
  pays = false;
  for (int call = 0; call < 3; ++call) CHECK_FALSE(next(0, first, 100));
  pays = true;
  CHECK(next(0, first, 100) == 100);
}

TEST_CASE("each node goes to the first segment that comes after the cuts before it") {
  // 0 -> cut 1 -> 2 -> cut 3 -> 4, and a branch 0 -> 5 -> 4.
  const Topology graph{6, {{0, 1}, {1, 2}, {2, 3}, {3, 4}, {0, 5}, {5, 4}}};
  CHECK(segments_between(graph, {1, 3}) == std::vector<std::size_t>{0, 0, 1, 1, 2, 0});
  // Cuts on two streams keep the host's order.
  CHECK(segments_between({4, {{0, 1}, {2, 3}}}, {2, 0}) == std::vector<std::size_t>{1, 2, 0, 1});
}

}  // namespace guards_test
