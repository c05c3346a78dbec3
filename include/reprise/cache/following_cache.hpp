#pragma once

// A `Graphed` whose body runs in every call. It decides whether a call is followed and whether it
// is padded, has the padding checked, and counts.

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/cache/any_graphed.hpp"
#include "reprise/cache/buckets.hpp"
#include "reprise/cache/eager.hpp"
#include "reprise/cache/followed_call.hpp"
#include "reprise/cache/padding_guard.hpp"
#include "reprise/cache/recorded_call.hpp"
#include "reprise/cache/settings.hpp"
#include "reprise/script/follower.hpp"

namespace reprise::detail {

/// One `Report` for the graphs that a call has launched in turn.
[[gnu::cold]] inline std::optional<Report> report_of(const CallSummary& call) {
  std::optional<Report> all;
  std::vector<const SegmentGraph*> seen;
  for (const std::weak_ptr<const SegmentGraph>& weak : call.graphs) {
    const std::shared_ptr<const SegmentGraph> graph = weak.lock();
    if (!graph || std::ranges::count(seen, graph.get()) > 0) continue;
    seen.push_back(graph.get());
    all ? append(*all, graph->executable->report) : void(all = graph->executable->report);
  }
  static constexpr std::array causes{"makes the host wait", "is to run on the host",
                                     "asks for the memory or the history of a tensor",
                                     "has arguments on the host that change",
                                     "cannot be part of a graph"};
  for (std::size_t i = 0; all && i < call.breaks.size(); ++i) {
    const auto [name, cause] = call.breaks[i];
    all->breaks.push_back({std::string{name}, causes.at(static_cast<std::size_t>(cause))});
  }
  return all;
}

class FollowingCache final : public AnyGraphed {
 public:
  /// The options have been resolved.
  FollowingCache(std::unique_ptr<Body> body, GraphedOptions options)
      : body_(std::move(body)), state_(std::move(options)) {}

  Bundled call(Flat&& in, bool is_call) override {
    if (!is_call) return prepare(in), Bundled{};
    Call call{in};
    Bundled out = admit(call) ? serve(call) : run_plainly(call);
    if (call.is_eager && !call.key.empty()) state_.results->watch(out);
    call.views.widen_results(call.in, out);
    return out;
  }

  [[nodiscard]] GraphedStats stats() const override {
    const std::scoped_lock lock{state_.mutex};
    GraphedStats result = state_.stats;
    counts_.add_to(result);
    result.replays = state_.budget.replays();
    result.fallbacks = result.eager.fallback;
    result.graphs = state_.table.graphs();
    result.bytes = state_.table.bytes();
    return result;
  }

  [[nodiscard]] std::optional<Report> report() const override {
    const std::scoped_lock lock{state_.mutex};
    return report_of(state_.latest);
  }

  void clear() override {
    const std::scoped_lock lock{state_.mutex};
    state_.table.clear();
    for (auto& [name, instance] : state_.instances) {
      instance.reservation.reset();
      instance.has_tried_to_reserve = false;
    }
    state_.budget.renew();
    first_family_.reset();
  }

 private:
  /// So many calls in a row gain nothing before the user is told.
  static constexpr std::size_t calls_before_warning = 16;

  using Call = AdmittedCall;

  /// Keeps a call inside the gate while it lives.
  class Visit {
   public:
    Visit(FollowingState& state, const Call& call)
        : state_(&state), turn_(state.take_turn(call.device)) {
      CallGate::Lock lock{state.mutex};
      state.gate.enter(lock);
      kind = state.table.kind_of(call.key);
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
    FollowingState* state_;
    std::unique_lock<std::recursive_timed_mutex> turn_;
    std::optional<StreamCompany::Member> member_;
  };

  [[nodiscard]] const GraphedOptions& options() const { return state_.options; }
  /// Checks the inputs, fits them to their buckets and makes the key. False if the call is to run
  /// without a follower.
  bool admit(Call& call) {
    Flat& in = call.in;
    call.plan = plans_.find(options().buckets, in, body_->input_paths);
    if (call.plan) call.plan->drop_masks(in);
    call.device = device_for(in);
    const bool is_free = options().enabled && !inside_capture(call.device);
    require_valid(in, *body_, call.device, /*for_graph=*/false);
    const bool fits = !call.plan || call.plan->fit(in, call.fit, call.views);

    const bool has_gpu =
        REPRISE_HAS_CUDA && (call.device.is_cuda() || (call.device.is_cpu() && at::hasCUDA()));
    if (!options().enabled || (REPRISE_HAS_CUDA == 0 && !follows_on_cpu())) {
      call.why = Why::disabled;
    } else if (!has_gpu && !(call.device.is_cpu() && follows_on_cpu())) {
      call.why = Why::no_gpu;
    } else if (!fits || !is_graphable(in)) {
      call.why = Why::size;
    }
    if (inside_capture(call.device)) call.why.reset();
    if (!is_free || call.why) return false;
    if (call.device.is_cuda()) settle_attention_order(call.device);
    call.host_words = append_host_state(call.key, options());
    append_call(call.key, in, call.plan.get(), call.fit);
    return true;
  }

