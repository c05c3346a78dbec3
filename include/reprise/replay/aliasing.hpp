#pragma once

// A graph works on copies of its inputs, so it cannot see one argument change through another.

#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/replay/executable.hpp"
#include "reprise/torch/sharing.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

inline constexpr const char* separate_destination =
    "give into() a destination with memory of its own";

[[noreturn, gnu::cold]] inline void refuse_overlap(
    const std::string& name, const std::string& other,
    const char* remedy = "pass a clone, or make it InPlace") {
  raise(Errc::invalid_argument, name, " shares memory with ", other,
        ", and one of them is written; ", remedy);
}

/// Gives the name of a tensor, for a message.
using Naming = c10::function_ref<std::string()>;

inline void require_distinct_elements(const at::Tensor& tensor, Naming name) {
  if (at::has_internal_overlap(tensor) != at::MemOverlap::Yes && !tensor.is_conj() &&
      !tensor.is_neg()) {
    return;
  }
  raise(Errc::invalid_argument, name(),
        " is written, but is an expanded or conjugated view; pass a tensor of its own");
}

/// For a destination of `into`.
inline void require_writable(const at::Tensor& tensor, Naming name) {
  require_distinct_elements(tensor, name);
  if (!at::GradMode::is_enabled() || !tensor.requires_grad() || !tensor.is_leaf()) return;
  raise(Errc::invalid_argument, name(),
        " is a leaf that requires grad; write to it under a NoGradGuard");
}

inline bool is_view_of(const at::Tensor& tensor, const at::Tensor& buffer) {
  return tensor.const_data_ptr() == buffer.const_data_ptr() && tensor.strides() == buffer.strides();
}

