#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// The device blocks that were allocated during a run and are still live.
/// The allocator reports them under its own lock, so this one guards nothing else.
class LiveBlocks {
 public:
  void add(Range block) {
    const std::scoped_lock lock{mutex_};
    live_[block.begin] = block.end;
  }
  /// Tells whether the block was one of these.
  bool remove(std::uintptr_t address) {
    const std::scoped_lock lock{mutex_};
    return live_.erase(address) > 0;
  }
  [[nodiscard]] std::optional<Range> find(std::uintptr_t address) const {
    const std::scoped_lock lock{mutex_};
    auto next = live_.upper_bound(address);
    if (next == live_.begin() || (--next)->second <= address) return std::nullopt;
    return Range{next->first, next->second};
  }

 private:
  mutable std::mutex mutex_;
  std::map<std::uintptr_t, std::uintptr_t> live_;
};

/// Gives each storage of a run its `Buffer`, and tells local memory from outside memory.
class BufferIndex {
 public:
  BufferIndex(std::vector<Buffer>& buffers, const LiveBlocks& blocks)
      : buffers_(&buffers), blocks_(&blocks) {}

  /// `origin` is what the storage is taken for if it is new and no device block says otherwise.
  std::uint32_t enter(const at::Tensor& tensor, Origin origin, std::string_view op,
                      std::uint64_t identity) {
    c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    const Range range = range_of(*storage);
    const auto [entry, added] = index_.try_emplace(storage, buffers_->size());
    if (!added) {
      Buffer& known = (*buffers_)[entry->second];
      // `resize_` moves a storage, and gives one that kernels made empty its first memory.
      if (known.origin == Origin::outside && known.range.empty() && blocks_->find(range.begin)) {
        known.origin = Origin::local;
        known.identity = identity;
      }
      known.range = range;
      return entry->second;
    }
    if (tensor.is_cuda() && !range.empty() && origin != Origin::input &&
        origin != Origin::in_place) {
      origin = blocks_->find(range.begin) ? Origin::local : Origin::outside;
    }
    Buffer buffer{WeakStorage{c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage)},
                  range,
                  tensor.device(),
                  origin,
                  origin == Origin::outside ? 0 : identity,
                  tensor.scalar_type(),
                  tensor.is_nested() ? at::DimVector{} : at::DimVector{tensor.sizes()},
                  op};
    buffer.borrowed = storage->allocator() == nullptr;
    buffer.constant = origin == Origin::outside && tensor.dim() == 0 && !tensor.requires_grad();
    buffers_->push_back(std::move(buffer));
    return entry->second;
  }

  [[nodiscard]] bool knows(const at::Tensor& tensor) const {
    return index_.contains(tensor.storage().unsafeGetStorageImpl());
  }

  /// Null if it is not known.
  [[nodiscard]] Buffer* find(const at::Tensor& tensor) const {
    const auto found = index_.find(tensor.storage().unsafeGetStorageImpl());
    return found == index_.end() ? nullptr : &(*buffers_)[found->second];
  }

  /// Tells whether `tensor` is seen for the first time.
  bool meet(const at::Tensor& tensor) {
    if (!met_.insert(tensor.unsafeGetTensorImpl()).second) return false;
    pins_.emplace_back(tensor.getIntrusivePtr());
    return true;
  }

 private:
  std::vector<Buffer>* buffers_;
  const LiveBlocks* blocks_;
  std::unordered_map<const c10::StorageImpl*, std::uint32_t> index_;
  std::unordered_set<const c10::TensorImpl*> met_;
  /// Weak references keep the addresses in `met_` from being used again.
  std::vector<WeakTensor> pins_;
};

}  // namespace reprise::detail
