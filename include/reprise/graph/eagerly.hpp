#pragma once

#include <utility>

#include "reprise/graph/entry_points.hpp"
#include "reprise/torch/interceptor.hpp"

namespace reprise {

/// For a body: `region(in)` runs on the host in every call, between two graphs, and may do
/// anything. Anywhere else this is a plain call. Like libtorch's operators, it throws.
template <class F, class In>
auto eagerly(F region, const In& in) {
  if constexpr (detail::require_body<F, In>()) {
    using Out = detail::OutputOf<F, In>;
    if (!detail::recording()) return static_cast<Out>(std::invoke(region, in));
    const detail::Flat flat = detail::flat_of(in);
    const auto run = [&](detail::Tensors inputs) {
      return detail::invoke_flat<In>(region, inputs, flat.extents);
    };
    return detail::unflatten<Out>(detail::run_region(run, flat));
  }
}

}  // namespace reprise
