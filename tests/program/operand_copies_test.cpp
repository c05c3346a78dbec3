// The copies that the optimizer adds, so that a pipeline can read the operands of a convolution.

#include "reprise/program/operand_copies.hpp"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <iterator>
#include <vector>

#include "program/restated.hpp"
#include "reprise/program/splice.hpp"
#include "support/test.hpp"

namespace operand_copies_test {

using namespace reprise::detail;
using namespace test::fast_programs;
using at::Tensor;

constexpr std::size_t plenty = std::size_t{1} << 30U;

Tensor ones(at::IntArrayRef sizes) { return at::ones(sizes, at::kHalf); }

Fast with_copies(const std::function<Tensor()>& body, bool is_exact = true,
                 std::size_t capacity = plenty) {
  return Fast{body, {}, Means::generated, [](Program&) {}, is_exact, capacity};
}

std::size_t copies_in(const Fast& fast) {
  return std::ranges::count_if(fast.program, [](const Operation& operation) {
    return operation.is_added && operation.name == "aten::copy_";
  });
}

TEST_CASE("only the operands that a pipeline cannot read are copied") {
  const Tensor image = ones({1, 16, 6, 6});
  const Tensor weight = ones({16, 16, 3, 3});
  const Tensor last_image = test::pixels(ones({1, 6, 6, 16}));
  const Tensor last_weight = test::pixels(ones({16, 3, 3, 16}));
  const auto copies = [](const Tensor& x, const Tensor& w, bool is_exact = true) {
    return copies_in(with_copies([&] { return test::conv(x, w, {1, 1}, {1, 1}); }, is_exact));
  };
  CHECK_EQ(copies(last_image, last_weight), 0);
  CHECK_EQ(copies(last_image, weight), 1);
  CHECK_EQ(copies(image, last_weight), 1);
  CHECK_EQ(copies(image, weight), 2);
  CHECK_EQ(copies(image.to(at::kFloat), weight.to(at::kFloat), false), 0);
  // With fast numerics a convolution as small as this does without a pipeline.
  CHECK_EQ(copies(image, weight, false), 0);
}

TEST_CASE("a picture is padded so that each row of a window is one aligned run") {
  const Tensor picture = ones({2, 3, 20, 18});
  const Tensor weight = ones({16, 3, 7, 7});
  const Fast fast = with_copies([&] { return test::conv(picture, weight, {2, 2}, {3, 3}); });
  const Loop& loop = fast.program.back().statements.at(0);
  CHECK(suits_pipeline(loop));
  CHECK((folds_of(loop).at(0)->view.extents == Along{7 * 4, 1, 7}));

  // It reads nothing that the copies have not written.
  std::vector<Range> written;
  for (const Operation& added : added_before(fast.program, added_for_convolution))
    std::ranges::copy(added.task.writes, std::back_inserter(written));
  for (const Range read : fast.program.back().task.reads) CHECK(RangeSet{written}.contains(read));
  CHECK_GE(spare_bytes(fast.program), (2 * 26 * 24 * 4 * 2) + (16 * 7 * 32 * 2));
}

TEST_CASE("a convolution that skips its padding gets no zeros there") {
  const Tensor picture = ones({2, 3, 20, 18});
  const Tensor weight = ones({16, 3, 7, 7});
  const Fast fast{[&] { return test::conv(picture, weight, {2, 2}, {3, 3}); },
                  {},
                  Means::generated,
                  with_habits({.skips_padding = true}),
                  true,
                  plenty};
  CHECK_EQ(copies_in(fast), 0);
}

TEST_CASE("weights are copied in one kernel as far as the spare memory reaches") {
  const Tensor image = test::pixels(ones({1, 6, 6, 16}));
  const Tensor weights = ones({3, 16, 16, 3, 3});
  const auto body = [&] {
    Tensor x = image;
    for (int i = 0; i < 3; ++i) x = test::conv(x, weights[i], {1, 1}, {1, 1});
    return x;
  };
  const auto kernels = [](const Fast& fast) {
    return gather(fast.program, fast.schedule).value_or(fast.schedule).size();
  };
  const Fast roomy = with_copies(body);
  const Fast tight = with_copies(body, true, 0);
  CHECK_EQ(kernels(roomy), 4);
  CHECK_EQ(kernels(tight), 6);
  CHECK_EQ(spare_bytes(roomy.program), 3 * spare_bytes(tight.program));
}

TEST_CASE("a copy gets a node of its own before that of its convolution") {
  const Tensor image = test::pixels(ones({1, 6, 6, 16}));
  const Tensor weight = ones({16, 16, 3, 3});
  const Fast fast = with_copies([&] { return test::conv(image, weight, {1, 1}, {1, 1}); });
  // The second node stands for the copy of the results, which has to stay the last.
  const Spliced spliced = splice(Topology{2, {{0, 1}}}, fast.program, fast.schedule);
  CHECK((spliced.origins == std::vector<NodeId>{no_node, 0, 1}));
  CHECK((transitive_reduction(spliced.topology).edges == std::vector<Edge>{{0, 1}, {1, 2}}));
  CHECK((spliced.tasks.at(0).nodes == std::vector<NodeId>{0}));
}

}  // namespace operand_copies_test
