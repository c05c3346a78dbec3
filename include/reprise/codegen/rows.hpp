#pragma once

// Describes a loop to templates/rows.hpp, which defines the words "row", "team" and "pass".

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "reprise/codegen/emitter.hpp"

namespace reprise::detail {

struct RowTactic {
  /// The work is spread over about this many threads, if there is enough.
  std::int64_t fill = 1 << 16;
  /// A team takes up to this many rows at once, and loads what they share only once.
  std::int64_t rows = 1;
  /// The blocks that share out the folds of one row.
  std::int64_t cluster = 1;
  /// If this is not 0, a block has that many teams for long folds whose rows are neighbours, such
  /// as the sums of columns. Each team then takes as many rows as one load has.
  std::int64_t teams = 0;
};

/// A fold loads many elements for each one that is stored. So if the two have different layouts,
/// neighbouring threads follow that of the loads.
inline Loop oriented(Loop loop) {
  const std::vector<Dependence> dependences = dependences_of(loop);
  const auto is_image = [&](const Term& term) {
    const Dimensions moves =
        dependences[static_cast<std::size_t>(&term - loop.terms.data())].dimensions;
    return term.kind == Term::Kind::load && term.view.folded() && !term.is_indexed() &&
           count_of(loop.shape, moves) == loop.elements();
  };
  const auto image = std::ranges::find_if(loop.terms, is_image);
  if (image == loop.terms.end()) return loop;
  const auto dim = std::ranges::min_element(image->view.strides) - image->view.strides.begin();
  const auto to_front = [dim](Shape& shape) {
    std::rotate(shape.begin(), shape.begin() + dim, shape.begin() + dim + 1);
  };
  to_front(loop.shape);
  loop.for_each_view([&](View& view) { to_front(view.strides); });
  return loop;
}

inline c10::ArrayRef<std::uint32_t> values_of(const Term& fold) {
  return {fold.operands.data(), fold.is_dot() ? std::size_t{2} : std::size_t{1}};
}
inline c10::ArrayRef<std::uint32_t> coordinates_of(const Term& fold) {
  if (fold.is_listed()) return {};
  return c10::ArrayRef<std::uint32_t>{fold.operands}.slice(values_of(fold).size());
}

/// The term that a listed sum starts from, unless that is zero.
inline std::optional<std::uint32_t> start_of(const Term& fold) {
  return fold.is_listed() && fold.operands.size() > 2 ? std::optional{fold.operands[2]}
                                                      : std::nullopt;
}

/// Whether the fold imitates libtorch's `sum` or `mean`, which keep a sum for each element of a
/// run.
inline bool imitates_sum(const Term& fold) { return fold.fold == Fold::sum && fold.order > 1; }

/// Whether the warps of a team meet before the lanes of a warp do.
inline bool merges_warps_first(const Term& fold) {
  return imitates_sum(fold) || fold.fold == Fold::tree_sum;
}

/// The blocks that share out a fold in libtorch's order, where a kernel has clusters of this size.
/// Only the long rows of a group norm are worth that.
inline std::int64_t blocks_in_team(const Term& fold, std::int64_t cluster) {
  return fold.fold == Fold::group_moments && fold.order > 32 ? cluster : 1;
}

/// Whether one walk over the indices serves both folds.
inline bool walk_alike(const Term& a, const Term& b) {
  if (a.is_listed() && a.operands[1] != b.operands[1]) return false;
  return a.view.extents == b.view.extents && a.order == b.order &&
         imitates_sum(a) == imitates_sum(b) && merges_warps_first(a) == merges_warps_first(b) &&
         coordinates_of(a) == coordinates_of(b) &&
         (coordinates_of(a).empty() || a.multiplies_padding() == b.multiplies_padding());
}

/// The folds of each pass. A fold comes after those that it needs.
inline std::vector<Terms> passes_of(const Loop& loop) {
  const std::vector<Dependence> dependences = dependences_of(loop);
  Terms waiting;
  for (std::uint32_t i = 0; i < loop.terms.size(); ++i) {
    if (loop.terms[i].kind == Term::Kind::fold) waiting.push_back(i);
  }
  std::ranges::stable_sort(waiting, {}, [&](std::uint32_t i) { return dependences[i].depth; });
  std::vector<Terms> passes;
  while (!waiting.empty()) {
    const std::uint32_t lead = waiting[0];
    const auto rest = std::stable_partition(waiting.begin(), waiting.end(), [&](std::uint32_t i) {
      return dependences[i].depth == dependences[lead].depth &&
             walk_alike(loop.terms[i], loop.terms[lead]);
    });
    passes.emplace_back(waiting.begin(), rest);
    waiting.erase(waiting.begin(), rest);
  }
  return passes;
}

/// How the threads of a block share out a loop.
struct Teams {
  Teams(const Loop& loop, std::int64_t block_threads, const RowTactic& tactic)
      : threads(block_threads),
        outer(loop.has(Term::Kind::fold) ? outer_dimensions(loop) : ~Dimensions{0}) {
    const std::int64_t count = count_of(loop.shape, outer);
    const std::int64_t inner = count_of(loop.shape, ~outer);
    const auto first = static_cast<std::size_t>(std::countr_zero(outer));
    const Traffic traffic{loop, count > 1 ? std::optional{first} : std::nullopt};
    const std::int64_t largest_group = threads & -threads;
    const auto power = [](std::int64_t n) {
      return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(n)));
    };
    pack = std::min<std::int64_t>(8, 16 / traffic.item);
    if (loop.has(Term::Kind::fold)) cluster = tactic.cluster;
    const std::int64_t longest = ceil_div(traffic.longest, cluster);
    const std::int64_t fill = tactic.fill / cluster;

