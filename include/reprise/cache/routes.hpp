#pragma once

// A route is a digest of all that the host has learned in a call so far. A kind of call may have a
// graph for each of a few.

#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_map>

namespace reprise::detail {

/// Which graph serves a call whose guard has failed. A graph goes by the route that it was made
/// for, and the first by 0. Any thread may ask.
class Routes {
 public:
  static constexpr std::size_t most_graphs = 8;

  /// Where the next call starts.
  [[nodiscard]] std::uint64_t likely() const { return likely_; }
  void start_over() { likely_ = 0; }

  /// The graph `from`, which serves the routes of its `trail`, has met `route`. Gives the graph to
  /// go on with. That may be yet to be made, if the route has come before and that
  /// `pays` for so many calls.
  std::optional<std::uint64_t> next(std::uint64_t from, c10::ArrayRef<std::uint64_t> trail,
                                    std::uint64_t route,
                                    c10::function_ref<bool(std::size_t)> pays) {
    const std::scoped_lock lock{mutex_};
    if (graphs_.size() + seen_.size() > most_remembered) graphs_.clear(), seen_.clear();
    for (const std::uint64_t served : trail) graphs_.try_emplace(served, from);
    // It has been captured anew since, and for other data.
    if (const auto known = graphs_.find(route); known != graphs_.end() && known->second == from)
      graphs_.erase(known);
    if (!graphs_.contains(route)) {
      if (route == from || made_ == most_graphs || ++seen_[route] < 2 || !pays(seen_[route]))
        return std::nullopt;
      ++made_;
      graphs_[route] = route;
    }
    return likely_ = graphs_[route];
  }

  /// The graph is gone, and is not made again for now.
  void drop(std::uint64_t graph) {
    const std::scoped_lock lock{mutex_};
    if (std::erase_if(graphs_, [&](const auto& entry) { return entry.second == graph; }) > 0)
      --made_;
    seen_.erase(graph);
    likely_ = 0;
  }

 private:
  static constexpr std::size_t most_remembered = 65536;

  std::unordered_map<std::uint64_t, std::uint64_t> graphs_;
  std::unordered_map<std::uint64_t, std::size_t> seen_;
  std::size_t made_ = 1;
  std::atomic<std::uint64_t> likely_ = 0;
  std::mutex mutex_;
};

}  // namespace reprise::detail
