#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Scalar.h>

#include <array>
#include <concepts>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/core/config.hpp"
#include "reprise/core/leaf.hpp"
#include "reprise/core/result.hpp"

namespace reprise {

struct ElementwiseOptions {
  /// A snippet that takes the inputs and then a gradient per output, and gives a gradient per
  /// input: `x, y, g => (g * y, g * x)`. Without one, an input that requires a gradient is refused.
  std::string derivative{};
  /// The dtype of each output. If empty, each has the dtype that the inputs promote to.
  std::vector<at::ScalarType> output_dtypes{};
};

namespace detail {

class ElementwiseProgram;

/// One input of a call: a number, or else a tensor.
struct ElementwiseInput {
  at::Tensor tensor{};
  std::optional<at::Scalar> number{};
};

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

  [[nodiscard]] std::size_t input_count() const noexcept { return inputs_; }
  [[nodiscard]] std::size_t output_count() const noexcept { return outputs_; }

  /// The only output, as a new tensor.
  template <detail::TensorOrNumber... Inputs>
  [[nodiscard]] Result<at::Tensor> operator()(const Inputs&... inputs) const {
    return attempt([&] { return at::Tensor{std::move(run(gather(inputs...), true).front())}; });
  }

  /// Every output, as new tensors.
  template <detail::TensorOrNumber... Inputs>
  [[nodiscard]] Result<std::vector<at::Tensor>> all(const Inputs&... inputs) const {
    return attempt([&] {
      const detail::Tensors outputs = run(gather(inputs...), false);
      return std::vector<at::Tensor>(outputs.begin(), outputs.end());
    });
  }

  /// Writes to `outputs`, which are never resized. One may be an input, but may not overlap it
  /// otherwise.
  template <detail::TensorOrNumber... Inputs>
  [[nodiscard]] Result<void> into(at::TensorList outputs, const Inputs&... inputs) const {
    return attempt([&] { run_into(gather(inputs...), outputs); });
  }

  template <detail::TensorOrNumber... Inputs>
  [[nodiscard]] Result<void> into(const at::Tensor& output, const Inputs&... inputs) const {
    return into(at::TensorList{&output, 1}, inputs...);
  }

  /// Writes the first output to the first input, the second to the second, and so on.
  template <detail::TensorOrNumber... Inputs>
  [[nodiscard]] Result<void> in_place(const Inputs&... inputs) const {
    return attempt([&] { run_in_place(gather(inputs...)); });
  }

 private:
  using InputList = c10::ArrayRef<detail::ElementwiseInput>;

  REPRISE_DECL Elementwise(std::string_view snippet, const ElementwiseOptions& options);

  template <class... Inputs>
  static std::array<detail::ElementwiseInput, sizeof...(Inputs)> gather(const Inputs&... inputs) {
    return {detail::elementwise_input(inputs)...};
  }

  template <class F>
  auto attempt(const F& work) const {
    return detail::attempt(Errc::invalid_argument, name_, work);
  }

  REPRISE_DECL void check(InputList inputs) const;
  [[nodiscard]] REPRISE_DECL detail::Tensors run(InputList inputs, bool single) const;
  REPRISE_DECL void run_into(InputList inputs, at::TensorList outputs) const;
  REPRISE_DECL void run_in_place(InputList inputs) const;

  const detail::ElementwiseProgram* program_;
  const detail::ElementwiseProgram* derivative_ = nullptr;
  std::string_view name_;
  std::size_t inputs_;
  std::size_t outputs_;
};

}  // namespace reprise