    const bool is_listed = has_fold(loop, Fold::listed_sum);
    // If the folds load nothing that has neighbours, the stores decide.
    const bool follows_rows = traffic.along_rows + traffic.along_folds > 0
                                  ? traffic.along_rows >= traffic.along_folds
                                  : (outer & 1U) != 0;
    interleaved = is_listed || (count > 1 && follows_rows);
    runs_along_folds = !interleaved || traffic.has_short_runs || traffic.order > 1;
    if (is_listed) {
      share_out_lists(loop, tactic);
    } else if (traffic.order > 1) {
      const Term& lead = *folds_of(loop)[0];
      cluster = blocks_in_team(lead, cluster);
      group = traffic.order / cluster;
      interleaved = interleaved && lead.fold == Fold::group_moments;
    } else if (tactic.teams > 0 && !runs_along_folds && !traffic.moves_window &&
               longest * tactic.teams >= threads) {
      rows = {width_for(loop.shape[first], pack), first};
      group = threads / tactic.teams;
    } else if (interleaved) {
      const std::int64_t fewest_teams = traffic.has_short_runs ? 4 : 8;
      const std::int64_t most =
          largest_group < threads ? 1
                                  : std::min(threads / fewest_teams, power(ceil_div(longest, 12)));
      const std::int64_t widest = std::min(std::max<std::int64_t>(4, pack), count * most / fill);
      if (!runs_along_folds && !traffic.moves_window)
        rows = {width_for(loop.shape[first], widest), first};
      group = std::min(most, power(ceil_div(fill * rows.width, count)));
    } else {
      if (inner == 1 && count > 1 && !traffic.moves_window)
        rows = {width_for(loop.shape[first], tactic.rows), first};
      const std::int64_t packs =
          ceil_div(std::max(longest, inner / cluster), std::max<std::int64_t>(4, pack));
      const std::int64_t least = std::max(std::min<std::int64_t>(32, packs / 4), packs / 16);
      group = std::min(
          {largest_group, power(packs), power(std::max(least, fill * rows.width / count))});
    }
    if (traffic.order == 1) group = 1;
    if (group < cluster) cluster = 1;
    units = count / rows.width;
  }

  [[nodiscard]] std::int64_t size() const { return group * cluster; }
  [[nodiscard]] std::int64_t in_block() const { return threads / group; }
  [[nodiscard]] std::int64_t blocks() const { return ceil_div(units, in_block()) * cluster; }

  /// What a thread takes in one round of `fold`.
  [[nodiscard]] Patch patch_for(const Term& fold) const {
    const Along& extents = fold.view.extents;
    if (!runs_along_folds) return {rows};
    // libtorch loads four elements at once in some of its kernels, and one in the others.
    const bool loads_four = fold.fold == Fold::squares || fold.fold == Fold::moments ||
                            (imitates_sum(fold) && extents[0] >= 128);
    if (fold.order > 1) return {{loads_four ? 4 : 1}, rows};
    return {{width_for(extents[0], std::min(pack, ceil_div(count_of(extents), size()) + 1))}, rows};
  }

  std::int64_t threads;
  /// The dimensions that tell the rows apart.
  Dimensions outer;
  /// Neighbouring threads take neighbouring rows, rather than indices of one fold.
  bool interleaved = false;
  bool runs_along_folds = true;
  /// The rows that a team takes at once, which are a *unit*.
  Axis rows;
  std::int64_t units = 1;
  /// A team has this many threads in each block of its cluster.
  std::int64_t group = 1;
  std::int64_t cluster = 1;
  /// The most elements in one load.
  std::int64_t pack = 4;

 private:
  /// The rows of a unit must have the same list. A warp keeps to one list if it can, since lists
  /// differ in length.
  void share_out_lists(const Loop& loop, const RowTactic& tactic) {
    const std::vector<const Term*> folds = folds_of(loop);
    const auto first = static_cast<std::size_t>(std::countr_zero(outer));
    const auto has_other_lists = [&](const Term* fold) {
      return loop.terms[fold->operands[1]].view.strides[first] != 0;
    };
    const std::int64_t count = count_of(loop.shape, outer);
    runs_along_folds = false;
    if (std::ranges::none_of(folds, has_other_lists))
      rows = {width_for(loop.shape[first],
                        folds[0]->order != 0 ? std::min(pack, count / tactic.fill) : pack),
              first};
    const std::int64_t wanted =
        std::min(length_of(*folds[0]) / 4, tactic.fill * rows.width / count);
    group = width_for(threads, wanted / cluster);
  }

  /// Where the elements that the folds load have their neighbours.
  struct Traffic {
    Traffic(const Loop& loop, std::optional<std::size_t> first_outer) {
      const std::vector<Dependence> dependences = dependences_of(loop);
      item = loop.stores[0].view.item();
      std::int64_t largest = 0;
      for (std::size_t i = 0; i < loop.terms.size(); ++i) {
        const Term& term = loop.terms[i];
        const View& view = term.view;
        if (term.kind == Term::Kind::fold) longest = std::max(longest, count_of(view.extents));
        order = std::max<std::int64_t>(order, term.order);
        const std::int64_t stride = term.has_view() && first_outer ? view.strides[*first_outer] : 0;
        moves_window |= term.kind == Term::Kind::coordinate && term.bits != 0 && stride != 0;
        if (term.kind != Term::Kind::load || term.is_index || dependences[i].indices == 1) continue;
        const std::int64_t size =
            count_of(loop.shape, dependences[i].dimensions) * dependences[i].indices;
        const bool is_dense = view.along[0] == view.item();
        if (is_dense && view.extents[0] >= 16) {
          along_folds += size;
        } else if (stride != 0) {
          along_rows += size;
        }
        if (size * view.item() <= largest) continue;
        largest = size * view.item();
        item = view.item();
        has_short_runs = is_dense && view.extents[1] > 16 && stride == view.extents[0] * item;
      }
    }

    std::int64_t longest = 1;
    std::int64_t order = 0;
    std::int64_t along_folds = 0;
    std::int64_t along_rows = 0;
    bool moves_window = false;
    /// The size of an element of the largest load.
    std::int64_t item;
    /// In that load a few indices are neighbours, and then those of the next row follow. A group
    /// norm over channels-last images is like that.
    bool has_short_runs = false;
  };
};

