#pragma once

// A break is an operator that a graph cannot hold, and that runs between two of its segments. What
// the host learns there is a guard: the rest of the graph is right only if that comes again.

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/trace/call_site.hpp"
#include "reprise/trace/digest.hpp"
#include "reprise/trace/interceptor.hpp"
#include "reprise/trace/modes.hpp"
#include "reprise/trace/operands.hpp"

namespace reprise::detail {

enum class BreakKind : std::uint8_t {
  wait,       ///< It makes the host wait for the device.
  download,   ///< So does this, but only for the caller's sake if no later work uses the copy.
  host_data,  ///< It uses host memory that changes from call to call.
  region,     ///< `eagerly`
  // These two read a number that no operator then gets, so a graph does without them.
  index,
  norm,
};

inline constexpr std::string_view region_name = "reprise::eagerly";
/// Stands for a region where an operator has the address of its schema.
inline const void* region_schema() { return pointer_to(1); }

/// One break of a run. The tensors that it *produces* are the CPU arguments that it writes, and
/// then the results that are not arguments.
struct BreakCall {
  BreakKind kind = BreakKind::wait;
  std::size_t step = 0;
  std::string_view name{};
  /// How often the step had called that operator before.
  std::size_t occurrence = 0;
  /// The user's operator, and the one in it that waits.
  std::string subject{};
  CallSite site{};
  /// The loop or `cond` that it is in, if any.
  std::string_view within{};
  /// `Breaks::refuse` refuses it.
  bool waits = false;
  /// It gives the host a floating-point number, which would hardly ever come again.
  bool gives_real = false;
  /// Later work may depend on what it gives.
  bool guarded = false;
  bool draws = false;

  /// For each tensor among the arguments.
  std::vector<bool> writes{};
  Returned returned{};
  std::exception_ptr thrown{};
  /// The `outcome_of` that, and the same with the values of what is `exposed`.
  std::uint64_t layout = 0;
  std::uint64_t expected = 0;
  /// For each tensor that it produces, a copy where the values may be needed again.
  std::vector<at::Tensor> contents{};
  /// Of an `index`: the size of the dimension.
  std::int64_t extent = 0;
  /// Of a `region`: it gave the same values in each run, it has effects that undoing a call takes
  /// back, and for each output whether that requires grad.
  bool repeatable = true;
  bool has_effects = false;
  std::vector<bool> tracked{};

  // The rest is known only of a captured run, whose tensors are the graph's.
  std::function<void(Stack&)> run{};
  Modes modes{};
  Stack arguments{};
  /// Host tensors whose values the body reads behind the recorder's back.
  std::vector<at::Tensor> exposed{};
  /// Its step could be run again from the start.
  bool restartable = false;

  [[nodiscard]] bool cuts() const { return kind < BreakKind::index; }
};

/// Host memory whose values change from call to call: an input, or what a break produces.
struct HostSlot {
  /// What made it, for messages.
  std::string origin;
  /// The position of the input that it is.
  std::optional<std::size_t> input{};
  bool integral = false;
  /// Its values have come from the device, by this download.
  std::string download{};
  /// Of a captured run: what operands in it point to, and the bytes that a break finds there.
  c10::Storage storage{};
  std::string initial{};
  /// The body reads it through a pointer, so its values are guarded. An input's give `expected`.
  bool exposed = false;
  std::uint64_t expected = 0;
};

/// How a step is passed over when the body takes over from its graph.
struct Shortcut {
  /// Null for an announced launch.
  const void* schema = nullptr;
  /// Otherwise it is a view, or works on constants of the host, and is simply run.
  bool skipped = true;
  bool possible = false;
  bool tracked = false;
  Returned returned{};
};

/// The numbers that an input `Value` may have as an index.
struct IndexLimit {
  std::size_t input;
  std::int64_t extent;
  std::int64_t length;
};

/// What a run may do about operators that a graph cannot hold.
struct Allowances {
  bool waits = false;
  /// Whether the numbers of `BreakKind::index` and `norm` are taken to go nowhere else.
  bool windows = true;
  bool norms = true;
  /// Operators whose waits showed only by breaking a capture.
  std::vector<std::string_view> hidden_waits{};
  /// The host slots that the body reads through a pointer.
  std::vector<std::size_t> exposed{};
};

/// A region takes its tensors from a stack, as an operator does, and leaves its own and its
/// extents.
inline Tensors unboxed(c10::ArrayRef<c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) tensors.push_back(value.toTensor());
  return tensors;
}

inline Stack boxed(Bundled results) {
  Stack stack(results.tensors.begin(), results.tensors.end());
  stack.emplace_back(c10::IntArrayRef{results.extents});
  return stack;
}

inline Bundled unboxed_results(c10::ArrayRef<c10::IValue> stack) {
  const std::vector<std::int64_t> extents = stack.back().toIntVector();
  return {unboxed(stack.slice(0, stack.size() - 1)), {extents.begin(), extents.end()}};
}

/// What the host can tell of `results` without looking into them.
inline std::uint64_t outcome_of(c10::ArrayRef<c10::IValue> results) {
  std::uint64_t digest = 1;
  for (const c10::IValue& result : results) {
    digest = mix(digest, digest_of(result));
    for_each_tensor(result, [&](const at::Tensor& tensor) {
      digest = mix(digest, static_cast<std::uint64_t>(tensor.scalar_type()) + (tensor.dim() << 8U) +
                               (tensor.is_cpu() ? 128 : 0));
      for (const std::int64_t size : tensor.sizes()) digest = mix(digest, size);
    });
  }
  return digest;
}

/// That of a break which threw.
inline constexpr std::uint64_t thrown_outcome = 2;

}  // namespace reprise::detail
