#pragma once

// From one call of an operator to the loops that compute its results.

#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/WrapDimMinimal.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/program/rules.hpp"
#include "reprise/program/source.hpp"
#include "reprise/trace/call.hpp"

namespace reprise::detail {

/// Builds the loop that stores each element of one tensor.
class Statement {
 public:
  explicit Statement(const Strided& out)
      : loop_{Shape(out.sizes.rbegin(), out.sizes.rend())}, out_(view_of(out)) {}

  /// Broadcasts as libtorch does.
  std::uint32_t load(const Strided& tensor) {
    return loop_.add({Term::Kind::load, tensor.dtype, view_of(tensor)});
  }

  std::uint32_t number(const at::Scalar& value, at::ScalarType compute) {
    return loop_.add({Term::Kind::number, compute, {}, number_bits(value, compute)});
  }

  std::uint32_t operand(const CallArgument& argument, at::ScalarType compute) {
    return argument.is_tensor() ? load(argument.tensors[0]) : number(argument.number(), compute);
  }

  using Named = std::vector<std::pair<std::string_view, std::uint32_t>>;

  /// `expression` is as in a `Rule`.
  std::uint32_t apply(std::string_view expression, at::ScalarType dtype, const Named& operands) {
    Term term{Term::Kind::apply, dtype};
    std::string types;
    std::string parameters;
    std::string names;
    for (const auto& [name, index] : operands) {
      const std::size_t i = term.operands.size();
      types += c10::str(", class A", i);
      parameters += c10::str(i == 0 ? "A" : ", A", i, " a", i);
      names += c10::str("  const M ", name, " = operand<T>(a", i, ");\n  const T ", name,
                        "_ = stored<T>(a", i, ");\n");
      term.operands.push_back(index);
    }
    term.formula = intern(c10::str(
        "using T = ", device_type_name(dtype),
        ";\nusing M = ", device_type_name(compute_dtype(dtype)),
        ";\ninline M r(M x) { return operand<T>(x); }\ntemplate <int = 0", types, "> T apply(",
        parameters, ") {\n", names, "  return convert<T>(", expression, ");\n}"));
    return loop_.add(std::move(term));
  }

  std::uint32_t add(Term term) { return loop_.add(std::move(term)); }

  /// Stores one of the `results` of an `Elementwise`.
  void store_result(const Strided& to, std::uint32_t results, std::size_t index) {
    loop_.stores.push_back({view_of(to), picked(loop_, results, index, to.dtype)});
  }

  /// Adds the loop to `statements`, unless it has no elements.
  void finish(std::vector<Loop>& statements) {
    if (loop_.elements() == 0) return;
    normalize(loop_);
    statements.push_back(std::move(loop_));
  }

  /// Stores `value` in the tensor that the loop is over, and finishes.
  void store(std::uint32_t value, std::vector<Loop>& statements) {
    loop_.stores.push_back({out_, converted(loop_, value, out_.dtype)});
    finish(statements);
  }

  /// As `store`, but that tensor is the first of `choices`, which are `step` elements apart, and
  /// the one element of `index` says which is meant.
  void store_at(std::uint32_t value, const Strided& index, std::int64_t choices, std::int64_t step,
                std::vector<Loop>& statements) {
    const std::uint32_t chosen = load(index);
    loop_.terms[chosen].is_index = true;
    out_.choices = choices;
    out_.step = step * out_.item();
    const std::uint32_t shift = apply(
        "(assert(0 <= index && index < size && \"index out of bounds\"), index * step)", at::kLong,
        {{"index", chosen},
         {"size", number(choices, at::kLong)},
         {"step", number(out_.step, at::kLong)}});
    loop_.stores.push_back({.view = out_, .term = value, .shift = shift});
    finish(statements);
  }

 private:
  [[nodiscard]] View view_of(const Strided& tensor) const {
    View view{tensor.address, tensor.dtype, Shape(loop_.shape.size(), 0), tensor.storage};
    const std::size_t rank = tensor.sizes.size();
    for (std::size_t d = 0; d < std::min(rank, loop_.shape.size()); ++d) {
      if (tensor.sizes[rank - 1 - d] > 1)
        view.strides[d] = tensor.strides[rank - 1 - d] * view.item();
    }
    return view;
  }

