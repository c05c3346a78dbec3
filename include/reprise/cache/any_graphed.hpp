#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <optional>
#include <vector>

#include "reprise/cache/options.hpp"
#include "reprise/core/body.hpp"
#include "reprise/replay/report.hpp"

namespace reprise::detail {

/// They refer to the `bundles`.
template <class In>
std::vector<Flat> flats_of(const std::vector<In>& bundles) {
  std::vector<Flat> flats;
  for (const In& bundle : bundles) flats.push_back(flat_of(bundle));
  return flats;
}

/// A `Graphed` without its types.
class AnyGraphed {
 public:
  virtual ~AnyGraphed() = default;

  virtual Bundled call(Flat&& in) = 0;
  virtual void call_into(Flat&& in, const Flat& out) = 0;
  /// Makes the final graphs for the `examples`, whatever the budget says. `progress` may be null,
  /// and is told how many examples are done.
  virtual void prepare(c10::ArrayRef<Flat> examples,
                       c10::function_ref<void(std::size_t)> progress) = 0;
  [[nodiscard]] virtual GraphedStats stats() const = 0;
  [[nodiscard]] virtual std::optional<Report> report() const = 0;
  /// Whether some call or example has been followed, as opposed to having a snapshot.
  [[nodiscard]] virtual bool has_followed() const = 0;
  virtual void clear() = 0;
};

}  // namespace reprise::detail
