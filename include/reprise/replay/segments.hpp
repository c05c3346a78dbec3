#pragma once

// The host's part in a call of a graph that has breaks, or tensors on the CPU.

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/replay/fast_forward.hpp"
#include "reprise/replay/guards.hpp"
#include "reprise/replay/host_memory.hpp"
#include "reprise/replay/loans.hpp"
#include "reprise/replay/upload.hpp"
#include "reprise/trace/obstacles.hpp"
#include "reprise/trace/write_watch.hpp"

namespace reprise::detail {

/// Runs the breaks of one call after another, checks their guards, and finds the way out if one
/// fails. Its owner launches the segments between them.
class Segments {
 public:
  /// Takes the breaks and host slots of `record`. `outputs` are as for `HostMemory`.
  [[gnu::cold]] Segments(GraphBuffers& graph, Record& record, Tensors outputs, Exits exits)
      : host_(graph, std::move(record.hosts), std::move(outputs)),
        graph_(&graph),
        breaks_(std::move(record.breaks)),
        shortcuts_(std::move(record.shortcuts)),
        exits_(std::move(exits)) {
    const c10::InferenceMode ordinary{false};
    const auto bytes = at::device(graph.input.device).dtype(at::kByte);
    for (const Range range : exits_.saved) {
      const auto size = static_cast<std::int64_t>(range.size());
      saved.emplace_back(at::for_blob(pointer_to(range.begin), size)
                             .options(bytes)
                             .target_device(bytes.device())
                             .make_tensor(),
                         at::empty(size, bytes));
    }
    // A training step is long, and has its batch before the step before it has ended.
    for (std::size_t i = 0; record.backward && i < breaks_.size(); ++i) {
      if (breaks_[i].cuts() && breaks_[i].kind != BreakKind::host_data) break;
      if (Upload::serves(breaks_[i])) uploads_.try_emplace(i, breaks_[i].arguments[0].toTensor());
    }
    const bool tracked = std::ranges::any_of(shortcuts_, [](auto& step) { return step.tracked; });
    for (const Buffer& buffer : record.buffers) {
      if (tracked && buffer.origin == Origin::outside)
        weights_.insert(weights_.end(), buffer.owners.begin(), buffer.owners.end());
    }
    std::uint64_t route = host_.expected();
    trail_.push_back(route);
    for (const BreakCall& call : breaks_) {
      if (call.cuts()) trail_.push_back(route = mix(route, call.expected));
    }
  }

  [[nodiscard]] const std::vector<BreakCall>& breaks() const { return breaks_; }
  [[nodiscard]] std::size_t upload_bytes() const {
    std::size_t bytes = 0;
    for (const auto& [index, upload] : uploads_) bytes += upload.bytes();
    return bytes;
  }
  [[nodiscard]] HostMemory& host() { return host_; }
  /// The routes that this graph serves: a call's after its inputs, and after each break.
  [[nodiscard]] const std::vector<std::uint64_t>& trail() const { return trail_; }

  /// Before any launch. The call is over if there is a detour.
  std::optional<Detour> begin(const Flat* in) {
    regions_.clear();
    route_ = host_.begin(in);
    stop_.reset();
    unwritten_.clear();
    // Where the body writes to the graph's own input, there is no other copy to start again from.
    for (std::size_t i = 0; i < graph_->written.size(); ++i) {
      const at::Tensor& buffer = graph_->input_buffers[i];
      if (graph_->written[i] && graph_->input.slots[i].staged() &&
          (in == nullptr || in->leaves[i].tensor->const_data_ptr() == buffer.const_data_ptr()))
        unwritten_.emplace_back(buffer, buffer.clone());
    }
    if (rehearsal == nullptr && doubt_.gives_up()) {
      if (!doubted_ || !exits_.resumable[*doubted_]) return Detour{.can_undo = true};
      stop_ = doubted_;
    }
    if (route_ == trail_.front()) return std::nullopt;
    return Detour{.route = route_, .can_undo = true};
  }

