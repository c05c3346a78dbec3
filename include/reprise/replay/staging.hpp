#pragma once

// The copies between a caller's tensors and a graph's own, as kernel nodes of that graph.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "reprise/cuda/kernel_launch.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/kernel/module.hpp"
#include "reprise/replay/copy_table.hpp"
#include "reprise/torch/layout_classes.hpp"

namespace reprise::detail {

/// Between tensors of one dtype and rank, with any strides. In a dimension where `to` is smaller
/// the source is cut; where it is larger the rest becomes `pad`.
struct Copy {
  const at::Tensor* to = nullptr;
  const at::Tensor* from = nullptr;
  /// Null means zero.
  const c10::Scalar* pad = nullptr;
};

/// What the kernel does with `copy`, by libtorch's operators. Like the kernel it leaves no trace in
/// autograd or in version counters.
inline void copy_plainly(const Copy& copy) {
  const c10::InferenceMode inference;
  const at::AutoDispatchBelowADInplaceOrView unversioned;
  at::Tensor to = *copy.to;
  at::Tensor from = *copy.from;
  for (std::int64_t d = 0; d < to.dim(); ++d) {
    if (to.size(d) > from.size(d)) to = to.narrow(d, 0, from.size(d));
    if (to.size(d) < from.size(d)) from = from.narrow(d, 0, to.size(d));
  }
  if (to.numel() != copy.to->numel()) {
    copy.pad != nullptr ? copy.to->fill_(*copy.pad) : copy.to->zero_();
  }
  copy_elements(to, from, /*non_blocking=*/true);
}

/// The copy kernel in each of its sizes, loaded on one device.
class CopyKernels {
 public:
  /// Throws where it cannot be compiled or loaded. The first call may wait for the compiler.
  static const CopyKernels& on(c10::DeviceIndex device) {
    return once_per_process<CopyKernels>(std::to_string(device),
                                         [&] { return CopyKernels{device}; });
  }

  [[nodiscard]] c10::DeviceIndex device() const noexcept { return device_; }

  /// A launch that runs a table. It points to that, by way of `argument`.
  [[nodiscard]] KernelLaunch params(CopyTable& work, void*& argument) const {
    // CUDA only reads it.
    argument = const_cast<CopyTable::Word*>(work.finish().data());
    return {kernels_[work.size_class()], dim3{work.blocks()}, dim3{copy_kernel::threads},
            &argument};
  }

 private:
  explicit CopyKernels(c10::DeviceIndex device) : device_(device) {
    const c10::cuda::CUDAGuard on_device{device};
    const std::vector<std::string> names = copy_kernel::names();
    for (std::size_t i = 0; i < kernels_.size(); ++i)
      kernels_[i] = load_module(copy_kernel::source(), {&names[i], 1}, device).function(0);
  }

  std::array<CUfunction, copy_kernel::capacities.size()> kernels_{};
  c10::DeviceIndex device_;
};

/// All the copies of one direction. They run in no particular order, so none may write what
/// another reads or writes.
class CopyStage {
 public:
  CopyStage() = default;

  /// `ranks` has one rank for each item that a call may add, 0 for a number. Without `kernels` the
  /// items are kept for `run_plainly`.
  CopyStage(const CopyKernels* kernels, c10::IntArrayRef ranks) : kernels_(kernels) {
    if (kernels == nullptr) return;
    std::size_t room = 0;
    for (const std::int64_t rank : ranks) {
      const std::size_t needed = room_for(rank);
      if (room + needed > CopyTable::max_room) {
        parts_.push_back({CopyTable{room}});
        room = 0;
      }
      room += needed;
    }
    if (room != 0) parts_.push_back({CopyTable{room}});
  }

  void clear() noexcept {
    for (Part& part : parts_) part.table.clear();
    filling_ = 0;
    copies_.clear();
    spans_.clear();
    numbers_.clear();
  }

  /// Items come in the order of `ranks`; any may be left out.
  void add(const Copy& copy) {
    if (kernels_ == nullptr) {
      copies_.push_back(copy);
    } else {
      table_for(copy.to->dim()).add(*copy.to, *copy.from, copy.pad);
    }
  }

  /// Counts as an item of rank 1.
  void add_bytes(void* to, const void* from, std::size_t bytes) {
    if (kernels_ == nullptr) {
      spans_.emplace_back(to, from, bytes);
    } else {
      table_for(1).add_bytes(to, from, bytes);
    }
  }

