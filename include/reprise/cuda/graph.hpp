#pragma once

// Owners of CUDA graphs, and the edits made to one between capture and instantiation.

#include <c10/util/SmallVector.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <numeric>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "reprise/cuda/capture_info.hpp"
#include "reprise/cuda/kernel_launch.hpp"
#include "reprise/cuda/marks.hpp"

namespace reprise::detail {

/// Destroys in relaxed mode, so that a capture under way on this thread stays valid.
struct DestroyGraph {
  void operator()(cudaGraph_t graph) const noexcept { relaxed(cudaGraphDestroy, graph); }
  void operator()(cudaGraphExec_t exec) const noexcept { relaxed(cudaGraphExecDestroy, exec); }

 private:
  template <class Handle>
  static void relaxed(cudaError_t (*destroy)(Handle), Handle handle) noexcept {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    const bool exchanged = succeeded(cudaThreadExchangeStreamCaptureMode(&mode));
    succeeded(destroy(handle));
    if (exchanged) succeeded(cudaThreadExchangeStreamCaptureMode(&mode));
  }
};
using UniqueGraph = std::unique_ptr<std::remove_pointer_t<cudaGraph_t>, DestroyGraph>;
using UniqueExec = std::unique_ptr<std::remove_pointer_t<cudaGraphExec_t>, DestroyGraph>;

/// A graph whose nodes are numbered. Kernel nodes are added for the current device.
class Graph {
 public:
  explicit Graph(UniqueGraph graph) : graph_(std::move(graph)) {
    std::size_t count = 0;
    check_cuda(cudaGraphGetNodes(get(), nullptr, &count), "count a graph's nodes");
    std::vector<cudaGraphNode_t> nodes(count);
    if (count != 0) check_cuda(cudaGraphGetNodes(get(), nodes.data(), &count), "list graph nodes");
    for (cudaGraphNode_t handle : nodes) {
      cudaGraphNodeType kind{};
      // The runtime has no name for some of the driver's node types.
      enrol(handle, succeeded(cudaGraphNodeGetType(handle, &kind)) ? kind : cudaGraphNodeTypeCount);
    }

    constexpr auto get_edges = REPRISE_WITH_EDGE_DATA(cudaGraphGetEdges, _v2);
    check_cuda(get_edges(get(), nullptr, nullptr, nullptr, &count), "count a graph's edges");
    if (count == 0) return;
    std::vector<cudaGraphNode_t> from(count);
    std::vector<cudaGraphNode_t> to(count);
    std::vector<cudaGraphEdgeData> data(count);
    check_cuda(get_edges(get(), from.data(), to.data(), data.data(), &count), "list graph edges");
    for (std::size_t i = 0; i < count; ++i) {
      const Edge edge{id_of(from[i]), id_of(to[i])};
      topology_.edges.push_back(edge);
      if (data[i].type != 0 || data[i].from_port != 0 || data[i].to_port != 0) {
        edge_data_.emplace(edge, data[i]);
      }
    }
  }

  [[nodiscard]] cudaGraph_t get() const noexcept { return graph_.get(); }
  [[nodiscard]] std::size_t size() const noexcept { return nodes_.size(); }
  [[nodiscard]] cudaGraphNode_t node(NodeId id) const { return nodes_.at(id); }
  [[nodiscard]] cudaGraphNodeType type(NodeId id) const { return types_.at(id); }
  [[nodiscard]] const Topology& topology() const noexcept { return topology_; }

  [[nodiscard]] NodeId id_of(cudaGraphNode_t handle) const {
    const auto found = ids_.find(handle);
    if (found == ids_.end()) {
      raise(Errc::capture_failed,
            "a node made during the capture is not in its graph; do not edit the graph or begin "
            "another capture inside the body");
    }
    return found->second;
  }

  /// Whether `replace` and `rewired` are possible. Allocation and conditional nodes forbid them,
  /// and a child graph may hold either.
  [[nodiscard]] bool editable() const {
    return std::all_of(types_.begin(), types_.end(), [](cudaGraphNodeType kind) {
      return kind < cudaGraphNodeTypeMemAlloc && kind != cudaGraphNodeTypeGraph;
    });
  }

