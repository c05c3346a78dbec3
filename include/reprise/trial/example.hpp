#pragma once

// What goes into a run of the body, and the checks of what comes out.

#include <ATen/ATen.h>

#include <cstdint>

#include "reprise/script/signature.hpp"
#include "reprise/torch/autograd.hpp"
#include "reprise/torch/interceptor.hpp"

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
        buffers.push_back(empty_at(slot.sizes, slot.strides, slot.misalignment, options));
        if (slot.host) filled(buffers.back(), slot, values.leaves[i]);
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

  /// As `copy`, and the gradients of the copies go to the `values`.
  [[nodiscard, gnu::cold]] Tensors copy_with_history() const {
    Tensors buffers = copy();
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      if (signature.slots[i].kind != LeafKind::tensor) continue;
      const at::Tensor& given = *values.leaves[i].tensor;
      if (!given.requires_grad()) continue;
      if (given.sizes() == buffers[i].sizes()) {
        buffers[i] = linked(buffers[i], torch::autograd::impl::gradient_edge(given));
      } else {
        const c10::AutoGradMode recorded{true};
        corner(buffers[i], given.sizes()).copy_(given);
      }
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

/// No graph takes or gives a CPU tensor.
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
    if (inputs[i].sizes() == c10::IntArrayRef{slot.sizes} &&
        inputs[i].strides() == c10::IntArrayRef{slot.strides}) {
      continue;
    }
    raise(Errc::invalid_argument, "the body changes the shape or strides of ", signature.name(i),
          " in place; a graph cannot do that to the caller's tensor, so take a view instead");
  }
}

}  // namespace reprise::detail
