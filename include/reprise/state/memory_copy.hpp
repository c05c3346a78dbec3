#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <memory>

#include "reprise/state/paged_copy.hpp"

namespace reprise::detail {

/// What some bytes held, in one of two forms. With neither it stands for memory that is gone.
struct MemoryCopy {
  at::Tensor whole{};
  std::shared_ptr<PagedCopy> paged{};

  /// `room` has as many bytes as `memory`.
  static MemoryCopy of(const at::Tensor& memory, const at::Tensor& room) {
    room.view(memory.sizes()).copy_(memory);
    return {room};
  }

  void write_to(const at::Tensor& memory) const {
    if (paged) paged->restore(memory);
    if (whole.defined()) memory.copy_(like(memory));
  }

  [[nodiscard]] bool differs_from(const at::Tensor& memory) const {
    if (paged) return paged->differs(memory);
    const auto same = [](const at::Tensor& a, const at::Tensor& b) { return at::equal(a, b); };
    return whole.defined() && !std::ranges::equal(pieces_of(memory), pieces_of(like(memory)), same);
  }

 private:
  [[nodiscard]] at::Tensor like(const at::Tensor& memory) const {
    return whole.view(at::kByte).view(memory.sizes());
  }
};

}  // namespace reprise::detail
