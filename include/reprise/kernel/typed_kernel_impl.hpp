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
#include "reprise/trace/write_watch.hpp"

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

REPRISE_DECL void* KernelCall::add_tensor(const at::Tensor& tensor, const ParameterType& type) {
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

REPRISE_DECL void KernelCall::launch(const LaunchConfig& config, void** parameters) {
  if (device_ < 0) {
    require_cuda("Kernel::launch");
    device_ = existing_device(c10::kCUDA, "Kernel::launch").index();
  }
  const DeviceFunction& function = program_.on(device_);
  function.check(config, program_.name());
  if (config.grid.x == 0 || config.grid.y == 0 || config.grid.z == 0) return;
  for (const at::Tensor& tensor : writes_) {
    tensor.unsafeGetTensorImpl()->bump_version();
    WriteWatch::notify(range_of(tensor));
  }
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

}  // namespace reprise::detail