  /// Writes the low `bytes` bytes of `bits`: 1, 2, 4 or 8.
  void add_number(void* to, std::uint64_t bits, std::size_t bytes) {
    if (kernels_ == nullptr) {
      numbers_.push_back({to, bits, bytes});
    } else {
      table_for(0).add_number(to, bits, bytes);
    }
  }

  /// How many kernel nodes the worst case needs.
  [[nodiscard]] std::size_t nodes() const noexcept { return parts_.size(); }

  /// The launch of one node, for the items added so far. Valid until the next call.
  [[nodiscard]] KernelLaunch params(std::size_t index) {
    return kernels_->params(parts_.at(index).table, argument_);
  }

  /// Points the nodes at the items added so far, and disables those that have none. Launches that
  /// are already enqueued are not affected. The graph's device must be current.
  void update(cudaGraphExec_t exec, c10::ArrayRef<cudaGraphNode_t> handles) {
    for (std::size_t i = 0; i < parts_.size() && handles[i] != nullptr; ++i) {
      Part& part = parts_[i];
      const bool wanted = !part.table.empty();
      if (part.enabled != wanted) {
        check_cuda(cudaGraphNodeSetEnabled(exec, handles[i], wanted ? 1 : 0), "switch a copy node");
        part.enabled = wanted;
      }
      const c10::ArrayRef<CopyTable::Word> words = part.table.finish();
      if (!wanted || words.equals(part.sent)) continue;
      part.sent.clear();
      params(i).assign_to(exec, handles[i]);
      part.sent.assign(words.begin(), words.end());
    }
  }

  /// Makes the next `update` assume nothing, as it must for another executable graph.
  void forget() noexcept {
    for (Part& part : parts_) {
      part.sent.clear();
      part.enabled.reset();
    }
  }

  /// Without kernels, enqueues the items on the current stream; what they point to must still live.
  void run_plainly(c10::DeviceIndex device) const {
    for (const Copy& copy : copies_) copy_plainly(copy);
    for (const auto& [to, from, bytes] : spans_) {
      check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice,
                                 c10::cuda::getCurrentCUDAStream(device)),
                 "copy memory");
    }
    for (const Number& number : numbers_) number.write({c10::kCUDA, device});
  }

  /// Enqueues the items on the current stream, as no part of a graph.
  void launch(c10::DeviceIndex device) {
    run_plainly(device);
    for (std::size_t i = 0; i < parts_.size() && !parts_[i].table.empty(); ++i)
      params(i).enqueue(c10::cuda::getCurrentCUDAStream(device));
  }

 private:
  struct Part {
    CopyTable table;
    /// What the executable graph's node is known to hold.
    std::vector<CopyTable::Word> sent{};
    std::optional<bool> enabled{};
  };

  struct Number {
    void* to;
    std::uint64_t bits;
    std::size_t bytes;

    void write(c10::Device device) const {
      const c10::InferenceMode inference;
      const auto as = [&](auto value) {
        const auto options = at::TensorOptions{device}.dtype<decltype(value)>();
        at::from_blob(to, {1}, options).fill_(value);
      };
      if (bytes == 1) as(static_cast<std::int8_t>(bits));
      if (bytes == 2) as(static_cast<std::int16_t>(bits));
      if (bytes == 4) as(static_cast<std::int32_t>(bits));
      if (bytes == 8) as(static_cast<std::int64_t>(bits));
    }
  };

  /// Dimensions of size 1 take no room, and no tensor has 64 larger ones.
  static std::size_t room_for(std::int64_t rank) {
    return CopyTable::worst_case(static_cast<std::size_t>(std::min<std::int64_t>(rank, 64)));
  }

  /// Most items take far less than their worst case, so the later nodes usually stay empty.
  CopyTable& table_for(std::int64_t rank) {
    const std::size_t needed = room_for(rank);
    while (filling_ + 1 < parts_.size() && parts_[filling_].table.room() < needed) ++filling_;
    return parts_.at(filling_).table;
  }

  const CopyKernels* kernels_ = nullptr;
  std::vector<Part> parts_;
  std::size_t filling_ = 0;
  void* argument_ = nullptr;
  std::vector<Copy> copies_;
  std::vector<std::tuple<void*, const void*, std::size_t>> spans_;
  std::vector<Number> numbers_;
};

}  // namespace reprise::detail
