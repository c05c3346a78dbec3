#pragma once

// libtorch's three FFT operators in terms of batched transforms of up to three dimensions. cuFFT
// picks its kernels by a plan's parameters, so equal bits need every choice here to be libtorch's.

#include <ATen/ATen.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/ivalue.h>
#include <ATen/native/Resize.h>
#include <ATen/native/SpectralOpsUtils.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cmath>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace reprise::detail {

/// Lies below autograd and the conjugate bit, and no tensor has it. A call that is given this key
/// is served by `cuda/fft.hpp`.
inline constexpr c10::DispatchKey fft_key = c10::DispatchKey::CustomRNGKeyId;

/// Where signals lie in memory, in the terms of cuFFT's advanced data layout.
struct FftLayout {
  std::vector<long long> embed{};
  long long stride = 1;
  long long distance = 1;

  auto operator<=>(const FftLayout&) const = default;
};

/// The parameters of a plan. If input and output are both packed, neither has an `embed`.
struct FftShape {
  at::ScalarType from;
  at::ScalarType to;
  long long batch = 1;
  std::vector<long long> lengths{};
  FftLayout input{};
  FftLayout output{};

  auto operator<=>(const FftShape&) const = default;
};

/// Transforms the memory at `in` into that at `out`, unscaled. For a real `out` it may spoil `in`.
using RunFft = c10::function_ref<void(const FftShape& shape, const at::Tensor& in,
                                      const at::Tensor& out, bool forward)>;

inline constexpr std::size_t max_fft_rank = 3;

/// How many values of a real signal's spectrum do not follow from the others.
inline std::int64_t one_side(std::int64_t length) { return (length / 2) + 1; }

inline FftLayout packed_layout(std::vector<long long> lengths, bool one_sided) {
  if (one_sided) lengths.back() = one_side(lengths.back());
  const long long distance = c10::multiply_integers(lengths);
  return {std::move(lengths), 1, distance};
}

/// The layout of signals with these strides, the batch's first, if cuFFT can express it.
inline std::optional<FftLayout> strided_layout(const FftShape& shape, at::IntArrayRef strides,
                                               const FftLayout& packed) {
  FftLayout layout{shape.lengths, strides.back(), shape.batch == 1 ? packed.distance : strides[0]};
  if (layout.stride == 0 || layout.distance == 0) return std::nullopt;
  long long inner = layout.stride;
  for (std::size_t i = shape.lengths.size() - 1; i > 0; --i) {
    const long long outer = shape.lengths[i - 1] == 1 ? inner : strides[i];
    if (outer == 0 || outer % inner != 0) return std::nullopt;
    layout.embed[i] = outer / std::exchange(inner, outer);
  }
  return layout;
}

/// Unstable, as in libtorch: the order of equal strides shows in the result's.
inline void sort_outermost_first(std::vector<std::int64_t>::iterator first,
                                 std::vector<std::int64_t>::iterator last, const at::Tensor& x) {
  std::sort(first, last, [&](auto a, auto b) { return x.stride(a) > x.stride(b); });
}

/// One batched transform over `dims`. Its result has `sizes`, and those dimensions innermost.
inline at::Tensor fft_pass(const at::Tensor& x, at::IntArrayRef dims, at::IntArrayRef sizes,
                           at::ScalarType to, bool forward, RunFft run) {
  std::vector<std::int64_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  const auto signal = std::partition(order.begin(), order.end(), [&](std::int64_t dim) {
    return std::find(dims.begin(), dims.end(), dim) == dims.end();
  });
  sort_outermost_first(order.begin(), signal, x);
  std::copy(dims.begin(), dims.end(), signal);

  at::DimVector strides(sizes.size());
  std::int64_t step = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = std::exchange(step, step * sizes[*dim]);
  }
  at::Tensor out = at::empty_strided(sizes, strides, x.options().dtype(to));

  FftShape shape{x.scalar_type(), to};
  at::DimVector in_sizes{-1};
  at::DimVector out_strides{strides[dims[0]] * sizes[dims[0]]};
  for (const std::int64_t dim : dims) {
    shape.lengths.push_back(std::max(x.size(dim), sizes[dim]));
    in_sizes.push_back(x.size(dim));
    out_strides.push_back(strides[dim]);
  }
  at::Tensor in = x.permute(order).reshape(in_sizes);
  shape.batch = in.size(0);

  const FftLayout packed_in = packed_layout(shape.lengths, !out.is_complex());
  const FftLayout packed_out = packed_layout(shape.lengths, !in.is_complex());
  const bool strided_half = c10::toRealValueType(to) == at::kHalf && in.stride(-1) != 1;
  const auto input = strided_half ? std::nullopt : strided_layout(shape, in.strides(), packed_in);
  if (!input) in = in.clone(at::MemoryFormat::Contiguous);
  shape.input = input.value_or(packed_in);
  shape.output = strided_layout(shape, out_strides, packed_out).value_or(packed_out);
  if (shape.input == packed_in && shape.output == packed_out) shape.input = shape.output = {};
  run(shape, in, out, forward);
  return out;
}

