#pragma once

// What goes into a run of the body, and the checks of what comes out.

#include <ATen/ATen.h>

#include <cstdint>

#include "reprise/replay/signature.hpp"
#include "reprise/trace/interceptor.hpp"

namespace reprise::detail {

/// The number in a `Value`, as a 0-dim tensor.
inline at::Tensor number_tensor(const Leaf& leaf, c10::Device device) {
  c10::Scalar number;
  {
    const Unrecorded unrecorded;
    std::uint64_t bits = leaf.bits;
    number = at::from_blob(&bits, {}, leaf.dtype).item();
  }
  return at::scalar_tensor(number, at::device(device).dtype(leaf.dtype));
}

/// The values of a call, and the signature of the buffers that they are copied to.
struct Example {
  const Signature& signature;
  const Flat& values;

  /// New, uninitialized buffers for the copied inputs; `InPlace` ones are passed through.
  [[nodiscard, gnu::cold]] Tensors allocate() const {
    const c10::InferenceMode ordinary{false};
    Tensors buffers;
    for (std::size_t i = 0; i < signature.slots.size(); ++i) {
      const Slot& slot = signature.slots[i];
      if (slot.kind == LeafKind::in_place) {
        buffers.push_back(*values.leaves[i].tensor);
      } else {
        const auto options = at::device(signature.device).dtype(slot.dtype);
        buffers.push_back(at::empty_strided(slot.sizes, slot.strides, options));
        if (slot.requires_grad) buffers.back().set_requires_grad(true);
      }
    }
    return buffers;
  }

  /// Fills what `allocate` gave, with ordinary operators.
  [[gnu::cold]] void load(const Tensors& buffers) const {
    const at::NoGradGuard no_grad;
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      const Slot& slot = signature.slots[i];
      const Leaf& leaf = values.leaves[i];
      if (slot.kind == LeafKind::in_place) continue;
      const at::Tensor from =
          leaf.tensor != nullptr ? *leaf.tensor : number_tensor(leaf, signature.device);
      for (auto pad = slot.pads.rbegin(); pad != slot.pads.rend(); ++pad) {
        buffers[i].slice(pad->dim, from.size(pad->dim)).fill_(pad->value);
      }
      corner(buffers[i], from.sizes()).copy_(from);
    }
  }

  [[nodiscard]] Tensors copy() const {
    Tensors buffers = allocate();
    load(buffers);
    return buffers;
  }
};

/// Checks what a body returned, and resolves lazy conjugation, which a copy of bytes would lose.
[[gnu::cold]] inline Signature accept_outputs(Bundled& out, PathsOf paths_of, c10::Device device) {
  for (at::Tensor& tensor : out.tensors) {
    if (!tensor.defined()) continue;
    if (tensor.is_conj() || tensor.is_neg() || tensor._is_zerotensor()) tensor = tensor.clone();
  }
  const auto kind = [&](std::size_t i) { return out.kinds[i]; };
  return signature_of("output", view_of(out.tensors, out.extents, kind), paths_of, device);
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
