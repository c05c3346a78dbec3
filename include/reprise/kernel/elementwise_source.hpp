#pragma once

// One snippet becomes many kernels, one for each combination of dtypes and layout that it meets.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/codegen/dispatch.hpp"
#include "reprise/codegen/pointwise.hpp"
#include "reprise/kernel/snippet.hpp"

namespace reprise::detail {

// A derivative takes the inputs and a gradient per output, and gives a gradient per input.
static_assert(3 * max_snippet_operands <= max_kernel_operands);

inline const std::string& elementwise_kernel_name() {
  static const auto* const name = new std::string{"reprise_elementwise"};
  return *name;
}

/// The snippet as the formula of a `Term`, for inputs that are promoted to `common`.
/// `device_numbers` is as in `KernelVariant`.
inline std::string_view snippet_formula(const Snippet& snippet, at::ScalarType common,
                                        std::uint64_t device_numbers) {
  const at::ScalarType compute = compute_dtype(common);
  std::vector<std::string> parameters, types, given, converted;
  for (std::size_t i = 0; i < snippet.inputs.size(); ++i) {
    const at::ScalarType rounded_to = (device_numbers >> i & 1U) != 0 ? compute : common;
    parameters.push_back("reprise_compute " + snippet.inputs[i]);
    types.push_back(c10::str("class A", i));
    given.push_back(c10::str("A", i, " a", i));
    converted.push_back(c10::str("operand<", device_type_name(rounded_to), ">(a", i, ")"));
  }
  const std::string user_line = c10::str("\n#line 1 \"", snippet.label, "\"\n");
  // clang-format off
  return intern(c10::str(
      "using T = ", device_type_name(compute), ";\n"
      "using reprise_compute = T;\n"
      "constexpr Real<T> M_PI = 3.141592653589793, M_E = 2.718281828459045,\n"
      "    M_SQRT2 = 1.4142135623730951, M_SQRT1_2 = 0.7071067811865476, M_LN2 = 0.6931471805599453;",
      user_line,
      "__forceinline__ Results<T, ", snippet.outputs, "> reprise_evaluate(", c10::Join(", ", parameters), ") {",
      user_line, compute == at::kDouble ? snippet.body : snippet.float_body, "}\n"
      "#line 1 \"reprise\"\n"
      "template <", c10::Join(", ", types), "> auto apply(", c10::Join(", ", given), ") {\n"
      "  return reprise_evaluate(", c10::Join(", ", converted), ");\n"
      "}"));
  // clang-format on
}

inline std::string elementwise_source(const Snippet& snippet, const KernelVariant& variant) {
  const std::size_t inputs = snippet.inputs.size();
  Loop loop;
  Term call{Term::Kind::apply, at::ScalarType::Undefined};
  call.formula = snippet_formula(snippet, variant.common, variant.device_numbers);
  for (std::size_t i = 0; i < inputs; ++i) {
    call.operands.push_back(variant.reach.at(i) == Reach::number
                                ? loop.add({Term::Kind::number, compute_dtype(variant.common)})
                                : loop.add({Term::Kind::load, variant.dtypes.at(i)}));
  }
  const std::uint32_t results = loop.add(call);
  for (std::size_t i = 0; i < snippet.outputs; ++i) {
    loop.stores.push_back({View(), picked(loop, results, i, variant.dtypes.at(inputs + i))});
  }
  Formulas formulas;
  const PlannedLoop planned{
      {std::vector<std::uint64_t>(parameter_words(variant.rank, inputs + snippet.outputs))},
      "pointwise",
      describe_pointwise(loop, variant, formulas, /*starts_early=*/false)};
  return with_support(
      c10::str(pointwise_template, formulas.definitions(),
               dispatched({planned}, /*has_fixed_blocks=*/false).source,
               entry_point(elementwise_kernel_name(),
                           c10::str("__launch_bounds__(", elementwise_threads, ")"))));
}

}  // namespace reprise::detail
