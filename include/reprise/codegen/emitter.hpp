#pragma once

// Each kind of kernel is a template in templates/, which takes a struct that describes one loop.
// The emitter writes the members of that struct: constants, and small functions that find, load,
// compute and store elements. In them `word` points to the loop's parameters, and `at` holds the
// indices of an element.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "reprise/codegen/folds.hpp"
#include "reprise/codegen/formulas.hpp"
#include "reprise/codegen/launch.hpp"

namespace reprise::detail {

/// The largest power of two that divides `size`, up to `most`.
inline std::int64_t width_for(std::int64_t size, std::int64_t most) {
  return std::min(
      size & -size,
      std::int64_t{1} << (std::bit_width<std::uint64_t>(std::max<std::int64_t>(most, 1)) - 1));
}

/// `width` neighbouring elements along a dimension of the loop, or else along an index of a fold.
struct Axis {
  std::int64_t width = 1;
  std::optional<std::size_t> dim{};
  std::size_t index = 0;

  [[nodiscard]] const std::int64_t& stride_of(const View& view) const {
    return dim ? view.strides[*dim] : view.along.at(index);
  }
  /// The bytes between the elements of `view`, or 0 if they are always an aligned run.
  [[nodiscard]] std::int64_t step_of(const View& view) const {
    const bool is_run = width == 1 || has_aligned_runs(view, &stride_of(view), width * view.item());
    return is_run ? 0 : stride_of(view);
  }
};

/// The elements that a thread handles at once: one run `along` an axis, whose elements are counted
/// by `e`, and further runs `beside` it, which are counted by `r`.
struct Patch {
  Axis along{};
  Axis beside{};
};

/// Whether a term has different values along an axis, or an indexed load has different addresses.
inline bool varies(const Loop& loop, std::uint32_t term, const Axis& axis) {
  return axis.width > 1 && std::ranges::any_of(terms_behind(loop, term), [&](std::uint32_t i) {
           return loop.terms[i].has_view() && axis.stride_of(loop.terms[i].view) != 0;
         });
}

/// A generated struct that holds the results of some loads, for one patch. Coordinates count as
/// loads here, if their values are used.
struct LoadSet {
  std::string type = "Nothing";
  Patch patch{};
  /// For each load that it serves, the load whose result it holds for that.
  std::map<std::uint32_t, std::uint32_t> members{};
  /// The terms whose values it holds ready.
  std::set<std::uint32_t> prepared{};

  /// What generated functions call their parameter of this type.
  [[nodiscard]] std::string variable() const { return "of_" + type; }
};

using Terms = std::vector<std::uint32_t>;

/// The terms that `roots` are computed from, in their order. It does not look into folds or loads,
/// or behind the terms that are `given`.
inline Terms terms_for(const Loop& loop, c10::ArrayRef<std::uint32_t> roots,
                       const std::set<std::uint32_t>& given = {}) {
  std::vector<bool> needed(loop.terms.size());
  for (const std::uint32_t root : roots) needed[root] = true;
  Terms terms;
  for (auto i = static_cast<std::uint32_t>(needed.size()); i-- > 0;) {
    if (!needed[i]) continue;
    terms.insert(terms.begin(), i);
    if (loop.terms[i].kind != Term::Kind::apply || given.contains(i)) continue;
    for (const std::uint32_t operand : loop.terms[i].operands) needed[operand] = true;
  }
  return terms;
}

inline Terms loads_for(const Loop& loop, c10::ArrayRef<std::uint32_t> roots) {
  Terms loads = terms_for(loop, roots);
  std::erase_if(loads, [&](std::uint32_t i) { return !loop.terms[i].has_view(); });
  return loads;
}

/// `loads`, and the loads of their indices.
inline Terms with_indices(const Loop& loop, Terms loads) {
  for (const std::uint32_t i : Terms{loads})
    std::ranges::copy(loads_for(loop, loop.terms[i].operands), std::back_inserter(loads));
  std::ranges::sort(loads);
  loads.erase(std::unique(loads.begin(), loads.end()), loads.end());
  return loads;
}

/// What the stores need, either those for each element or those for each row.
inline Terms stored_terms(const Loop& loop, bool for_row = false) {
  Terms roots;
  for (const Store& store : loop.stores) {
    if (store.is_for_row != for_row) continue;
    roots.push_back(store.term);
    if (store.choice) roots.push_back(*store.choice);
  }
  return roots;
}

/// The elements that a load has along an axis.
inline std::int64_t width_of(const Loop& loop, std::uint32_t load, const Axis& axis) {
  return varies(loop, load, axis) ? axis.width : 1;
}

inline std::int64_t registers_for(const Loop& loop, const Terms& loads, const Patch& patch) {
  std::int64_t registers = 0;
  for (const std::uint32_t i : with_indices(loop, loads)) {
    const auto item = static_cast<std::int64_t>(c10::elementSize(loop.terms[i].dtype));
    registers +=
        width_of(loop, i, patch.beside) * ceil_div(width_of(loop, i, patch.along) * item, 4);
  }
  return registers;
}

class Emitter {
 public:
  /// Which word each load, number and store has.
  struct Words {
    std::vector<std::size_t> of_terms;
    std::vector<std::size_t> of_stores;
  };

