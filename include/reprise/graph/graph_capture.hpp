#pragma once

#include <memory>
#include <utility>

#include "reprise/graph/entry_points.hpp"
#include "reprise/graph/graph_exec.hpp"

namespace reprise {

/// Captures the code between `begin` and `finish`, which the caller has warmed up. Nothing runs.
/// An operator that a graph cannot repeat throws an `Exception`, and `finish` gives the same error.
/// Destroyed unfinished, it abandons the capture. It moves, but stays on its thread.
template <class In>
class GraphCapture {
  static constexpr bool valid = detail::require_bundle<In>();
  static_assert(valid || !valid);  // Makes the compiler evaluate it, which gives the diagnostic.

 public:
  /// Of the options only `overlap` and `overlap_memory` apply, and `automatic` means off.
  [[nodiscard]] static Result<GraphCapture> begin(const In& example, CaptureOptions options = {}) {
    return detail::attempt(Errc::capture_failed, "the capture could not begin", [&] {
      Open open = detail::begin_capture(detail::flat_of(example), &detail::paths_of<In>, options);
      auto bundle = std::make_unique<In>(detail::unflatten<In>(open->inputs()));
      return GraphCapture{std::move(open), std::move(bundle)};
    });
  }

  /// The graph's input buffers: compute from these, not from the example.
  [[nodiscard]] const In& inputs() const {
    static const In none = detail::blank<In>();
    return inputs_ ? *inputs_ : none;
  }

  template <class Out>
  [[nodiscard]] auto finish(const Out& out) && {
    if constexpr (detail::require_output<Out>()) {
      return finish_as<Out>(out);
    } else {
      return Result<void>{};
    }
  }

  [[nodiscard]] Result<GraphExec<In, void>> finish() && { return finish_as<void>({}); }

 private:
  using Open = detail::AnyCapture::Pointer;

  GraphCapture(Open open, std::unique_ptr<In> inputs)
      : open_(std::move(open)), inputs_(std::move(inputs)) {}

  template <class Out>
  Result<GraphExec<In, Out>> finish_as(const detail::OrEmpty<Out>& out) {
    if (!open_) return detail::moved_from("GraphCapture is finished or");
    if (!open_->on_own_thread()) {
      return detail::fail(Errc::invalid_state,
                          "a GraphCapture cannot be finished on another thread; finish it on the "
                          "one that began it");
    }
    return detail::attempt(Errc::capture_failed, "the capture failed", [&] {
      const Open open = std::move(open_);
      return GraphExec<In, Out>{open->finish(detail::flat_of(out), &detail::paths_of<Out>)};
    });
  }

  Open open_;
  std::unique_ptr<In> inputs_;
};

}  // namespace reprise
