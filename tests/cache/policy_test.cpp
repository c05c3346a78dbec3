// The decisions behind Graphed and its calls, none of which needs a GPU.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <vector>

#include "reprise/buckets/buckets.hpp"
#include "reprise/buckets/cut_rule.hpp"
#include "reprise/core/bundle.hpp"
#include "reprise/core/lru_map.hpp"
#include "reprise/replay/aliasing.hpp"
#include "support/test.hpp"

namespace policy_test {

using at::Tensor;
using reprise::Buckets;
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
  reprise::detail::Views views;
  std::vector<Sizes> shapes;
  if (!plan.fit(flat, fit, views)) return shapes;
  const auto exact =
      reprise::detail::signature_of("input", flat, &reprise::detail::paths_of<Request>, at::kCPU);
  const auto padded = plan.padded(exact, flat, fit.buckets);
  for (const auto& slot : padded.slots) shapes.emplace_back(slot.sizes.begin(), slot.sizes.end());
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

TEST_CASE("a check holds for ragged sizes unless the padding reaches the result and has doubled") {
  const auto fit = [](std::int64_t a, std::int64_t b) { return Fit{{a, b}, {16, 16}, {0, 0}}; };
  CutRule pooled{fit(15, 12), {{4}}, {{4}}};
  CHECK_FALSE(pooled.covers(fit(3, 16)));
  pooled.settled = true;
  CHECK((pooled.covers(fit(3, 16)) && pooled.covers(fit(0, 9))));
  pooled.reached = true;
  CHECK((pooled.covers(fit(11, 11)) && !pooled.covers(fit(10, 11))));
}

TEST_CASE("a check with two padded dimensions says nothing of a call with one") {
  const CutRule both{Fit{{5, 20}, {8, 32}}, {{5}}, {{8}}};
  CHECK(both.covers(Fit{{7, 21}, {8, 32}}));
  CHECK_FALSE(both.covers(Fit{{8, 21}, {8, 32}}));
}

TEST_CASE("the cache evicts in the order of last use") {
  std::mt19937 random{0};
  reprise::detail::LruMap<std::int64_t, std::int64_t> cache;
  Sizes by_age;
  for (int step = 0; step < 5000; ++step) {
    const auto key = static_cast<std::int64_t>(random() % 12);
    const bool known = std::erase(by_age, key) > 0;
    REQUIRE_EQ(cache.find(key) != nullptr, known);
    if (!known) cache[key] = key;
    by_age.push_back(key);
    if (by_age.size() > 8) {
      REQUIRE_EQ(cache.take_oldest(), by_age.front());
      by_age.erase(by_age.begin());
    }
    REQUIRE_EQ(cache.size(), by_age.size());
  }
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