  /// For each node, whether it is a kernel, a fill, a copy or empty.
  [[nodiscard]] std::vector<bool> ordinary_nodes() const {
    std::vector<bool> ordinary;
    for (const cudaGraphNodeType kind : types_) {
      ordinary.push_back(kind <= cudaGraphNodeTypeMemset || kind == cudaGraphNodeTypeEmpty);
    }
    return ordinary;
  }

  /// The graphs between the `cuts`, without those. Nodes keep their order. None if it has no cuts.
  [[nodiscard]] std::vector<Graph> segments() const {
    std::vector<Graph> result;
    if (cuts.empty()) return result;
    // Each part is a clone, so halving takes far less than cutting off one after another.
    const std::size_t middle = cuts.size() / 2;
    const std::vector<std::size_t> places = segments_between(topology_, cuts);
    for (const bool later : {false, true}) {
      std::vector<NodeId> origins;
      std::vector<NodeId> ids(size(), no_node);
      for (NodeId id = 0; id < size(); ++id) {
        if (id == cuts[middle] || (places[id] > middle) != later) continue;
        ids[id] = static_cast<NodeId>(origins.size());
        origins.push_back(id);
      }
      Topology part{origins.size()};
      for (const auto [from, to] : topology_.edges) {
        if (ids[from] != no_node && ids[to] != no_node) part.edges.push_back({ids[from], ids[to]});
      }
      Graph half = rebuilt(part, origins, {});
      std::ranges::move(half.segments(), std::back_inserter(result));
      if (half.cuts.empty()) result.push_back(std::move(half));
    }
    return result;
  }

  /// Adds a kernel that runs before every other node.
  NodeId add_first(const KernelLaunch& params) { return add_at_end(params, Role::first); }

  /// Adds a kernel that runs after every other node. It may be one that `waits` by itself.
  NodeId add_last(const KernelLaunch& params, bool waits = false) {
    return add_at_end(params, waits ? Role::waits : Role::last);
  }

  /// The nodes that were added first, or those that were added `last`.
  [[nodiscard]] std::vector<NodeId> ends(bool last) const {
    std::vector<NodeId> found;
    for (NodeId id = 0; id < size(); ++id) {
      if (roles_[id] == (last ? Role::last : Role::first)) found.push_back(id);
    }
    return found;
  }

  /// Puts a kernel in a node's place. Its edges become ordinary ones, as the kernel knows no
  /// others.
  void replace(NodeId id, const KernelLaunch& params) {
    const auto touches = [id](Edge edge) { return edge.from == id || edge.to == id; };
    cudaGraphNode_t replacement = params.add_to(get());
    check_cuda(cudaGraphDestroyNode(node(id)), "remove a graph node");
    ids_.erase(std::exchange(nodes_[id], replacement));
    ids_[replacement] = id;
    types_[id] = cudaGraphNodeTypeKernel;
    std::erase_if(edge_data_, [&](const auto& entry) { return touches(entry.first); });
    std::vector<Edge> own;
    std::copy_if(topology_.edges.begin(), topology_.edges.end(), std::back_inserter(own), touches);
    connect(own);
  }

  /// A clone with the same node ids and the given edges. One that both have keeps its data.
  [[nodiscard]] Graph rewired(const Topology& wanted) const {
    std::vector<NodeId> all(size());
    std::iota(all.begin(), all.end(), 0);
    return rebuilt(wanted, all, {});
  }

  /// A kernel, or a graph of kernels, fills and copies.
  using Substitute = std::variant<KernelLaunch, UniqueGraph>;

