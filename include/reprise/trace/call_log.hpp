#pragma once

// A step is a top-level operator, such as `conv2d`. The optimizer needs the innermost ones that
// launch something, such as its `cudnn_convolution` and the `add_` of its bias.

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/torch/operators.hpp"
#include "reprise/trace/call.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// The handles of a stream's last nodes.
using Frontier = c10::SmallVector<void*, 2>;

/// The nodes that one operator added by itself, with none of another's between them.
struct Piece {
  std::size_t step = 0;
  Frontier after{};
  /// All that the operator and those it called touch. Unknown if no operator was running.
  std::vector<Range> reads{};
  std::vector<Range> writes{};
  bool known = false;
  /// Set if these nodes finish the call, and so the call's description can stand for them.
  std::shared_ptr<const Call> call{};
  /// The blocks that were freed before the next piece.
  std::vector<Range> freed{};
};

/// Cuts the steps of a captured run into pieces. Each event brings the frontier at its time.
class CallLog {
 public:
  void begin_step(std::size_t index, Frontier now) {
    step_ = index;
    mark_ = std::move(now);
    bury();
  }

  /// `call` is null for an operator that has no rule. A `view` declares no memory.
  void begin_call(const Step& step, Frontier now, std::shared_ptr<Call> call, bool view) {
    if (const Call* outer = open_call(); outer != nullptr && is_indivisible(outer->name)) {
      ++open_.back().hidden_calls;
      return;
    }
    cut(std::move(now));
    open_.push_back({std::move(call), step.reads.size(), step.writes.size(), pieces_.size(), view});
  }

  /// `results` is null if the call threw.
  void end_call(const Step& step, Frontier now, const c10::ArrayRef<c10::IValue>* results,
                c10::Device device) {
    if (open_.back().hidden_calls > 0) {
      --open_.back().hidden_calls;
      return;
    }
    cut(std::move(now));
    Open ended = std::move(open_.back());
    open_.pop_back();
    if (ended.own.empty()) return;

    std::vector<Range> writes(step.writes.begin() + ended.first_write, step.writes.end());
    bool whole = ended.call && results != nullptr && ended.own.size() == 1 &&
                 ended.own.front() + 1 == pieces_.size();
    for (const c10::IValue& result : results != nullptr ? *results : c10::ArrayRef<c10::IValue>{}) {
      whole = whole && describe(ended.call->results, "result", result, device);
      // An `out` argument may have been resized since it was noted.
      if (result.isTensor() && result.toTensor().defined() && is_plain(result.toTensor())) {
        writes.push_back(range_of(result.toTensor()));
      }
    }
    for (const std::size_t index : ended.own) {
      Piece& piece = pieces_[index];
      piece.reads.assign(step.reads.begin() + ended.first_read, step.reads.end());
      piece.writes = writes;
      piece.known = !ended.view;
    }
    if (whole && (resume_scatter(*ended.call) || !changed_arguments(ended)))
      pieces_.back().call = std::move(ended.call);
  }

  /// The innermost call that is open, or null.
  [[nodiscard]] Call* open_call() const {
    return open_.empty() ? nullptr : open_.back().call.get();
  }

  void end_step(Frontier now) { cut(std::move(now)); }

  void on_free(Range block) { dying_.push_back(block); }

  /// A block that is freed and taken again between two events is left alive, since either use may
  /// be that of the nodes between them.
  void on_allocation(Range block) {
    std::erase_if(dying_, [&](Range freed) { return freed.overlaps(block); });
  }

  /// Whether the latest piece has a description, so that the next one might join it.
  [[nodiscard]] bool in_run() const { return !pieces_.empty() && pieces_.back().call; }

  /// Whether the latest such pieces use `block`, and none of them allocated it.
  [[nodiscard]] bool feeds_run(Range block) const {
    constexpr std::ptrdiff_t most = 64;
    const auto hits = [&](const std::vector<Range>& ranges) {
      return std::any_of(ranges.begin(), ranges.end(), [&](Range r) { return r.overlaps(block); });
    };
    bool feeds = false;
    const auto end = pieces_.rbegin() + std::min(most, std::ssize(pieces_));
    for (auto piece = pieces_.rbegin(); piece != end && piece->call; ++piece) {
      const auto is_given = [&](const CallArgument& argument) {
        return std::any_of(argument.tensors.begin(), argument.tensors.end(),
                           [&](const Strided& tensor) { return tensor.range().overlaps(block); });
      };
      const auto& arguments = piece->call->arguments;
      const bool given = std::any_of(arguments.begin(), arguments.end(), is_given);
      if (!given && hits(piece->writes)) return false;
      feeds |= given;
    }
    return feeds;
  }

  [[nodiscard]] std::vector<Piece> finish() && {
    bury();
    return std::move(pieces_);
  }

 private:
  struct Open {
    std::shared_ptr<Call> call;
    std::size_t first_read;
    std::size_t first_write;
    std::size_t first_piece;
    bool view;
    std::vector<std::size_t> own{};
    /// The calls that are open inside an indivisible one.
    std::size_t hidden_calls = 0;
  };

  /// Gives the nodes since the last event to the innermost call.
  void cut(Frontier now) {
    if (now != mark_) {
      std::vector<std::size_t>* own = open_.empty() ? nullptr : &open_.back().own;
      if (own != nullptr && !own->empty() && own->back() + 1 == pieces_.size()) {
        pieces_.back().after = now;
        pieces_.back().freed.clear();  // The new nodes may use those blocks again.
      } else {
        if (own != nullptr) own->push_back(pieces_.size());
        pieces_.push_back({step_, now});
      }
      mark_ = std::move(now);
    }
    bury();
  }

  void bury() {
    if (!pieces_.empty()) {
      pieces_.back().freed.insert(pieces_.back().freed.end(), dying_.begin(), dying_.end());
    }
    dying_.clear();
  }

  /// A scatter first has other operators copy `self` to its result, and clear the places that are
  /// not to count. This changes its `call` to say what is left after that. It tells whether the
  /// call is a scatter.
  static bool resume_scatter(Call& call) {
    if (!call.name.starts_with("aten::scatter") && !call.name.starts_with("aten::index_add"))
      return false;
    call.arguments[0].tensors = call.results[0].tensors;
    for (CallArgument& argument : call.arguments) {
      if (argument.name == "include_self") argument.host = true;
    }
    return true;
  }

  /// Whether an operator that the call ran first has written what the call reads.
  [[nodiscard]] bool changed_arguments(const Open& ended) const {
    for (std::size_t i = ended.first_piece; i < ended.own.front(); ++i) {
      for (const CallArgument& argument : ended.call->arguments) {
        const auto hits = [&](Range written) {
          return argument.is_tensor() && written.overlaps(argument.tensors[0].range());
        };
        if (std::any_of(pieces_[i].writes.begin(), pieces_[i].writes.end(), hits)) return true;
      }
    }
    return false;
  }

  std::vector<Piece> pieces_;
  std::vector<Open> open_;
  std::vector<Range> dying_;
  Frontier mark_;
  std::size_t step_ = 0;
};

}  // namespace reprise::detail
