// The decisions behind Graphed and its calls, none of which needs a GPU.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <vector>

#include "reprise/cache/buckets.hpp"
#include "reprise/cache/padding.hpp"
#include "reprise/cache/policy.hpp"
#include "reprise/core/bundle.hpp"
#include "reprise/replay/aliasing.hpp"
#include "support/test.hpp"

namespace policy_test {

using at::Tensor;
using reprise::Buckets;
using reprise::detail::Admission;
using reprise::detail::CutRule;
using reprise::detail::Cuts;
using reprise::detail::Fit;
using Sizes = std::vector<std::int64_t>;

struct Request {
  Tensor tokens;
  std::vector<Tensor> past;
  Tensor past_length;
};

/// The shape that each tensor of `request` is padded to; empty if the call runs eagerly.
std::vector<Sizes> padded_shapes(const reprise::BucketList& buckets, const Request& request) {
  reprise::detail::Flat flat;
  reprise::detail::flatten(request, flat);
  const reprise::detail::BucketPlan plan{buckets, flat,
                                         reprise::detail::paths_of<Request>(flat.extents)};
  Fit fit;
  const bool fits = plan.fit(flat, fit);
  std::vector<Sizes> shapes;
  for (std::size_t i = 0; fits && i < flat.leaves.size(); ++i) {
    Sizes& shape = shapes.emplace_back(flat.leaves[i].tensor->sizes().vec());
    plan.pad(i, fit.buckets, shape.data(), std::ssize(shape));
  }
  return shapes;
}

TEST_CASE("a size goes to the smallest bucket that holds it in any order of the list") {
  const Sizes sizes{8, 1, 32, 4};
  const auto bucket = [&](std::int64_t size) {
    return reprise::detail::bucket_for(sizes, size).value_or(-1);
  };
  CHECK_EQ(Sizes{bucket(1), bucket(2), bucket(4), bucket(5), bucket(32), bucket(33)},
           Sizes{1, 4, 4, 8, 32, -1});
}

TEST_CASE("each Buckets pads its own dimension of its own fields") {
  const reprise::BucketList buckets{Buckets{.dim = 0, .sizes = {2, 4}},
                                    Buckets{.dim = -1, .sizes = {16}, .fields = {"past"}}};
  const auto request = [](std::int64_t rows, std::int64_t length) {
    return Request{at::empty({rows, 5}),
                   {at::empty({rows, length}), at::empty({rows, 2, length})},
                   at::empty({})};
  };
  CHECK(padded_shapes(buckets, request(3, 9)) ==
        std::vector<Sizes>{{4, 5}, {4, 16}, {4, 2, 16}, {}});
  CHECK(padded_shapes(buckets, request(5, 9)).empty());
  CHECK(padded_shapes(buckets, request(3, 17)).empty());
  CHECK(padded_shapes(buckets, request(0, 9)).empty());
}

TEST_CASE("outputs are cut only where they were seen to follow a padded size") {
  const auto fit = [](std::int64_t rows) { return Fit{{rows}, {16}}; };
  CutRule rows{fit(11), {{11, 16}, {16, 11}}, {{16, 16}, {16, 16}}};
  REQUIRE(rows.covers(fit(9)));
  CHECK(rows.cuts(fit(9)) == Cuts{{9, 16}, {16, 9}});
  CHECK(rows.cuts(fit(11)) == Cuts{{11, 16}, {16, 11}});

  // As after a stride of two: nothing but the size that was seen is known.
  CutRule halved{fit(11), {{6}}, {{8}}};
  CHECK(halved.cuts(fit(11)) == Cuts{{6}});
  CHECK_FALSE(halved.covers(fit(13)));
  const CutRule unchanged{fit(15), {{8}}, {{8}}};
  CHECK_FALSE(unchanged.covers(fit(14)));
}

TEST_CASE("two padded sizes that were equal say nothing about unequal ones") {
  const CutRule square{Fit{{5, 5}, {8, 8}}, {{5, 5}}, {{8, 8}}};
  CHECK(square.covers(Fit{{6, 6}, {8, 8}}));
  CHECK_FALSE(square.covers(Fit{{6, 7}, {8, 8}}));
}

TEST_CASE("the cache evicts in the order of last use") {
  std::mt19937 random{0};
  reprise::detail::LruMap<std::int64_t> cache;
  Sizes by_age;
  for (int step = 0; step < 5000; ++step) {
    const auto key = static_cast<std::int64_t>(random() % 12);
    const bool known = std::erase(by_age, key) > 0;
    REQUIRE_EQ(cache.find({key}) != nullptr, known);
    if (!known) cache[{key}] = key;
    by_age.push_back(key);
    if (by_age.size() > 8) {
      by_age.erase(by_age.begin());
      cache.erase_oldest();
    }
    Sizes held;
    for (const auto& entry : cache) held.push_back(entry.second);
    REQUIRE(held == by_age);
  }
}

/// The captures that `signatures` different ones cause, each coming `calls` times in a row.
std::size_t captures_for(Admission& admission, std::size_t signatures, std::size_t calls) {
  std::size_t captures = 0;
  for (std::size_t i = 0; i < signatures; ++i) {
    const std::size_t eager = admission.patience();
    if (eager >= calls) continue;
    admission.on_capture();
    ++captures;
    for (std::size_t replay = 1; replay <= calls - eager; ++replay) admission.on_replay(replay);
  }
  return captures;
}

TEST_CASE("captures stop while they do not pay and go on while they do") {
  Admission once{8};
  CHECK_EQ(captures_for(once, 10'000, 1), 8);
  CHECK_EQ(captures_for(once, 1000, 20), 1000);
  Admission thrice{8};
  CHECK_LE(captures_for(thrice, 10'000, 3), 12);
}

TEST_CASE("views that share an element are never taken to be apart") {
  std::mt19937 random{0};
  const auto below = [&](std::int64_t limit) {
    return static_cast<std::int64_t>(random() % limit);
  };
  const Tensor memory = at::zeros({256});
  int told_apart = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const std::int64_t period = 1 + below(12);
    const auto view = [&] {
      return memory.as_strided({1 + below(4), 1 + below(4)}, {period, 1 + below(2)}, below(24));
    };
    const Tensor a = view();
    const Tensor b = view();
    if (reprise::detail::may_share(a, b)) continue;
    told_apart += reprise::detail::range_of(a).overlaps(reprise::detail::range_of(b)) ? 1 : 0;
    memory.zero_();
    a.fill_(1);
    REQUIRE_EQ(b.sum().item<float>(), 0);
  }
  CHECK_GT(told_apart, 0);
}

}  // namespace policy_test
