#pragma once

#include <memory>

#include "reprise/replay/cuda_executable.hpp"

namespace reprise::detail {

/// Gives `graph` to an owner who may drop it at any time, on any thread.
inline std::shared_ptr<Executable> publish(std::unique_ptr<CudaExecutable> graph) {
  graph->order->drain();
  return {graph.release(), [](CudaExecutable* dropped) {
            // Another thread may be capturing in CUDA's global mode, unknown to reprise.
            bool possible = true;
            quietly([&] {
              // Even if freeing has to wait: the caller may now free memory that the graph uses.
              const RelaxedCaptureMode relaxed;
              if (dropped->order->can_drain()) dropped->order->drain();
              possible = !inside_capture(dropped->input.device) && dropped->order->can_drain();
            });
            CaptureLock::when_idle(
                [dropped] {
                  const RelaxedCaptureMode relaxed;
                  delete dropped;
                },
                possible);
          }};
}

}  // namespace reprise::detail
