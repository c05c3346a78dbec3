#pragma once

// The inputs that the body gets in a followed call. Most are the caller's own tensors. A `Value`
// and a padded input would each cost a launch, which a graph does not need, since its copy kernel
// sets numbers and pads. So those start as placeholders.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "reprise/script/input_effects.hpp"
#include "reprise/script/recording.hpp"
#include "reprise/script/signature.hpp"
#include "reprise/state/checkpoint.hpp"
#include "reprise/torch/placeholder.hpp"

namespace reprise::detail {

class CallInputs {
 public:
  /// `slots` is empty, or has the slot in the graph's shapes for each input that has buckets.
  /// `Value`s go to `device`.
  CallInputs(const Flat& in, c10::ArrayRef<std::optional<Slot>> slots, c10::Device device,
             PlaceholderOwner& owner)
      : in_(&in), slots_(slots), owner_(&owner) {
    for (std::size_t i = 0; i < in.leaves.size(); ++i) {
      const Leaf& leaf = in.leaves[i];
      if (leaf.tensor != nullptr && !is_padded(i)) {
        tensors_.push_back(*leaf.tensor);
      } else if (leaf.tensor == nullptr) {
        tensors_.push_back(
            placeholder(i, {.dtype = c10::scalarTypeToTypeMeta(leaf.dtype), .device = device}));
      } else if (leaf.tensor->requires_grad() || leaf.tensor->device() != device) {
        tensors_.push_back(padded_copy(i));
      } else {
        Layout layout = Layout::of(*leaf.tensor);
        layout = {slots[i]->sizes, slots[i]->strides, 0, layout.dtype, device, layout.keys};
        tensors_.push_back(placeholder(i, layout));
      }
    }
  }
  CallInputs(CallInputs&&) = delete;

  [[nodiscard]] const Tensors& tensors() const { return tensors_; }

  /// The position of the input that `tensor` is, if it is one.
  [[nodiscard]] std::optional<std::size_t> position_of(const at::Tensor& tensor) const {
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      if (tensors_[i].is_same(tensor)) return i;
    }
    return std::nullopt;
  }

