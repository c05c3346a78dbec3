#pragma once

// Two operators that merely get the same block, or the same cuBLAS workspace, cannot run side by
// side. Within a budget, these classes give them different ones.

#include <algorithm>
#include <array>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/cuda/pool.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/trace/buffer_index.hpp"

namespace reprise::detail {

/// How much a capture may spend on each of the two.
struct ReuseBudget {
  std::size_t total = 0;
  std::size_t held = 0;
  std::size_t held_small = 0;
  /// Lanes that are free of charge, and the most there may be.
  std::size_t free_lanes = 1;
  std::size_t max_lanes = 0;

  /// `backward` tells that a graph captured by hand would have had a second workspace.
  ReuseBudget(std::size_t memory, bool backward, const std::optional<Sizing>& sizing,
              std::size_t input_bytes, std::size_t lane_bytes)
      // The rest is for the allocator's rounding to whole segments.
      : total(memory / 8 * 7), held(total / 2), held_small(held), free_lanes(backward ? 2 : 1) {
    if (memory == 0) return;
    max_lanes = free_lanes + (total / lane_bytes);
    if (!sizing || input_bytes > sizing->input_bytes) return;
    // A pool never shrinks, so a smaller graph is to fit where the larger one did. Its blocks do,
    // if it holds back no greater a share of them; small ones need segments of their own.
    const double share =
        static_cast<double>(input_bytes + 1) / static_cast<double>(sizing->input_bytes + 1);
    const auto in_proportion =
        static_cast<std::size_t>(share * static_cast<double>(sizing->held_bytes));
    held = std::min(held, std::max(in_proportion, sizing->pool_bytes / 32));
    held_small = sizing->pool_bytes / 16;
    max_lanes = std::min(max_lanes, sizing->lanes + (sizing->pool_bytes / 8 / lane_bytes));
  }
};

/// Keeps freed blocks from being used again soon, by allocating them right back.
class HeldBlocks {
 public:
  /// The allocator serves requests up to this size from segments of their own.
  static constexpr std::size_t small_block = std::size_t{1} << 20U;

  HeldBlocks() = default;
  HeldBlocks(HeldBlocks&&) = delete;
  ~HeldBlocks() { release(); }

  /// The oldest blocks are let go to stay within `limit`, and `small_limit` for small ones.
  /// Where each product allocates its workspace there are no lanes, and the half of the budget that
  /// they would take holds such blocks: up to `limit` again, so that they push out no others.
  void hold(Range freed, cudaStream_t stream, std::size_t limit, std::size_t small_limit) {
    constexpr std::size_t granule = 512;
    const std::size_t size = (freed.size() + granule - 1) / granule * granule;
    if (size > limit) return;
    Queue& by_size = size <= small_block ? small_ : large_;
    Queue& queue = Workspace::is_temporary(freed.size()) ? workspaces_ : by_size;
    // A free block elsewhere may fit better and has to be taken first, or may cover only a part.
    for (int tries = 0; tries < 6; ++tries) {
      const std::size_t gap = queue.first_gap({freed.begin, freed.begin + size}).size();
      if (gap == 0 || (gap <= small_block) != (size <= small_block)) break;
      const auto address = address_of(allocator::raw_alloc_with_stream(gap, stream));
      queue.blocks.push_back({address, address + gap});
      queue.bytes += gap;
    }
    small_.shrink_to(std::min(small_limit, limit));
    large_.shrink_to(limit - small_.bytes);
    workspaces_.shrink_to(limit);
    peak_ = std::max(peak_, small_.bytes + large_.bytes);
  }

  void release() noexcept {
    quietly([&] {
      small_.shrink_to(0);
      large_.shrink_to(0);
      workspaces_.shrink_to(0);
    });
  }

  [[nodiscard]] std::size_t peak() const { return peak_; }

 private:
  struct Queue {
    std::deque<Range> blocks;
    std::size_t bytes = 0;

    /// The first part of `wanted` that the latest blocks leave free.
    [[nodiscard]] Range first_gap(Range wanted) const {
      std::vector<Range> recent(blocks.end() - std::min<std::ptrdiff_t>(std::ssize(blocks), 32),
                                blocks.end());
      std::sort(recent.begin(), recent.end(), [](Range a, Range b) { return a.begin < b.begin; });
      for (const Range& block : recent) {
        if (!block.overlaps(wanted)) continue;
        if (block.begin > wanted.begin) return {wanted.begin, block.begin};
        wanted.begin = block.end;
      }
      return wanted;
    }

    void shrink_to(std::size_t limit) {
      for (; bytes > limit; blocks.pop_front()) {
        allocator::raw_delete(pointer_to(blocks.front().begin));
        bytes -= blocks.front().size();
      }
    }
  };

