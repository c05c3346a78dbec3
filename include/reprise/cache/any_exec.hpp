#pragma once

#include <string>

#include "reprise/core/body.hpp"
#include "reprise/replay/report.hpp"

namespace reprise::detail {

/// A `GraphExec` without its types.
class AnyExec {
 public:
  virtual ~AnyExec() = default;

  virtual Bundled call(const Flat& in) = 0;
  virtual void call_into(const Flat& in, const Flat& out) = 0;
  virtual void replay() = 0;
  /// The graph's own buffers, as are `outputs`.
  [[nodiscard]] virtual Bundled inputs() const = 0;
  [[nodiscard]] virtual Bundled outputs() const = 0;
  [[nodiscard]] virtual const Report& report() const = 0;
  [[nodiscard]] virtual std::string dot() const = 0;
};

}  // namespace reprise::detail
