#pragma once

// The rules that say what a graph cannot repeat.

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// The most bytes of one CPU tensor that a graph remembers and compares on each call.
inline constexpr std::size_t host_constant_limit = 4096;

[[gnu::cold]] inline Obstacle sync_obstacle(std::string_view op) {
  return {
      Errc::host_sync, c10::str(op, " makes the host wait for a value from the device"),
      "a graph cannot do that, so keep the value on the device (at::where, a mask, a fixed-size "
      "result) or move the call out of the body"};
}

/// What stands against a copy between host and device, if anything. `origin` is that of the host's
/// side.
inline std::optional<Obstacle> transfer_obstacle(std::string_view op, Origin origin,
                                                 c10::IntArrayRef sizes, bool upload,
                                                 bool asynchronous) {
  if (asynchronous && origin == Origin::outside) return std::nullopt;
  if (!upload && !asynchronous) return sync_obstacle(op);
  return Obstacle{
      Errc::host_tensor,
      c10::str(op, upload ? " uploads" : " downloads into", " a CPU tensor of shape ", sizes,
               asynchronous ? " that the body itself makes" : " with a blocking copy"),
      "a graph repeats no host work, so make the tensor on the device, pass it as an input, or "
      "keep "
      "a pinned buffer outside the body and copy with non_blocking"};
}

[[gnu::cold]] inline Obstacle host_random_obstacle(std::string_view op) {
  return {Errc::host_value_changes, c10::str(op, " draws random numbers on the CPU"),
          "a graph would freeze them, so draw on the device or pass them in as a reprise::Value"};
}

[[gnu::cold]] inline Obstacle other_device_obstacle(std::string_view op, c10::Device used,
                                                    c10::Device captured) {
  return {Errc::work_outside_capture,
          c10::str(op, " uses a tensor on ", used, " but the graph is captured on ", captured),
          "keep the body on one device"};
}

[[gnu::cold]] inline Obstacle broken_capture(std::string_view detail) {
  return {Errc::capture_failed,
          "the capture was broken by a call that CUDA forbids while it runs, such as synchronizing "
          "the device in any thread, or cudaMalloc in the body",
          c10::str("avoid that call and capture again (", detail, ")")};
}

/// The cause behind `thrown`, which came out of a body under capture. `breaker` is the step during
/// which the capture became `invalidated`, if there was one.
[[gnu::cold]] inline Obstacle explain_capture_failure(const Obstacle& thrown,
                                                      const std::optional<Obstacle>& breaker,
                                                      bool invalidated) {
  const std::string text = thrown.error().message();
  if (has_any_of(text, {"legacy stream", "uncaptured work"})) {
    return {
        Errc::work_outside_capture,
        "the body uses a stream that was not forked from the capture, such as the default stream",
        "use the current stream or a reprise::StreamScope (" + text + ")"};
  }
  const bool forbidden = has_any_of(text, {"not permitted when stream is capturing"});
  if (breaker && (forbidden || !has_any_of(text, {"previous error during capture"})))
    return *breaker;
  if (has_any_of(text, {"get_offset", "set_offset"}) && has_any_of(text, {"capture"})) {
    return {Errc::capture_failed,
            "the body calls a generator's get_offset or set_offset, which libtorch forbids in a "
            "capture",
            "use get_state and set_state"};
  }
  if (forbidden) return sync_obstacle("a call in the body, outside any operator,");
  return invalidated && has_any_of(text, {"captur"}) ? broken_capture(text) : thrown;
}

/// Whether a capture failed as the body draws from the default generator outside any operator.
inline bool is_raw_draw(const Exception& thrown) {
  return has_any_of(thrown.what(), {"generator not in capture mode"});
}

/// Obstacles that show only once a run on `device` is over, and it is known what outlived it.
[[gnu::cold]] inline std::vector<Obstacle> obstacles_after(const Record& record,
                                                           c10::Device device) {
  std::vector<Obstacle> found;
  for (const Buffer& buffer : record.buffers) {
    if (buffer.origin != Origin::outside || !buffer.used || device.is_cpu()) continue;
    if (buffer.rnn_dropout) continue;
    const bool gone = buffer.storage.expired();
    if (!buffer.device.is_cpu()) {
      if (!gone || buffer.borrowed || buffer.range.empty()) continue;
      found.push_back(
          {Errc::host_value_changes, "the body drops an outside " + buffer.describe(),
           "a graph would go on using its address, so update state in place "
           "(h.copy_(f(h)), not h = f(h)) or pass it in as a reprise::Value or tensor"});
    } else if (!gone && buffer.written_by_host) {
      found.push_back({Errc::host_tensor,
                       c10::str(buffer.writer, " writes to an outside ", buffer.describe()),
                       "a graph repeats no host work, so keep that tensor on the device"});
    } else if (!gone) {
      std::size_t bytes = 0;
      for (const Range& range : buffer.read_by_host) bytes += range.size();
      if (bytes <= host_constant_limit) continue;
      found.push_back({Errc::host_tensor, "the host reads an outside " + buffer.describe(),
                       "a graph would freeze its values, so move it to the device"});
    }
  }
  return found;
}

inline bool is_among(const std::vector<WeakStorage>& storages, const Buffer& buffer) {
  return std::find(storages.begin(), storages.end(), buffer.storage) != storages.end();
}

/// What only the `first` run did, which a rollback then gets wrong. `made` is all that the runs
/// allocated and left behind.
[[gnu::cold]] inline std::optional<Error> first_run_effect(const Record& first, const Record& last,
                                                           const std::vector<WeakStorage>& made) {
  const auto& later = last.buffers;
  for (const Buffer& buffer : later) {
    if (buffer.origin == Origin::outside && buffer.written() && !buffer.scratch &&
        !buffer.rnn_dropout && is_among(made, buffer)) {
      return make_error(Errc::invalid_state, "the body's first run made state that ", buffer.writer,
                        " then updates (a ", buffer.describe(),
                        "); it cannot be rolled back and keeps the values of that run, so make it "
                        "before capturing, with one eager call, say, or use reprise::graphed");
    }
  }
  for (const Buffer& buffer : first.buffers) {
    if (buffer.origin != Origin::outside || !buffer.written() || buffer.storage.expired()) continue;
    const auto again = [&](const Buffer& other) {
      return other.id() == buffer.id() && other.written();
    };
    if (std::any_of(later.begin(), later.end(), again)) continue;
    return make_error(Errc::invalid_state, "only the body's first run calls ", buffer.writer,
                      " on an outside ", buffer.describe(),
                      "; that was rolled back and will not happen again, so do it before "
                      "capturing, or use reprise::graphed");
  }
  return std::nullopt;
}

}  // namespace reprise::detail
