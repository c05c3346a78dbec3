#pragma once

// From the memory of a loop's operands to a variant of its code, and its parameters.

#include <c10/core/Scalar.h>
#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace reprise::detail {

/// The derivative of an `Elementwise` takes up to 32 inputs, and gives 16 outputs.
inline constexpr std::size_t max_kernel_operands = 48;
/// What every GPU takes, 4 KiB. From CUDA 12.1 on, a kernel may have eight times as many.
inline constexpr std::size_t max_parameter_words = 512;
inline constexpr int elementwise_threads = 128;

inline std::size_t parameter_words(std::size_t rank, std::size_t operands) {
  return (2 * rank) + (operands * (rank + 1));
}

/// How a thread reaches an operand.
enum class Reach : std::uint8_t {
  packed,  ///< `width` neighbours in one load or store.
  single,  ///< One element, which stands for the whole pack.
  spaced,  ///< `width` elements that lie apart, each in a load of its own.
  number,
  unused,
};

/// All that a loop's code depends on besides its terms. Sizes, strides and the values of numbers
/// are parameters.
struct KernelVariant {
  /// The dtype that the inputs of an `Elementwise` are promoted to.
  at::ScalarType common = at::kFloat;
  std::uint8_t rank = 1;
  /// Elements in a pack.
  std::uint8_t width = 1;
  /// Packs per thread.
  std::uint8_t unroll = 1;
  /// Counts elements in 64 bits.
  bool wide = false;
  /// Inputs, then outputs.
  std::array<at::ScalarType, max_kernel_operands> dtypes{};
  std::array<Reach, max_kernel_operands> reach{};
  /// A bit for each input of an `Elementwise` that is the tensor of a `Value`, and so is not
  /// rounded.
  std::uint64_t device_numbers = 0;

  friend bool operator==(const KernelVariant&, const KernelVariant&) = default;
};

/// The dtype that a formula computes in.
inline at::ScalarType compute_dtype(at::ScalarType common) {
  return common == at::kHalf || common == at::kBFloat16 ? at::kFloat : common;
}

/// The parameter word for a number.
inline std::uint64_t number_bits(const at::Scalar& number, at::ScalarType compute) {
  if (compute == at::kDouble) return std::bit_cast<std::uint64_t>(number.toDouble());
  if (compute == at::kBool) return number.toDouble() != 0 ? 1 : 0;
  if (compute == at::kFloat) {
    const bool integer = number.type() == at::kLong;  // Through double it would be rounded twice.
    return std::bit_cast<std::uint32_t>(integer ? static_cast<float>(number.toLong())
                                                : static_cast<float>(number.toDouble()));
  }
  return number.type() == at::kUInt64 ? number.toUInt64()
                                      : static_cast<std::uint64_t>(number.toLong());
}

struct PlannedOperand {
  at::ScalarType dtype = at::kFloat;
  /// For a tensor this is `spaced` or `packed`. The plan may turn the latter into `single`.
  Reach reach = Reach::unused;
  /// An address, or the bits of a number.
  std::uint64_t word = 0;
  /// In bytes, for each dimension of the loop.
  c10::SmallVector<std::int64_t, 4> strides{};
  /// An index may move it by any multiple of these bytes.
  std::int64_t step = 0;

  [[nodiscard]] bool is_tensor() const { return reach == Reach::packed || reach == Reach::spaced; }
};

struct ElementwisePlan {
  KernelVariant variant;
  /// The kernel's one parameter, laid out as `loop_support` describes.
  c10::SmallVector<std::uint64_t, 64> words;
  std::int64_t blocks = 0;
};

/// `ceil(2^63 / size)`: for `n` and `size` below 2^31, `n / size` is the high word of `2n` times
/// it.
inline std::uint64_t reciprocal_of(std::uint64_t size) {
  return ((std::uint64_t{1} << 63U) + size - 1) / size;
}

/// Whether each row of the innermost dimension splits into aligned packs of `width` elements.
inline bool splits_into_packs(c10::IntArrayRef shape, c10::ArrayRef<PlannedOperand> operands,
                              std::size_t inputs, std::int64_t width) {
  // With one dimension the kernel handles a remainder.
  if (shape.size() > 1 && shape[0] % width != 0) return false;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const PlannedOperand& operand = operands[i];
    if (operand.reach != Reach::packed || (i < inputs && operand.strides[0] == 0)) continue;
    const auto element = static_cast<std::int64_t>(c10::elementSize(operand.dtype));
    std::uint64_t starts = operand.word | static_cast<std::uint64_t>(operand.step);
    for (std::size_t d = 1; d < shape.size(); ++d) {
      starts |= static_cast<std::uint64_t>(operand.strides[d]);
    }
    const auto misaligned = static_cast<std::uint64_t>(element * width) - 1;
    if (operand.strides[0] != element || (starts & misaligned) != 0) return false;
  }
  return true;
}

/// `shape` has the innermost dimension first, and at least one element. The first `inputs` of
/// `operands` are read and the others written. A thread gets at most `share` elements, a power of
/// two.
inline ElementwisePlan plan_elementwise(at::ScalarType common, c10::IntArrayRef shape,
                                        c10::ArrayRef<PlannedOperand> operands, std::size_t inputs,
                                        std::int64_t share = 64) {
  constexpr std::size_t pack_bytes = 16;  // The most that one instruction loads.
  std::size_t widest = 1;
  std::size_t streams = 0;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].is_tensor()) continue;
    if (i >= inputs || operands[i].strides[0] != 0)
      widest = std::max(widest, c10::elementSize(operands[i].dtype));
    streams += i < inputs ? 1 : 0;
  }
  auto width = std::min(share, static_cast<std::int64_t>(pack_bytes / widest));
  while (width > 1 && !splits_into_packs(shape, operands, inputs, width)) width /= 2;
  // Memory is saturated only with several loads in flight per thread. Many inputs provide them.
  const bool narrow_packs = static_cast<std::size_t>(width) * widest < pack_bytes;
  const std::int64_t unroll =
      std::min<std::int64_t>(share / width, (streams > 4 ? 1 : 2) * (narrow_packs ? 2 : 1));
  std::int64_t elements = 1;
  for (const std::int64_t size : shape) elements *= size;
  const std::int64_t packs = elements / width;
  const std::int64_t packs_per_block = elementwise_threads * unroll;

  ElementwisePlan plan;
  plan.blocks = std::max<std::int64_t>(1, (packs + packs_per_block - 1) / packs_per_block);
  plan.variant.common = common;
  plan.variant.rank = static_cast<std::uint8_t>(shape.size());
  plan.variant.width = static_cast<std::uint8_t>(width);
  plan.variant.unroll = static_cast<std::uint8_t>(unroll);
  plan.variant.wide = elements > INT32_MAX;

  const auto add = [&](auto word) { plan.words.push_back(static_cast<std::uint64_t>(word)); };
  add(packs);
  add(elements);
  for (std::size_t d = 0; d + 1 < shape.size(); ++d) {
    add(d == 0 ? shape[0] / width : shape[d]);
    add(reciprocal_of(plan.words.back()));
  }
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const PlannedOperand& operand = operands[i];
    const bool tensor = operand.is_tensor();
    const bool repeated = tensor && width > 1 && operand.strides[0] == 0;
    plan.variant.dtypes.at(i) = operand.dtype;
    plan.variant.reach.at(i) = repeated ? Reach::single : operand.reach;
    add(operand.word);
    for (std::size_t d = 0; d < shape.size(); ++d) add(tensor ? operand.strides[d] : 0);
  }
  return plan;
}

}  // namespace reprise::detail
