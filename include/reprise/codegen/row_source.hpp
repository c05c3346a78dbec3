#pragma once

// A loop in which a group of threads computes the folds of one outer element, and then all the
// elements that use them. With groups of one it serves windows, and loops without folds.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "reprise/codegen/loop_code.hpp"

namespace reprise::detail {

/// A fold loads many elements for each one that is stored. So if the two have different layouts,
/// neighbouring threads follow that of the loads.
inline Loop oriented(Loop loop) {
  const std::vector<Dependence> dependences = dependences_of(loop);
  const auto is_image = [&](const Term& term) {
    const Dimensions moves =
        dependences[static_cast<std::size_t>(&term - loop.terms.data())].dimensions;
    return term.kind == Term::Kind::load && term.view.folded() &&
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

class RowSource {
 public:
  /// For blocks of `threads`. The work is spread over about `fill` threads, if there is enough.
  RowSource(const LoopCode& code, std::int64_t threads, std::int64_t fill)
      : code_(&code), loop_(&code.loop), threads_(threads) {
    const Shape& shape = loop_->shape;
    outer_ = loop_->has(Term::Kind::fold) ? outer_dimensions(*loop_) : ~Dimensions{0};
    const std::int64_t outer = count_of(shape, outer_);
    const auto first_outer = static_cast<std::size_t>(std::countr_zero(outer_));
    std::int64_t longest = 1;
    std::int64_t along_fold = 0;
    std::int64_t along_outer = 0;
    bool moves_window = false;
    const std::vector<Dependence> dependences = dependences_of(*loop_);
    for (std::size_t i = 0; i < loop_->terms.size(); ++i) {
      const Term& term = loop_->terms[i];
      const View& view = term.view;
      if (term.kind == Term::Kind::fold) longest = std::max(longest, count_of(view.extents));
      if (!term.has_view() || outer == 1) continue;
      moves_window |= term.kind == Term::Kind::coordinate && view.strides[first_outer] != 0;
      if (term.kind != Term::Kind::load || !view.folded()) continue;
      const std::int64_t size = count_of(shape, dependences[i].dimensions) * dependences[i].indices;
      if (view.along[0] == view.item() && view.extents[0] >= 16) {
        along_fold += size;
      } else if (view.strides[first_outer] != 0) {
        along_outer += size;
      }
    }
    const auto power = [](std::int64_t n) {
      return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(n)));
    };

    side_by_side_ = outer > 1 && along_outer >= along_fold;
    if (side_by_side_) {
      const std::int64_t most = std::min(threads / 8, power(ceil_div(longest, 12)));
      outer_axis_ = {moves_window ? 1
                                  : width_for(shape[first_outer],
                                              std::min<std::int64_t>(4, outer * most / fill)),
                     first_outer};
      group_ = std::min(most, power(ceil_div(fill * outer_axis_.width, outer)));
    } else {
      const std::int64_t packs = ceil_div(std::max(longest, count_of(shape, ~outer_)), 4);
      const std::int64_t least = std::max(std::min<std::int64_t>(32, packs / 4), packs / 16);
      group_ = std::min({threads, power(packs), power(std::max(least, fill / outer))});
    }
  }

  [[nodiscard]] BlockCode write() {
    const std::int64_t slots = threads_ / group_;
    const std::int64_t units = count_of(loop_->shape, outer_) / outer_axis_.width;
    std::string head =
        c10::str("  const uint32_t g = threadIdx.x ", side_by_side_ ? "/ " : "% ",
                 side_by_side_ ? slots : group_, ";\n  const uint32_t unit = block * ", slots,
                 " + threadIdx.x ", side_by_side_ ? "% " : "/ ", side_by_side_ ? slots : group_,
                 ";\n  const bool live = unit < ", units, ";\n",
                 code_->indices(outer_, c10::str("(live ? unit : 0) * ", outer_axis_.width)));

    std::string folds;
    const std::vector<Dependence> dependences = dependences_of(*loop_);
    std::vector<std::uint32_t> waiting;
    for (std::uint32_t i = 0; i < loop_->terms.size(); ++i) {
      if (loop_->terms[i].kind == Term::Kind::fold) waiting.push_back(i);
    }
    std::ranges::stable_sort(waiting, {}, [&](std::uint32_t i) { return dependences[i].depth; });
    while (!waiting.empty()) {
      const std::uint32_t lead = waiting[0];
      const auto rest = std::stable_partition(waiting.begin(), waiting.end(), [&](std::uint32_t i) {
        return dependences[i].depth == dependences[lead].depth &&
               loop_->terms[i].view.extents == loop_->terms[lead].view.extents &&
               coordinates_of(loop_->terms[i]) == coordinates_of(loop_->terms[lead]) &&
               (coordinates_of(loop_->terms[i]).empty() ||
                loop_->terms[i].multiplies_padding() == loop_->terms[lead].multiplies_padding());
      });
      folds += pass({waiting.begin(), rest}, head);
      waiting.erase(waiting.begin(), rest);
    }

    LoopCode::Axis axis = outer_axis_;
    const std::int64_t inner = count_of(loop_->shape, ~outer_);
    std::int64_t width = 1;
    if (!side_by_side_ && inner > 1) {
      const auto dim = static_cast<std::size_t>(std::countr_one(outer_));
      axis = {width = width_for(loop_->shape[dim],
                                std::min<std::int64_t>(4, ceil_div(inner, group_) + 1)),
              dim};
    }
    const std::string locate = c10::str("    const uint32_t at = (g + j * ", group_, ") * ", width,
                                        ";\n    const bool ok = live && at < ", inner, ";\n",
                                        code_->indices(~outer_, "at"));
    return {c10::str(head, early_start,
                     code_->stores(axis, ceil_div(inner / width, group_), locate, folds)),
            ceil_div(units, slots), shared_bytes_};
  }

 private:
  static c10::ArrayRef<std::uint32_t> values_of(const Term& fold) {
    return {fold.operands.data(), fold.is_dot() ? std::size_t{2} : std::size_t{1}};
  }
  static c10::ArrayRef<std::uint32_t> coordinates_of(const Term& fold) {
    return c10::ArrayRef<std::uint32_t>{fold.operands}.slice(values_of(fold).size());
  }

  /// The code for `folds` that run over the same indices. The weights of dots are fetched into the
  /// cache by code that is added to `ahead`, which runs before the previous kernel has ended.
  std::string pass(const std::vector<std::uint32_t>& folds, std::string& ahead) {
    const Term& lead = loop_->terms[folds[0]];
    const Along& extents = lead.view.extents;
    std::vector<std::uint32_t> values;
    for (const std::uint32_t fold : folds) {
      for (const std::uint32_t value : values_of(loop_->terms[fold])) values.push_back(value);
    }
    LoopCode::Axis axis = outer_axis_;
    if (!side_by_side_) {
      const auto item =
          static_cast<std::int64_t>(c10::elementSize(loop_->terms[values.back()].dtype));
      axis.width =
          width_for(extents[0], std::min(16 / item, ceil_div(count_of(extents), group_) + 1));
    }
    const std::int64_t width = side_by_side_ ? 1 : axis.width;
    const std::int64_t rounds = ceil_div(count_of(extents) / width, group_);
    // The loads of a batch of rounds are all issued before any is awaited.
    const std::int64_t registers =
        std::max<std::int64_t>(1, code_->stage(values, axis, 1).registers);
    const std::int64_t batches =
        ceil_div(rounds, std::clamp<std::int64_t>((threads_ > 256 ? 32 : 80) / registers, 1, 32));
    const std::int64_t batch = ceil_div(rounds, batches);
    const LoopCode::Stage stage = code_->stage(values, axis, batch);

    const std::string each_batch =
        c10::str("#pragma unroll ", batches <= 3 ? batches : 1,
                 "\n  for (uint32_t start = 0; start < ", rounds, "; start += ", batch, ") {\n");
    std::string each =
        c10::str("#pragma unroll\n  for (uint32_t u = 0; u < ", batch,
                 "; ++u) {\n    const uint32_t at = (g + (start + u) * ", group_, ") * ", width,
                 ";\n", LoopCode::indices(extents, "at"), "    const bool exists = ",
                 batches * batch * group_ * width == count_of(extents)
                     ? "true"
                     : c10::str("at < ", count_of(extents)));
    each += ";\n    const bool inside = exists";
    for (const std::uint32_t i : coordinates_of(lead))
      each += LoopCode::in_range(loop_->terms[i], code_->offset(loop_->terms[i].view));
    each +=
        c10::str(";\n    const bool ok = ", lead.multiplies_padding() ? "exists" : "inside", ";\n");

    std::string begin;
    std::string add;
    std::string end;
    for (const std::uint32_t i : folds) {
      const Term& fold = loop_->terms[i];
      const std::string_view type = device_type_name(fold.dtype);
      const std::string_view op = fold.fold == Fold::max   ? "Max"
                                  : fold.fold == Fold::min ? "Min"
                                                           : "Sum";
      const std::string sum = c10::str("fold", i, ".at[e % ", outer_axis_.width, "]");
      const auto value = [&](std::size_t n) {
        return c10::str("as<", type, ">(v", fold.operands[n], ")");
      };
      begin += c10::str("  auto fold", i, " = filled<", type, ", ", outer_axis_.width, ">(", op,
                        "::none<", type, ">());\n");
      add += c10::str("      ", sum, " = ",
                      fold.is_dot() ? c10::str("fma(", value(0), ", ", value(1), ", ")
                                    : c10::str(op, "::of(", value(0), ", "),
                      sum, ");\n");
      const std::int64_t stride = side_by_side_ ? threads_ / group_ : 1;
      end += c10::str("  across<", op, ", ", stride, ", ", group_, ">(fold", i, ", ", shared_bytes_,
                      ");\n");
      if (group_ > 1 && stride * group_ > 32)
        shared_bytes_ +=
            threads_ * outer_axis_.width * static_cast<std::int64_t>(c10::elementSize(fold.dtype));
      if (const Term& weight = loop_->terms[values_of(fold).back()];
          fold.is_dot() && weight.kind == Term::Kind::load && count_of(extents) >= 64 &&
          batches <= 3) {
        ahead += c10::str(each_batch, each, "    prefetch(from", fold.operands[1], " + (",
                          code_->offset(weight.view), LoopCode::fold_offset(weight.view),
                          "), ok);\n  }\n  }\n");
      }
    }
    return c10::str(begin, each_batch, stage.arrays, each, stage.loads, "  }\n", each,
                    "    if (!ok) continue;\n#pragma unroll\n    for (int e = 0; e < ", axis.width,
                    "; ++e) {\n", stage.compute, add, "    }\n  }\n  }\n", end);
  }

  const LoopCode* code_;
  const Loop* loop_;
  std::int64_t threads_;
  Dimensions outer_ = 0;
  /// Neighbouring threads take neighbouring outer elements, rather than indices of one fold.
  bool side_by_side_ = false;
  LoopCode::Axis outer_axis_;
  std::int64_t group_ = 1;
  std::int64_t shared_bytes_ = 0;
};

}  // namespace reprise::detail
