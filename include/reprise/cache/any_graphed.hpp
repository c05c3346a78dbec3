#pragma once

#include <optional>

#include "reprise/cache/options.hpp"
#include "reprise/core/body.hpp"
#include "reprise/replay/report.hpp"

namespace reprise::detail {

/// A `Graphed` without its types.
class AnyGraphed {
 public:
  virtual ~AnyGraphed() = default;

  /// Without `is_call` it only makes the graph, whatever the admission policy says.
  virtual Bundled call(Flat&& in, bool is_call) = 0;
  [[nodiscard]] virtual GraphedStats stats() const = 0;
  [[nodiscard]] virtual std::optional<Report> report() const = 0;
  /// Whether some call or example has been followed, as opposed to having a snapshot.
  [[nodiscard]] virtual bool has_followed() const = 0;
  virtual void clear() = 0;
};

}  // namespace reprise::detail
