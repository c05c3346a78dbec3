#pragma once

// How a call gets through a `while_loop` or a `cond`. The device decides which clauses run, so the
// host goes through each of them once. A construct that no graph can hold is left to the host.

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>

#include "reprise/script/marks.hpp"
#include "reprise/script/walk.hpp"

namespace reprise::detail {

class ConstructWalk {
 public:
  explicit ConstructWalk(Walk& walk) : walk_(&walk) {}

  /// Gives the results, or nothing if the host has to run the construct.
  std::optional<Bundled> operator()(const Construct& construct) {
    if (walk_->clauses.depth > 0)
      return bundle_in(walk_->is_following() ? skip_clauses(construct, false)
                                             : record_clauses(construct));

    const auto leave = c10::make_scope_exit([&] { walk_->clauses = {}; });
    if (walk_->catching_up() == Walk::CatchUp::no) {
      if (is_left_to_host(construct)) return std::nullopt;
      if (std::optional<Bundled> result = follow(construct)) return result;
      if (walk_->is_passive() || is_left_to_host(construct)) return std::nullopt;
      if (!walk_->recording && !walk_->guide->may_record()) return std::nullopt;
      if (!walk_->guide->may_run_in_vain()) return walk_->stop_following(), std::nullopt;
    }
    return record(construct);
  }

 private:
  [[nodiscard]] bool is_left_to_host(const Construct& construct) const {
    return walk_->guide->is_unskipped(walk_->digest(), *construct.mark);
  }

  /// Gives nothing if the script does not have this construct. Then no operator of it is skipped.
  std::optional<Bundled> follow(const Construct& construct) {
    Stack head = construct.head;
    const Mismatch mismatch = walk_->skip(*construct.mark, head);
    if (mismatch && !walk_->skip_otherwise(*construct.mark, head, mismatch)) return std::nullopt;

    const std::size_t open = walk_->cursor->position() - 1;
    std::optional<Bundled> result;
    quietly([&] { result = bundle_in(skip_clauses(construct, true, std::move(head))); });
    walk_->clauses.depth = 0;
    if (result && !walk_->cursor->holds_any(open, walk_->cursor->position() - 1)) {
      walk_->after_skip({});
      return result;
    }
    const bool escapes = result.has_value();
    if (walk_->clauses.are_unfit) {
      walk_->guide->never_skip(walk_->cursor->script().digest_of_first(open), *construct.mark);
      walk_->guide->on_cut(*walk_->cursor->segment(), /*wrong=*/false);
    }
    result.reset();
    walk_->clauses = {};
    walk_->cursor->rewind(open);
    walk_->stray();
    if (escapes) throw Refusal{escapes_from(construct.mark->name, "a variable outside it")};
    return std::nullopt;
  }

  /// If the first mark `is_skipped` already, `stack` has what that has given.
  Stack skip_clauses(const Construct& construct, bool is_skipped, Stack stack = {}) {
    const auto pass = [&](const Routine& mark, Stack given) {
      if (walk_->clauses.are_left) walk_->clauses.leave(/*for_good=*/false);
      const Mismatch mismatch = walk_->skip(mark, given);
      if (!mismatch || walk_->skip_otherwise(mark, given, mismatch)) walk_->after_skip(given);
      return given;
    };
    ++walk_->clauses.depth;
    if (!is_skipped) stack = pass(*construct.mark, construct.head);
    stack = pass(middle_mark, construct.first(std::move(stack)));
    stack = construct.second(std::move(stack));
    if (walk_->clauses.are_left || walk_->cursor->skip(end_mark, stack))
      walk_->clauses.leave(/*for_good=*/false);
    --walk_->clauses.depth;
    return stack;
  }

