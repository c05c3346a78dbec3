#pragma once

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/state/memory_copy.hpp"
#include "reprise/state/variation.hpp"
#include "reprise/torch/operands.hpp"

namespace reprise::detail {

/// Saves outside memory before a body changes it, and puts it back. It keeps none of it alive.
///
/// Memory that operators only read is watched, since a raw launch may write to it unseen. But so
/// may another thread or stream, so a change there is only suspect, and is left in place until the
/// caller has found out whose it is.
class Rollback {
 public:
  /// Gives that many uninitialized bytes on a device.
  using Allocate = std::function<at::Tensor(std::size_t, c10::Device)>;
  using Label = c10::function_ref<std::string()>;

  static constexpr std::size_t watch_limit = std::size_t{1} << 30U;

  /// Of memory that may stay mostly unwritten, `room` bytes are copied whole, and the rest in
  /// pages.
  explicit Rollback(Allocate allocate, std::size_t room = std::numeric_limits<std::size_t>::max())
      : allocate_(std::move(allocate)), room_(room) {}

  /// Saves the elements of `tensor`, which the body is about to write, or a `part` of them. `label`
  /// names it in errors.
  void save(const at::Tensor& tensor, Label label, bool part = false) {
    Region region = region_of(tensor, part);
    if (region.range.empty()) return;
    Siblings& siblings = by_storage_[region.storage._unsafe_get_target()];
    const auto holds = [&](std::size_t i) {
      return regions_[i].whose == Whose::body && regions_[i].covers(region);
    };
    if (std::any_of(siblings.first.begin(), siblings.first.end(), holds)) return;
    for (auto [same, end] = siblings.by_address.equal_range(region.range.begin); same != end;
         ++same) {
      Region& known = regions_[same->second];
      if (!known.covers(region) || !region.covers(known) || known.paged != region.paged) continue;
      known.whose = Whose::body;
      return;
    }
    region.whose = Whose::body;
    add(std::move(region), label);
  }

  /// Saves `tensor` in case it is written unseen; unless `always`, only up to `watch_limit` in all.
  void watch(const at::Tensor& tensor, bool always, Label label) {
    Region region = region_of(tensor, always);
    if (region.range.empty()) return;
    const Siblings& siblings = by_storage_[region.storage._unsafe_get_target()];
    const auto holds = [&](std::size_t i) { return regions_[i].covers(region); };
    if (siblings.whole || std::any_of(siblings.first.begin(), siblings.first.end(), holds)) return;
    const bool widen = siblings.first.size() == few;
    if (widen) region.widen(range_of(*tensor.storage().unsafeGetStorageImpl()));
    region.provisional = overlaps_written(region);
    const std::size_t bytes = region.bytes();
    if (!always && watched_bytes_ + bytes > watch_limit) return;
    try {
      add(std::move(region), label);
      by_storage_[tensor.storage().unsafeGetStorageImpl()].whole = widen;
      if (!always) watched_bytes_ += bytes;
    } catch (const c10::OutOfMemoryError&) {
      if (always) throw;
      watched_bytes_ = watch_limit;
    }
  }

  /// Makes suspects of the watched regions that have changed, and tells whether there are any.
  /// With `late`, the same work has run before without changing them. It comes after `restore`, as
  /// do the other functions that look for changes.
  bool find_suspects(bool late) {
    for (Region& region : regions_) {
      if (region.whose == Whose::nobody && std::exchange(region.provisional, false)) {
        region.before = copy_of(region);
      } else if (region.whose == Whose::nobody && differs(region, region.before)) {
        region.whose = Whose::suspect;
        region.late = late;
      }
      if (region.whose != Whose::suspect) continue;
      region.seen = copy_of(region);
      if (!region.first_seen) region.first_seen = region.seen;
    }
    return suspect().has_value();
  }

  /// The label of a suspect, if there is any.
  [[nodiscard]] std::optional<std::string> suspect() const {
    for (const Region& region : regions_) {
      if (region.whose == Whose::suspect) return region.label;
    }
    return std::nullopt;
  }

  /// Leaves to others the suspects that have `changed` since they were last seen, or have not.
  void dismiss_suspects(bool changed) {
    for (Region& region : regions_) {
      if (region.whose != Whose::suspect) continue;
      const bool theirs = differs(region, region.seen) == changed;
      region.seen = copy_of(region);
      if (theirs) leave_to_others(region);
    }
  }

  /// Undoes the suspects' changes, so that one more run can show whether it repeats them.
  void undo_suspects() {
    for (Region& region : regions_) {
      if (region.whose != Whose::suspect) continue;
      region.whose = Whose::undone;
      write(region, region.before);
    }
  }

