#pragma once

// One call's way through one segment: which operators have been skipped, which tensors and numbers
// they were given, and which placeholders they gave back.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "reprise/script/recording.hpp"
#include "reprise/script/reissue.hpp"
#include "reprise/script/reserved_draws.hpp"
#include "reprise/script/script.hpp"
#include "reprise/script/seeds.hpp"
#include "reprise/torch/placeholder.hpp"
#include "reprise/torch/settings.hpp"

namespace reprise::detail {

/// How an operator of the body differs from the one that the script has next.
struct Mismatch {
  enum Kind : std::uint8_t {
    none,
    no_segment,
    other_operator,
    tensor,
    host_argument,
    cpu_tensor,
    circumstances
  };

  Kind kind = none;
  /// The position of the argument, where the kind is about one.
  std::size_t argument = 0;

  explicit operator bool() const { return kind != none; }
};

/// What it takes to make the placeholders real that the body still holds.
struct Needs {
  /// The tensors that a graph has to give. They are sorted.
  TensorIds outputs;
  /// The operators that make views of those or of outside tensors, and that are called again.
  c10::SmallVector<std::size_t, 4> views;
  /// The seeds of attention, which the host works out by itself.
  TensorIds seeds;
};

class Cursor {
 public:
  Cursor(std::shared_ptr<const Segment> segment, PlaceholderOwner& owner) : owner_(&owner) {
    adopt(std::move(segment));
  }
  Cursor(Cursor&&) = delete;

  /// A placeholder that is still pending can no longer become real.
  ~Cursor() {
    for_each_pending([](Placeholder& tensor, const at::Tensor& /*handle*/) { tensor.give_up(); });
  }

  [[nodiscard]] const std::shared_ptr<const Segment>& segment() const { return segment_; }
  [[nodiscard]] const Script& script() const { return segment_->script; }
  /// How many operators have matched, and how many of those have been caught up on.
  [[nodiscard]] std::size_t position() const { return position_; }
  [[nodiscard]] std::size_t done() const { return done_; }
  [[nodiscard]] bool is_at_end() const { return position_ == script().ops.size(); }
  [[nodiscard]] std::uint64_t digest() const { return script().digest_of_first(position_); }

  /// The tensor that the body has given for `id`. It is undefined before the first use.
  [[nodiscard]] const at::Tensor& given(TensorId id) const { return slots_[id].held; }
  [[nodiscard]] HostNumber number(std::size_t index) const {
    return {numbers_[index], script().numbers[index].is_integer};
  }

  /// Whether a skipped operator has used or made `tensor`.
  [[nodiscard]] bool involves(const at::Tensor& tensor) const {
    return std::ranges::any_of(slots_, [&](const Slot& slot) {
      return slot.held.is_same(tensor) ||
             slot.placeholder._unsafe_get_target() == tensor.unsafeGetTensorImpl();
    });
  }

  /// Whether the script writes to `tensor`, which a skipped operator has taken from outside.
  [[nodiscard]] bool may_have_written(const at::Tensor& tensor) const {
    for (TensorId id = 0; id < script().tensors.size(); ++id) {
      if (script().tensors[id].is_written && slots_[id].held.is_same(tensor)) return true;
    }
    return false;
  }

  /// If the operator is the next one of the script, this replaces its arguments in `stack` by
  /// placeholders for its results. Otherwise it changes nothing.
  Mismatch skip(const Callee& callee, Stack& stack) {
    if (is_at_end() || script().ops[position_].callee.id() != callee.id())
      return {Mismatch::other_operator};
    const Op& op = script().ops[position_];
    const std::size_t first = callee.first_argument(stack);
    Arguments tensors;
    Mismatch mismatch = compare(op, c10::ArrayRef<c10::IValue>(stack).slice(first), tensors);
    if (!mismatch && !is_as_recorded(op)) mismatch = {Mismatch::circumstances};
    if (mismatch) {
      for (const TensorId id : op.tensors) {
        if (is_first_use(id)) slots_[id].held.reset();
      }
      return mismatch;
    }
    answer(op, tensors, stack, first);
    ++position_;
    return {};
  }

