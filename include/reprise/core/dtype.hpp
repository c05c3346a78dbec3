#pragma once

#include <c10/core/ScalarType.h>

#include <bit>
#include <cstdint>
#include <tuple>
#include <type_traits>

namespace reprise::detail {

template <class T>
struct Canonical {
  using type = T;
};

/// libtorch knows one integer type of each width and sign: `long`, say, but not `long long`.
template <class T>
  requires(std::is_integral_v<T> && !std::is_same_v<T, bool>)
struct Canonical<T> {
  using Signed =
      std::tuple_element_t<std::countr_zero(sizeof(T)),
                           std::tuple<std::int8_t, std::int16_t, std::int32_t, std::int64_t>>;
  using type = std::conditional_t<std::is_signed_v<T>, Signed, std::make_unsigned_t<Signed>>;
};

/// The dtype whose elements are `T`s.
template <class T>
inline constexpr c10::ScalarType dtype_for =
    c10::CppTypeToScalarType<typename Canonical<T>::type>::value;

}  // namespace reprise::detail
