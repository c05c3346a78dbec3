#pragma once

// A graph works on copies of its inputs, so it cannot see one argument change through another.

#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/graph/executable.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// Ranges of addresses, for quick tests of overlap.
class RangeSet {
 public:
  RangeSet() = default;
  explicit RangeSet(std::vector<Range> ranges) {
    std::sort(ranges.begin(), ranges.end(), [](Range a, Range b) { return a.begin < b.begin; });
    for (const Range& range : ranges) {
      if (range.empty()) continue;
      if (!ranges_.empty() && range.begin <= ranges_.back().end) {
        ranges_.back().end = std::max(ranges_.back().end, range.end);
      } else {
        ranges_.push_back(range);
      }
    }
  }

  [[nodiscard]] bool overlaps(Range range) const {
    const auto next = std::partition_point(ranges_.begin(), ranges_.end(),
                                           [&](Range other) { return other.end <= range.begin; });
    return next != ranges_.end() && next->overlaps(range);
  }

 private:
  std::vector<Range> ranges_;
};

/// Whether two tensors may share an element. Column blocks of one matrix do not.
inline bool may_share(const at::Tensor& a, const at::Tensor& b) {
  const Range first = range_of(a);
  const Range second = range_of(b);
  if (!first.overlaps(second)) return false;
  if (a.dim() == 0 || b.dim() == 0) return true;
  // If both repeat with one period, it is enough that they keep apart within it.
  const auto period = static_cast<std::uintptr_t>(a.stride(0) * a.element_size());
  if (period == 0 || period != static_cast<std::uintptr_t>(b.stride(0) * b.element_size())) {
    return true;
  }
  const std::uintptr_t width_a = first.size() - ((a.size(0) - 1) * period);
  const std::uintptr_t width_b = second.size() - ((b.size(0) - 1) * period);
  const std::uintptr_t shift = (second.begin % period + period - first.begin % period) % period;
  return shift < width_a || shift + width_b > period;
}

[[noreturn, gnu::cold]] inline void refuse_overlap(const std::string& name,
                                                   const std::string& other) {
  raise(Errc::invalid_argument, name, " shares memory with ", other,
        ", and one of them is written; pass a clone, or make it InPlace");
}

inline void require_distinct_elements(const at::Tensor& tensor, const Signature& signature,
                                      std::size_t index) {
  if (at::has_internal_overlap(tensor) != at::MemOverlap::Yes && !tensor.is_conj() &&
      !tensor.is_neg()) {
    return;
  }
  raise(Errc::invalid_argument, signature.name(index),
        " is written, but is an expanded or conjugated view; pass a tensor of its own");
}

inline bool is_view_of(const at::Tensor& tensor, const at::Tensor& buffer) {
  return tensor.const_data_ptr() == buffer.const_data_ptr() && tensor.strides() == buffer.strides();
}

/// Which memory a graph uses, and which arguments it therefore has to refuse.
class AliasRules {
 public:
  /// `written` tells which copied inputs the body writes to.
  [[gnu::cold]] AliasRules(const Executable& graph, const Record& record, std::vector<bool> written)
      : graph_(&graph), written_(std::move(written)) {
    const RangeSet lasting = map_outside(record);
    std::vector<Range> buffers;
    for (std::size_t i = 0; i < graph.input_buffers.size(); ++i) {
      const at::Tensor& buffer = graph.input_buffers[i];
      const bool copied = graph.input.slots[i].kind != LeafKind::in_place;
      if (copied) buffers.push_back(range_of(buffer));
      if (copied ? written_[i] : was_written(record, buffer)) changed_inputs_.push_back(i);
    }
    own_inputs_ = RangeSet{buffers};

    passed_through_.resize(graph.output_buffers.size());
    for (std::size_t i = 0; i < graph.output_buffers.size(); ++i) {
      const at::Tensor& result = graph.output_buffers[i];
      if (graph.output.slots[i].kind != LeafKind::in_place) {
        buffers.push_back(range_of(result));
        continue;
      }
      if (result.numel() > 0 && !lasting.overlaps(range_of(result))) {
        raise(Errc::invalid_argument, graph.output.name(i),
              " is InPlace but lies in the graph's own memory; return it as a plain tensor");
      }
      for (std::size_t j = 0; j < graph.input_buffers.size(); ++j) {
        const at::Tensor& buffer = graph.input_buffers[j];
        if (is_view_of(result, buffer) && result.sizes() == buffer.sizes()) passed_through_[i] = j;
      }
    }
    own_buffers_ = RangeSet{std::move(buffers)};
  }

