#pragma once

// The shape of the work in a normalized loop with folds: which dimensions they depend on, whether
// they are matrix products, and what they cost.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "reprise/codegen/loop.hpp"

namespace reprise::detail {

inline constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
inline constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) {
  return ceil_div(a, b) * b;
}

/// Some dimensions of a loop, one bit for each.
using Dimensions = std::uint64_t;

inline std::int64_t count_of(const Shape& shape, Dimensions dimensions) {
  std::int64_t count = 1;
  for (std::size_t d = 0; d < shape.size(); ++d)
    count *= (dimensions >> d & 1U) != 0 ? shape[d] : 1;
  return count;
}

/// Those `dimensions` of a loop with this many, in the loop's own order.
inline Shape listed(Dimensions dimensions, std::size_t rank) {
  Shape list;
  for (std::size_t d = 0; d < rank; ++d) {
    if ((dimensions >> d & 1U) != 0) list.push_back(static_cast<std::int64_t>(d));
  }
  return list;
}

inline Shape ordered(Dimensions dimensions, const Loop& loop) {
  return listed(dimensions, loop.shape.size());
}

/// The same in the order in which `strides` rise.
inline Shape ordered(Dimensions dimensions, const Shape& strides) {
  Shape order = listed(dimensions, strides.size());
  std::ranges::stable_sort(order, {}, [&](std::int64_t d) { return strides[d]; });
  return order;
}

/// Whether the elements of `view` come in aligned runs of `bytes`, where one of its strides is the
/// size of an element. `along` points to that stride.
inline bool has_aligned_runs(const View& view, const std::int64_t* along, std::int64_t bytes) {
  auto starts = static_cast<std::int64_t>(view.address) | view.step;
  for (const std::int64_t& stride : view.strides) starts |= &stride == along ? 0 : stride;
  for (const std::int64_t& stride : view.along) starts |= &stride == along ? 0 : stride;
  return *along == view.item() && starts % std::min<std::int64_t>(16, bytes) == 0;
}

inline std::int64_t count_of(const Along& extents) { return extents[0] * extents[1] * extents[2]; }

struct Dependence {
  Dimensions dimensions = 0;
  /// How many values it takes inside the fold that it is in.
  std::int64_t indices = 1;
  /// How many folds lie behind it, one inside another.
  int depth = 0;
};

/// One for each term.
inline std::vector<Dependence> dependences_of(const Loop& loop) {
  std::vector<Dependence> all;
  for (const Term& term : loop.terms) {
    Dependence own;
    for (std::size_t d = 0; term.has_view() && d < loop.shape.size(); ++d) {
      if (term.view.strides[d] != 0) own.dimensions |= Dimensions{1} << d;
    }
    if (term.has_view()) own.indices = count_of(term.view.extents);
    for (const std::uint32_t operand : term.operands) {
      own.dimensions |= all[operand].dimensions;
      own.indices = std::max(own.indices, all[operand].indices);
      own.depth = std::max(own.depth, all[operand].depth);
    }
    if (term.kind == Term::Kind::fold) own = {own.dimensions, 1, own.depth + 1};
    all.push_back(own);
  }
  return all;
}

/// The dimensions that some fold depends on. Along the others, its result is only broadcast.
inline Dimensions outer_dimensions(const Loop& loop) {
  const std::vector<Dependence> dependences = dependences_of(loop);
  Dimensions outer = 0;
  for (std::size_t i = 0; i < loop.terms.size(); ++i) {
    if (loop.terms[i].kind == Term::Kind::fold) outer |= dependences[i].dimensions;
  }
  return outer;
}

/// The dimensions that only the left operands of dots depend on, and only the right ones.
struct Matrix {
  Dimensions rows = 0;
  Dimensions columns = 0;

  [[nodiscard]] Dimensions batch() const { return ~(rows | columns); }
  [[nodiscard]] std::int64_t narrower_side(const Shape& shape) const {
    return std::min(count_of(shape, rows), count_of(shape, columns));
  }
};

inline Matrix matrix_of(c10::ArrayRef<const Term*> dots, const std::vector<Dependence>& of) {
  Dimensions left = 0;
  Dimensions right = 0;
  for (const Term* dot : dots) {
    for (std::size_t i = 0; i < dot->operands.size(); ++i)
      (i == 1 ? right : left) |= of[dot->operands[i]].dimensions;
  }
  return {left & ~right, right & ~left};
}

