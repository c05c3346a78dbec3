#pragma once

// All that the typed shells ask of the folders above. impl.hpp has the definitions.

#include <memory>
#include <vector>

#include "reprise/cache/any_exec.hpp"
#include "reprise/cache/any_graphed.hpp"
#include "reprise/core/config.hpp"

namespace reprise::detail {

struct Cond;
struct WhileLoop;

/// A `GraphCapture` without its types.
class AnyCapture {
 public:
  struct Abandon {
    void operator()(AnyCapture* capture) const noexcept { capture->abandon(); }
  };
  using Pointer = std::unique_ptr<AnyCapture, Abandon>;

  [[nodiscard]] virtual Bundled inputs() const = 0;
  [[nodiscard]] virtual bool on_own_thread() const = 0;
  virtual std::unique_ptr<AnyExec> finish(const Flat& out, PathsOf paths) = 0;

 protected:
  ~AnyCapture() = default;

 private:
  /// Destroys it, now or later.
  virtual void abandon() noexcept = 0;
};

REPRISE_DECL std::unique_ptr<AnyExec> make_exec(std::unique_ptr<Body> body, const Flat& example,
                                                CaptureOptions options);
REPRISE_DECL std::vector<Error> find_obstacles(Body& body, const Flat& example,
                                               CaptureOptions options);
REPRISE_DECL Bundled run_region(c10::function_ref<Bundled(Tensors)> region, const Flat& in);
/// The tensors of `flat`, with one made for each `Value` that holds a number.
REPRISE_DECL Bundled tensors_for(const Flat& flat);
REPRISE_DECL Bundled run_loop(const WhileLoop& loop, Bundled initial);
REPRISE_DECL Bundled run_cond(const Cond& cond);
REPRISE_DECL AnyCapture::Pointer begin_capture(const Flat& example, PathsOf paths,
                                               const CaptureOptions& options);
REPRISE_DECL std::unique_ptr<AnyGraphed> make_graphed(std::unique_ptr<Body> body,
                                                      GraphedOptions options);

}  // namespace reprise::detail

#ifndef REPRISE_SEPARATE_COMPILATION
#include "reprise/graph/impl.hpp"
#endif
