#pragma once

// Operators that become one kernel. Its loops run in any order, so each computes from memory as it
// was before the kernel: a value that an earlier operator stores is computed again where it is
// read.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "reprise/codegen/kernel.hpp"

namespace reprise::detail {

/// Whether `loops` may run side by side: an element that is stored is loaded by no one but the
/// thread that stores it. A block that is used again, or a shifted view, can break that.
inline bool is_legal(const std::vector<Loop>& loops) {
  for (const Loop& writer : loops) {
    for (const Store& store : writer.stores) {
      if (!store.choice && !nested_dimensions(writer.shape, store.view)) return false;
      for (const Loop& reader : loops) {
        const auto safe = [&](const Term& term) {
          return term.kind != Term::Kind::load ||
                 (&reader == &writer && term.view.same_elements(store.view)) ||
                 are_apart(reader.shape, term.view, writer.shape, store.view);
        };
        if (!std::all_of(reader.terms.begin(), reader.terms.end(), safe)) return false;
      }
    }
  }
  return true;
}

/// Whether one kernel takes the parameters of `loops`, and compiles them in a moment.
inline bool fits_kernel(const std::vector<Loop>& loops) {
  constexpr std::size_t most_terms_in_loop = 128;
  constexpr std::size_t most_terms = 512;
  const bool folds = has_folds(loops);
  if (std::ranges::any_of(loops, has_attention) && std::ranges::any_of(loops, needs_tiles))
    return false;
  // A group norm in libtorch's order needs more threads than a block with tensor cores has.
  const auto has_large_teams = [](const Loop& loop) {
    return std::ranges::any_of(loop.terms, [](const Term& term) { return term.order > 128; });
  };
  if (std::ranges::any_of(loops, has_large_teams) &&
      (has_dots(loops) || std::ranges::any_of(loops, has_attention)))
    return false;

  // Products of both kinds would have to share a tactic.
  const auto is_small_product = [](const Loop& loop) {
    return needs_tiles(loop) && !is_tall(loop);
  };
  if (std::ranges::any_of(loops, is_tall) && std::ranges::any_of(loops, is_small_product))
    return false;
  const auto sorts = [](const Loop& loop) { return has_fold(loop, Fold::sorting); };
  if (std::ranges::any_of(loops, sorts) && !std::ranges::all_of(loops, sorts)) return false;
  std::size_t terms = 0;
  std::size_t words = 0;
  for (const Loop& loop : loops) {
    if (loop.has(Term::Kind::unknown) || (folds && !(is_narrow(loop) && has_tactic(loop))))
      return false;
    const auto given = [](const Term& term) {
      return term.kind == Term::Kind::load || term.kind == Term::Kind::number ||
             (term.kind == Term::Kind::coordinate && term.bits == 0);
    };
    const std::size_t operands =
        loop.stores.size() + std::count_if(loop.terms.begin(), loop.terms.end(), given);
    if (operands > max_kernel_operands || loop.terms.size() > most_terms_in_loop) return false;
    terms += loop.terms.size();
    const std::size_t rank = loop.shape.size() + (!folds && crossing_dimension(loop) ? 1 : 0);
    words += 1 + (folds ? operands : parameter_words(rank, operands));
    if (Passes::of(loop)) words += TensorMap::words * (1 + (2 * folds_of(loop).size()));
  }
  // Copies and casts share their code, so there may be many, as when gradients are joined.
  const auto is_copy = [](const Loop& loop) { return loop.terms.size() <= 2; };
  if (!folds && std::ranges::all_of(loops, is_copy))
    return loops.size() <= 16 * max_loops && words <= 7 * max_parameter_words;
  return loops.size() <= max_loops && terms <= most_terms && words <= max_parameter_words;
}

/// A launch takes about as long as moving this many bytes.
inline constexpr double launch_cost = 4e6;
inline constexpr double bytes_in_microsecond = 2e6;

/// An estimate of the time that a loop without folds takes, in bytes moved.
inline double pointwise_cost(const Loop& loop) {
  const auto traffic = [&](const View& view, std::int64_t elements) {
    const auto bytes = static_cast<double>(elements * view.item());
    return view.strides[0] > view.item() ? 4 * bytes : bytes;  // Most of each sector is wasted.
  };
  const std::vector<Dependence> dependences = dependences_of(loop);
  double cost = 0;
  for (std::size_t i = 0; i < loop.terms.size(); ++i) {
    const Term& term = loop.terms[i];
    const Dimensions moves = dependences[i].dimensions;
    if (term.kind == Term::Kind::load) cost += traffic(term.view, count_of(loop.shape, moves));
    if (term.kind == Term::Kind::apply)
      cost += static_cast<double>(loop.elements()) * share_in_pack(dependences[i]);
  }
  for (const Store& store : loop.stores) cost += traffic(store.view, loop.elements());
  return cost;
}

/// An estimate of the time that `loops` take, in bytes moved.
inline double cost_of(const std::vector<Loop>& loops) {
  double cost = 0;
  for (const Loop& loop : with_shared_folds(loops))
    cost += loop.has(Term::Kind::fold) ? fold_cost(loop) : pointwise_cost(loop);
  return cost;
}

struct Region {
  /// In order.
  std::vector<Time> operations{};
  /// Their stores never overlap.
  std::vector<Loop> loops{};

