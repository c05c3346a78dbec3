#pragma once

// The fields of a plain struct: how many, their types, their values and their names.

#include <array>
#include <cstddef>
#include <memory>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

namespace reprise::detail {

inline constexpr std::size_t max_fields = 64;

template <class... Ts>
struct TypeList {};

/// Initializes a field of any type. The index only lets a pack of them be expanded.
template <std::size_t>
struct AnyField {
  template <class T>
  [[noreturn]] operator T() const {
    __builtin_unreachable();
  }
};

/// Initializes a base class of `S`, and nothing else.
template <class S>
struct AnyBase {
  template <class T>
    requires(std::is_base_of_v<T, S> && !std::is_same_v<T, S>)
  [[noreturn]] operator T() const {
    __builtin_unreachable();
  }
};

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
template <class S, std::size_t... I>
consteval bool takes_initializers(std::index_sequence<I...> /*count*/) {
  return requires { S{AnyField<I>{}...}; };
}

/// The most initializers that `S` takes, or more than `max_fields`. Too few can fail as well as too
/// many, since a field may lack a default constructor.
template <class S, std::size_t N = 0, bool TookFewer = false>
consteval std::size_t count_initializers() {
  constexpr bool takes = takes_initializers<S>(std::make_index_sequence<N>{});
  if constexpr (TookFewer && !takes) {
    return N - 1;
  } else if constexpr (N > max_fields) {
    return N;
  } else {
    return count_initializers<S, N + 1, takes>();
  }
}

template <class S>
inline constexpr std::size_t field_count = count_initializers<S>();

/// Whether each initializer stands for one field, which a base class or a C array would spoil.
template <class S, std::size_t... I>
consteval bool initializers_are_fields(std::index_sequence<0, I...> /*count*/) {
#if defined(__cpp_aggregate_paren_init) && !defined(__CUDACC__)
  // Unlike braces, parentheses do not reach into an array.
  if (sizeof...(I) > 0 && !std::is_constructible_v<S, AnyField<0>, AnyField<I>...>) return false;
#endif
  return !requires { S{AnyBase<S>{}, AnyField<I>{}...}; };
}
#pragma GCC diagnostic pop

/// Whether a structured binding can take `S` apart into `field_count<S>` fields.
template <class S>
consteval bool is_plain_struct() {
  if constexpr (!std::is_class_v<S>) {
    return false;
  } else if constexpr (!std::is_aggregate_v<S>) {
    return false;
  } else if constexpr (field_count<S> == 0 || field_count<S> > max_fields) {
    return field_count<S> == 0 && std::is_empty_v<S>;
  } else {
    return initializers_are_fields<S>(std::make_index_sequence<field_count<S>>{});
  }
}

/// Calls `visit` with all fields of `object`.
template <class S, class F>
constexpr auto with_fields([[maybe_unused]] S& object, F visit) {
  constexpr std::size_t count = field_count<std::remove_cv_t<S>>;
  // clang-format off
#define REPRISE_BIND(n, ...)          \
  if constexpr (count == (n)) {       \
    auto& [__VA_ARGS__] = object;     \
    return visit(__VA_ARGS__);        \
  } else
#define REPRISE_FOUR(p) p##1, p##2, p##3, p##4
#define REPRISE_EIGHT(p) REPRISE_FOUR(p), p##5, p##6, p##7, p##8
// The eight cases that follow the `n` names given last, which end in a comma.
#define REPRISE_BIND_NEXT(n, p, ...)                                   \
  REPRISE_BIND((n) + 1, __VA_ARGS__ p##1)                              \
  REPRISE_BIND((n) + 2, __VA_ARGS__ p##1, p##2)                        \
  REPRISE_BIND((n) + 3, __VA_ARGS__ p##1, p##2, p##3)                  \
  REPRISE_BIND((n) + 4, __VA_ARGS__ REPRISE_FOUR(p))                   \
  REPRISE_BIND((n) + 5, __VA_ARGS__ REPRISE_FOUR(p), p##5)             \
  REPRISE_BIND((n) + 6, __VA_ARGS__ REPRISE_FOUR(p), p##5, p##6)       \
  REPRISE_BIND((n) + 7, __VA_ARGS__ REPRISE_FOUR(p), p##5, p##6, p##7) \
  REPRISE_BIND((n) + 8, __VA_ARGS__ REPRISE_EIGHT(p))
#define REPRISE_SIXTEEN(p, q) REPRISE_EIGHT(p), REPRISE_EIGHT(q)
#define REPRISE_BIND_TWICE(n, p, q, ...) \
  REPRISE_BIND_NEXT(n, p, __VA_ARGS__)   \
  REPRISE_BIND_NEXT((n) + 8, q, __VA_ARGS__ REPRISE_EIGHT(p), )
  REPRISE_BIND_TWICE(0, a, b, )
  REPRISE_BIND_TWICE(16, c, d, REPRISE_SIXTEEN(a, b), )
  REPRISE_BIND_TWICE(32, e, f, REPRISE_SIXTEEN(a, b), REPRISE_SIXTEEN(c, d), )
  REPRISE_BIND_TWICE(48, g, h, REPRISE_SIXTEEN(a, b), REPRISE_SIXTEEN(c, d), REPRISE_SIXTEEN(e, f), )
  { return visit(); }
  // clang-format on
#undef REPRISE_BIND_TWICE
#undef REPRISE_SIXTEEN
#undef REPRISE_BIND_NEXT
#undef REPRISE_EIGHT
#undef REPRISE_FOUR
#undef REPRISE_BIND
}

/// A field of a volatile struct is volatile itself, unless it is a reference.
struct DeclaredTypes {
  template <class... Ts>
  TypeList<std::conditional_t<std::is_volatile_v<Ts>, std::remove_volatile_t<Ts>, Ts&>...>
  operator()(Ts&... /*fields*/) const {
    return {};
  }
};

template <class S>
using FieldTypes = decltype(with_fields(std::declval<volatile S&>(), DeclaredTypes{}));

#ifdef __CUDACC__
inline constexpr bool has_field_names = false;  // nvcc rewrites signatures for the host compiler.
#else
/// Gives the fields of an `S` addresses without ever constructing one. An undefined `extern` object
/// would not do for a struct that has no linkage.
template <class S>
union Unbuilt {
  constexpr Unbuilt() : nothing{} {}
  constexpr ~Unbuilt() {}  // NOLINT(modernize-use-equals-default): that would be deleted.
  char nothing;
  S object;
};

template <class S>
inline const Unbuilt<S> unbuilt;

template <class T>
struct Address {
  T* pointer;
};

template <std::size_t I>
struct AddressOf {
  template <class... Ts>
  constexpr auto operator()(Ts&... fields) const {
    using Field = std::tuple_element_t<I, std::tuple<Ts...>>;
    return Address<Field>{std::get<I>(std::tuple<Ts*...>{std::addressof(fields)...})};
  }
};

template <auto FieldAddress>
consteval const char* signature_with() {
  return __PRETTY_FUNCTION__;
}

consteval std::string_view last_identifier(std::string_view text) {
  text = text.substr(0, text.find_last_not_of(")]} ") + 1);
  return text.substr(text.find_last_of(":.>&( ") + 1);
}

/// The compiler spells the address of a field as a path that ends in its name.
template <class S, std::size_t I>
inline constexpr auto spelling = [] {
  constexpr std::string_view name =
      last_identifier(signature_with<with_fields(unbuilt<S>.object, AddressOf<I>{})>());
  std::array<char, name.size() + 1> letters{};
  for (std::size_t i = 0; i < name.size(); ++i) letters[i] = name[i];
  return letters;
}();

struct NameProbe {
  int first, second;
};

inline constexpr bool has_field_names =
    std::string_view{spelling<NameProbe, 0>.data()} == "first" &&
    std::string_view{spelling<NameProbe, 1>.data()} == "second";
#endif

/// The name of field `I`, or nothing where the compiler cannot give it.
template <class S, std::size_t I>
constexpr std::string_view field_name() {
#ifndef __CUDACC__
  if constexpr (has_field_names) return spelling<S, I>.data();
#endif
  return {};
}

}  // namespace reprise::detail
