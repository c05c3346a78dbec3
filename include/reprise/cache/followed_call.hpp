#pragma once

// One run of the body of a `Graphed`: it finds the segments for the follower, launches their
// graphs, and captures those that are missing.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/cache/budget.hpp"
#include "reprise/cache/call_gate.hpp"
#include "reprise/cache/counts.hpp"
#include "reprise/cache/fallback.hpp"
#include "reprise/cache/key.hpp"
#include "reprise/cache/segment_table.hpp"
#include "reprise/cache/table.hpp"
#include "reprise/cache/trouble.hpp"
#include "reprise/script/guide.hpp"

namespace reprise::detail {

/// The graphs that one call has launched, and the breaks between them.
struct CallSummary {
  c10::SmallVector<std::weak_ptr<const SegmentGraph>, 2> graphs;
  c10::SmallVector<std::pair<std::string_view, BreakCause>, 2> breaks;
};

/// What the calls of one `Graphed` share. The mutex guards all that has no lock of its own, and is
/// never held while the body runs.
struct FollowingState {
  explicit FollowingState(GraphedOptions given) : options(std::move(given)) {}

  const GraphedOptions options;
  Budget budget;
  mutable std::mutex mutex;
  CallGate gate;
  /// By their number and device. The graphs point at them, and so have to go first.
  std::map<std::pair<std::size_t, c10::DeviceIndex>, Instance> instances;
  InstanceOfStream instance_of_stream;
  SegmentTable table;
  GraphedStats stats;
  FallbackNotices notices;
  /// Some graph writes memory that outlasts a call.
  bool writes_state = false;
  /// What backward passes through the results of eager calls have shown.
  std::shared_ptr<Differentiation> results = std::make_shared<Differentiation>();
  /// Captures that the budget has granted already, to replace graphs that have gone stale.
  std::size_t granted = 0;
  /// Of the latest call that has launched a graph.
  CallSummary latest;
};

/// While it lives, a call is outside the gate, so that it can wait for a capture. It may then ask
/// to be alone.
class Solitude {
 public:
  explicit Solitude(FollowingState& state) : state_(&state) {
    CallGate::Lock lock{state.mutex};
    state.gate.leave(lock);
  }
  Solitude(Solitude&&) = delete;

  ~Solitude() {
    CallGate::Lock lock{state_->mutex};
    if (is_alone_) state_->gate.open(lock);
    state_->gate.enter(lock);
  }

  /// Waits until the other calls have returned, and the device has finished their work.
  void be_alone() {
    if (is_alone_) return;
    CallGate::Lock lock{state_->mutex};
    state_->gate.close(lock);
    is_alone_ = true;
    for (auto& [name, instance] : state_->instances) instance.pool.order->drain();
  }

 private:
  FollowingState* state_;
  bool is_alone_ = false;
};

class FollowedCall final : public Guide {
 public:
  struct Terms {
    /// A digest of the user's `key` and `modules`.
    std::uint64_t seed = 0;
    /// The user has asked for this kind of call, so its captures need no budget.
    bool is_listed = false;
    /// The call is padded. New operators run under a checkpoint, since their padding is unchecked.
    bool is_padded = false;
    /// It is no call but a run of `prepare`. It captures, launches nothing, and is undone.
    bool is_rehearsal = false;
    std::optional<std::size_t> instance{};
  };

  /// The call is inside the gate.
  FollowedCall(FollowingState& state, std::shared_ptr<Kind> kind, Terms terms)
      : state_(&state), kind_(std::move(kind)), terms_(terms), is_funded_(terms.is_listed) {}
  FollowedCall(FollowedCall&&) = delete;

  /// Later calls come after this one on the device, also where it has done work eagerly.
  ~FollowedCall() {
    if (device_ && (eager_work > 0 || !summary.breaks.empty() || is_unfollowed))
      quietly([&] { order().join(*device_); });
  }

  /// Whether graphs have done most of the call's work.
  [[nodiscard]] bool is_replay() const { return served_work > 0 && served_work >= eager_work; }

