#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/state/rollback.hpp"
#include "reprise/torch/generators.hpp"
#include "reprise/torch/operands.hpp"
#include "reprise/torch/operators.hpp"

namespace reprise::detail {

/// Saves what eager operators change from now on, so that it can be put back: the elements of
/// tensors, the state of generators, and which tensor the `grad()` of a leaf is.
class Checkpoint {
 public:
  using Storages = std::unordered_map<const c10::StorageImpl*, WeakStorage>;

  /// Call this before each operator, nested or not.
  void before(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments, c10::Device where) {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const Access how = facts.access(i, arguments);
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) { before_use(tensor, how); });
    }
    if (facts.base_name == "_cudnn_init_dropout_state") reseeded_rnn_ = default_generator(where);
    if (!facts.draws(arguments) && !(facts.base_name.empty() && where.is_cuda())) return;
    const c10::IValue* named = facts.find(arguments, "generator");
    save(named != nullptr && named->isGenerator() ? named->toGenerator()
                                                  : default_generator(where));
  }

  /// Call this after each operator.
  void after(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> results) {
    if (facts.view) return;
    for_each_tensor_of(results, [&](const at::Tensor& result) {
      for_each_part(result, [&](const at::Tensor& part) {
        if (!used_.contains(id_of(part))) note(made_, part);
      });
    });
  }

  /// Call this before an operator or a launch uses `whole`.
  void before_use(const at::Tensor& whole, Access how) {
    if (whole.requires_grad() && whole.is_leaf())
      gradients_.try_emplace(whole.unsafeGetTensorImpl(), whole, whole.grad());
    for_each_part(whole, [&](const at::Tensor& tensor) {
      if (how == Access::none || made_.contains(id_of(tensor))) return;
      note(used_, tensor);
      if (how < Access::write) {
        if (watched != nullptr && !tensor.is_cpu() && !written_.contains(id_of(tensor)))
          watched->watch(tensor, /*always=*/false, [] { return std::string{}; });
        return;
      }
      note(written_, tensor);
      if (before_first_write) std::exchange(before_first_write, nullptr)();
      if (how != Access::overwrite) note(updated_, tensor);
      save(tensor, how);
    });
  }

  /// Saves only the elements of a `tensor` that is about to be written.
  void save(const at::Tensor& tensor, Access how) {
    memory_.save(tensor, [] { return std::string{}; }, how == Access::write_part);
  }

  /// Call this before something draws from `generator`.
  void save(at::Generator generator) {
    const auto is_it = [&](const auto& saved) { return saved.first == generator; };
    if (std::ranges::any_of(generators_, is_it)) return;
    const std::scoped_lock lock{generator.mutex()};
    generators_.emplace_back(generator, generator.get_state());
  }

  /// Enqueues the copies back on the current stream.
  void restore() {
    memory_.restore();
    for (const auto& [id, saved] : gradients_) saved.first.mutable_grad() = saved.second;
    const std::scoped_lock swap_lock{process().random};
    for (auto& [generator, state] : generators_) {
      const std::scoped_lock lock{generator.mutex()};
      (generator.device().is_cuda() ? generator.graphsafe_get_state() : generator).set_state(state);
    }
    if (!reseeded_rnn_.defined()) return;
    // This has cuDNN's next recurrent network make its dropout state anew, as this one has.
    const std::scoped_lock lock{reseeded_rnn_.mutex()};
    reseeded_rnn_.set_offset(reseeded_rnn_.get_offset());
  }

  /// The storages that operators have allocated, those from before that they have used, and those
  /// among the latter whose new values depend on their old ones.
  [[nodiscard]] const Storages& made() const { return made_; }
  [[nodiscard]] const Storages& used() const { return used_; }
  [[nodiscard]] const Storages& updated() const { return updated_; }

  std::function<void()> before_first_write;
  /// If this is set, it watches the device memory that operators only read.
  Rollback* watched = nullptr;

  /// For a `Rollback`.
  static at::Tensor allocate(std::size_t bytes, c10::Device device) {
    return at::empty({static_cast<std::int64_t>(bytes)}, at::device(device).dtype(at::kByte));
  }

 private:
  static constexpr std::size_t whole_copies = std::size_t{32} << 20U;

  static const c10::StorageImpl* id_of(const at::Tensor& tensor) {
    return tensor.storage().unsafeGetStorageImpl();
  }

  static void note(Storages& storages, const at::Tensor& tensor) {
    if (!storages.contains(id_of(tensor)))
      storages.emplace(id_of(tensor), tensor.storage().getWeakStorageImpl());
  }

  Rollback memory_{&allocate, whole_copies};
  Storages made_;
  Storages used_;
  Storages written_;
  Storages updated_;
  /// Each leaf, with the gradient that it had.
  std::unordered_map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> gradients_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
  at::Generator reseeded_rnn_;
};

/// Notices when runs that are each undone have an effect all the same, because the body carries a
/// tensor from one run to the next.
class LastingEffects {
 public:
  /// Call this after each run. It throws once it has noticed such an effect.
  void add(const Checkpoint& run) {
    const auto is_earlier = [&](const auto& entry) { return made_.contains(entry.first); };
    // The first run may make constants that later runs read, such as a mask.
    const bool carries = std::ranges::any_of(runs_++ > 1 ? run.used() : run.updated(), is_earlier);
    made_ = run.made();
    if (!carries) return;
    raise(
        Errc::invalid_state,
        "the body makes state in one run that it uses in the next, which `prepare` cannot undo, so "
        "that state keeps the effect of its runs; make the state before `prepare`, with one "
        "eager call, and update it in place");
  }

 private:
  Checkpoint::Storages made_;
  std::size_t runs_ = 0;
};

}  // namespace reprise::detail