  /// For a loop whose strides are parameters too. They follow each address.
  Emitter(const Loop& of, Formulas& formulas, Words words)
      : loop(of), formulas_(&formulas), words_(std::move(words)), has_fixed_strides_(false) {}

  /// For a loop whose sizes and strides are constants. This lays out its `parameters`.
  Emitter(const Loop& of, Formulas& formulas) : loop(of), formulas_(&formulas) {
    // Each address is that of the range, which a call may replace with one of its own.
    const auto add = [&](const View& view, std::size_t stored) {
      const Range range = range_of(loop.shape, view);
      parameters.addresses.push_back({parameters.words.size(), range, stored});
      parameters.words.push_back(range.begin);
    };
    for (const Store& store : loop.stores) {
      words_.of_stores.push_back(parameters.words.size());
      add(store.view, store.bytes_in(loop.shape));
    }
    for (const Term& term : loop.terms) {
      words_.of_terms.push_back(parameters.words.size());
      if (term.kind == Term::Kind::load) add(term.view, 0);
      if (term.kind == Term::Kind::number) parameters.words.push_back(term.bits);
    }
    type("At", c10::str("Indices<", loop.shape.size(), ">"));
  }

  template <class... Parts>
  void line(const Parts&... parts) {
    text_.append(2 * depth_, ' ').append(c10::str(parts...)).append("\n");
  }

  /// Writes `head`, and then in braces what `body` writes.
  void braces(std::string_view head, c10::function_ref<void()> body, std::string_view end = "") {
    line(head, head.empty() ? "{" : " {");
    ++depth_;
    body();
    --depth_;
    line("}", end);
  }

  void structure(std::string_view name, c10::function_ref<void()> body) {
    braces(c10::str("struct ", name), body, ";");
  }

  void type(std::string_view name, std::string_view meaning) {
    line("using ", name, " = ", meaning, ";");
  }

  void constants(std::initializer_list<std::pair<std::string_view, std::int64_t>> all) {
    for (const auto& [name, value] : all) line("static constexpr int ", name, " = ", value, ";");
  }

  void flags(std::initializer_list<std::pair<std::string_view, bool>> all) {
    for (const auto& [name, value] : all)
      line("static constexpr bool ", name, " = ", value ? "true" : "false", ";");
  }

  /// `name(visit)` calls `visit` with an object of each of the types `stem0`, `stem1` and so on.
  void visitor(std::string_view name, std::string_view stem, std::size_t count) {
    braces(c10::str("template <class Visit> static void ", name, "(Visit visit)"), [&] {
      for (std::size_t i = 0; i < count; ++i) line("visit(", stem, i, "{});");
    });
  }

  /// `name(at, flat)` sets the indices of some dimensions from a position among all their elements.
  void placement(std::string_view name, const Shape& dimensions) {
    std::vector<std::pair<std::string, std::int64_t>> digits;
    for (const std::int64_t d : dimensions)
      digits.emplace_back(c10::str("at.i[", d, "]"), loop.shape[d]);
    placement(name, digits);
  }

