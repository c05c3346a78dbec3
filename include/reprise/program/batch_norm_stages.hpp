#pragma once

// One kernel can do a whole batch norm only if one cluster of blocks takes each few channels. For a
// large image with its channels last, that would leave most of the card idle. So the optimizer does
// such a batch norm, and its backward form, in three *stages*:
//
// 1. An added operation reduces each *chunk* of the pixels by itself.
// 2. Another one merges those results, and works out what each channel needs.
// 3. The operation itself is left with pointwise work.
//
// Each stage is a call of its own. For checks, it can be run with libtorch's operators too.

#include <ATen/ATen.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/program/added_operations.hpp"
#include "reprise/program/restating.hpp"

namespace reprise::detail {

class BatchNormStages {
 public:
  using Calls = std::array<Call, 3>;

  /// The calls for the stages of `call`, if its images allow that.
  static std::optional<Calls> of(const Call& call, SpareMemory& spare) {
    const bool is_backward = call.name.ends_with("backward");
    if (!call.results[0].is_tensor()) return std::nullopt;
    const Strided& in = *tensor_named(call, "input");
    const Strided& grad = is_backward ? either(call, "grad_out", "grad_output").tensors[0] : in;
    const Strided& out = call.results[0].tensors[0];
    const std::int64_t pixels = c10::multiply_integers(in.sizes) / in.sizes[1];
    std::int64_t length = longest_chunk;
    while (pixels % length != 0) --length;
    if (length < longest_chunk / 4 || !has_channels_last(in) || !has_channels_last(grad) ||
        !has_channels_last(out))
      return std::nullopt;
    const BatchNormStages stages{call, pixels, length, spare};
    return is_backward ? stages.backward(in, grad, out) : stages.forward(in, out);
  }

 private:
  using Stack = std::vector<c10::IValue>;
  static constexpr std::int64_t longest_chunk = 256;

  BatchNormStages(const Call& call, std::int64_t pixels, std::int64_t length, SpareMemory& spare)
      : call_(&call), pixels_(pixels), length_(length) {
    const Strided& in = *tensor_named(call, "input");
    const std::int64_t chunks = pixels / length;
    channels_ = in.sizes[1];
    const Strided rows{
        .dtype = compute_dtype(in.dtype), .sizes = {chunks, channels_}, .strides = {channels_, 1}};
    const Strided row{.dtype = rows.dtype, .sizes = {channels_}, .strides = {1}};
    spare.make_room((2 * SpareMemory::room_for(rows)) + (3 * SpareMemory::room_for(row)));
    for (Strided& each : of_chunks_) each = spare.take(rows);
    for (Strided& each : of_channels_) each = spare.take(row);
  }

  static bool has_channels_last(const Strided& image) {
    std::int64_t inner = image.sizes[1];
    for (std::size_t d = image.sizes.size(); d-- > 0;) {
      if (image.sizes[d] > 1 && image.strides[d] != (d == 1 ? 1 : inner)) return false;
      if (d != 1) inner *= image.sizes[d];
    }
    return true;
  }

  /// An image as chunks of pixels, each with its channels.
  [[nodiscard]] CallArgument chunked(std::string_view name, Strided image) const {
    image.sizes = {pixels_ / length_, length_, channels_};
    image.strides = {length_ * channels_, channels_, 1};
    return {name, {}, {image}};
  }

  static CallArgument named(std::string_view name, const Strided& tensor) {
    return {name, {}, {tensor}};
  }

  /// An argument of the original call that has one of two names, under the first.
  [[nodiscard]] CallArgument given(std::string_view name, std::string_view other = {}) const {
    CallArgument argument = either(*call_, name, other);
    argument.name = name;
    return argument;
  }

  static at::Tensor widened(const c10::IValue& value) {
    return value.toTensor().to(compute_dtype(value.toTensor().scalar_type()));
  }

  static at::Tensor weighted(const at::Tensor& x, const c10::IValue& weight) {
    return weight.isTensor() ? x * weight.toTensor() : x;
  }

