#pragma once

#include <chrono>
#include <mutex>
#include <shared_mutex>
#include <utility>

namespace reprise::detail {

/// Lets the eager calls of one `Graphed` run side by side on the host, and lets a call that must
/// not run beside them wait. Both begin under the owner's lock, so none starts meanwhile.
class EagerGate {
 public:
  /// One call of the owner. If it comes from the body of an eager call on this thread, that one
  /// steps aside until it is over.
  class Call {
   public:
    [[nodiscard]] explicit Call(EagerGate& gate)
        : gate_(&gate), enclosing_(std::exchange(innermost(), this)), outer_(enclosing_) {
      while (outer_ != nullptr && outer_->gate_ != gate_) outer_ = outer_->enclosing_;
    }
    Call(Call&&) = delete;
    ~Call() {
      innermost() = enclosing_;
      if (eager_) eager_.unlock();
      if (stepped_aside_) outer_->eager_.lock();
    }

    /// It comes from within a call on this thread that is not an eager one.
    [[nodiscard]] bool interrupts() const { return outer_ != nullptr && !outer_->eager_; }

    /// Tells whether there is an outer call to step aside.
    bool move_outer_aside() {
      if (outer_ == nullptr) return false;
      outer_->eager_.unlock();
      return stepped_aside_ = true;
    }

    void begin_eager() { eager_ = std::shared_lock{gate_->mutex_}; }

   private:
    static Call*& innermost() {
      static thread_local Call* call = nullptr;
      return call;
    }

    EagerGate* gate_;
    Call* enclosing_;  ///< Of any owner.
    Call* outer_;
    std::shared_lock<std::shared_timed_mutex> eager_;
    bool stepped_aside_ = false;
  };

  using Closed = std::unique_lock<std::shared_timed_mutex>;

  /// Waits for the eager calls to return, and keeps them out while the result lives. That is false
  /// if they take too long: one of them may itself be waiting for the caller's thread.
  [[nodiscard]] Closed close(std::chrono::seconds patience) {
    Closed closed{mutex_, std::try_to_lock};
    if (!closed) (void)closed.try_lock_for(patience);
    return closed;
  }

 private:
  std::shared_timed_mutex mutex_;
};

}  // namespace reprise::detail