  /// An eager call of a `Graphed` on a GPU still comes after its earlier calls.
  Bundled run_plainly(Call& call) {
    const bool is_ordered = call.why && *call.why > Why::no_gpu && call.device.is_cuda();
    std::optional<Visit> visit;
    if (call.why == Why::size) visit.emplace(state_, call);
    const auto join = [&] {
      if (is_ordered) state_.order_for(call.device).join(call.device);
    };
    join();
    const auto publish = finally(join);
    // Narrowing may be the very thing that was refused.
    if (call.why == Why::fallback) call.in = call.views.widened(call.in);
    const Timer timer;
    has_run_.store(true, std::memory_order_relaxed);
    Bundled out = run_eagerly(*body_, call.in, call.device);
    if (is_ordered) state_.budget.on_eager_call(timer.elapsed());
    if (call.why) ++counts_.eager(*call.why);
    return out;
  }

  Bundled serve(Call& call) {
    const Visit visit{state_, call};
    call.why = reason_not_to_follow(call, *visit.kind);
    if (call.why) return run_plainly(call);
    if (options().fallback && is_on_probation(call, *visit.kind))
      return serve_on_probation(call, *visit.kind);
    if (call.fit.changed()) return serve_padded(call, visit.kind);
    FollowedCall run{state_, visit.kind, terms_for(call, *visit.kind)};
    Bundled out = follow(call, run);
    count(call, *visit.kind, run);
    return out;
  }

  std::optional<Why> reason_not_to_follow(const Call& call, Kind& kind) {
    std::unique_lock lock{state_.mutex};
    const bool is_new = kind.calls++ == 0;
    if (is_new && !call.family().equals(families_[0]))
      families_ = {CacheKey{call.family()}, std::move(families_[0])};
    if (kind.calls < options().eager_calls) return Why::early;
    if (kind.refusal && !options().fallback) throw Refusal{*kind.refusal};
    if (kind.refusal) return Why::fallback;
    // While new kinds keep coming and none comes again, a first sight is not worth recording.
    const bool is_fleeting = is_new && misses_ >= calls_before_warning;
    if (!is_fleeting && kind.is_worth_following()) return std::nullopt;
    ++kind.misses;
    if (kind.stays_on_cpu && call.device.is_cpu() && !follows_on_cpu()) return Why::no_gpu;
    ++misses_;
    return kind.why.value_or(Why::cost);
  }

  /// The check of padding and the clauses of a loop run parts of the body in vain, which nothing
  /// undoes on the host. So where calls may fall back, real ones first have to show that the body
  /// keeps no state there.
  bool is_on_probation(const Call& call, const Kind& kind) const {
    const std::scoped_lock lock{state_.mutex};
    return (call.fit.changed() || kind.has_clauses) && !kind.host_state.passed() &&
           !kind.is_prepared;
  }

  [[gnu::cold]] Bundled serve_on_probation(Call& call, Kind& kind) {
    const Solitude outside{state_};
    const auto join = [&] {
      if (call.device.is_cuda()) state_.order_for(call.device).join(call.device);
    };
    join();
    const auto publish = finally(join);
    RecordedCall run{
        open_context(call.device), /*undoable=*/false, {.waits = true, .windows = false}};
    run.run(*body_, call.in, eager_inputs(call.in, call.device));
    std::unique_lock lock{state_.mutex};
    const std::optional<Obstacle> failure = kind.host_state.add(
        {at::DimVector{c10::IntArrayRef{call.fit.sizes}}, run.outline(), run.obstacle(), run.kept});
    if (failure) kind.refusal = failure;
    lock.unlock();
    ++counts_.eager(failure ? Why::fallback : Why::early);
    if (failure) state_.tell_once(*failure);
    return run.outputs;
  }

  FollowedCall::Terms terms_for(const Call& call, const Kind& kind) {
    FollowedCall::Terms terms;
    for (std::size_t i = 0; i < call.host_words.all; ++i)
      terms.seed = mix(terms.seed + 1, call.key[i]);
    if (!call.plan) return terms;
    const std::scoped_lock lock{state_.mutex};
    if (!first_family_) first_family_.emplace(call.family());
    terms.is_listed = !kind.has_replayed && call.family().equals(*first_family_);
    return terms;
  }

