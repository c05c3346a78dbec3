#pragma once

// A snippet that is known to compile, and one call of it: checks, type promotion and the launch.

#include <ATen/core/Tensor.h>
#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/Scalar.h>

#include <algorithm>
#include <atomic>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/codegen/templates/formulas.hpp"
#include "reprise/core/once.hpp"
#include "reprise/core/result.hpp"
#include "reprise/kernel/backend.hpp"
#include "reprise/kernel/checks.hpp"
#include "reprise/kernel/elementwise.hpp"
#include "reprise/kernel/elementwise_layout.hpp"
#include "reprise/kernel/elementwise_source.hpp"
#include "reprise/kernel/snippet.hpp"
#include "reprise/torch/interceptor.hpp"
#include "reprise/torch/numbers.hpp"
#include "reprise/torch/write_watch.hpp"
#include "reprise/trace/call.hpp"

namespace reprise::detail {

using OutputSet = std::bitset<max_snippet_operands>;

class ElementwiseProgram {
 public:
  /// Throws `compile_failed` unless the snippet compiles for floats or for integers.
  ElementwiseProgram(Snippet snippet, std::string name, std::vector<at::ScalarType> output_dtypes)
      : snippet_(std::move(snippet)),
        name_(std::move(name)),
        output_dtypes_(std::move(output_dtypes)) {
    if (!output_dtypes_.empty() && output_dtypes_.size() != snippet_.outputs) {
      raise(Errc::invalid_argument, "`output_dtypes` has ", output_dtypes_.size(),
            " entries but the snippet has ", snippet_.outputs, " outputs; give one for each");
    }
    for (const at::ScalarType dtype : output_dtypes_) {
      check_dtype(dtype, [] { return std::string{"an entry of `output_dtypes`"}; });
    }
    if (const auto error = obstacle_for(at::kFloat); error && obstacle_for(at::kLong)) {
      throw Exception{*error};
    }
  }

  [[nodiscard]] const Snippet& snippet() const noexcept { return snippet_; }
  [[nodiscard]] const std::string& name() const noexcept { return name_; }

  [[nodiscard]] std::string input_name(std::size_t i) const {
    return c10::str("input `", snippet_.inputs[i], "` of ", name_);
  }

  /// Enqueues the kernel and gives the outputs: `given`, or new tensors if that is empty. Those in
  /// `skipped` stay undefined. Autograd is not told, except of the writes.
  Tensors run(c10::ArrayRef<ElementwiseInput> inputs, at::TensorList given,
              OutputSet skipped = {}) const {
    static constexpr Routine routine{
        .name = "reprise::Elementwise", .run = &run_boxed, .takes_numbers = true};
    const auto is_on_cpu = [](const ElementwiseInput& input) {
      return input.tensor.defined() && input.tensor.is_cpu();
    };
    Tensors outputs;
    if (is_taken(routine) && std::ranges::none_of(inputs, is_on_cpu)) {
      Stack stack{static_cast<std::int64_t>(address_of(this)),
                  static_cast<std::int64_t>(skipped.to_ullong())};
      for (const auto& [tensor, number] : inputs)
        stack.push_back(number ? c10::IValue{*number} : c10::IValue{tensor});
      stack.insert(stack.end(), given.begin(), given.end());
      call_routine(routine, stack);
      for (c10::IValue& result : stack) outputs.push_back(std::move(result).toTensor());
    } else {
      outputs = enqueue(inputs, given, skipped);
    }
    for (const at::Tensor& output : given) {
      if (output.defined()) output.unsafeGetTensorImpl()->bump_version();
    }
    return outputs;
  }

  /// As `run`, but it tells autograd nothing.
  Tensors enqueue(c10::ArrayRef<ElementwiseInput> inputs, at::TensorList given,
                  OutputSet skipped) const {
    CallOperands operands;
    c10::DeviceIndex device = -1;
    const at::ScalarType common = add_inputs(operands, inputs, device);
    add_outputs(operands, common, given, skipped, device);
    if (device < 0) {
      require_cuda(name_);
      raise(Errc::invalid_argument, "no input of ", name_,
            " is on a CUDA device, so its result has no place; pass one as a CUDA tensor");
    }
    const at::DimVector shape = lay_out(operands);
    for (const at::Tensor& output : given) {
      if (output.defined()) WriteWatch::notify(range_of(output));
    }
    if (std::find(shape.begin(), shape.end(), 0) == shape.end()) {
      ElementwisePlan plan = plan_elementwise(common, shape, operands.planned, inputs.size());
      for (std::size_t i = 0; i < inputs.size(); ++i)
        plan.variant.device_numbers |= is_number(operands.tensors[i]) ? std::uint64_t{1} << i : 0;
      launch(inputs, operands, std::move(plan), device);
    }
    operands.tensors.erase(operands.tensors.begin(), operands.tensors.begin() + inputs.size());
    return std::move(operands.tensors);
  }

