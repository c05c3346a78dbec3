#pragma once

// What the operators of a padded run and of an unpadded one show.

#include <ATen/ATen.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/script/signature.hpp"
#include "reprise/state/compare.hpp"
#include "reprise/torch/bad_indices.hpp"
#include "reprise/torch/digest.hpp"
#include "reprise/torch/operands.hpp"
#include "reprise/trace/hooks.hpp"

namespace reprise::detail {

/// One top-level operator of a run.
struct OperatorUse {
  using Shapes = std::vector<at::DimVector>;

  std::string_view name;
  Shapes in{};
  Shapes out{};
  bool may_draw = false;
  /// What it made of numbers that rounding could tip. For a threshold, its arguments too.
  at::Tensor decision{};
  Stack arguments{};
};
using OperatorUses = std::vector<OperatorUse>;

/// Whether the two runs draw for other shapes, and so get other numbers.
inline bool draws_differ(const OperatorUses& a, const OperatorUses& b) {
  const auto draws_of = [](const OperatorUses& uses) {
    std::vector<OperatorUse::Shapes> shapes;
    for (const OperatorUse& use : uses) {
      if (use.may_draw) shapes.insert(shapes.end(), {use.in, use.out});
    }
    return shapes;
  };
  return draws_of(a) != draws_of(b);
}

/// Whether each operator that makes a difference between the shapes of two runs disappear would do
/// so for any sizes, as a sum does. A slice or a strided convolution does so only for some.
inline bool shapes_are_settled(const OperatorUses& a, const OperatorUses& b) {
  const auto differences = [](const OperatorUse::Shapes& x, const OperatorUse::Shapes& y) {
    std::set<std::pair<std::int64_t, std::int64_t>> pairs;
    for (std::size_t i = 0; i < std::min(x.size(), y.size()); ++i) {
      for (std::size_t d = 0; d < std::min(x[i].size(), y[i].size()); ++d) {
        if (x[i][d] != y[i][d]) pairs.emplace(x[i][d], y[i][d]);
      }
    }
    return pairs.size();
  };
  return std::ranges::equal(a, b, [&](const OperatorUse& x, const OperatorUse& y) {
    if (x.name != y.name) return false;
    if (differences(x.out, y.out) >= differences(x.in, y.in)) return true;
    const std::string_view name = x.name.substr(x.name.rfind(':') + 1);
    return x.name.starts_with("aten::") &&
           (has_any_of(name, {"sum", "norm", "index", "scatter", "embedding", "attention", "new_",
                              "loss", "mm"}) ||
            is_any_of(name,
                      {"mean",   "prod",   "amax", "amin",  "max",    "min",     "argmax", "argmin",
                       "var",    "std",    "any",  "all",   "matmul", "linear",  "mv",     "dot",
                       "gather", "select", "cat",  "stack", "view",   "reshape", "flatten"}));
  });
}

/// The parts of two tensors that both have, if their ranks and dtypes agree.
inline std::optional<std::pair<at::Tensor, at::Tensor>> common_corners(const at::Tensor& a,
                                                                       const at::Tensor& b) {
  if (a.dim() != b.dim() || a.scalar_type() != b.scalar_type()) return std::nullopt;
  at::DimVector sizes;
  for (std::int64_t d = 0; d < a.dim(); ++d) sizes.push_back(std::min(a.size(d), b.size(d)));
  return std::pair{corner(a, sizes), corner(b, sizes)};
}

/// Keeps a run's operators from failing asserts on the device, and notes their shapes.
///
/// Other shapes get other kernels, whose rounding may tip a `topk` or a threshold, and all that
/// follows from it. So a run can follow the decisions of a `lead`, where those were that close.
class PaddingProbe final : public Inspector {
 public:
  /// What stopped the latest run, and what the user is told to do about that.
  std::optional<std::string> refused;
  std::string remedy =
      "an eager call would fail an assert on the device, so give that operator valid values";
  /// Those of the latest run, while it `notes` them.
  bool notes = false;
  OperatorUses uses;

  /// `precision` is relative to a tensor's `Scale`. `lead` must last until this is called again.
  void follow(const OperatorUses* lead, double precision = 0) {
    precision_ = precision;
    leads_.clear();
    for (std::size_t i = 0; lead != nullptr && i < lead->size(); ++i)
      leads_[(*lead)[i].name].push_back(&(*lead)[i]);
  }

 private:
  void begin_run(bool repeat) override {
    guards_ = !repeat;
    refused.reset();
    uses.clear();
    seen_.clear();
    room_ = std::size_t{256} << 20U;
  }

  void before(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments,
              bool top_level) override {
    const at::NoGradGuard no_grad;
    if (const auto fault = guards_ ? bad_argument(facts, arguments) : std::nullopt) {
      refused = c10::str(facts.name, " is given ", *fault);
      raise(Errc::body_threw, *refused, "; ", remedy);
    }
    if (!notes) return;
    if (top_level) {
      uses.push_back({facts.name, shapes_of(arguments)});
      arguments_ = selects(facts) || has_threshold(facts) ? arguments.vec() : Stack{};
    }
    if (!uses.empty()) uses.back().may_draw |= facts.draws(arguments) || facts.base_name.empty();
  }

