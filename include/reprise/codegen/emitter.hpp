#pragma once

// Each kind of kernel is a template in templates/, which takes a struct that describes one loop.
// The emitter writes the members of that struct: constants, and small functions that find, load,
// compute and store elements. In them `word` points to the loop's parameters, and `at` holds the
// indices of an element.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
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
  /// A view that stays in place has one element for the whole axis.
  [[nodiscard]] std::int64_t width_of(const View& view) const {
    return width == 1 || stride_of(view) == 0 ? 1 : width;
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

  /// The registers for one load.
  [[nodiscard]] std::int64_t registers(const View& view) const {
    return beside.width_of(view) * ceil_div(along.width_of(view) * view.item(), 4);
  }
};

/// A generated struct that holds the results of some loads, for one patch.
struct LoadSet {
  std::string type = "Nothing";
  Patch patch{};
  /// For each load that it serves, the load whose result it holds for that.
  std::map<std::uint32_t, std::uint32_t> members{};
  /// The terms whose values it holds ready.
  std::set<std::uint32_t> prepared{};
};

using Terms = std::vector<std::uint32_t>;

/// The terms that `roots` are computed from, in their order. It does not look into folds, or
/// behind the terms that are `given`.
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
  std::erase_if(loads, [&](std::uint32_t i) { return loop.terms[i].kind != Term::Kind::load; });
  return loads;
}

inline Terms stored_terms(const Loop& loop) {
  Terms roots;
  for (const Store& store : loop.stores) {
    roots.push_back(store.term);
    if (store.shift) roots.push_back(*store.shift);
  }
  return roots;
}

