#pragma once

#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/trace/break_recorder.hpp"
#include "reprise/trace/compare.hpp"

namespace reprise::detail {

/// The part of the `Recorder` that makes a break of `eagerly`.
class RegionRecorder : public BreakRecorder {
 public:
  using BreakRecorder::BreakRecorder;

  Bundled on_region(const HostRegion& region, const Tensors& in) override {
    if (finished_ || current_frame() != nullptr) return region.run(in);
    Frame frame{*this, region_name};
    frame.step.barrier = region_name;
    Stack stack(in.begin(), in.end());
    for_each_tensor_of(stack, [&](const at::Tensor& x) {
      note(frame, "input", x, Access::read, !device_.is_cpu());
    });
    if (!capturing()) {
      run_region(frame, region, stack);
    } else if (const BreakCall* planned = earlier(region_name, 0)) {
      BreakCall call = *planned;
      call.run = [region](Stack& values) { values = boxed(region.run(unboxed(values))); };
      call.modes = {};
      stand_in(frame, std::move(call), stack, in.size());
    } else {
      report(unplanned_region());
    }

    hosts_.after_region = true;
    Bundled out = unboxed_results(stack);
    const BreakCall& call = record_.breaks.back();
    for (std::size_t i = 0; !real && i < call.tracked.size(); ++i) {
      if (call.tracked[i])
        set_gradient_function(out.tensors[i],
                              refusing_node(region_backward_message, out.tensors[i]));
    }
    end_shortcut(frame, region_schema(), {}, stack);
    return out;
  }

  /// Ends the forward pass, which has so many `results`. `seeds` gives gradients for them.
  Bundled pause(std::size_t results, const HostRegion& seeds) {
    Pause& pause =
        record_.pause.emplace(Pause{record_.breaks.size(), record_.steps.size(), results});
    for (const Buffer& buffer : record_.buffers) {
      if (is_leftover(buffer) || (buffer.origin == Origin::input && buffer.device.is_cuda()))
        pause.alive.push_back(buffer.range);
    }
    return on_region(seeds, {});
  }

  /// The body's own variables lie below this in the stack.
  const void* stack_top = nullptr;

 private:
  /// An eager run's region. `stack` has its inputs, and is left with its results.
  void run_region(Frame& frame, const HostRegion& region, Stack& stack) {
    const Stack arguments = std::move(stack);
    const std::size_t first_argument = frame.step.arguments.size();
    const std::size_t first_buffer = record_.buffers.size();
    const std::vector<std::uint32_t> given = frame.step.buffers;
    BreakCall call = begin_break(frame, BreakKind::region, region_name);
    // Seeds have memory of their own already, and a copy would lose their gaps and expansions.
    const bool makes_seeds = record_.pause && record_.pause->at == record_.breaks.size();
    Bundled out;
    {
      frame.in_region = true;
      const auto leave = c10::make_scope_exit([&] {
        frame.in_region = false;
        frame.step.arguments.resize(first_argument);
        for (std::size_t i = first_buffer; i < record_.buffers.size(); ++i)
          record_.buffers[i].of_region = record_.buffers[i].origin == Origin::local;
      });
      out = region.run(unboxed(arguments));
      for (at::Tensor& result : out.tensors) {
        call.tracked.push_back(result.defined() && result.requires_grad());
        if (result.defined() && !makes_seeds) result = result.clone();
      }
    }
    const bool in_place = std::ranges::count(out.kinds, LeafKind::in_place) > 0;
    stack = boxed(std::move(out));
    const auto is_taken = [&](std::uint32_t index) {
      const Buffer& buffer = record_.buffers[index];
      return buffer.origin <= Origin::input && !buffer.of_region &&
             std::ranges::count(given, index) == 0;
    };
    if (std::ranges::any_of(frame.step.buffers, is_taken) || points_into_body(region.closure))
      report(region_takes_locals());
    if (in_place || !are_ordinary(arguments) || !are_ordinary(stack)) {
      report(region_of_other_tensors());
      return record_.breaks.push_back(std::move(call));
    }
    note_results(frame, stack, true);

    const BreakCall* before = earlier(region_name, 0);
    const bool alike = before != nullptr && before->layout == outcome_of(stack);
    if (before != nullptr && !alike) report(region_changes_shape());
    hook([&] {
      for_each_tensor_of(stack,
                         [&](const at::Tensor& x) { buffer_index_.find(x)->of_region = false; });
      for_each_tensor_of(arguments, [&](const at::Tensor& tensor) {
        const auto hits = [&](Range range) { return range.overlaps(range_of(tensor)); };
        call.writes.push_back(std::ranges::any_of(frame.step.writes, hits));
      });
      call.draws = true;
      call.has_effects = frame.drew || writes_older_memory(frame);
      call.returned = Returned::of({}, stack, unowned);
      if (alike) repeat_results(call, *before, stack);
      enter_break(frame, std::move(call), arguments, stack);
    });
  }

  /// A region may give other values each time. Runs can be compared only if they get the same.
  static void repeat_results(BreakCall& call, const BreakCall& before, const Stack& results) {
    std::vector<at::Tensor> tensors;
    for_each_tensor_of(results, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
    call.repeatable = before.repeatable;
    for (std::size_t i = 1; i <= tensors.size(); ++i) {
      const at::Tensor& then = *(before.contents.end() - static_cast<std::ptrdiff_t>(i));
      at::Tensor& now = tensors[tensors.size() - i];
      if (same_bits(then, now)) continue;
      call.repeatable = false;
      now.detach().copy_(then);
    }
  }

  [[nodiscard, gnu::noinline]] bool points_into_body(std::string_view closure) const {
    const Range frames{address_of(__builtin_frame_address(0)), address_of(stack_top)};
    for (std::uintptr_t word = 0; closure.size() >= sizeof word;
         closure.remove_prefix(sizeof word)) {
      std::memcpy(&word, closure.data(), sizeof word);
      if (frames.overlaps({word, word + 1})) return true;
    }
    return false;
  }
};

}  // namespace reprise::detail
