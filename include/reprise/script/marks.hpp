#pragma once

// A script holds a `while_loop` or a `cond` as three *marks*, with the operators of a *clause*
// between each two. The clauses of a `cond` are its branches. Those of a loop are its step, and
// then the question whether to go on.
//
//                 takes                          gives
//   loop_mark     predicate, limit, state        the state that the step is given
//   cond_mark     predicate
//   middle_mark   what the first clause returns  for a loop, the state that the question is about
//   end_mark      what the second one returns    the results

#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "reprise/script/script.hpp"
#include "reprise/trace/flow.hpp"
#include "reprise/trace/flow_obstacles.hpp"

namespace reprise::detail {

inline constexpr Routine loop_mark{.name = loop_name, .nests = 1};
inline constexpr Routine cond_mark{.name = cond_name, .nests = 1};
inline constexpr Routine middle_mark{.name = "the end of a clause"};
inline constexpr Routine end_mark{.name = "the end of a loop or a cond", .nests = -1};

/// The index of the mark that ends the clause after the mark at `index`.
inline std::size_t end_of_clause(const Script& script, std::size_t index) {
  for (int depth = 0;;) {
    const Routine* const routine = script.ops[++index].callee.routine();
    if (routine == nullptr || !routine->is_mark()) continue;
    if (depth == 0 && routine->nests <= 0) return index;
    depth += routine->nests;
  }
}

/// Appends the structure of `bundle` and its tensors to `stack`.
inline Stack with_bundle(Stack stack, const Bundled& bundle) {
  at::DimVector kinds;
  for (const LeafKind kind : bundle.kinds) kinds.push_back(static_cast<std::int64_t>(kind));
  stack.emplace_back(c10::IntArrayRef{bundle.extents});
  stack.emplace_back(c10::IntArrayRef{kinds});
  stack.insert(stack.end(), bundle.tensors.begin(), bundle.tensors.end());
  return stack;
}

/// The bundle that `with_bundle` has put into `stack` at `first`.
inline Bundled bundle_in(Stack stack, std::size_t first = 0) {
  const at::DimVector extents = stack[first].toDimVector();
  Bundled bundle{{}, {extents.begin(), extents.end()}};
  for (const std::int64_t kind : stack[first + 1].toDimVector()) {
    bundle.tensors.push_back(std::move(stack[first + 2 + bundle.kinds.size()]).toTensor());
    bundle.kinds.push_back(static_cast<LeafKind>(kind));
  }
  return bundle;
}

/// A loop or a `cond` as a follower sees it.
struct Construct {
  const Routine* mark;
  /// The arguments of that mark. They begin with the predicate and the function for paths.
  Stack head;
  /// Each takes what its mark gives, and gives what the next mark takes.
  c10::function_ref<Stack(Stack)> first;
  c10::function_ref<Stack(Stack)> second;
  /// Runs it as an eager call does, with the host deciding.
  c10::function_ref<Bundled()> run;

  [[nodiscard]] bool is_loop() const { return mark == &loop_mark; }

  /// Does the work of a mark while the clauses are recorded. The tensors that it gives are copies.
  void pass(const Routine& reached, Stack& stack) const {
    const bool gives = &reached == &end_mark || is_loop();
    const std::size_t start = &reached == &loop_mark               ? 3
                              : &reached == &end_mark && is_loop() ? 1
                                                                   : 0;
    stack = gives ? copies_of(bundle_in(std::move(stack), start)) : Stack{};
  }

  /// The results of a construct share memory with nothing, and have the strides of its buffers.
  [[nodiscard]] Stack copies_of(Bundled bundle) const {
    const PathsOf paths = paths_in(head);
    const Bundled like = is_loop() ? bundle_in(head, 3) : bundle;
    const BundleLayout layout{like, paths, "result", /*keeps_strides=*/is_loop()};
    for (std::size_t i = 0; i < layout.size(); ++i) {
      if (!layout.is_in_place(i)) bundle.tensors[i] = layout.allocate(i).copy_(bundle.tensors[i]);
    }
    return with_bundle({}, bundle);
  }

  static Stack head_of(const at::Tensor& predicate, PathsOf paths) {
    return {predicate, reinterpret_cast<std::intptr_t>(paths)};
  }

  static PathsOf paths_in(const Stack& head) {
    return reinterpret_cast<PathsOf>(head[1].toInt());  // NOLINT(*-int-to-ptr)
  }
};

using FollowConstruct = c10::function_ref<std::optional<Bundled>(const Construct&)>;

inline std::optional<Bundled> as_construct(LoopRun& run, FollowConstruct follow) {
  Stack head = Construct::head_of(run.predicate, run.loop->paths);
  head.emplace_back(run.loop->max_iterations);
  const auto step = [&](Stack state) {
    return with_bundle({}, run.step(bundle_in(std::move(state))));
  };
  const auto ask = [&](Stack given) {
    const Bundled state = bundle_in(std::move(given));
    return with_bundle({run.ask(state)}, state);
  };
  const auto finish = [&] { return run.finish(); };
  return follow({&loop_mark, with_bundle(std::move(head), run.state), step, ask, finish});
}

inline std::optional<Bundled> as_construct(const Cond& cond, FollowConstruct follow) {
  std::optional<BundleLayout> layout;
  const auto if_true = [&](const Stack& /*nothing*/) {
    const Bundled result = cond.if_true();
    layout.emplace(result_layout(cond, result));
    return with_bundle({}, result);
  };
  const auto if_false = [&](const Stack& /*nothing*/) {
    const Bundled result = cond.if_false();
    if (const auto difference = layout->difference(result, {"from `if_true`", "from `if_false`"}))
      throw Exception{branches_disagree(*difference).error()};
    return with_bundle({}, result);
  };
  const auto run = [&] { return run_branch(cond); };
  return follow(
      {&cond_mark, Construct::head_of(cond.predicate, cond.paths), if_true, if_false, run});
}

/// Runs the construct whose first mark has the arguments `head`. The clauses are as in `Construct`.
inline Bundled run_construct(const Routine& mark, Stack head, c10::function_ref<Stack(Stack)> first,
                             c10::function_ref<Stack(Stack)> second) {
  Interceptor* const interceptor = active_interceptor();
  const PathsOf paths = Construct::paths_in(head);
  at::Tensor predicate = std::move(head[0]).toTensor();
  if (mark.name == cond_name) {
    const auto if_true = [&] { return bundle_in(first({})); };
    const auto if_false = [&] { return bundle_in(second({})); };
    const Cond cond{std::move(predicate), if_true, if_false, paths};
    std::optional<Bundled> result =
        interceptor != nullptr ? interceptor->on_cond(cond) : std::nullopt;
    return result ? *std::move(result) : run_branch(cond);
  }
  const auto step = [&](const Bundled& state) { return bundle_in(first(with_bundle({}, state))); };
  const auto ask = [&](const Bundled& state) {
    return second(with_bundle({}, state))[0].toTensor();
  };
  const WhileLoop loop{ask, step, head[2].toInt(), paths};
  LoopRun run{loop, bundle_in(std::move(head), 3), std::move(predicate)};
  std::optional<Bundled> result = interceptor != nullptr ? interceptor->on_loop(run) : std::nullopt;
  return result ? *std::move(result) : run.finish();
}

}  // namespace reprise::detail
