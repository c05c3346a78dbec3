// When two results count as equal.

#include "reprise/state/compare.hpp"

#include <ATen/ATen.h>

#include <limits>
#include <vector>

#include "reprise/capture/backend.hpp"
#include "reprise/state/variation.hpp"
#include "support/test.hpp"

namespace compare_test {

using at::Tensor;
using reprise::detail::Leeway;
using reprise::detail::Observed;
using reprise::detail::Reference;

std::vector<Observed> named(const std::vector<Tensor>& values) {
  std::vector<Observed> results;
  for (const Tensor& value : values)
    results.push_back({c10::str("result ", results.size()), value});
  return results;
}

Reference after(const std::vector<Tensor>& first, const std::vector<Tensor>& second) {
  Reference reference;
  reference.update(named(first), false);
  reference.update(named(second), true);
  return reference;
}

Tensor values(std::int64_t count = 10'000) {
  at::manual_seed(count);
  return at::randn({count});
}

Tensor rounded(const Tensor& x) { return x * (1 + (1e-6 * at::randn_like(x))); }

Tensor shifted(const Tensor& x, std::int64_t count, double by) {
  const Tensor result = x.clone();
  result.narrow(0, x.size(0) - count, count).add_(by);
  return result;
}

TEST_CASE("a result that repeats itself must be equal to the last bit") {
  const Tensor x = values();
  const Reference reference = after({x}, {x});
  CHECK_FALSE(reference.mismatch(named({x.clone()})));
  const Tensor next = x.clone();
  next[7] = at::nextafter(x[7], x[7] + 1);
  CHECK(reference.mismatch(named({next})));

  const Tensor large = at::full({2}, std::int64_t{1} << 60, at::kLong);
  CHECK(after({large}, {large}).mismatch(named({large + 1})));
}

TEST_CASE("NaN equals NaN and nothing else") {
  const Tensor x = values().log();
  const Reference reference = after({x}, {rounded(x)});
  CHECK_FALSE(reference.mismatch(named({rounded(x)})));
  const Tensor worse = x.clone();
  worse[x.nan_to_num(-100).argmax().item<std::int64_t>()] = std::numeric_limits<float>::quiet_NaN();
  CHECK(reference.mismatch(named({worse})));
}

TEST_CASE("one result that varies excuses no other") {
  const Tensor x = values();
  const Reference reference = after({x, x}, {x, rounded(x)});
  CHECK_FALSE(reference.mismatch(named({x, rounded(x)})));
  CHECK(reference.mismatch(named({rounded(x), x})).value().starts_with("result 0"));
  CHECK(reference.mismatch(named({shifted(x, 1, 1), x})));
}

TEST_CASE("in a result that varies only a few elements may tip over") {
  const Tensor x = values();
  const Reference reference = after({x}, {rounded(x)});
  CHECK_FALSE(reference.mismatch(named({shifted(x, 2, 1)})));
  CHECK(reference.mismatch(named({shifted(x, 2, 1)}), {.tipping = false}));
  CHECK(reference.mismatch(named({shifted(x, 50, 1)})));

  const Reference tipping = after({x}, {shifted(x, 20, 1)});
  CHECK_FALSE(tipping.mismatch(named({shifted(x, 50, 1)})));
  CHECK(tipping.mismatch(named({x + 1})));
  CHECK(tipping.mismatch(named({shifted(x, 50, 100)})));
}

TEST_CASE("masked elements excuse no error in the others however many they are") {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    for (const double mask : {-1e4, -1e9, -1e38, -reprise::detail::infinity}) {
      for (const std::int64_t masked : {1, 9'900}) {
        INFO(dtype, " with ", masked, " of ", mask);
        const Tensor x = values();
        x.narrow(0, 0, masked).add_(mask);
        const Tensor logits = x.to(dtype);
        const Reference reference = after({logits}, {logits});
        const Leeway other_kernels{.precision = 0};
        CHECK_FALSE(reference.mismatch(named({rounded(x).to(dtype)}), other_kernels));
        CHECK(reference.mismatch(named({shifted(logits, 1, 4)}), other_kernels));
        CHECK(reference.mismatch(named({logits.clamp_min(-3)}), other_kernels));
      }
    }
  }
}

TEST_CASE("rounding is relative to the large values of a result that has no mask") {
  for (const double scale : {1e-6, 1.0, 1e3, 1e9}) {
    for (const std::int64_t count : {3, 100, 10'000}) {
      INFO(count, " values of ", scale);
      const Tensor x = values(count) * scale;
      const Reference reference = after({x}, {x});
      const auto off_by = [&](double share) { return named({x + (share * scale)}); };
      CHECK_FALSE(reference.mismatch(off_by(1e-6), {.precision = 0}));
      CHECK(reference.mismatch(off_by(1e-2), {.precision = 0}));
    }
  }
}

TEST_CASE("only what depends on an operator with atomics may differ by rounding") {
  const Tensor bins = at::arange(8) % 2;
  const Tensor total = at::zeros({2});
  const auto function = [&](const Tensor& x) {
    const Tensor sums = at::zeros({2}).index_add_(0, bins, x);
    total.add_(sums);
    return std::vector{x * 2, sums.exp(), x * bins.cumsum(0)};
  };
  reprise::detail::TypedBody<Tensor, decltype(function)> body{function};
  const Tensor x = values(8);
  reprise::detail::Flat flat;
  reprise::detail::flatten(x, flat);
  const reprise::CaptureOptions options;
  reprise::detail::WarmUp warm_up{reprise::detail::open_context(at::kCPU), body, options};
  warm_up.require_settled({signature_of("input", flat, body.input_paths, at::kCPU), flat});

  const std::vector<Observed>& results = warm_up.reference().results();
  REQUIRE_EQ(results.size(), 5);  // The outputs, the input and the state.
  for (const std::size_t i : {0, 1, 2, 4}) {
    std::vector<Observed> other = results;
    other[i].value = results[i].value * (1 + 1e-6);
    CHECK_EQ(warm_up.reference().mismatch(other).has_value(), i == 0 || i == 2);
  }
}

TEST_CASE("varied values differ from the original but stay in its range") {
  using reprise::detail::varied;
  const Tensor x = at::cat({at::zeros({50}), at::ones({50})});
  const Tensor other = varied(x);
  CHECK(test::same(other, varied(x)));
  CHECK((other != x).all().item<bool>());
  CHECK(((other > 0) & (other <= 1)).all().item<bool>());
  CHECK(test::same(other.round(), x));
  CHECK(test::same(varied(at::arange(3)), at::arange(3).clamp_min(1)));
  CHECK(reprise::detail::is_bland(at::ones({4})));
  CHECK_FALSE(reprise::detail::is_bland(other));
}

TEST_CASE("runs that differ by more than rounding have drifted") {
  const auto reference_of = [](const at::Tensor& first, const at::Tensor& second) {
    reprise::detail::Reference reference;
    reference.update({{"the output", first}}, false);
    reference.update({{"the output", second}}, true);
    return reference;
  };
  const at::Tensor x = at::arange(1000.0);
  CHECK_FALSE(reference_of(x, x.clone()).varying());
  CHECK(reference_of(x, x * 1.000001).varying());
  CHECK_FALSE(reference_of(x, x * 1.000001).drift(1));
  CHECK(reference_of(x, x.index_fill(0, at::tensor({7}, at::kLong), 8)).drift(1));
}

}  // namespace compare_test
