#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/state/unseen_writes.hpp"
#include "reprise/trial/run.hpp"
#include "reprise/trial/saved_state.hpp"
#include "reprise/trial/strides.hpp"

namespace reprise::detail {

/// The body has only such breaks as are allowed, so it has to be followed instead of captured.
struct NeedsHost : Refusal {
  using Refusal::Refusal;
};

/// Runs a body eagerly under the recorder, each time from the same state, and undoes its effects.
class WarmUp {
 public:
  WarmUp(std::unique_ptr<CaptureContext> context, Body& body, const CaptureOptions& options)
      : context_(std::move(context)), body_(&body), options_(options), state_(*context_, options) {
    // A fault of that work would otherwise be blamed on the body.
    context_->synchronize("finish the work that was enqueued before the capture");
  }

  [[nodiscard]] Body& body() const { return *body_; }
  [[nodiscard]] const CaptureOptions& options() const { return options_; }
  [[nodiscard]] bool allows_waits() const { return options_.breaks == Breaks::allow; }
  [[nodiscard]] CaptureContext& context() const { return *context_; }
  [[nodiscard]] SavedState& state() { return state_; }
  [[nodiscard]] bool has_run() const { return first_ != nullptr; }
  [[nodiscard]] const Run& first() const { return *first_; }
  [[nodiscard]] const Run& last() const { return *last_; }
  [[nodiscard]] const Reference& reference() const { return reference_; }

  /// Runs the body until two runs in a row agree, and gives all that stands against capturing it.
  [[gnu::cold]] std::vector<Obstacle> settle(Example example) {
    run(example, false);
    if (state_.gradients && last_->record.accumulates && !std::exchange(tried_gradients_, true) &&
        state_.gradients->begin_trial()) {
      (void)attempt(Errc::body_threw, "", [&] { run_under(new_recorder(), example, false); });
    }
    const std::vector<Error> changes = repeat_until_steady(example);
    std::vector<Obstacle> obstacles = obstacles_of(last_->record, allows_waits());
    for (const Error& change : changes) obstacles.push_back(Obstacle::of(change));
    if (const auto error = lasting_state()) {
      first_run_stands_ = obstacles.empty() &&
                          std::ranges::none_of(first_->record.buffers, [](const Buffer& buffer) {
                            return buffer.in_vain && !buffer.storage.expired();
                          });
      obstacles.push_back(Obstacle::of(*error));
    }
    if (!obstacles.empty() || !last_->record.breaks.empty()) return obstacles;
    obstacles = leaks_of_clauses(example);
    if (!obstacles.empty() || are_windows_faithful(example)) return obstacles;
    opens_windows = false;
    return settle(example);
  }

  /// Throws a `Refusal`, or `NeedsHost`, unless the body can be captured.
  void require_settled(Example example) {
    if (auto obstacles = settle(example); !obstacles.empty()) throw Refusal{obstacles.front()};
    if (!last_->record.breaks.empty()) throw NeedsHost{obstacle_of(last_->record.breaks.front())};
  }

  /// Throws if the body keeps state of its own, which the runs so far have changed for good.
  [[gnu::cold]] void require_repeatable(Example example) {
    run(example, false);
    const std::vector<Error> changes = repeat_until_steady(example);
    if (!changes.empty()) throw Refusal{Obstacle::of(changes.front())};
    if (const auto error = lasting_state()) throw Refusal{Obstacle::of(*error)};
  }

  /// One more run. With `repeat`, its inputs are those of the last one. With `vary_state`, what
  /// the body writes has other values at its start.
  [[gnu::cold]] void run(Example example, bool repeat, bool vary_state = false) {
    run_once(example, repeat, vary_state);
    // Whatever changes beside libtorch's own operators is the work of others.
    if (body_->is_script() && !has_foreign_operators(last_->record)) return;
    // What shows only in the second run was written in the first before it could be saved.
    const bool look = runs_++ < 2 || !repeat || state_.memory.suspect();
    if (!look || !state_.memory.find_suspects(repeat)) return;
    if (!has_unseen_work_) {
      has_unseen_work_ = look_for_unseen_work(example);
      // That may have run the body, and so have changed the suspects again.
      if (!last_->record.breaks.empty()) state_.memory.find_suspects(repeat);
    }
    if (!has_unseen_work_) return;
    unseen_.judge(*has_unseen_work_, on_gpu(), [&](bool vary_inputs) {
      if (!vary_inputs) return run_once(example, false, vary_state);
      run_once({example.signature, VariedCall{example.values}.flat}, false, vary_state);
    });
    run_once(example, false, vary_state);
  }

  std::optional<std::string> disturbance() { return unseen_.disturbance(); }

