// A rollback of large memory that keeps only digests on its device.

#include <ATen/ATen.h>

#include <array>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "reprise/state/rollback.hpp"
#include "support/test.hpp"

namespace paged_copy_test {

using at::Tensor;
using reprise::detail::PagedCopy;
using reprise::detail::Reference;
using reprise::detail::Rollback;
using test::same;

/// Any whole copy would fail.
Rollback paging() {
  return Rollback{[](std::size_t, c10::Device) -> Tensor { throw std::bad_alloc{}; }, 0};
}

std::string label() { return "it"; }

void check_restores(at::Device device) {
  std::mt19937 random{0};
  const auto below = [&](std::int64_t limit) {
    return static_cast<std::int64_t>(random() % limit);
  };
  for (int trial = 0; trial < 12; ++trial) {
    const auto dtype = std::array{at::kDouble, at::kBFloat16, at::kByte}.at(trial % 3);
    // Some have several pieces.
    const Tensor all = at::zeros({3, 700 + below(9), trial % 4 == 0 ? 2000 : 301},
                                 at::device(device).dtype(dtype));
    all[1].slice(0, 0, below(700)).fill_(3);
    const Tensor view = trial % 2 == 0 ? all.slice(1, 1, 600) : all.view(-1).slice(0, below(3));
    const Tensor before = all.clone();
    Rollback saved = paging();
    saved.save(view, label, true);
    if (trial % 3 != 1) saved.vary([](auto) { return false; });
    for (int i = 0; i < 5; ++i) view.select(-1, below(view.size(-1))).add_(1);
    const Tensor after = all.clone();
    const std::vector<Tensor> contents = saved.contents();
    saved.restore();
    REQUIRE(same(all, before));
    if (trial % 3 != 1) continue;
    saved.apply(contents);
    REQUIRE(same(all, after));
  }
}

TEST_CASE("a paged copy restores any view and can redo a run") { check_restores(at::kCPU); }
GPU_TEST("a paged copy restores any view and can redo a run on the GPU") {
  check_restores(at::kCUDA);
}

TEST_CASE("a paged copy leaves the gaps of a view to others and notices a change of signs") {
  const Tensor all = at::ones({4, 1 << 16}, at::kDouble);
  const Tensor view = all.slice(1, 0, 1 << 15);
  Rollback saved = paging();
  saved.watch(view, true, label);
  all.slice(1, 1 << 15).zero_();
  CHECK_FALSE(saved.find_suspects(false));
  view.neg_();
  CHECK(saved.find_suspects(false));
  saved.undo_suspects();
  CHECK_EQ(all.sum().item<double>(), view.numel());
}

TEST_CASE("runs are compared by the pages that any of them has changed") {
  const Tensor cache = at::ones({1 << 18});
  Rollback saved = paging();
  saved.save(cache, label, true);
  const auto run = [&](const std::vector<std::int64_t>& places) {
    for (const std::int64_t place : places) cache[place].fill_(7);
    std::vector results{saved.observed(0, saved.contents()[0])};
    saved.restore();
    return results;
  };
  Reference reference;
  reference.update(run({100'000}), false);
  CHECK_EQ(reference.results()[0].value.nbytes(), PagedCopy::page);
  CHECK(reference.mismatch(run({100'000, 5})).value().find("off by 6") != std::string::npos);
  CHECK(reference.mismatch(run({})).has_value());
  CHECK_FALSE(reference.mismatch(run({100'000})).has_value());
}

}  // namespace paged_copy_test
