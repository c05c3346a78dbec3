#pragma once

// How the keys and the values of the kernel store become bytes, and what its files look like.

#include <c10/util/hash.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "reprise/core/config.hpp"
#include "reprise/core/reflect.hpp"

namespace reprise::detail {

/// Raise this whenever a stored value changes its fields or its meaning. Since it is part of every
/// key, the entries of other formats are then never found.
inline constexpr int store_format = 3;

template <class T>
concept OptionalValue = std::is_same_v<T, std::optional<typename T::value_type>>;

/// Appends a number, an enumerator, or any nesting of strings, ranges, optionals and plain structs.
template <class T>
void encode(std::string& bytes, const T& value) {
  if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (std::is_convertible_v<const T&, std::string_view>) {
    const std::string_view text = value;
    encode(bytes, std::uint64_t{text.size()});
    bytes.append(text);
  } else if constexpr (OptionalValue<T>) {
    encode(bytes, value.has_value());
    if (value) encode(bytes, *value);
  } else if constexpr (std::ranges::sized_range<T>) {
    encode(bytes, std::uint64_t{std::ranges::size(value)});
    for (const auto& element : value) encode(bytes, element);
  } else {
    with_fields(value, [&](const auto&... fields) { (encode(bytes, fields), ...); });
  }
}

/// Takes what `encode` has written off the front of `bytes`. False if they hold no such value.
template <class T>
[[nodiscard]] bool decode(std::string_view& bytes, T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    std::uint8_t byte = 0;
    const bool is_valid = decode(bytes, byte) && byte <= 1;
    value = byte == 1;
    return is_valid;
  } else if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
    if (bytes.size() < sizeof value) return false;
    std::memcpy(&value, bytes.data(), sizeof value);
    bytes.remove_prefix(sizeof value);
    return true;
  } else if constexpr (OptionalValue<T>) {
    bool is_set = false;
    return decode(bytes, is_set) && (!is_set || decode(bytes, value.emplace()));
  } else if constexpr (std::ranges::sized_range<T>) {
    std::uint64_t size = 0;
    if (!decode(bytes, size) || size > bytes.size()) return false;
    if constexpr (std::is_same_v<T, std::string>) {
      value = bytes.substr(0, size);
      bytes.remove_prefix(size);
      return true;
    } else {
      if constexpr (requires { value.resize(size); }) value.resize(size);
      return value.size() == size &&
             std::ranges::all_of(value, [&](auto& element) { return decode(bytes, element); });
    }
  } else {
    return with_fields(value, [&](auto&... fields) { return (decode(bytes, fields) && ...); });
  }
}

template <class... Parts>
std::string encoded(const Parts&... parts) {
  std::string bytes;
  (encode(bytes, parts), ...);
  return bytes;
}

/// Gives nothing unless `bytes` are exactly one `T`.
template <class T>
std::optional<T> decoded(std::string_view bytes) {
  T value{};
  if (!decode(bytes, value) || !bytes.empty()) return std::nullopt;
  return value;
}

/// The number of hexadecimal digits in a checksum, and in the name of an entry.
inline constexpr std::size_t checksum_size = 40;

/// `bytes` must not be empty.
inline std::string checksum_of(const std::string& bytes) { return c10::sha1{bytes}.str(); }

/// Names the entry that holds a `Value`.
template <class Value>
struct StoreKey {
  /// `kind` says what the entry is, and `parts` are all that its value depends on.
  template <class... Parts>
  explicit StoreKey(std::string_view kind, const Parts&... parts)
      : name(checksum_of(encoded(REPRISE_VERSION_MAJOR, REPRISE_VERSION_MINOR,
                                 REPRISE_VERSION_PATCH, store_format, kind, parts...))) {}

  std::string name;
};

/// The file of an entry is a checksum and then its value. The checksum covers the entry's name too,
/// so a sound file under another name does not pass.
inline std::string sealed(const std::string& name, const std::string& value) {
  return checksum_of(name + value) + value;
}

/// The value in such a `file`, unless that is damaged.
inline std::optional<std::string> unsealed(const std::string& name, const std::string& file) {
  if (file.size() < checksum_size) return std::nullopt;
  std::string value = file.substr(checksum_size);
  if (!file.starts_with(checksum_of(name + value))) return std::nullopt;
  return value;
}

}  // namespace reprise::detail
