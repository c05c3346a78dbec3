#pragma once

// While a body is recorded, its random operators draw from stand-ins, so the user's generators end
// where they were and other threads can go on using them.

#include <ATen/Context.h>
#include <ATen/core/Generator.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/torch/interceptor.hpp"
#include "reprise/torch/process.hpp"

namespace reprise::detail {

/// Makes a CUDA generator draw from the state of another while it lives.
class GeneratorSwap {
 public:
  [[nodiscard]] GeneratorSwap(at::Generator source, const at::Generator& stand_in)
      : source_(std::move(source)) {
    const std::scoped_lock lock{source_.mutex()};
    real_ = source_.graphsafe_get_state();
    source_.graphsafe_set_state(stand_in);
  }
  GeneratorSwap(GeneratorSwap&&) = delete;
  ~GeneratorSwap() {
    quietly([&] {
      const std::scoped_lock lock{source_.mutex()};
      source_.graphsafe_set_state(real_);
    });
  }

 private:
  at::Generator source_;
  at::Generator real_;
};

inline at::Generator default_generator(c10::Device device) {
  return at::globalContext().defaultGenerator(device);
}

inline std::uint64_t offset_of(at::Generator generator) {
  const std::scoped_lock lock{generator.mutex()};
  return generator.get_offset();
}

/// As `set_offset`, which would also make cuDNN's recurrent networks rebuild their dropout state.
/// The caller holds the generator's mutex.
inline void move_to(const at::Generator& generator, std::uint64_t offset) {
  generator.graphsafe_get_state().set_offset(offset);
}

/// Lets a body save and restore a generator whose draws go to a stand-in. After each draw the real
/// generator is given a new offset, a bookmark, that stands for the stand-in's position.
class Bookmarks {
 public:
  static constexpr std::uint64_t spacing = 4;  // Offsets are multiples of four.

  explicit Bookmarks(std::uint64_t first) : positions_{{first, 0}} {}

  /// Other threads only move the generator on, so the bookmark at or before `offset` counts.
  /// Nothing if the generator was set to before the run.
  [[nodiscard]] std::optional<std::uint64_t> position(std::uint64_t offset) const {
    const auto next = positions_.upper_bound(offset);
    if (next == positions_.begin()) return std::nullopt;
    return std::prev(next)->second;
  }

  /// The offset that stands for `position` from now on, where the generator is at `offset`.
  std::uint64_t add(std::uint64_t offset, std::uint64_t position) {
    shared_ = shared_with_others(offset);
    const std::uint64_t bookmark = std::max(offset, positions_.rbegin()->first) + spacing;
    positions_[bookmark] = position;
    return bookmark;
  }

  /// Whether somebody else has drawn from the generator, which is at `offset`.
  [[nodiscard]] bool shared_with_others(std::uint64_t offset) const {
    return shared_ || !positions_.contains(offset);
  }

  [[nodiscard]] bool any_draw() const { return positions_.size() > 1; }

 private:
  std::map<std::uint64_t, std::uint64_t> positions_;
  bool shared_ = false;
};

/// Gives every warm-up run the same random numbers, and leaves the generators as they were.
class WarmUpGenerators {
 public:
  struct Entry {
    at::Generator source;
    at::Generator origin;      ///< A copy from before the first run.
    at::Generator stand_in{};  ///< Of the current run; undefined until it draws.
    std::optional<Bookmarks> bookmarks{};
    std::uint64_t home = 0;      ///< Where `source` was before it got bookmarks.
    std::uint64_t distance = 0;  ///< How far the latest run moved it.
    bool drawn = false;
  };

  /// Call before a run.
  void rewind() {
    const std::scoped_lock lock{process().random};
    for (Entry& entry : entries_) {
      entry.stand_in = {};
      if (!entry.drawn || !entry.source.device().is_cuda()) continue;
      // Reseeding, or restoring an older state, only shows if the generator was not there already.
      const std::scoped_lock own{entry.source.mutex()};
      entry.home = entry.source.get_offset();
      entry.bookmarks.emplace(entry.home + Bookmarks::spacing);
      move_to(entry.source, entry.home + Bookmarks::spacing);
    }
  }

  Entry& enroll(at::Generator source) {
    const auto known = std::find_if(entries_.begin(), entries_.end(),
                                    [&](const Entry& entry) { return entry.source == source; });
    if (known != entries_.end()) return *known;
    const Unrecorded unrecorded;
    const std::scoped_lock lock{process().random, source.mutex()};
    return entries_.emplace_back(Entry{source, source.clone()});
  }

  /// CPU generators cannot be swapped; they draw for real and `finish_run` puts them back.
  at::Generator stand_in_for(const at::Generator& source) {
    Entry& entry = enroll(source);
    if (!entry.stand_in.defined()) entry.stand_in = entry.origin.clone();
    return entry.stand_in;
  }

  /// Moves the stand-in to where the body has set `source`.
  void begin_draw(const at::Generator& source) {
    Entry& entry = enroll(source);
    const std::uint64_t offset = offset_of(source);
    if (!entry.bookmarks) entry.bookmarks.emplace(entry.home = offset);
    entry.stand_in.set_offset(entry.origin.get_offset() +
                              entry.bookmarks->position(offset).value_or(0));
    reseeded_ = reseeded_ || was_reseeded(entry, offset);
  }

