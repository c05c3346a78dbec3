#pragma once

// Which types are bundles, and why the others are not.

#include <ATen/core/ivalue.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/core/in_place.hpp"
#include "reprise/core/leaf.hpp"
#include "reprise/core/map_keys.hpp"
#include "reprise/core/reflect.hpp"
#include "reprise/core/static.hpp"
#include "reprise/core/tensor_of.hpp"
#include "reprise/core/value.hpp"

namespace reprise {
namespace detail {

enum class BundleForm : std::uint8_t {
  none,
  leaf,
  constant,
  vector,
  optional,
  array,
  tuple,
  plain_struct,
  example,
  map,
  script
};

template <BundleForm Form, class... Ts>
struct MadeOf {
  static constexpr BundleForm form = Form;
  using Parts = TypeList<Ts...>;
};

/// The `form` of `T`, and the types of its `Parts`.
template <class T>
struct Anatomy : MadeOf<BundleForm::none> {};
template <class T>
  requires requires { &LeafTraits<T>::view; }
struct Anatomy<T> : MadeOf<BundleForm::leaf> {};
template <class T>
struct Anatomy<Static<T>> : MadeOf<BundleForm::constant> {};
template <class T, class Allocator>
struct Anatomy<std::vector<T, Allocator>> : MadeOf<BundleForm::vector, T> {};
template <class T>
struct Anatomy<std::optional<T>> : MadeOf<BundleForm::optional, T> {};
template <class T, std::size_t N>
struct Anatomy<std::array<T, N>> : MadeOf<BundleForm::array, T> {};
template <class... Ts>
struct Anatomy<std::tuple<Ts...>> : MadeOf<BundleForm::tuple, Ts...> {};
template <class First, class Second>
struct Anatomy<std::pair<First, Second>> : MadeOf<BundleForm::tuple, First, Second> {};

/// A map is rebuilt from its keys, so its comparison and its hash can have no state.
template <MapKey Key, class T, class Less, class Allocator>
  requires std::is_empty_v<Less>
struct Anatomy<std::map<Key, T, Less, Allocator>> : MadeOf<BundleForm::map, T> {};
template <MapKey Key, class T, class Hash, class Equal, class Allocator>
  requires(std::is_empty_v<Hash> && std::is_empty_v<Equal>)
struct Anatomy<std::unordered_map<Key, T, Hash, Equal, Allocator>> : MadeOf<BundleForm::map, T> {};

/// A `List` or `Dict` keeps its elements as `IValue`s, so it is walked as one.
template <>
struct Anatomy<c10::IValue> : MadeOf<BundleForm::script> {};
template <class T>
struct Anatomy<c10::List<T>> : MadeOf<BundleForm::script> {};
template <class Key, class T>
struct Anatomy<c10::Dict<Key, T>> : MadeOf<BundleForm::script> {};

/// `torch::data::Example`, whose header includes all of ATen. The size rules out further fields.
template <class T, class Data, class Target>
concept ExampleOf =
    std::is_same_v<typename T::DataType, Data> && std::is_same_v<typename T::TargetType, Target> &&
    !std::is_aggregate_v<T> && std::is_same_v<decltype(T::data), Data> &&
    ((std::is_void_v<Target> && sizeof(T) == sizeof(Data)) ||
     (std::is_same_v<decltype(T::target), Target> && sizeof(T) == sizeof(std::pair<Data, Target>)));

template <template <class, class> class Example, class Data, class Target>
  requires ExampleOf<Example<Data, Target>, Data, Target>
struct Anatomy<Example<Data, Target>>
    : std::conditional_t<std::is_void_v<Target>, MadeOf<BundleForm::example, Data>,
                         MadeOf<BundleForm::example, Data, Target>> {};

/// A struct with a `tuple_size` of its own would be bound through its `get`, not by its fields.
template <class T>
concept PlainStruct =
    std::is_class_v<T> && !requires { std::tuple_size<T>::value; } && is_plain_struct<T>();

template <class T>
  requires(!requires { &LeafTraits<T>::view; } && PlainStruct<T>)
struct Anatomy<T> {
  static constexpr BundleForm form = BundleForm::plain_struct;
  using Parts = FieldTypes<T>;
};

template <class T>
inline constexpr bool is_value = false;
template <class T>
inline constexpr bool is_value<Value<T>> = true;

/// What is found anywhere inside a type.
struct BundleContents {
  bool value = false;
  bool host_number = false;
  bool foreign = false;

  constexpr BundleContents operator|(BundleContents other) const {
    return {value || other.value, host_number || other.host_number, foreign || other.foreign};
  }
};

/// `Outer` lists the types that enclose `B`, so that a tree, which holds a vector of itself, ends.
template <class B, class... Outer>
constexpr BundleContents contents_of() {
  using T = std::remove_const_t<B>;
  if constexpr ((std::is_same_v<T, Outer> || ...)) {
    return {};
  } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, c10::Scalar>) {
    return {false, true, false};
  } else {
    return []<class... Parts>(TypeList<Parts...>) {
      const BundleContents own{is_value<T>, false, Anatomy<T>::form == BundleForm::none};
      return (own | ... | contents_of<Parts, T, Outer...>());
    }(typename Anatomy<T>::Parts{});
  }
}

template <class B>
inline constexpr BundleContents bundle_contents = contents_of<B>();

template <class B>
inline constexpr bool holds_value = bundle_contents<B>.value;

}  // namespace detail

/// An `at::Tensor`, `TensorOf`, `Value`, `Static`, `InPlace`, `c10::IValue`, `c10::List` or
/// `c10::Dict`, or a plain struct, `std::tuple`, `std::pair`, `std::array`, `std::vector`,
/// `std::optional`, `std::map`, `std::unordered_map` or `torch::data::Example` of bundles.
template <class B>
concept Bundle = !detail::bundle_contents<B>.host_number && !detail::bundle_contents<B>.foreign;

namespace detail {

/// Whether `B` is a bundle. If not, compilation fails with one sentence that says why.
template <class B>
consteval bool require_bundle() {
  constexpr bool has_host_number = bundle_contents<B>.host_number;
  static_assert(!has_host_number,
                "a graph would freeze a host number in a bundle: wrap it in reprise::Value, or in "
                "reprise::Static if it is to select the graph");
  static_assert(
      has_host_number || Bundle<B>,
      "a bundle is an at::Tensor, TensorOf, Value, InPlace, IValue, c10::List or "
      "c10::Dict, a Static, or a tuple, pair, array, vector, optional, data::Example, map or "
      "unordered_map (with std::string, integer or enum keys) or plain struct of bundles "
      "(at most 64 public fields; no constructor, base class, reference or C array)");
  return Bundle<B>;
}

}  // namespace detail
}  // namespace reprise
