#pragma once

// Reductions, and the operators that normalize by them.

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "reprise/program/loss_rules.hpp"
#include "reprise/program/reduction.hpp"

namespace reprise::detail {

/// For `sum`, `mean`, `amax`, `var` and their like.
inline Statements reduce_statements(const Call& call) {
  const std::string_view name = call.name.substr(call.name.rfind(':') + 1);
  const Strided& in = call.arguments[0].tensors.at(0);
  const Strided& first = call.results[0].tensors.at(0);
  const CallArgument* order = call.find("ord");
  const CallArgument* correction = call.find("correction");
  // Otherwise libtorch would round the input first.
  if (c10::promoteTypes(in.dtype, first.dtype) != first.dtype || call.find("other") != nullptr ||
      call.find("unbiased") != nullptr || (order != nullptr && order->number().toDouble() != 2)) {
    return {};
  }
  const Reduction::Axes axes = axes_of(call, in);
  Statements statements;
  Reduction r{with_axes(first, axes), axes, {in}};
  if (correction != nullptr) {
    const std::uint32_t spread =
        r.variance(in, correction->is_none() ? 1 : correction->number().toDouble());
    r.store(name.starts_with("std") ? r("sqrt(v)", {{"v", spread}}) : spread, statements);
  } else if (order != nullptr) {
    r.store(r("sqrt(v)", {{"v", r.sum(r("x * x", {{"x", r.each(in)}}))}}), statements);
  } else if (name == "mean" && call.habits.order != 0) {
    const auto outputs = static_cast<float>(c10::multiply_integers(first.sizes));
    const float share = outputs / static_cast<float>(c10::multiply_integers(in.sizes));
    r.store(r("sum * share", {{"sum", r.sum(r.each(in))}, {"share", r.number(share, at::kFloat)}}),
            statements);
  } else if (name == "sum" || name == "mean") {
    r.store(name == "sum" ? r.sum(r.each(in)) : r.mean(r.each(in)), statements);
  } else {
    r.store(r.extreme(name.ends_with("max") ? Fold::max : Fold::min, r.each(in)), statements);
  }
  if (call.results.size() > 1 && correction != nullptr) {
    Reduction second{with_axes(call.results[1].tensors.at(0), axes), axes, {in}};
    second.store(second.mean(second.each(in)), statements);
  } else if (call.results.size() > 1) {
    add_unknown(statements, call.results[1].tensors.at(0));
  }
  return statements;
}

/// For `all` and `any`, which attention uses to find rows that are masked.
inline Statements truth_statements(const Call& call) {
  const Strided& in = call.arguments[0].tensors.at(0);
  const CallArgument* dim = call.find("dim");
  if (dim != nullptr && dim->host.isList() && dim->host.toListRef().empty()) return {};
  const Reduction::Axes axes = axes_of(call, in);
  Reduction r{with_axes(call.results[0].tensors.at(0), axes), axes, {in}};
  const std::uint32_t truth = r.apply("x != 0", in.dtype, {{"x", r.each(in)}});
  Statements statements;
  r.store(r.extreme(call.name.ends_with("any") ? Fold::max : Fold::min, truth), statements);
  return statements;
}

inline Statements softmax_statements(const Call& call) {
  const Strided& in = call.arguments[0].tensors.at(0);
  Reduction r{call.results[0].tensors.at(0), axes_of(call, in), {in}};
  const std::uint32_t top = r.extreme(Fold::max, r.each(in));
  const std::uint32_t total = r.sum(r("exp(x - top)", {{"x", r.each(in)}, {"top", top}}),
                                    call.habits.order != 0 ? Fold::lane_sum : Fold::sum);
  Statements statements;
  r.store(r(call.name.ends_with("log_softmax") ? "x - top - log(total)" : "exp(x - top) / total",
            {{"x", r.load(in)}, {"top", top}, {"total", total}}),
          statements);
  return statements;
}

inline Statements softmax_backward_statements(const Call& call) {
  const Strided& grad = call.arguments[0].tensors.at(0);
  const Strided& out = call.arguments[1].tensors.at(0);
  const bool log = call.name.find("log") != std::string_view::npos;
  Reduction r{call.results[0].tensors.at(0), axes_of(call, grad), {grad, out}};
  const std::uint32_t total =
      r.sum(log ? r.each(grad) : r("g * y", {{"g", r.each(grad)}, {"y", r.each(out)}}));
  Statements statements;
  r.store(r(log ? "g - exp(y) * total" : "y * (g - total)",
            {{"g", r.load(grad)}, {"y", r.load(out)}, {"total", total}}),
          statements);
  return statements;
}

/// Those of the argument `normalized_shape`.
inline Reduction::Axes last_axes(const Call& call, const Strided& in) {
  Reduction::Axes axes(in.sizes.size() - call.find("normalized_shape")->host.toDimVector().size());
  axes.resize(in.sizes.size(), true);
  return axes;
}

/// Layer, group and RMS norm. The results after the first are the mean, if one is taken, and one
/// over the deviation.
class Norm {
 public:
  explicit Norm(const Call& call)
      : call_(&call), in_(call.arguments[0].tensors.at(0)), is_exact_(call.habits.order != 0) {
    for (const CallArgument& result : call.results) results_.push_back(result.tensors.at(0));
    const CallArgument* group = call.find("group");
    if (group == nullptr) {
      axes_ = last_axes(call, in_);
      kind_ = results_.size() == 3 ? Fold::moments : Fold::squares;
      return;
    }
    channels_ = {group->host.toInt(), in_.sizes.at(1) / group->host.toInt(), 1};
    in_ = reshaped(in_, {in_.sizes[0], channels_[0], channels_[1], call.find("HxW")->host.toInt()});
    results_[0] = reshaped(results_[0], in_.sizes);
  }

