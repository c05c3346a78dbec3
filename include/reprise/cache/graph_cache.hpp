#pragma once

// A `Graphed` without its types. It finds the kind of each call, and has the call followed, served
// by a snapshot, or run eagerly.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cache/any_graphed.hpp"
#include "reprise/cache/at_once.hpp"
#include "reprise/cache/destinations.hpp"
#include "reprise/cache/following.hpp"
#include "reprise/cache/probation.hpp"
#include "reprise/cache/refining.hpp"
#include "reprise/cache/snapshot_call.hpp"

namespace reprise::detail {

class GraphCache final : public AnyGraphed {
 public:
  /// The options have been resolved. With a `fault` in them, each call gives that error.
  GraphCache(std::shared_ptr<Body> body, GraphedOptions options, std::optional<Error> fault = {})
      : body_(std::move(body)),
        state_(fault ? GraphedOptions{} : std::move(options)),
        fault_(std::move(fault)) {
    state_.results->body = body_;
    state_.results->fallback = state_.options.fallback;
  }

  Bundled call(Flat&& in) override {
    using enum Patience::Mode;
    if (fault_) throw Exception{*fault_};
    Call call{in};
    call.patience = Patience{!options().on_demand ? none : at_once_for_testing() ? endless : brief};
    Bundled out = admit(call) && is_wanted(call) ? serve(call) : run_plainly(call);
    if (call.is_eager && !call.key.empty()) state_.results->watch(out);
    call.views.widen_results(call.in, out);
    if (!call.unfinished.empty() && options().on_demand) refine_after(call, state_);
    return out;
  }

  /// A graph is launched before the body has confirmed it, so it must not write to the caller's
  /// tensors itself.
  void call_into(Flat&& in, const Flat& out) override {
    const Destinations destinations{out, body_->output_paths};
    const c10::Device device = device_for(in);
    const Bundled results = call(std::move(in));
    // A body whose inputs are on the CPU may upload them.
    destinations.fill(results,
                      device.is_cpu() && state_.uses_gpu ? c10::Device{c10::kCUDA} : device);
  }

  /// An example whose kernels are not in the store gets a plain graph at first. So the kernels of
  /// all examples compile at once, and meanwhile this thread goes on with the next.
  [[gnu::cold]] void prepare(c10::ArrayRef<Flat> examples,
                             c10::function_ref<void(std::size_t)> progress) override {
    if (fault_) throw Exception{*fault_};
    Backlog backlog;
    // For each example, how many optimizations there were by its end.
    std::vector<std::size_t> needed;
    std::exception_ptr failure;
    for (const Flat& example : examples) {
      try {
        prepare_one(example, /*is_second_pass=*/false);
      } catch (...) {
        failure = std::current_exception();
        break;
      }
      needed.push_back(backlog.collect(state_));
      backlog.serve_waiting();
      if (needed.back() == 0 && progress) progress(needed.size());
    }
    for (std::size_t i = 0; i < needed.size(); ++i) {
      if (needed[i] == 0) continue;
      backlog.finish(needed[i]);
      prepare_one(examples[i], /*is_second_pass=*/true);
      if (progress) progress(i + 1);
    }
    if (failure) std::rethrow_exception(failure);
  }

  [[nodiscard]] GraphedStats stats() const override {
    const std::scoped_lock lock{state_.mutex};
    GraphedStats result = state_.stats;
    state_.counts.add_to(result);
    result.replays = state_.budget.replays();
    result.fallbacks = result.eager.fallback;
    result.graphs = state_.table.graphs();
    result.bytes = state_.table.bytes();
    return result;
  }

  [[nodiscard]] std::optional<Report> report() const override {
    const std::scoped_lock lock{state_.mutex};
    return state_.latest.report();
  }

  /// The graphs of that report in Graphviz's language, one after another.
  [[nodiscard]] std::string dot() const {
    const std::scoped_lock lock{state_.mutex};
    std::string text;
    for (const auto& graph : state_.latest.distinct_graphs()) text += graph->executable->dot();
    return text;
  }

  [[nodiscard]] const GraphedOptions& options() const { return state_.options; }

  [[nodiscard]] bool has_followed() const override { return has_followed_; }

  void clear() override {
    const std::scoped_lock lock{state_.mutex};
    state_.forget();
  }

 private:
  using Call = AdmittedCall;

  /// Whether a snapshot is to be tried for a call. Inputs that are all on the CPU are a break.
  static bool takes_snapshot(const GraphedOptions& options, const Call& call) {
    return options.recheck != 1 && (call.device.is_cuda() || follows_on_cpu());
  }

