#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "reprise/cache/counts.hpp"
#include "reprise/cache/key.hpp"
#include "reprise/cache/table.hpp"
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
  /// The body's first run made state, so it counts as the call, and `out` has its results.
  bool has_run = false;
  std::optional<Obstacle> failure{};
  bool padding_failed = false;
  std::optional<KernelsMissing> missing{};
};

/// A pool that has grown by small steps is too fragmented for a large graph, so a new one is
/// sized by capturing the largest bucket. The result keeps the pool open.
inline std::shared_ptr<Executable> reserve_largest(WarmUp& warm_up, const Signature& exact,
                                                   const Request& request, SharedPool& pool) {
  const Fit::Sizes largest = request.plan->largest();
  std::shared_ptr<Executable> graph;
  if (!pool.pool.expired() || !warm_up.can_undo() || largest == request.fit.buckets) {
    return graph;
  }
  try {
    graph = capture_graph(warm_up, {request.plan->padded(exact, request.in, largest), request.in},
                          &pool);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the pool grows as it can.
  }
  return graph;
}

/// Makes what `request` misses. `known` is what its graph was made with, if it has one. No other
/// call may be under way, but replays that `be_alone` ends.
[[gnu::cold]] inline Made make_missing(Miss miss, const Request& request, Body& body,
                                       const GraphedOptions& options, SharedPool& pool,
                                       const Allowances* known, std::function<void()> be_alone) {
  const Flat& in = request.in;
  Made made;
  try {
    const Signature exact = signature_of("input", in, body.input_paths, request.device);
    const Signature padded =
        request.plan ? request.plan->padded(exact, in, request.fit.buckets) : exact;
    PaddingProbe probe;
    if (request.fit.at_edge) probe.remedy = by_remedy;
    WarmUp warm_up{open_context(request.device), body, options.capture};
    warm_up.state().company = std::move(be_alone);
    if (request.plan) warm_up.state().inspector = &probe;
    warm_up.can_restart = !request.compiled;
    if (known != nullptr) warm_up.allowances = *known;
    try {
      if (request.plan) {
        warm_up.require_settled({exact, in});
      } else {
        made.graph = capture_graph(warm_up, {exact, in}, &pool);
      }
    } catch (const Exception&) {
      if (!request.is_call || !warm_up.first_run_stands()) throw;
      request.out = warm_up.commit_first_run(in);
      pool.order->join(request.device);
      return {.has_run = true};
    }
    if (miss.rule) {
      made.padding_failed = true;
      made.verdict =
          PaddingCheck{warm_up, probe, *request.plan, request.views.widened(in), request.fit}.run(
              options.pad_random);
      made.padding_failed = false;
      if (!made.verdict) return made;
    }
    if (miss.graph && request.plan) {
      const auto reservation =
          options.max_bytes == 0 ? reserve_largest(warm_up, exact, request, pool) : nullptr;
      made.graph = capture_graph(warm_up, {padded, in}, &pool);
    }
    if (made.graph)
      made.outline =
          outline_of(warm_up.last().record, warm_up.context().stream_handle(), warm_up.allowances);
  } catch (KernelsMissing& missing) {
    made.missing = std::move(missing);
  } catch (...) {
    made.failure = current_obstacle();
  }
  return made;
}

}  // namespace reprise::detail
