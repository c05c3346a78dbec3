#pragma once

// CUDA graphs made without `reprise::capture`, to test what lies beneath it.

#include "reprise/core/config.hpp"

#if REPRISE_HAS_CUDA
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <stdexcept>
#include <string>

#include "reprise/cuda/graph.hpp"
#include "reprise/replay/staging.hpp"

namespace test {

inline const reprise::detail::CopyKernels& copy_kernels() {
  return reprise::detail::CopyKernels::on(c10::cuda::current_device());
}

/// What `enqueue` puts on `stream`, which is made current. It must not make tensors.
template <class F>
reprise::detail::Graph bare_graph(F enqueue,
                                  c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool()) {
  const c10::cuda::CUDAStreamGuard current{stream};
  C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  enqueue(stream.stream());
  cudaGraph_t graph = nullptr;
  C10_CUDA_CHECK(cudaStreamEndCapture(stream, &graph));
  return reprise::detail::Graph{reprise::detail::UniqueGraph{graph}};
}

inline reprise::detail::Graph empty_graph() {
  return bare_graph([](cudaStream_t) {});
}

/// Runs it on the current stream and waits.
inline void launch(const reprise::detail::UniqueExec& exec) {
  C10_CUDA_CHECK(cudaGraphLaunch(exec.get(), c10::cuda::getCurrentCUDAStream()));
  c10::cuda::getCurrentCUDAStream().synchronize();
}

}  // namespace test
#endif
