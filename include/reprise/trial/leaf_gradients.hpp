#pragma once

// Which tensor a leaf's `grad()` is, if any, is state on the host. `zero_grad` and backward change
// it without an operator.

#include <ATen/ATen.h>

#include <algorithm>
#include <cstddef>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// The storages of the gradients that the outside tensors of a run now have.
[[gnu::cold]] inline std::unordered_set<const c10::StorageImpl*> gradients_in(
    const Record& record) {
  std::unordered_set<const c10::StorageImpl*> storages;
  for_each_owner(record, [&](const at::Tensor& tensor, const Buffer& /*buffer*/) {
    if (!tensor.requires_grad() || !tensor.is_leaf()) return;
    const at::Tensor& gradient = tensor.grad();
    if (gradient.defined() && gradient.has_storage())
      storages.insert(gradient.storage().unsafeGetStorageImpl());
  });
  return storages;
}

/// What a body does with the `grad()` of one leaf.
struct GradientUse {
  WeakTensor leaf;
  /// The one that the leaf had before the first run, and the alias of it that the runs were given.
  WeakTensor given{at::Tensor{}.getIntrusivePtr()};
  at::Tensor start{};
  /// After the latest run.
  at::Tensor end{};
  /// The body uses the one that it finds, so it matters whether there is any.
  bool depends = false;
  /// It does not leave the one that it finds.
  bool replaces = false;
};

/// Starts each run of a body with the same gradients, and in the end puts the user's back.
class LeafGradients {
 public:
  /// It is told of other leaves as the runs come to them.
  explicit LeafGradients(const std::vector<WeakTensor>& leaves) {
    for (const WeakTensor& leaf : leaves) {
      if (auto tensor = leaf.lock()) add(at::Tensor{std::move(tensor)});
    }
  }
  LeafGradients(LeafGradients&&) = delete;
  ~LeafGradients() {
    for (std::size_t i = 0; active_ && i < entries_.size(); ++i)
      entries_[i].set(entries_[i].original);
  }

  /// A gradient that the first run drops before it comes to the leaf is lost.
  void add(const at::Tensor& leaf) {
    if (!leaf.is_leaf() || !(leaf.requires_grad() || leaf.grad().defined()) ||
        !known_.insert(leaf.unsafeGetTensorImpl()).second) {
      return;
    }
    Entry& entry = entries_.emplace_back(Entry{{WeakTensor{leaf.getIntrusivePtr()}}, leaf.grad()});
    if (!entry.original.defined()) return;
    entry.given = WeakTensor{entry.original.getIntrusivePtr()};
    entry.first_end = entry.start = entry.original.tensor_data();
  }

  /// Notes what a run has left, and undoes that. A captured run has no `record` to judge by.
  void end_run(const Record* record, bool threw = false) {
    std::unordered_set<const c10::StorageImpl*> used;
    for (std::size_t i = 0; record != nullptr && i < record->buffers.size(); ++i) {
      if (record->buffers[i].used) used.insert(record->buffers[i].id());
    }
    for (Entry& entry : entries_) {
      const at::Tensor& found = entry.trial.defined() ? entry.trial : entry.start;
      entry.depends |= found.defined() && found.has_storage() && used.contains(storage_of(found));
      entry.depends |= threw && entry.trial.defined();
      active_ = active_ || entry.depends || (record != nullptr && record->backward);
    }
    for (std::size_t i = 0; active_ && i < entries_.size(); ++i) {
      Entry& entry = entries_[i];
      const at::Tensor trial = std::exchange(entry.trial, {});
      at::Tensor left = entry.get();
      if (left.is_same(entry.original)) left = entry.start;
      entry.replaces |= !left.is_same(trial.defined() ? trial : entry.start);
      if (trials_.empty()) entry.end = left;
      if (first_) entry.first_end = left;
      entry.set(entry.start);
    }
    first_ = false;
    trials_.clear();
  }

  /// Gives each leaf without a gradient one for the next run, which shows what the body would do
  /// with it. Tells whether there are any.
  bool begin_trial() {
    for (Entry& entry : entries_) {
      const auto leaf = entry.leaf.lock();
      if (entry.start.defined() || !leaf || leaf->layout() != at::kStrided) continue;
      entry.set(entry.trial = at::zeros_like(at::Tensor{leaf}));
      trials_.insert(storage_of(entry.trial));
    }
    return !trials_.empty();
  }
  [[nodiscard]] bool is_trial(const Buffer& buffer) const { return trials_.contains(buffer.id()); }

  /// Whether the body makes a gradient that its next call would add to.
  [[nodiscard]] bool begins_a_sum() const {
    return std::ranges::any_of(entries_, [](const Entry& entry) {
      return entry.depends && !entry.start.defined() && entry.end.defined();
    });
  }

  /// Leaves the gradients as the first run did.
  void commit_first_run() {
    for (Entry& entry : entries_) {
      if (!entry.first_end.is_same(entry.start)) entry.original = entry.first_end;
    }
  }

  /// For the leaves whose gradients the body has to do with.
  [[nodiscard]] std::vector<GradientUse> uses() const {
    std::vector<GradientUse> found;
    for (const GradientUse& use : entries_) {
      if (use.depends || use.replaces) found.push_back(use);
    }
    return found;
  }

 private:
  struct Entry : GradientUse {
    at::Tensor original;
    at::Tensor first_end{};
    at::Tensor trial{};

    [[nodiscard]] at::Tensor get() const {
      const auto tensor = leaf.lock();
      return tensor ? tensor->grad() : at::Tensor{};
    }
    void set(const at::Tensor& gradient) const {
      if (const auto tensor = leaf.lock()) tensor->mutable_grad() = gradient;
    }
  };

  static const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
    return tensor.storage().unsafeGetStorageImpl();
  }

  std::vector<Entry> entries_;
  std::unordered_set<const c10::TensorImpl*> known_;
  std::unordered_set<const c10::StorageImpl*> trials_;
  bool first_ = true;
  /// The body has to do with gradients. Otherwise they may be another thread's to change.
  bool active_ = false;
};

}  // namespace reprise::detail
