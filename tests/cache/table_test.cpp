// What selects a graph, what a call without one leads to, and which graph goes.

#include "reprise/cache/table.hpp"

#include <chrono>
#include <future>
#include <memory>
#include <vector>

#include "reprise/cache/eager_gate.hpp"
#include "reprise/cache/fallback.hpp"
#include "reprise/cache/novelty.hpp"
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
  Views views;
  if (plan) REQUIRE(plan->fit(flat, fit, views));
  CacheKey key;
  append_call(key, flat, plan.get(), fit);
  return key;
}

TEST_CASE("shape and dtype and structure and layout select a graph but values do not") {
  const Tensor x = at::ones({2, 3});
  CHECK(key_of(x) == key_of(at::zeros({2, 3})));
  CHECK(key_of(x) != key_of(at::zeros({3, 2}).t()));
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

struct Request {
  Tensor x = at::ones({2, 3});
  reprise::Static<int> top_k = 5;
  reprise::InPlace cache{};
};

TEST_CASE("the field that makes a call new is named with a remedy") {
  const Request first{.cache = at::ones({4})};
  const auto varies = [&](const Request& next) {
    const Flat in = flat_of(next);
    return what_varies(key_of(next), key_of(first), {}, in, paths_of<Request>(in.extents)).error();
  };
  CHECK_ERROR(varies({at::ones({2, 4}), 5, first.cache}), limit_exceeded,
              "dimension 1 of input `x`", "buckets");
  CHECK_ERROR(varies({first.x.to(at::kHalf), 5, first.cache}), limit_exceeded, "dtype", "`x`");
  CHECK_ERROR(varies({first.x, 7, first.cache}), limit_exceeded, "`top_k`", "value 7", "Value");
  CHECK_ERROR(varies({first.x, 5, at::ones({4})}), limit_exceeded, "`cache`", "address");
  CHECK_ERROR(varies({first.x, 5, first.cache.tensor().slice(0, 0, 2)}), limit_exceeded, "`cache`",
              "Buckets::by");
  const at::NoGradGuard no_grad;
  const CacheKey other_mode = key_of(first);
  const at::AutoGradMode with_grad{true};
  const Flat in = flat_of(first);
  CHECK_ERROR(what_varies(key_of(first), other_mode, {}, in, paths_of<Request>(in.extents)).error(),
              limit_exceeded, "grad mode");
  CHECK_ERROR(what_varies({1, 1}, {2, 1}, {1, 1}, in, {}).error(), limit_exceeded, "key");
}

TEST_CASE("a key is scattered if many of its numbers change each in its own way") {
  CHECK(is_scattered({1, 2, 3, 4, 5, 6}, {7, 8, 9, 10, 11, 6}));
  CHECK_FALSE(is_scattered({1, 1, 1, 1, 1, 6}, {2, 2, 2, 2, 2, 7}));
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

Response response_to(Miss miss, bool is_call, const History& history,
                     const reprise::GraphedOptions& options = {}, bool funded = true) {
  return respond(miss, is_call, history, options, false, [&] { return funded; });
}

TEST_CASE("a signature waits for its eager calls and its funds but prepare does not") {
  const Miss miss{.graph = true, .rule = false};
  const Miss rule{.graph = false, .rule = true};
  const reprise::GraphedOptions options{.eager_calls = 2};
  CHECK((response_to(miss, true, {.eager_calls = 1}, options) == Response::wait));
  CHECK((response_to(miss, true, {.eager_calls = 2}, options) == Response::capture));
  CHECK((response_to(miss, true, {.eager_calls = 2}, options, false) == Response::save_time));
  CHECK((response_to(miss, false, {}, options, false) == Response::capture));
  CHECK((response_to(rule, true, {}, options) == Response::capture));
  CHECK((response_to(rule, true, {}, options, false) == Response::save_time));
  CHECK((response_to(miss, true, {}, {.fallback = true}) == Response::check_host_state));
  CHECK((response_to(miss, false, {}, {.fallback = true}) == Response::capture));
}

TEST_CASE("a failure of the padding leaves the full bucket alone and any other does not") {
  const Obstacle cause{Errc::replay_mismatch, "it differs", "mask it"};
  CHECK((response_to({true, true}, true, {.padding = {.failure = cause}}) == Response::refuse));
  CHECK((response_to({true, false}, true, {.padding = {.failure = cause}}) == Response::capture));
  CHECK((response_to({true, false}, false, {.failure = cause}) == Response::refuse));
  CHECK((is_lasting(Errc::host_sync) && !is_lasting(Errc::out_of_memory) &&
         !is_lasting(Errc::body_threw)));
}

TEST_CASE("a doubtful check of the padding is repeated on the next calls") {
  const Fit fit{{3}, {4}};
  const CutRule rule{fit, {{3}}, {{4}}};
  PaddingHistory doubted;
  for (int call = 0; call < 4; ++call) {
    CHECK(doubted.rule_for(fit) == nullptr);
    doubted.learn({rule, true});
  }
  CHECK(doubted.rule_for(fit) != nullptr);
  PaddingHistory trusted;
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