  /// The dtype that inputs which promote to `promoted` are converted to. Integers become the
  /// default floating dtype where the snippet gives a floating-point result, as for `at::sin`.
  [[nodiscard]] at::ScalarType common_dtype(at::ScalarType promoted) const {
    if (c10::isFloatingType(promoted)) return promoted;
    if (for_integers_ == Gives::unknown) {
      const std::optional<Error> error = obstacle_for(at::kLong);
      const bool floats =
          error && error->message().find(floating_result_marker) != std::string::npos;
      for_integers_ = floats ? Gives::floats : Gives::integers;
    }
    return for_integers_ == Gives::floats ? c10::get_default_dtype_as_scalartype() : promoted;
  }

 private:
  enum class Gives : std::uint8_t { unknown, integers, floats };

  /// The stack has the program, the outputs to skip, the inputs and any given outputs.
  static void run_boxed(Stack& stack) {
    const auto& program = *static_cast<const ElementwiseProgram*>(pointer_to(stack[0].toInt()));
    std::vector<ElementwiseInput> inputs;
    std::vector<at::Tensor> given;
    for (const c10::IValue& value : std::span{stack}.subspan(2)) {
      if (inputs.size() == program.snippet_.inputs.size()) {
        given.push_back(value.toTensor());
      } else {
        inputs.push_back(value.isTensor() ? ElementwiseInput{value.toTensor()}
                                          : ElementwiseInput{{}, value.toScalar()});
      }
    }
    const Tensors outputs =
        program.enqueue(inputs, given, static_cast<std::uint64_t>(stack[1].toInt()));
    stack.assign(outputs.begin(), outputs.end());
  }

  static void check_dtype(at::ScalarType dtype, Subject who) {
    if (device_type_name(dtype) != nullptr) return;
    raise(Errc::invalid_argument, who(), " has dtype ", dtype,
          "; convert it to bool, an integer, half, bfloat16, float or double");
  }

  /// Compiles the kernel for contiguous tensors of `dtype`, which is the likeliest to be called,
  /// and gives the error if the snippet is at fault.
  [[nodiscard]] std::optional<Error> obstacle_for(at::ScalarType dtype) const {
    const std::size_t inputs = snippet_.inputs.size();
    std::vector<PlannedOperand> operands;
    for (std::size_t i = 0; i < inputs + snippet_.outputs; ++i) {
      const at::ScalarType own = i < inputs ? dtype : result_dtype(i - inputs, dtype);
      operands.push_back({own, Reach::packed, 0, {static_cast<int>(c10::elementSize(own))}});
    }
    const KernelVariant variant = plan_elementwise(dtype, {1}, operands, inputs).variant;
    try {
      check_compiles(elementwise_source(snippet_, variant), elementwise_kernel_name());
    } catch (const Exception& thrown) {
      if (thrown.code() != Errc::compile_failed) throw;
      return thrown.error();
    }
    return std::nullopt;
  }

  [[nodiscard]] at::ScalarType result_dtype(std::size_t output, at::ScalarType common) const {
    return output_dtypes_.empty() ? common : output_dtypes_[output];
  }

  /// Gives the common dtype.
  at::ScalarType add_inputs(CallOperands& operands, c10::ArrayRef<ElementwiseInput> inputs,
                            c10::DeviceIndex& device) const {
    at::native::ResultTypeState promotion;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const auto& [tensor, number] = inputs[i];
      const auto who = [&] { return input_name(i); };
      // libtorch's operators take a CPU tensor without dimensions for a number, too.
      const bool on_host = number || (tensor.defined() && tensor.is_cpu() && tensor.dim() == 0 &&
                                      !tensor.requires_grad());
      if (!on_host) {
        check_kernel_tensor(tensor, device, who);
      } else if (!number && rehearsing()) {
        raise(Errc::host_tensor, who(),
              " is a CPU tensor, whose value a graph would freeze; pass a number if it is "
              "constant, or else a reprise::Value");
      }
      check_dtype(number ? number->type() : tensor.scalar_type(), who);
      promotion = number ? at::native::update_result_type_state(*number, promotion)
                         : with_operand(promotion, tensor);
      operands.tensors.push_back(on_host ? at::Tensor{} : tensor);
      operands.planned.push_back(on_host ? PlannedOperand{at::kFloat, Reach::number}
                                         : PlannedOperand{tensor.scalar_type(), Reach::packed});
    }
    operands.inputs = inputs.size();