  /// After that run: a change that came again is the body's, and any other is put back. Gives the
  /// label of a region that the body had written once before it was saved.
  std::optional<std::string> confirm_suspects() {
    std::optional<std::string> missed;
    for (Region& region : regions_) {
      if (region.whose != Whose::undone) continue;
      if (differs(region, region.before)) {
        region.whose = Whose::body;
        if (region.late) missed = region.label;
      } else {
        write(region, region.seen);
        leave_to_others(region);
      }
    }
    return missed;
  }

  /// The label of a watched region that has changed since it was saved or last asked about.
  std::optional<std::string> find_disturbance() {
    std::optional<std::string> label;
    for (Region& region : regions_) {
      if (region.whose == Whose::body || region.provisional || !differs(region, region.before)) {
        continue;
      }
      region.seen = copy_of(region);
      leave_to_others(region);
      label = region.label;
    }
    return label;
  }

  /// The present contents of each region; undefined for those that are not written or are gone.
  [[nodiscard]] std::vector<at::Tensor> contents() const {
    std::vector<at::Tensor> result;
    for (const Region& region : regions_) {
      at::Tensor& now = result.emplace_back();
      if (region.whose != Whose::body) continue;
      with_memory(region, [&](const at::Tensor& memory) {
        PagedCopy* const paged = region.before.paged.get();
        now = typed(region, paged != nullptr ? paged->changes(memory) : copy_of(region).whole);
      });
    }
    return result;
  }

  /// Writes back what `contents` gave after the first run, and the raw writes found in that run.
  void apply(c10::ArrayRef<at::Tensor> contents) const {
    for (std::size_t i = 0; i < contents.size(); ++i) {
      const Region& region = regions_[i];
      if (region.whose != Whose::body) continue;
      if (region.paged && contents[i].defined()) {
        with_memory(region, [&](auto& memory) { region.before.paged->apply(memory, contents[i]); });
      } else {
        write(region, contents[i].defined() ? MemoryCopy{contents[i]}
                                            : region.first_seen.value_or(MemoryCopy{}));
      }
    }
  }

  /// Gives what the body writes other values, until `restore`. Integers keep theirs if they are
  /// `read`, since they may be indices.
  void vary(c10::function_ref<bool(Range)> read) const {
    for (const Region& region : regions_) {
      const bool numbers = c10::isFloatingType(region.dtype) || c10::isComplexType(region.dtype);
      if (region.whose != Whose::body || (!numbers && read(region.range))) continue;
      if (region.before.paged) {
        with_memory(region, [&](auto& memory) { region.before.paged->vary(memory, region.dtype); });
      } else if (region.before.whole.defined()) {
        write(region, {varied(typed(region, region.before.whole))});
      }
    }
  }

  /// Enqueues the copies back. Regions may overlap, and the one saved first has the oldest bytes.
  void restore() const {
    for (auto region = regions_.rbegin(); region != regions_.rend(); ++region) {
      if (region->whose == Whose::body) write(*region, region->before);
    }
  }

  /// What `contents` gave for a region, for comparing.
  [[nodiscard]] Observed observed(std::size_t index, const at::Tensor& contents) const {
    Observed result{regions_[index].label, contents};
    if (const auto& paged = regions_[index].before.paged)
      result.complete = [paged](const at::Tensor& changes) { return paged->completed(changes); };
    return result;
  }

  [[nodiscard]] Range range(std::size_t index) const { return regions_[index].range; }
  [[nodiscard]] const c10::StorageImpl* storage(std::size_t index) const {
    return regions_[index].storage._unsafe_get_target();
  }

 private:
  /// Who has written to a region.
  enum class Whose : std::uint8_t { nobody, suspect, undone, body, others };

  /// The bytes of a tensor's elements, without the gaps between them.
  struct Region {
    WeakStorage storage;
    Range range;
    c10::Device device;
    at::ScalarType dtype;
    /// The user's own device memory, which outlives the tensor that wrapped it.
    bool borrowed;
    at::DimVector sizes{};
    at::DimVector strides{};
    std::string label{};
    bool mostly_unwritten = false;
    bool paged = false;
    MemoryCopy before{};
    /// What a suspect has held at the last look, and after the run that has made it one.
    MemoryCopy seen{};
    std::optional<MemoryCopy> first_seen{};
    Whose whose = Whose::nobody;
    bool late = false;
    /// It was saved after the body had written a part of it.
    bool provisional = false;

