#pragma once

#include <atomic>

namespace reprise::detail {

/// While this is set, a call does all the work for its graphs before it returns, as `prepare` does.
/// Tests and benchmarks of the optimized graphs then do not depend on how long anything takes.
inline std::atomic<bool>& at_once_for_testing() {
  static std::atomic<bool> at_once = false;
  return at_once;
}

}  // namespace reprise::detail
