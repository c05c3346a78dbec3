#pragma once

// Serves and prepares the calls of a `Graphed` that run the body. A call whose padding has not been
// checked for its path may take several runs, of which only one stands.

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "reprise/cache/followed_call.hpp"
#include "reprise/cache/padding_guard.hpp"
#include "reprise/cache/tally.hpp"
#include "reprise/script/follower.hpp"
#include "reprise/state/unseen_writes.hpp"

namespace reprise::detail {

/// Its functions are called inside the gate, and without the lock of the state.
class Following {
 public:
  Following(CacheState& state, PaddingGuard& padding, Tally& tally, Body& body)
      : state_(&state), padding_(&padding), tally_(&tally), body_(&body) {}

  /// Gives nothing if the call has to be eager, and then sets its `why`.
  std::optional<Bundled> serve(AdmittedCall& call, const std::shared_ptr<Kind>& kind) {
    if (call.fit.changed()) return serve_padded(call, kind);
    FollowedCall run{*state_, kind, call.patience, terms_for(call, *kind)};
    Bundled out = follow(call, run);
    count(call, *kind, run);
    return out;
  }

  /// Checks the padding and makes the graphs. Gives the path of the body if both have succeeded.
  /// A call that `is_checked` has been through here before.
  std::optional<std::uint64_t> prepare(AdmittedCall& call, const std::shared_ptr<Kind>& kind,
                                       bool is_call, bool is_checked = false) {
    if (!call.patience.allows_step()) return std::nullopt;
    std::optional<PaddingVerdict> verdict;
    if (call.fit.changed() && !is_checked && !(verdict = padding_->check(call, *kind, is_call)))
      return std::nullopt;
    std::optional<std::uint64_t> path;
    for (std::size_t instance = 0; instance < (is_call ? 1 : state_->options.instances);
         ++instance) {
      const std::optional<std::size_t> named = is_call ? std::nullopt : std::optional{instance};
      if (call.plan) padding_->reserve_largest(call, named);
      path = rehearse(call, kind, named);
      if (!path) return std::nullopt;
    }
    if (verdict) padding_->learn(*kind, *std::move(verdict), *path);
    return path;
  }

 private:
  FollowedCall::Terms terms_for(const AdmittedCall& call, const Kind& kind) {
    FollowedCall::Terms terms;
    for (std::size_t i = 0; i < call.host_words.all; ++i)
      terms.seed = mix(terms.seed + 1, call.key[i]);
    terms.is_listed = tally_->is_listed(call, kind);
    return terms;
  }

  /// Runs the body once. With buckets, it gets the padded inputs and gives padded results.
  Bundled follow(const AdmittedCall& call, FollowedCall& run, bool pads = true) {
    c10::SmallVector<std::optional<Slot>, 4> slots;
    for (std::size_t i = 0; pads && call.plan && i < call.in.leaves.size(); ++i)
      slots.push_back(call.plan->padded_slot(call.in, i, call.fit.buckets));
    const EagerRunner::Rules rules{
        .refuses_waits = run.refuses_waits() && !state_->options.fallback,
        .refuses_bad_indices = call.fit.changed()};
    const auto follower = std::make_shared<Follower>(run, call.device, follows_on_cpu(), rules,
                                                     run.checkpoint ? &*run.checkpoint : nullptr);
    state_->has_run.store(true, std::memory_order_relaxed);
    return follower->run(*body_, call.in, slots, call.device);
  }

  void count(AdmittedCall& call, Kind& kind, FollowedCall& run) {
    call.is_eager = run.served_work == 0;
    call.unfinished = std::move(run.unfinished);
    if (run.has_differed) ++state_->counts.failed_guards;
    if (run.is_replay()) {
      state_->budget.on_replay(run.served_time);
      if (run.has_differed || run.has_recorded || run.is_unfollowed) ++state_->counts.resumed;
    } else {
      ++state_->counts.eager(run.why);
      if (run.served_work == 0 && run.has_recorded) state_->budget.on_eager_call(run.eager_time);
    }

    if (!run.summary.graphs.empty()) {
      const std::scoped_lock lock{state_->mutex};
      state_->latest = std::move(run.summary);
    }
    tally_->end(call, kind, run.is_replay(), run);
  }

  /// A padded call stands only if the padding has been checked for the path that it takes.
  std::optional<Bundled> serve_padded(AdmittedCall& call, const std::shared_ptr<Kind>& kind) {
    if (!state_->has_run && !state_->options.fallback) return serve_first_padded(call, kind);
    FollowedCall::Terms terms = terms_for(call, *kind);
    terms.is_padded = true;
    std::optional<FollowedCall> run;
    Bundled out;
    std::optional<CutRule> rule;
    if (padding_->rule_for(call, *kind, std::nullopt)) {
      if (!kind->has_replayed) padding_->reserve_largest(call);
      out = follow(call, run.emplace(*state_, kind, call.patience, terms));
      rule = padding_->rule_for(call, *kind, run->path);
    }
    if (!rule) {
      // The check has to start from the state that the call has found.
      const bool stands = run && run->has_written;
      if (run && !stands) run->undo();
      if (!stands && call.patience.is_none()) return call.why = Why::unprepared, std::nullopt;
      (void)call.patience.allows_step();
      std::optional<PaddingVerdict> verdict = padding_->check(call, *kind, /*is_call=*/true);
      if (verdict) padding_->reserve_largest(call);
      if (verdict && !stands) out = follow(call, run.emplace(*state_, kind, call.patience, terms));
      if (!verdict || (call.fit.padded() && !verdict->rule.is_for(out.tensors))) {
        if (run && run->has_written) throw Exception{unchecked_padding()};
        if (verdict) run->undo();
        call.why = call.why.value_or(Why::guard);
        return std::nullopt;
      }
      rule = padding_->learn(*kind, *std::move(verdict), run->path);
    }
    if (call.fit.padded()) cut_padding(out, rule->cuts(call.fit));
    count(call, *kind, *run);
    return out;
  }

