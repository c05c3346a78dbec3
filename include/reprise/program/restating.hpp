#pragma once

// From a program with eager's bits to one for fast numerics: products and reductions get
// statements, and images and weights the layouts that suit those.

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/program/channels_last.hpp"
#include "reprise/program/library_form.hpp"
#include "reprise/program/lift.hpp"
#include "reprise/program/region.hpp"
#include "reprise/torch/sharing.hpp"

namespace reprise::detail {

/// Gives a copy of a tensor with other strides, if the tensor is constant.
using Repack = std::function<std::optional<Strided>(const Strided&, const at::DimVector&)>;

/// Gives copies of the `constants` that have no memory, for planning alone. Their addresses overlap
/// nothing, and are aligned as those of real copies would be.
inline Repack imagined_copies(RangeSet constants) {
  using Copies = std::map<std::vector<std::int64_t>, std::uintptr_t>;
  return [constants = std::move(constants), copies = std::make_shared<Copies>()](
             Strided weight, const at::DimVector& strides) -> std::optional<Strided> {
    if (!constants.contains(weight.range())) return std::nullopt;
    std::vector<std::int64_t> key{static_cast<std::int64_t>(weight.address)};
    for (const at::DimVector& part : {weight.sizes, weight.strides, strides})
      key.insert(key.end(), part.begin(), part.end());
    const std::uintptr_t unused = (std::uintptr_t{1} << 62U) + (copies->size() << 40U);
    weight.address = copies->try_emplace(std::move(key), unused).first->second;
    weight.storage = pointer_to(weight.address);
    weight.strides = strides;
    return weight;
  };
}

/// What is tried for an operation, from the first to the last resort.
enum class Means : std::uint8_t { generated, library, captured };

/// Gives `operation` the statements of `call`, which is its own with other strides or none.
inline void restate(Operation& operation, std::shared_ptr<const Call> call) {
  operation.call = std::move(call);
  if (fold_rule(operation.call->name) == nullptr) {
    choose_rule(operation, operation.rule);
  } else {
    operation.statements.clear();
    quietly([&] { operation.statements = fold_statements(*operation.call); });
  }
  operation.name = operation.call->name;
  operation.restated = true;
  // If the rule does not fit these strides, the operation gets its captured nodes back later. It
  // keeps its task until then, or it would count as dead and be left out.
  if (operation.statements.empty()) return;
  const Region alone{{}, operation.statements};
  operation.task.reads = alone.reads();
  operation.task.writes = alone.writes();
  operation.scratch.clear();
}

/// Calls `change` for each tensor of the operation, and restates it if any `changed`.
inline void displace(Operation& operation, c10::function_ref<bool(Strided&, std::size_t)> change) {
  Call call = *operation.call;
  bool changed = false;
  std::size_t position = 0;
  for (auto* values : {&call.arguments, &call.results}) {
    for (CallArgument& value : *values) {
      for (Strided& tensor : value.tensors) changed |= change(tensor, position);
      ++position;
    }
  }
  if (!changed) return;
  if (!call.captured) call.captured = operation.call;
  restate(operation, std::make_shared<Call>(std::move(call)));
}

/// The strides with which a weight is read in the order of its sums, unless it has them.
inline std::optional<at::DimVector> packed_strides(const Call& call, const Strided& weight) {
  const at::DimVector& sizes = weight.sizes;
  if (sizes.size() < 2) return std::nullopt;
  // A depthwise convolution sums over nothing but its window.
  const std::size_t inner = !is_convolution(call) ? sizes.size() - 2 : sizes[1] > 1 ? 1 : 0;
  if (sizes[inner] == 1 || weight.strides[inner] == 1) return std::nullopt;
  at::DimVector strides(sizes.size(), 1);
  std::int64_t next = sizes[inner];
  for (std::size_t d = sizes.size(); d-- > 0;) {
    if (d != inner) strides[d] = std::exchange(next, next * sizes[d]);
    if (sizes[d] > 1 && weight.strides[d] == 0) return std::nullopt;  // A copy would be larger.
  }
  return strides;
}

/// Whether the libraries' kernels are sure to be faster than a generated one: a large product fills
/// the card with theirs, and they spread a few long sums over many blocks.
inline bool is_too_large(const Loop& loop) {
  constexpr double most_multiplications = 4e9;
  constexpr std::int64_t longest_sum = 1 << 18;
  constexpr std::int64_t enough_sums = 32;
  const auto elements = static_cast<double>(loop.elements());
  return std::ranges::any_of(folds_of(loop), [&](const Term* fold) {
    const std::int64_t terms =
        fold->is_attention() ? 2 * fold->view.extents[1] : count_of(fold->view.extents);
    if (fold->is_attention() || needs_tiles(loop))
      return elements * static_cast<double>(terms) > most_multiplications;
    return terms > longest_sum && count_of(loop.shape, outer_dimensions(loop)) < enough_sums;
  });
}

/// An operation that stays as it was captured keeps the layouts of the tensors that it uses.
inline Program restated(Program program, const std::vector<Means>& means,
                        const Repack& repack = {}) {
  for (Time now = 0; now < program.size(); ++now) {
    Operation& operation = program[now];
    if (means[now] == Means::captured || operation.ahead || !operation.call ||
        fold_rule(operation.call->name) == nullptr)
      continue;
    Operation tried = operation;
    restate(tried, operation.call);
    tried.library =
        means[now] == Means::library || std::ranges::any_of(tried.statements, is_too_large);
    // cuDNN's kernels for the new layout multiply the padding.
    const auto suits_library = [&] {
      return has_folds(tried.statements) && library_form(program, {now}) &&
             !operation.call->habits.skips_padding;
    };
    if (tried.statements.empty() || (tried.library && !suits_library())) continue;
    operation = std::move(tried);
    const auto has_dot = [](const Loop& loop) {
      return std::ranges::any_of(loop.terms, [](const Term& term) { return term.is_dot(); });
    };
    if (!repack || std::ranges::none_of(operation.statements, has_dot) ||
        (operation.library && !is_convolution(*operation.call))) {
      continue;  // cuBLASLt takes either layout.
    }
    const std::shared_ptr<const Call> call = operation.call;
    displace(operation, [&](Strided& tensor, std::size_t position) {
      const auto strides =
          position == factors_of(*call)[1] ? packed_strides(*call, tensor) : std::nullopt;
      const std::optional<Strided> copy = strides ? repack(tensor, *strides) : std::nullopt;
      if (copy) tensor = *copy;
      return copy.has_value();
    });
  }
  find_last_uses(program);

  const auto is_free = [&](Time now) {
    return means[now] != Means::captured && !program[now].statements.empty();
  };
  const std::map<const void*, Planes> images =
      ChannelsLast{program, is_free}.choose(is_convolution);
  for (Time now = 0; now < program.size() && !images.empty(); ++now) {
    if (!is_free(now) || program[now].dead) continue;
    displace(program[now], [&](Strided& tensor, std::size_t /*position*/) {
      const auto image = tensor.range().empty() ? images.end() : images.find(tensor.storage);
      if (image != images.end()) tensor = image->second.moved(tensor).value();
      return image != images.end();
    });
  }
  return program;
}

}  // namespace reprise::detail
