#pragma once

#include "reprise/cuda/status.hpp"

#if REPRISE_HAS_CUDA
#include <ATen/cuda/CUDAGraph.h>

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "reprise/cuda/allocator.hpp"
#include "reprise/cuda/launch_order.hpp"
#include "reprise/cuda/workspace.hpp"

namespace reprise::detail {

/// The cuBLAS workspaces that one chain of products uses.
struct WorkspaceLane {
  cudaStream_t stream = nullptr;
  std::array<std::optional<Workspace>, Workspace::kinds> workspaces{};
  std::array<Range, Workspace::kinds> ranges{};

  [[nodiscard]] std::size_t bytes() const { return ranges[0].size() + ranges[1].size(); }
};

/// A private pool of the caching allocator, for graphs that never run at the same time.
/// It is destroyed under the `CaptureLock`, after its tensors.
struct Pool {
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    quietly([&] {
      lanes.clear();
      if (!anchor) return;
      anchor.reset();
      return_to_driver(id);
    });
  }

  [[nodiscard]] std::size_t bytes() const {
    std::size_t total = 0;
    for (const Range& segment : segments_of(id)) total += segment.size();
    return total;
  }

  PoolId id = at::cuda::graph_pool_handle();
  /// libtorch closes a pool for good when its last graph dies, so the first one is kept.
  std::shared_ptr<at::cuda::CUDAGraph> anchor;
  std::vector<WorkspaceLane> lanes;
  LaunchOrder order;
};

}  // namespace reprise::detail
#endif
