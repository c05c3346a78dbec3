#pragma once

// Writes the operators of an eager run into a script.

#include <algorithm>
#include <cstddef>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/script/effects.hpp"
#include "reprise/script/numbers.hpp"
#include "reprise/script/script.hpp"
#include "reprise/script/seeds.hpp"
#include "reprise/trace/obstacles.hpp"

namespace reprise::detail {

/// The modes of this thread, as an operator is to be called again under them. The rules for
/// `Value`s have been applied by now. Below autograd, and for most routines, so has autograd.
inline Modes modes_for(const Callee& callee, Level level) {
  Modes modes;
  c10::DispatchKeySet done{number_key};
  const Routine* const routine = callee.routine();
  if (level == Level::below_autograd ||
      (routine != nullptr && !routine->needs_history && !routine->is_mark()))
    done = done | c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  modes.keys.excluded_ = modes.keys.excluded_ | done;
  return modes;
}

/// Whether an operator with these arguments could be part of a script for `device`.
inline bool can_be_recorded(c10::ArrayRef<c10::IValue> arguments, c10::Device device) {
  bool fine = std::ranges::all_of(arguments, is_comparable) && are_ordinary(arguments);
  for_each_tensor_of(arguments, [&](const at::Tensor& tensor) {
    if (!fine || !is_host_value(tensor, device)) {
      fine = fine && tensor.device() == device && !has_named_dimensions(tensor) &&
             !tensor._fw_grad(/*level=*/0).defined();
      return;
    }
    const Unrecorded unrecorded;
    // The device reads a pinned buffer only when its turn comes.
    fine = range_of(tensor).size() <= host_constant_limit && !tensor.requires_grad() &&
           !tensor.is_conj() && !tensor.is_neg() && (tensor.dim() == 0 || !tensor.is_pinned());
  });
  return fine;
}

inline SettingsUse settings_used_by(const Callee& callee, const Effects& effects) {
  if (!effects.works) return SettingsUse::none;
  if (callee.op() == nullptr || effects.reads_rare_settings) return SettingsUse::all;
  return callee.op()->hasTag(at::Tag::pointwise) ? SettingsUse::none : SettingsUse::common;
}

/// How a tensor from outside a script has come to the body.
struct Arrival {
  ScriptTensor::Role role;
  std::optional<std::size_t> input{};
};

/// It holds none of the tensors that it sees, so the run behaves as any eager one.
class ScriptRecorder {
 public:
  using ArrivalOf = c10::function_ref<Arrival(const at::Tensor&)>;

  /// `empty` has no operators yet.
  explicit ScriptRecorder(Script empty) : script_(std::move(empty)) {}

  [[nodiscard]] const Script& script() const { return script_; }

  /// Whether the script has used or made `tensor`.
  [[nodiscard]] bool knows(const at::Tensor& tensor) const { return find(tensor).has_value(); }

  /// Whether the script has made `tensor`, or the memory that it views.
  [[nodiscard]] bool has_made(const at::Tensor& tensor) const {
    const std::optional<TensorId> id = find(tensor);
    return id ? script_.tensors[*id].role == ScriptTensor::Role::made
              : made_in_.contains(storage_of(tensor));
  }

  /// Whether the body has done something to one of these arguments that no operator has shown, such
  /// as giving it a history. The script has to end before an operator that takes them.
  [[nodiscard]] bool has_missed(c10::ArrayRef<c10::IValue> arguments) const {
    bool missed = false;
    for_each_tensor_of(arguments, [&](const at::Tensor& tensor) {
      const std::optional<TensorId> id = find(tensor);
      if (!id) {
        missed = missed || made_in_.contains(storage_of(tensor));
        return;
      }
      const ScriptTensor& known = script_.tensors[*id];
      const bool made = known.role == ScriptTensor::Role::made;
      const bool has_new_history =
          is_above() && !known.tracked && !known.gets_history && tensor.requires_grad();
      missed =
          missed || (made ? has_new_history || !known.layout.fits(*tensor.unsafeGetTensorImpl())
                          : !known.admits(tensor, script_.level));
    });
    return missed;
  }

