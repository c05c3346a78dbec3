#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "reprise/graph/entry_points.hpp"
#include "reprise/graph/graph_exec.hpp"

namespace reprise {

/// A body with one graph for each input signature, mode and key, captured on demand. Every call has
/// the effect of one eager call. Any thread may make it; it is enqueued on the current stream.
template <class In, class Out>
class Graphed {
 public:
  /// For `graphed`.
  explicit Graphed(std::unique_ptr<detail::AnyGraphed> cache) : cache_(std::move(cache)) {}

  /// The host waits only where the call captures, or checks the body.
  [[nodiscard]] Result<Out> operator()(const In& in) const {
    if (!cache_) return detail::moved_from("Graphed");
    return detail::attempt(Errc::cuda_error, "the call failed", [&] {
      return detail::unflatten<Out>(cache_->call(detail::flat_of(in)));
    });
  }

  /// The results are copied to the tensors of `out`, which may have any strides.
  [[nodiscard]] Result<void> into(const In& in, const detail::OrEmpty<Out>& out) const
    requires(!std::is_void_v<Out>)
  {
    if (!cache_) return detail::moved_from("Graphed");
    return detail::attempt(Errc::cuda_error, "the call failed",
                           [&] { cache_->call_into(detail::flat_of(in), detail::flat_of(out)); });
  }

  /// Makes the optimized graphs for all examples now, in the present modes, without the effect of a
  /// call.
  /// `progress` is told how many are done, and how many there are.
  [[nodiscard]] Result<void> prepare(
      const std::vector<In>& examples,
      const std::function<void(std::size_t, std::size_t)>& progress = {}) const {
    if (!cache_) return detail::moved_from("Graphed");
    return detail::attempt(Errc::capture_failed, "preparing failed", [&] {
      cache_->prepare(detail::flats_of(examples), [&](std::size_t done) {
        if (progress) detail::call_option("`progress`", [&] { progress(done, examples.size()); });
      });
    });
  }

  [[nodiscard]] GraphedStats stats() const { return cache_ ? cache_->stats() : GraphedStats{}; }

  /// Of the graph that was used last, if there is any.
  [[nodiscard]] std::optional<Report> report() const {
    return cache_ ? cache_->report() : std::nullopt;
  }

  /// Drops every graph, and forgets which signatures could not be captured.
  void clear() const {
    if (cache_) cache_->clear();
  }

  template <class Other>
    requires(!std::is_convertible_v<const Other&, In>)
  Result<Out> operator()(const Other& /*in*/) const {
    static_assert(sizeof(Other) == 0, "reprise: this graph was made for another bundle type");
    return detail::moved_from("");
  }

 private:
  std::unique_ptr<detail::AnyGraphed> cache_;
};

/// Wraps `body` in a `Graphed<In, Out>`. Nothing runs until the first call.
template <class In, class F>
[[nodiscard]] auto graphed(F body, GraphedOptions options = {}) {
  if constexpr (detail::require_body<F, In>()) {
    return Graphed<In, detail::OutputOf<F, In>>{
        detail::make_graphed(detail::make_body<In>(std::move(body)), std::move(options))};
  } else {
    return Result<void>{};
  }
}

}  // namespace reprise
