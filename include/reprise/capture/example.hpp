#pragma once

// What goes into a run of the body, and the checks of what comes out.

#include <ATen/ATen.h>

#include <cstdint>

#include "reprise/replay/signature.hpp"
#include "reprise/trace/interceptor.hpp"

namespace reprise::detail {

/// The values of a call, and the signature of the buffers that they are copied to.
struct Example {
  const Signature& signature;
  const Flat& values;

  /// New buffers for the copied inputs, uninitialized on the device; `InPlace` ones are passed
  /// through.
  [[nodiscard, gnu::cold]] Tensors allocate() const {
    const c10::InferenceMode ordinary{false};
    Tensors buffers;
    for (std::size_t i = 0; i < signature.slots.size(); ++i) {
      const Slot& slot = signature.slots[i];
      if (slot.kind == LeafKind::in_place) {
        buffers.push_back(*values.leaves[i].tensor);
      } else {
        const auto options = at::device(signature.device_of(slot)).dtype(slot.dtype);
        buffers.push_back(at::empty_strided(slot.sizes, slot.strides, options));
        if (slot.host) filled(buffers.back(), slot, values.leaves[i]);
        if (slot.requires_grad) buffers.back().set_requires_grad(true);
      }
    }
    return buffers;
  }

  /// Fills what `allocate` gave, with ordinary operators.
  [[gnu::cold]] void load(const Tensors& buffers) const {
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      const Slot& slot = signature.slots[i];
      if (slot.kind != LeafKind::in_place) filled(buffers[i], slot, values.leaves[i]);
    }
  }

  [[nodiscard]] Tensors copy() const {
    Tensors buffers = allocate();
    load(buffers);
    return buffers;
  }

  /// As `copy`, and in grad mode their gradients go to the `values`.
  [[nodiscard, gnu::cold]] Tensors copy_with_history() const {
    Tensors buffers = copy();
    for (std::size_t i = 0; i < buffers.size() && at::GradMode::is_enabled(); ++i) {
      if (signature.slots[i].kind == LeafKind::in_place || !buffers[i].requires_grad()) continue;
      const at::Tensor& given = *values.leaves[i].tensor;
      corner(buffers[i].set_requires_grad(false), given.sizes()).copy_(given);
    }
    return buffers;
  }
};

/// A copy of bytes would lose a lazy conjugation.
[[gnu::cold]] inline void resolve_outputs(Bundled& out) {
  for (at::Tensor& tensor : out.tensors) {
    if (!tensor.defined()) continue;
    if (tensor.is_conj() || tensor.is_neg() || tensor._is_zerotensor()) tensor = tensor.clone();
  }
}

/// Resolves and checks what a body returned.
[[gnu::cold]] inline Signature accept_outputs(Bundled& out, PathsOf paths_of, c10::Device device) {
  resolve_outputs(out);
  const auto kind = [&](std::size_t i) { return out.kinds[i]; };
  return signature_of("output", view_of(out.tensors, out.extents, kind), paths_of, device);
}

/// For a `GraphCapture`, which has no breaks.
[[gnu::cold]] inline const Signature& require_on_device(const Signature& signature) {
  for (std::size_t i = 0; i < signature.slots.size(); ++i) {
    if (!signature.slots[i].host) continue;
    raise(Errc::host_tensor, signature.name(i), " is on cpu but the graph runs on ",
          signature.device, "; move it there, or make the graph with reprise::capture");
  }
  return signature;
}

/// Throws if the body did to an input what a replay could not do to the caller's tensor.
[[gnu::cold]] inline void require_inputs_intact(const Signature& signature, const Tensors& inputs) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Slot& slot = signature.slots[i];
    if (slot.kind == LeafKind::tensor && slot.requires_grad && inputs[i].grad().defined()) {
      raise(Errc::invalid_argument, "the body accumulates a gradient in ", signature.name(i),
            ", of which a graph has only a copy; return torch::autograd::grad instead, or make the "
            "input InPlace");
    }
    if (inputs[i].sizes() == c10::IntArrayRef{slot.sizes} &&
        inputs[i].strides() == c10::IntArrayRef{slot.strides}) {
      continue;
    }
    raise(Errc::invalid_argument, "the body changes the shape or strides of ", signature.name(i),
          " in place; a graph cannot do that to the caller's tensor, so take a view instead");
  }
}

}  // namespace reprise::detail
