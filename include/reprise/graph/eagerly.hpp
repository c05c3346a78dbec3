#pragma once

#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

#include "reprise/graph/entry_points.hpp"
#include "reprise/trace/interceptor.hpp"

namespace reprise {

/// For a body: `region(in)` runs on the host in every call, between two segments of the graph, and
/// may wait for the device. Its results must keep their shapes. A graph calls its own copy of
/// `region` when the body is not running, so that must not refer to the body's variables. Anywhere
/// else this is a plain call. Like libtorch's operators, it throws.
template <class F, class In>
auto eagerly(F region, const In& in) {
  if constexpr (detail::require_body<F, In>()) {
    using Out = detail::OutputOf<F, In>;
    if (!detail::recording()) return static_cast<Out>(std::invoke(region, in));
    const detail::Flat flat = detail::flat_of(in);
    const auto kept = std::make_shared<F>(std::move(region));
    const auto run = [kept, extents = flat.extents](detail::Tensors inputs) {
      return detail::invoke_flat<In>(*kept, inputs, extents);
    };
    const std::size_t size = std::has_unique_object_representations_v<F> ? sizeof(F) : 0;
    const std::string_view closure{reinterpret_cast<const char*>(kept.get()), size};
    return detail::unflatten<Out>(detail::run_region({run, closure}, flat));
  }
}

}  // namespace reprise
