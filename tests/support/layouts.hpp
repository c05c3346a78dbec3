#pragma once

// Random copies between awkward layouts, for the copy kernel on the CPU and on the GPU.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <random>
#include <vector>

namespace test {

inline constexpr std::array copied_dtypes{
    at::kBool,         at::kByte,         at::kChar,     at::kShort,         at::kInt,
    at::kLong,         at::kHalf,         at::kBFloat16, at::kFloat,         at::kDouble,
    at::kUInt16,       at::kUInt32,       at::kUInt64,   at::kFloat8_e4m3fn, at::kFloat8_e5m2,
    at::kComplexFloat, at::kComplexDouble};

/// Where a tensor lies in a buffer of bytes.
struct Layout {
  at::ScalarType dtype = at::kByte;
  std::vector<std::int64_t> sizes{};
  std::vector<std::int64_t> strides{};
  /// In elements.
  std::int64_t offset = 0;
  /// Of the whole buffer, with unused ones at both ends.
  std::int64_t bytes = 0;

  /// `skew` moves the tensor by bytes, even off its elements' alignment.
  [[nodiscard]] at::Tensor in(const at::Tensor& buffer, std::int64_t skew = 0) const {
    const auto start = offset * static_cast<std::int64_t>(c10::elementSize(dtype));
    return at::from_blob(buffer.data_ptr<std::uint8_t>() + start + skew, sizes, strides,
                         buffer.options().dtype(dtype));
  }
};

/// A copy, with both buffers before it and the target's as it must be afterwards, on the CPU.
class RandomCopy {
 public:
  explicit RandomCopy(unsigned seed) : random_(seed) {
    const at::ScalarType dtype = copied_dtypes.at(random_() % copied_dtypes.size());
    std::vector<std::int64_t> sizes(random_() % 6);
    for (std::int64_t& size : sizes) size = below(40) == 0 ? 0 : pick({1, 2, 3, 4, 5, 8});
    if (!sizes.empty() && sizes.size() < 4 && below(2) == 0)
      sizes.back() = pick({16, 64, 257, 1100});
    to = random_layout(dtype, sizes, false);
    const std::int64_t resizing = below(4);  // The first dimension, any, or none.
    for (std::size_t d = 0; d < sizes.size(); ++d) {
      if ((resizing == 0 && d == 0) || (resizing == 1 && below(2) == 0)) {
        sizes[d] = below(sizes[d] + 3);
      }
    }
    from = random_layout(dtype, sizes, true);
    if (below(2) == 0)
      pad = at::isComplexType(dtype) ? c10::Scalar{c10::complex<double>{3, -7}} : 3;

    at::Generator generator = at::detail::createCPUGenerator(seed);
    const std::int64_t limit = dtype == at::kBool ? 2 : 256;
    source = at::randint(limit, {from.bytes}, generator, at::kByte);
    target = at::randint(limit, {to.bytes}, generator, at::kByte);
    expected = target.clone();
    at::Tensor written = to.in(expected).fill_(pad.value_or(0));
    at::Tensor read = from.in(source);
    for (std::int64_t d = 0; d < read.dim(); ++d) {
      const std::int64_t both = std::min(written.size(d), read.size(d));
      written = written.narrow(d, 0, both);
      read = read.narrow(d, 0, both);
    }
    // As bytes, since libtorch may change the bits of a NaN.
    const auto bytes = [](const at::Tensor& tensor) {
      return tensor.unsqueeze(-1).view(at::kByte);
    };
    bytes(written).copy_(bytes(read));
  }

  Layout to, from;
  std::optional<c10::Scalar> pad;
  at::Tensor source, target, expected;

 private:
  std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(random_()) % limit; }
  std::int64_t pick(std::initializer_list<std::int64_t> from_these) {
    return from_these.begin()[random_() % from_these.size()];
  }

  Layout random_layout(at::ScalarType dtype, const std::vector<std::int64_t>& sizes, bool expand) {
    Layout layout{dtype, sizes, sizes, 32 + (below(2) == 0 ? 0 : below(16))};
    std::vector<std::size_t> inner_first(sizes.size());
    std::iota(inner_first.rbegin(), inner_first.rend(), 0);
    if (below(3) == 0) std::shuffle(inner_first.begin(), inner_first.end(), random_);
    const bool gaps = below(2) == 0;
    std::int64_t extent = 1;
    for (const std::size_t d : inner_first) {
      if (gaps && below(3) == 0) extent += pick({1, 4, extent});
      layout.strides[d] = expand && gaps && below(4) == 0 ? 0 : extent;
      extent *= std::max<std::int64_t>(sizes[d], 1);
    }
    layout.bytes =
        (layout.offset + extent + 32) * static_cast<std::int64_t>(c10::elementSize(dtype));
    return layout;
  }

  std::mt19937 random_;
};

}  // namespace test
