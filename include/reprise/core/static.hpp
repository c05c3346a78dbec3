#pragma once

#include <bit>
#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "reprise/core/map_keys.hpp"

namespace reprise {

/// A host value that selects the graph, and that the body may use as it likes. A `Graphed` has a
/// graph for each value, and a `GraphExec` takes only its example's.
template <class T>
class Static {
  static_assert(detail::MapKey<T> || std::is_same_v<T, float> || std::is_same_v<T, double>,
                "reprise::Static holds a number, an enumerator or a std::string");

 public:
  using value_type = T;

  Static() = default;
  Static(T value) noexcept : value_(std::move(value)) {}
  Static(const char* text)
    requires std::is_same_v<T, std::string>
      : value_(text) {}
  Static(std::string_view text)
    requires std::is_same_v<T, std::string>
      : value_(text) {}

  [[nodiscard]] const T& value() const noexcept { return value_; }

 private:
  T value_{};
};

namespace detail {

template <class T>
void put_static(Extents& extents, const T& value) {
  if constexpr (std::is_floating_point_v<T>) {
    extents.push_back(std::bit_cast<std::int64_t>(static_cast<double>(value)));
  } else {
    detail::put_key(extents, value);
  }
}

template <class T>
T read_static(ExtentReader& words) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(std::bit_cast<double>(words.word()));
  } else {
    return read_key<T>(words);
  }
}

template <class T>
std::string describe_static(ExtentReader& words) {
  if constexpr (std::is_floating_point_v<T>) {
    std::string digits(32, '\0');
    const char* end =
        std::to_chars(digits.data(), digits.data() + digits.size(), read_static<T>(words)).ptr;
    return "the value " + digits.substr(0, static_cast<std::size_t>(end - digits.data()));
  } else {
    return "the value " + spell_key<T>(words);
  }
}

}  // namespace detail
}  // namespace reprise
