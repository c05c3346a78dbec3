#pragma once

// Whether two runs of a body did the same.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// The name of the argument that stands for a pinned buffer, and its contents.
inline constexpr std::string_view pinned_argument = "pinned buffer";
/// That of a CPU tensor which the graph keeps the values of.
inline constexpr std::string_view constant_argument = "CPU tensor";

/// The operators and host values of one run: all that two runs are compared by.
struct Outline {
  std::vector<Step> steps;
  /// The handle of the stream that was current, which an extension's operator may take as a number.
  std::int64_t stream = 0;
};

/// To compare with another call's. Between calls the user may refill a pinned buffer.
[[gnu::cold]] inline Outline outline_of(const Record& record, std::int64_t stream) {
  Outline outline{{}, stream};
  for (const Step& step : record.steps) {
    outline.steps.push_back({.name = step.name,
                             .arguments = step.arguments,
                             .fused = step.fused,
                             .learned = step.learned,
                             .inside = step.inside});
    for (Argument& argument : outline.steps.back().arguments) {
      if (argument.name == pinned_argument) argument.digest = 0;
    }
  }
  return outline;
}

/// Of all that the host has learned at breaks.
inline std::uint64_t learned_in(const std::vector<Step>& steps) {
  std::uint64_t digest = 0;
  for (const Step& step : steps) digest = step.learned == 0 ? digest : mix(digest, step.learned);
  return digest;
}

/// Whether to give up on a body whose runs have differed so often. The first run may set things up,
/// and TorchScript's executor has needed five; but then the last two are not `alike` in length.
inline bool never_settles(std::size_t disagreements, bool alike) {
  return disagreements >= (alike ? 3 : 7);
}

/// Makes `differences` overlook where in `range` an argument lies.
inline void forget_addresses(Record& record, Range range) {
  for (Step& step : record.steps) {
    for (Argument& argument : step.arguments) {
      if (range.overlaps({argument.address, argument.address + 1})) argument.address = 0;
    }
  }
}

/// Every way in which a graph of `first` would not do what `second` did. Each is a `Record` or an
/// `Outline`, and `streams` are the handles that count as equal. Runs may part where the host
/// learns something else at a break.
template <class Run>
[[gnu::cold]] std::vector<Error> differences(const Run& first, const Run& second,
                                             std::pair<std::int64_t, std::int64_t> streams) {
  std::vector<Error> errors;
  const auto add = [&](Error error) {
    if (errors.size() < 16 && std::find(errors.begin(), errors.end(), error) == errors.end()) {
      errors.push_back(std::move(error));
    }
  };
  const auto name_at = [](const Run& record, std::size_t i) -> std::string_view {
    return i < record.steps.size() ? record.steps[i].name : "nothing";
  };
  for (std::size_t i = 0, k = 0; i < first.steps.size() || k < second.steps.size(); ++i, ++k) {
    if (name_at(first, i) != name_at(second, k) ||
        first.steps[i].arguments.size() != second.steps[k].arguments.size()) {
      add(make_error(
          Errc::host_value_changes, "the body's operators change between runs: operator number ", i,
          " was ", name_at(first, i), " and then ", name_at(second, k),
          "; a graph would freeze one branch, so decide on the device with at::where and "
          "a reprise::Value, or use reprise::graphed with its default options, which gives each "
          "branch its own graph"));
      break;
    }
    if (first.steps[i].learned != second.steps[k].learned) break;
    for (std::size_t j = 0; j < first.steps[i].arguments.size(); ++j) {
      const Argument& a = first.steps[i].arguments[j];
      const Argument& b = second.steps[k].arguments[j];
      if (a.digest == b.digest && a.address == b.address) continue;
      if (a.shown.isInt() && b.shown.isInt() &&
          std::pair{a.shown.toInt(), b.shown.toInt()} == streams) {
        continue;
      }
      const std::string subject = c10::str("argument `", a.name, "` of ", first.steps[i].name);
      if (!a.shown.isNone() || !b.shown.isNone()) {
        add(make_error(Errc::host_value_changes, subject, " changes between runs of the body (",
                       a.shown, ", then ", b.shown,
                       "); a graph would freeze it, so pass it in as a reprise::Value, or use "
                       "reprise::graphed with its default options. If one of libtorch's optimizers "
                       "has computed the number, use reprise::Adam or reprise::SGD"));
      } else if (a.address != b.address) {
        add(make_error(Errc::host_value_changes, subject,
                       " lies at another address in each run of the body; a graph would freeze the "
                       "address, so update state in place (h.copy_(f(h)), not h = f(h)) and index "
                       "with a reprise::Value. ",
                       growing_cache_remedy));
      } else if (errors.empty()) {  // Otherwise it merely follows from an earlier difference.
        add(make_error(Errc::host_value_changes, subject,
                       " changes between runs of the body; a graph would freeze it, so keep it the "
                       "same or pass it in as a tensor or a reprise::Value"));
      }
    }
    // A clause is compared where both have run it.
    if (first.steps[i].inside == 0 || second.steps[k].inside == 0) {
      i += first.steps[i].inside;
      k += second.steps[k].inside;
    }
  }
  return errors;
}

inline std::vector<Error> differences(const Outline& first, const Outline& second) {
  return differences(first, second, {first.stream, second.stream});
}

}  // namespace reprise::detail
