#pragma once

#include <utility>

#include "reprise/trace/number_recorder.hpp"

namespace reprise::detail {

/// The part of the `Recorder` that deals with copies between host and device: an upload becomes a
/// constant, or follows a pinned buffer, and a download becomes a break.
class TransferRecorder : public NumberRecorder {
 public:
  using NumberRecorder::NumberRecorder;

 protected:
  /// Judges a `copy_` between host and device, whose `arguments` it may change. Tells whether it
  /// was done here.
  bool handle_transfer(Frame& frame, bool top_level, c10::IValue* arguments) {
    const at::Tensor& to = arguments[0].toTensor();
    const at::Tensor from = arguments[1].toTensor();
    const bool upload = from.is_cpu();
    if (to.is_cpu() == upload || to.numel() == 0 || !is_plain(to) || !is_plain(from) ||
        (upload && (frame.uploading || (frame.leaf != nullptr && frame.leaf->kind)))) {
      return false;
    }
    const at::Tensor& host = upload ? from : to;
    const std::uint32_t index = touch(frame, host, Access::none, false);
    bool outside = false;
    bool lent = false;
    bool done = false;
    at::Tensor constant;
    hook([&] {
      const Buffer& buffer = record_.buffers[index];
      outside = buffer.origin == Origin::outside;
      lent = outside && arguments[2].toBool() && host.is_pinned();
      if (lent) {
        frame.uploads.push_back(index);
        // A body that fills its pinned buffer through a pointer shows by the changing contents.
        const bool contents = upload && !buffer.written() && !hosts_.after_region;
        frame.step.arguments.push_back(
            {pinned_argument, contents ? digest_contents(host) : 0, range_of(host).begin});
        done = hooks_->copy_pinned(to, from);
      } else if (upload && from.dim() == 0 && !from.requires_grad()) {
        frame.step.arguments.push_back({"src", digest_contents(from), 0, from.item()});
        to.fill_(from.to(to.scalar_type()).item());
        done = true;
      } else if (upload) {
        frame.step.arguments.push_back({constant_argument, digest_values(from)});
        frame.uploading = true;
        constant = hooks_->constant(from.detach().to(to.scalar_type()));
      }
    });
    if (constant.defined()) {
      touch(frame, constant, Access::read, false);
      arguments[1] = std::move(constant);
    }
    if (upload && !lent && top_level && from.requires_grad() && at::GradMode::is_enabled())
      report(sync_obstacle("the gradient of aten::copy_"));
    if (upload || lent) return done;
    // What the body then does with outside memory cannot be told.
    const bool own =
        frame.leaf != nullptr && (frame.leaf->facts->base_name != "copy_" || frame.leaf->kind);
    outside && !own ? report(sync_obstacle(frame.step.name))
                    : on_break(frame, BreakKind::download, "aten::copy_");
    return false;
  }
};

}  // namespace reprise::detail
