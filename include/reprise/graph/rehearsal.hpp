#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/core/event.hpp"
#include "reprise/graph/attribution.hpp"
#include "reprise/graph/options.hpp"
#include "reprise/graph/run.hpp"
#include "reprise/graph/signature.hpp"
#include "reprise/graph/workbench.hpp"
#include "reprise/trace/compare.hpp"
#include "reprise/trace/rollback.hpp"

namespace reprise::detail {

/// Runs a body eagerly under the recorder, each time from the same state, and undoes its effects.
class Rehearsal final : private Hooks {
 public:
  Rehearsal(Body& body, c10::Device device, const CaptureOptions& options)
      : bench_(device),
        body_(&body),
        options_(&options),
        rollback_([this](std::size_t bytes, c10::Device on) { return bench_.scratch(bytes, on); }) {
    generators_.enroll(default_generator(device));
    for (std::size_t i = 0; i < options.state.size(); ++i) {
      if (!options.state[i].defined()) {
        raise(Errc::invalid_argument, "`state[", i, "]` of the options is undefined; remove it");
      }
      if (!options.rollback) continue;
      for_each_part(options.state[i], [&](const at::Tensor& part) {
        rollback_.save(part, [&] { return c10::str("`state[", i, "]` of the options"); });
      });
    }
  }

  ~Rehearsal() override {
    if (!reseed_rnn_) return;
    // The state was made from a stand-in's seed, so the next call must make it again.
    quietly([&] {
      at::Generator generator = default_generator(bench_.device());
      const std::scoped_lock lock{process().random, generator.mutex()};
      generator.set_offset(generator.get_offset());
    });
  }

  [[nodiscard]] Body& body() const { return *body_; }
  [[nodiscard]] const CaptureOptions& options() const { return *options_; }
  [[nodiscard]] const Workbench& bench() const { return bench_; }
  [[nodiscard]] const Run& first() const { return *first_; }
  [[nodiscard]] const Run& last() const { return *last_; }
  [[nodiscard]] const Reference& reference() const { return reference_; }

  /// Runs the body until two runs in a row agree, and gives all that stands against capturing it.
  [[gnu::cold]] std::vector<Error> settle(const Signature& signature, const Flat& example) {
    run(signature, example, false);
    std::vector<Error> changes;
    for (std::size_t disagreements = 1;; ++disagreements) {
      const std::shared_ptr<const Run> previous = last_;
      run(signature, example, true);
      changes = differences(previous->record, last_->record, {0, 0});
      if (changes.empty() && !previous->record.rnn_dropout_rebuilt) break;
      reference_.update(reference_.results(), false);
      if (never_settles(disagreements,
                        previous->record.steps.size() == last_->record.steps.size())) {
        break;
      }
    }
    warn_of_rounding();

    std::vector<Error> errors;
    const auto add = [&](const Error& error) {
      if (std::find(errors.begin(), errors.end(), error) == errors.end()) errors.push_back(error);
    };
    for (const Obstacle& obstacle : last_->record.obstacles) add(obstacle.error());
    std::for_each(changes.begin(), changes.end(), add);
    if (const auto error = lasting_state()) {
      first_run_stands_ = errors.empty();
      add(*error);
    }
    return errors;
  }

  void require_settled(const Signature& signature, const Flat& example) {
    if (auto errors = settle(signature, example); !errors.empty()) throw Exception{errors.front()};
  }

  /// One more run. With `repeat`, its inputs are those of the last one. With `vary_state`, what
  /// the body writes has other values at its start.
  [[gnu::cold]] void run(const Signature& signature, const Flat& example, bool repeat,
                         bool vary_state = false) {
    run_once(signature, example, repeat, vary_state);
    // What shows only in the second run was written in the first before it could be saved.
    const bool look = runs_++ < 2 || !repeat || rollback_.suspect();
    if (look && rollback_.find_suspects(repeat) && judge_suspects(signature, example, vary_state)) {
      run_once(signature, example, false, vary_state);
    }
  }

  /// The label of memory that the body reads, if others have changed it since the last question.
  std::optional<std::string> disturbance() {
    auto label = rollback_.find_disturbance();
    return label ? label : std::exchange(disturbed_, std::nullopt);
  }

  /// Outputs, written inputs and written state, labelled.
  [[nodiscard]] std::vector<Observed> results_of(const Run& run, const Signature& signature) const {
    std::vector<Observed> results;
    const Paths paths = body_->output_paths(run.outputs.extents);
    for (std::size_t i = 0; i < run.outputs.tensors.size(); ++i) {
      results.push_back({field_name("output", paths.leaves[i]), run.outputs.tensors[i]});
    }
    for (std::size_t i = 0; i < run.inputs.size(); ++i) {
      results.push_back({signature.name(i), run.inputs[i]});
    }
    for (std::size_t i = 0; i < run.state.size(); ++i) {
      results.push_back({rollback_.label(i), run.state[i]});
    }
    for (std::size_t i = 0; i < run.unordered.size(); ++i) results[i].unordered = run.unordered[i];
    return results;
  }

