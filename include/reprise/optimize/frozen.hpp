#pragma once

// What `freeze` derives from weights, and how that follows their updates.

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/cuda/allocator.hpp"
#include "reprise/cuda/graph.hpp"
#include "reprise/program/program.hpp"
#include "reprise/torch/sharing.hpp"
#include "reprise/torch/write_watch.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// It is made and destroyed under the `CaptureLock`.
class Frozen {
 public:
  /// The outside memory that an `eager` run only read is constant, if a version tells of writes.
  [[gnu::cold]] Frozen(const Record& eager, c10::Device device) : device_(device) {
    std::vector<Range> ranges;
    for (const Buffer& buffer : eager.buffers) {
      if (buffer.origin != Origin::outside || buffer.device != device || buffer.written()) continue;
      std::vector<Source> owners;
      bool versioned = true;
      for (const WeakTensor& owner : buffer.owners) {
        const auto tensor = owner.lock();
        if (!tensor) continue;
        versioned = versioned && tensor->version_counter().enabled();
        owners.push_back({buffer.range, tensor->version_counter()});
      }
      if (!versioned || owners.empty()) continue;
      unwatched_.insert(unwatched_.end(), owners.begin(), owners.end());
      ranges.push_back(buffer.range);
      weight_bytes += buffer.range.size();
    }
    constants = RangeSet{std::move(ranges)};
  }

  /// The `results` that someone else holds too.
  [[nodiscard]] std::vector<Range> exposed() const {
    std::vector<Range> ranges;
    for (const auto& [id, storage] : results) {
      if (storage.use_count() > 1) ranges.push_back(range_of(*id));
    }
    return ranges;
  }

  /// Something is derived from `range`.
  void watch(Range range) {
    const auto wanted = std::partition(unwatched_.begin(), unwatched_.end(),
                                       [&](const Source& s) { return !s.range.overlaps(range); });
    watched_.insert(watched_.end(), wanted, unwatched_.end());
    unwatched_.erase(wanted, unwatched_.end());
  }

  /// Call this once all is derived. From now on, writes that leave the versions alone are noticed
  /// too.
  [[gnu::cold]] void watch_writes() {
    std::vector<Range> ranges;
    for (const Source& source : watched_) ranges.push_back(source.range);
    if (!ranges.empty()) writes_.emplace(RangeSet{std::move(ranges)});
  }

  void run_ahead(UniqueExec graph) { graph_ = std::move(graph); }

  /// Where a copy of `weight` with other `strides` will be. Graphs share such copies.
  [[gnu::cold]] Strided copy_of(const Strided& weight, const at::DimVector& strides) {
    using Key = std::tuple<std::uintptr_t, at::ScalarType, std::vector<std::int64_t>>;
    static auto* const shared = new std::map<Key, std::weak_ptr<const Copy>>;
    std::erase_if(*shared, [](const auto& entry) { return entry.second.expired(); });
    std::vector<std::int64_t> numbers;
    for (const auto* part : {&weight.sizes, &weight.strides, &strides})
      numbers.insert(numbers.end(), part->begin(), part->end());
    std::weak_ptr<const Copy>& known = (*shared)[{weight.address, weight.dtype, numbers}];
    std::shared_ptr<const Copy> copy = known.lock();
    if (!copy) {
      const c10::InferenceMode ordinary{false};
      const auto options = at::device(device_).dtype(weight.dtype);
      known = copy = std::make_shared<Copy>(
          Copy{weight.tensor_on(device_), at::empty_strided(weight.sizes, strides, options)});
    }
    if (std::ranges::count(copies_, copy) == 0) copies_.push_back(copy);
    return Strided::of(copy->to);
  }

  /// Drops those that `program` does not use, and counts the others.
  std::size_t keep_copies_for(const Program& program) {
    std::unordered_set<const void*> used;
    for (const Operation& operation : program) {
      if (operation.restated && !operation.dead)
        operation.call->for_each_tensor(
            [&](const Strided& tensor) { used.insert(tensor.storage); });
    }
    std::erase_if(copies_,
                  [&](const auto& copy) { return !used.contains(Strided::of(copy->to).storage); });
    for (const auto& copy : copies_) watch(range_of(copy->from));
    unwatched_ = {};
    return copies_.size();
  }

  [[nodiscard]] std::size_t bytes() const {
    std::size_t total = 0;
    for (const auto& [id, storage] : results) total += storage.nbytes();
    for (const auto& copy : copies_) total += copy->to.nbytes();
    return total;
  }

  /// Enqueues all the work that is done ahead, the first time and whenever a weight has been
  /// written.
  void refresh(cudaStream_t stream) {
    if (writes_ && writes_->take_written()) current_ = false;
    for (Source& source : watched_) {
      const std::uint32_t now = source.counter.current_version();
      current_ = std::exchange(source.version, now) == now && current_;
    }
    if (current_) return;
    if (graph_) check_cuda(cudaGraphLaunch(graph_.get(), stream), "derive frozen tensors");
    for (const auto& copy : copies_) copy->to.copy_(copy->from);
    current_ = true;
  }

  RangeSet constants;
  std::size_t weight_bytes = 0;
  /// For what operators make from constants alone, where nothing else will overwrite it.
  ScratchPool pool;
  std::map<const c10::StorageImpl*, c10::Storage> results;

 private:
  struct Source {
    Range range;
    c10::VariableVersion counter;
    std::uint32_t version = 0;
  };
  struct Copy {
    at::Tensor from;
    at::Tensor to;
  };

  c10::Device device_;
  std::vector<Source> unwatched_;
  std::vector<Source> watched_;
  std::optional<WriteWatch> writes_;
  UniqueExec graph_;
  std::vector<std::shared_ptr<const Copy>> copies_;
  bool current_ = false;
};

}  // namespace reprise::detail
