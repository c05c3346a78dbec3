#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "reprise/graph/builder.hpp"
#include "reprise/graph/strides.hpp"

namespace reprise {
namespace detail {

/// A `GraphExec` without its types.
class Exec {
 public:
  Exec(std::unique_ptr<Body> body, CaptureOptions options, std::shared_ptr<Executable> graph)
      : body_(std::move(body)), options_(std::move(options)), graphs_{std::move(graph)} {
    Tensors outputs = first().output_buffers;
    const c10::InferenceMode ordinary{false};
    c10::SmallVector<const at::Tensor*, 8> tracked;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const Slot& slot = first().output.slots[i];
      if (!slot.requires_grad || slot.kind == LeafKind::in_place) continue;
      outputs[i] = outputs[i].variable_data();
      tracked.push_back(&outputs[i]);
    }
    forbid_backward(tracked);
    shown_outputs_ = std::move(outputs);
  }

  [[nodiscard]] Executable& first() const { return *first_; }
  [[nodiscard]] const Tensors& outputs() const { return shown_outputs_; }

  /// Gives the extents that go with `out`, which live in `eager` if the body ran inline.
  c10::IntArrayRef call(const Flat& in, Tensors& out, Extents& eager) {
    first().input.check(in);
    if (runs_inline()) {
      Bundled result = run_inline(in);
      out = std::move(result.tensors);
      return eager = std::move(result.extents);
    }
    const std::scoped_lock lock{mutex_};
    Executable& graph = graph_for_mode(&in);
    require_strides(graph, in);
    graph.call(in, out, nullptr);
    return graph.output.extents;
  }

  void call_into(const Flat& in, const Flat& out) {
    first().input.check(in);
    if (runs_inline()) {
      first().output.check(out);
      const Bundled result = run_inline(in);
      for (std::size_t i = 0; i < out.leaves.size(); ++i) {
        if (out.leaves[i].kind == LeafKind::tensor) out.leaves[i].tensor->copy_(result.tensors[i]);
      }
      return;
    }
    const std::scoped_lock lock{mutex_};
    Executable& graph = graph_for_mode(&in);
    graph.output.check(out);
    require_strides(graph, in);
    graph.call_into(in, out);
  }

  void replay() {
    Executable& graph = first();
    if (runs_inline()) {
      const auto kind = [&](std::size_t i) { return graph.input.slots[i].kind; };
      const Bundled result = run_inline(view_of(graph.input_buffers, graph.input.extents, kind));
      const c10::InferenceMode unchecked{graph.output_buffers.empty() ||
                                         graph.output_buffers.front().is_inference()};
      const at::NoGradGuard no_grad;
      for (std::size_t i = 0; i < result.tensors.size(); ++i) {
        const at::Tensor& to = graph.output_buffers[i];
        if (!to.is_alias_of(result.tensors[i])) to.copy_(result.tensors[i]);
      }
      return;
    }
    const std::scoped_lock lock{mutex_};
    graph_for_mode(nullptr).replay();
  }

 private:
  [[nodiscard]] bool runs_inline() const {
    if (!body_) leave_real_call("calls a graph made by GraphCapture");
    return inside_capture(first().input.device);
  }

  Bundled run_inline(const Flat& in) {
    if (!body_) {
      raise(Errc::invalid_state,
            "a graph made by GraphCapture has no body to run inside another capture; make it with "
            "reprise::capture");
    }
    return run_eagerly(*body_, in, first().input.device);
  }

  /// Autocast changes what the body computes, so each of its states has a graph.
  Executable& graph_for_mode(const Flat* in) {
    const auto mode = autocast_mode();
    if (mode == first().autocast) return first();
    if (in == nullptr || !body_) {
      const auto name = [](auto dtype) { return dtype ? c10::toString(*dtype) : "off"; };
      raise(Errc::input_mismatch, "autocast is ", name(mode), " but was ", name(first().autocast),
            " at capture; set it as it was, or call a graph made by reprise::capture with inputs");
    }
    for (const auto& graph : graphs_) {
      if (graph->autocast == mode) return *graph;
    }
    first().order->drain();
    Executable& made = *graphs_.emplace_back(build_graph(*body_, *in, options_));
    made.order = first().order;
    return made;
  }

  void require_strides(Executable& graph, const Flat& in) {
    const auto unserved = unserved_layout(graph, in, [&]() -> std::optional<bool> {
      if (!body_) return !graph.reshapes;
      graph.order->drain();
      return strides_are_harmless(graph, *body_, in, options_);
    });
    if (!unserved) return;
    const std::size_t i = *unserved;
    raise(
        Errc::input_mismatch, graph.input.name(i), " has strides ", in.leaves[i].tensor->strides(),
        " but was captured with ", c10::IntArrayRef{graph.input.slots[i].strides},
        ", which decides whether the body works on a view or on a copy of it; pass those strides, "
        "or use reprise::graphed");
  }

  std::unique_ptr<Body> body_;  // First: running graphs may use memory that only it keeps.
  CaptureOptions options_;
  std::vector<std::shared_ptr<Executable>> graphs_;
  Executable* first_ = graphs_.front().get();
  Tensors shown_outputs_;
  std::mutex mutex_;
};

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
  explicit GraphExec(std::unique_ptr<detail::Exec> exec) : state_(make_state(std::move(exec))) {}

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
      detail::Flat flat;
      detail::flatten(in, flat);
      detail::Tensors out;
      detail::Extents eager;
      const c10::IntArrayRef extents = state_->exec->call(flat, out, eager);
      return detail::unflatten<Out>(out.data(), extents);
    });
  }

  /// The results go to the tensors of `out`, which may have any strides.
  [[nodiscard]] Result<void> into(const In& in, const detail::OrEmpty<Out>& out) const
    requires(!std::is_void_v<Out>)
  {
    if (!state_) return detail::moved_from("GraphExec");
    return detail::attempt(Errc::cuda_error, "the call failed", [&] {
      detail::Flat flat_in;
      detail::Flat flat_out;
      detail::flatten(in, flat_in);
      detail::flatten(out, flat_out);
      state_->exec->call_into(flat_in, flat_out);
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
    return state_ ? state_->exec->first().report : none;
  }

  /// The graph in Graphviz's language, labelled by operator, with the critical path marked.
  [[nodiscard]] std::string dot() const { return state_ ? state_->exec->first().dot() : ""; }

  template <class Other>
    requires(!std::is_convertible_v<const Other&, In>)
  Result<Out> operator()(const Other& /*in*/) const {
    static_assert(sizeof(Other) == 0, "reprise: this graph was made for another bundle type");
    return detail::moved_from("");
  }

 private:
  struct State {
    std::unique_ptr<detail::Exec> exec;  // First: the buffers below must go before its pool.
    In inputs;
    detail::OrEmpty<Out> outputs;
  };

  static std::unique_ptr<State> make_state(std::unique_ptr<detail::Exec> exec) {
    const detail::Executable& graph = exec->first();
    detail::Tensors in = graph.input_buffers;
    detail::Tensors out = exec->outputs();
    return std::unique_ptr<State>{
        new State{std::move(exec), detail::unflatten<In>(in.data(), graph.input.extents),
                  detail::unflatten<detail::OrEmpty<Out>>(out.data(), graph.output.extents)}};
  }

  [[nodiscard]] const State& state() const {
    static const State none{};
    return state_ ? *state_ : none;
  }

  std::unique_ptr<State> state_;
};

}  // namespace reprise