    void widen(Range whole) {
      range = whole;
      sizes = {static_cast<std::int64_t>(whole.size())};
      strides = {1};
    }
    [[nodiscard]] std::size_t bytes() const {
      return static_cast<std::size_t>(c10::multiply_integers(sizes));
    }
    [[nodiscard]] bool covers(const Region& other) const {
      return sizes.size() == 1
                 ? range.contains(other.range)
                 : range == other.range && sizes == other.sizes && strides == other.strides;
    }
  };

  /// The regions of one storage. A body may write thousands, so only a few are searched.
  static constexpr std::size_t few = 8;
  struct Siblings {
    std::vector<std::size_t> first;
    std::unordered_multimap<std::uintptr_t, std::size_t> by_address;
    bool whole = false;  ///< One of them watches all of it.
  };

  [[nodiscard]] Region region_of(const at::Tensor& tensor, bool mostly_unwritten) const {
    constexpr std::size_t fewest_paged = 32 * PagedCopy::page;
    Region region = region_of(tensor);
    region.mostly_unwritten = mostly_unwritten;
    region.paged = mostly_unwritten && region.bytes() > std::max(room_, fewest_paged) &&
                   !c10::isQIntType(region.dtype);
    return region;
  }

  static Region region_of(const at::Tensor& tensor) {
    c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    Region region{WeakStorage{c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage)},
                  {},
                  tensor.device(),
                  tensor.scalar_type(),
                  tensor.is_cuda() && storage->allocator() == nullptr};
    region.widen(range_of(tensor));
    if (!is_plain(tensor) || tensor.is_non_overlapping_and_dense() ||
        tensor.nbytes() >= region.range.size() ||
        at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
      return region;
    }
    region.sizes = tensor.sizes();
    region.strides = tensor.strides();
    for (std::int64_t& stride : region.strides) stride *= tensor.element_size();
    region.sizes.push_back(tensor.element_size());
    region.strides.push_back(1);
    return region;
  }

  void add(Region region, Label label) {
    region.label = label();
    region.before = copy_of(region);
    if (region.mostly_unwritten && !region.paged) room_ -= std::min(room_, region.bytes());
    Siblings& siblings = by_storage_[region.storage._unsafe_get_target()];
    if (siblings.first.size() < few) siblings.first.push_back(regions_.size());
    siblings.by_address.emplace(region.range.begin, regions_.size());
    regions_.push_back(std::move(region));
  }

  static void leave_to_others(Region& region) {
    region.whose = Whose::others;
    region.before = std::exchange(region.seen, {});
    region.first_seen.reset();
  }

  static void with_memory(const Region& region, c10::function_ref<void(const at::Tensor&)> use) {
    const auto storage = region.storage.lock();
    if (!region.borrowed && !(storage && range_of(*storage).contains(region.range))) return;
    use(at::for_blob(pointer_to(region.range.begin), region.sizes)
            .strides(region.strides)
            .options(at::device(region.device).dtype(at::kByte))
            .target_device(region.device)
            .make_tensor());
  }

  [[nodiscard]] MemoryCopy copy_of(const Region& region) const {
    MemoryCopy copy;
    with_memory(region, [&](const at::Tensor& memory) {
      const c10::InferenceMode ordinary{false};
      copy = region.paged ? MemoryCopy{{}, std::make_shared<PagedCopy>(memory)}
                          : MemoryCopy::of(memory, allocate_(region.bytes(), region.device));
    });
    return copy;
  }

  static void write(const Region& region, const MemoryCopy& copy) {
    with_memory(region, [&](const at::Tensor& memory) { copy.write_to(memory); });
  }

  static bool differs(const Region& region, const MemoryCopy& copy) {
    bool found = false;
    with_memory(region, [&](const at::Tensor& memory) { found = copy.differs_from(memory); });
    return found;
  }

  static at::Tensor typed(const Region& region, const at::Tensor& copy) {
    const bool whole = region.bytes() % c10::elementSize(region.dtype) == 0;
    return copy.defined() && whole && !c10::isQIntType(region.dtype) ? copy.view(region.dtype)
                                                                     : copy;
  }

  [[nodiscard]] bool overlaps_written(const Region& region) const {
    const auto& siblings = by_storage_.at(region.storage._unsafe_get_target()).by_address;
    return std::any_of(siblings.begin(), siblings.end(), [&](const auto& sibling) {
      const Region& other = regions_[sibling.second];
      return other.whose == Whose::body && other.range.overlaps(region.range);
    });
  }

  Allocate allocate_;
  std::size_t room_;
  std::vector<Region> regions_;
  std::unordered_map<const c10::StorageImpl*, Siblings> by_storage_;
  std::size_t watched_bytes_ = 0;
};

}  // namespace reprise::detail
