// The checks of padding and of strides compare eager runs, so they work on the CPU as well.

#include <functional>

#include "reprise/cache/padding.hpp"
#include "reprise/cache/stride_check.hpp"
#include "support/test.hpp"

namespace checks_test {

using namespace reprise::detail;
using at::Tensor;
using Function = std::function<Tensor(const Tensor&)>;

/// The shape that the output is cut to, with `x` padded to eight rows.
reprise::Result<std::vector<std::int64_t>> padded(const Function& function, const Tensor& x,
                                                  double pad = 0) {
  return attempt(reprise::Errc::body_threw, "", [&] {
    const auto body = make_body<Tensor>(function);
    Flat in = flat_of(x);
    const BucketPlan plan{reprise::Buckets{.dim = 0, .sizes = {8}, .pad = pad}, in,
                          paths_of<Tensor>({})};
    Fit fit;
    plan.fit(in, fit);
    const Signature exact = signature_of("input", in, body->input_paths, at::kCPU);
    const reprise::CaptureOptions options;
    WarmUp warm_up{open_context(at::kCPU), *body, options};
    warm_up.require_settled({exact, in});
    const auto verdict =
        check_padding(warm_up, exact, plan.padded(exact, in, fit.buckets), in, fit, false);
    return c10::IntArrayRef{verdict.value().rule.cuts(fit)[0]}.vec();
  });
}

const auto rows = [] { return at::arange(1.0, 7.0).view({3, 2}); };

TEST_CASE("padding is harmless where rows stay apart or the pad value is neutral") {
  using Sizes = std::vector<std::int64_t>;
  CHECK(*padded([](const Tensor& x) { return x.softmax(1).t(); }, rows()) == Sizes{2, 3});
  CHECK(*padded([](const Tensor& x) { return x.sum(0); }, rows()) == Sizes{2});
  CHECK(*padded([](const Tensor& x) { return x.prod(0); }, rows(), 1) == Sizes{2});
}

TEST_CASE("padding that enters a result is found even from an example of zeros") {
  const auto centred = [](const Tensor& x) { return x - x.mean(0); };
  CHECK_ERROR(padded(centred, rows()), replay_mismatch, "from [3] to [8]", "the output");
  CHECK_ERROR(padded(centred, at::zeros({3, 2})), replay_mismatch, "other values");
  CHECK_ERROR(padded([](const Tensor& x) { return x.flip(0); }, rows()), replay_mismatch);
}

TEST_CASE("padding that enters only the state is found and the state is left as it was") {
  const Tensor seen = at::zeros({});
  CHECK_ERROR(padded([&](const Tensor& x) { return seen.add_((x + 1).sum()), x * 2; }, rows()),
              replay_mismatch, "an outside");
  CHECK_EQ(seen.item<float>(), 0);
}

TEST_CASE("a pad value that the dtype cannot hold is refused") {
  CHECK_ERROR(padded([](const Tensor& x) { return x + 1; }, rows().to(at::kHalf), 1e9),
              invalid_argument, "Half");
}

TEST_CASE("other strides are harmless unless they decide whether a write reaches the input") {
  const auto harmless = [](const Function& function) {
    const Tensor dense = rows();
    const Tensor transposed = dense.t().contiguous().t();
    GraphBuffers graph;
    graph.input = signature_of("input", flat_of(dense), &paths_of<Tensor>, at::kCPU);
    graph.follows_strides = {0};
    const bool result =
        strides_are_harmless(graph, *make_body<Tensor>(function), flat_of(transposed), {});
    CHECK(test::same(transposed, dense));
    return result;
  };
  CHECK(harmless([](const Tensor& x) { return x.mul_(2).reshape({6}) + 1; }));
  CHECK_FALSE(harmless([](const Tensor& x) { return x.reshape({6}).mul_(2) + 1; }));
}

}  // namespace checks_test
