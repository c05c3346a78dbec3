#pragma once

// The loop that a call's tensors need. Broadcasting, the order of dimensions, the strides of new
// outputs and the rules on overlap are libtorch's own.

#include <ATen/MemoryOverlap.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "reprise/codegen/launch_plan.hpp"
#include "reprise/core/leaf.hpp"

namespace reprise::detail {

/// The operands of one call: its inputs, then its outputs.
struct CallOperands {
  /// Undefined for a number, and for an output that is unused or still to be allocated.
  Tensors tensors;
  c10::SmallVector<PlannedOperand, 8> planned;
  std::size_t inputs = 0;

  [[nodiscard]] bool is_tensor(std::size_t i) const { return planned[i].reach == Reach::packed; }
};

/// The common case, in a fraction of TensorIterator's time.
inline at::DimVector lay_out_contiguous(CallOperands& operands, const at::Tensor& model) {
  for (std::size_t i = 0; i < operands.tensors.size(); ++i) {
    if (!operands.is_tensor(i)) continue;
    at::Tensor& tensor = operands.tensors[i];
    PlannedOperand& planned = operands.planned[i];
    if (!tensor.defined()) {
      tensor = at::empty(model.sizes(), at::device(model.device()).dtype(planned.dtype));
    } else if (i >= operands.inputs) {
      for (std::size_t input = 0; input < operands.inputs; ++input) {
        if (operands.is_tensor(input))
          at::assert_no_partial_overlap(tensor, operands.tensors[input]);
      }
    }
    planned.strides.assign(1, tensor.element_size());
  }
  return {model.numel()};
}

inline at::DimVector lay_out_strided(CallOperands& operands, c10::Device device) {
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).resize_outputs(false);
  // The iterator allocates in one dtype only, so further new outputs copy the first one's layout.
  c10::SmallVector<std::size_t, 8> iterated;
  c10::SmallVector<std::size_t, 8> copies;
  for (std::size_t i = operands.inputs; i < operands.tensors.size(); ++i) {
    if (!operands.is_tensor(i)) continue;
    const bool given = operands.tensors[i].defined();
    if (!given && !iterated.empty()) {
      copies.push_back(i);
      continue;
    }
    if (!given)
      config.resize_outputs(true).declare_static_dtype_and_device(operands.planned[i].dtype,
                                                                  device);
    config.add_owned_output(operands.tensors[i]);
    iterated.push_back(i);
  }
  for (std::size_t i = 0; i < operands.inputs; ++i) {
    if (!operands.is_tensor(i)) continue;
    config.add_owned_const_input(operands.tensors[i]);
    iterated.push_back(i);
  }

  const at::TensorIterator loop = config.build();
  at::DimVector shape{loop.shape().begin(), loop.shape().end()};
  if (shape.empty()) shape.push_back(1);
  for (std::size_t k = 0; k < iterated.size(); ++k) {
    const c10::IntArrayRef strides = loop.strides(static_cast<int>(k));
    operands.planned[iterated[k]].strides.assign(strides.begin(), strides.end());
    operands.planned[iterated[k]].strides.resize(shape.size());
  }
  at::Tensor& first = operands.tensors[iterated[0]];
  if (!first.defined()) first = loop.output(0);
  for (const std::size_t i : copies) {
    PlannedOperand& planned = operands.planned[i];
    operands.tensors[i] =
        at::empty_strided(first.sizes(), first.strides(), at::device(device).dtype(planned.dtype));
    for (const std::int64_t stride : operands.planned[iterated[0]].strides) {
      planned.strides.push_back(stride / first.element_size() * operands.tensors[i].element_size());
    }
  }
  return shape;
}

/// Allocates the outputs, unless all are given, and fills in each tensor's address and strides.
/// Gives the loop's shape, innermost dimension first. At least one tensor must be defined.
inline at::DimVector lay_out(CallOperands& operands) {
  Tensors& tensors = operands.tensors;
  const auto defined = [](const at::Tensor& tensor) { return tensor.defined(); };
  const at::Tensor& model = *std::find_if(tensors.begin(), tensors.end(), defined);
  for (std::size_t i = operands.inputs; i < tensors.size() && tensors[i].defined(); ++i) {
    for (std::size_t k = operands.inputs; k < i; ++k) at::assert_no_overlap(tensors[i], tensors[k]);
  }
  const bool alike = std::all_of(tensors.begin(), tensors.end(), [&](const at::Tensor& tensor) {
    return !tensor.defined() || (tensor.is_contiguous() && tensor.sizes() == model.sizes());
  });
  at::DimVector shape =
      alike ? lay_out_contiguous(operands, model) : lay_out_strided(operands, model.device());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!operands.is_tensor(i)) continue;
    operands.planned[i].word = reinterpret_cast<std::uintptr_t>(
        i < operands.inputs ? tensors[i].const_data_ptr() : tensors[i].mutable_data_ptr());
  }
  return shape;
}

}  // namespace reprise::detail
