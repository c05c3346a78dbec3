#pragma once

// How a script keeps the arguments and the results of an operator. It keeps them as they were, with
// a *hole* in the place of each tensor on the device. A small CPU tensor is kept by its values.

#include <ATen/core/ivalue.h>

#include <bit>
#include <cstdint>
#include <utility>

#include "reprise/torch/digest.hpp"
#include "reprise/torch/layout.hpp"
#include "reprise/torch/operands.hpp"

namespace reprise::detail {

/// A hole is a tensor without a storage. Copies of these headers need not agree on its address.
inline const at::Tensor& hole() {
  static const auto* const tensor = new at::Tensor{at::detail::make_tensor<c10::TensorImpl>(
      c10::DispatchKeySet{c10::DispatchKey::CPU}, caffe2::TypeMeta::Make<float>(), c10::kCPU)};
  return *tensor;
}

inline bool is_hole(const at::Tensor& kept) {
  return kept.defined() && !kept.unsafeGetTensorImpl()->unsafe_storage();
}

/// Whether an operator on `device` takes the values of `tensor` from the host.
inline bool is_host_value(const at::Tensor& tensor, c10::Device device) {
  return device.is_cpu() ? tensor.unsafeGetTensorImpl()->is_wrapped_number() : tensor.is_cpu();
}

/// Whether a script can keep `value` and compare it with a later one. Objects and streams have
/// state of their own.
inline bool is_comparable(const c10::IValue& value) {
  if (value.isList()) return std::ranges::all_of(value.toListRef(), is_comparable);
  return value.isNone() || value.isTensor() || value.isInt() || value.isDouble() ||
         value.isBool() || value.isComplexDouble() || value.isString() || value.isDevice() ||
         value.isGenerator();
}

/// A copy of `value` that shares no list with it. `replace` gives what stands for each tensor.
inline c10::IValue kept_copy(const c10::IValue& value,
                             c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  return value.isIntList() ? c10::IValue{value.toList().copy()} : map_tensors(value, replace);
}

/// A copy of a CPU tensor that later writes to it leave alone.
inline at::Tensor kept_copy(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
  const c10::InferenceMode ordinary{false};
  const c10::Storage copy{c10::Storage::use_byte_size_t{},
                          static_cast<std::int64_t>(range_of(tensor).size()),
                          c10::GetAllocator(at::kCPU)};
  std::ranges::copy(host_bytes(range_of(tensor)), static_cast<char*>(copy.mutable_data()));
  return alias_on(copy, tensor, -tensor.storage_offset() * tensor.element_size());
}

/// For a CPU tensor that a script has kept, and any other tensor.
inline bool has_same_values(const at::Tensor& kept, const at::Tensor& given) {
  const auto is_wrapped = [](const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->is_wrapped_number();
  };
  return given.is_cpu() && !is_hole(given) && is_wrapped(kept) == is_wrapped(given) &&
         is_plain(given) && kept.dtype() == given.dtype() && kept.sizes() == given.sizes() &&
         kept.strides() == given.strides() && !given.requires_grad() && !given.is_conj() &&
         !given.is_neg() && host_bytes(range_of(kept)) == host_bytes(range_of(given));
}

/// Whether `given` equals the value that a script has `kept`. `fills_hole` is asked about the
/// tensor that stands in the place of each hole.
template <class FillsHole>
bool is_same_argument(const c10::IValue& kept, const c10::IValue& given, FillsHole& fills_hole) {
  if (kept.isTensor()) {
    if (!given.isTensor()) return false;
    const at::Tensor& mine = kept.toTensor();
    const at::Tensor& theirs = given.toTensor();
    if (!mine.defined() || !theirs.defined()) return mine.defined() == theirs.defined();
    return is_hole(mine) ? fills_hole(theirs) : has_same_values(mine, theirs);
  }
  if (kept.isInt()) return given.isInt() && kept.toInt() == given.toInt();
  if (kept.isNone()) return given.isNone();
  if (kept.isBool()) return given.isBool() && kept.toBool() == given.toBool();
  if (kept.isList()) {
    const auto same = [&](const c10::IValue& a, const c10::IValue& b) {
      return is_same_argument(a, b, fills_hole);
    };
    return given.isList() && std::ranges::equal(kept.toListRef(), given.toListRef(), same);
  }
  // The digests of the other kinds tell them apart, and compare numbers by their bits.
  return !given.isTensor() && !given.isList() && digest_of(kept) == digest_of(given);
}

/// The digest of a kept value, without its holes.
inline std::uint64_t digest_of_kept(const c10::IValue& kept) {
  std::uint64_t digest = digest_of(kept);
  for_each_tensor(kept, [&](const at::Tensor& tensor) {
    digest = mix(digest, is_hole(tensor) ? 1 : digest_contents(tensor));
  });
  return digest;
}

}  // namespace reprise::detail
