#pragma once

// One call of an operator, described so that it can be read and repeated when its tensors are gone.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "reprise/torch/digest.hpp"
#include "reprise/torch/operands.hpp"

namespace reprise::detail {

/// A tensor without its memory.
struct Strided {
  /// Unlike an address, it stands for one storage throughout a run.
  const void* storage = nullptr;
  std::uintptr_t address = 0;
  at::ScalarType dtype = at::kFloat;
  at::DimVector sizes{};
  at::DimVector strides{};
  /// Stands for a number when types are promoted.
  bool wrapped = false;

  static Strided of(const at::Tensor& tensor) {
    return {tensor.storage().unsafeGetStorageImpl(),
            range_of(tensor).begin,
            tensor.scalar_type(),
            at::DimVector{tensor.sizes()},
            at::DimVector{tensor.strides()},
            tensor.unsafeGetTensorImpl()->is_wrapped_number()};
  }

  [[nodiscard]] Range range() const {
    std::int64_t last = 0;
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      if (sizes[i] == 0) return {};
      last += (sizes[i] - 1) * strides[i];
    }
    return {address, address + (static_cast<std::uintptr_t>(last + 1) * c10::elementSize(dtype))};
  }

  /// A tensor on its memory, which that tensor does not own.
  [[nodiscard]] at::Tensor tensor_on(c10::Device device) const {
    return at::for_blob(pointer_to(address), sizes)
        .strides(strides)
        .options(at::device(device).dtype(dtype))
        .target_device(device)
        .make_tensor();
  }

  /// A tensor with its layout, on new memory. Some of libtorch's kernels load the whole vector in
  /// which a tensor ends, so that memory is a little longer.
  [[nodiscard]] at::Tensor empty_on(at::TensorOptions options) const {
    constexpr std::int64_t vector = 16;
    const auto elements = static_cast<std::int64_t>(range().size() / c10::elementSize(dtype));
    return at::empty({elements + vector}, options).as_strided(sizes, strides);
  }

  [[nodiscard]] Strided narrow(std::size_t dim, std::int64_t start, std::int64_t length) const {
    Strided part = *this;
    part.address += static_cast<std::uintptr_t>(start * strides[dim]) * c10::elementSize(dtype);
    part.sizes[dim] = length;
    return part;
  }
};

struct CallArgument {
  std::string_view name;
  /// Anything but tensors on the device. A tensor here is a number.
  c10::IValue host{};
  std::vector<Strided> tensors{};
  /// In a list that may have gaps, such as the indices of `index`, `host` has a flag for each place
  /// that says whether it has a tensor.
  bool list = false;

  [[nodiscard]] bool is_tensor() const { return !list && !tensors.empty(); }
  [[nodiscard]] bool is_none() const { return !list && tensors.empty() && host.isNone(); }
  [[nodiscard]] bool is_number() const { return host.isTensor() || host.isScalar(); }
  [[nodiscard]] at::Scalar number() const {
    return host.isTensor() ? host.toTensor().item() : host.toScalar();
  }

  /// The value for a call that has `others` in the place of its tensors.
  [[nodiscard]] c10::IValue with(const std::vector<at::Tensor>& others) const {
    if (!list) return others.empty() ? host : others[0];
    if (host.isNone()) return others;
    c10::List<std::optional<at::Tensor>> with_gaps;
    for (auto next = others.begin(); const c10::IValue& is_there : host.toListRef())
      with_gaps.push_back(is_there.toBool() ? std::optional{*next++} : std::nullopt);
    return with_gaps;
  }
};

/// What a kernel that stands in for a call has to imitate, beyond the operator's definition. These
/// differ between libtorch's kernels for one operator, and between cards, so they are found by
/// trial.
struct Habits {
  /// A convolution leaves out the taps that lie over its padding. Otherwise it multiplies them by
  /// zero, which gives NaN for a weight that is not finite.
  bool skips_padding = false;
  /// A convolution gives numbers for a weight that is NaN, as cuDNN's Winograd kernel for float16
  /// does. No other kernel would give those numbers.
  bool loses_nan = false;
  /// In an RMS norm, one infinity makes its whole row NaN.
  bool spreads_infinity = false;
  /// A causal attention reads the values up to the end of a query's block of this many, even those
  /// that it masks. With 0 it reads them all.
  std::int64_t causal_block = 0;
  /// Sums of floats are taken in float64.
  bool wide_sums = true;
  /// If this is not 0, sums are taken in this order, as `Term::order` describes it.
  std::uint16_t order = 0;
};

