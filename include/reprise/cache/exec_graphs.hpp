#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cache/any_exec.hpp"
#include "reprise/cache/eager.hpp"
#include "reprise/cache/host_calls.hpp"
#include "reprise/capture/backend.hpp"

namespace reprise::detail {

/// Where `body` computes.
[[gnu::cold]] inline c10::Device device_for(Body& body, const Flat& example,
                                            const CaptureOptions& options) {
  const c10::Device device = device_for(example);
  return device.is_cpu() ? gpu_used_by(body, example, options).value_or(device) : device;
}

/// Sets up the device and returns the signature for the first graph of a `GraphExec`. Call this
/// before the capture takes its locks. The user may fill that graph's inputs directly, so they are
/// dense even if the example has gaps.
[[gnu::cold]] inline Signature signature_to_capture(const Flat& example, PathsOf paths,
                                                    c10::Device device) {
  Signature signature = signature_of("input", example, paths, device);
  for (std::size_t i = 0; i < signature.slots.size(); ++i) {
    Slot& slot = signature.slots[i];
    if (slot.kind == LeafKind::tensor) slot.make_dense(*example.leaves[i].tensor);
  }
  require_gpu(signature.device);
  set_up_device(signature.device);
  return signature;
}

/// With `may_decline`, this gives null for a body that needs more of an input than a copy holds.
[[gnu::cold]] inline std::shared_ptr<Executable> capture_graph(Body& body, Example example,
                                                               const CaptureOptions& options,
                                                               bool may_decline) {
  for (bool first = true;; first = false) {
    try {
      WarmUp warm_up{open_context(example.signature.device), body, options};
      warm_up.can_restart = first;
      try {
        return capture_graph(warm_up, example, nullptr);
      } catch (const Exception&) {
        if (may_decline && warm_up.may_look_beyond(example.values)) return nullptr;
        throw;
      }
    } catch (const KernelsMissing& missing) {
      missing.compile();
    }
  }
}

/// The graphs of a `GraphExec`. Shapes and dtypes are fixed, but libtorch's settings and the
/// layouts of the inputs also change what the body computes. So each combination of those gets a
/// graph of its own, from the first call that has it.
class ExecGraphs final : public AnyExec {
 public:
  /// A graph made by `GraphCapture` has no `body`, and so stays the only one.
  ExecGraphs(std::unique_ptr<Body> body, CaptureOptions options, std::shared_ptr<Executable> graph)
      : body_(std::move(body)), options_(std::move(options)), first_(std::move(graph)) {
    variants_.push_back({key_of(first_->settings, own_inputs()), first_});
  }

  [[nodiscard]] Bundled inputs() const override {
    return {first_->input_buffers, first_->input.extents};
  }

  [[nodiscard]] Bundled outputs() const override {
    Tensors outputs = first_->output_buffers;
    const c10::InferenceMode ordinary{false};
    c10::SmallVector<const at::Tensor*, 8> tracked;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const Slot& slot = first_->output.slots[i];
      if (!slot.requires_grad || slot.kind == LeafKind::in_place) continue;
      outputs[i] = outputs[i].variable_data();
      tracked.push_back(&outputs[i]);
    }
    forbid_backward(tracked);
    return {outputs, first_->output.extents};
  }

  [[nodiscard]] const Report& report() const override { return first_->report; }
  [[nodiscard]] std::string dot() const override { return first_->dot(); }

  Bundled call(const Flat& in) override {
    first_->input.check(in);
    if (runs_inline()) return run_inline(in);
    const std::scoped_lock lock{mutex_};
    return serve(graph_for(in), in);
  }

  void call_into(const Flat& in, const Flat& out) override {
    first_->input.check(in);
    if (runs_inline()) {
      first_->output.check(out);
      return deliver(run_inline(in), out);
    }
    const std::scoped_lock lock{mutex_};
    Executable* const graph = graph_for(in);
    (graph != nullptr ? graph : first_.get())->output.check(out);
    if (graph == nullptr) return deliver(serve(nullptr, in), out);
    graph->set_input_flags(in);
    if (const auto detour = graph->call_into(in, out))
      return deliver(finish_eagerly(*graph, *detour, *body_, in), out);
    finish_inputs(*graph, in);
  }

  void replay() override {
    if (runs_inline()) return keep(run_inline(own_inputs()));
    const std::scoped_lock lock{mutex_};
    if (Settings{} != first_->settings) {
      const Flat in = own_inputs();
      Executable* const graph = graph_for(in);
      if (graph != nullptr) require_same_dtypes(*graph);
      if (graph != first_.get()) return keep(serve(graph, in));
    }
    if (const auto detour = first_->replay())
      return keep(finish_eagerly(*first_, *detour, *body_, own_inputs()));
    if (first_->input_effects.empty()) return;
    first_->set_input_flags(own_inputs());
    first_->pass_input_gradients(own_inputs());
  }

 private:
  /// Calls of further kinds are eager, so inputs that keep changing do not keep causing captures.
  static constexpr std::size_t most_captures = 12;

  struct Variant {
    std::uint64_t key;
    /// Null if calls of this kind are eager.
    std::shared_ptr<Executable> graph;
  };

  static std::uint64_t key_of(const Settings& settings, const Flat& in) {
    std::uint64_t key = settings.digest();
    for (const Leaf& leaf : in.leaves) {
      if (leaf.kind == LeafKind::tensor) key = mix(key, layout_class(*leaf.tensor));
    }
    return key;
  }

  [[nodiscard]] Flat own_inputs() const {
    const auto kind = [&](std::size_t i) { return first_->input.slots[i].kind; };
    return view_of(first_->input_buffers, first_->input.extents, kind);
  }

