#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/cuda/graph.hpp"
#include "reprise/kernel/backend.hpp"
#include "reprise/program/folding.hpp"
#include "reprise/replay/aliasing.hpp"

namespace reprise::detail {

/// A generated kernel that reads a call's inputs, or writes its outputs, where they are.
struct FoldedKernel {
  NodeId node = 0;
  const DeviceFunction* function = nullptr;
  FusedLaunch launch{};
  std::vector<Relocation> inputs{};
  std::vector<Relocation> outputs{};
};

struct Folding {
  bool inputs = false;
  bool outputs = false;
  std::vector<FoldedKernel> kernels{};
};

/// As `CudaExecutable::foldable`, as far as the buffers of that side decide it.
[[gnu::cold]] inline std::optional<std::vector<Range>> foldable_buffers(const GraphBuffers& graph,
                                                                        const AliasRules& aliases,
                                                                        bool outputs) {
  const Signature& side = outputs ? graph.output : graph.input;
  std::vector<Range> ranges;
  for (std::size_t i = 0; i < side.slots.size(); ++i) {
    const at::Tensor& buffer = (outputs ? graph.output_buffers : graph.input_buffers)[i];
    const Range range =
        ranges.emplace_back(side.slots[i].kind == LeafKind::in_place ? Range{} : range_of(buffer));
    const auto shows = [&](const at::Tensor& other) { return range_of(other).overlaps(range); };
    if (range.empty()) continue;
    if (side.slots[i].kind != LeafKind::tensor || !buffer.is_non_overlapping_and_dense() ||
        range.begin % 16 != 0 || aliases.lasts(range) ||
        (!outputs && std::ranges::any_of(graph.output_buffers, shows))) {
      return std::nullopt;
    }
  }
  return ranges;
}

/// A graph without the copy nodes of one side or both, for calls whose tensors are laid out as its
/// buffers are.
class DirectForm {
 public:
  /// `copies` are the graph's last nodes, of which the first `input_nodes` are for the inputs.
  [[gnu::cold]] DirectForm(const Graph& staged, bool priorities, Folding folding,
                           const std::vector<NodeId>& copies, std::size_t input_nodes)
      : folding_(std::move(folding)) {
    std::vector<NodeId> ids(staged.size() - copies.size());
    std::iota(ids.begin(), ids.end(), 0);
    std::vector<NodeId> origins = ids;
    for (std::size_t i = 0; i < copies.size(); ++i) {
      const bool folded = i < input_nodes ? folding_.inputs : folding_.outputs;
      ids.push_back(folded ? no_node : static_cast<NodeId>(origins.size()));
      if (!folded) origins.push_back(copies[i]);
    }
    Topology rest{origins.size()};
    for (const auto [from, to] : staged.topology().edges) {
      if (ids[from] != no_node && ids[to] != no_node) rest.edges.push_back({ids[from], ids[to]});
    }
    graph_.emplace(staged.rebuilt(rest, origins, {}));
    exec_ = graph_->instantiate(priorities);
    for (const NodeId id : copies)
      copy_nodes_.push_back(ids[id] == no_node ? nullptr : graph_->node(ids[id]));
  }

  [[nodiscard]] cudaGraphExec_t exec() const { return exec_.get(); }
  /// Null for those that it lacks.
  [[nodiscard]] const std::vector<cudaGraphNode_t>& copy_nodes() const { return copy_nodes_; }

  [[nodiscard]] bool serves(const GraphBuffers& graph, const Flat& in, const Tensors& out) const {
    const auto alike = [](const at::Tensor& tensor, const at::Tensor& buffer) {
      return tensor.sizes() == buffer.sizes() && tensor.strides() == buffer.strides() &&
             !tensor.is_neg() && !tensor._is_zerotensor() &&
             address_of(tensor.const_data_ptr()) % 16 == 0;
    };
    for (const FoldedKernel& kernel : folding_.kernels) {
      for (const Relocation& each : kernel.inputs) {
        if (!alike(*in.leaves[each.buffer].tensor, graph.input_buffers[each.buffer])) return false;
      }
      for (const Relocation& each : kernel.outputs) {
        if (!alike(out[each.buffer], graph.output_buffers[each.buffer])) return false;
      }
    }
    return true;
  }

  /// For a call that it serves. Launches that are already enqueued are not affected.
  void point(const Flat& in, const Tensors& out) {
    for (FoldedKernel& kernel : folding_.kernels) {
      bool changed = !pointed_;
      const auto set = [&](const Relocation& each, const at::Tensor& tensor) {
        const std::uint64_t address = address_of(tensor.const_data_ptr()) + each.offset;
        changed |= std::exchange(kernel.launch.words[each.word], address) != address;
      };
      for (const Relocation& each : kernel.inputs) set(each, *in.leaves[each.buffer].tensor);
      for (const Relocation& each : kernel.outputs) set(each, out[each.buffer]);
      if (!changed) continue;
      void* argument = kernel.launch.words.data();
      const bool others_pointed = std::exchange(pointed_, false);  // In case the update fails.
      kernel.function
          ->node(kernel.launch.blocks, kernel.launch.threads, &argument, kernel.launch.shared_bytes)
          .assign_to(exec(), graph_->node(kernel.node));
      pointed_ = others_pointed;
    }
    pointed_ = true;
  }

 private:
  Folding folding_;
  std::optional<Graph> graph_;
  UniqueExec exec_;
  std::vector<cudaGraphNode_t> copy_nodes_;
  bool pointed_ = true;  ///< The executable graph holds the words of each kernel.
};

}  // namespace reprise::detail
