#pragma once

// The captured run of a body, and what it shows that eager runs could not.

#include <algorithm>
#include <memory>
#include <utility>

#include "reprise/capture/captured_run.hpp"
#include "reprise/trial/warm_up.hpp"

namespace reprise::detail {

/// Runs the body with the capture stream current and capturing, and undoes what ran for real.
[[gnu::cold]] inline Captured capture_body(WarmUp& warm_up, Example example,
                                           const std::shared_ptr<Pool>& pool,
                                           CapturedRunOptions options) {
  options.eager = &warm_up.last().record;
  options.opens_windows = warm_up.opens_windows;
  const auto undo = finally([&] {
    if (auto& gradients = warm_up.state().gradients) gradients->end_run(nullptr);
    warm_up.state().restore();
  });
  CapturedRun run{pool, example, options};
  // The body may ask a generator for its state before it draws.
  for (const auto& [source, distance] : warm_up.last().draws) run.stand_in_for(source);

  const auto refuse = [&](const Obstacle& obstacle) {
    // The eager runs have got through, so something has waited without any sign.
    const Record& record = run.recorder().record();
    const bool is_wait = obstacle.code == Errc::host_sync;
    const bool may_be_wait = obstacle.code == Errc::body_threw && record.has_failed_operator;
    if (!record.obstacles.empty() || !(is_wait || may_be_wait) || is_raw_draw(obstacle))
      throw Refusal{obstacle};
    if (warm_up.allows_waits()) throw NeedsHost{obstacle};
    throw Refusal{is_wait ? refused_break(obstacle) : obstacle};
  };
  Bundled outputs;
  try {
    const auto swap = warm_up.state().swap_default(run, run.recorder());
    outputs = warm_up.body().run(run.inputs(), example.signature.extents);
  } catch (const Exception&) {
    refuse(run.explain(current_obstacle()));
  }
  if (const auto obstacle = run.swallowed()) refuse(*obstacle);
  if (std::ranges::any_of(outputs.tensors,
                          [](const at::Tensor& x) { return x.defined() && x.is_cpu(); }))
    throw NeedsHost{obstacle_of({BreakKind::host_data, 0, "the body's output"})};
  return run.finish(std::move(outputs), warm_up.body().output_paths);
}

}  // namespace reprise::detail
