#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <numeric>
#include <utility>
#include <vector>

#include "reprise/replay/aliasing.hpp"
#include "reprise/replay/form.hpp"
#include "reprise/replay/staging.hpp"
#include "reprise/torch/operands.hpp"

namespace reprise::detail {

/// The copies of one call: into a graph's buffers by its first nodes, and out of them by its last.
class CallCopies {
 public:
  /// Adds those nodes to `graph`, with room for so many `numbers` besides the inputs.
  /// Without `kernels` there are none, and the copies are plain ones.
  [[gnu::cold]] CallCopies(Graph& graph, const GraphBuffers& owner, std::size_t numbers,
                           const CopyKernels* kernels)
      : owner_(&owner) {
    std::vector<std::int64_t> in_ranks;
    std::vector<std::int64_t> out_ranks;
    for (std::size_t i = 0; i < owner.input.slots.size(); ++i) {
      const Slot& slot = owner.input.slots[i];
      if (!slot.staged()) continue;
      std::size_t copies = 1;
      for (auto pad = slot.pads.rbegin(); pad != slot.pads.rend(); ++pad)
        copies += pad->last ? copies : pad == slot.pads.rbegin() ? 0 : 1;
      in_ranks.insert(in_ranks.end(), copies, std::ssize(slot.sizes));
      if (owner.written[i]) out_ranks.push_back(std::ssize(slot.sizes));
    }
    in_ranks.insert(in_ranks.end(), numbers, 0);
    for (const Slot& slot : owner.output.slots) {
      if (slot.staged()) out_ranks.push_back(std::ssize(slot.sizes));
    }
    inputs = CopyStage{kernels, in_ranks};
    outputs = CopyStage{kernels, out_ranks};
    for (std::size_t i = 0; i < inputs.nodes(); ++i)
      ids_.push_back(graph.add_first(inputs.params(i)));
    for (std::size_t i = 0; i < outputs.nodes(); ++i)
      ids_.push_back(graph.add_last(outputs.params(i)));
  }

  /// Of the nodes for the inputs, and then of those for the outputs.
  [[nodiscard]] const std::vector<NodeId>& ids() const { return ids_; }

  /// From now on `update` is for instances of `form`. The last nodes of its graph are those of the
  /// copies, and so are the last of its first segment and of its last.
  void follow(const Form& form) {
    std::iota(ids_.begin(), ids_.end(), static_cast<NodeId>(form.graph->size() - ids_.size()));
    std::vector<cudaGraphNode_t> nodes;
    const auto add_last = [&](const Graph& graph, std::size_t count) {
      for (auto id = static_cast<NodeId>(graph.size() - count); id < graph.size(); ++id)
        nodes.push_back(graph.node(id));
    };
    if (form.segments.size() < 2) {
      add_last(form.segments.empty() ? *form.graph : form.segments[0], ids_.size());
    } else {
      add_last(form.segments.front(), inputs.nodes());
      add_last(form.segments.back(), outputs.nodes());
    }
    follow(std::move(nodes));
  }

  /// The same for a graph that has these nodes. Those of a side that it does not copy are null.
  void follow(std::vector<cudaGraphNode_t> nodes) {
    inputs.forget();
    outputs.forget();
    nodes_ = std::move(nodes);
  }

  void clear() {
    inputs.clear();
    outputs.clear();
    temporaries_.clear();
  }

  /// Adds the copies from the tensors and numbers of `in`, and back to those that the body writes.
  void add_inputs(const Flat& in, const AliasRules& aliases) {
    aliases.check_written_inputs(in);
    for (std::size_t i = 0; i < in.leaves.size(); ++i) {
      const Leaf& leaf = in.leaves[i];
      const at::Tensor& buffer = owner_->input_buffers[i];
      if (!owner_->input.slots[i].staged()) continue;
      if (leaf.tensor == nullptr) {
        inputs.add_number(buffer.mutable_data_ptr(), leaf.bits, buffer.element_size());
        continue;
      }
      const at::Tensor* from = leaf.tensor;
      const bool own = aliases.check_source(in, i);
      if (own && is_view_of(*from, buffer) && !from->is_conj() && !from->is_neg()) continue;
      if (owner_->written[i]) {
        outputs.add({from, &buffer});
      } else if (own || from->is_conj() || from->is_neg() || from->_is_zerotensor()) {
        from = &temporaries_.emplace_back(from->detach().clone());
      }
      add_padded(buffer, *from, owner_->input.slots[i].pads);
    }
  }

  /// Either may be null, to leave that side alone.
  void update(cudaGraphExec_t first, cudaGraphExec_t last) {
    if (first != nullptr) inputs.update(first, nodes_);
    if (last != nullptr)
      outputs.update(last, c10::ArrayRef<cudaGraphNode_t>{nodes_}.slice(inputs.nodes()));
  }

  /// The copies that are no nodes come before the first launch of a call, and after its last.
  void before() const { inputs.run_plainly(owner_->input.device.index()); }
  void after(bool by_nodes = true) {
    const c10::DeviceIndex device = owner_->input.device.index();
    by_nodes ? outputs.run_plainly(device) : outputs.launch(device);
    temporaries_.clear();
  }

  CopyStage inputs;
  CopyStage outputs;

 private:
  /// A copy has one pad value, so each change of value splits off a slab.
  void add_padded(const at::Tensor& to, const at::Tensor& from, c10::ArrayRef<Pad> pads) {
    if (pads.empty()) return inputs.add({&to, &from});
    const Pad& pad = pads.front();
    const c10::ArrayRef<Pad> later = pads.slice(1);
    const auto alike = [&](const Pad& other) {
      return !other.last && other.value.toComplexDouble() == pad.value.toComplexDouble();
    };
    if (!pad.last && std::ranges::all_of(later, alike)) return inputs.add({&to, &from, &pad.value});
    const std::int64_t size = from.size(pad.dim);
    if (size == to.size(pad.dim)) return add_padded(to, from, later);

    const std::int64_t rest = to.size(pad.dim) - size;
    const at::Tensor& slab = part_of(to, pad.dim, size, rest);
    if (pad.last && size > 0) {
      add_padded(slab, part_of(from, pad.dim, size - 1, rest, /*repeats=*/true), later);
    } else {
      inputs.add({&slab, &part_of(from, pad.dim, 0, 0), &pad.value});
    }
    add_padded(part_of(to, pad.dim, 0, size), from, later);
  }

  /// As `narrow`, or with the element at `start` throughout, but without the dispatcher.
  const at::Tensor& part_of(const at::Tensor& whole, std::int64_t dim, std::int64_t start,
                            std::int64_t length, bool repeats = false) {
    const at::Tensor& part = temporaries_.emplace_back(
        alias_on(whole.storage(), whole, start * whole.stride(dim) * whole.element_size()));
    part.unsafeGetTensorImpl()->set_size(dim, length);
    if (repeats) part.unsafeGetTensorImpl()->set_stride(dim, 0);
    return part;
  }

  const GraphBuffers* owner_;
  std::vector<NodeId> ids_;
  std::vector<cudaGraphNode_t> nodes_;
  std::deque<at::Tensor> temporaries_;
};

}  // namespace reprise::detail
