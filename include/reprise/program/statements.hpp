#pragma once

// From one call of an operator to the loops that compute its results.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>

#include "reprise/program/attention_rule.hpp"
#include "reprise/program/batch_norm_rules.hpp"
#include "reprise/program/dropout_rule.hpp"
#include "reprise/program/index_rules.hpp"
#include "reprise/program/layout_rules.hpp"
#include "reprise/program/list_rules.hpp"
#include "reprise/program/pointwise.hpp"
#include "reprise/program/product_rules.hpp"
#include "reprise/program/reduction_rules.hpp"

namespace reprise::detail {

/// "add" for `aten::add` and `aten::add_`. The calls that the optimizer makes up begin with
/// `reprise::`.
inline std::string_view family_of(std::string_view name) {
  if (!name.starts_with("aten::") && !name.starts_with("reprise::")) return {};
  name.remove_prefix(name.find("::") + 2);
  return name.ends_with('_') ? name.substr(0, name.size() - 1) : name;
}

/// An operator that is not pointwise in its arguments, and in how many ways it may be computed.
struct LayoutRule {
  std::string_view name;
  Statements (*statements)(const Call&, std::size_t way);
  std::size_t ways = 1;
};

inline const LayoutRule* layout_rule(std::string_view family) {
  static constexpr LayoutRule rules[] = {
      // NOLINT(*-avoid-c-arrays)
      {"copy", copy_statements},
      {"cat", cat_statements},
      {"roll", roll_statements},
      {"upsample_nearest2d", upsample_statements},
      {"gather", gather_statements},
      {"index_select", gather_statements},
      {"index", index_statements},
      {"index_copy", scatter_statements},
      {"index_add", scatter_statements},
      {"scatter", scatter_statements},
      {"scatter_add", scatter_statements},
      {"scatter_reduce", scatter_statements},
      {"nll_loss_forward", row_loss_statements},
      {"nll_loss_backward", loss_backward_statements},
      {"native_dropout", dropout_statements, 2},
      {"cudnn_batch_norm", batch_norm_statements, 2},
      {"native_batch_norm", batch_norm_statements},
      {"_native_batch_norm_legit", batch_norm_statements},
  };
  const auto* found = std::find_if(std::begin(rules), std::end(rules),
                                   [&](const LayoutRule& rule) { return rule.name == family; });
  return found == std::end(rules) ? nullptr : found;
}

/// The rule of an operator that may add many numbers, whose order decides its bits. Or null.
inline const FoldRule* fold_rule(std::string_view family) {
  for (const std::span<const FoldRule> rules :
       {product_rules(), reduction_rules(), attention_rules(), batch_norm_rules(), list_rules()}) {
    const auto found = std::ranges::find(rules, family, &FoldRule::name);
    if (found != rules.end()) return &*found;
  }
  return nullptr;
}

/// The same, if this very call does add so.
inline const FoldRule* fold_rule(const Call& call) {
  const FoldRule* rule = fold_rule(family_of(call.name));
  return rule != nullptr && (rule->applies == nullptr || rule->applies(call)) ? rule : nullptr;
}

inline bool has_rule(std::string_view name) {
  const std::string_view family = family_of(name);
  const auto fits = [&](const Rule& rule) { return rule.name == family; };
  return layout_rule(family) != nullptr || std::ranges::any_of(pointwise_rules(), fits) ||
         fold_rule(family) != nullptr;
}

/// Notes that what `statements` compute comes from an operator of this `family`.
inline Statements attributed(Statements statements, std::string_view family) {
  while (family.starts_with('_')) family.remove_prefix(1);
  for (Loop& loop : statements) {
    for (Term& term : loop.terms) {
      if (!term.operands.empty()) term.origin = family;
    }
  }
  return statements;
}

/// Has the sums in float64 that give a result in float32 add in float32. What is done once for each
/// sum, such as a division, stays as it is.
inline void narrow_sums(Statements& statements) {
  for (Loop& loop : statements) {
    if (loop.stores.front().view.dtype == at::kDouble) continue;
    for (Term& term : loop.terms) {
      if (term.kind == Term::Kind::fold && term.dtype == at::kDouble) term.dtype = at::kFloat;
    }
  }
}

/// What `call` computes, by its `fold_rule`. Empty if that does not fit it.
inline Statements fold_statements(const Call& call) {
  const FoldRule* rule = fold_rule(call);
  if (rule == nullptr) return {};
  const auto suits = [&](const CallArgument& value) {
    const bool leads = &value == call.arguments.data() || &value == call.results.data();
    return std::ranges::all_of(value.tensors, [&](const Strided& tensor) {
      return device_type_name(tensor.dtype) != nullptr &&
             (!tensor.range().empty() || value.name == "reserveSpace") &&
             tensor.range().size() <= INT32_MAX &&
             (!leads || !rule->real || c10::isFloatingType(tensor.dtype));
    });
  };
  if (!std::ranges::all_of(call.arguments, suits) || !suits(call.results.at(0))) return {};
  Statements statements = rule->statements(call);
  const bool widens = call.habits.wide_sums && call.habits.order == 0;
  if (!widens && call.arguments[0].tensors.at(0).dtype != at::kDouble) narrow_sums(statements);
  for (Loop& loop : statements) {
    for (Term& term : loop.terms) {
      if (term.kind == Term::Kind::fold) term.order = call.habits.order;
    }
  }
  return attributed(std::move(statements), rule->name);
}

/// An `Elementwise` may write its first output over an input of its second, so all its outputs are
/// stores of one loop.
inline Statements elementwise_statements(const Call& call) {
  const auto outputs = std::find_if(call.arguments.begin(), call.arguments.end(), is_output);
  const auto used =
      std::find_if(outputs, call.arguments.end(), std::mem_fn(&CallArgument::is_tensor));
  if (used == call.arguments.end()) return {};
  Statement statement{used->tensors[0]};
  Term term{Term::Kind::apply, at::ScalarType::Undefined, {}, 0, call.formula};
  for (auto input = call.arguments.begin(); input != outputs; ++input) {
    term.operands.push_back(statement.operand(*input, call.compute));
  }
  const std::uint32_t results = statement.add(std::move(term));
  for (auto output = used; output != call.arguments.end(); ++output) {
    const auto index = static_cast<std::size_t>(output - outputs);
    if (output->is_tensor()) statement.store_result(output->tensors[0], results, index);
  }
  Statements statements;
  statement.finish(statements);
  return attributed(std::move(statements), "elementwise");
}

/// What `call` computes, by the `choice`th rule that fits it. Empty if there is none.
inline Statements statements_of(const Call& call, std::size_t choice) {
  const auto supported = [](const CallArgument& argument) {
    const auto known = [](const Strided& tensor) {
      return device_type_name(tensor.dtype) != nullptr;
    };
    return std::all_of(argument.tensors.begin(), argument.tensors.end(), known) &&
           !(argument.is_number() && argument.number().isComplex());
  };
  if (!std::all_of(call.arguments.begin(), call.arguments.end(), supported) ||
      !std::all_of(call.results.begin(), call.results.end(), supported)) {
    return {};
  }
  if (!call.formula.empty()) return choice == 0 ? elementwise_statements(call) : Statements{};
  if (call.results.empty() || !call.results[0].is_tensor()) return {};
  const std::string_view family = family_of(call.name);
  if (const LayoutRule* rule = layout_rule(family)) {
    return choice < rule->ways ? attributed(rule->statements(call, choice), rule->name)
                               : Statements{};
  }
  for (const Rule& rule : pointwise_rules()) {
    if (rule.name != family || call.results.size() != 1) continue;
    auto statements = apply_rule(rule, call);
    if (statements && choice-- == 0) return attributed(*std::move(statements), rule.name);
  }
  return {};
}

}  // namespace reprise::detail
