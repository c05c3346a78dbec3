#pragma once

// Reductions, and the operators that normalize by them.

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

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
  const std::uint32_t total = r.sum(r("exp(x - top)", {{"x", r.each(in)}, {"top", top}}));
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
inline Statements norm_statements(const Call& call) {
  Strided in = call.arguments[0].tensors.at(0);
  std::vector<Strided> results;
  for (const CallArgument& result : call.results) results.push_back(result.tensors.at(0));
  // With a negative epsilon, rounding decides between a huge result and NaN.
  if (const CallArgument* eps = call.find("eps"); !eps->is_none() && eps->number().toDouble() < 0)
    return {};
  const bool centres = results.size() == 3;
  const CallArgument* group = call.find("group");
  Reduction::Axes axes{false, false, true, true};
  at::DimVector channels;
  if (group == nullptr) {
    axes = last_axes(call, in);
  } else {
    channels = {group->host.toInt(), in.sizes.at(1) / group->host.toInt(), 1};
    in = reshaped(in, {in.sizes[0], channels[0], channels[1], call.find("HxW")->host.toInt()});
    results[0] = reshaped(results[0], in.sizes);
  }
  const auto parameter = [&](Reduction& r, std::string_view name, double otherwise) {
    const Strided* given = tensor_named(call, name);
    if (given == nullptr) return r.number(otherwise, r.compute());
    return r.load(group == nullptr ? *given : reshaped(*given, channels));
  };
  const bool is_exact = call.habits.order != 0;
  const auto mean = [&](Reduction& r) {
    if (is_exact) return r.running_moments(in, centres)[0];
    return centres ? r.mean(r.each(in)) : r.number(0, r.compute());
  };
  const std::string_view square = call.habits.spreads_infinity ? "x * x + (x - x)" : "x * x";
  const auto inverse = [&](Reduction& r) {
    const CallArgument& eps = *call.find("eps");
    const double smallest = r.compute() == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
    const std::uint32_t variance = is_exact  ? r.running_moments(in, centres)[1]
                                   : centres ? r.variance(in)
                                             : r.mean(r(square, {{"x", r.each(in)}}));
    return r(
        "rsqrt(v + eps)",
        {{"v", variance}, {"eps", r.number(eps.is_none() ? smallest : eps.number(), r.compute())}});
  };

  Statements statements;
  Reduction r{results[0], axes, {in}};
  // Adding no bias keeps the sign of a zero, and so does adding -0.
  const std::string_view formula = tensor_named(call, "weight") != nullptr
                                       ? "mad(weight, inverse * (x - mean), bias)"
                                       : "mad(inverse, x - mean, bias)";
  r.store(r(formula, {{"x", r.load(in)},
                      {"mean", mean(r)},
                      {"inverse", inverse(r)},
                      {"weight", parameter(r, "weight", 1)},
                      {"bias", parameter(r, "bias", -0.0)}}),
          statements);
  for (std::size_t i = 1; i < results.size(); ++i) {
    Reduction saved{with_axes(results[i], axes), axes, {in}};
    saved.store(i + 1 < results.size() ? mean(saved) : inverse(saved), statements);
  }
  return statements;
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
      {"native_layer_norm_backward", layer_norm_backward_statements},
  };
  return rules;
}

}  // namespace reprise::detail