  /// Whether `tensor` lies in the memory of an input that may be another tensor in each call.
  [[nodiscard]] bool holds(const at::Tensor& tensor) const {
    const c10::StorageImpl* const storage = tensor.storage().unsafeGetStorageImpl();
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      if (!is_in_place(i) &&
          tensors_[i].unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl() == storage)
        return true;
    }
    return false;
  }

  [[nodiscard]] bool is_in_place(std::size_t i) const {
    return in_->leaves[i].kind == LeafKind::in_place;
  }

  /// The caller's number, if `tensor` is that of a `Value` which has not been written to.
  [[nodiscard]] std::optional<c10::Scalar> number_of(const at::Tensor& tensor) const {
    const std::optional<std::size_t> i = position_of(tensor);
    if (!i || in_->leaves[*i].tensor != nullptr ||
        (!tensor.is_inference() && tensor._version() > 0) ||
        (tensor.is_inference() && !pending(tensor))) {
      return std::nullopt;
    }
    return number_in(in_->leaves[*i]);
  }

  /// Whether a placeholder of this owner stands for an input.
  static bool is_input(const Placeholder& tensor) { return (tensor.id() & input_bit) != 0; }

  /// The position of the input that `tensor` is, if it is one that has no memory yet.
  [[nodiscard]] std::optional<std::size_t> pending(const at::Tensor& tensor) const {
    const Placeholder* const found = Placeholder::pending(tensor, *owner_);
    if (found == nullptr || !is_input(*found)) return std::nullopt;
    return found->id() & ~input_bit;
  }

  /// What a graph takes in the place of the pending input at `position`.
  [[nodiscard]] const Leaf& source(std::size_t position) const { return in_->leaves[position]; }

  /// How a graph has to pad the input at `position`.
  [[nodiscard]] c10::ArrayRef<Pad> pads(std::size_t position) const {
    return position < slots_.size() && slots_[position] ? slots_[position]->pads
                                                        : c10::ArrayRef<Pad>{};
  }

  /// Gives a placeholder for an input its memory. No interceptor may be active.
  void make_real(Placeholder& tensor) const {
    const std::size_t i = tensor.id() & ~input_bit;
    const Leaf& leaf = in_->leaves[i];
    tensor.take_memory(leaf.tensor == nullptr ? number_tensor(leaf, tensor.device())
                                              : padded_copy(i));
  }

  /// Ends the call, once the body has let go of what it does not keep. This does to the caller's
  /// tensors what the body has done to their padded copies, and shows that to a `checkpoint`.
  void finish(Checkpoint* checkpoint) {
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      Placeholder* const unused = Placeholder::pending(tensors_[i], *owner_);
      if (unused != nullptr) {
        tensors_[i].use_count() > 1 ? make_real(*unused) : unused->give_up();
      } else if (is_padded(i)) {
        if (checkpoint != nullptr)
          checkpoint->before_use(*in_->leaves[i].tensor, Access::overwrite);
        hand_back(i);
      }
    }
  }

  /// For a call that ends in a failure.
  ~CallInputs() {
    for (const at::Tensor& tensor : tensors_) {
      if (Placeholder* const unused = Placeholder::pending(tensor, *owner_)) unused->give_up();
    }
  }

 private:
  static constexpr std::uint32_t input_bit = 1U << 31U;

  [[nodiscard]] bool is_padded(std::size_t i) const {
    const at::Tensor* const tensor = in_->leaves[i].tensor;
    // A mask is expanded, and would otherwise need a graph of its own where nothing is padded.
    return i < slots_.size() && slots_[i] && tensor != nullptr &&
           (tensor->sizes() != c10::IntArrayRef{slots_[i]->sizes} ||
            (tensor->dtype() == at::kBool && tensor->dim() == 1 && tensor->stride(0) == 0));
  }

  [[nodiscard]] at::Tensor placeholder(std::size_t i, const Layout& layout) const {
    return at::Tensor{c10::make_intrusive<Placeholder>(layout, *owner_,
                                                       input_bit | static_cast<std::uint32_t>(i))};
  }

  /// The gradient of the copy goes to the caller's tensor.
  [[nodiscard]] at::Tensor padded_copy(std::size_t i) const {
    const Slot& slot = *slots_[i];
    const at::Tensor& given = *in_->leaves[i].tensor;
    const at::Tensor copy =
        filled(empty_at(slot.sizes, slot.strides, 0, given.options()), slot, in_->leaves[i]);
    if (given.requires_grad() && !copy.is_inference()) {
      const c10::AutoGradMode recorded{true};
      corner(copy, given.sizes()).copy_(given);
    }
    if (versions_.empty()) versions_.resize(in_->leaves.size());
    versions_[i] = copy.is_inference() || !given.requires_grad() ? -1 : copy._version();
    return copy;
  }

  void hand_back(std::size_t i) const {
    const at::Tensor& copy = tensors_[i];
    const at::Tensor& given = *in_->leaves[i].tensor;
    if (given.requires_grad()) {
      if (versions_[i] >= 0 && copy._version() != versions_[i])
        given.copy_(corner(copy, given.sizes()));
      return;
    }
    // A raw launch may have written to it, which no version shows.
    if (at::has_internal_overlap(given) != at::MemOverlap::Yes) {
      const c10::InferenceMode any_tensor;
      const at::AutoDispatchBelowADInplaceOrView unversioned;
      given.copy_(corner(copy, given.sizes()));
    }
    if (!copy.is_inference() && copy._version() > 0) bump_version(given);
    if (!copy.requires_grad() || !copy.is_leaf()) return;
    const InputEffect effect{.input = i, .requires_grad = true, .gradient = copy.grad()};
    effect.set_flag(given);
    effect.pass_gradient(given);
  }

  const Flat* in_;
  c10::ArrayRef<std::optional<Slot>> slots_;
  PlaceholderOwner* owner_;
  Tensors tensors_;
  /// For each padded copy with a history, its version before the body got it. Otherwise -1.
  mutable std::vector<std::int64_t> versions_;
};

}  // namespace reprise::detail