  [[nodiscard]] std::vector<at::Tensor> state() const {
    bench_.synchronize();  // Some of it may be pinned memory.
    return rollback_.contents();
  }

  /// Puts outside memory back, and waits until that is done.
  void restore() const {
    bench_.synchronize();
    rollback_.restore();
    bench_.synchronize();
  }

  /// Whether the graph can be launched without a trace.
  [[nodiscard]] bool can_undo() const {
    const auto& buffers = last_->record.buffers;
    return options_->rollback || std::none_of(buffers.begin(), buffers.end(), [](auto& buffer) {
             return buffer.written() && buffer.origin >= Origin::in_place;
           });
  }

  /// Where the runs started to draw from `source`.
  Philox start_of(const at::Generator& source) {
    const at::Generator& origin = generators_.enroll(source).origin;
    return {origin.current_seed(), origin.get_offset()};
  }

  /// Turns to swapping the default generator for whole runs, for a body that draws from it outside
  /// any operator. Tells whether that is new.
  bool take_over_default_generator() {
    if (std::exchange(owns_default_, true)) return false;
    RehearsalGenerators::put_back(generators_.enroll(default_generator(bench_.device())));
    return true;
  }

  /// The swap for one run, where `take_over_default_generator` asked for it.
  [[nodiscard]] std::shared_ptr<void> swap_default(Hooks& hooks, Recorder& recorder) const {
    if (!owns_default_) return nullptr;
    recorder.leave_default_generator();
    struct Swap {
      Swap(const at::Generator& source, Hooks& from) : swap(source, from.stand_in_for(source)) {}
      std::scoped_lock<std::recursive_mutex> lock{process().random};
      GeneratorSwap swap;
    };
    return std::make_shared<Swap>(default_generator(bench_.device()), hooks);
  }

#if REPRISE_HAS_CUDA
  /// Runs the body once with the capture stream current and capturing.
  [[gnu::cold]] Captured capture(std::shared_ptr<Pool> pool, const Signature& signature,
                                 const Flat& example, const SessionOptions& options) const {
    // A raw launch on a stream that was not forked runs for real.
    const auto undo = c10::make_scope_exit([&] { quietly([&] { restore(); }); });
    Session session{std::move(pool), signature, example, options};
    session.recorder().renew_accumulators(last_->record, capture_stream());
    // The body may ask a generator for its state before it draws.
    for (const auto& [source, distance] : last_->draws) session.stand_in_for(source);
    Bundled outputs;
    try {
      const auto swap = swap_default(session, session.recorder());
      outputs = body_->run(session.inputs(), signature.extents);
    } catch (const Exception& thrown) {
      throw Exception{session.explain(thrown.error())};
    }
    return session.finish(std::move(outputs), body_->output_paths);
  }
#endif

  /// Whether a capture failed as the body draws from the default generator outside any operator.
  static bool is_raw_draw(const Exception& thrown) {
    return has_any_of(thrown.what(), {"generator not in capture mode"});
  }

  /// Whether the only obstacle is state that the first run made, so that `commit_first_run` gives
  /// exactly the effect of one call.
  [[nodiscard]] bool first_run_stands() const { return first_run_stands_; }

  /// Lets the first run count as a call with `in`.
  Bundled commit_first_run(const Flat& in) {
    const at::NoGradGuard no_grad;
    reseed_rnn_ = false;
    rollback_.apply(first_->state);
    for (std::size_t i = 0; i < first_->inputs.size(); ++i) {
      if (first_->inputs[i].defined()) in.leaves[i].tensor->copy_(first_->inputs[i]);
    }
    for (auto [generator, distance] : first_->draws) reserve(generator, distance);
    return first_->outputs;
  }

 private:
  Hooks& hooks() { return *this; }

  at::Generator stand_in_for(const at::Generator& source) override {
    return generators_.stand_in_for(source);
  }

  void begin_draw(const at::Generator& source) override { generators_.begin_draw(source); }
  void end_draw(const at::Generator& source) override { generators_.end_draw(source); }

  void on_access(const at::Tensor& tensor, const Buffer& buffer, Access how) override {
    if (!options_->rollback || buffer.origin < Origin::in_place) return;
    const auto label = [&] {
      return (buffer.origin == Origin::outside ? "an outside " : "an InPlace ") + buffer.describe();
    };
    if (how >= Access::write) {
      rollback_.save(tensor, label);
    } else if (!tensor.is_cpu() || (how == Access::maybe_write && !on_gpu())) {
      rollback_.watch(tensor, false, label);  // Another thread may be filling a CPU buffer.
    }
  }

