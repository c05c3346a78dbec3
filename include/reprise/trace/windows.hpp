#pragma once

// `cache[v]` is a view whose place only the device knows, which no graph can express. A window is a
// copy that stands for it, and is kept in step with the tensor that it was taken from.

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "reprise/trace/extent.hpp"
#include "reprise/trace/layouts.hpp"

namespace reprise::detail {

/// Whether `narrow` takes these; `select` has length 1.
inline bool is_in_range(std::int64_t start, std::int64_t length, std::int64_t extent) {
  return start >= -extent && (start < 0 ? start + extent : start) <= extent - length;
}

/// All its work is done with ordinary operators, which are recorded and differentiated as any.
class Windows {
 public:
  /// As `narrow`, or without a `length` as `select`. `start` is a 0-dim integer tensor.
  at::Tensor open(const at::Tensor& base, std::int64_t dim, const at::Tensor& start,
                  std::optional<std::int64_t> length) {
    const at::Tensor from = start.to(at::kLong);
    at::Tensor indices = at::where(from < 0, from + base.size(dim), from).view({1});
    if (length > 1) indices = indices + at::arange(*length, indices.options());

    // Its gaps are the view's, so that the body gets a view or a copy of it where it would of that.
    const at::Tensor view = length ? base.narrow(dim, 0, *length) : base.select(dim, 0);
    Window window{base, dim, indices, !length};
    window.copy = window.gathered();
    if (!view.is_contiguous() || !window.copy.is_contiguous()) {
      const at::Tensor gathered = std::exchange(
          window.copy, at::empty_strided(view.sizes(), compact_strides(view), view.options()));
      copy_elements(window.copy, gathered);
    }
    return open_.emplace_back(std::move(window)).copy;
  }

  [[nodiscard]] bool empty() const { return open_.empty(); }
  void close() { open_.clear(); }

  /// After each step: passes its `writes` on, from a window to its base and from there to others.
  void follow(const std::vector<Range>& writes) {
    if (std::ranges::none_of(open_, [](const Window& window) { return window.busy; }))
      std::erase_if(open_, [](const Window& window) { return window.is_dropped(); });
    const auto is_written = [&](const at::Tensor& tensor) {
      return std::ranges::any_of(writes,
                                 [&](Range range) { return range.overlaps(range_of(tensor)); });
    };
    for (Window& window : open_) {
      if (window.busy || (!is_written(window.copy) && !is_written(window.base))) continue;
      window.busy = true;
      const auto done = c10::make_scope_exit([&] { window.busy = false; });
      is_written(window.copy) ? window.scatter() : void(window.copy.copy_(window.gathered()));
    }
  }

 private:
  struct Window {
    at::Tensor base;
    std::int64_t dim;
    at::Tensor indices;
    bool selects;
    at::Tensor copy{};
    bool busy = false;

    [[nodiscard]] bool is_dropped() const {
      return copy.use_count() == 1 && copy.storage().use_count() == 1;
    }
    [[nodiscard]] at::Tensor gathered() const {
      at::DimVector sizes{base.sizes()};
      sizes[dim] = indices.numel();
      if (selects) sizes.erase(sizes.begin() + dim);
      return at::_unsafe_view(base.index_select(dim, indices).contiguous(), sizes);
    }
    void scatter() const {
      // Only a write through `data()` can have changed a parameter in grad mode.
      const at::AutoGradMode tracked{at::GradMode::is_enabled() &&
                                     !(base.requires_grad() && base.is_leaf())};
      base.index_copy_(dim, indices, selects ? copy.unsqueeze(dim) : copy);
    }
  };

  std::list<Window> open_;
};

}  // namespace reprise::detail
