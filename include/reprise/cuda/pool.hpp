#pragma once

#include <ATen/cuda/CUDAGraph.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/cuda/allocator.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/cuda/workspace.hpp"
#include "reprise/torch/extent.hpp"

namespace reprise::detail {

/// The cuBLAS workspaces that one chain of products uses.
struct WorkspaceLane {
  cudaStream_t stream = nullptr;
  std::array<std::optional<Workspace>, Workspace::kinds> workspaces{};
  std::array<Range, Workspace::kinds> ranges{};

  [[nodiscard]] std::size_t bytes() const { return ranges[0].size() + ranges[1].size(); }
};

/// A pool for libtorch's `CUDAGraph` objects to keep their books in. Each new id leaves some 40 KB
/// behind in the pinned-memory allocator, so they are used again; and libtorch closes an id for
/// good when its last graph dies, so the first graph is kept.
struct BookPool {
  PoolId id = at::cuda::graph_pool_handle();
  std::shared_ptr<at::cuda::CUDAGraph> anchor;
};

/// What the graph that gave a pool its size took.
struct Sizing {
  std::size_t input_bytes = 0;
  std::size_t held_bytes = 0;
  std::size_t lanes = 0;
  std::size_t pool_bytes = 0;
};

/// Memory outside any captured run. Nothing in it lasts from one launch to the next.
struct SpareBlock {
  SpareBlock(std::size_t bytes, c10::DeviceIndex device) {
    const c10::DataPtr block = pool.with(device, [&] { return allocator::get()->allocate(bytes); });
    range = {address_of(block.get()), address_of(block.get()) + bytes};
  }

  /// It keeps the memory once the block has been freed.
  ScratchPool pool;
  Range range;
};

/// A private pool of the caching allocator, for graphs that never run at the same time.
/// It is made and destroyed under the `CaptureLock`, and outlives its tensors.
class Pool {
 public:
  Pool() {
    if (auto& spare = spare_books(); !spare.empty()) {
      books = std::move(spare.back());
      spare.pop_back();
    }
    begin_allocating([](cudaStream_t) { return false; });
    allocator::endAllocateToPool(device_, id);
  }
  Pool(Pool&&) = delete;
  ~Pool() {
    quietly([&] {
      lanes.clear();
      if (books.anchor) spare_books().push_back(std::move(books));
      allocator::releasePool(device_, id);
      return_to_driver(id);
    });
  }

  /// Sends the allocations of the streams that `wanted` picks here, instead of to the books.
  void divert(std::function<bool(cudaStream_t)> wanted) {
    allocator::endAllocateToPool(device_, books.id);
    begin_allocating(std::move(wanted));
    allocator::releasePool(device_, id);
  }

  void end_diversion() {
    allocator::endAllocateToPool(device_, id);
    allocator::beginAllocateToPool(device_, books.id, [](cudaStream_t) { return false; });
    allocator::releasePool(device_, books.id);
  }

  [[nodiscard]] std::size_t bytes() const {
    std::size_t total = 0;
    for (const Range& segment : segments_of(id)) total += segment.size();
    return total;
  }

  /// Whether it has no more than one segment of the smallest size, and one lane.
  [[nodiscard]] bool is_smallest() const {
    constexpr std::size_t segment = std::size_t{2} << 20U;
    return lanes.size() <= 1 && bytes() <= segment + (lanes.empty() ? 0 : lanes.front().bytes());
  }

  /// A block of at least these `bytes`, which the pool's graphs share where it is large enough.
  [[nodiscard]] std::shared_ptr<const SpareBlock> spare(std::size_t bytes) {
    std::shared_ptr<const SpareBlock> block = spare_.lock();
    if (block && block->range.size() >= bytes) return block;
    // Growing by half keeps the blocks for ever larger graphs few.
    bytes = std::max(bytes, block ? block->range.size() / 2 * 3 : 0);
    spare_ = block = std::make_shared<SpareBlock>(bytes, device_);
    return block;
  }

  PoolId id = at::cuda::graph_pool_handle();
  BookPool books;
  std::optional<Sizing> sizing;
  std::vector<WorkspaceLane> lanes;

 private:
  /// Takes a reference to the pool as well.
  void begin_allocating(std::function<bool(cudaStream_t)> wanted) const {
    allocator::beginAllocateToPool(device_, id, std::move(wanted));
  }

  [[nodiscard]] std::vector<BookPool>& spare_books() const {
    static auto* const by_device = new std::map<c10::DeviceIndex, std::vector<BookPool>>;
    return (*by_device)[device_];
  }

  c10::DeviceIndex device_ = c10::cuda::current_device();
  std::weak_ptr<const SpareBlock> spare_;
};

}  // namespace reprise::detail
