#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <concepts>
#include <cstddef>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "reprise/core/config.hpp"
#include "reprise/core/leaf.hpp"
#include "reprise/core/result.hpp"
#include "reprise/kernel/launch_config.hpp"
#include "reprise/kernel/parameter_type.hpp"
#include "reprise/torch/interceptor.hpp"

namespace reprise {
namespace detail {

class KernelProgram;

/// Compiles, and checks the signature of the function `name`.
REPRISE_DECL const KernelProgram& compile_kernel(std::string_view source, std::string_view name,
                                                 c10::ArrayRef<ParameterType> parameters);
REPRISE_DECL const std::string& name_of(const KernelProgram& program);

/// Collects the arguments of one launch, in order.
class KernelCall {
 public:
  explicit KernelCall(const KernelProgram& program) : program_(program) {}

  /// Checks a tensor given for a pointer. The launch fills in its address.
  REPRISE_DECL void add_tensor(const at::Tensor& tensor, const ParameterType& type);

  /// Notes an argument that is no tensor. One that may lead to memory is `opaque`.
  void add_value(std::size_t size, bool opaque) {
    arguments_.push_back({.size = size});
    opaque_ = opaque_ || opaque;
  }

  [[nodiscard]] std::string subject() const {
    return c10::str("argument ", arguments_.size() + 1, " of `", name_of(program_), "`");
  }

  /// `parameters` points at what the kernel receives for each argument.
  REPRISE_DECL void launch(const LaunchConfig& config, void** parameters);

 private:
  struct Argument {
    /// It is undefined for a value, which has `size` bytes.
    at::Tensor tensor{};
    bool written = false;
    std::size_t size = 0;
  };

  /// The two halves of the `Routine` by which a script holds a launch.
  std::vector<c10::IValue> boxed(const LaunchConfig& config, void** parameters) const;
  static void launch_boxed(std::vector<c10::IValue>& stack);
  void enqueue(const LaunchConfig& config, void** parameters) const;

  const KernelProgram& program_;
  c10::SmallVector<Argument, 8> arguments_;
  c10::DeviceIndex device_ = -1;
  bool opaque_ = false;
};

template <class T>
concept SixteenBitFloat = kind_of<T>() == TypeKind::half || kind_of<T>() == TypeKind::bfloat16;

template <class Argument, class Parameter>
concept TensorOrPointerFor =
    std::is_pointer_v<Parameter> && (std::convertible_to<const Argument&, Parameter> ||
                                     std::convertible_to<const Argument&, const at::Tensor&>);

/// A floating-point number does not pass for an integer, nor any other number for a `bool`.
template <class Argument, class Parameter>
concept NumberFor =
    (std::integral<Parameter> && !std::same_as<Parameter, bool> && std::integral<Argument>) ||
    ((std::floating_point<Parameter> || SixteenBitFloat<Parameter>) &&
     std::is_arithmetic_v<Argument>);

template <class Argument, class Parameter>
concept ArgumentFor = std::same_as<Argument, Parameter> ||
                      TensorOrPointerFor<Argument, Parameter> || NumberFor<Argument, Parameter>;

/// Sets `slot` to what the kernel receives for `argument`.
template <class Parameter, class Argument>
void bind_argument(KernelCall& call, Parameter& slot, const Argument& argument) {
  if constexpr (!std::is_pointer_v<Parameter>) {
    slot = static_cast<Parameter>(argument);
    if constexpr (std::integral<Parameter>) {
      // The unary plus turns bool and the character types into integers that can be compared.
      if (std::cmp_not_equal(+slot, +argument)) {
        raise(Errc::invalid_argument, call.subject(), " is ", +argument, ", which `",
              parameter_type<Parameter>().spelling(), "` cannot hold; use a wider parameter");
      }
    }
    constexpr bool record = kind_of<Parameter>() == TypeKind::record;
#if __has_builtin(__builtin_clear_padding) && !defined(__CUDACC__)
    if constexpr (record) __builtin_clear_padding(&slot);  // Two runs are compared by their bytes.
#endif
    call.add_value(sizeof slot, record && alignof(Parameter) >= alignof(void*));
  } else if constexpr (std::convertible_to<const Argument&, Parameter>) {
    slot = argument;
    call.add_value(sizeof(void*), slot != nullptr);
  } else {
    call.add_tensor(argument, parameter_type<Parameter>());
  }
}

}  // namespace detail

/// A `__global__` function compiled at run time, whose parameters have the types `Args`.
/// A cheap handle: copy it freely, and launch it from any thread.
template <class... Args>
class Kernel {
  static_assert(((std::is_trivially_copyable_v<Args> && !std::is_const_v<Args>) && ...),
                "Kernel<Args...> lists the kernel's own parameter types: write `float*` or "
                "`const float*` where you will pass a tensor, and no references");
  static_assert((!std::is_pointer_v<std::remove_pointer_t<Args>> && ...),
                "a kernel cannot take a pointer to pointers; put them in a struct");

 public:
  /// Compiles CUDA C++17 and checks `Args` against the function `name`, which may be qualified or a
  /// template's instance such as `scale<float>`. Needs NVRTC, but no GPU.
  [[nodiscard]] static Result<Kernel> compile(std::string_view source, std::string_view name) {
    return detail::attempt(Errc::compile_failed, "Kernel::compile", [&] {
      const std::vector<detail::ParameterType> parameters{detail::parameter_type<Args>()...};
      return Kernel{detail::compile_kernel(source, name, parameters)};
    });
  }

  /// Enqueues on the current stream of the tensors' device; the host does not wait. A tensor given
  /// for `const T*` counts as read and one for `T*` as written. A raw pointer is not checked, and
  /// a graph orders its launch against everything.
  template <class... Arguments>
    requires(sizeof...(Arguments) == sizeof...(Args)) &&
            (detail::ArgumentFor<Arguments, Args> && ...)
  [[nodiscard]] Result<void> launch(const LaunchConfig& config,
                                    const Arguments&... arguments) const {
    return detail::attempt(Errc::invalid_argument, name_of(*program_), [&] {
      std::tuple<Args...> values{};
      std::apply(
          [&](Args&... slots) {
            detail::KernelCall call{*program_};
            (detail::bind_argument(call, slots, arguments), ...);
            std::array<void*, sizeof...(Args)> addresses{static_cast<void*>(&slots)...};
            call.launch(config, addresses.data());
          },
          values);
    });
  }

 private:
  explicit Kernel(const detail::KernelProgram& program) : program_(&program) {}

  const detail::KernelProgram* program_;
};

}  // namespace reprise
