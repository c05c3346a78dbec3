#pragma once

#include <algorithm>

#include "reprise/capture/backend.hpp"
#include "reprise/replay/strides.hpp"

namespace reprise::detail {

/// Runs the body with the graph's strides and with the caller's, and undoes both. Tells whether the
/// runs write the same inputs and give the same results.
[[gnu::cold]] inline bool strides_are_harmless(const GraphBuffers& graph, Body& body,
                                               const Flat& in, CaptureOptions options) {
  Signature staged = signature_of("input", in, body.input_paths, graph.input.device);
  Signature given = staged;
  for (const std::size_t i : graph.follows_strides) {
    const at::Tensor& tensor = *in.leaves[i].tensor;
    staged.slots[i].strides = strides_for(tensor.sizes(), layout_in(graph.input.slots[i], tensor));
    given.slots[i].strides =
        strides_for(tensor.sizes(), layout_of(tensor.sizes(), tensor.strides()));
  }
  options.rollback = options.verify = true;
  WarmUp warm_up{open_context(staged.device), body, options};
  warm_up.run({staged, in}, false);
  warm_up.run({staged, in}, true);
  const Run expected = warm_up.last();
  const Reference reference = warm_up.reference();
  try {
    warm_up.run({given, in}, false);
  } catch (const Exception& thrown) {
    if (thrown.code() != Errc::body_threw) throw;
    return true;  // As `view` does. There is no eager result to differ from.
  }
  const Run& actual = warm_up.last();
  const auto both = [](const at::Tensor& a, const at::Tensor& b) {
    return a.defined() == b.defined();
  };
  return std::equal(expected.inputs.begin(), expected.inputs.end(), actual.inputs.begin(), both) &&
         (actual.is_random() ||
          !reference.mismatch(warm_up.results_of(actual, given), {precision_of(actual.record)}));
}

}  // namespace reprise::detail
