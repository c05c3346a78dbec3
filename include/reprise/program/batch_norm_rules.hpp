#pragma once

// Batch norm in training mode, and its backward form. Each channel is a row whose folds run over
// the batch and the pixels. batch_norm_stages.hpp explains the stages that large images take, and
// layout_rules.hpp has the rule for evaluation mode.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "reprise/program/reduction.hpp"

namespace reprise::detail {

/// The argument that has one of two names, which differ between libtorch's kernels and cuDNN's. One
/// that the call lacks counts as none.
inline const CallArgument& either(const Call& call, std::string_view name,
                                  std::string_view other = {}) {
  static const auto* const none = new CallArgument{};
  const CallArgument* found = call.find(call.find(name) != nullptr ? name : other);
  return found != nullptr ? *found : *none;
}

/// A statement of a batch norm, whose loop is over one of its results.
class ChannelReduction : public Reduction {
 public:
  /// `images` are the tensors that the folds run over.
  ChannelReduction(const Call& call, const Strided& result, const std::vector<Strided>& images)
      : Reduction(with_axes(result, axes_of(images[0])), axes_of(images[0]), images),
        call_(&call),
        axes_(axes_of(images[0])) {}

  /// The element for this channel of an argument, which need not be there.
  std::uint32_t of_channel(const CallArgument& given, double otherwise = 0) {
    return given.is_tensor() ? load(with_axes(given.tensors[0], axes_))
                             : number(otherwise, compute());
  }

  /// Stores a value for each channel, unless the tensor for it is not there.
  void store_for_channel(const CallArgument& to, std::uint32_t value) {
    if (to.is_tensor()) store_also(with_axes(to.tensors[0], axes_), value);
  }

  /// `sum` divided by `count`.
  std::uint32_t divided(std::uint32_t sum, std::int64_t count) {
    const at::ScalarType wide = call_->habits.wide_sums ? at::kDouble : compute();
    const std::uint32_t share = number(1 / static_cast<double>(count), wide);
    return (*this)("x", {{"x", apply("sum * share", wide, {{"sum", sum}, {"share", share}})}});
  }

  std::uint32_t times_weight(std::uint32_t inverse) {
    return (*this)("inverse * weight",
                   {{"inverse", inverse}, {"weight", of_channel(*call_->find("weight"), 1)}});
  }

 private:
  static Axes axes_of(const Strided& in) {
    Axes axes(in.sizes.size(), true);
    axes.at(1) = false;
    return axes;
  }

  const Call* call_;
  Axes axes_;
};

/// The terms that the forward form finds for a channel.
struct ChannelStatistics {
  /// If the call has the "variances" of chunks, its input has their means.
  ChannelStatistics(ChannelReduction& r, const Call& call) {
    const Strided& in = *tensor_named(call, "input");
    mean = r.divided(r.sum(r.each(in)), r.count());
    std::uint32_t square = r("(x - mean) * (x - mean)", {{"x", r.each(in)}, {"mean", mean}});
    if (const Strided* within = tensor_named(call, "variances"))
      square = r("between + within", {{"between", square}, {"within", r.each(*within)}});
    variance = r.divided(r.sum(square), r.count());
    const std::uint32_t eps = r.operand(either(call, "eps", "epsilon"), r.compute());
    inverse = r("1 / sqrt(variance + eps)", {{"variance", variance}, {"eps", eps}});
  }

  /// Stores what the backward form needs, and updates the running statistics. A channel has `count`
  /// elements.
  void store(ChannelReduction& r, const Call& call, std::int64_t count) const {
    r.store_for_channel(call.results[1], mean);
    r.store_for_channel(call.results[2], inverse);
    const auto update = [&](std::string_view name, std::uint32_t value, double factor) {
      const double share =
          either(call, "momentum", "exponential_average_factor").number().toDouble();
      r.store_for_channel(either(call, name), r("mad(share, value, rest * before)",
                                                {{"share", r.number(share * factor, r.compute())},
                                                 {"value", value},
                                                 {"rest", r.number(1 - share, r.compute())},
                                                 {"before", r.of_channel(either(call, name))}}));
    };
    update("running_mean", mean, 1);
    update("running_var", variance, static_cast<double>(count) / static_cast<double>(count - 1));
  }

  std::uint32_t mean = 0;
  std::uint32_t variance = 0;
  /// One over the deviation.
  std::uint32_t inverse = 0;
};

/// The results are the output, the mean and one over the deviation. cuDNN has a fourth for its own
/// backward form, which is usually empty.
inline Statements batch_norm_training_statements(const Call& call) {
  const Strided& in = *tensor_named(call, "input");
  if (c10::multiply_integers(in.sizes) < 2 * in.sizes.at(1) ||
      (call.results.size() > 3 && !call.results[3].tensors.at(0).range().empty()))
    return {};
  Statements statements;
  ChannelReduction r{call, call.results[0].tensors.at(0), {in}};
  const ChannelStatistics of{r, call};
  r.store(r("mad(x - mean, scale, bias)", {{"x", r.load(in)},
                                           {"mean", of.mean},
                                           {"scale", r.times_weight(of.inverse)},
                                           {"bias", r.of_channel(*call.find("bias"))}}),
          statements);
  ChannelReduction channels{call, call.results[1].tensors.at(0), {in}};
  ChannelStatistics{channels, call}.store(channels, call, channels.count());
  channels.finish(statements);
  return statements;
}

/// The second stage. Its first result is each channel's scale, and its fourth the bias.
inline Statements merged_statistics_statements(const Call& call) {
  ChannelReduction r{call,
                     call.results[0].tensors.at(0),
                     {*tensor_named(call, "input"), *tensor_named(call, "variances")}};
  const ChannelStatistics of{r, call};
  of.store(r, call, call.find("count")->host.toInt());
  r.store_for_channel(call.results.at(3), r.of_channel(*call.find("bias")));
  Statements statements;
  r.store(r.times_weight(of.inverse), statements);
  return statements;
}

/// The terms that the backward form finds for a channel. The gradient of an element of the input is
/// `(grad - level - (x - mean) * slope) * scale`.
struct ChannelGradients {
  /// `sums` are those of the gradients, and of their products with `x - mean`. A channel has
  /// `count` elements.
  ChannelGradients(ChannelReduction& r, const Call& call, std::array<std::uint32_t, 2> sums,
                   std::int64_t count)
      : of_bias(sums[0]), level(r.divided(sums[0], count)) {
    const std::uint32_t inverse = r.of_channel(either(call, "save_invstd", "save_var"));
    of_weight = r("sum * inverse", {{"sum", sums[1]}, {"inverse", inverse}});
    slope = r("along * inverse * inverse",
              {{"along", r.divided(sums[1], count)}, {"inverse", inverse}});
    scale = r.times_weight(inverse);
  }