class RowsPlanner {
 public:
  RowsPlanner(const Loop& loop, Formulas& formulas, std::int64_t threads, const RowTactic& tactic)
      : loop_(oriented(loop)),
        emit_(loop_, formulas),
        teams_(loop_, threads, tactic),
        passes_(passes_of(loop_)) {}

  PlannedLoop plan() && {
    emit_.constants({{"threads", teams_.threads},
                     {"group", teams_.group},
                     {"cluster", teams_.cluster},
                     {"units", teams_.units},
                     {"rows_in_unit", teams_.rows.width}});
    emit_.flags({{"interleaved", teams_.interleaved}, {"has_fixed_tree", has_fixed_tree()}});
    emit_.placement("place_row", ordered(teams_.outer, loop_));
    declare_folds();
    declare_row();
    declare_kept();
    for (std::size_t i = 0; i < passes_.size(); ++i)
      emit_.structure(c10::str("Pass", i), [&] { describe_pass(i); });
    emit_.visitor("each_pass", "Pass", passes_.size());
    emit_.structure("Stores", [&] { describe_stores(); });
    emit_.structure("RowStores", [&] {
      const Terms loads = own_loads(stored_terms(loop_, /*for_row=*/true));
      emit_.stores({row_, emit_.load_set("Loads", loads, {teams_.rows})}, /*for_row=*/true);
    });
    return std::move(emit_).finish("rows", teams_.blocks(), shared_bytes_);
  }

