#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <mutex>

#include "reprise/core/result.hpp"

namespace reprise::detail {

/// Lets the calls of one `Graphed` run side by side, and lets one of them be alone for a while. A
/// capture needs that before it writes to state, since it then puts the old values back.
///
/// Each function takes the lock of the owner, which it gives up while it waits.
class CallGate {
 public:
  using Lock = std::unique_lock<std::mutex>;

  /// Waits while another call is alone.
  void enter(Lock& lock) {
    changed_.wait(lock, [&] { return !closed_; });
    ++inside_;
  }

  void leave(Lock& /*lock*/) {
    if (--inside_ == 0 && closed_) changed_.notify_all();
  }

  /// Keeps further calls out, and waits for those inside. The caller is not among them. Throws if
  /// they take too long, since one of them may itself be waiting for the caller's thread.
  void close(Lock& lock) {
    constexpr std::chrono::seconds patience{1};
    if (changed_.wait_for(lock, patience, [&] { return !closed_; })) {
      closed_ = true;
      if (changed_.wait_for(lock, patience, [&] { return inside_ == 0; })) return;
      open(lock);
    }
    raise(Errc::invalid_state,
          "another call of this Graphed does not return, so the tensors that the body writes "
          "cannot be saved for a capture; try again "
          "when that call has ended");
  }

  void open(Lock& /*lock*/) {
    closed_ = false;
    changed_.notify_all();
  }

 private:
  std::condition_variable changed_;
  std::size_t inside_ = 0;
  bool closed_ = false;
};

}  // namespace reprise::detail
