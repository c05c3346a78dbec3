#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ostream>

namespace reprise {

/// The extents of a grid or a block. Unlike `dim3` it takes any integers, and a launch checks them.
struct Dim3 {
  std::int64_t x = 1;
  std::int64_t y = 1;
  std::int64_t z = 1;

  constexpr Dim3() = default;

  template <std::integral X, std::integral Y = int, std::integral Z = int>
  constexpr Dim3(X along_x, Y along_y = 1, Z along_z = 1)  // NOLINT(*-explicit-*)
      : x(static_cast<std::int64_t>(along_x)),
        y(static_cast<std::int64_t>(along_y)),
        z(static_cast<std::int64_t>(along_z)) {}

  /// From CUDA's `dim3`.
  template <class Other>
    requires std::integral<decltype(Other::z)>
  constexpr Dim3(const Other& other) : Dim3(other.x, other.y, other.z) {}  // NOLINT(*-explicit-*)

  friend std::ostream& operator<<(std::ostream& out, const Dim3& extents) {
    return out << '[' << extents.x << ", " << extents.y << ", " << extents.z << ']';
  }
};

struct LaunchConfig {
  /// A grid without blocks launches nothing, so empty tensors need no special case.
  Dim3 grid{};
  Dim3 block{};
  /// Dynamic shared memory per block, up to all that the device has.
  std::size_t shared_bytes = 0;
};

}  // namespace reprise