  /// For a region that neither reads nor writes what this one writes, and the other way round.
  void join(const Region& other) {
    const auto middle =
        operations.insert(operations.end(), other.operations.begin(), other.operations.end());
    std::inplace_merge(operations.begin(), middle, operations.end());
    loops.insert(loops.end(), other.loops.begin(), other.loops.end());
  }

  /// Adds the operation at `now`, whose `statements` run one after another.
  /// If that is not possible it tells so, and the region is of no further use.
  [[nodiscard]] bool add(const std::vector<Loop>& statements, Time now) {
    operations.push_back(now);
    forget([&](const Store& store) { return store.last_use < now; });
    const bool moves = statements.size() > 1;
    for (const Loop& statement : statements) {
      std::vector<Loop> parts{statement};
      for (std::uint32_t i = 0; i < statement.terms.size(); ++i) {
        if (statement.terms[i].kind == Term::Kind::load && !forward(parts, i, now, moves))
          return false;
      }
      for (const Store& store : statement.stores) {
        const Loop box = box_of(statement.shape, store.view);
        if (!overwrite(box.shape, box.stores[0].view)) return false;
      }
      std::move(parts.begin(), parts.end(), std::back_inserter(loops));
      if (loops.size() > (2 * max_loops) + statements.size()) return false;
    }
    forget([&](const Store& store) { return store.last_use <= now; });
    for (Loop& loop : loops) normalize(loop);
    for (std::size_t i = 0; i < loops.size(); ++i) {
      for (std::size_t k = i + 1; k < loops.size(); ++k) {
        if (auto both = merged(loops[i], loops[k])) {
          loops[i] = *std::move(both);
          loops.erase(loops.begin() + static_cast<std::ptrdiff_t>(std::exchange(k, i)));
        }
      }
    }
    return true;
  }

  [[nodiscard]] std::vector<Range> reads() const {
    std::vector<Range> ranges;
    for (const Loop& loop : loops) {
      for (const Term& term : loop.terms) {
        if (term.kind == Term::Kind::load) ranges.push_back(range_of(loop.shape, term.view));
      }
      for (const Store& store : loop.stores) {
        if (store.combine != Combine::replace) ranges.push_back(range_of(loop.shape, store.view));
      }
    }
    return ranges;
  }

  [[nodiscard]] std::vector<Range> writes() const {
    std::vector<Range> ranges;
    for (const Loop& loop : loops) {
      for (const Store& store : loop.stores) ranges.push_back(range_of(loop.shape, store.view));
    }
    return ranges;
  }

  [[nodiscard]] std::size_t stored_bytes() const {
    std::int64_t bytes = 0;
    for (const Loop& loop : loops) {
      for (const Store& store : loop.stores) bytes += loop.elements() * store.view.item();
    }
    return static_cast<std::size_t>(bytes);
  }

 private:
  void forget(c10::function_ref<bool(const Store&)> dead) {
    for (Loop& loop : loops) std::erase_if(loop.stores, dead);
    std::erase_if(loops, [](const Loop& loop) { return loop.stores.empty(); });
  }

  /// A value made of several loops and read at several offsets, as in the steps of a stencil, would
  /// multiply them with each step.
  [[nodiscard]] bool is_worth_repeating(const Store& store, Time now) const {
    const auto has_part = [&](const Loop& loop) {
      return std::any_of(loop.stores.begin(), loop.stores.end(),
                         [&](const Store& other) { return other.statement == store.statement; });
    };
    return store.last_use <= now || std::count_if(loops.begin(), loops.end(), has_part) == 1;
  }

  /// Whether a fold behind the term `value` would come to depend on the indices of another.
  static bool moves_a_fold(const Loop& producer, std::uint32_t value, const Relation& relation,
                           std::size_t rank) {
    std::vector<std::pair<std::uint32_t, bool>> waiting{{value, false}};
    std::vector<std::array<bool, 2>> seen(producer.terms.size());
    while (!waiting.empty()) {
      const auto [index, inside] = waiting.back();
      waiting.pop_back();
      if (std::exchange(seen[index].at(inside ? 1 : 0), true)) continue;
      const Term& term = producer.terms[index];
      if (inside && term.has_view() && relation.along_of(term.view, rank) != Along{}) return true;
      for (const std::uint32_t operand : term.operands)
        waiting.emplace_back(operand, inside || term.kind == Term::Kind::fold);
    }
    return false;
  }

