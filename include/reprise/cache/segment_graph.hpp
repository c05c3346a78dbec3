#pragma once

// The graph of one segment: how it is captured from the script, and how a call launches it.

#include <algorithm>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/autograd/lineage.hpp"
#include "reprise/autograd/tape.hpp"
#include "reprise/cache/instances.hpp"
#include "reprise/capture/backend.hpp"
#include "reprise/script/call_inputs.hpp"
#include "reprise/script/cursor.hpp"
#include "reprise/script/reissue.hpp"

namespace reprise::detail {

using GraphMaker = std::function<std::shared_ptr<Executable>(WarmUp&, Example, const Effort&)>;

/// While this is set, calls on CPU tensors are followed too, and it makes their graphs. So tests
/// can run every path of a call without a GPU. It has to run the body once through the `WarmUp`.
inline GraphMaker& cpu_graphs_for_testing() {
  static GraphMaker make;
  return make;
}

inline bool follows_on_cpu() { return static_cast<bool>(cpu_graphs_for_testing()); }

/// What one launch is given: the input tensors of a segment, and then its input numbers.
class GraphArguments {
 public:
  /// An input of the call stands for each tensor that the body has not come to yet.
  GraphArguments(const Cursor& cursor, const CallInputs& inputs) : inputs_(&inputs) {
    const Segment& segment = *cursor.segment();
    for (const TensorId id : segment.input_tensors) {
      const ScriptTensor& known = segment.script.tensors[id];
      const at::Tensor* tensor = &cursor.given(id);
      if (!tensor->defined()) {
        const Tensors& all = inputs.tensors();
        is_complete = known.input.value_or(all.size()) < all.size() &&
                      known.admits(all[*known.input], segment.script.level);
        if (!is_complete) return;
        tensor = &all[*known.input];
      }
      tensors.push_back(*tensor);
    }
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const bool is_placed =
          segment.script.tensors[segment.input_tensors[i]].role == ScriptTensor::Role::placed;
      const std::optional<std::size_t> pending = inputs.pending(tensors[i]);
      flat.leaves.push_back(pending     ? inputs.source(*pending)
                            : is_placed ? leaf_of<LeafKind::in_place>(tensors[i])
                                        : leaf_of<LeafKind::tensor>(tensors[i]));
    }
    for (const std::size_t index : segment.input_numbers) {
      const HostNumber number = cursor.number(index);
      flat.leaves.push_back({nullptr, LeafKind::value, number.dtype(), number.bits});
    }
    flat.extents = {std::ssize(flat.leaves)};
  }
  GraphArguments(GraphArguments&&) = delete;

  /// The signature for a graph that takes such arguments, in which inputs with buckets are padded.
  [[nodiscard, gnu::cold]] Signature signature(const Body& body, c10::Device device) const {
    Signature signature = signature_of("input", flat, body.input_paths, device);
    for (std::size_t i = 0; i < signature.slots.size(); ++i) {
      Slot& slot = signature.slots[i];
      slot.host = false;
      if (i >= tensors.size()) continue;
      const std::optional<std::size_t> input = inputs_->position_of(tensors[i]);
      if (!input || inputs_->pads(*input).empty()) continue;
      slot.sizes = tensors[i].sizes();
      slot.strides =
          compact_strides(tensors[i].sizes(), tensors[i].strides(), alignment_period(slot.dtype));
      if (inputs_->pending(tensors[i])) slot.misalignment = 0;
      slot.pads = inputs_->pads(*input).vec();
    }
    return signature;
  }

  /// Whether the graph with this `signature` pads each input as the call wants it padded.
  [[nodiscard]] bool are_padded_as_in(const Signature& signature) const {
    const auto same = [](const Pad& a, const Pad& b) {
      return a.dim == b.dim && a.last == b.last &&
             a.value.toComplexDouble() == b.value.toComplexDouble();
    };
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const std::optional<std::size_t> pending = inputs_->pending(tensors[i]);
      if (pending && !std::ranges::equal(inputs_->pads(*pending), signature.slots[i].pads, same))
        return false;
    }
    return true;
  }

  /// False if some tensor could not be guessed.
  bool is_complete = true;
  Tensors tensors;
  Flat flat;

 private:
  const CallInputs* inputs_;
};

