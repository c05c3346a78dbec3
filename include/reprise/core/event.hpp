#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <memory>
#include <optional>
#include <utility>

#include "reprise/core/result.hpp"
#include "reprise/core/teardown.hpp"

namespace reprise {

namespace detail {

/// The stream that this thread's work for `device` goes to.
inline c10::Stream current_stream_of(c10::Device device) {
  return c10::impl::VirtualGuardImpl{device.type()}.getStream(device);
}

}  // namespace detail

/// The work that a stream had been given at some moment. An event never changes, so copies may be
/// used from any thread. One recorded inside a capture can only be waited on, in that capture.
class Event {
 public:
  /// Stands for no work, and so is complete.
  Event() = default;

  /// Marks the work enqueued on `stream` so far. On the CPU that is always complete.
  [[nodiscard]] static Result<Event> record(c10::Stream stream) {
    return detail::attempt(Errc::cuda_error, "could not record an event", [&] {
      Event event;
      if (stream.device().is_cpu()) return event;
      event.recorded_ = {new c10::Event{stream.device_type()}, [](const c10::Event* dropped) {
                           if (!detail::Teardown::of_process()) delete dropped;
                         }};
      event.recorded_->record(stream);
      detail::Teardown::watch_process();
      return event;
    });
  }

  /// Orders later work on the current stream of the event's device after it. The host does not
  /// wait.
  [[nodiscard]] Result<void> wait() const {
    return use("could not wait for an event", [](const c10::Event& event) {
      event.block(detail::current_stream_of(event.device()));
    });
  }

  /// Orders later work on `stream` after the event. The host waits only if that is the CPU's
  /// stream.
  [[nodiscard]] Result<void> wait(c10::Stream stream) const {
    if (stream.device().is_cpu()) return synchronize();
    return use("could not wait for an event",
               [&](const c10::Event& event) { event.block(stream); });
  }

  /// Whether the work has finished.
  [[nodiscard]] Result<bool> query() const {
    bool finished = true;
    const Result<void> asked =
        use("could not query an event", [&](const c10::Event& event) { finished = event.query(); });
    if (!asked) return Failure{asked.error()};
    return finished;
  }

  /// Blocks the host until the work has finished.
  [[nodiscard]] Result<void> synchronize() const {
    return use("could not synchronize with an event",
               [](const c10::Event& event) { event.synchronize(); });
  }

 private:
  friend class StreamScope;

  /// An event that could not be recorded, and gives the reason whenever it is used.
  explicit Event(Error failure) : failure_(std::move(failure)) {}

  template <class F>
  Result<void> use(const char* context, F action) const {
    if (failure_) return Failure{*failure_};
    if (!recorded_) return {};
    return detail::attempt(Errc::cuda_error, context, [&] { action(*recorded_); });
  }

  std::shared_ptr<c10::Event> recorded_;
  std::optional<Error> failure_;
};

namespace detail {

/// Makes the further work of `later` wait for what `earlier` has been given.
inline void order_streams(c10::Stream earlier, c10::Stream later) {
  if (earlier != later) or_throw(or_throw(Event::record(earlier)).wait(later));
}

}  // namespace detail

}  // namespace reprise
