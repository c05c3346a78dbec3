#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "reprise/graph/graph_exec.hpp"

namespace reprise {
namespace detail {

[[gnu::cold]] inline Result<std::unique_ptr<Exec>> capture_exec(std::unique_ptr<Body> body,
                                                                const Flat& example,
                                                                CaptureOptions options) {
  return attempt(Errc::capture_failed, "the capture failed", [&] {
    auto graph = build_graph(*body, example, options);
    return std::make_unique<Exec>(std::move(body), std::move(options), std::move(graph));
  });
}

[[gnu::cold]] inline std::vector<Error> find_obstacles(Body& body, const Flat& example) {
  const auto found = attempt(Errc::capture_failed, "the check failed", [&] {
    const c10::Device device = device_for(example);
    const Signature signature = signature_of("input", example, body.input_paths, device);
    const CaptureOptions options{.overlap = Overlap::off};
    Rehearsal rehearsal{body, device, options};
    std::vector<Error> errors = rehearsal.settle(signature, example);
    if (errors.empty() && device.is_cuda()) build_graph(rehearsal, signature, example, nullptr);
    return errors;
  });
  return found ? *found : std::vector{found.error()};
}

}  // namespace detail

/// Warms `body` up on `example`, captures it, tunes the graph and compares a replay with an eager
/// run. The body runs several times; its effects on tensors and generators are undone. The host
/// waits, and so do other threads that capture. Gives a `Result<GraphExec<In, Out>>`.
template <class In, class F>
[[nodiscard]] auto capture(F body, const In& example, CaptureOptions options = {}) {
  if constexpr (detail::require_body<F, In>()) {
    using Graph = GraphExec<In, detail::OutputOf<F, In>>;
    detail::Flat flat;
    detail::flatten(example, flat);
    auto exec = detail::capture_exec(std::make_unique<detail::TypedBody<In, F>>(std::move(body)),
                                     flat, std::move(options));
    return exec ? Result<Graph>{Graph{*std::move(exec)}}
                : Result<Graph>{Failure{std::move(exec).error()}};
  } else {
    return Result<void>{};
  }
}

/// Every obstacle to capturing `body`; none means that `capture` will succeed. It runs the body and
/// undoes its effects, as `capture` does. On CPU tensors the answer is approximate.
template <class In, class F>
[[nodiscard]] std::vector<Error> check(F body, const In& example) {
  if constexpr (detail::require_body<F, In>()) {
    detail::Flat flat;
    detail::flatten(example, flat);
    detail::TypedBody<In, F> erased{std::move(body)};
    return detail::find_obstacles(erased, flat);
  } else {
    return {};
  }
}

}  // namespace reprise
