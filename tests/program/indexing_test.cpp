// How loads and stores at indices are planned. The programs come from the CPU.

#include "support/indexing.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include "program/plans.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
#include "reprise/kernel/fused_kernels.hpp"
#endif

namespace indexing_plans_test {

using namespace reprise::detail;
using namespace test::fast_programs;
using at::Tensor;
using test::Network;

std::vector<test::IndexUse> all_uses() {
  std::vector<test::IndexUse> all = test::gather_uses();
  for (const auto& more : {test::scatter_uses(), test::list_uses()})
    all.insert(all.end(), more.begin(), more.end());
  return all;
}

/// The most bytes that one kernel stores for the later ones.
std::size_t largest_intermediate(const Plans& plans) {
  std::size_t largest = 0;
  for (const Group& group :
       c10::ArrayRef<Group>{plans.plan.schedule}.slice(0, plans.plan.schedule.size() - 1)) {
    for (const Range range : group.task(plans.plan.program).writes)
      largest = std::max(largest, range.size());
  }
  return largest;
}

TEST_CASE("every use of indices computes the same in generated kernels") {
  const Network network = Network::random(at::kFloat, 7, 20);
  for (const test::IndexUse& use : all_uses()) {
    const Plans plans{[&] { return use.body(network); }};
    INFO(use.name, ": ", plans.text());
    const Schedule& fused = plans.plan.schedule;
    CHECK(fused.back().generated);
    CHECK(plans.is_right(gather(plans.plan.program, fused).value_or(fused)));
  }
}

TEST_CASE("passing messages stores nothing that has a row for each edge") {
  const Network network = Network::random(at::kFloat);
  for (const auto& uses : {test::scatter_uses(), test::list_uses()}) {
    const Plans plans{[&] { return uses[0].body(network); }};
    INFO(plans.text());
    CHECK_LE(largest_intermediate(plans), network.on_nodes.nbytes());
  }
  CHECK_EQ(Plans{[&] { return test::scatter_uses()[5].body(network); }}.text(),
           "copy_ [mul add cat index_add_]");
}

TEST_CASE("a gather joins neither what makes its indices nor a reader that would skip some") {
  const Network n = Network::random(at::kFloat);
  CHECK_EQ(Plans{[&] { return n.on_nodes.index({n.from() % 5}) * 2; }}.text(),
           "[remainder] [index mul]");
  CHECK_EQ(Plans{[&] { return n.on_nodes.index({n.from()}).slice(0, 0, 9) * 2; }}.text(),
           "[index] [mul]");
  CHECK_EQ(Plans{[&] { return at::ones_like(n.on_nodes).index({n.from()}); }}.text(),
           "[fill_] [index]");
}

TEST_CASE("nothing joins a scatter that reads its result") {
  const Network n = Network::random(at::kFloat);
  CHECK_EQ(Plans{[&] { return n.on_nodes.index_add_(0, n.to(), n.on_edges * 2).relu(); }}.text(),
           "[mul index_add_] clamp_min");
  CHECK_EQ(
      Plans{[&] { return n.on_nodes.index_add_(0, n.to(), n.on_nodes.index({n.from()})); }}.text(),
      "[index] [index_add_]");
}

TEST_CASE("sums over the same indices share one sort until the indices change") {
  const Network n = Network::random(at::kFloat);
  const auto sorts = [&](bool changes) {
    const Plans plans{[&] {
      n.on_nodes.index_put_({n.to()}, n.on_edges, true);
      if (changes) n.to().copy_(n.from());
      return n.on_nodes.index_put_({n.to()}, n.on_edges.sin(), true);
    }};
    return std::ranges::count(plans.plan.program, sorting_name, &Operation::name);
  };
  CHECK_EQ(sorts(false), 1);
  CHECK_EQ(sorts(true), 2);
}

TEST_CASE("a large gather is computed again for a later reader unless its table changes") {
  const Network n = Network::random(at::kFloat, 16, 4096, 64);
  const Tensor weight = at::ones({64, 64});
  const auto stores_it = [&](bool changes) {
    const Plans plans{[&] {
      const Tensor table = n.on_nodes.sin();
      const Tensor gathered = table.index({n.from()});
      const Tensor sums = (gathered * n.on_edges).sum(0, true).mm(weight);
      if (changes) table.add_(sums);
      return gathered * sums + table[0];
    }};
    CHECK(plans.is_right(plans.plan.schedule));
    return largest_intermediate(plans) == n.on_edges.nbytes();
  };
  CHECK_FALSE(stores_it(false));
  CHECK(stores_it(true));
}

#if REPRISE_HAS_CUDA
TEST_CASE("NVRTC compiles loads and stores at indices for old and new cards") {
  for (const auto& [card, dtype] : {std::pair{hopper, at::kBFloat16}, {t4, at::kHalf}}) {
    const Network network = Network::random(dtype, 37, 2000);
    std::vector<Loop> pointwise;
    std::vector<std::vector<Loop>> kernels;
    for (const test::IndexUse& use : all_uses()) {
      for (const Group& group : Plans{[&] { return use.body(network); }}.plan.schedule) {
        const std::vector<Loop> loops = group.loops();
        if (group.folds() && use.name == "messages") kernels.push_back(loops);
        if (!group.folds() && uses_indices(loops.at(0))) pointwise.push_back(loops[0]);
      }
    }
    kernels.push_back(pointwise);
    for (const std::vector<Loop>& loops : kernels) {
      const Tactic tactic = has_folds(loops) ? tactics_for(loops, card).at(0) : Tactic{};
      CHECK_NOTHROW((void)compile_fused(plan_launch(loops, tactic).source, card.architecture));
    }
  }
}
#endif

}  // namespace indexing_plans_test
