#pragma once

// Digests of host values, to tell whether two runs of a body passed the same ones.

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "reprise/torch/extent.hpp"

namespace reprise::detail {

inline std::uint64_t digest_of(std::string_view bytes) {
  return std::hash<std::string_view>{}(bytes);
}

inline std::uint64_t digest_of(const std::string& bytes) {
  return digest_of(std::string_view{bytes});
}

inline std::string_view host_bytes(Range range) {
  return {static_cast<const char*>(pointer_to(range.begin)), range.size()};
}

/// Of the contents of a CPU tensor, as far as its first MiB.
inline std::uint64_t digest_contents(const at::Tensor& tensor) {
  return digest_of(host_bytes(range_of(tensor)).substr(0, std::size_t{1} << 20U));
}

/// Of all its elements, and not of the gaps between them.
inline std::uint64_t digest_values(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.is_contiguous() ? tensor : tensor.contiguous();
  return digest_of(host_bytes(range_of(dense)));
}

/// Of a value that is not a tensor. Streams and custom objects do not count: they may be new in
/// each run without changing what it computes.
inline std::uint64_t digest_of(const c10::IValue& value) {
  if (value.isInt()) return mix(1, static_cast<std::uint64_t>(value.toInt()));
  if (value.isDouble()) return mix(2, std::bit_cast<std::uint64_t>(value.toDouble()));
  if (value.isBool()) return mix(3, value.toBool() ? 1 : 0);
  if (value.isComplexDouble()) {
    const auto number = value.toComplexDouble();
    return mix(mix(4, std::bit_cast<std::uint64_t>(number.real())),
               std::bit_cast<std::uint64_t>(number.imag()));
  }
  if (value.isString()) return digest_of(std::string_view{value.toStringRef()});
  if (value.isDevice()) return std::hash<c10::Device>{}(value.toDevice());
  if (value.isGenerator()) return address_of(value.toGenerator().unsafeGetGeneratorImpl());
  std::uint64_t digest = 0;
  if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) digest = mix(digest, digest_of(element));
  }
  return digest;
}

inline bool is_printable(const c10::IValue& value) {
  return value.isScalar() || value.isString() ||
         ((value.isIntList() || value.isDoubleList()) && value.toListRef().size() <= 16);
}

}  // namespace reprise::detail