  /// Runs the body once. With buckets, it gets the padded inputs and gives padded results.
  Bundled follow(const Call& call, FollowedCall& run, bool pads = true) {
    c10::SmallVector<std::optional<Slot>, 4> slots;
    for (std::size_t i = 0; pads && call.plan && i < call.in.leaves.size(); ++i)
      slots.push_back(call.plan->padded_slot(call.in, i, call.fit.buckets));
    const EagerRunner::Rules rules{
        .refuses_waits = options().capture.breaks == Breaks::refuse && !options().fallback,
        .refuses_bad_indices = call.fit.changed()};
    const auto follower = std::make_shared<Follower>(run, call.device, follows_on_cpu(), rules,
                                                     run.checkpoint ? &*run.checkpoint : nullptr);
    has_run_.store(true, std::memory_order_relaxed);
    return follower->run(*body_, call.in, slots, call.device);
  }

  void count(Call& call, Kind& kind, FollowedCall& run) {
    call.is_eager = run.served_work == 0;
    if (run.has_differed) ++counts_.failed_guards;
    if (run.is_replay()) {
      state_.budget.on_replay(run.served_time);
      if (run.has_differed || run.has_recorded || run.is_unfollowed) ++counts_.resumed;
    } else {
      ++counts_.eager(run.why);
      if (run.served_work == 0 && run.has_recorded) state_.budget.on_eager_call(run.eager_time);
    }

    std::unique_lock lock{state_.mutex};
    if (!run.summary.graphs.empty()) state_.latest = std::move(run.summary);
    kind.has_replayed = kind.has_replayed || run.is_replay();
    kind.misses = run.is_replay() ? 0 : kind.misses + 1;
    kind.why = run.why == Why::early ? Why::cost : run.why;
    if (run.why != Why::no_gpu) misses_ = run.is_replay() ? 0 : misses_ + 1;
    const bool is_failure = run.failure && state_.notices.is_new(*run.failure);
    const bool gains_nothing = !run.failure && misses_ >= calls_before_warning && !has_warned_;
    std::optional<Obstacle> notice = is_failure ? run.failure : std::nullopt;
    if (gains_nothing) notice = explain(call, kind, run);
    has_warned_ = has_warned_ || (gains_nothing && notice);
    lock.unlock();
    if (notice)
      state_.notices.tell(*notice, is_failure ? Why::fallback : Why::cost, options().on_fallback);
  }

  /// Why calls keep gaining nothing, as far as this one shows it.
  [[gnu::cold]] std::optional<Obstacle> explain(const Call& call, const Kind& kind,
                                                const FollowedCall& run) const {
    if (kind.calls > 2 || families_[1].empty()) return run.trouble.explain();
    return what_varies(call.family(),
                       call.family().equals(families_[1]) ? families_[0] : families_[1],
                       call.host_words, call.in, body_->input_paths(call.in.extents));
  }

  // Padding.

  /// A padded call stands only if the padding has been checked for the path that it takes.
  Bundled serve_padded(Call& call, const std::shared_ptr<Kind>& kind) {
    if (!has_run_ && !options().fallback) return serve_first_padded(call, kind);
    FollowedCall::Terms terms = terms_for(call, *kind);
    terms.is_padded = true;
    std::optional<FollowedCall> run;
    Bundled out;
    std::optional<CutRule> rule;
    if (padding_.rule_for(call, *kind, std::nullopt)) {
      out = follow(call, run.emplace(state_, kind, terms));
      rule = padding_.rule_for(call, *kind, run->path);
    }
    if (!rule) {
      // The check has to start from the state that the call has found.
      const bool stands = run && run->has_written;
      if (run && !stands) run->undo();
      std::optional<PaddingVerdict> verdict = padding_.check(call, *kind, /*is_call=*/true);
      if (verdict) padding_.reserve_largest(call);
      if (verdict && !stands) out = follow(call, run.emplace(state_, kind, terms));
      if (!verdict || (call.fit.padded() && !verdict->rule.is_for(out.tensors))) {
        if (run && run->has_written) throw Exception{unchecked_padding()};
        if (verdict) run->undo();
        call.why = call.why.value_or(Why::guard);
        return run_plainly(call);
      }
      rule = padding_.learn(*kind, *std::move(verdict), run->path);
    }
    if (call.fit.padded()) cut_padding(out, rule->cuts(call.fit));
    count(call, *kind, *run);
    return out;
  }

  /// The first run of a body may make state, which a check could not take back. So that run is the
  /// call itself, unpadded. The check comes after it, and undoes the call if it fails.
  [[gnu::cold]] Bundled serve_first_padded(Call& call, const std::shared_ptr<Kind>& kind) {
    FollowedCall run{state_, kind, {.is_only_watched = true}};
    run.save_named_state(run.checkpoint.emplace());
    Bundled out;
    try {
      out = follow(call, run, /*pads=*/false);
    } catch (const Exception&) {
      // A check can tell more about an index that is out of range.
      if (run.was_refused) (void)padding_.check(call, *kind, /*is_call=*/true);
      throw;
    }
    try {
      if (run.why != Why::no_gpu) (void)prepare_kind(call, kind, /*is_call=*/true);
    } catch (...) {
      run.undo();
      throw;
    }
    ++counts_.eager(call.why.value_or(run.why));
    return out;
  }

