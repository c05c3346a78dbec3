#pragma once

// Convolutions by cuDNN, with a choice of algorithm. libtorch can time cuDNN's algorithms too, but
// it does not tell which has won, so no later process could have the same bits.

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "reprise/cuda/cudnn.hpp"
#include "reprise/program/library_form.hpp"

namespace reprise::detail {

/// Use it under the `CaptureLock`. The nodes that it adds to a graph may outlive it.
class CudnnConvolution {
 public:
  /// `call` is a convolution, or its backward form for one gradient. The layout of `out` decides,
  /// unless that is the gradient of a weight. Tensors with another one are copied in each call.
  [[gnu::cold]] CudnnConvolution(const Call& call, const Strided& out, c10::Device device)
      : result_(is_backward_convolution(call) ? gradient_of(call) : 2), may_use_tf32_(call.tf32) {
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      // The backward form takes the gradient of the output first.
      const std::size_t position = result_ == 2 ? i : (i + 1) % 3;
      tensors_.at(i) = (i == result_ ? out : call.arguments[position].tensors[0]).tensor_on(device);
    }
    format_ = tensors_.at(result_ == 1 ? 2 : result_).suggest_memory_format();
    using enum cudnn::Attribute;
    constexpr int heuristic_mode = 0;
    constexpr std::int64_t most_configurations = 32;
    configurations_ =
        Descriptor{Kind::heuristics}
            .set(heuristics_graph, Descriptor{Kind::graph}
                                       .set(graph_handle, Type::handle, cudnn::handle())
                                       .set(operations, operation_of(call))
                                       .finish())
            .set(heuristics_mode, Type::heuristics_mode, heuristic_mode)
            .finish()
            .parts(heuristics_results, Kind::configuration, most_configurations);
  }

  /// The first few in cuDNN's ranking that give the same bits each time, and need no compiler. An
  /// algorithm's id is its rank, which the card and the release of cuDNN decide.
  [[gnu::cold]] std::vector<Algorithm> algorithms(std::size_t most) {
    std::vector<Algorithm> found;
    for (std::size_t rank = 0; rank < configurations_.size() && found.size() < most; ++rank) {
      // The ranking also has configurations that do not support this convolution.
      quietly([&] {
        if (!is_suitable(configurations_[rank])) return;
        const auto workspace =
            plan(rank).values<std::int64_t>(cudnn::Attribute::plan_workspace, Type::int64, 1);
        found.push_back({{rank}, static_cast<std::size_t>(workspace.at(0))});
      });
    }
    return found;
  }

  /// Does what `enqueue` cannot do during a stream capture.
  void prepare(const Algorithm& algorithm) { (void)plan(algorithm.id[0]); }

  /// On the current stream, with a workspace from libtorch's allocator.
  void enqueue(const Algorithm& algorithm) {
    using enum cudnn::Attribute;
    std::array<at::Tensor, 3> dense = tensors_;
    for (std::size_t i = 0; i < dense.size(); ++i) {
      at::Tensor& tensor = dense.at(i);
      if (tensor.is_contiguous(format_)) continue;
      tensor = i == result_ ? at::empty_like(tensor, format_) : tensor.contiguous(format_);
    }
    const c10::DataPtr scratch =
        c10::cuda::CUDACachingAllocator::get()->allocate(algorithm.workspace);
    const std::array<void*, 3> pointers{dense[0].data_ptr(), dense[1].data_ptr(),
                                        dense[2].data_ptr()};
    const Descriptor memory = Descriptor{Kind::addresses}
                                  .set(ids, {0, 1, 2})
                                  .set(addresses, Type::pointer, pointers, pointers.size())
                                  .set(workspace, Type::pointer, scratch.get())
                                  .finish();
    const Descriptor& chosen = plan(algorithm.id[0]);
    cudnn::call("cudnnBackendExecute", cudnn::handle(), chosen.get(), memory.get());
    if (!dense.at(result_).is_same(tensors_.at(result_)))
      tensors_.at(result_).copy_(dense.at(result_));
  }

 private:
  using Descriptor = cudnn::Descriptor;
  using Kind = cudnn::Kind;
  using Type = cudnn::Type;

  [[nodiscard]] bool is_wide() const { return tensors_[2].scalar_type() == at::kDouble; }

  static int code_of(at::ScalarType dtype) {
    const std::map<at::ScalarType, int> codes{
        {at::kFloat, 0}, {at::kDouble, 1}, {at::kHalf, 2}, {at::kBFloat16, 9}};
    return codes.at(dtype);
  }

