#pragma once

// What the tests of fast numerics on a GPU share.

#include <algorithm>
#include <string>

#include "reprise/optimize/optimizer.hpp"
#include "reprise/replay/report.hpp"
#include "reprise/trial/options.hpp"

namespace test {

using reprise::detail::Means;

inline const reprise::CaptureOptions fast{.numerics = reprise::Numerics::fast};

/// Which kernels are the fastest depends on the card, and on what else runs there.
struct Forced {
  explicit Forced(Means means = Means::generated) { reprise::detail::means_for_testing() = means; }
  Forced(Forced&&) = delete;
  ~Forced() { reprise::detail::means_for_testing().reset(); }
};

inline bool fuses(const reprise::Report& report, const std::string& name,
                  const std::string& library = "") {
  return std::ranges::any_of(report.fusions, [&](const reprise::Fusion& fusion) {
    return fusion.library == library && std::ranges::count(fusion.operators, name) > 0;
  });
}

/// Whether one kernel has the operator `name`, and one whose name has this `ending`.
inline bool share_a_kernel(const reprise::Report& report, const std::string& ending,
                           const std::string& name) {
  return std::ranges::any_of(report.fusions, [&](const reprise::Fusion& fusion) {
    return std::ranges::count(fusion.operators, name) > 0 &&
           std::ranges::any_of(fusion.operators,
                               [&](auto& each) { return each.ends_with(ending); });
  });
}

}  // namespace test