 private:
  /// The registers that a thread may fill with loads that are under way.
  [[nodiscard]] std::int64_t budget() const {
    return teams_.threads > 512 ? 32 : teams_.threads > 256 ? 48 : 80;
  }

  [[nodiscard]] const Term& lead(std::size_t pass) const { return loop_.terms[passes_[pass][0]]; }

  /// The threads of a team have to meet as those of libtorch's group norm do.
  [[nodiscard]] bool has_fixed_tree() const {
    return !passes_.empty() && lead(0).fold == Fold::group_moments;
  }

  [[nodiscard]] std::int64_t width_of(std::size_t pass) const {
    return teams_.runs_along_folds ? teams_.patch_for(lead(pass)).along.width : 1;
  }

  [[nodiscard]] std::int64_t rounds_of(std::size_t pass) const {
    return ceil_div(length_of(lead(pass)), width_of(pass) * teams_.size());
  }

  [[nodiscard]] Terms values_in(const Terms& folds) const {
    Terms values;
    for (const std::uint32_t fold : folds)
      std::ranges::copy(values_of(loop_.terms[fold]), std::back_inserter(values));
    return values;
  }

  /// A fold that is the same for all rows of a unit is taken only once.
  [[nodiscard]] std::int64_t results_of(std::uint32_t fold) const {
    const Dimensions moves = dependences_of(loop_)[fold].dimensions;
    return teams_.rows.dim && (moves >> *teams_.rows.dim & 1U) != 0 ? teams_.rows.width : 1;
  }

  void declare_folds() {
    emit_.structure("Folds", [&] {
      for (const Terms& pass : passes_) {
        for (const std::uint32_t i : pass) {
          const at::ScalarType dtype = loop_.terms[i].dtype;
          const bool is_moments = dtype == at::ScalarType::Undefined;
          emit_.line("Run<", is_moments ? "Moments" : device_type_name(dtype), ", ", results_of(i),
                     "> fold", i, ";");
          emit_.results[i] = c10::str("folds.fold", i);
          const auto bytes =
              results_of(i) * static_cast<std::int64_t>(is_moments ? 16 : c10::elementSize(dtype));
          if (teams_.size() > 1)
            shared_bytes_ += (teams_.threads + (teams_.in_block() * teams_.cluster) + 8) * bytes;
        }
      }
    });
  }

  /// The loads for `roots`, other than those that are made once for the row.
  [[nodiscard]] Terms own_loads(const Terms& roots) const {
    Terms loads = loads_for(loop_, roots);
    std::erase_if(loads, [&](std::uint32_t i) { return row_.members.contains(i); });
    return loads;
  }

  /// A team loads only once what is the same in all its rounds, such as the weights of a batch
  /// norm.
  void declare_row() {
    Terms roots = count_of(loop_.shape, ~teams_.outer) > 1 ? stored_terms(loop_) : Terms{};
    for (const Term* fold : folds_of(loop_)) {
      std::ranges::copy(values_of(*fold), std::back_inserter(roots));
      if (const auto start = start_of(*fold)) roots.push_back(*start);
    }
    Terms loads =
        teams_.runs_along_folds && teams_.rows.width > 1 ? Terms{} : loads_for(loop_, roots);
    std::erase_if(loads, [dependences = dependences_of(loop_), this](std::uint32_t i) {
      return dependences[i].indices > 1 || (dependences[i].dimensions & ~teams_.outer) != 0 ||
             !loop_.terms[i].view.bounds.empty();
    });
    row_ = emit_.load_set("Row", loads, {teams_.rows});
  }

  void declare_kept() {
    Terms folds;
    for (const Terms& pass : passes_) folds.insert(folds.end(), pass.begin(), pass.end());
    const auto is_like_first = [&](std::uint32_t i) { return walk_alike(loop_.terms[i], lead(0)); };
    const Terms loads = own_loads(values_in(folds));
    const Patch patch = folds.empty() ? Patch{} : teams_.patch_for(lead(0));
    const bool keeps = !loads.empty() && !lead(0).is_listed() &&
                       std::ranges::all_of(folds, is_like_first) &&
                       rounds_of(0) * registers_for(loop_, loads, patch) <= budget();
    emit_.flags({{"keeps", keeps}});
    emit_.constants({{"kept", keeps ? rounds_of(0) : 1}});
    kept_ = emit_.load_set("Kept", keeps ? loads : Terms{}, patch);
  }

