#pragma once

// Reads a kernel node's arguments. The runtime cannot describe a kernel that was launched through
// the driver, so this asks the driver.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

#include "reprise/cuda/driver_api.hpp"

namespace reprise::detail {

/// The values of a kernel node's 8-byte parameters, among which are all its pointers. Nothing if
/// they cannot be read, or if a larger parameter could hide more.
[[nodiscard]] inline std::optional<std::vector<std::uintptr_t>> pointer_arguments(
    cudaGraphNode_t node) {
  static auto* const get_params =
      find_driver_function<CUresult(CUgraphNode, CUDA_KERNEL_NODE_PARAMS_v2*)>(
          "cuGraphKernelNodeGetParams", 12040);
  static auto* const get_info =
      find_driver_function<CUresult(CUfunction, std::size_t, std::size_t*, std::size_t*)>(
          "cuFuncGetParamInfo", 12040);
  CUDA_KERNEL_NODE_PARAMS_v2 params{};
  if (get_params == nullptr || get_info == nullptr || get_params(node, &params) != CUDA_SUCCESS ||
      params.func == nullptr || params.kernelParams == nullptr) {
    return std::nullopt;
  }

  std::vector<std::uintptr_t> values;
  for (std::size_t index = 0;; ++index) {
    std::size_t offset = 0;
    std::size_t size = 0;
    const CUresult status = get_info(params.func, index, &offset, &size);
    // Only this error tells where the parameters end.
    if (status == CUDA_ERROR_INVALID_VALUE && index != 0) return values;
    if (status != CUDA_SUCCESS || size > sizeof(std::uintptr_t)) return std::nullopt;
    if (size == sizeof(std::uintptr_t)) {
      std::memcpy(&values.emplace_back(), params.kernelParams[index], size);
    }
  }
}

}  // namespace reprise::detail