  /// Even a dimension of size 1 gets the stride of its layout, since cuDNN reads that off them.
  [[nodiscard]] Descriptor describe(std::int64_t index) const {
    using enum cudnn::Attribute;
    const at::Tensor& tensor = tensors_.at(index);
    const at::TensorBase dense =
        at::detail::empty_meta(tensor.sizes(), tensor.scalar_type(), format_);
    const std::uintptr_t starts =
        (tensor.is_contiguous(format_) ? address_of(tensor.const_data_ptr()) : 0) | 16U;
    return Descriptor{Kind::tensor}
        .set(id, {index})
        .set(dtype, Type::dtype, code_of(tensor.scalar_type()))
        .set(sizes, dense.sizes())
        .set(strides, dense.strides())
        .set(alignment, {static_cast<std::int64_t>(starts & -starts)})
        .finish();
  }

  [[nodiscard]] Descriptor operation_of(const Call& call) const {
    using enum cudnn::Attribute;
    constexpr int cross_correlation = 1;
    const auto numbers = [&](std::string_view name) {
      const Window::Pair pair = Window::pair_of(call, name, {});
      return at::DimVector(pair.begin(), pair.end());
    };
    const auto own = [&](cudnn::Attribute forward) {
      return cudnn::Attribute{static_cast<int>(forward) + std::array{6, 12, 0}.at(result_)};
    };
    Descriptor operation{std::array{Kind::input_gradient_operation, Kind::weight_gradient_operation,
                                    Kind::forward_operation}
                             .at(result_)};
    operation.set(own(input), describe(0))
        .set(own(weight), describe(1))
        .set(own(output), describe(2));
    operation.set(
        own(convolution),
        Descriptor{Kind::convolution}
            .set(compute_dtype, Type::dtype, code_of(is_wide() ? at::kDouble : at::kFloat))
            .set(convolution_mode, Type::convolution_mode, cross_correlation)
            .set(spatial_dimensions, {tensors_[2].dim() - 2})
            .set(padding_before, numbers("padding"))
            .set(padding_after, numbers("padding"))
            .set(dilations, numbers("dilation"))
            .set(window_strides, numbers("stride"))
            .finish());
    if (is_wide())
      return operation.set(own(alpha), Type::float64, 1.0)
          .set(own(beta), Type::float64, 0.0)
          .finish();
    return operation.set(own(alpha), Type::float32, 1.0F)
        .set(own(beta), Type::float32, 0.0F)
        .finish();
  }

  [[nodiscard]] bool is_suitable(const Descriptor& configuration) const {
    constexpr int uses_tensor_cores = 0;
    constexpr int narrows_inputs = 1;
    constexpr int varies = 4;
    constexpr int compiles = 0;
    const Descriptor engine = configuration.parts(cudnn::Attribute::engine, Kind::engine, 1).at(0);
    const bool is_full_float = tensors_[2].scalar_type() == at::kFloat && !may_use_tf32_;
    const auto is_unwanted = [&](int note) {
      return note == narrows_inputs || note == varies ||
             (note == uses_tensor_cores && is_full_float);
    };
    const auto numerics =
        engine.values<int>(cudnn::Attribute::numerical_notes, Type::numerical_note, 32);
    const auto behavior =
        engine.values<int>(cudnn::Attribute::behavior_notes, Type::behavior_note, 32);
    return std::ranges::none_of(numerics, is_unwanted) &&
           std::ranges::count(behavior, compiles) == 0;
  }

  const Descriptor& plan(std::size_t rank) {
    if (const auto known = plans_.find(rank); known != plans_.end()) return known->second;
    Descriptor made{Kind::plan};
    made.set(cudnn::Attribute::plan_handle, Type::handle, cudnn::handle())
        .set(cudnn::Attribute::plan_configuration, configurations_.at(rank))
        .finish();
    return plans_.emplace(rank, std::move(made)).first->second;
  }

  /// The input, the weight and the output, or their gradients. One of them is the `result_`.
  std::array<at::Tensor, 3> tensors_;
  std::size_t result_;
  at::MemoryFormat format_ = at::MemoryFormat::Contiguous;
  bool may_use_tf32_;
  std::vector<Descriptor> configurations_;
  std::map<std::size_t, Descriptor> plans_;
};

}  // namespace reprise::detail
