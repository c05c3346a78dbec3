#pragma once

// A product by cuBLASLt or a convolution by cuDNN, with the algorithm that is timed fastest, and in
// the layouts that the optimizer has chosen.

#include <ATen/ATen.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/cuda/cudnn_thread.hpp"
#include "reprise/cuda/stopwatch.hpp"
#include "reprise/cuda/stream_capture.hpp"
#include "reprise/optimize/blas_lt.hpp"
#include "reprise/optimize/rehearsal.hpp"

namespace reprise::detail {

struct Algorithm {
  LtAlgorithm product{};
  /// libtorch may time cuDNN's choices, if reprise has not made that convolution before.
  bool searches = false;
};

class LibraryCall {
 public:
  /// On the memory of `rehearsal`, or without one on the graph's.
  [[gnu::cold]] LibraryCall(const LibraryForm& form, c10::Device device,
                            Rehearsal* rehearsal = nullptr)
      : call_(*form.call), out_(form.out), device_(device) {
    if (rehearsal != nullptr) {
      for (CallArgument& argument : call_.arguments) {
        for (Strided& tensor : argument.tensors) tensor.address = rehearsal->address_of(tensor);
      }
      out_.address = rehearsal->address_of(out_);
    }
    if (!is_convolution(call_)) product_.emplace(call_, out_, form.activation);
  }

  /// With its microseconds. Unless it `searches`, the library's first choice. The host waits.
  [[gnu::cold]] std::optional<std::pair<double, Algorithm>> fastest(bool searches) {
    constexpr std::size_t workspace = std::size_t{32} << 20U;
    std::vector<Algorithm> algorithms{{.searches = searches}};
    if (product_) {
      algorithms.clear();
      for (const auto& found : product_->algorithms(workspace)) algorithms.push_back({found});
    }
    std::optional<std::pair<double, Algorithm>> best;
    for (const Algorithm& algorithm : algorithms) {
      double time = 0;
      on_its_thread([&] { time = device_time([&] { launch(algorithm); }); });
      if (!best || time < best->first) best = {time, algorithm};
      if (!searches) break;
    }
    return best;
  }

  void enqueue(const Algorithm& algorithm) {
    on_its_thread([&] { launch(algorithm); });
  }

  /// The call as a graph. Its workspaces come from `pool`, and are added to `writes`.
  [[gnu::cold]] UniqueGraph captured(const Algorithm& algorithm, ScratchPool& pool,
                                     std::vector<Range>& writes) {
    const c10::cuda::CUDAStream stream = capture_stream();
    const c10::cuda::CUDAStreamGuard on_stream{stream};
    const AllocationListener listener{[&](const BlockEvent& event) {
      if (event.allocated && event.stream == stream.stream()) writes.push_back(event.block);
    }};
    cudaGraph_t graph = nullptr;
    check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed),
               "capture a library's call");
    const Result<void> enqueued = attempt(
        Errc::capture_failed, "capturing a library's call failed",
        [&] { on_its_thread([&] { pool.with(device_.index(), [&] { launch(algorithm); }); }); });
    const cudaError_t status = cudaStreamEndCapture(stream, &graph);
    UniqueGraph owned{graph};
    check_cuda(status, "capture a library's call");
    or_throw(enqueued);
    return owned;
  }

 private:
  void on_its_thread(c10::function_ref<void()> work) const {
    product_ ? work() : CudnnThread::run(work);
  }

  void launch(const Algorithm& algorithm) {
    if (product_) return product_->enqueue(algorithm.product);
    const auto tensor = [&](const Strided& of) { return of.tensor_at(of.address, device_); };
    const auto sizes = [&](std::string_view name) { return call_.find(name)->host.toDimVector(); };
    const c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
    at::Tensor out = tensor(out_);
    at::cudnn_convolution_out(out, tensor(call_.arguments[0].tensors[0]),
                              tensor(call_.arguments[1].tensors[0]), sizes("padding"),
                              sizes("stride"), sizes("dilation"),
                              call_.find("groups")->host.toInt(), algorithm.searches,
                              /*deterministic=*/true, call_.tf32);
  }

  Call call_;
  Strided out_;
  c10::Device device_;
  std::optional<LtProduct> product_;
};

}  // namespace reprise::detail
