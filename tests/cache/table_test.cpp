// What selects a graph, what a call without one leads to, and which graph goes.

#include <chrono>
#include <future>
#include <memory>
#include <vector>

#include "reprise/cache/call_gate.hpp"
#include "reprise/cache/fallback.hpp"
#include "reprise/cache/novelty.hpp"
#include "reprise/cache/tally.hpp"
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

TEST_CASE("a failure lasts at once unless another try could succeed") {
  SegmentEntry refused{Script{}};
  refused.note_failure({Errc::host_sync, "it waits", "do not"});
  CHECK(refused.failure);
  for (const Errc code : {Errc::out_of_memory, Errc::body_threw}) {
    SegmentEntry unlucky{Script{}};
    for (int tries = 0; tries < 3; ++tries) {
      CHECK_FALSE(unlucky.failure);
      unlucky.note_failure({code, "it failed", "try again"});
    }
    CHECK(unlucky.failure);
  }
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

/// A graph that is only ever asked for its report.
struct Sized final : Executable {
  Sized(std::size_t bytes, bool shared) : Executable({}) {
    report.pool_bytes = bytes;
    shares_pool = shared;
  }
  void call(const Flat&, Bundled&, const Cuts*, Suspended*) override {}
  Tensors finish(Suspended&, c10::ArrayRef<Tensor>, const Cuts*, bool) override { return {}; }
  void call_into(const Flat&, const Flat&) override {}
  void replay() override {}
  [[nodiscard]] bool is_stale() const override { return false; }
  void admit(const Flat&) override {}
  void guard_gradients(const Flat&, const Tensors&) const override {}
  [[nodiscard]] std::string dot() const override { return {}; }
};

TEST_CASE("a shared pool counts once and shrinks only with its last graph") {
  Instance instance;
  instance.pool.bytes = 100;
  SegmentTable table;
  std::vector<std::shared_ptr<SegmentEntry>> entries;
  for (const std::int64_t key : {1, 2, 3, 4}) {
    const auto graph = std::make_shared<SegmentGraph>();
    graph->instance = &instance;
    graph->executable = std::make_shared<Sized>(10, /*shared=*/key <= 2);
    graph->last_use = table.tick();
    entries.emplace_back(table.snapshot_of(*table.kind_of({key}, false)))->graphs.push_back(graph);
  }
  CHECK_EQ(table.bytes(), 120);
  CHECK_EQ(table.evict({.max_graphs = 4, .max_bytes = 120}), 0);
  CHECK_EQ(table.evict({.max_bytes = 119}), 2);
  entries[2]->graphs[0]->last_use = table.tick();
  CHECK_EQ(table.evict({.max_graphs = 1}), 1);
  CHECK_EQ(entries[2]->graphs.size(), 1);
}

TEST_CASE("a reason for falling back is new only once whatever its numbers") {
  FallbackNotices notices;
  CHECK(notices.is_new({Errc::host_tensor, "uploads shape [3]", "keep it"}));
  CHECK_FALSE(notices.is_new({Errc::host_tensor, "uploads shape [4, 5]", "keep it"}));
  CHECK(notices.is_new({Errc::host_sync, "waits", "do not"}));
}

TEST_CASE("a call is alone only once the others have left the gate") {
  std::mutex mutex;
  CallGate gate;
  CallGate::Lock lock{mutex};
  gate.enter(lock);
  CHECK_THROWS_WITH_AS(gate.close(lock), doctest::Contains("does not return"), reprise::Exception);
  gate.leave(lock);
  gate.close(lock);
  lock.unlock();
  auto other = std::async(std::launch::async, [&] {
    CallGate::Lock own{mutex};
    gate.enter(own);
  });
  CHECK((other.wait_for(std::chrono::milliseconds{20}) == std::future_status::timeout));
  lock.lock();
  gate.open(lock);
  lock.unlock();
  other.get();
}

}  // namespace table_test