inline std::vector<const Term*> folds_of(const Loop& loop) {
  std::vector<const Term*> folds;
  for (const Term& term : loop.terms) {
    if (term.kind == Term::Kind::fold) folds.push_back(&term);
  }
  return folds;
}

/// Each needs registers for a whole tile.
inline constexpr std::size_t max_tiled_dots = 8;

/// Set if the loop can be computed tile by tile: its folds are dots of loads of one dtype.
inline std::optional<Matrix> as_matrix(const Loop& loop) {
  const std::vector<const Term*> folds = folds_of(loop);
  if (folds.empty() || folds.size() > max_tiled_dots) return std::nullopt;
  for (const Term* fold : folds) {
    if (!fold->is_dot()) return std::nullopt;
    for (std::size_t side = 0; side < 2; ++side) {
      const Term& operand = loop.terms[fold->operands[side]];
      if (operand.kind != Term::Kind::load || operand.is_indexed() ||
          operand.dtype != loop.terms[folds[0]->operands[0]].dtype ||
          (operand.view.along[0] == 0 && fold->view.extents[0] > 1)) {
        return std::nullopt;
      }
    }
  }
  // A tile would compute a result again for each element that it is broadcast to.
  if (count_of(loop.shape, ~outer_dimensions(loop)) > 1) return std::nullopt;
  return matrix_of(folds, dependences_of(loop));
}

inline bool has_attention(const Loop& loop) {
  return std::ranges::any_of(loop.terms, [](const Term& term) { return term.is_attention(); });
}

/// Set if the loop's one fold is an attention that a kernel can compute. Its rows are the queries,
/// and its columns the features of the values. Without a causal mask, heads that share their keys
/// are rows too.
inline std::optional<Matrix> as_attention(const Loop& loop) {
  constexpr std::int64_t most_feature_bytes = 512;
  const std::vector<const Term*> folds = folds_of(loop);
  if (folds.size() != 1 || !folds[0]->is_attention()) return std::nullopt;
  const Term& fold = *folds[0];
  const std::vector<Dependence> dependences = dependences_of(loop);
  std::array<Dimensions, 3> moves{};  // With queries, keys and values.
  for (std::size_t i = 0; i < fold.operands.size(); ++i) {
    const Term& operand = loop.terms[fold.operands[i]];
    moves.at(i < 3 ? i : 0) |= dependences[fold.operands[i]].dimensions;
    if ((i < 3 && operand.kind != Term::Kind::load) || !operand.operands.empty())
      return std::nullopt;
  }
  Matrix matrix{moves[0] & ~moves[1] & ~moves[2], moves[2] & ~moves[0] & ~moves[1]};
  if (fold.operands.size() > 5) matrix.rows &= dependences[fold.operands[5]].dimensions;

  // The operands are copied 16 bytes at a time.
  const auto view = [&](std::size_t i) -> const View& { return loop.terms[fold.operands[i]].view; };
  const Shape columns = ordered(matrix.columns, view(2).strides);
  const std::int64_t bytes = fold.view.extents[0] * view(0).item();
  const bool has_bias = loop.terms[fold.operands[4]].kind == Term::Kind::load;
  const bool suits = !columns.empty() && (!has_bias || view(4).along[1] != 0) && bytes % 16 == 0 &&
                     bytes <= most_feature_bytes &&
                     loop.shape[columns[0]] * view(2).item() % 16 == 0 &&
                     has_aligned_runs(view(0), view(0).along.data(), 16) &&
                     has_aligned_runs(view(1), view(1).along.data(), 16) &&
                     has_aligned_runs(view(2), &view(2).strides[columns[0]], 16);
  return suits ? std::optional{matrix} : std::nullopt;
}

/// With no more rows or columns than this, each result of a product may be a sum of its own.
inline constexpr std::int64_t few_rows = 4;
/// The same goes for matrices with no more results than this, which would leave a tile mostly
/// empty.
inline constexpr std::int64_t few_results = 49;