  [[nodiscard]] Statements statements() const {
    Statements all;
    for (std::size_t i = 0; i < results_.size(); ++i) {
      Reduction r{with_axes(results_[i], axes_), axes_, {in_}, /*in_order=*/is_exact_group_norm()};
      r.store(i == 0 ? normalized(r) : i + 1 < results_.size() ? mean(r) : inverse(r), all);
    }
    return all;
  }

 private:
  [[nodiscard]] bool is_exact_group_norm() const {
    return is_exact_ && kind_ == Fold::group_moments;
  }

  /// libtorch's group norm keeps its epsilon and its statistics in the dtype of its input.
  std::uint32_t as_kept(Reduction& r, std::uint32_t value) const {
    return is_exact_group_norm() ? r.apply("x_", in_.dtype, {{"x", value}}) : value;
  }

  std::uint32_t mean(Reduction& r) const {
    if (is_exact_) return as_kept(r, r.running_moments(in_, kind_)[0]);
    return kind_ != Fold::squares ? r.mean(r.each(in_)) : r.number(0, r.compute());
  }

  std::uint32_t variance(Reduction& r) const {
    if (is_exact_) return r.running_moments(in_, kind_)[1];
    if (kind_ != Fold::squares) return r.variance(in_);
    return r.mean(
        r(call_->habits.spreads_infinity ? "x * x + (x - x)" : "x * x", {{"x", r.each(in_)}}));
  }

  std::uint32_t inverse(Reduction& r) const {
    const CallArgument& given = *call_->find("eps");
    const double smallest = r.compute() == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
    const std::uint32_t eps = r.number(given.is_none() ? smallest : given.number(), r.compute());
    return as_kept(r, r("rsqrt(v + eps)", {{"v", variance(r)}, {"eps", as_kept(r, eps)}}));
  }

  std::uint32_t normalized(Reduction& r) const {
    const Strided* weight = tensor_named(*call_, "weight");
    const Strided* bias = tensor_named(*call_, "bias");
    const auto parameter = [&](const Strided* given, double otherwise) {
      if (given == nullptr) return r.number(otherwise, r.compute());
      return r.load(channels_.empty() ? *given : reshaped(*given, channels_));
    };
    const bool has_shift = is_exact_group_norm() && (weight != nullptr || bias != nullptr);
    const std::string_view formula =
        has_shift           ? "mad(inverse * weight, x, bias - product(inverse * weight, mean))"
        : weight != nullptr ? "mad(weight, inverse * (x - mean), bias)"
                            : "mad(inverse, x - mean, bias)";
    // Adding no bias keeps the sign of a zero, and so does adding -0.
    return r(formula, {{"x", r.load(in_)},
                       {"mean", mean(r)},
                       {"inverse", inverse(r)},
                       {"weight", parameter(weight, 1)},
                       {"bias", parameter(bias, has_shift ? 0.0 : -0.0)}});
  }