  [[gnu::cold]] static Error unchecked_padding() {
    return make_error(Errc::replay_mismatch,
                      "a padded call has written state and then taken a path whose padding could "
                      "not be checked, so that state may hold the padding's effects; prepare each "
                      "path, or name what selects it in GraphedOptions::key");
  }

  // Preparing.

  /// Makes the graphs of `example` for each instance, and checks the padding that smaller calls in
  /// its buckets would have, on parts of it.
  [[gnu::cold]] void prepare(const Flat& example) {
    Flat fitted = example;
    Call call{fitted};
    if (!admit(call)) return;
    const Visit visit{state_, call};
    const std::optional<std::uint64_t> path = prepare_kind(call, visit.kind, /*is_call=*/false);
    if (path && call.plan) check_smaller_calls(example, call, *visit.kind, *path);
  }

  /// Checks the padding and makes the graphs. Gives the path of the body if both have succeeded.
  std::optional<std::uint64_t> prepare_kind(Call& call, const std::shared_ptr<Kind>& kind,
                                            bool is_call) {
    std::optional<PaddingVerdict> verdict;
    if (call.fit.changed() && !(verdict = padding_.check(call, *kind, is_call)))
      return std::nullopt;
    std::optional<std::uint64_t> path;
    for (std::size_t instance = 0; instance < (is_call ? 1 : options().instances); ++instance) {
      const std::optional<std::size_t> named = is_call ? std::nullopt : std::optional{instance};
      if (call.plan) padding_.reserve_largest(call, named);
      path = rehearse(call, kind, named);
      if (!path) return std::nullopt;
    }
    if (verdict) padding_.learn(*kind, *std::move(verdict), *path);
    return path;
  }

  /// Runs the body until a run finds a graph for each of its segments, and undoes each run. Gives
  /// the path of the last run, unless some segment cannot be captured. Only `prepare` names an
  /// `instance`, and only there is that an error.
  std::optional<std::uint64_t> rehearse(const Call& call, const std::shared_ptr<Kind>& kind,
                                        std::optional<std::size_t> instance) {
    constexpr int most_runs = 16;
    Solitude outside{state_};
    LastingEffects lasting;
    for (int runs = 1;; ++runs) {
      FollowedCall::Terms terms = terms_for(call, *kind);
      terms.is_rehearsal = true;
      terms.instance = instance;
      terms.solitude = &outside;
      FollowedCall run{state_, kind, terms};
      Checkpoint& checkpoint = run.checkpoint.emplace();
      checkpoint.before_first_write = [&] { outside.be_alone(); };
      {
        const auto undo = finally([&] { run.undo(); });
        run.save_named_state(checkpoint);
        (void)follow(call, run);
      }
      lasting.add(checkpoint);
      if (run.failure && instance && !options().fallback) throw Refusal{*run.failure};
      if (run.failure) state_.tell_once(*run.failure);
      if (run.failure || run.why == Why::no_gpu) return std::nullopt;
      const std::scoped_lock lock{state_.mutex};
      kind->is_prepared = true;
      if (!run.summary.graphs.empty()) state_.latest = run.summary;
      if ((!run.has_recorded && !run.needs_another_run) || runs == most_runs) return run.path;
    }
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
      quietly([&] { verdict = padding_.compare(call, kind, padding_.results_to_check()); });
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
    bool has_own_kernels = std::ranges::any_of(
        state_.latest.breaks, [](const auto& each) { return each.second == BreakCause::look; });
    for (const auto& weak : state_.latest.graphs) {
      const auto graph = weak.lock();
      has_own_kernels = has_own_kernels || (graph && graph->body->has_own_kernels());
    }
    return has_own_kernels && std::ranges::any_of(call.in.leaves, is_integers);
  }

  /// The graphs may use memory that only the body keeps, so it has to go last.
  std::shared_ptr<Body> body_;
  FollowingState state_;
  BucketPlans plans_;
  PaddingGuard padding_{state_, *body_};
  Counts counts_;
  std::atomic<bool> has_run_ = false;

  // The rest is under the lock of the state.
  /// The calls since the last replay, of any kind.
  std::size_t misses_ = 0;
  bool has_warned_ = false;
  /// Keys without buckets: the first to come, and the latest two that were new.
  std::optional<CacheKey> first_family_;
  std::array<CacheKey, 2> families_;
};

}  // namespace reprise::detail
