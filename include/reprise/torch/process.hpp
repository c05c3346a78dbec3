#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "reprise/core/result.hpp"
#include "reprise/torch/interceptor.hpp"
#include "reprise/torch/numbers.hpp"
#include "reprise/torch/range.hpp"

namespace reprise::detail {

/// Of all that copies of these headers share: `Process`, `Interceptor`, and the types that their
/// members name. Raise it with any change to those.
inline constexpr std::int64_t process_version = 9;

/// Memory from which a graph has derived something, and whether it has been written since.
struct WatchedMemory {
  RangeSet ranges;
  std::atomic<bool> written = false;
};

/// What must exist once per process, however many shared libraries include these headers.
/// docs/architecture.md gives the order of the locks.
struct Process {
  /// Held for a whole capture, warm-up included.
  std::mutex capture;
  /// Held while a generator's state is swapped for a stand-in, and to draw from the real one.
  std::recursive_mutex random;
  /// Clean-up that has to wait until no capture is under way.
  std::mutex deferred_mutex;
  std::vector<std::function<void()>> deferred;
  /// That of each `WriteWatch`.
  std::shared_mutex watched_mutex;
  std::vector<WatchedMemory*> watched;
  std::atomic<bool> any_watched = false;
};

inline void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      std::vector<c10::IValue>* stack) {
  keys = keys & c10::DispatchKeySet{c10::DispatchKeySet::FULL_AFTER, recording_key};
  if (Interceptor* interceptor = active_interceptor()) {
    interceptor->on_operator(op, keys, *stack);
  } else {
    op.redispatchBoxed(keys, stack);
  }
}

inline void intercept_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                     std::vector<c10::IValue>* stack) {
  keys = keys & c10::DispatchKeySet{c10::DispatchKeySet::FULL_AFTER, below_autograd_key};
  if (Interceptor* interceptor = active_interceptor()) {
    interceptor->on_below_autograd(op, keys, *stack);
  } else {
    op.redispatchBoxed(keys, stack);
  }
}

/// For a function that the dispatcher holds: it must stay even if its library is closed.
inline void keep_mapped(void* code) {
  if (Dl_info info{}; dladdr(code, &info) != 0) {
    (void)dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  }
}

/// The first copy of the headers to get here registers the fallbacks, and leaves its `Process` and
/// `version` in an operator schema: unlike a symbol, that is found whatever the linker hides.
[[gnu::cold]] inline Process* find_or_create_process(std::int64_t version) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const c10::OperatorName name{"reprise::process", ""};
  // Any mutex that lives in libtorch would do.
  at::Generator shared = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock{shared.mutex()};
  if (const auto op = dispatcher.findOp(name); op && op->hasSchema()) {
    const auto& arguments = op->schema().arguments();
    const auto number = [&](std::size_t i) {
      return arguments[i].default_value().value_or(0).toInt();
    };
    const std::int64_t found =
        arguments.size() > 1 ? number(1) : 1;  // The first release gave none.
    if (found == version) return reinterpret_cast<Process*>(number(0));  // NOLINT(*-int-to-ptr)
    raise(Errc::invalid_state,
          "another library in this process uses a release of reprise whose shared "
          "state has version ",
          found, ", but this one's has version ", version, "; build both with the same release");
  }

  struct Registered {
    Process process;
    std::vector<c10::RegistrationHandleRAII> handles;
  };
  static auto* const registered = new Registered;  // Graphs in static objects outlive `main`.
  registered->handles.push_back(dispatcher.registerFallback(
      recording_key, c10::KernelFunction::makeFromBoxedFunction<&intercept>(), "reprise"));
  registered->handles.push_back(dispatcher.registerFallback(
      number_key, c10::KernelFunction::makeFromBoxedFunction<&call_with_number>(), "reprise"));
  registered->handles.push_back(dispatcher.registerFallback(
      below_autograd_key, c10::KernelFunction::makeFromBoxedFunction<&intercept_below_autograd>(),
      "reprise"));
  const auto number = [](const char* argument, std::int64_t value) {
    return c10::Argument{argument, c10::IntType::get(), std::nullopt, c10::IValue{value}};
  };
  const auto address = reinterpret_cast<std::int64_t>(&registered->process);
  registered->handles.push_back(dispatcher.registerDef(
      {name.name, "", {number("address", address), number("version", version)}, {}}, "reprise"));

  keep_mapped(reinterpret_cast<void*>(&intercept));
  return &registered->process;
}

inline Process& process() {
  static Process* const instance = find_or_create_process(process_version);
  return *instance;
}

/// Makes `tensor` act as a plain number, as torch/numbers.hpp describes.
inline void make_number(const at::Tensor& tensor) {
  (void)process();  // It registers the fallback.
  add_number_key(tensor);
}

/// The right to capture. Whoever gives it up runs the clean-up that was put off meanwhile.
class CaptureLock {
 public:
  /// A thread that has the right already just goes on having it.
  [[nodiscard]] CaptureLock() : owns_(!held_here()) {
    if (owns_) process().capture.lock();
    held_here() = true;
  }
  /// Does not wait; `owns` tells whether it has the right.
  [[nodiscard]] explicit CaptureLock(std::try_to_lock_t /*tag*/)
      : owns_(!held_here() && process().capture.try_lock()) {
    if (owns_) held_here() = true;
  }
  CaptureLock(CaptureLock&&) = delete;
  ~CaptureLock() {
    if (!owns_) return;
    held_here() = false;
    process().capture.unlock();
    run_deferred();
  }

  [[nodiscard]] bool owns() const { return owns_; }

  /// Runs `work` now if nothing is being captured and `possible` is true, or else after the next
  /// capture: freeing a graph or a pool would break a capture that is under way.
  static void when_idle(std::function<void()> work, bool possible = true) noexcept {
    quietly([&] {
      const std::scoped_lock lock{process().deferred_mutex};
      process().deferred.push_back(std::move(work));
    });
    if (possible) run_deferred();
  }

 private:
  static bool& held_here() {
    static thread_local bool held = false;
    return held;
  }

  static void run_deferred() noexcept {
    quietly([] {
      Process& shared = process();
      const auto take = [&] {
        const std::scoped_lock lock{shared.deferred_mutex};
        return std::exchange(shared.deferred, {});
      };
      const auto pending = [&] {
        const std::scoped_lock lock{shared.deferred_mutex};
        return !shared.deferred.empty();
      };
      while (!held_here() && !recording() && pending() && shared.capture.try_lock()) {
        held_here() = true;
        for (auto& work : take()) quietly(std::exchange(work, {}));
        held_here() = false;
        shared.capture.unlock();
      }
    });
  }

  bool owns_;
};

}  // namespace reprise::detail
