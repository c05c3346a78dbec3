#pragma once

// What a graph was captured for, and the check of each call against it.

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/core/body.hpp"
#include "reprise/torch/extent.hpp"
#include "reprise/torch/interceptor.hpp"
#include "reprise/torch/layout_classes.hpp"

namespace reprise::detail {

/// Where the `Value`s of a call go: to its first tensor that is not on the CPU. Without any tensor
/// that is the current GPU, if there is one. The body runs there too, unless it uploads its inputs.
inline c10::Device device_for(const Flat& in) {
  bool any = false;
  for (const Leaf& leaf : in.leaves) {
    if (leaf.tensor == nullptr || !leaf.tensor->defined()) continue;
    if (!leaf.tensor->is_cpu()) return leaf.tensor->device();
    any = true;
  }
  if (any || !at::hasCUDA()) return c10::kCPU;
  return c10::impl::VirtualGuardImpl{c10::kCUDA}.getDevice();
}

/// One dimension that a bucket pads.
struct Pad {
  std::int64_t dim;
  c10::Scalar value;
  /// The last element is repeated instead.
  bool last = false;
};

/// One tensor of a bundle, as the graph has it.
struct Slot {
  LeafKind kind = LeafKind::tensor;
  at::ScalarType dtype = at::kFloat;
  at::DimVector sizes{};
  at::DimVector strides{};
  bool requires_grad = false;
  const void* address = nullptr;  ///< Of an `InPlace`.
  /// Where two of them meet, the first one's value counts.
  std::vector<Pad> pads{};
  /// It is on the CPU, though the graph is not.
  bool host = false;
  /// By how many elements the buffer of a copied input starts after an aligned address.
  std::int64_t misalignment = 0;
  /// The tensor is the result of an operation that autograd has recorded, and so is not a leaf.
  bool has_history = false;

  /// Whether the graph has a buffer for it on the device, which each call copies to or from.
  [[nodiscard]] bool staged() const { return kind != LeafKind::in_place && !host; }

  /// Takes the gaps, the repeats and the misalignment out of the layout that it has from `tensor`.
  void make_dense(const at::Tensor& tensor) {
    strides = dense_strides(tensor, sizes);
    misalignment = 0;
  }
};

struct Signature {
  std::string_view role;  ///< "input" or "output"
  c10::Device device = c10::kCPU;
  Extents extents;
  std::vector<Slot> slots;
  Paths paths;

  [[nodiscard]] std::string name(std::size_t slot) const {
    return field_name(role, paths.leaves[slot]);
  }

  [[nodiscard]] c10::Device device_of(const Slot& slot) const {
    return slot.host ? c10::kCPU : device;
  }

  [[nodiscard]] std::size_t copied_bytes() const {
    std::size_t bytes = 0;
    for (const Slot& slot : slots) {
      if (!slot.staged()) continue;
      bytes += static_cast<std::size_t>(c10::multiply_integers(slot.sizes)) *
               c10::elementSize(slot.dtype);
    }
    return bytes;
  }

  /// Throws `input_mismatch` unless `flat` fits.
  void check(const Flat& flat) const {
    if (c10::IntArrayRef{flat.extents} != c10::IntArrayRef{extents}) explain_extents(flat);
    for (std::size_t i = 0; i < slots.size(); ++i) {
      const Slot& slot = slots[i];
      const at::Tensor* tensor = flat.leaves[i].tensor;
      if (tensor == nullptr) continue;
      if (!tensor->defined() || !is_plain(*tensor) || tensor->scalar_type() != slot.dtype ||
          tensor->device() != device_of(slot) || tensor->sizes() != c10::IntArrayRef{slot.sizes} ||
          (slot.kind == LeafKind::in_place && !is_at(*tensor, slot))) {
        explain(i, *tensor);
      }
    }
  }

 private:
  static bool is_at(const at::Tensor& tensor, const Slot& slot) {
    return tensor.const_data_ptr() == slot.address &&
           tensor.strides() == c10::IntArrayRef{slot.strides};
  }

  [[noreturn, gnu::cold]] void explain_extents(const Flat& flat) const {
    const auto [path, given, captured] = first_difference(paths, flat.extents, extents);
    raise(Errc::input_mismatch, field_name(role, path), " has ", given, " but was captured with ",
          captured,
          "; pass what the example had, or use reprise::graphed, which makes a graph for each "
          "variant");
  }

