#pragma once

// Values on which a generated kernel is compared with the operators that it stands for.

#include <ATen/ATen.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

namespace reprise::detail {

/// A long formula gives NaN for nearly any special value, and a logarithm for half the ordinary
/// ones, so each kind hides what another shows. With `cancelling` values, the terms of each sum
/// cancel. What is left is rounding alone, so any other order of the sum shows at once.
enum class Sample : std::uint8_t { ordinary, positive, special, cancelling };

/// `count` values on the CPU. No generator of libtorch's is drawn from.
inline at::Tensor sample_values(at::ScalarType dtype, Sample kind, std::int64_t count,
                                unsigned seed = 1) {
  std::mt19937_64 random{seed};
  const auto below = [&](std::uint64_t limit) { return static_cast<int>(random() % limit); };
  if (!c10::isFloatingType(dtype)) {
    const auto sign = std::uint64_t{1} << ((8 * c10::elementSize(dtype)) - 1);
    std::vector<std::int64_t> values(static_cast<std::size_t>(count));
    for (std::int64_t& value : values) {
      value = kind == Sample::positive ? 1 + below(100) : below(19) - 9;
      if (kind == Sample::special && below(2) == 0) {
        value = static_cast<std::int64_t>(below(2) == 0 ? random() : sign + below(4) - 2);
      }
      if (dtype == at::kBool) value = below(2);
    }
    return at::from_blob(values.data(), {count}, at::kLong).to(dtype, false, true);
  }

  using Limits = std::numeric_limits<double>;
  const int widest = dtype == at::kDouble ? 1074 : dtype == at::kHalf ? 24 : 149;
  std::vector<double> values(static_cast<std::size_t>(count));
  for (double& value : values) {
    const double unit = (static_cast<double>(random() >> 11U) * 0x1p-52) - 1;
    value = std::ldexp(kind == Sample::positive ? std::abs(unit) : unit, below(6) - 2);
    if (kind != Sample::special || below(2) == 0) continue;
    const double side = unit < 0 ? -1 : 1;
    switch (below(8)) {
      case 0:
        value = below(2) == 0 ? Limits::quiet_NaN() : side * Limits::infinity();
        break;
      case 1:
        value = side * 0;
        break;
      case 2:
        value = std::ldexp(unit, below(10) - widest);  // Subnormal.
        break;
      case 3:
        value = std::ldexp(unit, below(2 * widest) - widest);
        break;
      case 4:
        value = unit * 128;
        break;
      default:
        value = side * below(14) / 2;  // Where activations bend, and operands are equal.
    }
  }
  return at::from_blob(values.data(), {count}, at::kDouble).to(dtype, false, true);
}

}  // namespace reprise::detail
