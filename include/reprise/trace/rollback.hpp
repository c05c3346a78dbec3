#pragma once

#include <ATen/ATen.h>

#include <functional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/trace/record.hpp"

namespace reprise::detail {

inline at::Tensor bytes_at(Range range, c10::Device device) {
  const auto options = at::device(device).dtype(at::kByte);
  return at::for_blob(pointer_to(range.begin), {static_cast<std::int64_t>(range.size())})
      .options(options)
      .target_device(device)
      .make_tensor();
}

/// Saves outside memory before a body changes it, and puts it back. It keeps none of it alive.
class Rollback {
 public:
  /// Gives that many uninitialized bytes on a device.
  using Allocate = std::function<at::Tensor(std::size_t, c10::Device)>;

  /// Memory that is only read is saved too, up to this much: a raw kernel may write to it unseen.
  static constexpr std::size_t precaution_limit = std::size_t{1} << 30U;

  explicit Rollback(Allocate allocate) : allocate_(std::move(allocate)) {}

  /// Saves `tensor` unless it is saved already. `label` names it in errors.
  void save(const at::Tensor& tensor, bool written, c10::function_ref<std::string()> label) {
    c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    Range range = range_of(tensor);
    if (range.empty()) return;
    auto& siblings = by_storage_[storage];
    for (const std::size_t index : siblings) {
      Region& region = regions_[index];
      if (!region.range.contains(range)) continue;
      region.written |= written;
      return;
    }
    if (siblings.size() >= 8) range = range_of(*storage);
    if (!written && precaution_bytes_ + range.size() > precaution_limit) return;

    Region region{WeakStorage{c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage)},
                  range,
                  tensor.device(),
                  tensor.scalar_type(),
                  label(),
                  {},
                  written,
                  tensor.is_cuda() && storage->allocator() == nullptr};
    try {
      region.before = copy_of(region);
    } catch (const c10::OutOfMemoryError&) {
      if (written) throw;
      precaution_bytes_ = precaution_limit;
      return;
    }
    if (!written) precaution_bytes_ += range.size();
    siblings.push_back(regions_.size());
    regions_.push_back(std::move(region));
  }

  /// Marks as written what changed though no operator said so, and gives those regions' labels.
  std::vector<std::string> find_unseen_writes() {
    std::vector<std::string> labels;
    for (Region& region : regions_) {
      if (region.written || overlaps_written(region)) continue;
      with_memory(region, [&](const at::Tensor& memory) {
        region.written = !at::equal(memory, region.before);
      });
      if (region.written) labels.push_back(region.label);
    }
    return labels;
  }

  /// The present contents of each region; undefined for those that are not written or are gone.
  [[nodiscard]] std::vector<at::Tensor> contents() const {
    std::vector<at::Tensor> result;
    for (const Region& region : regions_) {
      at::Tensor copy = region.written ? copy_of(region) : at::Tensor{};
      const bool whole = region.range.size() % c10::elementSize(region.dtype) == 0;
      const bool typed = copy.defined() && whole && !c10::isQIntType(region.dtype);
      result.push_back(typed ? copy.view(region.dtype) : copy);
    }
    return result;
  }

  /// Writes back what `contents` gave.
  void apply(c10::ArrayRef<at::Tensor> contents) const {
    for (std::size_t i = 0; i < contents.size(); ++i) {
      if (!contents[i].defined()) continue;
      with_memory(regions_[i],
                  [&](const at::Tensor& to) { to.copy_(contents[i].view(at::kByte)); });
    }
  }

  /// Enqueues the copies back. Regions may overlap, and the one saved first has the oldest bytes.
  void restore() const {
    for (auto region = regions_.rbegin(); region != regions_.rend(); ++region) {
      if (!region->written) continue;
      with_memory(*region, [&](const at::Tensor& memory) { memory.copy_(region->before); });
    }
  }

  [[nodiscard]] const std::string& label(std::size_t index) const { return regions_[index].label; }

 private:
  struct Region {
    WeakStorage storage;
    Range range;
    c10::Device device;
    at::ScalarType dtype;
    std::string label;
    at::Tensor before;
    bool written;
    /// The user's own device memory, which outlives the tensor that wrapped it.
    bool borrowed;
  };

  static void with_memory(const Region& region, c10::function_ref<void(const at::Tensor&)> use) {
    const auto storage = region.storage.lock();
    if (region.borrowed || (storage && range_of(*storage).contains(region.range))) {
      use(bytes_at(region.range, region.device));
    }
  }

  [[nodiscard]] at::Tensor copy_of(const Region& region) const {
    at::Tensor copy;
    with_memory(region, [&](const at::Tensor& memory) {
      const c10::InferenceMode ordinary{false};
      copy = allocate_(region.range.size(), region.device).copy_(memory);
    });
    return copy;
  }

  [[nodiscard]] bool overlaps_written(const Region& region) const {
    const auto& siblings = by_storage_.at(region.storage._unsafe_get_target());
    return std::any_of(siblings.begin(), siblings.end(), [&](std::size_t index) {
      return regions_[index].written && regions_[index].range.overlaps(region.range);
    });
  }

  Allocate allocate_;
  std::vector<Region> regions_;
  std::unordered_map<const c10::StorageImpl*, std::vector<std::size_t>> by_storage_;
  std::size_t precaution_bytes_ = 0;
};

}  // namespace reprise::detail