struct SegmentGraph {
  /// The tensors of the script that it gives. They are sorted.
  TensorIds outputs;
  Instance* instance = nullptr;
  /// This is null for a snapshot.
  std::shared_ptr<ScriptBody> body;
  std::shared_ptr<Differentiation> differentiation;
  std::shared_ptr<Executable> executable{};
  /// Null unless some output has a history.
  std::shared_ptr<Lineage> lineage{};
  /// The outputs that backward had run through when it was captured.
  ResultSet seeded = 0;
  /// It launches kernels that are not libtorch's.
  bool has_own_kernels = false;

  // These are under the lock of the table.
  /// It writes no state, so it may be launched before the body has confirmed all its operators.
  bool launches_early = false;
  std::size_t replays = 0;
  std::uint64_t last_use = 0;

  /// The memory that it does not share with the other graphs of its instance.
  [[nodiscard]] std::size_t own_bytes() const {
    const Report& report = executable->report;
    return executable->shares_pool ? 0 : report.pool_bytes + report.staging_bytes;
  }

  [[nodiscard]] bool writes_state() const {
    return executable->stateful || std::ranges::count(executable->written, true) > 0;
  }

  /// Whether backward has asked for more than it has, so that it must not serve any more.
  [[nodiscard]] bool is_outdated() const {
    return lineage && !executable->input.device.is_cpu() &&
           (differentiation->seeded != seeded || lineage->outdated());
  }

  /// Whether it is a plain graph whose optimized one could be captured now.
  [[nodiscard]] bool is_due() const {
    return executable->optimization && executable->optimization->is_due;
  }

  /// Adds its optimization, if it waits for one.
  void add_to(std::vector<Unfinished>& all) const {
    const std::shared_ptr<Optimization>& own = executable->optimization;
    if (own && !own->is_abandoned) all.push_back({own, executable->input.device});
  }

  /// The caller holds the lock of the table.
  [[nodiscard, gnu::cold]] Report report() const {
    Report copy = executable->report;
    const std::shared_ptr<Optimization>& own = executable->optimization;
    copy.optimizing = own && !own->is_abandoned;
    if (own && own->is_abandoned) copy.notes.push_back("not optimized: " + own->why_abandoned);
    return copy;
  }

  /// Whether backward has asked for something that no graph gives.
  [[nodiscard]] bool is_outdone() const {
    return differentiation->twice || differentiation->observed;
  }

  /// Throws `stale_tensor` or `invalid_argument` with nothing launched, as `Executable::call` does.
  [[nodiscard]] Tensors launch(GraphArguments& arguments, DrawStarts starts, Level level) const {
    // Below autograd, the versions have been counted as the operators were skipped.
    c10::SmallVector<at::Tensor, 4> unversioned;
    unversioned.reserve(level == Level::below_autograd ? arguments.tensors.size() : 0);
    for (std::size_t i = 0; level == Level::below_autograd && i < arguments.tensors.size(); ++i) {
      Leaf& leaf = arguments.flat.leaves[i];
      if (executable->written[i] && leaf.tensor == &arguments.tensors[i])
        leaf.tensor = &unversioned.emplace_back(leaf.tensor->variable_data());
    }
    numbers_set_aside() = &starts;
    const auto done = c10::make_scope_exit([] { numbers_set_aside() = nullptr; });
    const std::scoped_lock lock{instance->mutex};
    Bundled out;
    if (!lineage) {
      executable->call(arguments.flat, out, nullptr, nullptr);
      return std::move(out.tensors);
    }
    Modes::plain(/*grad=*/true).run([&] {
      const Taping taping{differentiation, lineage, arguments.flat, executable, nullptr};
      executable->call(arguments.flat, out, nullptr, taping.rest());
      taping.attach(arguments.flat, out);
    });
    return std::move(out.tensors);
  }
};

