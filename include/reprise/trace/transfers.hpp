#pragma once

// What a recorded run makes of a copy between the host and the device. An upload becomes a constant
// of the graph, or follows a pinned buffer. A download is a break.

#include <utility>

#include "reprise/trace/record_builder.hpp"

namespace reprise::detail {

/// Judges a `copy_`, whose `arguments` it may change. Tells whether it has made the copy itself.
inline bool handle_transfer(RecordBuilder& builder, Frame& frame, bool top_level,
                            c10::IValue* arguments) {
  const at::Tensor& to = arguments[0].toTensor();
  const at::Tensor from = arguments[1].toTensor();
  const bool is_upload = from.is_cpu();
  if (to.is_cpu() == is_upload || to.numel() == 0 || !is_plain(to) || !is_plain(from) ||
      (is_upload && frame.uploading)) {
    return false;
  }
  const at::Tensor& host = is_upload ? from : to;
  const std::uint32_t index = builder.touch(frame, host, Access::none, false);
  const bool is_constant = builder.record.breaks.empty();
  bool is_lent = false;
  bool is_done = false;
  at::Tensor constant;
  builder.hook([&] {
    const Buffer& buffer = builder.record.buffers[index];
    is_lent = buffer.origin == Origin::outside && arguments[2].toBool() && host.is_pinned();
    if (is_lent) {
      frame.uploads.push_back(index);
      // A body that fills its pinned buffer through a pointer shows by the changing contents.
      const bool has_contents = is_upload && !buffer.written() && is_constant;
      frame.step.arguments.push_back(
          {pinned_argument, has_contents ? digest_contents(host) : 0, range_of(host).begin});
      is_done = builder.hooks->copy_pinned(to, from);
    } else if (is_upload && is_constant && from.dim() == 0 && !from.requires_grad()) {
      frame.step.arguments.push_back({"src", digest_contents(from), 0, from.item()});
      to.fill_(from.to(to.scalar_type()).item());
      is_done = true;
    } else if (is_upload && is_constant) {
      frame.step.arguments.push_back({constant_argument, digest_values(from)});
      frame.uploading = true;
      constant = builder.hooks->constant(from.detach().to(to.scalar_type()));
    }
  });
  if (constant.defined()) {
    builder.touch(frame, constant, Access::read, false);
    arguments[1] = std::move(constant);
  }
  if (is_lent) return is_done;
  if (!is_upload) {
    builder.add_break(frame,
                      is_explicit_copy(frame.step.name) ? BreakKind::download : BreakKind::wait,
                      "aten::copy_");
  } else if (top_level && from.requires_grad() && at::GradMode::is_enabled()) {
    builder.add_break(frame, BreakKind::wait, "its gradient");
  }
  return is_done;
}

}  // namespace reprise::detail
