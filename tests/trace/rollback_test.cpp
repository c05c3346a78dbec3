// What a warm-up undoes, and what it leaves to others.

#include "reprise/state/rollback.hpp"

#include <ATen/ATen.h>

#include <string>

#include "reprise/torch/generators.hpp"
#include "support/test.hpp"

namespace rollback_test {

using at::Tensor;
using reprise::detail::Rollback;
using test::same;

Rollback rollback() {
  return Rollback{[](std::size_t bytes, c10::Device) {
    return at::empty({static_cast<std::int64_t>(bytes)}, at::kByte);
  }};
}

std::string label() { return "it"; }

TEST_CASE("a rollback restores the written elements and none between or around them") {
  const Tensor table = at::zeros({40, 4});
  Rollback saved = rollback();
  saved.watch(table, false, label);
  for (std::int64_t row = 0; row < 40; row += 2) {
    saved.save(table[row], label);
    table[row].add_(1);
  }
  saved.save(table.select(1, 0), label);
  table.select(1, 0).add_(1);
  const Tensor theirs = table.slice(0, 1, 40, 2).narrow(1, 1, 3);
  theirs.fill_(7);

  saved.restore();
  CHECK(same(theirs, at::full({20, 3}, 7.0)));
  CHECK_EQ(table.count_nonzero().item<int>(), theirs.numel());
}

TEST_CASE("a change that no operator made is undone only once it has come again") {
  for (const bool repeats : {false, true}) {
    const Tensor weight = at::zeros({4});
    Rollback saved = rollback();
    saved.watch(weight, false, label);
    CHECK_FALSE(saved.find_suspects(false));
    weight.add_(1);
    REQUIRE(saved.find_suspects(false));
    saved.restore();
    CHECK_EQ(weight[0].item<int>(), 1);

    saved.undo_suspects();
    if (repeats) weight.add_(1);
    CHECK_FALSE(saved.confirm_suspects());
    saved.restore();
    CHECK_EQ(weight[0].item<int>(), repeats ? 0 : 1);
  }
}

TEST_CASE("memory that changes while no body runs is left to others") {
  const Tensor weight = at::zeros({4});
  Rollback saved = rollback();
  saved.watch(weight, false, label);
  weight.add_(1);
  REQUIRE(saved.find_suspects(false));
  weight.add_(1);
  saved.dismiss_suspects(/*changed=*/true);
  CHECK_FALSE(saved.suspect());
  CHECK_FALSE(saved.find_disturbance());
  weight.add_(1);
  CHECK_EQ(saved.find_disturbance(), "it");
  saved.restore();
  CHECK_EQ(weight[0].item<int>(), 3);
}

TEST_CASE("reading all of a tensor after writing a part makes no suspect") {
  const Tensor cache = at::zeros({4});
  Rollback saved = rollback();
  saved.save(cache[1], label);
  cache[1].add_(1);
  saved.watch(cache, false, label);
  for (int run = 0; run < 2; ++run) {
    saved.restore();
    CHECK_FALSE(saved.find_suspects(run > 0));
    cache[1].add_(1);
  }
}

TEST_CASE("bookmarks lead back to each draw and tell when others have drawn") {
  reprise::detail::Bookmarks marks{100};
  const std::uint64_t first = marks.add(100, 40);
  const std::uint64_t second = marks.add(first, 80);
  CHECK_EQ(marks.position(100), 0);
  CHECK_EQ(marks.position(first), 40);
  CHECK_FALSE(marks.position(96));
  CHECK_GT(marks.add(100, 40), second);
  CHECK_EQ(marks.position(second), 80);
  CHECK_FALSE(marks.shared_with_others(second));

  CHECK_EQ(marks.position(1000), 40);
  CHECK(marks.shared_with_others(marks.add(1000, 120)));
}

}  // namespace rollback_test
