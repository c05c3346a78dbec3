#pragma once

// Finds out by trial how libtorch's kernel for a call behaves: whether it really uses TF32 where it
// may, and where it puts NaN. A kernel that stands in for it has to do the same.

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/equal.h>

#include <cstdint>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "reprise/optimize/platform.hpp"
#include "reprise/optimize/workshop.hpp"
#include "reprise/program/library_form.hpp"
#include "reprise/program/orders.hpp"
#include "reprise/program/program.hpp"
#include "reprise/program/statements.hpp"
#include "reprise/torch/digest.hpp"

namespace reprise::detail {

/// Runs one call on tensors of ones, with a few elements changed. The host waits for each answer.
class Trial {
 public:
  Trial(const Call& call, c10::Device device) : call_(&call), device_(device) {}

  /// Whether a product or a convolution of floats rounds its factors to TF32.
  [[nodiscard]] bool rounds_to_tf32() const {
    const auto with = [&](double value) {
      return result(factors_of(*call_)[0], [&](const at::Tensor& factor) { factor.fill_(value); });
    };
    return at::equal(with(1), with(1 + 0x1p-13));
  }

  [[nodiscard]] Habits habits() const {
    Habits found;
    if (is_convolution(*call_) && !is_backward_convolution(*call_)) {
      const at::Tensor spoiled =
          result(1, [](const at::Tensor& weight) { first_of(weight).fill_(nan); });
      found.loses_nan = !spoiled.isnan().any().item<bool>();
      // For the first element of the result, the first tap lies over any padding.
      found.skips_padding = !is_nan(first_of(spoiled));
    } else if (call_->name == "aten::_fused_rms_norm") {
      const auto spoil = [](const at::Tensor& x) { first_of(x).fill_(infinite); };
      found.spreads_infinity = result(0, spoil).isnan().sum().item<std::int64_t>() > 1;
    } else if (fold_rule(*call_)->statements == attention_statements) {
      found.causal_block = causal_block();
    }
    return found;
  }

 private:
  static constexpr double nan = std::numeric_limits<double>::quiet_NaN();
  static constexpr double infinite = std::numeric_limits<double>::infinity();

  static at::Tensor first_of(const at::Tensor& tensor) { return tensor.as_strided({}, {}); }
  static bool is_nan(const at::Tensor& element) { return element.isnan().item<bool>(); }

  /// The first value that the first query does not read.
  [[nodiscard]] std::int64_t causal_block() const {
    const Attention how{*call_};
    const Strided& values = call_->arguments[2].tensors.at(0);
    if (!how.causal || !how.plain || values.sizes.size() != 4) return 0;
    const std::int64_t dim = how.heads_first ? 2 : 1;
    for (std::int64_t block = 16; block < values.sizes[dim]; block *= 2) {
      const auto spoil = [&](const at::Tensor& value) { value.select(dim, block).fill_(nan); };
      if (!is_nan(first_of(result(2, spoil)))) return block;
    }
    return 0;
  }

  /// The call's first result, after `change` has been applied to the argument at `position`.
  at::Tensor result(std::size_t position, c10::function_ref<void(const at::Tensor&)> change) const {
    const at::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
    std::vector<c10::IValue> stack;
    for (const CallArgument& argument : call_->arguments) {
      stack.push_back(argument.host);
      for (const Strided& like : argument.tensors) {
        stack.back() = like.empty_on(at::device(device_).dtype(like.dtype)).fill_(1);
      }
    }
    change(stack[position].toTensor());
    call_->run(stack);
    return stack[is_backward_convolution(*call_) ? gradient_of(*call_) : 0].toTensor();
  }

  const Call* call_;
  c10::Device device_;
};

/// What the trials of one call have shown.
struct Behavior {
  bool rounds_to_tf32 = false;
  Habits habits{};
};

/// Gives each operation with folds its `Habits`, and forbids TF32 to those whose own kernels do
/// without it. Unless numerics are `fast`, only those operations count whose bits may be kept.
[[gnu::cold]] inline void learn_habits(Program& program, bool fast, const Platform& platform,
                                       Workshop& workshop) {
  for (Operation& operation : program) {
    if (!operation.call || fold_rule(*operation.call) == nullptr) continue;
    const auto call = std::make_shared<Call>(*operation.call);
    if (!call->arguments[0].is_tensor() || (!fast && orders_of(*call, platform.card).empty()))
      continue;
    const at::ScalarType dtype = call->arguments[0].tensors[0].dtype;
    std::uint64_t digest = call->digest();
    for (const CallArgument& argument : call->arguments)
      digest = mix(digest, digest_of(argument.host));

    const auto try_out = [&](Sampler& /*sampler*/) {
      const Trial trial{*call, platform.device};
      return Behavior{call->tf32 && dtype == at::kFloat && trial.rounds_to_tf32(), trial.habits()};
    };
    const Behavior found = workshop
                               .recall(platform.key<Behavior>("habits", digest, dtype, call->tf32),
                                       [&] { return workshop.on_device(try_out); })
                               .value_or(Behavior{});
    call->tf32 = found.rounds_to_tf32;
    call->habits = found.habits;
    call->habits.wide_sums = platform.card.has_fast_float64();
    operation.call = call;
  }
}

}  // namespace reprise::detail
