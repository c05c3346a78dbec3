#pragma once

// Loops and branches that a graph decides on the device.

#include <cstdint>
#include <functional>
#include <type_traits>

#include "reprise/graph/entry_points.hpp"
#include "reprise/torch/interceptor.hpp"

namespace reprise {
namespace detail {

/// True, or else one `static_assert` says what is wrong.
template <class KeepGoing, class Step, class State>
consteval bool require_loop() {
  if constexpr (!require_bundle<State>()) {
    return false;
  } else {
    constexpr bool asks = std::is_invocable_r_v<at::Tensor, KeepGoing&, State&>;
    constexpr bool steps = std::is_invocable_r_v<State, Step&, State&>;
    static_assert(asks,
                  "reprise: `keep_going` must take the state, and return a tensor of one bool");
    static_assert(steps, "reprise: `step` must take the state, and return the next one");
    return asks && steps;
  }
}

template <class Out, class Other>
consteval bool require_branches() {
  constexpr bool agree = std::is_convertible_v<Other, Out>;
  static_assert(agree, "reprise: both branches must return the same bundle, or nothing");
  return agree && require_output<Out>();
}

}  // namespace detail

/// Runs `state = step(state)` for as long as `keep_going(state)`, a tensor of one bool, holds, but
/// at most `max_iterations` times. The state starts as a copy of `initial`, and keeps its shapes
/// and dtypes. In a graph the device decides; anywhere else this is a plain loop. Like libtorch's
/// operators, it throws.
template <class KeepGoing, class Step, class State>
State while_loop(KeepGoing&& keep_going, Step&& step, State initial, std::int64_t max_iterations) {
  if constexpr (detail::require_loop<KeepGoing, Step, State>()) {
    const auto ask = [&](detail::Bundled tensors) -> at::Tensor {
      auto state = detail::unflatten<State>(std::move(tensors));
      return std::invoke(keep_going, state);
    };
    const auto advance = [&](detail::Bundled tensors) {
      auto state = detail::unflatten<State>(std::move(tensors));
      return detail::tensors_for(detail::flat_of<State>(std::invoke(step, state)));
    };
    return detail::unflatten<State>(
        detail::run_loop({ask, advance, max_iterations, &detail::paths_of<State>},
                         detail::tensors_for(detail::flat_of(initial))));
  } else {
    return initial;
  }
}

/// Gives `if_true()` if `predicate`, a tensor of one bool, holds, and otherwise `if_false()`. Both
/// return nothing, or bundles with the same shapes and dtypes. In a graph the device decides;
/// anywhere else this is a plain `if`. Like libtorch's operators, it throws.
template <class IfTrue, class IfFalse>
auto cond(const at::Tensor& predicate, IfTrue&& if_true, IfFalse&& if_false) {
  using Out = std::remove_cvref_t<std::invoke_result_t<IfTrue&>>;
  if constexpr (detail::require_branches<Out, std::invoke_result_t<IfFalse&>>()) {
    const auto erased = [](auto& branch) {
      return [&branch]() -> detail::Bundled {
        if constexpr (std::is_void_v<Out>) {
          std::invoke(branch);
          return {};
        } else {
          return detail::own(detail::flat_of<Out>(std::invoke(branch)));
        }
      };
    };
    return detail::unflatten<Out>(
        detail::run_cond({predicate, erased(if_true), erased(if_false), &detail::paths_of<Out>}));
  }
}

}  // namespace reprise