  Level begin(c10::Device device) override {
    if (device.is_cuda()) settle_attention_order(device);
    {
      const std::scoped_lock lock{state_->mutex};
      const std::size_t count = state_->options.instances;
      const std::size_t index =
          terms_.instance ? *terms_.instance : state_->instance_of_stream.find(device, count);
      instance_ = &state_->instances[{index, device.index()}];
      kind_->stays_on_cpu = false;
      level_ = kind_->level;
    }
    if (device.is_cuda()) order().join(device_.emplace(device));
    why = Why::early;
    return level_;
  }

  [[nodiscard]] std::uint64_t seed() const override {
    return mix(terms_.seed, static_cast<std::uint64_t>(level_) + 1);
  }

  Segments expected() override {
    const std::scoped_lock lock{state_->mutex};
    Segments segments;
    for (const std::weak_ptr<SegmentEntry>& weak : place().next) {
      std::shared_ptr<SegmentEntry> entry = weak.lock();
      if (entry && !entry->is_erased && entry->unconfirmed.empty() && entry->script.seed == seed())
        segments.push_back(std::move(entry));
    }
    return segments;
  }

  bool is_unskipped(std::uint64_t digest, const Callee& callee) override {
    const std::scoped_lock lock{state_->mutex};
    return state_->table.is_unskipped(digest, callee);
  }

  void launch_early(Cursor& cursor, const CallInputs& inputs) override {
    early_.reset();
    if (terms_.is_rehearsal) return;
    const std::shared_ptr<SegmentGraph> graph = find_graph(entry_of(*cursor.segment()), nullptr);
    if (!graph) return;
    GraphArguments arguments{cursor, inputs};
    // Whatever stands in the way will do so again when the segment ends, and is dealt with there.
    quietly([&] {
      if (std::optional<Tensors> results = try_launch(*graph, cursor, arguments))
        early_ = {graph, cursor.segment().get(), std::move(arguments.tensors), *std::move(results)};
    });
  }

  std::optional<GraphResults> launch(Cursor& cursor, const CallInputs& inputs, const Needs& needs,
                                     bool may_capture) override {
    if (std::optional<GraphResults> results = take_early(cursor, needs)) return results;
    SegmentEntry& entry = entry_of(*cursor.segment());
    if (entry.work == 0) return std::nullopt;
    GraphArguments arguments{cursor, inputs};
    // A graph that has gone stale is captured again at once.
    for (int tries = 0; tries < 2; ++tries) {
      std::shared_ptr<SegmentGraph> graph = find_graph(entry, &needs.outputs);
      if ((!graph || graph->is_outdated()) && may_capture)
        graph = capture(cursor.segment(), needs.outputs, arguments, graph.get());
      if (graph && terms_.is_rehearsal) summary.graphs.push_back(graph);
      if (!graph || terms_.is_rehearsal) break;
      try {
        std::optional<Tensors> results = try_launch(*graph, cursor, arguments);
        if (results) return served_by(graph, *std::move(results));
        if (why == Why::arguments) cut_at_alias(entry, cursor);
        break;
      } catch (const Exception& thrown) {
        if (thrown.code() != Errc::stale_tensor) throw;
        trouble.on_stale(thrown.what());
        drop(entry, graph);
      }
    }
    return std::nullopt;
  }

  void on_followed(const std::shared_ptr<const Segment>& segment, bool served) override {
    SegmentEntry& entry = entry_of(*segment);
    (served ? served_work : eager_work) += entry.work;
    const std::scoped_lock lock{state_->mutex};
    ++(served ? entry.replays : entry.eager_calls);
    state_->table.on_followed(place(), entry);
    advance(segment);
  }

  void on_mismatch(const Cursor& cursor, const Callee& callee, c10::ArrayRef<c10::IValue> arguments,
                   Mismatch mismatch) override {
    trouble.on_mismatch(cursor.script().ops[cursor.position()], callee, arguments, mismatch);
    // A few values of an argument get a graph each. The values of a CPU tensor hardly come again.
    if (mismatch.kind != Mismatch::host_argument && mismatch.kind != Mismatch::cpu_tensor) return;
    const std::scoped_lock lock{state_->mutex};
    state_->table.note_change(cursor.digest(), callee,
                              mismatch.kind == Mismatch::cpu_tensor ? 3 : 1);
  }

