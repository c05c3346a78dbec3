#pragma once

#include <memory>

#include "reprise/core/teardown.hpp"
#include "reprise/replay/cuda_executable.hpp"

namespace reprise::detail {

/// Gives `graph` to an owner who may drop it at any time, on any thread.
inline std::shared_ptr<Executable> publish(std::unique_ptr<CudaExecutable> graph) {
  graph->order->drain();
  Teardown::watch_process();
  return {graph.release(), [](CudaExecutable* dropped) {
            if (Teardown::of_process()) return;  // The driver takes back all that a process holds.
            // A thread that is ending leaves the freeing to the next capture or destruction.
            bool possible = !Teardown::of_thread();
            quietly([&] {
              // Even if freeing has to wait: the caller may now free memory that the graph uses.
              // Another thread may be capturing in CUDA's global mode, unknown to reprise.
              const RelaxedCaptureMode relaxed;
              if (dropped->order->can_drain()) dropped->order->drain();
              possible =
                  possible && !inside_capture(dropped->input.device) && dropped->order->can_drain();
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