struct Call {
  std::string_view name;
  std::vector<CallArgument> arguments{};
  std::vector<CallArgument> results{};
  /// Takes the arguments off the stack, and leaves the results.
  std::function<void(std::vector<c10::IValue>&)> run{};
  /// An `Elementwise` brings its own formula, which computes in `compute`. Its arguments are
  /// called "input" and "out".
  std::string_view formula{};
  at::ScalarType compute = at::ScalarType::Undefined;
  /// It may multiply floats as TF32.
  bool tf32 = false;
  /// It is the backward form of a convolution, and the user has not switched cuDNN off.
  bool may_use_cudnn = false;
  Habits habits{};
  /// If this is not 0, both operands of a convolution lie in copies with this many channels in each
  /// group, and the image has its padding around it. All that those copies add are zeros.
  std::int64_t padded_channels = 0;
  /// If the optimizer has given some tensors another place or layout, the call as it was.
  std::shared_ptr<const Call> captured{};

  [[nodiscard]] const Call& as_captured() const { return captured ? *captured : *this; }

  void for_each_tensor(c10::function_ref<void(const Strided&)> visit) const {
    for (const auto* values : {&arguments, &results}) {
      for (const CallArgument& value : *values)
        std::for_each(value.tensors.begin(), value.tensors.end(), visit);
    }
  }

  /// Of its name, and of the shapes and layouts of its tensors.
  [[nodiscard]] std::uint64_t digest() const {
    std::uint64_t sum = digest_of(name);
    for_each_tensor([&](const Strided& tensor) {
      for (std::size_t d = 0; d < tensor.sizes.size(); ++d)
        sum = mix(mix(sum, tensor.sizes[d]), tensor.strides[d]);
    });
    return sum;
  }

  /// The argument called `wanted`, or null.
  [[nodiscard]] const CallArgument* find(std::string_view wanted) const {
    for (const CallArgument& argument : arguments) {
      if (argument.name == wanted) return &argument;
    }
    return nullptr;
  }
};

/// Appends `value` to `described`, and tells whether that says all about it.
inline bool describe(std::vector<CallArgument>& described, std::string_view name,
                     const c10::IValue& value, c10::Device device) {
  CallArgument& argument = described.emplace_back(CallArgument{name});
  const auto add = [&](const at::Tensor& tensor) {
    const bool ordinary = tensor.defined() && tensor.device() == device && is_plain(tensor) &&
                          !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor();
    if (ordinary) argument.tensors.push_back(Strided::of(tensor));
    return ordinary;
  };
  if (value.isTensorList()) {
    argument.list = true;
    for (const c10::IValue& element : value.toListRef()) {
      if (!add(element.toTensor())) return false;
    }
  } else if (value.isList() && std::ranges::any_of(value.toListRef(), &c10::IValue::isTensor)) {
    argument.list = true;
    c10::List<bool> is_there;
    for (const c10::IValue& element : value.toListRef()) {
      is_there.push_back(element.isTensor() && element.toTensor().defined());
      if (is_there.get(is_there.size() - 1) && !add(element.toTensor())) return false;
    }
    argument.host = is_there;
  } else if (!value.isTensor()) {
    argument.host = value;
  } else if (const at::Tensor& tensor = value.toTensor(); !tensor.defined()) {
    return true;
  } else if (tensor.is_cpu() && tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    argument.host = value;
  } else if (tensor.device() != device && tensor.is_cpu() && tensor.dim() == 0) {
    argument.host = with_own_bytes(tensor);
  } else {
    return add(tensor);
  }
  return true;
}

}  // namespace reprise::detail