    const at::ScalarType common = common_dtype(at::native::result_type(promotion));
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (operands.is_tensor(i)) continue;
      const auto& [tensor, number] = inputs[i];
      operands.planned[i].word =
          number_bits(number ? *number : tensor.item(), compute_dtype(common));
    }
    return common;
  }

  void add_outputs(CallOperands& operands, at::ScalarType common, at::TensorList given,
                   OutputSet skipped, c10::DeviceIndex& device) const {
    for (std::size_t i = 0; i < snippet_.outputs; ++i) {
      const at::ScalarType result = result_dtype(i, common);
      if (given.empty() || skipped[i]) {
        operands.tensors.emplace_back();
        operands.planned.push_back({result, skipped[i] ? Reach::unused : Reach::packed});
        continue;
      }
      const at::Tensor& output = given[i];
      const auto who = [&] { return c10::str("output ", i + 1, " of ", name_); };
      check_kernel_tensor(output, device, who);
      check_writable(output, who);
      check_dtype(output.scalar_type(), who);
      if (!c10::canCast(result, output.scalar_type())) {
        raise(Errc::invalid_argument, who(), " has dtype ", output.scalar_type(),
              ", which cannot hold a result of ", result,
              "; give another tensor, or name this dtype in `output_dtypes`");
      }
      operands.tensors.push_back(output);
      operands.planned.push_back({output.scalar_type(), Reach::packed});
    }
  }

  /// What lets the optimizer merge this call with its neighbours; null if it cannot, since it tries
  /// each kernel on arbitrary values.
  [[nodiscard]] std::shared_ptr<Call> call_of(c10::ArrayRef<ElementwiseInput> inputs,
                                              const CallOperands& operands,
                                              const KernelVariant& variant,
                                              c10::DeviceIndex device) const {
    if (!snippet_.harmless) return nullptr;
    const auto run_again = [this,
                            numbers = variant.device_numbers](std::vector<c10::IValue>& stack) {
      std::vector<ElementwiseInput> given;
      std::vector<at::Tensor> outputs;
      OutputSet skipped;
      for (const c10::IValue& value : std::exchange(stack, {})) {
        if (given.size() < snippet_.inputs.size()) {
          if ((numbers >> given.size() & 1U) != 0) make_number(value.toTensor());
          given.push_back(value.isTensor() ? ElementwiseInput{value.toTensor()}
                                           : ElementwiseInput{{}, value.toScalar()});
        } else {
          skipped[outputs.size()] = value.isNone();
          outputs.push_back(value.isNone() ? at::Tensor{} : value.toTensor());
        }
      }
      (void)run(given, outputs, skipped);
    };
    Call call{name_,
              {},
              {},
              run_again,
              snippet_formula(snippet_, variant.common, variant.device_numbers),
              compute_dtype(variant.common)};
    for (std::size_t i = 0; i < operands.tensors.size(); ++i) {
      const bool input = i < inputs.size();
      const c10::IValue value =
          input && inputs[i].number ? c10::IValue{*inputs[i].number} : operands.tensors[i];
      if (!describe(call.arguments, input ? "input" : "out", value, {c10::kCUDA, device})) {
        return nullptr;
      }
    }
    return std::make_shared<Call>(std::move(call));
  }

  void launch(c10::ArrayRef<ElementwiseInput> inputs, const CallOperands& operands,
              ElementwisePlan plan, c10::DeviceIndex device) const {
    const DeviceFunction& function =
        functions_.get(plan.variant, device, elementwise_kernel_name(),
                       [&] { return elementwise_source(snippet_, plan.variant); });
    const auto enqueue = [&] {
      void* parameter = plan.words.data();
      function.launch({plan.blocks, elementwise_threads}, &parameter);
    };
    if (!recording()) return enqueue();

    Tensors reads;
    Tensors writes;
    std::string host_bytes;
    append_bytes(host_bytes, this);
    for (std::size_t i = 0; i < operands.tensors.size(); ++i) {
      if (operands.is_tensor(i)) {
        (i < operands.inputs ? reads : writes).push_back(operands.tensors[i]);
      } else {
        append_bytes(host_bytes, operands.planned[i].word);
      }
    }
    announce({.name = name_,
              .reads = reads,
              .writes = writes,
              .host_bytes = host_bytes,
              .opaque = function.has_variables(),
              .call = call_of(inputs, operands, plan.variant, device)},
             enqueue);
  }

  Snippet snippet_;
  std::string name_;
  std::vector<at::ScalarType> output_dtypes_;
  DeviceFunctions<KernelVariant> functions_;
  mutable std::atomic<Gives> for_integers_ = Gives::unknown;
};

/// The program for `text`. Its address identifies it in a trace.
inline const ElementwiseProgram& elementwise_program(
    std::string_view label, std::string_view text, std::size_t max_inputs,
    const std::vector<at::ScalarType>& output_dtypes) {
  Snippet snippet = parse_snippet(label, text, max_inputs);
  const std::string key = c10::str(label, c10::ArrayRef<at::ScalarType>{output_dtypes}, text);
  return once_per_process<ElementwiseProgram>(key, [&] {
    constexpr std::size_t longest = 60;
    std::string name;
    for (const char c : text) {
      const bool blank = c == ' ' || c == '\t' || c == '\r' || c == '\n';
      if (!blank || (!name.empty() && name.back() != ' ')) name += blank ? ' ' : c;
    }
    if (name.size() > longest) name.replace(longest, std::string::npos, "...");
    return ElementwiseProgram{std::move(snippet), "`" + name + "`", output_dtypes};
  });
}

}  // namespace reprise::detail
