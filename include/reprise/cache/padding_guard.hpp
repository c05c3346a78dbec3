#pragma once

// Decides whether a call may be padded. That takes a check of its kind and of the path
// that it takes through the body.

#include <cstdint>
#include <mutex>
#include <optional>
#include <utility>

#include "reprise/cache/admitted_call.hpp"
#include "reprise/cache/cache_state.hpp"
#include "reprise/capture/used_device.hpp"

namespace reprise::detail {

/// Takes the padding off the results.
inline void cut_padding(Bundled& out, const Cuts& cuts) {
  for (std::size_t i = 0; i < out.tensors.size(); ++i) {
    at::Tensor& result = out.tensors[i];
    const c10::IntArrayRef sizes = cuts[i];
    if (out.kinds[i] == LeafKind::in_place || result.sizes() == sizes) continue;
    // The first rows of a tensor that nobody else holds need no copy.
    const bool is_alone = result.use_count() == 1 && result.storage().use_count() == 1;
    if (is_alone && !result.requires_grad() && result.is_contiguous() &&
        result.sizes().slice(1) == sizes.slice(1)) {
      result.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    } else {
      result = corner(result, sizes).clone();
    }
  }
}

/// Its functions are called inside the gate, and without the lock of the state.
class PaddingGuard {
 public:
  PaddingGuard(CacheState& state, Body& body) : state_(&state), body_(&body) {}

  /// How to cut the results, if a check has covered this call on that `path`, or on any.
  std::optional<CutRule> rule_for(const AdmittedCall& call, const Kind& kind,
                                  std::optional<std::uint64_t> path) {
    const std::scoped_lock lock{state_->mutex};
    if ((results_to_check(kind) & ~kind.checked_results) != 0) return std::nullopt;
    const CutRule* const rule = kind.padding.rule_for(call.fit, path);
    return rule != nullptr ? std::optional{*rule} : std::nullopt;
  }

  CutRule learn(Kind& kind, PaddingVerdict verdict, std::uint64_t path) {
    verdict.rule.kind = path;
    const std::scoped_lock lock{state_->mutex};
    const ResultSet results = results_to_check(kind);
    if ((results & ~std::exchange(kind.checked_results, results)) != 0) kind.padding.rules.clear();
    kind.padding.learn(verdict);
    return std::move(verdict.rule);
  }

  /// Runs the body several times, padded and not, and undoes those runs. Throws if the padding
  /// changes the answer, unless the call may fall back. If it gives nothing, it has set `why`.
  [[gnu::cold]] std::optional<PaddingVerdict> check(AdmittedCall& call, Kind& kind, bool is_call) {
    std::unique_lock lock{state_->mutex};
    std::optional<Obstacle> failure = kind.padding.failure;
    const bool guesses = results_to_check(kind) != 0 && state_->results->seeded == 0;
    if (guesses && kind.gradient_failure) return call.why = Why::fallback, std::nullopt;
    const bool is_dear =
        is_call && !failure && kind.padding.checks++ >= PaddingHistory::free_checks;
    lock.unlock();
    call.why = is_dear ? Why::cost : Why::early;
    if (is_dear && !state_->budget.is_in_credit()) return std::nullopt;

    if (!failure) {
      const Timer timer;
      const auto charge = finally([&] {
        if (is_dear) return state_->budget.spend(timer.elapsed());
        if (call.patience.is_brief()) state_->budget.advance(timer.elapsed());
      });
      try {
        std::optional<PaddingVerdict> verdict =
            guesses ? compare_on_guess(call, kind) : compare(call, kind, results_to_check(kind));
        if (verdict) call.why.reset();
        return verdict;
      } catch (...) {
        failure = current_obstacle();
      }
    }
    lock.lock();
    if (is_lasting(failure->code)) kind.padding.failure = failure;
    lock.unlock();
    // A call with all inputs on the CPU may not use a GPU at all.
    const bool is_from_host = call.device.is_cpu() && !follows_on_cpu();
    if (!state_->options.fallback && !is_from_host) throw Refusal{*failure};
    state_->tell_once(*failure);
    call.why = Why::fallback;
    return std::nullopt;
  }

  /// The runs of a check, which include the gradients of some `results`. Gives nothing if others
  /// have disturbed them, or if a slow call on another thread has kept them from taking place.
  [[gnu::cold]] std::optional<PaddingVerdict> compare(const AdmittedCall& call, const Kind& kind,
                                                      ResultSet results) {
    Solitude outside{*state_};
    try {
      return compare_outside_gate(call, kind, results, outside);
    } catch (...) {
      if (!outside.was_kept_waiting()) throw;
      return std::nullopt;
    }
  }

