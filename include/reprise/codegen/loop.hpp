#pragma once

// What a generated kernel is made of: loops that load, compute and store each element by itself.

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/codegen/view.hpp"
#include "reprise/torch/digest.hpp"
#include "reprise/torch/extent.hpp"

namespace reprise::detail {

/// The position of an operation in its program.
using Time = std::uint32_t;
inline constexpr Time forever = std::numeric_limits<Time>::max();

/// How the values for all the indices of a fold become one. A dot is the sum of the products of two
/// operands, which a `tf32_dot` may round to TF32 first.
/// An attention runs over features and keys, and takes a query, a key, a value, a scale and a bias.
/// The five kinds from `lane_sum` on are how libtorch's softmax, loss, RMS norm, layer norm and
/// group norm add. The last two give a mean and a sum of squared deviations, as one result.
/// A `sorting` turns the indices of a scatter into one list for each place that they name. A
/// `listed_sum` adds only the values in one such list. It takes a value, the list, and perhaps a
/// number to start from.
enum class Fold : std::uint8_t {
  sum,
  max,
  min,
  lane_sum,
  tree_sum,
  squares,
  moments,
  group_moments,
  sorting,
  listed_sum,
  attention,
  dot,
  tf32_dot,
};

struct Term {
  enum class Kind : std::uint8_t {
    /// If its view has choices, its one operand is the choice.
    load,
    number,
    apply,
    alias,
    /// Over the `extents` of its view. Its operands are its values and then any coordinates, and it
    /// skips the indices where one of those is out of range, unless it `multiplies_padding`. It
    /// depends on no outer fold's indices.
    fold,
    /// The address of its view, as a number. As an operand of a fold it has to be below `bits`.
    coordinate,
    /// A result that has no rule, so that the others are of use only if nothing reads it.
    unknown,
  };

  Kind kind = Kind::load;
  /// Undefined for moments and for the results of an `Elementwise`, which come as one.
  at::ScalarType dtype = at::kFloat;
  View view{};
  /// The value of a number, or the limit of a coordinate or of an index. For a dot it is
  /// `Habits::skips_padding`, and for an attention `Habits::causal_block`. For a sorting and a
  /// listed sum it is the number of lists.
  std::uint64_t bits = 0;
  /// Interned source that defines `apply`.
  std::string_view formula{};
  c10::SmallVector<std::uint32_t, 3> operands{};
  /// A load of an index. It has to come from memory, where a check can put a valid one.
  bool is_index = false;
  Fold fold = Fold::sum;
  /// If this is not 0, a fold has to take its values in the order of libtorch's kernel. For a dot
  /// on tensor cores it is the number of channels in each step. Otherwise it is the number of
  /// threads.
  std::uint16_t order = 0;
  /// The operator that the term comes from. It goes into the kernel's name.
  std::string_view origin{};

  [[nodiscard]] bool has_view() const { return kind == Kind::load || kind == Kind::coordinate; }
  [[nodiscard]] bool is_indexed() const { return kind == Kind::load && !operands.empty(); }
  [[nodiscard]] bool is_listed() const { return fold == Fold::listed_sum; }
  [[nodiscard]] bool is_attention() const { return fold == Fold::attention; }
  [[nodiscard]] bool is_dot() const { return kind == Kind::fold && fold >= Fold::dot; }
  /// It has to add as the tensor cores do in libtorch's kernel, which only a pipeline does.
  [[nodiscard]] bool needs_pipeline() const { return is_dot() && order > 1; }
  /// Where a coordinate is out of range, its first operand counts as zero.
  [[nodiscard]] bool multiplies_padding() const { return is_dot() && bits == 0; }
  [[nodiscard]] bool equals(const Term& other) const {
    return kind == other.kind && dtype == other.dtype && bits == other.bits &&
           is_index == other.is_index && fold == other.fold && order == other.order &&
           formula.data() == other.formula.data() && operands == other.operands &&
           view.has_layout_of(other.view);
  }
};

/// What a store does with the value that is in memory. All but the first are atomic.
enum class Combine : std::uint8_t { replace, add, max, min };

struct Store {
  View view;
  std::uint32_t term = 0;
  /// The last operation that may need it.
  Time last_use = forever;
  /// The parts of one statement's store share it.
  std::uint64_t statement = 0;
  /// The term that is the choice of its view, if that has choices.
  std::optional<std::uint32_t> choice{};
  Combine combine = Combine::replace;
  /// It has one element for each row of a loop with folds. Only `with_shared_folds` makes these.
  bool is_for_row = false;

