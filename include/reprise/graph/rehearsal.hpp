#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/graph/options.hpp"
#include "reprise/graph/signature.hpp"
#include "reprise/graph/workbench.hpp"
#include "reprise/trace/compare.hpp"
#include "reprise/trace/rollback.hpp"

namespace reprise::detail {

/// One eager run, and what it left before that was undone.
struct Run {
  Record record;
  Bundled outputs;
  std::optional<Signature> output_signature;
  /// The copied inputs that it wrote to; the others are undefined.
  Tensors inputs;
  std::vector<at::Tensor> state;
  std::vector<std::pair<at::Generator, std::uint64_t>> draws;
};

/// Runs a body eagerly under the recorder, each time from the same state, and undoes its effects.
class Rehearsal final : private Hooks {
 public:
  /// A body that has not settled by then never will. TorchScript's executor has needed five runs.
  static constexpr std::size_t max_runs = 8;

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
      keep(options.state[i], c10::str("`state[", i, "]` of the options"));
    }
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
    for (std::size_t runs = 2; runs <= max_runs; ++runs) {
      const std::shared_ptr<const Run> previous = last_;
      run(signature, example, true);
      changes = differences(previous->record, last_->record);
      if (changes.empty()) break;
      reference_.update(reference_.results(), false);
      // The first run may set things up, and later ones may be optimized into other operators.
      const bool hopeless = previous->record.steps.size() == last_->record.steps.size();
      if (runs >= 4 && hopeless) break;
    }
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

  /// One more run. With `repeat`, its inputs are those of the last one.
  [[gnu::cold]] void run(const Signature& signature, const Flat& example, bool repeat) {
    const Tensors inputs = load_inputs(signature, example, allocate_inputs(signature, example));
    const auto recorder = std::make_shared<Recorder>(bench_.device(), hooks(), false);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const bool in_place = signature.slots[i].kind == LeafKind::in_place;
      if (in_place) keep(inputs[i], signature.name(i));
      recorder->add_input(inputs[i], in_place ? Origin::in_place : Origin::input, i);
    }

    auto result = std::make_shared<Run>();
    std::optional<Error> failure;
    generators_.rewind();
    try {
      const auto allocations = bench_.report_allocations(*recorder);
      const auto swap = swap_default(*this, *recorder);
      const RecordingScope scope{recorder};
      result->outputs = body_->run(inputs, signature.extents);
      result->output_signature =
          accept_outputs(result->outputs, body_->output_paths, bench_.device());
      recorder->add_outputs(result->outputs.tensors);
    } catch (...) {
      failure = current_error(Errc::body_threw, "the body threw");
    }
    result->record = recorder->finish();
    const bool reseeded = generators_.finish_run();

    const auto undo = c10::make_scope_exit([&] { quietly([&] { restore(); }); });
    for (const c10::Stream stream : result->record.streams) {
      if (stream.device().is_cuda()) stream.synchronize();
    }
    if (runs_++ < 2 || !repeat) {
      // What shows only in the second run was written in the first before it could be saved.
      auto unseen = rollback_.find_unseen_writes();
      if (repeat && !unseen.empty()) missed_write_ = unseen.front();
    }
    if (failure) throw Exception{*std::move(failure)};
    require_inputs_intact(signature, inputs);
    observe(*result, signature, example, inputs);
    review(result->record, reseeded);
    if (options_->verify) reference_.update(results_of(*result, signature), repeat);
    if (!first_) first_ = result;
    last_ = std::move(result);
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

  /// Whether the only obstacle is state that the first run made, so that `commit_first_run` gives
  /// exactly the effect of one call.
  [[nodiscard]] bool first_run_stands() const { return first_run_stands_; }