  void on_difference() override {
    early_.reset();
    why = Why::guard;
    has_differed = true;
  }

  void on_cut(const Segment& segment, bool wrong) override {
    const std::scoped_lock lock{state_->mutex};
    const SegmentEntry& entry = entry_of(segment);
    if (wrong || entry.graphs.empty()) state_->table.erase(entry);
  }

  void end_after(const Segment& segment, std::size_t index) override {
    Script script = segment.script;
    script.ops[index].is_last = true;
    const std::scoped_lock lock{state_->mutex};
    state_->table.add(place(), std::move(script), {});
  }

  void never_skip(std::uint64_t digest, const Callee& callee) override {
    const std::scoped_lock lock{state_->mutex};
    state_->table.note_change(digest, callee, 3);
  }

  void on_break(std::string_view name, BreakCause cause) override {
    summary.breaks.emplace_back(name, cause);
    if (cause == BreakCause::varies || cause == BreakCause::unfit) {
      ++eager_work;
      trouble.on_break(name, cause);
    }
  }

  void on_backward() override {
    if (level_ == Level::below_autograd) return;
    needs_another_run = true;
    eager_work += served_work + 1;
    const std::scoped_lock lock{state_->mutex};
    kind_->level = Level::below_autograd;
  }

  bool may_record() override {
    if (terms_.is_rehearsal || terms_.is_padded) return true;
    const std::scoped_lock lock{state_->mutex};
    return place().is_worth_recording();
  }

  Checkpoint* before_new_work() override {
    if (terms_.is_padded && !checkpoint) checkpoint.emplace();
    return checkpoint ? &*checkpoint : nullptr;
  }

  void on_recorded(Script script, Suspects suspects, double seconds) override {
    eager_time += Seconds{seconds};
    has_recorded = true;
    const std::scoped_lock lock{state_->mutex};
    ++place().misses;
    const std::shared_ptr<SegmentEntry> entry =
        state_->table.add(place(), std::move(script), std::move(suspects));
    eager_work += entry->work;
    if (!entry->unconfirmed.empty()) trouble.on_unseen_work(entry->script, entry->unconfirmed);
    advance(entry);
  }

  void on_unfollowed() override {
    if (std::exchange(is_unfollowed, true)) return;
    const std::scoped_lock lock{state_->mutex};
    ++place().misses;
    eager_work += std::max<std::size_t>(place().latest_work, 1);
  }

  /// How many operators with work the graphs have stood for, and how many have run eagerly.
  std::size_t served_work = 0;
  std::size_t eager_work = 0;
  /// What the graphs have taken, and what the operators that were recorded have.
  std::chrono::nanoseconds served_time{};
  Seconds eager_time{};
  /// Why the call is no replay, if it is none.
  Why why = Why::no_gpu;
  bool has_differed = false;
  bool is_unfollowed = false;
  bool has_recorded = false;
  /// The call has found that the body has to be followed in another way.
  bool needs_another_run = false;
  /// A graph has written state, which no checkpoint has saved.
  bool has_written = false;
  /// A digest of the segments that it has gone through.
  std::uint64_t path = 1;
  CallSummary summary;
  Trouble trouble;
  /// Why a segment could not be captured, if one could not.
  std::optional<Obstacle> failure;
  std::optional<Checkpoint> checkpoint;
  /// Set while the run as a whole is outside the gate.
  Solitude* solitude = nullptr;

 private:
  /// A launch that was made before the body had come to the end of the segment.
  struct EarlyLaunch {
    std::shared_ptr<SegmentGraph> graph;
    const Segment* segment;
    Tensors given;
    Tensors results;
  };

  /// The table has made every segment that a follower is given.
  static SegmentEntry& entry_of(const Segment& segment) {
    return const_cast<SegmentEntry&>(static_cast<const SegmentEntry&>(segment));
  }

  [[nodiscard]] LaunchOrder& order() const { return *instance_->pool.order; }
  [[nodiscard]] Place& place() const {
    return previous_ ? entry_of(*previous_).after : kind_->start;
  }

