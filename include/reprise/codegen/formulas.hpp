#pragma once

// The formulas that terms apply, as CUDA source.

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/codegen/loop.hpp"
#include "reprise/torch/operators.hpp"

namespace reprise::detail {

/// The name of `dtype` in a kernel, or null if kernels do not support it.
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

inline constexpr std::string_view conversion =
    "template <class A> auto apply(A a) { return convert<";

/// Nothing can be merged across such a term.
inline bool is_conversion(const Term& term) {
  return term.formula.starts_with(conversion) && term.formula.ends_with(">(a); }");
}

/// Term `value` of `loop` as `dtype`.
inline std::uint32_t converted(Loop& loop, std::uint32_t value, at::ScalarType dtype) {
  if (loop.terms[value].dtype == dtype) return value;
  const std::string formula = c10::str(conversion, device_type_name(dtype), ">(a); }");
  return loop.add({Term::Kind::apply, dtype, View(), 0, intern(formula), {value}});
}

/// One of the results of an `Elementwise`, as `dtype`.
inline std::uint32_t picked(Loop& loop, std::uint32_t results, std::size_t index,
                            at::ScalarType dtype) {
  const std::string formula =
      c10::str(conversion, device_type_name(dtype), ">(a.values[", index, "]); }");
  return loop.add({Term::Kind::apply, dtype, View(), 0, intern(formula), {results}});
}

/// Whether a term may use the short forms in `rule_helpers`: its loop rounds otherwise than
/// libtorch anyway, and stores only numbers of 16 bits.
inline bool may_be_brief(const Loop& loop, const Term& term) {
  const auto rounds_otherwise = [](const Term& each) {
    return each.kind == Term::Kind::fold && each.order == 0;
  };
  const auto is_narrow = [](const Store& store) {
    return c10::isReducedFloatingType(store.view.dtype);
  };
  return (term.dtype == at::kFloat || c10::isReducedFloatingType(term.dtype)) &&
         std::ranges::any_of(loop.terms, rounds_otherwise) &&
         std::ranges::all_of(loop.stores, is_narrow);
}

/// The formulas of one kernel.
class Formulas {
 public:
  /// The expression for a term that applies one to variables `v0`, `v1` and so on. Each operator
  /// must round as it does alone, so a product is not merged with the next one's sum.
  [[nodiscard]] std::string call(const Loop& loop, const Term& term) {
    Formula formula{term.formula};
    if (loop.has(Term::Kind::fold)) formula.preamble = "using any_nan::highest, any_nan::lowest;\n";
    if (may_be_brief(loop, term))
      formula.preamble += "using brief::gelu, brief::gelu_tanh, brief::silu, brief::normalized;\n";
    const auto index = std::ranges::find(all_, formula) - all_.begin();
    if (index == std::ssize(all_)) all_.push_back(formula);
    std::string arguments;
    for (const std::uint32_t operand : term.operands) {
      const Term& given = loop.terms[operand];
      const bool computed =
          given.kind == Term::Kind::apply && !is_conversion(given) && !is_conversion(term);
      arguments += c10::str(arguments.empty() ? "" : ", ", computed ? "sealed(v" : "v", operand,
                            computed ? ", zero)" : "");
    }
    return c10::str("snippet::f", index, "::apply(", arguments, ")");
  }

  [[nodiscard]] std::string definitions() const {
    std::string text;
    for (std::size_t i = 0; i < all_.size(); ++i) {
      text += c10::str("namespace reprise::snippet::f", i, " {\n", all_[i].preamble, all_[i].text,
                       "\n}\n");
    }
    return text;
  }

 private:
  struct Formula {
    std::string_view text;
    /// It picks other forms of some of the `rule_helpers`.
    std::string preamble{};

    friend bool operator==(const Formula&, const Formula&) = default;
  };

  std::vector<Formula> all_;
};

}  // namespace reprise::detail