  /// The same for the indices of a fold.
  void placement(std::string_view name, const Along& extents) {
    placement(name, {{"at.k[0]", extents[0]}, {"at.k[1]", extents[1]}, {"at.k[2]", extents[2]}});
  }

  /// The same for any variables with their sizes, the innermost first.
  void placement(std::string_view name,
                 const std::vector<std::pair<std::string, std::int64_t>>& digits) {
    std::int64_t all = 1;
    for (const auto& digit : digits) all *= digit.second;
    braces(c10::str("static void ", name, "(At& at, uint32_t flat)"), [&] {
      std::int64_t inner = 1;
      for (const auto& [variable, size] : digits) {
        const std::string value = c10::str("flat", inner > 1 ? c10::str(" / ", inner) : "",
                                           inner * size < all ? c10::str(" % ", size) : "");
        line(variable, " = ", size == 1 ? "0" : value, ";");
        inner *= size;
      }
    });
  }

  /// `name(at)` tells whether all of some `coordinates` are in range.
  void range_test(std::string_view name, c10::ArrayRef<std::uint32_t> coordinates) {
    std::vector<std::string> tests;
    for (const std::uint32_t i : coordinates)
      tests.push_back(c10::str("uint32_t(", coordinate(i), ") < ", loop.terms[i].bits));
    line("static bool ", name, "(const At& at) { return ",
         tests.empty() ? "true" : c10::Join(" && ", tests), "; }");
  }

  /// A struct for a load that the template makes by itself. `step` is as in `Axis::step_of`.
  void operand(std::string_view name, std::uint32_t load, std::int64_t step = 0) {
    const View& view = loop.terms[load].view;
    structure(name, [&] {
      type("Element", device_type_name(view.dtype));
      constants({{"step", step}});
      line("static const char* base(const uint64_t* word) { return ",
           base(words_.of_terms[load], view), "; }");
      line("static int offset(const At& at) { return ", offset(view), "; }");
    });
  }

  /// `prefetch(word, at, ok)` has the start of a patch of each of the `loads` fetched into the
  /// cache.
  void prefetches(const Terms& loads, const Patch& patch) {
    braces("static void prefetch(const uint64_t* word, const At& at, bool ok)", [&] {
      for (const std::uint32_t i : loads) {
        for (std::int64_t r = 0; r < width_of(loop, i, patch.beside); ++r)
          line("reprise::prefetch(", address_of_run(i, patch, r), ", ok);");
      }
    });
  }

  /// A struct with a member for each of the `loads`. They happen if `ok`, and those of a window if
  /// it is `inside` its image. Indexed loads come last, since they wait for their indices.
  LoadSet load_set(std::string_view name, Terms loads, const Patch& patch) {
    loads = with_indices(loop, std::move(loads));
    LoadSet set{std::string{name}, patch};
    structure(name, [&] {
      for (const std::uint32_t i : loads) {
        set.members[i] = i;
        line("Words<", run_of(i, patch), "> in", i, "[", width_of(loop, i, patch.beside), "];");
      }
      for (const bool constant : {true, false}) {
        braces(c10::str("void load_", constant ? "constants" : "rest",
                        "(const uint64_t* word, const At& at, bool ok, bool inside)"),
               [&] {
                 for (const std::uint32_t i : loads) {
                   const Term& term = loop.terms[i];
                   if (!term.is_indexed() && term.view.is_constant == constant) load(i, patch);
                 }
               });
      }
      braces("void load_indexed(const uint64_t* word, const At& at, bool ok)", [&] {
        for (const std::uint32_t i : loads) {
          if (loop.terms[i].is_indexed()) load_indexed(i, set);
        }
      });
    });
    return set;
  }