  void describe_pass(std::size_t number) {
    const Terms& folds = passes_[number];
    const Term& first = lead(number);
    const Patch patch = teams_.patch_for(first);
    const bool keeps = !kept_.members.empty();
    const Terms loads = keeps ? Terms{} : own_loads(values_in(folds));
    const std::int64_t rounds = rounds_of(number);
    const std::int64_t registers = std::max<std::int64_t>(1, registers_for(loop_, loads, patch));
    const std::int64_t most = first.is_listed() ? 8 : 32;
    const std::int64_t batches =
        keeps ? 1 : ceil_div(rounds, std::clamp<std::int64_t>(budget() / registers, 1, most));
    // Some lists are longer than the average.
    const std::int64_t batch =
        std::max<std::int64_t>(ceil_div(rounds, batches), first.is_listed() ? 4 : 1);
    const std::int64_t parts = imitates_sum(first) ? patch.along.width : 1;
    Terms weights;
    for (const std::uint32_t i : folds) {
      const Term& fold = loop_.terms[i];
      if (fold.is_dot() && count_of(first.view.extents) >= 64 && batches <= 3 &&
          std::ranges::count(loads, fold.operands[1]) > 0 &&
          loop_.terms[fold.operands[1]].operands.empty() &&
          loop_.terms[fold.operands[1]].kind == Term::Kind::load)
        weights.push_back(fold.operands[1]);
    }

    emit_.constants({{"count", count_of(first.view.extents)},
                     {"width", width_of(number)},
                     {"batches", batches},
                     {"batch", batch},
                     {"parts", parts},
                     {"prefetched_batches", weights.empty() ? 0 : batches}});
    emit_.flags({{"is_first", number == 0},
                 {"is_listed", first.is_listed()},
                 {"merges_warps_first", merges_warps_first(first)},
                 {"multiplies_padding", first.multiplies_padding()}});
    emit_.placement("place", first.view.extents);
    emit_.range_test("is_inside", coordinates_of(first));
    emit_.prefetches(weights, patch);
    emit_.braces("template <class Visit> static void each_fold(Folds& folds, Visit visit)", [&] {
      for (const std::uint32_t i : folds)
        emit_.line("visit(", way_of(i), "{}, folds.fold", i, ");");
    });
    emit_.braces("static void merge_parts(Folds& folds, const Folds& other)", [&] {
      for (const std::uint32_t i : folds)
        emit_.line("merge<", way_of(i), ">(folds.fold", i, ", other.fold", i, ");");
    });
    emit_.evaluation("static void add(const uint64_t* word, Folds* parts, const Folds& folds",
                     values_in(folds), {row_, kept_, emit_.load_set("Loads", loads, patch)}, [&] {
                       for (const std::uint32_t i : folds) accumulate(i, parts);
                     });
    if (first.is_listed()) describe_lists(folds);
  }

  void describe_lists(const Terms& folds) {
    emit_.operand("Heads", loop_.terms[folds[0]].operands[1]);
    Terms starts;
    for (const std::uint32_t i : folds) {
      if (const auto start = start_of(loop_.terms[i])) starts.push_back(*start);
    }
    emit_.evaluation("static void start(const uint64_t* word, Folds& folds", starts, {row_}, [&] {
      for (const std::uint32_t i : folds) {
        if (const auto start = start_of(loop_.terms[i]))
          emit_.line("if (e < ", results_of(i), ") folds.fold", i, ".at[e] = v", *start, ";");
      }
    });
  }

  [[nodiscard]] std::string_view way_of(std::uint32_t i) const {
    const Fold fold = loop_.terms[i].fold;
    if (fold == Fold::moments) return "Moments";
    if (fold == Fold::group_moments) return "GroupMoments";
    return fold == Fold::max ? "Max" : fold == Fold::min ? "Min" : "Sum";
  }

