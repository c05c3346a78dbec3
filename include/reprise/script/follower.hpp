#pragma once

// Runs a body once, and skips the operators that a graph computes in their place. The follower is
// told of all that the body does, and hands each thing to the call's `Walk` in the right way.

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "reprise/script/construct_walk.hpp"
#include "reprise/script/walk.hpp"

namespace reprise::detail {

class Follower final : public Interceptor, public std::enable_shared_from_this<Follower> {
 public:
  /// `device` is that of the inputs. If they are on the CPU, the first operator on a GPU decides,
  /// unless the graphs are to run `on_cpu`. A `checkpoint` saves what eager operators change.
  Follower(Guide& guide, c10::Device device, bool on_cpu, EagerRunner::Rules rules,
           Checkpoint* checkpoint)
      : walk_(guide, *this) {
    walk_.rules = rules;
    walk_.runner.checkpoint = checkpoint;
    if (on_cpu || !device.is_cpu()) walk_.enter(device);
  }

  /// Runs `body` exactly once. `slots` and `device` are as for `CallInputs`.
  Bundled run(Body& body, const Flat& in, c10::ArrayRef<std::optional<Slot>> slots,
              c10::Device device) {
    const BackwardOnThisThread backward_here;
    const c10::DebugInfoGuard slot{(process(), interceptor_slot()), shared_from_this()};
    const auto end = c10::make_scope_exit([&] {
      const std::scoped_lock lock{walk_.mutex};
      walk_.end();
    });
    const auto finish = [&](bool has_thrown) {
      const std::scoped_lock lock{walk_.mutex};
      walk_.finish(has_thrown);
    };
    const Tensors& inputs = walk_.begin(weak_from_this(), in, slots, device);
    c10::impl::tls_set_dispatch_key_included(recording_key, true);
    Bundled out;
    try {
      out = body.run(inputs, in.extents);
    } catch (...) {
      quietly([&] { finish(/*has_thrown=*/true); });
      if (walk_.runner.refusal) walk_.guide->on_refusal(*walk_.runner.refusal);
      throw;
    }
    finish(/*has_thrown=*/false);
    return out;
  }

  void on_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) override {
    const auto run = [&] { op.redispatchBoxed(keys, &stack); };
    if (!walk_.is_own_thread()) return run_beside(run);
    if (walk_.runner.is_running()) return walk_.runner.watch(op, stack, run);
    if (walk_.level() == Level::above_autograd || walk_.is_passive() || !needs_autograd(op, stack))
      return issue(op, stack, run);

    op.redispatchBoxed(keys.add(below_autograd_key), &stack);
    if (walk_.clauses.depth == 0 || !at::GradMode::is_enabled()) return;
    // Only the host could tell autograd which clauses have run.
    for_each_tensor_of(stack, [&](const at::Tensor& result) {
      if (result.requires_grad()) walk_.clauses.require_none();
    });
  }

