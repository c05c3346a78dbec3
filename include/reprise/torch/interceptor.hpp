#pragma once

// How work reaches the recorder. One program may hold several copies of these headers, one per
// shared library, so this interface is virtual and the active recorder is found through libtorch.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/core/body.hpp"
#include "reprise/core/result.hpp"

namespace c10 {
class OperatorHandle;
}

namespace reprise::detail {

/// Lies above autocast and autograd, is free in every libtorch, and is switched on per thread.
inline constexpr c10::DispatchKey recording_key = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

/// Lies below autograd, and has a fallback. A follower adds it to a call that it wants to see
/// again once autograd has done its part.
inline constexpr c10::DispatchKey below_autograd_key = c10::DispatchKey::Fake;

struct Call;
struct LoopRun;

/// A kernel launch that bypasses the dispatcher, described by whoever makes it.
struct Launch {
  std::string_view name;
  c10::ArrayRef<at::Tensor> reads{};
  c10::ArrayRef<at::Tensor> writes{};
  /// Everything else the launch depends on: numbers, grid, the kernel's identity.
  std::string_view host_bytes{};
  /// Held by a graph that contains the launch.
  std::shared_ptr<const void> keep_alive{};
  /// It also touches memory that is not listed, so it is ordered against everything.
  bool opaque = false;
  /// For a launch that the optimizer may replace.
  std::shared_ptr<Call> call{};
  /// As opposed to a few elements of its `writes`.
  bool writes_all = false;
};

/// Runs on the caller's stream before each launch of a graph, which an error prevents.
using Precondition = std::function<std::optional<Error>()>;

/// The function that is given to `eagerly`, without its types.
using HostRegion = c10::function_ref<Bundled(Tensors)>;

/// The arguments of `while_loop` and `cond`, without their types.
struct WhileLoop {
  c10::function_ref<at::Tensor(Bundled)> keep_going;
  c10::function_ref<Bundled(Bundled)> step;
  std::int64_t max_iterations;
  PathsOf paths;
};

struct Cond {
  at::Tensor predicate;
  c10::function_ref<Bundled()> if_true;
  c10::function_ref<Bundled()> if_false;
  PathsOf paths;
};

/// Work of reprise's own that a script can hold as one operator, such as the launch of a `Kernel`.
struct Routine {
  std::string_view name;
  /// Replaces the arguments in the stack by the results. It may depend on nothing else that
  /// changes.
  void (*run)(std::vector<c10::IValue>& stack) = nullptr;
  /// It runs backward from its arguments. Any other routine has nothing to do with autograd, so its
  /// caller counts the versions of what it writes.
  bool needs_history = false;
  /// It takes a 0-dim tensor on the device in the place of any floating-point number.
  bool takes_numbers = false;
  /// For a mark, how many more loops and `cond`s are open after it.
  int nests = 0;

  /// A mark stands at an end of a clause, and cannot be run by itself.
  [[nodiscard]] bool is_mark() const { return run == nullptr; }
};

class Interceptor : public c10::DebugInfoBase {
 public:
  virtual void on_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           std::vector<c10::IValue>& stack) = 0;
  virtual void on_launch(const Launch& /*launch*/, c10::function_ref<void()> enqueue) { enqueue(); }
  virtual void on_watch(Precondition /*precondition*/) {}
  virtual Bundled on_region(const HostRegion& region, const Tensors& in) { return region(in); }
  /// These give nothing if they leave it to the host.
  virtual std::optional<Bundled> on_loop(LoopRun& /*run*/) { return std::nullopt; }
  virtual std::optional<Bundled> on_cond(const Cond& /*cond*/) { return std::nullopt; }

  // The rest concerns only an interceptor that skips operators in a real call.

