#pragma once

#include <c10/core/Stream.h>
#include <c10/core/StreamGuard.h>

#include <optional>
#include <utility>

#include "reprise/core/event.hpp"
#include "reprise/core/result.hpp"
#include "reprise/core/stream.hpp"

namespace reprise {

/// Makes a stream and its device current on this thread, ordered after the earlier work of the
/// outer stream: the one that was current for that device. On exit the outer stream waits for it.
/// The host never waits. Inside a capture the scope becomes a branch of the graph.
class StreamScope {
 public:
  /// Throws `Exception` if the streams cannot be ordered, and then changes nothing.
  [[nodiscard]] explicit StreamScope(c10::Stream stream) : inner_(stream), outer_(stream) {
    or_throw(detail::attempt(Errc::cuda_error, "could not enter a StreamScope", [&] {
      if (!inner_.device().is_cpu()) outer_ = detail::current_stream_of(inner_.device());
      detail::order_streams(outer_, inner_);
      guard_.emplace(inner_);
    }));
  }

  /// Keeps a temporary `Stream` from being handed out again while the scope uses it.
  [[nodiscard]] explicit StreamScope(Stream&& stream) : StreamScope(c10::Stream{stream}) {
    owned_.emplace(std::move(stream));
  }

  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;

  /// The wait can fail only in a broken capture or context, which the next CUDA call reports.
  ~StreamScope() {
    if (guard_) detail::quietly([&] { detail::order_streams(inner_, outer_); });
  }

  /// Ends the scope now: the outer stream is current again, and does not wait. Keep the tensors
  /// that the scope read alive until the event has been waited on. A failure is given by the event.
  [[nodiscard]] Event detach() {
    if (!guard_) return misuse("was already detached; keep the event of the first call");
    if (!inner_.device().is_cpu() && detail::current_stream_of(inner_.device()) != inner_) {
      return misuse(
          "cannot be detached while another stream is current; end inner scopes first, and detach "
          "on the thread that entered it");
    }
    Result<Event> done = Event::record(inner_);
    guard_.reset();
    return done ? *std::move(done) : Event{std::move(done).error()};
  }

 private:
  static Event misuse(const char* what) {
    return Event{detail::make_error(Errc::invalid_state, "the StreamScope ", what)};
  }

  std::optional<Stream> owned_;
  c10::Stream inner_;
  c10::Stream outer_;
  std::optional<c10::StreamGuard> guard_;
};

}  // namespace reprise
