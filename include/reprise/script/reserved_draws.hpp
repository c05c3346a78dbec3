#pragma once

// While a script is followed, each skipped operator moves its generator on as if it had run. So the
// body finds the generators as it would in an eager call. The graph then draws the numbers that
// those operators have set aside.

#include <c10/util/SmallVector.h>

#include <list>
#include <mutex>
#include <optional>
#include <span>

#include "reprise/script/script.hpp"
#include "reprise/torch/generators.hpp"

namespace reprise::detail {

class ReservedDraws {
 public:
  /// Sets aside the numbers for one skipped operator. False if they would not follow those of the
  /// operators before it, because the body or another thread has moved the generator.
  bool take(const Script& script, Op::Draw draw) {
    Range* const range = range_for(script, draw.generator);
    if (range == nullptr) return false;
    const std::scoped_lock lock{process().random, range->source.mutex()};
    const Philox now{range->source.current_seed(), range->source.get_offset()};
    if (range->taken == 0 && now != range->start) {
      range->start = now;
      has_moved = true;
    }
    if (now != Philox{range->start.seed, range->start.offset + range->taken}) return false;
    move_to(range->source, now.offset + draw.distance);
    range->taken += draw.distance;
    return true;
  }

  /// Where a graph of `script` has to start drawing. A generator that no operator has come to yet
  /// is expected to stay where it is. Nothing if a generator is gone.
  std::optional<DrawStarts> starts(const Script& script) {
    DrawStarts starts;
    for (std::size_t i = 0; i < script.generators.size(); ++i) {
      const Range* const range = range_for(script, i);
      if (range == nullptr) return std::nullopt;
      starts.push_back({range->source.unsafeGetGeneratorImpl(), range->start});
    }
    has_moved = false;
    return starts;
  }

  /// Where the numbers begin that have been set aside for the operator at `index`.
  Philox start_of(const Script& script, std::size_t index) {
    const std::size_t generator = script.ops[index].draw.value().generator;
    Philox start = range_for(script, generator)->start;
    for (const Op& op : std::span{script.ops}.first(index)) {
      if (op.draw && op.draw->generator == generator) start.offset += op.draw->distance;
    }
    return start;
  }

  /// Runs `work`, whose operators draw the numbers that have been set aside.
  void spend(c10::function_ref<void()> work) {
    std::unique_lock lock{process().random, std::defer_lock};
    std::list<GeneratorSwap> swaps;
    for (Range& range : std::exchange(ranges_, {})) {
      if (range.taken == 0 || give_back(range)) continue;
      // The generator has been moved since, and has to stay there.
      if (!lock) lock.lock();
      at::Generator earlier = range.source.clone();
      earlier.set_current_seed(range.start.seed);
      earlier.set_offset(range.start.offset);
      swaps.emplace_back(range.source, earlier);
    }
    work();
  }

  /// A generator was not where `starts` had expected it.
  bool has_moved = false;

 private:
  struct Range {
    at::Generator source;
    Philox start;
    std::uint64_t taken = 0;
  };

  Range* range_for(const Script& script, std::size_t index) {
    for (Range& range : ranges_) {
      if (range.source.unsafeGetGeneratorImpl() == script.generators[index]._unsafe_get_target())
        return &range;
    }
    auto alive = script.generators[index].lock();
    if (!alive) return nullptr;
    const at::Generator source{std::move(alive)};
    return &ranges_.emplace_back(Range{source, position_of(source)});
  }

  static bool give_back(Range& range) {
    const std::scoped_lock lock{process().random, range.source.mutex()};
    const Philox now{range.source.current_seed(), range.source.get_offset()};
    if (now != Philox{range.start.seed, range.start.offset + range.taken}) return false;
    move_to(range.source, range.start.offset);
    return true;
  }

  c10::SmallVector<Range, 1> ranges_;
};

}  // namespace reprise::detail
