#pragma once

// The parameters of a __global__ function, described so that the host's compiler and NVRTC can
// agree on them although they share no declaration.

#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/StringUtil.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

struct __half;         // NOLINT(*-reserved-identifier,cert-dcl*)
struct __nv_bfloat16;  // NOLINT(*-reserved-identifier,cert-dcl*)

namespace reprise::detail {

/// `signature_checker` spells the same numbers.
enum class TypeKind : std::uint8_t {
  untyped,
  boolean,
  signed_integer,
  unsigned_integer,
  floating,
  half,
  bfloat16,
  record,
};

enum class Passing : std::uint8_t { value, read_pointer, write_pointer };

/// A parameter passed by value, or what a pointer parameter points to.
struct ParameterType {
  Passing passing;
  TypeKind kind;
  std::size_t size;
  std::size_t alignment;

  /// The dtype of a tensor of these, if they are numbers.
  [[nodiscard]] std::optional<at::ScalarType> dtype() const {
    const auto by_size = [&](auto one, auto two, auto four, auto eight) {
      if (size <= 2) return size == 1 ? one : two;
      return size == 4 ? four : eight;
    };
    switch (kind) {
      case TypeKind::boolean:
        return at::kBool;
      case TypeKind::signed_integer:
        return by_size(at::kChar, at::kShort, at::kInt, at::kLong);
      case TypeKind::unsigned_integer:
        return by_size(at::kByte, at::kUInt16, at::kUInt32, at::kUInt64);
      case TypeKind::floating:
        return size == 4 ? at::kFloat : at::kDouble;
      case TypeKind::half:
        return at::kHalf;
      case TypeKind::bfloat16:
        return at::kBFloat16;
      default:
        return std::nullopt;
    }
  }

  [[nodiscard]] std::string spelling() const {
    std::string element = [&]() -> std::string {
      switch (kind) {
        case TypeKind::untyped:
          return "void";
        case TypeKind::boolean:
          return "bool";
        case TypeKind::signed_integer:
          return c10::str("int", 8 * size, "_t");
        case TypeKind::unsigned_integer:
          return c10::str("uint", 8 * size, "_t");
        case TypeKind::floating:
          return size == 4 ? "float" : "double";
        case TypeKind::half:
          return "__half";
        case TypeKind::bfloat16:
          return "__nv_bfloat16";
        default:
          return c10::str("struct<size ", size, ", alignment ", alignment, ">");
      }
    }();
    if (passing == Passing::value) return element;
    return (passing == Passing::read_pointer ? "const " : "") + element + "*";
  }
};

template <class T>
constexpr TypeKind kind_of() {
  if constexpr (std::is_enum_v<T>) {
    return kind_of<std::underlying_type_t<T>>();
  } else if constexpr (std::same_as<T, bool>) {
    return TypeKind::boolean;
  } else if constexpr (std::integral<T>) {
    return std::is_signed_v<T> ? TypeKind::signed_integer : TypeKind::unsigned_integer;
  } else if constexpr (std::floating_point<T>) {
    return TypeKind::floating;
  } else if constexpr (std::same_as<T, c10::Half> || std::same_as<T, ::__half>) {
    return TypeKind::half;
  } else if constexpr (std::same_as<T, c10::BFloat16> || std::same_as<T, ::__nv_bfloat16>) {
    return TypeKind::bfloat16;
  } else {
    return TypeKind::record;
  }
}

template <class Parameter>
constexpr ParameterType parameter_type() {
  using Pointee = std::remove_pointer_t<Parameter>;
  using T = std::remove_cv_t<Pointee>;
  constexpr Passing pointer =
      std::is_const_v<Pointee> ? Passing::read_pointer : Passing::write_pointer;
  constexpr Passing passing = std::is_pointer_v<Parameter> ? pointer : Passing::value;
  if constexpr (std::is_void_v<T>) {
    return {passing, TypeKind::untyped, 1, 1};
  } else {
    return {passing, kind_of<T>(), sizeof(T), alignof(T)};
  }
}

inline constexpr std::string_view signature_checker = R"cuda(
#line 1 "signature"
struct __half;
struct __nv_bfloat16;
namespace reprise_signature {
template <int Passing, int Kind, int Size, int Alignment> struct Type {};
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T, class... Among> constexpr bool one_of = (same<T, Among> || ...);

template <class T> constexpr int kind() {
  if constexpr (__is_enum(T)) return kind<__underlying_type(T)>();
  else if constexpr (same<T, bool>) return 1;
  else if constexpr (one_of<T, signed char, short, int, long, long long>) return 2;
  else if constexpr (one_of<T, unsigned char, unsigned short, unsigned, unsigned long,
                            unsigned long long>) return 3;
  else if constexpr (same<T, char>) return char(-1) < 0 ? 2 : 3;
  else if constexpr (one_of<T, float, double>) return 4;
  else if constexpr (same<T, __half>) return 5;
  else if constexpr (same<T, __nv_bfloat16>) return 6;
  else return 7;
}
template <int Passing, class T> struct Of {
  using type = Type<Passing, kind<T>(), sizeof(T), alignof(T)>;
};
template <int Passing> struct Of<Passing, void> { using type = Type<Passing, 0, 1, 1>; };
template <int Passing, class T> struct Of<Passing, volatile T> : Of<Passing, T> {};
template <class T> struct Describe : Of<0, T> {};
template <class T> struct Describe<const T*> : Of<1, T> {};
template <class T> struct Describe<T*> : Of<2, T> {};

template <int I, class... P> struct At { using type = void; };
template <class First, class... P> struct At<0, First, P...> : Describe<First> {};
template <int I, class First, class... P> struct At<I, First, P...> : At<I - 1, P...> {};
template <class... P> struct List {
  static constexpr int count = sizeof...(P);
  template <int I, int... Wanted>
  static constexpr bool has = same<typename At<I, P...>::type, Type<Wanted...>>;
};
template <class... P> List<P...> of(void (*)(P...));
}
)cuda";

/// Text to follow a source, which compiles only if the kernel `name` has these parameters.
inline std::string signature_check(std::string_view name, c10::ArrayRef<ParameterType> parameters) {
  std::string text = c10::str(
      "\n", signature_checker, "using reprise_parameters = decltype(reprise_signature::of(&", name,
      "));\nstatic_assert(reprise_parameters::count == ", parameters.size(),
      ", \"signature: the number of its parameters is not ", parameters.size(), "\");\n");
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const ParameterType& type = parameters[i];
    text +=
        c10::str("static_assert(reprise_parameters::has<", i, ", ", static_cast<int>(type.passing),
                 ", ", static_cast<int>(type.kind), ", ", type.size, ", ", type.alignment,
                 ">, \"signature: its parameter ", i + 1, " is not ", type.spelling(), "\");\n");
  }
  return text;
}

/// The first complaint of `signature_check` in a compiler's log, or an empty string.
inline std::string_view signature_complaint(std::string_view log) {
  constexpr std::string_view marker = "failed with \"signature: ";
  const std::size_t found = log.find(marker);
  if (found == std::string_view::npos) return {};
  log.remove_prefix(found + marker.size());
  return log.substr(0, log.find('"'));
}

}  // namespace reprise::detail
