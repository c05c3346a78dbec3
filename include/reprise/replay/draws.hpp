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
  /// `cuts` has, for each cut of the graph, the positions that its first `draws` had reached.
  [[gnu::cold]] Draws(std::vector<Draw> draws, const Record& record,
                      const std::vector<std::vector<std::uint64_t>>& cuts) {
    const auto state = record.rnn_dropout ? record.rnn_dropout->state.lock() : nullptr;
    for (std::size_t i = 0; i < draws.size(); ++i) {
      Draw& draw = draws[i];
      // The capture began another `Draw` after the first recurrent network.
      const bool leads_to_rnn = state && !rnn_ && draw.source == default_generator(state->device());
      if (draw.distance > 0) {
        parts_.push_back({WeakGenerator{draw.source.getIntrusivePtr()}, std::move(draw)});
        Part& part = parts_.back();
        part.draw.source = {};
        for (const std::vector<std::uint64_t>& reached : cuts)
          part.reached.push_back(i < reached.size() ? std::min(reached[i], part.draw.distance) : 0);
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
    if (std::none_of(parts_.begin(), parts_.end(), [](auto& p) { return p.source.expired(); }) &&
        std::none_of(marks_.begin(), marks_.end(), [](auto& m) { return m.first.expired(); })) {
      return;
    }
    raise(Errc::stale_tensor,
          "a generator that the body draws from was dropped after capture; keep one and reseed it "
          "with set_current_seed, or capture again (reprise::graphed does that by itself)");
  }

  /// Adds the seeds and offsets of one launch to `stage`.
  void stage(CopyStage& stage) {
    if (rnn_) rnn_->begin_call();
    for (auto& [source, offset] : marks_) offset = offset_of(at::Generator{source.lock()});
    for (std::size_t i = 0; i <= parts_.size(); ++i) {
      if (rnn_ && i == before_rnn_ && !rehearsing) rnn_->follow();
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

  /// Gives back the numbers that the launch would draw after `cut`, or without one all of them.
  /// A generator that others have drawn from since stays where it is.
  void give_back(std::optional<std::size_t> cut) {
    if (start_of || parts_.empty()) return;
    for (Part& part : parts_) {
      if (cut && part.draw.shifts) part.ask_device();
    }
    const std::scoped_lock swap_lock{process().random};
    for (auto part = parts_.rbegin(); part != parts_.rend(); ++part) {
      at::Generator source{part->source.lock()};
      const std::scoped_lock lock{source.mutex()};
      if (source.get_offset() != part->end) continue;
      part->end = part->start.offset + (cut ? part->moved + part->reached[*cut] : 0);
      move_to(source, part->end);
    }
  }

  /// Takes them again, from where the generators are now, and tells the graph on `stream`.
  void take_again(std::size_t cut, cudaStream_t stream) {
    if (start_of) return;
    for (Part& part : parts_) {
      const std::uint64_t reached = part.reached[cut];
      if (reached == part.draw.distance) continue;
      at::Generator source{part.source.lock()};
      const std::uint64_t rest = part.draw.distance + part.draw.repeated - reached;
      const Philox start = reserve(source, rest);
      part.end = start.offset + rest;
      part.send({start.seed, start.offset - reached}, stream);
    }
  }

  /// Where the numbers of the latest launch start.
  [[nodiscard]] std::vector<Philox> starts() const {
    std::vector<Philox> found;
    for (const Part& part : parts_)
      found.push_back({part.start.seed, part.start.offset + part.moved});
    return found;
  }

  /// Makes an earlier launch the latest one again.
  void return_to(const std::vector<Philox>& starts, cudaStream_t stream) {
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      parts_[i].send(starts[i], stream);
      parts_[i].end = starts[i].offset + parts_[i].draw.distance;
    }
  }

  /// Undoes a launch, and what breaks have drawn from the generators that `follow` has named.
  void undo() {
    give_back(std::nullopt);
    if (rnn_) rnn_->undo();
    const std::scoped_lock swap_lock{process().random};
    for (const auto& [weak, offset] : marks_) {
      at::Generator source{weak.lock()};
      const std::scoped_lock lock{source.mutex()};
      move_to(source, offset);
    }
  }

  /// Breaks may draw from `source`.
  void follow(const at::Generator& source) {
    marks_.emplace_back(WeakGenerator{source.getIntrusivePtr()}, 0);
  }

  /// While tuning, says where the numbers start, and the real generators are left alone.
  std::function<Philox(const at::Generator&)> start_of;
  bool rehearsing = false;

 private:
  using WeakGenerator = c10::weak_intrusive_ptr<c10::GeneratorImpl>;

  struct Part {
    WeakGenerator source;
    Draw draw;
    std::vector<std::uint64_t> reached{};  ///< At each cut.
    Philox start{0, 0};                    ///< Of the latest launch.

    std::uint64_t end = 0;    ///< Where that has left `source`.
    std::uint64_t moved = 0;  ///< How far its loops and branches have shifted `start`.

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
  /// With their offsets before the latest launch.
  std::vector<std::pair<WeakGenerator, std::uint64_t>> marks_;
  std::optional<RnnDropout> rnn_;
  std::size_t before_rnn_ = 0;
};

}  // namespace reprise::detail