  /// Whether the body uses its stream between its operators. A probe may raise false alarms, so a
  /// gap counts only if several runs have all suspected it.
  [[gnu::cold]] bool has_work_between_steps(Example example) {
    constexpr int runs = 8;
    const auto end = finally([&] { state_.gaps.reset(); });
    std::vector<std::size_t> always;
    for (int i = 0; i < runs && (i == 0 || !always.empty()); ++i) {
      state_.watch_gaps();
      (void)run_under(new_recorder(), example, false);
      const std::vector<std::size_t> found = state_.gaps->suspects();
      if (i == 0) always = found;
      std::erase_if(always, [&](std::size_t gap) { return std::ranges::count(found, gap) == 0; });
    }
    return !always.empty();
  }

  /// Outputs, written inputs and written state, labelled.
  [[nodiscard]] std::vector<Observed> results_of(const Run& run, const Signature& signature) const {
    std::vector<Observed> results;
    const Paths paths =
        paths_for(body_->output_paths, run.outputs.extents, run.outputs.tensors.size());
    for (std::size_t i = 0; i < run.outputs.tensors.size(); ++i) {
      // An `InPlace` is part of the state, which has been restored since.
      const bool own = run.outputs.kinds[i] != LeafKind::in_place;
      results.push_back(
          {field_name("output", paths.leaves[i]), own ? run.outputs.tensors[i] : at::Tensor{}});
    }
    for (std::size_t i = 0; i < run.inputs.size(); ++i) {
      results.push_back({signature.name(i), run.inputs[i]});
    }
    for (std::size_t i = 0; i < run.state.size(); ++i) {
      results.push_back(state_.memory.observed(i, run.state[i]));
    }
    for (std::size_t i = 0; i < run.unordered.size(); ++i) results[i].unordered = run.unordered[i];
    return results;
  }

  /// Whether the graph can be launched without a trace.
  [[nodiscard]] bool can_undo() const {
    const auto& buffers = last_->record.buffers;
    return options_.rollback || std::none_of(buffers.begin(), buffers.end(), [](auto& buffer) {
             return buffer.written() && buffer.origin >= Origin::in_place;
           });
  }

  /// Whether the only obstacle is state that the first run made, so that `commit_first_run` gives
  /// exactly the effect of one call.
  [[nodiscard]] bool first_run_stands() const { return first_run_stands_; }

  /// Whether a run may have failed only because the body looked at the memory around an input of
  /// `in`, which its copy lacks.
  [[nodiscard]] bool may_look_beyond(const Flat& in) const {
    return views_storage_ && std::ranges::any_of(in.leaves, [](const Leaf& leaf) {
             return leaf.kind == LeafKind::tensor && !fills_its_storage(*leaf.tensor);
           });
  }

  /// Lets the first run count as a call with `in`.
  Bundled commit_first_run(const Flat& in) {
    const at::NoGradGuard no_grad;
    state_.reseeds_rnn = false;
    state_.memory.apply(first_->state);
    if (state_.gradients) state_.gradients->commit_first_run();
    for (std::size_t i = 0; i < first_->inputs.size(); ++i) {
      if (first_->inputs[i].defined()) in.leaves[i].tensor->copy_(first_->inputs[i]);
    }
    for (const InputEffect& effect : first_->input_effects)
      effect.pass_gradient(*in.leaves[effect.input].tensor);
    for (auto [generator, distance] : first_->draws) reserve(generator, distance);
    return first_->outputs;
  }

  /// A run that begins a sum of gradients is to count as the call, as its like may not come again.
  bool skips_first_sum = false;
  /// As in the `Recorder`.
  bool opens_windows = true;

 private:
  [[nodiscard]] bool on_gpu() const { return context_->device().is_cuda(); }

  /// Repeats the last run until two in a row agree. Otherwise it gives their differences.
  std::vector<Error> repeat_until_steady(Example example) {
    std::vector<Error> changes;
    for (std::size_t disagreements = 1;; ++disagreements) {
      const std::shared_ptr<const Run> previous = last_;
      run(example, true);
      changes = differences(previous->record, last_->record, {0, 0});
      if (changes.empty() && !previous->record.rnn_dropout_rebuilt) break;
      reference_.update(reference_.results(), false);
      if (never_settles(disagreements,
                        previous->record.steps.size() == last_->record.steps.size())) {
        break;
      }
    }
    return changes;
  }

  void run_once(Example example, bool repeat, bool vary_state) {
    const auto recorder = new_recorder();
    if (state_.inspector != nullptr) state_.inspector->begin_run(repeat);
    std::shared_ptr<const Run> result = run_under(recorder, example, vary_state);
    if (options_.verify) reference_.update(results_of(*result, example.signature), repeat);
    if (!first_) first_ = result;
    last_ = std::move(result);
  }

