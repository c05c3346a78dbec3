#pragma once

// The tensor of a `Value` has to act as the plain number would, although it lies on the device.
// libtorch treats a number and a 0-dim tensor differently in three ways:
//
// - A number does not widen the dtype of a result.
// - With 16-bit tensors, arithmetic takes a number in float32, but first rounds a tensor to 16
// bits.
// - On a GPU, a division by a number is a multiplication by its reciprocal.
//
// So that tensor carries a dispatch key, whose fallback spells these rules out with ordinary
// operators. The key lies above the recorder's, so eager calls and graphs have the same operators.

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <span>
#include <string_view>

#include "reprise/torch/operands.hpp"
#include "reprise/torch/operators.hpp"

namespace reprise::detail {

inline constexpr c10::DispatchKey number_key = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// A view of a number inherits its key, but counts as a number only while it has no dimensions.
inline bool is_number(const at::Tensor& tensor) {
  return tensor.defined() && tensor.key_set().has(number_key) && tensor.dim() == 0;
}

inline void add_number_key(const at::Tensor& tensor) {
  struct Access : c10::TensorImpl {
    static auto keys() { return &Access::key_set_; }
  };
  c10::DispatchKeySet& keys = tensor.unsafeGetTensorImpl()->*Access::keys();
  if (!keys.has(number_key)) keys = keys.add(number_key);
}

/// Adds `tensor` to the operands whose common dtype is wanted. Of a number only the kind counts.
inline at::native::ResultTypeState with_operand(const at::native::ResultTypeState& state,
                                                const at::Tensor& tensor) {
  if (!is_number(tensor) || tensor.is_complex())
    return at::native::update_result_type_state(tensor, state);
  const at::Scalar kind = tensor.is_floating_point()    ? at::Scalar{1.0}
                          : tensor.dtype() == at::kBool ? at::Scalar{true}
                                                        : at::Scalar{1};
  return at::native::update_result_type_state(kind, state);
}

/// One call of an operator that has a number among its arguments.
class CallWithNumber {
 public:
  CallWithNumber(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack)
      : op_(&op),
        keys_(keys & c10::DispatchKeySet{c10::DispatchKeySet::FULL_AFTER, number_key}),
        stack_(&stack),
        base_(stack.size() - op.schema().arguments().size()),
        name_(op.schema().name()) {
    if (name_.ends_with('_')) name_.remove_suffix(1);
  }

  void run() {
    const std::span<c10::IValue> arguments = std::span{*stack_}.subspan(base_);
    bool any_tensor = false;
    for_each_tensor_of(
        c10::ArrayRef<c10::IValue>(*stack_).slice(base_), [&](const at::Tensor& tensor) {
          any_tensor |= !is_number(tensor) && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
        });
    if (!any_tensor) return run_on_numbers();
    if (std::ranges::none_of(arguments, holds_number) || !promotes())
      return op_->redispatchBoxed(keys_, stack_);

    const at::ScalarType result = promoted(arguments, /*as_numbers=*/true);
    if (is_arithmetic_on_device(arguments) && replace_arithmetic(arguments, result)) return;
    if (result != promoted(arguments, /*as_numbers=*/false)) {
      for (c10::IValue& argument : arguments) {
        if (holds_number(argument)) argument = argument.toTensor().to(result);
      }
    }
    op_->redispatchBoxed(keys_, stack_);
  }

 private:
  static bool holds_number(const c10::IValue& value) {
    return value.isTensor() && is_number(value.toTensor());
  }

  [[nodiscard]] bool is_division() const { return name_ == "aten::div"; }

