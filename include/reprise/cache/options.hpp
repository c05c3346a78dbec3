#pragma once

#include <c10/util/SmallVector.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "reprise/buckets/options.hpp"
#include "reprise/cache/modules.hpp"
#include "reprise/core/result.hpp"
#include "reprise/trial/options.hpp"

namespace reprise {
namespace detail {

using CacheKey = c10::SmallVector<std::int64_t, 48>;

/// Runs the callback of the option `name`, and blames that for what it throws.
template <class F>
void call_option(std::string_view name, const F& callback) {
  try {
    callback();
  } catch (...) {
    throw Exception{current_error(Errc::invalid_argument, c10::str(name, " threw"))};
  }
}

}  // namespace detail

/// A callback that gives host state: a number, an enumerator, or a string or vector of those.
class GraphKey {
 public:
  GraphKey() = default;
  GraphKey(std::nullptr_t) {}
  template <class F>
    requires(std::is_invocable_v<F&> && !std::is_same_v<F, GraphKey>)
  GraphKey(F callback) {
    if constexpr (std::is_constructible_v<bool, F&> && !std::is_empty_v<F>) {
      if (!static_cast<bool>(callback)) return;
    }
    append_ = [callback = std::move(callback)](detail::CacheKey& key) mutable {
      add(key, callback());
    };
  }

  explicit operator bool() const noexcept { return static_cast<bool>(append_); }

  /// For reprise's own use: calls the callback.
  void append_to(detail::CacheKey& key) const {
    if (append_) detail::call_option("GraphedOptions::key", [&] { append_(key); });
  }

 private:
  template <class T>
  static void add(detail::CacheKey& key, const T& value) {
    if constexpr (std::is_floating_point_v<T>) {
      key.push_back(std::bit_cast<std::int64_t>(static_cast<double>(value)));
    } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      key.push_back(static_cast<std::int64_t>(value));
    } else if constexpr (std::is_convertible_v<T, const char*>) {
      add(key, std::string_view{value});
    } else {
      key.push_back(std::ssize(value));
      for (const auto& element : value) add(key, element);
    }
  }

  std::function<void(detail::CacheKey&)> append_;
};

struct GraphedOptions {
  BucketList buckets{};
  /// False runs every call eagerly, as does the variable REPRISE_DISABLE=1.
  bool enabled = true;
  /// Host state that selects the graph, such as a flag that the body branches on.
  GraphKey key{};
  CaptureOptions capture{};
  /// A signature runs eagerly this often before it is captured.
  std::size_t eager_calls = 0;
  std::size_t max_graphs = 128;
  /// The most device memory that the graphs' pools may reserve; 0 for no limit.
  std::size_t max_bytes = 0;
  /// Graphs for each signature, each with its own memory, so that calls on different streams
  /// overlap on the GPU.
  std::size_t instances = 1;
  /// Pad a body that draws random numbers, although that changes which ones it gets.
  bool pad_random = false;
  /// Run a body that cannot be captured eagerly, instead of giving the error. Calls are eager
  /// until they have shown that the body keeps no state on the host.
  bool fallback = false;
  /// Told each reason for falling back, once. The default is libtorch's warning.
  std::function<void(const Error&)> on_fallback{};
  /// Their `train()` and `eval()` flags, and those of their submodules, select the graph.
  std::vector<ModuleRef> modules{};
  /// How often the body runs. With 1 it runs in every call, so the answer is always eager's. With a
  /// larger n, a graph is a snapshot that every n-th call compares with the body. With 0 you vouch
  /// that the body never changes. The variable REPRISE_RECHECK overrides it.
  std::size_t recheck = 1;
  /// False leaves all captures, tuning and checks to `prepare`. Other kinds of call are eager.
  bool on_demand = true;
};

/// Why calls ran eagerly. Each counts once.
struct EagerCauses {
  /// `enabled` is false, or the program was built without CUDA.
  std::size_t disabled = 0;
  std::size_t no_gpu = 0;
  /// It was empty, or above the largest bucket.
  std::size_t size = 0;
  /// Its arguments alias, or have strides, that a graph cannot serve.
  std::size_t arguments = 0;
  std::size_t guard = 0;
  /// The body was yet to be checked or to make its state, `eager_calls` said so, another call
  /// was in the way, or the call had already spent its time on another step.
  std::size_t early = 0;
  /// A capture would not have paid.
  std::size_t cost = 0;
  std::size_t fallback = 0;
  /// `on_demand` is false, and `prepare` has made no graph for it.
  std::size_t unprepared = 0;
};

/// Each call that succeeds counts as one replay or one eager call.
struct GraphedStats {
  /// An optimized graph that replaces a plain one does not count again.
  std::size_t captures = 0;
  std::size_t replays = 0;
  std::size_t eager_calls = 0;
  std::size_t evictions = 0;
  /// The eager calls that were made because the body could not be captured.
  std::size_t fallbacks = 0;
  /// The graphs that exist now, and the device memory of their pools.
  std::size_t graphs = 0;
  std::size_t bytes = 0;
  /// The replays for which the body ran, to be compared with the graph.
  std::size_t rechecks = 0;
  /// How often a graph had to be left at a break, and the replays that the body then finished.
  std::size_t failed_guards = 0;
  std::size_t resumed = 0;
  /// The `eager_calls` by cause.
  EagerCauses eager{};
};

}  // namespace reprise
