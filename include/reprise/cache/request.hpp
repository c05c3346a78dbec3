#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "reprise/cache/counts.hpp"
#include "reprise/cache/key.hpp"
#include "reprise/cache/table.hpp"
#include "reprise/cache/tape.hpp"
#include "reprise/capture/backend.hpp"

namespace reprise::detail {

enum class Outcome : std::uint8_t { served, eager, again };

/// One call of a `Graphed`, or one example for `prepare`.
struct Request {
  Flat& in;
  Bundled& out;
  bool is_call;
  c10::Device device = c10::kCPU;
  std::shared_ptr<const BucketPlan> plan{};
  Fit fit{};
  Views views{};
  CacheKey key{};
  HostWords host_words{};
  /// Of an eager call.
  Why why = Why::early;
  /// How to cut the outputs, where this call's own padding has been checked.
  std::optional<CutRule> own_rule{};
  /// Why it runs eagerly, if the user is yet to be told.
  std::optional<Obstacle> notice{};
  /// It has left the locks once to compile kernels, and does not again.
  bool compiled = false;
  /// Its inputs are all on the CPU. Such calls can always run eagerly, whatever the options say.
  bool from_host = false;

  /// In grad mode: the results that backward has run through so far, and `Weights::variant`.
  ResultSet seeded = 0;
  std::uint64_t variant = 0;

  /// For `prepare`: the instance, if not the stream's.
  std::optional<std::size_t> instance{};
  /// It is a part of an example, and only has its padding `checked`.
  bool trial = false;
  bool checked = false;

  /// Of a kind of call whose graphs have guards.
  std::shared_ptr<Routes> routes{};
  /// The graphs that it has left.
  std::size_t detours = 0;
  /// For the graph of its route.
  std::optional<Funds> funds{};
  /// What `Executable::undo` has given.
  std::vector<Bundled> regions{};

  Outcome eagerly(Why cause) {
    why = cause;
    return Outcome::eager;
  }

  /// The key ends with the buckets, the route, the device and the instance. This is the rest.
  [[nodiscard]] c10::IntArrayRef family() const {
    return {key.data(), key.size() - fit.buckets.size() - fit.lengths.size() - 3};
  }
  [[nodiscard]] std::uint64_t route() const { return static_cast<std::uint64_t>(key.end()[-3]); }
  void take_route(std::uint64_t route) { key.end()[-3] = static_cast<std::int64_t>(route); }

  void take_variant() {
    set_variant(key, host_words, seeded == 0 ? variant : mix(mix(1, variant), seeded));
  }

