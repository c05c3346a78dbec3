#pragma once

// Which of the pointwise rules fits a call, and the statement that it gives.

#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "reprise/program/rules.hpp"
#include "reprise/program/statement.hpp"

namespace reprise::detail {

/// Whether `text` has `name` as a whole word, or with an underscore after it.
inline bool mentions(std::string_view text, std::string_view name) {
  const auto is_letter = [&](std::size_t i) {
    return i < text.size() &&
           (std::isalnum(static_cast<unsigned char>(text[i])) != 0 || text[i] == '_');
  };
  for (auto at = text.find(name); at != std::string_view::npos; at = text.find(name, at + 1)) {
    const std::size_t end = at + name.size();
    if (!is_letter(at - 1) && !is_letter(text.substr(end).starts_with('_') ? end + 1 : end))
      return true;
  }
  return false;
}

inline bool is_output(const CallArgument& argument) {
  return is_any_of(argument.name, {"out", "grad_input"});
}

/// What libtorch promotes the operands of a pointwise call to.
inline at::ScalarType promoted_dtype(const Call& call) {
  at::native::ResultTypeState state;
  for (const CallArgument& argument : call.arguments) {
    if (argument.is_tensor() && argument.tensors[0].wrapped) {
      const bool floating = c10::isFloatingType(argument.tensors[0].dtype);
      state =
          at::native::update_result_type_state(floating ? at::Scalar{1.0} : at::Scalar{1}, state);
    } else if (argument.is_tensor() && !is_output(argument)) {
      const Strided& tensor = argument.tensors[0];
      at::ScalarType& slot = tensor.sizes.empty() ? state.zeroResult : state.dimResult;
      slot =
          slot == at::ScalarType::Undefined ? tensor.dtype : c10::promoteTypes(slot, tensor.dtype);
    } else if (argument.host.isTensor() && argument.name != "value") {
      state = at::native::update_result_type_state(argument.host.toTensor(), state);
    } else if (argument.is_number() &&
               is_any_of(argument.name, {"other", "exponent", "min", "max"})) {
      state = at::native::update_result_type_state(argument.number(), state);
    }
  }
  return at::native::result_type(state);
}

/// Whether one condition of a rule holds. It may change `dtype`.
inline bool holds(std::string_view condition, const Call& call, at::ScalarType& dtype) {
  const std::string_view key = condition.substr(0, condition.find('='));
  const std::string_view wanted = condition.substr(key.size() + 1);
  if (key == "T") {
    const bool floating = c10::isFloatingType(dtype);
    if (wanted == "real" && !floating) dtype = c10::get_default_dtype_as_scalartype();
    return wanted == "real" || (wanted == "float" && floating) ||
           (wanted == "wide" && floating && c10::elementSize(dtype) > 2) ||
           (wanted == "int" && c10::isIntegralType(dtype, false)) ||
           (wanted == "bool" && dtype == at::kBool);
  }
  const CallArgument* argument = call.find(key);
  if (argument == nullptr || wanted == "*") return argument != nullptr;
  if (argument->host.isString()) return argument->host.toStringView() == wanted;
  if (!argument->is_number()) return wanted == "tensor" && argument->is_tensor();
  if (wanted == "number" || wanted == "tensor") return wanted == "number";
  // libtorch compares the exact number, which a short text would not show.
  const double number = argument->number().toDouble();
  return c10::str(number) == wanted && number * 2 == static_cast<double>(std::lround(number * 2));
}

/// The statement that `rule` gives for `call`, if it fits.
inline std::optional<Statements> apply_rule(const Rule& rule, const Call& call) {
  at::ScalarType dtype = promoted_dtype(call);
  for (std::string_view rest = rule.when; !rest.empty();) {
    const std::string_view condition = rest.substr(0, rest.find(' '));
    if (!holds(condition, call, dtype)) return std::nullopt;
    rest.remove_prefix(std::min(rest.size(), condition.size() + 1));
  }
  if (device_type_name(dtype) == nullptr) return std::nullopt;

  const at::ScalarType compute = compute_dtype(dtype);
  Statement statement{call.results[0].tensors[0]};
  Statement::Named operands;
  for (const CallArgument& argument : call.arguments) {
    const std::string inverse = c10::str(argument.name, "_inverse");
    if (mentions(rule.formula, inverse)) {
      operands.emplace_back(intern(inverse),
                            statement.number(1 / argument.number().toDouble(), compute));
    } else if (mentions(rule.formula, argument.name)) {
      if (!argument.is_tensor() && !argument.is_number()) return std::nullopt;
      operands.emplace_back(argument.name, statement.operand(argument, compute));
    } else if (!argument.is_none() && !is_output(argument) && !mentions(rule.when, argument.name)) {
      return std::nullopt;
    }
  }
  Statements statements;
  statement.store(statement.apply(rule.formula, dtype, operands), statements);
  return statements;
}

}  // namespace reprise::detail
