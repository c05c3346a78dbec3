#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Scalar.h>

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "reprise/core/result.hpp"
#include "reprise/kernel/elementwise_gradient.hpp"
#include "reprise/kernel/elementwise_program.hpp"
#include "reprise/kernel/once.hpp"
#include "reprise/kernel/snippet.hpp"

namespace reprise {

struct ElementwiseOptions {
  /// A snippet that takes the inputs and then a gradient per output, and gives a gradient per
  /// input: `x, y, g => (g * y, g * x)`. Without one, an input that requires a gradient is refused.
  std::string derivative{};
  /// The dtype of each output. If empty, each has the dtype that the inputs promote to.
  std::vector<at::ScalarType> output_dtypes{};
};

namespace detail {

template <class T>
concept TensorOrNumber =
    std::convertible_to<const T&, const at::Tensor&> || std::convertible_to<const T&, at::Scalar>;

template <TensorOrNumber T>
ElementwiseInput elementwise_input(const T& input) {
  if constexpr (std::convertible_to<const T&, const at::Tensor&>) {
    const at::Tensor& tensor = input;
    return {tensor};
  } else {
    return {{}, at::Scalar{input}};
  }
}

/// The program for `text`. Its address identifies it in a trace.
inline const ElementwiseProgram& elementwise_program(
    std::string_view label, std::string_view text, std::size_t max_inputs,
    const std::vector<at::ScalarType>& output_dtypes) {
  Snippet snippet = parse_snippet(label, text, max_inputs);
  const std::string key = c10::str(label, c10::ArrayRef<at::ScalarType>{output_dtypes}, text);
  return *once_per_process<ElementwiseProgram>(key, [&] {
    constexpr std::size_t longest = 60;
    std::string name;
    for (const char c : text) {
      const bool blank = c == ' ' || c == '\t' || c == '\r' || c == '\n';
      if (!blank || (!name.empty() && name.back() != ' ')) name += blank ? ' ' : c;
    }
    if (name.size() > longest) name.replace(longest, std::string::npos, "...");
    return std::make_shared<const ElementwiseProgram>(std::move(snippet), "`" + name + "`",
                                                      output_dtypes);
  });
}

}  // namespace detail

/// A pointwise function of tensors and numbers that runs as one kernel. It broadcasts and promotes
/// like libtorch's operators. Each call enqueues on the current stream of its tensors' device, and
/// the host waits only to compile for dtypes or a layout that it has not met yet.
/// A cheap handle: copy it freely, and call it from any thread.
class Elementwise {
 public:
  /// Takes `x, y => x * y`, `x => (sin(x), cos(x))` or `x => { ...; return y; }`. Needs NVRTC, but
  /// no GPU.
  [[nodiscard]] static Result<Elementwise> compile(std::string_view snippet,
                                                   const ElementwiseOptions& options = {}) {
    return detail::attempt(Errc::compile_failed, "Elementwise::compile",
                           [&] { return Elementwise{snippet, options}; });
  }

  [[nodiscard]] std::size_t input_count() const noexcept {
    return program_->snippet().inputs.size();
  }
  [[nodiscard]] std::size_t output_count() const noexcept { return program_->snippet().outputs; }

  /// The only output, as a new tensor.
  template <detail::TensorOrNumber... Inputs>
  [[nodiscard]] Result<at::Tensor> operator()(const Inputs&... inputs) const {
    return call_one(gather(inputs...));
  }

  /// Every output, as new tensors.
  template <detail::TensorOrNumber... Inputs>
  [[nodiscard]] Result<std::vector<at::Tensor>> all(const Inputs&... inputs) const {
    return call_all(gather(inputs...));
  }

  /// Writes to `outputs`, which are never resized. One may be an input, but may not overlap it
  /// otherwise.
  template <detail::TensorOrNumber... Inputs>
  [[nodiscard]] Result<void> into(at::TensorList outputs, const Inputs&... inputs) const {
    return call_into(gather(inputs...), outputs);
  }

  template <detail::TensorOrNumber... Inputs>
  [[nodiscard]] Result<void> into(const at::Tensor& output, const Inputs&... inputs) const {
    return call_into(gather(inputs...), {&output, 1});
  }

  /// Writes the first output to the first input, the second to the second, and so on.
  template <detail::TensorOrNumber... Inputs>
  [[nodiscard]] Result<void> in_place(const Inputs&... inputs) const {
    return call_in_place(gather(inputs...));
  }

