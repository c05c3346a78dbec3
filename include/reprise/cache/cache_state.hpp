#pragma once

// What all calls of a `Graphed` have in common.

#include <atomic>
#include <chrono>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/autograd/weights.hpp"
#include "reprise/cache/budget.hpp"
#include "reprise/cache/call_gate.hpp"
#include "reprise/cache/call_summary.hpp"
#include "reprise/cache/fallback.hpp"
#include "reprise/cache/key.hpp"
#include "reprise/cache/segment_table.hpp"

namespace reprise::detail {

/// What the calls of one `Graphed` share. The mutex guards all that has no lock of its own, and is
/// never held while the body runs.
struct CacheState {
  explicit CacheState(GraphedOptions given) : options(std::move(given)) {}

  /// The instance with that `index`, or else the one that serves the current stream of `device`.
  Instance& instance_for(c10::Device device, std::optional<std::size_t> index = {}) {
    const std::scoped_lock lock{mutex};
    if (!index) index = instance_of_stream.find(device, options.instances);
    return instances[{*index, device.index()}];
  }

  /// The order among the calls that come on the current stream of `device`.
  LaunchOrder& order_for(c10::Device device) { return *instance_for(device).pool.order; }

  /// Whether other calls could change what a capture reads.
  [[nodiscard]] bool may_write() const { return writes_state || !options.capture.state.empty(); }

  [[nodiscard]] std::vector<WeakTensor> known_weights() const {
    const std::scoped_lock lock{mutex};
    return weights.all();
  }

  /// Drops every graph, and all that is known of the kinds of call. The caller holds the lock.
  void forget() {
    table.clear();
    for (auto& [name, instance] : instances) {
      instance.reservation.reset();
      instance.has_tried_to_reserve = false;
    }
    budget.renew();
    first_family.reset();
  }

  /// Takes the turn of the instance that serves the current stream, if calls have to take turns.
  std::unique_lock<std::recursive_timed_mutex> take_turn(c10::Device device) {
    if (!writes_state) return {};
    std::unique_lock lock{mutex};
    const std::size_t index = device.is_cuda() ? instance_of_stream.find(device, turns.size()) : 0;
    lock.unlock();
    std::unique_lock turn{turns[index], std::chrono::seconds{10}};
    if (turn) return turn;
    raise(Errc::invalid_state,
          "another call of this Graphed has kept this one waiting for ten seconds; a body that "
          "writes state must not wait for another thread's call of its own Graphed");
  }

  /// Tells the user why calls are eager, unless that has been done. The caller holds no lock.
  [[gnu::cold]] void tell_once(const Obstacle& obstacle) {
    std::unique_lock lock{mutex};
    if (!notices.is_new(obstacle)) return;
    lock.unlock();
    notices.tell(obstacle, Why::fallback, options.on_fallback);
  }

  const GraphedOptions options;
  Budget budget;
  Counts counts;
  mutable std::mutex mutex;
  CallGate gate;
  /// By their number and device. The graphs point at them, and so have to go first.
  std::map<std::pair<std::size_t, c10::DeviceIndex>, Instance> instances;
  InstanceOfStream instance_of_stream;
  SegmentTable table;
  GraphedStats stats;
  FallbackNotices notices;
  /// Some followed call has used a GPU.
  std::atomic<bool> uses_gpu = false;
  /// Some call has run the body.
  std::atomic<bool> has_run = false;
  /// Some graph writes memory that outlasts a call.
  std::atomic<bool> writes_state = false;
  /// The calls of one instance then take turns, as they would if each were a single launch.
  std::vector<std::recursive_timed_mutex> turns{options.instances};
  /// What backward passes through the results of eager calls have shown.
  std::shared_ptr<Differentiation> results = std::make_shared<Differentiation>();
  /// Captures that the budget has granted already, to replace graphs that have gone stale.
  std::size_t granted = 0;
  /// The first key with buckets that has come, without those buckets.
  std::optional<CacheKey> first_family;
  /// The leaves that snapshots have used in grad mode.
  Weights weights;
  /// Of the latest call that has launched a graph.
  CallSummary latest;
};

/// While it lives, a call is outside the gate, so that it can wait for a capture. It may then ask
/// to be alone.
class Solitude {
 public:
  explicit Solitude(CacheState& state) : state_(&state) {
    CallGate::Lock lock{state.mutex};
    state.gate.leave(lock);
  }
  Solitude(Solitude&&) = delete;

  ~Solitude() {
    CallGate::Lock lock{state_->mutex};
    if (is_alone_) {
      // The state may still be being put back.
      for (auto& [name, instance] : state_->instances) {
        const c10::DeviceIndex device = name.second;
        if (device >= 0)
          quietly([&order = *instance.pool.order, device] { order.join({c10::kCUDA, device}); });
      }
      state_->gate.open(lock);
    }
    state_->gate.enter(lock);
  }

  /// Waits until the other calls have returned, and the device has finished their work.
  void be_alone() {
    if (is_alone_) return;
    CallGate::Lock lock{state_->mutex};
    was_kept_waiting_ = true;
    state_->gate.close(lock);
    was_kept_waiting_ = false;
    is_alone_ = true;
    for (auto& [name, instance] : state_->instances) instance.pool.order->drain();
  }

  /// Whether `be_alone` has thrown, because another call did not return in time.
  [[nodiscard]] bool was_kept_waiting() const { return was_kept_waiting_; }

 private:
  CacheState* state_;
  bool is_alone_ = false;
  bool was_kept_waiting_ = false;
};

}  // namespace reprise::detail