  /// Once the segment before it has been launched. Throws what an operator throws, where the call
  /// has no way out.
  std::optional<Detour> run(std::size_t index) {
    if (index == stop_) return detour_at(index, std::nullopt);
    const BreakCall& call = breaks_[index];
    Loans loans;
    Stack stack;
    std::uint64_t outcome = thrown_outcome;
    try {
      call.modes.run([&] {
        stack.reserve(call.arguments.size());
        for (const c10::IValue& argument : call.arguments) {
          stack.push_back(map_tensors(argument, [&](const at::Tensor& operand) {
            // It may be an `out` that the operator resizes.
            if (operand.numel() == 0) return at::empty(operand.sizes(), operand.options());
            if (operand.is_cpu()) return host_.bind(operand);
            return call.kind == BreakKind::region ? loans.lend(operand) : operand;
          }));
        }
        const auto upload = uploads_.find(index);
        upload != uploads_.end() ? upload->second.run(stack) : call.run(stack);
      });
      outcome = outcome_of(stack);
    } catch (...) {
      if (call.kind == BreakKind::region || (!call.thrown && !has_exit(index))) {
        // Other codes would say that nothing has been launched.
        const Error error = current_error(Errc::body_threw, "the body threw");
        raise(error.code() == Errc::out_of_memory ? error.code() : Errc::body_threw,
              error.message());
      }
    }

    if (outcome == call.layout && !call.thrown) {
      if (call.kind == BreakKind::region) keep_region(index, stack);
      deliver(call, stack);
      for (const at::Tensor& operand : call.exposed)
        outcome = mix(outcome, digest_values(host_.bind(operand)));
    } else if (outcome != call.layout && (call.kind == BreakKind::region || !has_exit(index))) {
      throw Exception{
          (call.kind == BreakKind::region ? region_changes_shape() : unguarded(call)).error()};
    }
    route_ = mix(route_, outcome);
    if (outcome == call.expected) return std::nullopt;
    return detour_at(index, route_);
  }

  using Take = c10::function_ref<void(std::size_t, at::Tensor)>;

  /// After the last segment, or the pause. Takes the first `outputs`.
  void finish(const Flat* in, std::size_t outputs, Take take) {
    if (rehearsal == nullptr) doubt_.on_hit();
    regions_.clear();
    for (std::size_t i = 0; i < graph_->written.size(); ++i) {
      if (graph_->written[i] && graph_->input.slots[i].host)
        copy_back(in != nullptr ? *in->leaves[i].tensor : graph_->input_buffers[i], host_.input(i));
    }
    take_outputs(0, outputs, take);
  }

  /// Ends a call. `take` is given each of those outputs that is on the CPU.
  void take_outputs(std::size_t begin, std::size_t end, Take take) {
    for (std::size_t i = begin; i < end; ++i) {
      if (graph_->output.slots[i].host) take(i, host_.output(i));
    }
    host_.end();
  }

  /// As `Executable::undo`, but for random numbers.
  std::vector<Bundled> undo(const Detour& detour, bool miss) {
    if (miss) note_miss(detour);
    for (const auto* copies : {&saved, &unwritten_}) {
      for (std::size_t i = 0; detour.at && i < copies->size(); ++i)
        copy_back((*copies)[i].first, (*copies)[i].second);
    }
    host_.end();
    return std::exchange(regions_, {});
  }

  /// Lets `body` do the rest of the call.
  Bundled resume(const Detour& detour, Body& body, const Flat& in) {
    const auto end = finally([&] { host_.end(); });
    note_miss(detour);
    regions_.clear();
    const BreakCall& call = breaks_[detour.at.value_or(0)];
    Loans loans;
    Tensors inputs;
    for (std::size_t i = 0; i < in.leaves.size(); ++i) {
      const c10::InferenceMode versioned{false};
      const Slot& slot = graph_->input.slots[i];
      inputs.push_back(slot.kind == LeafKind::in_place ? *in.leaves[i].tensor
                       : slot.host                     ? host_.input(i)
                                                       : loans.lend(graph_->input_buffers[i]));
    }
    std::optional<TrackedInputs> tracked{std::in_place, graph_->input, inputs};
    Tensors leaves = inputs;
    for (const WeakTensor& weight : weights_) {
      if (auto alive = weight.lock()) leaves.emplace_back(std::move(alive));
    }
    const bool has_run = call.kind == BreakKind::region && detour.route;
    auto forward = std::make_shared<FastForward>(
        c10::ArrayRef<Shortcut>{shortcuts_}.slice(0, call.step + (has_run ? 1 : 0)),
        [&](const at::Tensor& x) { return x.is_cpu() ? host_.lend(x) : loans.lend(x); },
        std::exchange(leaves, {}));
    Bundled out = intercepted(forward, [&] { return body.run(inputs, in.extents); });
    if (!forward->has_caught_up()) FastForward::stray("its end");
    forward.reset();

    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (in.leaves[i].kind != LeafKind::tensor) continue;
      const at::Tensor& given = *in.leaves[i].tensor;
      const bool written = graph_->written[i] || inputs[i]._version() > 0;
      if (written && !inputs[i].is_alias_of(given)) copy_back(given, inputs[i]);
      if (written) announce_write(given);
    }
    for (const InputEffect& effect : std::exchange(tracked, std::nullopt)->effects()) {
      effect.set_flag(*in.leaves[effect.input].tensor);
      effect.pass_gradient(*in.leaves[effect.input].tensor);
    }
    inputs.clear();
    for (std::size_t i = 0; i < out.tensors.size(); ++i) {
      at::Tensor& result = out.tensors[i];
      if (out.kinds[i] == LeafKind::in_place || !result.defined() || !result.requires_grad())
        continue;
      result = result.variable_data();
      forbid_backward({&result});
    }
    loans.end();
    return out;
  }