  /// A raw launch on the default stream is missing from a graph. To differ from a replay for sure,
  /// a run must have it take effect between the operators around it, whatever the load.
  void begin_step(c10::Stream stream) override { hand_over(default_stream(), stream); }
  std::optional<Obstacle> end_step(Step& /*step*/) override {
    hand_over(current_stream_of(bench_.device()), default_stream());
    return std::nullopt;
  }

  [[nodiscard]] c10::Stream default_stream() const {
    return c10::Stream{c10::Stream::DEFAULT, bench_.device()};
  }

  void hand_over(c10::Stream from, c10::Stream to) const {
    if (options_->verify && from != to && on_gpu())
      or_throw(or_throw(Event::record(from)).wait(to));
  }

#if REPRISE_HAS_CUDA
  /// Otherwise the capture could lend this thread no workspace, and would pay for one more.
  void on_product(const Step& /*step*/) override {
    if (on_gpu()) known_blas_handle() = at::cuda::getCurrentCUDABlasHandle();
  }
#endif

  [[nodiscard]] bool on_gpu() const { return bench_.device().is_cuda(); }

  void run_once(const Signature& signature, const Flat& example, bool repeat, bool vary_state) {
    const Tensors inputs = load_inputs(signature, example, allocate_inputs(signature, example));
    const auto recorder = std::make_shared<Recorder>(bench_.device(), hooks(), false);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const LeafKind kind = signature.slots[i].kind;
      if (kind == LeafKind::in_place && options_->rollback) {
        rollback_.watch(inputs[i], true, [&] { return signature.name(i); });
      }
      recorder->add_input(inputs[i], kind, i);
    }

    const auto undo = c10::make_scope_exit([&] { quietly([&] { restore(); }); });
    if (vary_state) rollback_.vary([&](Range range) { return is_read(last_->record, range); });
    auto result = std::make_shared<Run>();
    std::optional<Error> failure;
    generators_.rewind();
    try {
      const auto allocations = bench_.report_allocations(*recorder);
      const auto swap = swap_default(*this, *recorder);
      hand_over(current_stream_of(bench_.device()), default_stream());
      const RecordingScope scope{recorder};
      result->outputs = body_->run(inputs, signature.extents);
      result->output_signature =
          accept_outputs(result->outputs, body_->output_paths, bench_.device());
      recorder->add_outputs(result->outputs.tensors);
    } catch (...) {
      failure = current_error(Errc::body_threw, "the body threw");
    }
    result->record = recorder->finish();
    reseed_rnn_ = reseed_rnn_ || result->record.rnn_dropout_rebuilt;
    const bool reseeded = generators_.finish_run();
    synchronize_streams(result->record);
    if (failure) throw Exception{*std::move(failure)};

    require_inputs_intact(signature, inputs);
    observe(*result, signature, example, inputs);
    review(result->record, reseeded);
    if (options_->verify) reference_.update(results_of(*result, signature), repeat);
    if (!first_) first_ = result;
    last_ = std::move(result);
  }

  /// Finds out who changed memory that no operator writes: a raw launch of the body's, or another
  /// thread or stream. Nothing is undone unless the body has work that could have done it. Tells
  /// whether that could be decided.
  bool judge_suspects(const Signature& signature, const Flat& example, bool vary_state) {
    if (!launches_unseen_work_) launches_unseen_work_ = look_for_unseen_work(signature, example);
    if (!launches_unseen_work_) return false;
    disturbed_ = rollback_.suspect();
    if (on_gpu()) std::this_thread::sleep_for(std::chrono::milliseconds{20});
    rollback_.acquit(/*changed=*/true);
    if (!rollback_.suspect()) return true;

    if (*launches_unseen_work_) {
      rollback_.put_on_trial();
      const auto end = c10::make_scope_exit([&] {
        quietly([&] {
          if (const auto missed = rollback_.end_trial()) missed_write_ = *missed;
          restore();
        });
      });
      disturbed_.reset();
      run_once(signature, example, false, vary_state);
      return true;
    }
    // What changes with each run, and never in between, is written on a stream that no graph has.
    const VariedCall other{example};
    for (int i = 0; i < 4 && rollback_.suspect(); ++i) {
      run_once(signature, i % 2 == 0 ? other.flat : example, false, vary_state);
      rollback_.acquit(/*changed=*/false);
      if (rollback_.suspect()) std::this_thread::sleep_for(std::chrono::milliseconds{20});
      rollback_.acquit(/*changed=*/true);
    }
    const auto stray = rollback_.suspect();
    if (!stray) return true;
    raise(Errc::replay_mismatch, "each run of the body changes ", *stray,
          ", but the graph would not, and that was not rolled back; launch the raw work that "
          "writes it on the current stream");
  }