  Queue small_;
  Queue large_;
  Queue workspaces_;
  std::size_t peak_ = 0;
};

/// Lends each product a workspace of the pool's, if possible one whose last user it has to wait for
/// anyway. Between steps libtorch's cache is left empty, so an operator that takes a workspace
/// unannounced allocates it, which the recorder sees.
class WorkspaceLanes {
 public:
  explicit WorkspaceLanes(std::vector<WorkspaceLane>& lanes) : lanes_(&lanes) {}
  WorkspaceLanes(WorkspaceLanes&&) = delete;
  ~WorkspaceLanes() {
    quietly([&] {
      for (cudaStream_t stream : streams_) (void)Workspace::take(stream);
      for (Workspace& workspace : set_aside_) {
        void* const owner = workspace.handle();
        std::move(workspace).give(owner);
      }
    });
  }

  /// Sets aside the workspaces that eager work on `stream` uses, until the capture is over.
  void enter(cudaStream_t stream) {
    auto found = Workspace::take(stream);
    if (std::find(streams_.begin(), streams_.end(), stream) == streams_.end()) {
      streams_.push_back(stream);
      std::move(found.begin(), found.end(), std::back_inserter(set_aside_));
    } else if (!found.empty()) {
      spare_ = std::move(found);  // A raw cuBLAS call made it, and its handle may be used again.
    }
  }

  /// What lanes beyond the first `free_lanes` take.
  [[nodiscard]] std::size_t extra_bytes(std::size_t free_lanes) const {
    return (lanes_->size() - std::min(lanes_->size(), free_lanes)) * Workspace::full_bytes();
  }

  /// Gives the lane for `step`, to be passed to `collect`; none if the product would not use it.
  std::optional<std::size_t> lend(const Step& step, cudaStream_t stream, bool may_add) {
    if (!Workspace::cached()) return std::nullopt;
    const Clock seen = clock_of(step);
    std::optional<std::size_t> free;
    std::optional<std::size_t> oldest;
    for (std::size_t i = 0; i < lanes_->size(); ++i) {
      if ((*lanes_)[i].stream != stream) continue;
      const std::uint32_t last = last_user_[i % width];
      if (seen[i % width] == last && (!free || last > last_user_[*free % width])) free = i;
      if (!oldest || last < last_user_[*oldest % width]) oldest = i;
    }
    void* const handle = known_blas_handle();
    const bool add = !oldest || handle == nullptr || (!free && may_add && lanes_->size() < width);
    if (add) lanes_->push_back({stream});
    const std::size_t lane = add ? lanes_->size() - 1 : free.value_or(*oldest);
    for (auto& workspace : (*lanes_)[lane].workspaces) {
      if (workspace) std::move(*workspace).give(handle);
      workspace.reset();
    }
    return lane;
  }

  /// Takes back what the step used, and adds it to the step's writes.
  void collect(Step& step, cudaStream_t stream, std::optional<std::size_t> lane,
               const Record& record, const LiveBlocks& blocks) {
    Clock clock = clock_of(step);
    if (lane) clock[*lane % width] = last_user_[*lane % width] = ++time_;
    clocks_.resize(record.buffers.size());
    for (const std::uint32_t index : step.buffers) {
      const auto covers = [&](Range range) { return range.overlaps(record.buffers[index].range); };
      if (std::any_of(step.writes.begin(), step.writes.end(), covers)) clocks_[index] = clock;
    }

    std::vector<Workspace> extra;
    for (Workspace& workspace : Workspace::take(stream)) {
      const std::size_t kind = workspace.kind();
      const auto address = address_of(workspace.address());
      if (!lane || (*lanes_)[*lane].workspaces[kind]) {
        extra.push_back(std::move(workspace));
        continue;
      }
      WorkspaceLane& owner = (*lanes_)[*lane];
      if (const auto block = blocks.find(address)) owner.ranges[kind] = *block;
      known_blas_handle() = workspace.handle();
      step.writes.push_back(owner.ranges[kind]);
      step.workspaces.push_back(owner.ranges[kind]);
      owner.workspaces[kind] = std::move(workspace);
    }
    if (!extra.empty()) spare_ = std::move(extra);
  }

 private:
  static constexpr std::size_t width = 16;
  /// For each lane, the latest product on it that some data depends on.
  using Clock = std::array<std::uint32_t, width>;

  [[nodiscard]] Clock clock_of(const Step& step) const {
    Clock clock{};
    for (const std::uint32_t index : step.buffers) {
      for (std::size_t i = 0; index < clocks_.size() && i < width; ++i) {
        clock[i] = std::max(clock[i], clocks_[index][i]);
      }
    }
    return clock;
  }

  std::vector<WorkspaceLane>* lanes_;
  std::vector<cudaStream_t> streams_;
  std::vector<Workspace> set_aside_;
  std::vector<Workspace> spare_;
  std::vector<Clock> clocks_;
  Clock last_user_{};
  std::uint32_t time_ = 0;
};

}  // namespace reprise::detail