  /// Describes an operator that is about to run. `add` or `discard` has to follow.
  Op begin(const Callee& callee, c10::ArrayRef<c10::IValue> arguments, ArrivalOf arrival_of) {
    Op op{callee, modes_for(callee, script_.level)};
    op.first_number = script_.numbers.size();
    op.digest = mix(mix(script_.digest(), address_of(callee.id())), op.modes.digest());
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      op.arguments.push_back(kept_copy(arguments[i], [&](const at::Tensor& tensor) {
        const std::optional<TensorId> known = find(tensor);
        if (!known && is_host_value(tensor, script_.device)) return kept_copy(tensor);
        op.tensors.push_back(known ? *known : add_outside(tensor, arrival_of(tensor)));
        arguments_.push_back(tensor);
        return hole();
      }));
      if (may_become_input(callee, arguments, i, script_.device)) {
        const HostNumber number = HostNumber::in(arguments[i], script_.device).value();
        script_.numbers.push_back({script_.ops.size(), i, number.bits, number.is_integer});
        op.digest = mix(op.digest, (arguments[i].isTensor() ? 2 : 0) + (number.is_integer ? 1 : 0));
      } else if (!is_earlier_seed(op, i)) {
        op.digest = mix(op.digest, digest_of_kept(op.arguments.back()));
      }
    }
    op.end_number = script_.numbers.size();
    return op;
  }

  /// Whether a later call could skip the operator that has given these `results`.
  [[nodiscard]] bool can_add(const Op& op, const Effects& effects,
                             c10::ArrayRef<c10::IValue> results) const {
    if (!effects.waits_in.empty() || effects.stays_on_host || !are_ordinary(results) ||
        !std::ranges::all_of(results, is_comparable) || reads_earlier_seeds(op)) {
      return false;
    }
    bool fine = true;
    for_each_tensor_of(results, [&](const at::Tensor& result) {
      fine = fine && (result.device() == script_.device || may_be_seed(op.callee, result)) &&
             (!knows(result) || is_argument(result) || !is_above());
    });
    for (std::size_t i = 0; i < arguments_.size(); ++i)
      fine = fine && is_intact(op, op.tensors[i], arguments_[i]);
    // A view is made again by calling its operator again, so that must do nothing else.
    return fine && (count_views(results) == 0 || !effects.works || only_makes_views(op, results));
  }

  void add(Op op, const Effects& effects, c10::ArrayRef<c10::IValue> results) {
    const std::size_t index = script_.ops.size();
    for (const c10::IValue& result : results) {
      op.results.push_back(kept_copy(result, [&](const at::Tensor& tensor) {
        op.returned.push_back(is_argument(tensor) ? *find(tensor) : add_made(op, tensor));
        return hole();
      }));
    }
    for (std::size_t i = 0; i < arguments_.size(); ++i) track(op, op.tensors[i], arguments_[i]);
    note_versions(op);
    for (std::size_t i = 0; i < arguments_.size(); ++i) {
      ScriptTensor& base = script_.tensors[script_.tensors[op.tensors[i]].base];
      if (base.role != ScriptTensor::Role::made &&
          std::ranges::count(effects.written, storage_of(arguments_[i])) > 0)
        base.is_written = op.writes_state = true;
    }
    for (const TensorIds* ids : {&op.tensors, &op.returned}) {
      for (const TensorId id : *ids) {
        ScriptTensor& tensor = script_.tensors[id];
        tensor.last_use = index;
        op.digest = mix(mix(op.digest, id), tensor.layout.digest() + (tensor.tracked ? 1 : 0));
      }
    }
    op.works = effects.works && count_views(results) == 0;
    op.is_risky = effects.is_risky;
    op.settings_use = settings_used_by(op.callee, effects);
    op.settings = process_settings(op.settings_use);
    if (effects.generator.defined()) add_draw(op, effects);
    script_.ops.push_back(std::move(op));
    arguments_.clear();
  }

  /// Forgets the operators from `count` on, and one that has only begun.
  void discard(std::size_t count) {
    arguments_.clear();
    script_.ops.erase(script_.ops.begin() + static_cast<std::ptrdiff_t>(count), script_.ops.end());
    std::erase_if(script_.tensors, [&](const ScriptTensor& tensor) { return tensor.op >= count; });
    std::erase_if(script_.numbers, [&](const ScriptNumber& number) { return number.op >= count; });
    const auto is_gone = [&](const auto& entry) { return entry.second >= script_.tensors.size(); };
    std::erase_if(ids_, is_gone);
    std::erase_if(made_in_, is_gone);
    seen_.resize(script_.tensors.size());
  }

