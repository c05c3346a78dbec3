#include "reprise/core/bundle.hpp"

#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "support/test.hpp"

namespace bundle_test {
namespace {

namespace detail = reprise::detail;
using reprise::Bundle;
using reprise::dynamic;
using reprise::InPlace;
using reprise::TensorOf;
using reprise::Value;
using Names = std::vector<std::string>;

struct Layer {
  at::Tensor key, value;
};
struct Empty {};
struct Everything {
  at::Tensor tokens;
  std::optional<at::Tensor> mask, bias;
  std::vector<Layer> past;
  Empty nothing;
  std::array<at::Tensor, 2> ends;
  std::tuple<at::Tensor, std::pair<at::Tensor, InPlace>> nested;
  const TensorOf<float, dynamic> typed;
  Value<int> step;
};
struct Tree {
  at::Tensor weight;
  std::vector<Tree> children;
};
template <class T>
struct Holder {
  T held;
};
template <class T>
struct After {
  at::Tensor first;
  T second;
};
struct Derived : Layer {
  at::Tensor more;
};
struct Constructed {
  explicit Constructed(at::Tensor tensor) : x(std::move(tensor)) {}
  at::Tensor x;
};
#define SIXTEEN(p) \
  p##0, p##1, p##2, p##3, p##4, p##5, p##6, p##7, p##8, p##9, p##a, p##b, p##c, p##d, p##e, p##f
struct Widest {
  at::Tensor SIXTEEN(a), SIXTEEN(b), SIXTEEN(c), SIXTEEN(d);
};
struct TooWide {
  at::Tensor SIXTEEN(a), SIXTEEN(b), SIXTEEN(c), SIXTEEN(d), more;
};
#undef SIXTEEN

static_assert(Bundle<at::Tensor> && Bundle<Everything> && Bundle<Empty> && Bundle<Tree>);
static_assert(Bundle<std::tuple<>> && Bundle<std::array<Layer, 0>> && Bundle<Widest>);
static_assert(Bundle<Holder<std::optional<Layer>>> && Bundle<Holder<std::tuple<at::Tensor>>>);
static_assert(Bundle<After<std::optional<Value<float>>>> && Bundle<After<std::optional<InPlace>>>);
static_assert(!Bundle<void> && !Bundle<int> && !Bundle<After<float>> && !Bundle<std::vector<bool>>);
static_assert(!Bundle<std::string> && !Bundle<at::Tensor*> && !Bundle<std::map<float, at::Tensor>>);
static_assert(!Bundle<Derived> && !Bundle<Constructed> && !Bundle<TooWide>);
static_assert(!Bundle<After<const at::Tensor&>> && !Bundle<After<at::Tensor&>>);
static_assert(!Bundle<std::tuple<at::Tensor&>>);
#ifdef __cpp_aggregate_paren_init
static_assert(!Bundle<After<at::Tensor[2]>>);  // NOLINT(*-avoid-c-arrays)
#endif
static_assert(detail::holds_value<Everything> && detail::holds_value<std::vector<Value<bool>>>);
static_assert(!detail::holds_value<Tree> && !detail::holds_value<void>);
static_assert(detail::require_bundle<Everything>());
static_assert(std::is_same_v<decltype(Value{0.5F}), Value<float>>);
static_assert(!std::is_constructible_v<float, Value<float>>);
static_assert(!std::is_constructible_v<TensorOf<float, 2>, at::Tensor>);

at::Tensor fresh() { return at::zeros({3}); }

Everything everything() {
  return {fresh(),
          std::nullopt,
          fresh(),
          {{fresh(), fresh()}, {fresh(), fresh()}},
          {},
          {fresh(), fresh()},
          {fresh(), {fresh(), InPlace{fresh()}}},
          reprise::or_throw(TensorOf<float, dynamic>::from(fresh())),
          7};
}

template <class B>
detail::Flat flat_of(const B& bundle) {
  detail::Flat flat;
  detail::flatten(bundle, flat);
  return flat;
}

template <class B>
Names leaf_paths(const B& bundle) {
  return detail::paths_of<B>(flat_of(bundle).extents).leaves;
}

/// Whether a `B` rebuilt from new tensors has each at its place, and the extents of `bundle`.
template <class B>
bool rebuilds(const B& bundle) {
  const detail::Flat before = flat_of(bundle);
  std::vector<at::Tensor> tensors(before.leaves.size());
  std::ranges::generate(tensors, fresh);
  std::vector<at::Tensor> given = tensors;
  const B rebuilt = detail::unflatten<B>(given.data(), before.extents);
  const detail::Flat after = flat_of(rebuilt);
  const auto holds = [](const detail::Leaf& leaf, const at::Tensor& tensor) {
    return leaf.tensor != nullptr && leaf.tensor->is_same(tensor) && tensor.use_count() == 2;
  };
  return after.extents == before.extents && std::ranges::equal(after.leaves, tensors, holds);
}

template <class T>
void check_value(T number, at::ScalarType dtype, std::uint64_t bits) {
  const Value value{number};
  const detail::Leaf leaf = flat_of(value).leaves[0];
  CHECK(leaf.tensor == nullptr);
  CHECK(leaf.kind == detail::LeafKind::value);
  CHECK((leaf.dtype == dtype));
  CHECK(leaf.bits == bits);
  const at::Tensor tensor = value.tensor();
  CHECK(tensor.dim() == 0);
  CHECK(tensor.is_cuda() == at::hasCUDA());
  REQUIRE((tensor.scalar_type() == dtype));
  CHECK(*static_cast<const T*>(tensor.cpu().const_data_ptr()) == number);
}

void check_values() {
  check_value(true, at::kBool, 1);
  check_value(std::int8_t{-1}, at::kChar, 0xFF);
  check_value(std::uint16_t{65535}, at::kUInt16, 0xFFFF);
  check_value(-2, at::kInt, 0xFFFF'FFFE);
  check_value((1LL << 60) + 1, at::kLong, (1ULL << 60U) + 1);
  check_value(~0ULL, at::kUInt64, ~0ULL);
  check_value(std::numeric_limits<float>::infinity(), at::kFloat, 0x7F80'0000);
  check_value(0.1, at::kDouble, std::bit_cast<std::uint64_t>(0.1));
}

TEST_CASE("flatten points at each leaf in order and takes no reference") {
  const Everything bundle = everything();
  const detail::Flat flat = flat_of(bundle);
  REQUIRE(flat.leaves.size() == 13);
  CHECK(flat.extents == detail::Extents{0, 1, 2});
  CHECK(flat.leaves[0].tensor == &bundle.tokens);
  CHECK(flat.leaves[4].tensor == &bundle.past[1].key);
  CHECK(flat.leaves[10].kind == detail::LeafKind::in_place);
  CHECK(flat.leaves[11].kind == detail::LeafKind::tensor);
  CHECK(flat.leaves[11].tensor == &bundle.typed.tensor());
  CHECK(flat.leaves[12].bits == 7);
  CHECK(bundle.tokens.use_count() == 1);
}

TEST_CASE("unflatten rebuilds every kind of bundle around the tensors it is given") {
  CHECK(rebuilds(fresh()));
  CHECK(rebuilds(everything()));
  CHECK(rebuilds(Everything{}));
  CHECK(rebuilds(Empty{}));
  CHECK(rebuilds(Widest{}));
  CHECK(rebuilds(std::array<Layer, 0>{}));
  CHECK(rebuilds(std::array<Layer, 3>{}));
  CHECK(rebuilds(Holder<Holder<Layer>>{}));
  CHECK(rebuilds(std::tuple<std::tuple<at::Tensor>>{}));
  CHECK(rebuilds(Tree{{}, {Tree{{}, {Tree{}}}, Tree{}}}));
  CHECK(rebuilds(std::vector<std::vector<Value<bool>>>{{true, false}, {}, {true}}));
  CHECK(rebuilds(std::optional<std::optional<at::Tensor>>{std::in_place}));
  static_assert(std::is_void_v<decltype(detail::unflatten<void>(nullptr, {}))>);
}

TEST_CASE("paths name fields where the compiler can and positions elsewhere") {
  struct Local {
    at::Tensor größe;
    Holder<Holder<at::Tensor>> inner;
  };
  CHECK(leaf_paths(fresh()) == Names{""});
  CHECK(leaf_paths(std::pair{fresh(), std::vector{fresh()}}) == Names{"[0]", "[1][0]"});
  CHECK(detail::paths_of<void>({}).leaves.empty());
#if !defined(__clang__) || __clang_major__ >= 16
  static_assert(detail::has_field_names);
#endif
  const detail::Paths paths = detail::paths_of<Everything>({0, 1, 1});
  if constexpr (detail::has_field_names) {
    CHECK(paths.leaves == Names{"tokens", "bias", "past[0].key", "past[0].value", "ends[0]",
                                "ends[1]", "nested[0]", "nested[1][0]", "nested[1][1]", "typed",
                                "step"});
    CHECK(paths.extents == Names{"mask", "bias", "past"});
    CHECK(leaf_paths(Local{}) == Names{"größe", "inner.held.held"});
    CHECK(leaf_paths(Widest{}).back() == "df");
  } else {
    CHECK(paths.extents == Names{"[1]", "[2]", "[3]"});
    CHECK(leaf_paths(Local{}) == Names{"[0]", "[1][0][0]"});
  }
}

TEST_CASE("a Value keeps every bit of its number") {
  check_values();
  CHECK(Value<float>{}.tensor().item<float>() == 0);
}

GPU_TEST("a Value outside a graph makes its tensor on the GPU") { check_values(); }

TEST_CASE("a bound Value gives its tensor") {
  const at::Tensor slot = at::zeros({});
  at::Tensor given = slot;
  const auto value = detail::unflatten<Value<float>>(&given, {});
  CHECK(value.tensor().is_same(slot));
  CHECK((flat_of(value).leaves[0].dtype == at::kFloat));
}

TEST_CASE("TensorOf shares a tensor that fits") {
  const at::Tensor tensor = at::ones({5, 3});
  const auto typed = reprise::or_throw(TensorOf<float, dynamic, 3>::from(tensor));
  const at::Tensor converted = typed;
  CHECK(converted.is_same(tensor));
  CHECK(typed->size(0) == 5);
  CHECK(test::same(at::relu(typed), tensor));
  CHECK(TensorOf<long long>::from(at::zeros({}, at::kLong)).has_value());
  CHECK(TensorOf<at::Half, 0>::from(at::zeros({0}, at::kHalf)).has_value());
}

TEST_CASE("TensorOf names what does not fit") {
  using Rows = TensorOf<float, dynamic, 3>;
  CHECK_ERROR(Rows::from(at::ones({5, 4})), input_mismatch, "[dynamic, 3]", "[5, 4]");
  CHECK_ERROR(Rows::from(at::ones({3})), input_mismatch, "[dynamic, 3]", "shape [3]");
  CHECK_ERROR(Rows::from(at::ones({5, 3}, at::kDouble)), input_mismatch, "Float", "Double");
  CHECK_ERROR(Rows::from({}), input_mismatch, "undefined");
}

}  // namespace
}  // namespace bundle_test
