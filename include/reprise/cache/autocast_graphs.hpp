#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cache/any_exec.hpp"
#include "reprise/cache/eager.hpp"
#include "reprise/cache/host_calls.hpp"
#include "reprise/cache/stride_check.hpp"

namespace reprise::detail {

/// Where `body` computes.
[[gnu::cold]] inline c10::Device device_for(Body& body, const Flat& example,
                                            const CaptureOptions& options) {
  const c10::Device device = device_for(example);
  return device.is_cpu() ? gpu_used_by(body, example, options).value_or(device) : device;
}

/// The signature of `example`, with all set for a capture that holds no lock yet.
[[gnu::cold]] inline Signature signature_to_capture(const Flat& example, PathsOf paths,
                                                    c10::Device device) {
  Signature signature = signature_of("input", example, paths, device);
  require_gpu(signature.device);
  compile_ahead(signature.device);
  return signature;
}

[[gnu::cold]] inline std::shared_ptr<Executable> capture_graph(Body& body, const Flat& example,
                                                               const CaptureOptions& options) {
  const Signature signature =
      signature_to_capture(example, body.input_paths, device_for(body, example, options));
  for (bool first = true;; first = false) {
    try {
      WarmUp warm_up{open_context(signature.device), body, options};
      warm_up.can_restart = first;
      return capture_graph(warm_up, {signature, example}, nullptr);
    } catch (const KernelsMissing& missing) {
      missing.compile();
    }
  }
}

/// The graphs of a `GraphExec`: autocast changes what the body computes, so each of its states has
/// one.
class AutocastGraphs final : public AnyExec {
 public:
  /// A graph made by `GraphCapture` has no `body`.
  AutocastGraphs(std::unique_ptr<Body> body, CaptureOptions options,
                 std::shared_ptr<Executable> graph)
      : body_(std::move(body)), options_(std::move(options)), graphs_{std::move(graph)} {}

  [[nodiscard]] Bundled inputs() const override {
    return {first().input_buffers, first().input.extents};
  }

  [[nodiscard]] Bundled outputs() const override {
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
    return {outputs, first().output.extents};
  }

  [[nodiscard]] const Report& report() const override { return first().report; }
  [[nodiscard]] std::string dot() const override { return first().dot(); }

  Bundled call(const Flat& in) override {
    first().input.check(in);
    if (runs_inline()) return run_inline(in);
    Bundled out;
    const std::scoped_lock lock{mutex_};
    Executable& graph = graph_for_mode(&in);
    require_strides(graph, in);
    const std::optional<Detour> detour = graph.call(in, out, nullptr, nullptr);
    if (detour) return finish_eagerly(graph, *detour, *body_, in);
    graph.guard_gradients(in, out.tensors);
    return out;
  }

  void call_into(const Flat& in, const Flat& out) override {
    first().input.check(in);
    if (runs_inline()) {
      first().output.check(out);
      return deliver(run_inline(in), out);
    }
    const std::scoped_lock lock{mutex_};
    Executable& graph = graph_for_mode(&in);
    graph.output.check(out);
    require_strides(graph, in);
    if (const auto detour = graph.call_into(in, out))
      deliver(finish_eagerly(graph, *detour, *body_, in), out);
  }

  void replay() override {
    Executable& graph = first();
    const auto on_own_buffers = [&](c10::function_ref<Bundled(const Flat&)> run) {
      const auto kind = [&](std::size_t i) { return graph.input.slots[i].kind; };
      const Bundled result = run(view_of(graph.input_buffers, graph.input.extents, kind));
      require_fits(result);
      const c10::InferenceMode unchecked{graph.output_buffers.empty() ||
                                         graph.output_buffers.front().is_inference()};
      const at::NoGradGuard no_grad;
      for (std::size_t i = 0; i < result.tensors.size(); ++i) {
        const at::Tensor& to = graph.output_buffers[i];
        if (!to.is_alias_of(result.tensors[i])) to.copy_(result.tensors[i]);
      }
    };
    if (runs_inline()) return on_own_buffers([&](const Flat& in) { return run_inline(in); });
    const std::scoped_lock lock{mutex_};
    if (const auto detour = graph_for_mode(nullptr).replay())
      on_own_buffers([&](const Flat& in) { return finish_eagerly(graph, *detour, *body_, in); });
  }

 private:
  [[nodiscard]] Executable& first() const { return *first_; }

  [[nodiscard]] bool runs_inline() const {
    if (!body_) leave_recorded_call("calls a graph made by GraphCapture");
    return inside_capture(first().input.device);
  }

  /// For the results of the body itself, which may have taken another branch than the graph.
  void require_fits(const Bundled& result) const {
    const Signature& output = first().output;
    bool fits = result.extents == output.extents;
    for (std::size_t i = 0; fits && i < output.slots.size(); ++i)
      fits = result.tensors[i].sizes() == c10::IntArrayRef{output.slots[i].sizes};
    if (fits) return;
    raise(Errc::input_mismatch,
          "the call has had its effects, but its results have other shapes than the captured ones, "
          "and are lost; where shapes depend on the data, take new tensors from exec(in)");
  }

  void deliver(const Bundled& result, const Flat& out) const {
    require_fits(result);
    for (std::size_t i = 0; i < out.leaves.size(); ++i) {
      if (out.leaves[i].kind == LeafKind::tensor) out.leaves[i].tensor->copy_(result.tensors[i]);
    }
  }

  Bundled run_inline(const Flat& in) {
    if (!body_) {
      raise(Errc::invalid_state,
            "a graph made by GraphCapture has no body to run inside another capture; make it with "
            "reprise::capture");
    }
    return run_eagerly(*body_, in, first().input.device);
  }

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
    Executable& made = *graphs_.emplace_back(capture_graph(*body_, *in, options_));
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
  std::mutex mutex_;
};

}  // namespace reprise::detail