  /// The operators from `open` on are a whole loop or `cond`. What its clauses take from around it
  /// has to last for all their runs. Its results may have a history if any clause makes one.
  void end_construct(std::size_t open) {
    const std::size_t end = script_.ops.size() - 1;
    bool tracks = false;
    for (ScriptTensor& tensor : script_.tensors) {
      const bool is_inside = tensor.role == ScriptTensor::Role::made && tensor.op >= open;
      if (!is_inside && tensor.last_use > open) tensor.last_use = end + 1;
      tracks = tracks || (is_inside && tensor.tracked);
    }
    for (const TensorId id : script_.ops[end].returned) {
      ScriptTensor& result = script_.tensors[id];
      if (!tracks || !script_.makes(end, id) ||
          !c10::isFloatingType(result.layout.dtype.toScalarType()))
        continue;
      result.gets_history = true;
      script_.ops[end].tracks.push_back(id);
    }
  }

  /// `heir` takes the place of `tensor`, which an operator has just returned.
  void rename(const at::Tensor& tensor, const at::Tensor& heir) {
    if (const std::optional<TensorId> id = find(tensor)) know(heir, *id);
  }

  /// The body does something after the operator at `index` that needs it to have been launched.
  void end_after(std::size_t index) { script_.ops[index].is_last = true; }

  [[nodiscard]] Script finish() && { return std::move(script_); }

 private:
  [[nodiscard]] bool is_above() const { return script_.level == Level::above_autograd; }

  static const void* storage_of(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  }

  /// Below autograd, one tensor is as good as another that has the same elements. Autograd makes
  /// such twins when it saves a result.
  [[nodiscard]] std::optional<TensorId> find(const at::Tensor& tensor) const {
    if (const auto known = ids_.find(tensor.unsafeGetTensorImpl()); known != ids_.end())
      return known->second;
    if (is_above()) return std::nullopt;
    for (auto [same, end] = made_in_.equal_range(storage_of(tensor)); same != end; ++same) {
      if (script_.tensors[same->second].layout == Layout::of(tensor)) return same->second;
    }
    return std::nullopt;
  }

  [[nodiscard]] bool is_argument(const at::Tensor& result) const {
    return std::ranges::any_of(arguments_, [&](const at::Tensor& x) { return x.is_same(result); });
  }

  /// The results that are new tensors on the memory of an argument.
  [[nodiscard]] std::size_t count_views(c10::ArrayRef<c10::IValue> results) const {
    std::size_t count = 0;
    for_each_tensor_of(results, [&](const at::Tensor& result) {
      const bool shares = std::ranges::count(arguments_, storage_of(result), storage_of) > 0;
      count += shares && !is_argument(result) ? 1 : 0;
    });
    return count;
  }

  /// Some of libtorch's operators do although their schemas do not say so, as `unsafe_chunk`.
  [[nodiscard]] bool only_makes_views(const Op& op, c10::ArrayRef<c10::IValue> results) const {
    std::size_t count = 0;
    for_each_tensor_of(results, [&](const at::Tensor& /*result*/) { ++count; });
    return op.callee.op() != nullptr && !op.callee.op()->schema().is_mutable() &&
           count_views(results) == count;
  }

  /// The weak references keep the addresses from being used again.
  void know(const at::Tensor& tensor, TensorId id) {
    ids_[tensor.unsafeGetTensorImpl()] = id;
    tensor_pins_.emplace_back(tensor.getIntrusivePtr());
    if (id >= seen_.size()) seen_.resize(id + 1);
    seen_[id].handle = tensor_pins_.back();
  }

  TensorId add_tensor(const at::Tensor& tensor, ScriptTensor::Role role) {
    const auto id = static_cast<TensorId>(script_.tensors.size());
    const std::size_t op = script_.ops.size();
    script_.tensors.push_back(
        {role, Layout::of(tensor), op, op, id, is_above() && tensor.requires_grad()});
    know(tensor, id);
    return id;
  }

  TensorId add_outside(const at::Tensor& tensor, Arrival arrival) {
    const TensorId id = add_tensor(tensor, arrival.role);
    ScriptTensor& added = script_.tensors[id];
    added.has_history = added.tracked && !tensor.is_leaf();
    added.handle = WeakTensor{tensor.getIntrusivePtr()};
    added.address = first_address(*tensor.unsafeGetTensorImpl());
    added.input = arrival.input;
    return id;
  }

  TensorId add_made(const Op& op, const at::Tensor& tensor) {
    const TensorId id = add_tensor(tensor, ScriptTensor::Role::made);
    const auto viewed = std::ranges::find(arguments_, storage_of(tensor), storage_of);
    TensorId& base = script_.tensors[id].base;
    if (viewed != arguments_.end())
      base = script_.tensors[op.tensors[viewed - arguments_.begin()]].base;
    if (script_.tensors[base].role == ScriptTensor::Role::made) {
      made_in_.emplace(storage_of(tensor), id);
      storage_pins_.push_back(tensor.storage().getWeakStorageImpl());
    }
    return id;
  }