  void store(ChannelReduction& r, const Call& call) const {
    r.store_for_channel(call.results[1], of_weight);
    r.store_for_channel(call.results[2], of_bias);
  }

  std::uint32_t of_weight = 0;
  std::uint32_t of_bias = 0;
  std::uint32_t level = 0;
  std::uint32_t slope = 0;
  std::uint32_t scale = 0;
};

inline std::array<std::uint32_t, 2> gradient_sums(Reduction& r, const Strided& grad,
                                                  const Strided& in, std::uint32_t mean) {
  const std::uint32_t g = r.each(grad);
  return {r.sum(g), r.sum(r("g * (x - mean)", {{"g", g}, {"x", r.each(in)}, {"mean", mean}}))};
}

/// The results are the gradients of the input, the weight and the bias.
inline Statements batch_norm_backward_statements(const Call& call) {
  const Strided& in = *tensor_named(call, "input");
  const Strided& grad = either(call, "grad_out", "grad_output").tensors.at(0);
  const CallArgument& mean = *call.find("save_mean");
  const Strided* reserve = tensor_named(call, "reserveSpace");
  if (!mean.is_tensor() || (reserve != nullptr && !reserve->range().empty())) return {};
  const auto gradients = [&](ChannelReduction& r) {
    return ChannelGradients{r, call, gradient_sums(r, grad, in, r.of_channel(mean)), r.count()};
  };
  Statements statements;
  if (call.results[0].is_tensor()) {
    ChannelReduction r{call, call.results[0].tensors[0], {in, grad}};
    const ChannelGradients of = gradients(r);
    r.store(r("mad(mean - x, slope, grad - level) * scale", {{"grad", r.load(grad)},
                                                             {"level", of.level},
                                                             {"x", r.load(in)},
                                                             {"mean", r.of_channel(mean)},
                                                             {"slope", of.slope},
                                                             {"scale", of.scale}}),
            statements);
  }
  if (call.results[1].is_tensor() || call.results[2].is_tensor()) {
    ChannelReduction r{call, mean.tensors[0], {in, grad}};
    gradients(r).store(r, call);
    r.finish(statements);
  }
  return statements;
}

/// The first stage of the backward form. Its tensors have the chunks first and the channels last.
inline Statements chunk_gradients_statements(const Call& call) {
  const Strided& in = *tensor_named(call, "input");
  const Strided& grad = *tensor_named(call, "grad");
  const Reduction::Axes axes{false, true, false};
  Reduction r{with_axes(call.results[1].tensors.at(0), axes), axes, {in, grad}};
  const auto sums = gradient_sums(r, grad, in, r.load(*tensor_named(call, "mean")));
  r.store_also(with_axes(call.results[0].tensors.at(0), axes), sums[0]);
  Statements statements;
  r.store(sums[1], statements);
  return statements;
}

/// The second stage. Its first result is each channel's scale, and its last two are the level and
/// the slope.
inline Statements merged_gradients_statements(const Call& call) {
  const Strided& sums = *tensor_named(call, "sums");
  const Strided& products = *tensor_named(call, "products");
  ChannelReduction r{call, call.results[0].tensors.at(0), {sums, products}};
  const ChannelGradients of{
      r, call, {r.sum(r.each(sums)), r.sum(r.each(products))}, call.find("count")->host.toInt()};
  of.store(r, call);
  r.store_for_channel(call.results.at(3), of.level);
  r.store_for_channel(call.results.at(4), of.slope);
  Statements statements;
  r.store(of.scale, statements);
  return statements;
}

inline std::span<const FoldRule> batch_norm_rules() {
  // cuDNN's backward form has no such flag, and serves training alone.
  constexpr auto trains = [](const Call& call) {
    const CallArgument* flag = call.find(call.find("train") != nullptr ? "train" : "training");
    return flag == nullptr || flag->host.toBool();
  };
  static constexpr FoldRule rules[] = {
      // NOLINT(*-avoid-c-arrays)
      {"native_batch_norm", batch_norm_training_statements, true, trains},
      {"_native_batch_norm_legit", batch_norm_training_statements, true, trains},
      {"cudnn_batch_norm", batch_norm_training_statements, true, trains},
      {"native_batch_norm_backward", batch_norm_backward_statements, true, trains},
      {"cudnn_batch_norm_backward", batch_norm_backward_statements, true, trains},
      {"merge_statistics", merged_statistics_statements},
      {"sum_chunks", chunk_gradients_statements},
      {"merge_gradients", merged_gradients_statements},
  };
  return rules;
}

}  // namespace reprise::detail
