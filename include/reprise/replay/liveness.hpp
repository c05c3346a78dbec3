#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <string>
#include <unordered_set>
#include <vector>

#include "reprise/torch/autograd.hpp"
#include "reprise/torch/digest.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// Holds the outside memory that a graph uses, and notices when its owners have let go of it.
class Liveness {
 public:
  /// Watches the outside memory of `record` that is still there and not yet watched.
  [[gnu::cold]] void watch(const Record& record) {
    for (const Buffer& buffer : record.buffers) {
      if (buffer.origin != Origin::outside || buffer.range.empty() || buffer.rnn_dropout) continue;
      auto storage = buffer.storage.lock();
      if (!storage || range_of(*storage) != buffer.range || !ids_.insert(buffer.id()).second) {
        continue;
      }
      const std::size_t index = held_.size();
      const std::size_t before = owners_.size();
      for (const WeakTensor& owner : buffer.owners) {
        const auto tensor = owner.lock();
        if (!tensor || tensor->unsafe_storage().unsafeGetStorageImpl() != storage.get() ||
            tensor->key_set().has_any(c10::DispatchKeySet{c10::DispatchKey::NestedTensor})) {
          continue;
        }
        owners_.push_back({owner, storage.get(), storage->data_ptr().get(), layout_digest(*tensor),
                           static_cast<std::uint32_t>(index), buffer.versioned, record.backward,
                           tensor->requires_grad()});
      }
      for (const Range& range : buffer.read_by_host) {
        constants_.push_back({range, std::string{host_bytes(range)}, index});
      }
      // With no owner to ask, only the storage's own end shows that it was dropped.
      if (owners_.size() == before) {
        unowned_.push_back({buffer.storage, buffer.range.begin, index});
        storage.reset();
      }
      held_.push_back(
          {std::move(storage), "an outside " + buffer.describe(), !buffer.read_by_host.empty()});
    }
  }

  /// Watches a tensor that the body made and left behind, such as a gradient. Eager calls would
  /// make it anew after its handle was dropped; a replay cannot.
  void watch_leftover(const Buffer& buffer) {
    unowned_.push_back({buffer.storage, buffer.range.begin, held_.size()});
    held_.push_back({.storage = {},
                     .description = "a result that the body left behind, a " + buffer.describe(),
                     .frozen = false,
                     .is_leftover = true});
  }

  [[nodiscard]] bool any_requires_grad() const {
    return std::any_of(owners_.begin(), owners_.end(), [](auto& o) { return o.requires_grad; });
  }

  /// Throws if a launch would use memory or values that an eager call would not. If that launch
  /// `follows`, the tensors that it writes get a new version.
  void check(bool follows = true) const {
    for (const Owner& owner : owners_) {
      // The weak reference keeps the object itself readable.
      c10::TensorImpl* tensor = owner.tensor._unsafe_get_target();
      if (is_dropped(owner)) stale(owner.index, "was dropped");
      if (tensor->unsafe_storage().unsafeGetStorageImpl() != owner.storage ||
          owner.storage->data_ptr().get() != owner.data) {
        stale(owner.index, "was moved to other memory (by torch::load, to() or set_data, say)");
      }
      if (layout_digest(*tensor) != owner.layout)
        stale(owner.index, "changed its shape or strides");
      if (owner.differentiated && tensor->requires_grad() != owner.requires_grad) {
        stale(owner.index, "changed its requires_grad flag");
      }
      // Autograd must notice the write, as it would in eager mode.
      if (follows && owner.versioned && tensor->version_counter().enabled()) tensor->bump_version();
    }
    for (const Unowned& entry : unowned_) {
      const auto storage = entry.storage.lock();
      if (!storage || range_of(*storage).begin != entry.address) stale(entry.index, "was dropped");
    }
    for (const Constant& constant : constants_) {
      if (host_bytes(constant.range) != constant.bytes) stale(constant.index, "changed its value");
    }
  }

 private:
  struct Owner {
    WeakTensor tensor;
    const c10::StorageImpl* storage;
    const void* data;
    std::uint64_t layout;
    std::uint32_t index;
    bool versioned;
    bool differentiated;
    bool requires_grad;
  };
  struct Unowned {
    WeakStorage storage;
    std::uintptr_t address;
    std::size_t index;
  };
  struct Constant {
    Range range;
    std::string bytes;
    std::size_t index;
  };
  struct Held {
    c10::intrusive_ptr<c10::StorageImpl> storage;
    std::string description;
    bool frozen;
    bool is_leftover = false;
  };

  /// A leaf's gradient accumulator holds it for as long as any result computed from it lives.
  static bool is_dropped(const Owner& owner) {
    const auto holders = owner.tensor.use_count();
    if (holders != 1 || !owner.requires_grad) return holders == 0;
    return has_gradient_accumulator(*owner.tensor._unsafe_get_target());
  }

  [[noreturn, gnu::cold]] void stale(std::size_t index, const char* what) const {
    const Held& held = held_[index];
    if (held.frozen) {
      raise(
          Errc::host_tensor, held.description, ", ", what,
          " after capture, but the graph has frozen it; pass it in as a reprise::Value or keep it "
          "on the device");
    }
    raise(Errc::stale_tensor, held.description, ", ", what, " after capture; ",
          held.is_leftover ? "to keep the graph, keep that tensor alive, as zero_grad(false) does "
                             "for a gradient, or change the body so that it leaves nothing behind"
                           : "update it in place with copy_ to keep the graph",
          ". Otherwise you have to capture again, which reprise::graphed does by itself");
  }

  std::vector<Owner> owners_;
  std::vector<Unowned> unowned_;
  std::vector<Constant> constants_;
  std::vector<Held> held_;
  std::unordered_set<const c10::StorageImpl*> ids_;
};

}  // namespace reprise::detail