  /// Goes on in `other`, if the operators so far are its first ones too.
  bool switch_to(std::shared_ptr<const Segment> other) {
    const Script& next = other->script;
    if (done_ > 0 || next.ops.size() < position_ || next.digest_of_first(position_) != digest() ||
        next.settings != script().settings) {
      return false;
    }
    for (TensorId id = 0; id < next.tensors.size() && next.tensors[id].op < position_; ++id) {
      const ScriptTensor& tensor = next.tensors[id];
      if (tensor.role != Role::made && !tensor.admits(slots_[id].held, next.level)) return false;
    }
    for (std::size_t i = 0; i < next.numbers.size() && next.numbers[i].op < position_; ++i) {
      if (!fits(next.numbers[i], numbers_[i])) return false;
    }
    adopt(std::move(other));
    return true;
  }

  /// Whether somebody holds a placeholder that an operator from `begin` to `end` has given.
  [[nodiscard]] bool holds_any(std::size_t begin, std::size_t end) const {
    bool found = false;
    for_each_pending([&](Placeholder& tensor, const at::Tensor& /*handle*/) {
      const std::size_t op = script().tensors[tensor.id()].op;
      found = found || (op >= begin && op < end);
    });
    return found;
  }

  /// Takes back the operators from `position` on. None of them may have drawn random numbers.
  void rewind(std::size_t position) {
    position_ = position;
    for_each_pending([&](Placeholder& tensor, const at::Tensor& /*handle*/) {
      if (script().tensors[tensor.id()].op >= position) tensor.give_up();
    });
    for (TensorId id = 0; id < script().tensors.size(); ++id) {
      if (script().tensors[id].op >= position) slots_[id] = {};
    }
  }

  /// Undoes `switch_to`.
  void go_back_to(std::shared_ptr<const Segment> earlier) { adopt(std::move(earlier)); }

  /// Registers another handle to the placeholder that has the same number.
  void add_twin(Placeholder& twin) {
    twins_.emplace_back(
        at::Tensor{c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(&twin)}.getIntrusivePtr());
  }

  /// Calls `visit` with each placeholder that somebody holds and that is not real yet.
  void for_each_pending(c10::function_ref<void(Placeholder&, const at::Tensor&)> visit) const {
    const auto try_one = [&](const WeakTensor& weak) {
      if (weak.expired()) return;
      const at::Tensor handle{weak.lock()};
      auto* const tensor = static_cast<Placeholder*>(handle.unsafeGetTensorImpl());
      if (handle.defined() && tensor->is_pending()) visit(*tensor, handle);
    };
    for (const Slot& slot : slots_) try_one(slot.placeholder);
    std::ranges::for_each(twins_, try_one);
  }

  [[nodiscard]] Needs needs() const {
    TensorIds held;
    for_each_pending([&](Placeholder& tensor, const at::Tensor&) { held.push_back(tensor.id()); });
    sort_unique(held);
    Needs needs;
    for (const TensorId id : held) {
      if (is_seed(script(), id)) {
        needs.seeds.push_back(id);
      } else {
        is_output_by_itself(id, held) ? needs.outputs.push_back(id) : add_source_of(id, needs);
      }
    }
    sort_unique(needs.outputs);
    sort_unique(needs.views);
    return needs;
  }

  /// Makes the placeholders real from the `results` that a graph has given for the tensors `ids`.
  void fulfil(const Needs& needs, c10::ArrayRef<TensorId> ids, Tensors results) {
    const Transition transition{*this};
    for (const TensorId id : needs.seeds) {
      at::Tensor seed = eager_seed(script(), id, draws);
      make_real(id, seed);
    }
    for (std::size_t i = 0; i < ids.size(); ++i) make_like_eager(ids[i], results[i]);
    if (needs.views.empty()) {
      for (std::size_t i = 0; i < ids.size(); ++i) make_real(ids[i], results[i]);
      return;
    }
    Reissue reissue = prepare_reissue();
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (!std::ranges::binary_search(needs.outputs, ids[i])) continue;
      make_real(ids[i], results[i]);
      reissue.tensors[ids[i]] = std::move(results[i]);
    }
    reissue.on_made = [&](TensorId id, at::Tensor& tensor) { make_real(id, tensor); };
    for (const std::size_t index : needs.views) reissue.run(index, index + 1);
  }

  /// Runs the operators that have been skipped. `on_real` is told of each result, and of the
  /// placeholder that takes its place.
  void catch_up(c10::function_ref<void(const at::Tensor&, const at::Tensor&)> on_real) {
    const Transition transition{*this};
    Reissue reissue = prepare_reissue();
    reissue.on_made = [&](TensorId id, at::Tensor& tensor) {
      const at::Tensor real = make_real(id, tensor);
      if (real.defined()) on_real(real, tensor);
    };
    const std::size_t begin = std::exchange(done_, position_);
    draws.spend([&] { reissue.run(begin, position_); });
    for (TensorId id = 0; id < script().tensors.size(); ++id) {
      if (script().tensors[id].role == Role::made) slots_[id].held.reset();
    }
  }