inline bool needs_tiles(const Loop& loop) {
  const std::vector<Dependence> dependences = dependences_of(loop);
  return std::any_of(loop.terms.begin(), loop.terms.end(), [&](const Term& term) {
    if (!term.is_dot()) return false;
    const Matrix matrix = matrix_of({&term}, dependences);
    return matrix.narrower_side(loop.shape) > few_rows &&
           count_of(loop.shape, ~matrix.batch()) > few_results;
  });
}

/// Whether 32 bits count its elements and their offsets, as they do in a kernel with folds.
inline bool is_narrow(Loop loop) {
  constexpr std::int64_t most_indices = INT32_MAX / 2;
  const auto is_short = [](const Term* fold) {
    return count_of(fold->view.extents) <= most_indices;
  };
  bool narrow = loop.elements() <= most_indices && std::ranges::all_of(folds_of(loop), is_short);
  loop.for_each_view([&](const View& view) {
    std::int64_t span = span_of(loop.shape, view.strides);
    for (std::size_t k = 0; k < view.along.size(); ++k)
      span += (view.extents[k] - 1) * view.along[k];
    narrow = narrow && span <= INT32_MAX;
  });
  return narrow;
}

/// Of its products and attentions.
inline double multiplications_of(const Loop& loop) {
  double count = 0;
  for (const Term* fold : folds_of(loop)) {
    const Along& extents = fold->view.extents;
    if (fold->is_dot()) count += static_cast<double>(count_of(extents));
    if (fold->is_attention()) count += 2 * static_cast<double>(extents[1]);
  }
  return count * static_cast<double>(loop.elements());
}

/// How many of its indices a fold takes for one element. For a list that is the average.
inline std::int64_t length_of(const Term& fold) {
  const std::int64_t all = count_of(fold.view.extents);
  return fold.is_listed() ? ceil_div(all, static_cast<std::int64_t>(fold.bits)) : all;
}

/// For about which share of the elements a term is computed. A thread takes several neighbours at
/// once, and computes only once what is the same for them.
inline double share_in_pack(const Dependence& dependence) {
  return (dependence.dimensions & 1U) != 0 ? 1 : 0.25;
}

/// An estimate of the time that a loop with folds takes, in bytes moved.
inline double fold_cost(const Loop& loop) {
  constexpr double operation = 0.125;
  constexpr double cached_load = 0.4;
  constexpr double enough_groups = 64;
  // A product with few rows takes many columns at once, which share the work on its left operand.
  constexpr double columns_at_once = 16;
  const std::vector<Dependence> dependences = dependences_of(loop);
  const bool tiled = needs_tiles(loop);
  const bool has_dot = has_dots(loop);
  const Dimensions outer_ones = outer_dimensions(loop);
  const auto outer = static_cast<double>(count_of(loop.shape, outer_ones));
  const auto elements = static_cast<double>(loop.elements());
  const Term& first = *folds_of(loop)[0];
  const double lists = first.is_listed() ? static_cast<double>(first.bits) : 1;
  double cost = 0;
  for (std::size_t i = 0; i < loop.terms.size(); ++i) {
    const Term& term = loop.terms[i];
    const auto indices = static_cast<double>(dependences[i].indices);
    const auto distinct = static_cast<double>(count_of(loop.shape, dependences[i].dimensions));
    const bool is_shared = has_dot && (dependences[i].dimensions & outer_ones & -outer_ones) == 0;
    const double repeats = is_shared ? std::max(distinct, outer / columns_at_once) : outer / lists;
    if (term.kind == Term::Kind::load) {
      cost += std::min(distinct * indices * static_cast<double>(term.view.item()),
                       static_cast<double>(range_of(loop.shape, term.view).size()));
      if (indices > 1 && !tiled) cost += cached_load * repeats * indices;
    } else if (term.kind == Term::Kind::fold) {
      cost += operation * repeats * static_cast<double>(count_of(term.view.extents));
    } else if (term.kind == Term::Kind::apply) {
      cost +=
          indices > 1 ? operation * repeats * indices : elements * share_in_pack(dependences[i]);
    }
  }
  for (const Store& store : loop.stores)
    cost += (store.is_for_row ? outer : elements) * static_cast<double>(store.view.item());
  return cost * std::max(1.0, enough_groups / outer);  // A block does each fold alone.
}

}  // namespace reprise::detail
