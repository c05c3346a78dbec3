#pragma once

// Has the driver encode the tensor maps among a kernel's parameters.

#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "reprise/codegen/launch.hpp"
#include "reprise/cuda/driver_api.hpp"
#include "reprise/torch/extent.hpp"

namespace reprise::detail {

inline CUtensorMap encoded_map(const TensorMap& map) {
  const std::vector<cuuint64_t> sizes(map.sizes.begin(), map.sizes.end());
  const std::vector<cuuint64_t> strides(map.strides.begin() + 1, map.strides.end());
  const std::vector<cuuint32_t> box(map.box.begin(), map.box.end());
  const auto rank = static_cast<cuuint32_t>(sizes.size());
  // Floats are rounded to TF32 on their way. The tensor cores would only cut their last bits off.
  const CUtensorMapDataType dtype =
      map.dtype == at::kFloat ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const CUtensorMapSwizzle swizzle = box[0] * c10::elementSize(map.dtype) == 128
                                         ? CU_TENSOR_MAP_SWIZZLE_128B
                                         : CU_TENSOR_MAP_SWIZZLE_64B;
  std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
  CUtensorMap result{};
  if (map.windows) {
    std::ranges::copy(map.windows->stride, steps.begin() + 1);
    driver().encode_windows("describe an image to the tensor memory accelerator", &result, dtype,
                            rank, pointer_to(map.address), sizes.data(), strides.data(),
                            map.windows->lower.data(), map.windows->upper.data(), box[0], box[1],
                            steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  } else {
    driver().encode_boxes("describe a matrix to the tensor memory accelerator", &result, dtype,
                          rank, pointer_to(map.address), sizes.data(), strides.data(), box.data(),
                          steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }
  return result;
}

inline FusedLaunch with_encoded_maps(FusedLaunch launch) {
  static_assert(sizeof(CUtensorMap) == TensorMap::words * sizeof(std::uint64_t));
  for (const TensorMap& map : launch.maps) {
    const CUtensorMap bytes = encoded_map(map);
    std::memcpy(&launch.words.at(map.word), &bytes, sizeof bytes);
  }
  return launch;
}

}  // namespace reprise::detail