  void on_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         Stack& stack) override {
    issue(op, stack, [&] { op.redispatchBoxed(keys, &stack); });
  }

  [[nodiscard]] bool takes(const Routine& routine) const override {
    return is_from_body() && !walk_.is_passive() &&
           !(routine.needs_history && walk_.level() == Level::below_autograd);
  }

  void on_routine(const Routine& routine, Stack& stack) override {
    takes(routine) ? issue(routine, stack, [&] { routine.run(stack); }) : routine.run(stack);
  }

  void on_launch(const Launch& launch, c10::function_ref<void()> enqueue) override {
    if (!walk_.is_own_thread()) return run_beside(enqueue);
    settle_skipped(nullptr);
    walk_.runner.note(launch);
    enqueue();
  }

  /// The region may do anything, so all that comes before it is launched, and it runs eagerly.
  Bundled on_region(const HostRegion& region, const Tensors& in) override {
    if (!is_from_body()) return region(in);
    const std::scoped_lock lock{walk_.mutex};
    walk_.settle();
    walk_.guide->on_break(region_name, BreakCause::region);
    return walk_.passively([&] { return region(in); });
  }

  std::optional<Bundled> on_loop(LoopRun& run) override { return on_construct(run); }
  std::optional<Bundled> on_cond(const Cond& cond) override { return on_construct(cond); }

  void settle_skipped(const at::Tensor* involving) override {
    if (walk_.runner.is_running()) return;
    const std::scoped_lock lock{walk_.mutex};
    if (walk_.catching_up() != Walk::CatchUp::no) return;
    if (involving == nullptr || (walk_.cursor && walk_.cursor->involves(*involving)))
      walk_.settle();
  }

  void leave() override {
    settle_skipped(nullptr);
    if (walk_.is_in_backward()) walk_.guide->on_backward();
    walk_.guide->on_unfollowed();
    walk_.stop_intercepting();
  }

 private:
  /// Whether the body itself is calling, as opposed to one of its operators or another thread.
  [[nodiscard]] bool is_from_body() const {
    return walk_.is_own_thread() && !walk_.runner.is_running();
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

  /// Serves one of the body's operators. `run` runs it eagerly.
  void issue(const Callee& callee, Stack& stack, c10::function_ref<void()> run) {
    const std::scoped_lock lock{walk_.mutex};
    const std::size_t first = callee.first_argument(stack);
    const Mismatch mismatch = walk_.skip(callee, stack);
    if (!mismatch || skip_or_run(callee, stack, mismatch, run))
      walk_.after_skip(c10::ArrayRef<c10::IValue>(stack).slice(first));
  }

  /// For an operator that is not the expected one. Tells whether it was skipped all the same.
  bool skip_or_run(const Callee& callee, Stack& stack, Mismatch mismatch,
                   c10::function_ref<void()> run) {
    if (callee.op() != nullptr && works_on_handles(facts_of(*callee.op())))
      return walk_.run_on_handles(callee, stack, run), false;

    if (walk_.answer_from_host(callee, stack)) return false;

    const c10::Device where = device_of(callee.arguments_in(stack));
    if (!walk_.device() && where.is_cuda() && !walk_.is_passive()) {
      walk_.enter(where);
      if (walk_.level() == Level::below_autograd && callee.op() != nullptr)
        return callee.call(stack), false;
    }
    if (!walk_.device() || (where.is_cpu() && !walk_.device()->is_cpu())) {
      // Only an extension could use the device although no argument is there.
      if (plain_name(callee).empty()) settle_skipped(nullptr);
      return walk_.run_passively(callee, stack, run), false;
    }

    if (walk_.catching_up() == Walk::CatchUp::no && !walk_.is_passive()) {
      if (walk_.skip_otherwise(callee, stack, mismatch)) return true;
      if (!walk_.is_passive() && walk_.guide->is_unskipped(walk_.digest(), callee))
        return walk_.run_between_segments(callee, stack, run, BreakCause::varies), false;
      if (!walk_.recording && !walk_.is_passive() && !walk_.guide->may_record())
        walk_.stop_following();
    }
    may_record() ? walk_.record(callee, stack, run) : walk_.run_passively(callee, stack, run);
    return false;
  }

  [[nodiscard]] bool may_record() const {
    return !walk_.is_passive() && walk_.catching_up() != Walk::CatchUp::unrecorded;
  }

  template <class LoopOrCond>
  std::optional<Bundled> on_construct(LoopOrCond& construct) {
    if (!is_from_body() || !may_record() || construct.predicate.device() != walk_.device())
      return std::nullopt;
    const std::scoped_lock lock{walk_.mutex};
    return as_construct(construct, ConstructWalk{walk_});
  }

  /// For an operator of another thread, which has inherited this follower.
  void run_beside(c10::function_ref<void()> run) {
    settle_skipped(nullptr);
    run();
  }

  Walk walk_;
};

}  // namespace reprise::detail