/// Complex to complex over any number of dimensions, the innermost ones first.
inline at::Tensor fft_passes(at::Tensor x, at::IntArrayRef dims, bool forward, RunFft run) {
  for (std::vector<std::int64_t> left = dims.vec(); !left.empty();) {
    sort_outermost_first(left.begin(), left.end(), x);
    const std::size_t later = left.size() - std::min(left.size(), max_fft_rank);
    x = fft_pass(x, at::IntArrayRef{left}.slice(later), x.sizes(), x.scalar_type(), forward, run);
    left.resize(later);
  }
  return x;
}

/// One call of `_fft_r2c`, `_fft_c2r` or `_fft_c2c`, with or without `out`.
class FftCall {
 public:
  FftCall(std::string_view name, c10::ArrayRef<c10::IValue> arguments)
      : from_real_(name.ends_with("r2c")),
        to_real_(name.ends_with("c2r")),
        x_(arguments[0].toTensor()),
        lengths_(x_.sizes()),
        normalization_(static_cast<at::native::fft_norm_mode>(arguments[2].toInt())),
        forward_(from_real_ || (!to_real_ && arguments[3].toBool())),
        two_sided_(from_real_ && !arguments[3].toBool()),
        out_(arguments.size() > 4 ? arguments[4].toTensor() : at::Tensor{}) {
    for (const c10::IValue& dim : arguments[1].toListRef()) dims_.push_back(dim.toInt());
    if (to_real_ && !dims_.empty()) lengths_[dims_.back()] = arguments[3].toInt();
  }

  [[nodiscard]] const at::Tensor& input() const { return x_; }
  [[nodiscard]] bool needs_plans() const { return !dims_.empty() && x_.numel() > 0; }

  /// Runs all that needs a plan, and writes to no argument.
  [[nodiscard]] at::Tensor transform(RunFft run) const {
    if (!from_real_ && !to_real_) return fft_passes(x_, dims_, forward_, run);
    const std::int64_t last = dims_.back();
    const at::IntArrayRef others{dims_.data(), dims_.size() - 1};
    const bool at_once =
        dims_.size() <= max_fft_rank && (others.empty() || dims_[0] != 0 || dims_[1] != 1);
    const at::IntArrayRef real_dims = at::IntArrayRef{dims_}.slice(at_once ? 0 : others.size());
    if (to_real_) {
      const at::Tensor spare =
          at_once ? x_.clone(at::MemoryFormat::Contiguous) : fft_passes(x_, others, false, run);
      const at::ScalarType real = c10::toRealValueType(x_.scalar_type());
      return fft_pass(spare, real_dims, lengths_, real, false, run);
    }

    // cuFFT wants real input aligned like complex numbers.
    const auto address = reinterpret_cast<std::uintptr_t>(x_.const_data_ptr());
    const at::Tensor aligned =
        address % (2 * x_.itemsize()) == 0
            ? x_
            : x_.movedim(last, -1).clone(at::MemoryFormat::Contiguous).movedim(-1, last);
    at::DimVector sizes = lengths_;
    if (!two_sided_ || !at_once || out_.defined()) sizes[last] = one_side(sizes[last]);
    const at::Tensor first =
        fft_pass(aligned, real_dims, sizes, c10::toComplexType(x_.scalar_type()), true, run);
    return at_once ? first : fft_passes(first, others, true, run);
  }

  /// Makes the operator's result of what `transform` gave: scaled, mirrored, and in `out`.
  [[nodiscard]] at::Tensor finish(at::Tensor result) const {
    const std::int64_t last = dims_.back();
    const auto computed = [&](const at::Tensor& whole) {
      return two_sided_ ? whole.slice(last, 0, one_side(lengths_[last])) : whole;
    };
    if (out_.defined()) {
      if (two_sided_) at::native::resize_output(out_, lengths_);
      at::Tensor target = computed(out_);
      at::mul_out(target, result, c10::scalar_to_tensor(scale()));
      result = out_;
    } else if (scale() != 1) {
      computed(result).mul_(scale());
    }
    if (!two_sided_) return result;
    if (result.size(last) != lengths_[last]) {
      const at::Tensor half = std::exchange(result, at::empty(lengths_, result.options()));
      computed(result).copy_(half);
    }
    at::native::_fft_fill_with_conjugate_symmetry_(result, dims_);
    return result;
  }

 private:
  [[nodiscard]] double scale() const {
    using enum at::native::fft_norm_mode;
    double count = 1;
    for (const std::int64_t dim : dims_) count *= static_cast<double>(lengths_[dim]);
    return normalization_ == none ? 1 : 1 / (normalization_ == by_n ? count : std::sqrt(count));
  }

  bool from_real_;
  bool to_real_;
  at::Tensor x_;
  at::DimVector dims_;
  at::DimVector lengths_;  ///< The sizes with both sides of the spectrum.
  at::native::fft_norm_mode normalization_;
  bool forward_;
  bool two_sided_;
  at::Tensor out_;
};

}  // namespace reprise::detail