/// Whether a call gives one of `outputs` a history.
inline bool has_history(const Script& script, const TensorIds& outputs) {
  return std::ranges::any_of(outputs, [&](TensorId id) {
    return script.tensors[id].tracked || script.tensors[id].gets_history;
  });
}

/// What a capture needs of the `Graphed` that it is for.
struct CaptureSite {
  CaptureOptions options;
  /// Waits until no other call is under way. It comes before the first write to state.
  std::function<void()> be_alone;
  /// Guards the pool of the instance.
  std::mutex* table;
  Effort effort;

  void apply_to(WarmUp& warm_up) const { warm_up.state().company = be_alone; }

  /// Gives `graph` its executable, in the pool of its instance.
  void capture(SegmentGraph& graph, WarmUp& warm_up, Example example) const {
    // Another capture may have opened the pool while this one was waiting for its turn.
    std::unique_lock lock{*table};
    SharedPool pool = graph.instance->pool;
    lock.unlock();
    graph.executable = example.signature.device.is_cpu()
                           ? cpu_graphs_for_testing()(warm_up, example, effort)
                           : capture_graph(warm_up, example, &pool, effort);
    lock.lock();
    graph.instance->pool.pool = pool.pool;
    graph.instance->pool.bytes = pool.bytes;
  }
};

/// Throws unless the runs of a capture have drawn just the numbers that a follower sets aside.
[[gnu::cold]] inline void require_same_draws(const Script& script, const Run& run) {
  std::uint64_t followed = 0;
  for (const Op& op : script.ops) followed += op.draw ? op.draw->distance : 0;
  std::uint64_t captured = 0;
  for (const auto& [generator, distance] : run.draws) captured += distance;
  if (followed == captured) return;
  raise(Errc::stale_tensor,
        "another thread drew random numbers while the body was recorded; give each thread a "
        "generator of its own");
}

/// Gives `graph` its executable and its lineage. The host waits.
[[gnu::cold]] inline void capture_segment(SegmentGraph& graph, const Script& script,
                                          const GraphArguments& arguments,
                                          const CaptureSite& site) {
  const Signature signature = arguments.signature(*graph.body, script.device);
  const Example example{signature, arguments.flat};
  std::optional<TracedBody> traced;
  if (has_history(script, graph.outputs)) {
    graph.seeded = script.device.is_cpu() ? 0 : graph.differentiation->seeded.load();
    traced.emplace(*graph.body, graph.seeded, graph.differentiation->layouts());
  }
  CaptureOptions options = site.options;
  options.breaks = Breaks::refuse;
  options.freeze = options.freeze && graph.seeded == 0;

  Modes::plain(/*grad=*/traced.has_value()).run([&] {
    WarmUp warm_up{open_context(script.device), traced ? *traced : static_cast<Body&>(*graph.body),
                   options};
    site.apply_to(warm_up);
    site.capture(graph, warm_up, example);
    require_same_draws(script, warm_up.last());
    if (traced) graph.lineage = traced->lineage(warm_up.last(), script.device);
  });

  if (graph.lineage && graph.lineage->writes_tracked) {
    raise(Errc::invalid_state,
          "the body writes to a tensor that has an autograd history, which a graph would not "
          "extend; compute a new tensor instead, or write under a NoGradGuard");
  }
  const auto is_padded = [](const Slot& slot) { return !slot.pads.empty(); };
  if (graph.lineage && std::ranges::any_of(signature.slots, is_padded))
    graph.lineage->padded = signature;
  graph.has_own_kernels = graph.body->has_own_kernels();
  graph.launches_early = !graph.writes_state();
}

}  // namespace reprise::detail