  [[nodiscard]] bool copies_back(std::size_t input) const { return written_[input]; }
  /// The inputs that the body writes to, `InPlace` ones included.
  [[nodiscard]] const std::vector<std::size_t>& changed_inputs() const { return changed_inputs_; }
  /// The input that an `InPlace` output is, if any.
  [[nodiscard]] std::optional<std::size_t> passed_through(std::size_t output) const {
    return passed_through_[output];
  }

  /// Tells whether input `i` lies in the graph's own input buffers.
  [[nodiscard]] bool check_source(const Flat& in, std::size_t i) const {
    const Range range = range_of(*in.leaves[i].tensor);
    if (outside_written_.overlaps(range))
      refuse_overlap(graph_->input.name(i), "state of the body");
    return own_inputs_.overlaps(range);
  }

  void check_written_input(const Flat& in, std::size_t i) const {
    const Signature& input = graph_->input;
    const at::Tensor& tensor = *in.leaves[i].tensor;
    const Range range = range_of(tensor);
    require_distinct_elements(tensor, input, i);
    if (own_buffers_.overlaps(range)) refuse_overlap(input.name(i), "the graph's own buffers");
    if (outside_used_.overlaps(range)) refuse_overlap(input.name(i), "state of the body");
    for (std::size_t j = 0; j < in.leaves.size(); ++j) {
      if (j != i && in.leaves[j].tensor != nullptr && may_share(tensor, *in.leaves[j].tensor)) {
        refuse_overlap(input.name(i), input.name(j));
      }
    }
  }

  void check_destination(const Flat& in, const Flat& out, std::size_t i) const {
    const Signature& output = graph_->output;
    const at::Tensor& to = *out.leaves[i].tensor;
    require_distinct_elements(to, output, i);
    if (at::GradMode::is_enabled() && to.requires_grad() && to.is_leaf()) {
      raise(Errc::invalid_argument, output.name(i),
            " is a leaf that requires grad; write to it under a NoGradGuard");
    }
    // Feeding a result back into `inputs()` is fine, unless the last copy also reads from there.
    const bool own = own_buffers_.overlaps(range_of(to));
    for (std::size_t j = 0; own && j < graph_->output_buffers.size(); ++j) {
      if (may_share(to, graph_->output_buffers[j])) {
        refuse_overlap(output.name(i), "the graph's own buffers");
      }
    }
    for (std::size_t j = 0; j < i; ++j) {
      if (may_share(to, *out.leaves[j].tensor)) refuse_overlap(output.name(i), output.name(j));
    }
    for (const std::size_t j : changed_inputs_) {
      if (written_[j] &&
          (may_share(to, *in.leaves[j].tensor) || may_share(to, graph_->input_buffers[j]))) {
        refuse_overlap(output.name(i), graph_->input.name(j));
      }
    }
  }

 private:
  /// Gives all the memory that outlasts a call.
  RangeSet map_outside(const Record& record) {
    std::vector<Range> outside;
    for (const Buffer& buffer : record.buffers) {
      if (buffer.origin >= Origin::in_place) outside.push_back(buffer.range);
    }
    RangeSet lasting{std::move(outside)};
    std::vector<Range> used;
    std::vector<Range> written;
    const auto lasts = [&](Range range) { return lasting.overlaps(range); };
    for (const Step& step : record.steps) {
      std::copy_if(step.reads.begin(), step.reads.end(), std::back_inserter(used), lasts);
      std::copy_if(step.writes.begin(), step.writes.end(), std::back_inserter(written), lasts);
    }
    used.insert(used.end(), written.begin(), written.end());
    outside_used_ = RangeSet{std::move(used)};
    outside_written_ = RangeSet{std::move(written)};
    return lasting;
  }

  const Executable* graph_;
  std::vector<bool> written_;
  std::vector<std::size_t> changed_inputs_;
  std::vector<std::optional<std::size_t>> passed_through_;
  RangeSet outside_used_;
  RangeSet outside_written_;
  RangeSet own_inputs_;
  RangeSet own_buffers_;
};

}  // namespace reprise::detail
