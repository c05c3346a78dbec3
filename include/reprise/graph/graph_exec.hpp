#pragma once

#include <memory>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include "reprise/cache/any_exec.hpp"

namespace reprise {
namespace detail {

[[gnu::cold]] inline Failure moved_from(std::string_view type) {
  return fail(Errc::invalid_state, "this ", type,
              " was moved from; use the object it was moved to");
}

/// Stands in for `void` where a value is needed.
template <class T>
using OrEmpty = std::conditional_t<std::is_void_v<T>, std::tuple<>, T>;

}  // namespace detail

/// A captured graph. Calls are enqueued on the current stream, the host does not wait, and any
/// thread may make them. Destroying it waits for the calls that are still running.
template <class In, class Out>
class GraphExec {
 public:
  /// For `capture` and `GraphCapture`.
  explicit GraphExec(std::unique_ptr<detail::AnyExec> exec) : state_(make_state(std::move(exec))) {}

  GraphExec(GraphExec&&) noexcept = default;
  GraphExec& operator=(GraphExec&&) noexcept = default;
  ~GraphExec() = default;

  // Deleted rather than asserted, so that traits and containers see a move-only type.
  // Compilers quote the line.
  GraphExec(const GraphExec&) = delete;             // a GraphExec cannot be copied, so move it
  GraphExec& operator=(const GraphExec&) = delete;  // a GraphExec cannot be copied, so move it

  /// The results belong to the caller; later calls leave them alone.
  [[nodiscard]] Result<Out> operator()(const In& in) const {
    if (!state_) return detail::moved_from("GraphExec");
    return detail::attempt(Errc::cuda_error, "the call failed", [&] {
      return detail::unflatten<Out>(state_->exec->call(detail::flat_of(in)));
    });
  }

  /// The results go to the tensors of `out`, which may have any strides.
  [[nodiscard]] Result<void> into(const In& in, const detail::OrEmpty<Out>& out) const
    requires(!std::is_void_v<Out>)
  {
    if (!state_) return detail::moved_from("GraphExec");
    return detail::attempt(Errc::cuda_error, "the call failed", [&] {
      state_->exec->call_into(detail::flat_of(in), detail::flat_of(out));
    });
  }

  /// Copies nothing: write to `inputs()` before, and read `outputs()` after. Every call writes the
  /// same `outputs()`, so clone any result you need to keep.
  [[nodiscard]] Result<void> replay() const {
    if (!state_) return detail::moved_from("GraphExec");
    return detail::attempt(Errc::cuda_error, "the replay failed", [&] { state_->exec->replay(); });
  }

  /// The graph's own buffers. After a move their tensors are undefined.
  [[nodiscard]] const In& inputs() const { return state().inputs; }
  [[nodiscard]] const detail::OrEmpty<Out>& outputs() const { return state().outputs; }

  [[nodiscard]] const Report& report() const {
    static const Report none{.notes = {"this GraphExec was moved from"}};
    return state_ ? state_->exec->report() : none;
  }

  /// The graph in Graphviz's language, labelled by operator, with the critical path marked.
  [[nodiscard]] std::string dot() const { return state_ ? state_->exec->dot() : ""; }

  template <class Other>
    requires(!std::is_convertible_v<const Other&, In>)
  Result<Out> operator()(const Other& /*in*/) const {
    static_assert(sizeof(Other) == 0, "reprise: this graph was made for another bundle type");
    return detail::moved_from("");
  }

 private:
  struct State {
    std::unique_ptr<detail::AnyExec> exec;  // First: the buffers below must go before its pool.
    In inputs;
    detail::OrEmpty<Out> outputs;
  };

  static std::unique_ptr<State> make_state(std::unique_ptr<detail::AnyExec> exec) {
    const detail::AnyExec& graph = *exec;
    return std::unique_ptr<State>{
        new State{std::move(exec), detail::unflatten<In>(graph.inputs()),
                  detail::unflatten<detail::OrEmpty<Out>>(graph.outputs())}};
  }

  [[nodiscard]] const State& state() const {
    static const State none{nullptr, detail::blank<In>(), detail::blank<detail::OrEmpty<Out>>()};
    return state_ ? *state_ : none;
  }

  std::unique_ptr<State> state_;
};

}  // namespace reprise