  /// Its bits depend on which threads come first.
  [[nodiscard]] bool is_unordered() const {
    return combine == Combine::add && c10::isFloatingType(view.dtype);
  }
  /// The bytes that it is sure to write, and at least 1.
  [[nodiscard]] std::size_t bytes_in(const Shape& shape) const {
    return choice ? 1 : static_cast<std::size_t>(distinct_elements(shape, view) * view.item());
  }
};

/// All loads of an element come before its stores.
struct Loop {
  Shape shape;
  std::vector<Term> terms{};
  std::vector<Store> stores{};

  [[nodiscard]] std::int64_t elements() const { return c10::multiply_integers(shape); }

  [[nodiscard]] bool has(Term::Kind kind) const {
    return std::any_of(terms.begin(), terms.end(), [&](const Term& t) { return t.kind == kind; });
  }

  std::uint32_t add(Term term) {
    terms.push_back(std::move(term));
    return static_cast<std::uint32_t>(terms.size() - 1);
  }

  void for_each_view(c10::function_ref<void(View&)> visit) {
    for (Term& term : terms) {
      if (term.has_view()) visit(term.view);
    }
    for (Store& store : stores) visit(store.view);
  }

  void narrow(std::size_t dim, std::int64_t start, std::int64_t length) {
    shape[dim] = length;
    for_each_view([&](View& view) {
      view.address += static_cast<std::uintptr_t>(start * view.strides[dim]);
    });
  }

  void split(std::size_t dim, std::int64_t inner) {
    const std::int64_t outer = std::exchange(shape[dim], inner) / inner;
    shape.insert(shape.begin() + dim + 1, outer);
    for_each_view([&](View& view) {
      view.strides.insert(view.strides.begin() + dim + 1, view.strides[dim] * inner);
    });
  }

  /// Appends the terms of `other`, with each view changed by `pull`, and gives the first's index.
  std::uint32_t append(const Loop& other, c10::function_ref<View(const View&)> pull) {
    const auto base = static_cast<std::uint32_t>(terms.size());
    for (Term term : other.terms) {
      if (term.has_view()) term.view = pull(term.view);
      for (std::uint32_t& operand : term.operands) operand += base;
      terms.push_back(std::move(term));
    }
    return base;
  }