  /// Records each clause by a run that is undone, and then runs the construct for real.
  std::optional<Bundled> record(const Construct& construct) {
    walk_->open_recording();
    ScriptRecorder& recorder = walk_->recording->recorder;
    const std::size_t open = recorder.script().ops.size();
    const std::uint64_t before = recorder.script().digest();
    walk_->make_inputs_real(construct.head);

    Checkpoint* const outer = walk_->runner.checkpoint;
    std::optional<Stack> last;
    const std::optional<Obstacle> fault = record_until_steady(construct, last);
    walk_->runner.checkpoint = outer != nullptr ? outer : walk_->guide->before_new_work();
    if (fault) {
      walk_->recording->discard(open);
      throw Refusal{*fault};
    }
    if (!last) {
      walk_->recording->discard(open);
      walk_->guide->never_skip(before, *construct.mark);
      if (open == 0) walk_->recording.reset();
      return std::nullopt;
    }

    walk_->clauses.recorded_from = open;
    walk_->record(end_mark, *last, [&] { *last = construct.copies_of(construct.run()); });
    if (walk_->recording) recorder.end_construct(open);
    return bundle_in(*std::move(last));
  }

  /// Records the clauses until two runs agree, as the first may set things up. `last` is then as
  /// from `record_in_vain`, or empty if no graph can hold them. If the runs have changed something
  /// on the host, which cannot be undone, this gives that fault.
  std::optional<Obstacle> record_until_steady(const Construct& construct,
                                              std::optional<Stack>& last) {
    constexpr int most_runs = 3;
    const ScriptRecorder& recorder = walk_->recording->recorder;
    const std::size_t open = recorder.script().ops.size();
    std::optional<Script> earlier;
    Checkpoint::Storages kept;
    for (int runs = 1;; ++runs) {
      Checkpoint in_vain;
      walk_->recording->close_gap();
      walk_->guide->save_named_state(in_vain);
      walk_->runner.checkpoint = &in_vain;
      quietly([&] { last = record_in_vain(construct); });
      walk_->clauses.depth = 0;
      walk_->recording->close_gap();
      Modes::plain(/*grad=*/false).run([&] { in_vain.restore(); });
      if (!last || walk_->clauses.are_left) return last.reset(), std::nullopt;

      for (const auto& [id, storage] : kept) {
        if (storage.expired()) return escapes_from(construct.mark->name, "a variable outside it");
        if (in_vain.updated().contains(id)) return clause_makes_state(construct.mark->name);
      }
      if (earlier && is_repeated(*earlier, recorder.script())) return std::nullopt;
      if (runs == most_runs) return clause_keeps_changing(construct.mark->name);
      earlier = recorder.script();
      last.reset();
      walk_->recording->discard(open);
      kept = in_vain.made();
      std::erase_if(kept, [](const auto& each) { return each.second.expired(); });
    }
  }

  /// Records all but the last mark, and gives the arguments for that.
  Stack record_in_vain(const Construct& construct) {
    const auto pass = [&](const Routine& mark, Stack given) {
      walk_->record(mark, given, [&] { construct.pass(mark, given); });
      return given;
    };
    ++walk_->clauses.depth;
    Stack stack = pass(middle_mark, construct.first(pass(*construct.mark, construct.head)));
    stack = construct.second(std::move(stack));
    walk_->make_inputs_real(stack);
    --walk_->clauses.depth;
    return stack;
  }

  /// For a construct inside a clause. That runs in vain, so any results will do.
  Stack record_clauses(const Construct& construct) {
    const std::size_t open = walk_->recording->script().ops.size();
    Stack stack = record_in_vain(construct);
    walk_->record(end_mark, stack, [&] { construct.pass(end_mark, stack); });
    walk_->recording->recorder.end_construct(open);
    return stack;
  }

  static bool is_repeated(const Script& a, const Script& b) {
    const auto same_tensor = [](const ScriptTensor& x, const ScriptTensor& y) {
      return x.handle == y.handle && x.address == y.address;
    };
    return a.digest() == b.digest() && std::ranges::equal(a.tensors, b.tensors, same_tensor) &&
           std::ranges::equal(a.numbers, b.numbers, {}, &ScriptNumber::bits, &ScriptNumber::bits);
  }

  Walk* walk_;
};

}  // namespace reprise::detail