/// Which memory a graph uses, and which arguments it therefore has to refuse.
class AliasRules {
 public:
  [[gnu::cold]] AliasRules(const GraphBuffers& graph, const Record& record) : graph_(&graph) {
    map_outside(record);
    std::vector<Range> buffers;
    for (std::size_t i = 0; i < graph.input_buffers.size(); ++i) {
      const at::Tensor& buffer = graph.input_buffers[i];
      const bool copied = graph.input.slots[i].kind != LeafKind::in_place;
      if (copied) buffers.push_back(range_of(buffer));
      if (copied ? !graph.written[i] : !was_written(record, buffer)) continue;
      changed_inputs_.push_back(i);
      if (copied || buffer_of(record, buffer)->versioned) versioned_inputs_.push_back(i);
    }
    own_inputs_ = RangeSet{buffers};

    passed_through_.resize(graph.output_buffers.size());
    for (std::size_t i = 0; i < graph.output_buffers.size(); ++i) {
      const at::Tensor& result = graph.output_buffers[i];
      if (graph.output.slots[i].kind != LeafKind::in_place) {
        buffers.push_back(range_of(result));
        continue;
      }
      if (result.numel() > 0 && !is_outside(range_of(result))) {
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

  [[nodiscard]] bool writes_state() const { return !outside_written_.empty(); }
  [[nodiscard]] const RangeSet& written_state() const { return outside_written_; }
  /// Whether `range` lies in a storage that outlasts a call.
  [[nodiscard]] bool is_outside(Range range) const { return outside_.overlaps(range); }

  /// Whether the body uses `range` as memory that outlasts a call.
  [[nodiscard]] bool lasts(Range range) const { return outside_used_.overlaps(range); }
  /// The inputs whose version the body changes, `InPlace` ones included.
  [[nodiscard]] const std::vector<std::size_t>& versioned_inputs() const {
    return versioned_inputs_;
  }
  /// The input that an `InPlace` output is, if any.
  [[nodiscard]] std::optional<std::size_t> passed_through(std::size_t output) const {
    return passed_through_[output];
  }

  /// Tells whether input `i` lies in the graph's own input buffers.
  [[nodiscard]] bool check_source(const Flat& in, std::size_t i) const {
    const Range range = range_of(*in.leaves[i].tensor);
    if (outside_written_.overlaps(range))
      refuse_overlap(graph_->input.name(i), "an outside tensor that the body uses");
    return own_inputs_.overlaps(range);
  }

  void check_written_inputs(const Flat& in) const {
    const Signature& input = graph_->input;
    NumberedTensors written;
    for (const std::size_t i : changed_inputs_) {
      const at::Tensor& tensor = *in.leaves[i].tensor;
      if (!graph_->written[i] || is_view_of(tensor, graph_->input_buffers[i])) continue;
      const Range range = range_of(tensor);
      require_distinct_elements(tensor, [&] { return input.name(i); });
      if (own_buffers_.overlaps(range)) refuse_overlap(input.name(i), "the graph's own buffers");
      if (outside_used_.overlaps(range))
        refuse_overlap(input.name(i), "an outside tensor that the body uses");
      written.push_back({&tensor, i});
    }
    if (written.empty()) return;
    if (const auto pair = find_shared(written, tensors_of(in), true)) {
      refuse_overlap(input.name(pair->first), input.name(pair->second));
    }
  }

  /// Whether `into` has to copy output `i` to its destination.
  [[nodiscard]] bool is_copied_out(const Flat& out, std::size_t i) const {
    return graph_->output.slots[i].kind != LeafKind::in_place &&
           !is_view_of(*out.leaves[i].tensor, graph_->output_buffers[i]);
  }

  void check_destinations(const Flat& in, const Flat& out) const {
    const Signature& output = graph_->output;
    NumberedTensors destinations;
    bool own = false;
    for (std::size_t i = 0; i < out.leaves.size(); ++i) {
      if (!is_copied_out(out, i)) continue;
      const at::Tensor& to = *out.leaves[i].tensor;
      require_writable(to, [&] { return output.name(i); });
      own = own || own_buffers_.overlaps(range_of(to));
      destinations.push_back({&to, i});
    }
    // Feeding a result back into `inputs()` is fine, unless the last copy also reads from there.
    NumberedTensors sources;
    for (std::size_t j = 0; own && j < graph_->output_buffers.size(); ++j) {
      sources.push_back({&graph_->output_buffers[j], j});
    }
    if (const auto pair = find_shared(destinations, sources, false)) {
      refuse_overlap(output.name(pair->first), "the graph's own buffers", separate_destination);
    }
    if (const auto pair = find_shared(destinations, destinations, true)) {
      refuse_overlap(output.name(pair->first), output.name(pair->second), separate_destination);
    }
    NumberedTensors written;
    for (const std::size_t j : changed_inputs_) {
      if (!graph_->written[j]) continue;
      written.append({{in.leaves[j].tensor, j}, {&graph_->input_buffers[j], j}});
    }
    if (const auto pair = find_shared(destinations, written, false)) {
      refuse_overlap(output.name(pair->first), graph_->input.name(pair->second));
    }
  }

 private:
  static NumberedTensors tensors_of(const Flat& flat) {
    NumberedTensors tensors;
    for (std::size_t i = 0; i < flat.leaves.size(); ++i) {
      if (flat.leaves[i].tensor != nullptr) tensors.push_back({flat.leaves[i].tensor, i});
    }
    return tensors;
  }

  /// Finds all the memory that outlasts a call.
  void map_outside(const Record& record) {
    std::vector<Range> outside;
    for (const Buffer& buffer : record.buffers) {
      if (buffer.origin >= Origin::in_place) outside.push_back(buffer.range);
    }
    outside_ = RangeSet{std::move(outside)};
    std::vector<Range> used;
    std::vector<Range> written;
    const auto lasts = [&](Range range) { return is_outside(range); };
    for (const Step& step : record.steps) {
      std::copy_if(step.reads.begin(), step.reads.end(), std::back_inserter(used), lasts);
      std::copy_if(step.writes.begin(), step.writes.end(), std::back_inserter(written), lasts);
    }
    used.insert(used.end(), written.begin(), written.end());
    outside_used_ = RangeSet{std::move(used)};
    outside_written_ = RangeSet{std::move(written)};
  }

  const GraphBuffers* graph_;
  std::vector<std::size_t> changed_inputs_, versioned_inputs_;
  std::vector<std::optional<std::size_t>> passed_through_;
  RangeSet outside_;
  RangeSet outside_used_;
  RangeSet outside_written_;
  RangeSet own_inputs_;
  RangeSet own_buffers_;
};

}  // namespace reprise::detail
