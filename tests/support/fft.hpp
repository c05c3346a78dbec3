#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <string>
#include <vector>

#include "reprise/torch/fft.hpp"

namespace test::fft {

using at::Tensor;
using Dims = std::vector<std::int64_t>;

/// One call of one of the operators that all of `torch::fft` comes down to.
struct Call {
  std::string name;
  std::vector<c10::IValue> arguments;
  bool out = false;

  /// The arguments, and any `out`, which has yet to be resized.
  [[nodiscard]] std::vector<c10::IValue> stack() const {
    const Tensor& x = arguments[0].toTensor();
    const at::ScalarType real = c10::toRealValueType(x.scalar_type());
    const at::ScalarType to = name.ends_with("c2r") ? real : c10::toComplexType(real);
    std::vector<c10::IValue> all = arguments;
    if (out) all.emplace_back(at::empty({0}, x.options().dtype(to)));
    return all;
  }

  [[nodiscard]] Tensor by_libtorch() const {
    std::vector<c10::IValue> values = stack();
    c10::Dispatcher::singleton()
        .findSchemaOrThrow(name.c_str(), out ? "out" : "")
        .callBoxed(values);
    return values.front().toTensor();
  }

  [[nodiscard]] Tensor by(reprise::detail::RunFft run) const {
    const reprise::detail::FftCall call{name, stack()};
    return call.finish(call.transform(run));
  }

  [[nodiscard]] std::string describe() const {
    const Tensor& x = arguments[0].toTensor();
    return c10::str(name, " ", x.sizes(), x.strides(), "+", x.storage_offset(), " over ",
                    arguments[1], ", ", arguments[2], ", ", arguments[3], out ? ", out" : "");
  }
};

/// Each operator that takes `x`, with each normalization in turn.
inline std::vector<Call> calls_on(const Tensor& x, const Dims& dims) {
  const std::int64_t odd = (2 * x.size(dims.back())) - 1;
  std::vector<Call> calls;
  if (x.is_complex()) {
    calls = {{"aten::_fft_c2c", {x, dims, 0, true}},
             {"aten::_fft_c2c", {x, dims, 2, false}},
             {"aten::_fft_c2r", {x, dims, 1, odd}}};
    if (odd > 1) calls.push_back({"aten::_fft_c2r", {x, dims, 2, odd - 1}});
  } else {
    calls = {{"aten::_fft_r2c", {x, dims, 0, true}},
             {"aten::_fft_r2c", {x, dims, 1, true}},
             {"aten::_fft_r2c", {x, dims, 2, false}}};
  }
  for (const std::size_t i : {1, 2}) calls.push_back({calls[i].name, calls[i].arguments, true});
  return calls;
}

/// Views of a contiguous tensor of five dimensions.
inline std::vector<Tensor> views_of(const Tensor& x) {
  return {x,
          x.permute({3, 0, 4, 2, 1}),
          x.slice(4, 1),
          x.slice(4, 0, {}, 2).slice(1, 1),
          x.narrow(3, 1, 1),
          x.narrow(2, 0, 1).narrow(0, 0, 1).expand_as(x)};
}

inline std::vector<Dims> choices_of_dims() {
  return {{4}, {1}, {3, 4}, {4, 2}, {0, 1}, {2, 3, 4}, {0, 1, 3}, {4, 1, 2, 3}, {0, 1, 2, 3, 4}};
}

}  // namespace test::fft
