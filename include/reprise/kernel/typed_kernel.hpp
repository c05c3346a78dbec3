#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "reprise/core/result.hpp"
#include "reprise/kernel/device_function.hpp"
#include "reprise/kernel/launch_config.hpp"
#include "reprise/kernel/once.hpp"
#include "reprise/kernel/parameter_type.hpp"
#include "reprise/trace/interceptor.hpp"

namespace reprise {
namespace detail {

/// A user's `__global__` function whose signature has been checked.
class KernelProgram {
 public:
  static const KernelProgram& compile(std::string_view source, std::string_view name,
                                      c10::ArrayRef<ParameterType> parameters) {
    check_source_text(source, "the kernel's source");
    check_source_text(name, "the kernel's name");
    if (name.empty() || name.find_first_of("\n\r;{}#\"\\") != std::string_view::npos) {
      raise(Errc::invalid_argument, "`", name,
            "` cannot name a kernel; write it as the source does, such as `scale<float>`");
    }
    const std::string checked = std::string{source} + signature_check(name, parameters);
    return *once_per_process<KernelProgram>(checked, [&] {
      try {
        return std::make_shared<const KernelProgram>(checked, std::string{name});
      } catch (const Exception& thrown) {
        if (thrown.code() != Errc::compile_failed) throw;
        check_compiles(source, std::string{name});  // The source's own errors, without the check's.
        const std::string_view complaint = signature_complaint(thrown.what());
        if (complaint.empty()) throw;
        raise(Errc::compile_failed, "the kernel `", name,
              "` does not match Kernel<Args...>: ", complaint, "; make the two agree");
      }
    });
  }

  KernelProgram(std::string source, std::string name)
      : source_(std::move(source)), name_(std::move(name)) {
    check_compiles(source_, name_);
  }

  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] const DeviceFunction& on(c10::DeviceIndex device) const {
    return functions_.get({}, device, name_, [&] { return source_; });
  }

 private:
  std::string source_;
  std::string name_;
  DeviceFunctions<std::monostate> functions_;
};

/// Collects the arguments of one launch, in order.
class KernelCall {
 public:
  explicit KernelCall(const KernelProgram& program) : program_(program) {}

  /// Checks a tensor given for a pointer, and gives its address.
  void* add_tensor(const at::Tensor& tensor, const ParameterType& type) {
    const auto who = [&] { return subject(); };
    check_kernel_tensor(tensor, device_, who);
    if (const auto dtype = type.dtype(); dtype && *dtype != tensor.scalar_type()) {
      raise(Errc::invalid_argument, who(), " has dtype ", tensor.scalar_type(), " but `",
            type.spelling(), "` needs ", *dtype, "; convert it");
    }
    if (!tensor.is_contiguous()) {
      raise(Errc::invalid_argument, who(), " is not contiguous: shape ", tensor.sizes(),
            " has strides ", tensor.strides(), "; pass a contiguous() copy");
    }
    const bool written = type.passing == Passing::write_pointer;
    if (written) check_writable(tensor, who);
    void* const address =
        written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
    if (reinterpret_cast<std::uintptr_t>(address) % type.alignment != 0 ||
        tensor.nbytes() % type.size != 0) {
      raise(Errc::invalid_argument, who(), " does not hold whole, aligned elements of `",
            type.spelling(), "`; pad it, or pass a clone()");
    }
    (written ? writes_ : reads_).push_back(tensor);
    ++position_;
    return address;
  }

  /// Notes an argument that is no tensor. One that may lead to memory is `opaque`.
  void add_value(const void* value, std::size_t size, bool opaque) {
    if (recording_) host_bytes_.append(static_cast<const char*>(value), size);
    opaque_ = opaque_ || opaque;
    ++position_;
  }

  [[nodiscard]] std::string subject() const {
    return c10::str("argument ", position_, " of `", program_.name(), "`");
  }

  void launch(const LaunchConfig& config, void** parameters) {
    if (device_ < 0) {
      require_cuda("Kernel::launch");
      device_ = current_cuda_device();
    }
    const DeviceFunction& function = program_.on(device_);
    function.check(config, program_.name());
    if (config.grid.x == 0 || config.grid.y == 0 || config.grid.z == 0) return;
    for (const at::Tensor& tensor : writes_) tensor.unsafeGetTensorImpl()->bump_version();
    if (recording_) {
      append_bytes(host_bytes_, config);
      append_bytes(host_bytes_, &program_);
    }
    announce({.name = program_.name(),
              .reads = reads_,
              .writes = writes_,
              .host_bytes = host_bytes_,
              .opaque = opaque_ || function.has_variables()},
             [&] { function.launch(config, parameters); });
  }

 private:
  const KernelProgram& program_;
  c10::SmallVector<at::Tensor, 8> reads_;
  c10::SmallVector<at::Tensor, 8> writes_;
  std::string host_bytes_;
  int position_ = 1;
  c10::DeviceIndex device_ = -1;
  bool recording_ = recording();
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
    call.add_value(&slot, sizeof slot, record && alignof(Parameter) >= alignof(void*));
  } else if constexpr (std::convertible_to<const Argument&, Parameter>) {
    slot = argument;
    call.add_value(static_cast<const void*>(&slot), sizeof(void*), slot != nullptr);
  } else {
    slot = static_cast<Parameter>(call.add_tensor(argument, parameter_type<Parameter>()));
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
      return Kernel{detail::KernelProgram::compile(source, name, parameters)};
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
    return detail::attempt(Errc::invalid_argument, program_->name(), [&] {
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