  /// While it lives, each outside tensor requires grad if it did when an operator was given it. The
  /// body may have changed that since.
  class FlagsAsGiven {
   public:
    explicit FlagsAsGiven(const Cursor& cursor) {
      const Script& script = cursor.script();
      for (TensorId id = 0; script.level == Level::above_autograd && id < script.tensors.size();
           ++id) {
        const ScriptTensor& known = script.tensors[id];
        const at::Tensor& tensor = cursor.slots_[id].held;
        if (known.role == Role::made || !tensor.defined() || known.has_history ||
            tensor.requires_grad() == known.tracked || !tensor.is_leaf()) {
          continue;
        }
        changed_.push_back(tensor.set_requires_grad(known.tracked));
      }
    }
    FlagsAsGiven(FlagsAsGiven&&) = delete;
    ~FlagsAsGiven() {
      for (const at::Tensor& tensor : changed_)
        quietly([&] { tensor.set_requires_grad(!tensor.requires_grad()); });
    }

   private:
    std::vector<at::Tensor> changed_;
  };

  ReservedDraws draws;

 private:
  using Role = ScriptTensor::Role;
  /// The tensors in the holes of the present operator. They point into its stack.
  using Arguments = c10::SmallVector<const at::Tensor*, 8>;

  struct Slot {
    WeakTensor placeholder{at::Tensor{}.getIntrusivePtr()};
    /// A real tensor that skipped operators have used.
    at::Tensor held{};
  };

  /// While placeholders become real, they have no autograd state of their own.
  class Transition {
   public:
    explicit Transition(const Cursor& cursor) {
      if (cursor.script().level == Level::below_autograd) return;
      cursor.for_each_pending([&](Placeholder& tensor, const at::Tensor& handle) {
        if (AutogradState state = tensor.set_history_aside())
          states_.emplace_back(handle, std::move(state));
      });
    }
    Transition(Transition&&) = delete;
    ~Transition() {
      for (auto& [handle, state] : states_)
        static_cast<Placeholder*>(handle.unsafeGetTensorImpl())->put_back(std::move(state));
    }

   private:
    std::vector<std::pair<at::Tensor, AutogradState>> states_;
  };

  template <class Numbers>
  static void sort_unique(Numbers& numbers) {
    std::ranges::sort(numbers);
    numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  }

  void adopt(std::shared_ptr<const Segment> segment) {
    segment_ = std::move(segment);
    slots_.resize(std::max(slots_.size(), script().tensors.size()));
    numbers_.resize(std::max(numbers_.size(), script().numbers.size()));
  }

  [[nodiscard]] bool is_above() const { return script().level == Level::above_autograd; }

  [[nodiscard]] bool is_first_use(TensorId id) const {
    return script().tensors[id].op == position_ && script().tensors[id].role != Role::made;
  }

  [[nodiscard]] bool fits(const ScriptNumber& number, std::uint64_t bits) const {
    return bits == (number.leader ? numbers_[*number.leader] : number.bits);
  }