  /// As `Routes::next`, but a call does not go from graph to graph for ever.
  std::optional<std::uint64_t> next_graph(c10::ArrayRef<std::uint64_t> trail, std::uint64_t met,
                                          Budget& budget) {
    constexpr std::size_t most_detours = 4;
    const auto pays = [&](std::size_t calls) { return (funds = budget.ask({calls})).has_value(); };
    return detours++ < most_detours ? routes->next(route(), trail, met, pays) : std::nullopt;
  }
};

/// What came of a capture for a request. With nothing set, others disturbed the check of the
/// padding.
struct Made {
  std::optional<PaddingVerdict> verdict{};
  std::shared_ptr<Executable> graph{};
  Outline outline{};
  std::optional<std::uint64_t> kind{};
  /// In grad mode: what the body has to do with autograd.
  std::shared_ptr<Lineage> lineage{};
  std::vector<WeakTensor> weights{};
  std::vector<GradientUse> uses{};
  bool runs_backward = false;
  /// The body's first run made state, so it counts as the call, and `out` has its results.
  bool has_run = false;
  std::optional<Obstacle> failure{};
  bool padding_failed = false;
  /// The body needs more of an input than a copy holds, so this kind of call has to be eager.
  bool needs_originals = false;
  std::optional<KernelsMissing> missing{};
};

/// A pool that has grown by small steps is too fragmented for a large graph, so a new one is
/// sized by capturing the largest bucket. The result keeps the pool open.
inline std::shared_ptr<Executable> reserve_largest(WarmUp& warm_up, const Signature& exact,
                                                   const Request& request, SharedPool& pool) {
  const Fit::Sizes largest = request.plan->largest();
  std::shared_ptr<Executable> graph;
  if (!pool.pool.expired() || !warm_up.can_undo() || largest == request.fit.buckets ||
      warm_up.last().needs_own_pool) {
    return graph;
  }
  try {
    graph = capture_graph(warm_up, {request.plan->padded(exact, request.in, largest), request.in},
                          &pool);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the pool grows as it can.
  }
  return graph;
}

/// What a capture takes besides the request.
struct CaptureJob {
  Miss miss;
  Body& body;
  const GraphedOptions& options;
  std::shared_ptr<Differentiation> differentiation;
  /// What the request's graph was made with, if it has one.
  const Allowances* known;
  /// Those that earlier captures have seen.
  std::vector<WeakTensor> weights;
  /// No capture has been tried for this kind of call.
  bool is_first;
  /// No check of its padding has tried other values than the call's own yet.
  bool tries_values;
  /// Ends the replays that are under way. No other call may be.
  std::function<void()> be_alone{};
};

/// Makes what `request` misses.
[[gnu::cold]] inline Made make_missing(const CaptureJob& job, const Request& request,
                                       SharedPool& pool) {
  const Flat& in = request.in;
  std::optional<TracedBody> traced;
  if (at::GradMode::is_enabled()) {
    traced.emplace(job.body, request.seeded,
                   request.plan ? std::nullopt : std::optional{job.differentiation->layouts()});
  }
  Body& body = traced ? *traced : job.body;
  CaptureOptions options = job.options.capture;
  options.freeze = options.freeze && request.seeded == 0;
  Made made;
  try {
    const Signature exact = signature_of("input", in, body.input_paths, request.device);
    const Signature padded =
        request.plan ? request.plan->padded(exact, in, request.fit.buckets) : exact;
    PaddingProbe probe;
    if (request.fit.at_edge) probe.remedy = by_remedy;
    WarmUp warm_up{open_context(request.device), body, options};
    SavedState& state = warm_up.state();
    state.company = job.be_alone;
    if (request.plan) state.inspector = &probe;
    warm_up.can_restart = !request.compiled;
    warm_up.skips_first_sum = request.is_call && job.is_first && options.rollback;
    if (job.known != nullptr) warm_up.allowances = *job.known;
    if (traced && request.seeded == 0) state.gradients.emplace(job.weights);
    const auto note_autograd = [&] {
      if (!traced) return;
      made.lineage = traced->lineage(warm_up.last(), request.device);
      made.weights = weights_of(warm_up.last().record);
      if (state.gradients) made.uses = state.gradients->uses();
    };

    try {
      if (request.plan) {
        warm_up.require_settled({exact, in});
      } else {
        made.graph = capture_graph(warm_up, {exact, in}, &pool);
      }
    } catch (const Exception&) {
      made.needs_originals = !warm_up.first_run_stands() && warm_up.may_look_beyond(in);
      if (made.needs_originals) return made;
      if (!request.is_call || !warm_up.first_run_stands()) throw;
      note_autograd();
      for (const InputEffect& effect : warm_up.first().input_effects)
        effect.set_flag(*in.leaves[effect.input].tensor);
      const Taping taping{job.differentiation, made.lineage, in, nullptr, nullptr};
      request.out = warm_up.commit_first_run(in);
      if (traced)
        request.out.tensors.resize(std::min(request.out.tensors.size(), made.lineage->returned));
      taping.attach(in, request.out);
      pool.order->join(request.device);
      made.has_run = true;
      return made;
    }
    if (job.miss.rule) {
      made.padding_failed = true;
      made.verdict =
          PaddingCheck{warm_up, probe, *request.plan, request.views.widened(in), request.fit}.run(
              job.options.pad_random, job.tries_values);
      made.padding_failed = false;
      if (!made.verdict) return made;
    }
    if (job.miss.graph && request.plan) {
      const auto reservation =
          job.options.max_bytes == 0 ? reserve_largest(warm_up, exact, request, pool) : nullptr;
      made.graph = capture_graph(warm_up, {padded, in}, &pool);
    }
    if (!made.graph) return made;
    const Record& record = warm_up.last().record;
    made.outline = outline_of(record, warm_up.context().stream_handle(), warm_up.allowances);
    if (!made.graph->trail().empty()) made.kind = kind_of_run(record.steps, made.graph->output);
    if (record.pause) made.outline.steps.resize(record.pause->step);
    note_autograd();
    if (traced && job.options.pad_random) made.lineage->padded = padded;
    made.runs_backward = record.backward && !record.pause;
  } catch (KernelsMissing& missing) {
    made.missing = std::move(missing);
  } catch (...) {
    made.failure = current_obstacle();
  }
  return made;
}

}  // namespace reprise::detail
