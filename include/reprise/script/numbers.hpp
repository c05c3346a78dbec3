#pragma once

// A host number that changes between calls becomes an input of the graph. Its operator then gets a
// 0-dim tensor on the device instead, and has to give the same bits with that.

#include <ATen/ops/addcmul.h>
#include <ATen/ops/clamp.h>
#include <ATen/ops/scalar_tensor.h>

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "reprise/script/script.hpp"
#include "reprise/torch/operators.hpp"
#include "reprise/torch/process.hpp"

namespace reprise::detail {

struct HostNumber {
  std::uint64_t bits;
  bool is_integer;

  static HostNumber of(double value) { return {std::bit_cast<std::uint64_t>(value), false}; }
  static HostNumber of(std::int64_t value) { return {static_cast<std::uint64_t>(value), true}; }

  /// Nothing unless `value` is a real number, or a CPU tensor without dimensions that holds one.
  static std::optional<HostNumber> in(const c10::IValue& value, c10::Device device) {
    if (value.isDouble()) return of(value.toDouble());
    if (value.isInt()) return of(value.toInt());
    if (!value.isTensor()) return std::nullopt;
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined() || !is_host_value(tensor, device) || tensor.dim() != 0 ||
        tensor.requires_grad() || tensor.is_neg() || tensor._is_zerotensor()) {
      return std::nullopt;
    }
    const at::ScalarType dtype = tensor.scalar_type();
    if (dtype == at::kDouble) return of(*tensor.const_data_ptr<double>());
    if (dtype == at::kFloat) return of(double{*tensor.const_data_ptr<float>()});
    if (dtype == at::kLong) return of(*tensor.const_data_ptr<std::int64_t>());
    return std::nullopt;
  }

  [[nodiscard]] at::ScalarType dtype() const { return is_integer ? at::kLong : at::kDouble; }

  [[nodiscard]] at::Scalar scalar() const {
    return is_integer ? at::Scalar{static_cast<std::int64_t>(bits)}
                      : at::Scalar{std::bit_cast<double>(bits)};
  }
};

