#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "reprise/cuda/stream_capture.hpp"
#include "reprise/torch/generators.hpp"

namespace reprise::detail {

/// In a capture, `get_state` and `set_state` use a second offset of the generator, which eager
/// draws leave alone. It is kept in step with the stand-in's, so the body can go back to a draw.
class DrawPositions {
 public:
  explicit DrawPositions(StreamCapture& capture) : capture_(&capture) {}

  void begin_draw(const at::Generator& source) {
    const std::uint64_t now = capture_->position(source);
    const std::uint64_t start = start_of(source, now);
    if (now < start) {
      raise(Errc::host_value_changes,
            "the body sets a generator to a state from before the call; a replay would not, so do "
            "that before each call instead");
    }
    capture_->seek(capture_->stand_in_for(source), now - start);
  }

  /// `rnn` tells that a recurrent network with dropout has run. Tells whether this was the first.
  bool end_draw(const at::Generator& source, bool rnn) {
    std::uint64_t& start = start_of(source, 0);
    const std::uint64_t now = start + capture_->position(capture_->stand_in_for(source));
    capture_->seek(source, now);
    // After a reseeding, the first recurrent network takes a seed from between two draws.
    if (rnn && source == default_generator(capture_->stream().device()) &&
        !std::exchange(met_rnn_, true)) {
      capture_->split(source);
      start = now;
      return true;
    }
    return false;
  }

  /// Leaves each stand-in where the body has left its source.
  void finish() {
    for (const auto& [source, start] : starts_) begin_draw(source);
  }

 private:
  std::uint64_t& start_of(const at::Generator& source, std::uint64_t otherwise) {
    for (auto& [known, start] : starts_) {
      if (known == source) return start;
    }
    return starts_.emplace_back(source, otherwise).second;
  }

  StreamCapture* capture_;
  /// For each generator, the position that its stand-in's first draw stands for.
  std::vector<std::pair<at::Generator, std::uint64_t>> starts_;
  bool met_rnn_ = false;
};

}  // namespace reprise::detail
