// A small detector, a kernel compiled at run time and one compiled by nvcc, all in one graph.
#include <ATen/ATen.h>
#include <c10/cuda/CUDAFunctions.h>

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <vector>

#include "nms.hpp"
#include "reprise/kernel.hpp"
#include "reprise/reprise.hpp"

namespace {

constexpr double threshold = 0.5;
constexpr std::int64_t limit = 300;

struct Detections {
  at::Tensor boxes, scores, kept;
};

std::vector<std::int64_t> reference_nms(const at::Tensor& boxes, const at::Tensor& scores) {
  const auto box = boxes.accessor<float, 2>();
  const auto score = scores.accessor<float, 1>();
  const auto shared_area = [&](std::int64_t a, std::int64_t b) {
    double area = 1;
    for (const int axis : {0, 1}) {
      area *= std::max(0.0F, std::min(box[a][axis + 2], box[b][axis + 2]) -
                                 std::max(box[a][axis], box[b][axis]));
    }
    return area;
  };
  std::vector<std::int64_t> order(scores.numel());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return score[a] > score[b]; });

  std::vector<std::int64_t> kept;
  for (const std::int64_t a : order) {
    const auto hides = [&](std::int64_t b) {
      const double shared = shared_area(a, b);
      return shared > threshold * (shared_area(a, a) + shared_area(b, b) - shared);
    };
    if (std::none_of(kept.begin(), kept.end(), hides)) kept.push_back(a);
  }
  kept.resize(limit, -1);
  return kept;
}

int run() {
  at::manual_seed(0);
  const at::Tensor stem = at::randn({16, 3, 4, 4}, at::kCUDA) / 7;
  const at::Tensor head = at::randn({5, 16, 2, 2}, at::kCUDA) / 4;
  // Whole pixels make the areas exact, so the GPU and the reference cannot differ by rounding.
  const auto corners = reprise::or_throw(reprise::Elementwise::compile(R"(centre, size => {
    T middle = floor(256 * sigmoid(centre)), half = floor(24 + 32 * sigmoid(size));
    return middle - half, middle + half;
  })"));

  const auto detect = [&](const at::Tensor& image) {
    const at::Tensor features = at::conv2d(image, stem, {}, 4).relu();
    const at::Tensor cells = at::conv2d(features, head, {}, 2).flatten(2)[0].t();
    const at::Tensor boxes =
        at::cat(reprise::or_throw(corners.all(cells.narrow(1, 0, 2), cells.narrow(1, 2, 2))), 1);
    const at::Tensor scores = cells.select(1, 4).sigmoid();
    return Detections{boxes, scores, nms(boxes, scores, threshold, limit)};
  };
  const auto new_image = [] { return at::randn({1, 3, 256, 256}, at::kCUDA); };
  auto exec = reprise::or_throw(reprise::capture(detect, new_image()));

  for (int image = 0; image < 5; ++image) {
    const Detections found = reprise::or_throw(exec(new_image()));
    const at::Tensor expected = at::tensor(reference_nms(found.boxes.cpu(), found.scores.cpu()));
    if (!found.kept.cpu().equal(expected)) {
      std::cerr << "image " << image << ": the graph and the CPU keep different boxes\n";
      return 1;
    }
    std::cout << "image " << image << ": " << (expected >= 0).sum().item<std::int64_t>() << " of "
              << found.scores.numel() << " boxes kept, as on the CPU\n";
  }
  return 0;
}

}  // namespace

int main() {
  if (c10::cuda::device_count() == 0) {
    std::cout << "skipped: this example needs a CUDA device\n";
    return 77;
  }
  try {
    return run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