  /// Keeps a call inside the gate while it lives.
  class Visit {
   public:
    Visit(CacheState& state, const Call& call)
        : state_(&state), turn_(state.take_turn(call.device)) {
      CallGate::Lock lock{state.mutex};
      state.gate.enter(lock);
      kind = state.table.kind_of(call.key, /*follows=*/!takes_snapshot(state.options, call));
      lock.unlock();
      if (call.device.is_cuda())
        member_.emplace(c10::impl::VirtualGuardImpl{c10::kCUDA}.getStream(call.device));
    }
    Visit(Visit&&) = delete;
    ~Visit() {
      CallGate::Lock lock{state_->mutex};
      state_->gate.leave(lock);
    }

    std::shared_ptr<Kind> kind;

   private:
    CacheState* state_;
    std::unique_lock<std::recursive_timed_mutex> turn_;
    std::optional<StreamCompany::Member> member_;
  };

  /// Checks the inputs, fits them to their buckets and makes the key. False if the call is to run
  /// plainly.
  bool admit(Call& call) {
    Flat& in = call.in;
    call.plan = plans_.find(options().buckets, in, body_->input_paths);
    if (call.plan) call.plan->drop_masks(in);
    call.device = device_for(in);
    const bool is_free = options().enabled && !inside_capture(call.device);
    require_valid(in, *body_);
    const bool fits = !call.plan || call.plan->fit(in, call.fit, call.views);

    const bool has_gpu =
        REPRISE_HAS_CUDA && (call.device.is_cuda() || (call.device.is_cpu() && at::hasCUDA()));
    if (!options().enabled || (REPRISE_HAS_CUDA == 0 && !follows_on_cpu())) {
      call.why = Why::disabled;
    } else if (!has_gpu && !(call.device.is_cpu() && follows_on_cpu())) {
      call.why = Why::no_gpu;
    } else if (!fits || !is_graphable(in)) {
      const bool stays_on_cpu = call.device.is_cpu() && !follows_on_cpu() && !state_.uses_gpu;
      call.why = stays_on_cpu ? Why::no_gpu : Why::size;
    }
    if (inside_capture(call.device)) call.why.reset();
    if (!is_free || call.why) return false;
    if (call.device.is_cuda() && !is_set_up_) {
      (void)set_up_device(call.device);
      is_set_up_ = true;
    }
    call.host_words = append_host_state(call.key, options());
    append_call(call.key, in, call.plan.get(), call.fit);
    if (at::GradMode::is_enabled() && takes_snapshot(options(), call)) {
      const std::scoped_lock lock{state_.mutex};
      set_variant(call.key, call.host_words, state_.weights.variant());
    }
    return true;
  }

  /// False if only `prepare` makes graphs, and has not seen this kind of call.
  bool is_wanted(Call& call) {
    if (options().on_demand) return true;
    const std::scoped_lock lock{state_.mutex};
    if (state_.table.is_prepared(call.key)) return true;
    call.why = Why::unprepared;
    call.key.clear();  // Such calls must not push the prepared kinds out of the table.
    return false;
  }

  /// An eager call of a `Graphed` on a GPU still comes after its earlier calls.
  Bundled run_plainly(Call& call) {
    const bool is_ordered = call.why && *call.why > Why::no_gpu && call.device.is_cuda();
    std::optional<Visit> visit;
    if (call.why == Why::size || (call.why == Why::unprepared && call.key.empty()))
      visit.emplace(state_, call);
    const auto join = [&] {
      if (is_ordered) state_.order_for(call.device).join(call.device);
    };
    join();
    const auto publish = finally(join);
    // Narrowing may be the very thing that was refused.
    if (call.why == Why::fallback) call.in = call.views.widened(call.in);
    const Timer timer;
    state_.has_run.store(true, std::memory_order_relaxed);
    Bundled out = run_eagerly(*body_, call.in, call.device);
    if (is_ordered) state_.budget.on_eager_call(timer.elapsed());
    if (call.why) ++state_.counts.eager(*call.why);
    return out;
  }

  Bundled serve(Call& call) {
    const Visit visit{state_, call};
    Kind& kind = *visit.kind;
    call.why = tally_.begin(call, kind);
    if (call.why) return run_plainly(call);
    if (is_on_probation(state_, call, kind)) return serve_on_probation(state_, *body_, call, kind);

    std::optional<Bundled> out;
    if (!kind.follows) out = serve_snapshot(call, visit.kind);
    if (!out && !call.why) {
      has_followed_.store(true, std::memory_order_relaxed);
      out = following_.serve(call, visit.kind);
    }
    return out ? *std::move(out) : run_plainly(call);
  }

