#pragma once

// Runs the operators of a followed call that are not skipped, and notes what they do.

#include <algorithm>
#include <atomic>
#include <functional>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/script/effects.hpp"
#include "reprise/script/script.hpp"
#include "reprise/state/checkpoint.hpp"
#include "reprise/torch/bad_indices.hpp"
#include "reprise/trace/breaks.hpp"
#include "reprise/trace/obstacles.hpp"

namespace reprise::detail {

/// The storages that one call has allocated. The next call will have others in their place.
class FreshStorages {
 public:
  void add(const c10::Storage& storage) { unsorted_.push_back(storage.getWeakStorageImpl()); }

  /// Only a recording asks, so a replay does not pay for the map.
  [[nodiscard]] bool contains(const c10::Storage& storage) {
    for (WeakStorage& each : std::exchange(unsorted_, {}))
      sorted_.try_emplace(each._unsafe_get_target(), std::move(each));
    return sorted_.contains(storage.unsafeGetStorageImpl());
  }

 private:
  std::vector<WeakStorage> unsorted_;
  std::unordered_map<const c10::StorageImpl*, WeakStorage> sorted_;
};

/// For an operator that makes the host wait `through` one that it calls, where no break is allowed.
[[gnu::cold]] inline Obstacle refused_wait(std::string_view name, std::string_view through) {
  Obstacle wait = sync_obstacle(subject_of(name, through));
  wait.remedy += "; or allow it as a break, by setting CaptureOptions::breaks to Breaks::allow";
  wait.site = CallSite::here();
  return wait;
}

class EagerRunner {
 public:
  /// What an operator is not allowed to do.
  struct Rules {
    /// It is an error if the host waits.
    bool refuses_waits = false;
    /// It is an error if an argument would fail an assert on the device, as padding might.
    bool refuses_bad_indices = false;
    /// Such an argument is replaced by a harmless one, since the run is going to be undone.
    bool is_in_vain = false;
  };

  /// Whether an operator is running, so that those which arrive are the ones that it calls.
  [[nodiscard]] bool is_running() const { return is_running_; }

  /// Runs one of the body's operators through `run`, and notes its `effects`.
  void execute(const Callee& callee, Stack& stack, Rules rules, c10::function_ref<void()> run) {
    const std::size_t first = callee.first_argument(stack);
    const auto for_each_storage = [&](c10::function_ref<void(const c10::Storage&)> visit) {
      for_each_tensor_of(c10::ArrayRef<c10::IValue>(stack).slice(first), [&](const at::Tensor& x) {
        if (const c10::Storage& storage = x.unsafeGetTensorImpl()->unsafe_storage()) visit(storage);
      });
    };
    c10::SmallVector<const c10::StorageImpl*, 8> given;
    for_each_storage([&](const c10::Storage& x) { given.push_back(x.unsafeGetStorageImpl()); });
    effects = {};
    rules_ = rules;
    name_ = callee.name();
    {
      is_running_ = true;
      const auto done = c10::make_scope_exit([&] { is_running_ = false; });
      callee.op() != nullptr ? watch(*callee.op(), stack, run) : run();
    }
    for_each_storage([&](const c10::Storage& storage) {
      if (std::ranges::count(given, storage.unsafeGetStorageImpl()) == 0) fresh.add(storage);
    });
  }

  /// Runs an operator that is part of the one that `execute` was given.
  void watch(const c10::OperatorHandle& op, Stack& stack, c10::function_ref<void()> run) {
    const OperatorFacts& facts = facts_of(op);
    const std::size_t first = stack.size() - facts.parameters.size();
    const auto top = [&] { return c10::ArrayRef<c10::IValue>(stack).slice(first); };
    if (device) effects.note(facts, top(), *device);
    if (rules_.refuses_waits && !effects.waits_in.empty() && !is_explicit_copy(name_)) {
      throw Refusal{refusal.emplace(refused_wait(name_, effects.waits_in))};
    }
    if (checkpoint != nullptr) before_change(facts, std::span{stack}.subspan(first));
    if (upload && facts.base_name == "copy_" && is_plain_upload(top()) &&
        upload(top()[0].toTensor(), top()[1].toTensor(), top()[2].toBool())) {
      return stack.resize(first + 1);
    }
    run();
    if (checkpoint != nullptr) checkpoint->after(facts, top());
  }

  /// Call this before a kernel is launched outside the dispatcher.
  void note(const Launch& launch) {
    effects.works = true;
    effects.is_risky = effects.is_risky || !(launch.call || launch.writes_all);
    // A capture could not undo what it writes to memory that it does not name.
    effects.stays_on_host = effects.stays_on_host || launch.opaque;
    for (const at::Tensor& tensor : launch.writes) effects.note_write(tensor);
    if (checkpoint == nullptr) return;
    const Unrecorded unrecorded;
    for (const at::Tensor& tensor : launch.writes)
      checkpoint->before_use(tensor, Access::write_part);
  }

  /// The device that the call computes on, once that is known.
  std::optional<c10::Device> device;
  /// While this is set, it saves what the operators change.
  Checkpoint* checkpoint = nullptr;
  /// While this is set, it is offered the uploads in the operators, as `Guide::upload` is.
  std::function<bool(const at::Tensor&, const at::Tensor&, bool)> upload;
  /// Those of the operator that is running, or has run last.
  Effects effects;
  FreshStorages fresh;
  /// Set if the body has broken a rule, so that its call fails.
  std::optional<Obstacle> refusal;

 private:
  [[nodiscard]] bool is_plain_upload(c10::ArrayRef<c10::IValue> arguments) const {
    const at::Tensor& to = arguments[0].toTensor();
    const at::Tensor& from = arguments[1].toTensor();
    return are_ordinary(arguments) && to.is_cuda() && to.device() == device && from.is_cpu() &&
           to.numel() > 0 && is_bytewise(to, from);
  }

  void before_change(const OperatorFacts& facts, std::span<c10::IValue> given) {
    const c10::ArrayRef<c10::IValue> arguments(given.data(), given.size());
    const c10::Device where = device_of(arguments);
    Modes::plain(/*grad=*/false).run([&] {
      const bool is_checked = rules_.refuses_bad_indices || rules_.is_in_vain;
      const auto fault = is_checked ? bad_argument(facts, arguments) : std::nullopt;
      if (fault && rules_.is_in_vain) make_harmless(facts, given);
      if (fault && !rules_.is_in_vain) {
        throw Refusal{
            refusal.emplace(Obstacle{Errc::invalid_argument,
                                     c10::str("in a padded call, ", facts.name, " is given ",
                                              *fault, ", which would fail an assert on the device"),
                                     "give that field a valid pad in Buckets::pads"})};
      }
      checkpoint->before(facts, arguments, where.is_cuda() ? device.value_or(where) : where);
    });
  }

  /// Other threads read this.
  std::atomic<bool> is_running_ = false;
  Rules rules_;
  std::string_view name_;
};

}  // namespace reprise::detail
