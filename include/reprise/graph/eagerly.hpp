#pragma once

#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

#include "reprise/graph/entry_points.hpp"
#include "reprise/trace/interceptor.hpp"

namespace reprise {
namespace detail {

/// None where its padding, which may hold anything, cannot be cleared.
template <class F>
std::string_view bytes_of([[maybe_unused]] F& closure) {
#if __has_builtin(__builtin_clear_padding) && !defined(__CUDACC__)
  if constexpr (std::is_trivially_copyable_v<F>) {
    __builtin_clear_padding(&closure);
    return {reinterpret_cast<const char*>(&closure), sizeof(F)};
  }
#endif
  return {};
}

}  // namespace detail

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
    return detail::unflatten<Out>(detail::run_region({run, detail::bytes_of(*kept)}, flat));
  }
}

}  // namespace reprise
