#pragma once

// Describes a loop without folds to templates/pointwise.hpp.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "reprise/codegen/emitter.hpp"
#include "reprise/codegen/launch_plan.hpp"

namespace reprise::detail {

/// The members of the struct for `loop`. Only its terms count, and not its views. The operands of
/// `variant` are its loads and numbers, and then its stores.
inline std::string describe_pointwise(Loop loop, const KernelVariant& variant, Formulas& formulas,
                                      bool starts_early) {
  Emitter::Words words;
  std::size_t operand = 0;
  // The view that the emitter gets only tells how the operand moves within a pack.
  const auto take = [&](View& view, std::vector<std::size_t>& places) {
    places.push_back(parameter_words(variant.rank, operand));
    view = {.dtype = variant.dtypes.at(operand), .step = view.step};
    const Reach reach = variant.reach.at(operand++);
    view.strides = {view.item() * (reach == Reach::spaced ? 2 : reach == Reach::packed ? 1 : 0)};
  };
  for (Term& term : loop.terms) {
    if (term.kind == Term::Kind::apply) words.of_terms.push_back(0);
    if (term.kind != Term::Kind::apply) take(term.view, words.of_terms);
  }
  for (Store& store : std::exchange(loop.stores, {})) {
    if (variant.reach.at(operand) == Reach::unused) {
      ++operand;
      continue;
    }
    take(store.view, words.of_stores);
    loop.stores.push_back(std::move(store));
  }

  Emitter emit{loop, formulas, std::move(words)};
  const bool has_remainder = variant.rank == 1 && variant.width > 1;
  emit.type("Index", variant.wide ? "uint64_t" : "uint32_t");
  emit.type("At", c10::str("Indices<", int{variant.rank}, ", Index>"));
  emit.constants({{"threads", elementwise_threads}});
  emit.flags({{"has_remainder", has_remainder}, {"starts_early", starts_early}});
  const auto packs = [&](std::string_view name, std::int64_t width, std::int64_t batch) {
    emit.structure(name, [&] {
      emit.constants({{"width", width}, {"batch", batch}});
      emit.stores({emit.load_set("Loads", loads_for(loop, stored_terms(loop)), {{width, 0}})});
    });
  };
  packs("Packs", variant.width, variant.unroll);
  if (has_remainder) packs("Remainder", 1, 1);
  return std::move(emit).finish("", 0, 0).members;
}

/// The elements for each thread. A small kernel ends sooner on many threads, and a large one
/// moves memory faster in packs, as long as its operands fit into registers.
inline std::int64_t share_of(std::int64_t elements, std::size_t operands) {
  const std::int64_t wanted = elements <= (1 << 16) ? 1 : elements <= (1 << 21) ? 4 : 16;
  return std::min<std::int64_t>(wanted, std::bit_floor(96 / operands));
}

/// If the loop changes the layout of a tensor, this is the dimension along which the elements that
/// it loads are neighbours.
inline std::optional<std::size_t> crossing_dimension(const Loop& loop) {
  constexpr std::int64_t fewest_elements = 1 << 14;
  if (loop.shape[0] % 4 != 0 || loop.elements() < fewest_elements) return std::nullopt;
  for (const Term& term : loop.terms) {
    const Shape& strides = term.view.strides;
    if (term.kind != Term::Kind::load || term.is_indexed() || strides[0] <= term.view.item())
      continue;
    const auto* const dense = std::ranges::find(strides, term.view.item());
    if (dense != strides.end()) return dense - strides.begin();
  }
  return std::nullopt;
}

/// Reorders such a loop so that a warp uses whole sectors of memory on both sides. Its threads
/// store one sector of 32 bytes, and then go on along the `crossing` dimension.
inline void walk_across(Loop& loop, std::size_t crossing) {
  const std::int64_t run = width_for(loop.shape[0], 32 / loop.stores[0].view.item());
  if (run < loop.shape[0]) {
    loop.split(0, run);
    ++crossing;
  }
  const auto to_second_place = [crossing](Shape& numbers) {
    std::rotate(numbers.begin() + 1, numbers.begin() + crossing, numbers.begin() + crossing + 1);
  };
  to_second_place(loop.shape);
  loop.for_each_view([&](View& view) { to_second_place(view.strides); });
}

/// For one loop of a kernel that has `elements` in all.
inline PlannedLoop plan_pointwise(Loop loop, std::int64_t elements, Formulas& formulas) {
  const std::optional<std::size_t> crossing = crossing_dimension(loop);
  if (crossing) walk_across(loop, *crossing);

  std::vector<PlannedOperand> operands;
  std::vector<Parameters::Address> addresses;
  const auto add = [&](const View& view, Reach reach) {
    operands.push_back(
        {view.dtype, reach, view.address, {view.strides.begin(), view.strides.end()}, view.step});
  };
  const auto add_address = [&](const View& view, std::size_t stored) {
    addresses.push_back(
        {parameter_words(loop.shape.size(), operands.size()), range_of(loop.shape, view), stored});
  };
  for (const Term& term : loop.terms) {
    if (term.kind == Term::Kind::number) operands.push_back({term.dtype, Reach::number, term.bits});
    if (term.kind == Term::Kind::coordinate)
      add(term.view, term.view.strides[0] > 1 ? Reach::spaced : Reach::packed);
    if (term.kind != Term::Kind::load) continue;
    const bool is_spaced =
        crossing && !term.is_indexed() && term.view.strides[0] > term.view.item();
    add_address(term.view, 0);
    add(term.view, is_spaced ? Reach::spaced : Reach::packed);
  }
  const std::size_t inputs = operands.size();
  for (const Store& store : loop.stores) {
    add_address(store.view, store.bytes_in(loop.shape));
    add(store.view, Reach::packed);
  }
  const ElementwisePlan plan = plan_elementwise(at::kFloat, loop.shape, operands, inputs,
                                                share_of(elements, operands.size()));
  return {{{plan.words.begin(), plan.words.end()}, std::move(addresses)},
          "pointwise",
          describe_pointwise(loop, plan.variant, formulas, /*starts_early=*/true),
          plan.blocks};
}

}  // namespace reprise::detail
