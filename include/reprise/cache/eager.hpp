#pragma once

#include "reprise/capture/example.hpp"
#include "reprise/replay/executable.hpp"
#include "reprise/replay/fast_forward.hpp"

namespace reprise::detail {

/// The caller's own tensors, with each `Value` on `device`, or with those on the CPU.
inline Tensors eager_inputs(const Flat& in, c10::Device device) {
  if (device_for(in).is_cpu()) device = c10::kCPU;
  Tensors tensors;
  for (const Leaf& leaf : in.leaves) {
    if (leaf.tensor == nullptr && !recording() && is_capturing(device)) {
      raise(Errc::host_value_changes,
            "a Value was passed inside a capture that reprise does not record, which would freeze "
            "it; pass a tensor, or make the outer graph with reprise::capture");
    }
    tensors.push_back(leaf.tensor != nullptr ? *leaf.tensor : number_tensor(leaf, device));
  }
  return tensors;
}

/// Runs the body as the user would. Its first `regions` have run already, and given these.
inline Bundled run_eagerly(Body& body, const Flat& in, c10::Device device,
                           std::vector<Bundled> regions = {}) {
  const auto run = [&] { return body.run(eager_inputs(in, device), in.extents); };
  return regions.empty() ? run()
                         : intercepted(std::make_shared<RepeatedRegions>(std::move(regions)), run);
}

/// Serves a call that has left `graph` without another graph.
inline Bundled finish_eagerly(Executable& graph, const Detour& detour, Body& body, const Flat& in) {
  if (detour.can_resume) return graph.resume(detour, body, in);
  const auto publish = finally([&] { graph.order->join(graph.input.device); });
  return run_eagerly(body, in, graph.input.device, graph.undo(detour, /*miss=*/true));
}

}  // namespace reprise::detail
