#pragma once

// Which driver is new enough for what. Versions are CUDA's own numbers, such as 12040 for 12.4.

#include <c10/util/StringUtil.h>

#include <optional>
#include <string>
#include <string_view>

namespace reprise::detail {

/// Graphs are read and edited with edge data, which came with this version.
inline constexpr int driver_for_graphs = 12030;
/// Conditional nodes whose bodies have copies and child graphs, and IF nodes with two bodies.
inline constexpr int driver_for_conditionals = 12040;
inline constexpr int driver_for_else = 12080;

/// A runtime library works with every driver of its major version.
constexpr int driver_for_runtime(int runtime) { return runtime / 1000 * 1000; }

/// So does a cubin, but PTX has to be compiled by a driver as new as the NVRTC that wrote it.
constexpr int driver_for_kernel(int nvrtc, bool is_ptx) {
  return is_ptx ? nvrtc : driver_for_runtime(nvrtc);
}

/// The message for a driver that is older than `needed`, which `reason` asks for. Version 0 means
/// that there is no driver, which is not this function's to report.
inline std::optional<std::string> driver_too_old(int driver, int needed, std::string_view who,
                                                 std::string_view reason) {
  if (driver == 0 || driver >= needed) return std::nullopt;
  const auto dotted = [](int version) {
    return c10::str(version / 1000, '.', version % 1000 / 10);
  };
  const bool other_build = driver >= driver_for_graphs && driver / 1000 < needed / 1000;
  return c10::str(
      who, " needs a driver for CUDA ", dotted(needed), " or later because of ", reason,
      ", but this one is for CUDA ", dotted(driver), "; update the NVIDIA driver",
      other_build ? c10::str(", or use a libtorch built for CUDA ", driver / 1000) : "");
}

}  // namespace reprise::detail
