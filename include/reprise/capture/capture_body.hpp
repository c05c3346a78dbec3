#pragma once

// The captured run of a body, and what it shows that eager runs could not.

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "reprise/capture/captured_run.hpp"
#include "reprise/capture/warm_up.hpp"

namespace reprise::detail {

/// An operator has waited without any sign that the recorder knows. It could be a break.
struct HiddenWait : Refusal {
  HiddenWait(Obstacle cause, std::string_view op) : Refusal(std::move(cause)), name(op) {}
  std::string_view name;
};

/// If the run has `thrown` since it read a host slot through a pointer, has that guarded from now
/// on and tells so, or refuses the body.
[[gnu::cold]] inline bool expose(const Exception& thrown, const Record& record,
                                 const Signature& input, Allowances& allowances) {
  const std::size_t at = std::string_view{thrown.what()}.find(sealed_message);
  if (at == std::string_view::npos) return false;
  const std::size_t index = std::strtoul(thrown.what() + at + sealed_message.size(), nullptr, 10);
  if (index >= record.hosts.size() || record.hosts[index].exposed) return false;
  const HostSlot& slot = record.hosts[index];
  const std::string name = slot.input ? input.name(*slot.input) : "the result of " + slot.origin;
  if (const auto obstacle = exposure_obstacle(slot, name, allowances.waits))
    throw Refusal{*obstacle};
  allowances.exposed.push_back(index);
  return true;
}

/// Runs the body with the capture stream current and capturing, and undoes what ran for real.
[[gnu::cold]] inline Captured capture_body(WarmUp& warm_up, Example example,
                                           const std::shared_ptr<Pool>& pool,
                                           CapturedRunOptions options) {
  options.script = &warm_up.last().record;
  for (;;) {
    const auto undo = finally([&] {
      if (auto& gradients = warm_up.state().gradients) gradients->end_run(nullptr);
      warm_up.state().restore();
    });
    options.allowances = warm_up.allowances;
    CapturedRun run{pool, example, options};
    // The body may ask a generator for its state before it draws.
    for (const auto& [source, distance] : warm_up.last().draws) run.stand_in_for(source);
    const Record& record = run.recorder().record();
    const auto refuse = [&](const Obstacle& obstacle) {
      const bool may_wait = obstacle.code == Errc::host_sync || obstacle.code == Errc::body_threw;
      if (!may_wait || record.failed.empty() || !record.obstacles.empty()) throw Refusal{obstacle};
      if (warm_up.allowances.waits) throw HiddenWait{obstacle, record.failed};
      throw Refusal{obstacle.code == Errc::host_sync ? refused_break(obstacle) : obstacle};
    };
    Bundled outputs;
    try {
      const auto swap = warm_up.state().swap_default(run, run.recorder());
      outputs = warm_up.body().run(run.inputs(), example.signature.extents);
    } catch (const Exception& thrown) {
      if (expose(thrown, record, example.signature, warm_up.allowances)) continue;
      refuse(run.explain(current_obstacle()));
    }
    if (const auto obstacle = run.swallowed()) refuse(*obstacle);
    return run.finish(std::move(outputs), warm_up.body().output_paths);
  }
}

}  // namespace reprise::detail