  /// A pool that has grown by small steps is too fragmented for a large graph. So a new pool is
  /// sized by a capture of the largest bucket. That runs the body, and undoes those runs.
  [[gnu::cold]] void reserve_largest(AdmittedCall& call, std::optional<std::size_t> index = {}) {
    const GraphedOptions& options = state_->options;
    const Fit::Sizes largest = call.plan->largest();
    if (!call.device.is_cuda() || options.max_bytes != 0 || !options.capture.rollback ||
        largest == call.fit.buckets || state_->results->seeded != 0) {
      return;
    }
    Instance& instance = state_->instance_for(call.device, index);
    std::unique_lock lock{state_->mutex};
    if (!instance.pool.pool.expired() || instance.has_tried_to_reserve) return;
    if (!call.patience.allows_step()) return;
    instance.has_tried_to_reserve = true;
    SharedPool pool = instance.pool;
    lock.unlock();

    // If this fails, the pool grows as it can.
    quietly([&] {
      Solitude outside{*state_};
      if (state_->may_write()) outside.be_alone();
      pool.order->join(call.device);
      CaptureOptions plain = options.capture;
      plain.fuse = plain.verify = false;
      plain.breaks = Breaks::refuse;
      PaddingProbe probe;
      WarmUp warm_up{open_context(call.device), *body_, plain};
      watch(warm_up, probe, outside, /*is_traced=*/false);
      const Signature exact = signature_of("input", call.in, body_->input_paths, call.device);
      auto graph =
          capture_graph(warm_up, {call.plan->padded(exact, call.in, largest), call.in}, &pool,
                        {.level = Effort::Level::plain, .is_in_call = true, .only_reserves = true});
      const std::scoped_lock again{state_->mutex};
      if (!instance.pool.pool.expired()) return;
      instance.pool = pool;
      instance.reservation = std::move(graph);
    });
  }

  /// Until backward has run through some result, it could run through any. The first backward pass
  /// through a snapshot runs the body again without padding, and so needs no check.
  [[nodiscard]] ResultSet results_to_check(const Kind& kind) const {
    if (!at::GradMode::is_enabled()) return 0;
    const ResultSet seeded = state_->results->seeded;
    return seeded != 0 || !kind.follows ? seeded : ~ResultSet{0};
  }

 private:
  [[gnu::cold]] std::optional<PaddingVerdict> compare_outside_gate(const AdmittedCall& call,
                                                                   const Kind& kind,
                                                                   ResultSet results,
                                                                   Solitude& outside) {
    const CaptureOptions& options = state_->options.capture;
    std::unique_lock lock{state_->mutex};
    const bool tries_values = !kind.padding.values_tried;
    lock.unlock();
    if (state_->may_write()) outside.be_alone();

    std::optional<TracedBody> traced;
    if (results != 0) traced.emplace(*body_, results, std::nullopt);
    c10::Device device = call.device;
    if (device.is_cpu() && !follows_on_cpu())
      device = gpu_used_by(*body_, call.in, options).value_or(device);
    if (device.is_cuda()) state_->order_for(device).join(device);
    PaddingProbe probe;
    if (call.fit.at_edge) probe.remedy = by_remedy;
    WarmUp warm_up{open_context(device), traced ? *traced : *body_, options};
    watch(warm_up, probe, outside, traced.has_value());
    // The check itself begins with a wider view, which could hide an index that is out of range.
    if (call.fit.narrowed) {
      warm_up.require_repeatable(
          {signature_of("input", call.in, body_->input_paths, device), call.in});
    }
    return PaddingCheck{warm_up, probe, *call.plan, call.views.widened(call.in), call.fit}.run(
        state_->options.pad_random, tries_values);
  }

  /// Keeps the runs of `warm_up` from failing on indices, and from disturbing other calls.
  static void watch(WarmUp& warm_up, PaddingProbe& probe, Solitude& outside, bool is_traced) {
    warm_up.opens_windows = false;
    warm_up.state().company = [&outside] { outside.be_alone(); };
    warm_up.state().inspector = &probe;
    if (!is_traced && at::GradMode::is_enabled())
      warm_up.state().gradients.emplace(std::vector<WeakTensor>{});
  }

  /// Nobody may ever ask for the gradients. So if only those differ, calls are left unpadded.
  std::optional<PaddingVerdict> compare_on_guess(AdmittedCall& call, Kind& kind) {
    std::optional<Obstacle> failure;
    try {
      return compare(call, kind, results_to_check(kind));
    } catch (...) {
      failure = current_obstacle();
    }
    if (!compare(call, kind, 0)) return std::nullopt;
    failure->remedy += failure->remedy.empty() ? "" : "; ";
    failure->remedy += "or, if you need no gradients, call under a NoGradGuard";
    state_->tell_once(*failure);
    call.why = Why::fallback;
    const std::scoped_lock lock{state_->mutex};
    kind.gradient_failure = std::move(failure);
    return std::nullopt;
  }

  CacheState* state_;
  Body* body_;
};

}  // namespace reprise::detail
