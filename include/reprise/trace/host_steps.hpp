#pragma once

// The steps of a recorded run at which the host takes part: a region of `eagerly`, a number that is
// read from the device, and the pause before a backward pass.

#include <cstdint>
#include <utility>

#include "reprise/trace/record_builder.hpp"

namespace reprise::detail {

/// A digest of what the host can tell of `results` without looking into them. It is never 0. A
/// floating-point number is left out, since it would hardly ever come again.
inline std::uint64_t outcome_of(c10::ArrayRef<c10::IValue> results) {
  std::uint64_t digest = 1;
  for (const c10::IValue& result : results) {
    if (!result.isDouble()) digest = mix(digest, digest_of(result));
    for_each_tensor(result, [&](const at::Tensor& tensor) {
      if (tensor.is_nested()) return;
      for (const std::int64_t size : tensor.sizes()) digest = mix(digest, size);
    });
  }
  return digest | 1U;
}

/// Call this before a `select` at `index`. If the step before it has read just that number, then
/// the two are the body's `x[position]`.
inline void note_indexing(Record& record, const c10::IValue& index) {
  if (record.breaks.empty() || record.breaks.back().step + 1 != record.steps.size()) return;
  const Step& step = record.steps.back();
  if (step.name == "aten::item" && step.learned == outcome_of(index))
    record.breaks.back().kind = BreakKind::index;
}

/// Runs a region as one step. Of its operators, only the memory that they use is noted.
inline Bundled record_region(RecordBuilder& builder, const HostRegion& region, const Tensors& in) {
  Frame frame{builder, region_name};
  builder.add_break(frame, BreakKind::region, region_name);
  for (const at::Tensor& input : in) {
    if (input.defined()) builder.note(frame, "input", input, Access::read);
  }
  std::vector<Buffer>& buffers = builder.record.buffers;
  const std::size_t first_argument = frame.step.arguments.size();
  const std::size_t first_buffer = buffers.size();
  frame.in_region = true;
  Bundled out = region(in);

  const Stack results(out.tensors.begin(), out.tensors.end());
  builder.note_results(frame, results, /*top_level=*/true);
  frame.step.arguments.resize(first_argument);
  for (std::size_t i = first_buffer; i < buffers.size(); ++i)
    buffers[i].of_region = buffers[i].origin == Origin::local;
  frame.step.learned = outcome_of(results);
  // A region may give other values each time, and two runs on the same inputs then need not agree.
  builder.hook([&] {
    for_each_tensor_of(results, [&](const at::Tensor& result) {
      if (!builder.real && is_plain(result))
        frame.step.learned = mix(frame.step.learned, digest_values(result.detach().cpu())) | 1U;
    });
  });
  frame.close();
  return out;
}

/// Adds `pause` as a step, and gives the seeds of the backward pass. A captured run cuts its graph
/// there, and only allocates seeds like those of the `eager` run, which each launch then fills.
inline Tensors record_pause(RecordBuilder& builder, Pause pause, const Record* eager) {
  for (const Buffer& buffer : builder.record.buffers) {
    if (is_leftover(buffer) || (buffer.origin == Origin::input && buffer.device.is_cuda()))
      pause.alive.push_back(buffer.range);
  }
  Frame frame{builder, "the pause before backward"};
  frame.step.barrier = frame.step.name;
  frame.step.learned = 1;
  Tensors seeds;
  {
    // This is no hook, since the allocations of one would pass for outside memory.
    const Unrecorded unrecorded;
    if (!builder.capturing()) seeds = pause.make_seeds();
    for (const at::Tensor& like : builder.capturing() ? eager->pause.value().seeds : Tensors{})
      seeds.push_back(alias_on(storage_like(like), like));
    for (const at::Tensor& seed : seeds) pause.seeds.push_back(unowned(seed));
  }
  builder.note_results(frame, Stack(seeds.begin(), seeds.end()), /*top_level=*/true);
  if (builder.capturing()) {
    builder.start_device_work(frame);
    builder.hook([&] { builder.hooks->cut(); });
  }
  builder.record.pause = std::move(pause);
  frame.close();
  return seeds;
}

}  // namespace reprise::detail
