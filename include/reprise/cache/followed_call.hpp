#pragma once

// One run of the body of a `Graphed`: it finds the segments for the follower, launches their
// graphs, and captures those that are missing.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/cache/counts.hpp"
#include "reprise/cache/segment_capturer.hpp"
#include "reprise/cache/trouble.hpp"
#include "reprise/script/eager_runner.hpp"
#include "reprise/script/guide.hpp"

namespace reprise::detail {

class FollowedCall final : public Guide, public Findings {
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
    /// The run is eager and unpadded, and is watched only so that it can be undone.
    bool is_only_watched = false;
    std::optional<std::size_t> instance{};
    /// Set if the run as a whole is outside the gate.
    Solitude* solitude = nullptr;
  };

  /// The call is inside the gate.
  FollowedCall(CacheState& state, std::shared_ptr<Kind> kind, Patience& patience, Terms terms)
      : state_(&state), kind_(std::move(kind)), patience_(&patience), terms_(terms) {}
  FollowedCall(FollowedCall&&) = delete;

  /// Later calls come after this one on the device, also where it has done work eagerly.
  ~FollowedCall() {
    if (device_ && (eager_work > 0 || !summary.breaks.empty() || is_unfollowed))
      quietly([&] { order().join(*device_); });
  }

  /// Whether graphs have done most of the call's work.
  [[nodiscard]] bool is_replay() const { return served_work > 0 && served_work >= eager_work; }

  [[nodiscard]] bool refuses_waits() const {
    return detail::refuses_waits(state_->options, *kind_);
  }

  Level begin(c10::Device device) override {
    if (device.is_cuda()) settle_attention_order(device);
    instance_ = &state_->instance_for(device, terms_.instance);
    {
      const std::scoped_lock lock{state_->mutex};
      kind_->stays_on_cpu = false;
      level_ = kind_->level;
    }
    if (device.is_cuda()) {
      state_->uses_gpu.store(true, std::memory_order_relaxed);
      order().join(device_.emplace(device));
    }
    capturer_.emplace(*state_, *kind_, *instance_, *this, *patience_,
                      terms_.is_listed || terms_.is_rehearsal, terms_.solitude);
    why = patience_->is_none() ? Why::unprepared : Why::early;
    return level_;
  }

  [[nodiscard]] std::uint64_t seed() const override {
    return mix(terms_.seed, static_cast<std::uint64_t>(level_) + 1);
  }

