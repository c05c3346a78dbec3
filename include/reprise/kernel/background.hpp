#pragma once

// The threads on which reprise compiles and plans. They never use a GPU: a `Job` hands such work
// back to the program's own threads, since a second stream would slow every graph of the process.

#include <c10/core/thread_pool.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/thread_name.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "reprise/core/result.hpp"
#include "reprise/torch/process.hpp"

namespace reprise::detail {

/// What all background work of this process shares. It is never destroyed.
class Background {
 public:
  using Lock = std::unique_lock<std::mutex>;

  static Background& get() {
    static auto* const instance = new Background;
    return *instance;
  }

  /// How many kernels are compiled at once. Each needs memory of its own for NVRTC.
  static std::size_t workers() {
    cpu_set_t cores{};
    (void)sched_getaffinity(0, sizeof cores, &cores);
    return std::clamp(CPU_COUNT(&cores), 1, 16);
  }

  /// Runs `work` on a worker, unless the process begins to exit before its turn. In either case it
  /// then runs `after`, under the lock.
  void post(std::function<void()> work, std::function<void()> after = {}) {
    {
      const Lock lock{mutex};
      if (!pool_) pool_.emplace(static_cast<int>(workers()), -1, &step_back);
      ++busy_;
    }
    pool_->run([this, work = std::move(work), after = std::move(after)]() mutable {
      if (!is_closed) quietly(std::exchange(work, nullptr));
      leave(after);
    });
  }

  /// Runs `work` on a thread of its own, which the process waits for when it exits.
  void start(std::function<void()> work) {
    const Lock lock{mutex};
    std::thread{[this, work = std::move(work)]() mutable {
      step_back();
      quietly(std::exchange(work, nullptr));
      leave({});
    }}.detach();
    ++busy_;
  }

  /// Has the workers call `work` with each number below `count`, and waits for them. Some of those
  /// calls are left out once the process exits.
  void in_parallel(std::size_t count, c10::function_ref<void(std::size_t)> work) {
    std::size_t left = count;
    for (std::size_t i = 0; i < count; ++i) post([work, i] { work(i); }, [&left] { --left; });
    Lock lock{mutex};
    changed.wait(lock, [&] { return left == 0; });
  }

  /// It guards the state of every `Job` too. Whoever changes any of that notifies all.
  std::mutex mutex;
  std::condition_variable changed;
  /// The process has begun to exit.
  std::atomic<bool> is_closed = false;

 private:
  Background() {
    keep_mapped(reinterpret_cast<void*>(&step_back));
    started_in() = getpid();
    (void)std::atexit(&close);
  }

  /// The program's own threads come first.
  static void step_back() {
    c10::setThreadName("reprise");
    (void)setpriority(PRIO_PROCESS, gettid(), std::max(10, getpriority(PRIO_PROCESS, gettid())));
  }

  void leave(const std::function<void()>& after) {
    const Lock lock{mutex};
    // NVRTC makes static objects as it compiles, and `close` has to run before their destructors.
    if (std::has_single_bit(++finished_) && !is_closed) (void)std::atexit(&close);
    if (after) after();
    --busy_;
    changed.notify_all();
  }

  /// Waits only for the kernels that are being compiled just now. A forked child has no workers.
  static void close() {
    if (started_in() != getpid()) return;
    Background& self = get();
    Lock lock{self.mutex};
    self.is_closed = true;
    self.changed.notify_all();
    self.changed.wait(lock, [&] { return self.busy_ == 0; });
  }

  static std::atomic<pid_t>& started_in() {
    static std::atomic<pid_t> process = 0;
    return process;
  }

  /// A thread that leaves `main` destroys its thread-local objects before any static one.
  static bool close_with_main_thread() noexcept {
    struct Closer {
      Closer() = default;
      Closer(Closer&&) = delete;
      ~Closer() {
        if (gettid() == getpid()) close();
      }
    };
    static thread_local const Closer closer;
    return true;
  }
  static inline const bool closes_with_main_thread_ = close_with_main_thread();

