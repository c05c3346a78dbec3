#pragma once

// Runs a body once, and skips the operators that a graph computes in their place.
//
// The follower is in one of three states. While it *follows* a segment, an operator that matches
// the script is skipped. While it *records*, operators run eagerly and become a new script. Between
// two segments it does neither. Whenever the host needs a result, the follower *settles*: the graph
// of the segment gives the results, or else the skipped operators are caught up on.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "reprise/cuda/backend.hpp"
#include "reprise/script/call_inputs.hpp"
#include "reprise/script/checkpoint.hpp"
#include "reprise/script/cursor.hpp"
#include "reprise/script/guide.hpp"
#include "reprise/script/marks.hpp"
#include "reprise/script/recording.hpp"
#include "reprise/trace/bad_indices.hpp"
#include "reprise/trace/process.hpp"

namespace reprise::detail {

class Follower final : public Interceptor,
                       private PlaceholderOwner,
                       public std::enable_shared_from_this<Follower> {
 public:
  /// `device` is that of the inputs. If they are on the CPU, the first operator on a GPU decides,
  /// unless the graphs are to run `on_cpu`.
  Follower(Guide& guide, c10::Device device, bool on_cpu) : guide_(&guide) {
    if (on_cpu || !device.is_cpu()) enter(device);
  }
  Follower(Follower&&) = delete;
  ~Follower() override { wait_for_looks(); }

  /// Runs `body` exactly once. `slots` and `device` are as for `CallInputs`.
  Bundled run(Body& body, const Flat& in, c10::ArrayRef<std::optional<Slot>> slots,
              c10::Device device) {
    const BackwardOnThisThread backward_here;
    const c10::DebugInfoGuard slot{(process(), interceptor_slot()), shared_from_this()};
    const auto end = c10::make_scope_exit([&] {
      const std::scoped_lock lock{mutex_};
      stop_intercepting();
      cursor_.reset();
      inputs_.reset();
    });
    inputs_.emplace(in, slots, device, static_cast<PlaceholderOwner&>(*this));
    c10::impl::tls_set_dispatch_key_included(recording_key, true);
    Bundled out;
    try {
      out = body.run(inputs_->tensors(), in.extents);
    } catch (...) {
      may_capture_ = false;
      quietly([&] { finish(); });
      throw;
    }
    finish();
    return out;
  }

  void on_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) override {
    if (!is_own_thread()) return run_beside([&] { op.redispatchBoxed(keys, &stack); });
    if (running_) return run_nested(op, keys, stack);
    if (level_ == Level::below_autograd && !is_passive_ && needs_autograd(op, stack)) {
      op.redispatchBoxed(keys.add(below_autograd_key), &stack);
      // Only the host could tell autograd which clauses have run.
      if (clauses_.depth > 0 && at::GradMode::is_enabled()) {
        for_each_tensor_of(stack, [&](const at::Tensor& result) {
          if (result.requires_grad()) require_no_clause();
        });
      }
      return;
    }
    issue(op, stack, [&] { op.redispatchBoxed(keys, &stack); });
  }