  Segments expected() override {
    const std::scoped_lock lock{state_->mutex};
    Segments segments;
    if (terms_.is_only_watched) return segments;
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

  /// Staging pays only for a step that the host can run ahead of, and before any work of that.
  bool upload(const at::Tensor& to, const at::Tensor& from, bool non_blocking) override {
    if (!device_ || previous_ || terms_.is_rehearsal || !state_->writes_state) return false;
    const std::scoped_lock lock{instance_->mutex};
    return instance_->uploads.copy(uploads_++, to, from, non_blocking);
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
      if (!graph && runs_backward_twice(entry.script, needs.outputs))
        return on_backward(), std::nullopt;
      if ((!graph || graph->is_outdated() || graph->is_due()) && may_capture) {
        auto made = (*capturer_)(cursor.segment(), needs.outputs, arguments, graph.get(),
                                 has_company(entry));
        if (made || !graph || graph->is_outdated()) graph = std::move(made);
      }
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
        drop(*graph);
      }
    }
    return std::nullopt;
  }

  void on_followed(const std::shared_ptr<const Segment>& segment, bool served) override {
    SegmentEntry& entry = entry_of(*segment);
    if (!entry.is_idle) (served ? served_work : eager_work) += entry.work;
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
    may_have_raw_work = may_have_raw_work || hides_raw_work(cause);
    if (is_eager_work(cause)) {
      ++eager_work;
      trouble.on_break(name, cause);
    }
    if (cause != BreakCause::wait || !refuses_waits() || is_explicit_copy(name) || failure) return;
    fail(refused_wait(name, name));
    const std::scoped_lock lock{state_->mutex};
    kind_->refusal = failure;
  }

  void on_backward() override {
    if (level_ == Level::below_autograd || std::exchange(needs_autograd_, true)) return;
    needs_another_run = true;
    eager_work += served_work + 1;
    const std::scoped_lock lock{state_->mutex};
    kind_->level = Level::below_autograd;
  }

  bool may_record() override {
    if (terms_.is_only_watched) return false;
    if (terms_.is_rehearsal || terms_.is_padded) return true;
    if (patience_->is_none()) return false;
    const std::scoped_lock lock{state_->mutex};
    return place().is_worth_recording();
  }

  Checkpoint* before_new_work() override {
    const bool may_be_undone = terms_.is_padded || (refuses_waits() && !state_->options.fallback);
    if (may_be_undone && !checkpoint) save_named_state(checkpoint.emplace());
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
    // A recording that has cleared some suspects was not in vain.
    if (entry->confirmations_due > 1) place().misses = 0;
    if (!entry->unconfirmed.empty()) trouble.on_unseen_work(entry->script, entry->unconfirmed);
    advance(entry);
  }

  void on_refusal(const Obstacle& obstacle) override {
    was_refused = true;
    undo();
    const std::scoped_lock lock{state_->mutex};
    if (obstacle.code == Errc::host_sync) kind_->refusal = obstacle;
  }

  bool may_run_in_vain() override {
    const std::scoped_lock lock{state_->mutex};
    kind_->has_clauses = true;
    return !state_->options.fallback || terms_.is_rehearsal || kind_->is_prepared ||
           kind_->host_state.passed();
  }

  void save_named_state(Checkpoint& saver) const override {
    Modes::plain(/*grad=*/false).run([&] {
      for (const at::Tensor& state : state_->options.capture.state)
        saver.before_use(state, Access::write_part);
    });
  }

  /// Takes back what the eager operators have done, as far as the checkpoint has saved it.
  void undo() {
    if (checkpoint) Modes::plain(/*grad=*/false).run([&] { checkpoint->restore(); });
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
  bool has_differed = false;
  bool is_unfollowed = false;
  bool has_recorded = false;
  bool was_refused = false;
  /// The body may have written memory in a way that no schema tells.
  bool may_have_raw_work = false;
  /// A graph has written state, which no checkpoint has saved.
  bool has_written = false;
  /// A digest of the segments that it has gone through.
  std::uint64_t path = 1;
  CallSummary summary;
  std::vector<Unfinished> unfinished;
  std::optional<Checkpoint> checkpoint;

 private:
  /// A launch that was made before the body had come to the end of the segment.
  struct EarlyLaunch {
    std::shared_ptr<SegmentGraph> graph;
    const Segment* segment;
    Tensors given;
    Tensors results;
  };

  /// Whether `script` runs backward itself, and backward could also run through its `outputs`.
  static bool runs_backward_twice(const Script& script, const TensorIds& outputs) {
    const auto needs_history = [](const Op& op) { return op.callee.needs_history(); };
    return has_history(script, outputs) && std::ranges::any_of(script.ops, needs_history);
  }

  [[nodiscard]] LaunchOrder& order() const { return *instance_->pool.order; }
  [[nodiscard]] Place& place() const {
    return previous_ ? entry_of(*previous_).after : kind_->start;
  }

  [[nodiscard]] bool has_company(const SegmentEntry& entry) const {
    const std::scoped_lock lock{state_->mutex};
    return previous_ || !entry.after.next.empty();
  }

  void advance(std::shared_ptr<const Segment> segment) {
    may_have_raw_work = may_have_raw_work || entry_of(*segment).may_have_raw_work;
    path = mix(path, entry_of(*segment).fingerprint);
    previous_ = std::move(segment);
  }

  /// The graph that was used last among those that give the `outputs`. Without those, it has to be
  /// one that may be launched early.
  std::shared_ptr<SegmentGraph> find_graph(const SegmentEntry& entry, const TensorIds* outputs) {
    const std::scoped_lock lock{state_->mutex};
    std::shared_ptr<SegmentGraph> found;
    for (const std::shared_ptr<SegmentGraph>& graph : entry.graphs) {
      const bool fits = outputs != nullptr
                            ? std::ranges::includes(graph->outputs, *outputs)
                            : graph->launches_early && !graph->is_outdated() && !graph->is_due();
      if (graph->instance == instance_ && fits && (!found || graph->last_use > found->last_use))
        found = graph;
    }
    return found;
  }

  /// Gives nothing if the graph cannot take these arguments.
  std::optional<Tensors> try_launch(const SegmentGraph& graph, Cursor& cursor,
                                    GraphArguments& arguments) {
    if (graph.is_outdone()) {
      fail(backward_without_graph(*graph.differentiation));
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
    graph->add_to(unfinished);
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
        if (other == id || tensors[other].role == ScriptTensor::Role::made ||
            !(tensors[id].is_written || tensors[other].is_written) ||
            !shares_memory(cursor.given(id), cursor.given(other))) {
          continue;
        }
        const std::scoped_lock lock{state_->mutex};
        state_->table.never_skip(entry.script, tensors[id].op);
        return state_->table.erase(entry);
      }
    }
  }

  static bool shares_memory(const at::Tensor& a, const at::Tensor& b) {
    const c10::Storage& storage = a.unsafeGetTensorImpl()->unsafe_storage();
    return storage && storage.is_alias_of(b.unsafeGetTensorImpl()->unsafe_storage());
  }

  void drop(const SegmentGraph& stale) {
    const std::scoped_lock lock{state_->mutex};
    state_->table.drop_stale(/*asks_graphs=*/true, &stale);
  }

  CacheState* state_;
  std::shared_ptr<Kind> kind_;
  Patience* patience_;
  Terms terms_;
  Level level_ = Level::above_autograd;
  /// This is set only for a GPU.
  std::optional<c10::Device> device_;
  Instance* instance_ = nullptr;
  /// The segment at whose end the call is. It is null at the start.
  std::shared_ptr<const Segment> previous_;
  std::optional<EarlyLaunch> early_;
  bool needs_autograd_ = false;
  std::size_t uploads_ = 0;
  std::optional<SegmentCapturer> capturer_;
};

}  // namespace reprise::detail