  /// State, and where each call first copies it to.
  std::vector<std::pair<at::Tensor, at::Tensor>> saved;
  /// While the graph is tried out: the eager run that its calls repeat.
  const Record* rehearsal = nullptr;

 private:
  static void copy_back(const at::Tensor& to, const at::Tensor& from) {
    const c10::InferenceMode any_tensor;
    const at::AutoDispatchBelowADInplaceOrView unversioned;
    copy_elements(to, to.sizes() == from.sizes() ? from : corner(from, to.sizes()));
  }

  void note_miss(const Detour& detour) {
    if (!detour.route) return;
    doubted_ = detour.at;
    doubt_.on_miss();
  }

  [[nodiscard]] bool has_exit(std::size_t index) const {
    return index < exits_.undoable || exits_.resumable[index];
  }

  [[nodiscard]] Detour detour_at(std::size_t index, std::optional<std::uint64_t> route) const {
    const std::size_t before = breaks_[index].step;
    const bool can_undo = index < exits_.undoable;
    return {.at = index,
            .route = route,
            .can_undo = can_undo,
            .can_resume = exits_.resumable[index],
            .wants_graph =
                can_undo && regions_.empty() &&
                !(exits_.resumable[index] && prefers_resuming(before, shortcuts_.size() - before))};
  }

  [[gnu::cold]] static Obstacle unguarded(const BreakCall& call) {
    return {Errc::host_value_changes,
            call.subject + " gave results of another shape than when it was captured",
            "the call was ended there; pass an `out` of a fixed size, or none"};
  }

  /// Keeps the results for a call that is undone. In a rehearsal they may have to be the eager
  /// run's.
  void keep_region(std::size_t index, Stack& results) {
    if (rehearsal != nullptr && !rehearsal->breaks[index].repeatable) {
      std::ptrdiff_t count = 0;
      for_each_tensor_of(results, [&](const at::Tensor& /*result*/) { ++count; });
      auto earlier = rehearsal->breaks[index].contents.end() - count;
      for (c10::IValue& result : results)
        result = map_tensors(result, [&](const at::Tensor& /*now*/) { return *earlier++; });
    }
    // What the region keeps on the host must not change with the graph's copy.
    for (c10::IValue& result : results)
      result = map_tensors(
          result, [](const at::Tensor& x) { return x.is_cpu() ? x.detach().clone() : x.detach(); });
    regions_.push_back(unboxed_results(results));
  }

  /// Puts `results` where the next segment looks for them.
  void deliver(const BreakCall& call, const Stack& results) {
    c10::SmallVector<const at::Tensor*, 4> given;
    for_each_tensor_of(results, [&](const at::Tensor& result) { given.push_back(&result); });
    const auto* next = given.begin();
    for_each_tensor_of(call.returned.values, [&](const at::Tensor& operand) {
      const at::Tensor& result = **next++;
      if (operand.numel() == 0) return;
      if (operand.is_cpu()) {
        host_.produce(operand, result);
      } else if (result.const_data_ptr() != operand.const_data_ptr()) {
        copy_back(operand, result);
      }
    });
  }

  HostMemory host_;
  const GraphBuffers* graph_;
  std::vector<BreakCall> breaks_;
  std::map<std::size_t, Upload> uploads_;
  std::vector<Shortcut> shortcuts_;
  Exits exits_;
  /// The outside tensors, if some step that may be passed over has a gradient function.
  std::vector<WeakTensor> weights_;
  std::vector<std::uint64_t> trail_;
  Doubt doubt_;
  /// Where the latest miss was; none for the inputs.
  std::optional<std::size_t> doubted_;

  // Of the call under way.
  std::uint64_t route_ = 0;
  std::optional<std::size_t> stop_;
  std::vector<Bundled> regions_;
  std::vector<std::pair<at::Tensor, at::Tensor>> unwritten_;
};

}  // namespace reprise::detail