  std::optional<c10::ThreadPool> pool_;
  std::size_t busy_ = 0;
  std::size_t finished_ = 0;
};

/// A function that runs in the background, and that may hand *errands* to whoever owns the job.
/// Destroying a job cancels it, and does not wait.
class Job {
 public:
  using Clock = std::chrono::steady_clock;

  /// Ends the function of a job that has been cancelled.
  struct Cancelled {};

  /// The job as its function sees it.
  class Control {
   public:
    /// Waits until some thread has served `errand`, and throws what that throws.
    void hand_over(c10::function_ref<void()> errand) {
      Background& background = Background::get();
      Background::Lock lock{background.mutex};
      errand_ = errand;
      state_ = State::has_errand;
      background.changed.notify_all();
      background.changed.wait(lock, [&] {
        return state_ == State::working || (state_ == State::has_errand && is_cancelled());
      });
      state_ = State::working;
      end_if_cancelled();
      if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    }

    void in_parallel(std::size_t count, c10::function_ref<void(std::size_t)> work) const {
      Background::get().in_parallel(count, [&](std::size_t i) {
        if (!is_cancelled()) work(i);
      });
      end_if_cancelled();
    }

    void end_if_cancelled() const {
      if (is_cancelled()) throw Cancelled{};
    }

   private:
    friend Job;
    enum class State : std::uint8_t { working, has_errand, being_served, done };

    [[nodiscard]] bool is_cancelled() const { return is_dropped_ || Background::get().is_closed; }

    void set(State state) {
      const Background::Lock lock{Background::get().mutex};
      state_ = state;
      Background::get().changed.notify_all();
    }

    std::atomic<State> state_ = State::working;
    std::atomic<bool> is_dropped_ = false;
    c10::function_ref<void()> errand_;
    std::exception_ptr failure_;
  };

  /// What `function` throws only ends the job.
  explicit Job(std::function<void(Control&)> function) {
    Background::get().start([control = control_, function = std::move(function)]() mutable {
      if (!control->is_cancelled()) quietly([&] { std::exchange(function, nullptr)(*control); });
      control->set(State::done);
    });
  }
  Job(Job&&) = delete;
  ~Job() {
    const Background::Lock lock{Background::get().mutex};
    control_->is_dropped_ = true;
    Background::get().changed.notify_all();
  }

  [[nodiscard]] bool is_done() const { return control_->state_ == State::done; }
  [[nodiscard]] bool has_errand() const { return control_->state_ == State::has_errand; }

  /// Runs the errand on this thread, if there is one or it comes within `patience`. Tells whether
  /// it has.
  bool serve(Clock::duration patience) {
    Background::Lock lock{Background::get().mutex};
    Background::get().changed.wait_for(lock, patience, [&] { return has_errand() || is_done(); });
    if (!has_errand() || control_->is_cancelled()) return false;
    control_->state_ = State::being_served;
    lock.unlock();
    try {
      control_->errand_();
    } catch (...) {
      control_->failure_ = std::current_exception();
    }
    control_->set(State::working);
    return true;
  }

  /// Waits until one of `jobs` has an errand, and gives its position. Gives nothing once `awaited`
  /// is done.
  static std::optional<std::size_t> next_errand(const Job& awaited,
                                                const std::vector<const Job*>& jobs) {
    const auto waits = [](const Job* job) {
      return job->has_errand() && !job->control_->is_cancelled();
    };
    Background::Lock lock{Background::get().mutex};
    for (; !awaited.is_done(); Background::get().changed.wait(lock)) {
      const auto found = std::ranges::find_if(jobs, waits);
      if (found != jobs.end()) return found - jobs.begin();
    }
    return std::nullopt;
  }

 private:
  using State = Control::State;

  std::shared_ptr<Control> control_ = std::make_shared<Control>();
};

}  // namespace reprise::detail