  /// Whether the body has work whose writes no schema tells. Only a capture shows a raw launch, so
  /// there is no answer for a body that cannot be captured yet.
  std::optional<bool> look_for_unseen_work([[maybe_unused]] const Signature& signature,
                                           [[maybe_unused]] const Flat& example) {
    const Record& eager = last_->record;
    const auto foreign = [](const Step& step) {
      return !step.barrier.empty() && !step.barrier.starts_with("aten::");
    };
    if (std::any_of(eager.steps.begin(), eager.steps.end(), foreign) || !on_gpu()) return true;
#if REPRISE_HAS_CUDA
    if (!eager.obstacles.empty()) return std::nullopt;
    try {
      return attribute(capture(std::make_shared<Pool>(), signature, example, {})).unattributed > 0;
    } catch (const Exception& thrown) {
      if (is_raw_draw(thrown)) return true;
      throw;
    }
#else
    return std::nullopt;
#endif
  }

  void warn_of_rounding() {
    const auto& rounded = last_->record.rounded_value;
    if (!rounded || std::exchange(body_->warned, true)) return;
    TORCH_WARN("reprise: ", rounded->first, " rounds a Value to ", rounded->second,
               " before it computes, which it does not do to a plain number; compute that step in "
               "float32, as in (x.to(at::kFloat) * value.tensor()).to(x.dtype())");
  }

  void observe(Run& run, const Signature& signature, const Flat& example, const Tensors& inputs) {
    const at::NoGradGuard no_grad;
    const auto unordered = unordered_storages(run.record);
    const auto note = [&](const c10::StorageImpl* storage) {
      run.unordered.push_back(unordered.contains(storage));
    };
    for (std::size_t i = 0; i < run.outputs.tensors.size(); ++i) {
      at::Tensor& output = run.outputs.tensors[i];
      note(output.storage().unsafeGetStorageImpl());
      if (run.outputs.kinds[i] != LeafKind::in_place) output = output.detach().clone();
    }
    // A raw kernel's write to an input shows only in its contents.
    const Tensors pristine = load_inputs(signature, example, allocate_inputs(signature, example));
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const bool written =
          signature.slots[i].kind == LeafKind::tensor &&
          (was_written(run.record, inputs[i]) || !same_bits(pristine[i], inputs[i]));
      note(inputs[i].storage().unsafeGetStorageImpl());
      run.inputs.push_back(written ? inputs[i].detach() : at::Tensor{});
    }
    run.state = state();
    for (std::size_t i = 0; i < run.state.size(); ++i) note(rollback_.storage(i));
    run.draws = generators_.draws();
  }

  /// Adds the obstacles that show once a run is over, and notes what outlived it.
  void review(Record& record, bool reseeded) {
    for (Obstacle& obstacle : obstacles_after(record, bench_.device())) {
      record.obstacles.push_back(std::move(obstacle));
    }
    if (reseeded) {
      record.obstacles.push_back({Errc::host_value_changes, "the body reseeds a generator",
                                  "a replay would not, so seed it before each call instead"});
    }
    for (const Buffer& buffer : record.buffers) {
      const bool gone = buffer.storage.expired();
      if (buffer.origin == Origin::local && !gone) made_.push_back(buffer.storage);
      // On the CPU no allocator tells a temporary that was made unseen from outside memory.
      if (buffer.origin == Origin::outside && gone && !on_gpu() && !is_among(made_, buffer)) {
        forget_addresses(record, buffer.range);
      }
    }
  }

  /// An effect of the runs that was not, and cannot be, undone.
  [[nodiscard]] std::optional<Error> lasting_state() const {
    if (!options_->rollback) return std::nullopt;
    if (!missed_write_.empty()) {
      return make_error(Errc::invalid_state, "a raw kernel wrote to ", missed_write_,
                        " before it could be saved, so it keeps the effect of one call; name it in "
                        "CaptureOptions::state");
    }
    return first_run_effect(first_->record, last_->record, made_);
  }

  Workbench bench_;  // First: the copies below are in its memory.
  /// Autograd's threads let go of a gradient only some time after backward has returned, so it
  /// could pass for something that the body left behind.
  BackwardOnThisThread backward_here_;
  Body* body_;
  const CaptureOptions* options_;
  Rollback rollback_;
  RehearsalGenerators generators_;
  Reference reference_;
  std::shared_ptr<const Run> first_;
  std::shared_ptr<const Run> last_;
  std::vector<WeakStorage> made_;
  std::string missed_write_;
  std::optional<std::string> disturbed_;
  std::optional<bool> launches_unseen_work_;
  bool reseed_rnn_ = false;
  std::size_t runs_ = 0;
  bool owns_default_ = false;
  bool first_run_stands_ = false;
};

}  // namespace reprise::detail
