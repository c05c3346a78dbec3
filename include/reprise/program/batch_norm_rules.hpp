#pragma once

// Batch norm in training mode, and its backward form. Each channel is a row whose folds run over
// the batch and the pixels. layout_rules.hpp has the rule for evaluation mode.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "reprise/program/reduction.hpp"

namespace reprise::detail {

/// A statement of a batch norm, for one of its results.
class ChannelReduction : public Reduction {
 public:
  /// `images` are the tensors that the folds run over, the input first.
  ChannelReduction(const Call& call, const Strided& result, const std::vector<Strided>& images)
      : Reduction(with_axes(result, axes_of(images[0])), axes_of(images[0]), images),
        call_(&call),
        axes_(axes_of(images[0])) {}

  /// The argument that has one of two names, which differ between libtorch's kernels and cuDNN's.
  [[nodiscard]] const CallArgument& argument(std::string_view name, std::string_view other) const {
    return *call_->find(call_->find(name) != nullptr ? name : other);
  }

  /// The element for this channel of an argument, which need not be there.
  std::uint32_t of_channel(const CallArgument& given, double otherwise = 0) {
    return given.is_tensor() ? load(with_axes(given.tensors[0], axes_))
                             : number(otherwise, compute());
  }

  /// The mean of a value over the channel, or its sum divided by so many `fewer` elements.
  std::uint32_t average(std::uint32_t value, double fewer = 0) {
    const std::uint32_t total = sum(value);
    const at::ScalarType wide = call_->habits.wide_sums ? at::kDouble : compute();
    const std::uint32_t share = number(1 / (static_cast<double>(count()) - fewer), wide);
    return apply("sum * share", wide, {{"sum", total}, {"share", share}});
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

/// The results are the output, the mean and one over the deviation. cuDNN has a fourth, which is
/// usually empty. The running statistics are updated too.
inline Statements batch_norm_training_statements(const Call& call) {
  enum class Part : std::uint8_t { output, mean, inverse, running_mean, running_variance };
  const Strided& in = *tensor_named(call, "input");
  if (c10::multiply_integers(in.sizes) < 2 * in.sizes.at(1)) return {};
  Statements statements;
  const auto add = [&](Part part, const Strided* result) {
    if (result == nullptr) return;
    ChannelReduction r{call, *result, {in}};
    const std::uint32_t mean = r("mean", {{"mean", r.average(r.each(in))}});
    const std::uint32_t square = r("(x - mean) * (x - mean)", {{"x", r.each(in)}, {"mean", mean}});
    const std::uint32_t inverse =
        r("1 / sqrt(variance + eps)",
          {{"variance", r.average(square)},
           {"eps", r.operand(r.argument("eps", "epsilon"), r.compute())}});
    const auto updated = [&](std::string_view name, std::uint32_t value) {
      const CallArgument& share = r.argument("momentum", "exponential_average_factor");
      return r("share * value + (1 - share) * before",
               {{"share", r.operand(share, r.compute())},
                {"value", value},
                {"before", r.of_channel(*call.find(name))}});
    };
    switch (part) {
      case Part::output: {
        const std::uint32_t scale =
            r("inverse * weight",
              {{"inverse", inverse}, {"weight", r.of_channel(*call.find("weight"), 1)}});
        return r.store(
            r("mad(x - mean, scale, bias)", {{"x", r.load(in)},
                                             {"mean", mean},
                                             {"scale", scale},
                                             {"bias", r.of_channel(*call.find("bias"))}}),
            statements);
      }
      case Part::mean:
        return r.store(mean, statements);
      case Part::inverse:
        return r.store(inverse, statements);
      case Part::running_mean:
        return r.store(updated("running_mean", mean), statements);
      case Part::running_variance:
        return r.store(updated("running_var", r.average(square, 1)), statements);
    }
  };
  add(Part::output, &call.results[0].tensors.at(0));
  add(Part::mean, &call.results[1].tensors.at(0));
  add(Part::inverse, &call.results[2].tensors.at(0));
  add(Part::running_mean, tensor_named(call, "running_mean"));
  add(Part::running_variance, tensor_named(call, "running_var"));
  if (call.results.size() > 3) add_unknown(statements, call.results[3].tensors.at(0));
  return statements;
}

/// The results are the gradients of the input, the weight and the bias.
inline Statements batch_norm_backward_statements(const Call& call) {
  const Strided& in = *tensor_named(call, "input");
  const Strided& grad =
      *tensor_named(call, call.find("grad_out") != nullptr ? "grad_out" : "grad_output");
  const Strided* reserve = tensor_named(call, "reserveSpace");
  if (tensor_named(call, "save_mean") == nullptr ||
      (reserve != nullptr && !reserve->range().empty()))
    return {};
  Statements statements;
  for (std::size_t i = 0; i < 3; ++i) {
    if (!call.results[i].is_tensor()) continue;
    ChannelReduction r{call, call.results[i].tensors[0], {in, grad}};
    const std::uint32_t mean = r.of_channel(*call.find("save_mean"));
    const std::uint32_t inverse = r.of_channel(r.argument("save_invstd", "save_var"));
    const std::uint32_t g = r.each(grad);
    const std::uint32_t along = r("g * (x - mean)", {{"g", g}, {"x", r.each(in)}, {"mean", mean}});
    if (i > 0) {
      r.store(i == 2 ? r.sum(g) : r("sum * inverse", {{"sum", r.sum(along)}, {"inverse", inverse}}),
              statements);
      continue;
    }
    const std::uint32_t slope =
        r("along * inverse * inverse", {{"along", r.average(along)}, {"inverse", inverse}});
    const std::uint32_t scale =
        r("inverse * weight",
          {{"inverse", inverse}, {"weight", r.of_channel(*call.find("weight"), 1)}});
    r.store(r("(g - level - (x - mean) * slope) * scale",
              {{"g", r.load(grad)},
               {"level", r("level", {{"level", r.average(g)}})},
               {"x", r.load(in)},
               {"mean", mean},
               {"slope", slope},
               {"scale", scale}}),
            statements);
  }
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
  };
  return rules;
}

}  // namespace reprise::detail