  const Call* call_;
  Strided in_;
  bool is_exact_;
  std::vector<Strided> results_;
  /// These three start as those of a group norm, whose input is seen with four dimensions.
  Fold kind_ = Fold::group_moments;
  Reduction::Axes axes_{false, false, true, true};
  at::DimVector channels_;
};

inline Statements norm_statements(const Call& call) {
  // With a negative epsilon, rounding decides between a huge result and NaN.
  const CallArgument& eps = *call.find("eps");
  return !eps.is_none() && eps.number().toDouble() < 0 ? Statements{} : Norm{call}.statements();
}

inline Statements layer_norm_backward_statements(const Call& call) {
  const Strided& grad = call.arguments[0].tensors.at(0);
  const Strided& in = *tensor_named(call, "input");
  Reduction::Axes axes = last_axes(call, in);
  const Strided mean = with_axes(*tensor_named(call, "mean"), axes);
  const Strided inverse = with_axes(*tensor_named(call, "rstd"), axes);
  Reduction::Axes rows = axes;
  rows.flip();
  const auto normalized = [&](Reduction& r, bool folded) {
    const auto get = [&](const Strided& of) { return folded ? r.each(of) : r.load(of); };
    return r("(x - mean) * inverse",
             {{"x", get(in)}, {"mean", get(mean)}, {"inverse", get(inverse)}});
  };

  Statements statements;
  if (call.results[0].is_tensor()) {
    const Strided* given = tensor_named(call, "weight");
    const Strided weight = given != nullptr ? with_axes(*given, rows) : grad;
    Reduction r{call.results[0].tensors[0], axes, {in, grad, weight}};
    const auto scaled = [&](bool folded) {
      const auto get = [&](const Strided& of) { return folded ? r.each(of) : r.load(of); };
      return given == nullptr ? get(grad) : r("g * w", {{"g", get(grad)}, {"w", get(weight)}});
    };
    const std::uint32_t along =
        r.mean(r("g * y", {{"g", scaled(true)}, {"y", normalized(r, true)}}));
    r.store(r("inverse * (g - level - y * along)", {{"inverse", r.load(inverse)},
                                                    {"g", scaled(false)},
                                                    {"level", r.mean(scaled(true))},
                                                    {"y", normalized(r, false)},
                                                    {"along", along}}),
            statements);
  }
  for (std::size_t i = 1; i < 3; ++i) {
    if (!call.results[i].is_tensor()) continue;
    Reduction r{with_axes(call.results[i].tensors[0], rows), rows, {in, grad, mean, inverse}};
    const std::uint32_t g = r.each(grad);
    r.store(r.sum(i == 1 ? r("g * y", {{"g", g}, {"y", normalized(r, true)}}) : g), statements);
  }
  return statements;
}

inline std::span<const FoldRule> reduction_rules() {
  static constexpr FoldRule rules[] = {
      // NOLINT(*-avoid-c-arrays)
      {"sum", reduce_statements},
      {"mean", reduce_statements},
      {"amax", reduce_statements},
      {"amin", reduce_statements},
      {"max", reduce_statements},
      {"min", reduce_statements},
      {"var", reduce_statements},
      {"std", reduce_statements},
      {"var_mean", reduce_statements},
      {"std_mean", reduce_statements},
      {"linalg_vector_norm", reduce_statements},
      {"all", truth_statements, false},
      {"any", truth_statements, false},
      {"_softmax", softmax_statements},
      {"_log_softmax", softmax_statements},
      {"_softmax_backward_data", softmax_backward_statements},
      {"_log_softmax_backward_data", softmax_backward_statements},
      {"native_layer_norm", norm_statements},
      {"native_group_norm", norm_statements},
      {"_fused_rms_norm", norm_statements},
      {"nll_loss_forward", total_loss_statements, true, reduces_losses},
      {"native_layer_norm_backward", layer_norm_backward_statements},
  };
  return rules;
}

}  // namespace reprise::detail
