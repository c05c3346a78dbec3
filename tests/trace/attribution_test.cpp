#include "reprise/trace/attribution.hpp"

#include <algorithm>
#include <string_view>
#include <vector>

#include "support/test.hpp"

namespace attribution_test {

using namespace reprise::detail;
using Labels = std::vector<std::string_view>;

/// For a chain of five nodes.
Attribution attribute_chain(const std::vector<Step>& steps, const std::vector<Span>& spans,
                            const std::vector<bool>& ordinary = std::vector(5, true)) {
  Record record;
  record.steps = steps;
  return attribute({5, {{0, 1}, {1, 2}, {2, 3}, {3, 4}}}, ordinary, record, spans);
}

Step writing(std::string_view name) { return {.name = name, .writes = {{16, 32}}}; }

TEST_CASE("an operator owns the nodes that came during it and a view owns none") {
  const Attribution found = attribute_chain({writing("mm"), {"view"}, writing("relu")},
                                            {{{}, {2}}, {{2}, {2}}, {{2}, {4}}});
  CHECK(found.labels == Labels{"mm", "mm", "mm", "relu", "relu"});
  CHECK_EQ(found.tasks.size(), 2);
  CHECK((found.unattributed == 0 && !found.any_opaque && found.blockers.empty()));
}

TEST_CASE("nodes between operators and after the last belong to none") {
  const Attribution found =
      attribute_chain({writing("mm"), writing("relu")}, {{{}, {0}}, {{2}, {3}}});
  CHECK(found.labels == Labels{"mm", "unattributed", "unattributed", "relu", "unattributed"});
  CHECK((found.unattributed == 3 && found.any_opaque));
  CHECK_EQ(found.blockers.back(), "3 nodes come from no operator");
}

TEST_CASE("an operator with a special node or no visible write is a barrier") {
  const Attribution found =
      attribute_chain({writing("mm"), writing("callback"), {"print"}},
                      {{{}, {1}}, {{1}, {3}}, {{3}, {4}}}, {true, true, false, true, true});
  REQUIRE_EQ(found.tasks.size(), 3);
  CHECK((!found.tasks[0].barrier && found.tasks[1].barrier && found.tasks[2].barrier));
  CHECK_EQ(found.blockers.front(), "callback may have hidden state (1 times)");
}

}  // namespace attribution_test
