#pragma once

// Which calls of a `Graphed` may be under way together.

#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "reprise/cache/eager_gate.hpp"
#include "reprise/cache/key.hpp"
#include "reprise/capture/shared_pool.hpp"

namespace reprise::detail {

/// The graphs whose calls take turns. Its lock is held while one of them is enqueued.
struct Instance {
  std::mutex mutex;
  SharedPool pool;
  /// Keeps a pool open that has been sized ahead of its first graph.
  std::shared_ptr<const void> reservation;
  bool has_tried_to_reserve = false;
};

/// The locks of one call. A replay gives up the first before it launches.
struct Turn {
  std::unique_lock<std::recursive_mutex> table;
  Instance* instance = nullptr;
  std::unique_lock<std::mutex> launch{};
};

/// All but the `gate` is under the lock of the table.
class Instances {
 public:
  /// Gives `turn` the one of `count` that is `wanted` or serves the current stream, and tells
  /// which.
  std::size_t choose(Turn& turn, c10::Device device, std::size_t count,
                     std::optional<std::size_t> wanted) {
    const std::size_t index = wanted ? *wanted : of_stream_.find(device, count);
    turn.instance = &instances_[{index, device.index()}];
    return index;
  }

  /// Takes the second lock.
  void take_turn(Turn& turn) {
    // Calls that write the same state must not be enqueued at the same time.
    if (stateful && !gate.close(std::chrono::seconds{10})) {
      raise(Errc::invalid_state,
            "an eager call of this Graphed has kept this one waiting for ten seconds; a body that "
            "writes state must not wait for another thread's call of its own Graphed");
    }
    turn.launch = std::unique_lock{turn.instance->mutex};
  }

  /// Until the other instances have enqueued their replays. No more begin during this turn.
  void wait_for_launches(const Instance* own) {
    for (auto& [name, other] : instances_) {
      if (&other == own) continue;
      const std::scoped_lock done{other.mutex};
    }
  }

  /// Until all of them have run as well.
  void wait_for_replays(const Instance* own) {
    wait_for_launches(own);
    for (auto& [name, instance] : instances_) instance.pool.order->drain();
  }

  /// Waits for all calls, which a warm-up would roll back. False if an eager one does not return.
  [[nodiscard]] EagerGate::Closed quiesce(const Turn& turn) {
    EagerGate::Closed closed = gate.close(std::chrono::seconds{1});
    if (closed) wait_for_replays(turn.instance);
    return closed;
  }

  EagerGate gate;
  /// Some graph has written memory that outlasts a call.
  bool stateful = false;

 private:
  InstanceOfStream of_stream_;
  std::map<std::pair<std::size_t, c10::DeviceIndex>, Instance> instances_;
};

}  // namespace reprise::detail
