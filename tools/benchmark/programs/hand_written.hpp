// The best that an expert gets from at::cuda::CUDAGraph.
#pragma once

#include <ATen/cuda/CUDAGraph.h>

#include "harness.hpp"

namespace bench {

/// Warmed up on the caller's stream, so that the process keeps launching on that one alone. A call
/// copies the inputs in, replays, and clones each output.
class HandWritten {
 public:
  /// Graphs that may run at once need a `capture_stream` each, which decides cuBLAS's workspace.
  HandWritten(const Body& body, const Tensors& example,
              c10::cuda::CUDAStream capture_stream = usual_stream()) {
    for (const auto& tensor : example) inputs_.push_back(tensor.detach().clone());
    for (int i = 0; i < 3; ++i) body(inputs_);
    synchronize();
    {
      const c10::cuda::CUDAStreamGuard guard{capture_stream};
      graph_.capture_begin();
      outputs_ = body(inputs_);
      graph_.capture_end();
      synchronize();
    }
    if (example.size() < 2) return;
    const auto us = medians({[&] { copy_in(example, false); }, [&] { copy_in(example, true); }},
                            Timing::latency, 0.02);
    together_ = us[1] < us[0];
  }

  Tensors operator()(const Tensors& inputs) {
    copy_in(inputs, together_);
    return replay();
  }

  /// Copies inputs from pinned memory on the current stream; the host does not wait.
  void upload(const Tensors& inputs) const {
    for (size_t i = 0; i < inputs.size(); ++i) inputs_[i].copy_(inputs[i], /*non_blocking=*/true);
  }

  Tensors replay() {
    graph_.replay();
    Tensors results;
    results.reserve(outputs_.size());
    for (const auto& output : outputs_) results.push_back(output.clone());
    return results;
  }

  at::cuda::CUDAGraph& graph() { return graph_; }
  [[nodiscard]] const Tensors& inputs() const { return inputs_; }
  [[nodiscard]] const Tensors& outputs() const { return outputs_; }

 private:
  static c10::cuda::CUDAStream usual_stream() {
    static const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
    return stream;
  }

  void copy_in(const Tensors& inputs, bool together) const {
    if (together) return at::_foreach_copy_(inputs_, inputs);
    for (size_t i = 0; i < inputs.size(); ++i) inputs_[i].copy_(inputs[i]);
  }

  at::cuda::CUDAGraph graph_;
  Tensors inputs_, outputs_;
  bool together_ = false;  ///< One `_foreach_copy_` was timed faster than a `copy_` for each input.
};

/// Lets a `Body` own a callable that cannot be copied.
template <class F>
Body sharing(std::shared_ptr<F> callable) {
  return [callable = std::move(callable)](const Tensors& in) { return (*callable)(in); };
}

}  // namespace bench