  /// A function whose last parameters are some load `sets`. For each element of the last one's
  /// patch it computes `roots` as the variables `v<term>`, and then runs what `use` writes.
  void evaluation(std::string head, const Terms& roots, const std::vector<LoadSet>& sets,
                  c10::function_ref<void()> use, c10::function_ref<void()> before = {},
                  c10::function_ref<void()> after = {}) {
    const Patch& patch = sets.back().patch;
    for (const LoadSet& set : sets) head += c10::str(", const ", set.type, "& ", set.variable());
    braces(head + ")", [&] {
      if (before) before();
      for_elements(patch.along.width, patch.beside.width, roots, sets, use);
      if (after) after();
    });
  }

  /// A struct for all that the stores need of the set `from`, worked out as far as that set allows.
  /// It serves where the same loads go into many runs, and perhaps the same folds too. Its function
  /// `prepare` fills it.
  LoadSet prepared_set(std::string_view name, const LoadSet& from, bool knows_folds) {
    std::vector<bool> is_known(loop.terms.size());
    const auto knows = [&](std::uint32_t i) { return is_known[i]; };
    LoadSet set{std::string{name}, from.patch};
    const auto keep = [&](std::uint32_t i) {
      const Term::Kind kind = loop.terms[i].kind;
      if (is_known[i] && kind != Term::Kind::number && kind != Term::Kind::fold)
        set.prepared.insert(i);
    };
    for (const std::uint32_t i : terms_for(loop, stored_terms(loop))) {
      const Term& term = loop.terms[i];
      const bool applies = term.kind == Term::Kind::apply;
      // The results of an `Elementwise` have no type that could be named.
      is_known[i] = term.kind == Term::Kind::number || from.members.contains(i) ||
                    (knows_folds && term.kind == Term::Kind::fold) ||
                    (applies && term.dtype != at::ScalarType::Undefined &&
                     std::ranges::all_of(term.operands, knows));
      if (applies && !is_known[i]) std::ranges::for_each(term.operands, keep);
    }
    std::ranges::for_each(stored_terms(loop), keep);

    const Terms kept(set.prepared.begin(), set.prepared.end());
    structure(name, [&] {
      for (const std::uint32_t i : kept) {
        const at::ScalarType dtype = loop.terms[i].dtype;
        const bool widens = c10::isReducedFloatingType(dtype);
        line(widens ? "Widened<" : "", device_type_name(dtype), widens ? ">" : "", " kept", i, "[",
             from.patch.along.width, "];");
      }
      evaluation("template <class Folds> void prepare(const uint64_t* word, const Folds& folds",
                 kept, {from}, [&] {
                   for (const std::uint32_t i : kept) line("kept", i, "[e] = v", i, ";");
                 });
    });
    return set;
  }

  /// `store(word, at, folds, sets...)` computes and stores a run of the loop's elements, or else
  /// what the loop stores `for_row`.
  void stores(const std::vector<LoadSet>& sets, bool for_row = false) {
    const Axis& axis = sets.back().patch.along;
    const auto for_stores = [&](c10::function_ref<void(std::size_t, const Store&)> write) {
      for (std::size_t i = 0; i < loop.stores.size(); ++i) {
        if (loop.stores[i].is_for_row == for_row) write(i, loop.stores[i]);
      }
    };
    const auto declare = [&](std::size_t i, const Store& store) {
      line("Run<", device_type_name(store.view.dtype), ", ", axis.width, "> out", i, ";");
      if (!store.choice) return;
      line("Run<int64_t, ", width_of(loop, *store.choice, axis), "> shifts", i, ";");
    };
    const auto assign = [&](std::size_t i, const Store& store) {
      line("out", i, ".at[e] = v", store.term, ";");
      if (!store.choice) return;
      line("shifts", i, varies(loop, *store.choice, axis) ? ".at[e]" : ".at[0]", " = v",
           *store.choice, " * ", store.view.step, ";");
    };
    const auto put = [&](std::size_t i, const Store& store) {
      static constexpr std::array ways{"Replace", "Add", "Highest", "Lowest"};
      const std::string place = address(words_.of_stores[i], store.view);
      if (!store.choice)
        return line("put<", axis.step_of(store.view), ">(", place, ", out", i, ");");
      const bool is_run =
          axis.width == 1 || (axis.step_of(store.view) == 0 && axis.stride_of(store.view) != 0);
      line("scatter<", ways.at(static_cast<std::size_t>(store.combine)), ", ", is_run, ">(", place,
           ", ", is_run ? store.view.item() : axis.stride_of(store.view), ", shifts", i, ", out", i,
           ");");
    };
    evaluation(
        "template <class Folds> static void store(const uint64_t* word, const At& at, "
        "const Folds& folds",
        stored_terms(loop, for_row), sets, [&] { for_stores(assign); },
        [&] { for_stores(declare); }, [&] { for_stores(put); });
  }

