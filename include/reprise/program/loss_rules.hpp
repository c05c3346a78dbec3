#pragma once

// The negative log likelihood, which is the second half of a cross entropy. Its forward form loads
// one element of each row. Its backward form is a formula that gives zero for all other elements,
// so the backward form of the log softmax can take it in.

#include <ATen/core/Reduction.h>

#include <cstddef>
#include <cstdint>

#include "reprise/program/index_rules.hpp"

namespace reprise::detail {

inline bool reduces_losses(const Call& call) {
  return call.find("reduction")->host.toInt() != at::Reduction::None;
}

/// The terms for the target of one row.
struct Target {
  /// Whether the rules cover the call, which has a batch of rows.
  static bool suits(const Call& call) {
    const Strided& in = *tensor_named(call, "self");
    return in.sizes.size() == 2 && has_choices(in, 1) && is_index(*tensor_named(call, "target"));
  }

  /// `index` is the load of the target.
  Target(Statement& statement, const Call& call, std::uint32_t index) {
    const Strided& in = *tensor_named(call, "self");
    const std::int64_t ignored = call.find("ignore_index")->host.toInt();
    choice = statement.checked(index, in.sizes[1], /*wraps=*/false, ignored);
    counts = statement.apply("index != ignored", at::kLong,
                             {{"index", index}, {"ignored", statement.number(ignored, at::kLong)}});
    const Strided* given = tensor_named(call, "weight");
    weight = given != nullptr ? statement.moved(statement.load(given->narrow(0, 0, 1)), choice,
                                                given->strides[0])
                              : statement.number(1, compute_dtype(in.dtype));
  }

  /// The loss of the row. `first` is the load of its first element.
  std::uint32_t loss(Statement& statement, const Strided& in, std::uint32_t first) const {
    return statement.apply("counts != 0 ? -weight * x : 0", in.dtype,
                           {{"counts", counts},
                            {"weight", weight},
                            {"x", statement.moved(first, choice, in.strides[1])}});
  }

  Statement::Choice choice{};
  /// This is 0 if the target is to be ignored.
  std::uint32_t counts = 0;
  std::uint32_t weight = 0;
};

/// The first element of each row.
inline Strided first_column(Strided matrix) {
  matrix.sizes.pop_back();
  matrix.strides.pop_back();
  return matrix;
}

/// For a call that gives the loss of each row.
inline Statements row_loss_statements(const Call& call, std::size_t /*way*/) {
  if (reduces_losses(call) || !Target::suits(call)) return {};
  const Strided& in = *tensor_named(call, "self");
  Statements statements;
  Statement statement{call.results[0].tensors[0]};
  const Target target{statement, call, statement.load(*tensor_named(call, "target"))};
  statement.store(target.loss(statement, in, statement.load(first_column(in))), statements);
  Statement total{call.results[1].tensors.at(0)};
  total.store(total.apply("0", in.dtype, {}), statements);
  return statements;
}

/// For a call that gives their sum or their mean. Its second result is the sum of the weights.
inline Statements total_loss_statements(const Call& call) {
  if (!Target::suits(call)) return {};
  const Strided& in = *tensor_named(call, "self");
  const Strided& targets = *tensor_named(call, "target");
  Reduction r{call.results[0].tensors[0], {true}, {first_column(in), targets}};
  const Target target{r, call, r.each(targets)};
  const Fold how = call.habits.order != 0 ? Fold::tree_sum : Fold::sum;
  const std::uint32_t sum = r.sum(target.loss(r, in, r.each(first_column(in))), how);
  const std::uint32_t weights = r.sum(
      r("counts != 0 ? weight : 0", {{"counts", target.counts}, {"weight", target.weight}}), how);
  r.store_also(call.results[1].tensors.at(0), weights);
  const bool is_mean = call.find("reduction")->host.toInt() == at::Reduction::Mean;
  Statements statements;
  r.store(is_mean ? r("sum / weights", {{"sum", sum}, {"weights", weights}}) : sum, statements);
  return statements;
}

inline Statements loss_backward_statements(const Call& call, std::size_t /*way*/) {
  if (!Target::suits(call)) return {};
  const Strided& out = call.results[0].tensors[0];
  Statement statement{out};
  const auto for_each_row = [&](std::string_view name) {
    const Strided& given = *tensor_named(call, name);
    return statement.load(unsqueezed(given, given.sizes.size(), 1));
  };
  const Target target{statement, call, for_each_row("target")};
  std::uint32_t grad = for_each_row("grad_output");
  if (call.find("reduction")->host.toInt() == at::Reduction::Mean) {
    grad = statement.apply("grad / total", out.dtype,
                           {{"grad", grad}, {"total", for_each_row("total_weight")}});
  }
  grad = statement.apply("-weight * grad", out.dtype, {{"weight", target.weight}, {"grad", grad}});
  const std::uint32_t place =
      statement.apply("counts != 0 ? choice : -1", at::kInt,
                      {{"counts", target.counts}, {"choice", target.choice.term}});
  const std::uint32_t is_target = statement.apply(
      "column == place", at::kInt, {{"column", statement.coordinate(0, 0, 1)}, {"place", place}});
  Statements statements;
  statement.store(statement.apply("is_target != 0 ? grad_ : convert<T>(0)", out.dtype,
                                  {{"is_target", is_target}, {"grad", grad}}),
                  statements);
  return statements;
}

}  // namespace reprise::detail
