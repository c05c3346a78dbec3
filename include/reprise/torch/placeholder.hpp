#pragma once

// A placeholder is a tensor that has a layout, but no memory and no history as yet. Whoever asks
// for either of those *looks* at it, and its owner then has to make it real before that question is
// answered. The tensor object stays the same, so every handle to it remains valid.

#include <c10/core/TensorImpl.h>
#include <torch/csrc/autograd/variable.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "reprise/torch/autograd.hpp"
#include "reprise/torch/layout.hpp"

namespace reprise::detail {

using AutogradState = std::unique_ptr<c10::AutogradMetaInterface>;

// libtorch can replace the autograd state of a tensor, but has no function that gives it away. An
// explicit instantiation may name a private member.
struct AutogradStateMember {
  using Pointer = AutogradState c10::TensorImpl::*;
};
template <AutogradStateMember::Pointer Member>
struct ExposeAutogradState {
  friend AutogradStateMember::Pointer pointer_to_member(AutogradStateMember /*tag*/) {
    return Member;
  }
};
AutogradStateMember::Pointer pointer_to_member(AutogradStateMember tag);
template struct ExposeAutogradState<&c10::TensorImpl::autograd_meta_>;

inline AutogradState& autograd_state_of(c10::TensorImpl& tensor) {
  return tensor.*pointer_to_member(AutogradStateMember{});
}

/// Sets the count of writes by which autograd tells that a saved tensor has been changed.
inline void set_version(const c10::TensorImpl& tensor, std::uint32_t version) {
  c10::VariableVersion shared = tensor.version_counter();
  if (shared.enabled()) shared.set_version(version);
}

class Placeholder;

class PlaceholderOwner {
 public:
  /// Makes `tensor` real. With a null `tensor`, somebody has asked for the gradient function of one
  /// of the placeholders, and it is not known of which.
  virtual void on_look(Placeholder* tensor) = 0;

  /// `twin` is another handle to the same elements, as `tensor_data` makes. Tells whether the owner
  /// will make that real too. Otherwise the copy counts as a look.
  virtual bool on_twin(Placeholder& twin) = 0;

  /// Keeps the owner alive while another thread looks.
  virtual std::shared_ptr<PlaceholderOwner> share() = 0;

 protected:
  ~PlaceholderOwner() = default;

  /// The owner calls this once none of its placeholders points at it, before it is destroyed.
  static void wait_for_looks() { const std::scoped_lock done{mutex()}; }

 private:
  friend class Placeholder;

  static std::mutex& mutex() {
    static auto* const mutex = new std::mutex;
    return *mutex;
  }
};

class Placeholder final : public LateTensor {
 public:
  /// `id` is the owner's name for it. Without `keys` in the layout, it has those of a new tensor.
  Placeholder(const Layout& layout, PlaceholderOwner& owner, std::uint32_t id)
      : LateTensor(c10::DispatchKeySet{layout.device.is_cpu() ? c10::DispatchKey::CPU
                                                              : c10::DispatchKey::CUDA},
                   layout.dtype, layout.device),
        owner_(&owner),
        id_(id) {
    if (!layout.keys.empty() && layout.keys != key_set_) {
      key_set_ = layout.keys;
      version_counter_ = is_inference() ? c10::VariableVersion{c10::VariableVersion::DISABLED}
                                        : c10::VariableVersion{0};
    }
    set_sizes_and_strides(layout.sizes, layout.strides, layout.offset);
  }

  /// Null unless `tensor` is a placeholder of `owner` that is not real yet.
  static Placeholder* pending(const at::Tensor& tensor, const PlaceholderOwner& owner) {
    c10::TensorImpl* const impl = tensor.unsafeGetTensorImpl();
    auto* const found = impl->unsafe_storage() ? nullptr : dynamic_cast<Placeholder*>(impl);
    return found != nullptr && found->owner_ == &owner ? found : nullptr;
  }

  [[nodiscard]] std::uint32_t id() const { return id_; }
  [[nodiscard]] bool is_pending() const {
    return owner_.load(std::memory_order_acquire) != nullptr;
  }