  void advance(std::shared_ptr<const Segment> segment) {
    path = mix(path, entry_of(*segment).fingerprint);
    previous_ = std::move(segment);
  }

  /// The graph that was used last among those that give the `outputs`. Without those, it has to be
  /// one that may be launched early.
  std::shared_ptr<SegmentGraph> find_graph(const SegmentEntry& entry, const TensorIds* outputs) {
    const std::scoped_lock lock{state_->mutex};
    std::shared_ptr<SegmentGraph> found;
    for (const std::shared_ptr<SegmentGraph>& graph : entry.graphs) {
      const bool fits = outputs != nullptr ? std::ranges::includes(graph->outputs, *outputs)
                                           : graph->launches_early && !graph->is_outdated();
      if (graph->instance == instance_ && fits && (!found || graph->last_use > found->last_use))
        found = graph;
    }
    return found;
  }

  /// Gives nothing if the graph cannot take these arguments.
  std::optional<Tensors> try_launch(const SegmentGraph& graph, Cursor& cursor,
                                    GraphArguments& arguments) {
    if (graph.is_outdone()) {
      why = Why::fallback;
      failure = backward_without_graph(*graph.differentiation);
      return std::nullopt;
    }
    std::optional<DrawStarts> starts = cursor.draws.starts(cursor.script());
    const Executable& executable = *graph.executable;
    if (arguments.is_complete && starts && arguments.are_padded_as_in(executable.input) &&
        executable.serves(arguments.flat)) {
      try {
        return graph.launch(arguments, *std::move(starts), level_);
      } catch (const Exception& thrown) {
        // Arguments that alias each other are no trouble for eager operators.
        if (thrown.code() != Errc::invalid_argument) throw;
      }
    }
    why = Why::arguments;
    return std::nullopt;
  }

  /// The results of the early launch, if all that it had guessed has come true.
  std::optional<GraphResults> take_early(const Cursor& cursor, const Needs& needs) {
    if (!early_) return std::nullopt;
    EarlyLaunch early = *std::exchange(early_, std::nullopt);
    const Segment& segment = *cursor.segment();
    if (early.segment != &segment || !std::ranges::includes(early.graph->outputs, needs.outputs))
      return std::nullopt;
    const auto was_given = [&](TensorId id, const at::Tensor& guess) {
      return cursor.given(id).is_same(guess);
    };
    if (!cursor.draws.has_moved &&
        std::ranges::equal(segment.input_tensors, early.given, was_given))
      return served_by(early.graph, std::move(early.results));
    const std::scoped_lock lock{state_->mutex};
    early.graph->launches_early = false;
    return std::nullopt;
  }

  GraphResults served_by(const std::shared_ptr<SegmentGraph>& graph, Tensors results) {
    summary.graphs.push_back(graph);
    served_time += graph->executable->pace.value_or(std::chrono::nanoseconds{});
    has_written = has_written || graph->writes_state();
    const std::scoped_lock lock{state_->mutex};
    ++graph->replays;
    graph->last_use = state_->table.tick();
    return {graph->outputs, std::move(results)};
  }

  /// A graph works on a copy of each moving tensor, which would not do for a view of state that it
  /// uses too, such as `cache[step]`. So the operator that takes that view runs by itself.
  void cut_at_alias(SegmentEntry& entry, const Cursor& cursor) {
    const std::vector<ScriptTensor>& tensors = entry.script.tensors;
    for (const TensorId id : entry.input_tensors) {
      if (tensors[id].input || tensors[id].role != ScriptTensor::Role::moving) continue;
      for (TensorId other = 0; other < tensors.size(); ++other) {
        if (tensors[other].role != ScriptTensor::Role::fixed ||
            !cursor.given(id).is_alias_of(cursor.given(other))) {
          continue;
        }
        const std::scoped_lock lock{state_->mutex};
        state_->table.never_skip(entry.script, tensors[id].op);
        return state_->table.erase(entry);
      }
    }
  }

  void drop(SegmentEntry& entry, const std::shared_ptr<SegmentGraph>& stale) {
    const std::scoped_lock lock{state_->mutex};
    state_->table.drop_stale();
    std::erase(entry.graphs, stale);
  }

