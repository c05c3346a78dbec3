#pragma once

#include <cstdlib>
#include <string_view>

namespace reprise::detail {

/// Empty if the variable is not set.
inline std::string_view environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

}  // namespace reprise::detail