  /// Lets the first run count as a call with `in`.
  Bundled commit_first_run(const Flat& in) {
    const at::NoGradGuard no_grad;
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

  void on_access(const at::Tensor& tensor, const Buffer& buffer, Access how) override {
    if (!options_->rollback || buffer.origin != Origin::outside) return;
    // Another thread may be filling a CPU buffer that the body only reads.
    if (tensor.is_cpu() && (how == Access::read || (how == Access::maybe_write && on_gpu())))
      return;
    rollback_.save(tensor, how >= Access::write, [&] { return "an outside " + buffer.describe(); });
  }

#if REPRISE_HAS_CUDA
  /// Otherwise the capture could lend this thread no workspace, and would pay for one more.
  void on_product(const Step& /*step*/) override {
    if (on_gpu()) known_blas_handle() = at::cuda::getCurrentCUDABlasHandle();
  }
#endif

  [[nodiscard]] bool on_gpu() const { return bench_.device().is_cuda(); }

  void keep(const at::Tensor& whole, const std::string& label) {
    if (!options_->rollback) return;
    for_each_part(
        whole, [&](const at::Tensor& part) { rollback_.save(part, true, [&] { return label; }); });
  }

  void observe(Run& run, const Signature& signature, const Flat& example, const Tensors& inputs) {
    const at::NoGradGuard no_grad;
    for (std::size_t i = 0; i < run.outputs.tensors.size(); ++i) {
      at::Tensor& output = run.outputs.tensors[i];
      if (run.outputs.kinds[i] != LeafKind::in_place) output = output.detach().clone();
    }
    // A raw kernel's write to an input shows only in its contents.
    const Tensors pristine = load_inputs(signature, example, allocate_inputs(signature, example));
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const bool written = signature.slots[i].kind == LeafKind::tensor &&
                           (was_written(run.record, inputs[i]) ||
                            distance(pristine[i].detach(), inputs[i].detach()).error > 0);
      run.inputs.push_back(written ? inputs[i].detach() : at::Tensor{});
    }
    run.state = state();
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
      if (buffer.origin == Origin::outside && gone && !on_gpu() && !was_made(buffer)) {
        forget_addresses(record, buffer.range);
      }
    }
  }

  [[nodiscard]] bool was_made(const Buffer& buffer) const {
    return std::find(made_.begin(), made_.end(), buffer.storage) != made_.end();
  }

  /// An effect of the runs that was not, and cannot be, undone.
  [[nodiscard]] std::optional<Error> lasting_state() const {
    if (!options_->rollback) return std::nullopt;
    if (!missed_write_.empty()) {
      return make_error(Errc::invalid_state, "a raw kernel wrote to ", missed_write_,
                        " before it could be saved, so it keeps the effect of one call; name it in "
                        "CaptureOptions::state");
    }
    const auto& later = last_->record.buffers;
    for (const Buffer& buffer : later) {
      if (buffer.origin == Origin::outside && buffer.written() && !buffer.scratch &&
          was_made(buffer)) {
        return make_error(
            Errc::invalid_state, "the body's first run made state that ", buffer.writer,
            " then updates (a ", buffer.describe(),
            "); it cannot be rolled back and keeps the values of that run, so make it "
            "before capturing, with one eager call, say, or use reprise::graphed");
      }
    }
    for (const Buffer& buffer : first_->record.buffers) {
      if (buffer.origin != Origin::outside || !buffer.written() || buffer.storage.expired())
        continue;
      const auto again = [&](const Buffer& other) {
        return other.id() == buffer.id() && other.written();
      };
      if (std::any_of(later.begin(), later.end(), again)) continue;
      return make_error(Errc::invalid_state, "only the body's first run calls ", buffer.writer,
                        " on an outside ", buffer.describe(),
                        "; that was rolled back and will not happen again, so do it before "
                        "capturing, or use reprise::graphed");
    }
    return std::nullopt;
  }

  Workbench bench_;  // First: the copies below are in its memory.
  Body* body_;
  const CaptureOptions* options_;
  Rollback rollback_;
  RehearsalGenerators generators_;
  Reference reference_;
  std::shared_ptr<const Run> first_;
  std::shared_ptr<const Run> last_;
  std::vector<WeakStorage> made_;
  std::string missed_write_;
  std::size_t runs_ = 0;
  bool owns_default_ = false;
  bool first_run_stands_ = false;
};

}  // namespace reprise::detail
