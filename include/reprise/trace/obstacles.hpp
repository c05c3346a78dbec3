#pragma once

// The rules that say what a graph cannot repeat.

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "reprise/trace/differences.hpp"
#include "reprise/trace/flow_obstacles.hpp"
#include "reprise/trace/substitutes.hpp"

namespace reprise::detail {

/// The most bytes of one CPU tensor that a graph remembers and compares on each call.
inline constexpr std::size_t host_constant_limit = 4096;

/// How the message for a body that launches nothing begins.
inline constexpr std::string_view empty_graph = "the graph is empty";

/// `subject` names the operator.
[[gnu::cold]] inline Obstacle sync_obstacle(std::string_view subject) {
  return {Errc::host_sync, c10::str(subject, " makes the host wait for a value from the device"),
          std::string{substitute_for(subject)}};
}

/// For a wait that `Breaks::allow` would take.
[[gnu::cold]] inline Obstacle refused_break(Obstacle wait) {
  wait.remedy += "; or allow it as a break, with Breaks::allow or reprise::graphed";
  return wait;
}

/// Why no graph can hold a break.
[[gnu::cold]] inline Obstacle obstacle_of(const RecordedBreak& found) {
  Obstacle obstacle = sync_obstacle(found.subject);
  if (found.kind == BreakKind::host_data) {
    obstacle = {Errc::host_tensor, found.subject + " has a CPU tensor that may change",
                "keep it on the device, or make the graph with reprise::capture"};
  } else if (found.kind == BreakKind::region) {
    obstacle = {
        Errc::invalid_state, "reprise::eagerly is called where no warm-up has seen it",
        "call it in each run of a body, and make the graph with reprise::capture or graphed"};
  }
  obstacle.site = found.site;
  return obstacle;
}

/// What stands against serving calls like the eager run of `record`, where `waits` are allowed or
/// not. A body whose breaks are all allowed is followed, and so may do what no snapshot could.
[[gnu::cold]] inline std::vector<Obstacle> obstacles_of(const Record& record, bool waits) {
  std::vector<Obstacle> found;
  for (const RecordedBreak& each : record.breaks) {
    if (each.kind == BreakKind::wait && !waits) found.push_back(refused_break(obstacle_of(each)));
  }
  if (!found.empty() || record.breaks.empty())
    found.insert(found.end(), record.obstacles.begin(), record.obstacles.end());
  return found;
}

/// Whether the host has read more of an outside CPU tensor than a graph can compare in each call.
inline bool is_too_large_to_watch(const Buffer& buffer) {
  std::size_t bytes = 0;
  for (const Range& range : buffer.read_by_host) bytes += range.size();
  return bytes > host_constant_limit && !buffer.storage.expired();
}

[[gnu::cold]] inline Obstacle host_random_obstacle(std::string_view op) {
  return {Errc::host_value_changes, c10::str(op, " draws random numbers on the CPU"),
          "a graph would freeze them, so draw them on the device, or pass them in as a tensor or a "
          "reprise::Value"};
}

[[gnu::cold]] inline Obstacle other_device_obstacle(std::string_view op, c10::Device used,
                                                    c10::Device captured) {
  return {Errc::work_outside_capture,
          c10::str(op, " uses a tensor on ", used, " but the graph is captured on ", captured),
          "keep the body on one device"};
}

/// In a graph, libtorch would hand the device a pointer to the host's memory.
[[gnu::cold]] inline Obstacle eager_seeds_obstacle(std::string_view op) {
  return {Errc::host_tensor,
          c10::str(op,
                   " has to repeat the dropout of a forward pass that ran outside the graph, "
                   "whose seed is on the CPU"),
          "move that forward pass into the body, or use reprise::graphed without a snapshot"};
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
inline bool is_raw_draw(const Obstacle& thrown) {
  return has_any_of(thrown.error().message(), {"generator not in capture mode"});
}

/// Obstacles that show only once a run on `device` is over, and it is known what outlived it.
[[gnu::cold]] inline std::vector<Obstacle> obstacles_after(const Record& record,
                                                           c10::Device device) {
  std::vector<Obstacle> found;
  if (!record.torn.empty()) found.push_back(exception_leaves(record.torn));
  for (const Buffer& buffer : record.buffers) {
    if (buffer.origin != Origin::outside || !buffer.used || device.is_cpu()) continue;
    if (buffer.rnn_dropout) continue;
    const bool gone = buffer.storage.expired();
    if (!buffer.device.is_cpu()) {
      if (!gone || buffer.borrowed || buffer.range.empty()) continue;
      found.push_back(
          {Errc::host_value_changes, "the body drops an outside " + buffer.describe(),
           c10::str("a graph would go on using its address, so update state in place "
                    "(h.copy_(f(h)), not h = f(h)) or pass it in as a reprise::Value or tensor. ",
                    growing_cache_remedy)});
    } else if (!gone && buffer.written_by_host) {
      found.push_back({Errc::host_tensor,
                       c10::str(buffer.writer, " writes to an outside ", buffer.describe()),
                       "a graph repeats no host work, so keep that tensor on the device"});
    } else if (is_too_large_to_watch(buffer)) {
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
                        "with one eager call before the capture, or use reprise::graphed");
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
