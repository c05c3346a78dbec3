#pragma once

// Notices writes to memory by its address. A tensor's version misses some: `.data()` and
// `from_blob` make tensors with a version of their own, and some operators, such as
// `_foreach_lerp_`, leave the version alone.

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "reprise/torch/autograd.hpp"
#include "reprise/torch/operands.hpp"
#include "reprise/torch/operators.hpp"
#include "reprise/torch/process.hpp"

namespace reprise::detail {

/// Tells whether some memory has been written by an operator, or by one of reprise's own graphs or
/// kernels, on any thread.
class WriteWatch {
 public:
  /// Make it under the `CaptureLock`.
  [[gnu::cold]] explicit WriteWatch(RangeSet ranges) : memory_{std::move(ranges)} {
    intercept_writing_operators();
    Process& shared = process();
    const std::scoped_lock lock{shared.watched_mutex};
    shared.watched.push_back(&memory_);
    shared.any_watched = true;
  }

  WriteWatch(WriteWatch&&) = delete;

  ~WriteWatch() {
    quietly([&] {
      Process& shared = process();
      const std::scoped_lock lock{shared.watched_mutex};
      std::erase(shared.watched, &memory_);
      shared.any_watched = !shared.watched.empty();
    });
  }

  /// Whether there has been a write since this was last asked.
  bool take_written() { return memory_.written.load() && memory_.written.exchange(false); }

  /// Call this once a write to `ranges` has been enqueued.
  static void notify(c10::ArrayRef<Range> ranges) {
    Process& shared = process();
    if (!shared.any_watched) return;
    const std::shared_lock lock{shared.watched_mutex};
    for (WatchedMemory* memory : shared.watched) {
      const auto hits = [&](Range range) { return memory->ranges.overlaps(range); };
      if (!memory->written && std::ranges::any_of(ranges, hits)) memory->written = true;
    }
  }

 private:
  /// Every thread has this key switched on, in every mode. It lies below autograd, and only the
  /// operators that make a tensor from nothing have a kernel for it.
  static constexpr c10::DispatchKey key = c10::DispatchKey::BackendSelect;

  class WritingOperator final : public c10::OperatorKernel {
   public:
    explicit WritingOperator(OperatorFacts facts) : facts_(std::move(facts)) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
      c10::SmallVector<Range, 8> written;
      const auto arguments =
          c10::ArrayRef<c10::IValue>(*stack).slice(stack->size() - facts_.parameters.size());
      for (std::size_t i = 0; i < arguments.size(); ++i) {
        if (facts_.access(i, arguments) < Access::write) continue;
        for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
          if (tensor.is_cuda() && is_plain(tensor)) written.push_back(range_of(tensor));
        });
      }
      op.redispatchBoxed(keys & c10::DispatchKeySet{c10::DispatchKeySet::FULL_AFTER, key}, stack);
      if (!written.empty()) notify(written);
    }

   private:
    OperatorFacts facts_;
  };

  /// The kernels stay for good, since another thread may be running one at any time. Each watch
  /// looks again, for the operators of extensions that have been loaded since.
  [[gnu::cold]] static void intercept_writing_operators() {
    static auto* const handles = new std::vector<c10::RegistrationHandleRAII>;
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findSchema(name);
      if (!op || !may_write(op->schema()) || op->hasKernelForDispatchKey(key)) continue;
      OperatorFacts facts = facts_about(*op);
      if (!facts.cuda_kernel) continue;
      handles->push_back(
          dispatcher.registerImpl(name, key,
                                  c10::KernelFunction::makeFromBoxedFunctor(
                                      std::make_unique<WritingOperator>(std::move(facts))),
                                  std::nullopt, nullptr, "reprise"));
    }
    keep_mapped(reinterpret_cast<void*>(&notify));
  }

  WatchedMemory memory_;
};

/// Does for a write that bypasses the dispatcher what an operator would: it tells autograd and
/// every `WriteWatch`.
inline void announce_write(const at::Tensor& tensor) {
  bump_version(tensor);
  if (tensor.is_cuda()) WriteWatch::notify(range_of(tensor));
}

}  // namespace reprise::detail
