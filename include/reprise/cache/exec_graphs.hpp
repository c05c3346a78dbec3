#pragma once

// A `GraphExec` without its types. It is a cache whose calls all have one signature, together with
// the buffers that the user sees.

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "reprise/cache/any_exec.hpp"
#include "reprise/cache/destinations.hpp"
#include "reprise/cache/graph_cache.hpp"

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
  (void)set_up_device(signature.device);
  return signature;
}

/// The first graph works on the buffers themselves. A `GraphCache` serves the calls that it cannot:
/// those with other settings or layouts, and all calls of a body that has breaks.
class ExecGraphs final : public AnyExec {
 public:
  /// A graph made by `GraphCapture` has no body, and so stays the only one.
  explicit ExecGraphs(std::shared_ptr<Executable> graph) { adopt(std::move(graph)); }

  [[gnu::cold]] ExecGraphs(std::shared_ptr<Body> body, CaptureOptions options, Example example)
      : body_(std::move(body)) {
    capture(example, options);
    // The user's choice about waits has been applied by now.
    options.breaks = Breaks::allow;
    cache_.emplace(body_, GraphedOptions{.capture = std::move(options),
                                         .max_graphs = first_ ? most_snapshots : most_segments,
                                         .recheck = first_ ? 0U : 1U});
    if (first_) return;
    cache_->prepare(example.values, nullptr);
    report_ = cache_->report().value_or(Report{});
  }

  [[nodiscard]] Bundled inputs() const override {
    return {buffers_->input_buffers, buffers_->input.extents};
  }