  [[noreturn, gnu::cold]] void explain(std::size_t i, const at::Tensor& tensor) const {
    const Slot& slot = slots[i];
    const c10::IntArrayRef sizes = slot.sizes;
    const auto differs = [&](const char* what, const auto& given, const auto& captured,
                             const char* remedy) {
      return make_error(Errc::input_mismatch, name(i), " ", what, " ", given,
                        " but was captured as ", captured, "; ", remedy);
    };
    throw Exception{[&] {
      if (!tensor.defined()) return differs("is", "undefined", sizes, "pass a tensor");
      if (!is_plain(tensor)) {
        return differs("is", tensor.toString(), "a strided tensor", "convert it with to_dense()");
      }
      if (tensor.device() != device_of(slot))
        return differs("is on", tensor.device(), device_of(slot), "move it with to()");
      if (tensor.scalar_type() != slot.dtype) {
        return differs("has dtype", tensor.scalar_type(), slot.dtype, "convert it with to()");
      }
      if (tensor.sizes() != sizes) {
        return differs("has shape", tensor.sizes(), sizes, "pad it, or use reprise::graphed");
      }
      if (tensor.const_data_ptr() != slot.address) {
        return differs("is InPlace at address", tensor.const_data_ptr(), slot.address,
                       "pass the same memory, or capture again");
      }
      return differs("is InPlace with strides", tensor.strides(), c10::IntArrayRef{slot.strides},
                     "pass the same view, or capture again");
    }()};
  }
};

/// Throws unless every tensor of `flat` is a defined, strided one on `device` or the CPU.
[[gnu::cold]] inline Signature signature_of(std::string_view role, const Flat& flat,
                                            PathsOf paths_of, c10::Device device) {
  Signature signature{
      role, device, flat.extents, {}, paths_for(paths_of, flat.extents, flat.leaves.size())};
  const bool values_on_host = !device.is_cpu() && device_for(flat).is_cpu();
  for (const Leaf& leaf : flat.leaves) {
    const std::string name = signature.name(signature.slots.size());
    Slot& slot = signature.slots.emplace_back(Slot{leaf.kind, leaf.dtype});
    slot.host = values_on_host;
    if (leaf.tensor == nullptr) continue;
    const at::Tensor& tensor = *leaf.tensor;
    if (!tensor.defined()) {
      raise(Errc::invalid_argument, name,
            " is an undefined tensor; give it a value, or make the field a std::optional");
    }
    if (!is_plain(tensor)) {
      raise(Errc::invalid_argument, name, " is a ", tensor.toString(),
            ", but a bundle takes strided tensors only; pass its to_dense(), or its indices and "
            "values as fields of their own");
    }
    const bool in_place = leaf.kind == LeafKind::in_place;
    slot.host = tensor.is_cpu() && !device.is_cpu() && !in_place;
    if (tensor.device() != device && !slot.host) {
      raise(tensor.is_cpu() ? Errc::host_tensor : Errc::work_outside_capture, name, " is on ",
            tensor.device(), " but the graph runs on ", device, "; move it there");
    }
    slot.dtype = tensor.scalar_type();
    slot.sizes = tensor.sizes();
    slot.strides = in_place ? at::DimVector{tensor.strides()} : compact_strides(tensor);
    slot.misalignment = in_place ? 0 : misalignment_of(tensor);
    slot.requires_grad = tensor.requires_grad();
    slot.has_history = !tensor.is_leaf();
    slot.address = in_place ? tensor.const_data_ptr() : nullptr;
  }
  return signature;
}

/// The part of `tensor` that starts at index 0 and has the given sizes.
inline at::Tensor corner(const at::Tensor& tensor, c10::IntArrayRef sizes) {
  return tensor.as_strided(sizes, tensor.strides());
}

/// The number of a `Value`.
inline c10::Scalar number_in(const Leaf& leaf) {
  const Unrecorded unrecorded;
  std::uint64_t bits = leaf.bits;
  return at::from_blob(&bits, {}, leaf.dtype).item();
}

/// The number in a `Value`, as a 0-dim tensor.
inline at::Tensor number_tensor(const Leaf& leaf, c10::Device device) {
  return at::scalar_tensor(number_in(leaf), at::device(device).dtype(leaf.dtype));
}

/// Gives `buffer`, after filling it from `leaf` with ordinary operators.
inline at::Tensor filled(const at::Tensor& buffer, const Slot& slot, const Leaf& leaf) {
  const c10::NoGradGuard no_grad;
  const at::Tensor from =
      leaf.tensor != nullptr ? *leaf.tensor : number_tensor(leaf, buffer.device());
  copy_elements(corner(buffer, from.sizes()), from);
  for (auto pad = slot.pads.rbegin(); pad != slot.pads.rend(); ++pad) {
    const std::int64_t size = from.size(pad->dim);
    const at::Tensor padding = buffer.slice(pad->dim, size);
    pad->last&& size > 0 ? padding.copy_(buffer.narrow(pad->dim, size - 1, 1).clone())
                         : padding.fill_(pad->value);
  }
  return buffer;
}

/// A `Flat` over tensors that the caller keeps alive.
inline Flat view_of(const Tensors& tensors, const Extents& extents,
                    c10::function_ref<LeafKind(std::size_t)> kind) {
  Flat flat{{}, extents};
  for (const at::Tensor& tensor : tensors) {
    const at::ScalarType dtype = tensor.defined() ? tensor.scalar_type() : at::kFloat;
    flat.leaves.push_back({&tensor, kind(flat.leaves.size()), dtype, 0});
  }
  return flat;
}

}  // namespace reprise::detail
