#pragma once

// A run that is to become a graph records each clause once, and undoes those that an eager call
// would not have run. A real call records only those that it runs. Either way the further
// iterations of a loop are a part of the step that ends it.

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "reprise/trace/bad_indices.hpp"
#include "reprise/trace/draw_recorder.hpp"
#include "reprise/trace/flow.hpp"

namespace reprise::detail {

/// The part of the `Recorder` that deals with `while_loop` and `cond`.
class FlowRecorder : public DrawRecorder {
 public:
  using DrawRecorder::DrawRecorder;

  std::optional<Bundled> on_loop(LoopRun& run) override {
    if (!is_for_graph(run.predicate)) return std::nullopt;
    Construct loop = begin(loop_name);
    require_on_device(loop, run.layout, run.state);
    at::Tensor count;
    add_mark(loop, Mark::Kind::loop, [&](Frame& frame, Mark& mark) {
      mark.most = run.loop->max_iterations;
      frame.step.arguments.push_back(
          {"max_iterations", static_cast<std::uint64_t>(mark.most), 0, mark.most});
      note(frame, "predicate", run.predicate, Access::read);
      if (!capturing()) return;
      count = at::empty({}, at::device(device_).dtype(at::kLong));
      mark.count = count.mutable_data_ptr<std::int64_t>();
      mark.predicate = run.predicate.const_data_ptr();
    });
    hand_on(loop, run.state, loop.first_step);
    for (const at::Tensor& tensor : run.state.tensors)
      loop.tracked.push_back(!real && loop.history.add(tensor));
    // A second iteration shows what the step keeps on the host. Nested ones need that only once.
    if (iterate(loop, run) && !real && !capturing() && !repeating_) repeat(loop, run);
    if (capturing() && drops_older_tensors(loop)) report(step_drops_tensor());
    return end(loop, [&](Frame& frame, Mark& mark) {
      if (capturing()) {
        touch(frame, run.predicate, Access::read, false);
        mark.predicate = run.predicate.const_data_ptr();
      }
      return capturing() || clauses_.in_vain() ? std::move(run.state)
                                               : finish_loop(loop, run, frame);
    });
  }

  std::optional<Bundled> on_cond(const Cond& cond) override {
    if (!is_for_graph(cond.predicate)) return std::nullopt;
    Construct choice = begin(cond_name);
    add_mark(choice, Mark::Kind::cond, [&](Frame& frame, Mark& mark) {
      note(frame, "predicate", cond.predicate, Access::read);
      mark.predicate = cond.predicate.const_data_ptr();
    });
    bool holds = true;
    if (!capturing()) hook([&] { holds = cond.predicate.item<bool>(); });
    Branches branches;
    add_branch(choice, branches, cond, true, holds);
    add_mark(choice, Mark::Kind::otherwise,
             [&](Frame& /*frame*/, Mark& mark) { mark.only_copies = branches.only_copies; });
    // The results may have got the memory of such a tensor.
    const bool drops = drops_older_tensors(choice);
    add_branch(choice, branches, cond, false, capturing() || !holds);
    return end(choice, [&](Frame& /*frame*/, Mark& mark) {
      mark.only_copies = branches.only_copies && !drops;
      return std::move(branches.result);
    });
  }

 protected:
  /// The frame of the loop whose further iterations this thread is running, or null.
  static Frame* iterating() {
    return current_frame() != nullptr && current_frame()->iterates ? current_frame() : nullptr;
  }

  /// An operator of those, which `work` runs. Only its draws and its lasting writes count.
  void run_again(Frame& frame, const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments,
                 c10::Device where, c10::function_ref<void()> work) {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const Access how = facts.access(i, arguments);
      if (how >= Access::write)
        for_each_tensor(arguments[i], [&](const at::Tensor& x) { write_again(frame, x, how); });
    }
    if (hooks_->inspector != nullptr)
      hook([&] { hooks_->inspector->before(facts, arguments, /*top_level=*/false); });
    with_generators(frame, facts, arguments, where, work);
  }

  void write_again(Frame& frame, const at::Tensor& whole, Access how) {
    for_each_part(whole, [&](const at::Tensor& tensor) {
      if (!known(tensor) && (tensor.is_cpu() || blocks_.find(range_of(tensor).begin))) return;
      touch(frame, tensor, how, false);
      frame.step.writes.clear();
      frame.step.buffers.clear();
    });
  }

  /// Before an operator, so that a clause which is not taken cannot fail on its values.
  void disarm(const OperatorFacts& facts, std::span<c10::IValue> arguments) {
    if (!clauses_.in_vain()) return;
    // Not a hook, whose allocations would pass for outside ones.
    const Unrecorded unrecorded;
    const at::NoGradGuard no_grad;
    if (bad_argument(facts, c10::ArrayRef<c10::IValue>(arguments.data(), arguments.size())))
      make_harmless(facts, arguments);
  }

 private:
  static constexpr std::size_t most_depth = 16;
  /// Copying this much takes as long as entering a branch.
  static constexpr std::size_t cheap_to_copy = std::size_t{4} << 20U;

  /// A loop or a `cond` under way.
  struct Construct {
    std::string_view name;
    std::size_t first_step;
    std::size_t first_buffer;
    FalseHistory history{};
    /// For each tensor of its result, whether an eager call could give that a history.
    std::vector<bool> tracked{};
    /// So could a step to all of them.
    bool gains_history = false;
  };

  struct Branches {
    std::optional<BundleLayout> layout{};
    Bundled result{};
    /// As in `Mark`, for the latest one.
    bool only_copies = false;
  };

  /// Within an operator or a region, and on the host's own numbers, the host decides.
  [[nodiscard]] bool is_for_graph(const at::Tensor& predicate) const {
    return !finished_ && current_frame() == nullptr && predicate.device() == device_;
  }

  Construct begin(std::string_view name) {
    if (clauses_.depth() == most_depth) report(nested_too_deep(name, most_depth));
    return {name, record_.steps.size(), record_.buffers.size()};
  }

  void require_on_device(const Construct& construct, const BundleLayout& layout,
                         const Bundled& bundle) {
    for (std::size_t i = 0; i < layout.size(); ++i) {
      if (bundle.tensors[i].device() != device_)
        return report(flow_on_host(construct.name, layout.name(i), device_));
    }
  }

  void add_mark(const Construct& construct, Mark::Kind kind,
                c10::function_ref<void(Frame&, Mark&)> fill) {
    Frame frame{*this, construct.name};
    frame.step.barrier = construct.name;
    frame.step.marks = true;
    Mark mark{kind};
    fill(frame, mark);
    if (capturing()) {
      start_device_work(frame);
      hook([&] { hooks_->mark(mark); });
    }
    frame.close();
  }

  void add_clause(const Construct& construct, bool taken, c10::function_ref<void()> work) {
    hook([&] { clauses_.enter(construct.name, taken, *hooks_); });
    try {
      work();
    } catch (...) {
      record_.torn = construct.name;
      quietly([&] { hook([&] { clauses_.leave(real); }); });
      throw;
    }
    hook([&] { clauses_.leave(real); });
  }

  /// Records an iteration, unless this is a real call that has none. Tells whether it did.
  bool iterate(Construct& loop, LoopRun& run) {
    bool taken = capturing();
    if (!taken && !clauses_.in_vain()) hook([&] { taken = run.goes_on(); });
    if (real && !taken) return false;
    Bundled next;
    at::Tensor predicate;
    add_clause(loop, taken, [&] {
      next = run.step(real ? std::move(run.state) : lent(loop, run.state, /*copies=*/!capturing()));
      // Any field may come to depend on any other.
      for (const at::Tensor& tensor : next.tensors)
        loop.gains_history |= !real && loop.history.add(tensor);
      hand_over(loop, run.layout, next, capturing() ? &run.state : nullptr);
      if (!real) next = lent(loop, next, /*copies=*/false);
      hand_on(loop, next, loop.first_step);
      predicate = run.ask(next);
    });
    if (!taken) return true;
    if (!capturing()) hand_on(loop, run.state = std::move(next), loop.first_step);
    run.predicate = std::move(predicate);
    ++run.iterations;
    return true;
  }

  void repeat(Construct& loop, LoopRun& run) {
    const Outline first{clauses_.take_back(loop.first_step)};
    repeating_ = true;
    const auto done = c10::make_scope_exit([&] { repeating_ = false; });
    iterate(loop, run);
    const auto start = record_.steps.begin() + static_cast<std::ptrdiff_t>(loop.first_step + 1);
    const std::vector<Error> changes = differences(first, Outline{{start, record_.steps.end()}});
    if (!changes.empty()) report(step_changes(changes.front()));
  }

  /// The further iterations. What they make is not recorded, but if that gets out of the loop it
  /// takes the place of something that is.
  Bundled finish_loop(const Construct& loop, LoopRun& run, Frame& frame) {
    const auto still_held = [&] {
      return std::ranges::count_if(
          std::span{record_.buffers}.subspan(loop.first_buffer),
          [](const Buffer& buffer) { return !buffer.clause.empty() && !buffer.storage.expired(); });
    };
    const at::Tensor predicate = run.predicate;
    const auto before = still_held();
    frame.iterates = true;
    const auto done = c10::make_scope_exit([&] { frame.iterates = false; });
    Bundled result = run.finish();
    if (!real && still_held() < before) report(escapes_from(loop_name, "a variable outside it"));
    return result;
  }

  /// Other handles to the `state`, or to `copies` of it, with the history that a graph has for it.
  Bundled lent(const Construct& loop, Bundled state, bool copies) {
    {
      const Unrecorded unrecorded;
      for (std::size_t i = 0; i < state.tensors.size(); ++i) {
        if (state.kinds[i] == LeafKind::in_place) continue;
        at::Tensor& tensor = state.tensors[i];
        tensor = copies ? tensor.detach().clone() : tensor.detach();
        if (loop.tracked[i]) loop.history.refuse(tensor);
      }
    }
    hand_on(loop, state, loop.first_step);
    return state;
  }

  void add_branch(Construct& choice, Branches& branches, const Cond& cond, bool which, bool taken) {
    if (real && !taken) return;
    add_clause(choice, taken, [&] {
      Bundled result = which ? cond.if_true() : cond.if_false();
      const bool first = !branches.layout;
      if (first) {
        require_on_device(choice, branches.layout.emplace(result_layout(cond, result)), result);
      } else if (const auto difference =
                     branches.layout->difference(result, {"from `if_true`", "from `if_false`"})) {
        report(branches_disagree(*difference));
        branches.layout = result_layout(cond, result);
      }
      const BundleLayout& layout = *branches.layout;
      std::size_t bytes = 0;
      choice.tracked.resize(std::max(layout.size(), choice.tracked.size()));
      for (std::size_t i = 0; i < layout.size(); ++i) {
        if (layout.is_in_place(i)) continue;
        if (!real && choice.history.add(result.tensors[i])) choice.tracked[i] = true;
        bytes += result.tensors[i].nbytes();
      }
      if (capturing())
        hook([&] { branches.only_copies = bytes <= cheap_to_copy && hooks_->is_at_mark(); });
      hand_over(choice, layout, result, capturing() ? &branches.result : nullptr);
      if (taken) branches.result = std::move(result);
    });
  }

  /// The step that ends the user's function. A graph copies its `result` to `buffers`, which it
  /// makes if there are none yet; eager runs have none.
  void hand_over(const Construct& construct, const BundleLayout& layout, Bundled& result,
                 const Bundled* buffers) {
    Frame frame{*this, construct.name};
    for (const at::Tensor& tensor : result.tensors) note(frame, "result", tensor, Access::read);
    if (buffers == nullptr) {
      layout.isolate(result.tensors);
      return frame.close();
    }
    const at::NoGradGuard no_grad;
    Tensors to = buffers->tensors;
    Tensors& from = result.tensors;
    const auto stays = [&](std::size_t i) {
      return layout.is_in_place(i) || (i < to.size() && range_of(from[i]) == range_of(to[i]) &&
                                       layout.has_strides(from[i], i));
    };
    for (std::size_t i = 0; i < layout.size(); ++i) {
      const auto is_overwritten = [&](const at::Tensor& buffer) {
        return range_of(buffer).overlaps(range_of(from[i]));
      };
      if (!stays(i) && std::ranges::any_of(to, is_overwritten)) from[i] = from[i].clone();
    }
    for (std::size_t i = 0; i < layout.size(); ++i) {
      const bool copies = !stays(i);
      if (i == to.size()) to.push_back(copies ? layout.allocate(i) : from[i]);
      if (copies) to[i].copy_(from[i]);
    }
    from = std::move(to);
    frame.close();
  }

  /// Lets later steps use the tensors of `bundle`, which count as the results of that `step`.
  void hand_on(const Construct& construct, const Bundled& bundle, std::size_t step) {
    const std::scoped_lock lock{mutex_};
    for (std::size_t i = 0; i < bundle.tensors.size(); ++i) {
      if (bundle.kinds[i] == LeafKind::in_place) continue;
      Buffer& buffer =
          record_
              .buffers[buffer_index_.enter(bundle.tensors[i], Origin::local, construct.name, step)];
      if (buffer.origin != Origin::local) continue;
      buffer.identity = step;
      buffer.clause = {};
      buffer.constant = buffer.in_vain = false;
    }
  }

  /// The last mark, whose step stands for all that the clauses do to the memory around them.
  Bundled end(const Construct& construct, c10::function_ref<Bundled(Frame&, Mark&)> finish) {
    Bundled result;
    add_mark(construct, Mark::Kind::end, [&](Frame& frame, Mark& mark) {
      result = finish(frame, mark);
      hand_on(construct, result, record_.steps.size());
      const Unrecorded unrecorded;
      for (std::size_t i = 0; i < result.tensors.size(); ++i) {
        at::Tensor& tensor = result.tensors[i];
        if (result.kinds[i] == LeafKind::in_place) continue;
        touch(frame, tensor, Access::write, false);
        if (real) continue;
        tensor = tensor.detach();
        const bool numbers = tensor.is_floating_point() || tensor.is_complex();
        if (construct.tracked[i] || (construct.gains_history && numbers))
          construct.history.refuse(tensor);
      }
      sum_up(construct, construct.first_step, frame.step);
    });
    return result;
  }

  /// Adds to `whole` what the steps from `first` on do to memory from before the `construct`.
  void sum_up(const Construct& construct, std::size_t first, Step& whole) const {
    for (std::size_t i = first; i < record_.steps.size(); ++i) {
      const Step& step = record_.steps[i];
      whole.unordered |= step.unordered;
      for (const std::uint32_t index : step.buffers) {
        const Buffer& buffer = record_.buffers[index];
        if (buffer.origin == Origin::local && index >= construct.first_buffer) continue;
        whole.buffers.push_back(index);
        std::ranges::copy_if(step.writes, std::back_inserter(whole.writes),
                             [&](Range range) { return range.overlaps(buffer.range); });
      }
    }
  }

  /// Whether some tensor of the run that its clauses have used is gone.
  [[nodiscard]] bool drops_older_tensors(const Construct& construct) const {
    Step whole;
    sum_up(construct, construct.first_step + 1, whole);
    return std::ranges::any_of(whole.buffers, [&](std::uint32_t index) {
      const Buffer& buffer = record_.buffers[index];
      return buffer.origin == Origin::local && buffer.storage.expired();
    });
  }

  bool repeating_ = false;
};

}  // namespace reprise::detail