  /// Whether the term `value` can be computed where a choice picks its elements. Only plain loads
  /// can follow the choice, and one has to, or nothing would check the index.
  static bool follows_choice(const Loop& producer, std::uint32_t value, const Relation& relation,
                             std::size_t rank) {
    bool any = false;
    for (const std::uint32_t i : terms_behind(producer, value)) {
      const Term& term = producer.terms[i];
      if (term.kind == Term::Kind::fold) return false;
      if (!term.has_view() || relation.step_of(term.view, rank) == 0) continue;
      if (term.kind != Term::Kind::load || term.is_indexed() || term.is_index) return false;
      any = true;
    }
    return any;
  }

  /// Whether a reader that computes the term `value` meets all its indices. Otherwise one that is
  /// out of range would go unnoticed.
  static bool checks_all_indices(const Loop& producer, std::uint32_t value,
                                 const Relation& relation, const Shape& shape, const View& reader) {
    return std::ranges::all_of(terms_behind(producer, value), [&](std::uint32_t i) {
      const View& index = producer.terms[i].view;
      return !producer.terms[i].is_index ||
             range_of(shape, relation.pull(index, reader)) == range_of(producer.shape, index);
    });
  }

  /// Gives the load `index` of `part` the value that `store` has there. Tells whether it can.
  static bool substitute(Loop& part, std::uint32_t index, const Loop& producer, const Store& store,
                         const Relation& relation, bool is_last_use) {
    const Term reader = part.terms[index];
    const std::size_t rank = part.shape.size();
    if (reader.is_index || reader.dtype != store.view.dtype ||
        moves_a_fold(producer, store.term, relation, rank) ||
        (reader.is_indexed() && !follows_choice(producer, store.term, relation, rank)) ||
        (is_last_use &&
         !checks_all_indices(producer, store.term, relation, part.shape, reader.view)))
      return false;
    const std::uint32_t base =
        part.append(producer, [&](const View& view) { return relation.pull(view, reader.view); });
    for (Term& term : std::span{part.terms}.subspan(base)) {
      if (term.kind != Term::Kind::load || term.view.choices == 1 || term.is_indexed()) continue;
      term.operands = reader.operands;
      term.view.is_constant = false;
    }
    part.terms[index] = {.kind = Term::Kind::alias};
    part.terms[index].operands = {base + store.term};
    return true;
  }

  /// Where the load `index` of `parts` would meet a store, gives it the stored value instead.
  /// An operation that `moves` elements, as `roll` does, counts as reading at an offset.
  bool forward(std::vector<Loop>& parts, std::uint32_t index, Time now, bool moves) const {
    const auto load = [&](const Loop& part) -> const View& { return part.terms[index].view; };
    for (const Loop& producer : loops) {
      for (const Store& store : producer.stores) {
        bool possible = true;
        const auto take = [&](Loop&& part, const Relation& relation) {
          if (relation.kind == Relation::Kind::inside) {
            possible = possible &&
                       ((!moves && part.elements() == producer.elements()) ||
                        is_worth_repeating(store, now)) &&
                       substitute(part, index, producer, store, relation, store.last_use <= now);
          }
          parts.push_back(std::move(part));
        };
        for (Loop& part : std::exchange(parts, {})) {
          if (part.terms[index].kind != Term::Kind::load) {
            parts.push_back(std::move(part));
          } else if (!partition(std::move(part), load, producer.shape, store.view, take)) {
            return false;
          }
        }
        if (!possible || parts.size() > max_loops) return false;
      }
    }
    return true;
  }

  /// Takes the elements of `view` out of every store.
  bool overwrite(const Shape& shape, const View& view) {
    std::vector<std::pair<Loop, std::size_t>> waiting;
    for (Loop& loop : std::exchange(loops, {})) waiting.emplace_back(std::move(loop), 0);
    for (std::size_t at = 0; at < waiting.size(); ++at) {
      Loop loop = std::move(waiting[at].first);
      std::size_t next = waiting[at].second;
      while (next < loop.stores.size() &&
             are_apart(loop.shape, loop.stores[next].view, shape, view)) {
        ++next;
      }
      if (next == loop.stores.size()) {
        if (next > 0) loops.push_back(std::move(loop));
        continue;
      }
      const auto pick = [&](const Loop& part) -> const View& { return part.stores[next].view; };
      const auto take = [&](Loop&& part, const Relation& relation) {
        const bool covered = relation.kind == Relation::Kind::inside;
        if (covered) part.stores.erase(part.stores.begin() + static_cast<std::ptrdiff_t>(next));
        waiting.emplace_back(std::move(part), covered ? next : next + 1);
      };
      if (!partition(std::move(loop), pick, shape, view, take)) return false;
    }
    return true;
  }
};

}  // namespace reprise::detail
