#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/codegen/formulas.hpp"
#include "reprise/codegen/launch_plan.hpp"
#include "reprise/trace/call.hpp"

namespace reprise::detail {

/// Builds the loop that stores each element of one tensor.
class Statement {
 public:
  explicit Statement(const Strided& out)
      : loop_{Shape(out.sizes.rbegin(), out.sizes.rend())}, out_(view_of(out)) {}

  /// Broadcasts as libtorch does.
  std::uint32_t load(const Strided& tensor) {
    return loop_.add({Term::Kind::load, tensor.dtype, view_of(tensor)});
  }

  /// Inside a fold, where each index moves it by `along` elements. `bounds` are for a window.
  std::uint32_t load(const Strided& tensor, const Along& along, const Along& extents,
                     Range bounds = {}) {
    View view = view_of(tensor);
    for (std::size_t k = 0; k < along.size(); ++k)
      view.along[k] = extents[k] > 1 ? along[k] * view.item() : 0;
    if (view.folded()) view.extents = extents;
    view.bounds = bounds;
    return loop_.add({Term::Kind::load, tensor.dtype, std::move(view)});
  }

  /// `first` plus `stride` for each step in the dimension that has `inner` others inside it, plus
  /// `along` for those of a fold. As an operand of a fold, it has to lie between 0 and `limit`.
  std::uint32_t coordinate(std::int64_t first, std::size_t inner, std::int64_t stride,
                           const Along& along = {}, std::int64_t limit = 0) {
    View view{static_cast<std::uintptr_t>(first), at::kByte, Shape(loop_.shape.size(), 0)};
    view.strides[inner] = stride;
    view.along = along;
    return loop_.add(
        {Term::Kind::coordinate, at::kInt, std::move(view), static_cast<std::uint64_t>(limit)});
  }

  /// How many elements after its first one each element of `tensor` lies.
  std::uint32_t position_in(Strided tensor) {
    tensor = {.dtype = at::kByte, .sizes = tensor.sizes, .strides = tensor.strides};
    return loop_.add({Term::Kind::coordinate, at::kInt, view_of(tensor)});
  }

  /// A term that picks one of `count` places.
  struct Choice {
    std::uint32_t term;
    std::int64_t count;
  };

  /// The load `index` as a choice. An index that is out of range fails an assert, as it does in
  /// libtorch. One that `wraps` may count from the end, and one that is `ignored` picks the first.
  Choice checked(std::uint32_t index, std::int64_t count, bool wraps = false,
                 std::optional<std::int64_t> ignored = {}) {
    loop_.terms[index].is_index = true;
    loop_.terms[index].bits = static_cast<std::uint64_t>(count);
    Named operands{{"index", index}, {"size", number(count, at::kLong)}};
    if (ignored) operands.emplace_back("ignored", number(*ignored, at::kLong));
    const std::string formula =
        c10::str(ignored ? "index == ignored ? 0 : " : "", "(assert(", wraps ? "-size" : "0",
                 " <= index && index < size && \"index out of bounds\"), ",
                 wraps ? "index < 0 ? index + size : index)" : "index)");
    return {apply(formula, at::kLong, operands), count};
  }

  /// Has each unit of `choice` move a `load` by `step` elements.
  std::uint32_t moved(std::uint32_t load, Choice choice, std::int64_t step) {
    Term& term = loop_.terms[load];
    term.view.choices = choice.count;
    term.view.step = step * term.view.item();
    term.operands = {choice.term};
    return load;
  }

  /// Makes the first two indices of a fold with these `extents` one, if all terms so far allow it.
  void join_inner_indices(Along& extents) {
    const auto continues = [&](const Term& term) {
      return term.view.along[1] == term.view.along[0] * extents[0];
    };
    if (!std::ranges::all_of(loop_.terms, continues)) return;
    extents = {extents[0] * extents[1], 1, extents[2]};
    for (Term& term : loop_.terms) {
      term.view.along[1] = 0;
      if (term.kind == Term::Kind::load) term.view.extents = extents;
    }
  }