  /// Whether the operator has left its argument as a graph can leave it: in the same place, with
  /// the same layout, and with the same history if it comes from outside.
  [[nodiscard]] bool is_intact(const Op& op, TensorId id, const at::Tensor& argument) const {
    const ScriptTensor& known = script_.tensors[id];
    if (known.layout != Layout::of(argument) && known.role == ScriptTensor::Role::made)
      return false;
    if (known.role != ScriptTensor::Role::made && !known.admits(argument, script_.level))
      return false;
    if (known.role == ScriptTensor::Role::made && known.base == id &&
        !made_in_.contains(storage_of(argument))) {
      return false;
    }
    const bool is_outside = script_.tensors[known.base].role != ScriptTensor::Role::made;
    return !(is_outside && is_above() && op.modes.grad && argument.requires_grad() &&
             writes_to(op, id));
  }

  [[nodiscard]] static bool writes_to(const Op& op, TensorId id) {
    if (op.callee.op() == nullptr) return false;
    const auto& parameters = op.callee.op()->schema().arguments();
    const TensorId* next = op.tensors.begin();
    bool found = false;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const c10::AliasInfo* const alias = parameters[i].alias_info();
      for_each_tensor(op.arguments[i], [&](const at::Tensor& kept) {
        if (is_hole(kept) && *next++ == id) found = found || (alias != nullptr && alias->isWrite());
      });
    }
    return found;
  }

  /// If the operator has given `argument` a history, all tensors on that memory may have one now.
  void track(Op& op, TensorId id, const at::Tensor& argument) {
    const ScriptTensor& written = script_.tensors[id];
    if (!is_above() || written.tracked || written.gets_history || !argument.requires_grad()) return;
    for (TensorId other = 0; other < script_.tensors.size(); ++other) {
      ScriptTensor& tensor = script_.tensors[other];
      if (tensor.base == written.base && !std::exchange(tensor.gets_history, true))
        op.tracks.push_back(other);
    }
  }

  /// A custom autograd function notes the version of a placeholder that it saves.
  void note_versions(Op& op) {
    const auto has_changed = [&](TensorId id) {
      const at::Tensor tensor{seen_[id].handle.lock()};
      if (!is_above() || !tensor.defined() || tensor.is_inference() ||
          script_.tensors[script_.tensors[id].base].role != ScriptTensor::Role::made) {
        return false;
      }
      const auto version = static_cast<std::uint32_t>(tensor._version());
      if (std::exchange(seen_[id].version, version) == version) return false;
      op.versions.emplace_back(id, version);
      return true;
    };
    for (const TensorId id : op.tensors) {
      if (!has_changed(id)) continue;
      const TensorId base = script_.tensors[id].base;
      for (TensorId other = base; other < script_.tensors.size(); ++other) {
        if (script_.tensors[other].base == base) has_changed(other);
      }
    }
    std::ranges::for_each(op.returned, has_changed);
  }

  void add_draw(Op& op, const Effects& effects) {
    const std::uint64_t distance = position_of(effects.generator).offset - effects.start.offset;
    if (distance == 0) return;
    const c10::weak_intrusive_ptr<c10::GeneratorImpl> source{effects.generator.getIntrusivePtr()};
    auto known = std::ranges::find(script_.generators, source);
    if (known == script_.generators.end()) known = script_.generators.insert(known, source);
    op.draw = {static_cast<std::size_t>(known - script_.generators.begin()), distance};
    op.digest = mix(op.digest, distance);
  }

  /// The tensor that has a number now, and its version after the latest operator.
  struct Seen {
    WeakTensor handle{at::Tensor{}.getIntrusivePtr()};
    std::uint32_t version = 0;
  };

  Script script_;
  std::vector<Seen> seen_;
  std::unordered_map<const c10::TensorImpl*, TensorId> ids_;
  /// The tensors on each storage that the script has allocated.
  std::unordered_multimap<const void*, TensorId> made_in_;
  std::vector<WeakTensor> tensor_pins_;
  std::vector<WeakStorage> storage_pins_;
  /// The tensors in the holes of the operator that is running.
  std::vector<at::Tensor> arguments_;
};

}  // namespace reprise::detail