  [[nodiscard]] bool has_storage() const override {
    look();
    return TensorImpl::has_storage();
  }
  [[nodiscard]] const c10::Storage& storage() const override {
    look();
    return TensorImpl::storage();
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override {
    if (PlaceholderOwner* const owner = owner_; owner != nullptr) {
      auto twin = c10::make_intrusive<Placeholder>(Layout::of(*this), *owner, id_);
      if (!twin->is_inference()) twin->set_version_counter(version);
      twin->set_allow_tensor_metadata_change(may_change);
      if (owner->on_twin(*twin)) return twin;
    }
    look();
    return TensorImpl::shallow_copy_and_detach(version, may_change);
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    return shallow_copy_and_detach(std::as_const(version), may_change);
  }

  /// Makes the tensor that `trap_history` takes. One serves all placeholders of an owner.
  static at::Tensor tripwire(PlaceholderOwner& owner) {
    at::Tensor wire = at::detail::make_tensor<TensorImpl>(
        c10::DispatchKeySet{c10::DispatchKey::CPU}, caffe2::TypeMeta::Make<float>(), c10::kCPU);
    wire.unsafeGetTensorImpl()->set_autograd_meta(std::make_unique<Tripwire>(owner.share()));
    return wire;
  }

  /// From now on, a question about its history is a look too. Call this for a placeholder that
  /// stands for a tensor with a gradient function.
  ///
  /// `grad_fn()` is not virtual, but for a view without a gradient function it asks whether the
  /// base requires grad, and that is. So the placeholder poses as a view of the `tripwire`.
  void trap_history(const at::Tensor& tripwire) {
    if (autograd_meta() != nullptr) return;
    set_autograd_meta(std::make_unique<Trap>(*this, tripwire));
    trapped_ = true;
  }

  /// Whether the user has given it autograd state, with `requires_grad_` or a custom function.
  [[nodiscard]] bool has_own_history() const {
    const auto* state = static_cast<const torch::autograd::AutogradMeta*>(autograd_meta());
    return state != nullptr && (state->requires_grad_ || state->grad_fn_);
  }

  /// Takes away the trap or the user's own autograd state, so that operators treat it as they would
  /// have when it was made. Gives the user's state, for `put_back`.
  AutogradState set_history_aside() {
    const bool own = has_own_history();
    AutogradState state = std::move(autograd_state_of(*this));
    if (!std::exchange(trapped_, false)) return own ? std::move(state) : nullptr;
    // The look that has led here may still be running inside the trap.
    sprung_ = std::move(state);
    return own ? std::make_unique<torch::autograd::AutogradMeta>(this, true) : nullptr;
  }

  void put_back(AutogradState state) {
    if (state && !requires_grad()) set_autograd_meta(std::move(state));
  }

  /// After a look through the tripwire: makes the call of `grad_fn()` that is waiting inside the
  /// trap return the real function.
  void answer_trap(const at::Tensor& self) {
    if (sprung_) static_cast<Trap&>(*sprung_).grad_fn_ = self.grad_fn();
  }

  /// Makes it real, with the memory of `real`. Its autograd state and its version stay.
  void take_memory(const at::Tensor& real) {
    storage_ = real.storage();
    const bool may_change = allow_tensor_metadata_change();
    set_allow_tensor_metadata_change(true);
    set_sizes_and_strides(real.sizes(), real.strides(), real.storage_offset());
    set_allow_tensor_metadata_change(may_change);
    owner_.store(nullptr, std::memory_order_release);
  }

  /// Makes it real, and takes the place of `real` in autograd's graph too.
  void take_all(const at::Tensor& real) {
    TensorImpl& source = *real.unsafeGetTensorImpl();
    if (!is_inference() && !source.is_inference()) version_counter_ = source.version_counter();
    if (real.use_count() == 1) {
      autograd_state_of(*this) = std::move(autograd_state_of(source));
    } else if (real.requires_grad()) {
      const at::Tensor self{c10::intrusive_ptr<TensorImpl>::reclaim_copy(this)};
      torch::autograd::impl::set_gradient_edge(self, torch::autograd::impl::gradient_edge(real));
    }
    take_memory(real);
  }

  /// For a placeholder that can never become real. Any use of its memory throws from now on.
  void give_up() {
    (void)set_history_aside();
    owner_.store(nullptr, std::memory_order_release);
  }

 private:
  class Trap final : public torch::autograd::DifferentiableViewMeta {
   public:
    Trap(Placeholder& self, const at::Tensor& tripwire)
        : DifferentiableViewMeta(&self, torch::autograd::ViewInfo{tripwire, nullptr, nullptr},
                                 std::nullopt, /*shared_view_info=*/false),
          self_(&self) {}

    [[nodiscard]] bool requires_grad() const override {
      self_->look();
      return self_->autograd_meta() != this && self_->requires_grad();
    }

   private:
    const Placeholder* self_;
  };

  class Tripwire final : public torch::autograd::AutogradMeta {
   public:
    explicit Tripwire(std::weak_ptr<PlaceholderOwner> owner) : owner_(std::move(owner)) {}

    /// The answer false makes `grad_fn()` return what the trap holds by then.
    [[nodiscard]] bool requires_grad() const override {
      if (const auto owner = owner_.lock()) owner->on_look(nullptr);
      return false;
    }

   private:
    std::weak_ptr<PlaceholderOwner> owner_;
  };

  void look() const {
    if (!is_pending()) return;
    std::shared_ptr<PlaceholderOwner> owner;
    {
      const std::scoped_lock lock{PlaceholderOwner::mutex()};
      if (PlaceholderOwner* const alive = owner_; alive != nullptr) owner = alive->share();
    }
    if (owner) owner->on_look(const_cast<Placeholder*>(this));
  }

  std::atomic<PlaceholderOwner*> owner_;
  std::uint32_t id_;
  bool trapped_ = false;
  AutogradState sprung_;
};

}  // namespace reprise::detail
