#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "reprise/cache/table.hpp"
#include "reprise/capture/backend.hpp"

namespace reprise::detail {

/// One call of a `Graphed`, or one example for `prepare`.
struct Request {
  const Flat& in;
  Bundled& out;
  bool is_call;
  c10::Device device;
  std::shared_ptr<const BucketPlan> plan{};
  Fit fit{};
  CacheKey key{};
  /// How to cut the outputs, where this call's own padding has been checked.
  std::optional<CutRule> own_rule{};
  /// Why it runs eagerly, if the user is yet to be told.
  std::optional<Obstacle> notice{};
  /// It has left the locks once to compile kernels, and does not again.
  bool compiled = false;
  /// Its inputs are all on the CPU. Such calls can always run eagerly, whatever the options say.
  bool from_host = false;

  /// Of a kind of call whose graphs have guards.
  std::shared_ptr<Routes> routes{};
  /// The graphs that it has left.
  std::size_t detours = 0;
  /// What `Executable::undo` has given.
  std::vector<Bundled> regions{};

  /// The key ends with the route, the device and the instance.
  [[nodiscard]] std::uint64_t route() const { return static_cast<std::uint64_t>(key.end()[-3]); }
  void take_route(std::uint64_t route) { key.end()[-3] = static_cast<std::int64_t>(route); }

  /// As `Routes::next`, but a call does not go from graph to graph for ever.
  std::optional<std::uint64_t> next_graph(c10::ArrayRef<std::uint64_t> trail, std::uint64_t met) {
    constexpr std::size_t most_detours = 4;
    return detours++ < most_detours ? routes->next(route(), trail, met) : std::nullopt;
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
  const std::vector<std::int64_t> largest = request.plan->largest();
  std::shared_ptr<Executable> graph;
  if (!pool.pool.expired() || !warm_up.can_undo() ||
      c10::IntArrayRef{largest} == c10::IntArrayRef{request.fit.buckets}) {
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
/// call of the body may be under way.
[[gnu::cold]] inline Made make_missing(Miss miss, const Request& request, Body& body,
                                       const GraphedOptions& options, SharedPool& pool,
                                       const Allowances* known) {
  const Flat& in = request.in;
  Made made;
  try {
    const Signature exact = signature_of("input", in, body.input_paths, request.device);
    const Signature padded =
        request.plan ? request.plan->padded(exact, in, request.fit.buckets) : exact;
    WarmUp warm_up{open_context(request.device), body, options.capture};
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
      made.verdict = check_padding(warm_up, exact, padded, in, request.fit, options.pad_random);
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