  void after(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> results) override {
    if (!notes || uses.empty()) return;
    OperatorUse& use = uses.back();
    use.out = shapes_of(results);
    const std::size_t occurrence = seen_[use.name]++;
    const Stack arguments = std::exchange(arguments_, {});
    if (arguments.empty() || !is_dense(arguments[0]) || !is_dense(results.back())) return;
    const at::Tensor& self = arguments[0].toTensor();
    const at::Tensor& result = results.back().toTensor();
    if (!self.is_floating_point() || (facts.view && result.is_floating_point())) return;
    const c10::IValue* dim = facts.find(arguments, "dim");
    if (selects(facts) && (dim == nullptr || (dim->isInt() ? self.dim() == 0 : self.dim() != 1)))
      return;

    const at::NoGradGuard no_grad;
    const at::AutoDispatchBelowADInplaceOrView unversioned;
    if (leads_.empty()) return keep(use, selects(facts) ? Stack{} : arguments, result);
    const std::vector<const OperatorUse*>& leads = leads_[use.name];
    if (occurrence >= leads.size() || !leads[occurrence]->decision.defined()) return;
    const OperatorUse& lead = *leads[occurrence];
    const auto both = common_corners(lead.decision, result);
    if (!both || same_bits(both->first, both->second)) return;
    if (selects(facts)
            ? is_tie(self, dim->isInt() ? c10::maybe_wrap_dim(dim->toInt(), self.dim()) : 0, lead,
                     *both)
            : std::ranges::equal(lead.arguments, arguments,
                                 [&](auto& a, auto& b) { return is_near(a, b); })) {
      both->second.copy_(both->first);
    }
  }

  /// Its last result has places in its first argument.
  static bool selects(const OperatorFacts& facts) {
    return is_any_of(facts.base_name, {"topk", "sort", "argsort", "argmax", "argmin", "max", "min",
                                       "kthvalue", "median", "nanmedian"});
  }

  static bool has_threshold(const OperatorFacts& facts) {
    return is_any_of(facts.base_name, {"gt", "ge", "lt", "le", "eq", "ne", "greater",
                                       "greater_equal", "less", "less_equal", "round", "floor",
                                       "ceil", "trunc", "sign", "to", "multinomial"}) ||
           is_any_of(facts.base_name,
                     {"sgn", "threshold_backward", "leaky_relu_backward", "hardtanh_backward",
                      "hardswish_backward", "hardsigmoid_backward"});
  }

  static bool is_dense(const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && is_plain(value.toTensor());
  }

  static OperatorUse::Shapes shapes_of(c10::ArrayRef<c10::IValue> values) {
    OperatorUse::Shapes shapes;
    for_each_tensor_of(values, [&](const at::Tensor& tensor) {
      if (!tensor.is_nested()) shapes.emplace_back(tensor.sizes());
    });
    return shapes;
  }

  void keep(OperatorUse& use, const Stack& arguments, const at::Tensor& result) {
    std::size_t bytes = result.nbytes();
    for (const c10::IValue& value : arguments)
      bytes += is_dense(value) ? value.toTensor().nbytes() : 0;
    if (bytes > room_) return;
    room_ -= bytes;
    use.decision = result.clone();
    for (const c10::IValue& value : arguments)
      use.arguments.push_back(is_dense(value) ? value.toTensor().clone() : value);
  }

  /// Whether the places that the lead chose are as good as this run's, and those are no padding.
  [[nodiscard]] bool is_tie(const at::Tensor& self, std::int64_t dim, const OperatorUse& lead,
                            const std::pair<at::Tensor, at::Tensor>& places) const {
    if (std::ssize(lead.in[0]) != self.dim()) return false;
    const std::int64_t size = std::min(lead.in[0][dim], self.size(dim));
    if (outside_of(places.first, size) || outside_of(places.second, size)) return false;
    const auto chosen = [&](const at::Tensor& index) {
      return self.gather(dim, index.dim() < self.dim() ? index.unsqueeze(dim) : index)
          .to(at::kDouble);
    };
    const at::Tensor a = chosen(places.first);
    const at::Tensor b = chosen(places.second);
    at::Tensor real = self;
    for (std::int64_t d = 0; d < self.dim(); ++d) real = real.slice(d, 0, lead.in[0][d]);
    const Scale scale = scale_of(real);
    const at::Tensor rounding = a.abs().nan_to_num(0, 0).clamp_min(scale.bulk) * tolerance_of(self);
    return ((a == b) | ((a - b).abs() <= rounding)).all().item<bool>();
  }

  [[nodiscard]] bool is_near(const c10::IValue& lead, const c10::IValue& own) const {
    if (!is_dense(lead) || !is_dense(own)) return digest_of(lead) == digest_of(own);
    const auto both = common_corners(lead.toTensor(), own.toTensor());
    return both &&
           distance(both->first, both->second, tolerance_of(both->first), 0).beyond_rounding == 0;
  }

  [[nodiscard]] double tolerance_of(const at::Tensor& x) const {
    return x.is_floating_point() ? std::max(precision_, rounding_tolerance(x.scalar_type())) : 0;
  }

  bool guards_ = true;
  double precision_ = 0;
  std::map<std::string_view, std::vector<const OperatorUse*>> leads_;
  std::map<std::string_view, std::size_t> seen_;
  Stack arguments_;  ///< Of the operator under way, if it decides something.
  std::size_t room_ = 0;
};

}  // namespace reprise::detail