  /// The first run of a body may make state, which a check could not take back. So that run is the
  /// call itself, unpadded. The check comes after it, and undoes the call if it fails.
  [[gnu::cold]] Bundled serve_first_padded(AdmittedCall& call, const std::shared_ptr<Kind>& kind) {
    FollowedCall run{*state_, kind, call.patience, {.is_only_watched = true}};
    (void)call.patience.allows_step();  // A first run loads libraries, and so counts as a step.
    run.save_named_state(run.checkpoint.emplace());
    Bundled out;
    try {
      out = follow(call, run, /*pads=*/false);
    } catch (const Exception&) {
      // A check can tell more about an index that is out of range.
      if (run.was_refused) (void)padding_->check(call, *kind, /*is_call=*/true);
      throw;
    }
    try {
      if (run.why != Why::no_gpu) (void)prepare(call, kind, /*is_call=*/true);
    } catch (...) {
      run.undo();
      throw;
    }
    // The next call may have to check the padding as well as record the body.
    if (call.device.is_cuda()) quietly([&] { GapProbe{current_stream_of(call.device)}.load(); });
    ++state_->counts.eager(call.why.value_or(run.why));
    return out;
  }

  [[gnu::cold]] static Error unchecked_padding() {
    return make_error(Errc::replay_mismatch,
                      "a padded call has written state and then taken a path whose padding could "
                      "not be checked, so that state may hold the padding's effects; set that "
                      "state anew. To prevent this, call prepare for each path, or name what "
                      "selects the path in GraphedOptions::key");
  }

  /// Runs the body until a run finds a graph for each of its segments, and undoes each run. Gives
  /// the path of the last run, unless some segment cannot be captured. Only `prepare` names an
  /// `instance`, and only there is that an error.
  std::optional<std::uint64_t> rehearse(AdmittedCall& call, const std::shared_ptr<Kind>& kind,
                                        std::optional<std::size_t> instance) {
    constexpr int most_runs = 16;
    Solitude outside{*state_};
    FollowedCall::Terms terms = terms_for(call, *kind);
    terms.is_rehearsal = true;
    terms.instance = instance;
    terms.solitude = &outside;
    LastingEffects lasting;
    // A raw launch may write to what operators only read, so the first run watches that memory.
    std::optional<Rollback> watched;
    if (state_->options.capture.rollback) watched.emplace(&Checkpoint::allocate);
    for (int runs = 1;; ++runs) {
      FollowedCall run{*state_, kind, call.patience, terms};
      run_and_undo(call, run, outside, runs == 1 && watched ? &*watched : nullptr);
      if (runs == 1 && watched && !has_changed(*watched)) watched.reset();
      const bool is_last = (!run.has_recorded && !run.needs_another_run) || runs == most_runs;
      if (watched && run.may_have_raw_work && (is_last || run.failure)) {
        outside.be_alone();
        undo_raw_writes(*watched, [&](bool /*vary_inputs*/) {
          FollowedCall again{*state_, kind, call.patience, terms};
          run_and_undo(call, again, outside, nullptr);
        });
      }
      lasting.add(*run.checkpoint);
      if (run.failure && instance && !state_->options.fallback) throw Refusal{*run.failure};
      if (run.failure) state_->tell_once(*run.failure);
      if (run.failure || run.why == Why::no_gpu) return std::nullopt;
      const std::scoped_lock lock{state_->mutex};
      kind->is_prepared = true;
      if (!run.summary.graphs.empty()) state_->latest = run.summary;
      if (is_last) return run.path;
    }
  }

  void run_and_undo(const AdmittedCall& call, FollowedCall& run, Solitude& outside,
                    Rollback* watched) {
    Checkpoint& checkpoint = run.checkpoint.emplace();
    checkpoint.before_first_write = [&outside] { outside.be_alone(); };
    checkpoint.watched = watched;
    const auto undo = finally([&] { run.undo(); });
    run.save_named_state(checkpoint);
    (void)follow(call, run);
  }

  static bool has_changed(Rollback& watched) {
    bool found = false;
    Modes::plain(/*grad=*/false).run([&] { found = watched.find_suspects(/*late=*/false); });
    return found;
  }

  /// Puts back those changes of the `watched` memory that one more `run` makes again.
  static void undo_raw_writes(Rollback& watched, c10::function_ref<void(bool)> run) {
    if (!has_changed(watched)) return;
    UnseenWrites{watched, [&] { watched.restore(); }}.judge(/*has_unseen_work=*/true,
                                                            /*on_gpu=*/true, run);
  }

  CacheState* state_;
  PaddingGuard* padding_;
  Tally* tally_;
  Body* body_;
};

}  // namespace reprise::detail