  /// Whether a capture of `entry` is worth its time. One grant serves all segments of a call.
  bool is_funded(const SegmentEntry& entry) {
    if (is_funded_ || terms_.is_rehearsal) return true;
    // A reload is one event, however many graphs it has made stale.
    const SegmentTable::Stale stale = state_->table.take_stale();
    if (stale.graphs > 0 &&
        state_->budget.ask({std::max<std::size_t>(stale.replays, 1), 0, stale.graphs}))
      state_->granted += stale.graphs;
    if (state_->granted > 0) return --state_->granted, true;
    // The user has asked for each instance.
    const auto is_own = [&](const auto& graph) { return graph->instance == instance_; };
    if (!entry.graphs.empty() && std::ranges::none_of(entry.graphs, is_own)) return true;

    // Each graph that it has had and lost makes the next one less promising.
    const std::size_t lost = entry.captures / state_->options.instances;
    const std::size_t calls =
        std::max(entry.eager_calls, kind_->misses) >> std::min<std::size_t>(2 * lost, 10);
    funds_ = state_->budget.ask({std::max<std::size_t>(calls, 1), entry.replays});
    return is_funded_ = funds_.has_value();
  }

  /// Claims the right to capture `entry`. A graph that `replaces` another needs no funds.
  bool begin_capture(SegmentEntry& entry, bool replaces) {
    const std::scoped_lock lock{state_->mutex};
    if (entry.failure) {
      failure = entry.failure;
      why = Why::fallback;
      return false;
    }
    if (entry.is_being_captured || entry.is_erased) return false;
    if (!replaces && !is_funded(entry)) {
      why = Why::cost;
      trouble.on_unfunded(entry.captures > 0);
      return false;
    }
    return entry.is_being_captured = true;
  }

  /// Gives null if there is to be no graph for now. `outdated` may be null.
  [[gnu::cold]] std::shared_ptr<SegmentGraph> capture(const std::shared_ptr<const Segment>& segment,
                                                      const TensorIds& needed,
                                                      const GraphArguments& arguments,
                                                      const SegmentGraph* outdated) {
    SegmentEntry& entry = entry_of(*segment);
    const Script& script = entry.script;
    const auto needs_history = [](const Op& op) {
      return op.callee.routine() != nullptr && op.callee.routine()->needs_history;
    };
    if (has_history(script, needed) && std::ranges::any_of(script.ops, needs_history))
      return on_backward(), nullptr;
    if (process_settings() != script.settings || !begin_capture(entry, outdated != nullptr))
      return nullptr;
    const auto end = finally([&] {
      const std::scoped_lock lock{state_->mutex};
      entry.is_being_captured = false;
    });

    const TensorIds outputs = outdated != nullptr ? outdated->outputs : needed;
    auto graph = std::make_shared<SegmentGraph>(SegmentGraph{
        outputs, instance_, std::make_shared<ScriptBody>(segment, outputs),
        outdated != nullptr ? outdated->differentiation : std::make_shared<Differentiation>()});
    graph->differentiation->fallback = true;
    if (outdated == nullptr) {
      graph->differentiation->body = graph->differentiation->script = graph->body;
      expect_backward(*graph->differentiation, script, outputs);
    }
    const Timer timer;
    try {
      capture_outside_gate(*graph, script, arguments);
    } catch (...) {
      on_failure(entry, current_obstacle(), graph->body->failed());
      return nullptr;
    }
    if (funds_ == Funds::savings) state_->budget.spend(timer.elapsed());
    state_->budget.on_capture(timer.elapsed());
    return enter(entry, std::move(graph), outdated);
  }

  /// Once backward has run through a result of the body, a new graph gets its backward pass from
  /// the start. The gradient of an output is likely to have the layout of that of a result like it.
  void expect_backward(Differentiation& own, const Script& script, const TensorIds& outputs) const {
    if (state_->results->seeded == 0) return;
    const SeedLayouts layouts = state_->results->layouts();
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (!has_history(script, {outputs[i]})) continue;
      own.seeded |= result_bit(i);
      for (const auto& [result, layout] : layouts) {
        if (layout.sizes == script.tensors[outputs[i]].layout.sizes) own.note_layout(i, layout);
      }
    }
  }

