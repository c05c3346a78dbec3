#pragma once

// While a body is recorded, its random operators draw from stand-ins, so the user's generators stay
// where they were and other threads can go on using them.

#include <ATen/Context.h>
#include <ATen/core/Generator.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "reprise/trace/interceptor.hpp"
#include "reprise/trace/process.hpp"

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
  GeneratorSwap(const GeneratorSwap&) = delete;
  GeneratorSwap& operator=(const GeneratorSwap&) = delete;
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

/// Gives every warm-up run the same random numbers, and leaves the generators as they were.
class RehearsalGenerators {
 public:
  struct Entry {
    at::Generator source;
    at::Generator origin;    ///< A copy from before the first run.
    at::Generator stand_in;  ///< Of the current run; undefined until it draws.
  };

  /// Call before a run.
  void rewind() {
    const std::scoped_lock lock{process().random};
    for (Entry& entry : entries_) {
      entry.stand_in = {};
      // Reseeding puts the offset back to 0, which only shows if it was not there already.
      if (entry.source.device().is_cuda() && offset(entry.source) == 0) {
        set_offset(entry.source, marker);
        marked_.push_back(entry.source);
      }
    }
  }

  Entry& enroll(at::Generator source) {
    const auto known = std::find_if(entries_.begin(), entries_.end(),
                                    [&](const Entry& entry) { return entry.source == source; });
    if (known != entries_.end()) return *known;
    const Unrecorded unrecorded;
    const std::scoped_lock lock{process().random, source.mutex()};
    return entries_.emplace_back(Entry{source, source.clone(), {}});
  }

  /// CPU generators cannot be swapped; they draw for real and `finish_run` puts them back.
  at::Generator stand_in_for(const at::Generator& source) {
    Entry& entry = enroll(source);
    if (!entry.stand_in.defined()) entry.stand_in = entry.origin.clone();
    return entry.stand_in;
  }

  /// Call after a run. Tells whether the body reseeded a generator that it draws from.
  bool finish_run() {
    const std::scoped_lock lock{process().random};
    bool reseeded = false;
    for (Entry& entry : entries_) {
      if (!entry.stand_in.defined()) continue;
      const bool moved_back =
          entry.source.current_seed() != entry.origin.current_seed() ||
          (entry.source.device().is_cuda() &&
           offset(entry.source) < std::max(offset(entry.origin), is_marked(entry) ? marker : 0));
      reseeded = reseeded || moved_back;
      if (moved_back || entry.source.device().is_cpu()) put_back(entry);
    }
    for (at::Generator& source : std::exchange(marked_, {})) {
      if (offset(source) == marker) set_offset(source, 0);
    }
    return reseeded;
  }

  static void put_back(Entry& entry) {
    const std::scoped_lock lock{entry.source.mutex()};
    entry.source.set_state(entry.origin.get_state());
  }

  /// The CUDA generators that the latest run drew from, each with how far it moved.
  [[nodiscard]] std::vector<std::pair<at::Generator, std::uint64_t>> draws() const {
    std::vector<std::pair<at::Generator, std::uint64_t>> result;
    for (const Entry& entry : entries_) {
      if (!entry.stand_in.defined() || !entry.source.device().is_cuda()) continue;
      const std::uint64_t distance = offset(entry.stand_in) - offset(entry.origin);
      if (distance > 0) result.emplace_back(entry.source, distance);
    }
    return result;
  }

 private:
  static constexpr std::uint64_t marker = 4;  // Offsets are multiples of four.

  static std::uint64_t offset(at::Generator generator) {
    const std::scoped_lock lock{generator.mutex()};
    return generator.get_offset();
  }
  static void set_offset(at::Generator& generator, std::uint64_t value) {
    const std::scoped_lock lock{generator.mutex()};
    generator.set_offset(value);
  }
  [[nodiscard]] bool is_marked(const Entry& entry) const {
    return std::find(marked_.begin(), marked_.end(), entry.source) != marked_.end();
  }

  std::vector<Entry> entries_;
  std::vector<at::Generator> marked_;
};

struct Philox {
  std::uint64_t seed;
  std::uint64_t offset;
};

/// Takes `distance` steps of a CUDA generator's sequence, as eager operators would.
inline Philox reserve(at::Generator& generator, std::uint64_t distance) {
  const std::scoped_lock swap_lock{process().random};
  const std::scoped_lock lock{generator.mutex()};
  const Philox start{generator.current_seed(), generator.get_offset()};
  generator.set_offset(start.offset + distance);
  return start;
}

}  // namespace reprise::detail
