#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/cache/segment_graph.hpp"
#include "reprise/script/guide.hpp"

namespace reprise::detail {

/// The graphs that one call has launched, and the breaks between them.
struct CallSummary {
  c10::SmallVector<std::weak_ptr<const SegmentGraph>, 2> graphs{};
  c10::SmallVector<std::pair<std::string_view, BreakCause>, 2> breaks{};

  /// Those of the graphs that still exist, each once.
  [[nodiscard, gnu::cold]] std::vector<std::shared_ptr<const SegmentGraph>> distinct_graphs()
      const {
    std::vector<std::shared_ptr<const SegmentGraph>> found;
    for (const std::weak_ptr<const SegmentGraph>& weak : graphs) {
      std::shared_ptr<const SegmentGraph> graph = weak.lock();
      if (graph && std::ranges::count(found, graph) == 0) found.push_back(std::move(graph));
    }
    return found;
  }

  /// One report for all of them.
  [[nodiscard, gnu::cold]] std::optional<Report> report() const {
    std::optional<Report> all;
    for (const auto& graph : distinct_graphs())
      all ? append(*all, graph->report()) : void(all = graph->report());
    if (all) all->breaks = described_breaks();
    return all;
  }

  [[nodiscard, gnu::cold]] std::vector<Break> described_breaks() const {
    static constexpr std::array causes{"makes the host wait",
                                       "is to run on the host",
                                       "asks for the memory or the history of a tensor",
                                       "is an extension's operator",
                                       "has arguments on the host that change",
                                       "cannot be part of a graph"};
    std::vector<Break> described;
    for (const auto& [name, cause] : breaks) {
      described.push_back({std::string{name}, causes.at(static_cast<std::size_t>(cause)),
                           /*guarded=*/cause == BreakCause::wait});
    }
    return described;
  }

  /// Whether the call has launched kernels that are not libtorch's, or may have.
  [[nodiscard, gnu::cold]] bool has_own_kernels() const {
    const auto is_raw = [](const auto& each) { return hides_raw_work(each.second); };
    return std::ranges::any_of(breaks, is_raw) ||
           std::ranges::any_of(distinct_graphs(), &SegmentGraph::has_own_kernels);
  }
};

}  // namespace reprise::detail