  /// The address of the first element of a store that the template makes by itself.
  [[nodiscard]] std::string base_of_store(std::size_t i) const {
    return base(words_.of_stores[i], loop.stores[i].view);
  }

  /// The value of a coordinate.
  [[nodiscard]] std::string coordinate(std::uint32_t term) const {
    const View& view = loop.terms[term].view;
    return c10::str(static_cast<std::int64_t>(view.address), " + ", offset(view));
  }

  [[nodiscard]] std::string number(std::uint32_t term) const {
    return c10::str("reprise::number<", device_type_name(loop.terms[term].dtype), ">(word[",
                    words_.of_terms[term], "])");
  }

  /// Adds a tensor map for a load to the parameters, and gives its first word.
  std::size_t add_map(std::uint32_t load, TensorMap map) {
    std::ranges::find(parameters.addresses, words_.of_terms[load], &Parameters::Address::word)
        ->is_mapped = true;
    map.word = round_up(std::ssize(parameters.words), 8);
    parameters.words.resize(map.word + TensorMap::words);
    return parameters.maps.emplace_back(std::move(map)).word;
  }

  PlannedLoop finish(std::string_view function, std::int64_t blocks, std::int64_t shared_bytes) && {
    return {std::move(parameters), function, std::move(text_), blocks, shared_bytes};
  }

  const Loop& loop;
  Parameters parameters;
  /// For each fold, the expression that gives a run of its results.
  std::map<std::uint32_t, std::string> results;

 private:
  [[nodiscard]] std::string run_of(std::uint32_t load, const Patch& patch) const {
    return c10::str(device_type_name(loop.terms[load].dtype), ", ",
                    width_of(loop, load, patch.along));
  }

  static std::string offset(const View& view) {
    std::vector<std::string> parts;
    for (std::size_t d = 0; d < view.strides.size(); ++d) {
      if (view.strides[d] != 0) parts.push_back(c10::str("at.i[", d, "] * ", view.strides[d]));
    }
    for (std::size_t k = 0; k < view.along.size(); ++k) {
      if (view.along[k] != 0) parts.push_back(c10::str("at.k[", k, "] * ", view.along[k]));
    }
    return parts.empty() ? "0" : c10::Join(" + ", parts);
  }

  [[nodiscard]] std::string base(std::size_t word, const View& view) const {
    const auto shift = static_cast<std::int64_t>(view.address - range_of(loop.shape, view).begin);
    return c10::str("global(word[", word, "])", shift != 0 ? c10::str(" + ", shift) : "");
  }

  [[nodiscard]] std::string address(std::size_t word, const View& view) const {
    if (!has_fixed_strides_) return c10::str("address(word + ", word, ", at)");
    return c10::str(base(word, view), " + (", offset(view), ")");
  }

  [[nodiscard]] std::string address_of_run(std::uint32_t load, const Patch& patch,
                                           std::int64_t r) const {
    const View& view = loop.terms[load].view;
    return address(words_.of_terms[load], view) +
           (r > 0 ? c10::str(" + ", r * patch.beside.stride_of(view)) : "");
  }

