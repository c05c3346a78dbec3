// Runs any body in float64, as the measure of its rounding errors.
#pragma once

#include <torch/library.h>

#include <cmath>
#include <map>

#include "harness.hpp"

namespace bench {

/// While it lives, each operator of this thread gets float64 in place of any other real dtype.
class InFloat64 {
 public:
  InFloat64() { library_.fallback(torch::CppFunction::makeFromBoxedFunction<&run>()); }
  InFloat64(InFloat64&&) = delete;
  ~InFloat64() { twins().clear(); }

 private:
  /// It lies above autograd, and neither libtorch nor reprise uses it.
  static constexpr auto key = c10::DispatchKey::DeferredInit;

  /// They are kept, since a body may write to its state and then read it.
  static std::map<const void*, std::pair<at::Tensor, at::Tensor>>& twins() {
    static std::map<const void*, std::pair<at::Tensor, at::Tensor>> known;
    return known;
  }

  static at::Tensor widened(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_floating_point() || tensor.dtype() == at::kDouble)
      return tensor;
    auto& [original, twin] = twins()[tensor.unsafeGetTensorImpl()];
    if (!twin.defined()) original = tensor, twin = tensor.to(at::kDouble);
    return twin;
  }

  static void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard plain{key};
    const auto& parameters = op.schema().arguments();
    auto argument = stack->end() - std::ssize(parameters);
    for (const c10::Argument& parameter : parameters) {
      c10::IValue& value = *argument++;
      if (value.isTensor()) {
        value = widened(value.toTensor());
      } else if (value.isTensorList()) {
        Tensors tensors = value.toTensorVector();
        std::ranges::transform(tensors, tensors.begin(), widened);
        value = tensors;
      } else if (parameter.name() == "dtype" && value.isInt() &&
                 c10::isFloatingType(value.toScalarType())) {
        value = at::kDouble;
      }
    }
    op.callBoxed(stack);
  }

  torch::Library library_{torch::Library::IMPL, "_", key, __FILE__, __LINE__};
  c10::impl::IncludeDispatchKeyGuard included_{key};
};

/// For a body that takes no gradient by its weights, which would have to keep their dtype.
inline Body in_float64(const Body& body) {
  return [body](const Tensors& batch) {
    const InFloat64 wide;
    return body(batch);
  };
}

/// The root-mean-square error of `run` against `wide`, over that of `body`. Each output counts
/// relative to its size.
inline double error_over_eager(const Body& run, const Body& body, const Body& wide,
                               const std::vector<Tensors>& batches) {
  double own = 0;
  double eager = 0;
  for (const Tensors& batch : {batches[0], batches[1]}) {
    const Tensors ours = run(batch);
    const Tensors theirs = body(batch);
    const Tensors exact = wide(batch);
    for (size_t i = 0; i < exact.size(); ++i) {
      const auto squares = [&](const at::Tensor& x) {
        return x.to(at::kDouble).square().sum().item<double>();
      };
      own += squares(ours[i].to(at::kDouble) - exact[i]) / squares(exact[i]);
      eager += squares(theirs[i].to(at::kDouble) - exact[i]) / squares(exact[i]);
    }
  }
  return std::sqrt(own / eager);
}

}  // namespace bench
