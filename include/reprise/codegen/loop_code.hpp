#pragma once

// Pieces of source for one loop of a kernel with folds. Sizes and strides are constants there, and
// only addresses and numbers are parameters. The variables `i0`, `i1` and so on are the indices of
// the loop, and `k0` to `k2` those of a fold.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/codegen/folds.hpp"
#include "reprise/codegen/source.hpp"

namespace reprise::detail {

inline constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

/// The largest power of two that divides `size`, up to `most`.
inline std::int64_t width_for(std::int64_t size, std::int64_t most) {
  return std::min(
      size & -size,
      std::int64_t{1} << (std::bit_width<std::uint64_t>(std::max<std::int64_t>(most, 1)) - 1));
}

/// The function that runs one block of a loop, and what that needs.
struct BlockCode {
  std::string body;
  std::int64_t blocks = 0;
  std::int64_t shared_bytes = 0;
};

class LoopCode {
 public:
  /// A thread takes `width` neighbours at once, along a dimension or else along `k0`.
  struct Axis {
    std::int64_t width = 1;
    std::optional<std::size_t> dim{};
  };

  /// The loads that some terms need, and then what is computed from them for the element `e`.
  struct Stage {
    std::string arrays;
    std::string loads;
    std::string compute;
    std::int64_t registers = 0;
  };

  LoopCode(const Loop& of, Formulas& formulas) : loop(of), formulas_(&formulas) {
    // Each address is that of the range, which a call may replace with one of its own.
    const auto place = [&](std::string_view name, std::size_t i, const View& view, bool stores) {
      const Range range = range_of(loop.shape, view);
      declarations += c10::str("  char* const ", name, i, " = global(word[", words.size(), "]) + ",
                               static_cast<std::int64_t>(view.address - range.begin), ";\n");
      addresses.push_back({words.size(), range,
                           stores ? static_cast<std::size_t>(loop.elements() * view.item()) : 0});
      words.push_back(range.begin);
    };
    for (std::size_t i = 0; i < loop.stores.size(); ++i) place("to", i, loop.stores[i].view, true);
    for (std::size_t i = 0; i < loop.terms.size(); ++i) {
      const Term& term = loop.terms[i];
      if (term.kind == Term::Kind::load) place("from", i, term.view, false);
      if (term.kind != Term::Kind::number) continue;
      declarations += c10::str("  const auto v", i, " = number<", device_type_name(term.dtype),
                               ">(word[", words.size(), "]);\n");
      words.push_back(term.bits);
    }
    declarations += "  const uint32_t zero = word[0] >> 63;\n";
  }

  /// Declares the indices of some `dimensions`, from their position `flat` in a loop of just these.
  [[nodiscard]] std::string indices(Dimensions dimensions, std::string_view flat) const {
    std::string text;
    std::int64_t inner = 1;
    const std::int64_t all = count_of(loop.shape, dimensions);
    for (std::size_t d = 0; d < loop.shape.size(); ++d) {
      if ((dimensions >> d & 1U) == 0) continue;
      text += digit(c10::str("i", d), flat, std::exchange(inner, inner * loop.shape[d]),
                    loop.shape[d], all);
    }
    return text;
  }

  /// The same for a fold.
  static std::string indices(const Along& extents, std::string_view flat) {
    std::string text;
    for (std::int64_t k = 0, inner = 1; k < std::ssize(extents); inner *= extents.at(k++))
      text += digit(c10::str("k", k), flat, inner, extents.at(k), count_of(extents));
    return text;
  }

  /// What the indices of some `dimensions` add to the address of `view`.
  [[nodiscard]] std::string offset(const View& view, Dimensions dimensions = ~Dimensions{0}) const {
    std::string text = "0";
    for (std::size_t d = 0; d < loop.shape.size(); ++d) {
      if ((dimensions >> d & 1U) != 0 && view.strides[d] != 0)
        text += c10::str(" + i", d, " * ", view.strides[d]);
    }
    return text;
  }

  /// And those of its fold.
  static std::string fold_offset(const View& view) {
    std::string text;
    for (std::size_t k = 0; k < view.along.size(); ++k) {
      if (view.along[k] != 0) text += c10::str(" + k", k, " * ", view.along[k]);
    }
    return text;
  }

  /// Whether a `coordinate` is in range, where the loop's indices add `position` to it.
  static std::string in_range(const Term& coordinate, std::string_view position) {
    return c10::str(" && uint32_t(", static_cast<std::int64_t>(coordinate.view.address), " + ",
                    position, fold_offset(coordinate.view), ") < ", coordinate.bits, "u");
  }

  /// The bytes between the elements of `view` along `axis`, or 0 if they are always an aligned run.
  static std::int64_t step_of(const View& view, const Axis& axis) {
    const std::int64_t step = stride_of(view, axis);
    auto starts = static_cast<std::int64_t>(view.address) | view.step;
    for (std::size_t d = 0; d < view.strides.size(); ++d)
      starts |= axis.dim == d ? 0 : view.strides[d];
    for (std::size_t k = axis.dim ? 0 : 1; k < view.along.size(); ++k) starts |= view.along[k];
    const bool run =
        step == view.item() && starts % std::min<std::int64_t>(16, step * axis.width) == 0;
    return run || axis.width == 1 ? 0 : step;
  }