  /// As `rewired`, with only the nodes `origins`, numbered in that order. `substitutes` take the
  /// place of those whose new ids they have, and the kernels may be ones that `wait` by themselves.
  [[nodiscard]] Graph rebuilt(const Topology& wanted, const std::vector<NodeId>& origins,
                              const std::map<NodeId, Substitute>& substitutes,
                              bool wait = false) const {
    cudaGraph_t cloned = nullptr;
    check_cuda(cudaGraphClone(&cloned, get()), "clone a graph");
    Graph clone;
    clone.graph_.reset(cloned);
    const auto twin = [&](NodeId id) {
      cudaGraphNode_t found = nullptr;
      check_cuda(cudaGraphNodeFindInClone(&found, nodes_[id], cloned), "find a cloned node");
      return found;
    };
    std::vector<NodeId> ids(size(), no_node);
    for (NodeId id = 0; id < origins.size(); ++id) {
      const auto substitute = substitutes.find(id);
      if (substitute == substitutes.end()) {
        ids[origins[id]] = clone.enrol(twin(origins[id]), types_[origins[id]], roles_[origins[id]]);
      } else if (const auto* kernel = std::get_if<KernelLaunch>(&substitute->second)) {
        clone.enrol(kernel->add_to(cloned), cudaGraphNodeTypeKernel,
                    wait ? Role::waits : Role::plain);
      } else {
        cudaGraphNode_t child = nullptr;
        check_cuda(cudaGraphAddChildGraphNode(&child, cloned, nullptr, 0,
                                              std::get<UniqueGraph>(substitute->second).get()),
                   "add a child graph");
        clone.enrol(child, cudaGraphNodeTypeEmpty);  // It forbids no edit, unlike a user's.
      }
    }
    for (const NodeId cut : cuts) {
      if (ids[cut] != no_node) clone.cuts.push_back(ids[cut]);
    }
    for (const Mark& mark : marks) {
      if (ids[mark.node] != no_node) clone.marks.emplace_back(mark).node = ids[mark.node];
    }
    std::vector<cudaGraphNode_t> unwanted;
    for (NodeId id = 0; id < size(); ++id) {
      if (ids[id] == no_node) unwanted.push_back(twin(id));
    }
    for (cudaGraphNode_t handle : unwanted)
      check_cuda(cudaGraphDestroyNode(handle), "remove a graph node");

    std::vector<Edge> present;
    for (const Edge edge : topology_.edges) {
      if (ids[edge.from] == no_node || ids[edge.to] == no_node) continue;
      present.push_back({ids[edge.from], ids[edge.to]});
      if (const auto data = edge_data_.find(edge); data != edge_data_.end()) {
        clone.edge_data_.emplace(present.back(), data->second);
      }
    }
    sort_unique(present);
    clone.topology_.edges = wanted.edges;
    sort_unique(clone.topology_.edges);
    clone.disconnect(difference(present, clone.topology_.edges));
    const std::vector<Edge> added = difference(clone.topology_.edges, present);
    const Neighbours before = Neighbours::before(clone.topology_);
    for (const Edge edge : added) {
      if (before[edge.to].size() == 1) clone.start_early(edge);
    }
    clone.connect(added);
    return clone;
  }

