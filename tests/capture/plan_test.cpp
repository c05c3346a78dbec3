// What a capture decides, apart from the work that it does on a GPU.

#include "reprise/capture/plan.hpp"

#include <optional>
#include <string>
#include <vector>

#include "support/test.hpp"

#if REPRISE_HAS_CUDA
#include "reprise/capture/reuse.hpp"
#endif

namespace plan_test {

using namespace reprise::detail;
using reprise::Overlap;
using reprise::Report;
using First = Plan::First;

std::optional<Plan> after(const std::vector<Cause>& causes, const Report& report = {}) {
  std::optional<Plan> plan = first_plan({}, 10, true);
  for (const Cause cause : causes) {
    REQUIRE(plan.has_value());
    plan = revised(*plan, {cause, {reprise::Errc::capture_failed, "why"}, report});
  }
  return plan;
}

bool blames(const Plan& plan, const std::string& part) {
  return plan.overlap == Overlap::off && plan.known.blockers.size() == 1 &&
         plan.known.blockers[0].find(part) != std::string::npos;
}

TEST_CASE("overlap is planned unless an option or the size or the lack of rollback forbids it") {
  const Plan usual = first_plan({}, 10, true);
  CHECK((usual.overlap == Overlap::automatic && usual.time && usual.verify));
  CHECK(blames(first_plan({.overlap = Overlap::off}, 10, true), "switched off"));
  CHECK(blames(first_plan({}, (2 * reprise::overlap_node_limit) + 1, true), "more than"));
  CHECK(blames(first_plan({}, 10, false), "needs rollback"));
  CHECK_EQ(first_plan({}, 10, false).known.notes.size(), 1);
}

TEST_CASE("nothing is launched where that cannot be undone or was not asked for") {
  for (const Plan& plan : {first_plan({.overlap = Overlap::on}, 10, false),
                           first_plan({.overlap = Overlap::on, .verify = false}, 10, true),
                           scope_plan({.overlap = Overlap::on})}) {
    CHECK((plan.overlap == Overlap::on && !plan.time && !plan.verify));
  }
  CHECK(blames(scope_plan({}), "set Overlap::on"));
}

TEST_CASE(
    "a lack of memory empties the cache and then gives up overlap and fusion and the capture") {
  using enum Cause;
  const Plan second = *after({out_of_memory});
  CHECK((second.first == First::empty_cache && second.overlap == Overlap::automatic));
  const Plan third = *after({out_of_memory, out_of_memory});
  CHECK((third.first == First::nothing && blames(third, "no memory")));
  CHECK((third.fuse && !after({out_of_memory, out_of_memory, out_of_memory})->fuse));
  CHECK_FALSE(after({out_of_memory, out_of_memory, out_of_memory, out_of_memory}));
}

TEST_CASE("a late fusion and a raw draw each get one more warm-up") {
  using enum Cause;
  CHECK((after({fused_late})->first == First::warm_up));
  CHECK((after({fused_late, raw_draw})->first == First::swap_generator));
  CHECK_FALSE(after({fused_late, raw_draw, fused_late}));
  CHECK_FALSE(after({raw_draw, raw_draw}));
}

TEST_CASE("a second mismatch blames the branches and a third is final") {
  using enum Cause;
  const Report branched{.overlapped = true};
  const Plan second = *after({disturbed, mismatch}, branched);
  CHECK((second.first == First::measure_noise && second.overlap == Overlap::automatic));
  CHECK(blames(*after({mismatch, mismatch}, branched), "hidden state"));
  CHECK((after({mismatch, mismatch})->overlap == Overlap::automatic));
  CHECK_FALSE(after({mismatch, disturbed, mismatch, mismatch}));
}

TEST_CASE("fusion is blamed for a mismatch before the branches are") {
  using enum Cause;
  const Report both{.overlapped = true, .fusions = {{{"aten::add", "aten::mul"}, 1}}};
  CHECK(after({mismatch}, both)->fuse);
  const Plan third = *after({mismatch, mismatch}, both);
  CHECK((!third.fuse && third.overlap == Overlap::automatic && third.known.notes.size() == 1));
  const Setback again{mismatch, {reprise::Errc::capture_failed, "why"}, {.overlapped = true}};
  const Plan fourth = *revised(third, again);
  CHECK(blames(fourth, "hidden state"));
  CHECK_FALSE(revised(fourth, again));
}

TEST_CASE("fusion loses only by more than noise and the report keeps its times") {
  CHECK(fusion_loses({110, 111, 112, 300}, {100, 100, 101, 102}));
  CHECK_FALSE(fusion_loses({101, 102, 103, 104}, {100, 100, 101, 102}));
  CHECK_FALSE(fusion_loses({90, 900, 900, 900}, {100, 100, 101, 102}));
  const Plan plan = *after({Cause::fusion_lost}, {.unfused_us = 5, .fused_us = 6});
  CHECK((!plan.fuse && plan.known.unfused_us == 5 && plan.known.fused_us == 6));
  CHECK_FALSE(first_plan({.fuse = false}, 10, true).fuse);
  CHECK_FALSE(scope_plan({}).fuse);
}

TEST_CASE("fast numerics are given up before fusion is and need it") {
  const reprise::CaptureOptions options{.numerics = reprise::Numerics::fast, .freeze = true};
  for (const Cause cause : {Cause::fast_failed, Cause::fusion_lost}) {
    const Setback setback{
        cause, {reprise::Errc::capture_failed, "why"}, {.unfused_us = 5, .fused_us = 6}};
    const Plan exact = revised(first_plan(options, 10, true), setback).value();
    CHECK((!exact.fast && exact.fuse && exact.freeze && !exact.known.unfused_us));
    CHECK(exact.known.notes.at(0).starts_with("fast numerics are not used"));
    const Plan plain = revised(exact, setback).value();
    CHECK((!plain.fuse && !plain.freeze));
  }
  const Plan unfused = first_plan({.fuse = false, .numerics = reprise::Numerics::fast}, 10, true);
  CHECK_FALSE(unfused.fast);
  CHECK_NE(unfused.known.notes.at(0).find("`fuse`"), std::string::npos);
  CHECK_FALSE(scope_plan(options).fast);
}

TEST_CASE("the pass after overlap has lost still reports the times and the reasons") {
  const Plan plan =
      *after({Cause::overlap_lost}, {.chain_us = 5, .overlapped_us = 6, .blockers = {"a sort"}});
  CHECK(blames(plan, "a sort"));
  CHECK((plan.known.chain_us == 5 && plan.known.overlapped_us == 6));
}

TEST_CASE("a tie between forms goes to the simpler one") {
  CHECK_EQ(choose_form({100, 99, 99}, false).form, 0);
  CHECK_EQ(choose_form({100, 90, 89.5}, false).form, 1);
  CHECK_EQ(choose_form({100, 90, 80}, false).form, 2);
  CHECK_EQ(choose_form({100, 90}, false).form, 1);
  CHECK_EQ(choose_form({100, 90, 95, 80, 79.5}, false).form, 3);
  CHECK_EQ(choose_form({100, 120, 130}, true).form, 1);
  CHECK_EQ(choose_form({100, 130, 120}, false).overlapped_us, 120);
}

#if REPRISE_HAS_CUDA
TEST_CASE("a smaller graph spends on overlap only what fits into the pool of a larger one") {
  constexpr std::size_t mib = std::size_t{1} << 20U;
  const ReuseBudget first{256 * mib, false, std::nullopt, 1000, 32 * mib};
  CHECK((first.total == 224 * mib && first.held == 112 * mib && first.max_lanes == 8));
  const Sizing pool{
      .input_bytes = 999, .held_bytes = 40 * mib, .lanes = 2, .pool_bytes = 128 * mib};
  const ReuseBudget smaller{256 * mib, false, pool, 499, 32 * mib};
  CHECK((smaller.held == 20 * mib && smaller.max_lanes == 2));
  CHECK_EQ(ReuseBudget(256 * mib, false, pool, 2000, 32 * mib).held, first.held);
  CHECK_EQ(ReuseBudget(0, true, pool, 499, 0).held, 0);
}
#endif

TEST_CASE("timing may end once five samples agree but for one") {
  using reprise::detail::is_steady;
  CHECK(is_steady({100, 100.2, 100.5, 100.9, 150}));
  CHECK_FALSE(is_steady({100, 100.2, 100.5, 100.9}));
  CHECK_FALSE(is_steady({100, 100.2, 100.5, 102, 150}));
}

}  // namespace plan_test
