#pragma once

// `cache.narrow(0, start, 4)` with a tensor for its start is a view whose place only the device
// knows, which no graph can express. A window is a copy that stands for such a view, and is kept in
// step with the tensor that it was taken from.

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "reprise/torch/extent.hpp"
#include "reprise/torch/layout_classes.hpp"

namespace reprise::detail {

/// Whether `narrow` takes these.
inline bool is_in_range(std::int64_t start, std::int64_t length, std::int64_t extent) {
  return start >= -extent && (start < 0 ? start + extent : start) <= extent - length;
}

/// All its work is done with ordinary operators, which are recorded and differentiated as any.
class Windows {
 public:
  /// The arguments of such a `narrow`.
  struct Place {
    at::Tensor base;
    std::int64_t dim;
    at::Tensor start;
    std::int64_t length;

    /// Nothing unless a window on `device` can stand for a `narrow` with these `arguments`.
    static std::optional<Place> of(c10::ArrayRef<c10::IValue> arguments, c10::Device device) {
      if (!arguments[1].isInt() || !arguments[2].isTensor()) return std::nullopt;
      const at::Tensor& base = arguments[0].toTensor();
      const at::Tensor& start = arguments[2].toTensor();
      if (!is_plain(base) || base.device() != device || base.dim() == 0 || base.numel() == 0 ||
          !start.defined() || start.device() != device || start.dim() != 0 ||
          !c10::isIntegralType(start.scalar_type(), /*includeBool=*/false) ||
          arguments[3].toInt() < 1) {
        return std::nullopt;
      }
      return Place{base, c10::maybe_wrap_dim(arguments[1].toInt(), base.dim()), start,
                   arguments[3].toInt()};
    }

    [[nodiscard]] std::int64_t extent() const { return base.size(dim); }
  };

  at::Tensor open(const Place& place) {
    const at::Tensor from = place.start.to(at::kLong);
    at::Tensor indices = at::where(from < 0, from + place.extent(), from).view({1});
    if (place.length > 1) indices = indices + at::arange(place.length, indices.options());

    // Its gaps are the view's, so that the body gets a view or a copy of it where it would of that.
    const at::Tensor view = place.base.narrow(place.dim, 0, place.length);
    Window window{place.base, place.dim, indices};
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
    at::Tensor copy{};
    bool busy = false;

    [[nodiscard]] bool is_dropped() const {
      return copy.use_count() == 1 && copy.storage().use_count() == 1;
    }
    [[nodiscard]] at::Tensor gathered() const {
      return base.index_select(dim, indices).contiguous();
    }
    void scatter() const {
      // Only a write through `data()` can have changed a parameter in grad mode.
      const at::AutoGradMode tracked{at::GradMode::is_enabled() &&
                                     !(base.requires_grad() && base.is_leaf())};
      base.index_copy_(dim, indices, copy);
    }
  };

  std::list<Window> open_;
};

}  // namespace reprise::detail
