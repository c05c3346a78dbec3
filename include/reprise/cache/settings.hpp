#pragma once

// What the environment does to a `Graphed`'s options, and whether they make sense.

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <optional>
#include <string_view>

#include "reprise/cache/options.hpp"
#include "reprise/core/config.hpp"
#include "reprise/core/environment.hpp"

namespace reprise::detail {

/// Applies the environment to `options`, and gives what is wrong with either.
[[gnu::cold]] inline std::optional<Error> resolve(GraphedOptions& options) {
  if (options.capture.breaks == Breaks::automatic) options.capture.breaks = Breaks::allow;
  const std::string_view disable = environment("REPRISE_DISABLE");
  if (!disable.empty() && disable != "0") options.enabled = false;
  if (const std::string_view text = environment("REPRISE_RECHECK"); !text.empty()) {
    const auto [end, error] = std::from_chars(text.begin(), text.end(), options.recheck);
    if (error != std::errc{} || end != text.end()) {
      return make_error(
          Errc::invalid_argument, "REPRISE_RECHECK is `", text,
          "`, which is not a count; set it to 1 to run the body in every call, or unset it");
    }
  }
  if (const auto instances = static_cast<std::ptrdiff_t>(options.instances); instances < 1) {
    return make_error(Errc::invalid_argument, "GraphedOptions::instances is ", instances,
                      "; make it at least 1");
  }
  if (options.max_graphs == 0) {
    return make_error(Errc::invalid_argument,
                      "GraphedOptions::max_graphs is 0; make it at least 1");
  }
  if (std::any_of(options.modules.begin(), options.modules.end(),
                  [](const ModuleRef& module) { return module.is_null(); })) {
    return make_error(
        Errc::invalid_argument,
        "one of GraphedOptions::modules is null; construct that module before the Graphed");
  }
  return std::nullopt;
}

}  // namespace reprise::detail