  void capture_outside_gate(SegmentGraph& graph, const Script& script,
                            const GraphArguments& arguments) {
    if (device_) {
      order().join(*device_);
      set_up_device(*device_);
    }
    for (bool may_compile = false;; may_compile = true) {
      std::optional<KernelsMissing> missing;
      {
        std::optional<Solitude> own;
        Solitude& outside = solitude != nullptr ? *solitude : own.emplace(*state_);
        if (others_write()) outside.be_alone();
        try {
          return capture_segment(
              graph, script, arguments,
              {state_->options.capture, [&] { outside.be_alone(); }, &state_->mutex}, may_compile);
        } catch (KernelsMissing& thrown) {
          missing = std::move(thrown);
        }
      }
      missing->compile();
    }
  }

  /// Whether other calls could change what a capture reads.
  [[nodiscard]] bool others_write() const {
    const std::scoped_lock lock{state_->mutex};
    return state_->writes_state || !state_->options.capture.state.empty();
  }

  /// `op` is the operator that has thrown, if one has.
  void on_failure(SegmentEntry& entry, const Obstacle& obstacle, std::optional<std::size_t> op) {
    const std::scoped_lock lock{state_->mutex};
    needs_another_run = true;
    const bool is_operators = obstacle.code == Errc::host_sync || obstacle.code == Errc::body_threw;
    if (op && is_operators && !refuses_waits()) {
      // It waits for the device without any sign, so it runs between two segments from now on.
      state_->table.never_skip(entry.script, *op);
      return state_->table.erase(entry);
    }
    if (obstacle.code == Errc::stale_tensor) return state_->table.erase(entry);
    if (is_lasting(obstacle.code) || ++entry.failures == 3) entry.failure = obstacle;
    failure = obstacle;
    why = Why::fallback;
  }

  [[nodiscard]] bool refuses_waits() const {
    return state_->options.capture.breaks == Breaks::refuse;
  }

  /// Puts a new graph into the table. Gives null if it is too large to stay there.
  std::shared_ptr<SegmentGraph> enter(SegmentEntry& entry, std::shared_ptr<SegmentGraph> graph,
                                      const SegmentGraph* outdated) {
    const std::scoped_lock lock{state_->mutex};
    ++state_->stats.captures;
    state_->writes_state = state_->writes_state || graph->executable->stateful;
    if (graph->seeded != 0 && state_->results->seeded == 0) state_->results->seeded = ~ResultSet{0};
    if (entry.is_erased) return graph;
    std::erase_if(entry.graphs, [&](const auto& each) { return each.get() == outdated; });
    entry.captures += outdated == nullptr ? 1 : 0;
    entry.eager_calls = 0;
    graph->last_use = state_->table.tick();
    entry.graphs.push_back(graph);

    const bool is_only = state_->table.graphs() == 1;
    const std::size_t bytes = state_->table.bytes();
    const std::size_t evicted = state_->table.evict(state_->options);
    state_->stats.evictions += evicted;
    if (!is_only || evicted == 0) {
      // One that went with the rest of its pool is made again, in a new pool.
      if (entry.graphs.empty()) ++state_->granted;
      return graph;
    }
    failure = entry.failure =
        Obstacle{Errc::limit_exceeded,
                 c10::str("one graph takes ", bytes, " bytes but GraphedOptions::max_bytes is ",
                          state_->options.max_bytes),
                 "raise that limit"};
    why = Why::fallback;
    return nullptr;
  }

  FollowingState* state_;
  std::shared_ptr<Kind> kind_;
  Terms terms_;
  Level level_ = Level::above_autograd;
  /// This is set only for a GPU.
  std::optional<c10::Device> device_;
  Instance* instance_ = nullptr;
  /// The segment at whose end the call is. It is null at the start.
  std::shared_ptr<const Segment> previous_;
  std::optional<EarlyLaunch> early_;
  bool is_funded_;
  std::optional<Funds> funds_;
};

}  // namespace reprise::detail
