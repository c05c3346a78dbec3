#pragma once

// A product by cuBLASLt or a convolution by cuDNN, with a choice of algorithm, and in the
// layouts that the optimizer has chosen.

#include <ATen/ATen.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/cuda/stream_capture.hpp"
#include "reprise/optimize/blas_lt.hpp"
#include "reprise/optimize/convolution.hpp"

namespace reprise::detail {

class LibraryCall {
 public:
  /// `memory` is a `Group` or a `Rehearsal`, which tells where each tensor is.
  template <class Memory>
  [[gnu::cold]] LibraryCall(const LibraryForm& form, c10::Device device, Memory& memory)
      : device_(device) {
    Call call = *form.call;
    Strided out = form.out;
    for (CallArgument& argument : call.arguments) {
      for (Strided& tensor : argument.tensors) tensor.address = memory.address_of(tensor);
    }
    out.address = memory.address_of(out);
    if (is_convolution(call)) {
      convolution_.emplace(call, out, device);
    } else {
      product_.emplace(call, out, form.activation);
    }
  }

  /// Those worth timing, with the library's own choice first.
  [[gnu::cold]] std::vector<Algorithm> algorithms(std::size_t most) {
    constexpr std::size_t workspace = std::size_t{32} << 20U;
    std::vector<Algorithm> found =
        product_ ? product_->algorithms(workspace) : convolution_->algorithms(most);
    found.resize(std::min(found.size(), most));
    return found;
  }

  void enqueue(const Algorithm& algorithm) {
    product_ ? product_->enqueue(algorithm) : convolution_->enqueue(algorithm);
  }

  /// The call as a graph. Its workspaces come from `pool`, and are added to `writes`.
  [[gnu::cold]] UniqueGraph captured(const Algorithm& algorithm, ScratchPool& pool,
                                     std::vector<Range>& writes) {
    if (convolution_) convolution_->prepare(algorithm);
    const c10::cuda::CUDAStream stream = capture_stream();
    const c10::cuda::CUDAStreamGuard on_stream{stream};
    const AllocationListener listener{[&](const BlockEvent& event) {
      if (event.allocated && event.stream == stream.stream()) writes.push_back(event.block);
    }};
    cudaGraph_t graph = nullptr;
    check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed),
               "capture a library's call");
    const Result<void> enqueued =
        attempt(Errc::capture_failed, "capturing a library's call failed",
                [&] { pool.with(device_.index(), [&] { enqueue(algorithm); }); });
    const cudaError_t status = cudaStreamEndCapture(stream, &graph);
    UniqueGraph owned{graph};
    check_cuda(status, "capture a library's call");
    or_throw(enqueued);
    return owned;
  }

 private:
  c10::Device device_;
  std::optional<LtProduct> product_;
  std::optional<CudnnConvolution> convolution_;
};

}  // namespace reprise::detail
