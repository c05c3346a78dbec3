#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/cuda/status.hpp"
#include "reprise/cuda/stream_capture.hpp"
#include "reprise/replay/rnn_dropout.hpp"
#include "reprise/replay/staging.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// The random numbers of a graph: takes them from the user's generators for each launch.
class Draws {
 public:
  /// `at_pause` has the positions that the first `draws` had reached at the graph's pause.
  [[gnu::cold]] Draws(std::vector<Draw> draws, const Record& record,
                      const std::vector<std::uint64_t>& at_pause) {
    const auto state = record.rnn_dropout ? record.rnn_dropout->state.lock() : nullptr;
    for (std::size_t i = 0; i < draws.size(); ++i) {
      Draw& draw = draws[i];
      // The capture began another `Draw` after the first recurrent network.
      const bool leads_to_rnn = state && !rnn_ && draw.source == default_generator(state->device());
      if (draw.distance > 0) {
        parts_.push_back({WeakGenerator{draw.source.getIntrusivePtr()}, std::move(draw)});
        Part& part = parts_.back();
        part.draw.source = {};
        if (i < at_pause.size()) part.at_pause = std::min(at_pause[i], part.draw.distance);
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
    if (std::ranges::none_of(parts_, [](const Part& part) { return part.source.expired(); }))
      return;
    raise(Errc::stale_tensor,
          "a generator that the body draws from was dropped after capture; keep one generator and "
          "reseed it with set_current_seed. Otherwise you have to capture again, which "
          "reprise::graphed does by itself");
  }

  /// Adds the seeds and offsets of one launch to `stage`.
  void stage(CopyStage& stage) {
    for (std::size_t i = 0; i <= parts_.size(); ++i) {
      if (rnn_ && i == before_rnn_ && !start_of) rnn_->follow();
      if (i == parts_.size()) break;
      const Draw& draw = parts_[i].draw;
      at::Generator source{parts_[i].source.lock()};
      Philox start = start_of ? start_of(source) : reserve(source, draw.distance + draw.repeated);
      for (std::size_t j = 0; start_of && j < i; ++j) {
        if (parts_[j].source == parts_[i].source) start.offset += parts_[j].draw.distance;
      }
      parts_[i].start = start;
      parts_[i].moved = 0;
      parts_[i].end = start.offset + draw.distance + draw.repeated;
      stage.add_number(draw.seed, start.seed, sizeof start.seed);
      stage.add_number(draw.offset, start.offset, sizeof start.offset);
    }
  }

  /// Ends the forward half of a launch. This gives back the numbers that the backward half would
  /// draw, unless others have drawn since. It tells where the numbers of the launch start.
  std::vector<Philox> pause() {
    if (start_of || parts_.empty()) return {};
    std::vector<Philox> starts;
    for (Part& part : parts_) {
      if (part.draw.shifts) part.ask_device();
      starts.push_back({part.start.seed, part.start.offset + part.moved});
    }
    const std::scoped_lock swap_lock{process().random};
    for (auto part = parts_.rbegin(); part != parts_.rend(); ++part) {
      at::Generator source{part->source.lock()};
      const std::scoped_lock lock{source.mutex()};
      if (source.get_offset() == part->end)
        move_to(source, part->start.offset + part->moved + part->at_pause);
    }
    return starts;
  }

  /// Begins the backward half of the launch that has paused with these `starts`. Its own numbers
  /// come from where the generators are now. The graph is told on `stream`.
  void resume(const std::vector<Philox>& starts, cudaStream_t stream) {
    for (std::size_t i = 0; i < starts.size(); ++i) {
      Part& part = parts_[i];
      part.send(starts[i], stream);
      if (part.at_pause == part.draw.distance) continue;
      at::Generator source{part.source.lock()};
      const Philox start = reserve(source, part.draw.distance + part.draw.repeated - part.at_pause);
      part.send({start.seed, start.offset - part.at_pause}, stream);
    }
  }

  /// While tuning, says where the numbers start, and the real generators are left alone.
  std::function<Philox(const at::Generator&)> start_of;

 private:
  using WeakGenerator = c10::weak_intrusive_ptr<c10::GeneratorImpl>;

  struct Part {
    WeakGenerator source;
    Draw draw;
    std::uint64_t at_pause = 0;
    /// Where the latest launch starts, and where it has left `source`.
    Philox start{0, 0};
    std::uint64_t end = 0;
    /// How far its loops and branches have shifted `start`.
    std::uint64_t moved = 0;

    /// The host waits.
    void ask_device() {
      const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
      std::uint64_t offset = 0;
      check_cuda(
          cudaMemcpyAsync(&offset, draw.offset, sizeof offset, cudaMemcpyDeviceToHost, stream),
          "read a random offset");
      stream.synchronize();
      moved = offset - start.offset;
    }

    void send(Philox wanted, cudaStream_t stream) {
      const auto one = [&](std::int64_t* to, std::uint64_t now, bool is_there) {
        if (is_there) return;
        check_cuda(cudaMemcpyAsync(to, &now, sizeof now, cudaMemcpyHostToDevice, stream),
                   "send a random offset");
      };
      one(draw.seed, wanted.seed, wanted.seed == start.seed);
      one(draw.offset, wanted.offset, wanted.offset == start.offset && !draw.shifts);
      start = {wanted.seed, wanted.offset - moved};
    }
  };

  std::vector<Part> parts_;
  std::optional<RnnDropout> rnn_;
  std::size_t before_rnn_ = 0;
};

}  // namespace reprise::detail
