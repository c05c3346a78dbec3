#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

/// Non-maximum suppression. `boxes` is [n, 4] as left, top, right, bottom and `scores` is [n], both
/// float32 on a GPU. Gives the indices of the boxes kept, best first, padded with -1 to `limit`.
/// The size of the result does not depend on the data, so the host never waits and a graph can
/// hold the call.
at::Tensor nms(const at::Tensor& boxes, const at::Tensor& scores, double threshold,
               std::int64_t limit);
