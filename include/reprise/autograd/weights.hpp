#pragma once

// The host's state that autograd keeps for each leaf: whether it requires grad, and its `grad()`.

#include <ATen/ATen.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/replay/executable.hpp"
#include "reprise/trial/leaf_gradients.hpp"

namespace reprise::detail {

/// The outside tensors of a run that are leaves, and could have a gradient.
[[gnu::cold]] inline std::vector<WeakTensor> weights_of(const Record& record) {
  std::vector<WeakTensor> found;
  for_each_owner(record, [&](const at::Tensor& tensor, const Buffer& /*buffer*/) {
    if (tensor.is_leaf() && (tensor.is_floating_point() || tensor.is_complex()))
      found.emplace_back(tensor.getIntrusivePtr());
  });
  return found;
}

/// The weights that a `Graphed` has seen in grad mode. Their state is part of the kind of a call.
class Weights {
 public:
  /// Each is taken as it is now, or as the `uses` found it, so `variant` stays what it was.
  [[gnu::cold]] void add(const std::vector<WeakTensor>& weights,
                         const std::vector<GradientUse>& uses) {
    std::erase_if(entries_, [](const Entry& entry) { return entry.tensor.expired(); });
    std::unordered_map<const void*, std::size_t> places;
    for (const Entry& entry : entries_)
      places.emplace(entry.tensor._unsafe_get_target(), places.size());
    const auto entry_of = [&](const WeakTensor& weight) -> Entry& {
      const auto [place, fresh] = places.try_emplace(weight._unsafe_get_target(), entries_.size());
      const auto tensor = weight.lock();
      if (fresh) entries_.push_back({weight, tensor && tensor->requires_grad()});
      return entries_[place->second];
    };
    for (const WeakTensor& weight : weights) entry_of(weight);
    for (const GradientUse& use : uses) {
      std::optional<bool>& had = entry_of(use.leaf).had_gradient;
      if (use.depends && !had) had = use.start.defined();
    }
  }

  /// A digest of how they differ from when they were added; 0 if they do not.
  [[nodiscard]] std::uint64_t variant() const {
    std::uint64_t digest = 0;
    for (const Entry& entry : entries_) {
      if (entry.tensor.expired()) continue;
      const c10::TensorImpl* tensor = entry.tensor._unsafe_get_target();
      if (tensor->requires_grad() != entry.required_grad) digest = mix(digest, address_of(tensor));
      if (entry.had_gradient && tensor->grad().defined() != *entry.had_gradient)
        digest = mix(digest, address_of(tensor) + 1);
    }
    return digest;
  }

  [[nodiscard]] std::vector<WeakTensor> all() const {
    std::vector<WeakTensor> found;
    for (const Entry& entry : entries_) found.push_back(entry.tensor);
    return found;
  }

 private:
  struct Entry {
    WeakTensor tensor;
    bool required_grad;
    /// None unless some graph depends on that.
    std::optional<bool> had_gradient{};
  };

  std::vector<Entry> entries_;
};

/// Does to that state in each call what the body of one graph did.
class WeightEffects {
  struct Slot : GradientUse {
    /// The alias of `end` that the leaf was given last.
    WeakTensor lent{at::Tensor{}.getIntrusivePtr()};
  };

 public:
  WeightEffects() = default;
  /// The `weights` have the flags that the body leaves.
  [[gnu::cold]] WeightEffects(const std::vector<WeakTensor>& weights,
                              std::vector<GradientUse> uses) {
    for (const WeakTensor& weight : weights) {
      if (const auto tensor = weight.lock()) flags_.emplace_back(weight, tensor->requires_grad());
    }
    for (GradientUse& use : uses) slots_.push_back({std::move(use)});
  }

  /// While it lives, each gradient that the body uses lies where the graph has it.
  class Call {
   public:
    Call(WeightEffects& effects, const Executable& graph) : effects_(&effects) {
      for (const auto& [weight, flag] : effects.flags_) {
        c10::TensorImpl* tensor = weight._unsafe_get_target();
        if (!weight.expired() && tensor->requires_grad() != flag) tensor->set_requires_grad(flag);
      }
      for (Slot& slot : effects.slots_) begin(slot, graph);
      copy(/*back=*/false);
    }
    Call(Call&&) = delete;
    ~Call() {
      quietly([&] { copy(/*back=*/true); });
      for (Moved& each : moved_) {
        if (each.leaf.grad().is_same(each.start)) each.leaf.mutable_grad() = each.users;
      }
    }

    /// The graph has served the call, so the body has not set any `grad()`.
    void replayed() {
      for (Slot& slot : effects_->slots_) {
        const auto leaf = slot.replaces ? slot.leaf.lock() : nullptr;
        if (!leaf) continue;
        at::Tensor& gradient = leaf->mutable_grad();
        if (!slot.end.defined()) {
          gradient.reset();
        } else if (gradient.unsafeGetTensorImpl() != slot.lent._unsafe_get_target() ||
                   !lies_at(gradient, slot.end)) {
          gradient = slot.end.tensor_data();
          slot.lent = WeakTensor{gradient.getIntrusivePtr()};
        }
      }
    }

   private:
    struct Moved {
      at::Tensor leaf, start, users;
    };

    static bool lies_at(const at::Tensor& gradient, const at::Tensor& place) {
      return gradient.defined() && is_plain(gradient) && is_plain(place) &&
             gradient.const_data_ptr() == place.const_data_ptr() &&
             gradient.strides() == place.strides();
    }

    void begin(Slot& slot, const Executable& graph) {
      const at::Tensor leaf{slot.leaf.lock()};
      if (!leaf.defined()) return;
      // An earlier gradient that the user has kept must not change with the graph's memory.
      const auto evacuate = [&](const WeakTensor& handle, const at::Tensor& place) {
        const bool attached = handle._unsafe_get_target() == leaf.grad().unsafeGetTensorImpl();
        if (handle.use_count() <= (attached ? 1U : 0U)) return;
        const at::Tensor kept{handle.lock()};
        if (!lies_at(kept, place)) return;
        graph.order->join(graph.input.device);
        kept.set_data(kept.tensor_data().clone());
      };
      if (slot.replaces && slot.end.defined()) evacuate(slot.lent, slot.end);
      if (!slot.depends || !slot.start.defined() || !leaf.grad().defined() ||
          lies_at(leaf.grad(), slot.start)) {
        return;
      }
      evacuate(slot.given, slot.start);
      if (moved_.empty()) graph.order->join(graph.input.device);
      moved_.push_back({leaf, slot.start, std::exchange(leaf.mutable_grad(), slot.start)});
    }

    void copy(bool back) const {
      if (moved_.empty()) return;
      std::vector<at::Tensor> starts, users;
      for (const Moved& each : moved_) {
        starts.push_back(each.start);
        users.push_back(each.users);
      }
      const at::NoGradGuard no_grad;
      at::_foreach_copy_(back ? users : starts, back ? starts : users);
    }

    WeightEffects* effects_;
    std::vector<Moved> moved_;
  };

 private:
  std::vector<std::pair<WeakTensor, bool>> flags_;
  std::vector<Slot> slots_;
};

}  // namespace reprise::detail
