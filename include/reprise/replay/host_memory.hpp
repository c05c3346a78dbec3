#pragma once

// The CPU tensors of a graph are not copied to buffers of its own. Each call binds its slots to the
// caller's inputs, and to what its breaks produce.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/replay/executable.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

class HostMemory {
 public:
  /// Puts tensors that a user may see in the place of the CPU buffers of `graph`.
  [[gnu::cold]] HostMemory(GraphBuffers& graph, std::vector<HostSlot> slots, Tensors outputs)
      : graph_(&graph), slots_(std::move(slots)), outputs_(std::move(outputs)) {
    bindings.resize(slots_.size());
    for (std::size_t i = 0; i < slots_.size(); ++i)
      index_[slots_[i].storage.unsafeGetStorageImpl()] = i;
    const c10::InferenceMode ordinary{false};
    const auto renew = [](const Signature& side, Tensors& buffers) {
      for (std::size_t i = 0; i < buffers.size(); ++i) {
        const Slot& slot = side.slots[i];
        if (slot.host) buffers[i] = at::empty_strided(slot.sizes, slot.strides, slot.dtype);
      }
    };
    renew(graph.input, graph.input_buffers);
    renew(graph.output, graph.output_buffers);
  }

  /// What `begin` gives for the inputs that the graph was made for.
  [[nodiscard]] std::uint64_t expected() const {
    std::uint64_t route = 1;
    for (const HostSlot& slot : slots_) {
      if (slot.input && slot.exposed) route = mix(route, slot.expected);
    }
    return route;
  }

  /// Binds the inputs of a call, or with null the graph's own. Gives a digest of the guarded ones.
  std::uint64_t begin(const Flat* in) {
    end();  // The last call may have thrown.
    std::uint64_t route = 1;
    for (std::size_t s = 0; s < slots_.size(); ++s) {
      const std::optional<std::size_t> i = slots_[s].input;
      if (!i) break;
      const at::Tensor& buffer = graph_->input_buffers[*i];
      const Leaf leaf = in != nullptr ? in->leaves[*i] : leaf_of<LeafKind::tensor>(buffer);
      const Slot& slot = graph_->input.slots[*i];
      // A guard may fail after the body has written to it.
      const bool usable = leaf.tensor != nullptr && !graph_->written[*i] &&
                          !leaf.tensor->is_conj() && !leaf.tensor->is_neg() &&
                          leaf.tensor->sizes() == buffer.sizes() &&
                          leaf.tensor->strides() == buffer.strides();
      const at::Tensor tensor =
          usable ? *leaf.tensor
                 : filled(empty_at(slot.sizes, slot.strides, 0, buffer.options()), slot, leaf);
      bindings[s] = {tensor.storage(), tensor.storage_offset() * tensor.element_size()};
      if (slots_[s].exposed) route = mix(route, digest_values(tensor));
    }
    return route;
  }

  /// Lets go of the call's tensors.
  void end() { std::ranges::fill(bindings, HostBinding{}); }

  /// What a CPU `operand` stands for in this call.
  at::Tensor bind(const at::Tensor& operand) {
    const std::optional<std::size_t> s = slot_of(operand);
    if (!s) return operand;
    HostBinding& binding = bindings[*s];
    if (!binding.storage) {
      const HostSlot& slot = slots_[*s];
      binding.storage = {c10::Storage::use_byte_size_t{}, slot.storage.sym_nbytes(),
                         slot.storage.allocator(), /*resizable=*/true};
      std::ranges::copy(slot.initial, static_cast<char*>(binding.storage.mutable_data()));
    }
    return alias_on(binding.storage, operand, binding.shift);
  }

  /// The same, for whoever may change or keep it.
  at::Tensor lend(const at::Tensor& operand) {
    return slot_of(operand) ? bind(operand) : with_own_bytes(operand);
  }

  /// A break has given `result` where its captured run had `operand`.
  void produce(const at::Tensor& operand, const at::Tensor& result) {
    const std::optional<std::size_t> s = slot_of(operand);
    if (!s) return;
    if (result.strides() != operand.strides() || result.is_conj() != operand.is_conj()) {
      bind(operand).copy_(result);
    } else {
      const std::int64_t offset = result.storage_offset() - operand.storage_offset();
      bindings[*s] = {result.storage(), offset * result.element_size()};
    }
  }

  /// The input at `position`, as the body sees it.
  at::Tensor input(std::size_t position) {
    const auto s =
        std::ranges::find_if(slots_, [&](const HostSlot& slot) { return slot.input == position; }) -
        slots_.begin();
    return alias_on(bindings[s].storage, graph_->input_buffers[position], bindings[s].shift);
  }

  /// For the caller to keep.
  at::Tensor output(std::size_t position) {
    const std::optional<std::size_t> s = slot_of(outputs_[position]);
    const at::Tensor result = bind(outputs_[position]);
    return s && !slots_[*s].input ? result : result.clone();
  }

  /// One for each slot.
  std::vector<HostBinding> bindings;

 private:
  [[nodiscard]] std::optional<std::size_t> slot_of(const at::Tensor& operand) const {
    const auto found = index_.find(operand.storage().unsafeGetStorageImpl());
    return found == index_.end() ? std::nullopt : std::optional{found->second};
  }

  const GraphBuffers* graph_;
  std::vector<HostSlot> slots_;
  /// An operand for each output that is on the CPU.
  Tensors outputs_;
  std::unordered_map<const c10::StorageImpl*, std::size_t> index_;
};

}  // namespace reprise::detail