inline std::int64_t registers_for(const Loop& loop, const Terms& loads, const Patch& patch) {
  std::int64_t registers = 0;
  for (const std::uint32_t i : loads) registers += patch.registers(loop.terms[i].view);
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
    const auto add = [&](const View& view, std::int64_t stored) {
      const Range range = range_of(loop.shape, view);
      parameters.addresses.push_back(
          {parameters.words.size(), range, static_cast<std::size_t>(stored)});
      parameters.words.push_back(range.begin);
    };
    for (const Store& store : loop.stores) {
      words_.of_stores.push_back(parameters.words.size());
      add(store.view, loop.elements() * store.view.item());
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
    line(head, " {");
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
        for (std::int64_t r = 0; r < patch.beside.width_of(loop.terms[i].view); ++r)
          line("reprise::prefetch(", address_of_run(i, patch, r), ", ok);");
      }
    });
  }

  /// A struct with a member for each of the `loads`. They happen if `ok`, and those of a window if
  /// it is `inside` its image.
  LoadSet load_set(std::string_view name, const Terms& loads, const Patch& patch) {
    LoadSet set{std::string{name}, patch};
    structure(name, [&] {
      for (const std::uint32_t i : loads) {
        const View& view = loop.terms[i].view;
        set.members[i] = i;
        line("Words<", run_of(view, patch), "> in", i, "[", patch.beside.width_of(view), "];");
      }
      for (const bool constant : {true, false}) {
        braces(c10::str("void load_", constant ? "constants" : "rest",
                        "(const uint64_t* word, const At& at, bool ok, bool inside)"),
               [&] {
                 for (const std::uint32_t i : loads) {
                   if (loop.terms[i].view.is_constant == constant) load(i, patch);
                 }
               });
      }
    });
    return set;
  }

  /// A function whose last parameters are the two load sets. For each element of the patch of `own`
  /// it computes `roots` as the variables `v<term>`, and then runs what `use` writes.
  void evaluation(std::string_view head, const Terms& roots, const LoadSet& shared,
                  const LoadSet& own, c10::function_ref<void()> use,
                  c10::function_ref<void()> before = {}, c10::function_ref<void()> after = {}) {
    const Patch& patch = own.patch;
    braces(c10::str(head, ", const ", shared.type, "& shared, const ", own.type, "& own)"), [&] {
      line("const uint32_t zero = word[0] >> 63;");
      if (before) before();
      line("#pragma unroll");
      braces(c10::str("for (int n = 0; n < ", patch.along.width * patch.beside.width, "; ++n)"),
             [&] {
               line("const int e = n % ", patch.along.width, ", r = n / ", patch.along.width, ";");
               for (const std::uint32_t i : terms_for(loop, roots, shared.prepared))
                 line("const auto v", i, " = ", value(i, shared, own), ";");
               use();
             });
      if (after) after();
    });
  }

  /// A struct for all that the stores need of the set `from`, worked out as far as that set allows.
  /// It serves where the same loads go into many runs. Its function `prepare` fills it.
  LoadSet prepared_set(std::string_view name, const LoadSet& from) {
    std::vector<bool> is_known(loop.terms.size());
    const auto knows = [&](std::uint32_t i) { return is_known[i]; };
    LoadSet set{std::string{name}, from.patch};
    const auto keep = [&](std::uint32_t i) {
      if (is_known[i] && loop.terms[i].kind != Term::Kind::number) set.prepared.insert(i);
    };
    for (const std::uint32_t i : terms_for(loop, stored_terms(loop))) {
      const Term& term = loop.terms[i];
      const bool applies = term.kind == Term::Kind::apply;
      // The results of an `Elementwise` have no type that could be named.
      is_known[i] = term.kind == Term::Kind::number || from.members.contains(i) ||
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
      evaluation("void prepare(const uint64_t* word", kept, {}, from, [&] {
        for (const std::uint32_t i : kept) line("kept", i, "[e] = v", i, ";");
      });
    });
    return set;
  }

  /// `store(word, at, folds, shared, own)` computes and stores a run of the loop's elements.
  void stores(const LoadSet& shared, const LoadSet& own) {
    const Axis& axis = own.patch.along;
    const auto for_stores = [&](c10::function_ref<void(std::size_t, const Store&)> write) {
      for (std::size_t i = 0; i < loop.stores.size(); ++i) write(i, loop.stores[i]);
    };
    const auto declare = [&](std::size_t i, const Store& store) {
      line("Run<", device_type_name(store.view.dtype), ", ", axis.width, "> out", i, ";");
      if (store.shift) line("int64_t shift", i, ";");
    };
    const auto assign = [&](std::size_t i, const Store& store) {
      line("out", i, ".at[e] = v", store.term, ";");
      if (store.shift) line("shift", i, " = v", *store.shift, ";");
    };
    const auto put = [&](std::size_t i, const Store& store) {
      line("put<", axis.step_of(store.view), ">(", address(words_.of_stores[i], store.view),
           store.shift ? c10::str(" + shift", i) : "", ", out", i, ");");
    };
    evaluation(
        "template <class Folds> static void store(const uint64_t* word, const At& at, "
        "const Folds& folds",
        stored_terms(loop), shared, own, [&] { for_stores(assign); }, [&] { for_stores(declare); },
        [&] { for_stores(put); });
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
  static std::string run_of(const View& view, const Patch& patch) {
    return c10::str(device_type_name(view.dtype), ", ", patch.along.width_of(view));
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
    if (!has_fixed_strides_ && patch.along.step_of(view) != 0) {
      return line("in", term, "[0] = spaced_words<", run_of(view, patch), ">(",
                  address_of_run(term, patch, 0), ", word[", words_.of_terms[term] + 1, "], ok);");
    }
    for (std::int64_t r = 0; r < patch.beside.width_of(view); ++r) {
      line("in", term, "[", r, "] = words<", run_of(view, patch), ", ", patch.along.step_of(view),
           ">(", address_of_run(term, patch, r), ", ", view.bounds.empty() ? "ok" : "inside", ");");
    }
  }

  [[nodiscard]] std::string value(std::uint32_t i, const LoadSet& shared,
                                  const LoadSet& own) const {
    const Term& term = loop.terms[i];
    if (shared.prepared.contains(i)) return c10::str("shared.kept", i, "[e]");
    if (term.kind == Term::Kind::apply) return formulas_->call(loop, term);
    if (term.kind == Term::Kind::number) return number(i);
    if (term.kind == Term::Kind::fold)
      return c10::str(results.at(i), own.patch.beside.width > 1 ? "[r]" : "[e]");
    const LoadSet& set = shared.members.contains(i) ? shared : own;
    const std::uint32_t member = set.members.at(i);
    const View& view = loop.terms[member].view;
    return c10::str("element<", device_type_name(term.dtype), ">(", &set == &own ? "own" : "shared",
                    ".in", member, set.patch.beside.width_of(view) > 1 ? "[r], " : "[0], ",
                    set.patch.along.width_of(view) > 1 ? "e)" : "0)");
  }

  Formulas* formulas_;
  Words words_;
  bool has_fixed_strides_ = true;
  std::string text_;
  std::size_t depth_ = 1;
};

}  // namespace reprise::detail
