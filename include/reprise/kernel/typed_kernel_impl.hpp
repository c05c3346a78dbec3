#pragma once

// The part of `Kernel` that does not depend on its parameters' types.

#include <cstdint>
#include <string>
#include <utility>
#include <variant>

#include "reprise/core/once.hpp"
#include "reprise/kernel/backend.hpp"
#include "reprise/kernel/checks.hpp"
#include "reprise/kernel/typed_kernel.hpp"
#include "reprise/torch/layout.hpp"
#include "reprise/torch/write_watch.hpp"

namespace reprise::detail {

/// A user's `__global__` function whose signature has been checked.
class KernelProgram {
 public:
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

REPRISE_DECL const KernelProgram& compile_kernel(std::string_view source, std::string_view name,
                                                 c10::ArrayRef<ParameterType> parameters) {
  check_source_text(source, "the kernel's source");
  check_source_text(name, "the kernel's name");
  if (name.empty() || name.find_first_of("\n\r;{}#\"\\") != std::string_view::npos) {
    raise(Errc::invalid_argument, "`", name,
          "` cannot name a kernel; write it as the source does, such as `scale<float>`");
  }
  const std::string checked = std::string{source} + signature_check(name, parameters);
  return once_per_process<KernelProgram>(checked, [&] {
    try {
      return KernelProgram{checked, std::string{name}};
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

REPRISE_DECL const std::string& name_of(const KernelProgram& program) { return program.name(); }

REPRISE_DECL void KernelCall::add_tensor(const at::Tensor& tensor, const ParameterType& type) {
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
  if (first_address(*tensor.unsafeGetTensorImpl()) % type.alignment != 0 ||
      tensor.nbytes() % type.size != 0) {
    raise(Errc::invalid_argument, who(), " does not hold whole, aligned elements of `",
          type.spelling(), "`; pad it, or pass a clone()");
  }
  arguments_.push_back({tensor, written});
}

REPRISE_DECL void KernelCall::launch(const LaunchConfig& config, void** parameters) {
  static constexpr Routine routine{"reprise::Kernel", &launch_boxed};
  if (device_ < 0) {
    require_cuda("Kernel::launch");
    device_ = existing_device(c10::kCUDA, "Kernel::launch").index();
  }
  program_.on(device_).check(config, program_.name());
  if (config.grid.x == 0 || config.grid.y == 0 || config.grid.z == 0) return;
  for (const Argument& argument : arguments_) {
    if (argument.written) argument.tensor.unsafeGetTensorImpl()->bump_version();
  }
  if (opaque_ || !is_taken(routine)) return enqueue(config, parameters);
  std::vector<c10::IValue> stack = boxed(config, parameters);
  call_routine(routine, stack);
}

inline std::vector<c10::IValue> KernelCall::boxed(const LaunchConfig& config,
                                                  void** parameters) const {
  const auto [grid, block, shared_bytes] = config;
  std::vector<c10::IValue> stack;
  stack.emplace_back(static_cast<std::int64_t>(address_of(&program_)));
  stack.emplace_back(c10::Device{c10::kCUDA, device_});
  stack.emplace_back(std::vector{grid.x, grid.y, grid.z, block.x, block.y, block.z,
                                 static_cast<std::int64_t>(shared_bytes)});
  for (const Argument& argument : arguments_) {
    const auto* const bytes = static_cast<const char*>(*parameters++);
    stack.push_back(argument.tensor.defined() ? c10::IValue{argument.tensor}
                                              : c10::IValue{std::string{bytes, argument.size}});
    stack.emplace_back(argument.written);
  }
  return stack;
}

inline void KernelCall::launch_boxed(std::vector<c10::IValue>& stack) {
  const std::vector<c10::IValue> given = std::exchange(stack, {});
  KernelCall call{*static_cast<const KernelProgram*>(pointer_to(given[0].toInt()))};
  call.device_ = given[1].toDevice().index();
  const at::DimVector sizes = given[2].toDimVector();
  std::vector<std::string> values;
  for (std::size_t i = 3; i < given.size(); i += 2) {
    const bool is_tensor = given[i].isTensor();
    values.push_back(is_tensor ? std::string(sizeof(void*), '\0') : given[i].toStringRef());
    call.arguments_.push_back({is_tensor ? given[i].toTensor() : at::Tensor{},
                               given[i + 1].toBool(), values.back().size()});
  }
  std::vector<void*> parameters;
  for (std::string& value : values) parameters.push_back(value.data());
  call.enqueue({{sizes[0], sizes[1], sizes[2]},
                {sizes[3], sizes[4], sizes[5]},
                static_cast<std::size_t>(sizes[6])},
               parameters.data());
}

inline void KernelCall::enqueue(const LaunchConfig& config, void** parameters) const {
  const bool is_recorded = recording();
  Tensors reads;
  Tensors writes;
  std::string host_bytes;
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    const auto& [tensor, written, size] = arguments_[i];
    if (!tensor.defined()) {
      if (is_recorded) host_bytes.append(static_cast<const char*>(parameters[i]), size);
      continue;
    }
    const void* const address = written ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
    std::memcpy(parameters[i], static_cast<const void*>(&address), sizeof address);
    (written ? writes : reads).push_back(tensor);
    if (written) WriteWatch::notify(range_of(tensor));
  }
  if (is_recorded) {
    append_bytes(host_bytes, config);
    append_bytes(host_bytes, &program_);
  }
  const DeviceFunction& function = program_.on(device_);
  announce({.name = program_.name(),
            .reads = reads,
            .writes = writes,
            .host_bytes = host_bytes,
            .opaque = opaque_ || function.has_variables()},
           [&] { function.launch(config, parameters); });
}

}  // namespace reprise::detail
