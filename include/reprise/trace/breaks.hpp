#pragma once

// A break is a point at which a body needs the host. No snapshot can have one, so a body with
// breaks is followed instead.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "reprise/trace/call_site.hpp"

namespace reprise::detail {

enum class BreakKind : std::uint8_t {
  /// An operator makes the host wait for the device. `Breaks::refuse` refuses this kind alone.
  wait,
  /// The body indexes with a number that it has just read from the device, as `x[position]` does.
  index,
  /// The body copies a tensor to the CPU.
  download,
  /// The body uses CPU tensors whose values may change from call to call.
  host_data,
  /// The body calls `eagerly`.
  region,
};

struct RecordedBreak {
  BreakKind kind;
  /// Its position among the steps of the record.
  std::size_t step;
  /// The user's operator, together with the operator in it that is the cause.
  std::string subject;
  CallSite site{};
};

inline constexpr std::string_view region_name = "reprise::eagerly";

/// Names an operator of the body that needs the host `through` another one that it calls.
inline std::string subject_of(std::string_view name, std::string_view through) {
  return name == through ? std::string{name} : c10::str(name, " (through ", through, ")");
}

/// Whether an operator of the body exists only to copy a tensor, so that the user has asked for any
/// download in it.
inline bool is_explicit_copy(std::string_view name) {
  return is_any_of(name, {"aten::to", "aten::_to_copy", "aten::copy_"});
}

}  // namespace reprise::detail