  void on_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         Stack& stack) override {
    issue(op, stack, [&] { op.redispatchBoxed(keys, &stack); });
  }

  [[nodiscard]] bool takes(const Routine& routine) const override {
    return is_own_thread() && !running_ && !is_passive_ &&
           !(routine.needs_history && level_ == Level::below_autograd);
  }

  void on_routine(const Routine& routine, Stack& stack) override {
    takes(routine) ? issue(routine, stack, [&] { routine.run(stack); }) : routine.run(stack);
  }

  void on_launch(const Launch& launch, c10::function_ref<void()> enqueue) override {
    if (!is_own_thread()) return run_beside(enqueue);
    if (!running_) settle_skipped(nullptr);
    effects_.works = true;
    effects_.is_risky = effects_.is_risky || !(launch.call || launch.writes_all);
    // A capture could not undo what it writes to memory that it does not name.
    effects_.stays_on_host = effects_.stays_on_host || launch.opaque;
    if (checkpoint != nullptr) {
      const Unrecorded unrecorded;
      for (const at::Tensor& tensor : launch.writes)
        checkpoint->before_use(tensor, Access::write_part);
    }
    enqueue();
  }

  /// The region may do anything, so all that comes before it is launched, and it runs eagerly.
  Bundled on_region(const HostRegion& region, const Tensors& in) override {
    if (!is_own_thread() || running_) return region.run(in);
    const std::scoped_lock lock{mutex_};
    settle();
    guide_->on_break(region_name, BreakCause::region);
    const bool was_passive = std::exchange(is_passive_, true);
    const auto resume = c10::make_scope_exit([&] { is_passive_ = was_passive; });
    return region.run(in);
  }

  std::optional<Bundled> on_loop(LoopRun& run) override {
    if (!takes_flow(run.predicate)) return std::nullopt;
    return as_construct(run, [&](const Construct& loop) { return on_construct(loop); });
  }

  std::optional<Bundled> on_cond(const Cond& cond) override {
    if (!takes_flow(cond.predicate)) return std::nullopt;
    return as_construct(cond, [&](const Construct& choice) { return on_construct(choice); });
  }

  void settle_skipped(const at::Tensor* involving) override {
    if (running_) return;
    const std::scoped_lock lock{mutex_};
    if (catch_up_ != CatchUp::no) return;
    if (involving == nullptr || (cursor_ && cursor_->involves(*involving))) settle();
  }

  void leave() override {
    if (running_) {
      effects_.stays_on_host = true;
    } else {
      const std::scoped_lock lock{mutex_};
      settle();
    }
    if (is_in_backward()) guide_->on_backward();
    guide_->on_unfollowed();
    stop_intercepting();
  }

  /// While this is set, it saves what eager operators change.
  Checkpoint* checkpoint = nullptr;
  /// An operator that makes the host wait is an error.
  bool refuses_waits = false;
  /// Eager operators are kept from failing an assert on the device, which padding could cause.
  bool checks_indices = false;

 private:
  /// A script that is being recorded, with what has been noticed between its operators.
  struct Recording {
    ScriptRecorder recorder;
    GapProbe probe;
    std::vector<std::size_t> waits{};
    std::chrono::duration<double> time{};
    /// Where the latest draw has left its generator.
    std::optional<std::pair<at::Generator, Philox>> drawn{};
  };

  /// The loops and `cond`s that the body is in.
  struct Clauses {
    int depth = 0;
    /// These are as in `leave_clauses`. The body may catch what that throws.
    bool are_left = false;
    bool are_unfit = false;
    /// The host is running the construct whose clauses were recorded from the mark at `open` on.
    bool decides = false;
    std::optional<std::size_t> open{};
  };

  enum class CatchUp : std::uint8_t { no, recorded, unrecorded };

  /// While it lives, this thread's operators are reprise's own.
  struct Aside {
    c10::impl::ForceDispatchKeyGuard keys{
        c10::impl::tls_local_dispatch_key_set().included_.remove(recording_key),
        c10::impl::tls_local_dispatch_key_set().excluded_};
  };

  [[nodiscard]] bool is_own_thread() const { return std::this_thread::get_id() == thread_; }

  [[nodiscard]] bool is_in_backward() const {
    return torch::autograd::get_current_graph_task_id() != outer_backward_;
  }

  [[nodiscard]] c10::Stream current_stream() const {
    return backend_->getStream(stream_->device());
  }

  void enter(c10::Device device) {
    backend_.emplace(device.type());
    if (device.is_cuda() && !device.has_index()) device = backend_->getDevice();
    stream_ = backend_->getStream(device);
    const Aside aside;
    level_ = guide_->begin(device);
  }

  void stop_intercepting() {
    is_passive_ = true;
    has_left = true;
    c10::impl::tls_set_dispatch_key_included(recording_key, false);
  }

  /// The rest of the call is eager. A checkpoint still has to see it.
  void stop_following() {
    settle();
    if (!std::exchange(is_passive_, true)) guide_->on_unfollowed();
    if (checkpoint == nullptr) stop_intercepting();
  }

  void finish() {
    const std::scoped_lock lock{mutex_};
    settle();
    stop_intercepting();
    inputs_->finish();
    if (stream_ && !stream_->device().is_cpu()) order_streams(*stream_, current_stream());
  }

  /// Whether autograd has anything to do for this operator: a history to make, a view to note, or a
  /// version to count.
  static bool needs_autograd(const c10::OperatorHandle& op, const Stack& stack) {
    if (c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView)) return false;
    const auto& parameters = op.schema().arguments();
    bool found = std::ranges::any_of(parameters, [](auto& each) { return each.alias_info(); });
    for_each_tensor_of(c10::ArrayRef<c10::IValue>(stack).slice(stack.size() - parameters.size()),
                       [&](const at::Tensor& tensor) { found = found || tensor.requires_grad(); });
    return found && op.schema().name() != "aten::_has_compatible_shallow_copy_type";
  }

  // Serving an operator of the body.

  /// `run` runs the operator eagerly.
  void issue(const Callee& callee, Stack& stack, c10::function_ref<void()> run) {
    const std::scoped_lock lock{mutex_};
    const std::size_t first = callee.first_argument(stack);
    const bool follows = cursor_ && catch_up_ == CatchUp::no && current_stream() == *stream_;
    const Mismatch mismatch = follows ? cursor_->skip(callee, stack) : Mismatch{};
    if (follows && !mismatch) {
      after_skip(stack, first);
    } else {
      issue_otherwise(callee, stack, first, mismatch, run);
    }
  }

  void after_skip(const Stack& stack, std::size_t first) {
    hold_gradients(stack, first);
    const std::size_t position = cursor_->position();
    if (clauses_.depth > 0 && !cursor_->script().ops[position - 1].is_last) return;
    if (cursor_->script().ops[position - 1].is_last) return interrupt(/*is_last=*/true);
    const Segment* const segment = cursor_->segment().get();
    if (position < segment->earliest_launch || launched_ == segment || cursor_->done() > 0) return;
    launched_ = segment;
    const Aside aside;
    guide_->launch_early(*cursor_, *inputs_);
  }

  void issue_otherwise(const Callee& callee, Stack& stack, std::size_t first, Mismatch mismatch,
                       c10::function_ref<void()> run) {
    const auto arguments = c10::ArrayRef<c10::IValue>(stack).slice(first);
    const OperatorFacts* const facts = callee.op() != nullptr ? &facts_of(*callee.op()) : nullptr;
    if (facts != nullptr && works_on_handles(*facts)) {
      if (involves_any(arguments)) settle();
      make_inputs_real(arguments);
      return facts->transparent ? run() : execute(callee, stack, run);
    }
    const c10::Device where = device_of(arguments);
    if (!stream_ && where.is_cuda() && !is_passive_) {
      enter(where);
      if (level_ == Level::below_autograd && callee.op() != nullptr) return callee.call(stack);
    }
    if (!stream_ || (where.is_cpu() && !stream_->device().is_cpu())) {
      // Only an extension could use the device although no argument is there.
      if (plain_name(callee).empty()) settle_skipped(nullptr);
      return run_passively(callee, stack, run);
    }
    if (clauses_.depth > 0 && cursor_ && catch_up_ == CatchUp::no) {
      if (skip_in_another_segment(callee, stack, mismatch)) return after_skip(stack, first);
      leave_clauses(/*for_good=*/false);
    }
    if (catch_up_ == CatchUp::no && !is_passive_) {
      if (skip_otherwise(callee, stack, mismatch)) return after_skip(stack, first);
      if (!is_passive_ && guide_->is_unskipped(digest(), callee))
        return run_unskipped(callee, stack, run);
      if (!recording_ && !is_passive_ && !guide_->may_record()) stop_following();
    }
    if (is_passive_ || catch_up_ == CatchUp::unrecorded) return run_passively(callee, stack, run);
    make_inputs_real(arguments);
    record(callee, stack, run);
  }

  /// Looks for a segment that has the operator: one that has begun as the present one has, or one
  /// that begins with it. If there is none, the operator is ready to be run.
  bool skip_otherwise(const Callee& callee, Stack& stack, Mismatch mismatch) {
    if (level_ == Level::above_autograd && is_in_backward()) {
      guide_->on_backward();
      stop_following();
      return false;
    }
    keep_to_one_stream();
    if (cursor_) {
      if (skip_in_another_segment(callee, stack, mismatch)) return true;
      if (guide_->is_unskipped(digest(), callee)) return false;
      serve() ? cursor_.reset() : stray();
    }
    if (recording_) close_if_missed(arguments_of(callee, stack));
    return !recording_ && !is_passive_ && start(callee, stack);
  }

  static c10::ArrayRef<c10::IValue> arguments_of(const Callee& callee, const Stack& stack) {
    return c10::ArrayRef<c10::IValue>(stack).slice(callee.first_argument(stack));
  }

  /// The digest of the operators since the last cut.
  [[nodiscard]] std::uint64_t digest() const {
    if (cursor_) return cursor_->digest();
    return recording_ ? recording_->recorder.script().digest() : guide_->seed();
  }

  /// The body orders its streams with events, which the follower does not see. So what has been
  /// skipped is launched now, and the new stream waits for it.
  void keep_to_one_stream() {
    const c10::Stream now = current_stream();
    if (now == *stream_) return;
    const bool was_skipping = cursor_.has_value();
    settle();
    if (was_skipping) order_streams(*stream_, now);
    stream_ = now;
  }

  bool start(const Callee& callee, Stack& stack) {
    const Guide::Segments expected = guide_->expected();
    const auto* const likeliest = std::ranges::find_if(
        expected, [&](const auto& each) { return each->script.ops[0].callee.id() == callee.id(); });
    if (likeliest == expected.end()) return false;
    cursor_.emplace(*likeliest, static_cast<PlaceholderOwner&>(*this));
    launched_ = nullptr;
    const Mismatch mismatch = cursor_->skip(callee, stack);
    if (!mismatch || skip_in_another_segment(callee, stack, mismatch)) return true;
    cursor_.reset();
    return false;
  }

  /// Tries the other segments that have begun as this one has. `mismatch` is with this one.
  bool skip_in_another_segment(const Callee& callee, Stack& stack, Mismatch mismatch) {
    const std::shared_ptr<const Segment> own = cursor_->segment();
    for (std::shared_ptr<const Segment>& other : guide_->expected()) {
      if (other == own || !cursor_->switch_to(std::move(other))) continue;
      if (!cursor_->skip(callee, stack)) return true;
      cursor_->go_back_to(own);
    }
    if (mismatch && !cursor_->is_at_end())
      guide_->on_mismatch(*cursor_, callee, arguments_of(callee, stack), mismatch);
    return false;
  }

  /// For an operator whose host arguments keep changing, or that no graph can hold.
  void run_unskipped(const Callee& callee, Stack& stack, c10::function_ref<void()> run) {
    const auto arguments = arguments_of(callee, stack);
    require_no_clause();
    if (!is_independent(callee, arguments)) settle();
    make_inputs_real(arguments);
    if (recording_) recording_->probe.close();
    execute(callee, stack, run);
    if (recording_) recording_->probe.open(recording_->recorder.script().ops.size() - 1);
    guide_->on_break(callee.name(),
                     effects_.waits_in.empty() ? BreakCause::varies : BreakCause::wait);
  }

  /// Whether the operator can run before the skipped ones. It can if it only makes a view of a real
  /// tensor, or a tensor from what the host has.
  [[nodiscard]] bool is_independent(const Callee& callee,
                                    c10::ArrayRef<c10::IValue> arguments) const {
    const std::string_view name = plain_name(callee);
    const bool is_view = is_any_of(name, {"select", "slice", "narrow", "as_strided"});
    bool found = is_view || is_any_of(name, {"to", "_to_copy", "arange", "full", "scalar_tensor"});
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        const bool is_outside = recording_ ? !recording_->recorder.has_made(tensor)
                                           : Placeholder::pending(tensor, *this) == nullptr;
        found =
            found && (is_view ? i == 0 && is_outside : is_host_value(tensor, stream_->device()));
      });
    }
    return found;
  }

  [[nodiscard]] bool involves_any(c10::ArrayRef<c10::IValue> arguments) const {
    bool found = false;
    for_each_tensor_of(arguments, [&](const at::Tensor& tensor) {
      found = found || Placeholder::pending(tensor, *this) != nullptr ||
              (cursor_ && cursor_->involves(tensor)) ||
              (recording_ && recording_->recorder.knows(tensor));
    });
    return found;
  }

  void make_inputs_real(c10::ArrayRef<c10::IValue> arguments) {
    for_each_tensor_of(arguments, [&](const at::Tensor& tensor) {
      Placeholder* const pending = Placeholder::pending(tensor, *this);
      if (pending != nullptr && CallInputs::is_input(*pending)) make_input_real(*pending);
    });
  }

  void make_input_real(Placeholder& input) {
    if (recording_) recording_->probe.close();
    Modes::plain(/*grad=*/false).run([&] { inputs_->make_real(input); });
  }

  /// Autograd adds a gradient in place if nobody else holds it, and looks at its storage to find
  /// that out. So the follower holds each gradient too, whether it follows or records.
  void hold_gradients(const Stack& stack, std::size_t first) {
    if (level_ == Level::above_autograd || !is_in_backward()) return;
    for_each_tensor_of(c10::ArrayRef<c10::IValue>(stack).slice(first),
                       [&](const at::Tensor& result) {
                         gradients_.try_emplace(result.unsafeGetTensorImpl(), result);
                       });
  }

  void release_gradients() {
    if (!is_in_backward()) return gradients_.clear();
    while (std::erase_if(gradients_, [](auto& each) { return each.second.use_count() == 1; }) > 0) {
    }
  }

  // Running operators eagerly.

  /// For an operator that no script is to have, and that needs no skipped one.
  void run_passively(const Callee& callee, Stack& stack, c10::function_ref<void()> run) {
    make_inputs_real(arguments_of(callee, stack));
    if (checkpoint != nullptr) return execute(callee, stack, run);
    const Unrecorded unrecorded;
    run();
  }

  /// Runs an operator, and notes its `effects_` and the memory that it has allocated.
  void execute(const Callee& callee, Stack& stack, c10::function_ref<void()> run) {
    const std::size_t first = callee.first_argument(stack);
    const auto for_each_storage = [&](c10::function_ref<void(const c10::Storage&)> visit) {
      for_each_tensor_of(c10::ArrayRef<c10::IValue>(stack).slice(first), [&](const at::Tensor& x) {
        if (const c10::Storage& storage = x.unsafeGetTensorImpl()->unsafe_storage()) visit(storage);
      });
    };
    c10::SmallVector<const c10::StorageImpl*, 8> given;
    for_each_storage([&](const c10::Storage& x) { given.push_back(x.unsafeGetStorageImpl()); });
    effects_ = {};
    {
      running_ = true;
      const auto done = c10::make_scope_exit([&] { running_ = false; });
      callee.op() != nullptr ? watch(*callee.op(), stack, run) : run();
    }
    for_each_storage([&](const c10::Storage& storage) {
      if (std::ranges::count(given, storage.unsafeGetStorageImpl()) == 0)
        fresh_.push_back(storage.getWeakStorageImpl());
    });
    if (catch_up_ != CatchUp::no) return;
    hold_gradients(stack, first);
    release_gradients();
  }

  void run_nested(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) {
    watch(op, stack, [&] { op.redispatchBoxed(keys, &stack); });
  }

  void watch(const c10::OperatorHandle& op, Stack& stack, c10::function_ref<void()> run) {
    const OperatorFacts& facts = facts_of(op);
    const std::size_t first = stack.size() - facts.parameters.size();
    const auto top = [&] { return c10::ArrayRef<c10::IValue>(stack).slice(first); };
    if (stream_) effects_.note(facts, top(), stream_->device());
    if (refuses_waits && !is_passive_ && !clauses_.decides && !effects_.waits_in.empty()) {
      Obstacle wait = refused_break(sync_obstacle(effects_.waits_in));
      wait.site = CallSite::here();
      throw Refusal{std::move(wait)};
    }
    if (checkpoint != nullptr) before_change(facts, std::span{stack}.subspan(first));
    run();
    if (checkpoint != nullptr) checkpoint->after(facts, top());
  }

  void before_change(const OperatorFacts& facts, std::span<c10::IValue> given) {
    const c10::ArrayRef<c10::IValue> arguments(given.data(), given.size());
    c10::Device where = device_of(arguments);
    if (where.is_cuda() && stream_) where = stream_->device();
    Modes::plain(/*grad=*/false).run([&] {
      const bool is_checked = checks_indices || clauses_.depth > 0;
      const auto fault = is_checked ? bad_argument(facts, arguments) : std::nullopt;
      if (fault && clauses_.depth > 0) make_harmless(facts, given);
      if (fault && clauses_.depth == 0) {
        raise(Errc::invalid_argument, "in a padded call, ", facts.name, " is given ", *fault,
              ", which would fail an assert on the device; give that field a valid pad in "
              "Buckets::pads");
      }
      checkpoint->before(facts, arguments, where);
    });
  }

  /// For an operator of another thread, which has inherited this follower.
  void run_beside(c10::function_ref<void()> run) {
    settle_skipped(nullptr);
    run();
  }

  // Recording.

  void record(const Callee& callee, Stack& stack, c10::function_ref<void()> run) {
    const std::size_t first = callee.first_argument(stack);
    const auto top = [&] { return c10::ArrayRef<c10::IValue>(stack).slice(first); };
    if (recording_) recording_->probe.close();
    if (!can_be_recorded(top(), stream_->device()) || takes_host_input(top())) {
      require_no_clause();
      if (!is_independent(callee, top())) close_recording();
      execute(callee, stack, run);
      if (recording_) recording_->probe.open(recording_->recorder.script().ops.size() - 1);
      return guide_->on_break(callee.name(),
                              effects_.waits_in.empty() ? BreakCause::unfit : BreakCause::wait);
    }
    if (!recording_) open_recording();
    ScriptRecorder& recorder = recording_->recorder;
    const std::size_t index = recorder.script().ops.size();
    // An operator that begins a recording is mostly a break, which has nothing to do with padding.
    if (clauses_.depth == 0 &&
        (index > 0 || callee.op() == nullptr || callee.op()->schema().is_mutable()))
      checkpoint = guide_->before_new_work();

    Op op = recorder.begin(callee, top(), [&](const at::Tensor& x) { return arrival_of(x); });
    bool may_have_waited = false;
    try {
      const auto work = [&] {
        const auto begun = std::chrono::steady_clock::now();
        execute(callee, stack, run);
        recording_->time += std::chrono::steady_clock::now() - begun;
      };
      const bool is_extension = callee.op() != nullptr && plain_name(callee).empty();
      is_extension ? void(may_have_waited = recording_->probe.may_wait(work)) : work();
    } catch (...) {
      recorder.discard(clauses_.open.value_or(index));
      if (clauses_.depth == 0) close_recording();
      throw;
    }
    if (callee.routine() != nullptr && callee.routine()->is_mark()) effects_ = {.works = true};
    if (!has_left && recorder.can_add(op, effects_, top()) && continues_draws() &&
        has_whole_history(callee)) {
      recorder.add(std::move(op), effects_, top());
      if (may_have_waited) recording_->waits.push_back(index);
      if (catch_up_ == CatchUp::no) recording_->probe.open(index);
      return;
    }
    recorder.discard(clauses_.open.value_or(index));
    close_recording();
    guide_->on_break(callee.name(),
                     effects_.waits_in.empty() ? BreakCause::unfit : BreakCause::wait);
  }

  /// An input on the CPU has other values in each call, so it is no constant.
  [[nodiscard]] bool takes_host_input(c10::ArrayRef<c10::IValue> arguments) const {
    bool found = false;
    for_each_tensor_of(arguments, [&](const at::Tensor& tensor) {
      found = found || (is_host_value(tensor, stream_->device()) && tensor.dim() > 0 &&
                        inputs_->holds(tensor));
    });
    return found;
  }

  /// A graph draws from one stretch of each generator.
  bool continues_draws() {
    if (!effects_.generator.defined()) return true;
    auto& drawn = recording_->drawn;
    const Philox end = position_of(effects_.generator);
    if (end == effects_.start) return true;
    // Only the device would know how far a clause moves the generator.
    if (clauses_.depth > 0) return false;
    const bool continues =
        !drawn || drawn->first != effects_.generator || drawn->second == effects_.start;
    drawn = {effects_.generator, end};
    return continues;
  }

  /// A routine can run backward in a graph only if all of the history was made in its script.
  bool has_whole_history(const Callee& callee) {
    if (callee.routine() == nullptr || !callee.routine()->needs_history) return true;
    if (std::ranges::none_of(recording_->recorder.script().tensors, &ScriptTensor::has_history))
      return true;
    guide_->on_backward();
    return false;
  }

  Arrival arrival_of(const at::Tensor& tensor) {
    using enum ScriptTensor::Role;
    if (const std::optional<std::size_t> input = inputs_->position_of(tensor))
      return {inputs_->is_in_place(*input) ? placed : moving, input};
    const c10::StorageImpl* const storage = tensor.storage().unsafeGetStorageImpl();
    for (WeakStorage& each : std::exchange(fresh_, {}))
      known_fresh_.try_emplace(each._unsafe_get_target(), std::move(each));
    return {known_fresh_.contains(storage) || inputs_->holds(tensor) ? moving : fixed};
  }

  void open_recording() {
    recording_.emplace(
        ScriptRecorder{{level_, stream_->device(), process_settings(), guide_->seed()}},
        GapProbe{*stream_});
  }

  void close_if_missed(c10::ArrayRef<c10::IValue> arguments) {
    const ScriptRecorder& recorder = recording_->recorder;
    if (recorder.has_missed(arguments) || process_settings() != recorder.script().settings)
      close_recording();
  }

  void close_recording() {
    if (!recording_) return;
    require_no_clause();
    Recording ended = std::move(*recording_);
    recording_.reset();
    const std::size_t size = ended.recorder.script().ops.size();
    if (size == 0) return;
    // The next call has to launch these operators before the body changes the settings.
    if (process_settings() != ended.recorder.script().settings) ended.recorder.end_after(size - 1);
    const Aside aside;
    guide_->on_recorded(std::move(ended.recorder).finish(),
                        {ended.probe.suspects(), std::move(ended.waits)}, ended.time.count());
  }

  // Loops and branches. The device decides which clauses run, so the follower goes through each of
  // them once. Where a graph cannot hold them, it leaves the construct to the host.

  [[nodiscard]] bool takes_flow(const at::Tensor& predicate) const {
    return is_own_thread() && !running_ && !is_passive_ && catch_up_ != CatchUp::unrecorded &&
           stream_ && predicate.device() == stream_->device();
  }

  /// Unwinds the clauses that the body is in. With `for_good`, no later call tries them again.
  [[noreturn]] void leave_clauses(bool for_good) {
    clauses_.are_left = true;
    clauses_.are_unfit = clauses_.are_unfit || for_good;
    raise(Errc::invalid_state, "reprise has to run this clause again, with the host deciding");
  }

  /// Call this before anything that would end a script.
  void require_no_clause() {
    if (clauses_.depth > 0) leave_clauses(/*for_good=*/true);
  }

  std::optional<Bundled> on_construct(const Construct& construct) {
    const std::scoped_lock lock{mutex_};
    const bool is_following = catch_up_ == CatchUp::no && cursor_;
    if (clauses_.depth > 0)
      return bundle_in(is_following ? skip_clauses(construct, false) : record_clauses(construct));

    const auto leave = c10::make_scope_exit([&] { clauses_ = {}; });
    if (catch_up_ == CatchUp::no) {
      if (guide_->is_unskipped(digest(), *construct.mark)) return std::nullopt;
      if (std::optional<Bundled> result = follow_construct(construct)) return result;
      if (is_passive_ || guide_->is_unskipped(digest(), *construct.mark)) return std::nullopt;
      if (!recording_ && !guide_->may_record()) return std::nullopt;
    }
    return record_construct(construct);
  }

  /// Gives nothing if the script does not have this construct. Then no operator of it is skipped.
  std::optional<Bundled> follow_construct(const Construct& construct) {
    Stack head = construct.head;
    const bool follows = cursor_ && current_stream() == *stream_;
    const Mismatch mismatch = follows ? cursor_->skip(*construct.mark, head) : Mismatch{};
    if ((!follows || mismatch) && !skip_otherwise(*construct.mark, head, mismatch))
      return std::nullopt;

    const std::size_t open = cursor_->position() - 1;
    std::optional<Bundled> result;
    quietly([&] { result = bundle_in(skip_clauses(construct, true, std::move(head))); });
    clauses_.depth = 0;
    if (result && !cursor_->holds_any(open, cursor_->position() - 1)) {
      after_skip({}, 0);
      return result;
    }
    if (result || clauses_.are_unfit) {
      guide_->never_skip(cursor_->script().digest_of_first(open), *construct.mark);
      guide_->on_cut(*cursor_->segment(), /*wrong=*/false);
    }
    result.reset();
    clauses_ = {};
    cursor_->rewind(open);
    stray();
    return std::nullopt;
  }

  /// If the first mark `is_skipped` already, `stack` has what that has given.
  Stack skip_clauses(const Construct& construct, bool is_skipped, Stack stack = {}) {
    const auto pass = [&](const Routine& mark, Stack given) {
      if (clauses_.are_left) leave_clauses(/*for_good=*/false);
      issue(mark, given, [] {});
      return given;
    };
    ++clauses_.depth;
    if (!is_skipped) stack = pass(*construct.mark, construct.head);
    stack = pass(middle_mark, construct.first(std::move(stack)));
    stack = construct.second(std::move(stack));
    if (clauses_.are_left || cursor_->skip(end_mark, stack)) leave_clauses(/*for_good=*/false);
    --clauses_.depth;
    return stack;
  }

  /// Records each clause by a run that is undone, and then runs the construct for real.
  std::optional<Bundled> record_construct(const Construct& construct) {
    if (!recording_) open_recording();
    ScriptRecorder& recorder = recording_->recorder;
    const std::size_t open = recorder.script().ops.size();
    const std::uint64_t before = recorder.script().digest();
    make_inputs_real(construct.head);

    Checkpoint in_vain;
    checkpoint = &in_vain;
    std::optional<Stack> last;
    quietly([&] {
      last = record_in_vain(construct);
      if (!construct.is_loop()) return;
      // A step that keeps state on the host is not the same in each iteration.
      const Script first = recorder.script();
      last.reset();
      recorder.discard(open);
      last = record_in_vain(construct);
      clauses_.are_unfit = !is_repeated(first, recorder.script());
    });
    clauses_.depth = 0;
    recording_->probe.close();
    Modes::plain(/*grad=*/false).run([&] { in_vain.restore(); });
    checkpoint = guide_->before_new_work();
    if (!last || clauses_.are_left || clauses_.are_unfit) {
      recorder.discard(open);
      guide_->never_skip(before, *construct.mark);
      if (open == 0) recording_.reset();
      return std::nullopt;
    }

    clauses_.decides = true;
    clauses_.open = open;
    record(end_mark, *last, [&] { *last = construct.copies_of(construct.run()); });
    if (recording_) recorder.end_construct(open);
    return bundle_in(*std::move(last));
  }

  /// Records all but the last mark, and gives the arguments for that.
  Stack record_in_vain(const Construct& construct) {
    const auto pass = [&](const Routine& mark, Stack given) {
      make_inputs_real(given);
      record(mark, given, [&] { construct.pass(mark, given); });
      return given;
    };
    ++clauses_.depth;
    Stack stack = pass(middle_mark, construct.first(pass(*construct.mark, construct.head)));
    stack = construct.second(std::move(stack));
    make_inputs_real(stack);
    --clauses_.depth;
    return stack;
  }

  /// For a construct inside a clause. That runs in vain, so any results will do.
  Stack record_clauses(const Construct& construct) {
    const std::size_t open = recording_->recorder.script().ops.size();
    Stack stack = record_in_vain(construct);
    record(end_mark, stack, [&] { construct.pass(end_mark, stack); });
    recording_->recorder.end_construct(open);
    return stack;
  }

  static bool is_repeated(const Script& a, const Script& b) {
    const auto same_tensor = [](const ScriptTensor& x, const ScriptTensor& y) {
      return x.handle == y.handle && x.address == y.address;
    };
    return a.digest() == b.digest() && std::ranges::equal(a.tensors, b.tensors, same_tensor) &&
           std::ranges::equal(a.numbers, b.numbers, {}, &ScriptNumber::bits, &ScriptNumber::bits);
  }

  // Making placeholders real.

  /// Leaves no operator skipped, and no segment under way.
  void settle() {
    require_no_clause();
    if (cursor_ && !serve()) return stray(), close_recording();
    cursor_.reset();
    close_recording();
  }

  /// The body has left the script for good. Its operators so far begin a new one.
  void stray() {
    const bool records = catch_up_anew();
    cursor_.reset();
    if (!records) stop_following();
  }

  /// The host needs results, but the body may well go on with the operators that the script has.
  /// If so they are skipped too, which shows at once where else the script has to be cut. With
  /// `is_last`, later calls have to stop here although nothing shows that they should.
  void interrupt(bool is_last) {
    require_no_clause();
    if (!cursor_ || serve()) {
      cursor_.reset();
      return close_recording();
    }
    if (!is_own_thread()) {
      // This thread's operators are not recorded, so later calls have to stop here by themselves.
      guide_->end_after(*cursor_->segment(), cursor_->position() - 1);
    } else if (cursor_->done() == 0) {
      guide_->on_cut(*cursor_->segment(), /*wrong=*/false);
    }
    const bool records = catch_up_anew();
    if (is_last && recording_)
      recording_->recorder.end_after(recording_->recorder.script().ops.size() - 1);
    close_recording();
    if (cursor_->is_at_end() || !records) cursor_.reset();
    if (!records) stop_following();
  }

  /// Ends the segment, if the operators so far are a whole one. False if they are not.
  bool serve() {
    release_gradients();
    if (cursor_->done() > 0 || (!cursor_->is_at_end() && !end_in_another_segment())) return false;
    const Needs needs = cursor_->needs();
    bool served = false;
    while_settling(CatchUp::unrecorded, [&] {
      const Aside aside;
      std::optional<GraphResults> results =
          guide_->launch(*cursor_, *inputs_, needs, may_capture_ && is_own_thread());
      if (!results) return;
      for (const at::Tensor& result : results->tensors)
        fresh_.push_back(result.storage().getWeakStorageImpl());
      cursor_->fulfil(needs, results->ids, std::move(results->tensors));
      served = true;
    });
    if (!served) catch_up(CatchUp::unrecorded);
    guide_->on_followed(cursor_->segment(), served);
    return true;
  }

  bool end_in_another_segment() {
    return std::ranges::any_of(guide_->expected(), [&](const auto& other) {
      return other->script.ops.size() == cursor_->position() && cursor_->switch_to(other);
    });
  }

  /// Catches up after a difference. Tells whether it has recorded that as the start of a new
  /// script.
  bool catch_up_anew() {
    if (cursor_->done() == cursor_->position()) return true;
    guide_->on_difference();
    checkpoint = guide_->before_new_work();
    const bool records = guide_->may_record();
    catch_up(records ? CatchUp::recorded : CatchUp::unrecorded);
    return records;
  }

  /// Runs the skipped operators.
  void catch_up(CatchUp how) {
    const std::shared_ptr<const Segment> segment = cursor_->segment();
    const auto skipped =
        std::span{segment->script.ops}.first(cursor_->position()).subspan(cursor_->done());
    const bool is_exact = process_settings() == segment->script.settings ||
                          std::ranges::none_of(skipped, &Op::reads_settings);
    while_settling(how, [&] {
      std::optional<Aside> unwatched;
      if (how == CatchUp::unrecorded && checkpoint == nullptr) unwatched.emplace();
      cursor_->catch_up([&](const at::Tensor& real, const at::Tensor& heir) {
        if (recording_) recording_->recorder.rename(real, heir);
        fresh_.push_back(heir.storage().getWeakStorageImpl());
      });
    });
    if (is_exact) return;
    guide_->on_cut(*segment, /*wrong=*/true);
    cursor_.reset();
    recording_.reset();
    raise(Errc::host_value_changes,
          "a setting of libtorch, such as TF32, was changed in the middle of a call for the first "
          "time, so the operators before that point have run with the new setting; repeat the "
          "call, or change the setting between calls");
  }

  /// Runs `work`, which makes placeholders real. If it throws, they stay without memory.
  void while_settling(CatchUp how, c10::function_ref<void()> work) {
    const c10::StreamGuard on_stream{*stream_};
    const Cursor::FlagsAsGiven flags{*cursor_};
    catch_up_ = how;
    const auto done = c10::make_scope_exit([&] { catch_up_ = CatchUp::no; });
    try {
      work();
    } catch (...) {
      cursor_.reset();
      throw;
    }
  }

  void on_look(Placeholder* tensor) override {
    const std::scoped_lock lock{mutex_};
    if (tensor != nullptr && !tensor->is_pending()) return;
    std::vector<at::Tensor> trapped;
    if (cursor_ && tensor == nullptr)
      cursor_->for_each_pending([&](Placeholder&, const at::Tensor& x) { trapped.push_back(x); });
    if (catch_up_ == CatchUp::no && !running_ && !has_left) {
      interrupt(/*is_last=*/false);
      guide_->on_break("the body", BreakCause::look);
    }
    if (tensor != nullptr && tensor->is_pending() && CallInputs::is_input(*tensor))
      make_input_real(*tensor);
    for (const at::Tensor& each : trapped)
      static_cast<Placeholder*>(each.unsafeGetTensorImpl())->answer_trap(each);
  }

  bool on_twin(Placeholder& twin) override {
    const std::scoped_lock lock{mutex_};
    if (level_ == Level::above_autograd || CallInputs::is_input(twin) || !cursor_) return false;
    cursor_->add_twin(twin);
    return true;
  }

  std::shared_ptr<PlaceholderOwner> share() override { return {weak_from_this().lock(), this}; }

  Guide* guide_;
  std::thread::id thread_ = std::this_thread::get_id();
  /// The backward pass that the call itself was made in, if any.
  int outer_backward_ = torch::autograd::get_current_graph_task_id();
  /// Other threads may look at placeholders, and so make the follower settle.
  std::recursive_mutex mutex_;
  std::optional<CallInputs> inputs_;

  /// These are set once the device is known.
  std::optional<c10::impl::VirtualGuardImpl> backend_;
  std::optional<c10::Stream> stream_;
  Level level_ = Level::above_autograd;

  /// Only a catch-up has both.
  std::optional<Cursor> cursor_;
  std::optional<Recording> recording_;

  /// An operator is running eagerly, and those that arrive are the ones that it calls.
  std::atomic<bool> running_ = false;
  Effects effects_;
  CatchUp catch_up_ = CatchUp::no;
  Clauses clauses_;
  /// The segment whose graph has had its chance to be launched early.
  const Segment* launched_ = nullptr;
  /// Operators are neither skipped nor recorded.
  bool is_passive_ = false;
  bool may_capture_ = true;

  /// The storages that this call has made. They are sorted into the map only for a recording.
  std::vector<WeakStorage> fresh_;
  std::unordered_map<const c10::StorageImpl*, WeakStorage> known_fresh_;
  std::unordered_map<const c10::TensorImpl*, at::Tensor> gradients_;
};

}  // namespace reprise::detail
