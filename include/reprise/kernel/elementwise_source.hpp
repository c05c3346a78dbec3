#pragma once

// One snippet becomes many kernels, one for each combination of dtypes and layout that it meets.

#include <c10/core/ScalarType.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "reprise/kernel/elementwise_device.hpp"
#include "reprise/kernel/snippet.hpp"

namespace reprise::detail {

/// A derivative takes the inputs and a gradient per output, and gives a gradient per input.
inline constexpr std::size_t max_kernel_operands = 3 * max_snippet_operands;
inline constexpr int elementwise_threads = 128;

/// How a thread reaches an operand. `elementwise_loop` has the same enumerators.
enum class Reach : std::uint8_t {
  packed,  ///< `width` neighbours in one load or store.
  single,  ///< One element, which stands for the whole pack.
  number,
  unused,
};

/// All that a kernel's code depends on besides the snippet. Sizes, strides and the values of
/// numbers are parameters.
struct KernelVariant {
  /// The dtype that the inputs are promoted to.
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

  friend bool operator==(const KernelVariant&, const KernelVariant&) = default;
};

/// The name of `dtype` in a kernel, or null if Elementwise does not support it.
inline const char* device_type_name(at::ScalarType dtype) {
  switch (dtype) {
#define REPRISE_DEVICE_TYPE(dtype, name) \
  case at::ScalarType::dtype:            \
    return #name;
    REPRISE_DEVICE_TYPE(Bool, bool)
    REPRISE_DEVICE_TYPE(Char, int8_t)
    REPRISE_DEVICE_TYPE(Short, int16_t)
    REPRISE_DEVICE_TYPE(Int, int32_t)
    REPRISE_DEVICE_TYPE(Long, int64_t)
    REPRISE_DEVICE_TYPE(Byte, uint8_t)
    REPRISE_DEVICE_TYPE(UInt16, uint16_t)
    REPRISE_DEVICE_TYPE(UInt32, uint32_t)
    REPRISE_DEVICE_TYPE(UInt64, uint64_t)
    REPRISE_DEVICE_TYPE(Half, Half)
    REPRISE_DEVICE_TYPE(BFloat16, BFloat16)
    REPRISE_DEVICE_TYPE(Float, float)
    REPRISE_DEVICE_TYPE(Double, double)
#undef REPRISE_DEVICE_TYPE
    default:
      return nullptr;
  }
}

/// The dtype that a snippet computes in.
inline at::ScalarType compute_dtype(at::ScalarType common) {
  return common == at::kHalf || common == at::kBFloat16 ? at::kFloat : common;
}

inline const std::string& elementwise_kernel_name() {
  static const auto* const name = new std::string{"reprise_elementwise"};
  return *name;
}

inline std::string elementwise_source(const Snippet& snippet, const KernelVariant& variant) {
  const std::size_t inputs = snippet.inputs.size();
  const std::size_t operands = inputs + snippet.outputs;
  const at::ScalarType compute = compute_dtype(variant.common);
  const auto list = [&](std::size_t first, std::size_t end) {
    constexpr std::array reach_names{"packed", "single", "number", "unused"};
    std::string text = "List<";
    for (std::size_t i = first; i < end; ++i) {
      text += c10::str(i == first ? "" : ", ", "Operand<", i, ", ",
                       device_type_name(variant.dtypes.at(i)), ", ",
                       reach_names.at(static_cast<std::size_t>(variant.reach.at(i))), ">");
    }
    return text + ">";
  };
  std::string parameters;
  for (const std::string& name : snippet.inputs) {
    parameters += (parameters.empty() ? "reprise::Compute " : ", reprise::Compute ") + name;
  }
  const std::string user_line = c10::str("\n#line 1 \"", snippet.label, "\"\n");
  const std::size_t rank = variant.rank;

  // clang-format off
  return c10::str(
      "#line 1 \"reprise\"", elementwise_prelude,
      "namespace reprise {\n"
      "using Compute = ", device_type_name(compute), ";\n"
      "using Common = ", device_type_name(variant.common), ";\n"
      "using Index = ", variant.wide ? "uint64_t" : "uint32_t", ";\n"
      "constexpr int inputs = ", inputs, ", outputs = ", snippet.outputs, ", rank = ", rank,
      ", threads = ", elementwise_threads, ", words = ", (2 * rank) + (operands * (rank + 1)), ";",
      elementwise_results,
      "namespace snippet {", user_line,
      "__forceinline__ Results reprise_evaluate(", parameters, ") {", user_line,
      compute == at::kDouble ? snippet.body : snippet.float_body, "}\n}\n"
      "#line 1 \"reprise\"", elementwise_loop,
      "}\n"
      "extern \"C\" __global__ void __launch_bounds__(reprise::threads) ",
      elementwise_kernel_name(), "(const __grid_constant__ reprise::Parameters p) {\n"
      "  using namespace reprise;\n"
      "  run_block<", int{variant.width}, ", ", int{variant.unroll}, ", ", list(0, inputs), ", ",
      list(inputs, operands), ">(p);\n"
      "}\n");
  // clang-format on
}

}  // namespace reprise::detail