  Loop loop_;
  View out_;
};

using Statements = std::vector<Loop>;

/// "add" for `aten::add` and `aten::add_`.
inline std::string_view family_of(std::string_view name) {
  constexpr std::string_view aten = "aten::";
  if (!name.starts_with(aten)) return {};
  name.remove_prefix(aten.size());
  return name.ends_with('_') ? name.substr(0, name.size() - 1) : name;
}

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

inline void add_copy(Statements& statements, const Strided& to, const Strided& from) {
  Statement statement{to};
  statement.store(statement.load(from), statements);
}

inline Statements copy_statements(const Call& call, std::size_t /*way*/) {
  Statements statements;
  const CallArgument& source = *call.find("src");
  if (source.is_tensor()) add_copy(statements, call.results[0].tensors[0], source.tensors[0]);
  return statements;
}

inline Statements cat_statements(const Call& call, std::size_t /*way*/) {
  const Strided& out = call.results[0].tensors[0];
  const c10::IValue& given = call.find("dim")->host;
  if (!given.isInt()) return {};
  const auto dim =
      static_cast<std::size_t>(c10::maybe_wrap_dim(given.toInt(), std::ssize(out.sizes)));
  Statements statements;
  std::int64_t start = 0;
  for (const Strided& part : call.find("tensors")->tensors) {
    if (part.range().empty()) continue;
    add_copy(statements, out.narrow(dim, start, part.sizes[dim]), part);
    start += part.sizes[dim];
  }
  return statements;
}

/// libtorch rolls several dimensions one after another.
inline Statements roll_statements(const Call& call, std::size_t /*way*/) {
  const Strided& out = call.results[0].tensors[0];
  const Strided& in = call.find("self")->tensors.at(0);
  const at::DimVector dims = call.find("dims")->host.toDimVector();
  if (dims.size() != 1 || in.sizes.empty()) return {};
  const auto dim = static_cast<std::size_t>(c10::maybe_wrap_dim(dims[0], std::ssize(in.sizes)));
  const std::int64_t size = in.sizes[dim];
  const std::int64_t shift = ((call.find("shifts")->host.toDimVector()[0] % size) + size) % size;
  Statements statements;
  add_copy(statements, out.narrow(dim, shift, size - shift), in.narrow(dim, 0, size - shift));
  add_copy(statements, out.narrow(dim, 0, shift), in.narrow(dim, size - shift, shift));
  return statements;
}

/// With one index, as when a step adds to a cache.
inline Statements index_copy_statements(const Call& call, std::size_t /*way*/) {
  const Strided& out = call.results[0].tensors[0];
  const Strided& index = call.find("index")->tensors.at(0);
  const Strided& source = call.find("source")->tensors.at(0);
  if (!call.name.ends_with('_') || c10::multiply_integers(index.sizes) != 1 ||
      source.sizes.empty() || source.sizes.size() != out.sizes.size()) {
    return {};
  }
  const auto dim = static_cast<std::size_t>(
      c10::maybe_wrap_dim(call.find("dim")->host.toInt(), std::ssize(out.sizes)));
  if (out.sizes[dim] < 2) return {};
  Statements statements;
  Statement statement{out.narrow(dim, 0, 1)};
  statement.store_at(statement.load(source), index, out.sizes[dim], out.strides[dim], statements);
  return statements;
}

/// In evaluation mode. cuDNN rounds one way where the channels are innermost, and another way
/// elsewhere; `way` 1 is the less likely of the two.
inline Statements batch_norm_statements(const Call& call, std::size_t way) {
  const CallArgument* training = call.find("training");
  const CallArgument* mean = call.find("running_mean");
  if (training == nullptr || training->host.toBool() || mean == nullptr || !mean->is_tensor())
    return {};
  const Strided& in = call.find("input")->tensors.at(0);
  const Strided& variance = call.find("running_var")->tensors.at(0);
  const at::ScalarType compute = compute_dtype(in.dtype);
  const bool cudnn = call.name.find("cudnn") != std::string_view::npos;
  const auto inverse_deviation = [&](Statement& statement, const Strided& of) {
    const at::Scalar eps = call.find(cudnn ? "epsilon" : "eps")->number();
    return statement.apply("rsqrt(var + eps)", compute,
                           {{"var", statement.load(of)}, {"eps", statement.number(eps, compute)}});
  };

  Statements statements;
  if (const Strided& saved = call.results.at(2).tensors.at(0); !saved.range().empty()) {
    add_copy(statements, call.results[1].tensors.at(0), mean->tensors[0]);
    Statement statement{saved};
    statement.store(inverse_deviation(statement, variance), statements);
  }
  Statement statement{call.results[0].tensors[0]};
  const auto by_channel = [&](Strided tensor) {
    tensor.sizes.resize(in.sizes.size() - 1, 1);
    tensor.strides.resize(in.sizes.size() - 1, 1);
    return tensor;
  };
  const auto parameter = [&](std::string_view name, int otherwise) {
    const CallArgument& given = *call.find(name);
    return given.is_tensor() ? statement.load(by_channel(given.tensors[0]))
                             : statement.number(otherwise, compute);
  };
  const bool channels_last = in.sizes.size() > 3 && in.strides[1] == 1 && in.strides.back() > 1;
  // Adding zero takes the sign off a zero.
  const std::string_view formula =
      !cudnn                        ? "mad(scale * (x - mean), inverse, bias)"
      : channels_last == (way == 0) ? "mad(x, scale * inverse, mad(-mean * scale, inverse, bias))"
                                    : "mad(scale * (x - mean), inverse, bias) + 0";
  const std::uint32_t value =
      statement.apply(formula, compute,
                      {{"x", statement.load(in)},
                       {"mean", parameter("running_mean", 0)},
                       {"scale", parameter("weight", 1)},
                       {"bias", parameter("bias", 0)},
                       {"inverse", inverse_deviation(statement, by_channel(variance))}});
  statement.store(value, statements);
  return statements;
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
      {"index_copy", index_copy_statements},
      {"cudnn_batch_norm", batch_norm_statements, 2},
      {"native_batch_norm", batch_norm_statements},
      {"_native_batch_norm_legit", batch_norm_statements},
  };
  const auto* found = std::find_if(std::begin(rules), std::end(rules),
                                   [&](const LayoutRule& rule) { return rule.name == family; });
  return found == std::end(rules) ? nullptr : found;
}

inline bool has_rule(std::string_view name) {
  const std::string_view family = family_of(name);
  const auto fits = [&](const Rule& rule) { return rule.name == family; };
  return layout_rule(family) != nullptr || std::ranges::any_of(pointwise_rules(), fits);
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
  return statements;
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
    return choice < rule->ways ? rule->statements(call, choice) : Statements{};
  }
  for (const Rule& rule : pointwise_rules()) {
    if (rule.name != family || call.results.size() != 1) continue;
    auto statements = apply_rule(rule, call);
    if (statements && choice-- == 0) return *std::move(statements);
  }
  return {};
}

}  // namespace reprise::detail
