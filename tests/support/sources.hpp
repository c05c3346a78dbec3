#pragma once

// Where a test finds the checkout and Python. Meson sets both variables. The defaults suit a test
// program that is started by hand at the top of the checkout.

#include <filesystem>
#include <string>

#include "reprise/core/environment.hpp"

namespace test {

inline std::filesystem::path sources() {
  const std::string folder{reprise::detail::environment("REPRISE_TEST_SOURCES")};
  return folder.empty() ? "." : folder;
}

inline std::filesystem::path python() {
  const std::string program{reprise::detail::environment("REPRISE_TEST_PYTHON")};
  return program.empty() ? "python3" : program;
}

}  // namespace test
