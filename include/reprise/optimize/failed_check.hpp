#pragma once

#include <functional>
#include <string>

namespace reprise::detail {

/// The checks keep a wrong kernel out of a graph, and so would hide a fault of the generators from
/// the tests. This is told of each check that fails.
inline std::function<void(const std::string&)>& failed_check_for_testing() {
  static std::function<void(const std::string&)> listener = [](const std::string& /*what*/) {};
  return listener;
}

}  // namespace reprise::detail
