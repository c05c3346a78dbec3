#pragma once

// Operators that load or store at indices, and whose work for each index is independent. Those
// that add the values for one place in a fixed order are in list_rules.hpp.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "reprise/program/reduction.hpp"

namespace reprise::detail {

/// Masks are no indices.
inline bool is_index(const Strided& tensor) {
  return (tensor.dtype == at::kLong || tensor.dtype == at::kInt) && !tensor.range().empty();
}

/// Whether an index has anything to choose from along this dimension.
inline bool has_choices(const Strided& table, std::size_t dim) {
  return dim < table.sizes.size() && table.sizes[dim] > 1 && table.strides[dim] > 0;
}

/// The indices of `index_select` and its like, ready to be broadcast against `table`.
inline Strided along_dimension(const Strided& index, const Strided& table, std::size_t dim) {
  return unsqueezed(index, index.sizes.size(), table.sizes.size() - dim - 1);
}

/// For `gather` and `index_select`.
inline Statements gather_statements(const Call& call, std::size_t /*way*/) {
  const Strided& table = *tensor_named(call, "self");
  Strided index = *tensor_named(call, "index");
  const std::size_t dim = dimension_of(call, table);
  if (!is_index(index) || !has_choices(table, dim)) return {};
  if (call.name == "aten::index_select") index = along_dimension(index, table, dim);
  Statement statement{call.results[0].tensors[0]};
  const Statement::Choice choice = statement.checked(statement.load(index), table.sizes[dim]);
  Statements statements;
  statement.store(
      statement.moved(statement.load(table.narrow(dim, 0, 1)), choice, table.strides[dim]),
      statements);
  return statements;
}

/// The dimensions that the argument `indices` has tensors for.
inline std::vector<std::size_t> indexed_dimensions(const CallArgument& indices) {
  std::vector<std::size_t> dims;
  for (std::size_t d = 0; d < indices.host.toListRef().size(); ++d) {
    if (indices.host.toListRef()[d].toBool()) dims.push_back(d);
  }
  return dims;
}

/// In the result, the dimensions of the indices take the place of those that they index. If the
/// latter are no neighbours, they come first.
inline Statements index_statements(const Call& call, std::size_t /*way*/) {
  const Strided& table = *tensor_named(call, "self");
  const Strided& out = call.results[0].tensors[0];
  const CallArgument& indices = *call.find("indices");
  const std::vector<std::size_t> dims = indexed_dimensions(indices);
  if (!std::ranges::all_of(indices.tensors, is_index) ||
      !std::ranges::all_of(dims, [&](std::size_t dim) { return has_choices(table, dim); }))
    return {};
  Strided rest = table;
  std::int64_t step = 0;
  for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {
    rest.sizes.erase(rest.sizes.begin() + *dim);
    rest.strides.erase(rest.strides.begin() + *dim);
    step = std::gcd(step, table.strides[*dim]);
  }
  const std::size_t first = dims.back() - dims.front() < dims.size() ? dims.front() : 0;

  Statement statement{out};
  std::optional<Statement::Choice> all;
  for (std::size_t i = 0; i < dims.size(); ++i) {
    const Strided& given = indices.tensors[i];
    const Strided index = unsqueezed(given, given.sizes.size(), rest.sizes.size() - first);
    const auto own = statement.checked(statement.load(index), table.sizes[dims[i]], /*wraps=*/true);
    const std::int64_t steps = table.strides[dims[i]] / step;
    if (!all && steps == 1) {
      all = own;
      continue;
    }
    all = {statement.apply("before + index * steps", at::kLong,
                           {{"before", all ? all->term : statement.number(0, at::kLong)},
                            {"index", own.term},
                            {"steps", statement.number(steps, at::kLong)}}),
           (all ? all->count : 1) + ((own.count - 1) * steps)};
  }
  rest = unsqueezed(rest, first, out.sizes.size() - rest.sizes.size());
  Statements statements;
  statement.store(statement.moved(statement.load(rest), all.value(), step), statements);
  return statements;
}

/// What a scatter does where an index names a place, if that has a rule. `scatter` from a tensor
/// and `index_copy` with several indices have none, since their result is not defined where two
/// indices are equal.
inline std::optional<Combine> combine_of(const Call& call) {
  if (call.name.starts_with("aten::index_add") || call.name.starts_with("aten::scatter_add"))
    return Combine::add;
  if (const CallArgument* given = call.find("reduce")) {
    const std::string_view how = given->host.toStringView();
    if (how == "sum") return Combine::add;
    if (how == "amax" || how == "amin") return how == "amax" ? Combine::max : Combine::min;
    return std::nullopt;
  }
  const bool copies_one = call.name == "aten::index_copy_" &&
                          c10::multiply_integers(tensor_named(call, "index")->sizes) == 1;
  return copies_one || call.find("value") != nullptr ? std::optional{Combine::replace}
                                                     : std::nullopt;
}

/// For `index_add`, `index_copy` and the forms of `scatter`. These change their result in place,
/// as `CallLog` explains. libtorch's kernels for them combine atomically too.
inline Statements scatter_statements(const Call& call, std::size_t /*way*/) {
  const Strided& target = call.results[0].tensors[0];
  const CallArgument& source = call.arguments.at(3);
  Strided index = *tensor_named(call, "index");
  const std::size_t dim = dimension_of(call, target);
  const std::optional<Combine> combine = combine_of(call);
  const bool has_atomics =
      c10::isFloatingType(target.dtype) || target.dtype == at::kInt || target.dtype == at::kLong;
  if (!combine || !is_index(index) || !has_choices(target, dim) ||
      (*combine != Combine::replace && !has_atomics))
    return {};

  // With few indices, libtorch's `index_add` takes one after another, and so has a fixed order.
  const std::int64_t indices = c10::multiply_integers(index.sizes);
  if (call.find("alpha") != nullptr && indices > 1 && indices <= 16) return {};

  Strided out = target;
  out.sizes = source.name == "source" ? source.tensors.at(0).sizes : index.sizes;
  out.strides[dim] = 0;
  if (source.name == "source") index = along_dimension(index, target, dim);
  const std::size_t inner = target.sizes.size() - dim;
  const bool repeats_index = out.sizes.size() == target.sizes.size() && out.sizes[dim] > 1 &&
                             index.strides.end()[-static_cast<std::ptrdiff_t>(inner)] == 0;
  if (out.sizes.size() != target.sizes.size() || repeats_index) return {};

  Statement statement{out};
  const at::ScalarType compute = compute_dtype(target.dtype);
  std::uint32_t value = statement.operand(source, compute);
  if (!source.is_tensor()) value = statement.apply("value_", target.dtype, {{"value", value}});
  if (const CallArgument* alpha = call.find("alpha");
      alpha != nullptr && alpha->number().toDouble() != 1) {
    value = statement.apply("source * r(alpha)", target.dtype,
                            {{"source", value}, {"alpha", statement.operand(*alpha, compute)}});
  }
  Statements statements;
  statement.store_at(value, statement.checked(statement.load(index), target.sizes[dim]),
                     target.strides[dim], *combine, statements);
  return statements;
}

}  // namespace reprise::detail
