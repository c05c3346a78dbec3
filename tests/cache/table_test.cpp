// What selects a graph, what a call without one leads to, and which graph goes.

#include "reprise/cache/table.hpp"

#include <chrono>
#include <future>
#include <memory>
#include <vector>

#include "reprise/cache/eager_gate.hpp"
#include "reprise/cache/fallback.hpp"
#include "reprise/cache/key.hpp"
#include "support/bodies.hpp"
#include "support/test.hpp"

namespace table_test {

using namespace reprise::detail;
using at::Tensor;
using reprise::Errc;

template <class In>
CacheKey key_of(const In& in, const reprise::BucketList& buckets = {}) {
  Flat flat = flat_of(in);
  const auto plan = BucketPlans{}.find(buckets, flat, &paths_of<In>);
  Fit fit;
  if (plan) REQUIRE(plan->fit(flat, fit));
  CacheKey key;
  append_call(key, flat, plan.get(), fit);
  return key;
}

TEST_CASE("shape and dtype and structure select a graph but values and strides do not") {
  const Tensor x = at::ones({2, 3});
  CHECK(key_of(x) == key_of(at::zeros({3, 2}).t()));
  CHECK(key_of(reprise::Value{1}) == key_of(reprise::Value{2}));
  CHECK(key_of(x) != key_of(x.t()));
  CHECK(key_of(x) != key_of(x.to(at::kHalf)));
  CHECK(key_of(x) != key_of(x.clone().requires_grad_()));
  using Lists = std::pair<std::vector<Tensor>, std::vector<Tensor>>;
  CHECK(key_of(Lists{{x}, {}}) != key_of(Lists{{}, {x}}));
  CHECK(key_of(reprise::InPlace{x}) != key_of(reprise::InPlace{x.clone()}));
}

TEST_CASE("the sizes of one bucket share a graph") {
  const reprise::Buckets buckets{.dim = 0, .sizes = {4, 8}};
  CHECK(key_of(at::ones({3, 2}), buckets) == key_of(at::ones({4, 2}), buckets));
  CHECK(key_of(at::ones({5, 2}), buckets) != key_of(at::ones({4, 2}), buckets));
  CHECK(key_of(at::ones({3, 3}), buckets) != key_of(at::ones({4, 2}), buckets));
}

TEST_CASE("each mode of the thread has its own graph") {
  const Tensor x = at::ones({2});
  std::vector<CacheKey> keys{key_of(x)};
  const auto add = [&](const auto& /*mode*/) {
    for (const CacheKey& other : keys) CHECK(key_of(x) != other);
    keys.push_back(key_of(x));
  };
  add(at::NoGradGuard{});
  add(c10::InferenceMode{});
  add(test::Autocast{at::kHalf});
  add(test::Autocast{at::kBFloat16});
}

TEST_CASE("a signature waits for its eager calls and its admission but prepare does not") {
  const Miss miss{.graph = true, .rule = false};
  const reprise::GraphedOptions options{.eager_calls = 2};
  CHECK((respond(miss, true, {.eager_calls = 1}, options, 0) == Response::run_eagerly));
  CHECK((respond(miss, true, {.eager_calls = 2}, options, 0) == Response::capture));
  CHECK((respond(miss, true, {.eager_calls = 5}, options, 4) == Response::run_eagerly));
  CHECK((respond(miss, true, {.eager_calls = 6}, options, 4) == Response::capture));
  CHECK((respond(miss, false, {}, options, 4) == Response::capture));
  CHECK((respond({.graph = false, .rule = true}, true, {}, options, 4) == Response::capture));
  CHECK((respond(miss, true, {}, {.fallback = true}, 0) == Response::check_host_state));
  CHECK((respond(miss, false, {}, {.fallback = true}, 0) == Response::capture));
}

TEST_CASE("a failure of the padding leaves the full bucket alone and any other does not") {
  const Obstacle cause{Errc::replay_mismatch, "it differs", "mask it"};
  CHECK((respond({true, true}, true, {.padding_failure = cause}, {}, 0) == Response::refuse));
  CHECK((respond({true, false}, true, {.padding_failure = cause}, {}, 0) == Response::capture));
  CHECK((respond({true, false}, false, {.failure = cause}, {}, 0) == Response::refuse));
  CHECK((is_lasting(Errc::host_sync) && !is_lasting(Errc::out_of_memory) &&
         !is_lasting(Errc::body_threw)));
}

TEST_CASE("a doubtful check of the padding is repeated on the next calls") {
  const Fit fit{{3}, {4}};
  const CutRule rule{fit, {{3}}, {{4}}};
  History doubted;
  for (int call = 0; call < 4; ++call) {
    CHECK(doubted.rule_for(fit) == nullptr);
    doubted.learn({rule, true});
  }
  CHECK(doubted.rule_for(fit) != nullptr);
  History trusted;
  trusted.learn({rule, false});
  CHECK(trusted.rule_for(fit) != nullptr);
}

TEST_CASE("the instances of a signature share its history") {
  GraphTable table;
  table.history_of({7, 0})->eager_calls = 3;
  CHECK_EQ(table.history_of({7, 1})->eager_calls, 3);
  CHECK_EQ(table.history_of({8, 0})->eager_calls, 0);
}

TEST_CASE("a shared pool counts once and shrinks only with its last graph") {
  const SharedPool pool{.pool = {}, .bytes = 100};
  GraphTable table;
  for (const std::int64_t key : {1, 2, 3, 4}) {
    table.graphs[{key}] = std::make_shared<CachedGraph>();
    table.graphs[{key}]->pool = key <= 2 ? &pool : nullptr;
    table.graphs[{key}]->own_bytes = 10;
  }
  CHECK_EQ(table.bytes(), 120);
  CHECK_EQ(table.evict({.max_graphs = 4, .max_bytes = 120}), 0);
  CHECK_EQ(table.evict({.max_bytes = 119}), 2);
  (void)table.graphs.find({3});
  CHECK_EQ(table.evict({.max_graphs = 1}), 1);
  CHECK(table.graphs.find({3}) != nullptr);
}

TEST_CASE("a reason for falling back is new only once whatever its numbers") {
  FallbackNotices notices;
  CHECK(notices.is_new({Errc::host_tensor, "uploads shape [3]", "keep it"}));
  CHECK_FALSE(notices.is_new({Errc::host_tensor, "uploads shape [4, 5]", "keep it"}));
  CHECK(notices.is_new({Errc::host_sync, "waits", "do not"}));
}

TEST_CASE("the gate stays open for an eager call unless that steps aside for one of its own") {
  EagerGate gate;
  const auto closes = [&] {
    return std::async(std::launch::async,
                      [&] { return gate.close(std::chrono::seconds{0}).owns_lock(); })
        .get();
  };
  EagerGate::Call outer{gate};
  CHECK(EagerGate::Call{gate}.interrupts());
  outer.begin_eager();
  CHECK_FALSE(closes());
  {
    EagerGate::Call inner{gate};
    CHECK((!inner.interrupts() && inner.move_outer_aside()));
    CHECK(closes());
  }
  CHECK_FALSE(closes());
}

}  // namespace table_test