  /// Appends the terms and the stores of a loop with the same shape.
  void absorb(const Loop& other) {
    const std::uint32_t base = append(other, [](const View& view) { return view; });
    for (Store store : other.stores) {
      store.term += base;
      if (store.choice) *store.choice += base;
      stores.push_back(std::move(store));
    }
  }
};

/// Whether some fold of the loop is of this `kind`.
inline bool has_fold(const Loop& loop, Fold kind) {
  return std::ranges::any_of(loop.terms, [kind](const Term& term) {
    return term.kind == Term::Kind::fold && term.fold == kind;
  });
}

/// Whether the loop loads or stores at an index.
inline bool uses_indices(const Loop& loop) {
  return std::ranges::any_of(loop.terms, &Term::is_index);
}

/// The terms that `root` is computed from, with itself and with those inside folds.
inline std::vector<std::uint32_t> terms_behind(const Loop& loop, std::uint32_t root) {
  std::vector<std::uint32_t> found{root};
  std::vector<bool> seen(loop.terms.size());
  for (std::size_t i = 0; i < found.size(); ++i) {
    for (const std::uint32_t operand : loop.terms[found[i]].operands) {
      if (!seen[operand]) found.push_back(operand);
      seen[operand] = true;
    }
  }
  return found;
}

inline bool has_folds(const std::vector<Loop>& loops) {
  return std::any_of(loops.begin(), loops.end(),
                     [](const Loop& loop) { return loop.has(Term::Kind::fold); });
}

/// nvcc cannot compile this with a pointer to the member function.
inline bool has_dots(const Loop& loop) {
  return std::ranges::any_of(loop.terms, [](const Term& term) { return term.is_dot(); });
}

inline bool has_dots(const std::vector<Loop>& loops) {
  return std::ranges::any_of(loops, [](const Loop& loop) { return has_dots(loop); });
}

/// Equal for loops that differ only in their numbers, and in addresses that are aligned alike.
inline std::uint64_t digest_of(const std::vector<Loop>& loops) {
  std::uint64_t digest = 1;
  const auto add = [&](auto... numbers) {
    ((digest = mix(digest, static_cast<std::uint64_t>(numbers))), ...);
  };
  const bool folds = has_folds(loops);
  const auto add_view = [&](const View& view, bool absolute) {
    add(view.dtype, folds && view.is_constant, view.choices, view.step,
        absolute ? view.address : view.address % 16,
        view.bounds.empty() ? 1 : view.address - view.bounds.begin);
    for (const std::int64_t stride : view.strides) add(stride);
    for (std::size_t k = 0; k < view.along.size(); ++k) add(view.along[k], view.extents[k]);
  };
  for (const Loop& loop : loops) {
    add(loop.shape.size(), loop.terms.size());
    for (const std::int64_t size : loop.shape) add(size);
    for (const Term& term : loop.terms) {
      const bool coordinate = term.kind == Term::Kind::coordinate;
      add(term.kind, term.dtype, term.fold, term.order, digest_of(term.formula),
          term.kind == Term::Kind::number ? 0 : term.bits);
      add_view(term.view, coordinate);
      for (const std::uint32_t operand : term.operands) add(operand);
    }
    for (const Store& store : loop.stores)
      add(store.term, store.choice.value_or(0), store.combine), add_view(store.view, false);
  }
  return digest;
}

/// Keeps each term that a store needs once, in an order that depends on the computation alone.
inline void tidy_terms(Loop& loop) {
  constexpr auto unplaced = std::numeric_limits<std::uint32_t>::max();
  std::vector<std::uint32_t> places(loop.terms.size(), unplaced);
  std::vector<Term> kept;
  const auto place = [&](const auto& self, std::uint32_t index) -> std::uint32_t {
    if (places[index] != unplaced) return places[index];
    Term& term = loop.terms[index];
    for (std::uint32_t& operand : term.operands) operand = self(self, operand);
    if (term.kind == Term::Kind::alias) return places[index] = term.operands[0];
    const auto twin = std::find_if(kept.begin(), kept.end(),
                                   [&](const Term& other) { return term.equals(other); });
    places[index] = static_cast<std::uint32_t>(twin - kept.begin());
    if (twin == kept.end()) kept.push_back(std::move(term));
    return places[index];
  };
  for (Store& store : loop.stores) {
    store.term = place(place, store.term);
    if (store.choice) store.choice = place(place, *store.choice);
  }
  loop.terms = std::move(kept);
}

/// Gives a loop with stores its fewest dimensions, in its first store's order.
inline void tidy_dimensions(Loop& loop) {
  Shape order;
  for (std::size_t d = 0; d < loop.shape.size(); ++d) {
    if (loop.shape[d] > 1) order.push_back(static_cast<std::int64_t>(d));
  }
  // Along a dimension that its index runs through, a scatter moves by about one step.
  const View& lead = loop.stores.front().view;
  std::ranges::stable_sort(order, {}, [&](std::int64_t d) {
    return lead.strides[d] != 0 ? lead.strides[d] : lead.step;
  });
  const auto reorder = [&](Shape& numbers, std::int64_t otherwise) {
    Shape chosen;
    for (const std::int64_t d : order) chosen.push_back(numbers[d]);
    numbers = chosen.empty() ? Shape{otherwise} : chosen;
  };
  reorder(loop.shape, 1);
  loop.for_each_view([&](View& view) { reorder(view.strides, 0); });

  for (std::size_t d = loop.shape.size() - 1; d > 0; --d) {
    bool continues = true;
    loop.for_each_view([&](View& view) {
      continues = continues && view.strides[d] == view.strides[d - 1] * loop.shape[d - 1];
    });
    if (!continues) continue;
    loop.shape[d - 1] *= loop.shape[d];
    loop.shape.erase(loop.shape.begin() + d);
    loop.for_each_view([&](View& view) { view.strides.erase(view.strides.begin() + d); });
  }
}

/// Gives a loop with stores its fewest terms and dimensions. Terms that no store needs would keep
/// dimensions apart, and some terms become equal only without the dimensions of size 1.
inline void normalize(Loop& loop) {
  tidy_terms(loop);
  tidy_dimensions(loop);
  tidy_terms(loop);
}

/// A loop that only stores the elements of `view`, with its fewest dimensions.
inline Loop box_of(const Shape& shape, const View& view) {
  Loop box{shape, {}, {{view}}};
  tidy_dimensions(box);
  return box;
}

/// Whether a normalized loop has no broadcast, gap or permutation.
inline bool is_dense(const Loop& loop) {
  const auto steps = [](const View& view) { return view.strides[0] == view.item(); };
  const auto load = [&](const Term& t) { return !t.has_view() || steps(t.view); };
  const auto store = [&](const Store& each) { return steps(each.view); };
  return loop.elements() == 1 ||
         (loop.shape.size() == 1 && std::all_of(loop.terms.begin(), loop.terms.end(), load) &&
          std::all_of(loop.stores.begin(), loop.stores.end(), store));
}

/// Whether two loops of one shape gain from being one: a thread would load what it stores for the
/// other, or need most of its loads just once.
inline bool belong_together(const Loop& a, const Loop& b) {
  const auto loads = [](const Loop& loop, const View* view = nullptr) {
    return std::count_if(loop.terms.begin(), loop.terms.end(), [&](const Term& term) {
      return term.kind == Term::Kind::load && (view == nullptr || term.view.has_layout_of(*view));
    });
  };
  const auto overwrites = [&](const Loop& writer, const Loop& reader) {
    return std::any_of(writer.stores.begin(), writer.stores.end(),
                       [&](const Store& store) { return loads(reader, &store.view) > 0; });
  };
  std::ptrdiff_t shared = 0;
  for (const Term& term : a.terms)
    shared += term.kind == Term::Kind::load ? loads(b, &term.view) : 0;
  return 2 * shared > std::min(loads(a), loads(b)) || overwrites(a, b) || overwrites(b, a);
}

/// One loop that does the work of two, if they belong together.
inline std::optional<Loop> merged(const Loop& first, const Loop& second) {
  if (first.elements() != second.elements()) return std::nullopt;
  Loop a = first;
  Loop b = second;
  for (std::size_t d = 0; d < std::min(a.shape.size(), b.shape.size()); ++d) {
    const std::int64_t inner = std::min(a.shape[d], b.shape[d]);
    Loop& coarser = a.shape[d] > inner ? a : b;
    if (coarser.shape[d] % inner != 0) return std::nullopt;
    if (coarser.shape[d] > inner) coarser.split(d, inner);
  }
  if (!belong_together(a, b)) return std::nullopt;
  a.absorb(b);
  normalize(a);
  return a;
}

/// No loop is cut into more parts, and only a kernel of copies has more loops.
inline constexpr std::size_t max_loops = 32;

/// Cuts `loop` into parts whose view `pick` lies either inside `other` or apart from it, and hands
/// each to `take`. Tells whether that was possible.
inline bool partition(Loop loop, c10::function_ref<const View&(const Loop&)> pick,
                      const Shape& other_shape, const View& other,
                      c10::function_ref<void(Loop&&, const Relation&)> take) {
  using enum Relation::Kind;
  std::vector<Loop> waiting;
  waiting.push_back(std::move(loop));
  for (std::size_t cuts = 0; !waiting.empty();) {
    Loop part = std::move(waiting.back());
    waiting.pop_back();
    const Relation relation = relate(part.shape, pick(part), other_shape, other);
    if (relation.kind == unknown || (relation.kind == cut && ++cuts == max_loops)) return false;
    if (relation.kind == cut) {
      Loop& upper = waiting.emplace_back(part);
      upper.narrow(relation.dim, relation.at, part.shape[relation.dim] - relation.at);
      part.narrow(relation.dim, 0, relation.at);
    } else if (relation.kind == split) {
      part.split(relation.dim, relation.at);
    } else {
      take(std::move(part), relation);
      continue;
    }
    waiting.push_back(std::move(part));
  }
  return true;
}

/// Whether two views surely have no byte in common.
inline bool are_apart(const Shape& shape, const View& view, const Shape& other_shape,
                      const View& other) {
  if (!range_of(shape, view).overlaps(range_of(other_shape, other))) return true;
  bool apart = true;
  const Loop others = box_of(other_shape, other);
  const bool known = partition(
      box_of(shape, view), [](const Loop& part) -> const View& { return part.stores[0].view; },
      others.shape, others.stores[0].view,
      [&](Loop&&, const Relation& relation) { apart &= relation.kind == Relation::Kind::apart; });
  return known && apart;
}

}  // namespace reprise::detail