  /// Whether the operator converts its operands to a common dtype. A number that it writes to has
  /// to keep its own.
  [[nodiscard]] bool promotes() const {
    const auto& parameters = op_->schema().arguments();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i].alias_info() != nullptr && holds_number((*stack_)[base_ + i])) return false;
    }
    return is_any_of(name_, {"aten::floor_divide", "aten::rsub", "aten::where", "aten::lerp"}) ||
           (op_->hasTag(at::Tag::pointwise) && name_ != "aten::masked_fill");
  }

  /// What is computed from numbers alone, such as `1 - beta`, is a number again.
  void run_on_numbers() {
    op_->redispatchBoxed(keys_, stack_);
    for_each_tensor_of(c10::ArrayRef<c10::IValue>(*stack_).slice(base_),
                       [](const at::Tensor& made) {
                         if (made.dim() == 0 && !c10::isReducedFloatingType(made.scalar_type()))
                           add_number_key(made);
                       });
  }

  [[nodiscard]] at::ScalarType promoted(std::span<const c10::IValue> arguments,
                                        bool as_numbers) const {
    at::native::ResultTypeState state;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (!arguments[i].isTensor() || op_->schema().arguments()[i].is_out()) continue;
      const at::Tensor& tensor = arguments[i].toTensor();
      state = as_numbers ? with_operand(state, tensor)
                         : at::native::update_result_type_state(tensor, state);
    }
    return at::native::result_type(state);
  }

  /// libtorch's kernels take a number from the host as it is. In `number - x` and `number / x`,
  /// libtorch's C++ operators round a plain number too.
  [[nodiscard]] bool is_arithmetic_on_device(std::span<const c10::IValue> arguments) const {
    const bool commutes = is_any_of(name_, {"aten::add", "aten::mul"});
    if (!commutes && !is_any_of(name_, {"aten::sub", "aten::rsub", "aten::div",
                                        "aten::floor_divide", "aten::lerp"})) {
      return false;
    }
    const auto on_host = [](const c10::IValue& x) {
      return x.isTensor() && !x.toTensor().is_cuda();
    };
    return std::ranges::none_of(arguments, on_host) && arguments[1].isTensor() &&
           (commutes || !holds_number(arguments[0]));
  }

  /// Computes in the dtype that libtorch's kernel would, and rounds only the result. False if the
  /// operator does that by itself.
  bool replace_arithmetic(std::span<c10::IValue> arguments, at::ScalarType result) {
    const bool true_division = is_division() && (arguments.size() < 3 || !arguments[2].isString());
    if (true_division && c10::isIntegralType(result, /*includeBool=*/true))
      result = c10::get_default_dtype_as_scalartype();
    if (!c10::isReducedFloatingType(result) && !(true_division && c10::isFloatingType(result)))
      return false;

    const c10::FunctionSchema& schema = op_->schema();
    const bool has_out = schema.arguments().back().is_out();
    const at::Tensor target = has_out               ? arguments.back().toTensor()
                              : schema.is_mutable() ? arguments[0].toTensor()
                                                    : at::Tensor{};
    if (target.defined() && !c10::canCast(result, target.scalar_type())) return false;

    const at::ScalarType wide = at::toOpMathType(result);
    const auto operand = [&](std::size_t i) {
      const at::Tensor& given = arguments[i].toTensor();
      const at::Tensor rounded = is_number(given) ? given : given.to(result);
      return rounded.to(wide);
    };
    // A widened number is still one, and would come back here.
    const c10::impl::ExcludeDispatchKeyGuard ordinary{number_key};
    at::Tensor value;
    if (true_division) {
      value = operand(0) * arguments[1].toTensor().to(at::kDouble).reciprocal().to(wide);
    } else if (is_division()) {
      value = operand(0).div(operand(1), arguments[2].toStringView());
    } else if (name_ == "aten::floor_divide") {
      value = operand(0).floor_divide(operand(1));
    } else if (name_ == "aten::mul") {
      value = operand(0) * operand(1);
    } else if (name_ == "aten::lerp") {
      value = arguments[2].isTensor() ? operand(0).lerp(operand(1), operand(2))
                                      : operand(0).lerp(operand(1), arguments[2].toScalar());
    } else if (name_ == "aten::rsub") {
      value = operand(1).sub(operand(0), arguments[2].toScalar());
    } else if (name_ == "aten::sub") {
      value = operand(0).sub(operand(1), arguments[2].toScalar());
    } else {
      value = operand(0).add(operand(1), arguments[2].toScalar());
    }
    value = value.to(result);
    if (has_out && target.sizes() != value.sizes()) target.resize_(value.sizes());
    stack_->resize(base_);
    stack_->emplace_back(target.defined() ? target.copy_(value) : value);
    return true;
  }

  const c10::OperatorHandle* op_;
  c10::DispatchKeySet keys_;
  Stack* stack_;
  /// Where its arguments begin in the stack.
  std::size_t base_;
  /// Without the underscore of an operator that works in place.
  std::string_view name_;
};

inline void call_with_number(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                             Stack* stack) {
  CallWithNumber{op, keys, *stack}.run();
}

}  // namespace reprise::detail
