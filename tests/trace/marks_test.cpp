// What follows from the marks of loops and branches alone.

#include "reprise/cuda/marks.hpp"

#include <limits>

#include "reprise/trace/differences.hpp"
#include "support/test.hpp"

namespace marks_test {

using namespace reprise::detail;
using enum Mark::Kind;

Mark at_position(Mark::Kind kind, std::uint64_t reached, std::int64_t most = 1) {
  return {.kind = kind, .most = most, .positions = {{nullptr, reached}}};
}

TEST_CASE("a clause ends with the next mark of its own depth") {
  const std::vector<Mark> marks{{cond}, {loop},      {end}, {otherwise},
                                {cond}, {otherwise}, {end}, {end}};
  CHECK_EQ(end_of_clause(marks, 0), 3);
  CHECK_EQ(end_of_clause(marks, 1), 2);
  CHECK_EQ(end_of_clause(marks, 3), 7);
  CHECK_EQ(end_of_clause(marks, 4), 5);
  CHECK_EQ(end_of_clause(marks, 5), 6);
}

TEST_CASE("a call reserves the random numbers of the longest run that its loops allow") {
  const auto more = [](std::vector<Mark> marks) { return repeated_draws(marks, 0); };
  CHECK_EQ(more({at_position(cond, 0), at_position(otherwise, 4), at_position(end, 12)}), 0);
  CHECK_EQ(more({at_position(loop, 8, 10), at_position(end, 12)}), 36);
  CHECK_EQ(more({at_position(loop, 8, 0), at_position(end, 12)}), 0);
  CHECK_EQ(more({at_position(loop, 0, 3), at_position(end, 4), at_position(loop, 8, 2),
                 at_position(end, 20)}),
           8 + 12);
  // Three times 4 and five times 8, of which the captured run has drawn 12.
  CHECK_EQ(more({at_position(loop, 0, 3), at_position(loop, 4, 5), at_position(end, 12),
                 at_position(end, 12)}),
           (3 * (4 + (5 * 8))) - 12);
  constexpr std::int64_t endless = std::numeric_limits<std::int64_t>::max();
  CHECK_EQ(more({at_position(loop, 0, endless), at_position(end, 0)}), 0);
  CHECK_EQ(more({at_position(loop, 0, endless), at_position(loop, 0, endless), at_position(end, 4),
                 at_position(end, 8)}),
           most_repeated_draws);
}

TEST_CASE("only draws within a clause leave the host unsure of a generator's place") {
  const auto shifts = [](std::vector<Mark> marks) { return shifts_draws(marks, 0); };
  CHECK_FALSE(shifts({}));
  CHECK_FALSE(shifts(
      {at_position(loop, 4), at_position(end, 4), at_position(loop, 8), at_position(end, 8)}));
  CHECK(shifts({at_position(cond, 4), at_position(otherwise, 4), at_position(end, 8)}));
  // Between two inner loops is still within the outer one.
  CHECK(shifts({at_position(loop, 0), at_position(loop, 0), at_position(end, 0),
                at_position(loop, 4), at_position(end, 4), at_position(end, 4)}));
  CHECK(shifts({at_position(loop, 0)}));
  // The generator is first used in the loop, or after it.
  CHECK(shifts({{loop}, at_position(end, 4)}));
  CHECK_FALSE(shifts({{loop}, {end}, at_position(loop, 4), at_position(end, 4)}));
}

TEST_CASE("two calls are compared in the clauses that both have run") {
  const auto mark = [](std::size_t inside) { return Step{.name = "cond", .inside = inside}; };
  const Outline both{{mark(1), {"sin"}, mark(2), {"cos"}, {"exp"}, mark(0), {"add"}}};
  const auto differs = [&](std::vector<Step> steps) {
    return !differences(both, Outline{std::move(steps)}).empty();
  };
  CHECK_FALSE(differs({mark(1), {"sin"}, mark(0), mark(0), {"add"}}));
  CHECK_FALSE(differs({mark(0), mark(2), {"cos"}, {"exp"}, mark(0), {"add"}}));
  CHECK(differs({mark(1), {"tan"}, mark(0), mark(0), {"add"}}));
  CHECK(differs({mark(0), mark(1), {"cos"}, mark(0), {"add"}}));
  CHECK(differs({mark(1), {"sin"}, mark(0), mark(0), {"sub"}}));
}

}  // namespace marks_test
