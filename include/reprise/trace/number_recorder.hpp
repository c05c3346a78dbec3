#pragma once

// Some of libtorch's own code reads a number from the device that the host has no use for: to index
// with it, or to return a gradient's norm. A graph does without those waits. That the body does not
// use the number either is shown by runs in which it gets others.

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <optional>

#include "reprise/trace/region_recorder.hpp"
#include "reprise/trace/windows.hpp"

namespace reprise::detail {

/// Whether the last of `steps` is the `item` with which `clip_grad_norm_` ends.
inline bool ends_clipping(c10::ArrayRef<Step> steps) {
  if (steps.empty() || steps.back().buffers.empty()) return false;
  auto step = std::find_if(steps.rbegin() + 1, steps.rend(),
                           [](const Step& each) { return each.name != "aten::mul_"; });
  if (step == steps.rbegin() + 1) return false;
  for (const char* name :
       {"aten::clamp", "aten::div_", "aten::fill_", "aten::empty_like", "aten::add"}) {
    if (step == steps.rend() || step++->name != name) return false;
  }
  return std::prev(step)->buffers.front() == steps.back().buffers.front();
}

/// The part of the `Recorder` that takes back such breaks.
class NumberRecorder : public RegionRecorder {
 public:
  using RegionRecorder::RegionRecorder;

  static constexpr std::size_t probes = 3;
  /// Which other numbers the body gets, where the script has such a break.
  std::optional<std::size_t> probe;

 protected:
  /// After a step that has read `number` from `tensor`.
  void review_item(const at::Tensor& tensor, c10::IValue& number) {
    if (record_.breaks.empty() || record_.breaks.back().step + 1 != record_.steps.size()) return;
    BreakCall& call = record_.breaks.back();
    const BreakCall* before = probe && record_.breaks.size() <= script->breaks.size()
                                  ? &script->breaks[record_.breaks.size() - 1]
                                  : nullptr;
    if (call.kind == BreakKind::wait && call.gives_real) {
      if (!allowances.norms || !ends_clipping(record_.steps)) return;
      take_back(call, BreakKind::norm);
      using Limits = std::numeric_limits<double>;
      if (probe) number = std::array{0.0, Limits::infinity(), Limits::quiet_NaN()}.at(*probe);
    } else if (call.kind == BreakKind::index ||
               (!capturing() && call.kind == BreakKind::wait && is_index(tensor) && may_index())) {
      const std::int64_t value = number.toInt();
      if (probe && before != nullptr && before->kind == BreakKind::index) {
        const std::int64_t extent = before->extent;
        number = std::array<std::int64_t, probes>{0, extent - 1, (value + extent + 1) % extent}.at(
            *probe);
      }
      read_ = {tensor, value, number.toInt(), record_.steps.size()};
    }
  }

  /// Answers a `select` or `narrow` whose place comes from the device. Tells whether it was one.
  bool open_window(const OperatorFacts& facts, Stack& stack) {
    const std::optional<Read> read = std::exchange(read_, std::nullopt);
    const bool selects =
        facts.base_name == "select" && read && read->next_step == record_.steps.size();
    if (!selects && facts.base_name != "narrow") return false;
    const std::size_t base = stack.size() - facts.parameters.size();
    const at::Tensor self = stack[base].toTensor();
    const c10::IValue& place = stack[base + 2];
    if (!stack[base + 1].isInt() || !is_plain(self) || self.device() != device_ ||
        self.dim() == 0 ||
        !(selects ? place.toInt() == read->given
                  : place.isTensor() && is_index(place.toTensor()))) {
      return false;
    }
    const std::int64_t dim = c10::maybe_wrap_dim(stack[base + 1].toInt(), self.dim());
    const std::int64_t extent = self.size(dim);
    const std::int64_t length = selects ? 1 : stack[base + 3].toInt();
    const at::Tensor start = selects ? read->tensor : place.toTensor();
    std::int64_t value = selects ? read->value : 0;
    if (!selects && !capturing() && !clauses_.in_vain())
      hook([&] { value = start.item<std::int64_t>(); });
    if (length < 1 || self.numel() == 0 || !is_in_range(value, length, extent)) return false;

    if (selects) {
      take_back(record_.breaks.back(), BreakKind::index);
      record_.breaks.back().extent = extent;
    }
    const Buffer* source = buffer_index_.find(start);
    if (source != nullptr && source->origin == Origin::input && !source->written() &&
        clauses_.depth() == 0)
      record_.index_limits.push_back({~source->identity, extent, length});
    record_.windows = true;
    stack.resize(base);
    stack.emplace_back(
        windows_.open(self, dim, start, selects ? std::nullopt : std::optional{length}));
    return true;
  }

  /// After each step.
  void follow_windows() {
    if (!windows_.empty()) windows_.follow(std::vector<Range>{record_.steps.back().writes});
  }

  Windows windows_;

 private:
  struct Read {
    at::Tensor tensor;
    std::int64_t value;
    std::int64_t given;  ///< To the body.
    std::size_t next_step;
  };

  [[nodiscard]] bool is_index(const at::Tensor& tensor) const {
    return allowances.windows && tensor.defined() && tensor.device() == device_ &&
           tensor.dim() == 0 && c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false);
  }

  /// `operator[]` calls the `item()` that gives a `Scalar`. A typed one is the body's own, unless
  /// it comes from `index` or `index_put_`.
  static bool may_index() {
    const CallSite site = CallSite::here();
    return !site.is_within("_ZNK2at6Tensor4itemI") || site.is_within("_ZNK2at6Tensor5indexE") ||
           site.is_within("_ZN2at6Tensor10index_put_E");
  }

  void take_back(BreakCall& call, BreakKind kind) {
    call.kind = kind;
    call.guarded = call.gives_real = false;
    call.waits = kind == BreakKind::norm;
    record_.steps[call.step].learned = 0;
  }

  std::optional<Read> read_;
};

}  // namespace reprise::detail
