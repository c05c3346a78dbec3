#pragma once

#include <utility>
#include <vector>

#include "reprise/graph/entry_points.hpp"
#include "reprise/graph/graph_exec.hpp"

namespace reprise {

/// Warms `body` up on `example`, captures it, tunes the graph and compares replays with an eager
/// run. The body runs several times; its effects on tensors and generators are undone. The host
/// waits, and so do other threads that capture. Gives a `Result<GraphExec<In, Out>>`.
template <class In, class F>
[[nodiscard]] auto capture(F body, const In& example, CaptureOptions options = {}) {
  if constexpr (detail::require_body<F, In>()) {
    using Graph = GraphExec<In, detail::OutputOf<F, In>>;
    return detail::attempt(Errc::capture_failed, "the capture failed", [&] {
      return Graph{detail::make_exec(detail::make_body<In>(std::move(body)),
                                     detail::flat_of(example), std::move(options))};
    });
  } else {
    return Result<void>{};
  }
}

/// Every obstacle to capturing `body` with `options`; none means that `capture` will succeed. With
/// `Breaks::allow` the breaks are not among them. It runs the body and undoes its effects, as
/// `capture` does. For a body that stays on the CPU the answer is approximate.
template <class In, class F>
[[nodiscard]] std::vector<Error> check(F body, const In& example, CaptureOptions options = {}) {
  if constexpr (detail::require_body<F, In>()) {
    const auto flat = detail::attempt(Errc::invalid_argument, "the check failed",
                                      [&] { return detail::flat_of(example); });
    if (!flat) return {flat.error()};
    return detail::find_obstacles(*detail::make_body<In>(std::move(body)), *flat,
                                  std::move(options));
  } else {
    return {};
  }
}

}  // namespace reprise