  Mismatch compare(const Op& op, c10::ArrayRef<c10::IValue> arguments, Arguments& tensors) {
    if (arguments.size() != op.arguments.size()) return {Mismatch::other_operator};
    bool tensor_differs = false;
    auto fills_hole = [&](const at::Tensor& tensor) {
      tensor_differs = !bind(op.tensors[tensors.size()], tensor);
      tensors.push_back(&tensor);
      return !tensor_differs;
    };
    std::size_t number = op.first_number;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const c10::IValue& kept = op.arguments[i];
      const bool is_number = number < op.end_number && script().numbers[number].argument == i;
      if (is_number ? bind_number(op, number++, arguments[i])
                    : is_same_argument(kept, arguments[i], fills_hole)) {
        continue;
      }
      if (tensor_differs || is_number) return {Mismatch::tensor, i};
      // A script has such an operator only if it has no dropout, and so ignores the values.
      if (is_earlier_seed(op, i)) continue;
      return {kept.isTensor() ? Mismatch::cpu_tensor : Mismatch::host_argument, i};
    }
    return {};
  }

  /// Whether `tensor` is the one that the script has as `id`, or can be from here on.
  bool bind(TensorId id, const at::Tensor& tensor) {
    const ScriptTensor& known = script().tensors[id];
    Slot& slot = slots_[id];
    if (known.role != Role::made) {
      if (!known.admits(tensor, script().level)) return false;
      if (!slot.held.defined()) slot.held = tensor;
      return slot.held.is_same(tensor);
    }
    if (tensor.unsafeGetTensorImpl() != slot.placeholder._unsafe_get_target())
      return !is_above() && known.op >= done_ && has_same_elements(id, tensor);
    if (known.op >= done_)
      return !is_above() ||
             !static_cast<Placeholder*>(tensor.unsafeGetTensorImpl())->has_own_history();
    slot.held = tensor;
    return known.layout.fits(*tensor.unsafeGetTensorImpl());
  }

  [[nodiscard]] bool has_same_elements(TensorId id, const at::Tensor& tensor) const {
    const Placeholder* const twin = Placeholder::pending(tensor, *owner_);
    if (twin == nullptr || twin->id() >= script().tensors.size()) return false;
    const ScriptTensor& a = script().tensors[id];
    const ScriptTensor& b = script().tensors[twin->id()];
    return a.base == b.base && a.layout == b.layout;
  }

  bool bind_number(const Op& op, std::size_t index, const c10::IValue& argument) {
    const ScriptNumber& known = script().numbers[index];
    const c10::IValue& kept = op.arguments[known.argument];
    const std::optional<HostNumber> number = HostNumber::in(argument, script().device);
    if (!number || number->is_integer != known.is_integer ||
        argument.isTensor() != kept.isTensor() ||
        (kept.isTensor() && kept.toTensor().dtype() != argument.toTensor().dtype())) {
      return false;
    }
    numbers_[index] = number->bits;
    return fits(known, number->bits) && !(known.leader && selects_formula(op.callee, *number));
  }

  /// Whether all that no argument shows is as it was. This takes the operator's random numbers.
  bool is_as_recorded(const Op& op) {
    return modes_for(op.callee, script().level) == op.modes &&
           (position_ == 0 ? process_settings() == script().settings : op.finds_its_settings()) &&
           (!op.draw || draws.take(script(), *op.draw));
  }

  void answer(const Op& op, const Arguments& tensors, Stack& stack, std::size_t first) {
    for (std::size_t back = 1; back <= std::min<std::size_t>(position_, 2); ++back) {
      for (const TensorId id : script().ops[position_ - back].tensors) forget_if_dropped(id);
    }
    const TensorId* next = op.returned.begin();
    const auto result_for = [&](const at::Tensor& /*hole*/) {
      const TensorId id = *next++;
      if (script().makes(position_, id)) return new_placeholder(id);
      return *tensors[std::ranges::find(op.tensors, id) - op.tensors.begin()];
    };
    c10::SmallVector<c10::IValue, 4> results;
    for (const c10::IValue& kept : op.results) {
      const bool is_one = kept.isTensor() && kept.toTensor().defined();
      results.push_back(is_one ? c10::IValue{result_for({})} : kept_copy(kept, result_for));
    }
    stack.erase(stack.begin() + static_cast<std::ptrdiff_t>(first), stack.end());
    std::ranges::move(results, std::back_inserter(stack));

    for (const TensorId id : op.tracks) {
      const at::Tensor tensor{slots_[id].placeholder.lock()};
      if (Placeholder* pending = tensor.defined() ? Placeholder::pending(tensor, *owner_) : nullptr)
        trap_history(*pending);
    }
    for (const auto& [id, version] : op.versions) {
      const auto tensor = slots_[id].placeholder.lock();
      if (tensor && script().tensors[id].op >= done_) set_version(*tensor, version);
    }
  }

  at::Tensor new_placeholder(TensorId id) {
    const ScriptTensor& known = script().tensors[id];
    auto tensor = c10::make_intrusive<Placeholder>(known.layout, *owner_, id);
    const ScriptTensor& base = script().tensors[known.base];
    if (base.role == Role::moving || base.role == Role::placed) {
      // The tensor that it views may lie elsewhere in its storage this time.
      const std::int64_t elements = slots_[known.base].held.storage_offset() - base.layout.offset;
      const auto bytes = elements * static_cast<std::int64_t>(base.layout.dtype.itemsize());
      tensor->set_storage_offset(known.layout.offset + (bytes / tensor->itemsize()));
    }
    if (base.role != Role::made && is_above() && !tensor->is_inference())
      tensor->set_version_counter(slots_[known.base].held.unsafeGetTensorImpl()->version_counter());
    if (known.tracked) trap_history(*tensor);
    at::Tensor handle{std::move(tensor)};
    slots_[id].placeholder = WeakTensor{handle.getIntrusivePtr()};
    return handle;
  }

  /// A weak reference keeps the memory of a tensor object. Letting go of it early lets the next
  /// placeholder use that memory while it is still in the cache.
  void forget_if_dropped(TensorId id) {
    WeakTensor& placeholder = slots_[id].placeholder;
    if (placeholder.expired()) placeholder.reset();
  }

  void trap_history(Placeholder& tensor) {
    if (!tripwire_.defined()) tripwire_ = Placeholder::tripwire(*owner_);
    tensor.trap_history(tripwire_);
  }

  /// A graph gives each output memory of its own. That will do for a view if nobody could tell.
  [[nodiscard]] bool is_output_by_itself(TensorId id, const TensorIds& held) const {
    const ScriptTensor& known = script().tensors[id];
    if (known.base == id) return true;
    const auto shares = [&](TensorId other) { return script().tensors[other].base == known.base; };
    const c10::DispatchKeySet lazy{c10::DispatchKey::Conjugate, c10::DispatchKey::Negative};
    return script().tensors[known.base].role == Role::made && !known.layout.keys.has_any(lazy) &&
           std::ranges::count_if(held, shares) == 1 &&
           known.misalignment_at(known.layout.offset * known.layout.dtype.itemsize()) == 0;
  }

  void add_source_of(TensorId id, Needs& needs) const {
    const ScriptTensor& known = script().tensors[id];
    if (known.role != Role::made) return;
    if (known.base == id) return needs.outputs.push_back(id);
    if (std::ranges::count(needs.views, known.op) > 0) return;
    needs.views.push_back(known.op);
    for (const TensorId argument : script().ops[known.op].tensors) add_source_of(argument, needs);
  }

  /// A graph gives a plain new tensor, where the operators may have left a lazy conjugate or
  /// negation, and may have counted writes.
  void make_like_eager(TensorId id, at::Tensor& result) const {
    const c10::DispatchKeySet keys = script().tensors[id].layout.keys;
    if (keys.has(c10::DispatchKey::Conjugate) || keys.has(c10::DispatchKey::Negative)) {
      Modes::plain(/*grad=*/true).run([&] {
        if (keys.has(c10::DispatchKey::Conjugate)) result = result.conj_physical().conj();
        if (keys.has(c10::DispatchKey::Negative)) result = result.neg()._neg_view();
      });
    }
    const auto placeholder = is_above() ? slots_[id].placeholder.lock() : nullptr;
    if (placeholder && !placeholder->is_inference() &&
        script().tensors[script().tensors[id].base].role == Role::made)
      set_version(*result.unsafeGetTensorImpl(), placeholder->version_counter().current_version());
  }

  [[nodiscard]] Reissue prepare_reissue() const {
    Reissue reissue{script()};
    for (TensorId id = 0; id < script().tensors.size(); ++id) reissue.tensors[id] = slots_[id].held;
    for (const std::size_t i : segment_->input_numbers) reissue.numbers[i] = number(i).scalar();
    return reissue;
  }

  /// Makes the placeholders for `id` real with `tensor`. If the body holds the original one, that
  /// takes the place of `tensor`, which is then returned.
  at::Tensor make_real(TensorId id, at::Tensor& tensor) {
    for (const WeakTensor& weak : twins_) {
      const auto alive = weak.expired() ? nullptr : weak.lock();
      auto* const twin = static_cast<Placeholder*>(alive.get());
      if (alive && twin->id() == id && twin->is_pending()) twin->take_memory(tensor);
    }
    at::Tensor handle{slots_[id].placeholder.lock()};
    if (!handle.defined()) return {};
    auto& placeholder = *static_cast<Placeholder*>(handle.unsafeGetTensorImpl());
    if (placeholder.is_pending())
      is_above() ? placeholder.take_all(tensor) : placeholder.take_memory(tensor);
    return std::exchange(tensor, std::move(handle));
  }

  PlaceholderOwner* owner_;
  std::shared_ptr<const Segment> segment_;
  std::size_t position_ = 0;
  std::size_t done_ = 0;
  /// These have an entry for each tensor and each number of the script.
  std::vector<Slot> slots_;
  std::vector<std::uint64_t> numbers_;
  std::vector<WeakTensor> twins_;
  at::Tensor tripwire_;
};

}  // namespace reprise::detail