  [[nodiscard]] std::shared_ptr<Recorder> new_recorder() {
    auto recorder = std::make_shared<Recorder>(context_->device(), state_, OnObstacle::note);
    recorder->opens_windows = opens_windows;
    return recorder;
  }

  /// What a clause hands to the rest of the body through host variables is the same in each run,
  /// so it takes runs with other paths to show. The rest of the body then gets results that only
  /// libtorch's own operators are kept from failing on.
  std::vector<Obstacle> leaks_of_clauses(Example example) {
    const Record& record = last_->record;
    const auto may_fail = [&](const Step& step) {
      return !step.writes.empty() && !step.name.starts_with("aten::") &&
             !is_any_of(step.name, {loop_name, cond_name}) && has_indices(record, step);
    };
    if (body_->is_script() || std::ranges::count(record.steps, true, &Step::marks) == 0 ||
        !can_undo() || std::ranges::any_of(record.steps, may_fail) ||
        (on_gpu() && context_->has_unseen_work(*this, example))) {
      return {};
    }
    using Path = ClauseRecorder::Path;
    for (const Path path : {Path{true, true}, {false, true}, {false, false}}) {
      const auto recorder = new_recorder();
      recorder->follow(path);
      if (const auto change = change_under(recorder, example))
        return {clause_changes_host(*change)};
    }
    return {};
  }

  /// How one more run differs from the last, unless it throws.
  std::optional<Error> change_under(const std::shared_ptr<Recorder>& recorder, Example example) {
    const auto run =
        attempt(Errc::body_threw, "", [&] { return run_under(recorder, example, false); });
    if (!run) return std::nullopt;
    const std::vector<Error> changes =
        differences(outline_of(last_->record, 0), outline_of((*run)->record, 0));
    return changes.empty() ? std::nullopt : std::optional{changes.front()};
  }

  /// Whether real views give the results that the last run has had with windows. They do not if a
  /// raw kernel writes to one.
  bool are_windows_faithful(Example example) {
    const Record& record = last_->record;
    if (!record.windows || !options_.verify || !can_undo()) return true;
    const auto recorder = new_recorder();
    recorder->opens_windows = false;
    const auto run =
        attempt(Errc::body_threw, "", [&] { return run_under(recorder, example, false); });
    if (!run && run.error().code() != Errc::body_threw) throw Exception{run.error()};
    return run &&
           !reference_.mismatch(results_of(**run, example.signature), {precision_of(record)});
  }

  std::shared_ptr<const Run> run_under(const std::shared_ptr<Recorder>& recorder, Example example,
                                       bool vary_state) {
    const Signature& signature = example.signature;
    const Tensors inputs = example.copy();
    const TrackedInputs tracked{signature, inputs};
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const LeafKind kind = signature.slots[i].kind;
      if (kind == LeafKind::in_place && options_.rollback) {
        state_.memory.watch(inputs[i], true, [&] { return signature.name(i); });
      }
      recorder->add_input(inputs[i], kind, i);
    }

    const auto undo = finally([&] { state_.restore(); });
    if (vary_state) state_.memory.vary([&](Range range) { return is_read(last_->record, range); });
    auto result = std::make_shared<Run>();
    std::optional<Error> failure;
    state_.generators.rewind();
    try {
      const auto allocations = context_->report_allocations(*recorder);
      const auto swap = state_.swap_default(state_, *recorder);
      state_.begin_gap();
      const RecordingScope scope{recorder};
      result->outputs = body_->run(inputs, signature.extents);
      result->output_signature =
          accept_outputs(result->outputs, body_->output_paths, context_->device());
      recorder->add_outputs(result->outputs);
    } catch (...) {
      failure = current_error(Errc::body_threw, "the body threw");
    }
    if (state_.gaps) state_.gaps->close();
    result->record = recorder->finish();
    views_storage_ |= std::ranges::any_of(result->record.steps, views_storage);
    if (state_.gradients) state_.gradients->end_run(&result->record, failure.has_value());
    state_.reseeds_rnn |= result->record.rnn_dropout_rebuilt;
    const bool reseeded = state_.generators.finish_run();
    synchronize_streams(result->record);
    if (failure) throw Exception{*std::move(failure)};

    require_inputs_intact(signature, inputs);
    observe(*result, example, inputs);
    result->input_effects = tracked.effects();
    for (InputEffect& effect : result->input_effects) {
      if (effect.gradient.defined()) effect.gradient = effect.gradient.clone();
    }
    review(result->record, reseeded);
    result->needs_own_pool =
        result->record.pause || std::ranges::any_of(result->record.buffers, is_leftover);
    return result;
  }