 private:
  using InputList = c10::ArrayRef<detail::ElementwiseInput>;

  Elementwise(std::string_view snippet, const ElementwiseOptions& options)
      : program_(&detail::elementwise_program("snippet", snippet, detail::max_snippet_operands,
                                              options.output_dtypes)) {
    if (options.derivative.empty()) return;
    derivative_ = &detail::elementwise_program("derivative", options.derivative,
                                               2 * detail::max_snippet_operands, {});
    const detail::Snippet& given = derivative_->snippet();
    if (given.inputs.size() != input_count() + output_count() || given.outputs != input_count()) {
      detail::raise(Errc::invalid_argument, "the derivative has ", given.inputs.size(),
                    " inputs and ", given.outputs, " outputs; it must take the snippet's ",
                    input_count(), " inputs and a gradient for each of its ", output_count(),
                    " outputs, and give a gradient for each input");
    }
  }

  template <class... Inputs>
  static std::array<detail::ElementwiseInput, sizeof...(Inputs)> gather(const Inputs&... inputs) {
    return {detail::elementwise_input(inputs)...};
  }

  /// Checks what every form of call needs, and runs `work`.
  template <class F, class T = std::invoke_result_t<F>>
  Result<T> checked(InputList inputs, const F& work) const {
    return detail::attempt(Errc::invalid_argument, program_->name(), [&] {
      if (inputs.size() != input_count()) {
        detail::raise(Errc::invalid_argument, program_->name(), " takes ", input_count(),
                      " inputs but was given ", inputs.size());
      }
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        if (inputs[i].tensor.defined() && inputs[i].tensor._fw_grad(0).defined()) {
          detail::raise(Errc::invalid_argument, program_->input_name(i),
                        " has a forward-mode tangent, which would be lost; use reverse mode");
        }
      }
      return work();
    });
  }

  [[nodiscard]] detail::OperandTensors allocate_and_run(InputList inputs) const {
    const auto differentiated = [](const detail::ElementwiseInput& input) {
      return input.tensor.defined() && detail::wants_gradient(input.tensor);
    };
    if (derivative_ != nullptr && std::any_of(inputs.begin(), inputs.end(), differentiated)) {
      return detail::ElementwiseGradient::run(*program_, *derivative_, inputs);
    }
    detail::refuse_gradients(*program_, inputs,
                             "the snippet has no derivative; give one in ElementwiseOptions, "
                             "or call under a NoGradGuard");
    return program_->run(inputs, {});
  }

  void run_into(InputList inputs, at::TensorList outputs) const {
    if (outputs.size() != output_count()) {
      detail::raise(Errc::invalid_argument, program_->name(), " has ", output_count(),
                    " outputs but was given ", outputs.size(), " tensors to write them to");
    }
    detail::refuse_gradients(*program_, inputs,
                             "only new outputs are differentiable; use operator() or all(), "
                             "or call under a NoGradGuard");
    (void)program_->run(inputs, outputs);
  }

  [[nodiscard]] Result<at::Tensor> call_one(InputList inputs) const {
    return checked(inputs, [&]() -> at::Tensor {
      if (output_count() != 1) {
        detail::raise(Errc::invalid_argument, program_->name(), " has ", output_count(),
                      " outputs and operator() gives one; call all()");
      }
      return std::move(allocate_and_run(inputs).front());
    });
  }

  [[nodiscard]] Result<std::vector<at::Tensor>> call_all(InputList inputs) const {
    return checked(inputs, [&] {
      const detail::OperandTensors outputs = allocate_and_run(inputs);
      return std::vector<at::Tensor>(outputs.begin(), outputs.end());
    });
  }

  [[nodiscard]] Result<void> call_into(InputList inputs, at::TensorList outputs) const {
    return checked(inputs, [&] { run_into(inputs, outputs); });
  }

  [[nodiscard]] Result<void> call_in_place(InputList inputs) const {
    return checked(inputs, [&] {
      detail::OperandTensors outputs;
      for (std::size_t i = 0; i < std::min(output_count(), inputs.size()); ++i) {
        if (inputs[i].number) {
          detail::raise(Errc::invalid_argument, program_->input_name(i),
                        " is a number, so in_place() cannot write to it; pass a tensor");
        }
        outputs.push_back(inputs[i].tensor);
      }
      run_into(inputs, outputs);
    });
  }

  const detail::ElementwiseProgram* program_;
  const detail::ElementwiseProgram* derivative_ = nullptr;
};

}  // namespace reprise
