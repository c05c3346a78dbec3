// The check of padding and narrowing compares eager runs, so it works on the CPU as well.

#include <cstdint>
#include <functional>
#include <tuple>
#include <vector>

#include "reprise/buckets/padding.hpp"
#include "reprise/capture/backend.hpp"
#include "support/test.hpp"

namespace padding_check_test {

using namespace reprise::detail;
using at::Tensor;
using reprise::Buckets;
using Function = std::function<Tensor(const Tensor&)>;

struct Checked {
  CutRule rule;
  Fit fit;
};

template <class In, class F>
reprise::Result<Checked> checked(const F& function, const In& example,
                                 const reprise::BucketList& buckets) {
  return attempt(reprise::Errc::body_threw, "", [&] {
    const auto body = make_body<In>(function);
    Flat in = flat_of(example);
    const BucketPlan plan{buckets, in, paths_of<In>(in.extents)};
    Fit fit;
    Views views;
    plan.fit(in, fit, views);
    const reprise::CaptureOptions options;
    PaddingProbe probe;
    WarmUp warm_up{open_context(at::kCPU), *body, options};
    warm_up.state().inspector = &probe;
    return Checked{
        PaddingCheck{warm_up, probe, plan, views.widened(in), fit}.run(false).value().rule, fit};
  });
}

reprise::Result<Checked> to_eight(const Function& function, const Tensor& x, double pad = 0) {
  return checked(function, x, Buckets{.dim = 0, .sizes = {8}, .pad = pad});
}

/// The shape that the output is cut to, with `x` padded to eight rows.
reprise::Result<std::vector<std::int64_t>> padded(const Function& function, const Tensor& x,
                                                  double pad = 0) {
  const auto found = to_eight(function, x, pad);
  if (!found) return reprise::Failure{found.error()};
  return c10::IntArrayRef{found->rule.cuts(found->fit)[0]}.vec();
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

TEST_CASE("padding that is neutral only for the values of the example is found") {
  const auto highest = [](const Tensor& x) { return x.amax(0); };
  const auto lowest = [](const Tensor& x) { return x.amin(0); };
  CHECK_ERROR(padded(highest, rows()), replay_mismatch, "another sign or size");
  CHECK_ERROR(padded(highest, at::ones({3, 2})), replay_mismatch, "another sign or size");
  CHECK_ERROR(padded(highest, rows().to(at::kLong)), replay_mismatch, "another sign or size");
  CHECK_ERROR(padded(highest, rows(), -100), replay_mismatch, "another sign or size");
  CHECK_ERROR(padded(lowest, -rows()), replay_mismatch, "another sign or size");
  CHECK_ERROR(padded(lowest, rows(), 100), replay_mismatch, "another sign or size");
  CHECK_ERROR(padded([](const Tensor& x) { return x.softmax(0); }, rows() + 50), replay_mismatch);
  CHECK(padded(highest, rows(), -INFINITY));
}

TEST_CASE("masks and values outside the domain of a body are not held against its padding") {
  CHECK(padded([](const Tensor& x) { return x.log().sum(0); }, rows(), 1));
  const auto attend = [](const std::tuple<Tensor, Tensor>& in) {
    const auto& [x, mask] = in;
    return (x + ((1 - mask) * -1e4)).softmax(0);
  };
  CHECK(checked(attend, std::tuple{rows(), at::ones({3, 2})}, Buckets{.dim = 0, .sizes = {8}}));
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

TEST_CASE("other padding in the same shapes tells whether it reaches the result at all") {
  const auto reached = [](const Function& function) {
    return to_eight(function, rows())->rule.reached;
  };
  CHECK_FALSE(reached([](const Tensor& x) { return x.softmax(1); }));
  CHECK(reached([](const Tensor& x) { return x.sum(0); }));
  CHECK(reached([](const Tensor& x) { return x + (x.exp().sum() * 1e-7); }));
  CHECK_ERROR(padded([](const Tensor& x) { return x / x.size(0); }, rows()), replay_mismatch,
              "its length", "true_size");
  CHECK_ERROR(padded([](const Tensor& x) { return x.mean(0); }, rows()), replay_mismatch,
              "Buckets::mask");
}

/// Two pairs of near ties, whose order depends on the number of rows as it does on a GPU's kernel.
Tensor scores(const Tensor& x, double error = 1e-6) {
  const Tensor noise = at::tensor({0.0F, 1.0F, 0.0F, 1.0F}) * (x.size(0) == 8 ? error : -error);
  return x.repeat_interleave(2, 1) * (noise + 1);
}

TEST_CASE("decisions that rounding tips are no leak and neither is what follows from them") {
  const Tensor table = at::arange(4.0) * 100;
  for (const Function& decide : std::vector<Function>{
           [](const Tensor& s) { return std::get<1>(s.topk(3)); },
           [](const Tensor& s) { return s.argmax(1); },
           [](const Tensor& s) { return s.argsort(std::int64_t{1}); },
           [&](const Tensor& s) { return table.index({std::get<1>(s.max(1))}); },
           [](const Tensor& s) { return s > 3; }, [](const Tensor& s) { return s.floor(); },
           [](const Tensor& s) { return s.to(at::kLong); }}) {
    const auto body = [&](const Tensor& x) { return decide(scores(x)); };
    REQUIRE_FALSE(
        test::same(body(rows()), body(at::constant_pad_nd(rows(), {0, 0, 0, 5})).slice(0, 0, 3)));
    CHECK(padded(body, rows()).has_value());
    CHECK_ERROR(padded([&](const Tensor& x) { return decide(scores(x, 0.1)); }, rows()),
                replay_mismatch);
  }
}

TEST_CASE("a leak is found before and after a decision that was tipped") {
  const auto after = [](const Tensor& x) { return scores(x).argmax(1).to(at::kFloat).mean(); };
  CHECK_ERROR(padded(after, rows()), replay_mismatch);
  const auto before = [](const Tensor& x) { return (x - x.mean(0)).abs().argmin(0); };
  CHECK_ERROR(padded(before, rows()), replay_mismatch);
  CHECK_ERROR(padded([](const Tensor& x) { return x > 12.0 / x.size(0); }, rows()),
              replay_mismatch);
  CHECK_ERROR(padded([](const Tensor& x) { return x.argmin(0); }, rows() * 1e-9), replay_mismatch);
}

TEST_CASE("shapes are settled by a sum but not by a slice") {
  const auto settled = [](const Function& function) {
    return to_eight(function, rows())->rule.settled;
  };
  CHECK(settled([](const Tensor& x) { return x.t().mm(x) + x.sum(0); }));
  CHECK_FALSE(settled([](const Tensor& x) { return x.slice(0, 0, 2) * 2; }));
}

TEST_CASE("only draws of a padded shape differ") {
  const OperatorUses exact{{"aten::randn", {}, {{2}}, true},
                           {"aten::add", {{3, 2}, {2}}, {{3, 2}}}};
  OperatorUses wide{{"aten::randn", {}, {{2}}, true}, {"aten::add", {{8, 2}, {2}}, {{8, 2}}}};
  CHECK_FALSE(draws_differ(exact, wide));
  wide[0].out = {{8, 2}};
  CHECK(draws_differ(exact, wide));
}

struct Bags {
  Tensor indices, offsets;
};

TEST_CASE("offsets that padding would spoil are refused before the operator runs") {
  const Tensor table = at::arange(20.0).view({10, 2});
  const auto body = [&](const Bags& in) {
    return std::get<0>(at::embedding_bag(table, in.indices, in.offsets, false, 0, false, {}, true));
  };
  const Bags bags{at::arange(5), at::tensor({0, 2, 5}, at::kLong)};
  Buckets buckets{.sizes = {5}, .fields = {"offsets"}};
  CHECK_ERROR(checked(body, bags, buckets), invalid_argument, "embedding_bag", "last_element");
  buckets.pads = {{"offsets", reprise::last_element}};
  CHECK(checked(body, bags, buckets).has_value());
  CHECK_ERROR(to_eight([&](const Tensor& x) { return at::embedding(table, x); }, at::arange(3), 10),
              invalid_argument, "index 10 for 10");
}

struct Step {
  Tensor x;
  reprise::Value<std::int64_t> length{};
  reprise::InPlace cache;
};

TEST_CASE("fields that are named are left out of the check and the message says how") {
  const auto prefill = [](const Step& in) {
    in.cache.tensor().slice(0, 0, in.x.size(0)).copy_(in.x + 1);
    return std::tuple{in.x * 2, in.x.mean(0)};
  };
  const Step step{rows(), {}, at::zeros({16, 2})};
  Buckets buckets{.sizes = {8}, .unchecked = {"[1]"}};
  CHECK_ERROR(checked(prefill, step, buckets), replay_mismatch, "input `cache`",
              "Buckets::unchecked");
  buckets.unchecked = {"cache"};
  CHECK_ERROR(checked(prefill, step, buckets), replay_mismatch, "output `[1]`");
  buckets.unchecked = {"cache", "[1]"};
  CHECK(checked(prefill, step, buckets).has_value());
  CHECK_EQ(step.cache.tensor().count_nonzero().item<int>(), 0);
  buckets.unchecked = {"cash"};
  CHECK_ERROR(checked(prefill, step, buckets), invalid_argument, "cash", "cache");
}

TEST_CASE("narrowing is harmless if the rest is masked and the last place is in range") {
  const auto check = [](std::int64_t past_the_end, bool masks) {
    const auto body = [&](const Step& in) {
      const Tensor& cache = in.cache.tensor();
      cache.index_copy_(0, in.length.tensor().view({1}) - 1 + past_the_end, in.x);
      const Tensor visible = at::arange(cache.size(0)) < in.length.tensor();
      return (masks ? cache * visible : cache).sum();
    };
    return checked(body, Step{at::ones({1}), 3, at::zeros({64})},
                   Buckets{.sizes = {4, 64}, .by = "length"});
  };
  CHECK(check(0, true).value().rule.edge_holds);
  CHECK_FALSE(check(1, true).value().rule.edge_holds);
  CHECK_ERROR(check(2, true), invalid_argument, "narrowing to [4]", "position + 1");
  CHECK_ERROR(check(0, false), replay_mismatch, "narrowing to [4]", "other values");
}

}  // namespace padding_check_test