  void end_draw(const at::Generator& source) {
    Entry& entry = enroll(source);
    const std::scoped_lock lock{entry.source.mutex()};
    const std::uint64_t offset = source.get_offset();
    const std::uint64_t position = entry.stand_in.get_offset() - entry.origin.get_offset();
    if (!entry.bookmarks || entry.bookmarks->position(offset).value_or(0) == position) return;
    move_to(source, entry.bookmarks->add(offset, position));
  }

  /// The result takes the run's CUDA generators back to where they are now.
  [[nodiscard]] std::function<void()> checkpoint() {
    std::vector<std::uint64_t> positions;
    for (const Entry& entry : entries_) positions.push_back(position_of(entry));
    return [this, positions]() mutable {
      const std::scoped_lock lock{process().random};
      positions.resize(entries_.size());
      for (std::size_t i = 0; i < positions.size(); ++i) {
        Entry& entry = entries_[i];
        if (position_of(entry) == positions[i]) continue;
        entry.stand_in.set_offset(entry.origin.get_offset() + positions[i]);
        if (is_marked(entry)) end_draw(entry.source);
      }
    };
  }

  /// Call after a run. Tells whether the body reseeded a generator that it draws from.
  bool finish_run() {
    const std::scoped_lock lock{process().random};
    for (Entry& entry : entries_) {
      entry.distance = 0;
      if (entry.source.device().is_cuda()) {
        finish_run(entry);
      } else if (entry.stand_in.defined()) {
        reseeded_ = reseeded_ || entry.source.current_seed() != entry.origin.current_seed();
        put_back(entry);
      }
    }
    return std::exchange(reseeded_, false);
  }

  static void put_back(Entry& entry) {
    const std::scoped_lock lock{entry.source.mutex()};
    const bool cuda = entry.source.device().is_cuda();
    (cuda ? entry.source.graphsafe_get_state() : entry.source).set_state(entry.origin.get_state());
  }

  /// The CUDA generators that the latest run drew from, each with how far it moved.
  [[nodiscard]] std::vector<std::pair<at::Generator, std::uint64_t>> draws() const {
    std::vector<std::pair<at::Generator, std::uint64_t>> result;
    for (const Entry& entry : entries_) {
      if (entry.stand_in.defined() && entry.drawn)
        result.emplace_back(entry.source, entry.distance);
    }
    return result;
  }

 private:
  static bool was_reseeded(const Entry& entry, std::uint64_t offset) {
    return entry.source.current_seed() != entry.origin.current_seed() ||
           offset < entry.origin.get_offset() ||
           (entry.bookmarks && !entry.bookmarks->position(offset));
  }

  static bool is_marked(const Entry& entry) {
    return entry.bookmarks && entry.bookmarks->any_draw();
  }

  /// How far the run has come.
  static std::uint64_t position_of(const Entry& entry) {
    if (!entry.source.device().is_cuda() || !entry.stand_in.defined()) return 0;
    return is_marked(entry) ? entry.bookmarks->position(offset_of(entry.source)).value_or(0)
                            : entry.stand_in.get_offset() - entry.origin.get_offset();
  }

  void finish_run(Entry& entry) {
    const std::uint64_t offset = offset_of(entry.source);
    if (entry.stand_in.defined()) {
      entry.distance = position_of(entry);
      entry.drawn = entry.drawn || is_marked(entry) || entry.distance > 0;
      reseeded_ = reseeded_ || was_reseeded(entry, offset);
    }
    if (entry.stand_in.defined() && reseeded_) {
      put_back(entry);
    } else if (entry.bookmarks) {
      const std::scoped_lock lock{entry.source.mutex()};
      // What others drew meanwhile must not come again.
      if (!entry.bookmarks->shared_with_others(entry.source.get_offset())) {
        move_to(entry.source, entry.home);
      }
    }
    entry.bookmarks.reset();
  }

  std::vector<Entry> entries_;
  bool reseeded_ = false;
};

/// A place in the sequence of a CUDA generator.
struct Philox {
  std::uint64_t seed;
  std::uint64_t offset;

  bool operator==(const Philox&) const = default;
};

inline Philox position_of(at::Generator generator) {
  const std::scoped_lock lock{process().random, generator.mutex()};
  return {generator.current_seed(), generator.get_offset()};
}

/// For some generators, the start of numbers that have been set aside for a launch already.
using DrawStarts = c10::SmallVector<std::pair<const c10::GeneratorImpl*, Philox>, 1>;

/// While this is set, `reserve` takes numbers from it, and leaves those generators alone.
inline DrawStarts*& numbers_set_aside() {
  static thread_local DrawStarts* starts = nullptr;
  return starts;
}

/// Takes `distance` steps of a CUDA generator's sequence, as eager operators would.
inline Philox reserve(at::Generator& generator, std::uint64_t distance) {
  for (std::size_t i = 0; numbers_set_aside() != nullptr && i < numbers_set_aside()->size(); ++i) {
    auto& [source, next] = (*numbers_set_aside())[i];
    if (source == generator.unsafeGetGeneratorImpl())
      return std::exchange(next, {next.seed, next.offset + distance});
  }
  const std::scoped_lock swap_lock{process().random};
  const std::scoped_lock lock{generator.mutex()};
  const Philox start{generator.current_seed(), generator.get_offset()};
  move_to(generator, start.offset + distance);
  return start;
}

}  // namespace reprise::detail
