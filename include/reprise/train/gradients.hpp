#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/core/result.hpp"

namespace reprise::detail {

inline at::Tensor dense_gradient(const at::Tensor& param) {
  const at::Tensor& grad = param.grad();
  return grad.defined() && grad.layout() != at::kStrided ? grad.to_dense() : grad;
}

/// Whether backward would run the user's code when it comes to `param`.
inline bool has_hooks(const at::Tensor& param) {
  const torch::autograd::AutogradMeta* const state =
      torch::autograd::impl::get_autograd_meta(param);
  if (state == nullptr) return false;
  if (!state->hooks_.empty() || state->post_acc_grad_hooks_) return true;
  const auto node = state->grad_accumulator_.lock();
  return node && !(node->pre_hooks().empty() && node->post_hooks().empty());
}

inline void require_loss(const at::Tensor& loss) {
  if (!loss.defined() || loss.numel() != 1 || !loss.is_floating_point()) {
    raise(Errc::invalid_argument, "the loss, the body's first output, is ",
          loss.defined() ? c10::str("a ", loss.scalar_type(), " tensor of shape ", loss.sizes())
                         : std::string{"missing"},
          " but must be one floating-point number; reduce it with mean() or sum()");
  }
  if (!loss.requires_grad()) {
    raise(Errc::invalid_argument,
          "the loss depends on nothing that requires a gradient; look for a detach(), a "
          "NoGradGuard or InferenceMode");
  }
}

/// The update divides gradients in place, and autograd may give two parameters the same memory.
inline void unshare(std::vector<at::Tensor>& grads) {
  std::unordered_set<const void*> seen;
  for (at::Tensor& grad : grads) {
    if (grad.defined() && !seen.insert(grad.storage().unsafeGetStorageImpl()).second) {
      grad = grad.clone();
    }
  }
}

/// Runs backward and gives each parameter's gradient, undefined where the loss does not depend on
/// it. `grad()` is left as it was found, so a graph shares nothing with the user's `zero_grad()`.
/// `on_ready(i)` is called during backward, on the caller's stream, once `params[i].grad()` is
/// final.
inline std::vector<at::Tensor> gradients_of(const at::Tensor& loss, const at::Tensor& seed,
                                            const std::vector<at::Tensor>& params,
                                            const std::function<void(std::size_t)>& on_ready) {
  namespace autograd = torch::autograd;
  std::vector<at::Tensor> earlier;
  earlier.reserve(params.size());
  std::vector<std::function<void()>> unhook;
  const auto restore = c10::make_scope_exit([&] {
    for (std::size_t i = 0; i < earlier.size(); ++i) params[i].mutable_grad() = earlier[i];
    for (const auto& remove : unhook) remove();
  });
  const c10::impl::VirtualGuardImpl backend{loss.device().type()};
  const c10::Stream main = backend.getStream(loss.device());
  for (std::size_t i = 0; i < params.size(); ++i) {
    earlier.push_back(std::exchange(params[i].mutable_grad(), {}));
    const auto node = on_ready ? autograd::impl::try_get_grad_accumulator(params[i]) : nullptr;
    if (!node) continue;
    const auto key = node->add_post_hook(std::make_unique<autograd::utils::LambdaPostHook>(
        [&, i](const autograd::variable_list& outputs, const autograd::variable_list& /*inputs*/) {
          if (const c10::Stream here = backend.getStream(main.device()); here != main) {
            c10::Event done{main.device_type()};
            done.record(here);
            done.block(main);
          }
          const c10::StreamGuard guard{main};
          on_ready(i);
          return outputs;
        }));
    unhook.emplace_back([node, key] { node->del_post_hook(key); });
  }
  autograd::backward({loss}, {seed}, /*retain_graph=*/false, /*create_graph=*/false, params);
  std::vector<at::Tensor> grads;
  grads.reserve(params.size());
  for (const at::Tensor& param : params) grads.push_back(dense_gradient(param));
  return grads;
}

/// Gradients that outlive one graph, because they are summed over calls or averaged over ranks.
/// They lie in one buffer per dtype, cut into buckets in the order in which backward fills them.
class GradientSums {
 public:
  struct Bucket {
    at::Tensor flat;
    std::vector<std::size_t> members;
  };

  GradientSums(const std::vector<at::Tensor>& params, std::size_t bucket_bytes)
      : sums_(params.size()),
        uses_(at::zeros({std::ssize(params)}, params.front().options().dtype(at::kFloat))),
        use_of_(uses_.unbind()) {
    const auto room = [](const at::Tensor& param) {
      constexpr std::int64_t alignment = 16;  // Keeps the kernels on their vectorized paths.
      return (param.numel() / alignment + 1) * alignment;
    };
    std::map<at::ScalarType, std::vector<std::size_t>> by_dtype;
    for (std::size_t i = params.size(); i-- > 0;) by_dtype[params[i].scalar_type()].push_back(i);
    for (const auto& [dtype, members] : by_dtype) {
      std::int64_t end = 0;
      for (const std::size_t i : members) end += room(params[i]);
      const at::Tensor buffer = at::zeros({end}, uses_.options().dtype(dtype));
      buffers_.push_back(buffer);
      std::int64_t begin = end = 0;
      Bucket bucket;
      for (const std::size_t i : members) {
        const at::Tensor& param = params[i];
        sums_[i] = param.is_non_overlapping_and_dense()
                       ? buffer.as_strided(param.sizes(), param.strides(), end)
                       : buffer.narrow(0, end, param.numel()).view(param.sizes());
        end += room(param);
        bucket.members.push_back(i);
        bucket.flat = buffer.slice(0, begin, end);
        if (bucket.flat.nbytes() >= bucket_bytes || i == members.back()) {
          buckets_.push_back(std::exchange(bucket, {}));
          begin = end;
        }
      }
    }
    buffers_.push_back(uses_);
    std::sort(buckets_.begin(), buckets_.end(),
              [](const Bucket& a, const Bucket& b) { return a.members.back() > b.members.back(); });
  }

  [[nodiscard]] const std::vector<Bucket>& buckets() const { return buckets_; }
  /// All of its memory.
  [[nodiscard]] const std::vector<at::Tensor>& buffers() const { return buffers_; }
  [[nodiscard]] const at::Tensor& sum(std::size_t param) const { return sums_[param]; }
  /// Positive for each parameter that has had a gradient since `zero()`.
  [[nodiscard]] const at::Tensor& uses() const { return uses_; }
  [[nodiscard]] const at::Tensor& use_of(std::size_t param) const { return use_of_[param]; }

  void zero() const { at::_foreach_zero_(buffers_); }

  void add(const Bucket& bucket, const std::function<at::Tensor(std::size_t)>& grad_of) const {
    std::vector<at::Tensor> sums, grads;
    for (const std::size_t i : bucket.members) {
      at::Tensor grad = grad_of(i);
      if (!grad.defined()) continue;
      sums.push_back(sums_[i]);
      grads.push_back(std::move(grad));
    }
    if (!sums.empty()) at::_foreach_add_(sums, grads);
  }

  void count_uses(const std::vector<at::Tensor>& grads) const {
    std::vector<at::Tensor> used;
    for (std::size_t i = 0; i < grads.size(); ++i) {
      if (grads[i].defined()) used.push_back(use_of_[i]);
    }
    if (!used.empty()) at::_foreach_add_(used, 1);
  }

 private:
  std::vector<at::Tensor> sums_;
  at::Tensor uses_;
  std::vector<at::Tensor> use_of_, buffers_;
  std::vector<Bucket> buckets_;
};

}  // namespace reprise::detail