/// `number` in the form that the argument `like` has.
inline c10::IValue argument_like(const c10::IValue& like, const at::Scalar& number) {
  if (!like.isTensor()) return number;
  const Unrecorded unrecorded;
  at::Tensor tensor = at::scalar_tensor(number, like.toTensor().options());
  if (like.toTensor().unsafeGetTensorImpl()->is_wrapped_number())
    tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

/// The name of an `aten::` operator without its namespace, and without the underscore of one that
/// works in place.
inline std::string_view plain_name(const Callee& callee) {
  std::string_view name = callee.name();
  if (!name.starts_with("aten::")) return {};
  name.remove_prefix(6);
  if (name.ends_with('_')) name.remove_suffix(1);
  return name;
}

/// libtorch computes `addcmul` with another formula if its value is 1.
inline bool selects_formula(const Callee& callee, HostNumber number) {
  return number.scalar().toDouble() == 1 && plain_name(callee) == "addcmul";
}

/// Whether `call_with_device_numbers` could take the argument at `position` from the device.
inline bool may_become_input(const Callee& callee, c10::ArrayRef<c10::IValue> arguments,
                             std::size_t position, c10::Device device) {
  const std::optional<HostNumber> number = HostNumber::in(arguments[position], device);
  if (!number || selects_formula(callee, *number)) return false;
  if (callee.routine() != nullptr)
    return callee.routine()->takes_numbers && arguments[position].isDouble();

  const std::string_view name = plain_name(callee);
  const auto& parameters = callee.op()->schema().arguments();
  const std::string_view parameter = parameters[position].name();
  if (parameters.back().is_out()) return false;
  if (name == "full") return parameter == "fill_value" && !number->is_integer;
  if (position == 0 || !arguments[0].isTensor()) return false;

  const at::Tensor& self = arguments[0].toTensor();
  const bool is_real =
      is_any_of(c10::toString(self.scalar_type()), {"Float", "Double", "Half", "BFloat16"});
  if (is_host_value(self, device) || !(is_real || self.scalar_type() == at::kLong)) return false;
  const auto is_like_self = [&](std::size_t i) {
    return is_real && arguments[i].isTensor() && !is_host_value(arguments[i].toTensor(), device) &&
           arguments[i].toTensor().dtype() == self.dtype();
  };

  if (parameter == "other") {
    // A CPU tensor counts as a number only where it cannot widen the result.
    const c10::IValue& other = arguments[position];
    const bool is_number = !other.isTensor() || (is_real && self.dim() > 0) ||
                           other.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
    const bool has_factor =
        arguments.size() > 2 && !(arguments[2].isScalar() && arguments[2].toScalar().equal(1));
    return is_number && !has_factor &&
           is_any_of(name,
                     {"add", "sub", "rsub", "mul", "div", "gt", "ge", "lt", "le", "eq", "ne"});
  }
  if (!is_real || arguments[position].isTensor()) return false;
  // The default factor is an integer, and stands in almost every sum.
  if (parameter == "alpha")
    return is_any_of(name, {"add", "sub"}) && !number->is_integer && is_like_self(1);
  if (is_any_of(name, {"addcmul", "addcdiv"})) return is_like_self(1) && is_like_self(2);
  if (name == "lerp") return is_like_self(1);
  return is_any_of(name, {"fill", "clamp", "clamp_min", "clamp_max"}) ||
         (name == "full_like" && parameter == "fill_value");
}

/// Calls an operator whose arguments at `positions` have become 0-dim tensors on the GPU.
inline void call_with_device_numbers(const Callee& callee, Stack& stack,
                                     c10::ArrayRef<std::size_t> positions) {
  const std::string_view name = plain_name(callee);
  const at::Tensor number = stack[positions.front()].toTensor();
  const auto call_overload = [&](const char* overload) {
    c10::Dispatcher::singleton()
        .findSchemaOrThrow(std::string{callee.name()}.c_str(), overload)
        .callBoxed(stack);
  };

  if (name.starts_with("full")) {
    stack[positions.front()] = 0.0;
    callee.call(stack);
    stack.back().toTensor().fill_(number);
    return;
  }
  if (callee.routine() != nullptr ||
      callee.op()->schema().arguments()[positions.front()].name() == "other") {
    // torch/numbers.hpp has the rules by which such a tensor acts as a plain number.
    c10::impl::tls_set_dispatch_key_excluded(number_key, false);
    for (const std::size_t position : positions) make_number(stack[position].toTensor());
    return callee.routine() != nullptr ? callee.call(stack) : call_overload("Tensor");
  }
  if (name == "fill") return call_overload("Tensor");

  // libtorch's kernels compute these in a wider type, and round once.
  const at::Tensor self = stack[0].toTensor();
  const at::ScalarType wide = at::toOpMathType(self.scalar_type());
  const auto operand = [&](std::size_t i) {
    return stack[i].isTensor() ? stack[i].toTensor().to(wide)
                               : at::scalar_tensor(stack[i].toScalar(), self.options().dtype(wide));
  };
  const auto bound = [&](std::size_t i) {
    return stack[i].isNone() ? std::nullopt : std::optional{operand(i)};
  };
  at::Tensor result;
  if (name == "add") {
    result = at::addcmul(operand(0), operand(1), operand(2));
  } else if (name == "sub") {
    result = at::addcmul(operand(0), operand(1), operand(2).neg());
  } else if (name == "addcmul") {
    result = at::addcmul(operand(0), operand(1) * operand(2), operand(3));
  } else if (name == "addcdiv") {
    result = at::addcmul(operand(0), operand(1) / operand(2), operand(3));
  } else if (name == "lerp") {
    result = operand(0).lerp(operand(1), operand(2));
  } else if (name == "clamp") {
    result = at::clamp(operand(0), bound(1), bound(2));
  } else {
    result =
        name == "clamp_min" ? operand(0).clamp_min(operand(1)) : operand(0).clamp_max(operand(1));
  }
  result = result.to(self.scalar_type());
  stack = {callee.name().ends_with('_') ? self.copy_(result) : result};
}

}  // namespace reprise::detail
