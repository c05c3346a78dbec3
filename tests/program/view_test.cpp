// The arithmetic of views, against lists of their addresses.

#include <algorithm>
#include <cstdint>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "reprise/codegen/loop.hpp"
#include "support/test.hpp"

namespace view_test {

using namespace reprise::detail;

/// Slices, permutations, selections and reshapes of one tensor.
std::pair<Shape, View> random_view(std::mt19937& random, const at::Tensor& base) {
  const std::vector<std::vector<std::int64_t>> shapes{
      {120}, {4, 30}, {4, 5, 6}, {10, 12}, {2, 2, 30}};
  at::Tensor x = base.view(shapes[random() % shapes.size()]);
  for (auto edits = random() % 4; edits > 0 && x.dim() > 0; --edits) {
    const auto dim = static_cast<std::int64_t>(random() % x.dim());
    const auto start = static_cast<std::int64_t>(random() % x.size(dim));
    const auto length = 1 + static_cast<std::int64_t>(random() % (x.size(dim) - start));
    const auto kind = random() % 5;
    x = kind == 0   ? x.transpose(0, dim)
        : kind == 1 ? x.select(dim, start)
        : kind == 2 ? x.slice(dim, start, {}, 2)
                    : x.narrow(dim, start, length);
  }
  View view{reinterpret_cast<std::uintptr_t>(x.data_ptr()), at::kFloat, Shape{x.strides()}};
  for (std::int64_t& stride : view.strides) stride *= 4;
  return {Shape{x.sizes()}, view};
}

std::vector<std::uintptr_t> addresses(const Shape& shape, const View& view) {
  std::vector<std::uintptr_t> all{view.address};
  for (std::size_t d = 0; d < shape.size(); ++d) {
    const std::size_t inner = all.size();
    for (std::size_t i = inner; i < inner * shape[d]; ++i)
      all.push_back(all[i - inner] + view.strides[d]);
  }
  return all;
}

TEST_CASE("a partition has each element once and finds its place in the other view") {
  std::mt19937 random{3};
  const at::Tensor base = at::empty({120});
  int solved = 0;
  int inside = 0;
  constexpr int rounds = 3000;
  for (int round = 0; round < rounds; ++round) {
    const auto own = random_view(random, base);
    const auto [other_shape, other] = random_view(random, base);
    // A second view in the other loop, which numbers its elements.
    View numbers{0, at::kByte, {}};
    std::int64_t count = 1;
    for (const std::int64_t size : other_shape)
      numbers.strides.push_back(std::exchange(count, count * size));
    std::map<std::uintptr_t, std::uintptr_t> places;
    for (const std::uintptr_t address : addresses(other_shape, other))
      places.emplace(address, places.size());

    std::vector<std::pair<Loop, Relation>> parts;
    const bool possible = partition(
        {own.first, {}, {{own.second}}},
        [](const Loop& part) -> const View& { return part.stores[0].view; }, other_shape, other,
        [&](Loop&& part, const Relation& relation) {
          parts.emplace_back(std::move(part), relation);
        });
    if (!possible) continue;
    ++solved;
    std::vector<std::uintptr_t> seen;
    bool right = true;
    for (const auto& [part, relation] : parts) {
      const std::vector<std::uintptr_t> mine = addresses(part.shape, part.stores[0].view);
      const bool within = relation.kind == Relation::Kind::inside;
      const auto pulled = addresses(part.shape, relation.pull(numbers, part.stores[0].view));
      for (std::size_t i = 0; i < mine.size(); ++i) {
        right &= places.contains(mine[i]) == within && (!within || places[mine[i]] == pulled[i]);
      }
      inside += within ? 1 : 0;
      seen.insert(seen.end(), mine.begin(), mine.end());
    }
    std::vector<std::uintptr_t> wanted = addresses(own.first, own.second);
    std::sort(seen.begin(), seen.end());
    std::sort(wanted.begin(), wanted.end());
    REQUIRE_MESSAGE((right && seen == wanted), "round ", round);
  }
  CHECK_GT(solved, rounds * 9 / 10);
  CHECK_GT(inside, rounds);
}

TEST_CASE("interleaved slices are apart and views that repeat elements are not nested") {
  const View left{1024, at::kFloat, {4, 64}};
  const View right{1024 + 32, at::kFloat, {4, 64}};
  CHECK(are_apart({8, 100}, left, {8, 100}, right));
  CHECK_FALSE(are_apart({9, 100}, left, {8, 100}, right));
  CHECK_FALSE(are_apart({8, 100}, left, {8, 100}, {1024, at::kHalf, {4, 64}}));
  CHECK_FALSE(nested_dimensions({8, 2}, {0, at::kFloat, {4, 0}}));
  CHECK_FALSE(nested_dimensions({8, 2}, {0, at::kFloat, {4, 16}}));
}

}  // namespace view_test
