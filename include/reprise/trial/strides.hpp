#pragma once

// The layout of an input selects its graph. This header has the cases in which that is not enough:
// the body looks beyond the input's own elements, or the graph has to serve several layouts.

#include <cstddef>
#include <optional>
#include <vector>

#include "reprise/script/signature.hpp"
#include "reprise/torch/layout_classes.hpp"
#include "reprise/torch/operators.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// The ways in which a body depends on how one copied input lies in memory.
struct LayoutUse {
  std::size_t input;
  /// The body writes to it. Whether a write to `x.contiguous()` reaches `x` depends on the strides.
  bool written = false;
  /// It goes through an operator that gives a view or a copy, and the difference could show.
  bool reshaped = false;
  /// The body views its storage with strides of its own, as `as_strided` does.
  bool restrided = false;
  /// Such a view counts its offset from the start of the storage.
  bool positioned = false;
};

inline bool views_storage(const Step& step) { return step.name.starts_with("aten::as_strided"); }

/// One entry for each copied input that the run has used in any of those ways.
[[gnu::cold]] inline std::vector<LayoutUse> layout_uses(const Record& record,
                                                        const Signature& input,
                                                        const std::vector<bool>& written) {
  std::vector<LayoutUse> uses;
  for (std::size_t i = 0; i < written.size(); ++i) uses.push_back({i, written[i]});
  const auto is_position = [](const Argument& argument) {
    return argument.name == "storage_offset" && !argument.shown.isNone();
  };
  for (const Step& step : record.steps) {
    const bool reshapes = is_any_of(
        step.name,
        {"aten::reshape", "aten::reshape_as", "aten::flatten", "aten::ravel", "aten::contiguous"});
    for (const std::uint32_t index : step.buffers) {
      if (record.buffers[index].origin != Origin::input) continue;
      LayoutUse& use = uses[~record.buffers[index].identity];
      use.reshaped |= reshapes && (use.written || !step.writes.empty());
      use.restrided |= views_storage(step);
      use.positioned |= views_storage(step) && std::ranges::any_of(step.arguments, is_position);
    }
  }
  std::erase_if(uses, [&](const LayoutUse& use) {
    return input.slots[use.input].kind != LeafKind::tensor ||
           !(use.written || use.reshaped || use.restrided);
  });
  return uses;
}

/// Whether the body does to its copy `buffer` what it would do to the caller's tensor `given`.
/// A `cautious` caller can run the body instead, so it does not rely on a reshape having been seen:
/// `contiguous` calls no operator where it has nothing to do.
inline bool stands_in_for(const at::Tensor& buffer, const at::Tensor& given, const LayoutUse& use,
                          bool cautious) {
  const bool dense = given.is_non_overlapping_and_dense();
  if (use.restrided && (!dense || (use.positioned && given.storage_offset() != 0))) return false;
  // A buffer with gaps or repeats was made for this very layout.
  const bool alike = !buffer.is_non_overlapping_and_dense() ||
                     (dense && order_class(given) == order_class(buffer));
  return alike || !(use.restrided || (cautious ? use.written : use.reshaped));
}

}  // namespace reprise::detail
