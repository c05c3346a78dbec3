#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "reprise/cuda/marks.hpp"
#include "reprise/cuda/stream_capture.hpp"

namespace reprise::detail {

/// The marks of a captured run. Each comes after the work so far on all streams, and before all
/// that follows, since the graph tells only by its edges which clause a node belongs to.
class CapturedMarks {
 public:
  /// Before each step on a `stream` that is capturing.
  void enter(cudaStream_t stream) {
    auto known = std::ranges::find(streams_, stream, &Known::stream);
    if (known == streams_.end()) known = streams_.insert(known, {stream});
    if (std::exchange(known->marks, marks_.size()) < marks_.size())
      capture_dependencies(stream, {nodes_.back()});
  }

  /// `reached` has the position of each generator so far.
  void add(Mark mark, cudaStream_t stream, const std::vector<std::uint64_t>& reached) {
    require_driver(driver_for_conditionals, "a graph with reprise::while_loop or cond",
                   "its conditional nodes");
    for (Known& other : streams_) {
      if (other.stream == stream) {
        ++other.marks;
      } else {
        capture_dependencies(stream, capture_info(other.stream).frontier);
      }
    }
    nodes_.push_back(capture_empty_node(stream));
    for (const std::uint64_t position : reached) mark.positions.push_back({nullptr, position});
    marks_.push_back(std::move(mark));
  }

  /// Whether a clause has just begun, and no stream has captured anything since.
  [[nodiscard]] bool is_at_mark() const {
    return marks_.back().kind != Mark::Kind::end &&
           std::ranges::all_of(streams_, [&](const Known& known) {
             const auto frontier = capture_info(known.stream).frontier;
             return known.marks < marks_.size() ||
                    (frontier.size() == 1 && frontier[0] == nodes_.back());
           });
  }

  /// The host seeds cuDNN's dropout before a launch, with the number that the generator gives here.
  void require_fixed_draws(std::size_t generators) const {
    for (std::size_t k = 0; k < generators; ++k) {
      if (!shifts_draws(marks_, k)) continue;
      raise(Errc::invalid_argument,
            "a recurrent network with dropout first runs in a loop or a cond, or after one that "
            "draws random numbers; run the network once before those, or build it from single "
            "layers with nn::Dropout between them");
    }
  }

  /// Gives them to `graph`, and tells the `draws` what they mean for them.
  void finish(Graph& graph, std::vector<Draw>& draws) {
    if (marks_.empty()) return;
    for (std::size_t i = 0; i < marks_.size(); ++i) {
      Mark& mark = marks_[i];
      mark.node = graph.id_of(nodes_[i]);
      mark.positions.resize(draws.size(), {nullptr, 0});
      for (std::size_t k = 0; k < draws.size(); ++k) mark.positions[k].offset = draws[k].offset;
    }
    for (std::size_t k = 0; k < draws.size(); ++k) {
      draws[k].shifts = shifts_draws(marks_, k);
      draws[k].repeated = repeated_draws(marks_, k);
    }
    graph.marks = std::move(marks_);
  }

 private:
  struct Known {
    cudaStream_t stream;
    std::size_t marks = 0;  ///< That it waits for.
  };

  std::vector<Known> streams_;
  std::vector<Mark> marks_;
  std::vector<cudaGraphNode_t> nodes_;
};

}  // namespace reprise::detail