  /// It adds in `dtype`. `habit` is what `Term::bits` says of this kind of fold.
  std::uint32_t fold(Fold how, at::ScalarType dtype, const Along& extents,
                     c10::ArrayRef<std::uint32_t> operands, std::uint64_t habit = 0) {
    Term term{.kind = Term::Kind::fold, .dtype = dtype, .bits = habit, .fold = how};
    term.view.extents = extents;
    term.operands.assign(operands.begin(), operands.end());
    return loop_.add(std::move(term));
  }

  std::uint32_t number(const at::Scalar& value, at::ScalarType compute) {
    return loop_.add({Term::Kind::number, compute, View(), number_bits(value, compute)});
  }

  std::uint32_t operand(const CallArgument& argument, at::ScalarType compute) {
    return argument.is_tensor() ? load(argument.tensors[0]) : number(argument.number(), compute);
  }

  using Named = std::vector<std::pair<std::string_view, std::uint32_t>>;

  /// `expression` is as in a `Rule`.
  std::uint32_t apply(std::string_view expression, at::ScalarType dtype, const Named& operands) {
    Term term{Term::Kind::apply, dtype};
    std::string types;
    std::string parameters;
    std::string names;
    for (const auto& [name, index] : operands) {
      const std::size_t i = term.operands.size();
      types += c10::str(", class A", i);
      parameters += c10::str(i == 0 ? "A" : ", A", i, " a", i);
      names += c10::str("  const M ", name, " = operand<T>(a", i, ");\n  const T ", name,
                        "_ = stored<T>(a", i, ");\n");
      term.operands.push_back(index);
    }
    term.formula = intern(c10::str(
        "using T = ", device_type_name(dtype),
        ";\nusing M = ", device_type_name(compute_dtype(dtype)),
        ";\ninline M r(M x) { return operand<T>(x); }\ntemplate <int = 0", types, "> T apply(",
        parameters, ") {\n", names, "  return convert<T>(", expression, ");\n}"));
    return loop_.add(std::move(term));
  }

  std::uint32_t add(Term term) { return loop_.add(std::move(term)); }

  /// One of several `results` that come as one.
  std::uint32_t pick(std::uint32_t results, std::size_t index, at::ScalarType dtype) {
    return picked(loop_, results, index, dtype);
  }

  /// Stores one of the `results` of an `Elementwise`.
  void store_result(const Strided& to, std::uint32_t results, std::size_t index) {
    loop_.stores.push_back({view_of(to), pick(results, index, to.dtype)});
  }

  /// Adds the loop to `statements`, unless it has no elements.
  void finish(std::vector<Loop>& statements) {
    if (loop_.elements() == 0) return;
    normalize(loop_);
    statements.push_back(std::move(loop_));
  }

  /// Stores `value` in the tensor that the loop is over, and finishes.
  void store(std::uint32_t value, std::vector<Loop>& statements) {
    loop_.stores.push_back({out_, converted(loop_, value, out_.dtype)});
    finish(statements);
  }

  /// Stores `value` in a further tensor.
  void store_also(const Strided& to, std::uint32_t value) {
    loop_.stores.push_back({view_of(to), converted(loop_, value, to.dtype)});
  }

  /// As `store`, but each unit of `choice` moves an element by `step` elements.
  void store_at(std::uint32_t value, Choice choice, std::int64_t step, Combine combine,
                std::vector<Loop>& statements) {
    out_.choices = choice.count;
    out_.step = step * out_.item();
    loop_.stores.push_back({.view = out_,
                            .term = converted(loop_, value, out_.dtype),
                            .choice = choice.term,
                            .combine = combine});
    finish(statements);
  }

 private:
  [[nodiscard]] View view_of(const Strided& tensor) const {
    View view{tensor.address, tensor.dtype, Shape(loop_.shape.size(), 0), tensor.storage};
    const std::size_t rank = tensor.sizes.size();
    for (std::size_t d = 0; d < std::min(rank, loop_.shape.size()); ++d) {
      if (tensor.sizes[rank - 1 - d] > 1)
        view.strides[d] = tensor.strides[rank - 1 - d] * view.item();
    }
    return view;
  }

  Loop loop_;
  View out_;
};

using Statements = std::vector<Loop>;

/// Says that no rule gives `result`.
inline void add_unknown(Statements& statements, const Strided& result) {
  Statement statement{result};
  statement.store(statement.add({Term::Kind::unknown, result.dtype}), statements);
}

}  // namespace reprise::detail
