// Precompiled once for all tests, examples and benchmarks. It leaves reprise's own headers out,
// so that editing them does not rebuild it.

#include <torch/script.h>
#include <torch/torch.h>

#if REPRISE_HAS_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif
