#pragma once

// A run that is to become a graph records each clause once, and undoes those that an eager call
// would not have run. A real call records only those that it runs. Either way the further
// iterations of a loop are a part of the step that ends it.

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "reprise/trace/clause_recorder.hpp"

namespace reprise::detail {

/// The copies between two bundles of that `layout`, if they take less time than entering a branch.
inline std::optional<std::vector<Mark::Copy>> cheap_copies(const BundleLayout& layout,
                                                           const Tensors& to, const Tensors& from) {
  constexpr std::size_t most_bytes = std::size_t{4} << 20U;
  std::vector<Mark::Copy> copies;
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < layout.size(); ++i) {
    if (layout.is_in_place(i) || to[i].numel() == 0) continue;
    bytes += to[i].nbytes();
    if (!is_bytewise(to[i], from[i]) || from[i]._is_zerotensor() || bytes > most_bytes ||
        copies.size() == Mark::most_copies) {
      return std::nullopt;
    }
    copies.push_back({to[i].mutable_data_ptr(), from[i].const_data_ptr(), to[i].nbytes()});
  }
  return copies;
}

/// Records a `while_loop` or a `cond`.
class FlowRecorder {
 public:
  FlowRecorder(RecordBuilder& builder, ClauseRecorder& clauses, Windows& windows)
      : builder_(&builder), clauses_(&clauses), windows_(&windows) {}

  /// Gives nothing if the host has to decide, as does the next.
  std::optional<Bundled> record(LoopRun& run) {
    if (!clauses_->is_for_graph(run.predicate)) return std::nullopt;
    Construct loop = clauses_->begin(loop_name);
    clauses_->require_on_device(loop, run.layout, run.state);
    at::Tensor count;
    clauses_->add_mark(loop, Mark::Kind::loop, [&](Frame& frame, Mark& mark) {
      mark.most = run.loop->max_iterations;
      frame.step.arguments.push_back(
          {"max_iterations", static_cast<std::uint64_t>(mark.most), 0, mark.most});
      builder_->note(frame, "predicate", run.predicate, Access::read);
      if (!builder_->capturing()) return;
      count = at::empty({}, at::device(builder_->device).dtype(at::kLong));
      mark.count = count.mutable_data_ptr<std::int64_t>();
      mark.predicate = run.predicate.const_data_ptr();
    });
    run.predicate = builder_->capturing() ? at::Tensor{} : value_of(run.predicate);
    clauses_->hand_on(loop, run.state, loop.first_step);
    for (const at::Tensor& tensor : run.state.tensors)
      loop.tracked.push_back(!builder_->real && loop.history.add(tensor));
    // A second iteration shows what the step keeps on the host. Nested ones need that only once.
    if (iterate(loop, run) && clauses_->runs_all() && !builder_->capturing() && !repeating_)
      repeat(loop, run);
    if (builder_->capturing() && clauses_->drops_older_tensors(loop))
      builder_->report(step_drops_tensor());
    return clauses_->end(loop, [&](Frame& frame, Mark& mark) {
      if (builder_->capturing()) {
        builder_->touch(frame, run.predicate, Access::read, false);
        mark.predicate = run.predicate.const_data_ptr();
      }
      return builder_->capturing() || builder_->clauses.in_vain() ? std::move(run.state)
                                                                  : finish_loop(loop, run, frame);
    });
  }

  std::optional<Bundled> record(const Cond& cond) {
    if (!clauses_->is_for_graph(cond.predicate)) return std::nullopt;
    Construct choice = clauses_->begin(cond_name);
    clauses_->add_mark(choice, Mark::Kind::cond, [&](Frame& frame, Mark& mark) {
      builder_->note(frame, "predicate", cond.predicate, Access::read);
      mark.predicate = cond.predicate.const_data_ptr();
    });
    bool holds = !clauses_->path() || clauses_->path()->holds;
    if (!builder_->capturing() && !clauses_->path())
      builder_->hook([&] { holds = cond.predicate.item<bool>(); });
    Branches branches;
    add_branch(choice, branches, cond, true, holds);
    clauses_->add_mark(choice, Mark::Kind::otherwise,
                       [&](Frame& /*frame*/, Mark& mark) { mark.copies = branches.copies; });
    // The results may have got the memory of such a tensor.
    const bool drops = clauses_->drops_older_tensors(choice);
    add_branch(choice, branches, cond, false, builder_->capturing() || !holds);
    return clauses_->end(choice, [&](Frame& /*frame*/, Mark& mark) {
      if (!drops) mark.copies = branches.copies;
      return std::move(branches.result);
    });
  }

 private:
  using Construct = ClauseRecorder::Construct;

  struct Branches {
    std::optional<BundleLayout> layout{};
    Bundled result{};
    /// As in `Mark`, for the latest one.
    std::optional<std::vector<Mark::Copy>> copies{};
  };

  /// The predicate itself may be a window, which would be kept in step for as long as it lives.
  at::Tensor value_of(const at::Tensor& predicate) {
    at::Tensor copy;
    builder_->hook([&] { copy = predicate.clone(); });
    return copy;
  }

  /// Records an iteration, unless the run leaves it out. Tells whether it did.
  bool iterate(Construct& loop, LoopRun& run) {
    bool taken = builder_->capturing() || (clauses_->path() && clauses_->path()->iterates);
    if (!taken && !builder_->clauses.in_vain()) builder_->hook([&] { taken = run.goes_on(); });
    if (!taken && !clauses_->runs_all()) return false;
    Bundled next;
    at::Tensor predicate;
    clauses_->add_clause(loop, taken, [&] {
      next = run.step(builder_->real ? std::move(run.state)
                                     : lent(loop, run.state, /*copies=*/!builder_->capturing()));
      // Any field may come to depend on any other.
      for (const at::Tensor& tensor : next.tensors)
        loop.gains_history |= !builder_->real && loop.history.add(tensor);
      clauses_->hand_over(loop, run.layout, next, builder_->capturing() ? &run.state : nullptr);
      if (!builder_->real) next = lent(loop, next, /*copies=*/false);
      clauses_->hand_on(loop, next, loop.first_step);
      predicate = run.ask(next);
    });
    if (!taken) return true;
    if (!builder_->capturing())
      clauses_->hand_on(loop, run.state = std::move(next), loop.first_step);
    run.predicate = builder_->capturing() ? predicate : value_of(predicate);
    ++run.iterations;
    return true;
  }

  void repeat(Construct& loop, LoopRun& run) {
    const Outline first{builder_->clauses.take_back(loop.first_step)};
    repeating_ = true;
    const auto done = c10::make_scope_exit([&] { repeating_ = false; });
    iterate(loop, run);
    const auto start =
        builder_->record.steps.begin() + static_cast<std::ptrdiff_t>(loop.first_step + 1);
    const std::vector<Error> changes =
        differences(first, Outline{{start, builder_->record.steps.end()}});
    if (!changes.empty()) builder_->report(step_changes(changes.front()));
  }

  /// The further iterations. What they make is not recorded, but if that gets out of the loop it
  /// takes the place of something that is.
  Bundled finish_loop(const Construct& loop, LoopRun& run, Frame& frame) {
    const auto still_held = [&] {
      return std::ranges::count_if(
          std::span{builder_->record.buffers}.subspan(loop.first_buffer),
          [](const Buffer& buffer) { return !buffer.clause.empty() && !buffer.storage.expired(); });
    };
    windows_->follow({});  // It lets go of those that have been dropped.
    const auto before = still_held();
    frame.iterates = true;
    const auto done = c10::make_scope_exit([&] { frame.iterates = false; });
    Bundled result = run.finish();
    if (!builder_->real && still_held() < before)
      builder_->report(escapes_from(loop_name, "a variable outside it"));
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
    clauses_->hand_on(loop, state, loop.first_step);
    return state;
  }

  void add_branch(Construct& choice, Branches& branches, const Cond& cond, bool which, bool taken) {
    if (!taken && !clauses_->runs_all()) return;
    clauses_->add_clause(choice, taken, [&] {
      Bundled result = which ? cond.if_true() : cond.if_false();
      const bool first = !branches.layout;
      if (first) {
        clauses_->require_on_device(choice, branches.layout.emplace(result_layout(cond, result)),
                                    result);
      } else if (const auto difference =
                     branches.layout->difference(result, {"from `if_true`", "from `if_false`"})) {
        builder_->report(branches_disagree(*difference));
        branches.layout = result_layout(cond, result);
      }
      const BundleLayout& layout = *branches.layout;
      choice.tracked.resize(std::max(layout.size(), choice.tracked.size()));
      for (std::size_t i = 0; i < layout.size() && !builder_->real; ++i) {
        if (!layout.is_in_place(i) && choice.history.add(result.tensors[i]))
          choice.tracked[i] = true;
      }
      bool idle = false;
      if (builder_->capturing()) builder_->hook([&] { idle = builder_->hooks->is_at_mark(); });
      const Tensors given = idle ? result.tensors : Tensors{};
      clauses_->hand_over(choice, layout, result,
                          builder_->capturing() ? &branches.result : nullptr);
      branches.copies = idle ? cheap_copies(layout, result.tensors, given) : std::nullopt;
      if (taken) branches.result = std::move(result);
    });
  }

  RecordBuilder* builder_;
  ClauseRecorder* clauses_;
  Windows* windows_;
  bool repeating_ = false;
};

}  // namespace reprise::detail
