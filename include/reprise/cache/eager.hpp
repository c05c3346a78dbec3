#pragma once

#include "reprise/replay/executable.hpp"
#include "reprise/trial/example.hpp"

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

/// Runs the body as the user would.
inline Bundled run_eagerly(Body& body, const Flat& in, c10::Device device) {
  return body.run(eager_inputs(in, device), in.extents);
}

}  // namespace reprise::detail