  /// Gives the chosen kernel nodes the device's highest priority. CUDA refuses that for some of
  /// cuDNN's kernels, which keep theirs.
  void prioritize(const std::vector<bool>& chosen) {
    int lowest = 0;
    cudaLaunchAttributeValue highest{};
    check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest.priority), "query priorities");
    for (NodeId id = 0; id < std::min(size(), chosen.size()); ++id) {
      if (!chosen[id] || types_[id] != cudaGraphNodeTypeKernel) continue;
      (void)succeeded(
          cudaGraphKernelNodeSetAttribute(nodes_[id], cudaLaunchAttributePriority, &highest));
    }
  }

  /// Without `use_priorities` every node has the priority of the stream that launches the graph.
  [[nodiscard]] UniqueExec instantiate(bool use_priorities) const {
    unsigned long long flags = 0;
    if (use_priorities) flags |= cudaGraphInstantiateFlagUseNodePriority;
    // Otherwise a graph that allocates more than it frees could be launched only once.
    if (std::find(types_.begin(), types_.end(), cudaGraphNodeTypeMemAlloc) != types_.end()) {
      flags |= cudaGraphInstantiateFlagAutoFreeOnLaunch;
    }
    cudaGraphExec_t exec = nullptr;
    check_cuda(cudaGraphInstantiateWithFlags(&exec, get(), flags), "instantiate the graph");
    return UniqueExec{exec};
  }

  /// As `instantiate`, for a clone that lacks the given first and last nodes.
  [[nodiscard]] UniqueExec instantiate_without(const std::vector<NodeId>& ends,
                                               bool use_priorities) const {
    const Graph clone = rewired(topology_);
    for (const NodeId id : ends) check_cuda(cudaGraphDestroyNode(clone.node(id)), "remove a node");
    return clone.instantiate(use_priorities);
  }

  /// The empty nodes that stand for breaks, in the order of those.
  std::vector<NodeId> cuts;
  std::vector<Mark> marks;

 private:
  enum class Role : std::uint8_t {
    plain,
    waits,  ///< A kernel that waits for the one before it by itself, and so may start early.
    // Added so, and perhaps to be disabled.
    first,
    last,
  };

  Graph() = default;

  static std::vector<Edge> difference(const std::vector<Edge>& a, const std::vector<Edge>& b) {
    std::vector<Edge> rest;
    std::set_difference(a.begin(), a.end(), b.begin(), b.end(), std::back_inserter(rest));
    return rest;
  }

  NodeId enrol(cudaGraphNode_t handle, cudaGraphNodeType kind, Role role = Role::plain) {
    const auto id = static_cast<NodeId>(topology_.nodes++);
    nodes_.push_back(handle);
    types_.push_back(kind);
    roles_.push_back(role);
    ids_.emplace(handle, id);
    return id;
  }

  /// For the only edge into a node, before it is connected.
  void start_early(Edge edge) {
    if (roles_[edge.to] != Role::waits || roles_[edge.from] >= Role::first ||
        types_[edge.from] != cudaGraphNodeTypeKernel) {
      return;
    }
    cudaGraphEdgeData& data = edge_data_[edge];
    data.from_port = cudaGraphKernelNodePortProgrammatic;
    data.type = cudaGraphDependencyTypeProgrammatic;
  }

  /// Links a new kernel to each node that has no other on that side.
  NodeId add_at_end(const KernelLaunch& params, Role role) {
    const auto old_side = role == Role::first ? &Edge::to : &Edge::from;
    const auto new_side = role == Role::first ? &Edge::from : &Edge::to;
    std::vector<bool> inner(size());
    for (const Edge& edge : topology_.edges) inner[edge.*old_side] = true;
    const NodeId added = enrol(params.add_to(get()), cudaGraphNodeTypeKernel, role);
    std::vector<Edge> edges;
    for (NodeId id = 0; id < added; ++id) {
      if (inner[id]) continue;
      Edge& edge = edges.emplace_back();
      edge.*old_side = id;
      edge.*new_side = added;
    }
    if (edges.size() == 1) start_early(edges[0]);
    connect(edges);
    topology_.edges.insert(topology_.edges.end(), edges.begin(), edges.end());
    return added;
  }

  void connect(const std::vector<Edge>& edges) {
    for (const Edge edge : edges) {
      const auto data = edge_data_.find(edge);
      check_cuda(REPRISE_WITH_EDGE_DATA(cudaGraphAddDependencies, _v2)(
                     get(), &nodes_.at(edge.from), &nodes_.at(edge.to),
                     data == edge_data_.end() ? nullptr : &data->second, 1),
                 "add a graph edge");
    }
  }

  void disconnect(const std::vector<Edge>& edges) {
    for (const Edge edge : edges) {
      const auto data = edge_data_.extract(edge);
      check_cuda(REPRISE_WITH_EDGE_DATA(cudaGraphRemoveDependencies, _v2)(
                     get(), &nodes_[edge.from], &nodes_[edge.to],
                     data.empty() ? nullptr : &data.mapped(), 1),
                 "remove a graph edge");
    }
  }

  UniqueGraph graph_;
  std::vector<cudaGraphNode_t> nodes_;
  std::vector<cudaGraphNodeType> types_;
  std::vector<Role> roles_;
  std::unordered_map<cudaGraphNode_t, NodeId> ids_;
  Topology topology_;
  /// Of the edges that are not ordinary, such as cuBLAS's programmatic ones.
  std::map<Edge, cudaGraphEdgeData> edge_data_;
};

}  // namespace reprise::detail
