#pragma once

// CUDA kernels check some arguments with asserts, which end the process's use of the GPU. These are
// the same checks, made before the launch.

#include <ATen/ATen.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "reprise/torch/operands.hpp"
#include "reprise/torch/operators.hpp"

namespace reprise::detail {

inline std::optional<std::string> outside_of(const at::Tensor& index, std::int64_t size,
                                             bool from_the_end = false) {
  if (index.numel() == 0 || !c10::isIntegralType(index.scalar_type(), false)) return std::nullopt;
  const auto [least, most] = at::aminmax(index);
  const at::Tensor ends = at::stack({least, most}).to(at::kCPU, at::kLong);
  const auto low = ends[0].item<std::int64_t>();
  const auto high = ends[1].item<std::int64_t>();
  if (low >= (from_the_end ? -size : 0) && high < size) return std::nullopt;
  return c10::str("the index ", high < size ? low : high, " for ", size, " places");
}

inline std::optional<std::string> outside_of_any(const at::Tensor& self,
                                                 c10::ArrayRef<c10::IValue> indices) {
  std::int64_t dim = 0;
  for (const c10::IValue& each : indices) {
    const at::Tensor index = each.isTensor() ? each.toTensor() : at::Tensor{};
    const bool mask = index.defined() && index.element_size() == 1;
    if (index.defined() && !mask && dim < self.dim()) {
      if (auto found = outside_of(index, self.size(dim), true)) return found;
    }
    dim += mask ? index.dim() : 1;
  }
  return std::nullopt;
}

/// Describes the argument on which the operator's kernel would fail an assert. The host waits.
[[gnu::cold]] inline std::optional<std::string> bad_argument(const OperatorFacts& facts,
                                                             c10::ArrayRef<c10::IValue> arguments) {
  const std::string_view name = facts.base_name;
  if (name.empty() || arguments.empty() || !arguments[0].isTensor()) return std::nullopt;
  const auto tensor = [&](std::string_view wanted) {
    const c10::IValue* value = facts.find(arguments, wanted);
    return value != nullptr && value->isTensor() ? value->toTensor() : at::Tensor{};
  };
  const auto unless = [](const at::Tensor& fine, const char* fault) {
    return fine.all().item<bool>() ? std::nullopt : std::optional<std::string>{fault};
  };
  const at::Tensor& self = arguments[0].toTensor();
  const at::Tensor index = tensor("index");
  const c10::IValue* dim = facts.find(arguments, "dim");
  if (!self.defined() || self.layout() != at::kStrided) return std::nullopt;

  if (index.defined() && dim != nullptr && dim->isInt() && !name.ends_with("backward") &&
      self.dim() > 0) {
    return outside_of(index, self.size(dim->toInt()), name.starts_with("index_fill"));
  }
  if (name == "embedding" && self.dim() > 0) return outside_of(tensor("indices"), self.size(0));
  if (is_any_of(name, {"take", "put_"})) return outside_of(index, self.numel(), true);
  if (is_any_of(name, {"index", "index_put_"}))
    return outside_of_any(self, arguments[1].toListRef());
  if (is_any_of(name, {"_embedding_bag", "_embedding_bag_forward_only"})) {
    const at::Tensor offsets = tensor("offsets");
    const at::Tensor indices = tensor("indices");
    if (auto found = outside_of(indices, self.size(0))) return found;
    if (offsets.dim() != 1 || offsets.numel() == 0) return std::nullopt;
    return unless(
        (offsets.diff() >= 0).all() & (offsets[0] == 0) & (offsets[-1] <= indices.numel()),
        "offsets that do not rise from 0 to at most the number of indices");
  }
  if (is_any_of(name, {"nll_loss_forward", "nll_loss2d_forward"})) {
    const at::Tensor target = tensor("target");
    const std::int64_t ignored = facts.find(arguments, "ignore_index")->toInt();
    return outside_of(target.masked_fill(target == ignored, 0), self.size(self.dim() > 1 ? 1 : 0));
  }
  if (name == "repeat_interleave" && facts.parameters[0].name == "repeats" &&
      arguments[1].isInt()) {
    return unless((self >= 0).all() & (self.sum() == arguments[1].toInt()),
                  "repeats that do not add up to output_size");
  }
  if (name == "binary_cross_entropy") {
    const at::Tensor target = tensor("target");
    return unless((self.clamp(0, 1) == self).all() & (target.clamp(0, 1) == target).all(),
                  "probabilities outside 0 to 1");
  }
  if (name == "multinomial") {
    return unless((self.isfinite() & (self >= 0)).all() & (self.sum(-1) > 0).all(),
                  "weights that are no distribution");
  }
  return name == "_assert_async" ? unless(self, "a condition that is false") : std::nullopt;
}

/// Puts arguments that pass those asserts in the place of the bad ones.
[[gnu::cold]] inline void make_harmless(const OperatorFacts& facts,
                                        std::span<c10::IValue> arguments) {
  if (facts.base_name == "repeat_interleave") {
    const at::Tensor repeats = at::zeros_like(arguments[0].toTensor());
    repeats.slice(0, 0, 1).fill_(arguments[1].toInt());
    arguments[0] = repeats;
    return;
  }
  const bool chances =
      is_any_of(facts.base_name, {"multinomial", "binary_cross_entropy", "_assert_async"});
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view name = facts.parameters[i].name;
    if (!is_any_of(name, {"index", "indices", "offsets", "target", chances ? "self" : ""}))
      continue;
    arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& bad) {
      if (chances) return at::Tensor{at::ones_like(bad).requires_grad_(bad.requires_grad())};
      return bad.element_size() > 1 ? at::zeros_like(bad) : bad;
    });
  }
}

}  // namespace reprise::detail