  /// Null if the call has to be eager.
  Executable* graph_for(const Flat& in) {
    if (!body_) return &only_graph(in);
    const std::uint64_t key = key_of(Settings{}, in);
    const auto known = std::ranges::find(variants_, key, &Variant::key);
    Executable* const graph = known != variants_.end() ? known->graph.get() : add_variant(key, in);
    return graph != nullptr && graph->serves(in) ? graph : nullptr;
  }

  [[gnu::cold]] Executable* add_variant(std::uint64_t key, const Flat& in) {
    if (captures_ == most_captures) return nullptr;
    const Signature signature = signature_of("input", in, body_->input_paths, first_->input.device);
    first_->order->drain();
    std::shared_ptr<Executable> graph;
    run_body(
        [&] { graph = capture_graph(*body_, {signature, in}, options_, /*may_decline=*/true); });
    if (graph) graph->order = first_->order;
    ++captures_;
    return variants_.emplace_back(Variant{key, std::move(graph)}).graph.get();
  }

  /// A run of the body replaces what an earlier one has left behind, such as gradients. A graph
  /// that goes stale for that reason is not the user's fault, so it is dropped, to be captured
  /// again.
  [[gnu::cold]] void run_body(c10::function_ref<void()> run) {
    std::vector<const Executable*> fresh;
    for (const Variant& variant : variants_) {
      if (variant.graph && !variant.graph->is_stale()) fresh.push_back(variant.graph.get());
    }
    const auto drop_stale = finally([&] {
      std::erase_if(variants_, [&](const Variant& variant) {
        return std::ranges::count(fresh, variant.graph.get()) > 0 && variant.graph->is_stale();
      });
    });
    run();
  }

  /// Throws where a call needs another graph than the one that a `GraphCapture` has made.
  [[nodiscard]] Executable& only_graph(const Flat& in) const {
    if (const auto setting = Settings{}.numeric_difference(first_->settings)) {
      raise(Errc::input_mismatch, *setting,
            " is not set as it was at capture; set it as it was, or make the graph with "
            "reprise::capture");
    }
    if (const auto i = first_->unserved_layout(in, /*cautious=*/false)) {
      raise(Errc::input_mismatch, first_->input.name(*i), " has strides ",
            in.leaves[*i].tensor->strides(), " but was captured with ",
            c10::IntArrayRef{first_->input.slots[*i].strides},
            ", and the captured code depends on where its elements lie; pass a tensor of its own "
            "with those strides, or make the graph with reprise::capture");
    }
    return *first_;
  }

  /// With a null `graph`, the body serves the call.
  Bundled serve(Executable* graph, const Flat& in) {
    Bundled out;
    if (graph == nullptr) {
      const c10::Device device = first_->input.device;
      first_->order->join(device);
      const auto publish = finally([&] { first_->order->join(device); });
      run_body([&] { out = run_eagerly(*body_, in, device); });
      return out;
    }
    graph->set_input_flags(in);
    if (const auto detour = graph->call(in, out, nullptr, nullptr))
      return finish_eagerly(*graph, *detour, *body_, in);
    graph->guard_gradients(in, out.tensors);
    finish_inputs(*graph, in);
    return out;
  }

  /// An input that the body has written in grad mode is a result too, and as little differentiable.
  static void finish_inputs(const Executable& graph, const Flat& in) {
    graph.pass_input_gradients(in);
    for (const InputEffect& effect : graph.input_effects) {
      if (effect.new_history) forbid_backward_after_write(*in.leaves[effect.input].tensor);
    }
  }

  [[nodiscard]] bool runs_inline() const {
    if (!body_) leave_recorded_call("calls a graph made by GraphCapture");
    return inside_capture(first_->input.device);
  }

  Bundled run_inline(const Flat& in) {
    if (!body_) {
      raise(Errc::invalid_state,
            "a graph made by GraphCapture has no body to run inside another capture; make it with "
            "reprise::capture");
    }
    return run_eagerly(*body_, in, first_->input.device);
  }

  /// `replay` leaves its results in the first graph's outputs, whichever graph has computed them.
  void require_same_dtypes(const Executable& graph) const {
    if (std::ranges::equal(graph.output.slots, first_->output.slots, {}, &Slot::dtype,
                           &Slot::dtype))
      return;
    raise(
        Errc::input_mismatch,
        graph.settings.numeric_difference(first_->settings).value_or("grad mode"),
        " is not set as it was at capture, so the results do not have the dtypes of outputs(); set "
        "it as it was, or take new tensors from exec(in)");
  }

  /// Throws unless an eager `result` fits the first graph's outputs. The body may have taken
  /// another branch than the graph.
  void require_fits(const Bundled& result) const {
    const Signature& output = first_->output;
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

  /// Puts `result` where `outputs` shows it.
  void keep(const Bundled& result) const {
    require_fits(result);
    const Tensors& buffers = first_->output_buffers;
    const c10::InferenceMode unchecked{buffers.empty() || buffers.front().is_inference()};
    const c10::NoGradGuard no_grad;
    for (std::size_t i = 0; i < result.tensors.size(); ++i) {
      if (!buffers[i].is_alias_of(result.tensors[i])) copy_elements(buffers[i], result.tensors[i]);
    }
  }

  std::unique_ptr<Body> body_;  // First: running graphs may use memory that only it keeps.
  CaptureOptions options_;
  /// It owns the buffers that the user sees, so it stays even when it no longer serves.
  std::shared_ptr<Executable> first_;
  std::vector<Variant> variants_;
  std::size_t captures_ = 1;
  std::mutex mutex_;
};

}  // namespace reprise::detail
