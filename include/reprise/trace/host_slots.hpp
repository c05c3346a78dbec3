#pragma once

// Which CPU tensors of a run on a GPU may have other values in the next call. All others are
// constants to the graph.

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/trace/buffer_index.hpp"
#include "reprise/trace/obstacles.hpp"

namespace reprise::detail {

/// How a sealed tensor answers a request for its data. The slot's number follows.
inline constexpr std::string_view sealed_message = "reprise: the body reads host slot ";

/// Keeps `Record::hosts`. A captured run does not compute their values, so there they are *sealed*:
/// a look at them throws, and so is noticed.
class HostSlots {
 public:
  HostSlots(Record& record, BufferIndex& index, bool on_gpu, bool capturing)
      : record_(&record), index_(&index), on_gpu_(on_gpu), capturing_(capturing) {}

  [[nodiscard]] bool is_host(const at::Tensor& tensor) const { return on_gpu_ && tensor.is_cpu(); }

  /// Null if it lies in none.
  [[nodiscard]] HostSlot* slot_of(const at::Tensor& tensor) const {
    const Buffer* buffer = is_host(tensor) ? index_->find(tensor) : nullptr;
    return buffer != nullptr && buffer->slot ? &record_->hosts[*buffer->slot] : nullptr;
  }

  /// Whether it is outside memory that will still be there for a replay.
  [[nodiscard]] bool is_users(const at::Tensor& tensor) const {
    const Buffer* buffer = is_host(tensor) ? index_->find(tensor) : nullptr;
    return buffer != nullptr && buffer->origin == Origin::outside && !buffer->borrowed;
  }

  /// Whether a graph follows its values. Of the user's it can also watch a few, before the launch.
  [[nodiscard]] bool changes(const at::Tensor& tensor) const {
    return slot_of(tensor) != nullptr ||
           (is_users(tensor) && (after_region || range_of(tensor).size() > host_constant_limit));
  }

  /// Whether that makes a break of the operator.
  [[nodiscard]] bool are_used_by(const OperatorFacts& facts,
                                 c10::ArrayRef<c10::IValue> arguments) const {
    // The device itself follows a pinned buffer.
    const bool lends = facts.base_name == "copy_" && arguments[2].toBool();
    bool found = false;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        found = found || slot_of(tensor) != nullptr ||
                (changes(tensor) && facts.parameters[i].access < Access::write &&
                 !(lends && tensor.is_pinned()));
      });
    }
    return found;
  }

  /// Makes a slot of `buffer`, which holds `tensor`. Unless it is among the `exposed`, it is
  /// sealed.
  HostSlot& add(Buffer& buffer, const at::Tensor& tensor, const std::string& origin,
                const std::vector<std::size_t>& exposed) const {
    const std::size_t number = record_->hosts.size();
    buffer.slot = number;
    HostSlot& slot = record_->hosts.emplace_back(HostSlot{origin});
    slot.integral = c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
    if (!capturing_) return slot;
    slot.storage = tensor.storage();
    slot.exposed = std::ranges::count(exposed, number) > 0;
    if (!slot.exposed) {
      slot.storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
          c10::str(sealed_message, number));
    }
    return slot;
  }

  /// What stands for `tensor` in a replay: the graph's memory, a place in a slot, the user's own
  /// host memory, or a copy of a constant.
  [[nodiscard]] at::Tensor operand_for(const at::Tensor& tensor) const {
    if (!tensor.is_cpu()) return unowned(tensor);
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    const c10::InferenceMode ordinary{false};
    const at::Tensor alias = alias_on(tensor.storage(), tensor);
    return is_users(tensor) || slot_of(tensor) != nullptr ? alias : with_own_bytes(alias);
  }

  /// A region has run, and may have written to any of the user's memory.
  bool after_region = false;

 private:
  Record* record_;
  BufferIndex* index_;
  bool on_gpu_;
  bool capturing_;
};

}  // namespace reprise::detail
