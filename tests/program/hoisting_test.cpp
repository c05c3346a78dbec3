// Which operations `freeze` may run ahead.

#include "reprise/program/hoisting.hpp"

#include <string>
#include <vector>

#include "support/test.hpp"

namespace hoisting_test {

using namespace reprise::detail;

TEST_CASE("an operation runs ahead only if no later call could tell") {
  const auto range = [](std::uintptr_t i) { return Range{100 * i, (100 * i) + 50}; };
  const Range weight = range(1), input = range(2), out = range(3), a = range(10), b = range(11);
  const auto ahead = [&](std::vector<Task> tasks, const std::vector<Range>& exposed = {},
                         int random = -1) {
    Program program;
    for (Task& task : tasks)
      program.push_back({.name = "",
                         .task = std::move(task),
                         .pure = true,
                         .stays = std::ssize(program) == random});
    (void)hoist(program, RangeSet{{weight}}, RangeSet{{a, b}}, exposed);
    std::string marks;
    for (const Operation& operation : program) marks += operation.ahead ? 'A' : '-';
    return marks;
  };
  const Task first{{}, {weight}, {a}}, second{{}, {a}, {b}}, use{{}, {input, b}, {out}};
  CHECK_EQ(ahead({first, second, use}), "AA-");
  CHECK_EQ(ahead({first, second, use}, {b}), "A--");
  CHECK_EQ(ahead({first, second, use}, {}, 0), "---");
  CHECK_EQ(ahead({first, second, {{}, {input, a}, {a}}, use}), "----");
  CHECK_EQ(ahead({first, second, use, {{}, {b}, {b}}}), "A---");
  CHECK_EQ(ahead({{{}, {weight}, {out}}}), "-");
}

}  // namespace hoisting_test
