#pragma once

// Gives the products and reductions of a program statements, and its images and weights the layouts
// that suit those.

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
#include "reprise/program/orders.hpp"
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

/// Whether the operation may get tensors with other layouts or addresses.
inline bool is_restatable(const Operation& operation, Means means) {
  return means != Means::captured && !operation.statements.empty();
}

/// Gives `operation` the statements of `call`, which is its own with other strides or none.
inline void restate(Operation& operation, std::shared_ptr<const Call> call) {
  operation.call = std::move(call);
  if (fold_rule(*operation.call) == nullptr) {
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

/// Whether the libraries' kernels are sure to be faster than a generated one. A large product fills
/// the card with theirs, which only a pipeline or the kernel for tall products can match. They also
/// spread a few long sums over many blocks.
inline bool is_too_large(const Loop& loop, const Card& card) {
  constexpr std::int64_t longest_sum = 1 << 18;
  constexpr std::int64_t enough_sums = 32;
  const bool fills_card = (card.has_pipelines() && Passes::of(loop)) || suits_tall(loop, card);
  if (has_attention(loop) || needs_tiles(loop))
    return multiplications_of(loop) > (fills_card ? 2e11 : 4e9);
  return count_of(loop.shape, outer_dimensions(loop)) < enough_sums &&
         std::ranges::any_of(
             folds_of(loop),
             [](const Term* fold) { return count_of(fold->view.extents) > longest_sum; });
}

/// What `restated` has to go by.
struct Restating {
  Card card;
  /// Sums have to be taken in libtorch's order. `Operation::rule` says which of its `orders_of`.
  bool is_exact = false;
  Repack repack{};
};

/// The operation with statements for its folds, if it is to have any.
inline std::optional<Operation> with_folds(const Program& program, Time now, Means means,
                                           const Restating& how) {
  Operation operation = program[now];
  const auto call = std::make_shared<Call>(*operation.call);
  if (how.is_exact) {
    const Orders orders = orders_of(*call, how.card);
    if (operation.rule >= orders.size()) return std::nullopt;
    call->habits.order = orders[operation.rule];
  }
  restate(operation, call);
  const auto is_large = [&](const Loop& loop) { return is_too_large(loop, how.card); };
  operation.library = means == Means::library || is_backward_convolution(*call) ||
                      std::ranges::any_of(operation.statements, is_large);
  // cuDNN's kernels for the new layout multiply the padding.
  const auto suits_library = [&] {
    return !how.is_exact && has_folds(operation.statements) && library_form(program, {now}) &&
           !call->habits.skips_padding;
  };
  if (operation.statements.empty() || (operation.library && !suits_library())) return std::nullopt;

  if (how.is_exact && !has_folds(operation.statements)) return std::nullopt;
  if (!how.repack || !has_dots(operation.statements) || is_backward_convolution(*call) ||
      (operation.library && !is_convolution(*call))) {
    return operation;  // cuBLASLt takes either layout.
  }
  displace(operation, [&](Strided& tensor, std::size_t position) {
    const auto strides =
        position == factors_of(*call)[1] ? packed_strides(*call, tensor) : std::nullopt;
    const std::optional<Strided> copy = strides ? how.repack(tensor, *strides) : std::nullopt;
    if (copy) tensor = *copy;
    return copy.has_value();
  });
  return operation;
}

/// An operation that stays as it was captured keeps the layouts of the tensors that it uses.
inline Program restated(Program program, const std::vector<Means>& means, const Restating& how) {
  bool any = false;
  for (Time now = 0; now < program.size(); ++now) {
    const Operation& operation = program[now];
    if (means[now] == Means::captured || operation.ahead || operation.is_added || !operation.call ||
        fold_rule(*operation.call) == nullptr)
      continue;
    if (std::optional<Operation> changed = with_folds(program, now, means[now], how)) {
      program[now] = *std::move(changed);
      any = true;
    }
  }
  if (!any) return program;
  find_last_uses(program);

  const auto is_free = [&](Time now) { return is_restatable(program[now], means[now]); };
  const std::map<const void*, Planes> images = ChannelsLast{program, is_free}.choose();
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
