#pragma once

// Scattered sums that libtorch takes in a fixed order: `index_put` with accumulation, which is the
// backward form of `index`, and the backward form of `embedding`. Each place of the result adds the
// values in its own list, as codegen/templates/sorting.hpp describes. index_lists.hpp gives such a
// call its lists as a further argument.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "reprise/program/index_rules.hpp"

namespace reprise::detail {

/// The operation that the optimizer adds to make lists.
inline constexpr std::string_view sorting_name = "reprise::sort_indices";

/// What both kinds of call ask for.
struct ScatteredSum {
  /// `call` needs no results yet. This gives nothing unless it has just one tensor of indices.
  static std::optional<ScatteredSum> of(const Call& call) {
    if (call.name == "aten::embedding_dense_backward") {
      if (call.find("scale_grad_by_freq")->host.toBool()) return std::nullopt;
      return ScatteredSum{*tensor_named(call, "indices"), 0, call.find("num_weights")->host.toInt(),
                          /*wraps=*/false};
    }
    if (call.name != "aten::_index_put_impl_" || !call.find("accumulate")->host.toBool())
      return std::nullopt;
    const CallArgument& indices = *call.find("indices");
    if (indices.tensors.size() != 1 || !is_index(indices.tensors[0])) return std::nullopt;
    const std::size_t dim = indexed_dimensions(indices)[0];
    return ScatteredSum{indices.tensors[0], dim, tensor_named(call, "self")->sizes.at(dim),
                        /*wraps=*/true};
  }

  [[nodiscard]] std::int64_t indices() const { return c10::multiply_integers(index.sizes); }

  Strided index;
  /// The dimension of the result that it indexes, and the size of that.
  std::size_t dim;
  std::int64_t places;
  /// A negative index counts from the end.
  bool wraps;
};

/// How many elements each index of an `index_put` stands for, where they are neighbours.
inline std::int64_t slice_of(const Call& call) {
  const at::DimVector& sizes = tensor_named(call, "self")->sizes;
  return c10::multiply_integers(sizes.begin() + ScatteredSum::of(call).value().dim + 1,
                                sizes.end());
}

inline Statements sorting_statements(const Call& call) {
  const Strided& index = *tensor_named(call, "index");
  const std::int64_t places = call.find("places")->host.toInt();
  Reduction r{call.results[0].tensors[0],
              Reduction::Axes(index.sizes.size(), true),
              {index},
              /*in_order=*/true};
  const std::uint32_t key =
      r.checked(r.each(index), places, call.find("wraps")->host.toBool()).term;
  Statements statements;
  r.store(r.fold(Fold::sorting, at::kInt, r.extents(), key, places), statements);
  return statements;
}

/// The loop has the dimensions of the result, and those of the indices after the indexed one.
inline Statements listed_sum_statements(const Call& call) {
  const Strided* lists = tensor_named(call, "lists");
  if (lists == nullptr) return {};
  const auto [index, dim, places, wraps] = ScatteredSum::of(call).value();
  const Strided out = unsqueezed(call.results[0].tensors[0], dim + 1, index.sizes.size());
  const std::size_t inner = out.sizes.size() - dim - 1;
  const bool adds_to_self = call.find("self") != nullptr;
  const Strided* given = tensor_named(call, adds_to_self ? "values" : "grad_output");
  if (given == nullptr || given->sizes.size() >= out.sizes.size()) return {};
  Strided values =
      unsqueezed(unsqueezed(*given, 0, out.sizes.size() - 1 - given->sizes.size()), dim, 1);
  Reduction::Axes axes(out.sizes.size());
  for (std::size_t k = 0, d = dim + 1; k < index.sizes.size(); ++k, ++d) {
    axes[d] = true;
    if (std::exchange(values.sizes[d], index.sizes[k]) == 1) values.strides[d] = 0;
  }

  Reduction r{out, axes, {values}, /*in_order=*/true};
  const auto heads = [&, count = places](std::int64_t first) {
    return unsqueezed(lists->narrow(0, first, count), 1, inner);
  };
  std::vector<std::uint32_t> operands{r.each(values), r.load(heads(0), {}, {}, lists->range())};
  // With wide slices, libtorch adds each value to the result. Otherwise it adds their sum.
  const bool starts_from_self = call.habits.order != 0 && slice_of(call) > 32;
  if (starts_from_self) operands.push_back(r("self", {{"self", r.load(out)}}));
  std::uint32_t sum = r.fold(Fold::listed_sum, r.compute(), r.extents(), operands, places);
  if (adds_to_self && !starts_from_self) {
    const std::uint32_t is_empty = r.apply(
        "head == next + 1", at::kInt, {{"head", r.load(heads(0))}, {"next", r.load(heads(1))}});
    sum = r("is_empty ? self : self + sum",
            {{"is_empty", is_empty}, {"self", r.load(out)}, {"sum", sum}});
  }
  if (const CallArgument* padding = call.find("padding_idx");
      padding != nullptr && padding->host.toInt() >= 0) {
    const std::uint32_t is_padding =
        r.apply("place == padding", at::kInt,
                {{"place", r.coordinate(0, inner, 1)}, {"padding", r.operand(*padding, at::kInt)}});
    sum = r("is_padding ? 0 : sum", {{"is_padding", is_padding}, {"sum", sum}});
  }
  Statements statements;
  r.store(sum, statements);
  return statements;
}

inline std::span<const FoldRule> list_rules() {
  constexpr auto sums_lists = [](const Call& call) { return ScatteredSum::of(call).has_value(); };
  static constexpr FoldRule rules[] = {
      // NOLINT(*-avoid-c-arrays)
      {"sort_indices", sorting_statements, false},
      {"_index_put_impl", listed_sum_statements, true, sums_lists},
      {"embedding_dense_backward", listed_sum_statements, true, sums_lists},
  };
  return rules;
}

}  // namespace reprise::detail
