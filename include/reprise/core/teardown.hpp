#pragma once

// An owner of CUDA's objects may be static or thread-local. Its destructor then runs when
// libtorch's own thread-local state is gone already, and perhaps CUDA's runtime library too.

#include <atomic>
#include <cstdlib>

namespace reprise::detail {

class Teardown {
 public:
  /// Whether this thread has begun to destroy its thread-local objects. From then on nothing may
  /// ask libtorch for the current stream. A thread that ends the process does this first.
  static bool of_thread() noexcept { return thread_is_ending(); }

  /// Whether the process has begun to exit, so that CUDA's runtime library may be gone.
  static bool of_process() noexcept { return process_is_ending(); }

  /// Call this after libtorch has been asked for the current stream. Objects are destroyed in the
  /// reverse order of their construction, so the watch then ends before libtorch's state does.
  static void watch_thread() noexcept { static thread_local const Watch watch; }

  /// Call this once CUDA is in use, for the same reason.
  static void watch_process() {
    [[maybe_unused]] static const int status = std::atexit([] { process_is_ending() = true; });
  }

 private:
  struct Watch {
    Watch() = default;
    Watch(Watch&&) = delete;
    ~Watch() { thread_is_ending() = true; }
  };

  static bool& thread_is_ending() noexcept {
    static thread_local bool ending = false;
    return ending;
  }
  static std::atomic<bool>& process_is_ending() noexcept {
    static std::atomic<bool> ending = false;
    return ending;
  }

  /// The main thread destroys the static objects, even if only other threads have used them.
  static bool watch_main_thread() noexcept {
    static thread_local const Watch watch;
    return true;
  }
  static inline const bool main_thread_is_watched_ = watch_main_thread();
};

}  // namespace reprise::detail