  /// For the terms `roots`. Loads happen if `ok`, and those of a window if it is `inside` its
  /// tensor. They go into element `u` of arrays of `count`. The result of fold `n` is `fold<n>`.
  [[nodiscard]] Stage stage(c10::ArrayRef<std::uint32_t> roots, const Axis& axis,
                            std::int64_t count) const {
    std::vector<bool> needed(loop.terms.size());
    for (const std::uint32_t root : roots) needed[root] = true;
    for (std::size_t i = needed.size(); i-- > 0;) {
      if (!needed[i] || loop.terms[i].kind != Term::Kind::apply) continue;
      for (const std::uint32_t operand : loop.terms[i].operands) needed[operand] = true;
    }
    Stage stage;
    for (std::size_t i = 0; i < needed.size(); ++i) {
      const Term& term = loop.terms[i];
      if (!needed[i] || term.kind == Term::Kind::number) continue;
      std::string value = c10::str("fold", i, "[e]");
      if (term.kind == Term::Kind::apply) value = formulas_->call(loop, term);
      if (term.kind == Term::Kind::load) {
        const std::int64_t width = stride_of(term.view, axis) == 0 ? 1 : axis.width;
        const std::string run = c10::str(device_type_name(term.dtype), ", ", width);
        stage.arrays += c10::str("  Words<", run, "> in", i, "[", count, "];\n");
        stage.loads += c10::str("    in", i, "[u] = words<", run, ", ", step_of(term.view, axis),
                                ">(from", i, " + (", offset(term.view), fold_offset(term.view),
                                "), ", term.view.bounds.empty() ? "ok" : "inside", ");\n");
        stage.registers += count * ceil_div(width * term.view.item(), 4);
        value =
            c10::str("element<", device_type_name(term.dtype), ">(in", i, "[u], e % ", width, ")");
      }
      stage.compute += c10::str("      const auto v", i, " = ", value, ";\n");
    }
    return stage;
  }

  /// The loop's stores, in `rounds` for each thread. `locate` declares the indices and `ok` for
  /// round `j`, and `results` those of the folds. `folds` is the code that comes first; where
  /// registers allow, the other loads are issued before it.
  [[nodiscard]] std::string stores(const Axis& axis, std::int64_t rounds, std::string_view locate,
                                   std::string_view folds, std::string_view results = {}) const {
    constexpr std::int64_t spare_registers = 32;
    std::vector<std::uint32_t> roots;
    std::string outputs;
    std::string assign;
    std::string store;
    for (std::size_t i = 0; i < loop.stores.size(); ++i) {
      const Store& each = loop.stores[i];
      roots.push_back(each.term);
      outputs += c10::str("    Run<", device_type_name(each.view.dtype), ", ", axis.width, "> out",
                          i, ";\n    int64_t shift", i, " = 0;\n");
      assign += c10::str("      out", i, ".at[e] = v", each.term, ";\n");
      if (each.shift) {
        roots.push_back(*each.shift);
        assign += c10::str("      shift", i, " = v", *each.shift, ";\n");
      }
      store += c10::str("    put<", step_of(each.view, axis), ">(to", i, " + shift", i, " + (",
                        offset(each.view), "), out", i, ");\n");
    }
    const std::int64_t each_round = std::max<std::int64_t>(1, stage(roots, axis, 1).registers);
    const std::int64_t unroll = std::clamp<std::int64_t>(spare_registers / each_round, 1,
                                                         std::min<std::int64_t>(rounds, 4));
    const Stage parts = stage(roots, axis, unroll);
    const bool early = unroll == rounds && parts.registers <= spare_registers;
    const std::string each = c10::str("#pragma unroll\n  for (int u = 0; u < ", unroll,
                                      "; ++u) {\n    const uint32_t j = first + u;\n", locate);
    // clang-format off
    return c10::str(
        early ? "" : folds,
        "#pragma unroll 1\n"
        "  for (uint32_t first = 0; first < ", rounds, "; first += ", unroll, ") {\n",
        parts.arrays, each, parts.loads, "  }\n", early ? folds : "", each,
        "    if (!ok) continue;\n", results, outputs,
        "#pragma unroll\n"
        "    for (int e = 0; e < ", axis.width, "; ++e) {\n", parts.compute, assign, "    }\n", store,
        "  }\n"
        "  }\n");
    // clang-format on
  }

  const Loop& loop;
  std::vector<std::uint64_t> words;
  std::vector<FusedLaunch::Address> addresses;
  std::string declarations;

 private:
  static std::int64_t stride_of(const View& view, const Axis& axis) {
    return axis.dim ? view.strides[*axis.dim] : view.along[0];
  }

  static std::string digit(std::string_view name, std::string_view flat, std::int64_t inner,
                           std::int64_t size, std::int64_t all) {
    if (size == 1) return c10::str("    const int ", name, " = 0;\n");
    return c10::str("    const int ", name, " = uint32_t(", flat, ") / ", inner, "u",
                    inner * size == all ? "" : c10::str(" % ", size, "u"), ";\n");
  }

  Formulas* formulas_;
};

}  // namespace reprise::detail