  /// A call with `below_autograd_key` has come through autograd.
  virtual void on_below_autograd(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                                 std::vector<c10::IValue>& /*stack*/) {}
  /// Whether it wants to see `routine` as one operator.
  [[nodiscard]] virtual bool takes(const Routine& /*routine*/) const { return false; }
  virtual void on_routine(const Routine& routine, std::vector<c10::IValue>& stack) {
    routine.run(stack);
  }
  /// Enqueues what it has skipped, before work that it does not see. With a tensor, it does so only
  /// if a skipped operator has used that.
  virtual void settle_skipped(const at::Tensor* /*involving*/) {}
  /// Does the same, and then lets the rest of the call run without it.
  virtual void leave() {}
  /// Whether the run counts as a call, as opposed to one that a capture makes and undoes.
  [[nodiscard]] virtual bool is_real() const { return true; }

  std::atomic<bool> has_left = false;
};

/// Debug info follows a body onto autograd's threads, which a `thread_local` does not.
inline c10::DebugInfoKind interceptor_slot() { return c10::DebugInfoKind::TEST_INFO_2; }

/// The recorder that watches this thread, or null.
inline Interceptor* active_interceptor() {
  if (!c10::impl::tls_is_dispatch_key_included(recording_key)) return nullptr;
  auto* const found = static_cast<Interceptor*>(c10::ThreadLocalDebugInfo::get(interceptor_slot()));
  return found != nullptr && !found->has_left ? found : nullptr;
}

/// Whether this thread is running a body that is being recorded or followed.
inline bool recording() { return active_interceptor() != nullptr; }

/// Whether this thread is running a body for a capture, which will undo the run.
inline bool rehearsing() {
  const Interceptor* const interceptor = active_interceptor();
  return interceptor != nullptr && !interceptor->is_real();
}

/// Whether `call_routine` would make one operator of `routine`. If not, its work is best done
/// directly.
inline bool is_taken(const Routine& routine) {
  const Interceptor* const interceptor = active_interceptor();
  return interceptor != nullptr && interceptor->takes(routine);
}

inline void call_routine(const Routine& routine, std::vector<c10::IValue>& stack) {
  Interceptor* const interceptor = active_interceptor();
  interceptor != nullptr ? interceptor->on_routine(routine, stack) : routine.run(stack);
}

/// As `Interceptor::settle_skipped`, if there is an interceptor.
inline void settle_skipped(const at::Tensor* involving = nullptr) {
  if (Interceptor* const interceptor = active_interceptor()) interceptor->settle_skipped(involving);
}

/// As `Interceptor::leave`, if there is an interceptor.
inline void leave_followed_call() {
  if (Interceptor* const interceptor = active_interceptor()) interceptor->leave();
}

/// While this thread makes a `RecordedCall`, where to note why its recording ended early.
inline std::optional<Error>*& recorded_call() {
  static thread_local std::optional<Error>* interruption = nullptr;
  return interruption;
}

/// For what cannot be part of a graph. A call that is recorded only to judge its body must still
/// succeed, so it goes on unrecorded, with `what` as its obstacle.
inline void leave_recorded_call(std::string_view what) {
  leave_followed_call();
  if (recorded_call() == nullptr) return;
  *std::exchange(recorded_call(), nullptr) =
      make_error(Errc::invalid_state, "the body ", what,
                 ", which a graph cannot do; move that out of the body");
  c10::impl::tls_set_dispatch_key_included(recording_key, false);
}

/// Hides this thread's operators from the recorder. Graph nodes they add count as unattributed.
class Unrecorded {
 public:
  [[nodiscard]] Unrecorded() = default;

 private:
  c10::impl::ExcludeDispatchKeyGuard guard_{recording_key};
};

/// Runs `enqueue` as one step of the record, if there is one. Throws if the recorder refuses it.
inline void announce(const Launch& launch, c10::function_ref<void()> enqueue) {
  if (Interceptor* interceptor = active_interceptor()) {
    interceptor->on_launch(launch, enqueue);
  } else {
    enqueue();
  }
}

/// Adds `precondition` to the graph being recorded, if there is one.
inline void watch(Precondition precondition) {
  if (Interceptor* interceptor = active_interceptor()) {
    interceptor->on_watch(std::move(precondition));
  }
}

}  // namespace reprise::detail