  void load(std::uint32_t term, const Patch& patch) {
    const View& view = loop.terms[term].view;
    if (loop.terms[term].kind == Term::Kind::coordinate) return count(term, patch);
    if (!has_fixed_strides_ && patch.along.step_of(view) != 0) {
      return line("in", term, "[0] = spaced_words<", run_of(term, patch), ">(",
                  address_of_run(term, patch, 0), ", word[", words_.of_terms[term] + 1, "], ok);");
    }
    for (std::int64_t r = 0; r < width_of(loop, term, patch.beside); ++r) {
      line("in", term, "[", r, "] = words<", run_of(term, patch), ", ", patch.along.step_of(view),
           ">(", address_of_run(term, patch, r), ", ", view.bounds.empty() ? "ok" : "inside", ");");
    }
  }

  void count(std::uint32_t term, const Patch& patch) {
    const View& view = loop.terms[term].view;
    const std::size_t word = words_.of_terms[term];
    const std::int64_t width = width_of(loop, term, patch.along);
    const std::string head =
        c10::str("counting<", width, ", ", patch.along.step_of(view) == 0, ">(");
    if (!has_fixed_strides_) {
      return line("in", term, "[0] = ", head, "position(word + ", word, ", at), word[", word + 1,
                  "]);");
    }
    for (std::int64_t r = 0; r < width_of(loop, term, patch.beside); ++r) {
      line("in", term, "[", r, "] = ", head, coordinate(term), " + ",
           r * patch.beside.stride_of(view), ", ", patch.along.stride_of(view), ");");
    }
  }

  /// If the index is the same for a whole run, the run is one load.
  void load_indexed(std::uint32_t term, const LoadSet& set) {
    const Patch& patch = set.patch;
    const View& view = loop.terms[term].view;
    const std::uint32_t choice = loop.terms[term].operands[0];
    const std::string place = c10::str(address(words_.of_terms[term], view), " + v", choice, " * ",
                                       view.step, " + r * ", patch.beside.stride_of(view));
    braces("", [&] {
      line("const auto& ", set.variable(), " = *this;");
      const std::int64_t loads = width_of(loop, choice, patch.along);
      for_elements(loads, width_of(loop, term, patch.beside), {choice}, {set}, [&] {
        if (loads > 1) {
          line("load_element<", device_type_name(view.dtype), ">(in", term, "[r], e, ", place,
               " + e * ", patch.along.stride_of(view), ", ok);");
        } else {
          line("in", term, "[r] = words<", run_of(term, patch), ", ", patch.along.step_of(view),
               ">(", place, ", ok);");
        }
      });
    });
  }

  void for_elements(std::int64_t along, std::int64_t beside, const Terms& roots,
                    const std::vector<LoadSet>& sets, c10::function_ref<void()> use) {
    line("const uint32_t zero = word[0] >> 63;");
    line("#pragma unroll");
    braces(c10::str("for (int n = 0; n < ", along * beside, "; ++n)"), [&] {
      line("const int e = n % ", along, ", r = n / ", along, ";");
      for (const std::uint32_t i : terms_for(loop, roots, sets[0].prepared))
        line("const auto v", i, " = ", value(i, sets), ";");
      use();
    });
  }

  [[nodiscard]] std::string value(std::uint32_t i, const std::vector<LoadSet>& sets) const {
    const Term& term = loop.terms[i];
    if (sets[0].prepared.contains(i))
      return c10::str(sets[0].variable(), ".kept", i,
                      sets[0].patch.along.width > 1 ? "[e]" : "[0]");
    if (term.kind == Term::Kind::apply) return formulas_->call(loop, term);
    if (term.kind == Term::Kind::number) return number(i);
    if (term.kind == Term::Kind::fold)
      return c10::str(results.at(i), sets.back().patch.beside.width > 1 ? "[r]" : "[e]");
    const LoadSet& set =
        *std::ranges::find_if(sets, [&](const LoadSet& each) { return each.members.contains(i); });
    const std::uint32_t member = set.members.at(i);
    return c10::str("element<", device_type_name(term.dtype), ">(", set.variable(), ".in", member,
                    varies(loop, member, set.patch.beside) ? "[r], " : "[0], ",
                    varies(loop, member, set.patch.along) ? "e)" : "0)");
  }

  Formulas* formulas_;
  Words words_;
  bool has_fixed_strides_ = true;
  std::string text_;
  std::size_t depth_ = 1;
};

}  // namespace reprise::detail
