#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/cuda/rnn_dropout.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/cuda/stream_capture.hpp"
#include "reprise/replay/staging.hpp"

namespace reprise::detail {

/// The random numbers of a graph: takes them from the user's generators for each launch.
class Draws {
 public:
  [[gnu::cold]] Draws(std::vector<Draw> draws, const Record& record) {
    const auto state = record.rnn_dropout ? record.rnn_dropout->state.lock() : nullptr;
    for (Draw& draw : draws) {
      // The capture began another `Draw` after the first recurrent network.
      const bool leads_to_rnn = state && !rnn_ && draw.source == default_generator(state->device());
      if (draw.distance > 0) {
        parts_.push_back({WeakGenerator{draw.source.getIntrusivePtr()}, std::move(draw)});
        parts_.back().draw.source = {};
      }
      if (!leads_to_rnn) continue;
      rnn_.emplace(at::Tensor{state}, record.rnn_dropout->rate);
      before_rnn_ = parts_.size();
    }
  }

  /// How many numbers `stage` adds.
  [[nodiscard]] std::size_t numbers() const { return 2 * parts_.size(); }

  /// Whether `stage` may enqueue work, which has to come after earlier launches.
  [[nodiscard]] bool enqueues() const { return rnn_.has_value(); }

  /// Throws if a generator is gone, so that an eager call would use another.
  void check() const {
    if (std::none_of(parts_.begin(), parts_.end(), [](auto& p) { return p.source.expired(); })) {
      return;
    }
    raise(Errc::stale_tensor,
          "a generator that the body draws from was dropped after capture; keep one and reseed it "
          "with set_current_seed, or capture again (reprise::graphed does that by itself)");
  }

  /// Adds the seeds and offsets of one launch to `stage`.
  void stage(CopyStage& stage) {
    for (std::size_t i = 0; i <= parts_.size(); ++i) {
      if (rnn_ && i == before_rnn_ && !start_of) rnn_->follow();
      if (i == parts_.size()) break;
      const Draw& draw = parts_[i].draw;
      at::Generator source{parts_[i].source.lock()};
      Philox start = start_of ? start_of(source) : reserve(source, draw.distance);
      for (std::size_t j = 0; start_of && j < i; ++j) {
        if (parts_[j].source == parts_[i].source) start.offset += parts_[j].draw.distance;
      }
      stage.add_number(draw.seed, start.seed, sizeof start.seed);
      stage.add_number(draw.offset, start.offset, sizeof start.offset);
    }
  }

  /// While tuning, says where the numbers start, and the real generators are left alone.
  std::function<Philox(const at::Generator&)> start_of;

 private:
  using WeakGenerator = c10::weak_intrusive_ptr<c10::GeneratorImpl>;

  struct Part {
    WeakGenerator source;
    Draw draw;
  };

  std::vector<Part> parts_;
  std::optional<RnnDropout> rnn_;
  std::size_t before_rnn_ = 0;
};

}  // namespace reprise::detail