  [[nodiscard]] Bundled outputs() const override {
    Tensors outputs = buffers_->output_buffers;
    const c10::InferenceMode ordinary{false};
    c10::SmallVector<const at::Tensor*, 8> tracked;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const Slot& slot = buffers_->output.slots[i];
      if (!slot.requires_grad || slot.kind == LeafKind::in_place) continue;
      outputs[i] = outputs[i].variable_data();
      tracked.push_back(&outputs[i]);
    }
    forbid_backward(tracked);
    return {outputs, buffers_->output.extents};
  }

  [[nodiscard]] const Report& report() const override { return first_ ? first_->report : report_; }
  [[nodiscard]] std::string dot() const override { return first_ ? first_->dot() : cache_->dot(); }

  Bundled call(const Flat& in) override {
    buffers_->input.check(in);
    if (runs_inline()) return run_inline(in);
    const std::scoped_lock lock{mutex_};
    if (!is_for_first(in)) return ask_cache(in);
    Bundled out;
    first_->set_input_flags(in);
    first_->call(in, out, nullptr, nullptr);
    first_->guard_gradients(in, out.tensors);
    finish_inputs(in);
    return out;
  }

  void call_into(const Flat& in, const Flat& out) override {
    buffers_->input.check(in);
    if (runs_inline()) {
      require_body();
      buffers_->output.check(out);
      return deliver(out, [&] { return run_inline(in); });
    }
    const std::scoped_lock lock{mutex_};
    const bool is_first = is_for_first(in);
    (is_first ? buffers_->output : outputs_for(in)).check(out);
    if (!is_first) return deliver(out, [&] { return ask_cache(in); });
    first_->set_input_flags(in);
    first_->call_into(in, out);
    finish_inputs(in);
  }

  void replay() override {
    if (runs_inline()) return keep(run_inline(own_inputs()));
    const std::scoped_lock lock{mutex_};
    if (!is_first_usable() || Settings{} != settings_) {
      const Flat in = own_inputs();
      if (!is_for_first(in)) {
        require_same_dtypes(outputs_for(in));
        return keep(ask_cache(in));
      }
    }
    first_->replay();
    if (first_->input_effects.empty()) return;
    first_->set_input_flags(own_inputs());
    first_->pass_input_gradients(own_inputs());
  }

 private:
  static constexpr std::size_t most_snapshots = 12;
  static constexpr std::size_t most_segments = 1024;

  static std::uint64_t layouts_of(const Flat& in) {
    std::uint64_t key = 0;
    for (const Leaf& leaf : in.leaves) {
      if (leaf.kind == LeafKind::tensor) key = mix(key, layout_class(*leaf.tensor));
    }
    return key;
  }

  void adopt(std::shared_ptr<Executable> graph) {
    settings_ = graph->settings;
    buffers_ = first_ = std::move(graph);
    layouts_ = layouts_of(own_inputs());
  }

  /// Makes the first graph. For a body with breaks, it makes only the buffers. What the kernel
  /// store lacks is made between two captures, so that other threads can capture meanwhile.
  void capture(Example example, const CaptureOptions& options) {
    for (Effort effort{Effort::Level::stored}; !buffers_; effort.level = Effort::Level::complete) {
      std::optional<WarmUp> warm_up{std::in_place, open_context(example.signature.device), *body_,
                                    options};
      try {
        std::shared_ptr<Executable> graph = capture_graph(*warm_up, example, nullptr, effort);
        if (!graph->optimization) return adopt(std::move(graph));
        Backlog backlog{Unfinished{graph->optimization, graph->input.device}};
        effort.earlier = graph->optimization;
        graph.reset();
        warm_up.reset();
        backlog.finish(1);
      } catch (const NeedsHost&) {
        const Run& run = warm_up->last();
        buffers_ = std::make_shared<GraphBuffers>(GraphBuffers{
            example.signature, run.output_signature.value(), example.copy(), run.outputs.tensors});
      }
    }
  }

  [[nodiscard]] Flat own_inputs() const {
    const auto kind = [&](std::size_t i) { return buffers_->input.slots[i].kind; };
    return view_of(buffers_->input_buffers, buffers_->input.extents, kind);
  }

  [[nodiscard]] bool is_first_usable() const { return first_ && !is_retired_; }

  /// Whether the first graph serves a call. Throws if it does not, and is the only one.
  [[nodiscard]] bool is_for_first(const Flat& in) const {
    if (!body_) return require_served(in), true;
    return is_first_usable() && Settings{} == settings_ && layouts_of(in) == layouts_ &&
           first_->serves(in);
  }

  Bundled ask_cache(const Flat& in) {
    const c10::Device device = buffers_->input.device;
    LaunchOrder& order = first_ ? *first_->order : order_;
    order.join(device);
    const auto publish = finally([&] { order.join(device); });
    Flat copy{in};
    Bundled out;
    run_body([&] { out = cache_->call(std::move(copy)); });
    return out;
  }

  /// What a call gives under the present settings, which may decide the dtypes.
  const Signature& outputs_for(const Flat& in) {
    if (Settings{} == settings_) return buffers_->output;
    const std::uint64_t key = Settings{}.digest();
    if (outputs_.contains(key)) return outputs_.at(key);
    if (first_) first_->order->drain();
    run_body([&] {
      const CaptureOptions& options = cache_->options().capture;
      WarmUp warm_up{open_context(buffers_->input.device), *body_, options};
      warm_up.run({buffers_->input, in}, /*repeat=*/false);
      outputs_.emplace(key, warm_up.last().output_signature.value());
    });
    return outputs_.at(key);
  }

  /// A run of the body replaces what an earlier one has left behind, such as gradients. If the
  /// first graph goes stale for that reason, that is not the user's fault, so the cache takes its
  /// place.
  void run_body(c10::function_ref<void()> run) {
    const bool was_fresh = is_first_usable() && !first_->is_stale();
    const auto retire = finally([&] { is_retired_ |= was_fresh && first_->is_stale(); });
    run();
  }

  /// Throws where a call needs another graph than the one that a `GraphCapture` has made.
  void require_served(const Flat& in) const {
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
  }

  /// An input that the body has written in grad mode is a result too, and as little differentiable.
  void finish_inputs(const Flat& in) const {
    first_->pass_input_gradients(in);
    for (const InputEffect& effect : first_->input_effects) {
      if (effect.new_history) forbid_backward_after_write(*in.leaves[effect.input].tensor);
    }
  }

  [[nodiscard]] bool runs_inline() const {
    if (!body_) leave_recorded_call("calls a graph made by GraphCapture");
    return inside_capture(buffers_->input.device);
  }

  void require_body() const {
    if (!body_) {
      raise(Errc::invalid_state,
            "a graph made by GraphCapture has no body to run inside another capture; make it with "
            "reprise::capture");
    }
  }

  Bundled run_inline(const Flat& in) {
    require_body();
    return run_eagerly(*body_, in, buffers_->input.device);
  }

  /// `replay` leaves its results in `outputs`, whichever graph has computed them.
  void require_same_dtypes(const Signature& output) const {
    if (std::ranges::equal(output.slots, buffers_->output.slots, {}, &Slot::dtype, &Slot::dtype))
      return;
    raise(
        Errc::input_mismatch, Settings{}.numeric_difference(settings_).value_or("grad mode"),
        " is not set as it was at capture, so the results do not have the dtypes of outputs(); set "
        "it as it was, or take new tensors from exec(in)");
  }

  /// Throws unless `result` fits the output buffers. A body with breaks may give other shapes.
  void require_fits(const Bundled& result) const {
    const Signature& output = buffers_->output;
    bool fits = result.extents == output.extents;
    for (std::size_t i = 0; fits && i < output.slots.size(); ++i)
      fits = result.tensors[i].sizes() == c10::IntArrayRef{output.slots[i].sizes};
    if (fits) return;
    raise(Errc::input_mismatch,
          "the call has had its effects, but its results have other shapes than the captured ones, "
          "and are lost; where shapes depend on the data, take new tensors from exec(in)");
  }

  void deliver(const Flat& out, c10::function_ref<Bundled()> call) const {
    const Destinations destinations{out, body_->output_paths};
    const Bundled result = call();
    require_fits(result);
    destinations.fill(result, buffers_->input.device);
  }

  /// Puts `result` where `outputs` shows it.
  void keep(const Bundled& result) const {
    require_fits(result);
    wait_for_downloads(result, buffers_->input.device);
    const Tensors& buffers = buffers_->output_buffers;
    const c10::InferenceMode unchecked{buffers.empty() || buffers.front().is_inference()};
    const c10::NoGradGuard no_grad;
    for (std::size_t i = 0; i < result.tensors.size(); ++i) {
      if (!buffers[i].is_alias_of(result.tensors[i])) copy_elements(buffers[i], result.tensors[i]);
    }
  }

  /// Running graphs may use memory that only the body keeps, so it has to go last.
  std::shared_ptr<Body> body_;
  /// This is null for a body with breaks.
  std::shared_ptr<Executable> first_;
  /// These are the first graph's own if there is one, so that stays even when it no longer serves.
  std::shared_ptr<GraphBuffers> buffers_;
  bool is_retired_ = false;
  /// What the first graph was captured for.
  Settings settings_;
  std::uint64_t layouts_ = 0;
  std::optional<GraphCache> cache_;
  /// By the digest of the settings.
  std::map<std::uint64_t, Signature> outputs_;
  /// These two stand in for those of the first graph.
  Report report_;
  LaunchOrder order_;
  std::mutex mutex_;
};

}  // namespace reprise::detail