  /// Gives nothing if the call has to be followed. If it has to be eager, this also sets its `why`.
  std::optional<Bundled> serve_snapshot(Call& call, const std::shared_ptr<Kind>& kind) {
    SnapshotCall snapshot{state_, padding_, *body_, call, *kind, tally_.is_listed(call, *kind)};
    std::optional<Bundled> out = snapshot.serve();
    call.why.reset();
    if (!out && kind->follows) {
      // The user has vouched for the body, so it may run ahead to have its graphs at once. A body
      // whose graphs must not be tried out, as one with collectives, must not run in vain either.
      if (!call.plan) call.patience.extend();
      if (options().capture.verify) (void)following_.prepare(call, kind, /*is_call=*/true);
      return std::nullopt;
    }
    call.is_eager = !out;
    if (snapshot.served_time) {
      state_.budget.on_replay(*snapshot.served_time);
    } else if (out) {
      ++state_.counts.eager(Why::early);
    } else {
      call.why = snapshot.why;
    }
    tally_.end(call, *kind, snapshot.served_time.has_value(), snapshot);
    return out;
  }

  /// Makes the graphs of `example` for each instance, and checks the padding that smaller calls in
  /// its buckets would have, on parts of it. The second pass only replaces plain graphs.
  [[gnu::cold]] void prepare_one(const Flat& example, bool is_second_pass) {
    using enum Patience::Mode;
    Flat fitted = example;
    Call call{fitted};
    call.patience = Patience{is_second_pass ? endless : preparing};
    if (!admit(call)) return;
    const Visit visit{state_, call};
    std::optional<std::uint64_t> path;
    if (!visit.kind->follows && prepare_snapshots(call, *visit.kind)) path = 0;
    if (visit.kind->follows) {
      has_followed_ = true;
      path = following_.prepare(call, visit.kind, /*is_call=*/false, is_second_pass);
    }
    if (path && call.plan && !is_second_pass)
      check_smaller_calls(example, call, *visit.kind, *path);
  }

  bool prepare_snapshots(Call& call, Kind& kind) {
    for (std::size_t instance = 0; instance < options().instances; ++instance) {
      SnapshotCall snapshot{state_, padding_, *body_, call, kind, /*is_listed=*/true, instance};
      if (snapshot.prepare()) continue;
      if (snapshot.failure) state_.tell_once(*snapshot.failure);
      return false;
    }
    const std::scoped_lock lock{state_.mutex};
    return kind.is_prepared = true;
  }

  void check_smaller_calls(const Flat& example, const Call& first, Kind& kind, std::uint64_t path) {
    if (may_index_unseen(first)) return;
    int checks = 64;
    int failures = 4;
    for (const Fit::Sizes& sizes : first.plan->smaller_than(first.fit)) {
      Views parts;
      Flat in = example;
      first.plan->shrink(in, sizes, parts);
      Call call{in};
      if (!admit(call) || call.key != first.key || padding_.rule_for(call, kind, path)) continue;
      // Nothing that an example of reprise's own making shows against the body counts.
      std::optional<PaddingVerdict> verdict;
      quietly([&] { verdict = padding_.compare(call, kind, padding_.results_to_check(kind)); });
      verdict && !verdict->doubtful ? void(padding_.learn(kind, *std::move(verdict), path))
                                    : void(--failures);
      if (failures == 0 || --checks == 0) break;
    }
  }

  /// Only libtorch's own operators are kept from indexing outside an example that has been cut.
  bool may_index_unseen(const Call& call) const {
    const auto is_integers = [](const Leaf& leaf) {
      return leaf.kind != LeafKind::value && c10::isIntegralType(leaf.tensor->scalar_type(), false);
    };
    const std::scoped_lock lock{state_.mutex};
    return state_.latest.has_own_kernels() && std::ranges::any_of(call.in.leaves, is_integers);
  }

  /// The graphs may use memory that only the body keeps, so it has to go last.
  std::shared_ptr<Body> body_;
  CacheState state_;
  std::optional<Error> fault_;
  BucketPlans plans_;
  PaddingGuard padding_{state_, *body_};
  Tally tally_{state_, *body_};
  Following following_{state_, padding_, tally_, *body_};
  std::atomic<bool> has_followed_ = false;
  std::atomic<bool> is_set_up_ = false;
};

}  // namespace reprise::detail
