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
#include "reprise/cache/host_calls.hpp"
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
    state_.budget.renew();
    first_family_.reset();
  }

 private:
  /// So many calls in a row gain nothing before the user is told.
  static constexpr std::size_t calls_before_warning = 16;

  struct Call {
    Flat& in;
    c10::Device device = c10::kCPU;
    std::shared_ptr<const BucketPlan> plan{};
    Fit fit{};
    Views views{};
    CacheKey key{};
    HostWords host_words{};
    /// Why it runs without a follower, if it does. A call inside a capture is not counted.
    std::optional<Why> why{};
    /// No graph has had a part in it.
    bool is_eager = true;

    /// The key without its buckets.
    [[nodiscard]] c10::IntArrayRef family() const {
      return {key.data(), key.size() - fit.buckets.size() - fit.lengths.size()};
    }
  };

  /// Keeps a call inside the gate while it lives.
  class Visit {
   public:
    Visit(FollowingState& state, const CacheKey& key) : state_(&state) {
      CallGate::Lock lock{state.mutex};
      state.gate.enter(lock);
      kind = state.table.kind_of(key);
    }
    Visit(Visit&&) = delete;
    ~Visit() {
      CallGate::Lock lock{state_->mutex};
      state_->gate.leave(lock);
    }

    std::shared_ptr<Kind> kind;

   private:
    FollowingState* state_;
  };

  [[nodiscard]] const GraphedOptions& options() const { return state_.options; }
  static bool follows_on_cpu() { return static_cast<bool>(cpu_graphs_for_testing()); }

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
    if (call.why == Why::size) visit.emplace(state_, CacheKey{});
    const auto join = [&] {
      if (is_ordered) order_for(call.device).join(call.device);
    };
    join();
    const auto publish = finally(join);
    // Narrowing may be the very thing that was refused.
    if (call.why == Why::fallback) call.in = call.views.widened(call.in);
    const Timer timer;
    Bundled out = run_eagerly(*body_, call.in, call.device);
    if (is_ordered) state_.budget.on_eager_call(timer.elapsed());
    if (call.why) ++counts_.eager(*call.why);
    return out;
  }

  LaunchOrder& order_for(c10::Device device) {
    const std::scoped_lock lock{state_.mutex};
    const std::size_t index = state_.instance_of_stream.find(device, options().instances);
    return *state_.instances[{index, device.index()}].pool.order;
  }

  Bundled serve(Call& call) {
    const Visit visit{state_, call.key};
    call.why = reason_not_to_follow(call, *visit.kind);
    if (call.why) return run_plainly(call);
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
    // While new kinds keep coming and none comes again, a first sight is not worth recording.
    const bool is_fleeting = is_new && misses_ >= calls_before_warning;
    if (!is_fleeting && kind.is_worth_following()) return std::nullopt;
    ++kind.misses;
    if (kind.stays_on_cpu && call.device.is_cpu() && !follows_on_cpu()) return Why::no_gpu;
    ++misses_;
    return kind.why.value_or(Why::cost);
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
  Bundled follow(const Call& call, FollowedCall& run) {
    c10::SmallVector<std::optional<Slot>, 4> slots;
    for (std::size_t i = 0; call.plan && i < call.in.leaves.size(); ++i)
      slots.push_back(call.plan->padded_slot(call.in, i, call.fit.buckets));
    const EagerRunner::Rules rules{
        .refuses_waits = options().capture.breaks == Breaks::refuse && !options().fallback,
        .refuses_bad_indices = call.fit.changed()};
    const auto follower = std::make_shared<Follower>(run, call.device, follows_on_cpu(), rules,
                                                     run.checkpoint ? &*run.checkpoint : nullptr);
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
    std::optional<PaddingVerdict> verdict;
    if (!rule_for(call, *kind, std::nullopt)) {
      verdict = check_padding(call, *kind, /*is_call=*/true);
      if (!verdict) return run_plainly(call);
    }

    FollowedCall::Terms terms = terms_for(call, *kind);
    terms.is_padded = true;
    FollowedCall run{state_, kind, terms};
    Bundled out = follow(call, run);
    std::optional<CutRule> rule = verdict ? std::nullopt : rule_for(call, *kind, run.path);
    if (!rule) {
      const auto undo = [&] {
        if (run.checkpoint) Modes::plain(/*grad=*/false).run([&] { run.checkpoint->restore(); });
      };
      try {
        if (!verdict) verdict = check_padding(call, *kind, /*is_call=*/true);
      } catch (...) {
        undo();
        throw;
      }
      if (!verdict || (call.fit.padded() && !verdict->rule.is_for(out.tensors))) {
        if (run.has_written) throw Exception{unchecked_padding()};
        undo();
        call.why = call.why.value_or(Why::guard);
        return run_plainly(call);
      }
      rule = learn(*kind, *std::move(verdict), run.path);
    }
    if (call.fit.padded()) cut(out, rule->cuts(call.fit));
    count(call, *kind, run);
    return out;
  }

  [[gnu::cold]] static Error unchecked_padding() {
    return make_error(Errc::replay_mismatch,
                      "a padded call has written state and then taken a path whose padding could "
                      "not be checked, so that state may hold the padding's effects; prepare each "
                      "path, or name what selects it in GraphedOptions::key");
  }

  std::optional<CutRule> rule_for(const Call& call, const Kind& kind,
                                  std::optional<std::uint64_t> path) {
    const std::scoped_lock lock{state_.mutex};
    if (kind.checked_gradients != checks_gradients()) return std::nullopt;
    const CutRule* const rule = kind.padding.rule_for(call.fit, path);
    return rule != nullptr ? std::optional{*rule} : std::nullopt;
  }

  [[nodiscard]] bool checks_gradients() const {
    return state_.results->seeded != 0 && at::GradMode::is_enabled();
  }

  CutRule learn(Kind& kind, PaddingVerdict verdict, std::uint64_t path) {
    verdict.rule.kind = path;
    const std::scoped_lock lock{state_.mutex};
    if (std::exchange(kind.checked_gradients, checks_gradients()) != checks_gradients())
      kind.padding.rules.clear();
    kind.padding.learn(verdict);
    return std::move(verdict.rule);
  }

  /// Runs the body several times, padded and not, and undoes those runs. Throws if the padding
  /// changes the answer, unless the call may fall back. If it gives nothing, it has set `why`.
  [[gnu::cold]] std::optional<PaddingVerdict> check_padding(Call& call, Kind& kind, bool is_call) {
    std::unique_lock lock{state_.mutex};
    // The first call of a body may make state, which no rollback could take back.
    const bool is_first =
        is_call && state_.budget.replays() + counts_.eager_calls() == 0 && !is_prepared_;
    const bool is_dear = is_call && !kind.padding.failure && !is_first &&
                         kind.padding.checks++ >= PaddingHistory::free_checks;
    std::optional<Obstacle> failure = kind.padding.failure;
    const bool tries_values = !kind.padding.values_tried;
    const bool with_gradients = checks_gradients();
    const bool is_alone = state_.writes_state || !options().capture.state.empty();
    lock.unlock();
    call.why = is_dear ? Why::cost : Why::early;
    if (is_first || (is_dear && !state_.budget.is_in_credit())) return std::nullopt;

    if (!failure) {
      const Timer timer;
      const auto charge =
          finally([&] { state_.budget.spend(is_dear ? timer.elapsed() : Seconds{}); });
      try {
        Solitude outside{state_};
        if (is_alone) outside.be_alone();
        std::optional<PaddingVerdict> verdict =
            compare_padded(call, outside, with_gradients, tries_values);
        if (verdict) call.why.reset();
        return verdict;
      } catch (...) {
        failure = current_obstacle();
      }
    }
    lock.lock();
    if (is_lasting(failure->code)) kind.padding.failure = failure;
    const bool may_fall_back = options().fallback || call.device.is_cpu() != follows_on_cpu();
    const bool is_new = may_fall_back && state_.notices.is_new(*failure);
    lock.unlock();
    if (!may_fall_back) throw Refusal{*failure};
    if (is_new) state_.notices.tell(*failure, Why::fallback, options().on_fallback);
    call.why = Why::fallback;
    return std::nullopt;
  }

  std::optional<PaddingVerdict> compare_padded(const Call& call, Solitude& outside,
                                               bool with_gradients, bool tries_values) {
    std::optional<TracedBody> traced;
    if (with_gradients) traced.emplace(*body_, state_.results->seeded, std::nullopt);
    const c10::Device device =
        call.device.is_cpu() ? gpu_used_by(*body_, call.in, options().capture).value_or(call.device)
                             : call.device;
    if (device.is_cuda()) order_for(device).join(device);
    PaddingProbe probe;
    if (call.fit.at_edge) probe.remedy = by_remedy;
    WarmUp warm_up{open_context(device), traced ? *traced : *body_, options().capture};
    warm_up.allowances.windows = warm_up.allowances.norms = false;
    warm_up.state().company = [&] { outside.be_alone(); };
    warm_up.state().inspector = &probe;
    if (!traced && at::GradMode::is_enabled())
      warm_up.state().gradients.emplace(std::vector<WeakTensor>{});
    return PaddingCheck{warm_up, probe, *call.plan, call.views.widened(call.in), call.fit}.run(
        options().pad_random, tries_values);
  }

  /// Takes the padding off the results.
  static void cut(Bundled& out, const Cuts& cuts) {
    for (std::size_t i = 0; i < out.tensors.size(); ++i) {
      at::Tensor& result = out.tensors[i];
      if (out.kinds[i] == LeafKind::in_place || result.sizes() == c10::IntArrayRef{cuts[i]})
        continue;
      const bool is_alone = result.use_count() == 1 && result.storage().use_count() == 1;
      if (is_alone && !result.requires_grad() && result.is_contiguous() &&
          result.sizes().slice(1) == c10::IntArrayRef{cuts[i]}.slice(1)) {
        result.unsafeGetTensorImpl()->set_sizes_contiguous(
            cuts[i]);  // The first rows need no copy.
      } else {
        result = corner(result, cuts[i]).clone();
      }
    }
  }

  // Preparing.

  /// Makes the graphs of `example` for each instance, and checks the padding that smaller calls in
  /// its buckets would have, on parts of it.
  [[gnu::cold]] void prepare(const Flat& example) {
    Flat fitted = example;
    Call call{fitted};
    if (!admit(call)) return;
    const Visit visit{state_, call.key};
    std::optional<PaddingVerdict> verdict;
    if (call.fit.changed() && !(verdict = check_padding(call, *visit.kind, /*is_call=*/false)))
      return;
    std::optional<std::uint64_t> path;
    for (std::size_t instance = 0; instance < options().instances; ++instance) {
      path = rehearse(call, visit.kind, instance);
      if (!path) return;
    }
    if (verdict) learn(*visit.kind, *std::move(verdict), *path);
    if (call.plan) check_smaller_calls(example, call, *visit.kind, *path);
  }

  /// Runs the body until a run finds a graph for each of its segments, and undoes each run. Gives
  /// the path of the last run, unless some segment cannot be captured.
  std::optional<std::uint64_t> rehearse(const Call& call, const std::shared_ptr<Kind>& kind,
                                        std::size_t instance) {
    constexpr int most_runs = 8;
    Solitude outside{state_};
    LastingEffects lasting;
    for (int runs = 1;; ++runs) {
      FollowedCall::Terms terms = terms_for(call, *kind);
      terms.is_rehearsal = true;
      terms.instance = instance;
      FollowedCall run{state_, kind, terms};
      run.solitude = &outside;
      Checkpoint& checkpoint = run.checkpoint.emplace();
      checkpoint.before_first_write = [&] { outside.be_alone(); };
      {
        const auto undo =
            finally([&] { Modes::plain(/*grad=*/false).run([&] { checkpoint.restore(); }); });
        for (const at::Tensor& state : options().capture.state)
          checkpoint.before_use(state, Access::write_part);
        (void)follow(call, run);
      }
      lasting.add(checkpoint);
      if (run.failure && !options().fallback) throw Refusal{*run.failure};
      std::unique_lock lock{state_.mutex};
      is_prepared_ = true;
      if (run.failure && state_.notices.is_new(*run.failure)) {
        lock.unlock();
        state_.notices.tell(*run.failure, Why::fallback, options().on_fallback);
      }
      if (run.failure || run.why == Why::no_gpu) return std::nullopt;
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
      if (!admit(call) || call.key != first.key || rule_for(call, kind, path)) continue;
      // Nothing that an example of reprise's own making shows against the body counts.
      std::optional<PaddingVerdict> verdict;
      quietly([&] {
        Solitude outside{state_};
        if (state_.writes_state) outside.be_alone();
        verdict = compare_padded(call, outside, kind.checked_gradients, !kind.padding.values_tried);
      });
      verdict && !verdict->doubtful ? void(learn(kind, *std::move(verdict), path))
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
  Counts counts_;

  // The rest is under the lock of the state.
  /// The calls since the last replay, of any kind.
  std::size_t misses_ = 0;
  bool has_warned_ = false;
  bool is_prepared_ = false;
  /// Keys without buckets: the first to come, and the latest two that were new.
  std::optional<CacheKey> first_family_;
  std::array<CacheKey, 2> families_;
};

}  // namespace reprise::detail