  [[nodiscard, gnu::cold]] Calls forward(const Strided& in, const Strided& out) const {
    const auto& [variances, means] = of_chunks_;
    const CallArgument scale = named("scale", of_channels_[0]);
    const CallArgument bias = named("bias", of_channels_[1]);
    const auto reduce = [](Stack& stack) {
      const auto [variance, mean] = at::var_mean(widened(stack[0]), {1}, at::Scalar{0});
      stack = {variance, mean};
    };
    const auto merge = [](Stack& stack) {
      const auto [between, mean] = at::var_mean(stack[0].toTensor(), {0}, at::Scalar{0});
      const at::Tensor variance = between + stack[1].toTensor().mean(0);
      const at::Tensor inverse = (variance + stack[7].toDouble()).rsqrt();
      const auto count = static_cast<double>(stack[8].toInt());
      const auto update = [share = stack[6].toDouble()](const c10::IValue& running,
                                                        const at::Tensor& value) {
        if (running.isTensor())
          running.toTensor().copy_((value * share) + (widened(running) * (1 - share)));
      };
      update(stack[4], mean);
      update(stack[5], variance * (count / (count - 1)));
      stack = {weighted(inverse, stack[2]), mean, inverse,
               stack[3].isTensor() ? stack[3] : at::zeros_like(mean)};
    };
    const auto normalize = [](Stack& stack) {
      const auto tensor = [&](std::size_t i) { return stack[i].toTensor(); };
      stack = {at::addcmul(tensor(3), tensor(0) - tensor(1), tensor(2))};
    };
    return {Call{"aten::var_mean",
                 {chunked("self", in), {"dim", 1}, {"correction", 0}},
                 {named("", variances), named("", means)},
                 reduce},
            Call{"reprise::merge_statistics",
                 {named("input", means),
                  named("variances", variances),
                  given("weight"),
                  given("bias"),
                  given("running_mean"),
                  given("running_var"),
                  given("momentum", "exponential_average_factor"),
                  given("eps", "epsilon"),
                  {"count", pixels_}},
                 {scale, call_->results[1], call_->results[2], bias},
                 merge},
            Call{"reprise::staged_batch_norm",
                 {chunked("x", in), named("mean", call_->results[1].tensors.at(0)), scale, bias},
                 {chunked("", out)},
                 normalize}};
  }

  [[nodiscard, gnu::cold]] Calls backward(const Strided& in, const Strided& grad,
                                          const Strided& out) const {
    const CallArgument sums = named("sums", of_chunks_[0]);
    const CallArgument products = named("products", of_chunks_[1]);
    const CallArgument mean = named("mean", *tensor_named(*call_, "save_mean"));
    const CallArgument scale = named("scale", of_channels_[0]);
    const CallArgument level = named("level", of_channels_[1]);
    const CallArgument slope = named("slope", of_channels_[2]);
    const auto reduce = [](Stack& stack) {
      const at::Tensor g = widened(stack[0]);
      stack = {g.sum(1), (g * (stack[1].toTensor() - stack[2].toTensor())).sum(1)};
    };
    const auto merge = [](Stack& stack) {
      const at::Tensor sum = stack[0].toTensor().sum(0);
      const at::Tensor inverse = stack[3].toTensor();
      const at::Tensor of_weight = stack[1].toTensor().sum(0) * inverse;
      const std::int64_t count = stack[4].toInt();
      stack = {weighted(inverse, stack[2]), of_weight, sum, sum / count,
               of_weight * inverse / count};
    };
    const auto finish = [](Stack& stack) {
      const auto tensor = [&](std::size_t i) { return stack[i].toTensor(); };
      stack = {at::addcmul(tensor(0) - tensor(4), tensor(2) - tensor(1), tensor(5)) * tensor(3)};
    };
    return {
        Call{"reprise::sum_chunks",
             {chunked("grad", grad), chunked("input", in), mean},
             {sums, products},
             reduce},
        Call{
            "reprise::merge_gradients",
            {sums, products, given("weight"), given("save_invstd", "save_var"), {"count", pixels_}},
            {scale, call_->results[1], call_->results[2], level, slope},
            merge},
        Call{"reprise::staged_batch_norm_backward",
             {chunked("grad", grad), chunked("x", in), mean, scale, level, slope},
             {chunked("", out)},
             finish}};
  }

  const Call* call_;
  std::int64_t pixels_;
  /// The pixels in a chunk.
  std::int64_t length_;
  std::int64_t channels_ = 0;
  /// In spare memory, what the first stage gives to the second, and the second to the third.
  std::array<Strided, 2> of_chunks_;
  std::array<Strided, 3> of_channels_;
};

/// Fills the blank operations before the large batch norms of a `restated` program.
inline void add_batch_norm_stages(Program& program, const std::vector<Means>& means,
                                  SpareMemory& spare) {
  for (Time now = 0; now < program.size(); ++now) {
    const Operation& operation = program[now];
    if (added_before(program, now).size() != added_for_batch_norm || operation.dead ||
        !has_folds(operation.statements))
      continue;
    const Time first = now - added_for_batch_norm;
    if (std::count(&means[first], &means[now], Means::captured) > 0) continue;
    const Habits habits = operation.call->habits;
    std::optional<BatchNormStages::Calls> calls = BatchNormStages::of(*operation.call, spare);
    for (Time i = 0; calls && i < calls->size(); ++i) {
      calls->at(i).habits = habits;
      restate(program[first + i], std::make_shared<Call>(std::move(calls->at(i))));
    }
  }
}

}  // namespace reprise::detail