  /// Whether the body has work whose writes no schema tells. Only a capture shows a raw launch, so
  /// there is no answer for a body that cannot be captured yet.
  std::optional<bool> look_for_unseen_work(Example example) {
    const Record& eager = last_->record;
    if (has_foreign_operators(eager)) return true;
    if (on_gpu() && !eager.obstacles.empty() && eager.breaks.empty()) return std::nullopt;
    return context_->has_unseen_work(*this, example);
  }

  void observe(Run& run, Example example, const Tensors& inputs) {
    const at::NoGradGuard no_grad;
    const auto unordered = unordered_storages(run.record);
    const auto note = [&](const c10::StorageImpl* storage) {
      run.unordered.push_back(unordered.contains(storage));
    };
    for (std::size_t i = 0; i < run.outputs.tensors.size(); ++i) {
      at::Tensor& output = run.outputs.tensors[i];
      note(output.storage().unsafeGetStorageImpl());
      if (run.outputs.kinds[i] == LeafKind::in_place) continue;
      const at::Tensor copy =
          empty_at(output.sizes(), compact_strides(output), 0, output.options());
      copy_elements(copy, std::exchange(output, copy));
    }
    // A raw kernel's write to an input shows only in its contents.
    const Tensors pristine = example.copy();
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const bool written =
          example.signature.slots[i].kind == LeafKind::tensor &&
          (was_written(run.record, inputs[i]) || !same_bits(pristine[i], inputs[i]));
      note(inputs[i].storage().unsafeGetStorageImpl());
      run.inputs.push_back(written ? inputs[i].detach() : at::Tensor{});
    }
    run.state = state_.contents();
    for (std::size_t i = 0; i < run.state.size(); ++i) note(state_.memory.storage(i));
    run.draws = state_.generators.draws();
    if (!body_->gradients) return;
    run.gradients = std::exchange(*body_->gradients, {});
    for (const GradientUse& use :
         state_.gradients ? state_.gradients->uses() : std::vector<GradientUse>{})
      run.gradients.push_back(use.replaces ? use.end : at::Tensor{});
  }

  /// Adds the obstacles that show once a run is over, and notes what outlived it.
  void review(Record& record, bool reseeded) {
    for (Obstacle& obstacle : obstacles_after(record, context_->device())) {
      record.obstacles.push_back(std::move(obstacle));
    }
    if (reseeded) {
      record.obstacles.push_back({Errc::host_value_changes, "the body reseeds a generator",
                                  "a replay would not, so seed it before each call instead"});
    }
    for (const Buffer& buffer : record.buffers) {
      const bool gone = buffer.storage.expired();
      if (buffer.origin == Origin::local && !gone) made_.push_back(buffer.storage);
      if (!buffer.clause.empty() && !gone)
        record.obstacles.push_back(escapes_from(buffer.clause, "a variable outside it"));
      // On the CPU no allocator tells a temporary that was made unseen from outside memory.
      if (buffer.origin == Origin::outside && gone && !on_gpu() && !is_among(made_, buffer)) {
        forget_addresses(record, buffer.range);
      }
    }
  }

  /// An effect of the runs that was not, and cannot be, undone.
  [[nodiscard]] std::optional<Error> lasting_state() const {
    if (!options_.rollback) return std::nullopt;
    if (unseen_.missed()) {
      return make_error(Errc::invalid_state, "a raw kernel wrote to ", *unseen_.missed(),
                        " before it could be saved, so it keeps the effect of one call; name it in "
                        "CaptureOptions::state");
    }
    if (skips_first_sum && state_.gradients && state_.gradients->begins_a_sum())
      return make_error(Errc::invalid_state, "the body's first run makes gradients to add to");
    return first_run_effect(first_->record, last_->record, made_);
  }

  std::unique_ptr<CaptureContext> context_;  // First: the copies below are in its memory.
  /// Autograd's threads let go of a gradient only some time after backward has returned, so it
  /// could pass for something that the body left behind.
  BackwardOnThisThread backward_here_;
  Body* body_;
  const CaptureOptions& options_;
  SavedState state_;
  UnseenWrites unseen_{state_.memory, [this] { state_.restore(); }};
  Reference reference_;
  std::shared_ptr<const Run> first_;
  std::shared_ptr<const Run> last_;
  std::vector<WeakStorage> made_;
  std::optional<bool> has_unseen_work_;
  std::size_t runs_ = 0;
  bool first_run_stands_ = false;
  bool tried_gradients_ = false;
  bool views_storage_ = false;
};

}  // namespace reprise::detail