  void accumulate(std::uint32_t i, std::int64_t parts) {
    const Term& fold = loop_.terms[i];
    const std::string_view row = teams_.runs_along_folds ? "r" : "e";
    const std::string sum = c10::str("parts[e % ", parts, "].fold", i, ".at[", row, "]");
    const auto value = [&](std::uint32_t term) {
      return c10::str("as<", fold.dtype == at::kDouble ? "double" : "float", ">(v", term, "), ");
    };
    const c10::ArrayRef<std::uint32_t> values = values_of(fold);
    emit_.line("if (", row, " < ", results_of(i), ") ", sum, " = ",
               fold.is_dot() || fold.fold == Fold::squares
                   ? "fma(" + value(values.front()) + value(values.back())
                   : c10::str(way_of(i), "::of(", value(values[0])),
               sum, ");");
  }

  /// The kept load that has the elements of `load`, in the order in which they are stored.
  [[nodiscard]] std::optional<std::uint32_t> kept_twin(const View& load) const {
    using Digits = std::vector<std::pair<std::int64_t, std::int64_t>>;
    const auto add = [](Digits& digits, std::int64_t size, std::int64_t stride) {
      const bool continues =
          !digits.empty() && stride == digits.back().first * digits.back().second;
      if (continues) digits.back().first *= size;
      if (!continues && size > 1) digits.emplace_back(size, stride);
    };
    Digits stored;
    Shape of_rows = load.strides;
    for (const std::int64_t d : ordered(~teams_.outer, loop_))
      add(stored, loop_.shape[d], std::exchange(of_rows[d], 0));
    for (const auto& [i, member] : kept_.members) {
      const View& view = loop_.terms[i].view;
      Digits folded;
      for (std::size_t k = 0; k < view.along.size(); ++k)
        add(folded, lead(0).view.extents.at(k), view.along.at(k));
      if (view.address == load.address && view.dtype == load.dtype && view.bounds.empty() &&
          view.choices == 1 && load.choices == 1 && view.strides == of_rows && folded == stored)
        return i;
    }
    return std::nullopt;
  }

  void describe_stores() {
    constexpr std::int64_t spare_registers = 32;
    const std::int64_t count = count_of(loop_.shape, ~teams_.outer);
    Terms loads = own_loads(stored_terms(loop_));
    LoadSet kept{kept_.type, kept_.patch};
    // This is the innermost dimension along which the elements of a row lie.
    const auto dim = static_cast<std::size_t>(std::countr_one(teams_.outer));
    if (count > 1 && !kept_.members.empty() && loop_.shape[dim] % width_of(0) == 0 &&
        rounds_of(0) <= 8 && !has_fixed_tree()) {
      for (const std::uint32_t i : loads) {
        if (const auto twin = kept_twin(loop_.terms[i].view)) kept.members[i] = *twin;
      }
      std::erase_if(loads, [&](std::uint32_t i) { return kept.members.contains(i); });
    }
    Axis axis = teams_.rows;
    std::int64_t width = 1;
    if (teams_.runs_along_folds && count > 1) {
      const std::int64_t widest = std::max<std::int64_t>(4, teams_.pack);
      width = width_for(loop_.shape[dim], std::min(widest, ceil_div(count, teams_.size()) + 1));
      if (!kept.members.empty()) width = width_of(0);
      axis = {width, dim};
    }
    const std::int64_t rounds = ceil_div(count / width, teams_.size());
    const std::int64_t registers = std::max<std::int64_t>(1, registers_for(loop_, loads, {axis}));
    const std::int64_t batch = !kept.members.empty()
                                   ? rounds
                                   : std::clamp<std::int64_t>(spare_registers / registers, 1,
                                                              std::min<std::int64_t>(rounds, 4));
    emit_.constants({{"count", count}, {"width", width}, {"rounds", rounds}, {"batch", batch}});
    emit_.flags({{"loads_first", batch == rounds && batch * registers <= spare_registers}});
    emit_.placement("place", ordered(~teams_.outer, loop_));
    const bool repeats = count > 1 && !teams_.runs_along_folds;
    const LoadSet prepared = emit_.prepared_set("Prepared", row_, /*knows_folds=*/repeats);
    emit_.stores({prepared, kept, emit_.load_set("Loads", loads, {axis})});
  }

  Loop loop_;
  Emitter emit_;
  Teams teams_;
  std::vector<Terms> passes_;
  LoadSet row_;
  LoadSet kept_;
  std::int64_t shared_bytes_ = 0;
};

}  // namespace reprise::detail
